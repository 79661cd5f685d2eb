"""Finding races from the accesses and the order between them, whatever the schedule.

Two accesses race if different actors make them, one writes, not both are atomic, and nothing
orders them. Each cell of memory keeps a pair of stamps for its plain stores, one for its atomic
writes and one for its loads: the oldest that is still unordered, and the newest. So a race with a
third one between those two is missed, if the later access is ordered after both.
"""

from rotadj_emulator._runtime.fibers import report
from rotadj_emulator._runtime.ordering import (
    PROXIED_GLOBAL,
    Flag,
    flag_at,
    is_in_view,
    is_ordered,
    observe,
    publish,
    time_in,
)
from rotadj_emulator._runtime.pointers import Byte, rarely, site_of
from rotadj_emulator._runtime.state import (
    ASYNC_PROXY,
    ATOMIC,
    IN_BLOCK,
    MOST_THREADS,
    OBSERVES,
    PHASE_BITS,
    READ_ONLY,
    READS,
    SITE_BITS,
    WRITES,
    Actor,
    Block,
    Extent,
    Machine,
    Request,
    Stamp,
    Thread,
)

_PHASES, _SITES = 2**PHASE_BITS - 1, 2**SITE_BITS - 1
_PAIR_BYTES = 2 * Stamp.dtype.itemsize


def watch(
    machine: Machine, thread: Thread, index: int, extent: Extent, address: int, size: int
) -> None:
    """Check an access by site `index` against the stamps of each cell, and leave its own stamp."""
    access = site_of(machine, index).access
    # Stamps from before this time belong to another launch, or to another block's shared memory.
    since = Block.at(thread.block).started if extent.is_shared else machine.launched
    step = 1 << extent.shift
    if access == READS and size <= step and not extent.atomics:
        # The commonest access, a plain load of one cell after its one store, needs no loop.
        pair = ((address >> extent.shift) - (extent.start >> extent.shift)) * _PAIR_BYTES
        first, second = Stamp.at(extent.stores + pair), Stamp.of(extent.stores + pair, 1)
        if time_in(second) < since and _is_past(machine, thread, first, since):
            _remember(machine, thread, index, extent.loads + pair, since)
            return
    if access & OBSERVES and machine.clocks.has_flags:
        _read_flag(machine, thread, index, address, since)
    for offset in range(0, size, step):
        at = address + offset
        pair = ((at >> extent.shift) - (extent.start >> extent.shift)) * _PAIR_BYTES
        stores = extent.stores and extent.stores + pair
        atomics = extent.atomics and extent.atomics + pair
        loads = extent.loads and extent.loads + pair
        if atomics:
            _check_atomics(machine, thread, index, atomics, since, at)
        if access & ATOMIC or not access & WRITES:
            if not _follows_a_repeat(machine, thread, stores, since):
                _check(machine, thread, index, stores, since, at)
            if access & WRITES:
                _check(machine, thread, index, loads, since, at)
            elif access & (READ_ONLY | ASYNC_PROXY):
                _check_path(machine, thread, index, extent, stores or atomics, since, at)
            _remember(machine, thread, index, atomics if access & WRITES else loads, since)
        elif _is_repeat(machine, thread, stores, since, at, offset, min(step, size - offset)):
            sign(machine, thread, index, Stamp.of(stores, 1))
        else:
            _check(machine, thread, index, stores, since, at)
            _check(machine, thread, index, loads, since, at)
            sign(machine, thread, index, Stamp.at(stores))
            Stamp.of(stores, 1).when = 0
    if access & ATOMIC and access & WRITES and extent.has_flags:
        publish(machine, thread, address, access, since)


@rarely
def _read_flag(machine: Machine, thread: Thread, index: int, address: int, since: int) -> None:
    """Let an atomic read observe its location's `Flag`, if there is one."""
    found = flag_at(machine, address, since, False)
    if found:
        observe(machine, thread, Flag.at(found), site_of(machine, index).access)
        sign(machine, thread, index, Flag.at(found).reader)


def _is_past(machine: Machine, thread: Thread, stamp: Stamp, since: int) -> bool:
    """Whether a stamp cannot race with the thread's next access: it is too old, or ordered."""
    return time_in(stamp) < since or is_ordered(machine, thread, stamp)


def _check(
    machine: Machine, thread: Thread, index: int, pair: int, since: int, address: int
) -> None:
    """Report each of a pair of stamps that the access races with. A pair at 0 is empty."""
    for slot in range(2 if pair else 0):
        stamp = Stamp.of(pair, slot)
        if not _is_past(machine, thread, stamp, since):
            _conflict(machine, thread, index, stamp, address)


@rarely
def _check_atomics(
    machine: Machine, thread: Thread, index: int, pair: int, since: int, address: int
) -> None:
    """Report each of a pair of atomic writes that the access races with.

    A write to a flag is done, for whoever comes after a read of it or of a later one.
    """
    for slot in range(2):
        stamp = Stamp.of(pair, slot)
        if not (_are_atomic(machine, stamp) or _is_past(machine, thread, stamp, since)):
            found = flag_at(machine, address, since, False)
            reader = Flag.at(found).reader
            was_read = found and time_in(reader) >= time_in(stamp)
            if not (was_read and is_ordered(machine, thread, reader)):
                _conflict(machine, thread, index, stamp, address)


@rarely
def _check_path(
    machine: Machine, thread: Thread, index: int, extent: Extent, pair: int, since: int, at: int
) -> None:
    """Report a load that is ordered after a store, but takes a path that may not see it.

    Those paths are the read-only cache, and the async proxy with no proxy fence.
    """
    stamp = Stamp.at(pair)
    if not pair or time_in(stamp) < since or not is_ordered(machine, thread, stamp):
        return
    if machine.signature.access & READ_ONLY:
        report_with(machine, Request.STALE, index, stamp, at)
    elif stamp.actor // MOST_THREADS <= Actor.COPY and not is_in_view(
        machine, thread, stamp, PROXIED_GLOBAL + extent.is_shared
    ):
        report_with(machine, Request.UNFENCED, index, stamp, at)


def _are_atomic(machine: Machine, stamp: Stamp) -> bool:
    """Whether the access in hand and a stamped one are both atomic, in scopes that hold both."""
    own, other = machine.signature.access, site_of(machine, stamp.when & _SITES).access
    in_scope = stamp.block == machine.signature.block or not (own | other) & IN_BLOCK
    return own & other & ATOMIC != 0 and in_scope


def _are_in_step(machine: Machine, thread: Thread, stamp: Stamp) -> bool:
    """Whether two accesses are a load and a later phase's store, in a block that keeps in step.

    Those do not race.
    """
    own, other = machine.signature.access, site_of(machine, stamp.when & _SITES).access
    theirs = stamp.when >> SITE_BITS
    lead = (thread.phase - theirs if own & WRITES else theirs - thread.phase) & _PHASES
    is_a_load = not own & other & WRITES
    return is_a_load and 0 < lead <= _PHASES // 2 and stamp.block == machine.signature.block


@rarely
def _conflict(machine: Machine, thread: Thread, index: int, stamp: Stamp, address: int) -> None:
    """Report a race with an unordered stamp, unless atomics or keeping in step excuse it."""
    if not (_are_atomic(machine, stamp) or _are_in_step(machine, thread, stamp)):
        report_with(machine, Request.RACE, index, stamp, address)


@rarely
def report_with(machine: Machine, kind: Request, index: int, stamp: Stamp, address: int) -> None:
    """Report a hazard between the access by site `index` and a stamped one."""
    machine.report.other_actor, machine.report.other_block = stamp.actor, stamp.block
    machine.report.other_site = stamp.when & _SITES
    report(machine, kind, index, address)


def sign(machine: Machine, thread: Thread, index: int, stamp: Stamp) -> None:
    """Overwrite a stamp with the access in hand."""
    stamp.when = (machine.time << PHASE_BITS | thread.phase & _PHASES) << SITE_BITS | index
    stamp.block, stamp.actor = machine.signature.block, machine.signature.actor


def _remember(machine: Machine, thread: Thread, index: int, pair: int, since: int) -> None:
    """Stamp a pair with the access in hand. The oldest stamp stays while it is still unordered."""
    keeps_oldest = not _is_past(machine, thread, Stamp.at(pair), since)
    sign(machine, thread, index, Stamp.of(pair, keeps_oldest))


def _follows_a_repeat(machine: Machine, thread: Thread, stores: int, since: int) -> bool:
    """Whether the thread comes after one of two plain stores of the same value, which is enough."""
    if not stores or time_in(Stamp.of(stores, 1)) < since:
        return False
    return _is_after_either(machine, thread, stores, since)


@rarely
def _is_after_either(machine: Machine, thread: Thread, pair: int, since: int) -> bool:
    first, second = Stamp.at(pair), Stamp.of(pair, 1)
    return _is_past(machine, thread, first, since) or is_ordered(machine, thread, second)


def _is_repeat(
    machine: Machine, thread: Thread, stores: int, since: int, address: int, offset: int, size: int
) -> bool:
    """Whether a store puts the value that another thread's unordered store has put."""
    if _is_past(machine, thread, Stamp.at(stores), since):
        return False
    differences = 0
    for k in range(size):
        differences |= Byte.at(address + k).value ^ machine.value[offset + k]
    return differences == 0
