"""Which bytes an operation on a stream has touched, and whether two operations clash."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rotadj_emulator._runtime.cells import POLLED, READ, UPDATED, WRITTEN

_RACES = {READ: WRITTEN | UPDATED, POLLED: WRITTEN, UPDATED: READ | WRITTEN}
_RACES[WRITTEN] = READ | WRITTEN | POLLED | UPDATED
_CLASHES = np.zeros(16, np.uint8)
"""For each set of modes, the modes that race with it."""
for _mode, _others in _RACES.items():
    _CLASHES[np.arange(16) & _mode != 0] |= _others
_PIECE = 2**22


class Footprint(NamedTuple):
    """The bytes that an operation has touched, counted from the start of their allocation."""

    start: int
    stop: int
    modes: int
    """All the modes in which any of the bytes may have been accessed."""
    detail: Callable[[int, int], np.ndarray] | None = None
    """A function that gives the modes for each byte of a part. Without it, all bytes are alike."""
    weight: int = 0
    """How many bytes of memory the detail holds."""
    is_overlapped: bool = False
    """Whether this is of a kernel that a programmatic dependent launch would overlap."""
    early: "Footprint | None" = None
    """What such a launch has touched before it waited for the one before."""

    def of_part(self, start: int, stop: int) -> np.ndarray:
        """The modes for each byte from `start` to `stop`."""
        if self.detail:
            return self.detail(start - self.start, stop - self.start)
        return np.full(stop - start, self.modes, np.uint8)


class Clash(NamedTuple):
    """The byte at which two operations race."""

    offset: int
    first: int
    """The modes of the first operation at that byte."""
    second: int
    """The modes of the second operation at that byte."""


def clash(first: Footprint, second: Footprint) -> Clash | None:
    """The first byte that one footprint writes and the other touches, unless both are atomic."""
    start, stop = max(first.start, second.start), min(first.stop, second.stop)
    for at in range(start, stop, _PIECE) if _CLASHES[first.modes] & second.modes else ():
        a, b = (each.of_part(at, min(at + _PIECE, stop)) for each in (first, second))
        if (found := _CLASHES[a] & b).any():
            n = int(found.astype(bool).argmax())
            return Clash(at + n, int(a[n]), int(b[n]))
    return None


def of_view(start: int, shape: Sequence[int], strides: Sequence[int], modes: int) -> Footprint:
    """The footprint of a whole array. Its last axis is the bytes of one element."""
    size = count = 1
    for length, stride in zip(shape, strides, strict=True):
        size, count = size + (length - 1) * stride, count * (length if stride else 1)

    def detail(first: int, last: int) -> np.ndarray:
        marks = np.zeros(size, np.uint8)
        np.lib.stride_tricks.as_strided(marks, shape, strides)[...] = modes
        return marks[first:last]

    return Footprint(start, start + size, modes, detail if count < size else None)
