"""Raw memory and function pointers, for the runtime's Numba code."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from rotadj_harness._virtual_gpu.runtime.state import (
    ENTRY,
    EXTENT,
    MACHINE,
    SITE,
    STAMP,
    TALLY,
    THREAD,
)

Record = Any
"""A record of `state.py`, in place."""

native = register_jitable(_nrt=False, error_model="numpy", forceinline=True)
rarely = register_jitable(_nrt=False, error_model="numpy")

_WORD = ir.IntType(64)


def _viewer(dtype: np.dtype) -> Callable[[int], Record]:
    record = numba.from_dtype(dtype)

    @intrinsic
    def view(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(record))

        return record(types.int64), emit

    return view


machine_at, thread_at, site_at, extent_at, stamp_at = map(
    _viewer, (MACHINE, THREAD, SITE, EXTENT, STAMP)
)
tally_at, entry_at = map(_viewer, (TALLY, ENTRY))
byte_at, word_at = (_viewer(np.dtype([("value", code)])) for code in ("u1", "i8"))


@intrinsic
def address_of(_: Any, record: Any) -> Any:
    return types.int64(record), lambda _, builder, __, values: builder.ptrtoint(values[0], _WORD)


@intrinsic
def call(_: Any, function: Any, first: Any, second: Any) -> Any:
    """Call the native function at an address, with two words."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        pointer = ir.FunctionType(_WORD, [_WORD, _WORD]).as_pointer()
        return builder.call(builder.inttoptr(arguments[0], pointer), arguments[1:])

    return types.int64(types.int64, types.int64, types.int64), emit


THREAD_BYTES, SITE_BYTES, EXTENT_BYTES, STAMP_BYTES = (
    dtype.itemsize for dtype in (THREAD, SITE, EXTENT, STAMP)
)


@native
def thread_of(machine: Record, index: int) -> Record:
    return thread_at(machine.threads + index * THREAD_BYTES)


@native
def site_of(machine: Record, index: int) -> Record:
    return site_at(machine.sites + index * SITE_BYTES)


@native
def extent_of(machine: Record, index: int) -> Record:
    return extent_at(machine.extents + index * EXTENT_BYTES)


@native
def fill(address: int, count: int, value: int) -> None:
    for offset in range(count):
        byte_at(address + offset).value = value
