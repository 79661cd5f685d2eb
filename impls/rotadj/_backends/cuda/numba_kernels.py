"""The Numba CUDA kernels. `launch.py` says how they are called."""

import math
from collections.abc import Callable
from types import FunctionType

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cuda import numba_geometry as maps
from rotadj._backends.cuda import numba_tiles as tiles
from rotadj._backends.cuda.launch import PATCH, TILE, Call, Kernel
from rotadj._backends.cuda.numba_geometry import WIDE_WORDS, cuda, hold, offset, write_map
from rotadj._backends.cuda.numba_memory import access_to
from rotadj._backends.cuda.numba_pixels import pixel_function
from rotadj._backends.cuda.numba_rays import ray_function


def body(*arguments: int | Call) -> None:
    """A placeholder for a kernel's code.

    Numba's cache cannot tell that two closures are the same. So each kernel is a copy of one of the
    next two functions, with its own value for this global.
    """


def _on_images(source: int, target: int, call: Call) -> None:
    body(source, target, call)


def _on_cells(out: int, index: int, values: int, cells: int, count: int) -> None:
    body(out, index, values, cells, count)


def function_of(kernel: Kernel) -> Callable[..., None]:
    """The Python function that Numba compiles into a kernel."""
    makers = {"add_at": _adding, "tiled": _by_tile, "rays": ray_function}
    own = makers.get(kernel.name, _by_pixel)(kernel)
    entry = _on_cells if kernel.name == "add_at" else _on_images
    code = entry.__code__.replace(co_name=own.__name__)
    return FunctionType(code, {"__name__": __name__, "body": register_jitable(own)})


@register_jitable
def _group(call: Call) -> tuple[int, int]:
    """This block's first image, and how many it has. The grid's last layer may have none."""
    first = (cuda.blockIdx.z * cuda.gridDim.y + cuda.blockIdx.y) * call.group
    return first, min(call.group, call.images - first)


def _by_pixel(kernel: Kernel) -> Callable[..., None]:
    """The body of a kernel with a thread for each pixel of the target, or a scatter's source."""
    scatters, derivative = kernel.name == "scatter", kernel.operation.is_derivative
    do_pixel = pixel_function(kernel)

    def by_pixel(source: int, target: int, call: Call) -> None:
        wide = cuda.shared.array(WIDE_WORDS, np.float64)
        thread, block = cuda.threadIdx, cuda.blockDim
        tile, across = np.uint32(cuda.blockIdx.x), np.uint32(call.tiles_across)
        row = np.int64(tile // across) * block.y + thread.y
        column = (np.int64(tile % across) * block.z + thread.z) * block.x + thread.x
        first, count = _group(call)
        if count < 1:
            return
        if thread.x + thread.y + thread.z == 0:
            write_map(wide, call, 0 if call.group > 1 else first, derivative)
        cuda.syncthreads()
        if hold(call.source if scatters else call.target, row, column):
            starts = source + first * call.source.step, target + first * call.target.step
            do_pixel(*starts, call, count, wide, row, column)

    return by_pixel


def _by_tile(kernel: Kernel) -> Callable[..., None]:
    """The body of a kernel in which a block makes a tile, from a patch in shared memory."""
    make_tile = tiles.tile_function(kernel)
    do_pixel = pixel_function(kernel._replace(warps=0, reuses=False))
    load = access_to(np.dtype(np.float32), kernel.lanes).load
    transposed, warps = kernel.operation.is_adjoint, kernel.warps
    words, tile_words = PATCH * tiles.PITCH * kernel.lanes, tiles.TILE_WORDS

    @register_jitable
    def mend_tile(
        source: int, target: int, call: Call, count: int, wide: np.ndarray, tile: tiles.Tile
    ) -> None:
        """Make this thread's pixels that `make_tile` has not made, or has not made finite."""
        column = tile.left + cuda.threadIdx.x % TILE
        for n in range(count * (TILE // warps)):
            image, row = n * warps // TILE, tile.top + cuda.threadIdx.x // TILE + n * warps % TILE
            own = target + image * call.target.step
            if not hold(call.target, row, column):
                continue
            if wide[maps.STATE] == maps.TURNS:
                made = load(own, offset(call.target, row, column))
                if math.isfinite(made[0]) and math.isfinite(made[1]):
                    continue
            do_pixel(source + image * call.source.step, own, call, 1, wide, row, column)

    def by_tile(source: int, target: int, call: Call) -> None:
        patch = cuda.shared.array(words, np.float32, alignment=8)
        wide = cuda.shared.array(WIDE_WORDS, np.float64)
        tile = cuda.shared.array(tile_words, np.int32, alignment=16)
        first, count = _group(call)
        if count < 1:
            return
        if cuda.threadIdx.x == 0:
            write_map(wide, call, 0 if call.group > 1 else first, False)
            tiles.write_tile(tile, call, wide, transposed)
        cuda.syncthreads()
        source, target = source + first * call.source.step, target + first * call.target.step
        turns = wide[maps.STATE] == maps.TURNS
        if not turns or make_tile(source, target, call, count, tiles.read_tile(tile), patch):
            mend_tile(source, target, call, count, wide, tiles.read_tile(tile))

    return by_tile


def _adding(kernel: Kernel) -> Callable[..., None]:
    lanes, size = kernel.lanes, np.dtype(kernel.dtype).itemsize
    load, _, lanes_at = access_to(np.dtype(kernel.real), lanes)
    index_at = access_to(np.dtype(np.int64)).load

    def add_at(out: int, index: int, values: int, cells: int, count: int) -> None:
        k = cuda.grid(1)
        cell = index_at(index, 8 * k)[0] if k < count else -1
        if 0 <= cell < cells:
            for lane in range(lanes):
                cuda.atomic.add(lanes_at(out + cell * size), lane, load(values, k * size)[lane])

    return add_at
