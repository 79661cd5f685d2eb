"""Code that watches the registers of `wgmma`, which are in flight until its wait.

Each such register has a shadow with the time of its product. The assembler removes plain moves,
so a move only passes the shadow on.
"""

from rotadj_emulator._compiler.step import Step
from rotadj_emulator._compiler.values import Value, where
from rotadj_emulator._ptx.body import Body, Instruction, Operand, leaves
from rotadj_emulator._ptx.declarations import Variable
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.state import Actor, Groups, Request

_FINISHED = Actor.PRODUCT // 2 * Groups.dtype.itemsize + offset_of(Groups.dtype, "finished")

NEEDS_A_FENCE, HAS_WAITED, IS_FENCED = range(3)
"""The values of a thread's `register_fence`.

A fence is due before the first product, and after a write to its registers since a wait.
"""


class Flight:
    """The checks on one function's `wgmma` registers."""

    def __init__(self, body: Body) -> None:
        products = [each for each in body.instructions if "mma_async" in each.modifiers]
        self._sums = {leaf for each in products for leaf in leaves(each.operands[0])}
        moves, count = list(filter(_is_a_move, body.instructions)), 0
        while count < (count := len(self._sums)):
            self._sums |= {each.operands[0] for each in moves if each.operands[1] in self._sums}
        self._watched = self._sums | {leaf for each in products for leaf in _registers(each)}
        self._shadows: dict[Operand, Value] = {}

    def follow(self, step: Step) -> None:
        """Add the checks for an instruction that has just been translated."""
        if step.opcode == "wgmma":
            self._follow_product(step)
        elif not self._watched.intersection(step.instruction.leaves):
            return
        elif _is_a_move(step.instruction):
            target, source = step.operands
            self._shadow(step, target).store(self._shadow(step, source).load("i64"))
        else:
            self._check_use(step)

    def _shadow(self, step: Step, register: Operand) -> Value:
        if register not in self._shadows:
            self._shadows[register] = step.code.variable("i64")
        return self._shadows[register]

    def _follow_product(self, step: Step) -> None:
        cell = step.frame.in_thread("register_fence")
        state = cell.load("i64")
        if step.has("fence"):
            cell.store(state.like(IS_FENCED))
        elif step.has("wait_group"):
            cell.store(state.at_most(HAS_WAITED))
        elif step.has("mma_async"):
            with step.code.when(state.equals(NEEDS_A_FENCE)):
                step.frame.runtime("complain", Request.REGISTER_UNFENCED, step.site, 0)
            now = step.frame.machine_field("time")
            for register in _registers(step.instruction):
                self._shadow(step, register).store(now)

    def _check_use(self, step: Step) -> None:
        is_a_store = step.opcode in ("st", "red", "stmatrix")
        written = [] if is_a_store else leaves(step.operands[:1])
        written = [leaf for leaf in written if leaf in self._watched]
        latest = step.code.word(0)
        for leaf in written + [leaf for leaf in step.instruction.leaves if leaf in self._sums]:
            latest = latest.at_least(self._shadow(step, leaf).load("i64"))
        with step.code.when(
            latest > step.frame.in_thread("groups").advanced(_FINISHED).load("i64")
        ):
            step.frame.runtime("complain", Request.REGISTER_IN_FLIGHT, step.site, 0)
        if written:
            state = (cell := step.frame.in_thread("register_fence")).load("i64")
            cell.store(where(state.equals(HAS_WAITED), NEEDS_A_FENCE, state))


def _registers(product: Instruction) -> list[Operand]:
    """The registers of a `wgmma`: its sums, and its A if that is in registers."""
    vectors = leaves([each for each in product.operands[:2] if isinstance(each, list)])
    return [leaf for leaf in vectors if isinstance(leaf, Variable)]


def _is_a_move(instruction: Instruction) -> bool:
    is_whole = not any(isinstance(each, list) for each in instruction.operands)
    return instruction.opcode == "mov" and is_whole
