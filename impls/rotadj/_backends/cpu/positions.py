"""Where outputs read, and the matrix entries that follow from that, as staged code of any width.

A block of outputs has tables of what each row and each column adds to a position. They hold float64
where that is needed, and otherwise 32-bit fixed point. That has twice the lanes, no rounding that
grows with the image, and fractions that do not depend on the tile. Either way, an operator and its
transpose get the very same weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from rotadj._backends.cpu.control import loop
from rotadj._backends.cpu.frames import Frame, Motion
from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.vectors import FLOAT32, FLOAT64, INT32, Value, larger, smaller, where
from rotadj._model.methods import SNAP, Method

FRACTION_BITS = 23
"""The bits of a fraction in fixed point. With 8 for a place in a buffer, that fits an int32."""
ONE = 2**FRACTION_BITS
LONGEST_RUN = 256
"""The room in a block's tables for its rows, or for its columns."""
TERMS_SIZE = 4 * LONGEST_RUN


def row_terms(frame: Frame, down: Value) -> tuple[Value, Value]:
    """What an output's row adds to the row and the column at which it reads."""
    return frame.shift_row + frame.cos.times(down), frame.shift_column - frame.sin.times(down)


def column_terms(frame: Frame, across: Value) -> tuple[Value, Value]:
    """What an output's column adds to the row and the column at which it reads."""
    return frame.sin.times(across), frame.cos.times(across)


def position(frame: Frame, down: Value, across: Value) -> list[Value]:
    """Where an output reads, counted from the anchor.

    It is in float64, with the same bits wherever it is used: ties and kinks depend on that.
    """
    return [a + b for a, b in zip(row_terms(frame, down), column_terms(frame, across), strict=True)]


def velocity(
    frame: Frame, motion: Motion, down: Value, across: Value, real: ir.Type
) -> list[Value]:
    """The derivative of `position` along the pose's direction, in the type `real`."""
    cos, sin = frame.cos * motion.spin, frame.sin * motion.spin
    row = (motion.row - sin * down) + cos * across
    column = (motion.column - cos * down) - sin * across
    return [row.to(real), column.to(real)]


def nearest(at: Value) -> Value:
    return (at + (0.5 + SNAP)).floor()


def split(frame: Frame, at: Value) -> tuple[Value, Value]:
    """Split a position into a whole number and a fraction, which is 0 within rounding of a pixel.

    Or whether a NaN beside that pixel is read would depend on the frame, as on a Dask tile's.
    """
    whole = (at + frame.rounding).floor()
    return whole, where(at - whole <= frame.rounding, 0, at - whole)


def settle(
    method: Method, frame: Frame, at: Value, real: ir.Type, derivative: bool
) -> tuple[Value, Value]:
    """Split a position into a whole number and a fraction, deciding ties and kinks in float64."""
    if method.rounds:
        whole = nearest(at)
        return whole, whole.like(0).to(real)
    if not (derivative and method.kinked):
        whole, fraction = split(frame, at)
        return whole, fraction.to(real)
    whole = (at + SNAP).floor()
    fraction = (at - whole).to(real)
    if real == FLOAT32:  # Rounding must not put on a kink what is off it.
        fraction = smaller(larger(fraction, 2.0**-23), 1 - 2.0**-23)
    return whole, where(at - whole <= SNAP, 0, fraction)


def entry(
    method: Method, offsets: Sequence[Value], speeds: Sequence[Value] | None
) -> tuple[Value, Value]:
    """A matrix entry and whether it is read, from the (row, column) `offsets` = position - pixel.

    With `speeds` it is the tangent's entry.
    """
    distances = [abs(offset) for offset in offsets]
    row, column = (method.weight(distance, where) for distance in distances)
    if speeds is None:
        reads = [distance < method.radius for distance in distances]
        for zero in range(1, method.radius * method.interpolates):
            reads = [r & (d != zero) for r, d in zip(reads, distances, strict=True)]
        return row * column, reads[0] & reads[1]
    by_row, by_column = (method.slope(o, where) * v for o, v in zip(offsets, speeds, strict=True))
    weight = by_row * column + by_column * row
    return weight, (distances[0] <= method.radius) & (distances[1] <= method.radius) & (weight != 0)


class Block(NamedTuple):
    """A block of outputs, and the buffer that they touch."""

    frame: Frame
    motion: Motion
    top: Value
    left: Value
    buffer_top: Value
    """The image's row at which the buffer starts."""
    buffer_left: Value
    terms: Buffer
    """The table of what each row and each column adds to a position, which `tabulate` writes."""
    corners: Buffer
    """Room for an offset for each output in a row."""

    @property
    def origin(self) -> list[Value]:
        return self.from_anchor(self.buffer_top, self.buffer_left)

    def from_anchor(self, row: Value, column: Value) -> list[Value]:
        anchors = self.frame.anchor_row, self.frame.anchor_column
        return [at.to(FLOAT64) - anchor for at, anchor in zip((row, column), anchors, strict=True)]

    def terms_of(self, row: Value) -> list[Value]:
        return [self.terms.read([row - self.top + axis * LONGEST_RUN])[0] for axis in (0, 1)]


def tabulate(block: Block, rows: Value, columns: Value) -> None:
    """Write into `block.terms` what each of its rows and columns adds to a position."""
    table, starts = block.terms, block.from_anchor(block.top, block.left)
    for side, (terms_at, count) in enumerate([(row_terms, rows), (column_terms, columns)]):
        with loop(0, count, table.width) as step:
            places = (starts[side] + step.to(FLOAT64)).counted(table.width)
            for axis, term in enumerate(terms_at(block.frame, places)):
                if table.element == INT32:
                    term = _wrapped(term) - (0 if side else _wrapped(block.origin[axis]))
                table.store([step + (2 * side + axis) * LONGEST_RUN], term)


def _wrapped(number: Value) -> Value:
    """A number in fixed point, less a multiple of 2^32 that cancels within a buffer."""
    whole, rest = to_fixed(number)
    return whole * ONE + rest


def to_fixed(number: Value) -> tuple[Value, Value]:
    """A number's floor, and the rest in fixed point, which may round up to `ONE`."""
    return number.floor().to(INT32), ((number - number.floor()) * ONE).rint().to(INT32)


def fraction_of(fixed: Value) -> Value:
    return (fixed & (ONE - 1)).to(FLOAT32) * (1 / ONE)


class Site(NamedTuple):
    """A vector of outputs, `step` columns into a block."""

    block: Block
    pitch: int
    row: Value
    row_terms: list[Value]
    step: Value
    lanes: int

    @property
    def place(self) -> tuple[Value, Value]:
        down, across = self.block.from_anchor(self.row, self.block.left + self.step)
        return down, across.counted(self.lanes)

    def exact(self) -> list[Value]:
        """The positions in float64, counted from the anchor."""
        if self.block.terms.element == FLOAT64:
            return self._add_columns(self.row_terms)
        return position(self.block.frame, *self.place)

    def fixed(self, shift: int) -> list[Value]:
        """The positions in the buffer in fixed point, at most one unit off, plus `shift` units."""
        return self._add_columns([term + shift for term in self.row_terms])

    def offset(self, row: Value, column: Value) -> Value:
        """The offset of a position in the flat buffer. It is whole, or fixed point and floored."""
        if row.is_integer:
            return (row >> FRACTION_BITS) * self.pitch + (column >> FRACTION_BITS)
        top, left = self.block.origin
        return ((row * self.pitch + column) - (top * self.pitch + left)).to(INT32)

    def _add_columns(self, terms: list[Value]) -> list[Value]:
        return [
            term + self.block.terms.load([self.step + (2 + axis) * LONGEST_RUN], self.lanes)
            for axis, term in enumerate(terms)
        ]
