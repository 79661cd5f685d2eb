"""Finding races from the accesses and the synchronisation between them, whatever the schedule.

Two accesses race if different threads make them, one writes, not both are atomic, and nothing
orders them. Each cell of memory keeps a pair of stamps for its plain stores, one for its atomic
writes and one for its loads: the oldest that is still unordered, and the newest.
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
from rotadj_harness._virtual_gpu.runtime.state import (
    ATOMIC,
    FENCED_BLOCKS,
    IN_BLOCK,
    WARP,
    WRITES,
    Request,
)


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
    step, is_atomic = 1 << extent.shift, site.access & ATOMIC != 0
    for offset in range(0, site.size, step):
        at = address + offset
        pair = ((at >> extent.shift) - (extent.start >> extent.shift)) * 2 * STAMP_BYTES
        stores = extent.stores and extent.stores + pair
        atomics = extent.atomics and extent.atomics + pair
        loads = extent.loads and extent.loads + pair
        if is_atomic:
            _acquire(machine, atomics, since)
        _check_atomics(machine, thread, index, atomics, since, at)
        if is_atomic or not site.access & WRITES:
            if not _follows_a_repeat(machine, thread, stores, since):
                _check(machine, thread, index, stores, since, at)
            if site.access & WRITES:
                _check(machine, thread, index, loads, since, at)
            _remember(machine, thread, index, atomics if site.access & WRITES else loads, since)
        elif _is_repeat(machine, thread, stores, since, at, offset, step):
            _sign(machine, thread, index, stamp_at(stores + STAMP_BYTES))
        else:
            _check(machine, thread, index, stores, since, at)
            _check(machine, thread, index, loads, since, at)
            _sign(machine, thread, index, stamp_at(stores))
            stamp_at(stores + STAMP_BYTES).time = 0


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
def _check(
    machine: Record, thread: Record, index: int, pair: int, since: int, address: int
) -> None:
    """Report each of a pair of stamps that the access races with. A pair at 0 is empty."""
    for slot in range(2 if pair else 0):
        stamp = stamp_at(pair + slot * STAMP_BYTES)
        if not _is_ordered(machine, thread, stamp, since):
            _conflict(machine, index, stamp, address)


@native
def _check_atomics(
    machine: Record, thread: Record, index: int, pair: int, since: int, address: int
) -> None:
    """An atomic that follows a fence is done, for whoever has read it or a later one."""
    for slot in range(2 if pair else 0):
        stamp = stamp_at(pair + slot * STAMP_BYTES)
        if _is_ordered(machine, thread, stamp, since) or _are_atomic(machine, index, stamp):
            continue
        fenced = machine.fenced[stamp.block % FENCED_BLOCKS]
        if not (machine.launched <= fenced and stamp.time <= machine.acquired):
            _conflict(machine, index, stamp, address)


@native
def _are_atomic(machine: Record, index: int, stamp: Record) -> bool:
    own, other = site_of(machine, index).access, site_of(machine, stamp.site).access
    in_scope = stamp.time >= machine.block_started or not (own | other) & IN_BLOCK
    return own & other & ATOMIC != 0 and in_scope


@native
def _is_a_replica(machine: Record, index: int, stamp: Record) -> bool:
    """Triton has idle threads repeat a small block's loads, and drops what they get.

    So in one block, a load does not race with a store that comes later in the program. If the value
    is used after all, the result is wrong here, since the first thread stores before the rest load.
    """
    first_is_a_load = not site_of(machine, min(index, stamp.site)).access & WRITES
    return machine.has_replicas != 0 and stamp.time >= machine.block_started and first_is_a_load


@rarely
def _conflict(machine: Record, index: int, stamp: Record, address: int) -> None:
    if not (_are_atomic(machine, index, stamp) or _is_a_replica(machine, index, stamp)):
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
def _acquire(machine: Record, atomics: int, since: int) -> None:
    """Reading an atomic write orders what was fenced before it. The whole block is credited."""
    for slot in range(2 if atomics else 0):
        time = stamp_at(atomics + slot * STAMP_BYTES).time
        if time >= since:
            machine.acquired = max(machine.acquired, time)


@native
def _follows_a_repeat(machine: Record, thread: Record, stores: int, since: int) -> bool:
    """Of two plain stores of one value, a reader needs to come after only one."""
    first, second = stamp_at(stores), stamp_at(stores + STAMP_BYTES)
    if not stores or second.time < since:
        return False
    return _is_ordered(machine, thread, first, since) or _is_ordered(machine, thread, second, since)


@native
def _is_repeat(
    machine: Record, thread: Record, stores: int, since: int, address: int, offset: int, size: int
) -> bool:
    """Whether a store puts the value that another thread's unordered store has put."""
    if _is_ordered(machine, thread, stamp_at(stores), since):
        return False
    differences = 0
    for k in range(size):
        differences |= byte_at(address + k).value ^ machine.value[offset + k]
    return differences == 0
