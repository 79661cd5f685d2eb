"""Finding races from the accesses and the synchronisation between them, whatever the schedule.

Two accesses race if different threads make them, one writes, not both are atomic, and nothing
orders them. Each cell of memory keeps two writers and two readers: the oldest that is still
unordered, and the newest.
"""

from rotadj_harness._virtual_gpu.runtime.fibers import report
from rotadj_harness._virtual_gpu.runtime.pointers import (
    STAMP_BYTES,
    Record,
    byte_at,
    machine_at,
    native,
    rarely,
    site_of,
    stamp_at,
)
from rotadj_harness._virtual_gpu.runtime.state import ATOMIC, FENCED_BLOCKS, WARP, WRITES, Request

READERS = 2 * STAMP_BYTES  # Their offset in a cell.


def fence(address: int, reaches_other_blocks: int) -> int:
    """Publish the accesses so far to whoever reads a later atomic write."""
    machine = machine_at(address)
    machine.fenced_in_block = machine.time
    if reaches_other_blocks:
        machine.fenced[machine.block % FENCED_BLOCKS] = machine.time
    machine.time += 1
    return 0


@native
def watch(machine: Record, thread: Record, index: int, extent: Record, address: int) -> None:
    site = site_of(machine, index)
    # Stamps from before this time belong to another launch, or to another block's shared memory.
    since = machine.block_started if extent.is_shared else machine.launched
    step = 1 << extent.shift
    for offset in range(0, site.size, step):
        number = (address + offset >> extent.shift) - (extent.start >> extent.shift)
        cell = extent.stamps + number * extent.pitch * STAMP_BYTES
        has_readers = extent.pitch > 2
        if not site.access & WRITES:
            _read(machine, thread, index, cell, since, address + offset)
        elif site.access & ATOMIC:
            _write_atomically(machine, thread, index, cell, since, address + offset, has_readers)
        else:
            is_repeat = _is_repeat(machine, thread, cell, since, address + offset, offset, step)
            _write(machine, thread, index, cell, since, address + offset, has_readers, is_repeat)


@native
def _is_ordered(machine: Record, thread: Record, stamp: Record, since: int) -> bool:
    """Whether the stamped access happens before the running thread's next one."""
    if stamp.time < since:
        return True
    if stamp.time < machine.block_started:
        return stamp.time <= min(machine.fenced[stamp.block % FENCED_BLOCKS], machine.acquired)
    other = int(stamp.thread)
    if other == thread.index or stamp.time <= machine.barrier_time:
        return True
    if other // WARP == thread.index // WARP and stamp.time <= thread.synced[other % WARP]:
        return True
    return stamp.time <= min(machine.fenced_in_block, machine.acquired)


@native
def _is_atomic(machine: Record, stamp: Record) -> bool:
    return site_of(machine, stamp.site).access & ATOMIC != 0


@native
def _check(
    machine: Record, thread: Record, index: int, pair: int, since: int, address: int
) -> None:
    """Report each of a pair of stamps that the access races with."""
    for slot in range(2):
        stamp = stamp_at(pair + slot * STAMP_BYTES)
        if not _is_ordered(machine, thread, stamp, since):
            _conflict(machine, index, stamp, address)


@rarely
def _conflict(machine: Record, index: int, stamp: Record, address: int) -> None:
    if not (site_of(machine, index).access & ATOMIC and _is_atomic(machine, stamp)):
        machine.other_thread, machine.other_block = stamp.thread, stamp.block
        machine.other_site = stamp.site
        report(machine, Request.RACE, index, address)


@native
def _sign(machine: Record, thread: Record, index: int, stamp: Record) -> None:
    stamp.time, stamp.block = machine.time, machine.block
    stamp.thread, stamp.site = thread.index, index


@native
def _remember(machine: Record, thread: Record, index: int, pair: int, since: int) -> None:
    keeps_oldest = not _is_ordered(machine, thread, stamp_at(pair), since)
    _sign(machine, thread, index, stamp_at(pair + STAMP_BYTES * keeps_oldest))


@native
def _acquire(machine: Record, cell: int, since: int) -> None:
    """Reading an atomic write orders what was fenced before it. The whole block is credited."""
    for slot in range(2):
        stamp = stamp_at(cell + slot * STAMP_BYTES)
        if stamp.time >= since and _is_atomic(machine, stamp):
            machine.acquired = max(machine.acquired, stamp.time)


@native
def _read(machine: Record, thread: Record, index: int, cell: int, since: int, address: int) -> None:
    if site_of(machine, index).access & ATOMIC:
        _acquire(machine, cell, since)
    if not _follows_a_repeat(machine, thread, cell, since):
        _check(machine, thread, index, cell, since, address)
    _remember(machine, thread, index, cell + READERS, since)


@native
def _follows_a_repeat(machine: Record, thread: Record, cell: int, since: int) -> bool:
    """Of two plain stores of one value, a reader needs to come after only one."""
    first, second = stamp_at(cell), stamp_at(cell + STAMP_BYTES)
    if second.time < since or _is_atomic(machine, first) or _is_atomic(machine, second):
        return False
    return _is_ordered(machine, thread, first, since) or _is_ordered(machine, thread, second, since)


@native
def _write_atomically(
    machine: Record, thread: Record, index: int, cell: int, since: int, address: int, readers: bool
) -> None:
    _acquire(machine, cell, since)
    _check(machine, thread, index, cell, since, address)
    if readers:
        _check(machine, thread, index, cell + READERS, since, address)
    _remember(machine, thread, index, cell, since)


@native
def _is_repeat(
    machine: Record, thread: Record, cell: int, since: int, address: int, offset: int, size: int
) -> bool:
    """Whether a store puts the value that another thread's unordered store has put."""
    first, second = stamp_at(cell), stamp_at(cell + STAMP_BYTES)
    if _is_ordered(machine, thread, first, since) or _is_atomic(machine, first):
        return False
    if second.time >= since and _is_atomic(machine, second):
        return False
    differences = 0
    for k in range(size):
        differences |= byte_at(address + k).value ^ machine.value[offset + k]
    return differences == 0


@native
def _write(
    machine: Record,
    thread: Record,
    index: int,
    cell: int,
    since: int,
    address: int,
    readers: bool,
    is_repeat: bool,
) -> None:
    if is_repeat:
        _sign(machine, thread, index, stamp_at(cell + STAMP_BYTES))
        return
    _check(machine, thread, index, cell, since, address)
    if readers:
        _check(machine, thread, index, cell + READERS, since, address)
    _sign(machine, thread, index, stamp_at(cell))
    stamp_at(cell + STAMP_BYTES).time = 0
