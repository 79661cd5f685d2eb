"""Comparing what two cores have touched of an array, for `_device/teams.py`."""

from rotadj_emulator._runtime.rows import BITS8, ROW8, WARP, Kind

READ, WRITTEN, POLLED, UPDATED = 1, 2, 4, 8
"""The modes in which a byte may be accessed. The last two are an atomic read and write."""
EARLY = 17
"""A mode times this is also noted in the high bits, as done before `griddepcontrol.wait`."""


def merge_cells(cells: int, others: int, size: int) -> bool:
    """Add the modes of `others` to `cells`, and return whether one wrote what the other touched."""
    end = size - size % WARP
    clashes = sum(_merge(ROW8, cells + n, others + n) != 0 for n in range(0, end, WARP))
    return clashes + sum(_merge(BITS8, cells + n, others + n) for n in range(end, size)) != 0


def _merge(kind: Kind, cells: int, others: int) -> int:
    if not (second := kind.load(others)) != 0:
        return 0
    first = kind.load(cells)
    kind.store(cells, first | second)
    return (first != 0) & (second != 0) & ((first | second) & WRITTEN != 0)
