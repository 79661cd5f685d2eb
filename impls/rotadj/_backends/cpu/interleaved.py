"""The kernels for a batch that is the fastest axis, such as a volume's slices.

A row is made in two passes. The first has a pixel in each lane, and lists the address and the
weight of each of its taps. A tap that lies outside, or that has no weight, points at a spare pixel.
The second has a channel in each lane, so one set of weights serves them all, with no branch.

`transpose` makes a batch the fastest axis, or undoes that.
"""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np

from rotadj._backends.cpu import footprints, positions
from rotadj._backends.cpu.borders import CROPS, shown
from rotadj._backends.cpu.calls import Task
from rotadj._backends.cpu.control import anywhere, loop, when
from rotadj._backends.cpu.footprints import Interval, span
from rotadj._backends.cpu.frames import Motion, frame_of, inverse_of
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer, separate
from rotadj._backends.cpu.positions import Block, Site, entry, position, settle
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, at_address, on_stack
from rotadj._backends.cpu.stencils import Operator, weighted_sum
from rotadj._backends.cpu.strips import STRIP_ROWS
from rotadj._backends.cpu.traffic import deliver, deliver_densely
from rotadj._backends.cpu.vectors import FLOAT64, INT32, INT64, Value, larger, smaller, where
from rotadj._backends.cpu.windows import by_lane

WIDEST_PIXEL_BYTES = 2**12
WIDEST_TILE, ROW_BYTES = 128, 2**14
ROOM = WIDEST_TILE + 16
"""The entries that a table has for one tap of a row's pixels, in whole vectors."""

PITCH_BITS = 9


def _is_interleaved(images: Buffer) -> Value:
    size = images.pixel_size
    return (images.strides[0] == size) & (images.strides[2] == size * images.shape[0])


class Tables(NamedTuple):
    """The address and the weight of each tap in a row, with pixel `n`'s at `tap * ROOM + n`."""

    addresses: Buffer
    weights: Buffer
    rule: Value

    @staticmethod
    def put(table: Buffer, step: Value, vectors: Iterable[Value]) -> None:
        for k, vector in enumerate(vectors):
            table.store([k * ROOM + step], vector)


class Spares(NamedTuple):
    """Pixels of the source's type, for taps that must not read the source."""

    outside: Buffer
    """The pixel that lies outside the image."""
    nothing: Buffer
    """Zeros, for a tap that has no weight."""


def _address(source: Buffer, row: Value, column: Value) -> Value:
    # Strides of 32 bits make each product one instruction.
    down, across = (stride.to(INT32).to(INT64) for stride in source.strides[1:])
    return row.to(INT64) * down + column.to(INT64) * across + source.address([])


def _holds(source: Buffer, row: Value, column: Value, margin: int = 0) -> Value:
    rows, columns = (larger(side.to(INT32) - margin, 0) for side in source.shape[1:])
    return row.below(rows) & column.below(columns)


def _list_taps(
    operator: Operator, tables: Tables, source: Buffer, site: Site, spares: Spares
) -> None:
    """List the addresses of a window, and the weights of its rows and then of its columns."""
    method, taps, block = operator.method, operator.method.taps(), site.block
    corners, _, _, fractions, _ = operator.stencil(site)
    top = (corners >> PITCH_BITS) + block.buffer_top.to(INT32)
    left = (corners & (2**PITCH_BITS - 1)) + block.buffer_left.to(INT32)
    corner, window = _address(source, top, left), list(product(range(len(taps)), repeat=2))
    addresses = [corner + (source.strides[1] * a + source.strides[2] * b) for a, b in window]
    weights = (method.tap_weight(tap, fraction, where) for fraction in fractions for tap in taps)
    Tables.put(tables.weights, site.step, weights)
    Tables.put(tables.addresses, site.step, addresses)

    def with_care(address: Value, offsets: tuple[int, ...]) -> Value:
        place = [top + offsets[0], left + offsets[1]]
        if operator.continues:
            place = list(map(shown, place, source.shape[1:], [tables.rule] * 2))
            address = _address(source, *place)
        address = where(_holds(source, place[0], place[1]), address, spares.outside.address([]))
        for offset, fraction in zip(offsets, fractions, strict=False):
            if taps[offset]:
                address = where(fraction == 0, spares.nothing.address([]), address)
        return address

    is_special = ~_holds(source, top, left, len(taps) - 1)
    for fraction in fractions:
        is_special |= fraction == 0
    with when(anywhere(is_special)):
        Tables.put(tables.addresses, site.step, map(with_care, addresses, window))


def _list_readers(
    operator: Operator, tables: Tables, source: Buffer, site: Site, spares: Spares
) -> None:
    """List the addresses and the weights of the outputs that may read some inputs."""
    method, frame, place = operator.method, site.block.frame, site.place
    side = method.readers
    rows, columns = place[0] - frame.shift_row, place[1] - frame.shift_column
    middles = frame.cos * rows - frame.sin * columns, frame.sin * rows + frame.cos * columns
    top, left = ((middle - (side - 2) / 2).floor() for middle in middles)
    for k, (i, j) in enumerate(product(range(side), repeat=2)):
        ats = position(frame, top + i, left + j)
        settled = (settle(method, frame, at, FLOAT64, False) for at in ats)
        offsets = [(whole - own) + part for (whole, part), own in zip(settled, place, strict=True)]
        weight, is_read = entry(method, offsets, None)
        reader = (top + i + frame.anchor_row).to(INT32), (left + j + frame.anchor_column).to(INT32)
        is_read &= _holds(source, *reader)
        address = where(is_read, _address(source, *reader), spares.nothing.address([]))
        tables.addresses.store([k * ROOM + site.step], address)
        tables.weights.store([k * ROOM + site.step], where(is_read, weight, 0).to(operator.real))


def interleaved(
    operator: Operator,
    transposed: bool,
    lanes: int,
    task: Task,
    source: Buffer,
    target: Buffer,
    poses: Buffer,
    fills: Buffer,
    add: Value,
    rule: Value,
) -> None:
    """Make one tile of all images, `lanes` of them at a time. All have the first pose."""
    method, side = operator.method, operator.side
    pixel, term_type = operator.dtype.type, operator.term_type
    real, reach = np.float32 if pixel in (np.float32, np.complex64) else np.float64, operator.reach
    count = (method.readers if transposed else side) ** 2
    weight_count = count if transposed else 0 if method.rounds else 2 * side
    table_size, gap = max(count, weight_count) * ROOM, CACHE_LINE // operator.dtype.itemsize
    line_size, rows_ahead = SCRATCH_BYTES // operator.dtype.itemsize, 8 if lanes <= 4 else 2

    def total(weights: list[Value], values: list[Value]) -> Value:
        if transposed:
            terms = [weight * value for weight, value in zip(weights, values, strict=True)]
            return sum(terms[1:], terms[0])
        if method.rounds:
            return values[0]
        lines = (values[k : k + side] for k in range(0, count, side))
        blends = [weighted_sum(method, weights[side:], line)[1] for line in lines]
        return weighted_sum(method, weights[:side], blends)[1]

    def list_taps(row: Value, start: Value, stop: Value) -> None:
        pixels = block.corners.width
        terms, make = block.terms_of(row), _list_readers if transposed else _list_taps
        with loop(start - block.left, stop - block.left, pixels) as step:
            site = Site(block, 2**PITCH_BITS, row, terms, step, pixels)
            make(operator, tables, source, site, spares)

    def blend(columns: Interval) -> None:
        with loop(*columns) as n:
            addresses = [tables.addresses.read([k * ROOM + n])[0] for k in range(count)]
            weights = [tables.weights.read([k * ROOM + n])[0] for k in range(weight_count)]
            places = *addresses, addresses[count // 2] + ahead
            *taps, later = (source.viewed([channels], [source.pixel_size], at) for at in places)
            with loop(0, channels, lanes) as channel:
                channel = smaller(channel, channels - lanes)  # The last vector steps back to fit.
                values = [tap.seen_as(line.element).load([channel], lanes) for tap in taps]
                line.store([n * pitch + channel], total(weights, values))
                later.prefetch([channel])

    def blank(columns: Interval) -> None:
        with loop(*columns) as n, loop(0, channels, lanes) as channel:
            line.store([n * pitch + channel], padded.load([channel], lanes))

    def write(row: Value) -> None:
        _, height, width = target.shape
        with when(pitch == channels):
            strides = 0, target.strides[1], target.pixel_size
            flat = target.viewed([row.like(1), height, width * channels], strides)
            index, length = (zero, row, left * channels), (right - left) * channels
            deliver_densely(flat.seen_as(line.element), index, line, length, add)
        with when(pitch != channels), loop(0, channels, 1) as channel:
            own = line.viewed([row.like(ROOM)], [pitch * line.pixel_size], line.address([channel]))
            deliver(target, (channel, row, left), own.apart(), right - left, add)

    (channels, *sides), builder = source.shape, source.builder
    # A target in planes is written a few cache lines at a time.
    fitting = channels.like(ROW_BYTES) // (channels * target.pixel_size) // 16 * 16
    columns = smaller(larger(fitting, where(_is_interleaved(target), 16, 64)), WIDEST_TILE)
    zero, top, left, *size = task.tile([channels.like(1), *target.shape[1:]], STRIP_ROWS, columns)
    bottom, right = top + size[0], left + size[1]
    frame = frame_of(poses, zero, sides, target.shape[1:], rule if operator.continues else None)
    line = at_address(task.scratch, line_size, pixel)
    pitch = channels + where(_is_interleaved(target), 0, gap)
    tables = Tables(on_stack(builder, table_size, "i8"), on_stack(builder, table_size, real), rule)
    spares = Spares(*(on_stack(builder, WIDEST_PIXEL_BYTES, "u1") for _ in Spares._fields))
    terms = on_stack(builder, positions.TERMS_SIZE, term_type)
    seen = on_stack(builder, footprints.SPANS_SIZE, "i4")
    padded = on_stack(builder, WIDEST_PIXEL_BYTES // operator.dtype.itemsize + 16, pixel)
    with loop(0, channels) as channel:
        padded.write([channel], fills.read([channel]))
    _set(spares.outside, source, padded, rule != CROPS)
    _set(spares.nothing, source, padded, rule < 0)
    reads, reached = frame, operator.in_view(frame, source, rule)
    if transposed:
        reads = inverse_of(frame)
        reached = footprints.footprint_of(frame, 0, 0, sides[0], sides[1], 2 * reach, 0.0)
    footprints.list_spans(seen, reached, (top, bottom), (left, right))
    needed = footprints.footprint_of(frame, top, left, bottom - top, right - left, 0.0, reach)
    motion = Motion.at_rest(frame)
    block = Block(frame, motion, top, left, needed.top - 1, needed.left - 1, terms, seen)
    positions.tabulate(block, bottom - top, top.like(ROOM))
    down, back = ((rows_ahead * slope).to(INT64) for slope in (reads.cos, reads.sin))
    ahead = down * source.strides[1] - back * source.strides[2]
    with loop(top, bottom) as row:
        _, start, stop = span(seen, top, row)
        list_taps(row, start, stop)
        blank((left - left, start - left))
        blend((start - left, stop - left))
        blank((stop - left, right - left))
        write(row)
    target.fence()


def _set(spare: Buffer, source: Buffer, values: Buffer, is_kept: Value) -> None:
    """Make `spare` a pixel of the source's type, which holds `values` or else zeros."""
    size = source.pixel_size
    channels = source.viewed([spare.size // size], [size], spare.address([]))
    with loop(0, source.shape[0], source.width) as step:
        vector = values.load([step], source.width)
        channels.seen_as(vector.element).store([step], where(is_kept, vector, 0))


def transpose(task: Task, source: Buffer, target: Buffer, add: Value) -> None:
    """Write the transpose of each matrix, a square of vectors at a time. A task is a tile.

    Both have dense rows, and no side is shorter than a vector. The last squares step back to fit,
    so a target that is added to must have rows of whole vectors.
    """
    (_, height, width), lanes = target.shape, target.width
    n, top, left, rows, columns = task.tile(target.shape, STRIP_ROWS, 2048)
    with loop(top, top + rows, lanes) as first, loop(left, left + columns, lanes) as column:
        row, column = smaller(first, height - lanes), smaller(column, width - lanes)
        vectors = [source.load([n, column + k, row]) for k in range(lanes)]
        parts = [part for each in vectors for part in separate(each, source.parts)]
        turned = by_lane(parts, fenced=source.part_size >= 4 and not parts[0].is_integer)
        with when(~add):
            for k, vector in enumerate(turned):
                target.store([n, row + k, column], vector)
        for k, vector in enumerate(turned):
            with when(add & (row + k >= first)):
                target.store([n, row + k, column], vector + target.load([n, row + k, column]))
