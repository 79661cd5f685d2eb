"""The form of an instruction: all of it that shapes its machine code.

Instructions of one form differ only in which registers and numbers they name. Those are a form's
leaves, and each instruction's entry in the kernel's table gives them to the form's handler.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple

from rotadj_emulator._ptx.body import Instruction, Negated, Offset, Operand
from rotadj_emulator._ptx.declarations import B32, B64, PRED, TYPES, Type, Variable
from rotadj_emulator._ptx.traits import Traits

HEADER_BYTES = 16
"""What an entry has before its arguments: its handler, its guard's row, and that guard's sense."""


class Is(IntEnum):
    """What a leaf is, or what an argument gives of one."""

    ROW = 0
    """A register, or a parameter of a call. The argument is its row's offset from the warp."""
    NUMBER = 1
    """A number, or an address that is known when the kernel is translated."""
    VARIABLE = 2
    """A variable in global or constant memory, by its number in the module."""
    LABEL = 3
    """The argument is the distance to the label's entry."""
    OFFSET = 4
    """What is added to a leaf, as in `[base+offset]`."""
    SITE = 5
    POSITION = 6
    """The instruction's number, for the profiler."""


@dataclass(frozen=True, eq=False)
class Leaf(Variable):
    """What stands for an operand in a form. Its `space` is "" for a plain number."""

    index: int = 0
    what: Is = Is.ROW


Shape = Any
"""An operand with no names or numbers, as nested tuples. A register is its number of bits."""
Key = tuple[str, tuple[Shape, ...], Traits]


class Argument(NamedTuple):
    what: Is
    leaf: int = 0
    type: Type = B32


@dataclass
class Access:
    """What a form says of one of its sites. `detectors.Site` explains the fields."""

    access: int = 0
    size: int = 0
    space: str | None = None
    pointer: Operand = ""
    """The operand that the address comes from, or "" if that is unknown."""
    needed: int = -1
    bit: int = 0
    is_aligned: bool = False

    @property
    def is_windowed(self) -> bool:
        return self.space == "shared"

    @property
    def leaf(self) -> int | None:
        base = self.pointer.base if isinstance(self.pointer, Offset) else self.pointer
        return base.index if isinstance(base, Leaf) else None


@dataclass
class Form:
    """A compiled form. It has a handler and an entry for each stretch between two waits."""

    handlers: dict[str, list[Argument]] = field(default_factory=dict)
    """The symbol of each handler, and the arguments in its entry."""
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    """The leaves whose rows it reads and writes."""
    sites: list[Access] = field(default_factory=list)
    calls: list[Callable[..., object]] = field(default_factory=list)
    """The functions of the runtime that it calls."""
    object_code: bytes = b""


def template(key: Key) -> Instruction:
    """An instruction of a form, with a `Leaf` in the place of each register and number."""
    numbers = count()

    def leaf(what: Is, space: str, type: Type, size: int) -> Leaf:
        return Leaf("an operand", space, type, size, 1, index=next(numbers), what=what)

    def operand(shape: Shape) -> Operand:
        match shape:
            case int(bits):
                return leaf(Is.ROW, "reg", PRED if bits == 1 else TYPES[f"b{bits}"], bits // 8)
            case ("{", *parts):
                return list(map(operand, parts))
            case ("!", predicate):
                return Negated(operand(predicate))
            case ("+", base, offset):
                return Offset(operand(base), offset)
            case (what, space, size):
                return leaf(what, space, B64, size)
        return shape

    opcode, *modifiers = key[0].split(".")
    return Instruction(opcode, modifiers, list(map(operand, key[1])), None, ())
