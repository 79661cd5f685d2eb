"""Slanted rectangles and their rows: what a tile reads, and which outputs see the image."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cpu.memory import Buffer, interleave
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.vectors import FLOAT64, INT32, larger, loop, smaller
from rotadj._backends.frames import Frame

SPAN_LANES = 8
SPANS_SIZE = 2 * 256
ROUNDING = 1e-6  # More than any position is off by.


class Footprint(NamedTuple):
    """The pixels of a slanted rectangle: where two strips cross, inside a bounding box."""

    top: int
    bottom: int
    left: int
    right: int
    middle_row: float
    middle_column: float
    first_slant: float
    first_half_width: float
    second_slant: float
    second_half_width: float


@register_jitable
def footprint_of(
    frame: Frame, top: int, left: int, rows: int, columns: int, before: float, after: float
) -> Footprint:
    """Where `frame` sends a block of pixels that has grown by `before`, grown again by `after`."""
    half_rows, half_columns = (rows - 1) / 2, (columns - 1) / 2
    down, across = top + half_rows - frame.anchor_row, left + half_columns - frame.anchor_column
    row = frame.anchor_row + frame.shift_row + frame.cos * down + frame.sin * across
    column = frame.anchor_column + frame.shift_column - frame.sin * down + frame.cos * across

    # A strip along a row has no finite slant, but a huge one selects the same pixels.
    cos = frame.cos if abs(frame.cos) > 1e-30 else 1e-30
    sin = frame.sin if abs(frame.sin) > 1e-30 else 1e-30
    half_rows, half_columns = half_rows + before + ROUNDING, half_columns + before + ROUNDING
    tall = abs(cos) * half_rows + abs(sin) * half_columns + after
    wide = abs(sin) * half_rows + abs(cos) * half_columns + after
    widening = after * (abs(cos) + abs(sin))
    return Footprint(
        math.ceil(row - tall),
        math.floor(row + tall) + 1,
        math.ceil(column - wide),
        math.floor(column + wide) + 1,
        row,
        column,
        cos / sin,
        (half_rows + widening) / abs(sin),
        -sin / cos,
        (half_columns + widening) / abs(cos),
    )


@staged
def list_spans(spans: Buffer, footprint: Any, rows: Any, columns: Any) -> None:
    """For each of `rows`, the footprint's share of `columns`, as a start and a stop in `spans`.

    All three are half-open ranges. `spans` is written in whole vectors.
    """
    top, bottom = rows
    left, right = (column.to(FLOAT64) for column in columns)
    with loop(top, bottom, SPAN_LANES) as row:
        down = row.to(FLOAT64).counted(SPAN_LANES) - footprint.middle_row
        first = footprint.first_slant * down + footprint.middle_column
        second = footprint.second_slant * down + footprint.middle_column
        low = larger(first - footprint.first_half_width, second - footprint.second_half_width)
        high = smaller(first + footprint.first_half_width, second + footprint.second_half_width)
        start = smaller(larger(-(-low).floor(), left), right)
        stop = smaller(larger(high.floor() + 1, start), right)
        spans.store([(row - top) * 2], interleave([start.to(INT32), stop.to(INT32)]))


@register_jitable
def span(spans: Any, top: int, row: int) -> tuple[int, Any, Any]:
    """A row with its start and stop, from what `list_spans` wrote for the rows from `top`."""
    at = np.uint64(2 * (row - top))  # An unsigned index is not tested for wrapping.
    return row, np.int64(spans[at]), np.int64(spans[at + np.uint64(1)])
