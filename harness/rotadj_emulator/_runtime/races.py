"""Finding races from the accesses and the order between them, whatever the schedule.

Two accesses race if different actors make them, one writes, not both are atomic, and nothing
orders them. Each cell of memory keeps a pair of stamps for its atomic writes and one for its loads:
the oldest that is still unordered, and the newest. So a race with a third one between those two is
missed, if the later access is ordered after both.

Two plain stores of one value do not race. But the second must still come after the last access that
met another value, so a cell keeps that stamp beside those of the two stores.
"""

from rotadj_emulator._runtime import accesses, ordering, stamps
from rotadj_emulator._runtime.accesses import ATOMIC, OBSERVES, READ_ONLY, SCOPES, WRITES, Actor
from rotadj_emulator._runtime.detectors import Extent, Shadow
from rotadj_emulator._runtime.lanes import select
from rotadj_emulator._runtime.ordering import is_ordered
from rotadj_emulator._runtime.pointers import Byte, Word, address_of, noinline
from rotadj_emulator._runtime.requests import Request, report
from rotadj_emulator._runtime.rows import BITS64, WARP, Kind, Row
from rotadj_emulator._runtime.stamps import CHANGED, LOADED, SITES, STAMP_BYTES, time_in
from rotadj_emulator._runtime.state import MOST_THREADS, Machine


def watch(machine: Machine, extent: Extent, address: int, size: int) -> None:
    """Check the access in hand against the stamps of each cell, and leave its own stamp."""
    access, shadow = machine.sites[machine.signature.site].access, extent.shadow
    # Stamps from before this time belong to another launch, or to another block's shared memory.
    since = machine.block.started if extent.is_shared else machine.launched
    step, is_a_signal = 1 << shadow.shift, access & ATOMIC and access & WRITES and shadow.has_flags
    machine.time += is_a_signal != 0  # An earlier read of the flag must have an earlier time.
    note(machine, shadow, access, machine.signature.actor)
    if access & OBSERVES and machine.clocks.has_flags:
        _read_flag(machine, address, since)
    for offset in range(0, size, step):
        at = address + offset
        cell = (at >> shadow.shift) * STAMP_BYTES
        stores = shadow.stores and shadow.stores + cell
        atomics = shadow.atomics and shadow.atomics + cell
        loads = shadow.loads and shadow.loads + cell
        if atomics:
            _check_atomics(machine, shadow, atomics, since, at)
        if access & ATOMIC or not access & WRITES:
            if not (stores and _follows_a_repeat(machine, shadow, stores, since)):
                _check(machine, shadow, stores, since, at)
            if access & WRITES:
                _check(machine, shadow, loads, since, at)
            elif access & (READ_ONLY | accesses.ASYNC_PROXY):
                _check_path(machine, extent, stores or atomics, since, at)
            pair = atomics if access & WRITES else loads
            keeps_oldest = not _is_past(machine, Word.at(pair).value, since)
            Word.at(pair + keeps_oldest * shadow.plane).value = stamps.signed(machine)
            shadow.has_later_loads |= keeps_oldest and pair == loads
        else:
            changes = differs(at, address_of(machine.value) + offset, min(step, size - offset))
            _watch_a_store(machine, shadow, since, at, changes)
    if is_a_signal:
        ordering.publish(machine, address, access, since)


def note(machine: Machine, shadow: Shadow, access: int, actor: int) -> None:
    """Record that an array is about to get a stamp."""
    if actor >= MOST_THREADS:
        machine.clocks.has_async = True
        shadow.has_bulk |= actor // MOST_THREADS > Actor.COPY
    if not access & WRITES:
        shadow.loaded = machine.time
    elif access & ATOMIC:
        shadow.updated = machine.time
    else:
        shadow.stored = machine.time


def _watch_a_store(machine: Machine, shadow: Shadow, since: int, at: int, changes: bool) -> None:
    cell = (at >> shadow.shift) * STAMP_BYTES
    stores = shadow.stores + cell
    first, repeat = Word.at(stores).value, Word.at(stores + shadow.plane)
    follows = _is_past(machine, first, since)
    if changes or (follows and _is_past(machine, shadow.has_repeats and repeat.value, since)):
        _check(machine, shadow, stores, since, at)
        _check(machine, shadow, shadow.loads and shadow.loads + cell, since, at)
        dead = since << stamps.TIME_SHIFT
        stamp_a_store(BITS64, shadow, cell, stamps.signed(machine), changes, dead, 1)
        if shadow.has_repeats:
            repeat.value = 0
        return
    if not follows:
        _check_a_repeat(machine, shadow, since, at)
    lanes = Word.at(stores + 3 * shadow.plane)
    lanes.value *= _is_of_the_warp(machine, repeat.value, since)
    lanes.value |= (machine.signature.actor < MOST_THREADS) << machine.thread.index % WARP
    repeat.value, shadow.has_repeats = stamps.signed(machine), True


def _is_of_the_warp(machine: Machine, stamp: int, since: int) -> bool:
    if time_in(stamp) < since or stamps.actor_in(stamp) // WARP != machine.thread.index // WARP:
        return False
    return stamps.block_of(machine, stamp) == machine.block.number


@noinline
def _check_a_repeat(machine: Machine, shadow: Shadow, since: int, at: int) -> None:
    """Report a store of a cell's present value, if it may overtake an access that met another."""
    cell = (at >> shadow.shift) * STAMP_BYTES
    first, is_found = Word.at(shadow.stores + cell).value, False
    is_near = stamps.block_of(machine, first) == machine.signature.block
    if first & CHANGED and machine.in_step and is_near:
        return
    for plane in range(2 if first & (CHANGED | LOADED) and shadow.loads else 0):
        loaded = Word.at(shadow.loads + plane * shadow.plane + cell).value
        is_own = first & CHANGED and stamps.are_of_one_moment(loaded, first)
        if is_own or since <= time_in(loaded) < time_in(first):
            is_found |= is_own != 0 or first & LOADED != 0
            if not is_ordered(machine, loaded):
                _conflict(machine, loaded, at)
    # Where a later load has taken that one's place, the first store is named for it.
    is_apart = first & LOADED and not (is_near or machine.thread.knows.clock)
    if (first & CHANGED or is_apart) and not is_found:
        _conflict(machine, first, at)
    earlier = Word.at(shadow.stores + 2 * shadow.plane + cell).value
    if not _is_past(machine, earlier, since):
        _conflict(machine, earlier, at)


def stamp_a_store(
    kind: Kind, shadow: Shadow, cell: int, own: Row, changes: int, dead: int, mask: int
) -> None:
    """Stamp cells with a plain store, and keep the last access that met another value there.

    Usually that was a load, or the same instruction. A mark then does, and spares the third plane.
    """
    old, loaded = kind.load(shadow.stores + cell), latest_load(kind, shadow, cell)
    stored = old & ~(CHANGED | LOADED)
    if shadow.has_repeats:
        stored = max(stored, kind.load(shadow.stores + shadow.plane + cell))
    is_a_load = changes & (loaded > stored)
    latest = select(changes, max(stored, loaded), select(old & CHANGED != 0, old & ~CHANGED, 0))
    is_own = stamps.are_of_one_moment(latest, own) & (is_a_load | ((latest ^ own) & SITES == 0))
    others = mask & ~is_own & (latest >= dead)
    if others & ~is_a_load:
        kind.blend(shadow.stores + 2 * shadow.plane + cell, latest, others & ~is_a_load)
    marked = select(is_own, own | CHANGED, select(others & is_a_load, own | LOADED, own))
    kind.blend(shadow.stores + cell, marked, mask)


def latest_load(kind: Kind, shadow: Shadow, cell: int) -> Row:
    latest = kind.load(shadow.loads + cell) if shadow.loads else kind.cast(0)
    if shadow.has_later_loads:
        return max(latest, kind.load(shadow.loads + shadow.plane + cell))
    return latest


def differs(first: int, second: int, size: int) -> bool:
    """Whether two runs of bytes differ."""
    if any(Word.at(first, n).value != Word.at(second, n).value for n in range(size // 8)):
        return True
    return any(Byte.at(first, n).value != Byte.at(second, n).value for n in range(size & ~7, size))


@noinline
def _read_flag(machine: Machine, address: int, since: int) -> None:
    """Let an atomic read observe its location's `Flag`, if there is one."""
    if flag := ordering.flag_at(machine, address, since, False):
        ordering.observe(machine, flag, machine.sites[machine.signature.site].access)
        flag.lanes *= _is_of_the_warp(machine, flag.reader, machine.time)
        flag.lanes |= 1 << machine.thread.index % WARP
        flag.reader = stamps.signed(machine)


def _is_past(machine: Machine, stamp: int, since: int) -> bool:
    """Whether a stamp cannot race with the thread's next access: it is too old, or ordered."""
    return time_in(stamp) < since or is_ordered(machine, stamp)


def _check(machine: Machine, shadow: Shadow, pair: int, since: int, at: int) -> None:
    """Report each of a pair of stamps that the access races with. A pair at 0 is empty."""
    for plane in range(2 if pair else 0):
        if not _is_past(machine, stamp := Word.at(pair + plane * shadow.plane).value, since):
            _conflict(machine, stamp, at)


@noinline
def _check_atomics(machine: Machine, shadow: Shadow, pair: int, since: int, at: int) -> None:
    """Report each of a pair of atomic writes that the access races with.

    A write to a flag is done, for whoever comes after a read of it or of a later one.
    """
    for plane in range(2):
        time = time_in(stamp := Word.at(pair + plane * shadow.plane).value)
        if time >= since and not (_are_atomic(machine, stamp) or is_ordered(machine, stamp)):
            flag = ordering.flag_at(machine, at, since, False)
            is_read = flag and time_in(flag.reader) >= time
            if not (flag and is_read and _follows_any(machine, flag.reader, flag.lanes)):
                _conflict(machine, stamp, at)


def _follows_any(machine: Machine, stamp: int, lanes: int) -> bool:
    """Whether the thread comes after a stamp, or is among the lanes of its warp that did alike."""
    is_among = lanes >> machine.thread.index % WARP & 1 != 0 and _is_of_the_warp(machine, stamp, 0)
    return is_among or is_ordered(machine, stamp)


@noinline
def _check_path(machine: Machine, extent: Extent, pair: int, since: int, at: int) -> None:
    """Report a load that is ordered after a store, but takes a path that may not see it.

    Those paths are the read-only cache, and the async proxy with no proxy fence.
    """
    stamp, view = Word.at(pair).value, ordering.PROXIED_GLOBAL + extent.is_shared
    if time_in(stamp) < since or not is_ordered(machine, stamp):
        return
    is_bulk = stamps.actor_in(stamp) // MOST_THREADS > Actor.COPY
    if machine.signature.access & READ_ONLY:
        report_with(machine, Request.STALE, stamp, at)
    elif not (is_bulk or ordering.is_in_view(machine, stamp, view)):
        report_with(machine, Request.UNFENCED, stamp, at)


def _are_atomic(machine: Machine, stamp: int) -> bool:
    """Whether the access in hand and a stamped one are both atomic, in scopes that hold both."""
    own, other = machine.signature.access, machine.sites[stamp & SITES].access
    if not own & other & ATOMIC:
        return False
    if (scope := ordering.scope_of(own | other)) == SCOPES - 1:
        return True
    group = ordering.group_of(machine, stamps.block_of(machine, stamp), scope)
    return group == ordering.group_of(machine, machine.signature.block, scope)


def _are_in_step(machine: Machine, stamp: int) -> bool:
    """Whether two accesses are a load and a later phase's store, in a block that keeps in step."""
    signature, other = machine.signature, machine.sites[stamp & SITES].access
    if not machine.in_step or signature.access & other & WRITES:
        return False
    epoch = stamps.epoch_of(machine, stamp)
    lead = (signature.phase - epoch.phase) * (1 if signature.access & WRITES else -1)
    return lead > 0 and epoch.block == signature.block


@noinline
def _conflict(machine: Machine, stamp: int, address: int) -> None:
    """Report a race with an unordered stamp, unless atomics or keeping in step excuse it."""
    if not (_are_atomic(machine, stamp) or _are_in_step(machine, stamp)):
        report_with(machine, Request.RACE, stamp, address)


@noinline
def report_with(machine: Machine, kind: Request, stamp: int, address: int) -> None:
    """Report a hazard between the access in hand and a stamped one."""
    site, about = machine.signature.site, machine.report
    if not machine.sites[site].reported >> kind & 1:
        about.other_actor, about.other_site = stamps.actor_in(stamp), stamp & SITES
        about.other_block = stamps.block_of(machine, stamp)
        report(machine, kind, site, address)


def _follows_a_repeat(machine: Machine, shadow: Shadow, stores: int, since: int) -> bool:
    """Whether the thread comes after one of several plain stores of one value, which is enough."""
    if time_in(second := shadow.has_repeats and Word.at(stores + shadow.plane).value) < since:
        return False
    first, lanes = Word.at(stores).value, Word.at(stores + 3 * shadow.plane).value
    return _follows_any(machine, second, lanes) or _is_past(machine, first, since)
