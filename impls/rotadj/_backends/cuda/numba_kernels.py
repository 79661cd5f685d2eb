"""The Numba CUDA kernels. `launch.py` says how they are called.

Numba turns float32 into float64 at any Python number, so every constant is cast to `real`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cuda.launch import FIXED_WORDS, WIDE_WORDS, Kernel
from rotadj._backends.cuda.numba_weights import Place, weights_of
from rotadj._backends.frames import frame_of, motion_of, permutes
from rotadj._model.job import POSE_SIZE
from rotadj._model.methods import METHODS
from rotadj._model.operation import Operation
from rotadj._workarounds import import_numba_cuda

cuda = import_numba_cuda()

FIXED_ONE = 2.0**32
TURNS, PERMUTES, BROKEN = range(3)

# Output (i, j) reads at (ROW + COS i + SIN j, COLUMN - SIN i + COS j). In the int64 table these
# are 32.32 fixed point, and the rates have 32 more bits so that no error builds up along a row.
COS, SIN, ROW, COLUMN = range(4)
ROW_SPEED, COLUMN_SPEED, SPIN = range(4, WIDE_WORDS)
COS_LOW, SIN_LOW, BACK_ROW, BACK_COLUMN, STATE = range(4, FIXED_WORDS)


class Tables(NamedTuple):
    """One geometry's rows."""

    wide: Any
    fixed: Any


def function_of(kernel: Kernel) -> Callable[..., None]:
    if kernel.name == "prepare":
        return prepare
    return _adding(kernel) if kernel.name == "add_at" else _rotating(kernel)


def prepare(
    poses: Any, wides: Any, fixeds: Any, count: int, pose_size: int, height: int, width: int
) -> None:
    n = cuda.grid(1)
    if n >= count:
        return
    pose, finite = poses[n * pose_size : (n + 1) * pose_size], True
    for column in range(POSE_SIZE):
        finite &= math.isfinite(pose[column])
    frame = frame_of(pose, height, width)
    cos, sin, top, left = frame.cos, frame.sin, frame.anchor_row, frame.anchor_column
    row = frame.shift_row + (top - cos * top - sin * left)
    column = frame.shift_column + (left + sin * top - cos * left)

    wide, fixed = _tables(wides, fixeds, n)
    wide[COS], wide[SIN], wide[ROW], wide[COLUMN] = cos, sin, row, column
    if pose_size > POSE_SIZE:
        row_speed, column_speed, spin = motion_of(frame, pose)
        wide[ROW_SPEED] = row_speed + spin * (sin * top - cos * left)
        wide[COLUMN_SPEED] = column_speed + spin * (cos * top + sin * left)
        wide[SPIN] = spin
    for field in range(4):
        fixed[field] = math.floor(wide[field] * FIXED_ONE + 0.5)
    fixed[COS_LOW] = math.floor((cos * FIXED_ONE - fixed[COS]) * FIXED_ONE)
    fixed[SIN_LOW] = math.floor((sin * FIXED_ONE - fixed[SIN]) * FIXED_ONE)
    fixed[BACK_ROW] = math.floor((sin * column - cos * row) * FIXED_ONE + 0.5)
    fixed[BACK_COLUMN] = math.floor((-sin * row - cos * column) * FIXED_ONE + 0.5)
    fixed[STATE] = (PERMUTES if permutes(frame) else TURNS) if finite else BROKEN


@register_jitable
def _tables(wides: Any, fixeds: Any, n: int) -> Tables:
    return Tables(
        wides[n * WIDE_WORDS : (n + 1) * WIDE_WORDS],
        fixeds[n * FIXED_WORDS : (n + 1) * FIXED_WORDS],
    )


@register_jitable
def _times(fixed: Any, rate: int, n: int) -> int:
    return fixed[rate] * n + ((fixed[rate + COS_LOW] * n) >> 32)


@register_jitable
def _readers_corner(fixed: Any, i: int, j: int, side: int) -> tuple[int, int]:
    """The first of the `side` rows, and columns, round where the inverse rotation sends a pixel."""
    lead = (side - 2) * 2**31
    row = fixed[BACK_ROW] + _times(fixed, COS, i) - _times(fixed, SIN, j) - lead
    column = fixed[BACK_COLUMN] + _times(fixed, SIN, i) + _times(fixed, COS, j) - lead
    return row >> 32, column >> 32


def _windows(kernel: Kernel) -> tuple[Any, Any, int]:
    """Where an output reads; a function that fills a pixel's window of weights; and its side."""
    real, method = np.dtype(kernel.real).type, METHODS[kernel.method]
    derivative = kernel.operation.is_derivative
    lists_readers = kernel.name == "gather" and kernel.operation.is_adjoint
    in_float64 = real is np.float64 or method.rounds or (derivative and method.kinked)
    taps = method.taps(derivative)
    side, first_tap = method.readers if lists_readers else len(taps), taps[0]
    settle, split, weight_at, slope_at = weights_of(method, real, derivative)

    def wide_position(tables: Tables, i: int, j: int) -> tuple[Place, Place]:
        """The same bits in every kernel, so that forward and adjoint agree on ties and kinks."""
        wide, down, across = tables.wide, np.float64(i), np.float64(j)
        row = cuda.fma(wide[SIN], across, cuda.fma(wide[COS], down, wide[ROW]))
        column = cuda.fma(wide[COS], across, cuda.fma(-wide[SIN], down, wide[COLUMN]))
        return settle(row), settle(column)

    def fixed_position(tables: Tables, i: int, j: int) -> tuple[Place, Place]:
        fixed = tables.fixed
        row = fixed[ROW] + _times(fixed, COS, i) + _times(fixed, SIN, j)
        return split(row), split(fixed[COLUMN] - _times(fixed, SIN, i) + _times(fixed, COS, j))

    locate = register_jitable(wide_position if in_float64 else fixed_position)

    @register_jitable
    def entry(wide: Any, i: int, j: int, at: tuple[Place, Place], row: int, column: int) -> Any:
        """Between output (i, j), which reads at `at`, and the input (row, column)."""
        down = real(np.int32(at[0].whole - row)) + at[0].fraction
        across = real(np.int32(at[1].whole - column)) + at[1].fraction
        if not derivative:
            return weight_at(down) * weight_at(across)
        cos, sin = real(wide[COS]) * real(wide[SPIN]), real(wide[SIN]) * real(wide[SPIN])
        row_speed = real(wide[ROW_SPEED]) - sin * real(i) + cos * real(j)
        column_speed = real(wide[COLUMN_SPEED]) - cos * real(i) - sin * real(j)
        by_row = slope_at(down) * row_speed * weight_at(across)
        return by_row + slope_at(across) * column_speed * weight_at(down)

    def taps_of(weights: Any, tables: Tables, i: int, j: int) -> tuple[int, int]:
        """The inputs that an output reads: a row of the matrix."""
        at = locate(tables, i, j)
        top, left = at[0].whole + first_tap, at[1].whole + first_tap
        for a in range(side):
            for b in range(side):
                weights[a, b] = entry(tables.wide, i, j, at, top + a, left + b)
        return top, left

    def readers_of(weights: Any, tables: Tables, row: int, column: int) -> tuple[int, int]:
        """The outputs that read an input: a column of the matrix."""
        top, left = _readers_corner(tables.fixed, row, column, side)
        for a in range(side):
            for b in range(side):
                at = locate(tables, top + a, left + b)
                weights[a, b] = entry(tables.wide, top + a, left + b, at, row, column)
        return top, left

    return locate, register_jitable(readers_of if lists_readers else taps_of), side


def _rotating(kernel: Kernel) -> Callable[..., None]:
    real, lanes, scatters = np.dtype(kernel.real).type, kernel.lanes, kernel.name == "scatter"
    derivative, transposed = kernel.operation.is_derivative, kernel.operation.is_adjoint
    only_moves = kernel.operation is Operation.FORWARD and METHODS[kernel.method].rounds
    locate, fill_window, side = _windows(kernel)
    zero, nan, window_shape = real(0), real(math.nan), (side, side)

    @register_jitable
    def cut(weights: Any, top: int, left: int, height: int, width: int, fill: Any) -> Any:
        """Take the taps outside off the window, and return what `fill` gives through them."""
        outside, touches, sees = zero, False, False
        for a in range(side):
            for b in range(side):
                if weights[a, b] != zero:
                    if 0 <= top + a < height and 0 <= left + b < width:
                        sees = True
                    else:
                        outside, touches, weights[a, b] = outside + weights[a, b], True, zero
        if not sees:
            return fill
        return (outside * fill[0], outside * fill[1]) if touches else (zero, zero)

    def gather(
        source: Any,
        target: Any,
        pixel: Any,
        corner: Any,
        weights: Any,
        border: Any,
        width: int,
        moves: bool,
    ) -> None:
        for lane in range(lanes):
            total = border[lane]
            for a in range(side):
                for b in range(side):
                    if weights[a, b] != zero:
                        total += weights[a, b] * source[(corner[0] + a * width + b) * lanes + lane]
            target[pixel[1] * lanes + lane] = total

    def scatter(
        source: Any,
        target: Any,
        pixel: Any,
        corner: Any,
        weights: Any,
        border: Any,
        width: int,
        moves: bool,
    ) -> None:
        for lane in range(lanes):
            value = source[pixel[0] * lanes + lane]
            for a in range(side):
                for b in range(side):
                    cell = (corner[1] + a * width + b) * lanes + lane
                    if weights[a, b] != zero and moves:
                        target[cell] = value
                    elif weights[a, b] != zero:
                        cuda.atomic.add(target, cell, weights[a, b] * value)

    apply_window = register_jitable(scatter if scatters else gather)

    def rotate(
        source: Any, target: Any, wides: Any, fixeds: Any, count: int, height: int, width: int,
        other_height: int, other_width: int, stride: int, group: int, tiles_across: int,
        fill_real: Any, fill_imaginary: Any,
    ) -> None:  # fmt: skip
        tile, across = np.uint32(cuda.blockIdx.x), np.uint32(tiles_across)
        row = np.int64(tile // across) * cuda.blockDim.y + cuda.threadIdx.y
        patch = np.int64(tile % across) * cuda.blockDim.z + cuda.threadIdx.z
        column = patch * cuda.blockDim.x + cuda.threadIdx.x
        if row >= height or column >= width:
            return
        weights = cuda.local.array(window_shape, real)
        fill, own = (fill_real, fill_imaginary), row * width + column
        size = other_height * other_width if scatters else height * width  # Of a target's image.

        for first in range(cuda.blockIdx.y * group, count, cuda.gridDim.y * group):
            tables = _tables(wides, fixeds, 0 if group > 1 else first)
            images, state = range(first, min(first + group, count)), tables.fixed[STATE]
            moves = only_moves or (state == PERMUTES and not derivative)
            if state == BROKEN:
                for n in images:
                    for cell in range(own, size, height * width):
                        for lane in range(lanes):
                            target[(n * size + cell) * lanes + lane] = nan
                continue
            if moves and not scatters:
                # A copy keeps every bit, where arithmetic would rewrite a NaN.
                if transposed:
                    i, j = _readers_corner(tables.fixed, row, column, 1)
                else:
                    at = locate(tables, row, column)
                    i, j = at[0].whole, at[1].whole
                inside = 0 <= i < other_height and 0 <= j < other_width
                for n in images:
                    for lane in range(lanes):
                        read = (n * stride + i * other_width + j) * lanes + lane
                        target[(n * size + own) * lanes + lane] = (
                            source[read] if inside else fill[lane]
                        )
                continue
            top, left = fill_window(weights, tables, row, column)
            border = cut(weights, top, left, other_height, other_width, fill)
            start = top * other_width + left
            for n in images:
                # Each is an offset into the source and one into the target.
                pixel, corner = (
                    (n * stride + own, n * size + own),
                    (n * stride + start, n * size + start),
                )
                apply_window(source, target, pixel, corner, weights, border, other_width, moves)

    return rotate


def _adding(kernel: Kernel) -> Callable[..., None]:
    lanes = kernel.lanes

    def add_at(out: Any, index: Any, values: Any, size: int, count: int) -> None:
        k = cuda.grid(1)
        if k < count and 0 <= index[k] < size:
            for lane in range(lanes):
                cuda.atomic.add(out, index[k] * lanes + lane, values[k * lanes + lane])

    return add_at
