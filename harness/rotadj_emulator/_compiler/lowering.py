"""A compiler for the little of Python that the runtime is written in.

Numba would take ten times as long, and every new machine would wait for it. Here a value is a
64-bit integer, a double, a row of lanes, or a `Record` in place. Integers wrap, and all else means
what it does in Python or is refused. A name that is no local variable is a constant. A function is
compiled once for each set of its arguments' types, so it may serve rows of several kinds. A loop
over a constant tuple is written out. A chain of comparisons is evaluated to its end, and the target
of an augmented assignment twice, so neither may have a side effect.
"""

import ast
import inspect
from collections.abc import Callable, Iterable
from functools import cache, reduce
from itertools import count
from operator import and_
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from rotadj_emulator._compiler.primitives import FUNCTIONS, operate, plain
from rotadj_emulator._llvm import Code, Module, Value, vector_of, where
from rotadj_emulator._runtime import rows
from rotadj_emulator._runtime.pointers import CORE, symbol_of
from rotadj_emulator._runtime.records import DTYPES, Record, offset_of
from rotadj_emulator._runtime.rows import BITS64, Kind

Function = Callable[..., object]
Constant = tuple[Any, ...]
"""An argument that is known when the runtime is compiled: a `Kind`, or an order of lanes."""
_serials = count()

_LOOPS = {
    "sum": "{total} = 0\nfor {name} in {items}: {total} += {term}",
    "any": "{total} = 0\nfor {name} in {items}:\n if {term}:\n  {total} = 1\n  break",
    "all": "{total} = 1\nfor {name} in {items}:\n if not ({term}):\n  {total} = 0\n  break",
}
"""The functions that take a generator, as the loops that they stand for."""


class _Place(Value):
    """A record, an array or a number in memory. As a value, it stands for its address."""

    def __init__(self, address: Value, dtype: np.dtype) -> None:
        super().__init__(address.code, address.type, address.name, signed=True)
        self.dtype, self.kind = dtype, Kind(f"i{8 * dtype.itemsize}")

    def read(self) -> Value:
        """The number that lies here, the record that it points to, or else the place itself."""
        if self.dtype.kind == "V":
            return self
        word, pointer = plain(self.load(*self.kind)), self.dtype.metadata
        return _Place(word, DTYPES[pointer["target"]]) if pointer else word


class _Known(NamedTuple):
    constant: Constant


Kinds = tuple[Kind | _Known, ...]


def lower(functions: Iterable[Function]) -> str:
    """An LLVM module that exports these functions, with all that they call outside the `CORE`."""
    module: Module = {}
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        _Instance(module, function, tuple(_kind_of(each.annotation) for each in parameters))
    return "\n".join(module.values())


@cache
def _definitions_in(file: str) -> dict[str, ast.FunctionDef]:
    nodes = ast.parse(Path(file).read_bytes()).body
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}


def _viewed(word: Value, model: object) -> Value:
    """A word as the record that an annotation names, or that another value is, if any."""
    record = getattr((get_args(model) or [model])[0], "dtype", None)
    return word.with_sign(True) if record is None else _Place(word, record)


def _truth(value: Value) -> Value:
    if value.lanes > 1:
        raise TypeError("a row is neither true nor false")
    return ~value.equals(0)


def _kind_of(annotation: object) -> Kind:
    return Kind("double") if annotation is float else BITS64


@cache
def _internal(function: Function, kinds: Kinds) -> "_Instance":
    """A function in a module of its own, which each caller's module takes in."""
    return _Instance({}, function, kinds, f".{next(_serials)}")


class _Instance:
    """The LLVM code of one Python function. With a `suffix` to its name, it is not exported."""

    def __init__(self, module: Module, function: Function, kinds: Kinds, suffix: str = "") -> None:
        self._function, self.code, self.name = function, Code(module), symbol_of(function) + suffix
        returns = function.__annotations__["return"]
        self.result = None if returns in (rows.Row, rows.Floats) else _kind_of(returns)
        """The kind of the result. That of a row is found at the first `return`."""
        self._variables: dict[str, tuple[Value, Value]] = {}
        """The cell of each variable, and its first value, whose type it keeps."""
        self._constants: dict[str, object] = {}
        parameters = inspect.signature(function).parameters.values()
        for each, kind in zip(parameters, kinds, strict=True):
            if isinstance(kind, _Known):
                self._constants[each.name] = kind.constant
            else:
                self._bind(each.name, _viewed(self.code.parameter(*kind), each.annotation))
        self._run(_definitions_in(function.__code__.co_filename)[function.__name__].body)
        result, linkage = vector_of(*self.result or BITS64), "internal" * bool(suffix)
        inlining = "noinline" if hasattr(function, "is_called") else "alwaysinline"
        self.code.define(self.name, result, linkage, inlining)

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            try:
                self._execute(statement)
            except TypeError as error:
                place = f"{self._function.__name__}, line {statement.lineno}"
                raise SyntaxError(f"the runtime cannot use {place}: {error}") from None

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
            case ast.Assign(targets, source):
                value = self._value(source)
                for target in targets:
                    self._assign(target, value)
            case ast.AugAssign(target, operation, source):
                self._assign(target, self._value(ast.BinOp(target, operation, source)))
            case ast.Return(result):
                self._return(self._value(result) if result else code.word(0))
            case ast.If(test, body, otherwise) if self._is_constant(test):
                self._run(body if self._constant(test) else otherwise)
            case ast.If(test, body, otherwise):
                with code.when(_truth(self._value(test))) as begin_otherwise:
                    self._run(body)
                    begin_otherwise()
                    self._run(otherwise)
            case ast.While(test, body, []):
                with code.loop(lambda: _truth(self._value(test))):
                    self._run(body)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), limits, []), body, []):
                self._count(name, list(map(self._value, limits)), body)
            case ast.For(ast.Name(name), ast.Call(ast.Name("lanes_in"), [mask]), body, []):
                with code.each_bit(self._value(mask)) as lane:
                    self._bind(name, lane)
                    self._run(body)
            case ast.For(ast.Name(name), items, body, []) if self._is_constant(items):
                if name in self._variables:
                    raise TypeError(f"`{name}` is a variable already")
                with code.loop(lambda: code.constant("i1", 1)):
                    for item in self._constant(items):
                        self._constants[name] = item
                        self._run(body)
                    self._execute(ast.Break())
            case ast.Break():
                code.leave(f"br label %{code.exits[-1]}")
            case _:
                raise SyntaxError(f"the runtime cannot use `{ast.unparse(statement)}`")

    def _return(self, value: Value) -> None:
        self.result = self.result or Kind.of(value)
        if self.result != Kind.of(value):
            raise TypeError(f"it returns {value.whole_type} for {vector_of(*self.result)}")
        self.code.leave(f"ret {value}")

    def _count(self, name: str, limits: list[Value], body: list[ast.stmt]) -> None:
        """Emit a loop over a `range`."""
        zero, counter = plain(self.code.word(0)), self.code.variable("i64")
        start, stop, step = [*[zero] * (len(limits) == 1), *limits, zero.like(1)][:3]
        counter.store(start)

        def goes_on() -> Value:
            index = plain(counter.load("i64"))
            return where(step < 0, index > stop, index < stop)

        with self.code.loop(goes_on):
            self._bind(name, index := plain(counter.load("i64")))
            counter.store(index + step)
            self._run(body)

    def _reduce(self, how: str, term: ast.expr, loop: ast.comprehension) -> Value:
        """Evaluate one of the `_LOOPS`. Its variable ends with it, and may hide no other."""
        outer, total = self._variables.copy(), f"total{next(_serials)}"
        name, items = ast.unparse(loop.target), ast.unparse(loop.iter)
        if name in outer or loop.ifs:
            raise TypeError("a generator has a filter, or hides a variable")
        text = _LOOPS[how].format(total=total, name=name, items=items, term=ast.unparse(term))
        self._run(ast.parse(text).body)
        result, self._variables = self._value(ast.Name(total)), outer
        return result

    def _bind(self, name: str, value: Value) -> None:
        if name not in self._variables:
            self._variables[name] = self.code.variable(value.whole_type), value
        cell, first = self._variables[name]
        if len({(each.whole_type, getattr(each, "dtype", None)) for each in (first, value)}) > 1:
            raise TypeError(f"`{name}` changes its type")
        cell.store(value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            return self._bind(target.id, value)
        if (place := self._place(target)).dtype.kind == "V" or value.lanes > 1 or value.is_float:
            raise TypeError(f"{value.whole_type} does not fit a field of {place.dtype}")
        return place.store(place.kind.cast(value))

    def _place(self, node: ast.expr) -> _Place:
        assert isinstance(node, ast.Attribute | ast.Subscript)
        if not isinstance(whole := self._value(node.value), _Place):
            raise TypeError(f"`{ast.unparse(node.value)}` is no record")
        if isinstance(node, ast.Attribute):
            return _Place(whole + offset_of(whole.dtype, node.attr), whole.dtype[node.attr])
        # A list from some record on is only its address, as that record is.
        index, element = self._value(getattr(node.slice, "lower", node.slice)), whole.dtype.base
        return _Place(whole + index * element.itemsize, element)

    def _is_constant(self, node: ast.expr) -> bool:
        """Whether an expression has no variable, and no call but to make a `Kind`."""
        parts = list(ast.walk(node))
        calls = {ast.unparse(each.func) for each in parts if isinstance(each, ast.Call)}
        names = (each.id for each in parts if isinstance(each, ast.Name))
        return calls <= {"Kind"} and self._variables.keys().isdisjoint(names)

    def _constant(self, node: ast.expr) -> Any:
        code = compile(ast.fix_missing_locations(ast.Expression(node)), "", "eval")
        return eval(code, self._function.__globals__, self._constants)

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(name) if name in self._variables:
                cell, first = self._variables[name]
                return _viewed(cell.load(first.type, first.lanes), first)
            case _ if self._is_constant(node):
                if isinstance(number := self._constant(node), tuple):
                    return self.code.vector("i32", number).with_sign(True)
                if isinstance(number, int | float | None):
                    type = "double" if isinstance(number, float) else "i64"
                    return plain(self.code.constant(type, number or 0))
            case ast.Subscript(table, index) if self._is_constant(table):
                return plain(self._value(table).lane(self._value(index)))
            case ast.Attribute() | ast.Subscript():
                return self._place(node).read()
            case ast.NamedExpr(target, source):
                self._assign(target, self._value(source))
                return self._value(target)
            case ast.BinOp(left, operation, right):
                return operate(operation, self._value(left), self._value(right))
            case ast.Compare(left, operations, others):
                values = list(map(self._value, [left, *others]))
                return reduce(and_, map(operate, operations, values, values[1:]))
            case ast.UnaryOp(ast.Not(), operand):
                return plain(~_truth(self._value(operand)))
            case ast.UnaryOp(ast.USub() | ast.Invert() as operation, operand):
                value = self._value(operand)
                return -value if isinstance(operation, ast.USub) else ~value
            case ast.BoolOp(operation, [first, *others]):
                value = self._value(first)
                rest = ast.BoolOp(operation, others) if others[1:] else others[0]
                is_settled = _truth(value) ^ isinstance(operation, ast.And)
                return self._choose(is_settled, lambda: value, lambda: self._value(rest))
            case ast.IfExp(test, yes, no):
                holds = _truth(self._value(test))
                return self._choose(holds, lambda: self._value(yes), lambda: self._value(no))
            case ast.Call(ast.Name(how), [ast.GeneratorExp(term, [loop])], []) if how in _LOOPS:
                return self._reduce(how, term, loop)
            case ast.Call(callee, arguments, []):
                return self._call(self._constant(callee), list(map(self._argument, arguments)))
        raise SyntaxError(f"the runtime cannot use `{ast.unparse(node)}`")

    def _choose(self, holds: Value, yes: Callable[[], Value], no: Callable[[], Value]) -> Value:
        """Evaluate one of two expressions, which must have one type."""
        with self.code.when(holds) as otherwise:
            first = yes()
            (cell := self.code.variable(first.whole_type)).store(first)
            otherwise()
            if (second := no()).whole_type != first.whole_type:
                raise TypeError(f"a choice between {first.whole_type} and {second.whole_type}")
            cell.store(second)
        return cell.load(first.type, first.lanes).with_sign(True)

    def _argument(self, node: ast.expr) -> Value | Constant:
        if self._is_constant(node) and isinstance(constant := self._constant(node), tuple):
            return constant
        return self._value(node)

    def _call(self, function: Function, arguments: list[Value | Constant]) -> Value:
        words = [each for each in arguments if isinstance(each, Value)]
        record = getattr(function, "__self__", None)
        if isinstance(record, type) and issubclass(record, Record):
            index = words[1] * record.dtype.itemsize if words[1:] else 0
            return _Place(words[0] + index, record.dtype)
        if function in FUNCTIONS or hasattr(function, "is_built_in"):
            emit: Callable[..., Any] = FUNCTIONS.get(function, function)
            return plain(emit(*arguments) or self.code.word(0))
        if not inspect.isfunction(function):
            raise TypeError(f"{function} is not built in")
        name, kind = symbol_of(function), BITS64
        if function not in CORE:
            kinds = (Kind.of(a) if isinstance(a, Value) else _Known(a) for a in arguments)
            callee = _internal(function, tuple(kinds))
            name, kind = callee.name, callee.result or BITS64
            self.code.module |= callee.code.module | self.code.module
        result = self.code.call(name, kind.type, *words, lanes=kind.lanes)
        return _viewed(result, function.__annotations__["return"])
