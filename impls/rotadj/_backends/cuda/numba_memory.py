"""Pixels at raw addresses, for the Numba CUDA kernels.

A pixel is a pair. In a real image its second part is zero, and the compiler drops it.
"""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic

BYTE, WORD, LANE = ir.IntType(8), ir.IntType(64), ir.IntType(32)


class Access(NamedTuple):
    """The device functions that move pixels of one type."""

    load: Any
    """Reads a pixel, given an address or a shared array, and an offset in bytes."""
    store: Any
    """Writes a pixel, given an address or a shared array, an offset in bytes, and the pixel."""
    lanes_at: Any
    """Views the pixel at an address as an array, which `cuda.atomic` needs."""


@cache
def access_to(dtype: Any, lanes: int = 1) -> Access:
    """The functions that move pixels of `lanes` reals.

    Both lanes of a complex one move as a word.
    """
    real = from_dtype(dtype)
    pair, array, size = types.UniTuple(real, 2), types.Array(real, 1, "C"), real.bitwidth // 8

    def pointer(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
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
    def load(_: Any, place: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            vector = builder.load(
                pointer(context, builder, signature.args, values), align=size * lanes
            )
            parts = [builder.extract_element(vector, LANE(lane)) for lane in range(lanes)]
            return context.make_tuple(builder, pair, [*parts, parts[0].type(0)][:2])

        return pair(place, types.int64), emit

    @intrinsic
    def store(_: Any, place: Any, offset: Any, pixel: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            target = pointer(context, builder, signature.args, values)
            vector = target.type.pointee(ir.Undefined)
            for lane in range(lanes):
                vector = builder.insert_element(
                    vector, builder.extract_value(values[2], lane), LANE(lane)
                )
            builder.store(vector, target, align=size * lanes)

        return types.void(place, types.int64, pair), emit

    @intrinsic
    def lanes_at(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = context.make_array(array)(context, builder)
            data, step = builder.inttoptr(values[0], result.data.type), WORD(size)
            context.populate_array(
                result, data=data, shape=[WORD(lanes)], strides=[step], itemsize=step, meminfo=None
            )
            return result._getvalue()

        return array(types.int64), emit

    return Access(load, store, lanes_at)
