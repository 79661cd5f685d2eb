"""How compiled functions call each other: with a record, which has a word for each number.

A *routine* takes the address of a record, and returns 0 unless a bounds check has tripped. So does
a *kernel*, which also takes the number of a task and the address of its thread's scratch memory.

Python calls a kernel as a built-in function, which costs far less than one of ctypes. That takes
the addresses of the thread's scratch and of the mailboxes, a number of helpers, and then the
kernel's own arguments. It copies them into a record, and lets go of the GIL for the work.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from rotadj._backends.cpu.control import either, when
from rotadj._backends.cpu.memory import Buffer, element_of, parts_of
from rotadj._backends.cpu.native import CHECKS_BOUNDS, ENTRY, LINK_PREFIX
from rotadj._backends.cpu.vectors import BYTE, FLOAT64, INT32, INT64, Value, call, smaller

WORD, DOUBLE, FLAG = np.dtype(np.int64), np.dtype(np.float64), np.dtype(bool)
COUNT_TASKS = -1
"""The task number that makes a kernel only return how many tasks it has."""
TEAM = (WORD,) * 3
"""The types of a built-in's first three arguments: scratch, mailboxes and helpers."""
METH_FASTCALL = 0x80

# These are places in a NumPy array's object. Its C API fixes them, since its macros read there.
TYPE, DATA, RANK, SHAPE, STRIDES = (object.__basicsize__ + 8 * k for k in range(-1, 4))

OBJECTS = {
    "ndarray": np.ndarray,
    "tuple": tuple,
    "complex": complex,
    "none": None,
    "index_error": IndexError,
    "out_of_bounds": "an access is out of bounds",
}
"""The Python objects that a built-in is linked to."""


class ArrayKind(NamedTuple):
    """The type of an argument that is an array. The type of a number is its dtype."""

    dtype: np.dtype
    rank: int
    is_contiguous: bool = False


ArgumentKind: TypeAlias = np.dtype | ArrayKind | tuple["ArgumentKind", ...]
"""The type of one argument in a record: of a number, an array, or a named tuple of those."""

Argument: TypeAlias = Value | Buffer | Sequence["Argument"]
"""What staged code can put in a record."""


class Task(NamedTuple):
    """The piece of a call that a kernel is to do."""

    number: Value
    scratch: Value
    is_alone: Value
    """Whether one thread does all tasks."""

    def among(self, total: Value) -> Value:
        """Declare how many tasks the call has, before any work, and get this one's number."""
        with when(self.number == COUNT_TASKS):
            total.builder.ret(total.raw)
        return self.number

    def tile(self, shape: Sequence[Value], rows: Value | int, columns: Value | int) -> list[Value]:
        """Declare a task for each tile of a stack, and get its image, top, left and sides."""
        (images, height, width), across = shape, shape[2].pieces(columns)
        down = height.pieces(rows)
        number = self.among(images * down * across)
        top, left = number // across % down * rows, number % across * columns
        sides = smaller(height - top, rows), smaller(width - left, columns)
        return [number // (down * across), top, left, *sides]


def define(
    module: ir.Module, name: str, words: int, body: Callable[..., Value | None]
) -> ir.Function:
    """Write a function that takes so many words and returns one."""
    function = ir.Function(module, ir.FunctionType(INT64, [INT64] * words), name)
    function.attributes.add("nounwind")
    # Room on the stack is asked for in a block of its own. After a division, which LLVM may turn
    # into a branch, it would lose its fixed place in the frame.
    frame, builder = (ir.IRBuilder(function.append_basic_block()) for _ in range(2))
    frame.branch(builder.block)
    result = body(*(Value(builder, word) for word in function.args))
    builder.ret(INT64(0) if result is None else result.raw)
    return function


def write_routine(
    body: Callable[..., Value | None], kinds: Sequence[ArgumentKind], module: ir.Module
) -> None:
    """Write the routine that unpacks its record and runs the staged `body`."""
    define(module, ENTRY, 1, lambda record: body(*unpack(record, kinds)))


def call_routine(link: str, *arguments: Argument) -> None:
    """Call the routine that this code is linked to under a name, and fail if that fails."""
    record = pack(arguments)
    status = record.wrap(call(record.builder, LINK_PREFIX + link, INT64, record.raw))
    if CHECKS_BOUNDS:
        with when(status != 0):
            status.builder.ret(status.raw)


def call_at(address: Value, *words: Value) -> Value:
    """Call the function at an address, which takes words and returns one."""
    kind, builder = ir.FunctionType(INT64, [INT64] * len(words)), address.builder
    function = builder.inttoptr(address.raw, kind.as_pointer())
    return address.wrap(builder.call(function, [word.raw for word in words]))


def pack(arguments: Sequence[Argument]) -> Value:
    """Store arguments in a record on the stack, and return its address."""
    numbers = list(_numbers_in(arguments))
    builder = numbers[0].builder
    with builder.goto_entry_block():
        record = builder.alloca(INT64, len(numbers))
    for k, number in enumerate(numbers):
        word = builder.gep(record, [INT64(k)])
        builder.store(number.raw, builder.bitcast(word, number.element.as_pointer()))
    return Value(builder, builder.ptrtoint(record, INT64))


def unpack(record: Value, kinds: Sequence[ArgumentKind]) -> list[Any]:
    """The arguments in a record. A named tuple of kinds gives one of the same class."""
    places = count(0, WORD.itemsize)

    def take(kind: Any) -> Any:
        if isinstance(kind, ArrayKind):
            data, *sizes = (take(WORD) for _ in range(1 + 2 * kind.rank))
            shape, strides = sizes[: kind.rank], sizes[kind.rank :]
            return Buffer(data, kind.dtype, shape, strides, kind.is_contiguous)
        if isinstance(kind, tuple):
            return type(kind)(*map(take, kind))
        element = ir.IntType(1) if kind == FLAG else element_of(kind)
        parts = [peek(record + next(places), element) for _ in range(parts_of(kind))]
        return parts if len(parts) > 1 else parts[0]

    return [take(kind) for kind in kinds]


def peek(address: Value, element: ir.Type = INT64) -> Value:
    """Load one number from an address."""
    builder = address.builder
    return address.wrap(builder.load(builder.inttoptr(address.raw, element.as_pointer())))


def _numbers_in(argument: Argument) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, Buffer):
        yield from (argument.address([]), *argument.shape, *argument.strides)
    else:
        for part in argument:
            yield from _numbers_in(part)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def write_builtin(
    body: Callable[..., Value | None], kinds: Sequence[ArgumentKind], module: ir.Module
) -> None:
    """Write a kernel and its entry, which must be linked to `OBJECTS` and to `share_out`."""

    def do_task(record: Value, number: Value, scratch: Value) -> None:
        _, _, helpers, *arguments = unpack(record, [*TEAM, *kinds])
        body(Task(number, scratch, helpers == 0), *arguments)

    kernel = define(module, "kernel", 3, do_task)
    kernel.linkage = "internal"
    define(module, ENTRY, 3, partial(_enter, kernel, [*TEAM, *kinds]))


def builtin_at(address: int) -> Callable[..., None]:
    """Wrap the entry at `address` as a built-in function of Python."""
    definition = _MethodDef(b"kernel", address, METH_FASTCALL, None)
    # Python reads the definition even while it frees the function, so that is never freed.
    call_python("Py_IncRef", id(definition))
    builtin = call_python("PyCFunction_NewEx", ctypes.addressof(definition), 0, 0)
    return ctypes.cast(builtin, ctypes.py_object).value


def call_python(name: str, *words: int) -> int:
    """Call a function of Python's C API."""
    kind = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * len(words))
    return kind((name, ctypes.pythonapi))(*words)


def _enter(
    kernel: ir.Function, kinds: Sequence[ArgumentKind], _: Value, objects: Value, count: Value
) -> Value:
    """A built-in's body: unbox the arguments, share out the tasks, and raise if one failed."""
    builder = count.builder
    _require(count == len(kinds))
    arguments = [_unboxed(peek(objects + 8 * k), kind) for k, kind in enumerate(kinds)]
    _leave_if(count.wrap(call(builder, "PyErr_Occurred", INT64)) != 0)
    job = pack([count.wrap(builder.ptrtoint(kernel, INT64)), pack(arguments), *arguments[:3]])
    thread = call(builder, "PyEval_SaveThread", INT64)
    failures = count.wrap(call(builder, LINK_PREFIX + "share_out", INT64, job.raw))
    call(builder, "PyEval_RestoreThread", ir.VoidType(), thread)
    with when(failures != 0):
        error = _object(builder, "index_error"), _object(builder, "out_of_bounds")
        call(builder, "PyErr_SetObject", ir.VoidType(), *error)
        builder.ret(INT64(0))
    call(builder, "Py_IncRef", ir.VoidType(), none := _object(builder, "none"))
    return count.wrap(none)


def _unboxed(box: Value, kind: ArgumentKind) -> Argument:
    """The numbers in an argument. An array's dtype is known to fit."""
    builder = box.builder

    def ask(function: str, result: ir.Type, *arguments: ir.Value) -> Value:
        return box.wrap(call(builder, function, result, *arguments))

    def item(k: int) -> Value:
        _leave_if((found := ask("PyTuple_GetItem", INT64, box.raw, INT64(k))) == 0)
        return found

    if isinstance(kind, ArrayKind):
        # A pair holds an array for the address, and another for the layout.
        is_pair = peek(box + TYPE) == box.wrap(_object(builder, "tuple"))
        data, layout = (either(is_pair, partial(item, k), lambda: box) for k in (0, 1))
        for each in (data, layout):
            kinds = peek(each + TYPE).raw, _object(builder, "ndarray")
            _require(ask("PyType_IsSubtype", INT32, *kinds) != 0)
        _require(peek(layout + RANK, INT32) == kind.rank)
        tables = peek(layout + SHAPE), peek(layout + STRIDES)
        sizes = [peek(table + 8 * k) for table in tables for k in range(kind.rank)]
        return peek(data + DATA), sizes
    assert isinstance(kind, np.dtype)  # Python passes a kernel no named tuple.
    if kind.shape:  # A pixel of several channels comes as a tuple.
        return [_unboxed(item(k), kind.base) for k in range(*kind.shape)]
    if kind == FLAG:
        return ask("PyObject_IsTrue", INT32, box.raw) > 0
    if kind.kind == "f":
        return ask("PyFloat_AsDouble", FLOAT64, box.raw).to(element_of(kind))
    if kind.kind != "c":
        return ask("PyLong_AsUnsignedLongLongMask", INT64, box.raw).to(element_of(kind))
    number = ask("PyObject_CallOneArg", INT64, _object(builder, "complex"), box.raw)
    _leave_if(number == 0)
    parts = [ask(f"PyComplex_{part}AsDouble", FLOAT64, number.raw) for part in ("Real", "Imag")]
    call(builder, "Py_DecRef", ir.VoidType(), number.raw)
    return [part.to(element_of(kind)) for part in parts]


def _require(condition: Value) -> None:
    with when(~condition):
        call(condition.builder, "PyErr_BadArgument", INT32)
        condition.builder.ret(INT64(0))


def _leave_if(has_raised: Value) -> None:
    with when(has_raised):
        has_raised.builder.ret(INT64(0))


def _object(builder: ir.IRBuilder, name: str) -> ir.Value:
    module, name = builder.module, LINK_PREFIX + name
    place = module.globals.get(name) or ir.GlobalVariable(module, BYTE, name)
    return builder.ptrtoint(place, INT64)
