"""Watching the registers of `wgmma`, which are in flight until its wait.

Each such register has a shadow with the time of its product. The assembler removes plain moves,
so a move only passes the shadow on. A lane also needs a fence before its first product, and after
a write to those registers since a wait. `opcodes/matrices.py` has the checks that are added here.
"""

from collections import defaultdict

from rotadj_emulator._ptx.body import Body, Instruction, Operand, leaves, made
from rotadj_emulator._ptx.declarations import B64, Variable, register
from rotadj_emulator._ptx.flow import closure, grouped


class Flight:
    """The checks on one function's `wgmma` registers."""

    def __init__(self, body: Body) -> None:
        products = [each for each in body.instructions if "mma_async" in each.modifiers]
        moves = filter(_is_a_move, body.instructions if products else ())
        copies = grouped((each.operands[1], each.operands[0]) for each in moves)
        self._sums = closure(leaves([each.operands[0] for each in products]), copies.__getitem__)
        self._watched = self._sums | {leaf for each in products for leaf in _registers(each)}
        self._shadows: dict[Operand, Variable] = defaultdict(lambda: register(B64))

    def checks_after(self, each: Instruction) -> list[Instruction]:
        if each.opcode == "wgmma":
            return self._after_a_product(each)
        if not self._watched or self._watched.isdisjoint(each.leaves):
            return []
        if _is_a_move(each):
            return [made("mov.b64", *map(self._shadows.__getitem__, each.operands), like=each)]
        written = [] if each.opcode in ("st", "red", "stmatrix") else leaves(each.operands[:1])
        written = [leaf for leaf in written if leaf in self._watched]
        used = dict.fromkeys(written + [leaf for leaf in each.leaves if leaf in self._sums])
        shadows = map(self._shadows.__getitem__, used)
        return [made("$in_flight" + ".writes" * bool(written), *shadows, like=each)] * bool(used)

    def _after_a_product(self, each: Instruction) -> list[Instruction]:
        if "mma_async" not in each.modifiers:
            actions = (action for action in ("fence", "wait_group") if action in each.modifiers)
            return [made(f"$register_fence.{action}", like=each) for action in actions]
        first, *others = (self._shadows[leaf] for leaf in _registers(each))
        moves = (made("mov.b64", shadow, first, like=each) for shadow in others)
        return [made("$take_off", first, like=each), *moves]


def _registers(product: Instruction) -> list[Operand]:
    """The registers of a `wgmma`: its sums, and its A if that is in registers."""
    vectors = leaves([each for each in product.operands[:2] if isinstance(each, list)])
    return [leaf for leaf in vectors if isinstance(leaf, Variable)]


def _is_a_move(instruction: Instruction) -> bool:
    is_whole = not any(isinstance(each, list) for each in instruction.operands)
    return instruction.opcode == "mov" and is_whole
