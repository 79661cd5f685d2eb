"""What the compiler tells a launch about a kernel."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rotadj_emulator._compiler.forms import Access, Form
from rotadj_emulator._ptx.body import Instruction, Line, Operand
from rotadj_emulator._ptx.declarations import Variable
from rotadj_emulator._ptx.origins import Origins


@dataclass(kw_only=True)
class Site(Access):
    """An instruction that the runtime may have to name. `detectors.Site` explains the fields."""

    instruction: str
    lines: tuple[Line, ...]
    origins: Origins = frozenset()
    beyond: int = 0
    number: int = -1
    """The `Instruction.number`."""


class Counted(NamedTuple):
    """An instruction of a kernel that is compiled with counters."""

    lines: tuple[Line, ...]
    block: int
    """The number of the first instruction of its basic block, which is counted for all."""
    name: str
    is_guarded: bool
    live_words: int
    """An estimate of the registers that are in use there."""


class Logged(NamedTuple):
    """One result of an instruction, in a kernel that is compiled for a trace."""

    instruction: Instruction
    target: Operand | None
    place: int
    """How many of the instruction's results come before this one."""
    sources: list[Variable]
    """The registers and the parameters of calls that the instruction reads."""


class Variant(NamedTuple):
    """What is compiled into a kernel, beside its own instructions."""

    counts: bool
    keeps_in_step: bool
    watches_shared: bool
    follows_undefined: bool
    records: bool


@dataclass
class Program:
    """A translated kernel: its table, and all that a launch must know of it."""

    table: bytes = b""
    """The entries of its instructions, in which the addresses of the handlers are still 0."""
    handlers: dict[str, tuple[Form, list[int]]] = field(default_factory=dict)
    """For each handler's symbol, its form and the table's 64-bit words that get its address."""
    entry: int = 0
    warp_bytes: int = 0
    blank_bytes: int = 0
    local_stride: int = 0
    """The address space that each thread needs for local memory."""
    sites: list[Site] = field(default_factory=list)
    shared: list[tuple[str, int, int]] = field(default_factory=list)
    """Each shared variable's name, size and address. The first is all dynamic shared memory."""
    static_shared: int = 0
    shared_span: int = 0
    """The address space that those variables are spread over."""
    counted: list[Counted] = field(default_factory=list)
    logged: list[Logged] = field(default_factory=list)
    marks: list[set[Line]] = field(default_factory=list)
    """The source lines of each basic block, and of each access under a guard."""
    constants: set[float] = field(default_factory=set)
    """The numbers that the kernel compares with."""
    local_bytes: int = 0
    registers: int = 0
    """An estimate of each thread's registers, since only the assembler knows."""
