"""Counting by warp: the first lane to do a thing adds to the tally, and the others find it done."""

from rotadj_harness._virtual_gpu.runtime.pointers import (
    Record,
    entry_at,
    machine_at,
    native,
    rarely,
    tally_at,
    thread_at,
)
from rotadj_harness._virtual_gpu.runtime.state import (
    ENTRY,
    LOCAL_BYTES,
    MIXER,
    MOST_THREADS,
    SHARED_SLOT,
    SHARED_SLOTS,
    TABLE_BITS,
    TALLY,
    WARP,
)

LINE_BITS, SECTOR_BITS, WORD_BITS, BANKS = 7, 5, 2, 32
PROBES = 8

_ENTRY_BYTES, _TALLY_BYTES = ENTRY.itemsize, TALLY.itemsize
_LINE, _SECTOR, _WORD, _BANK, _PASSES = range(1, 6)


def count_block(address: int, number: int, context: int) -> int:
    machine = machine_at(address)
    if machine.tallies and _bump(machine, _execution(machine, number, context)) == 1:
        tally_at(machine.tallies + number * _TALLY_BYTES).executions += 1
    return 0


def count_access(address: int, number: int, context: int, at: int, size: int) -> int:
    """Shared memory needs as many passes as the most different words that one bank is asked for."""
    machine = machine_at(address)
    if not machine.tallies or 0 <= at - machine.local_window < MOST_THREADS * LOCAL_BYTES:
        return 0
    tally, key = (
        tally_at(machine.tallies + number * _TALLY_BYTES),
        _execution(machine, number, context),
    )
    if 0 <= at - machine.shared_window < SHARED_SLOTS * SHARED_SLOT:
        for word in range(at >> WORD_BITS, ((at + size - 1) >> WORD_BITS) + 1):
            if _bump(machine, _mixed(key + _WORD, word)) == 1:
                depth = _bump(machine, _mixed(key + _BANK, word % BANKS))
                tally.passes += _bump(machine, _mixed(key + _PASSES, depth)) == 1
    elif _bump(machine, _mixed(key + _SECTOR, at >> SECTOR_BITS)) == 1:
        tally.sectors += 1
        tally.lines += _bump(machine, _mixed(key + _LINE, at >> LINE_BITS)) == 1
    return 0


@native
def _mixed(key: int, value: int) -> int:
    key *= MIXER
    key = (key ^ key >> 29 ^ value) * MIXER
    return key ^ key >> 32


@native
def _execution(machine: Record, number: int, context: int) -> int:
    return _mixed(_mixed(number, context), thread_at(machine.thread).index // WARP)


@rarely
def _bump(machine: Record, key: int) -> int:
    """How often the running block has come with this key, this time included."""
    start = machine.table
    for bits in TABLE_BITS:
        for probe in range(PROBES):
            entry = entry_at(start + (key + probe & (1 << bits) - 1) * _ENTRY_BYTES)
            if entry.time != machine.block_started:
                entry.key, entry.time, entry.count = key, machine.block_started, 0
            if entry.key == key:
                entry.count += 1
                return entry.count
        start += _ENTRY_BYTES << bits
    return 1
