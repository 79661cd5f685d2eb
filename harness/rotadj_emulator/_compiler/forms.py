"""The form of an instruction: all of it that shapes its machine code.

Instructions of one form differ only in which registers and numbers they name. Those are a form's
leaves, and each instruction's entry in the kernel's table gives them to the form's handler.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from rotadj_emulator._ptx.body import Operand
from rotadj_emulator._ptx.declarations import B32, B64, PRED, TYPES, Type, Variable
from rotadj_emulator._ptx.traits import Traits

HEADER_BYTES = 16
"""What an entry has before its arguments: its handler, its guard's row, and that guard's sense."""


class Is(IntEnum):
    """What a leaf is, or what an argument gives of one."""

    ROW = 0
    """A register, or a parameter of a call. The argument is its row's offset from the warp."""
    NUMBER = 1
    """A number, or an address that is known now. The offset in `[base+offset]` follows its base."""
    VARIABLE = 2
    """A variable in global or constant memory, by its number in the module."""
    LABEL = 3
    """The argument is the distance to the label's entry."""
    SITE = 4
    POSITION = 5
    """The instruction's number, for the profiler."""


@dataclass(frozen=True, eq=False)
class Leaf(Variable):
    """What stands for an operand in a form. Its `space` is "" for a plain number."""

    index: int = 0
    what: Is = Is.ROW


@cache
def leaf(index: int, what: Is, space: str = "", size: int = 0) -> Leaf:
    """The one leaf of this description. A predicate's register has no bytes."""
    type = TYPES.get(f"b{8 * size}", PRED) if space == "reg" else B64
    return Leaf("an operand", space, type, size, 1, index=index, what=what)


class Operands(list[Operand]):
    """A form's list of operands, with a `Leaf` in the place of each register and number."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


Key = tuple[str, Operands, Traits]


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
