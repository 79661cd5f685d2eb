"""The values that a kernel's sizes may take, and the expressions that make axes of them."""

import ast
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence, Set
from functools import cache
from types import CodeType

import numpy as np

Sizes = dict[str, int]
Size = int | tuple[int, int] | range | Set[int]
Allowed = dict[str, Sequence[int]]
"""Each size's values, from the least to the greatest."""

_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, ast.Constant, ast.USub),
    *(ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.Pow),
)


def allowed(name: str, size: Size) -> Sequence[int]:
    """The values that a declared size may take, from the least to the greatest."""
    values: Sequence[int]
    try:
        if isinstance(size, range):
            values = size if size.step > 0 else size[::-1]
        elif isinstance(size, Set):
            values = tuple(sorted(map(operator.index, size)))
        else:
            low, high = map(operator.index, np.broadcast_to(size, 2))
            values = range(low, high + 1)
    except (TypeError, ValueError):
        values = ()
    if not values or values[0] < 0 or not values[-1]:
        raise ValueError(
            f"size {name!r} must be a number or a range (least, greatest), or else a `range` or a"
            f" set of whole numbers that is not empty, not {size!r}"
        )
    return values


def at_most(values: Sequence[int], size: int) -> int:
    """The greatest value that is not over a size, or else the least."""
    return values[max(bisect_right(values, size) - 1, 0)]


def at_least(values: Sequence[int], size: int) -> int:
    return values[min(bisect_left(values, size), len(values) - 1)]


@cache
def compiled(expression: str) -> CodeType:
    """Compile an arithmetic expression in sizes. The code's `co_names` are the sizes used."""
    try:
        nodes = list(ast.walk(tree := ast.parse(expression, mode="eval")))
    except SyntaxError:
        nodes = []
    numbers = [node.value for node in nodes if isinstance(node, ast.Constant)]
    if (
        not nodes
        or not all(isinstance(node, _ARITHMETIC) for node in nodes)
        or not all(type(number) is int for number in numbers)
    ):
        raise ValueError(
            f"{expression!r} is no expression in sizes and whole numbers, with + - * // % ** and"
            " no spaces"
        )
    return compile(tree, expression, "eval")


def evaluate(expression: str, sizes: Mapping[str, int]) -> int:
    if expression in sizes:  # A name need not be one that Python allows.
        return sizes[expression]
    return int(expression) if expression.isdecimal() else eval(compiled(expression), {}, sizes)


def described(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())
