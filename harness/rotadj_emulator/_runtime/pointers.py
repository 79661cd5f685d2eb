"""Raw memory, function pointers, and how functions are linked."""

from collections.abc import Callable
from typing import TypeVar

from rotadj_emulator._llvm import Value, listed
from rotadj_emulator._runtime.records import U1, Record
from rotadj_emulator._runtime.rows import built_in

Function = TypeVar("Function", bound=Callable[..., object])

CORE: list[Callable[..., object]] = []


def noinline(function: Function) -> Function:
    """Mark a function as never inlined. Any other is compiled into its callers."""
    function.is_called = True  # type: ignore[attr-defined]
    return function


def core(function: Function) -> Function:
    """Mark a function as never inlined, and as compiled only once, with the scheduler.

    Any other that a handler calls is compiled when a kernel first needs it, with its own copy of
    what it calls outside the core. Only a function of the core may call itself.
    """
    CORE.append(function)
    return noinline(function)


def symbol_of(function: Callable[..., object]) -> str:
    return f"{function.__module__}.{function.__name__}"


class Byte(Record):
    value: U1


class Word(Record):
    value: int


address_of = built_in(lambda record: record)


@built_in
def call(function: Value, *words: Value) -> Value:
    """Call the native function at an address."""
    return function.code.emit("i64", f"call i64 {function.pointer().name}({listed(words)})")


@built_in
def fill(address: Value, count: Value, value: Value) -> None:
    arguments = address.pointer(), value.resized(8), count, address.code.constant("i1", 0)
    address.code.call("llvm.memset.p0.i64", "void", *arguments)


@built_in
def copy(target: Value, source: Value, count: Value) -> None:
    arguments = target.pointer(), source.pointer(), count, target.code.constant("i1", 0)
    target.code.call("llvm.memmove.p0.p0.i64", "void", *arguments)
