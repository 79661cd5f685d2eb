"""A kernel as a built-in function of Python, which costs far less to call than one of ctypes.

It takes the addresses of the thread's scratch and of the mailboxes, a number of helpers, and then
the kernel's own arguments. It copies them into a record, and lets go of the GIL for the work.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from llvmlite import ir

from rotadj._backends.cpu.calls import (
    FLAG,
    WORD,
    Argument,
    ArgumentKind,
    ArrayKind,
    Task,
    define,
    pack,
    peek,
    unpack,
)
from rotadj._backends.cpu.control import when
from rotadj._backends.cpu.memory import element_of
from rotadj._backends.cpu.native import ENTRY, LINK_PREFIX
from rotadj._backends.cpu.vectors import BYTE, FLOAT64, INT32, INT64, Value, call

TEAM = (WORD,) * 3
"""The types of a built-in's first three arguments: scratch, mailboxes and helpers."""
METH_FASTCALL = 0x80

# These are places in a NumPy array's object. Its C API fixes them, since its macros read there.
TYPE, DATA, RANK, SHAPE, STRIDES = (object.__basicsize__ + 8 * k for k in range(-1, 4))

OBJECTS = {
    "ndarray": np.ndarray,
    "complex": complex,
    "none": None,
    "index_error": IndexError,
    "out_of_bounds": "an access is out of bounds",
}
"""The Python objects that a built-in is linked to."""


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

    if isinstance(kind, ArrayKind):
        _require(
            ask("PyType_IsSubtype", INT32, peek(box + TYPE).raw, _object(builder, "ndarray")) != 0
        )
        _require(peek(box + RANK, INT32) == kind.rank)
        tables = peek(box + SHAPE), peek(box + STRIDES)
        return peek(box + DATA), [peek(table + 8 * k) for table in tables for k in range(kind.rank)]
    assert isinstance(kind, np.dtype)  # Python passes a kernel no named tuple.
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
