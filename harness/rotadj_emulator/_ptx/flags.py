"""Telling the volatile accesses that signal between threads from those that only carry data.

To the memory model each is an atomic, so a sum made with them would be no race, although it loses
updates. Here a volatile load is an atomic only if a branch depends on it. In shared memory, where
old code counts on warps in lock step, that branch must end a loop.
"""

from collections import defaultdict
from collections.abc import Iterable

from rotadj_emulator._ptx.body import Body, Instruction, Operand, leaves
from rotadj_emulator._ptx.flow import Flow
from rotadj_emulator._ptx.origins import SHARED, Provenance

_LOADS, _ATOMICS = ("ld", "atom"), ("atom", "red")


def volatile_flags(bodies: list[Body], provenance: Provenance) -> set[Instruction]:
    """The volatile loads that poll, and the volatile stores that something might poll."""

    def is_shared(instruction: Instruction) -> bool:
        address = instruction.operands[instruction.opcode in _LOADS]
        space = "shared" if any(m.startswith("shared") for m in instruction.modifiers) else None
        return provenance.of(address, space) == {SHARED}

    every = [each for body in bodies for each in body.instructions]
    volatile = [each for each in every if "volatile" in each.modifiers]
    if not volatile:
        return set()
    polls: set[Instruction] = set()
    for body in bodies:
        exits = [body.instructions[n] for n in Flow(body).loop_exits()]
        spins, decides = _loads_behind(body, exits), _loads_behind(body, body.instructions)
        # The compiler may put a copy of a loop's first load before the loop.
        lines = {each.lines for each in spins if each.lines}
        polls |= {each for each in decides if not is_shared(each) or each.lines in lines} | spins
    strong = [each for each in every if each.opcode in _ATOMICS or _is_strong_load(each)]
    spaces = set(map(is_shared, [*polls, *strong]))
    return polls | {each for each in volatile if each.opcode == "st" and is_shared(each) in spaces}


def _is_strong_load(instruction: Instruction) -> bool:
    return instruction.opcode == "ld" and bool({"relaxed", "acquire"} & {*instruction.modifiers})


def _loads_behind(body: Body, guarded: Iterable[Instruction]) -> set[Instruction]:
    """The volatile loads on which these instructions' guards, or the function's results, depend."""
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
    return {each for each in found if "volatile" in each.modifiers}
