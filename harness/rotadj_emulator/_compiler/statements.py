"""The instructions of one function, each with its form and its leaves."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rotadj_emulator._compiler.forms import Form, Is, Key, Leaf, Operands, leaf
from rotadj_emulator._compiler.program import Program, Variant
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._ptx.body import Body, Instruction, Label, Negated, Offset, Operand
from rotadj_emulator._ptx.declarations import Immediate, Variable, packed
from rotadj_emulator._ptx.flow import reachable
from rotadj_emulator._ptx.module import Function, Module
from rotadj_emulator._ptx.origins import Provenance
from rotadj_emulator._ptx.traits import Flags, Purposes
from rotadj_emulator._runtime.state import SHARED_SLOT, SHARED_SLOTS, WIDEST_ACCESS

FIRST_FUNCTION = 0x100
"""The address of a module's first function. Nothing can be read there."""
RESERVED = 1024
"""The bytes that the system keeps at the start of a block's shared memory."""

_LITERAL = {"lop3", "prmt", "cp", "wgmma", "tensormap"}
"""The opcodes whose numbers are part of their form."""


def function_address(function: Function, module: Module) -> int:
    return FIRST_FUNCTION + list(module.functions).index(function.name)


class Unit:
    """What a kernel and the functions that it calls share, in one translation."""

    def __init__(
        self, kernel: Function, module: Module, variant: Variant, form_of: Callable[[Key], Form]
    ) -> None:
        self.module, self.variant, self.form_of = module, variant, form_of
        self.program, self.bodies = Program(), reachable(kernel, module)
        self.provenance, self.offsets = Provenance(self.bodies), packed(kernel.parameters)[0]
        self.flags, self.shared = Flags(self.bodies, self.provenance), self._lay_out_shared()

    def _lay_out_shared(self) -> dict[Variable, int]:
        """Return the address of each shared variable that the kernel uses, and tell the program.

        NVIDIA's assembler packs the variables in the order of their declarations. Each keeps its
        offset there, and so its alignment, within a slot of its own. Dynamic memory has the first.
        A descriptor of `wgmma` has no room for a slot's number, so with one there are no slots.
        """
        program, instructions = self.program, [e for body in self.bodies for e in body.instructions]
        named = {operand for each in instructions for operand in each.leaves}
        declared = [*self.module.variables.values(), *(v for b in self.bodies for v in b.variables)]
        used = [each for each in declared if each.space == "shared" and each in named]
        static, end = packed([each for each in used if each.size], RESERVED)
        is_flat = len(static) >= SHARED_SLOTS - 2 or any(e.opcode == "wgmma" for e in instructions)
        slot = 0 if is_flat else SHARED_SLOT
        static = {each: n * slot + static[each] for n, each in enumerate(static, start=1)}
        start = end + -end % max([16, *(each.alignment for each in used if not each.size)])
        program.shared = [("dynamic", 0, start), *((v.name, v.size, static[v]) for v in static)]
        program.static_shared = end - RESERVED
        program.shared_span = SHARED_SLOT + slot * len(static)
        return dict.fromkeys(used, start) | static


class Statement(NamedTuple):
    """An instruction as the kernel's table has it."""

    instruction: Instruction
    form: Form
    leaves: list[Any]
    """What the form's leaves stand for: a variable with a row, a number, or a label."""

    @property
    def reads(self) -> list[Variable]:
        """The variables whose rows it reads."""
        return [self.leaves[n] for n in self.form.reads]

    @property
    def writes(self) -> list[Variable]:
        return [self.leaves[n] for n in self.form.writes]


class Shaper:
    """The reader of one function's instructions, which parts their forms from their leaves."""

    def __init__(self, unit: Unit, body: Body, locals: dict[Variable, Variable]) -> None:
        self._unit, variant = unit, unit.variant
        self._traits = Purposes(body, unit.flags, variant.counts, variant.follows_undefined).traits
        self._locals = locals
        """The register that holds the address of each variable in local memory."""

    def statement(self, instruction: Instruction) -> Statement:
        self._opcode, self._leaves = instruction.opcode, list[Operand]()
        operands = Operands(map(self._shape, instruction.operands))
        form = self._unit.form_of((instruction.name, operands, self._traits(instruction)))
        return Statement(instruction, form, self._leaves)

    def _leaf(self, value: Operand, what: Is, space: str = "", size: int = 0) -> Leaf:
        self._leaves.append(value)
        return leaf(len(self._leaves) - 1, what, space, size)

    def _shape(self, operand: Operand, offset: int = 0) -> Operand:
        match operand:
            case Variable(space="reg"):
                return self._leaf(operand, Is.ROW, "reg", operand.type.bits // 8)
            case Variable():
                return self._in_memory(operand, offset)
            case Immediate() if self._opcode not in _LITERAL:
                return self._leaf(operand, Is.NUMBER)
            case Function():
                address = function_address(operand, self._unit.module)
                return self._leaf(Immediate(address), Is.NUMBER)
            case Label():
                return self._leaf(operand, Is.LABEL)
            case Offset(base, offset):
                shape = self._shape(base, offset)
                if not isinstance(shape, Leaf) or (shape.what, shape.space) == (Is.ROW, "param"):
                    return Offset(shape, offset)
                self._leaves.append(Immediate(offset))
                return Offset(shape, 0)
            case list():
                return Operands(map(self._shape, operand))
            case Negated(predicate):
                return Negated(self._shape(predicate))
        return operand

    def _in_memory(self, variable: Variable, offset: int) -> Leaf:
        """The leaf that stands for a variable's address."""
        unit, space, names = self._unit, variable.space, self._unit.module.variables
        if variable in unit.offsets:  # The address must fit a register of 32 bits.
            size = min(variable.size - offset, WIDEST_ACCESS) * (offset >= 0)
            return self._leaf(Immediate(unit.offsets[variable]), Is.NUMBER, space, size)
        if variable in self._locals and (space == "local" or self._opcode in ("mov", "cvta")):
            return self._leaf(self._locals[variable], Is.ROW, "local")
        if space == "param":
            return self._leaf(variable, Is.ROW, space, variable.size)
        if space == "shared":
            return self._leaf(Immediate(unit.shared[variable]), Is.NUMBER, space)
        if variable.name not in names:
            raise NotEmulatedError(f"the .{space} variable {variable.name} in a function")
        return self._leaf(Immediate(list(names).index(variable.name)), Is.VARIABLE, space)
