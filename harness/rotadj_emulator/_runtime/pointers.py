"""Raw memory and function pointers."""

from collections.abc import Callable
from typing import TypeVar

from rotadj_emulator._llvm import Value
from rotadj_emulator._runtime.records import U1, Record
from rotadj_emulator._runtime.rows import built_in

Function = TypeVar("Function", bound=Callable[..., object])


def noinline(function: Function) -> Function:
    """Mark a function as never inlined. Any other is compiled into its callers."""
    function.is_called = True  # type: ignore[attr-defined]
    return function


class Byte(Record):
    value: U1


class Word(Record):
    value: int


address_of = built_in(lambda record: record)


@built_in
def call(function: Value, *words: Value) -> Value:
    """Call the native function at an address."""
    callee = function.pointer().name
    return function.code.emit("i64", f"call i64 {callee}({', '.join(map(str, words))})")


@built_in
def fill(address: Value, count: Value, value: Value) -> None:
    arguments = address.pointer(), value.resized(8), count, address.code.constant("i1", 0)
    address.code.call("llvm.memset.p0.i64", "void", *arguments)


@built_in
def copy(target: Value, source: Value, count: Value) -> None:
    arguments = target.pointer(), source.pointer(), count, target.code.constant("i1", 0)
    target.code.call("llvm.memmove.p0.p0.i64", "void", *arguments)


def read_bytes(address: int, count: int) -> int:
    """The little-endian number in up to 8 bytes."""
    number = 0
    for offset in range(count):
        number |= Byte.at(address + offset).value << 8 * offset
    return number
