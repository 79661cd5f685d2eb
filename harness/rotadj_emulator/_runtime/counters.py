"""The profiler's counters. A request is one warp's access."""

from rotadj_emulator._ptx.traits import WIDEST
from rotadj_emulator._runtime.lanes import count, lanes_in, lowest
from rotadj_emulator._runtime.records import Record
from rotadj_emulator._runtime.rows import ROW64, WARP
from rotadj_emulator._runtime.state import Machine, in_local, in_shared

LINE_BITS, SECTOR_BITS, WORD_BITS, BANKS = 7, 5, 2, 32
SECTOR_BYTES, PASS_BYTES = 1 << SECTOR_BITS, BANKS << WORD_BITS

CACHED_BITS, PROBES = 22, 8
"""The size of the table of the sectors in L1, and how many places a look-up tries."""


class Tally(Record):
    """What the warps have done at one instruction."""

    executions: int
    """How often a warp ran the instruction. Only the first of a basic block is counted."""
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


class Cached(Record):
    """A sector that the block which started at `time` has loaded."""

    sector: int
    time: int


def count_block(machine: Machine, number: int, mask: int) -> None:
    """Count a warp's entry into a basic block."""
    tally = Tally.at(machine.tallies, number)
    tally.executions += 1
    tally.lanes += count(mask)


def count_access(
    machine: Machine, number: int, mask: int, size: int, skips_l1: int, neighbours: int
) -> None:
    """Count an access to local, shared or global memory, at the whole `machine.addresses`."""
    tally, addresses = Tally.at(machine.tallies, number), ROW64.load(machine.addresses)
    local, shared = in_local(machine, addresses), in_shared(machine, addresses)
    tally.local_bytes += count(mask & local) * size
    merged = _merged_size(machine, mask, size, neighbours)
    if merged == size or machine.addresses[lowest(mask)] % merged == 0:
        _count_shared(machine, tally, mask & shared, merged, not skips_l1)
    _count_global(machine, tally, mask & ~local & ~shared, size, skips_l1)


def count_bulk(machine: Machine, number: int, size: int) -> None:
    """Count a bulk copy, which goes between L2 and shared memory, past L1."""
    tally = Tally.at(machine.tallies, number)
    tally.used_bytes += size
    tally.l2_sectors += (size + SECTOR_BYTES - 1) // SECTOR_BYTES


def _alike(machine: Machine, lane: int, bits: int) -> int:
    """The lanes whose address agrees with one lane's, in the bits of a mask."""
    return (ROW64.load(machine.addresses) ^ machine.addresses[lane]) & bits == 0


def _distinct(machine: Machine, mask: int, shift: int) -> int:
    """The first lane for each distinct piece of `2**shift` bytes."""
    firsts = 0
    while mask:
        firsts |= mask & -mask
        mask &= ~_alike(machine, lowest(mask), -1 << shift)
    return firsts


def _merged_size(machine: Machine, mask: int, size: int, neighbours: int) -> int:
    """The size of the wide load that the assembler makes of a load and its neighbours.

    It must prove that all lanes are aligned, and is taken to succeed whenever they are.
    """
    wide = WIDEST if mask and neighbours else size
    while wide > size:
        offset, whole = machine.addresses[lowest(mask)] % wide, (1 << wide) - 1
        is_aligned = mask & ~_alike(machine, lowest(mask), wide - 1) == 0
        if is_aligned and neighbours >> WIDEST - offset & whole == whole:
            return wide
        wide //= 2
    return size


def _are_paired(machine: Machine, mask: int, distance: int) -> bool:
    """Whether each lane has the same address as lane `lane ^ distance`, if that takes part."""
    at = machine.addresses
    return all(at[n] == at[n ^ distance] or not mask >> (n ^ distance) & 1 for n in lanes_in(mask))


def _count_shared(machine: Machine, tally: Tally, mask: int, size: int, loads: bool) -> None:
    """Count the passes of a request to shared memory.

    Lanes are served by the half-warp for 64 bits, and by the quarter-warp for 128. A load serves
    twice as many if they share addresses in pairs. Those that are served together need as many
    passes as the most different words in one bank.
    """
    width = min(PASS_BYTES // size, WARP)
    if loads and width < WARP and (_are_paired(machine, mask, 1) or _are_paired(machine, mask, 2)):
        width *= 2
    for first in range(0, WARP, width):
        words, depth = _distinct(machine, mask & (1 << width) - 1 << first, WORD_BITS), 0
        for lane in lanes_in(words):
            depth = max(depth, count(words & _alike(machine, lane, BANKS - 1 << WORD_BITS)))
        tally.passes += depth
        tally.least_passes += depth > 0


def _count_global(machine: Machine, tally: Tally, mask: int, size: int, skips_l1: int) -> None:
    """Count the bytes, sectors and lines of a request to global memory."""
    used, sectors = count(_distinct(machine, mask, 0)) * size, _distinct(machine, mask, SECTOR_BITS)
    tally.used_bytes += used
    tally.least_sectors += (used + SECTOR_BYTES - 1) // SECTOR_BYTES
    tally.sectors += count(sectors)
    tally.lines += count(_distinct(machine, sectors, LINE_BITS))
    for lane in lanes_in(sectors):
        tally.l2_sectors += skips_l1 or _misses(machine, machine.addresses[lane] >> SECTOR_BITS)


def _misses(machine: Machine, sector: int) -> bool:
    """Whether the running block loads a sector for the first time. A full table forgets it."""
    now, home = machine.block.started, sector + (sector >> CACHED_BITS) * 0x9E375
    for probe in range(PROBES):
        entry = Cached.at(machine.cached, (home + probe * 0x1F351) % 2**CACHED_BITS)
        if entry.time != now:
            entry.sector, entry.time = sector, now
            break
        if entry.sector == sector:
            return False
    return True
