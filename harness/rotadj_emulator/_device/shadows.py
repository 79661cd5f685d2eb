"""The memory in which the sanitizer watches an array during one launch."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from rotadj_emulator._device.footprints import Footprint
from rotadj_emulator._device.kernels import Use, mode_of
from rotadj_emulator._device.memory import Array, reserve
from rotadj_emulator._runtime import detectors
from rotadj_emulator._runtime.accesses import ATOMIC, IN_BLOCK, IN_CLUSTER, OBSERVES, WRITES
from rotadj_emulator._runtime.cells import EARLY, READ
from rotadj_emulator._runtime.records import Words, put, start_of
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.stamps import STAMP_BYTES

Uses = tuple[Use, ...]

MOST_EXTENTS = 2**18
REUSED_PLANE = 2**26 + 2**13 + 576  # The odd part spreads a cell's stamps over the cache's sets.
"""The bytes of each plane that last from one launch to the next."""
MOST_IN_HUGE_PAGES = 2**29
"""The largest table that gets huge pages. A kernel may touch only a little of a larger one."""
_RECORD_BYTES = detectors.Shadow.dtype.itemsize
_UNSET = (0,) * len(detectors.Shadow.dtype.names[10:])  # type: ignore[index]


class Shadow(NamedTuple):
    """The race detectors' records of one array. `detectors.Shadow` explains them."""

    address: int = 0
    """Where that record lies."""
    shift: int = 0
    touched: np.ndarray | None = None
    modes: int = 0
    runs: int = 0
    """How many bytes at the end of `touched` stand for runs of cells."""

    @property
    def has_several_readers(self) -> bool:
        return bool(Words(detectors.Shadow, self.address)["has_later_loads"])

    def footprint(self, array: Array, offset: int, is_overlapped: bool) -> Footprint:
        """What the kernel has done to an array, which lies at an offset in its allocation."""
        touched, first = self.touched, array.start >> self.shift
        assert touched is not None

        def detail(bits: int, start: int, stop: int) -> np.ndarray:
            cells = np.arange(array.start + start, array.start + stop) >> self.shift
            runs = touched[-self.runs :][cells // WARP - first // WARP] if self.runs else 0
            return (touched[cells - first] | runs) >> bits & 15

        span, (early, modes) = (offset, offset + array.size), divmod(self.modes, 16)
        before = Footprint(*span, early, partial(detail, 4)) if early else None
        return Footprint(*span, modes, partial(detail, 0), touched.size, is_overlapped, before)


@lru_cache(1024)
def _needs_of(uses: Uses, has_stamps: bool) -> tuple[int, tuple[int, ...], int, tuple[int, int]]:
    """The `shift`, each table's planes, the `modes` and the marks of an array with these uses."""
    accesses = frozenset().union(*(use.accesses for use in uses))
    shift = min(use.smallest for use in uses).bit_length() - 1
    writes = {access & ATOMIC for access in accesses if access & WRITES and has_stamps}
    loads = bool(writes) and any(not access & WRITES for access in accesses)
    planes, every = (4 * (0 in writes), 2 * (ATOMIC in writes), 2 * loads), reduce(or_, accesses)
    marks = every & OBSERVES, every & (IN_BLOCK | IN_CLUSTER)
    return shift, planes, reduce(or_, map(mode_of, accesses)), marks


class ShadowPool:
    """Memory for stamps. It needs no clearing, since a stamp from an earlier launch is ignored."""

    def __init__(self) -> None:
        self._reused, self._taken, self._count = reserve(4 * REUSED_PLANE), 0, 0
        self._records = reserve(MOST_EXTENTS * _RECORD_BYTES, huge_pages=False)
        self._addresses = start_of(self._reused), start_of(self._records)
        self._others: list[np.ndarray] = []

    def take(
        self, array: Array, uses: Uses, has_stamps: bool, touched: np.ndarray | None, overlaps: bool
    ) -> Shadow:
        """Make a shadow with stamps for what could race. Cores that only read share `touched`."""
        shift, planes, modes, marks = _needs_of(uses, has_stamps)
        cells, first = (array.size >> shift) + 2, array.start >> shift
        # A warp's stamps are read together, also where the last of them lie past the array.
        size = (cells + WARP + -cells % 8) * STAMP_BYTES
        plane, tables = self._take(size, planes) if any(planes) else (0, planes)
        stamps = [each and each - first * STAMP_BYTES for each in tables]
        modes *= EARLY if overlaps else 1
        runs, maps = (modes == READ) * (cells // WARP + 2), (0, 0)
        if not array.is_shared:
            touched = np.zeros(cells + runs, np.uint8) if touched is None else touched
            start = start_of(touched)
            maps = start - first, runs and start + cells - first // WARP
        # The values are in the order of the fields of `detectors.Shadow`.
        address = self._addresses[1] + self._count * _RECORD_BYTES
        put(address, shift, *stamps, plane, *maps, modes, *marks, *_UNSET)
        self._count += 1
        return Shadow(address, shift, touched, modes, runs)

    def _take(self, size: int, planes: tuple[int, ...]) -> tuple[int, Sequence[int]]:
        """The distance between planes, and a table for each count of them that is not 0."""
        tables, whole = [], size * sum(map(bool, planes))
        if self._taken + whole <= REUSED_PLANE:
            plane, start = REUSED_PLANE, self._addresses[0] + self._taken
            self._taken += whole
        else:
            self._others.append(pages := reserve(max(planes) * whole))
            plane, start = whole, start_of(pages)
            if size < MOST_IN_HUGE_PAGES:
                with suppress(OSError):  # Not every kernel has them, and they only save time.
                    pages.base.obj.madvise(mmap.MADV_HUGEPAGE)  # type: ignore[union-attr]
        for count in planes:
            tables.append(count and start)
            start += size * bool(count)
        return plane, tables

    def release(self) -> None:
        self._taken = self._count = 0
        self._others.clear()
