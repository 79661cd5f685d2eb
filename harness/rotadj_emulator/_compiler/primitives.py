"""Python's operators and built-in functions, as LLVM code for the runtime's numbers and rows."""

import ast
import operator
from collections.abc import Callable
from functools import partial, reduce

from rotadj_emulator._llvm import Operator, Value, where
from rotadj_emulator._runtime.lanes import matched


def plain(value: Value) -> Value:
    """A result as the language has it: one integer is a signed word, and a truth is a mask."""
    if value.type == "i1":
        value = value.as_mask()
    if value.lanes == 1 and not value.is_float:
        value = value.with_sign(False).resized(64)
    return value.with_sign(True)


def _quotient(a: Value, b: Value) -> Value:
    if b.name.isdigit() and int(b.name).bit_count() == 1:  # A constant power of two.
        return a >> int(b.name).bit_length() - 1
    rest = a % b
    return a / b - where(rest.differs(0) & (rest ^ b < 0), a.like(1), 0)


_FOR_ANY: dict[type, Operator] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: Value.equals, ast.NotEq: lambda a, b: ~a.equals(b),
}  # fmt: skip
_FOR_INTEGERS: dict[type, Operator] = {
    ast.FloorDiv: _quotient, ast.Mod: lambda a, b: a - _quotient(a, b) * b,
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


def _extreme(pick: Operator, reduction: str, first: Value, *others: Value) -> Value:
    """The extreme of several values, or of the lanes of one."""
    if not others:
        return first.reduced(reduction).resized(64)
    return reduce(lambda a, b: pick(*matched(a, b)), others, first)


FUNCTIONS: dict[object, Callable[..., Value]] = {
    min: partial(_extreme, Value.at_most, "smin"),
    max: partial(_extreme, Value.at_least, "smax"),
    abs: abs,
}
