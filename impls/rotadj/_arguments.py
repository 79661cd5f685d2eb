"""The door: the checks and conversions that turn arguments into one normalised `Call`."""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from rotadj import _registry
from rotadj._arrays import NUMPY, TORCH, Kind, device_type, is_instance, kind_of
from rotadj._backend import DTYPES, METHOD_NAMES, Backend, implements
from rotadj._handover import borrowing
from rotadj._layout import LAST_AXES, Layout, Shape, as_integers, layout_of

HALVES = ("float16", "bfloat16")
INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
LARGEST = {"bfloat16": 3.3895313892515355e38}
NAMED_CENTERS = {"middle": lambda side: (side - 1) / 2, "fft": lambda side: side // 2 * 1.0}

_remembered_layout = lru_cache(256)(layout_of)


class Options(NamedTuple):
    """The keyword arguments that are not arrays, as the caller gave them."""

    method: Any = "bilinear"
    axes: Any = LAST_AXES
    backend: Any = None
    fill: Any = 0
    input_shape: Any = None
    accumulate: Any = False


class Call(NamedTuple):
    """One operator, with everything checked."""

    op: str
    method: str
    backend: Backend
    layout: Layout
    dtype: str
    """The result's."""
    angle: Any
    """A float, or a float64 array of any kind."""
    center: Any
    """Two floats, or a float64 array of any kind."""
    direction: Any = None
    fill: Any = 0


def as_image(x: Any, name: str) -> Any:
    kind = kind_of(x)
    if kind is TORCH and (x.layout != kind.xp.strided or x.is_nested):
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    return x if kind is not NUMPY or type(x) is np.ndarray else _as_numpy(x, name)


def normalise(
    op: str, x: Any, angle: Any, center: Any, options: Options, read: bool = True
) -> Call:
    """Check a call on the array `x`. Without `read`, no tensor's values are looked at."""
    method, name, kind = options.method, "y" if op == "adjoint" else "x", kind_of(x)
    if not isinstance(method, str) or method not in METHOD_NAMES:
        raise ValueError(f"method must be one of {METHOD_NAMES}, not {method!r}")
    dtype = result_dtype(kind.dtype(x), op == "forward" and method == "nearest", name)
    angle = as_geometry(angle, "angle", read)
    named = isinstance(center, str)
    if named and center not in NAMED_CENTERS:
        raise ValueError(f"center must be 'middle', 'fft' or (row, column), not {center!r}")
    if not named:
        center = as_geometry(center, "center", read)
        if np.shape(center)[-1:] != (2,):
            raise ValueError(f"center must have shape (..., 2), not {tuple(np.shape(center))}")
    layout = (_remembered_layout if read else layout_of)(
        name,
        tuple(x.shape),
        as_integers(options.axes, "axes"),
        () if type(angle) is float else tuple(angle.shape),
        () if named else tuple(center.shape[:-1]),
        None if options.input_shape is None else as_integers(options.input_shape, "input_shape"),
        method,
    )
    if named:
        center = tuple(map(NAMED_CENTERS[center], layout.sides))
    backend = choose_backend(options.backend, kind.device(x), op, method, dtype)
    direction = (1.0, 0.0, 0.0) if op == "tangent" else None
    fill = _as_fill(options.fill, method, dtype)
    return Call(op, method, backend, layout, dtype, angle, center, direction, fill)


@cache
def result_dtype(dtype: str, keeps_integers: bool, name: str) -> str:
    if dtype in INTEGERS:
        return dtype if keeps_integers else np.result_type(dtype, np.float32).name
    if dtype not in DTYPES + HALVES:
        raise TypeError(f"{name} has dtype {dtype}; use integers or {', '.join(HALVES + DTYPES)}")
    return dtype


def working_dtype(dtype: str, backend: Backend) -> str:
    """The dtype in which `backend` makes a result of `dtype`."""
    if dtype in INTEGERS and "integers" not in backend.accepts:
        return "float32" if "float32" in backend.dtypes else "float64"
    return "float32" if dtype in HALVES else dtype


def choose_backend(name: Any, device: str, op: str, method: str, dtype: str) -> Backend:
    if name is None:
        return _registry.default_for(device)
    backend = _registry.get(name)
    works_there = not backend.devices or "cuda" in backend.devices
    if backend.arrays == TORCH.name and device_type(device) == "cuda" and works_there:
        _registry.require(name, TORCH.why_unavailable(("cuda",)))
    if method not in backend.methods:
        raise ValueError(f"backend {name!r} has no method {method!r}, only {backend.methods}")
    working = working_dtype(dtype, backend)
    if working in DTYPES and working not in backend.dtypes:
        raise TypeError(f"backend {name!r} has no dtype {working}, only {backend.dtypes}")
    if op.startswith("tangent") and method != "nearest" and not implements(backend, op):
        raise NotImplementedError(f"backend {name!r} has no {op}, which this derivative needs")
    return backend


def check_out(out: Any, accumulate: Any, x: Any, call: Call) -> None:
    if not isinstance(accumulate, bool | np.bool_):
        raise TypeError(f"accumulate must be True or False, not {accumulate!r}")
    if out is None:
        if accumulate:
            raise ValueError("accumulate=True needs an out to add into")
        return
    kind = kind_of(x)
    is_array = kind is not NUMPY or (isinstance(out, np.ndarray) and not _is_masked(out))
    if kind_of(out) is not kind or not is_array:
        raise TypeError(f"out must be a {kind.name} array like the input, not {type(out).__name__}")
    if kind.dtype(out) != call.dtype:
        raise TypeError(f"out must have dtype {call.dtype}, not {kind.dtype(out)}")
    if out.shape != call.layout.result:
        raise ValueError(f"out must have shape {call.layout.result}, not {tuple(out.shape)}")
    if kind.device(out) != kind.device(x):
        raise ValueError(f"out must be on device {kind.device(x)}, not {kind.device(out)}")
    if kind is NUMPY and not out.flags.writeable:
        raise ValueError("out is read-only")
    if not kind.is_dense(as_image(out, "out")) and _overlaps_itself(kind, out):
        raise ValueError("out has elements that share memory, as a broadcast array does")


def as_geometry(value: Any, name: str, read: bool = True) -> Any:
    """An angle or centre in float64. A GPU's values are not read back, which would stall it."""
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, not {value}")
        return float(value)
    value = _stacked(value, name)
    kind = kind_of(value)
    if kind is NUMPY:
        value = _as_numpy(value, name)
    dtype = kind.dtype(value)
    if not dtype.startswith(("float", "bfloat", "int", "uint")):
        raise TypeError(f"{name} must hold real numbers, not {dtype}")
    value = kind.cast(value, "float64")
    if kind.device(value) == "cpu" and (read or kind is NUMPY):
        return _finite(kind.to_numpy(value), name)
    return value


def on_the_host(geometry: Any, name: str) -> Any:
    """A `Call`'s angle or centre, read back and checked if it is on a device."""
    kind = kind_of(geometry)
    return geometry if kind is NUMPY else _finite(kind.to_numpy(geometry), name)


def _finite(values: np.ndarray, name: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, but it holds a NaN or an infinity")
    return values


def _stacked(value: Any, name: str) -> Any:
    """A sequence that holds arrays on a GPU as one array there. NumPy could not read it."""
    if not isinstance(value, list | tuple):
        return value
    items = [item if type(item) is float else _stacked(item, name) for item in value]
    others = (item for item in items if type(item) is not float)
    first = next((item for item in others if kind_of(item).device(item) != "cpu"), None)
    if first is None or any(getattr(item, "requires_grad", False) for item in items):
        return value
    kind, device = kind_of(first), kind_of(first).device(first)
    parts = [as_geometry(item, name) for item in items]
    if len({np.shape(part) for part in parts}) > 1:
        raise TypeError(f"{name} cannot be read as an array: its items differ in shape")
    with kind.using(device), borrowing(parts, kind, device):
        return kind.xp.stack(
            [kind.adopt(np.array(p) if type(p) is float else p, device) for p in parts]
        )


def _as_numpy(value: Any, name: str) -> np.ndarray:
    if _is_masked(value):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; use .filled()")
    if name == "angle" and (hasattr(value, "unit") or hasattr(value, "units")):
        raise TypeError("angle carries a unit, which would be lost; pass plain radians")
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from None


def _is_masked(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(_is_masked(item) for item in value if not isinstance(item, float | int))
    return is_instance(value, "numpy.ma", "MaskedArray")


def _overlaps_itself(kind: Kind, array: Any) -> bool:
    steps = sorted(zip(map(abs, kind.strides(array)), array.shape, strict=True))
    extent = array.itemsize
    for stride, size in steps:
        if size > 1 and stride < extent:
            return 0 not in array.shape
        extent += stride * (size - 1)
    return False


def _as_fill(fill: Any, method: str, dtype: str) -> Any:
    if type(fill) is int and fill == 0:
        return 0
    if getattr(fill, "shape", None) == () and not getattr(fill, "requires_grad", False):
        fill = fill.item()
    if not isinstance(fill, int | float | complex):
        raise TypeError(f"fill must be a plain number, not {fill!r}")
    if fill == 0:
        return 0
    if method == "fft":
        raise ValueError("fill must be 0 with method 'fft'")
    if not _holds(dtype, fill):
        raise ValueError(f"fill {fill!r} does not fit the result's dtype, {dtype}")
    if dtype in INTEGERS:
        return int(fill.real)
    return complex(fill) if dtype.startswith("complex") else float(fill.real)


def _holds(dtype: str, number: Any) -> bool:
    if number.imag != 0 and not dtype.startswith("complex"):
        return False
    if dtype == "bool":
        return number == 1
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return limits.min <= number.real <= limits.max and number.real % 1 == 0
    largest = LARGEST.get(dtype) or float(np.finfo(dtype).max)
    return not any(largest < abs(part) < math.inf for part in (number.real, number.imag))


def shape_of(geometry: Any) -> Shape:
    """The shape of a `Call`'s angle, centre or direction."""
    if isinstance(geometry, tuple):
        return (len(geometry),)
    return () if isinstance(geometry, float) else tuple(geometry.shape)
