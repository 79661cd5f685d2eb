"""Storing results in an array of another dtype."""

import math

import numpy as np

from rotadj._arrays.kinds import kind_of
from rotadj._model.types import INTEGERS, Array, DType


def store(target: Array, values: Array, add: bool = False) -> None:
    kind = kind_of(target)
    dtype = kind.dtype(target)
    kind.store(target, converted(values, dtype) if dtype in INTEGERS else values, add)


def converted(values: Array, dtype: DType) -> Array:
    """Into an integer, a tie rounds away from zero, the ends saturate, and a NaN becomes 0."""
    kind = kind_of(values)
    xp, own = kind.xp, kind.dtype(values)
    if dtype not in INTEGERS or own in INTEGERS:
        return kind.cast(values, dtype)
    if dtype == "bool":
        return values >= 0.5
    real, limits = np.dtype(own).type, np.iinfo(dtype)
    top = math.floor(np.nextafter(real(limits.max + 1), real(0)))
    within = xp.clip(xp.where(values == values, values, 0), float(limits.min), float(top))
    # A whole half would carry the float just below it up to 1.
    half = xp.sign(within) * float(np.nextafter(real(0.5), real(0)))
    whole = kind.cast(within + half, dtype)
    if top == limits.max:
        return whole
    return xp.where(
        values > float(top), kind.adopt(np.array(limits.max, dtype), kind.device(values)), whole
    )
