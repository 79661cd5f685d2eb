"""The bilinear forward and adjoint on tiles in shared memory. tiles.cuh explains the method.

Numba widens every integer to 64 bits. The casts tell the compiler that 32 will do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import register_jitable
from numpy import float32, int32, uint32

from rotadj._backends.cuda import numba_geometry as maps
from rotadj._backends.cuda.launch import PATCH, TILE, Call, Kernel
from rotadj._backends.cuda.numba_geometry import COS, SIN, Rate, cuda, hold, libdevice, offset
from rotadj._backends.cuda.numba_memory import Pixel, access_to, in_llvm

BITS, PITCH = 23, 65
"""The bits of a position's fraction, and the pixels from one row of a patch to the next."""
ONE = 1 << BITS

# Shared memory holds a `Tile` as 32-bit words. These are the first words of its fields.
AT_ROW_BY_I, AT_ROW_BY_J, AT_COLUMN_BY_I, AT_COLUMN_BY_J = range(0, 8, 2)
AT_ROW, AT_COLUMN, AT_TOP, AT_LEFT = range(8, 12)
AT_FIRST_ROW, AT_FIRST_COLUMN, AT_DIRECTION, AT_IS_INTERIOR = range(12, 16)
AT_NEAR_ROW, AT_NEAR_COLUMN = range(16, 22, 3)
AT_ROW_BY_Y, AT_ROW_ZERO, AT_COLUMN_ZERO = range(22, 25)
AT_STRIPS, TILE_WORDS = 25, 32  # They are loaded four at a time.


class Tile(NamedTuple):
    """What a block knows of its tile. `Tile` in tiles.cuh explains the fields."""

    row_by_i: Rate
    row_by_j: Rate
    column_by_i: Rate
    column_by_j: Rate
    row: int
    column: int
    top: int
    left: int
    first_row: int
    first_column: int
    direction: int
    is_interior: int
    near_row: tuple[int, int, int]
    """An adjoint's rough inverse map to a row: a constant, and its rates down and across."""
    near_column: tuple[int, int, int]
    """The rough inverse map to a column, in the form of `near_row`."""
    row_by_y: int
    row_zero: int
    column_zero: int
    strips: tuple[tuple[float, float, float], ...]
    """For each of two strips, its slope and its lowest and highest row in the patch's column 0."""


def _in_ptx(text: str, result: types.Type, count: int) -> Callable[..., types.Number]:
    """A device function of `count` 32-bit integers, written in PTX. `$0` is its result."""

    def emit(context: Any, builder: ir.IRBuilder, *words: ir.Value) -> ir.Value:
        kind = ir.FunctionType(context.get_value_type(result), [ir.IntType(32)] * count)
        constraints = ("=f" if result == types.float32 else "=r") + ",r" * count
        return builder.asm(kind, f"{{ .reg .b32 t; {text} }}", constraints, words, False)

    return in_llvm(emit, result, *[types.int32] * count)


_mad_twice = _in_ptx("mad.lo.s32 t, $1, $3, $4; mad.hi.s32 $0, $2, $3, t;", types.int32, 4)
_fraction = _in_ptx(
    "lop3.b32 t, $1, 0x7fffff, 0x3f800000, 0xea; sub.f32 $0, t, 0f3f800000;", types.float32, 1
)
_hat = _in_ptx("sad.s32 t, $1, $2, 0x3f800000; sub.sat.f32 $0, 0f40000000, t;", types.float32, 2)


@register_jitable
def _term(rate: Rate, n: int, start: int) -> int:
    return _mad_twice(rate.high, rate.low, n, start)


@register_jitable
def _fixed(value: float) -> int:
    return libdevice.double2ll_rn(value * ONE)


@register_jitable
def _write_strip(
    words: np.ndarray, at: int, a: float, b: float, row: float, column: float, reach: float
) -> None:
    """Store the strip of the points with `|a (y - row) - b (x - column)| <= reach`."""
    scale = libdevice.fast_fdividef(float32(1), libdevice.fmaxf(a, float32(1e-5)))
    middle = row - b * scale * column
    words[at] = libdevice.float_as_int(b * scale)
    words[at + 1] = libdevice.float_as_int(middle - reach * scale)
    words[at + 2] = libdevice.float_as_int(middle + reach * scale)


@register_jitable
def _read_strip(words: np.ndarray, at: int) -> tuple[float, float, float]:
    real = libdevice.int_as_float
    return real(words[at]), real(words[at + 1]), real(words[at + 2])


@register_jitable
def _rows_read(call: Call, tile: Tile, y: int, x: int) -> tuple[int32, int32]:
    """The first and the last row of a patch's column that are read and in the image, less `y`."""
    (slope, low, high), (other, lower, higher), at = tile.strips[0], tile.strips[1], float32(x)
    first = libdevice.float2int_ru(libdevice.fmaxf(low + slope * at, lower + other * at))
    last = libdevice.float2int_rd(libdevice.fminf(high + slope * at, higher + other * at))
    if not tile.is_interior:
        height = int32(call.source.height)
        top = int32(-tile.first_row if tile.direction > 0 else tile.first_row - (height - 1))
        is_held = hold(call.source, 0, tile.first_column + x)
        first, last = max(first, top), min(last, int32(top + height - 1)) if is_held else int32(-1)
    return int32(first - y), int32(last - y)


@register_jitable
def write_tile(words: np.ndarray, call: Call, wide: np.ndarray, transposed: bool) -> None:
    """Work out this block's `Tile`, and store it in the shared words that `read_tile` loads."""
    number, across = uint32(cuda.blockIdx.x), uint32(call.tiles_across)
    top, left = int32(number // across * TILE), int32(number % across * TILE)
    c, s = wide[COS], -wide[SIN] if transposed else wide[SIN]
    down = wide[maps.BACK_ROW if transposed else maps.ROW] + c * top + s * left
    along = wide[maps.BACK_COLUMN if transposed else maps.COLUMN] - s * top + c * left
    back = (TILE - 1) * libdevice.fmin(c, 0.0) - (0.51 if transposed else 0.01)
    least_row = libdevice.double2int_rd(down + back + (TILE - 1) * libdevice.fmin(s, 0.0))
    first_column = libdevice.double2int_rd(along + back - (TILE - 1) * libdevice.fmax(s, 0.0))
    direction, sign = -1 if c * s < 0 else 1, -1 if c * wide[SIN] < 0 else 1
    first_row = least_row + (direction < 0) * (PATCH - 1)
    last = least_row + PATCH - 1, first_column + PATCH - 1
    row_by_j, column_by_j = maps.rate_of(-sign * wide[SIN], ONE), maps.rate_of(-c, ONE)
    row = sign * (_fixed(wide[maps.ROW]) - (top if transposed else first_row) * ONE)
    column = _fixed(wide[maps.COLUMN]) - (left if transposed else first_column) * ONE
    if transposed:
        words[AT_NEAR_ROW] = _fixed(direction * (down - first_row) - 0.5)
        words[AT_NEAR_ROW + 1] = _fixed(direction * c)
        words[AT_NEAR_ROW + 2] = _fixed(direction * s)
        words[AT_NEAR_COLUMN] = _fixed(along - first_column - 0.5)
        words[AT_NEAR_COLUMN + 1], words[AT_NEAR_COLUMN + 2] = _fixed(-s), _fixed(c)
        words[AT_ROW_BY_Y] = -sign * ONE
        words[AT_ROW_ZERO] = -_term(row_by_j, first_column, 0)
        words[AT_COLUMN_ZERO] = -_term(column_by_j, first_column, 0)
        row, column = row + words[AT_ROW_ZERO], column + words[AT_COLUMN_ZERO]
    words[AT_ROW_BY_I], words[AT_ROW_BY_I + 1] = maps.rate_of(sign * c, ONE)
    words[AT_ROW_BY_J], words[AT_ROW_BY_J + 1] = row_by_j
    words[AT_COLUMN_BY_I], words[AT_COLUMN_BY_I + 1] = maps.rate_of(-wide[SIN], ONE)
    words[AT_COLUMN_BY_J], words[AT_COLUMN_BY_J + 1] = column_by_j
    words[AT_ROW], words[AT_COLUMN], words[AT_TOP], words[AT_LEFT] = row, column, top, left
    words[AT_FIRST_ROW], words[AT_FIRST_COLUMN] = first_row, first_column
    words[AT_DIRECTION] = direction
    # A window reaches so far from its position along each axis, with a margin for rounding.
    a, b, half = float32(abs(c)), float32(abs(s)), (TILE - 1) / 2
    reach = float32(half) + float32(1.52 if transposed else 1.02) * (a + b)
    middle_row = float32(direction * (down - first_row + half * (c + s)))
    middle_column = float32(along - first_column + half * (c - s))
    _write_strip(words, AT_STRIPS, a, b, middle_row, middle_column, reach)
    _write_strip(words, AT_STRIPS + 3, b, -a, middle_row, middle_column, reach)
    words[AT_IS_INTERIOR] = hold(call.source, least_row, first_column) & hold(call.source, *last)


@register_jitable
def read_tile(words: np.ndarray) -> Tile:
    return Tile(
        row_by_i=Rate(words[AT_ROW_BY_I], words[AT_ROW_BY_I + 1]),
        row_by_j=Rate(words[AT_ROW_BY_J], words[AT_ROW_BY_J + 1]),
        column_by_i=Rate(words[AT_COLUMN_BY_I], words[AT_COLUMN_BY_I + 1]),
        column_by_j=Rate(words[AT_COLUMN_BY_J], words[AT_COLUMN_BY_J + 1]),
        row=words[AT_ROW],
        column=words[AT_COLUMN],
        top=words[AT_TOP],
        left=words[AT_LEFT],
        first_row=words[AT_FIRST_ROW],
        first_column=words[AT_FIRST_COLUMN],
        direction=words[AT_DIRECTION],
        is_interior=words[AT_IS_INTERIOR],
        near_row=(words[AT_NEAR_ROW], words[AT_NEAR_ROW + 1], words[AT_NEAR_ROW + 2]),
        near_column=(words[AT_NEAR_COLUMN], words[AT_NEAR_COLUMN + 1], words[AT_NEAR_COLUMN + 2]),
        row_by_y=words[AT_ROW_BY_Y],
        row_zero=words[AT_ROW_ZERO],
        column_zero=words[AT_COLUMN_ZERO],
        strips=(_read_strip(words, AT_STRIPS), _read_strip(words, AT_STRIPS + 3)),
    )


@register_jitable
def _taps(weights: np.ndarray, k: int, tile: Tile, y: int, x: int) -> uint32:
    """Keep an output's two fractions, and return its corner in the patch."""
    i, j = tile.top + y, tile.left + x
    row = uint32(_term(tile.row_by_i, i, tile.row - _term(tile.row_by_j, j, 0)))
    column = uint32(_term(tile.column_by_i, i, tile.column - _term(tile.column_by_j, j, 0)))
    weights[k, 0], weights[k, 1] = _fraction(row), _fraction(column)
    return (row >> BITS) * PITCH + (column >> BITS)


@register_jitable
def _near(line: tuple[int, int, int], y: int, x: int) -> int32:
    return int32(uint32(line[0] + line[2] * x + line[1] * y) >> BITS)


@register_jitable
def _readers(weights: np.ndarray, k: int, tile: Tile, y: int, x: int) -> int:
    """Keep the weights of an input's nine readers, and return their corner in the patch."""
    down, across = _near(tile.near_row, y, x), _near(tile.near_column, y, x)
    row, column = tile.row + tile.row_by_y * y, tile.column - ONE * x
    terms = cuda.local.array((3, 4), int32)
    for n in range(3):
        i, j = tile.first_row + tile.direction * (down + n), tile.first_column + across + n
        terms[n, 0], terms[n, 1] = _term(tile.row_by_i, i, row), _term(tile.column_by_i, i, column)
        terms[n, 2] = _term(tile.row_by_j, j, tile.row_zero)
        terms[n, 3] = _term(tile.column_by_j, j, tile.column_zero)
    for a in range(3):
        for b in range(3):
            weights[k, 3 * a + b] = _hat(terms[a, 0], terms[b, 2]) * _hat(terms[a, 1], terms[b, 3])
    return down * PITCH + across


@register_jitable
def _between(a: Pixel, b: Pixel, share: float) -> Pixel:
    return cuda.fma(share, b[0] - a[0], a[0]), cuda.fma(share, b[1] - a[1], a[1])


def tile_function(kernel: Kernel) -> Callable[..., bool]:
    """The device function that makes a tile in `count` images, and says if any needs mending."""
    warps, transposed, size = kernel.warps, kernel.operation.is_adjoint, 4 * kernel.lanes
    pixels, rows, zero = TILE // warps, min(warps // 3 * 2, 8), float32(0)
    reuses, is_complex = kernel.reuses, kernel.lanes == 2
    load, store, _ = access_to(np.dtype(float32), kernel.lanes)
    window_of, shape = (_readers, (pixels, 9)) if transposed else (_taps, (pixels, 2))

    def sum_of_taps(patch: np.ndarray, corner: int, weights: np.ndarray, k: int) -> Pixel:
        below = corner + PITCH * size
        upper = _between(load(patch, corner), load(patch, corner + size), weights[k, 1])
        lower = _between(load(patch, below), load(patch, below + size), weights[k, 1])
        return _between(upper, lower, weights[k, 0])

    def sum_of_readers(patch: np.ndarray, corner: int, weights: np.ndarray, k: int) -> Pixel:
        first = second = zero
        for n in range(9):
            value = load(patch, corner + (n // 3 * PITCH + n % 3) * size)
            first = cuda.fma(weights[k, n], value[0], first)
            second = cuda.fma(weights[k, n], value[1], second)
        return first, second

    sum_of = register_jitable(sum_of_readers if transposed else sum_of_taps)

    @register_jitable
    def copy_patch(source: int, call: Call, tile: Tile, patch: np.ndarray, read: uint32) -> None:
        """Copy the cells that have a bit in `read`, and give the others the fill."""
        thread, reads = uint32(cuda.threadIdx.x), call.source
        if thread >= rows * PATCH:
            return
        y, x = int32(thread // uint32(PATCH)), int32(thread % uint32(PATCH))
        row, column = int32(tile.first_row + tile.direction * y), int32(tile.first_column + x)
        source, step = source + offset(reads, row, column), tile.direction * rows * reads.row_step
        cell = int32((y * PITCH + x) * size)
        fill = float32(call.fill_real), float32(call.fill_imaginary)
        if not (reuses or tile.is_interior):
            for k in range(PATCH // rows):
                store(patch, cell + k * rows * PITCH * size, fill)
        for k in range(PATCH // rows):
            place = cell + k * rows * PITCH * size
            if uint32(read & uint32(1 << k)):
                store(patch, place, load(source, 0))
            elif reuses:  # With one image, a thread has so many cells that this would spill.
                store(patch, place, fill)
            source += step

    @register_jitable
    def cells_read(call: Call, tile: Tile) -> uint32:
        """A bit for each of this thread's cells that is in the image, and in the slanted square."""
        thread = uint32(cuda.threadIdx.x)
        y, x = int32(thread // uint32(PATCH)), int32(thread % uint32(PATCH))
        first, last = _rows_read(call, tile, y, x)
        start = uint32(min(max(first, int32(0)), int32(PATCH)) + (rows - 1)) // uint32(rows)
        stop = uint32(min(max(last, int32(-1)), int32(PATCH - 1)) + rows) // uint32(rows)
        return uint32(((1 << stop) - 1) >> start << start)

    def make_tile(
        source: int, target: int, call: Call, count: int, tile: Tile, patch: np.ndarray
    ) -> bool:
        thread, writes = uint32(cuda.threadIdx.x), call.target
        y, x = int32(thread // uint32(TILE)), int32(thread % uint32(TILE))
        weights, corners = cuda.local.array(shape, float32), cuda.local.array(pixels, int32)
        for k in range(pixels * reuses):
            corners[k] = size * window_of(weights, k, tile, y + k * warps, x)
        rows_left = int32(writes.height - tile.top - y if hold(writes, 0, tile.left + x) else 0)
        target, first, second = target + offset(writes, tile.top + y, tile.left + x), zero, zero
        read = cells_read(call, tile)
        for _ in range(count if reuses else 1):
            copy_patch(source, call, tile, patch, read)
            cuda.syncthreads()
            place = target
            for k in range(pixels):
                if not reuses:
                    corners[k] = size * window_of(weights, k, tile, y + k * warps, x)
                total = sum_of(patch, corners[k], weights, k)
                first = cuda.fma(zero, total[0], first)
                second = cuda.fma(zero, total[1], second) if is_complex else zero
                if k * warps < rows_left:
                    store(place, 0, total)
                place += warps * writes.row_step
            if reuses:
                cuda.syncthreads()
            source, target = source + call.source.step, target + writes.step
        return first + second != zero

    return register_jitable(make_tile)
