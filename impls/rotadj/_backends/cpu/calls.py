"""A kernel's call as a number, from which any thread can repeat it with another task."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rotadj._backends.cpu.vectors import INT64

# It takes a record's address, a task and a scratch address, and says whether the kernel raised.
ENTRY = ir.FunctionType(ir.IntType(1), [INT64, INT64, INT64])


@intrinsic
def this_call(_: Any) -> Any:
    """The address of a record, on the stack, of the calling function and its arguments.

    That function's first arguments are the task and the thread's scratch. It returns nothing.
    """

    def generate(context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        kernel = builder.function
        entry = ir.Function(builder.module, ENTRY, f"{kernel.name}.entry")
        entry.linkage = "internal"
        others = context.call_conv.get_arguments(kernel)[2:]
        whole = cgutils.make_anonymous_struct(builder, [entry, *others])
        record = cgutils.alloca_once_value(builder, whole)

        inner, (address, *own) = ir.IRBuilder(entry.append_basic_block()), entry.args
        kept = inner.load(inner.inttoptr(address, record.type))
        _, *others = cgutils.unpack_tuple(inner, kept, len(others) + 1)
        # Numba's convention starts with pointers for the result and for an exception.
        slots = [inner.alloca(pointer.type.pointee) for pointer in kernel.args[:2]]
        code = inner.call(kernel, [*slots, *own, *others])
        inner.ret(context.call_conv._get_return_status(inner, code, inner.load(slots[1])).is_error)
        return builder.ptrtoint(record, INT64)

    return types.int64(), generate


@intrinsic
def repeat_call(_: Any, call: Any, task: Any, scratch: Any) -> Any:
    """Make `call` for `task` on this thread's scratch memory, and say whether that raised."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, raws: Any) -> ir.Value:
        entry = builder.load(builder.inttoptr(raws[0], ENTRY.as_pointer().as_pointer()))
        return builder.call(entry, raws)

    return types.boolean(types.int64, types.int64, types.int64), generate
