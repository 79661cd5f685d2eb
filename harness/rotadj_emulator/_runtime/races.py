"""Finding races from the accesses and the synchronisation between them, whatever the schedule.

Two accesses race if different threads make them, one writes, not both are atomic, and nothing
orders them. Each cell of memory keeps a pair of stamps for its plain stores, one for its atomic
writes and one for its loads: the oldest that is still unordered, and the newest.
"""

from rotadj_emulator._runtime.fibers import report
from rotadj_emulator._runtime.pointers import (
    STAMP_BYTES,
    Extent,
    Machine,
    Stamp,
    Thread,
    byte_at,
    rarely,
    site_of,
    stamp_at,
    thread_at,
)
from rotadj_emulator._runtime.state import (
    ATOMIC,
    FENCED_BLOCKS,
    IN_BLOCK,
    PHASE_BITS,
    WARP,
    WRITES,
    Request,
)

_PHASES = 2**PHASE_BITS - 1


def fence(machine: Machine, reaches_other_blocks: int) -> int:
    """Publish the accesses so far to whoever reads a later atomic write."""
    machine.fenced_in_block = machine.time
    if reaches_other_blocks:
        machine.fenced[machine.block % FENCED_BLOCKS] = machine.time
    machine.time += 1
    return 0


def watch(
    machine: Machine, thread: Thread, index: int, extent: Extent, address: int, size: int
) -> None:
    site = site_of(machine, index)
    # Stamps from before this time belong to another launch, or to another block's shared memory.
    since = machine.block_started if extent.is_shared else machine.launched
    step, is_atomic = 1 << extent.shift, site.access & ATOMIC != 0
    for offset in range(0, size, step):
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
            stamp_at(stores + STAMP_BYTES).when = 0


def _time(stamp: Stamp) -> int:
    return stamp.when >> PHASE_BITS


def _is_ordered(machine: Machine, thread: Thread, stamp: Stamp, since: int) -> bool:
    """Whether the stamped access happens before the running thread's next one."""
    if _time(stamp) < since:
        return True
    if _time(stamp) < machine.block_started:
        return _time(stamp) <= min(machine.fenced[stamp.block % FENCED_BLOCKS], machine.acquired)
    other = stamp.thread
    if other == thread.index or _time(stamp) <= machine.barrier_time:
        return True
    if other // WARP == thread.index // WARP and _time(stamp) <= thread.synced[other % WARP]:
        return True
    return _time(stamp) <= min(machine.fenced_in_block, machine.acquired)


def _check(
    machine: Machine, thread: Thread, index: int, pair: int, since: int, address: int
) -> None:
    """Report each of a pair of stamps that the access races with. A pair at 0 is empty."""
    for slot in range(2 if pair else 0):
        stamp = stamp_at(pair + slot * STAMP_BYTES)
        if not _is_ordered(machine, thread, stamp, since):
            _conflict(machine, index, stamp, address)


def _check_atomics(
    machine: Machine, thread: Thread, index: int, pair: int, since: int, address: int
) -> None:
    """An atomic that follows a fence is done, for whoever has read it or a later one."""
    for slot in range(2 if pair else 0):
        stamp = stamp_at(pair + slot * STAMP_BYTES)
        if not (_is_ordered(machine, thread, stamp, since) or _are_atomic(machine, index, stamp)):
            fenced = machine.fenced[stamp.block % FENCED_BLOCKS]
            if not (machine.launched <= fenced and _time(stamp) <= machine.acquired):
                _conflict(machine, index, stamp, address)


def _are_atomic(machine: Machine, index: int, stamp: Stamp) -> bool:
    own, other = site_of(machine, index).access, site_of(machine, stamp.site).access
    in_scope = _time(stamp) >= machine.block_started or not (own | other) & IN_BLOCK
    return own & other & ATOMIC != 0 and in_scope


def _are_in_step(machine: Machine, index: int, stamp: Stamp) -> bool:
    """Where a block keeps in step, a load does not race with a store of a later phase."""
    own, other = site_of(machine, index).access, site_of(machine, stamp.site).access
    phase = thread_at(machine.thread).phase
    lead = (phase - stamp.when if own & WRITES else stamp.when - phase) & _PHASES
    is_a_load = not own & other & WRITES
    return is_a_load and 0 < lead <= _PHASES // 2 and _time(stamp) >= machine.block_started


@rarely
def _conflict(machine: Machine, index: int, stamp: Stamp, address: int) -> None:
    if not (_are_atomic(machine, index, stamp) or _are_in_step(machine, index, stamp)):
        machine.other_thread, machine.other_block = stamp.thread, stamp.block
        machine.other_site = stamp.site
        report(machine, Request.RACE, index, address)


def _sign(machine: Machine, thread: Thread, index: int, stamp: Stamp) -> None:
    stamp.when = machine.time << PHASE_BITS | thread.phase & _PHASES
    stamp.block = machine.block
    stamp.thread, stamp.site = thread.index, index


def _remember(machine: Machine, thread: Thread, index: int, pair: int, since: int) -> None:
    keeps_oldest = not _is_ordered(machine, thread, stamp_at(pair), since)
    _sign(machine, thread, index, stamp_at(pair + STAMP_BYTES * keeps_oldest))


def _acquire(machine: Machine, atomics: int, since: int) -> None:
    """Reading an atomic write orders what was fenced before it. The whole block is credited."""
    for slot in range(2 if atomics else 0):
        time = _time(stamp_at(atomics + slot * STAMP_BYTES))
        if time >= since:
            machine.acquired = max(machine.acquired, time)


def _follows_a_repeat(machine: Machine, thread: Thread, stores: int, since: int) -> bool:
    """Of two plain stores of one value, a reader needs to come after only one."""
    first, second = stamp_at(stores), stamp_at(stores + STAMP_BYTES)
    if not stores or _time(second) < since:
        return False
    return _is_ordered(machine, thread, first, since) or _is_ordered(machine, thread, second, since)


def _is_repeat(
    machine: Machine, thread: Thread, stores: int, since: int, address: int, offset: int, size: int
) -> bool:
    """Whether a store puts the value that another thread's unordered store has put."""
    if _is_ordered(machine, thread, stamp_at(stores), since):
        return False
    differences = 0
    for k in range(size):
        differences |= byte_at(address + k).value ^ machine.value[offset + k]
    return differences == 0
