"""Values of any dtype on the host, and their way to and from the tested code's arrays.

NumPy has no bfloat16. Its values are held in float32, and its bits travel in a float16 array.
"""

from typing import NamedTuple

import numpy as np

from rotadj.extend import DTYPES, ArrayKind, SameKind, kind_of
from rotadj_harness._core.precision import HALVES

FLOATS = (*HALVES, *DTYPES)


class Value(NamedTuple):
    """An argument or a result."""

    name: str
    numbers: np.ndarray
    dtype: str

    @classmethod
    def of(cls, name: str, numbers: np.ndarray, dtype: str) -> "Value":
        """The numbers are rounded to the dtype."""
        with np.errstate(over="ignore"):
            rounded = np.asarray(numbers, "float32" if dtype == "bfloat16" else dtype, order="C")
        if dtype == "bfloat16":
            bits = rounded.view(np.uint32)
            rounded = np.asarray(bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
        return cls(name, rounded, dtype)

    @classmethod
    def fetched(cls, name: str, array: SameKind) -> "Value":
        """A copy of an array of any library, or of a number."""
        kind = kind_of(array)
        if hasattr(array, "copy_to_host"):  # It is Numba's.
            array = array.copy_to_host()
        is_bfloat16 = kind.name == "torch" and kind.dtype(array) == "bfloat16"
        numbers = np.array(kind.to_numpy(array.float() if is_bfloat16 else array))
        return cls(name, numbers, "bfloat16" if is_bfloat16 else numbers.dtype.name)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def stored(self) -> np.ndarray:
        """An array with the bits that the tested code is to see."""
        if self.dtype != "bfloat16":
            return self.numbers
        return np.asarray(self.numbers.view(np.uint32) >> 16, np.uint16).view(np.float16)

    def typed(self, array: SameKind) -> SameKind:
        """From the tested code's copy of `stored` to an array of the right dtype."""
        return array.view(kind_of(array).xp.bfloat16) if self.dtype == "bfloat16" else array

    def placed(self, kind: ArrayKind, device: str = "cpu") -> SameKind:
        return self.typed(kind.adopt(self.stored.copy(), device))

    def widened(self, bits: int) -> "Value":
        """With at least so many bits in a real number. Integers stay as they are."""
        if not self.is_float:
            return self
        return Value.of(self.name, self.numbers, np.result_type(self.numbers, f"f{bits // 8}").name)


def fetched_all(result: object) -> list[Value]:
    results = result if isinstance(result, tuple | list) else [result]
    names = [f"output {n}" for n in range(len(results))] if len(results) > 1 else ["the output"]
    return list(map(Value.fetched, names, results))
