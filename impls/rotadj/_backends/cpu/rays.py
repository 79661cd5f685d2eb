"""The walk along a bundle of neighbouring rays, one in each lane, through a box of pixels.

Positions are those of `positions.py`, in fixed point, so the weights have the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from rotadj._backends.cpu.control import loop
from rotadj._backends.cpu.entries import column_terms, row_terms
from rotadj._backends.cpu.footprints import off_zero
from rotadj._backends.cpu.frames import Frame
from rotadj._backends.cpu.memory import vector_width
from rotadj._backends.cpu.positions import FRACTION_BITS, ONE
from rotadj._backends.cpu.scratch import on_stack
from rotadj._backends.cpu.vectors import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Value,
    larger,
    smaller,
    unfused,
    where,
)
from rotadj._backends.cpu.windows import read_corners

LANES = vector_width(np.dtype("float32"))
RIM = LANES + 4
"""The margin round a box. A bundle that touches a box touches nothing this far outside it."""
ROWS = 128
"""The rows of a bundle that are walked at once."""


class Box(NamedTuple):
    """A piece of the image. Its buffer has a rim on each side."""

    top: Value
    left: Value
    height: Value
    width: Value
    pitch: Value


class Bundle(NamedTuple):
    """Neighbouring rays from the column `left`, over at most `ROWS` rows."""

    frame: Frame
    top: Value
    bottom: Value
    left: Value


@unfused()
def rows_in_view(frame: Frame, left: Value, box: Box, rows: Value) -> tuple[Value, Value]:
    """The range, within the first `rows`, in which the rays from `left` may touch the box."""
    half, sides = (LANES - 1) / 2, (box.top, box.left, box.height, box.width)
    top, box_left, height, width = (each.to(FLOAT64) for each in sides)
    across = left.to(FLOAT64) + half - frame.anchor_column
    first, last = across.like(-(2.0**40)), across.like(2.0**40)
    for start, slope, fan, side in (
        (frame.anchor_row + frame.shift_row - top, frame.cos, frame.sin, height),
        (frame.anchor_column + frame.shift_column - box_left, -frame.sin, frame.cos, width),
    ):
        middle, margin = start + fan * across, abs(fan) * half + 1.001
        ends = [(edge - middle) / off_zero(slope) for edge in (-margin, side - 1 + margin)]
        first, last = larger(first, smaller(*ends)), smaller(last, larger(*ends))
    begin = larger((first + frame.anchor_row).ceil().to(INT64), 0)
    end = smaller((last + frame.anchor_row).floor().to(INT64) + 1, rows)
    return where(first > last, 0, begin), where(first > last, 0, end)


@contextmanager
def each_row(
    bundle: Bundle, box: Box, scale: int
) -> Iterator[tuple[Iterator[Value], Value, Value]]:
    """The staged loop over a bundle's rows.

    It gives each lane's corner in the buffer, times `scale`, and fractions.
    """
    (frame, top, bottom, left), pitch = bundle, box.pitch.to(INT32)
    terms, corners = (on_stack(top.builder, count * ROWS, "i4") for count in (3, LANES))
    own = _split(
        column_terms(frame, (left.to(FLOAT64) - frame.anchor_column).counted(LANES)), pitch
    )
    row, column = frame.anchor_row.to(INT64) - box.top, frame.anchor_column.to(INT64) - box.left
    own[0] += ((row + RIM) * box.pitch + column + RIM).to(INT32)
    with loop(0, bottom - top, LANES) as step:
        down = ((top + step).to(FLOAT64) - frame.anchor_row).counted(LANES)
        for k, term in enumerate(_split(row_terms(frame, down), pitch)):
            terms.store([step + k * ROWS], term)

    def summed(step: Value) -> list[Value]:
        return [term + terms.read([step + k * ROWS])[0] for k, term in enumerate(own)]

    # Two passes, so that the loads of the second never wait for their addresses.
    with loop(0, bottom - top, 1) as step:
        offset, row, column = summed(step)
        carries = (row >> FRACTION_BITS) * pitch + (column >> FRACTION_BITS)
        corners.store([step * LANES], (offset + carries) * scale)
    with loop(0, bottom - top, 1) as step:
        down, across = ((at & (ONE - 1)).to(FLOAT32) * (1 / ONE) for at in summed(step)[1:])
        yield read_corners(corners, step * LANES, LANES), down, across


def _split(terms: tuple[Value, Value], pitch: Value) -> list[Value]:
    """The offset that a row's or a column's terms add, and their two fractions in fixed point."""
    row, column = (term.floor().to(INT32) for term in terms)
    return [row * pitch + column, *(((t - t.floor()) * ONE).rint().to(INT32) for t in terms)]
