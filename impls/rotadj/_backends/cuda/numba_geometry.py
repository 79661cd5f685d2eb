"""The map that each block makes of its images' pose. geometry.cuh is the same in C++."""

import math
from typing import NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable

from rotadj._backends.cuda.launch import Call, Images, Poses
from rotadj._backends.cuda.numba_memory import access_to
from rotadj._model.methods import QUARTER_TURN_LIMIT
from rotadj._workarounds import import_numba_cuda

cuda = import_numba_cuda()
from numba.cuda import libdevice  # noqa: E402 - The import above mends it first.

FIXED_ONE = 2.0**32
TURNS, PERMUTES, BROKEN = range(3)
"""The states of a map: it interpolates, it only moves pixels, or its pose is not finite."""

# Output (i, j) reads at (ROW + COS i + SIN j, COLUMN - SIN i + COS j). The speeds are those of
# output (0, 0), and the others turn about it at SPIN.
COS, SIN, ROW, COLUMN, BACK_ROW, BACK_COLUMN, ROW_SPEED, COLUMN_SPEED, SPIN, STATE = range(10)
WIDE_WORDS = 10

_load_single, _load_double = (access_to(np.dtype(name)).load for name in ("float32", "float64"))


class Rate(NamedTuple):
    """A slope in fixed point, with 32 more bits so that no error builds up along a row."""

    high: types.Integer
    low: types.Integer


class Fixed(NamedTuple):
    """The map in 32.32 fixed point, and the shift of its inverse."""

    cos: Rate
    sin: Rate
    row: int
    column: int
    back_row: int
    back_column: int


@register_jitable
def hold(images: Images, i: int, j: int) -> np.bool_:
    """Whether pixel (i, j) lies on the images."""
    return (np.uint32(i) < np.uint32(images.height)) & (np.uint32(j) < np.uint32(images.width))


@register_jitable
def offset(images: Images, i: int, j: int) -> int:
    return i * images.row_step + j * images.column_step


@register_jitable
def rate_of(value: float, one: float) -> Rate:
    high = libdevice.rint(value * one)
    return Rate(np.int64(high), libdevice.double2int_rn((value * one - high) * FIXED_ONE))


@register_jitable
def times(rate: Rate, n: int) -> int:
    return rate.high * n + libdevice.mulhi(rate.low, np.int32(n))


@register_jitable
def fixed_of(wide: np.ndarray) -> Fixed:
    whole, one = libdevice.double2ll_rn, FIXED_ONE
    row, column = whole(wide[ROW] * one), whole(wide[COLUMN] * one)
    back = whole(wide[BACK_ROW] * one), whole(wide[BACK_COLUMN] * one)
    return Fixed(rate_of(wide[COS], one), rate_of(wide[SIN], one), row, column, back[0], back[1])


@register_jitable
def _number(poses: Poses, n: int, constant: float, address: int, part: int, item: int) -> float:
    """One number of pose `n`: a constant, plus what its part holds in memory."""
    if address == 0:
        return constant
    if poses.singles >> part & 1:
        return constant + _load_single(address, n * poses.step + 4 * item)[0]
    return constant + _load_double(address, n * poses.step + 8 * item)[0]


@register_jitable
def write_map(wide: np.ndarray, call: Call, n: int, derivative: bool) -> None:
    """Write the affine map of pose `n` into `wide`, the `WIDE_WORDS` floats that a block shares."""
    poses, (at_angle, at_center, at_shift, at_rates) = call.poses, call.poses.addresses
    angle, cy, cx, sy, sx, spin, dcy, dcx, dsy, dsx = poses.constants
    if poses.in_memory:
        angle = _number(poses, n, angle, at_angle, 0, 0)
        cy, cx = _number(poses, n, cy, at_center, 1, 0), _number(poses, n, cx, at_center, 1, 1)
        sy, sx = _number(poses, n, sy, at_shift, 2, 0), _number(poses, n, sx, at_shift, 2, 1)
    s, c = libdevice.sincos(angle)
    if min(abs(c), abs(s)) <= min(poses.rounding * abs(angle), QUARTER_TURN_LIMIT):
        c, s = libdevice.rint(c), libdevice.rint(s)
    # This is 1 - cos, without the cancellation that a tiny angle about a far centre would magnify.
    versine = libdevice.ddiv_rn(s * s, 1 + c) if c > 0 else 1 - c
    row = versine * cy - s * cx - (c * sy + s * sx)
    column = versine * cx + s * cy - (c * sx - s * sy)
    if derivative:
        spin = _number(poses, n, spin, at_rates, 3, 0)
        dcy, dcx = _number(poses, n, dcy, at_rates, 3, 1), _number(poses, n, dcx, at_rates, 3, 2)
        dsy, dsx = _number(poses, n, dsy, at_rates, 3, 3), _number(poses, n, dsx, at_rates, 3, 4)
        down, across = s * (cy + sy) - c * (cx + sx), c * (cy + sy) + s * (cx + sx)
        wide[ROW_SPEED] = spin * down + versine * dcy - s * dcx - (c * dsy + s * dsx)
        wide[COLUMN_SPEED] = spin * across + versine * dcx + s * dcy - (c * dsx - s * dsy)
        wide[SPIN] = spin

    sides = call.source.height + call.source.width + call.target.height + call.target.width
    is_whole = row == libdevice.floor(row) and column == libdevice.floor(column)
    state, out_of_sight = PERMUTES if c * s == 0 and is_whole else TURNS, 2.0 * sides + 8
    if not (abs(row) < out_of_sight and abs(column) < out_of_sight):
        is_finite = math.isfinite(0 * angle + 0 * cy + 0 * cx + 0 * sy + 0 * sx)
        c, s, row, column = 1.0, 0.0, out_of_sight, out_of_sight
        state = PERMUTES if is_finite else BROKEN
    wide[COS], wide[SIN], wide[ROW], wide[COLUMN], wide[STATE] = c, s, row, column, state
    wide[BACK_ROW], wide[BACK_COLUMN] = s * column - c * row, -s * row - c * column
