"""The checks of a call's arguments. Every one is checked here, and nothing later checks again."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from rotadj._arrays.handover import borrowing
from rotadj._arrays.kinds import NUMPY, TORCH, is_instance, is_jax_tracer, kind_of
from rotadj._model.methods import QUARTER_TURN_LIMIT, SINGLE_ROUNDING
from rotadj._model.operation import Operation
from rotadj._model.types import DTYPES, HALVES, INTEGERS, Array, ArrayLike, DType, Pair, Shape

LAST_AXES = (-2, -1)
NO_SHIFT = (0, 0)
INTEGER = frozenset([int])
NAMED_CENTERS = {"middle": lambda side: (side - 1) / 2, "fft": lambda side: side // 2 * 1.0}

_EPSILONS = {"float32": SINGLE_ROUNDING, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_NAMES = {np.dtype(name): name for name in (*DTYPES, *INTEGERS, "float16")}
_PLAIN_NUMBERS = (float, int, np.float64)
_QUARTER, _CLEAR = math.pi / 2, 2 * QUARTER_TURN_LIMIT
_SCALARS = (float, int, np.generic)


class Request(NamedTuple):
    """The arguments that choose a plan. They seldom change from one call to the next."""

    operation: Operation
    method: str = "bilinear"
    axes: Shape | None = LAST_AXES
    backend: str | None = None
    output_shape: Shape | str | None = None
    mode: str = "constant"
    dtype: Any = None
    input_shape: Shape | None = None
    accumulate: bool = False
    projects: bool = False
    """Whether the output is one row, which holds the sum of all rows."""
    is_users: bool = True
    """Whether the shapes are as the user gave them, and not those of a tile or of a `vmap`."""
    fills: Shape = ()
    """The shape of `fill`."""


request_of = partial(tuple.__new__, Request)
"""Makes a request of a tuple of all its fields. The constructor adds a tenth to a small call."""


class Pose(NamedTuple):
    """The arguments that place the images. A plan takes them as data."""

    angle: float | Array
    center: str | Pair | Array
    shift: Pair | Array | None = None
    """The pixels to move by, or None for no shift."""


Placement: TypeAlias = tuple[float | Array, str | Pair | Array, Pair | Array | None]
"""A `Pose`'s fields in a bare tuple, which is quicker to make than the record."""


def checked_request(request: Request) -> Request:
    """Check the options' types, and give each in one form.

    Types are checked at each call, because `True` and `1.0` would find the plan made for 1.
    """
    _, _, axes, _, sides, _, dtype, input_shape, accumulate, *_ = request
    if not isinstance(accumulate, bool | np.bool_):
        raise TypeError(f"accumulate must be True or False, not {accumulate!r}")
    return request._replace(
        axes=as_shape(axes, "axes"),
        output_shape=sides if isinstance(sides, str) else as_shape(sides, "output_shape"),
        input_shape=as_shape(input_shape, "input_shape"),
        dtype=None if dtype is None else as_dtype(dtype),
        accumulate=bool(accumulate),
    )


def as_dtype(dtype: Any) -> DType:
    """The name of a dtype that is given as NumPy's, as torch's or by name."""
    if isinstance(dtype, np.dtype) and (name := _NAMES.get(dtype)):  # NumPy is slow to say.
        return name
    try:
        is_foreign = is_instance(dtype, "torch", "dtype") or str(dtype) == "bfloat16"
        name = str(dtype).removeprefix("torch.") if is_foreign else np.dtype(dtype).name
    except (TypeError, ValueError):
        name = None
    if name is None or name not in DTYPES + HALVES + INTEGERS:
        raise TypeError(f"dtype must be boolean, integer, floating or complex, not {dtype!r}")
    return name


def as_shape(values: Iterable[int] | None, name: str) -> Shape | None:
    return None if values is None else as_integers(values, name)


def as_integers(values: Iterable[int], name: str) -> Shape:
    if type(values) is tuple and INTEGER.issuperset(map(type, values)):
        return values
    try:
        if any(isinstance(value, bool) for value in values):
            raise TypeError
        # A size that torch.compile leaves open would be fixed by reading it.
        return tuple(v if is_instance(v, "torch", "SymInt") else operator.index(v) for v in values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {values!r}") from None


def as_image(x: ArrayLike, name: str) -> Array:
    if (kind := kind_of(x)) is TORCH and not TORCH.is_strided(x):
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    return _as_array(x, name) if kind is NUMPY else x


def checked_pose(
    angle: ArrayLike, center: str | ArrayLike, shift: ArrayLike | None, read: bool = True
) -> Pose:
    """Check a call's angle, centre and shift, and make them a `Pose`.

    Without `read`, no tensor's values are looked at. A GPU's never are, which would stall it.
    """
    if type(angle) is not float or not math.isfinite(angle):
        angle = as_angle(angle, read)
    if not isinstance(center, str):
        center = _as_pair(center, "center", read)
    if shift is NO_SHIFT or shift is None:
        return Pose(angle, center)
    shift = _as_pair(shift, "shift", read)
    return Pose(angle, center, None if isinstance(shift, tuple) and shift == NO_SHIFT else shift)


def as_angle(value: ArrayLike, read: bool = True) -> float | Array:
    if type(value) in _PLAIN_NUMBERS and abs(number := cast(float, value)) < 2.0**63:
        return float(number)
    if type(value) is np.ndarray and value.size < 64 and value.dtype.kind == "f":
        # For a few values, NumPy's tests take ten times as long.
        for each in value.ravel().tolist():
            if not _CLEAR < each % _QUARTER < _QUARTER - _CLEAR:
                break
        else:
            return value if value.ndim else each
    is_bare = type(value) is np.ndarray or kind_of(value) is not NUMPY
    if not is_bare and (hasattr(value, "units") or _anywhere(value, _has_unit)):
        raise TypeError("angle carries a unit, which would be lost; pass plain radians")
    angle = _as_reals(value, "angle", read)
    if angle.itemsize < 8 and read and type(angle) is np.ndarray:  # A GPU's waits for its table.
        angle = on_quarter_turns(angle)
    return float(angle) if type(angle) is np.ndarray and not angle.ndim else angle


def on_quarter_turns(angle: Array) -> Array:
    """Snap each angle that is within its own dtype's rounding of a quarter turn onto that turn."""
    kind = kind_of(angle)
    if not (epsilon := _EPSILONS.get(kind.dtype(angle))):
        return angle
    with kind.using(kind.device(angle)):
        wide = kind.cast(angle, "float64")
        nearest = kind.xp.round(wide / (math.pi / 2)) * (math.pi / 2)
        is_close = abs(wide - nearest) <= (epsilon * abs(wide)).clip(0, QUARTER_TURN_LIMIT)
        return kind.xp.where(is_close, nearest, wide)


def _as_pair(value: ArrayLike, name: str, read: bool) -> Pair | Array:
    if type(value) is tuple and len(value) == 2:
        row, column = value
        is_plain = type(row) in _PLAIN_NUMBERS and type(column) in _PLAIN_NUMBERS
        if is_plain and abs(row) + abs(column) < 2.0**1023:
            return float(row), float(column)
    pairs = _as_reals(value, name, read)
    if pairs.shape[-1:] != (2,):
        raise ValueError(f"{name} must have shape (..., 2), not {tuple(pairs.shape)}")
    return pairs


def _as_reals(value: ArrayLike, name: str, read: bool) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "fiu":
        return _finite(value, name)
    if read and getattr(value, "requires_grad", False):
        raise TypeError(f"{name} requires a gradient, so the image must be a torch tensor too")
    values = _as_array(_stacked(value, name), name)
    kind = kind_of(values)
    if not kind.dtype(values).startswith(("float", "bfloat", "int", "uint")):
        raise TypeError(f"{name} must hold real numbers, not {kind.dtype(values)}")
    return on_the_host(values, name) if kind.device(values) == "cpu" and read else values


def on_the_host(values: Array, name: str) -> np.ndarray:
    """Read an angle, a centre or a shift back to the host, and check that it is finite."""
    return _finite(read_back(values), name)


def read_back(values: Array) -> np.ndarray:
    """An array's values in NumPy, which has no bfloat16."""
    kind = kind_of(values)
    is_unknown = kind.dtype(values) == "bfloat16"
    return kind.to_numpy(kind.cast(values, "float32") if is_unknown else values)


def _finite(values: np.ndarray, name: str) -> np.ndarray:
    # For a few values, Python's sum is several times as fast as NumPy's test.
    is_few = values.size < 64 and values.itemsize <= 8
    if not ((is_few and math.isfinite(sum(values.ravel().tolist()))) or np.isfinite(values).all()):
        raise ValueError(f"{name} must be finite, but it holds a NaN or an infinity")
    return values


def _stacked(value: ArrayLike, name: str) -> ArrayLike:
    """Stack a sequence that holds arrays on a GPU into one array there. NumPy could not read it."""
    if not isinstance(value, list | tuple):
        return value
    items = [item if type(item) is float else _stacked(item, name) for item in value]
    others = (item for item in items if type(item) is not float)
    first = next((item for item in others if kind_of(item).device(item) != "cpu"), None)
    if first is None or any(getattr(item, "requires_grad", False) for item in items):
        return value
    kind, device = kind_of(first), kind_of(first).device(first)
    parts = [_as_reals(item, name, read=True) for item in items]
    if len({tuple(part.shape) for part in parts}) > 1:
        raise TypeError(f"{name} cannot be read as an array: its items differ in shape")
    with kind.using(device), borrowing(parts, kind, device):
        return kind.xp.stack([kind.cast(kind.adopt(part, device), "float64") for part in parts])


def _as_array(value: ArrayLike, name: str) -> Array:
    if type(value) is np.ndarray or kind_of(value) is not NUMPY:
        return value
    if _anywhere(value, is_masked):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; fill it in first")
    if _anywhere(value, _has_unit):
        warnings.warn(f"{name} carries a unit, which rotadj drops", stacklevel=2)
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        if _anywhere(value, is_jax_tracer):
            rule = "the image must be a JAX array too" if name in Pose._fields else "has no value"
            raise TypeError(f"{name} is being traced by JAX, so {rule}") from None
        raise TypeError(f"{name} cannot be read as an array: {error}") from None


def _anywhere(value: object, test: Callable[[object], bool]) -> bool:
    """Whether a test holds for a value, for an item of a sequence, or for a wrapper's `data`."""
    if isinstance(value, _SCALARS):
        return False
    if isinstance(value, list | tuple):
        return any(_anywhere(item, test) for item in value if type(item) is not float)
    is_wrapper = not isinstance(value, np.ndarray) and _has_own(value, "data")
    return test(value) or (is_wrapper and test(getattr(value, "data", None)))


def _has_own(value: object, name: str) -> bool:
    """Whether a value has an attribute of its own by this name.

    xarray also offers its coordinates and notes as attributes, and they do not count.
    """
    return hasattr(type(value), name) or name in getattr(value, "__dict__", ())


def _has_unit(value: object) -> bool:
    return any(getattr(value, n, None) is not None for n in ("unit", "units") if _has_own(value, n))


def is_masked(value: object) -> bool:
    """Whether a value carries a mask. In pandas, `mask` is a method, which does not count."""
    mask = getattr(value, "mask", None) if _has_own(value, "mask") else None
    return mask is not None and not callable(mask)
