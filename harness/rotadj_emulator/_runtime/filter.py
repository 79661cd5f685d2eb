"""A warp's loads and stores. A filter clears them at once, where they are plainly right.

The filter never reports. It clears the lanes in their order, and leaves the flags and stamps that
the rules in `sanitizer.py` would. From the first lane that it is unsure of, those rules decide.
"""

from rotadj_emulator._runtime.accesses import ATOMIC, OBSERVES, READS, UPDATES, VOLATILE, WRITES
from rotadj_emulator._runtime.detectors import Extent, Reach, Shadow, Site
from rotadj_emulator._runtime.lanes import any_bits, count, lanes_in, lowest, select
from rotadj_emulator._runtime.pointers import Byte, Word, address_of, copy, core, fill
from rotadj_emulator._runtime.rows import ALL, BITS8, BITS32, LANES, ROW8, ROW32, ROW64, WARP, Kind
from rotadj_emulator._runtime.sanitizer import access, holds, known_extent
from rotadj_emulator._runtime.stamps import enter_lane
from rotadj_emulator._runtime.state import SHARED_WINDOW, Machine, in_local
from rotadj_emulator._runtime.sweeps import clear_of_races, reached

_MOVED = BITS32, Kind("i64", 2), Kind("i64"), Kind("i16"), BITS8, Kind("i64", 4)
"""What a lane may load or store, the commonest first."""

_FLAGS_AT_ONCE, _ONES = 1024, 0x0101010101010101


@core
def load_lanes(machine: Machine, index: int, mask: int) -> int:
    """Load from `machine.addresses`, and return where the lanes' bytes lie, one after another."""
    site, reach, values = machine.sites[index], machine.reach, address_of(machine.values)
    clear, size = clear_lanes(machine, index, mask), site.size
    if clear and reach.is_run:
        if clear == ALL:
            return reach.first
        copy(values + lowest(clear) * size, reach.first, count(clear) * size)
    elif clear:
        _move(machine, size, clear, False)
    for lane in lanes_in(mask & ~clear):
        enter_lane(machine, lane)
        address = access(machine, index, _address_in(machine, site, lane), size)
        copy(values + lane * size, address, size)
    return values


@core
def store_lanes(machine: Machine, index: int, mask: int) -> None:
    """Store `machine.values` at `machine.addresses`."""
    site, reach, values = machine.sites[index], machine.reach, address_of(machine.values)
    clear, size = clear_lanes(machine, index, mask), site.size
    if clear and reach.is_run:
        copy(reach.first, values + lowest(clear) * size, count(clear) * size)
    elif clear:
        _move(machine, size, clear, True)
    for lane in lanes_in(mask & ~clear):
        enter_lane(machine, lane)
        copy(address_of(machine.value), values + lane * size, size)
        address = access(machine, index, _address_in(machine, site, lane), size)
        copy(address, values + lane * size, size)


def _move(machine: Machine, size: int, mask: int, stores: bool) -> None:
    """Move scattered lanes' bytes between `machine.reach` and `machine.values`."""
    for kind in _MOVED:
        if size == kind.size * kind.lanes:
            _move_as(kind, machine, mask, stores)
            break


def _move_as(kind: Kind, machine: Machine, mask: int, stores: bool) -> None:
    values, reach, size = address_of(machine.values), machine.reach, kind.size * kind.lanes
    if stores:
        for lane in lanes_in(mask):
            kind.store(reached(reach, lane), kind.load(values + lane * size))
    # An idle lane's offset is 0, so it may load too, and no branch depends on the mask.
    elif kind.lanes == 1:
        row = Kind(kind.type, WARP).gather(reach.first, reach.offsets)
        Kind(kind.type, WARP).store(values, row)
    else:
        for lane in range(WARP):
            kind.store(values + lane * size, kind.load(reached(reach, lane)))


def clear_lanes(machine: Machine, index: int, mask: int) -> int:
    """Fill `machine.reach` from `machine.addresses`. Return the lanes that need no more checks."""
    site, reach, warp = machine.sites[index], machine.reach, machine.warp
    is_plain = not site.access & ATOMIC or site.access & (UPDATES | OBSERVES | VOLATILE) == UPDATES
    is_defined = not (machine.undefined and site.access & WRITES)
    if not (is_plain and is_defined and machine.filters and _find_reach(machine, site, mask)):
        return 0
    if site.extent and holds(site.extent, reach.start, reach.stop - reach.start):
        clear = _clear_in(machine, index, site.extent, mask)
    else:
        clear = _clear_elsewhere(machine, index, mask)
    ROW32.blend(warp.last_access, index + 1, clear)
    if machine.polls:
        addresses = reach.first + ROW64.cast(ROW32.load(reach.offsets))
        ROW64.blend(warp.trails, ROW64.load(warp.trails) + addresses, clear)
    return clear


def _address_in(machine: Machine, site: Site, lane: int) -> int:
    """One lane's address, from `machine.addresses`."""
    if not site.is_windowed:
        return machine.addresses[lane]
    offset = BITS32.load(address_of(machine.addresses) + 4 * lane)
    return machine.block.shared_window + (offset << 32 >> 32)


def _find_reach(machine: Machine, site: Site, mask: int) -> bool:
    """Fill in `machine.reach`, and return whether the lanes are aligned and near each other."""
    reach, lane, size = machine.reach, lowest(mask), site.size
    first = _address_in(machine, site, lane)
    if site.is_windowed:
        offsets = ROW32.load(machine.addresses) - (first - machine.block.shared_window)
    else:
        distances = ROW64.load(machine.addresses) - first
        far = distances + 2**30 & -(2**31)
        if any_bits(far) and mask & (far != 0):
            return False
        offsets = ROW32.cast(distances)
    if mask != ALL:
        offsets = select(mask, offsets, 0)
    ROW32.store(reach.offsets, offsets)
    in_a_run = LANES - lane << lowest(size)
    is_askew = any_bits(offsets ^ in_a_run) != 0 if mask == ALL else mask & (offsets != in_a_run)
    reach.first, reach.is_run = first, not (is_askew or (mask >> lane) + 1 & mask >> lane)
    if reach.is_run:
        reach.start, reach.stop = first, first + count(mask) * size
        return not first & size - 1
    reach.start, reach.stop = first + min(offsets), first + max(offsets) + size
    return not (any_bits(offsets) | first) & size - 1


@core
def _clear_elsewhere(machine: Machine, index: int, mask: int) -> int:
    """Clear an access that is not in the extent which its site last touched."""
    site, reach = machine.sites[index], machine.reach
    if in_local(machine, reach.first):
        return _clear_local(machine, site, mask)
    extent = known_extent(machine, index, reach.start, reach.stop - reach.start)
    if not (extent and holds(extent, reach.start, reach.stop - reach.start)):
        return 0
    if extent.is_constant and site.access & WRITES:
        return 0
    site.extent = extent
    return _clear_in(machine, index, extent, mask)


def _clear_local(machine: Machine, site: Site, mask: int) -> int:
    for lane in lanes_in(mask):
        extent, address = machine.warp.threads[lane].local, reached(machine.reach, lane)
        flags = extent.written + address - extent.start
        is_read = extent.written and site.access & READS
        if not holds(extent, address, site.size) or (is_read and not _are_set(flags, site.size)):
            return mask & (1 << lane) - 1
        if extent.written:
            _set(flags, site.size)
    return mask


def _clear_in(machine: Machine, index: int, extent: Extent, mask: int) -> int:
    """Clear an access whose lanes all lie in an extent."""
    site, reach, shadow = machine.sites[index], machine.reach, extent.shadow
    window = machine.block.shared_window
    if machine.cluster_size > 1 and extent.is_shared and (extent.start - window) // SHARED_WINDOW:
        return 0
    is_in_doubt = extent.written and reach.stop > extent.written_to
    if is_in_doubt and site.access & READS and not _is_written(reach, extent, site.size, mask):
        return 0
    if shadow:
        asked = mask
        if shadow.stores or shadow.atomics:
            mask = clear_of_races(machine, index, extent, mask)
        if shadow.touched and mask:
            _touch(machine, shadow, site, mask, mask == asked)
    if is_in_doubt and not site.access & READS:
        flags = extent.written - extent.start
        if reach.is_run:
            fill(flags + reach.first, count(mask) * site.size, 1)
        else:
            for lane in lanes_in(mask):
                _set(flags + reached(reach, lane), site.size)
    return mask


@core
def _is_written(reach: Reach, extent: Extent, size: int, mask: int) -> bool:
    """Whether all that the lanes read has been written. This also advances `written_to`."""
    flags, known = extent.written - extent.start, extent.written_to
    last = min(known + _FLAGS_AT_ONCE, extent.stop)
    while known + WARP <= last and not ROW8.load(flags + known) != 1:
        known += WARP
    while known < last and Byte.at(flags + known).value == 1:
        known += 1
    extent.written_to = known
    if reach.stop <= known:
        return True
    if reach.is_run and mask == ALL:
        return not any(ROW8.load(flags + at) != 1 for at in range(reach.start, reach.stop, WARP))
    if size == 4:
        return not ROW32.gather(flags + reach.first, reach.offsets) != _ONES
    return all(_are_set(flags + reached(reach, lane), size) for lane in lanes_in(mask))


def _are_set(flags: int, size: int) -> bool:
    if size == 4:
        return BITS32.load(flags) == _ONES % 2**32
    if size < 4:
        return BITS8.load(flags) * BITS8.load(flags + size - 1) == 1
    return all(Word.at(flags, n).value == _ONES for n in range(size // 8))


def _set(flags: int, size: int) -> None:
    if size == 4:
        BITS32.store(flags, _ONES)
    elif size < 4:
        BITS8.store(flags, 1)
        BITS8.store(flags + size - 1, 1)
    else:
        for offset in range(0, size, 8):
            Word.at(flags + offset).value = _ONES


def _touch(machine: Machine, shadow: Shadow, site: Site, mask: int, is_whole: bool) -> None:
    """Note the cells that the lanes touch, for races between streams. `is_whole`: none is left."""
    shift, mode, touched = shadow.shift, site.mode * machine.mode_scale, shadow.touched
    reach, cells = machine.reach, site.size >> shift
    if reach.is_run and mask == ALL and shadow.runs and not reach.start >> shift & WARP - 1:
        for run in range(cells):
            Byte.at(shadow.runs + (reach.start >> shift) // WARP + run).value = mode
    elif reach.is_run and mask == ALL:
        for cell in range(touched + (reach.start >> shift), touched + (reach.stop >> shift), WARP):
            if mode == shadow.modes:
                ROW8.store(cell, mode)
            else:
                ROW8.store(cell, ROW8.load(cell) | mode)
    elif is_whole and cells == 1 and mode == shadow.modes:
        first, shift = touched + (reach.first >> shift), shift & 63
        for lane in LANES:  # An idle lane marks the first lane's cell again.
            Byte.at(first + (reach.offsets[lane] << 32 >> 32 >> shift)).value = mode
    else:
        for lane in lanes_in(mask):
            first = touched + (reached(reach, lane) >> shift)
            for cell in range(first, first + cells):
                Byte.at(cell).value |= mode
