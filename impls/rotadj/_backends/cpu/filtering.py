"""The splines' prefilter, tile by tile: along each row as it is read, and then down the columns."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cpu.calls import this_call
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer, vector_width
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, at_address, on_stack
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.team import EVERY_TASK, share_out
from rotadj._backends.cpu.traffic import copy_row, deliver, finish
from rotadj._backends.cpu.vectors import Value, loop
from rotadj._model.prefilters import prefilter_of

TILE_ROWS, TILE_ROW_BYTES = 256, 1024
ROWS_AT_ONCE = 4  # They share their loads.
ROWS_AHEAD = 4

# Each kernel is a copy of `run_tiles` with its own values for these.
work_on: Any = None
tile_columns = 0


def run_tiles(
    task: int,
    scratch: int,
    mailboxes: int,
    helpers: int,
    source: Any,
    target: Any,
    start: int,
    mirrors: bool,
    fill: Any,
    add: bool,
) -> None:
    """The arguments after the team's are the fields of a `Filtering`."""
    count, height, width = target.shape
    down, across = -(-height // TILE_ROWS), -(-width // tile_columns)
    if task == EVERY_TASK:
        share_out(scratch, mailboxes, helpers, count * down * across, this_call())
        return
    image, top, left = (
        task // (down * across),
        task // across % down * TILE_ROWS,
        task % across * tile_columns,
    )
    tile = image, top, left, min(TILE_ROWS, height - top), min(tile_columns, width - left)
    work_on(source, target, tile, start, mirrors, fill, add, scratch)
    finish(target)


@register_jitable
def _reflected(index: int, size: int) -> int:
    if 0 <= index < size:
        return index
    period = max(2 * size - 2, 1)
    return min(index % period, -index % period)


def tile_filter(method: str, dtype: np.dtype) -> Callable[..., None]:
    weights = prefilter_of(method, dtype.name)
    pixel, lanes, reach = dtype.type, vector_width(dtype), len(weights) - 1
    columns = TILE_ROW_BYTES // dtype.itemsize
    pitch = columns + CACHE_LINE // dtype.itemsize  # An odd number of lines spreads over the cache.
    size, line_size = (
        (TILE_ROWS + 2 * reach + ROWS_AT_ONCE) * pitch,
        columns + 2 * reach + 2 * lanes,
    )
    made_size = ROWS_AT_ONCE * pitch
    assert size * dtype.itemsize <= SCRATCH_BYTES

    def filtered(buffer: Buffer, first: Value, stride: int, count: int) -> list[Value]:
        """So many neighbours along one axis. The smallest terms come first."""
        loaded: dict[int, Value] = {}

        def at(k: int) -> Value:
            return (
                loaded[k]
                if k in loaded
                else loaded.setdefault(k, buffer.load([first + k * stride]))
            )

        totals: list[Any] = [None] * count
        for k in range(reach, -1, -1):
            for n, total in enumerate(totals):
                pair = at(reach + n - k) + at(reach + n + k) if k else at(reach + n)
                totals[n] = pair * weights[k] if total is None else pair * weights[k] + total
        return totals

    @staged
    def read(line: Buffer, source: Buffer, image: Value, run: Any, fill: Any) -> None:
        ahead = image.like(ROWS_AHEAD), image.like(0)
        copy_row(line, lanes - run[1], source, image, run, ahead, fill)

    @staged
    def along(rows: Buffer, row: Value, line: Buffer, count: Value) -> None:
        with loop(0, count, lanes) as step:
            rows.store([row * pitch + step], filtered(line, step + lanes, 1, 1)[0])

    @staged
    def down(made: Buffer, rows: Buffer, row: Value, count: Value) -> None:
        with loop(0, count, lanes) as step:
            for n, total in enumerate(filtered(rows, row * pitch + step, pitch, ROWS_AT_ONCE)):
                made.store([n * pitch + step], total)

    @register_jitable
    def work_on(
        source: Any,
        target: Any,
        tile: Any,
        start: int,
        mirrors: bool,
        fill: Any,
        add: bool,
        scratch: int,
    ) -> None:
        (image, top, left, height, count), (_, all_rows, all_columns) = tile, source.shape
        rows, made = at_address(scratch, size, pixel), on_stack(made_size, pixel)
        line = on_stack(line_size, pixel)
        first, stop, done = left + start - reach, left + start + count + reach, 0
        for band in range(0, height, ROWS_AT_ONCE):
            for k in range(done, band + ROWS_AT_ONCE + 2 * reach):
                row = top + start - reach + k
                row = _reflected(row, all_rows) if mirrors else row
                read(line, source, image, (row, first, stop), fill)
                for ends in ((first, min(stop, 0)), (max(first, all_columns), stop)):
                    for column in range(ends[0], ends[1] if mirrors else ends[0]):
                        own = source[image, row, _reflected(column, all_columns)]
                        line[lanes + column - first] = own
                along(rows, k, line, count)
            done = band + ROWS_AT_ONCE + 2 * reach
            down(made, rows, band, count)
            for n in range(min(ROWS_AT_ONCE, height - band)):
                deliver(target, (image, top + band + n, left), made[n * pitch :], count, add)

    return work_on
