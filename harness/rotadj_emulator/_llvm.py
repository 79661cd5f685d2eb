"""LLVM code as text, written with Python's operators.

A value is one number or a vector of them, and the two mix freely. So the code of an instruction
reads the same for one thread as for a warp.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

_FLOAT_BITS = {"float": 32, "double": 64, "x86_fp80": 80}

Number = int | float
Module = dict[str, str]
"""The text of each function's definition or declaration, by its name."""
Operator = Callable[["Value", Any], "Value"]


class NoVectorError(Exception):
    """The host has no vector instruction for an operation, which is better done lane by lane."""


def vector_of(type: str, lanes: int) -> str:
    """LLVM's name for so many lanes of a type."""
    if lanes > 1 and type in ("i128", "x86_fp80"):
        raise NoVectorError(type)
    return f"<{lanes} x {type}>" if lanes > 1 else type


def listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _operator(plain: str, signed: str = "", floating: str = "", swapped: bool = False) -> Operator:
    """A binary method of `Value`, from LLVM's instruction for each kind of operand."""

    def apply(self: "Value", other: "Value | Number") -> "Value":
        name = floating if self.is_float else signed if self.signed and signed else plain
        left, right = alike(self, self.like(other))[:: -1 if swapped else 1]
        if left.lanes > 1 and name[1:] in ("div", "rem") and not self.is_float:
            raise NoVectorError(name)
        if (left.mask or right.mask) and name in ("and", "or", "xor"):
            # The host's integers are quicker than its vectors of bits.
            return apply(left.as_mask(), right.as_mask()).as_truths(left.lanes)
        result = "i1" if "cmp" in name else self.type
        return self.code.emit(result, f"{name} {left}, {right.name}", self.signed, left.lanes)

    return apply


@dataclass(eq=False, slots=True)
class Value:
    """An LLVM register or constant. `signed` decides how an integer compares, shifts and widens."""

    code: "Code"
    type: str
    name: str
    signed: bool = False
    lanes: int = 1
    mask: "Value | None" = None
    """The integer that a vector of truth values was made from, if any."""

    def __str__(self) -> str:
        return f"{self.whole_type} {self.name}"

    @property
    def whole_type(self) -> str:
        """The type of all the lanes together. `type` is that of one."""
        return vector_of(self.type, self.lanes)

    def _then(self, type: str, text: str) -> "Value":
        """Add an instruction whose result has this value's sign and lanes."""
        return self.code.emit(type, text, self.signed, self.lanes)

    __add__ = __radd__ = _operator("add", floating="fadd")
    __sub__ = _operator("sub", floating="fsub")
    __rsub__ = _operator("sub", floating="fsub", swapped=True)
    __mul__ = __rmul__ = _operator("mul", floating="fmul")
    __truediv__ = _operator("udiv", "sdiv", "fdiv")
    __rtruediv__ = _operator("udiv", "sdiv", "fdiv", swapped=True)
    __mod__ = _operator("urem", "srem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr", "ashr")
    __lt__ = _operator("icmp ult", "icmp slt", "fcmp olt")
    __le__ = _operator("icmp ule", "icmp sle", "fcmp ole")
    __gt__ = _operator("icmp ugt", "icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp uge", "icmp sge", "fcmp oge")
    equals = _operator("icmp eq", floating="fcmp oeq")
    differs = _operator("icmp ne", floating="fcmp one")
    is_unordered = _operator("", floating="fcmp uno")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self._then(self.type, f"fneg {self}") if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs") if self.is_float else where(self < 0, -self, self)

    @property
    def is_float(self) -> bool:
        return self.type in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return _FLOAT_BITS.get(self.type) or int(self.type[1:])

    def is_nan(self) -> "Value":
        return self.is_unordered(self)

    def like(self, other: "Value | Number") -> "Value":
        """A number as a constant of this value's type. A `Value` passes unchanged."""
        if isinstance(other, Value):
            return other
        return self.code.constant(self.type, other).with_sign(self.signed)

    def with_sign(self, signed: bool) -> "Value":
        is_same = signed == self.signed
        return self if is_same else Value(self.code, self.type, self.name, signed, self.lanes)

    def convert(self, how: str, type: str) -> "Value":
        if type == self.type:
            return self
        return self._then(type, f"{how} {self} to {vector_of(type, self.lanes)}")

    def viewed(self, type: str, lanes: int) -> "Value":
        """The same bits as so many lanes of another type."""
        return self.code.emit(type, f"bitcast {self} to {vector_of(type, lanes)}", False, lanes)

    def spread(self, lanes: int) -> "Value":
        """A single number, repeated in so many lanes. A vector passes unchanged."""
        if self.lanes >= lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.code, self.type, f"splat ({self})", self.signed, lanes)
        text = f"insertelement <2 x {self.type}> poison, {self}, i32 0"
        return self.code.emit(self.type, text, self.signed, 2).shuffled([0] * lanes)

    def shuffled(self, order: Iterable[int], other: "Value | None" = None) -> "Value":
        """A vector of the lanes that `order` names. Those of `other` follow this one's."""
        picks = self.code.vector("i32", order)
        text = f"shufflevector {self}, {other or self}, {picks}"
        return self.code.emit(self.type, text, self.signed, picks.lanes)

    def lane(self, number: "Value") -> "Value":
        return self.code.emit(self.type, f"extractelement {self}, {number}", self.signed)

    def as_mask(self) -> "Value":
        """A truth value as an integer with a bit for each lane."""
        return self.mask or (self.viewed(f"i{self.lanes}", 1) if self.lanes > 1 else self)

    def as_truths(self, lanes: int) -> "Value":
        """The low bits of an integer, as a truth value for each lane."""
        mask = self.with_sign(False).resized(lanes)
        truths = mask.viewed("i1", lanes)
        truths.mask = mask if lanes > 1 else None
        return truths

    def reduced(self, how: str) -> "Value":
        """All lanes combined, by one of LLVM's reductions such as "smin"."""
        result = self.code.call(f"llvm.vector.reduce.{how}.{self.suffix}", self.type, self)
        return result.with_sign(self.signed)

    def resized(self, bits: int) -> "Value":
        if self.name.isdigit():
            is_negative = self.signed and int(self.name) >> self.bits - 1
            number = int(self.name) - (is_negative << self.bits)
            return self.code.constant(f"i{bits}", number).with_sign(self.signed)
        how = "trunc" if bits < self.bits else "sext" if self.signed else "zext"
        return self.convert(how, f"i{bits}")

    def as_bits(self) -> "Value":
        return self.convert("bitcast", f"i{self.bits}")

    def as_float(self) -> "Value":
        return self.convert("bitcast", "float" if self.bits == 32 else "double")

    def to_float(self, type: str) -> "Value":
        if not self.is_float:
            return self.convert("sitofp" if self.signed else "uitofp", type)
        return self.convert("fpext" if _FLOAT_BITS[type] > self.bits else "fptrunc", type)

    @property
    def suffix(self) -> str:
        """The value's type, as the name of an intrinsic spells it."""
        element = f"f{self.bits}" if self.is_float else self.type
        return f"v{self.lanes}{element}" if self.lanes > 1 else element

    def intrinsic(self, name: str, *others: "Value | Number") -> "Value":
        first, *rest = alike(self, *map(self.like, others))
        rest += [self.code.constant("i1", 0)] * (name in ("ctlz", "cttz"))  # Zero is defined.
        name, code = f"llvm.{name}.{first.suffix}", self.code
        return code.call(name, self.type, first, *rest, lanes=first.lanes).with_sign(self.signed)

    def to_integer(self, bits: int, signed: bool) -> "Value":
        """A float without its fraction, clamped to an integer's range. A NaN becomes 0."""
        low = -(2 ** (bits - 1)) if signed else 0
        high = low + 2**bits
        whole = self.convert("fptosi" if signed else "fptoui", f"i{bits}").with_sign(signed)
        ends = where(self > 0.0, high - 1, where(self < 0.0, low, whole.like(0)))
        return where((self > float(low)) & (self < float(high)), whole, ends)

    def at_most(self, other: "Value | Number") -> "Value":
        return where(self > other, other, self)

    def at_least(self, other: "Value | Number") -> "Value":
        return where(self < other, other, self)

    def split(self, count: int) -> list["Value"]:
        """Equal parts of an integer, the lowest first."""
        bits = self.bits // count
        return [(self >> n * bits if n else self).resized(bits) for n in range(count)]

    def pointer(self) -> "Value":
        return self.convert("inttoptr", "ptr")

    def load(self, type: str, lanes: int = 1, volatile: bool = False) -> "Value":
        text = f"load {'volatile ' * volatile}{vector_of(type, lanes)}, {self.pointer()}, align 1"
        return self.code.emit(type, text, lanes=lanes)

    def store(self, value: "Value", volatile: bool = False) -> None:
        self._then("void", f"store {'volatile ' * volatile}{value}, {self.pointer()}, align 1")

    def blend(self, value: "Value", mask: "Value") -> None:
        """Store the lanes that a mask names. The others are written back as they were."""
        with self.code.when(mask.resized(value.lanes).equals(-1)) as otherwise:
            self.store(value)
            otherwise()
            old = self.load(value.type, value.lanes)
            self.store(where(mask.as_truths(value.lanes), value, old))

    def advanced(self, count: "Value | int") -> "Value":
        """A pointer so many bytes further on."""
        return self.code.emit("ptr", f"getelementptr i8, {self.pointer()}, {self.code.word(count)}")


def alike(*values: Value) -> list[Value]:
    """The values, each with as many lanes as the widest."""
    lanes = max(each.lanes for each in values)
    return [each.spread(lanes) for each in values]


def where(condition: Value, yes: Value | Number, no: Value | Number) -> Value:
    model = next(each for each in (yes, no) if isinstance(each, Value))
    _, first, second = alike(condition, model.like(yes), model.like(no))
    choice = f"select {condition}, {first}, {second}"
    return condition.code.emit(model.type, choice, model.signed, first.lanes)


def joined(parts: list[Value]) -> Value:
    """One integer from equal parts, the lowest first. This is the inverse of `Value.split`."""
    bits = parts[0].bits
    whole, *others = (part.as_bits().with_sign(False).resized(bits * len(parts)) for part in parts)
    for n, part in enumerate(others, start=1):
        whole |= part << n * bits
    return whole


class Code:
    """One LLVM function under construction."""

    def __init__(self, module: Module) -> None:
        self.module, self.new_name = module, map("v{}".format, count()).__next__
        self._parameters: list[Value] = []
        self._lines: list[str] = []
        self.exits: list[str] = []
        """The label after each loop that the code in hand lies in."""

    def parameter(self, type: str = "i64", lanes: int = 1) -> Value:
        self._parameters.append(Value(self, type, f"%{self.new_name()}", False, lanes))
        return self._parameters[-1]

    def define(self, name: str, result: str = "i64", linkage: str = "", inlining: str = "") -> None:
        """Add the function to its module. If it runs to its end, it returns 0."""
        head = f"define {linkage} {result} @{name}({listed(self._parameters)}) {inlining} #0 {{"
        self.module[name] = "\n".join([head, *self._lines, f"ret {result} zeroinitializer }}"])

    def emit(self, type: str, text: str, signed: bool = False, lanes: int = 1) -> Value:
        """Add an instruction, and return its result. The type of none is "void"."""
        name = f"%{self.new_name()}"
        self._lines.append(text if type == "void" else f"{name} = {text}")
        return Value(self, type, name, signed, lanes)

    def constant(self, type: str, number: Number) -> Value:
        if type in _FLOAT_BITS:
            return Value(self, type, f"0x{struct.pack('>d', number).hex().upper()}")
        return Value(self, type, str(int(number) % 2 ** int(type[1:])))

    def vector(self, type: str, numbers: Iterable[Number]) -> Value:
        """A constant with a number for each lane."""
        parts = [str(self.constant(type, each)) for each in numbers]
        return Value(self, type, f"<{', '.join(parts)}>", lanes=len(parts))

    def word(self, number: Value | int) -> Value:
        """A number, or a pointer, as 64 bits."""
        if not isinstance(number, Value):
            return self.constant("i64", number)
        return number.convert("ptrtoint", "i64") if number.type == "ptr" else number.resized(64)

    def variable(self, type: str) -> Value:
        """A pointer to a new variable. It starts as zero, since LLVM exploits undefined values."""
        name = f"%{self.new_name()}"
        self._lines[:0] = [f"{name} = alloca {type}", f"store {type} zeroinitializer, ptr {name}"]
        return Value(self, "ptr", name)

    def call(self, name: str, result: str, *arguments: Value, lanes: int = 1) -> Value:
        """Call a function, which is declared unless the module defines it."""
        types, whole = listed(each.whole_type for each in arguments), vector_of(result, lanes)
        self.module.setdefault(name, f"declare {whole} @{name}({types})")
        return self.emit(result, f"call {whole} @{name}({listed(arguments)})", lanes=lanes)

    def place(self, label: str) -> None:
        """Start a block, which the code so far falls into."""
        self._lines += [f"br label %{label}", f"{label}:"]

    def leave(self, terminator: str) -> None:
        """End the block with a branch or a return, and start a new one."""
        self._lines += [terminator, f"{self.new_name()}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[Callable[[], None]]:
        """Put the block's code under a condition. The yielded function begins the `else`."""
        first, *later = (self.new_name() for _ in range(3))
        self._lines += [f"br {condition}, label %{first}, label %{later[0]}", f"{first}:"]
        yield lambda: self._lines.extend([f"br label %{later[1]}", f"{later.pop(0)}:"])
        self.place(later[0])

    @contextmanager
    def loop(self, goes_on: Callable[[], Value]) -> Iterator[None]:
        """Repeat the code that is added inside the block."""
        self.place(head := self.new_name())
        self.exits.append(self.new_name())
        with self.when(goes_on()):
            yield
            self.leave(f"br label %{head}")
        self.place(self.exits.pop())

    @contextmanager
    def each_bit(self, mask: Value) -> Iterator[Value]:
        """A `loop` over the numbers of a mask's bits, from the lowest."""
        rest = self.variable(mask.type)
        rest.store(mask)
        with self.loop(lambda: rest.load(mask.type).differs(0)):
            bits = rest.load(mask.type)
            rest.store(bits & bits - 1)
            yield bits.intrinsic("cttz").resized(64)
