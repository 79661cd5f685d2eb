"""How finely a dtype rounds. This is apart from NumPy's dtypes, which have no bfloat16."""

from typing import NamedTuple

import numpy as np


class Precision(NamedTuple):
    epsilon: float
    """The gap between 1 and the next number."""
    max_exponent: int
    """The first power of two that overflows."""

    @classmethod
    def of(cls, dtype: str) -> "Precision":
        if dtype == "bfloat16":
            return cls(2.0**-7, 128)
        limits = np.finfo(dtype)
        return cls(float(limits.eps), limits.maxexp)
