"""Projection and its transpose in Numba CUDA. rays.cuh is the same in C++."""

import math
from collections.abc import Callable

import numpy as np

from rotadj._backends.cuda import numba_geometry as maps
from rotadj._backends.cuda.launch import RAY_PARTS, TILE, VIEWS_AT_ONCE, Call, Kernel
from rotadj._backends.cuda.numba_geometry import WIDE_WORDS, cuda, fixed_of, hold, offset, write_map
from rotadj._backends.cuda.numba_memory import access_to
from rotadj._backends.cuda.numba_pixels import lean_sum
from rotadj._model.methods import METHODS


def ray_function(kernel: Kernel) -> Callable[..., None]:
    """The body of the kernel that projects, or for an adjoint back-projects."""
    real, derivative = getattr(np, kernel.real), kernel.operation.is_derivative
    value_of = lean_sum(METHODS[kernel.method], real, kernel.lanes, kernel.operation)
    store = access_to(np.dtype(real), kernel.lanes).store
    zero, nan = real(0), real(math.nan)

    def project(source: int, target: int, call: Call) -> None:
        wide = cuda.shared.array(WIDE_WORDS, np.float64)
        parts = cuda.shared.array((2, RAY_PARTS, TILE), real)
        view, x = cuda.blockIdx.z * cuda.gridDim.y + cuda.blockIdx.y, cuda.threadIdx.x
        y, column = cuda.threadIdx.y, cuda.blockIdx.x * TILE + x
        if view >= call.images:
            return
        if x + y == 0:
            write_map(wide, call, view, derivative)
        cuda.syncthreads()
        first = second = nan if wide[maps.STATE] == maps.BROKEN else zero
        fixed, image, row = fixed_of(wide), source + view * call.source.step, np.int64(y)
        while hold(call.target, row, column):
            value = value_of(image, call.source, wide, fixed, row, column)
            first, second, row = first + value[0], second + value[1], row + RAY_PARTS
        parts[0, y, x], parts[1, y, x] = first, second
        cuda.syncthreads()
        if y == 0 and hold(call.target, 0, column):
            for k in range(1, RAY_PARTS):
                first, second = first + parts[0, k, x], second + parts[1, k, x]
            store(target, view * call.target.step + offset(call.target, 0, column), (first, second))

    def back_project(source: int, target: int, call: Call) -> None:
        wides = cuda.shared.array((VIEWS_AT_ONCE, WIDE_WORDS), np.float64)
        image = cuda.blockIdx.z * cuda.gridDim.y + cuda.blockIdx.y
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        tile, across = np.uint32(cuda.blockIdx.x), np.uint32(call.tiles_across)
        row, column = np.int64(tile // across) * RAY_PARTS + y, np.int64(tile % across) * TILE + x
        if image >= call.images:
            return
        first, second, end = zero, zero, (image + 1) * call.group
        for start in range(image * call.group, end, VIEWS_AT_ONCE):
            count = min(VIEWS_AT_ONCE, end - start)
            if y * TILE + x < count:
                write_map(wides[y * TILE + x], call, start + y * TILE + x, derivative)
            cuda.syncthreads()
            for k in range(count if hold(call.target, row, column) else 0):
                view, wide = source + (start + k) * call.source.step, wides[k]
                value = value_of(view, call.source, wide, fixed_of(wide), row, column)
                value = (nan, nan) if wide[maps.STATE] == maps.BROKEN else value
                first, second = first + value[0], second + value[1]
            cuda.syncthreads()
        if hold(call.target, row, column):
            place = image * call.target.step + offset(call.target, row, column)
            store(target, place, (first, second))

    return back_project if kernel.operation.is_adjoint else project
