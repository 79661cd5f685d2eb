"""PTX's types, its numbers, and the variables and parameters that it declares."""

import math
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from rotadj_emulator._errors import NotEmulatedError


class Type(NamedTuple):
    """A PTX type, such as `.f32` or `.b16`."""

    name: str
    kind: str
    """The kind: "b" for plain bits, "u" unsigned, "s" signed, "f" floating, or "p" predicate."""
    bits: int

    @property
    def size(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def signed(self) -> bool:
        return self.kind == "s"

    @property
    def lane(self) -> "Type":
        """The type of one half of a packed pair, or else the type itself."""
        return TYPES[self.name.removesuffix("x2")]

    @property
    def is_narrow(self) -> bool:
        """Whether this is a floating type that the host has no arithmetic for."""
        return self.kind == "f" and self.name not in ("f32", "f64")


_ALL = (
    *(Type(f"{kind}{bits}", kind, bits) for kind in "bus" for bits in (8, 16, 32, 64, 128)),
    *(Type(f"f{bits}", "f", bits) for bits in (16, 32, 64)),
    *(Type(name, "f", 32) for name in ("f16x2", "bf16x2", "tf32")),
    *(Type(name, "f", 16) for name in ("bf16", "e4m3x2", "e5m2x2")),
    *(Type(name, "f", 8) for name in ("e4m3", "e5m2")),
    *(Type(f"{kind}4", kind, 4) for kind in "us"),
    Type("pred", "p", 1),
)
TYPES = {each.name: each for each in _ALL}
PRED, U32, S32, F32, F64 = (TYPES[name] for name in ("pred", "u32", "s32", "f32", "f64"))
B16, B32, B64 = (TYPES[f"b{bits}"] for bits in (16, 32, 64))


NAME = r"[A-Za-z_$%][\w$]*"
SPACES = ("reg", "param", "local", "shared", "const", "global")

_QUALIFIERS = re.compile(r"(?:\s*\.(?:align\s+\d+|attribute\s*\([^)]*\)|\w+))+")
_DECLARATOR = re.compile(rf"({NAME})\s*(?:<(\d+)>)?((?:\s*\[\d*\])*)")


@dataclass(frozen=True, eq=False)
class Variable:
    """A declared register, parameter or variable. Two of one name in different scopes differ."""

    name: str
    space: str
    type: Type
    size: int
    """The size in bytes. It is 0 for dynamic shared memory, which the launch sizes."""
    alignment: int
    initial: tuple[str, ...] = ()
    """The elements of its initialiser, as they are written."""


@dataclass(frozen=True)
class Immediate:
    value: int | float
    pattern: int | None = None
    """The bits of a floating value that was written in hexadecimal."""


def register(type: Type) -> Variable:
    """A new register, which no text names."""
    return Variable("", "reg", type, type.size, type.size)


def packed(variables: list[Variable], end: int = 0) -> tuple[dict[Variable, int], int]:
    """The offsets of variables that follow each other from an offset on, and where they end."""
    offsets = {}
    for variable in variables:
        offsets[variable] = end + -end % variable.alignment
        end = offsets[variable] + variable.size
    return offsets, end


def declared(text: str) -> list[Variable]:
    """The variables of a declaration. A run of registers, such as `%r<8>`, is one named `%r<>`."""
    head, _, initialiser = text.partition("=")
    found = _QUALIFIERS.match(head)
    words = re.findall(r"\.(\w+)", found[0]) if found else []
    space = next((word for word in words if word in SPACES), None)
    element = next((TYPES[word] for word in words if word in TYPES), None)
    width = next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
    if not (found and space and element) or (space == "reg" and width > 1):
        raise NotEmulatedError(f"the PTX declaration `{' '.join(head.split())}`")
    # What follows `.ptr` describes the memory that a parameter points to.
    stated = re.search(r"\.align\s+(\d+)", found[0].partition(".ptr")[0])
    alignment = int(stated[1]) if stated else element.size * width
    initial = tuple(re.findall(r"[^\s{},]+", initialiser))
    variables = []
    for name, run, extents in _DECLARATOR.findall(head, found.end()):
        lengths = [int(length or len(initial)) for length in re.findall(r"\[(\d*)\]", extents)]
        size = element.size * width * math.prod(lengths)
        variables += [Variable(name + (run and "<>"), space, element, size, alignment, initial)]
    return variables


@lru_cache(2**12)
def immediate(text: str) -> Immediate | None:
    """The number that `text` spells, if it is one."""
    if not re.match(r"-?\d", text):
        return None
    if code := {"0f": ">f", "0d": ">d"}.get(text[:2].lower()):
        return Immediate(struct.unpack(code, bytes.fromhex(text[2:]))[0], int(text[2:], 16))
    if re.fullmatch(r"-?\d+(\.\d*([eE][-+]?\d+)?|[eE][-+]?\d+)", text):
        return Immediate(float(text))
    digits = text.removesuffix("U")
    return Immediate(int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0))


def pattern_of(number: Immediate, element: Type) -> int:
    """The bits of a number as a value of the given type."""
    code = {"f32": "f", "f64": "d"}.get(element.name)
    is_single = number.pattern is not None and number.pattern < 2**32
    if number.pattern is not None and (not code or is_single == (code == "f")):
        return number.pattern % 2**element.bits
    if code:
        return int.from_bytes(struct.pack(f"<{code}", number.value), "little")
    if isinstance(number.value, float):
        raise NotEmulatedError(f"the decimal constant {number.value} as a PTX .{element.name}")
    return number.value % 2**element.bits
