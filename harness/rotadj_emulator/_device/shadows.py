"""The memory in which the sanitizer watches an array during one launch."""

from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from rotadj_emulator._device.kernels import Use, deed_of
from rotadj_emulator._device.memory import Array, Span, reserve
from rotadj_emulator._runtime.state import ATOMIC, OBSERVES, WRITES, Stamp

_PAIR_BYTES = 2 * Stamp.dtype.itemsize


class Shadow(NamedTuple):
    """The race detectors' records for one array. `state.Extent` explains them."""

    shift: int = 0
    stamps: tuple[int, ...] = (0, 0, 0)
    has_flags: bool = False
    touched: np.ndarray | None = None
    deeds: int = 0

    def fields(self, array: Array, part: Span) -> tuple[int, ...]:
        """An extent's fields from `shift` to `touched`, for a part of the array."""
        first = array.start >> self.shift
        further = ((part.start >> self.shift) - first) * _PAIR_BYTES
        touched = 0 if self.touched is None else self.touched.ctypes.data - first
        return self.shift, *(at and at + further for at in self.stamps), self.has_flags, touched


class ShadowPool:
    """Memory for stamps. It needs no clearing, since a stamp from an earlier launch is ignored."""

    REUSED_BYTES = 2**27

    def __init__(self) -> None:
        self._reused, self._taken = reserve(self.REUSED_BYTES), 0
        self._others: list[np.ndarray] = []

    def take(self, array: Array, uses: list[Use], has_stamps: bool) -> Shadow:
        """Make an array's shadow, with stamps only for the kinds of access that could race."""
        accesses = frozenset().union(*(use.accesses for use in uses))
        shift = min(use.smallest for use in uses).bit_length() - 1
        cells = (array.size >> shift) + 2
        writes = {access & ATOMIC for access in accesses if access & WRITES and has_stamps}
        loads = bool(writes) and any(not access & WRITES for access in accesses)
        kinds = 0 in writes, ATOMIC in writes, loads
        stamps = tuple(self._take(cells * _PAIR_BYTES) if is_used else 0 for is_used in kinds)
        has_flags = any(access & OBSERVES for access in accesses)
        touched = None if array.is_shared else np.zeros(cells, np.uint8)
        return Shadow(shift, stamps, has_flags, touched, reduce(or_, map(deed_of, accesses)))

    def _take(self, size: int) -> int:
        if self._taken + size > self.REUSED_BYTES:
            self._others.append(reserve(size))
            return self._others[-1].ctypes.data
        self._taken += size
        return self._reused.ctypes.data + self._taken - size

    def release(self) -> None:
        self._taken = 0
        self._others.clear()
