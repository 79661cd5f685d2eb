"""Flat buffers for the kernels, which allocate nothing."""

import threading

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from rotadj._backends.cpu.memory import CACHE_LINE, Buffer
from rotadj._backends.cpu.vectors import BYTE, INT64, Value

SCRATCH_BYTES = 2**20
"""The bytes that each thread has for a tile's buffer, which a small stack has no room for."""
WINDOW_BYTES = 64 * (2048 + CACHE_LINE)
"""The bytes at the end of the scratch that hold what an adjoint has yet to fold."""


class _Scratch(threading.local):
    """Each Python thread's scratch memory, aligned to a cache line."""

    def __init__(self) -> None:
        self._memory = np.empty(SCRATCH_BYTES + CACHE_LINE, np.uint8)
        self.address = self._memory.ctypes.data + -self._memory.ctypes.data % CACHE_LINE


of_this_thread = _Scratch()


def on_stack(builder: ir.IRBuilder, count: int, dtype: DTypeLike) -> Buffer:
    """An uninitialised buffer in the frame of the function that is being written."""
    with builder.goto_entry_block():
        data = builder.alloca(ir.ArrayType(BYTE, count * np.dtype(dtype).itemsize))
    data.align = CACHE_LINE
    return at_address(Value(builder, data), count, dtype)


def at_address(address: Value, count: int, dtype: DTypeLike) -> Buffer:
    """A buffer on memory that is there already."""
    size, stride = (address.wrap(INT64(each)) for each in (count, np.dtype(dtype).itemsize))
    return Buffer(address, np.dtype(dtype), [size], [stride], is_contiguous=True)
