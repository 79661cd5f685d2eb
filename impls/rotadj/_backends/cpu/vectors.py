"""The language of the CPU kernels: portable LLVM numbers and vectors that read like arrays.

Code in it is *staged*. It runs in Python once, while a kernel compiles, and the operators of each
`Value` write LLVM instructions. So Python's own loops, lists and `if`s unroll into straight code,
and `where`, with `loop` and `when` from `control`, stands for those that the kernel will run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

FLOAT16, FLOAT32, FLOAT64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

_float_flags = ContextVar[tuple[str, ...]]("float_flags", default=("contract",))


def size_of(element: ir.Type) -> int:
    return int(element.intrinsic_name[1:]) // 8


def mangled(kind: ir.Type) -> str:
    """A type as it is spelled in the name of an LLVM intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call a function by its name, which is declared on first use."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


@contextmanager
def unfused() -> Iterator[None]:
    """Round each product before it is added, so that the bits are the same on every processor."""
    token = _float_flags.set(())
    try:
        yield
    finally:
        _float_flags.reset(token)


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        a, b = self.matched(other)[:: -1 if reflected else 1]
        if self.is_integer:
            return self.wrap(getattr(self.builder, on_integers)(a, b))
        return self.wrap(getattr(self.builder, on_floats)(a, b, flags=_float_flags.get()))

    return apply


def _comparison(symbol: str) -> Callable[..., Any]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        on_floats = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        compare = self.builder.icmp_signed if self.is_integer else on_floats
        return self.wrap(compare(symbol, *self.matched(other)))

    return apply


def _intrinsic(name: str) -> Callable[..., "Value"]:
    return lambda self: self._through(name)


class Value:
    """A scalar or a vector in staged code. Scalars and numbers broadcast; types never promote."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw = builder, raw
        self.width: int | None = getattr(raw.type, "count", None)
        self.element: ir.Type = raw.type.element if self.width else raw.type
        self.is_integer = isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __and__, __or__ = _operator("", "and_"), _operator("", "or_")
    __truediv__ = _operator("fdiv", "")
    # These two are for integers that are not negative. On floats, `%` is C's `fmod`.
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("frem", "urem")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    ceil, floor, rint, cos, sin = map(_intrinsic, ("ceil", "floor", "rint", "cos", "sin"))

    def __bool__(self) -> bool:
        raise TypeError("a staged value is not known until run time: use where() or when()")

    def __neg__(self) -> "Value":
        return 0 - self if self.is_integer else self.wrap(self.builder.fneg(self.raw))

    def __invert__(self) -> "Value":
        return self.wrap(self.builder.not_(self.raw))

    def __abs__(self) -> "Value":
        return larger(self, -self) if self.is_integer else self._through("fabs")

    def fenced(self) -> "Value":
        """This value behind a fence: LLVM moves no operation from one side of it to the other."""
        return self._through("arithmetic.fence")

    def below(self, limit: "Value") -> "Value":
        """Whether `0 <= self < limit`, for integers, in one comparison."""
        return self.wrap(self.builder.icmp_unsigned("<", *self.matched(limit)))

    def pieces(self, size: "Value | int") -> "Value":
        """How many pieces of `size` cover this integer."""
        return (self + (size - 1)) // size

    def times(self, other: "Value") -> "Value":
        """A product that is never fused with a sum, so it has the same bits in every kernel."""
        return self.wrap(self.builder.fmul(*self.matched(other)))

    def total(self) -> "Value":
        """The sum of a vector's lanes, from the first to the last."""
        lanes = (self.builder.extract_element(self.raw, INT32(k)) for k in range(self.width or 0))
        return sum(map(self.wrap, lanes), self.like(0))

    def picked(self, places: "Value") -> "Value":
        """This vector's lanes at `places`. It goes by 32 bits, for which x86 has an instruction."""
        builder, parts = self.builder, size_of(self.element) // 4
        count = (self.width or 0) * parts
        words = result = self.cast(FLOAT32).raw
        places = shuffle([places * parts], [k // parts for k in range(count)])
        places += places.lanes(count) % parts
        for lane in map(INT32, range(count)):
            picked = builder.extract_element(words, builder.extract_element(places.raw, lane))
            result = builder.insert_element(result, picked, lane)
        return self.wrap(result).cast(self.element)

    def to(self, element: ir.Type) -> "Value":
        if element == self.element:
            return self
        widens = size_of(element) > size_of(self.element)
        if isinstance(element, ir.IntType):
            cast = ("sext" if widens else "trunc") if self.is_integer else "fptosi"
        else:
            cast = "sitofp" if self.is_integer else ("fpext" if widens else "fptrunc")
        kind = ir.VectorType(element, self.width) if self.width else element
        return self.wrap(getattr(self.builder, cast)(self.raw, kind))

    def cast(self, element: ir.Type) -> "Value":
        """This vector's bits, as a vector of another type."""
        count = (self.width or 1) * size_of(self.element) // size_of(element)
        return self.wrap(self.builder.bitcast(self.raw, ir.VectorType(element, count)))

    def as_word(self) -> "Value":
        """This vector's 64 bits, as one integer."""
        return self.wrap(self.builder.bitcast(self.raw, INT64))

    def lanes(self, width: int) -> "Value":
        """The vector 0, 1, 2, ... in this value's type."""
        return self.wrap(ir.Constant(ir.VectorType(self.element, width), list(range(width))))

    def counted(self, width: int) -> "Value":
        """The vector that counts up from this scalar."""
        return self + self.lanes(width)

    def spread(self, width: int | None) -> "Value":
        """This scalar in each of so many lanes. A vector stays as it is."""
        if self.width or not width:
            return self
        single = ir.Constant(ir.VectorType(self.element, 1), None)
        single = self.builder.insert_element(single, self.raw, INT32(0))
        return shuffle([self.wrap(single)], [0] * width)

    def like(self, other: "Value | float") -> "Value":
        """A Python number as a constant of this value's type. A `Value` stays as it is."""
        return other if isinstance(other, Value) else self.wrap(ir.Constant(self.element, other))

    def matched(self, other: "Value | float") -> tuple[ir.Value, ir.Value]:
        """Both operands as LLVM values of one width."""
        other = self.like(other)
        return self.spread(other.width).raw, other.spread(self.width).raw

    def wrap(self, raw: ir.Value) -> "Value":
        return Value(self.builder, raw)

    def _through(self, function: str) -> "Value":
        name = f"llvm.{function}.{mangled(self.raw.type)}"
        return self.wrap(call(self.builder, name, self.raw.type, self.raw))


def where(condition: Value, if_true: Value | float, if_false: Value | float) -> Value:
    """The staged `if_true if condition else if_false`. Two plain integers give one of 64 bits."""
    choices = if_true, if_false, condition.wrap(INT64(0))
    typed = next(each for each in choices if isinstance(each, Value))
    a, b = typed.like(if_true).spread(condition.width).matched(typed.like(if_false))
    return condition.wrap(condition.builder.select(condition.raw, a, b))


def larger(a: Value, b: Value | float) -> Value:
    return where(a > b, a, b)


def smaller(a: Value, b: Value | float) -> Value:
    return where(a < b, a, b)


def shuffle(vectors: Sequence[Value], order: Sequence[int]) -> Value:
    """Pick elements from one vector, or from two laid end to end."""
    first, picks = vectors[0], ir.Constant(ir.VectorType(INT32, len(order)), list(order))
    return first.wrap(first.builder.shuffle_vector(first.raw, vectors[-1].raw, picks))


def join(vectors: Sequence[Value]) -> Value:
    """Lay vectors end to end as one."""
    while len(vectors) > 1:
        both = range(2 * (vectors[0].width or 1))
        vectors = [shuffle(vectors[k : k + 2], both) for k in range(0, len(vectors), 2)]
    return vectors[0]
