"""Code that counts what each warp executes, although its threads run one after another.

Lanes execute an instruction together if they reach it in the same turn of every loop round it, and
through the same calls. A hash of those is the instruction's context.
"""

from rotadj_emulator._compiler.program import Counted, Program
from rotadj_emulator._compiler.values import Code, Value
from rotadj_emulator._ptx.body import Body
from rotadj_emulator._ptx.flow import Flow
from rotadj_emulator._runtime.state import MIXER


class Counter:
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
        self.number = self._block = 0
        """That of the instruction in hand, among all of the kernel's."""

    def reach(self, position: int) -> bool:
        """Go on to an instruction, and return whether it starts a block, which must be counted."""
        self.number, instruction = len(self._program.counted), self._body.instructions[position]
        self._block = self.number if position in self._starts else self._block
        self._program.counted.append(Counted(instruction.lines, self._block))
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
        return (self.context * MIXER + self.number) * MIXER
