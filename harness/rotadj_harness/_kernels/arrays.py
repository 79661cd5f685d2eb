"""Values of any dtype on the host, and their way to and from the tested code's arrays.

NumPy has no bfloat16 and no float8. Their values are held in float32, and their bits travel in
an array of float16 or of bytes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rotadj.extend import DTYPES, KINDS, ArrayKind, SameKind, kind_of
from rotadj_harness._core.comparisons import NoAnswer
from rotadj_harness._core.precision import EIGHTHS, HALVES

FLOATS = (*HALVES, *DTYPES)
"""The dtypes that a case can have."""
ONLY_IN_TORCH = ("bfloat16", *EIGHTHS)
MOST_WRITTEN = 2**20
"""The most elements in an array that a trial launch writes as a whole."""


class Value(NamedTuple):
    """An argument or a result of a kernel, held on the host with its name and its true dtype."""

    name: str
    numbers: np.ndarray
    dtype: str

    @classmethod
    def of(cls, name: str, numbers: np.ndarray, dtype: str) -> "Value":
        """Make a value by rounding numbers to a dtype."""
        with np.errstate(over="ignore"):
            rounded = np.asarray(numbers, "float32" if dtype in ONLY_IN_TORCH else dtype, order="C")
        if dtype == "bfloat16":
            bits = rounded.view(np.uint32)
            rounded = np.asarray(bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
        elif dtype in EIGHTHS:
            rounded = _in_eighths(rounded, dtype).float().numpy()
        return cls(name, rounded, dtype)

    @classmethod
    def fetched(cls, name: str, array: SameKind) -> "Value":
        """Copy an array of any library, or a number, to the host."""
        kind = kind_of(array)
        if hasattr(array, "copy_to_host"):  # This is a Numba device array.
            array = array.copy_to_host()
        dtype = str(getattr(array, "dtype", "")).removeprefix("torch.")
        if dtype in ONLY_IN_TORCH:  # JAX has them too.
            wide = array.float() if kind.name == "torch" else array.astype("float32")
            return cls(name, np.array(kind.to_numpy(wide)), dtype)
        numbers = np.array(kind.to_numpy(array))
        return (cls if dtype else Number)(name, numbers, numbers.dtype.name)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS or self.dtype in EIGHTHS

    @property
    def stored(self) -> np.ndarray:
        """An array with the bits that the tested code is to see."""
        if self.dtype in EIGHTHS:
            return _in_eighths(self.numbers, self.dtype).view(KINDS["torch"].xp.uint8).numpy()
        if self.dtype != "bfloat16":
            return self.numbers
        return np.asarray(self.numbers.view(np.uint32) >> 16, np.uint16).view(np.float16)

    def typed(self, array: SameKind) -> SameKind:
        """View the tested code's copy of `stored` as an array of the true dtype."""
        if self.dtype not in ONLY_IN_TORCH:
            return array
        return array.view(getattr(kind_of(array).xp, self.dtype))

    def placed(self, kind: ArrayKind, device: str = "cpu") -> SameKind:
        """A copy as an array of one library on one device."""
        return self.typed(kind.adopt(self.stored.copy(), device))

    def times(self, factors: np.ndarray) -> "Value":
        """This value with each element scaled, and rounded again. Integers stay as they are."""
        return Value.of(self.name, self.numbers * factors, self.dtype) if self.is_float else self

    def widened(self, bits: int) -> "Value":
        """This value with at least so many bits in a real number. Integers stay as they are."""
        if not (self.is_float and bits):
            return self
        return Value.of(self.name, self.numbers, np.result_type(self.numbers, f"f{bits // 8}").name)


class Number(Value):
    """A plain Python number, whose dtype says nothing."""


def _in_eighths(numbers: np.ndarray, dtype: str) -> SameKind:
    """The numbers as a torch tensor of a float8 dtype, clipped to its range."""
    torch = KINDS["torch"].xp
    largest = torch.finfo(getattr(torch, dtype)).max
    return torch.from_numpy(np.asarray(numbers.clip(-largest, largest))).to(getattr(torch, dtype))


def results_of(returned: object) -> Sequence[SameKind]:
    """What a function has returned, as a sequence even if it is one result."""
    return returned if isinstance(returned, tuple | list) else [returned]


class Layout(NamedTuple):
    """One way for an array to lie in memory, as a view of a dense store."""

    store: Callable[[np.ndarray], np.ndarray]
    """Makes the dense store from the array's values."""
    view: Callable[[SameKind, tuple[int, ...]], SameKind]
    """Makes the array from the tested code's copy of the store, and the array's shape."""
    fit: Callable[[np.ndarray], np.ndarray] = lambda values: values
    """Changes values into ones that the layout can hold."""


def _spaced(step: int, padding: int) -> Layout:
    """The layout with a step along the last axis, and padding after each row.

    The gaps repeat the first value, which is a legal one.
    """

    def store(values: np.ndarray) -> np.ndarray:
        if not values.ndim or not values.size:
            return values
        wide = np.full((*values.shape[:-1], step * values.shape[-1] + padding), values.flat[0])
        wide[..., : step * values.shape[-1] : step] = values
        return wide

    return Layout(store, lambda x, shape: x[..., : step * shape[-1] : step] if shape else x)


def _swapped(array: SameKind) -> SameKind:
    return array.swapaxes(0, -1) if array.ndim else array


def _expanded(axes: int | None) -> Layout:
    """The layout whose first `axes`, or all, have a stride of 0, like torch's gradient of a sum."""

    def store(values: np.ndarray) -> np.ndarray:
        return np.asarray(values[(slice(1),) * len(values.shape[:axes])])

    def fit(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(store(values), values.shape).copy()

    return Layout(store, lambda array, shape: array.expand(shape), fit)


FAR = "far rows"
"""The layout in which one input's last row starts 2^31 elements after its first.

Nothing between the rows is touched.
"""
MOST_FAR_ROWS = 256


def _far_apart(array: SameKind, shape: tuple[int, ...]) -> SameKind:
    """A copy of an array in the layout `FAR`. With three rows or more, the stride fits 32 bits."""
    kind, inner = kind_of(array), [math.prod(shape[n + 1 :]) for n in range(1, len(shape))]
    strides = -(-(2**31) // (16 * (shape[0] - 1))) * 16, *inner
    span = (shape[0] - 1) * strides[0] + math.prod(shape[1:])
    try:
        if kind.name == "torch":
            store = kind.xp.empty(span, dtype=array.dtype, device=array.device)
            spread = store.as_strided(shape, strides)
        else:
            store, steps = kind.xp.empty(span, array.dtype), [n * array.itemsize for n in strides]
            spread = kind.xp.lib.stride_tricks.as_strided(store, shape, steps)
        spread[...] = array
    except (MemoryError, RuntimeError) as error:
        raise NoAnswer from error
    return spread


LAYOUTS = {
    "dense": Layout(lambda values: values, lambda array, shape: array),
    "transposed": Layout(_swapped, lambda array, shape: _swapped(array)),
    "padded rows": _spaced(1, 3),
    "every other element": _spaced(2, 0),
    "expanded": _expanded(None),
    "expanded rows": _expanded(1),
    FAR: Layout(lambda values: values, _far_apart),
}
STRIDED = "transposed", "padded rows", "every other element"
OF_GRADIENTS = "dense", *STRIDED, "expanded", "expanded rows"
"""The layouts in which an upstream gradient may come."""
