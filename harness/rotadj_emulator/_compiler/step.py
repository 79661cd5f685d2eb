"""One instruction under translation, as an entry of the opcode table sees it."""

from collections.abc import Callable
from typing import NoReturn

from rotadj_emulator._compiler.frames import Frame, function_address, register_type
from rotadj_emulator._compiler.registers import SPECIAL
from rotadj_emulator._compiler.rounding import decoded, flushed
from rotadj_emulator._compiler.values import Value, joined
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._ptx.body import Instruction, Negated, Offset, Operand
from rotadj_emulator._ptx.declarations import Immediate, Variable, pattern_of
from rotadj_emulator._ptx.module import Function
from rotadj_emulator._ptx.types import TYPES, Type

Handler = Callable[["Step"], None]

OPCODES: dict[tuple[str, str], Handler] = {}
"""The handlers, by opcode and the kind of the last type. With no type, the kind is "-"."""

ANY_KIND, INTEGERS, FLOATS = "busfp-", "bus", "f"


def opcode(names: str, kinds: str = ANY_KIND) -> Callable[[Handler], Handler]:
    """Enter a function in the table, for each of the opcodes in `names`."""

    def add(handler: Handler) -> Handler:
        OPCODES.update({(name, kind): handler for name in names.split() for kind in kinds})
        return handler

    return add


class Step:
    """One instruction, with the means for its handler to read operands and write results.

    A handler must ask about every modifier. One that it leaves is refused, never ignored.
    """

    def __init__(self, frame: Frame, instruction: Instruction, position: int) -> None:
        self.frame, self.code, self.instruction = frame, frame.code, instruction
        self.opcode, self.operands, self.position = (
            instruction.opcode,
            instruction.operands,
            position,
        )
        self.types = [TYPES[each] for each in instruction.modifiers if each in TYPES]
        self._unasked = {each for each in instruction.modifiers if each not in TYPES}

    def translate(self) -> None:
        kind = self.types[-1].kind if self.types else "-"
        handler = OPCODES.get((self.opcode, kind)) or self.refuse()
        handler(self)
        if self._unasked:
            self.refuse()

    def refuse(self) -> NoReturn:
        raise NotEmulatedError(f"the PTX instruction `{self.instruction.name}`")

    @property
    def type(self) -> Type:
        """The last type, which is that of the sources."""
        return self.types[-1] if self.types else self.refuse()

    @property
    def site(self) -> int:
        """The instruction's number as a site, by which the runtime names it."""
        return self.frame.unit.site(self.instruction)[0]

    def has(self, modifier: str) -> bool:
        """Whether the instruction has a modifier, which now counts as handled."""
        self._unasked.discard(modifier)
        return modifier in self.instruction.modifiers

    def choice(self, *modifiers: str) -> str | None:
        """The first of these modifiers that the instruction has."""
        return next(filter(self.has, modifiers), None)

    def required(self, *modifiers: str) -> str:
        """The first of these modifiers that the instruction has. With none, it is refused."""
        return self.choice(*modifiers) or self.refuse()

    def ignore(self, *prefixes: str) -> None:
        """Pass over hints that cannot change a result."""
        self._unasked = {each for each in self._unasked if not each.startswith(prefixes)}

    def sources(self, count: int) -> list[Value]:
        """The operands after the destination, in the instruction's type."""
        if len(self.operands) != count + 1:
            self.refuse()
        return [self.read(operand, self.type) for operand in self.operands[1:]]

    def source(self, index: int, type: Type | None = None) -> Value:
        return self.read(self.operands[index], type or self.type)

    def number(self, index: int) -> int:
        """The value of an operand that must be a constant."""
        operand = self.operands[index]
        return int(operand.value) if isinstance(operand, Immediate) else self.refuse()

    def result(self, value: Value) -> None:
        self.write(self.operands[0], value)

    def read(self, operand: Operand, type: Type) -> Value:
        """An operand's bits, as an integer of the type's size."""
        return self._raw(operand, type).resized(type.bits).with_sign(type.signed)

    def numbers(self, operand: Operand, type: Type, flush: bool = False) -> list[Value]:
        """A floating operand's value, or the two of a packed pair."""
        parts = self.read(operand, type).split(type.bits // type.lane.bits)
        values = [decoded(part, type.lane) for part in parts]
        if not flush or (isinstance(operand, Variable) and operand in self.frame.flushed):
            return values
        return [flushed(value, type.lane) for value in values]

    def write(self, operand: Operand, value: Value) -> None:
        """Write a value to an operand. A wider register gets it extended, by its sign if signed."""
        if isinstance(operand, list):
            for part, piece in zip(operand, value.as_bits().split(len(operand)), strict=True):
                self.write(part, piece)
        elif isinstance(operand, Variable) and operand.space == "reg":
            bits = value.as_bits().resized(operand.type.bits)
            self.frame.cell(operand).store(bits.convert("bitcast", register_type(operand)))
        elif operand != "_":
            self.refuse()

    def _raw(self, operand: Operand, type: Type) -> Value:
        match operand:
            case Variable(space="reg"):
                return self.frame.cell(operand).load(register_type(operand)).as_bits()
            case Variable():
                return self.frame.address(operand)
            case Immediate():
                return self.code.constant(f"i{type.bits}", pattern_of(operand, type))
            case Negated(predicate):
                return ~self._raw(predicate, type)
            case Offset(base, offset):
                return self._raw(base, type) + offset
            case Function():
                return self.code.word(function_address(operand, self.frame.unit.module))
            case list():
                part = TYPES[f"b{type.bits // len(operand)}"]
                return joined([self.read(each, part) for each in operand])
            case str() if operand in SPECIAL:
                return SPECIAL[operand](self.frame)
        raise NotEmulatedError(f"the PTX operand `{operand}` of `{self.instruction.name}`")
