"""One image's rotation as an affine map, in staged code."""

from collections.abc import Sequence
from typing import NamedTuple

from rotadj._backends.cpu.borders import EDGE, period_of
from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.vectors import FLOAT64, Value, larger, smaller, unfused, where
from rotadj._model.methods import QUARTER_TURN_LIMIT, QUARTER_TURN_ROUNDING

Sides = Sequence[Value]
WIDEST_ROUNDING = 2.0**-39
"""The furthest that a position is moved onto a pixel, which keeps the accuracy of float64."""


class Frame(NamedTuple):
    """Where outputs read, counted from the anchor: the pixel at the centre, or the closest one.

    The output `down` rows and `across` columns from the anchor reads at

        row    = shift_row    + cos * down + sin * across
        column = shift_column - sin * down + cos * across

    Counting from a pixel keeps every term as small as the image, however far the centre lies.
    """

    cos: Value
    sin: Value
    anchor_row: Value
    anchor_column: Value
    shift_row: Value
    shift_column: Value
    rounding: Value
    """How far a position may be off by rounding. One that is so near a pixel is on it."""


class Motion(NamedTuple):
    """How fast the positions move in a derivative: at the anchor, and by turning about it."""

    row: Value
    column: Value
    spin: Value

    @classmethod
    def at_rest(cls, frame: Frame) -> "Motion":
        return cls(*[frame.cos.like(0)] * 3)


def _cos_minus_one(cos: Value, sin: Value) -> Value:
    """`cos - 1`, without the cancellation that a tiny angle about a far centre would magnify."""
    return where(cos > 0.0, -sin * sin / (1.0 + cos), cos - 1.0)


@unfused()
def frame_of(
    poses: Buffer, image: Value, inputs: Sides, outputs: Sides, rule: Value | None = None
) -> Frame:
    """The frame of one image's pose, which is always bounded. A continued input has a `rule`."""
    angle, cy, cx, sy, sx = (poses.read([image, column])[0] for column in range(5))
    height, width = (larger(*sides).to(FLOAT64) for sides in zip(inputs, outputs, strict=True))
    cos, sin = angle.cos(), angle.sin()
    rounding = smaller(QUARTER_TURN_ROUNDING * abs(angle), QUARTER_TURN_LIMIT)
    is_quarter = smaller(abs(sin), abs(cos)) <= rounding
    cos, sin = (where(is_quarter, each.rint() + 0.0, each) for each in (cos, sin))
    row = smaller(larger(cy, 0.0), height - 1.0).floor()
    column = smaller(larger(cx, 0.0), width - 1.0).floor()
    shrink = _cos_minus_one(cos, sin)
    shift_row = shrink * (row - cy) + sin * (column - cx) - (cos * sy + sin * sx)
    shift_column = shrink * (column - cx) - sin * (row - cy) - (cos * sx - sin * sy)
    extent = height + width + abs(cy) + abs(cx) + abs(sy) + abs(sx)
    rounding = smaller(2.0**-52 * extent * (2.0 + abs(angle)), WIDEST_ROUNDING)
    out_of_sight = 2.0 * (height + width) + 8.0
    if rule is not None:  # On a continued input, a near shift does the same.
        near = []
        for shift, side in zip((shift_row, shift_column), inputs, strict=True):
            shift = where(rule == EDGE, shift, shift % period_of(side, rule).to(FLOAT64))
            near.append(smaller(larger(shift, -out_of_sight), out_of_sight))
        return Frame(cos, sin, row, column, near[0], near[1], rounding)
    is_near = (abs(shift_row) < out_of_sight) & (abs(shift_column) < out_of_sight)
    down, across = (where(is_near, shift, out_of_sight) for shift in (shift_row, shift_column))
    cos, sin = where(is_near, cos, 1.0), where(is_near, sin, 0.0)
    return Frame(cos, sin, row, column, down, across, rounding)


@unfused()
def inverse_of(frame: Frame) -> Frame:
    cos, sin, row, column, shift_row, shift_column, rounding = frame
    back_row = sin * shift_column - cos * shift_row
    back_column = -sin * shift_row - cos * shift_column
    return Frame(cos, -sin, row, column, back_row, back_column, rounding)


def permutes(frame: Frame) -> Value:
    """Whether every position is a pixel."""
    rows, columns = (shift == shift.floor() for shift in (frame.shift_row, frame.shift_column))
    return rows & columns & (frame.cos * frame.sin == 0.0)


@unfused()
def motion_of(frame: Frame, poses: Buffer, image: Value, rates: list[Value]) -> Motion:
    """How fast an image's sampling positions move, from its pose and the pose's rates of change."""
    cy, cx, sy, sx = (poses.read([image, k])[0] for k in range(1, 5))
    cos, sin, (spin, dcy, dcx, dsy, dsx) = frame.cos, frame.sin, rates
    down, across = frame.anchor_row - cy - sy, frame.anchor_column - cx - sx
    shrink = _cos_minus_one(cos, sin)
    row = spin * (cos * across - sin * down) - shrink * dcy - sin * dcx
    column = -spin * (cos * down + sin * across) - shrink * dcx + sin * dcy
    return Motion(row - (cos * dsy + sin * dsx), column - (cos * dsx - sin * dsy), spin)
