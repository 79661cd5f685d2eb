"""The work for one pixel, in Numba CUDA: its window of weights, and the sum over that.

Numba turns float32 into float64 at any Python number, so every constant is cast to `real`.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cuda import numba_geometry as maps
from rotadj._backends.cuda.launch import Call, Images, Kernel
from rotadj._backends.cuda.numba_geometry import COS, SIN, STATE, Fixed, cuda, hold, offset, times
from rotadj._backends.cuda.numba_memory import Pixel, access_to
from rotadj._backends.cuda.numba_weights import Place, settler, split, weights_of
from rotadj._model.methods import METHODS, Method
from rotadj._model.operation import Operation

Locator = Callable[[np.ndarray, Fixed, int, int], tuple[Place, Place]]
"""A device function that gives the row and the column at which output (i, j) reads."""

_single = np.float32
_LEAST_SLOPE, _MARGIN = _single(2**-10), 2**-5
"""A floor on a band's slope, and the pixels by which the band is widened to cover that."""


class _Windows(NamedTuple):
    """The device functions that make an operator's weights."""

    locate: Locator
    entry: Callable[..., float]
    """Gives one entry of the matrix."""
    fill_window: Callable[..., tuple[int, int]]
    """Fills a pixel's window with entries, and returns its top and left."""
    side: int


@register_jitable
def _readers_corner(fixed: Fixed, i: int, j: int, side: int) -> tuple[int, int]:
    """The first of the `side` rows, and columns, round where the inverse rotation sends a pixel."""
    lead = (side - 2) * 2**31
    row = fixed.back_row + times(fixed.cos, i) - times(fixed.sin, j) - lead
    column = fixed.back_column + times(fixed.sin, i) + times(fixed.cos, j) - lead
    return row >> 32, column >> 32


@cache
def _locator(real: type, rounds: bool, snaps: bool) -> Locator:
    """The function that says where an output reads."""
    settle = settler(real, rounds, snaps)

    def wide_position(wide: np.ndarray, fixed: Fixed, i: int, j: int) -> tuple[Place, Place]:
        """Where an output reads, from the map in float64.

        It has the same bits in every kernel, so that forward and adjoint agree on ties and kinks.
        """
        down, across = np.float64(i), np.float64(j)
        row = cuda.fma(wide[SIN], across, cuda.fma(wide[COS], down, wide[maps.ROW]))
        column = cuda.fma(wide[COS], across, cuda.fma(-wide[SIN], down, wide[maps.COLUMN]))
        return settle(row), settle(column)

    def fixed_position(wide: np.ndarray, fixed: Fixed, i: int, j: int) -> tuple[Place, Place]:
        row = fixed.row + times(fixed.cos, i) + times(fixed.sin, j)
        return split(row), split(fixed.column - times(fixed.sin, i) + times(fixed.cos, j))

    in_float64 = real is np.float64 or rounds or snaps
    return register_jitable(wide_position if in_float64 else fixed_position)


@cache
def _entry_of(method: Method, real: type, derivative: bool) -> Callable[..., float]:
    """The function that gives an entry of the matrix."""
    weight_at, slope_at = weights_of(method, real)

    @register_jitable
    def entry(
        wide: np.ndarray, i: int, j: int, at: tuple[Place, Place], row: int, column: int
    ) -> float:
        """The weight between output (i, j), which reads at `at`, and the input (row, column)."""
        down = real(np.int32(at[0].whole - row)) + at[0].fraction
        across = real(np.int32(at[1].whole - column)) + at[1].fraction
        if not derivative:
            return weight_at(down) * weight_at(across)
        spin = real(wide[maps.SPIN])
        cos, sin = real(wide[COS]) * spin, real(wide[SIN]) * spin
        row_speed = real(wide[maps.ROW_SPEED]) - sin * real(i) + cos * real(j)
        column_speed = real(wide[maps.COLUMN_SPEED]) - cos * real(i) - sin * real(j)
        by_row = slope_at(down) * row_speed * weight_at(across)
        return by_row + slope_at(across) * column_speed * weight_at(down)

    return entry


@cache
def _windows(method: Method, real: type, derivative: bool, lists_readers: bool) -> _Windows:
    """An operator's windows: of the inputs that an output reads, or of an input's readers."""
    locate = _locator(real, method.rounds, derivative and method.kinked)
    entry, taps = _entry_of(method, real, derivative), method.taps(derivative)
    side, first_tap = method.readers if lists_readers else len(taps), taps[0]

    def taps_of(
        weights: np.ndarray, wide: np.ndarray, fixed: Fixed, i: int, j: int
    ) -> tuple[int, int]:
        """Fill in the weights of the inputs that an output reads: a row of the matrix."""
        at = locate(wide, fixed, i, j)
        top, left = at[0].whole + first_tap, at[1].whole + first_tap
        for a in range(side):
            for b in range(side):
                weights[a, b] = entry(wide, i, j, at, top + a, left + b)
        return top, left

    def readers_of(
        weights: np.ndarray, wide: np.ndarray, fixed: Fixed, row: int, column: int
    ) -> tuple[int, int]:
        """Fill in the weights of the outputs that read an input: a column of the matrix."""
        top, left = _readers_corner(fixed, row, column, side)
        for a in range(side):
            for b in range(side):
                at = locate(wide, fixed, top + a, left + b)
                weights[a, b] = entry(wide, top + a, left + b, at, row, column)
        return top, left

    return _Windows(locate, entry, register_jitable(readers_of if lists_readers else taps_of), side)


@register_jitable
def _band(offset: float, slope: float, reach: float) -> tuple[int, int]:
    """The range of `k` in which `offset + k * slope` is within reach."""
    inverse = _single(1) / (slope if abs(slope) > _LEAST_SLOPE else _LEAST_SLOPE)
    middle, half = -_single(offset) * inverse, reach * abs(inverse)
    return cuda.libdevice.float2ll_ru(middle - half), cuda.libdevice.float2ll_rd(middle + half) + 1


@cache
def lean_sum(method: Method, real: type, lanes: int, operation: Operation) -> Callable[..., Pixel]:
    """The device function that gives one pixel in few registers, making each weight when due."""
    derivative, transposed = operation.is_derivative, operation.is_adjoint
    locate, entry, _, side = _windows(method, real, derivative, transposed)
    first_tap, load = method.taps(derivative)[0], access_to(np.dtype(real), lanes).load
    is_wide = transposed and method.radius > 1
    reach, zero = _single(method.radius + _MARGIN), real(0)

    @register_jitable
    def total(
        source: int, reads: Images, wide: np.ndarray, fixed: Fixed, row: int, column: int
    ) -> Pixel:
        at, first, second = locate(wide, fixed, row, column), zero, zero
        top, left = at[0].whole + first_tap, at[1].whole + first_tap
        if transposed:
            top, left = _readers_corner(fixed, row, column, side)
            at = locate(wide, fixed, top, left)
        # A wide window goes by rows, since over half of it has no weight. A narrow one is one run.
        for run in range(side if is_wide else 1):
            start, stop = 0, side * side
            if is_wide:
                cos, sin, rows = _single(wide[COS]), _single(wide[SIN]), _single(run)
                down = _band(_single(at[0].whole - row) + at[0].fraction + cos * rows, sin, reach)
                across = _single(at[1].whole - column) + at[1].fraction - sin * rows
                start, stop = _band(across, cos, reach)
                start = max(start, down[0], 0, -left)
                stop = min(stop, down[1], side, reads.width - left) * hold(reads, top + run, 0)
            for k in range(start, stop):
                i, j = (top + run, left + k) if is_wide else (top + k // side, left + k % side)
                if not hold(reads, i, j):
                    continue
                if transposed:
                    weight = entry(wide, i, j, locate(wide, fixed, i, j), row, column)
                else:
                    weight = entry(wide, row, column, at, i, j)
                if weight != zero:
                    value = load(source, offset(reads, i, j))
                    first, second = first + weight * value[0], second + weight * value[1]
        return first, second

    return total


@cache
def _cutter(real: type, side: int) -> Callable[..., Pixel]:
    zero = real(0)

    @register_jitable
    def cut(weights: np.ndarray, top: int, left: int, images: Images, fill: Pixel) -> Pixel:
        """Take the taps outside off the window, and return what `fill` gives through them."""
        outside, touches, sees = zero, False, False
        for a in range(side):
            for b in range(side):
                if weights[a, b] != zero:
                    if hold(images, top + a, left + b):
                        sees = True
                    else:
                        outside, touches, weights[a, b] = outside + weights[a, b], True, zero
        if not sees:
            return fill
        return (outside * fill[0], outside * fill[1]) if touches else (zero, zero)

    return cut


@cache
def pixel_function(kernel: Kernel) -> Callable[..., None]:
    """The device function that does one pixel in `count` images, from the addresses it is given."""
    method, real, lanes = METHODS[kernel.method], getattr(np, kernel.real), kernel.lanes
    derivative, transposed = kernel.operation.is_derivative, kernel.operation.is_adjoint
    only_moves = kernel.operation is Operation.FORWARD and method.rounds
    lists_readers = transposed and kernel.name != "scatter"
    locate, _, fill_window, side = _windows(method, real, derivative, lists_readers)
    is_lean = transposed and (side > 6 or derivative or kernel.name == "tiled")
    is_lean_alone, can_move = transposed and side == 6, method.interpolates and not derivative
    sum_of_readers = lean_sum(method, real, lanes, kernel.operation)
    load, store, lanes_at = access_to(np.dtype(real), lanes)
    zero, nan, window_shape, cut = real(0), real(math.nan), (side, side), _cutter(real, side)

    def gather(
        source: int, target: int, call: Call, count: int, wide: np.ndarray, row: int, column: int
    ) -> None:
        fill, fixed = (real(call.fill_real), real(call.fill_imaginary)), maps.fixed_of(wide)
        reads, writes, target = call.source, call.target, target + offset(call.target, row, column)
        is_broken = wide[STATE] == maps.BROKEN
        fill = (nan, nan) if is_broken else fill
        if is_broken or only_moves or (can_move and wide[STATE] == maps.PERMUTES):
            # A copy keeps every bit, where arithmetic would rewrite a NaN.
            if transposed:
                i, j = _readers_corner(fixed, row, column, 1)
            else:
                at = locate(wide, fixed, row, column)
                i, j = at[0].whole, at[1].whole
            for n in range(count):
                place = n * reads.step + offset(reads, i, j)
                store(target, n * writes.step, load(source, place) if hold(reads, i, j) else fill)
            return
        if is_lean or (is_lean_alone and count == 1):
            for n in range(count):
                value = sum_of_readers(source + n * reads.step, reads, wide, fixed, row, column)
                store(target, n * writes.step, value)
            return
        weights = cuda.local.array(window_shape, real)
        top, left = fill_window(weights, wide, fixed, row, column)
        border, source = cut(weights, top, left, reads, fill), source + offset(reads, top, left)
        for n in range(count):
            first, second = border
            for a in range(side):
                for b in range(side):
                    if weights[a, b] != zero:
                        value = load(source, n * reads.step + offset(reads, a, b))
                        first += weights[a, b] * value[0]
                        second += weights[a, b] * value[1]
            store(target, n * writes.step, (first, second))

    def scatter(
        source: int, target: int, call: Call, count: int, wide: np.ndarray, row: int, column: int
    ) -> None:
        reads, writes, source = call.source, call.target, source + offset(call.source, row, column)
        if wide[STATE] == maps.BROKEN:
            for n in range(count):
                for i in range(row, writes.height, reads.height):
                    for j in range(column, writes.width, reads.width):
                        store(target, n * writes.step + offset(writes, i, j), (nan, nan))
            return
        weights = cuda.local.array(window_shape, real)
        top, left = fill_window(weights, wide, maps.fixed_of(wide), row, column)
        cut(weights, top, left, writes, (zero, zero))
        moves = can_move and wide[STATE] == maps.PERMUTES
        target += offset(writes, top, left)
        for n in range(count):
            value = load(source, n * reads.step)
            for a in range(side):
                for b in range(side):
                    cell = target + n * writes.step + offset(writes, a, b)
                    if weights[a, b] != zero and moves:
                        store(cell, 0, value)
                    elif weights[a, b] != zero:
                        for lane in range(lanes):
                            cuda.atomic.add(lanes_at(cell), lane, weights[a, b] * value[lane])

    return register_jitable(scatter if kernel.name == "scatter" else gather)
