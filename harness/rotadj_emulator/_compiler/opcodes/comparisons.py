"""Comparing and selecting."""

import operator
from collections.abc import Callable

from rotadj_emulator._compiler.opcodes.bits import LOGIC
from rotadj_emulator._compiler.rounding import encoded
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._llvm import Value, joined, where
from rotadj_emulator._ptx.declarations import PRED

Test = Callable[[Value, Value], Value]

_ORDERED: dict[str, Test] = {"eq": Value.equals, "ne": Value.differs}
_ORDERED |= {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
_UNSIGNED = {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_OF_NANS: dict[str, Test] = {"nan": Value.is_unordered, "num": lambda a, b: ~a.is_unordered(b)}


def _compared(step: Step, index: int) -> list[Value]:
    """An operand's number, or the two of a packed pair."""
    if step.type.kind != "f":
        return [step.source(index)]
    return step.numbers(step.operands[index], step.type, step.has("ftz"))


def _compare(step: Step) -> list[Value]:
    is_float, pairs = step.type.kind == "f", zip(*(_compared(step, n) for n in (1, 2)), strict=True)
    if is_float and (name := step.choice(*(each + "u" for each in _ORDERED))):
        return [_ORDERED[name[:2]](a, b) | a.is_unordered(b) for a, b in pairs]
    tests = _ORDERED | (_OF_NANS if is_float else _UNSIGNED)
    return [tests[step.required(*tests)](a, b) for a, b in pairs]


def _combined(step: Step, outcomes: list[Value]) -> list[Value]:
    """Combine the outcomes with a third predicate, if the instruction names a way to."""
    if not (name := step.choice(*LOGIC)):
        return outcomes
    other = step.source(3, PRED)
    return [LOGIC[name](outcome, other) for outcome in outcomes]


@opcode("setp")
def setp(step: Step) -> None:
    """Compare. In `p|q`, `q` gets a pair's second outcome, or else the opposite of `p`."""
    outcomes = _compare(step)
    step.results(*_combined(step, outcomes if outcomes[1:] else [*outcomes, ~outcomes[0]]))


@opcode("set")
def set_(step: Step) -> None:
    result, outcomes = step.types[0], _combined(step, _compare(step))
    if result.kind == "f":
        one = step.code.constant("double" if result.is_narrow else "float", 1.0)
        truth = encoded(one, result.lane)
    else:
        truth = step.code.constant(f"i{result.bits // len(outcomes)}", -1)
    step.result(joined([where(outcome, truth, 0) for outcome in outcomes]))


@opcode("selp")
def selp(step: Step) -> None:
    step.result(where(step.source(3, PRED), step.source(1), step.source(2)))


@opcode("slct")
def slct(step: Step) -> None:
    c, chosen = _compared(step, 3)[0], step.types[0]
    step.result(where(c >= 0, step.source(1, chosen), step.source(2, chosen)))
