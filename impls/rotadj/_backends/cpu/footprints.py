"""Slanted rectangles and their rows: what a tile reads, and which outputs see the image."""

from typing import NamedTuple

from rotadj._backends.cpu import vectors
from rotadj._backends.cpu.control import loop
from rotadj._backends.cpu.frames import Frame
from rotadj._backends.cpu.memory import Buffer, interleave
from rotadj._backends.cpu.vectors import FLOAT64, INT32, INT64, Value, larger, smaller, where

SPAN_LANES = 8
SPANS_SIZE = 2 * 256
"""The 32-bit words in a table of spans: a start and a stop for each row."""
ROUNDING = 1e-6
"""A margin, in pixels, that is more than any position is off by."""

Interval = tuple[Value, Value]
"""A half-open range of rows or of columns, as its start and its stop."""


class Run(NamedTuple):
    """Neighbouring pixels of one row, from the column `start` to just before `stop`."""

    row: Value
    start: Value
    stop: Value


class Footprint(NamedTuple):
    """The pixels of a slanted rectangle: where two strips cross, inside a bounding box."""

    top: Value
    bottom: Value
    left: Value
    right: Value
    middle_row: Value
    middle_column: Value
    first_slant: Value
    first_half_width: Value
    second_slant: Value
    second_half_width: Value


def off_zero(number: Value) -> Value:
    """`number`, moved off zero to divide by. A huge slant does what an infinite one would."""
    return where(abs(number) > 2.0**-100, number, 2.0**-100)


@vectors.unfused()
def footprint_of(
    frame: Frame,
    top: Value | int,
    left: Value | int,
    rows: Value,
    columns: Value,
    before: Value | float,
    after: float,
) -> Footprint:
    """Where `frame` sends a block of pixels that has grown by `before`, grown again by `after`."""
    row, column, rows, columns = (rows.like(n).to(FLOAT64) for n in (top, left, rows, columns))
    half_rows, half_columns = (rows - 1) / 2, (columns - 1) / 2
    down, across = row + half_rows - frame.anchor_row, column + half_columns - frame.anchor_column
    row = frame.anchor_row + frame.shift_row + frame.cos * down + frame.sin * across
    column = frame.anchor_column + frame.shift_column - frame.sin * down + frame.cos * across

    cos, sin = off_zero(frame.cos), off_zero(frame.sin)
    half_rows, half_columns = half_rows + (before + ROUNDING), half_columns + (before + ROUNDING)
    tall = abs(cos) * half_rows + abs(sin) * half_columns + after
    wide = abs(sin) * half_rows + abs(cos) * half_columns + after
    widening = after * (abs(cos) + abs(sin))
    ends = [((at - n).ceil(), (at + n).floor() + 1) for at, n in ((row, tall), (column, wide))]
    first = cos / sin, (half_rows + widening) / abs(sin)
    second = -sin / cos, (half_columns + widening) / abs(cos)
    box = (end.to(INT64) for end in ends[0] + ends[1])
    return Footprint._make((*box, row, column, *first, *second))


@vectors.unfused()
def list_spans(spans: Buffer, footprint: Footprint, rows: Interval, columns: Interval) -> None:
    """List the footprint's share of `columns` in each of `rows`, as a start and a stop in `spans`.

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
        start = smaller(larger(low.ceil(), left), right)
        stop = smaller(larger(high.floor() + 1, start), right)
        spans.store([(row - top) * 2], interleave([start.to(INT32), stop.to(INT32)]))


def span(spans: Buffer, top: Value, row: Value) -> Run:
    """A row with its start and stop, from what `list_spans` wrote for the rows from `top`."""
    at = 2 * (row - top)
    return Run(row, spans[at].to(INT64), spans[at + 1].to(INT64))
