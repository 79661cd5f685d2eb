"""Running a kernel's PTX on NumPy arrays, straight on the engine."""

from functools import cache

import numpy as np

from rotadj_emulator._cards import CARDS
from rotadj_emulator._device.engine import Engine
from rotadj_emulator._device.kernels import Configuration, Kernel
from rotadj_emulator._device.launches import Launch, Options
from rotadj_emulator._device.libraries import Library
from rotadj_emulator._device.memory import Memory, bytes_at

MEMORY, HAZARDS = Memory(), []
PRELUDE = """
    .reg .b32 t, b, i, n, %r<200>; .reg .b64 x, y, at, %d<40>; .reg .pred p, q;
    ld.param.u64 x, [first]; ld.param.u64 y, [second];
    mov.u32 t, %tid.x; mov.u32 b, %ctaid.x; mov.u32 n, %ntid.x; mad.lo.u32 i, b, n, t;"""


@cache
def engine():
    return Engine(MEMORY, HAZARDS.append)


def kernel_of(body, before=""):
    """The body has the arrays x and y, its thread t, its block b, and its number i in the grid.

    Each of its lines is a line of the source, counted from 1.
    """
    lines = (f".loc 1 {n} 0\n{line}" for n, line in enumerate(body.splitlines(), 1))
    head = f'.version 8.0\n.target sm_90\n.address_size 64\n.file 1 "k.cu"\n{before}\n'
    entry = ".visible .entry k(.param .u64 first, .param .u64 second)"
    return Kernel(Library("\n".join([head, entry, "{", PRELUDE, *lines, "ret; }"]), MEMORY), "k")


def run(kernel, x, y, grid=1, block=32, card="h100", is_blank=False, **options):
    """Return the two arrays afterwards, and the hazards. With `is_blank`, y is uninitialised."""
    kernel, views = kernel_of(kernel) if isinstance(kernel, str) else kernel, []
    for array in (x, y):
        address = MEMORY.allocate(array.nbytes, "device", 0)
        views.append(bytes_at(address, array.nbytes).view(array.dtype).reshape(array.shape))
        if array is x or not is_blank:
            views[-1][...] = array
            MEMORY.mark_written(address, array.nbytes)
    parameters = np.array([view.ctypes.data for view in views], np.uint64).view(np.uint8)
    shape = Configuration((grid, 1, 1), (block, 1, 1))
    HAZARDS.clear()
    engine().draws.cache_clear()  # Each run is its seed's first launch.
    try:
        engine().run(
            Launch(kernel, shape, parameters, options=Options(**options), card=CARDS[card])
        )
        return views[0].copy(), views[1].copy(), HAZARDS.copy()
    finally:
        for view in views:
            MEMORY.free(view.ctypes.data)
