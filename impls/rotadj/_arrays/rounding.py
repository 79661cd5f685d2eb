"""Storing results in an array of another dtype."""

import math

import numpy as np

from rotadj._arrays.kinds import kind_of
from rotadj._model.types import INTEGERS, Array, DType


def store(target: Array, values: Array, add: bool = False) -> None:
    """Write or add `values` to `target`, rounded if that holds integers."""
    kind = kind_of(target)
    dtype = kind.dtype(target)
    kind.store(target, converted(values, dtype) if dtype in INTEGERS else values, add)


def converted(values: Array, dtype: DType) -> Array:
    """The values in another dtype.

    Into an integer, a tie rounds away from zero, the ends saturate, and a NaN becomes 0.
    """
    kind = kind_of(values)
    xp, own = kind.xp, kind.dtype(values)
    if dtype not in INTEGERS or (own in INTEGERS and np.can_cast(own, dtype)):
        return kind.cast(values, dtype)
    if own in INTEGERS:
        return kind.cast(_saturated(values, dtype), dtype)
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
    largest = kind.adopt(np.array(limits.max, dtype), kind.device(values))
    return xp.where(values > float(top), largest, whole)


def _saturated(integers: Array, dtype: DType) -> Array:
    """Integers clipped to a dtype's range. They become int64, as torch cannot clip uint64."""
    kind, largest = kind_of(integers), np.iinfo("int64").max
    wide = kind.cast(integers, "int64")
    if kind.dtype(integers) == "uint64":
        wide = kind.xp.where(wide < 0, largest, wide)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return kind.xp.clip(wide, low, min(high, largest))
