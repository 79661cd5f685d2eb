"""The record of a traced launch: what each instruction has given, and each access to memory."""

from typing import Annotated

from rotadj_emulator._runtime.pointers import address_of, noinline
from rotadj_emulator._runtime.records import U4, Record
from rotadj_emulator._runtime.rows import ROW64, Lanes64
from rotadj_emulator._runtime.state import MOST_THREADS, Machine

MOST_ENTRIES, MOST_ACCESSES = 2**20, 2**22


class Entry(Record):
    """One register that a warp has written, or an instruction of it that only touches memory."""

    row: Lanes64
    thread: int
    """The warp's first thread, plus `MOST_THREADS` for each block before its own."""
    step: U4
    """The index in the program's `logged`."""
    mask: U4
    accesses: int
    """How many accesses have been recorded so far."""


class RecordedAccess(Record):
    """One thread's access. The entry that comes next is its instruction's."""

    address: int
    thread: int
    entry: U4
    site: U4
    size: U4
    is_global: U4


class Recording(Record):
    """The record of some blocks. A count past its array's length says that the rest is lost."""

    entry_count: int
    access_count: int
    entries: Annotated[list[Entry], MOST_ENTRIES]
    accesses: Annotated[list[RecordedAccess], MOST_ACCESSES]


def record_entry(machine: Machine, step: int, mask: int) -> None:
    """Record the row in `machine.values`."""
    recording = Recording.at(machine.recording)
    entry = recording.entries[min(recording.entry_count, MOST_ENTRIES - 1)]
    ROW64.store(entry.row, ROW64.load(address_of(machine.values)))
    entry.thread = machine.block.number * MOST_THREADS + machine.warp.first
    entry.step, entry.mask, entry.accesses = step, mask, recording.access_count
    recording.entry_count += 1


@noinline
def record_access(machine: Machine, site: int, address: int, size: int, is_global: int) -> None:
    recording, thread = Recording.at(machine.recording), machine.thread
    access = recording.accesses[min(recording.access_count, MOST_ACCESSES - 1)]
    access.address, access.size, access.site, access.is_global = address, size, site, is_global
    access.thread = machine.block.number * MOST_THREADS + thread.index
    access.entry = recording.entry_count
    recording.access_count += 1
