"""Addresses, and passing them through the sanitizer.

A global or generic address is the host's own. Any other is an offset into a window.
"""

from copy import copy
from typing import NamedTuple

from rotadj_emulator._compiler.step import Step
from rotadj_emulator._compiler.values import Value
from rotadj_emulator._ptx.body import Offset, Operand
from rotadj_emulator._ptx.declarations import Variable
from rotadj_emulator._ptx.types import B64, S32
from rotadj_emulator._runtime.state import LOCAL_BYTES, MOST_THREADS, SHARED_WINDOW

SPACES = (
    *("global", "const", "local", "shared", "shared::cta", "shared::cluster"),
    *("param", "param::entry", "param::func"),
)
SCOPES = "cta", "cluster", "gpu", "sys"
CACHE_HINTS = "L1::", "L2::", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak"


class Access(NamedTuple):
    """One access to memory by an instruction, as the sanitizer is told of it."""

    kind: int
    """The bits of the site's `access`, such as `READS`."""
    size: int
    space: str | None
    pointer: Operand = ""
    """The operand that the address comes from, or "" if that is unknown."""
    needed: int = -1
    """A bit for each byte that must have been written before it is read."""


def space_of(step: Step) -> str | None:
    space = step.choice(*SPACES)
    return space and space.partition(":")[0]


def window(step: Step, space: str | None) -> Value:
    """The host's address at which a state space begins."""
    if space == "param":
        return step.frame.machine_field("parameters")
    is_a_window = space in ("shared", "local")
    return step.frame.block_field(f"{space}_window") if is_a_window else step.code.word(0)


def is_in(step: Step, address: Value, space: str) -> Value:
    """Whether a generic address lies in local memory, or in the block's or the cluster's shared."""
    if space == "local":
        return address - window(step, space) < LOCAL_BYTES * MOST_THREADS
    offset = address - window(step, "shared")
    if space != "shared::cluster":
        return offset < SHARED_WINDOW
    offset += step.frame.block_field("rank") * SHARED_WINDOW
    return offset < step.frame.machine_field("cluster_size") * SHARED_WINDOW


def address_of(step: Step, operand: Operand, space: str | None) -> Value:
    """The host's address for an operand in a state space. A variable brings its own space."""
    base = operand.base if isinstance(operand, Offset) else operand
    if isinstance(base, Variable) and base.space != "reg":
        space = base.space
    return step.read(operand, S32 if space == "shared" else B64).resized(64) + window(step, space)


def declared(step: Step, *accesses: Access) -> int:
    """Give each access of an instruction a site, and return the number of the first."""
    unit, numbers = step.frame.unit, []
    for access in accesses:
        number, site = unit.site(copy(step.instruction) if accesses[1:] else step.instruction)
        site.access, site.size, site.needed = access.kind, access.size, access.needed
        site.origins = unit.provenance.of(access.pointer, access.space)
        numbers.append(number)
    return numbers[0]


def count(step: Step, access: Access, address: Value) -> None:
    """Count an access for the profiler, if the kernel is compiled with counters."""
    if (counter := step.frame.counter) and access.space not in ("const", "param"):
        step.frame.runtime("count_access", address, *counter.of_access(access.kind, access.size))


def checked(step: Step, access: Access, address: Value) -> Value:
    """The address that an access is to use, once the sanitizer has seen the host's."""
    number = declared(step, access)
    count(step, access, address)
    return step.frame.runtime("access", number, address, access.size)
