"""What is decided about a call from its shapes, dtypes and options, before any value is read."""

from typing import NamedTuple

import numpy as np

from rotadj._arrays.kinds import KINDS, NUMPY, TORCH, Kind, device_type, kind_of
from rotadj._arrays.specs import Spec
from rotadj._backends import registry
from rotadj._model.backend import Backend, implements
from rotadj._model.job import Variant
from rotadj._model.methods import METHOD_NAMES
from rotadj._model.operation import Operation
from rotadj._model.types import DTYPES, HALVES, INTEGERS, Array, Device, DType
from rotadj._plan.arguments import NAMED_CENTERS, Pose, Request, as_image, is_masked
from rotadj._plan.layout import Layout, layout_of


class Call(NamedTuple):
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
        if self.dtype in INTEGERS and "integers" not in self.backend.accepts:
            return "float32" if "float32" in self.backend.dtypes else "float64"
        return "float32" if self.dtype in HALVES else self.dtype

    @property
    def variant(self) -> Variant:
        return Variant(self.operation, self.method, self.working_dtype)


def checked_call(request: Request, x: Array, pose: Pose, direction: Array | None = None) -> Call:
    operation, method, kind = request.operation, request.method, kind_of(x)
    if not isinstance(method, str) or method not in METHOD_NAMES:
        raise ValueError(f"method must be one of {METHOD_NAMES}, not {method!r}")
    if isinstance(pose.center, str) and pose.center not in NAMED_CENTERS:
        raise ValueError(f"center must be 'middle', 'fft' or (row, column), not {pose.center!r}")
    dtype, origin = _result_dtype(kind.dtype(x), request), kind.device(x)
    layout = layout_of(request, tuple(x.shape), pose, direction)
    is_shifted = pose.shift is not None or layout.input_sides != layout.output_sides
    name = request.backend
    backend = registry.default_for(origin) if name is None else registry.get(name)
    call = Call(operation, method, backend, layout, dtype, is_shifted, request.accumulate, origin)
    if name is not None:
        _require_support(call)
    return call


def _result_dtype(dtype: DType, request: Request) -> DType:
    if dtype in INTEGERS:
        only_moves = request.operation is Operation.FORWARD and request.method == "nearest"
        return dtype if only_moves else np.result_type(dtype, np.float32).name
    if dtype not in DTYPES + HALVES:
        name = "y" if request.operation.is_adjoint else "x"
        raise TypeError(f"{name} has dtype {dtype}; use integers or {', '.join(HALVES + DTYPES)}")
    return dtype


def _require_support(call: Call) -> None:
    operation, method, backend = call.operation, call.method, call.backend
    dtype = call.working_dtype
    name, works_on_a_gpu = backend.name, not backend.devices or "cuda" in backend.devices
    if call.kind is TORCH and device_type(call.origin) == "cuda" and works_on_a_gpu:
        registry.require(name, TORCH.why_unavailable(("cuda",)))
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
    is_array = kind is not NUMPY or (isinstance(out, np.ndarray) and not is_masked(out))
    if kind_of(out) is not kind or not is_array:
        raise TypeError(f"out must be a {kind.name} array like the input, not {type(out).__name__}")
    if kind.dtype(out) != call.dtype:
        raise TypeError(f"out must have dtype {call.dtype}, not {kind.dtype(out)}")
    if out.shape != call.layout.result:
        raise ValueError(f"out must have shape {call.layout.result}, not {tuple(out.shape)}")
    if kind.device(out) != call.origin:
        raise ValueError(f"out must be on device {call.origin}, not {kind.device(out)}")
    if kind is NUMPY and not out.flags.writeable:
        raise ValueError("out is read-only")
    if Spec.of(as_image(out, "out")).overlaps_itself:
        raise ValueError("out has elements that share memory, as a broadcast array does")
