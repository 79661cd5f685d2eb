"""Code that counts what each warp executes, although its threads run one after another.

Lanes execute an instruction together if they reach it in the same turn of every loop round it, and
through the same calls. A hash of those is the instruction's context.
"""

from itertools import accumulate

from rotadj_emulator._compiler.program import Counted, Program
from rotadj_emulator._compiler.values import Code, Value
from rotadj_emulator._ptx.body import Body
from rotadj_emulator._ptx.declarations import Variable
from rotadj_emulator._ptx.flow import Flow
from rotadj_emulator._runtime.state import ATOMIC, MIXER, WRITES


class Counter:
    """The profiler's part in translating one function: each instruction's number and context."""

    def __init__(self, body: Body, code: Code, program: Program, called_in: Value) -> None:
        flow = Flow(body)
        self._body, self._program, self._starts, self._loops = (
            body,
            program,
            flow.block_starts(),
            flow.loops(),
        )
        self._turns = {head: code.variable("i64") for head in self._loops}
        self._called_in = self.context = called_in
        self._live_words = live_words(body)
        self._skips_l1, self._accessed_bytes = False, 0
        self.number = self._block = 0
        """The number of the instruction in hand, among all of the kernel's."""

    def reach(self, position: int) -> bool:
        """Go on to an instruction, and return whether it starts a block, which must be counted."""
        self.number, instruction = len(self._program.counted), self._body.instructions[position]
        self._block = self.number if position in self._starts else self._block
        about = instruction.name, bool(instruction.guard), self._live_words[position]
        self._program.counted.append(Counted(instruction.lines, self._block, *about))
        self._skips_l1, self._accessed_bytes = bool({"cg", "cv"} & {*instruction.modifiers}), 0
        if position not in self._starts:
            return False
        if inside := self._loops.get(position):
            self._turns[position].store(self._turns[position].load("i64") + 1)
            for head in (inside & self._loops.keys()) - {position}:
                self._turns[head].store(self._called_in.like(0))
        self.context = self._called_in
        for head, body in self._loops.items():
            if position in body:
                self.context = (self.context + self._turns[head].load("i64")) * MIXER
        return True

    def of_a_call(self) -> Value:
        """The context that the call in hand passes to its callee."""
        return (self.context * MIXER + self.number) * MIXER

    def of_access(self, kind: int, size: int) -> tuple[int, Value, int, int]:
        """The arguments of `count_access`. Each matrix of an `ldmatrix` is a request of its own."""
        request, self._accessed_bytes = self._accessed_bytes // 4, self._accessed_bytes + size
        skips_l1 = self._skips_l1 or bool(kind & (WRITES | ATOMIC))
        return self.number, self.context + request, size, int(skips_l1)


def live_words(body: Body) -> list[int]:
    """How many 32-bit registers are live at each position, from first mention to last."""
    spans: dict[Variable, list[int]] = {}
    for position, instruction in enumerate(body.instructions):
        for leaf in instruction.leaves:
            if isinstance(leaf, Variable) and leaf.space == "reg":
                spans.setdefault(leaf, [position, position])[1] = position
    changes = [0] * (len(body.instructions) + 1)
    for register, (first, last) in spans.items():
        changes[first] += (words := (register.type.bits + 16) // 32)
        changes[last + 1] -= words
    return list(accumulate(changes))
