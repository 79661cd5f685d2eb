"""Python's operators and built-in functions, as LLVM code for the runtime's numbers and rows."""

import ast
import operator
from collections.abc import Callable
from functools import partial, reduce

from rotadj_emulator._llvm import Value, where
from rotadj_emulator._runtime.lanes import matched


def plain(value: Value) -> Value:
    """A result as the language has it: one integer is a signed word, and a truth is a mask."""
    if value.type == "i1":
        value = value.as_mask()
    if value.lanes == 1 and not value.is_float:
        value = value.with_sign(False).resized(64)
    return value.with_sign(True)


def _exponent(divisor: Value) -> int | None:
    """The exponent of a divisor that is a constant power of two."""
    is_a_power = divisor.name.isdigit() and int(divisor.name).bit_count() == 1
    return int(divisor.name).bit_length() - 1 if is_a_power else None


def _remainder(a: Value, b: Value) -> Value:
    if _exponent(b) is not None:
        return a & b - 1
    rest = a % b
    return where(rest.differs(0) & (rest ^ b < 0), rest + b, rest)


def _quotient(a: Value, b: Value) -> Value:
    if (exponent := _exponent(b)) is not None:
        return a >> exponent
    rest = a % b
    return a / b - where(rest.differs(0) & (rest ^ b < 0), a.like(1), 0)


Binary = Callable[[Value, Value], Value]

_FOR_ANY: dict[type, Binary] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: Value.equals, ast.NotEq: lambda a, b: ~a.equals(b),
}  # fmt: skip
_FOR_INTEGERS: dict[type, Binary] = {
    ast.FloorDiv: _quotient, ast.Mod: _remainder,
    ast.LShift: lambda a, b: where(b.with_sign(False) < a.bits, a << b, 0),
    ast.RShift: lambda a, b: a >> b.with_sign(False).at_most(a.bits - 1),
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor, **_FOR_ANY,
}  # fmt: skip


def operate(operation: ast.AST, a: Value, b: Value) -> Value:
    """Apply one of Python's binary operators or comparisons."""
    a, b = matched(a, b)
    if not (function := (_FOR_ANY if a.is_float else _FOR_INTEGERS).get(type(operation))):
        raise TypeError(f"{type(operation).__name__} is not defined for {a.type}")
    return plain(function(a, b))


def _extreme(pick: Binary, reduction: str, first: Value, *others: Value) -> Value:
    """The extreme of several values, or of the lanes of one."""
    if not others:
        return first.reduced(reduction).resized(64)
    return reduce(lambda a, b: pick(*matched(a, b)), others, first)


FUNCTIONS: dict[object, Callable[..., Value]] = {
    min: partial(_extreme, Value.at_most, "smin"),
    max: partial(_extreme, Value.at_least, "smax"),
    abs: abs,
}
