"""Raw memory and function pointers. `_compiler/lowering.py` gives these their meaning."""

from collections.abc import Callable
from typing import TypeVar

from rotadj_emulator._runtime.records import U1, Record
from rotadj_emulator._runtime.state import Block, Machine, Site, Thread

Function = TypeVar("Function", bound=Callable[..., object])


def rarely(function: Function) -> Function:
    """Mark a function as never inlined. Any other is compiled into its callers."""
    function.is_rare = True  # type: ignore[attr-defined]
    return function


class Byte(Record):
    value: U1


class Word(Record):
    value: int


def address_of(record: object) -> int:
    raise TypeError("the runtime runs only when it is compiled")


def call(function: int, first: int, second: int) -> int:
    """Call the native function at an address, with two words."""
    raise TypeError("the runtime runs only when it is compiled")


def bits_of(number: float) -> int:
    raise TypeError("the runtime runs only when it is compiled")


def double_of(bits: int) -> float:
    raise TypeError("the runtime runs only when it is compiled")


def site_of(machine: Machine, index: int) -> Site:
    return Site.of(machine.sites, index)


def thread_of(block: Block, index: int) -> Thread:
    return Thread.of(block.threads, index)


def first_of_cluster(block: Block) -> Block:
    return Block.of(address_of(block), -block.rank)


def fill(address: int, count: int, value: int) -> None:
    for offset in range(count):
        Byte.at(address + offset).value = value


def copy(target: int, source: int, count: int) -> None:
    for offset in range(count):
        Byte.at(target + offset).value = Byte.at(source + offset).value


def read_bytes(address: int, count: int) -> int:
    """The little-endian number in up to 8 bytes."""
    number = 0
    for offset in range(count):
        number |= Byte.at(address + offset).value << 8 * offset
    return number


def write_bytes(address: int, count: int, number: int) -> None:
    for offset in range(count):
        Byte.at(address + offset).value = number >> 8 * offset
