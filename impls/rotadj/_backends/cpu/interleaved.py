"""The kernels for a batch that is the fastest axis, such as a photograph's colours.

A row is made in two passes. The first has a pixel in each lane, and lists the address and the
weight of each of its taps. A tap that lies outside, or that has no weight, points at a spare pixel.
The second has a channel in each lane, so one set of weights serves them all, with no branch.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cpu.calls import this_call
from rotadj._backends.cpu.entries import entry, position, settle
from rotadj._backends.cpu.footprints import SPANS_SIZE, footprint_of, list_spans, span
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer, repeated
from rotadj._backends.cpu.positions import TERMS_SIZE, Block, Site, tabulate
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, at_address, on_stack
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.stencils import Operator, weighted_sum
from rotadj._backends.cpu.strips import STRIP_ROWS
from rotadj._backends.cpu.team import EVERY_TASK, share_out
from rotadj._backends.cpu.traffic import blank, deliver, deliver_densely
from rotadj._backends.cpu.vectors import FLOAT64, INT32, INT64, Value, loop, smaller, when, where
from rotadj._backends.frames import Motion, frame_of, inverse_of

WIDEST_PIXEL_BYTES = 2**12
WIDEST_TILE, ROW_BYTES = 128, 2**14
ROOM = WIDEST_TILE + 16
"""For one tap of each pixel of a row, in whole vectors."""

PITCH_BITS = 9

# Each kernel is a copy of `run_tiles` with its own value for this.
work_on: Any = None


def run_tiles(
    task: int,
    scratch: int,
    mailboxes: int,
    helpers: int,
    source: Any,
    target: Any,
    poses: Any,
    fill: Any,
    add: bool,
) -> None:
    """All images have the first pose."""
    count, height, width = target.shape
    # A target in planes is written a few cache lines at a time.
    least = 16 if _is_interleaved(target) else 64
    columns = min(max(ROW_BYTES // (count * target.itemsize) // 16 * 16, least), WIDEST_TILE)
    down, across = -(-height // STRIP_ROWS), -(-width // columns)
    if task == EVERY_TASK:
        share_out(scratch, mailboxes, helpers, down * across, this_call())
        return
    frame = frame_of(poses[0], max(source.shape[1], height), max(source.shape[2], width))
    top, left = task // across * STRIP_ROWS, task % across * columns
    tile = top, min(top + STRIP_ROWS, height), left, min(left + columns, width)
    work_on(source, target, tile, frame, fill, add, scratch)


@register_jitable
def _is_interleaved(images: Any) -> bool:
    size = images.itemsize
    return images.strides[0] == size and images.strides[2] == size * len(images)


def _address(source: Buffer, row: Value, column: Value, outside: Value) -> Value:
    """Those of the pixels at these 32-bit rows and columns."""
    place = row.to(INT64) * source.strides[1] + column.to(INT64) * source.strides[2]
    inside = row.below(source.shape[1].to(INT32)) & column.below(source.shape[2].to(INT32))
    return where(inside, place + source.address([]), outside)


def _taps(
    operator: Operator, source: Buffer, block: Block, row: Value, step: Value, spares: Any
) -> Any:
    """The addresses of a window, and the weights of its rows and then of its columns."""
    method, (outside, nothing), taps = operator.method, spares, operator.method.taps()
    site = Site(block, 2**PITCH_BITS, row, block.terms_of(row), step, block.corners.width)
    corners, _, _, fractions = operator.stencil(site)
    top = (corners >> PITCH_BITS) + block.buffer_top.to(INT32)
    left = (corners & (2**PITCH_BITS - 1)) + block.buffer_left.to(INT32)
    addresses = []
    for offsets in product(range(len(taps)), repeat=2):
        address = _address(source, top + offsets[0], left + offsets[1], outside)
        for offset, fraction in zip(offsets, fractions, strict=False):
            address = where(fraction == 0, nothing, address) if taps[offset] else address
        addresses.append(address)
    return addresses, [method.tap_weight(tap, each, where) for each in fractions for tap in taps]


def _readers(
    operator: Operator, source: Buffer, block: Block, row: Value, step: Value, spares: Any
) -> Any:
    """The addresses and the weights of the outputs that may read some inputs."""
    method, frame, side = operator.method, block.frame, operator.method.readers
    down, across = block.from_anchor(row, block.left + step)
    place = down, across.counted(block.corners.width)
    rows, columns = place[0] - frame.shift_row, place[1] - frame.shift_column
    middles = frame.cos * rows - frame.sin * columns, frame.sin * rows + frame.cos * columns
    top, left = ((middle - (side - 2) / 2).floor() for middle in middles)
    addresses, weights = [], []
    for i, j in product(range(side), repeat=2):
        settled = (settle(method, at, FLOAT64, False) for at in position(frame, top + i, left + j))
        offsets = [
            (whole - own) + fraction for (whole, fraction), own in zip(settled, place, strict=True)
        ]
        weight, is_read = entry(method, offsets, None)
        reader = (top + i + frame.anchor_row).to(INT32), (left + j + frame.anchor_column).to(INT32)
        addresses.append(where(is_read, _address(source, *reader, spares[1]), spares[1]))
        weights.append(where(is_read, weight, 0).to(operator.real))
    return addresses, weights


def interleaved(operator: Operator, transposed: bool, lanes: int) -> Callable[..., None]:
    """The function that makes one tile of all images, `lanes` of them at a time."""
    method, pixel, term_type, side = (
        operator.method,
        operator.dtype.type,
        operator.term_type,
        operator.side,
    )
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

    @staged
    def list_taps(tables: Any, source: Buffer, block: Block, run: Any, spares: Any) -> None:
        make, places = _readers if transposed else _taps, [each.address([]) for each in spares]
        with loop(run[1] - block.left, run[2] - block.left, block.corners.width) as step:
            columns = make(operator, source, block, run[0], step, places)
            for table, vectors in zip(tables, columns, strict=True):
                for k, vector in enumerate(vectors):
                    table.store([k * ROOM + step], vector)

    @staged
    def blend(
        line: Buffer, pitch: Value, tables: Any, source: Buffer, run: Any, ahead: Value
    ) -> None:
        channels = source.shape[0]
        with loop(run[0], run[1], 1) as n:
            addresses = [tables[0].read([k * ROOM + n])[0] for k in range(count)]
            weights = [tables[1].read([k * ROOM + n])[0] for k in range(weight_count)]
            taps = [source.viewed([channels], [source.pixel_size], at) for at in addresses]

            def make(channel: Value) -> None:
                values = [tap.seen_as(line.element).load([channel], lanes) for tap in taps]
                line.store([n * pitch + channel], total(weights, values))
                taps[count // 2].prefetch([channel + ahead])

            if lanes < 4:
                make(n.like(0))
            else:
                with loop(0, channels, lanes) as channel:  # The last vector steps back to fit.
                    make(smaller(channel, channels - lanes))

    @staged
    def write(target: Buffer, row: Value, run: Any, line: Buffer, pitch: Value, add: Value) -> None:
        (channels, height, width), (left, right), zero = target.shape, run, row.like(0)
        with when(pitch == channels):
            strides = 0, target.strides[1], target.pixel_size
            flat = target.viewed([row.like(1), height, width * channels], strides)
            index, length = (zero, row, left * channels), (right - left) * channels
            deliver_densely(flat.seen_as(line.element), index, line, length, add)
        with when(pitch != channels), loop(0, channels, 1) as channel:
            own = line.viewed([row.like(ROOM)], [pitch * line.pixel_size], line.address([channel]))
            deliver(target, (channel, row, left), own.apart(), right - left, add)

    @register_jitable
    def work_on(
        source: Any, target: Any, tile: Any, frame: Any, fill: Any, add: bool, scratch: int
    ) -> None:
        (top, bottom, left, right), (channels, height, width) = tile, source.shape
        line, pitch = (
            at_address(scratch, line_size, pixel),
            channels + gap * (not _is_interleaved(target)),
        )
        tables = on_stack(table_size, np.int64), on_stack(table_size, real)
        spares = on_stack(WIDEST_PIXEL_BYTES, np.uint8), on_stack(WIDEST_PIXEL_BYTES, np.uint8)
        terms, seen = on_stack(TERMS_SIZE, term_type), on_stack(SPANS_SIZE, np.int32)
        _set(spares[0], source, fill)
        _set(spares[1], source, pixel(0))
        reads, writes = (inverse_of(frame), frame) if transposed else (frame, inverse_of(frame))
        reached = footprint_of(writes, 0, 0, height, width, reach * (1 + transposed), 0.0)
        list_spans(seen, reached, (top, bottom), (left, right))
        needed = footprint_of(frame, top, left, bottom - top, right - left, 0.0, reach)
        block = Block(
            frame, Motion(0.0, 0.0, 0.0), top, left, needed.top - 1, needed.left - 1, terms, seen
        )
        tabulate(block, bottom - top, ROOM)
        ahead = (
            int(rows_ahead * reads.cos) * source.strides[1]
            - int(rows_ahead * reads.sin) * source.strides[2]
        )
        for row in range(top, bottom):
            _, start, stop = span(seen, top, row)
            list_taps(tables, source, block, (row, start, stop), spares)
            blank(line, 0, (start - left) * pitch, fill)
            blend(
                line, pitch, tables, source, (start - left, stop - left), ahead // source.itemsize
            )
            blank(line, (stop - left) * pitch, (right - left) * pitch, fill)
            write(target, row, (left, right), line, pitch, add)
        _fence(target)

    return work_on


@staged
def _set(spare: Buffer, source: Buffer, value: Any) -> None:
    """Make it a pixel of the source's type, with one value in all channels."""
    size, vector = source.pixel_size, repeated(value, source.width)
    channels = source.viewed([spare.size // size], [size], spare.address([]))
    with loop(0, source.shape[0], source.width) as step:
        channels.seen_as(vector.element).store([step], vector)


@staged
def _fence(target: Buffer) -> None:
    target.fence()
