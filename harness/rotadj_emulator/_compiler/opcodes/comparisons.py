"""Comparing and selecting."""

import operator
from collections.abc import Callable

from rotadj_emulator._compiler.opcodes.bits import LOGIC
from rotadj_emulator._compiler.rounding import encoded
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._compiler.values import Value, joined, where
from rotadj_emulator._ptx.types import PRED

Test = Callable[[Value, Value], Value]

_ORDERED: dict[str, Test] = {"eq": Value.equals, "ne": Value.differs}
_ORDERED |= {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _or_unordered(test: Test) -> Test:
    return lambda a, b: test(a, b) | a.is_unordered(b)


_INTEGER_TESTS = _ORDERED | {name: _ORDERED[plain] for name, plain in _UNSIGNED.items()}
_FLOAT_TESTS = _ORDERED | {f"{name}u": _or_unordered(test) for name, test in _ORDERED.items()}
_FLOAT_TESTS |= {"nan": Value.is_unordered, "num": lambda a, b: ~a.is_unordered(b)}


def _compare(step: Step) -> list[Value]:
    """The outcome of a comparison, or the two outcomes for a packed pair."""
    if step.type.kind != "f":
        return [_INTEGER_TESTS[step.required(*_INTEGER_TESTS)](step.source(1), step.source(2))]
    left, right = (step.numbers(each, step.type, step.has("ftz")) for each in step.operands[1:3])
    return list(map(_FLOAT_TESTS[step.required(*_FLOAT_TESTS)], left, right))


def _combined(step: Step, outcomes: list[Value]) -> list[Value]:
    """Combine the outcomes with a third predicate, if the instruction names a way to."""
    if not (name := step.choice(*LOGIC)):
        return outcomes
    other = step.source(3, PRED)
    return [LOGIC[name](outcome, other) for outcome in outcomes]


@opcode("setp")
def setp(step: Step) -> None:
    """Compare into predicates.

    In `p|q`, `q` gets a pair's second outcome, or else `p`'s opposite.
    """
    outcomes, targets = _compare(step), step.operands[0]
    if not isinstance(targets, list):
        targets = [targets]
    elif len(outcomes) == 1:
        outcomes.append(~outcomes[0])
    for target, outcome in zip(targets, _combined(step, outcomes), strict=False):
        step.write(target, outcome)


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
    is_float, chosen = step.type.kind == "f", step.types[0]
    c = (
        step.numbers(step.operands[3], step.type, step.has("ftz"))[0]
        if is_float
        else step.source(3)
    )
    step.result(where(c >= 0, step.source(1, chosen), step.source(2, chosen)))
