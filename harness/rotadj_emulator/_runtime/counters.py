"""Counting by warp: the first lane to do a thing adds to the tally, and the others find it done."""

import numpy as np

from rotadj_emulator._runtime.pointers import Machine, Viewer, entry_at, rarely, thread_at
from rotadj_emulator._runtime.state import (
    ENTRY,
    LOCAL_BYTES,
    MIXER,
    MOST_THREADS,
    SHARED_SLOT,
    SHARED_SLOTS,
    TABLE_BITS,
    WARP,
)

TALLY = np.dtype(
    [
        ("executions", "i8"),  # By warps. Only the first instruction of a straight run has them.
        ("lanes", "i8"),  # The same, by threads.
        ("lines", "i8"),  # The distinct lines of global memory in each request.
        ("sectors", "i8"),
        ("least_sectors", "i8"),  # Those that would hold the same bytes, if they lay together.
        ("used_bytes", "i8"),  # The distinct bytes in each request.
        ("l2_sectors", "i8"),  # Those that go past L1, which keeps all that a block has loaded.
        ("passes", "i8"),  # Through shared memory.
        ("least_passes", "i8"),  # The same without bank conflicts.
        ("local_bytes", "i8"),
    ]
)
"""What the warps have done at one instruction. A request is one warp's access."""

LINE_BITS, SECTOR_BITS, WORD_BITS, BANKS = 7, 5, 2, 32
SECTOR_BYTES, PASS_BYTES = 1 << SECTOR_BITS, BANKS << WORD_BITS
PROBES = 8

_ENTRY_BYTES, _TALLY_BYTES = ENTRY.itemsize, TALLY.itemsize
_FIRST_BITS, _SECOND_BITS, _THIRD_BITS = TABLE_BITS
_LINE, _SECTOR, _BYTES, _CACHED, _WORD, _BANK, _DEPTH = range(1, 8)
_tally_at = Viewer(TALLY)


def count_block(machine: Machine, number: int, context: int) -> int:
    if machine.tallies:
        tally = _tally_at(machine.tallies + number * _TALLY_BYTES)
        tally.executions += _add(machine, _request(machine, number, context), 1) == 0
        tally.lanes += 1
    return 0


def count_access(
    machine: Machine, at: int, number: int, context: int, size: int, skips_l1: int
) -> int:
    if not machine.tallies:
        return 0
    place, key = machine.tallies + number * _TALLY_BYTES, _request(machine, number, context)
    if 0 <= at - machine.local_window < MOST_THREADS * LOCAL_BYTES:
        _tally_at(place).local_bytes += size
    elif 0 <= at - machine.shared_window < SHARED_SLOTS * SHARED_SLOT:
        _count_shared(machine, place, key, at, size)
    else:
        _count_global(machine, place, key, at, size, skips_l1)
    return 0


def _count_shared(machine: Machine, place: int, request: int, at: int, size: int) -> int:
    """Lanes are served by the half-warp for 64 bits, and by the quarter-warp for 128.

    Those that are served together need as many passes as the most different words in one bank.
    """
    lane = thread_at(machine.thread).index % WARP
    tally, key = _tally_at(place), _mixed(request, lane * size // PASS_BYTES)
    for word in range(at >> WORD_BITS, ((at + size - 1) >> WORD_BITS) + 1):
        if _add(machine, _mixed(key + _WORD, word), 1) == 0:
            depth = _add(machine, _mixed(key + _BANK, word % BANKS), 1)
            if _add(machine, _mixed(key + _DEPTH, depth), 1) == 0:
                tally.passes += 1
                tally.least_passes += depth == 0
    return 0


def _count_global(machine: Machine, place: int, key: int, at: int, size: int, skips_l1: int) -> int:
    """A sector's entry has a bit for each address in it that the request has asked for."""
    tally, sector = _tally_at(place), at >> SECTOR_BITS
    asked, own = entry_at(_entry(machine, _mixed(key + _SECTOR, sector))), 1 << at % SECTOR_BYTES
    if asked.count & own:
        return 0
    is_new = asked.count == 0
    asked.count |= own
    before = _add(machine, _mixed(key + _BYTES, 0), size)
    tally.used_bytes += size
    tally.least_sectors += before % SECTOR_BYTES == 0
    if is_new:
        tally.sectors += 1
        tally.lines += _add(machine, _mixed(key + _LINE, at >> LINE_BITS), 1) == 0
        tally.l2_sectors += skips_l1 or _add(machine, _mixed(_CACHED, sector), 1) == 0
    return 0


def _mixed(key: int, value: int) -> int:
    key *= MIXER
    key = (key ^ key >> 29 ^ value) * MIXER
    return key ^ key >> 32


def _request(machine: Machine, number: int, context: int) -> int:
    return _mixed(_mixed(number, context), thread_at(machine.thread).index // WARP)


def _add(machine: Machine, key: int, amount: int) -> int:
    """Add to the running block's count for this key, and return what it was before."""
    entry = entry_at(_entry(machine, key))
    entry.count += amount
    return entry.count - amount


@rarely
def _entry(machine: Machine, key: int) -> int:
    """The address of the running block's entry for a key. A full table forgets another key."""
    start, address = machine.table, 0
    for level in range(3):
        bits = _FIRST_BITS if level == 0 else _SECOND_BITS if level == 1 else _THIRD_BITS
        for probe in range(PROBES):
            address = start + (key + probe & (1 << bits) - 1) * _ENTRY_BYTES
            entry = entry_at(address)
            if entry.time != machine.block_started:
                entry.key, entry.time, entry.count = key, machine.block_started, 0
            if entry.key == key:
                return address
        start += _ENTRY_BYTES << bits
    entry_at(address).key, entry_at(address).count = key, 0
    return address
