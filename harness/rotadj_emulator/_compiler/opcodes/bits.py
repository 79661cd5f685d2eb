"""Logic, shifts and bit fields."""

import operator
from collections.abc import Callable
from functools import reduce

from rotadj_emulator._compiler.step import INTEGERS, Step, opcode
from rotadj_emulator._llvm import Value, joined, where
from rotadj_emulator._ptx.declarations import PRED, S32, U32

LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **LOGIC,
    "not": operator.invert,
    "cnot": lambda x: x.equals(0),
    "popc": lambda x: x.intrinsic("ctpop"),
    "brev": lambda x: x.intrinsic("bitreverse"),
    "clz": lambda x: x.intrinsic("ctlz"),
}

_PERMUTATIONS = {
    # For each value of the selector's low two bits, the selector of the general form.
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@opcode("and or xor not", "bp")
@opcode("cnot popc brev clz", "b")
def logic(step: Step) -> None:
    step.result(_FUNCTIONS[step.opcode](*step.sources(2 if step.opcode in LOGIC else 1)))


@opcode("lop3", "b")
def lop3(step: Step) -> None:
    """Apply a truth table. In `d|p`, `p` combines whether `d` is nonzero with a last predicate."""
    combination = step.choice("and", "or")
    inputs, table = step.sources(5 if combination else 4)[:3], step.number(4)
    total = inputs[0].like(0)
    for row in range(8):
        if table >> row & 1:
            factors = (x if row >> 2 - n & 1 else ~x for n, x in enumerate(inputs))
            total |= reduce(operator.and_, factors)
    flags = [LOGIC[combination](total.differs(0), step.source(5, PRED))] if combination else []
    step.results(total, *flags)


def _shifted(x: Value, count: Value, left: bool) -> Value:
    """Shift as PTX does: a count past the width shifts all out, which LLVM leaves undefined."""
    amount = count.at_most(x.bits - 1).resized(x.bits)
    moved = x << amount if left else x >> amount
    return moved if x.signed and not left else where(count < x.bits, moved, 0)


def _low_mask(model: Value, count: Value) -> Value:
    return ~_shifted(model.with_sign(False).like(-1), count, left=True)


@opcode("shl shr", INTEGERS)
def shift(step: Step) -> None:
    step.result(_shifted(step.source(1), step.source(2, U32), step.opcode == "shl"))


def _count(step: Step, operand: int) -> Value:
    count = step.source(operand, U32)
    return count & 31 if step.required("wrap", "clamp") == "wrap" else count.at_most(32)


@opcode("shf", "b")
def funnel_shift(step: Step) -> None:
    pair, count = joined(step.sources(3)[:2]), _count(step, 3).resized(64)
    step.result(pair << count >> 32 if step.required("l", "r") == "l" else pair >> count)


@opcode("bfind", "us")
def bfind(step: Step) -> None:
    x = step.source(1)
    x = where(x < 0, ~x, x)
    zeros = x.intrinsic("ctlz")
    step.result(where(x.equals(0), -1, zeros if step.has("shiftamt") else x.bits - 1 - zeros))


@opcode("fns", "b")
def find_nth_set(step: Step) -> None:
    """Find the nth set bit from a base: upwards, or downwards if n is negative."""
    mask, base, offset = step.source(1), step.source(2) & 31, step.source(3, S32)
    is_down = offset < 0
    ahead = where(is_down, mask.intrinsic("bitreverse") >> 31 - base, mask >> base)
    ahead = where(offset.equals(0), ahead & 1, ahead)
    wanted, distance = abs(offset).with_sign(False).at_least(1), mask.like(0)
    for stride in (16, 8, 4, 2, 1):  # Bisect for the longest run that holds too few set bits.
        passed = (ahead & _low_mask(mask, distance + stride)).intrinsic("ctpop")
        distance = where(passed < wanted, distance + stride, distance)
    position = where(is_down, base - distance, base + distance)
    step.result(where(ahead.intrinsic("ctpop") < wanted, -1, position))


def _extended(x: Value, length: Value) -> Value:
    """The low `length` bits, extended by the highest of them if `x` is signed."""
    mask = _low_mask(x, length)
    if not x.signed:
        return x & mask
    is_negative = _shifted(x, length - 1, left=False).resized(1) & length.differs(0)
    return where(is_negative, x | ~mask, x & mask)


def _field(step: Step, first: int) -> list[Value]:
    """A bit field's position and length. Against the manual, 64-bit forms use all of their bits."""
    return [step.source(first + n, U32) & (0xFF if step.type.bits == 32 else -1) for n in (0, 1)]


@opcode("bfe", "us")
def bfe(step: Step) -> None:
    position, length = _field(step, 2)
    step.result(_extended(_shifted(step.source(1), position, left=False), length))


@opcode("szext", "us")
def szext(step: Step) -> None:
    step.result(_extended(step.source(1), _count(step, 2)))


@opcode("bfi", "b")
def bfi(step: Step) -> None:
    field, base = step.source(1), step.source(2)
    position, length = _field(step, 3)
    mask = _shifted(_low_mask(base, length), position, left=True)
    step.result(base & ~mask | _shifted(field, position, left=True) & mask)


@opcode("bmsk", "b")
def bmsk(step: Step) -> None:
    position, length = _count(step, 1), _count(step, 2)
    step.result(_shifted(_low_mask(position, length), position, left=True))


@opcode("prmt", "b")
def prmt(step: Step) -> None:
    a, b, selector = step.sources(3)
    if mode := step.choice(*_PERMUTATIONS):
        table = sum(each << 16 * n for n, each in enumerate(_PERMUTATIONS[mode]))
        selector = step.code.word(table) >> (selector & 3).resized(64) * 16
    pair, picked = joined([a, b]), []
    for nibble in selector.resized(16).split(4):
        byte = (pair >> (nibble & 7).resized(64) * 8).resized(8)
        picked.append(where(nibble >= 8, byte.with_sign(True) >> 7, byte))
    step.result(joined(picked))
