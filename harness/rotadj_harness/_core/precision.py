"""How finely a dtype rounds. This is apart from NumPy's dtypes, which have no bfloat16."""

from typing import NamedTuple, TypeVar

import numpy as np

Count = TypeVar("Count", float, np.ndarray)

HALVES = "float16", "bfloat16"
EIGHTHS = "float8_e4m3fn", "float8_e5m2"
SINGLE = 2.0**-23

_WITH_SINGLE_RANGE = {"bfloat16": 2.0**-7, "tf32": 2.0**-10}
_OF_EIGHTHS = {"float8_e4m3fn": (2.0**-3, 8, 2.0**-9), "float8_e5m2": (0.25, 15, 2.0**-16)}
_NAMED = "tf32", "float32", "float64", *HALVES, *EIGHTHS


class Precision(NamedTuple):
    """The rounding and the range of a dtype, from which error bounds are built."""

    epsilon: float
    """The gap between 1 and the next number."""
    of_sums: float
    """The epsilon in which sums are kept. For half precision it is that of float32."""
    max_exponent: int
    """The exponent of the first power of two that overflows."""
    tiny: float
    """The size below which a number may become zero."""

    @classmethod
    def of(cls, dtype: str, coarser: str | float | None = None) -> "Precision":
        """The precision of a dtype, or of `coarser` wherever that is worse.

        `coarser` is the name or the epsilon of a precision that the code rounds to by design.
        """
        if dtype in EIGHTHS:
            epsilon, max_exponent, least = _OF_EIGHTHS[dtype]
            return cls(epsilon, SINGLE, max_exponent, least)
        limits = np.finfo("float32" if dtype in _WITH_SINGLE_RANGE else dtype)
        epsilon = _WITH_SINGLE_RANGE.get(dtype, float(limits.eps))
        tiny = limits.smallest_subnormal if dtype == "float16" else limits.smallest_normal
        own = cls(epsilon, min(epsilon, SINGLE), limits.maxexp, float(tiny))
        if coarser is None:
            return own
        if isinstance(coarser, float) and 0 < coarser < 1:
            other = own._replace(epsilon=coarser, of_sums=min(coarser, SINGLE))
        elif (name := str(coarser).removeprefix("torch.")) in _NAMED:
            other = cls.of(name)
            if name in EIGHTHS:  # Values are scaled to fit these, so their range is no limit.
                other = own._replace(epsilon=other.epsilon, of_sums=SINGLE)
        else:
            wanted = '"tf32", a real dtype\'s name or an epsilon'
            raise ValueError(f"precision must be {wanted}, not {coarser!r}")
        epsilons = max(own.epsilon, other.epsilon), max(own.of_sums, other.of_sums)
        return cls(*epsilons, min(own.max_exponent, other.max_exponent), max(own.tiny, other.tiny))

    def roundings(self, in_sums: Count, coarse: Count) -> Count:
        """The relative error of so many roundings in sums, and so many in a coarser precision."""
        return in_sums * self.of_sums + coarse * self.epsilon * (self.epsilon > self.of_sums)


def dtype_name(dtype: object) -> str:
    """The name of a dtype that is given as NumPy's, as torch's or as a string."""
    name = str(dtype).removeprefix("torch.")
    if name in ("bfloat16", *EIGHTHS):
        return name
    return np.dtype(name if name != str(dtype) else dtype).name  # type: ignore[call-overload]


def as_precise_as(dtype: str, is_complex: bool) -> str:
    """The real or the complex dtype that has a dtype's precision. No complex one is a half."""
    if dtype in ("float64", "complex128"):
        return "complex128" if is_complex else "float64"
    return "complex64" if is_complex else dtype.replace("complex64", "float32")
