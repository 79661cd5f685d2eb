"""Which accesses of a kernel signal between threads, and which only carry data.

To the memory model each volatile access is an atomic, so a sum made with them would be no race,
although it loses updates. Here a volatile load is an atomic only if a branch depends on it. In
shared memory, where old code counts on warps in lock step, that branch must end a loop.
"""

from collections import defaultdict
from collections.abc import Iterable

from rotadj_emulator._ptx.body import Body, Instruction, Operand, leaves
from rotadj_emulator._ptx.flow import Flow
from rotadj_emulator._ptx.origins import ANYWHERE, SHARED, Origins, Provenance

_LOADS = "ld", "atom"
_STRONG = {"volatile", "relaxed", "acquire"}


class Flags:
    """The accesses of one kernel that signal between threads."""

    def __init__(self, bodies: list[Body], provenance: Provenance) -> None:
        self._provenance = provenance
        every = [each for body in bodies for each in body.instructions]
        volatile = {each for each in every if "volatile" in each.modifiers}
        strong = {each for each in every if each.opcode == "red" or _is_a_strong_read(each)}
        spins, polls = set[Instruction](), strong - volatile
        for body in (each for each in bodies if not strong.isdisjoint(each.instructions)):
            spins |= _loads_behind(body, [body.instructions[n] for n in Flow(body).loop_exits()])
            # The compiler may put a copy of a loop's first load before the loop.
            lines = {each.lines for each in spins if each.lines}
            decides = _loads_behind(body, body.instructions)
            polls |= {each for each in decides if not self.is_shared(each) or each.lines in lines}
        spaces = set(map(self.is_shared, polls := polls | spins))
        stores = {each for each in volatile if each.opcode == "st"}
        self.volatile = polls | {each for each in stores if self.is_shared(each) in spaces}
        """The accesses for which volatile means atomic: polls, and stores that might be polled."""
        self._awaited = frozenset().union(*map(self._origins, spins))

    def may_end_a_wait(self, write: Instruction) -> bool:
        """Whether a loop might be polling the place of an atomic write."""
        origins = self._origins(write)
        is_unknown = ANYWHERE in origins | self._awaited
        return bool(self._awaited and (is_unknown or origins & self._awaited))

    def is_shared(self, access: Instruction) -> bool:
        return self._origins(access) == {SHARED}

    def _origins(self, access: Instruction) -> Origins:
        space = "shared" if any(each.startswith("shared") for each in access.modifiers) else None
        return self._provenance.of(access.operands[access.opcode in _LOADS], space)


def _is_a_strong_read(instruction: Instruction) -> bool:
    is_marked = not _STRONG.isdisjoint(instruction.modifiers)
    return instruction.opcode == "atom" or (instruction.opcode == "ld" and is_marked)


def _loads_behind(body: Body, guarded: Iterable[Instruction]) -> set[Instruction]:
    """The strong reads on which these instructions' guards, or the function's results, depend."""
    writers: dict[Operand, list[Instruction]] = defaultdict(list)
    pending = [leaf for each in guarded if each.guard for leaf in leaves(each.guard)]
    for each in body.instructions:
        written = leaves(each.operands[:1])
        if each.opcode == "st":  # A value can be followed through a variable, but no pointer.
            written = [leaf for leaf in written if getattr(leaf, "space", "reg") != "reg"]
            pending += written * ("param" in each.modifiers)
        for leaf in written:
            writers[leaf].append(each)
    found = set()
    while pending:
        for each in writers.pop(pending.pop(), ()):
            sources = leaves(each.operands[1:])
            if each.opcode in _LOADS:
                found.add(each)
                sources = [leaf for leaf in sources if getattr(leaf, "space", "") == "shared"]
            pending += sources
    return set(filter(_is_a_strong_read, found))
