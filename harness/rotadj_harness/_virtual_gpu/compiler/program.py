"""What the compiler tells a launch about a kernel."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rotadj_harness._virtual_gpu.ptx.body import Line
from rotadj_harness._virtual_gpu.ptx.origins import Origins

ENTRY = "kernel"
"""The kernel's symbol in the native code."""


@dataclass
class Site:
    """An instruction that the runtime may have to name. See `state.SITE`."""

    instruction: str
    lines: tuple[Line, ...]
    access: int = 0
    size: int = 0
    needed: int = -1
    origins: Origins = frozenset()
    bit: int = 0
    beyond: int = 0


class SharedVariable(NamedTuple):
    name: str
    size: int


class Counted(NamedTuple):
    """An instruction of a kernel that is compiled with counters."""

    lines: tuple[Line, ...]
    block: int
    """The number of the first instruction of its straight run, which is counted for all."""


@dataclass
class Program:
    sites: list[Site] = field(default_factory=list)
    shared: list[SharedVariable] = field(default_factory=lambda: [SharedVariable("dynamic", 0)])
    """One for each slot. The first stands for all dynamic shared memory."""
    counted: list[Counted] = field(default_factory=list)
    object_code: bytes = b""
