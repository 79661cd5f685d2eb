"""The filter's part in finding races: it checks and stamps the cells of a whole warp's access.

Of order it knows only barriers and `cp.async`, and nothing of clocks.

A load or an atomic in shared memory is only logged. The log is stamped if another kind of access to
the same bytes may follow before the block's next barrier, and is otherwise dropped.
"""

from rotadj_emulator._runtime.accesses import ASYNC_PROXY, ATOMIC, READ_ONLY, READS, WRITES, Actor
from rotadj_emulator._runtime.detectors import Extent, Reach, Shadow, Sight
from rotadj_emulator._runtime.lanes import any_bits, count, lanes_in, lowest
from rotadj_emulator._runtime.pointers import address_of, core, noinline
from rotadj_emulator._runtime.races import differs, latest_load, note, stamp_a_store
from rotadj_emulator._runtime.records import Pointer, Record
from rotadj_emulator._runtime.rows import ALL, BITS64, LANES, ROW32, ROW64, WARP, Kind, Row
from rotadj_emulator._runtime.stamps import ACTOR, SITE_BITS, STAMP_BYTES, TIME_SHIFT
from rotadj_emulator._runtime.state import MOST_THREADS, Machine

LOG_ENTRIES = 2048
_UPDATE = ATOMIC | WRITES
_THREAD, _LANE = MOST_THREADS - 1 << SITE_BITS, WARP - 1 << SITE_BITS
_KIND, _COPY = ACTOR & ~_THREAD, Actor.COPY * MOST_THREADS << SITE_BITS


class LoggedAccess(Record):
    """One warp's access to shared memory."""

    reach: Reach
    mask: int
    stamp: int
    """The stamp of the warp's first lane."""
    shadow: Pointer[Shadow]
    synced: int


def reached(reach: Reach, lane: int) -> int:
    return reach.first + (reach.offsets[lane] << 32 >> 32)


@core
def clear_of_races(machine: Machine, index: int, extent: Extent, mask: int) -> int:
    """Check and leave the stamps of the lanes, up to the first that may race."""
    block, warp, reach = machine.block, machine.warp, machine.reach
    site, shadow, log = machine.sites[index], extent.shadow, machine.log
    is_private = extent.is_shared and machine.cluster_size == 1 and not shadow.has_bulk
    may_order_or_race = shadow.has_flags or (shadow.has_scopes and not is_private)
    if site.access & ASYNC_PROXY or (site.access & ATOMIC and may_order_or_race):
        return 0
    actor = machine.signature.kind * MOST_THREADS + warp.first
    stamp = machine.time << TIME_SHIFT | actor << SITE_BITS | index
    loads, latest = site.access == READS, max(shadow.stored, shadow.updated)
    is_near = reach.start < shadow.log_stop and reach.stop > shadow.log_start
    is_logged = is_private and warp.learned <= block.barrier_time + 1
    if site.access & ATOMIC:
        latest = max(shadow.stored, shadow.loaded)
        is_logged = is_logged and latest <= block.copies_done
    else:
        is_logged = is_logged and loads and shadow.updated <= block.copies_done
    if not is_logged and shadow.logged == log.serial and is_near:
        flush_log(machine)
    note(machine, shadow, site.access, actor)
    if not is_logged or latest > block.copies_done:
        _look(machine, extent.is_shared, is_private, warp.synced, warp.learned)
        mask = _sweep(machine, reach, shadow, stamp, mask, True, not is_logged)
    if is_logged and mask:
        _log(machine, shadow, stamp, mask)
    return mask


def _look(machine: Machine, is_shared: int, is_private: int, synced: int, learned: int) -> None:
    """Fill in `machine.sight`. Only the block's own threads reach memory that `is_private`."""
    block, sight = machine.block, machine.sight
    sight.started, sight.learned = block.started << TIME_SHIFT, learned << TIME_SHIFT
    sight.since = sight.started if is_shared else machine.launched << TIME_SHIFT
    sight.barrier, sight.synced = block.barrier_time + 1 << TIME_SHIFT, synced + 1 << TIME_SHIFT
    sight.copies = block.copies_done + 1 << TIME_SHIFT
    sight.dead = max(sight.since, sight.copies) if is_private else sight.since
    sight.alone = sight.started if is_private else machine.signature.since << TIME_SHIFT


def _log(machine: Machine, shadow: Shadow, stamp: int, mask: int) -> None:
    log, reach = machine.log, machine.reach
    if log.count == LOG_ENTRIES:
        flush_log(machine)
    entry = LoggedAccess.at(log.entries, log.count)
    log.count += 1
    ROW32.store(entry.reach.offsets, ROW32.load(reach.offsets))
    entry.reach.first, entry.reach.is_run, entry.mask = reach.first, reach.is_run, mask
    entry.stamp, entry.shadow, entry.synced = stamp, shadow, machine.warp.synced
    if shadow.logged != log.serial:
        shadow.logged, shadow.log_start, shadow.log_stop = log.serial, reach.start, reach.stop
    shadow.log_start = min(shadow.log_start, reach.start)
    shadow.log_stop = max(shadow.log_stop, reach.stop)


@noinline
def flush_log(machine: Machine) -> None:
    """Stamp the accesses that the running block has logged."""
    for number in range(machine.log.count):
        entry = LoggedAccess.at(machine.log.entries, number)
        _look(machine, True, True, entry.synced, 0)
        _sweep(machine, entry.reach, entry.shadow, entry.stamp, entry.mask, False, True)
    drop_log(machine)


def drop_log(machine: Machine) -> None:
    machine.log.count = 0
    machine.log.serial += 1


@noinline
def _sweep(
    machine: Machine, reach: Reach, shadow: Shadow, stamp: int, mask: int, checks: int, stamps: int
) -> int:
    """Go over the lanes' cells, and return the lanes that are clear. `stamp` is that of lane 0."""
    site = machine.sites[stamp % 2**SITE_BITS]
    if reach.is_run:
        return _sweep_a_run(machine, reach, shadow, stamp, mask, checks, stamps)
    # The commonest loops are compiled apart, with no question inside about the kind of access.
    if site.size == 1 << shadow.shift and checks and stamps:
        if site.access == WRITES:
            return _sweep_lanes(machine, reach, shadow, stamp, mask, WRITES, 1, True, True)
        if site.access == READS:
            return _sweep_lanes(machine, reach, shadow, stamp, mask, READS, 1, True, True)
        if site.access & ATOMIC:
            return _sweep_lanes(machine, reach, shadow, stamp, mask, _UPDATE, 1, True, True)
    cells = site.size >> shadow.shift
    return _sweep_lanes(machine, reach, shadow, stamp, mask, site.access, cells, checks, stamps)


def _sweep_lanes(
    machine: Machine, reach: Reach, shadow: Shadow, stamp: int, mask: int,
    access: int, cells: int, checks: int, stamps: int,
) -> int:  # fmt: skip
    sight, shift = machine.sight, shadow.shift & 63
    for lane in lanes_in(mask):
        address, own = reached(reach, lane), stamp + (lane << SITE_BITS)
        for n in range(cells if checks else 0):
            cell = ((address >> shift) + n) * STAMP_BYTES
            if not _are_clear(BITS64, sight, shadow, access, cell, own) & 1:
                return mask & (1 << lane) - 1
        for n in range(cells if stamps else 0):
            value = address_of(machine.values) + (lane * cells + n << shift)
            _leave(BITS64, sight, shadow, access, address + (n << shift), value, own, 1)
    return mask


def _sweep_a_run(
    machine: Machine, reach: Reach, shadow: Shadow, stamp: int, mask: int, checks: int, stamps: int
) -> int:
    """Go over neighbouring cells a row at a time. Either all lanes are clear, or none."""
    site, sight, shift = machine.sites[stamp % 2**SITE_BITS], machine.sight, shadow.shift
    access, cells = site.access, site.size >> shift
    first, total = (reach.first >> shift) * STAMP_BYTES, count(mask) * cells
    stamp += lowest(mask) << SITE_BITS
    is_fresh = not access & READ_ONLY and _are_dead(sight, shadow, first, total)
    for done in range(0, total if checks and not is_fresh else 0, WARP):
        own, part = _stamps_of_a_run(stamp, done, cells), _first(total - done)
        if part & ~_are_clear(ROW64, sight, shadow, access, first + done * STAMP_BYTES, own):
            return 0
    values = address_of(machine.values) + lowest(mask) * site.size
    for done in range(0, total if stamps else 0, WARP):
        own, part = _stamps_of_a_run(stamp, done, cells), _first(total - done)
        if is_fresh:
            ROW64.blend(_plane_of(shadow, access) + first + done * STAMP_BYTES, own, part)
        else:
            at, value = reach.first + (done << shift), values + (done << shift)
            _leave(ROW64, sight, shadow, access, at, value, own, part)
    return mask


def _plane_of(shadow: Shadow, access: int) -> int:
    """The plane that gets the first stamp of a kind of access."""
    return shadow.atomics if access & ATOMIC else shadow.stores if access & WRITES else shadow.loads


def _are_dead(sight: Sight, shadow: Shadow, first: int, cells: int) -> bool:
    """Whether nothing of this launch has met a run of cells, or all before the last barrier."""
    # The sign of the differences says so, with no comparison for each row.
    signs, limit = ROW64.cast(0), sight.dead - 1
    for cell in range(first, first + cells * STAMP_BYTES, WARP * STAMP_BYTES):
        if shadow.stores:
            signs |= limit - ROW64.load(shadow.stores + cell)
        if shadow.loads:
            signs |= limit - ROW64.load(shadow.loads + cell)
        if shadow.has_later_loads:
            signs |= limit - ROW64.load(shadow.loads + shadow.plane + cell)
    return not (shadow.has_repeats or shadow.atomics or any_bits(signs) < 0)


def _stamps_of_a_run(stamp: int, done: int, cells: int) -> Row:
    return stamp + ROW64.cast(LANES + done >> lowest(cells) << SITE_BITS)


def _first(number: int) -> int:
    """The mask of so many lanes."""
    return (1 << min(number, WARP)) - 1


def _are_clear(kind: Kind, sight: Sight, shadow: Shadow, access: int, cell: int, own: Row) -> int:
    """The cells whose stamps plainly do not race with `own`, and where its plane is plain too."""
    clear = ALL
    if shadow.stores:
        clear = _are_past(sight, kind.load(shadow.stores + cell), own, access)
        if shadow.has_repeats:
            clear &= kind.load(shadow.stores + shadow.plane + cell) < sight.since
    if access & ATOMIC:
        clear &= _are_known(sight, kind.load(shadow.atomics + cell), own)
    elif shadow.atomics:
        clear &= _are_past(sight, kind.load(shadow.atomics + cell), own, access)
        clear &= _are_past(sight, kind.load(shadow.atomics + shadow.plane + cell), own, access)
    if not access & WRITES:
        return clear & _are_known(sight, kind.load(shadow.loads + cell), own)
    if shadow.loads:
        clear &= _are_past(sight, kind.load(shadow.loads + cell), own, 0)
    if shadow.has_later_loads:
        clear &= _are_past(sight, kind.load(shadow.loads + shadow.plane + cell), own, 0)
    return clear


def _are_past(sight: Sight, stamps: Row, own: Row, access: int) -> int:
    """The stamps that are surely ordered before `own`. The read-only cache sees no store at all."""
    if not stamps >= sight.dead or access & READ_ONLY:
        return stamps < (sight.since if access & READ_ONLY else sight.dead)
    strangers, kinds = (stamps ^ own & _THREAD) & ACTOR, stamps & _KIND
    is_ordered = (strangers == 0) | (strangers & ~_LANE == 0) & (stamps < sight.synced)
    is_ordered |= (kinds == 0) & (stamps < sight.barrier)
    is_ordered |= (kinds == _COPY) & (stamps < sight.copies)
    return (stamps < sight.dead) | (stamps >= sight.alone) & is_ordered


def _are_known(sight: Sight, stamps: Row, own: Row) -> int:
    """The stamps of which it is certain whether they are ordered before `own`."""
    if not stamps >= sight.dead:
        return ALL
    is_plain = (stamps < sight.started) | (stamps >= sight.alone) & (stamps & _KIND == 0)
    return is_plain & (stamps >= sight.learned) | _are_past(sight, stamps, own, 0)


def _leave(
    kind: Kind, sight: Sight, shadow: Shadow, access: int, at: int, value: int, own: Row, mask: int
) -> None:
    """Stamp the cells from an address on. A store is about to put the bytes at `value` there."""
    cell = (at >> shadow.shift) * STAMP_BYTES
    if access & WRITES and not access & ATOMIC:
        latest = max(kind.load(shadow.stores + cell), latest_load(kind, shadow, cell))
        if mask & (latest >= sight.dead):
            changes = _changes(kind, 1 << shadow.shift, at, value, mask)
            stamp_a_store(kind, shadow, cell, own, changes, sight.dead, mask)
        else:
            kind.blend(shadow.stores + cell, own, mask)
        return
    oldest = _plane_of(shadow, access) + cell
    later = mask & ~_are_past(sight, kind.load(oldest), own, 0)
    if later != mask:
        kind.blend(oldest, own, mask & ~later)
    if later:
        kind.blend(oldest + shadow.plane, own, later)
        shadow.has_later_loads |= not access & WRITES


def _changes(kind: Kind, size: int, at: int, value: int, mask: int) -> int:
    """The cells whose bytes a store changes."""
    for type in ("i32", "i16", "i8"):
        if mask == _first(kind.lanes) and size == Kind(type).size:
            return Kind(type, kind.lanes).load(at) != Kind(type, kind.lanes).load(value)
    return sum(differs(at + n * size, value + n * size, size) << n for n in lanes_in(mask))
