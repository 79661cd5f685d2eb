"""What is decided about a call from its shapes, dtypes and options, before any value is read."""

import math
from typing import NamedTuple

import numpy as np

from rotadj._arrays.kinds import KINDS, NUMPY, TORCH, Kind, device_type, kind_of
from rotadj._arrays.specs import Spec
from rotadj._backends import registry
from rotadj._backends.built_in import BuiltIn
from rotadj._model.backend import Backend, implements
from rotadj._model.job import SHARING_PIXELS, Variant
from rotadj._model.methods import BASES, CROPPED, FILTERED, METHOD_NAMES, MODES, TAPPED
from rotadj._model.operation import Operation
from rotadj._model.types import DTYPES, HALVES, INTEGERS, Array, Device, DType, Shape, size_of
from rotadj._plan import arguments
from rotadj._plan.arguments import NAMED_CENTERS, Pose, Request, checked_request
from rotadj._plan.layout import Layout, expanded, layout_of, without_row

_PLAIN = BuiltIn()


class Call(NamedTuple):
    """A checked call, with its backend chosen: all that a plan's stages are built from."""

    operation: Operation
    method: str
    backend: Backend
    layout: Layout
    dtype: DType
    """The result's dtype."""
    is_shifted: bool
    """Whether there is a shift, or the output has other sides than the input."""
    adds: bool
    """Whether a job may have to add to its target."""
    origin: Device
    """Where the caller's arrays are."""
    exact_dtype: DType
    """A dtype that holds the input and the result. It is an integer only if pixels just move."""
    mode: str
    projects: bool
    fills_channels: bool = False
    """Whether each job is the colours of one picture, with a fill for each."""
    channels: int = 1
    """How many channels the backend takes as one pixel."""

    @property
    def kind(self) -> Kind:
        """The kind of array that the backend takes."""
        return KINDS[self.backend.arrays]

    @property
    def device(self) -> Device:
        """Where the backend works."""
        return self.kind.home(self.origin, self.backend.devices)

    @property
    def working_dtype(self) -> DType:
        """The dtype in which the backend makes the result."""
        if self.exact_dtype in INTEGERS and "integers" not in self.backend.accepts:
            return "float32" if "float32" in self.backend.dtypes else "float64"
        dtype = "float32" if self.exact_dtype in HALVES else self.exact_dtype
        # These prefilters magnify float32's rounding to more than the library's accuracy allows.
        needs_double = self.method in ("spline4", "spline5") and isinstance(self.backend, BuiltIn)
        return np.result_type(dtype, np.float64).name if needs_double else dtype

    @property
    def variant(self) -> Variant:
        settings = self.mode, self.projects, self.channels
        return Variant(self.operation, self.method, self.working_dtype, *settings)

    @property
    def built_in(self) -> BuiltIn:
        """What the backend can do beyond the public interface. One from outside can do nothing."""
        return self.backend if isinstance(self.backend, BuiltIn) else _PLAIN

    def empty(self, shape: Shape) -> Array:
        """A new array for the backend to work on."""
        return self.kind.empty(shape, self.working_dtype, self.device)

    def full(self, shape: Shape, value: complex) -> Array:
        return self.kind.full(shape, value, self.working_dtype, self.device)


def checked_call(request: Request, x: Array, pose: Pose, direction: Array | None = None) -> Call:
    request = expanded(checked_request(request), x.shape, pose)
    operation, method, kind = request.operation, request.method, kind_of(x)
    _check_method(request)
    if isinstance(pose.center, str) and pose.center not in NAMED_CENTERS:
        raise ValueError(f"center must be 'middle', 'fft' or (row, column), not {pose.center!r}")
    exact, origin = _exact_dtype(kind.dtype(x), request), kind.device(x)
    if (dtype := request.dtype or exact) == "bfloat16" and kind is not TORCH:
        raise TypeError(f"dtype cannot be bfloat16, which {kind.name} does not have")
    layout = layout_of(request, tuple(x.shape), pose, direction)
    is_shifted = pose.shift is not None or layout.input_sides != layout.output_sides
    name = request.backend
    backend = registry.default_for(origin) if name is None else registry.get(name)
    if isinstance(backend, BuiltIn):
        variant = Variant(operation, method, "", request.mode, request.projects)
        backend = backend.suited_to(kind, origin, variant)
    work = operation, method, backend, layout, dtype, is_shifted, request.accumulate, origin, exact
    call = Call(*work, request.mode, request.projects, _fills_channels(request, backend, layout))
    if request.mode in MODES[1:] and 0 in layout.input_sides and 0 not in layout.output_sides:
        raise ValueError(f"mode {request.mode!r} cannot continue an image that has no pixels")
    if name is not None:
        _require_support(call)
    return call


def _fills_channels(request: Request, backend: Backend, layout: Layout) -> bool:
    """Whether the fills differ only along the last axis, and each picture repays a job."""
    if not (isinstance(backend, BuiltIn) and backend.fills_channels and request.method in TAPPED):
        return False
    is_last = -1 not in layout.axes and request.fills[-1:] == (math.prod(request.fills),) > (1,)
    is_worth_it = len(layout.batch) == 1 or math.prod(layout.input_sides) >= SHARING_PIXELS
    has_mode = backend.has_modes or request.mode == "constant"
    return is_last and is_worth_it and has_mode and 0 not in layout.result + layout.input_sides


def _check_method(request: Request) -> None:
    method, mode = request.method, request.mode
    if not isinstance(method, str) or method not in (*METHOD_NAMES, *BASES, *FILTERED):
        raise ValueError(f"method must be one of {METHOD_NAMES}, not {method!r}")
    if not isinstance(mode, str) or mode not in (*MODES, CROPPED):
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}; rotadj.ndimage has SciPy's")
    if method == "fft" and mode != "constant":
        raise ValueError(f"mode must be 'constant' with method 'fft', not {mode!r}")
    if method in FILTERED and request.operation.is_derivative:
        raise NotImplementedError("fbp has no derivative by the angle, the centre or the shift")
    if method == "fft" and request.projects:
        raise ValueError("method 'fft' cannot project: its sums depend on the length of the rays")


def _exact_dtype(given: DType, request: Request) -> DType:
    wanted = request.dtype or given
    if given not in DTYPES + HALVES + INTEGERS:
        name = "y" if request.operation.is_adjoint else "x"
        raise TypeError(f"{name} has dtype {given}; use integers or {', '.join(HALVES + DTYPES)}")
    if given.startswith("complex") and not wanted.startswith("complex"):
        raise TypeError(f"dtype {wanted} would lose the imaginary part of x")
    is_nearest = request.operation is Operation.FORWARD and request.method == "nearest"
    only_moves = is_nearest and not request.projects and given in INTEGERS and wanted in INTEGERS
    if wanted == given and (given not in INTEGERS or only_moves):
        return given
    if only_moves and size_of(wanted) >= 4:  # A float may not hold such a label, or such a fill.
        return wanted
    # An integer result is rounded anyway, so its size need not widen the arithmetic.
    floats = [wanted] * (wanted in DTYPES)
    return np.result_type("float32" if given in HALVES else given, np.float32, *floats).name


def _require_support(call: Call) -> None:
    operation, method, backend, dtype = *call[:3], call.working_dtype
    name, works_on_a_gpu = backend.name, not backend.devices or "cuda" in backend.devices
    if call.kind is TORCH and device_type(call.origin) == "cuda" and works_on_a_gpu:
        registry.require(name, TORCH.why_unavailable(("cuda",)))
    if method in FILTERED:
        method, operation = "bilinear", operation.transposed
    if method not in backend.methods:
        raise ValueError(f"backend {name!r} has no method {method!r}, only {backend.methods}")
    if dtype in DTYPES and dtype not in backend.dtypes:
        raise TypeError(f"backend {name!r} has no dtype {dtype}, only {backend.dtypes}")
    if not (implements(backend, operation) or (operation.is_derivative and method == "nearest")):
        raise NotImplementedError(f"backend {name!r} has no {operation}, which this call needs")


def check_out(out: Array | None, x: Array, call: Call) -> None:
    if out is None:
        if call.adds:
            raise ValueError("accumulate=True needs an out to add into")
        return
    kind = kind_of(x)
    is_array = kind is not NUMPY or (isinstance(out, np.ndarray) and not arguments.is_masked(out))
    if kind_of(out) is not kind or not is_array:
        raise TypeError(f"out must be a {kind.name} array like the input, not {type(out).__name__}")
    if kind.dtype(out) != call.dtype:
        raise TypeError(f"out must have dtype {call.dtype}, not {kind.dtype(out)}")
    if out.shape != call.layout.result:
        hides = call.projects and not call.operation.is_adjoint
        shapes: tuple[Shape, ...] = call.layout.result, tuple(out.shape)
        shapes = tuple(without_row(s, call.layout.axes) for s in shapes) if hides else shapes
        raise ValueError("out must have shape {}, not {}".format(*shapes))
    if kind.device(out) != call.origin:
        raise ValueError(f"out must be on device {call.origin}, not {kind.device(out)}")
    if kind is NUMPY and not out.flags.writeable:
        raise ValueError("out is read-only")
    if Spec.of(arguments.as_image(out, "out")).overlaps_itself:
        raise ValueError("out has elements that share memory, as a broadcast array does")
