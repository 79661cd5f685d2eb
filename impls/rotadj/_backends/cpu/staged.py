"""The bridge from Numba code to vector code.

A function marked `@staged` is called from Numba code but runs in Python, once, while that code
compiles. Its numbers are `Value`s and its arrays `Buffer`s, so its Python loops and lists unroll
into straight vector code. Other staged code calls it like any function.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.vectors import Value


def staged(function: Callable[..., Value | None]) -> Any:
    """Make `function` callable from Numba. It may return nothing or a 64-bit integer."""
    declared = inspect.signature(function)

    def typer(*_: Any) -> Any:
        return types.none if declared.return_annotation is None else types.int64

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, raws: Any) -> ir.Value:
        parts = zip(signature.args, raws, strict=True)
        result = function(*[_unpack(context, builder, *part) for part in parts])
        return context.get_dummy_value() if result is None else result.raw

    typer.__signature__ = declared  # type: ignore[attr-defined]
    type_callable(function)(lambda _: typer)
    lower_builtin(function, types.VarArg(types.Any))(generate)
    return function


def _unpack(context: Any, builder: ir.IRBuilder, kind: Any, raw: ir.Value) -> Any:
    if isinstance(kind, types.Array):
        return Buffer(context, builder, kind, raw)
    if isinstance(kind, types.BaseTuple):
        parts = zip(kind, cgutils.unpack_tuple(builder, raw), strict=True)
        items = [_unpack(context, builder, *part) for part in parts]
        return kind.instance_class(*items) if hasattr(kind, "instance_class") else items
    if isinstance(kind, types.Complex):
        return [Value(builder, lane) for lane in cgutils.unpack_tuple(builder, raw, 2)]
    return Value(builder, raw)
