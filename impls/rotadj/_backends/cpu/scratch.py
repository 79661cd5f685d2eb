"""Flat arrays for Numba code that runs without Numba's allocator."""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rotadj._backends.cpu.memory import CACHE_LINE
from rotadj._backends.cpu.vectors import INT64

SCRATCH_BYTES = 2**20
"""Each thread has this much for a tile's buffer, which a small stack would have no room for."""


class _Scratch(threading.local):
    def __init__(self) -> None:
        self._memory = np.empty(SCRATCH_BYTES + CACHE_LINE, np.uint8)
        self.address = self._memory.ctypes.data + -self._memory.ctypes.data % CACHE_LINE


of_this_thread = _Scratch()


@intrinsic(prefer_literal=True)
def on_stack(_: Any, count: Any, dtype: Any) -> Any:
    """An uninitialised array in the calling function's stack frame."""
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        data = cgutils.alloca_once(builder, context.get_data_type(kind.dtype), count.literal_value)
        data.align = CACHE_LINE
        return _array(context, builder, kind, data, INT64(count.literal_value))

    return kind(count, dtype), generate


@intrinsic
def at_address(_: Any, address: Any, count: Any, dtype: Any) -> Any:
    """An array on memory that is there already."""
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: ir.IRBuilder, _: Any, raws: Any) -> ir.Value:
        data = builder.inttoptr(raws[0], context.get_data_type(kind.dtype).as_pointer())
        return _array(context, builder, kind, data, raws[1])

    return kind(types.int64, types.int64, dtype), generate


def _array(context: Any, builder: ir.IRBuilder, kind: Any, data: ir.Value, count: Any) -> ir.Value:
    size = INT64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    array = context.make_array(kind)(context, builder)
    context.populate_array(
        array, data=data, shape=[count], strides=[size], itemsize=size, meminfo=None
    )
    return array._getvalue()
