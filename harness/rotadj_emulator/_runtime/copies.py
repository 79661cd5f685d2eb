"""Asynchronous copies: `cp.async`, and the bulk copies of the tensor memory unit.

The bytes move at once, but under the name of an actor that no thread is ordered after until it
waits. A copy has three sites in a row: its load, its store, and its use of an mbarrier.

A reduction brings a function to `combine` one element with its target. That takes their addresses
and a tensor map's `elemtype`, or else 0, and returns the element's size. A plain copy has none.
"""

from typing import Annotated

from rotadj_emulator._ptx.declarations import TYPES
from rotadj_emulator._runtime.accesses import Actor
from rotadj_emulator._runtime.filter import load_lanes, store_lanes
from rotadj_emulator._runtime.lanes import lanes_in
from rotadj_emulator._runtime.mbarriers import actor_of, mbarrier_at, update
from rotadj_emulator._runtime.ordering import snapshot
from rotadj_emulator._runtime.pointers import address_of, call, copy, fill, noinline
from rotadj_emulator._runtime.records import U1, U4, Record
from rotadj_emulator._runtime.requests import Request, ask, report
from rotadj_emulator._runtime.rows import BITS16, BITS32, ROW32, WARP
from rotadj_emulator._runtime.sanitizer import access, owner_of
from rotadj_emulator._runtime.stamps import enter_lane, sign_for
from rotadj_emulator._runtime.state import MOST_THREADS, SHARED_WINDOW, Machine, Mbarrier

CHUNK = 16
"""The bytes that a copy moves at a time."""

MOST_AXES, LONGEST_BOX, LONGEST_STEP = 5, 256, 8

NAN_FILL = 0x7FF7
"""What each 16 bits past the edge hold, if a map asks for NaN."""

ELEMENTS = "u8 u16 u32 s32 u64 s64 f16 f32 f32 f64 bf16 tf32 tf32".split()  # noqa: SIM905
"""The element types of a tensor map, as `tensormap.replace` numbers them."""

_SIZES = tuple(TYPES[name].size for name in ELEMENTS)
_FIRST_TF32, _UNKNOWN = ELEMENTS.index("tf32"), len(ELEMENTS)


def _act_as(machine: Machine, kind: int) -> None:
    """Charge the next accesses to the running thread, or to its operations of one kind."""
    sign_for(machine, machine.block.number, machine.signature.phase)
    machine.signature.actor = kind * MOST_THREADS + machine.thread.index


@noinline
def _fetch(machine: Machine, site: int, source: int, size: int) -> None:
    """Load a chunk into `machine.value`. Its bytes past `size` are zeros."""
    fill(machine.value, CHUNK, 0)
    if size > 0:
        copy(address_of(machine.value), access(machine, site, source, size), size)


@noinline
def _deliver(machine: Machine, site: int, target: int, size: int, combine: int, type: int) -> None:
    """Store `machine.value`, or combine it with what is there."""
    place, done = access(machine, site, target, size), 0
    if not combine:
        copy(place, machine.value, size)
    while combine and done < size:
        done += call(combine, place + done, address_of(machine.value) + done, type)


def copy_async(machine: Machine, site: int, mask: int) -> None:
    """Copy some bytes of each lane to shared memory, and zeros for the rest, for `cp.async`.

    The sources are in `machine.addresses`. `machine.others` has the targets, and the byte counts.
    """
    size, values = machine.sites[site].size, address_of(machine.values)
    warp, given = machine.warp, ROW32.load(machine.others[1])
    full = mask & ((given >= size) | (given < 0))
    machine.signature.kind, warp.copied = Actor.COPY, machine.time
    warp.copiers |= mask
    loaded = load_lanes(machine, site, full) if full else values
    if loaded != values:
        copy(values, loaded, size * WARP)
    for lane in lanes_in(mask & ~full):
        enter_lane(machine, lane)
        _fetch(machine, site, machine.addresses[lane], machine.others[1][lane])
        copy(values + lane * size, address_of(machine.value), size)
    ROW32.store(machine.addresses, ROW32.load(machine.others[0]))
    store_lanes(machine, site + 1, mask)
    machine.signature.kind = Actor.THREAD


@noinline
def _begin_bulk(machine: Machine, site: int, barrier: int) -> Mbarrier | None:
    """Charge the next accesses to the mbarrier at `barrier`, and return it, if there is one."""
    if found := mbarrier_at(machine, site + 2, barrier):
        sign_for(machine, owner_of(machine, barrier).number, machine.signature.phase)
        machine.signature.actor = actor_of(found)
    return found


@noinline
def _end_bulk(machine: Machine, site: int, barrier: int, found: Mbarrier | None, size: int) -> None:
    """Report a copy's bytes to its mbarrier, or else add the copy to the thread's open group."""
    _act_as(machine, Actor.THREAD)
    if found:
        update(machine, found, snapshot(machine), 0, -size)
    elif not barrier:
        machine.thread.bulk_site, machine.thread.bulk_time = site, machine.time


def _offset_to(machine: Machine, address: int, receivers: int, rank: int) -> int:
    """The distance from a shared address to the same place in a block that a multicast goes to."""
    return 0 if receivers < 0 else (rank - owner_of(machine, address).rank) * SHARED_WINDOW


def _ranks_of(machine: Machine, receivers: int) -> int:
    """The mask of the ranks that a copy goes to. With no multicast, `receivers` is negative."""
    return 1 if receivers < 0 else receivers & (1 << machine.cluster_size) - 1


def copy_bulk(
    machine: Machine, site: int, target: int, source: int, size: int, barrier: int,
    receivers: int, combine: int,
) -> None:  # fmt: skip
    """Copy or reduce a range of bytes, for `cp.async.bulk` and `cp.reduce.async.bulk`."""
    if size % CHUNK:
        report(machine, Request.BAD_SIZE, site, size)
    for rank in lanes_in(_ranks_of(machine, receivers)):
        shift = _offset_to(machine, target, receivers, rank)
        found = _begin_bulk(machine, site, barrier + shift) if barrier else None
        for offset in range(0, size - size % CHUNK, CHUNK):
            if not barrier:
                _act_as(machine, Actor.BULK_READ)
            _fetch(machine, site, source + offset, CHUNK)
            if not barrier:
                _act_as(machine, Actor.BULK_WRITE)
            _deliver(machine, site + 1, target + shift + offset, CHUNK, combine, 0)
        _end_bulk(machine, site, barrier, found, size)


def store_async(machine: Machine, site: int, target: int, barrier: int, combine: int) -> None:
    """Store `machine.value` and report to an mbarrier, for `st.async` and `red.async`."""
    size, found = machine.sites[site + 1].size, _begin_bulk(machine, site, barrier)
    _deliver(machine, site + 1, target, size, combine, 0)
    _end_bulk(machine, site, barrier, found, size)


class TensorMap(Record):
    """The start of a tensor map's 128 opaque bytes, with PTX's names, innermost axis first."""

    global_address: int
    global_stride: Annotated[list[int], MOST_AXES - 1]
    global_dim: Annotated[list[U4], MOST_AXES]
    box_dim: Annotated[list[U4], MOST_AXES]
    element_stride: Annotated[list[U4], MOST_AXES]
    rank: U1
    """The number of axes, less one."""
    elemtype: U1
    interleave_layout: U1
    swizzle_mode: U1
    """The swizzle, whose pattern spans `16 << swizzle_mode` bytes. It is 0 for none."""
    swizzle_atomicity: U1
    fill_mode: U1


def _swizzled(address: int, mode: int) -> int:
    """A shared address after a swizzle, which permutes the 16-byte chunks in each row of 128."""
    return address ^ (address >> 7 & (1 << mode) - 1) << 4


def _is_valid(map: TensorMap, axes: int) -> bool:
    """Whether a tensor map passes the checks that the driver makes of one from the host."""
    row = map.box_dim[0] * _SIZES[map.elemtype] if map.elemtype < _UNKNOWN else 0
    is_valid = map.rank == axes - 1 and map.global_address != 0 and row > 0
    is_valid &= (map.global_address | row) % CHUNK == 0
    is_valid &= not map.swizzle_mode or (map.swizzle_mode < 4 and row <= CHUNK << map.swizzle_mode)
    for axis in range(axes):
        is_valid &= 0 < map.box_dim[axis] <= LONGEST_BOX
        is_valid &= 0 < map.element_stride[axis] <= LONGEST_STEP
        is_valid &= axis == 0 or map.global_stride[axis - 1] & CHUNK - 1 == 0
    return is_valid


def copy_tensor(
    machine: Machine, site: int, shared: int, address: int, axes: int, barrier: int,
    receivers: int, combine: int,
) -> int:  # fmt: skip
    """Load a box if there is an mbarrier, or else store one, and return its size in bytes.

    A fourth site reads the map. `machine.addresses` has the box's corner, which may lie outside.
    """
    map, corner = TensorMap.at(access(machine, site + 3, address, 8)), machine.addresses
    if address_of(map) != address or not _is_valid(map, axes):
        ask(machine, Request.BAD_TENSOR_MAP, site, address_of(map))
    if map.interleave_layout:
        ask(machine, Request.INTERLEAVED, site, 0)
    if shared % 128:
        report(machine, Request.BAD_START, site, 128)
    if corner[0] * _SIZES[map.elemtype] % CHUNK:
        ask(machine, Request.ASKEW_BOX, site, corner[0])
    for axis in range(0 if barrier else axes):
        if corner[axis] < 0:
            ask(machine, Request.NEGATIVE_BOX, site, corner[axis])
    size = 0
    for rank in lanes_in(_ranks_of(machine, receivers)):
        shift = _offset_to(machine, shared, receivers, rank)
        found = _begin_bulk(machine, site, barrier + shift) if barrier else None
        size = _copy_box(machine, site, shared + shift, map, -1 if barrier else combine)
        _end_bulk(machine, site, barrier, found, size)
    return size


@noinline
def _copy_box(machine: Machine, site: int, shared: int, map: TensorMap, combine: int) -> int:
    """Move each row of the box, and return the count of bytes. A negative `combine` loads."""
    type, width, rows = map.elemtype, _SIZES[map.elemtype], 1
    length, corner = map.box_dim[0] * width, machine.addresses
    pitch = CHUNK << map.swizzle_mode if map.swizzle_mode else length
    for axis in range(1, map.rank + 1):
        rows *= _count_along(map, axis)
    for row in range(rows):
        start, limit, rest = map.global_address, map.global_dim[0] * width, row
        for axis in range(1, map.rank + 1):
            at = corner[axis] + rest % _count_along(map, axis) * map.element_stride[axis]
            start += at * map.global_stride[axis - 1]
            limit *= 0 <= at < map.global_dim[axis]
            rest //= _count_along(map, axis)
        for offset in range(0, length, CHUNK):
            at = corner[0] * width + offset
            size = 0 if at < 0 else max(min(limit - at, CHUNK), 0)
            place = _swizzled(shared + row * pitch + offset, map.swizzle_mode)
            if combine < 0:
                _fetch(machine, site, start + at, size)
                _finish_chunk(machine, map, size)
                _deliver(machine, site + 1, place, CHUNK, 0, 0)
            elif size:
                if size < CHUNK and not combine:  # A store writes only whole chunks.
                    report(machine, Request.RAGGED_STORE, site, CHUNK - size)
                    size = CHUNK
                _act_as(machine, Actor.BULK_READ)
                _fetch(machine, site, place, size)
                _act_as(machine, Actor.BULK_WRITE)
                _deliver(machine, site + 1, start + at, size, combine, type)
    return rows * length


def _count_along(map: TensorMap, axis: int) -> int:
    """How many elements a box has along an axis, given its element stride."""
    return (map.box_dim[axis] + map.element_stride[axis] - 1) // map.element_stride[axis]


def _finish_chunk(machine: Machine, map: TensorMap, size: int) -> None:
    """Finish a loaded chunk: fill NaN past the edge if the map asks for it, and round any tf32."""
    value = address_of(machine.value)
    for offset in range(size, CHUNK if map.fill_mode else 0, 2):
        BITS16.store(value + offset, NAN_FILL)
    for offset in range(0, size if map.elemtype >= _FIRST_TF32 else 0, 4):
        if (bits := BITS32.load(value + offset)) >> 23 & 255 != 255:
            BITS32.store(value + offset, bits + 0xFFF + (bits >> 13 & 1) & ~0x1FFF)
