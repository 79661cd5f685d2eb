"""One image's rotation as an affine map, for the CPU kernels."""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from rotadj._model.methods import QUARTER_TURN_LIMIT, QUARTER_TURN_ROUNDING


class Frame(NamedTuple):
    """Where outputs read, counted from the anchor: the pixel at the centre, or the closest one.

    The output `down` rows and `across` columns from the anchor reads at

        row    = shift_row    + cos * down + sin * across
        column = shift_column - sin * down + cos * across

    Counting from a pixel keeps every term as small as the image, however far the centre lies.
    """

    cos: float
    sin: float
    anchor_row: float
    anchor_column: float
    shift_row: float
    shift_column: float


class Motion(NamedTuple):
    """How fast the positions move: at the anchor, and by turning about it."""

    row: float
    column: float
    spin: float


@register_jitable
def cos_minus_one(cos: float, sin: float) -> float:
    """Without the cancellation that a tiny angle about a far centre would magnify."""
    return -sin * sin / (1.0 + cos) if cos > 0.0 else cos - 1.0


@register_jitable
def frame_of(pose: np.ndarray, height: int, width: int) -> Frame:
    """The sides hold both the input and the output. Whatever the pose, the frame is bounded."""
    angle, cy, cx, sy, sx = pose[0], pose[1], pose[2], pose[3], pose[4]
    cos, sin = math.cos(angle), math.sin(angle)
    rounding = min(QUARTER_TURN_ROUNDING * abs(angle), QUARTER_TURN_LIMIT)
    if abs(sin) <= rounding:
        cos, sin = math.copysign(1.0, cos), 0.0
    elif abs(cos) <= rounding:
        cos, sin = 0.0, math.copysign(1.0, sin)
    row = float(int(min(cy, height - 1.0))) if cy > 0.0 else 0.0
    column = float(int(min(cx, width - 1.0))) if cx > 0.0 else 0.0
    shrink = cos_minus_one(cos, sin)
    shift_row = shrink * (row - cy) + sin * (column - cx) - (cos * sy + sin * sx)
    shift_column = shrink * (column - cx) - sin * (row - cy) - (cos * sx - sin * sy)
    out_of_sight = 2.0 * (height + width) + 8.0
    if abs(shift_row) < out_of_sight and abs(shift_column) < out_of_sight:
        return Frame(cos, sin, row, column, shift_row, shift_column)
    return Frame(1.0, 0.0, row, column, out_of_sight, out_of_sight)


@register_jitable
def inverse_of(frame: Frame) -> Frame:
    cos, sin, row, column, shift_row, shift_column = frame
    back_row = sin * shift_column - cos * shift_row
    back_column = -sin * shift_row - cos * shift_column
    return Frame(cos, -sin, row, column, back_row, back_column)


@register_jitable
def permutes(frame: Frame) -> bool:
    """Whether every position is a pixel."""
    whole = frame.shift_row % 1.0 == 0.0 and frame.shift_column % 1.0 == 0.0
    return whole and frame.cos * frame.sin == 0.0


@register_jitable
def motion_of(frame: Frame, pose: np.ndarray) -> Motion:
    """The motion at the rates that follow the pose in its row."""
    spin, dcy, dcx, dsy, dsx = pose[5], pose[6], pose[7], pose[8], pose[9]
    cos, sin = frame.cos, frame.sin
    down, across = frame.anchor_row - pose[1] - pose[3], frame.anchor_column - pose[2] - pose[4]
    shrink = cos_minus_one(cos, sin)
    row = spin * (cos * across - sin * down) - shrink * dcy - sin * dcx
    column = -spin * (cos * down + sin * across) - shrink * dcx + sin * dcy
    return Motion(row - (cos * dsy + sin * dsx), column - (cos * dsx - sin * dsy), spin)
