"""The profiler's counters, by warp.

The first lane to do a thing counts it, and the others find it done.
"""

from rotadj_emulator._runtime.pointers import rarely
from rotadj_emulator._runtime.records import Record
from rotadj_emulator._runtime.state import (
    LOCAL_BYTES,
    MIXER,
    MOST_THREADS,
    SHARED_WINDOW,
    WARP,
    Block,
    Machine,
    Thread,
)

LINE_BITS, SECTOR_BITS, WORD_BITS, BANKS = 7, 5, 2, 32
SECTOR_BYTES, PASS_BYTES = 1 << SECTOR_BITS, BANKS << WORD_BITS

PROBES = 8
TABLE_BITS = 14, 18, 24
"""The sizes of the hash table's levels, in bits. The small ones keep a small block in the cache."""


class Tally(Record):
    """What the warps have done at one instruction. A request is one warp's access."""

    executions: int
    """How often a warp ran the instruction. Only the first of a straight run is counted."""
    lanes: int
    """How often a thread ran the instruction, counted at the same place."""
    lines: int
    """The distinct cache lines of global memory, summed over the requests."""
    sectors: int
    """The distinct sectors of global memory, summed over the requests."""
    least_sectors: int
    """The sectors that would hold the same bytes, if those lay together."""
    used_bytes: int
    """The distinct bytes of global memory, summed over the requests."""
    l2_sectors: int
    """The sectors that go past L1, which is taken to keep all that a block has loaded."""
    passes: int
    """The passes through shared memory, with its bank conflicts."""
    least_passes: int
    """The passes through shared memory, if there were no bank conflicts."""
    local_bytes: int


class Entry(Record):
    """A slot in the hash table of what the running block's warps have done already."""

    key: int
    time: int
    count: int


_ENTRY_BYTES = Entry.dtype.itemsize
_FIRST_BITS, _SECOND_BITS, _THIRD_BITS = TABLE_BITS
_LINE, _SECTOR, _BYTES, _CACHED, _WORD, _BANK, _DEPTH = range(1, 8)
"""The kinds of key in the hash table."""


def count_block(machine: Machine, number: int, context: int) -> int:
    """Count one thread's entry into a straight run of instructions."""
    if machine.tallies:
        tally = Tally.of(machine.tallies, number)
        tally.executions += _add(machine, _request(machine, number, context), 1) == 0
        tally.lanes += 1
    return 0


def count_access(
    machine: Machine, at: int, number: int, context: int, size: int, skips_l1: int
) -> int:
    """Count one thread's access to local, shared or global memory."""
    if not machine.tallies:
        return 0
    tally, key = Tally.of(machine.tallies, number), _request(machine, number, context)
    block = Block.at(machine.block)
    in_cluster = at - block.shared_window + block.rank * SHARED_WINDOW
    if 0 <= at - block.local_window < MOST_THREADS * LOCAL_BYTES:
        tally.local_bytes += size
    elif 0 <= in_cluster < machine.cluster_size * SHARED_WINDOW:
        _count_shared(machine, tally, key, at, size)
    else:
        _count_global(machine, tally, key, at, size, skips_l1)
    return 0


def count_bulk(machine: Machine, number: int, size: int) -> int:
    """Count a bulk copy, which goes between L2 and shared memory, past L1."""
    if machine.tallies:
        tally = Tally.of(machine.tallies, number)
        tally.used_bytes += size
        tally.l2_sectors += (size + SECTOR_BYTES - 1) // SECTOR_BYTES
    return 0


def _count_shared(machine: Machine, tally: Tally, request: int, at: int, size: int) -> int:
    """Count the passes that an access to shared memory adds to its warp's request.

    Lanes are served by the half-warp for 64 bits, and by the quarter-warp for 128. Those that are
    served together need as many passes as the most different words in one bank.
    """
    lane = Thread.at(machine.thread).index % WARP
    key = _mixed(request, lane * size // PASS_BYTES)
    for word in range(at >> WORD_BITS, ((at + size - 1) >> WORD_BITS) + 1):
        if _add(machine, _mixed(key + _WORD, word), 1) == 0:
            depth = _add(machine, _mixed(key + _BANK, word % BANKS), 1)
            if _add(machine, _mixed(key + _DEPTH, depth), 1) == 0:
                tally.passes += 1
                tally.least_passes += depth == 0
    return 0


def _count_global(
    machine: Machine, tally: Tally, key: int, at: int, size: int, skips_l1: int
) -> int:
    """Count the bytes, sectors and lines that a global access adds to its warp's request.

    A sector's entry has a bit for each address in it that the request has asked for.
    """
    sector = at >> SECTOR_BITS
    asked, own = Entry.at(_entry(machine, _mixed(key + _SECTOR, sector))), 1 << at % SECTOR_BYTES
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
    """The key that all lanes of the running warp share for one execution of an instruction."""
    return _mixed(_mixed(number, context), Thread.at(machine.thread).index // WARP)


def _add(machine: Machine, key: int, amount: int) -> int:
    """Add to the running block's count for this key, and return what it was before."""
    entry = Entry.at(_entry(machine, key))
    entry.count += amount
    return entry.count - amount


@rarely
def _entry(machine: Machine, key: int) -> int:
    """The address of the running block's entry for a key. A full table forgets another key."""
    start, address, now = machine.table, 0, Block.at(machine.block).started
    for level in range(3):
        bits = _FIRST_BITS if level == 0 else _SECOND_BITS if level == 1 else _THIRD_BITS
        for probe in range(PROBES):
            address = start + (key + probe & (1 << bits) - 1) * _ENTRY_BYTES
            entry = Entry.at(address)
            if entry.time != now:
                entry.key, entry.time, entry.count = key, now, 0
            if entry.key == key:
                return address
        start += _ENTRY_BYTES << bits
    Entry.at(address).key, Entry.at(address).count = key, 0
    return address
