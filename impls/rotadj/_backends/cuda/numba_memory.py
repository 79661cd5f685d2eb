"""Pixels at raw addresses, for the Numba CUDA kernels.

A pixel is a pair. In a real image its second part is zero, and the compiler drops it.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

if TYPE_CHECKING:
    from numba.core.base import BaseContext
    from numba.core.typing import Signature

BYTE, WORD, LANE = ir.IntType(8), ir.IntType(64), ir.IntType(32)

Pixel = tuple[types.Number, types.Number]

Lowering = tuple["Signature", Callable[..., ir.Value | None]]
"""What a Numba intrinsic returns: its signature, and the function that writes its LLVM code."""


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
    """The functions that move pixels of `lanes` reals.

    Both lanes of a complex one move as a word.
    """
    real = from_dtype(dtype)
    pair, array, size = types.UniTuple(real, 2), types.Array(real, 1, "C"), real.bitwidth // 8

    def pointer(
        context: "BaseContext",
        builder: ir.IRBuilder,
        kinds: Sequence[types.Type],
        values: Sequence[ir.Value],
    ) -> ir.Value:
        element = context.get_value_type(real)
        if isinstance(kinds[0], types.Array):
            start = builder.bitcast(
                context.make_array(kinds[0])(context, builder, values[0]).data, BYTE.as_pointer()
            )
            return builder.bitcast(
                builder.gep(start, [values[1]]), ir.VectorType(element, lanes).as_pointer()
            )
        return builder.inttoptr(
            builder.add(*values[:2]), ir.VectorType(element, lanes).as_pointer(1)
        )

    @intrinsic
    def load(_: object, place: types.Type, offset: types.Type) -> Lowering:
        def emit(
            context: "BaseContext",
            builder: ir.IRBuilder,
            signature: "Signature",
            values: Sequence[ir.Value],
        ) -> ir.Value:
            vector = builder.load(
                pointer(context, builder, signature.args, values), align=size * lanes
            )
            parts = [builder.extract_element(vector, LANE(lane)) for lane in range(lanes)]
            return context.make_tuple(builder, pair, [*parts, parts[0].type(0)][:2])

        return pair(place, types.int64), emit

    @intrinsic
    def store(_: object, place: types.Type, offset: types.Type, pixel: types.Type) -> Lowering:
        def emit(
            context: "BaseContext",
            builder: ir.IRBuilder,
            signature: "Signature",
            values: Sequence[ir.Value],
        ) -> None:
            target = pointer(context, builder, signature.args, values)
            vector = target.type.pointee(ir.Undefined)
            for lane in range(lanes):
                vector = builder.insert_element(
                    vector, builder.extract_value(values[2], lane), LANE(lane)
                )
            builder.store(vector, target, align=size * lanes)

        return types.void(place, types.int64, pair), emit

    @intrinsic
    def lanes_at(_: object, address: types.Type) -> Lowering:
        def emit(
            context: "BaseContext",
            builder: ir.IRBuilder,
            _: "Signature",
            values: Sequence[ir.Value],
        ) -> ir.Value:
            result = context.make_array(array)(context, builder)
            data, step = builder.inttoptr(values[0], result.data.type), WORD(size)
            context.populate_array(
                result, data=data, shape=[WORD(lanes)], strides=[step], itemsize=step, meminfo=None
            )
            return result._getvalue()

        return array(types.int64), emit

    return Access(load, store, lanes_at)
