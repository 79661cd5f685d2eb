"""Pixels at raw addresses, for the Numba CUDA kernels.

A pixel is a pair. In a real image its second part is zero, and the compiler drops it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.cgutils import pack_array, unpack_tuple
from numba.extending import intrinsic

BYTE, WORD, LANE = ir.IntType(8), ir.IntType(64), ir.IntType(32)
REALS = {4: ir.FloatType(), 8: ir.DoubleType()}

Pixel = tuple[types.Number, types.Number]


def in_llvm(emit: Callable[..., ir.Value | None], result: types.Type, *wanted: types.Type) -> Any:
    """A device function whose code `emit(context, builder, *arguments)` writes.

    Each argument is cast to its `wanted` type, but an array comes as the pointer to its data.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value | None:
        def given(value: ir.Value, kind: types.Type, other: types.Type) -> ir.Value:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            return context.cast(builder, value, kind, other)

        arguments = map(given, unpack_tuple(builder, values[0]), signature.args[0], wanted)
        return emit(context, builder, *arguments)

    return intrinsic(lambda _, *kinds: (result(types.StarArgTuple.from_types(kinds)), lower))


class Access(NamedTuple):
    """The device functions that move pixels of one type."""

    load: Callable[[int | np.ndarray, types.Integer], Pixel]
    """Reads a pixel, given an address or a shared array, and an offset in bytes."""
    store: Callable[[int | np.ndarray, types.Integer, Pixel], None]
    """Writes a pixel, given an address or a shared array, an offset in bytes, and the pixel."""
    lanes_at: Callable[[int], np.ndarray]
    """Views the pixel at an address as an array, which `cuda.atomic` needs."""


@cache
def access_to(dtype: np.dtype, lanes: int = 1) -> Access:
    """The functions that move pixels of `lanes` reals. A complex one moves as one word."""
    real, word = from_dtype(dtype), types.int64
    pair, array, size = types.UniTuple(real, 2), types.Array(real, 1, "C"), real.bitwidth // 8
    vector = ir.VectorType(ir.IntType(8 * size) if dtype.kind == "i" else REALS[size], lanes)

    def pointer(builder: ir.IRBuilder, place: ir.Value, offset: ir.Value) -> ir.Value:
        if place.type == WORD:
            return builder.inttoptr(builder.add(place, offset), vector.as_pointer(1))
        start = builder.bitcast(place, BYTE.as_pointer())
        return builder.bitcast(builder.gep(start, [offset]), vector.as_pointer())

    def load(_: object, builder: ir.IRBuilder, *place: ir.Value) -> ir.Value:
        loaded = builder.load(pointer(builder, *place), align=size * lanes)
        parts = [builder.extract_element(loaded, LANE(lane)) for lane in range(lanes)]
        return pack_array(builder, [*parts, vector.element(0)][:2])

    def store(_: object, builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        (*place, pixel), made = arguments, vector(ir.Undefined)
        for lane in range(lanes):
            made = builder.insert_element(made, builder.extract_value(pixel, lane), LANE(lane))
        builder.store(made, pointer(builder, *place), align=size * lanes)

    def lanes_at(context: Any, builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        result = context.make_array(array)(context, builder)
        layout = {"shape": [WORD(lanes)], "strides": [WORD(size)], "itemsize": WORD(size)}
        data = builder.inttoptr(address, result.data.type)
        return context.populate_array(result, data=data, meminfo=None, **layout)._getvalue()

    stores = in_llvm(store, types.void, word, word, pair)
    return Access(in_llvm(load, pair, word, word), stores, in_llvm(lanes_at, array, word))
