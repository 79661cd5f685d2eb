"""Counting by warp: the first lane to do a thing adds to the tally, and the others find it done."""

from rotadj_emulator._runtime.pointers import entry_at, rarely, tally_at
from rotadj_emulator._runtime.state import (
    ENTRY,
    LOCAL_BYTES,
    MIXER,
    MOST_THREADS,
    SHARED_SLOT,
    SHARED_SLOTS,
    TABLE_BITS,
    TALLY,
    WARP,
    Block,
    Machine,
    Thread,
)

LINE_BITS, SECTOR_BITS, WORD_BITS, BANKS = 7, 5, 2, 32
PROBES = 8

_ENTRY_BYTES, _TALLY_BYTES = ENTRY.itemsize, TALLY.itemsize
_FIRST_BITS, _SECOND_BITS, _THIRD_BITS = TABLE_BITS
_LINE, _SECTOR, _WORD, _BANK, _PASSES = range(1, 6)


def count_block(machine: Machine, number: int, context: int) -> int:
    if machine.tallies and _bump(machine, _execution(machine, number, context)) == 1:
        tally_at(machine.tallies + number * _TALLY_BYTES).executions += 1
    return 0


def count_access(machine: Machine, number: int, context: int, at: int, size: int) -> int:
    """Shared memory needs as many passes as the most different words that one bank is asked for."""
    if (
        not machine.tallies
        or 0 <= at - Block.at(machine.block).local_window < MOST_THREADS * LOCAL_BYTES
    ):
        return 0
    tally, key = (
        tally_at(machine.tallies + number * _TALLY_BYTES),
        _execution(machine, number, context),
    )
    if 0 <= at - Block.at(machine.block).shared_window < SHARED_SLOTS * SHARED_SLOT:
        for word in range(at >> WORD_BITS, ((at + size - 1) >> WORD_BITS) + 1):
            if _bump(machine, _mixed(key + _WORD, word)) == 1:
                depth = _bump(machine, _mixed(key + _BANK, word % BANKS))
                tally.passes += _bump(machine, _mixed(key + _PASSES, depth)) == 1
    elif _bump(machine, _mixed(key + _SECTOR, at >> SECTOR_BITS)) == 1:
        tally.sectors += 1
        tally.lines += _bump(machine, _mixed(key + _LINE, at >> LINE_BITS)) == 1
    return 0


def _mixed(key: int, value: int) -> int:
    key *= MIXER
    key = (key ^ key >> 29 ^ value) * MIXER
    return key ^ key >> 32


def _execution(machine: Machine, number: int, context: int) -> int:
    return _mixed(_mixed(number, context), Thread.at(machine.thread).index // WARP)


@rarely
def _bump(machine: Machine, key: int) -> int:
    """How often the running block has come with this key, this time included."""
    start = machine.table
    for level in range(3):
        bits = _FIRST_BITS if level == 0 else _SECOND_BITS if level == 1 else _THIRD_BITS
        for probe in range(PROBES):
            entry = entry_at(start + (key + probe & (1 << bits) - 1) * _ENTRY_BYTES)
            if entry.time != Block.at(machine.block).started:
                entry.key, entry.time, entry.count = key, Block.at(machine.block).started, 0
            if entry.key == key:
                entry.count += 1
                return entry.count
        start += _ENTRY_BYTES << bits
    return 1
