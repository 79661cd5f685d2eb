"""LLVM code as text, written with Python's operators.

llvmlite's own builder takes several times as long, which a kernel of thousands of instructions
would feel.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FLOAT_BITS = {"float": 32, "double": 64, "x86_fp80": 80}

Number = int | float


def _operator(
    unsigned: str, signed: str = "", floating: str = "", swapped: bool = False
) -> Callable[["Value", "Value | Number"], "Value"]:
    """A binary method of `Value`, from LLVM's instruction for each kind of operand."""

    def apply(self: "Value", other: "Value | Number") -> "Value":
        name = floating if self.is_float else signed if self.signed and signed else unsigned
        left, right = (self.like(other), self) if swapped else (self, self.like(other))
        result = "i1" if "cmp" in name else self.type
        return self.code.emit(result, f"{name} {left}, {right.name}", self.signed)

    return apply


class Value:
    """An LLVM register or constant. `signed` decides how an integer compares, shifts and widens."""

    __slots__ = ("code", "name", "signed", "type")

    def __init__(self, code: "Code", type: str, name: str, signed: bool = False) -> None:
        self.code, self.type, self.name, self.signed = code, type, name, signed

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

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
        return self.code.emit(self.type, f"fneg {self}") if self.is_float else 0 - self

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
        return Value(self.code, self.type, self.name, signed)

    def convert(self, how: str, type: str) -> "Value":
        if type == self.type:
            return self
        return self.code.emit(type, f"{how} {self} to {type}", self.signed)

    def resized(self, bits: int) -> "Value":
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

    def intrinsic(self, name: str, *others: "Value | Number") -> "Value":
        suffix = f"f{self.bits}" if self.is_float else self.type
        result = self.code.call(f"llvm.{name}.{suffix}", self.type, self, *map(self.like, others))
        return result.with_sign(self.signed)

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

    def as_word(self) -> "Value":
        return self.convert("ptrtoint", "i64")

    def load(self, type: str, volatile: bool = False) -> "Value":
        return self.code.emit(
            type, f"load {'volatile ' * volatile}{type}, {self.pointer()}, align 1"
        )

    def store(self, value: "Value", volatile: bool = False) -> None:
        self.code.do(f"store {'volatile ' * volatile}{value}, {self.pointer()}, align 1")

    def advanced(self, count: int) -> "Value":
        """A pointer so many bytes further on."""
        base = self.pointer()
        return self.code.emit("ptr", f"getelementptr i8, {base}, i64 {count}") if count else base


def where(condition: Value, yes: Value | Number, no: Value | Number) -> Value:
    model = next(each for each in (yes, no) if isinstance(each, Value))
    choice = f"select {condition}, {model.like(yes)}, {model.like(no)}"
    return condition.code.emit(model.type, choice, model.signed)


def joined(parts: list[Value]) -> Value:
    """One integer from equal parts, the lowest first. This is the inverse of `Value.split`."""
    bits = parts[0].bits
    whole, *others = (part.as_bits().with_sign(False).resized(bits * len(parts)) for part in parts)
    for n, part in enumerate(others, start=1):
        whole |= part << n * bits
    return whole


class Code:
    """The body of one LLVM function."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self._declarations = declarations
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def __str__(self) -> str:
        return "\n".join(self._prologue + self._lines)

    def do(self, text: str) -> None:
        """Add an instruction that has no result."""
        self._lines.append(text)

    def emit(self, type: str, text: str, signed: bool = False) -> Value:
        """Add an instruction, and return its result."""
        name = f"%{self.new_name()}"
        self._lines.append(f"{name} = {text}")
        return Value(self, type, name, signed)

    def constant(self, type: str, number: Number) -> Value:
        if type in _FLOAT_BITS:
            return Value(self, type, f"0x{struct.pack('>d', number).hex().upper()}")
        return Value(self, type, str(int(number) % 2 ** int(type[1:])))

    def word(self, number: Value | int) -> Value:
        return number.resized(64) if isinstance(number, Value) else self.constant("i64", number)

    def variable(self, type: str, is_zero: bool = True) -> Value:
        """A pointer to a new variable. It starts as zero, since LLVM exploits undefined values."""
        name = f"%{self.new_name()}"
        self._prologue += [f"{name} = alloca {type}"]
        self._prologue += [f"store {type} zeroinitializer, ptr {name}"] * is_zero
        return Value(self, "ptr", name)

    def call(self, name: str, result: str, *arguments: Value) -> Value:
        """Call a function that is defined elsewhere."""
        types = ", ".join(argument.type for argument in arguments)
        self._declarations[name] = f"declare {result} @{name}({types})"
        text = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.emit(result, text)
        self.do(text)
        return Value(self, result, "")

    def new_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def place(self, label: str) -> None:
        """Start a block, which the code so far falls into."""
        self._lines += [f"br label %{label}", f"{label}:"]

    def leave(self, terminator: str) -> None:
        """End the block with a branch or a return, and start a new one."""
        self._lines += [terminator, f"{self.new_name()}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Make the code that is added inside the `with` block run only under a condition."""
        inside, after = self.new_name(), self.new_name()
        self._lines += [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        yield
        self.place(after)
