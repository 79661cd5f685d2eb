"""A compiler for the little of Python that the runtime is written in.

Numba would take ten times as long, and every new machine would wait for it. Here a value is a
64-bit integer, a double, or a `Record` in place. Integers wrap, and `//` and `%` are
for those that are not negative. A name that is no local variable is a constant.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Iterable
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rotadj_emulator._compiler.values import Code, Value, where
from rotadj_emulator._runtime import pointers
from rotadj_emulator._runtime.records import Record

_OPERATORS: dict[type, Callable[[Value, Value], Value]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.FloorDiv: operator.truediv, ast.Mod: operator.mod,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: Value.equals, ast.NotEq: Value.differs,
}  # fmt: skip

_CONVERSIONS: dict[object, Callable[[Value], Value]] = {
    pointers.address_of: lambda word: word,
    pointers.bits_of: Value.as_bits,
    pointers.double_of: Value.as_float,
    float: lambda word: word.to_float("double"),
    int: lambda number: number.convert("fptosi", "i64"),
}


class _Place(NamedTuple):
    """A record, an array or a number in memory."""

    address: Value
    dtype: np.dtype


def lower(entries: Iterable[Callable[..., object]], symbol: Callable[[str], str]) -> str:
    """An LLVM module that exports these functions, with all that they call."""
    functions, definitions = list(entries), []
    exported = len(functions)
    for number, function in enumerate(functions):  # The list grows as calls are found.
        body = _Body(function, functions, symbol)
        linkage = "" if number < exported else "internal"
        inlining = "noinline" if getattr(function, "is_rare", False) else ""
        inlining = inlining or "alwaysinline" * (number >= exported)
        result = _type_of(function.__annotations__["return"])
        head = f"{result} @{symbol(function.__name__)}({body.parameters}) nounwind {inlining}"
        definitions.append(
            f"define {linkage} {head} {{\n{body.code}\nret {result} zeroinitializer\n}}"
        )
    return "\n".join(definitions)


@cache
def _definitions_in(file: str) -> dict[str, ast.FunctionDef]:
    nodes = ast.parse(Path(file).read_bytes()).body
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}


def _record_of(annotation: object) -> np.dtype | None:
    return getattr(annotation, "dtype", None)


def _type_of(annotation: object) -> str:
    return "double" if annotation is float else "i64"


class _Body:
    """The LLVM code of one Python function. Each function that it calls is added to `functions`."""

    def __init__(
        self,
        function: Callable[..., object],
        functions: list[Callable[..., object]],
        symbol: Callable[[str], str],
    ) -> None:
        self._function, self._functions, self._symbol = function, functions, symbol
        self.code = Code({})
        self._variables: dict[str, tuple[Value, str, np.dtype | None]] = {}
        self._exits: list[str] = []
        names = inspect.signature(function).parameters
        self.parameters = ", ".join(
            f"{_type_of(p.annotation)} %{name}" for name, p in names.items()
        )
        for name, parameter in names.items():
            word = Value(self.code, _type_of(parameter.annotation), f"%{name}", True)
            self._bind(name, self._viewed(word, _record_of(parameter.annotation)))
        self._run(_definitions_in(function.__code__.co_filename)[function.__name__].body)

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._execute(statement)

    def _execute(self, statement: ast.stmt) -> None:
        code = self.code
        match statement:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(call):
                self._value(call)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(sources)):
                for target, value in zip(targets, list(map(self._value, sources)), strict=True):
                    self._assign(target, value)
            case ast.Assign([target], source):
                self._assign(target, self._value(source))
            case ast.AugAssign(target, operation, source):
                self._assign(target, self._value(ast.BinOp(target, operation, source)))
            case ast.Return(result):
                code.leave(f"ret {self._number(result) if result else code.word(0)}")
            case ast.If(test, body, otherwise):
                holds = self._truth(test)
                with code.when(holds):
                    self._run(body)
                if otherwise:
                    with code.when(~holds):
                        self._run(otherwise)
            case ast.While(test, body, []):
                self._loop(lambda: self._truth(test), body)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), limits), body, []):
                self._count(name, list(map(self._number, limits)), body)
            case ast.Break():
                code.leave(f"br label %{self._exits[-1]}")
            case _:
                raise SyntaxError(f"the runtime cannot use `{ast.unparse(statement)}`")

    def _loop(self, goes_on: Callable[[], Value], body: list[ast.stmt]) -> None:
        head = self.code.new_name()
        self._exits.append(self.code.new_name())
        self.code.place(head)
        with self.code.when(goes_on()):
            self._run(body)
            self.code.leave(f"br label %{head}")
        self.code.place(self._exits.pop())

    def _count(self, name: str, limits: list[Value], body: list[ast.stmt]) -> None:
        """Emit a loop over a `range`, whose step is positive."""
        zero, counter = self.code.word(0), self.code.variable("i64")
        start, stop, step = [*[zero] * (len(limits) == 1), *limits, zero.like(1)][:3]
        counter.store(start)

        def advance() -> Value:
            index = counter.load("i64").with_sign(True)
            self._bind(name, index)
            counter.store(index + step)
            return index < stop

        self._loop(advance, body)

    def _bind(self, name: str, value: Value | _Place) -> None:
        word, record = value if isinstance(value, _Place) else (value, None)
        if name not in self._variables:
            self._variables[name] = self.code.variable(word.type), word.type, record
        cell, *type = self._variables[name]
        if type != [word.type, record]:
            raise TypeError(f"`{name}` changes its type in {self._function.__name__}")
        cell.store(word)

    def _assign(self, target: ast.expr, value: Value | _Place) -> None:
        if isinstance(target, ast.Name):
            return self._bind(target.id, value)
        address, dtype = self._place(target)
        assert isinstance(value, Value)
        return address.store(value if dtype.kind == "f" else value.resized(8 * dtype.itemsize))

    def _place(self, node: ast.expr) -> _Place:
        assert isinstance(node, ast.Attribute | ast.Subscript)
        address, dtype = whole = self._value(node.value)  # type: ignore[misc]
        assert isinstance(whole, _Place)
        if isinstance(node, ast.Subscript):
            return _Place(address + self._number(node.slice) * dtype.base.itemsize, dtype.base)
        inner, offset = (dtype.fields or {})[node.attr][:2]
        return _Place(address + offset, inner)

    @staticmethod
    def _viewed(word: Value, record: np.dtype | None) -> Value | _Place:
        return word if record is None else _Place(word, record)

    def _number(self, node: ast.expr) -> Value:
        """Evaluate an expression to a number. A record stands for its address."""
        value = self._value(node)
        return value.address if isinstance(value, _Place) else value

    def _truth(self, node: ast.expr) -> Value:
        return self._number(node).differs(0)

    @staticmethod
    def _widened(value: Value) -> Value:
        return value if value.is_float else value.with_sign(False).resized(64).with_sign(True)

    def _constant(self, node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "", "eval"), self._function.__globals__)

    def _value(self, node: ast.expr) -> Value | _Place:
        match node:
            case ast.Name(name) if name in self._variables:
                cell, kind, record = self._variables[name]
                return self._viewed(cell.load(kind).with_sign(True), record)
            case ast.Attribute(ast.Name(name)) | ast.Name(name) if name not in self._variables:
                return self._value(ast.Constant(self._constant(node)))
            case ast.BinOp(_, ast.Pow()):
                return self._value(ast.Constant(self._constant(node)))
            case ast.Constant(int(number) | float(number)):
                kind = "double" if isinstance(number, float) else "i64"
                return self.code.constant(kind, number).with_sign(True)
            case ast.Attribute() | ast.Subscript():
                address, dtype = place = self._place(node)
                if dtype.kind == "V":
                    return place
                kind = "double" if dtype.kind == "f" else f"i{8 * dtype.itemsize}"
                return self._widened(address.load(kind))
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                operands = self._number(left), self._number(right)
                return self._widened(_OPERATORS[type(operation)](*operands))
            case ast.Compare(left, operations, [*others]):
                links = zip([left, *others], operations, others, strict=False)
                pairs: list[ast.expr] = [ast.Compare(a, [op], [b]) for a, op, b in links]
                return self._value(ast.BoolOp(ast.And(), pairs))
            case ast.UnaryOp(ast.Not(), operand):
                return self._widened(~self._truth(operand))
            case ast.UnaryOp(ast.USub() | ast.Invert() as operation, operand):
                value = self._number(operand)
                return -value if isinstance(operation, ast.USub) else ~value
            case ast.BoolOp(operation, [first, *others]):
                return reduce(
                    lambda value, other: self._unless(
                        value.equals(0) if isinstance(operation, ast.And) else value.differs(0),
                        value,
                        other,
                    ),
                    others,
                    self._number(first),
                )
            case ast.IfExp(test, yes, no):
                holds = self._truth(test)
                return self._unless(holds, self._unless(~holds, self.code.word(0), yes), no)
            case ast.Call(callee, arguments, []):
                return self._call(self._constant(callee), list(map(self._number, arguments)))
        raise SyntaxError(f"the runtime cannot use `{ast.unparse(node)}`")

    def _unless(self, is_settled: Value, value: Value, other: ast.expr) -> Value:
        """Give `value` if `is_settled`, and else evaluate the other expression."""
        cell = self.code.variable("i64")
        cell.store(value)
        with self.code.when(~is_settled):
            cell.store(self._number(other))
        return cell.load("i64").with_sign(True)

    def _call(self, function: Callable[..., object], words: list[Value]) -> Value | _Place:
        if function in (min, max):
            return where((words[0] < words[1]) ^ (function is max), *words)
        record: type = getattr(function, "__self__", object)
        if issubclass(record, Record):
            index = words[1] * record.dtype.itemsize if words[1:] else 0
            return _Place(words[0] + index, record.dtype)
        if function in _CONVERSIONS:
            return _CONVERSIONS[function](words[0]).with_sign(True)
        if function is pointers.call:
            callee, words = words[0].pointer().name, words[1:]
        else:
            callee = f"@{self._symbol(function.__name__)}"
            self._functions += [function] * (function not in self._functions)
        kind = _type_of(returns := function.__annotations__["return"])
        result = self.code.emit(kind, f"call {kind} {callee}({', '.join(map(str, words))})", True)
        return self._viewed(result, _record_of(returns))
