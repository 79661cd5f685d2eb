"""The splines' prefilter, tile by tile: along each row as it is read, and then down the columns."""

from functools import cache

import numpy as np

from rotadj._backends.cpu.borders import FILLS, Columns, shown
from rotadj._backends.cpu.calls import Task
from rotadj._backends.cpu.control import Variable, loop, when
from rotadj._backends.cpu.footprints import Run
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer, Fill, vector_width
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, at_address, on_stack
from rotadj._backends.cpu.traffic import copy_row, deliver, finish
from rotadj._backends.cpu.vectors import Value, join, smaller, where
from rotadj._model.prefilters import prefilter_of

TILE_ROWS, TILE_ROW_BYTES = 384, 1536
ROWS_AT_ONCE, VECTORS_AT_ONCE = 4, 2  # They share their loads.
ROWS_AHEAD, SHORT_ROWS = 4, 512


def filter_tile(
    method: str,
    dtype: np.dtype,
    task: Task,
    source: Buffer,
    target: Buffer,
    start: Value,
    fill: Fill,
    add: Value,
    rule: Value,
) -> None:
    """Filter one tile. The arguments after the task are the fields of a `Filtering`."""
    weights = prefilter_of(method, dtype.name)
    pixel, lanes, reach = dtype.type, vector_width(dtype), len(weights) - 1
    columns = TILE_ROW_BYTES // dtype.itemsize
    pitch = columns + CACHE_LINE // dtype.itemsize  # An odd number of lines spreads over the cache.
    size = (TILE_ROWS + 2 * reach + ROWS_AT_ONCE) * pitch
    line_size = columns + 2 * reach + (VECTORS_AT_ONCE + 2) * lanes
    made_size, side_by_side = ROWS_AT_ONCE * pitch, range(0, VECTORS_AT_ONCE * lanes, lanes)
    assert size * dtype.itemsize <= SCRATCH_BYTES

    def filtered(buffer: Buffer, first: Value, stride: int, starts: range) -> list[Value]:
        """Filter neighbouring vectors along one axis. The smallest terms come first."""
        at = cache(lambda k: buffer.load([first + k * stride]))
        totals: dict[int, Value] = {}
        for k in range(reach, -1, -1):
            for own in starts:
                pair = at(reach + own - k) + at(reach + own + k) if k else at(reach + own)
                totals[own] = pair * weights[k] + totals[own] if k < reach else pair * weights[k]
        return list(totals.values())

    (_, height, width), builder, unit = target.shape, source.builder, side_by_side.stop
    # Tiles of one size leave no sliver, which would cost as much for its rim as a whole one.
    tall, wide = height.pieces(height.pieces(TILE_ROWS)), width.pieces(width.pieces(columns) * unit)
    image, top, left, height, count = task.tile(target.shape, tall, wide * unit)
    rows = at_address(task.scratch, size, pixel)
    made, line = (on_stack(builder, each, pixel) for each in (made_size, line_size))
    first, stop = left + start - reach, left + start + count + reach
    border = Columns(on_stack(builder, line_size + lanes, "i4"), first, rule)
    border.tabulate(where(rule == FILLS, 0, stop - first + lanes), source.shape[2])

    # A short image's rows show again and again within the reach, and are filtered only once.
    lines, known = source.shape[1], on_stack(builder, SHORT_ROWS + 1, "i8")
    with loop(0, where(lines < SHORT_ROWS, lines + 1, 0)) as k:
        known[k] = -1

    def filter_row(k: Value) -> None:
        row, ahead = top + start - reach + k, (k.like(ROWS_AHEAD), k.like(0))
        earlier = Variable(k.like(-1))
        with when(lines < SHORT_ROWS):
            own = where(row.below(lines), row, where(rule == FILLS, lines, shown(row, lines, rule)))
            earlier.value, known[own] = known[own], k
        with when(earlier.value >= 0), loop(0, count, lanes) as step:
            rows.store([k * pitch + step], rows.load([earlier.value * pitch + step]))
        with when(earlier.value < 0):
            copy_row(line, lanes - first, source, image, Run(row, first, stop), ahead, fill, border)
            with loop(0, count, side_by_side.stop) as step:
                rows.store([k * pitch + step], join(filtered(line, step + lanes, 1, side_by_side)))

    with loop(0, height, ROWS_AT_ONCE) as band:
        with loop(where(band == 0, 0, band + 2 * reach), band + ROWS_AT_ONCE + 2 * reach) as k:
            filter_row(k)
        with loop(0, count, lanes) as step:
            totals = filtered(rows, band * pitch + step, pitch, range(ROWS_AT_ONCE))
            for own, total in enumerate(totals):
                made.store([own * pitch + step], total)
        with loop(0, smaller(height - band, ROWS_AT_ONCE)) as n:
            deliver(target, (image, top + band + n, left), made.after(n * pitch), count, add)
    finish(target)
