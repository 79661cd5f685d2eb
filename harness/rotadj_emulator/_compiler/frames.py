"""A function under translation: its registers, its variables, and its view of the runtime."""

from rotadj_emulator._compiler.counting import Counter
from rotadj_emulator._compiler.layout import SharedLayout
from rotadj_emulator._compiler.program import Program, Site, Variant
from rotadj_emulator._compiler.values import Code, Value
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._ptx.body import Body, Instruction, Label, leaves, reachable
from rotadj_emulator._ptx.declarations import Variable
from rotadj_emulator._ptx.flags import Flags
from rotadj_emulator._ptx.module import Function, Module
from rotadj_emulator._ptx.origins import Provenance, parameter_offsets
from rotadj_emulator._ptx.purposes import Purposes
from rotadj_emulator._runtime.entries import PART_OF
from rotadj_emulator._runtime.records import Record, offset_of
from rotadj_emulator._runtime.state import SITE_BITS, Block, Machine, Thread

FIRST_FUNCTION = 0x100
"""The address of a module's first function. Nothing can be read there."""

MOST_SITES = 2**SITE_BITS


class Unit:
    """The state of one translation, which a kernel and the functions that it calls share."""

    def __init__(self, kernel: Function, module: Module, variant: Variant) -> None:
        self.variant = variant
        self.module, self.bodies = module, reachable(kernel, module)
        self.provenance, self.offsets = Provenance(self.bodies), parameter_offsets(kernel)[0]
        self.layout = SharedLayout(self.bodies, module)
        self.flags = Flags(self.bodies, self.provenance)
        self.program = Program(shared=self.layout.variables, static_shared=self.layout.static_bytes)
        self.declarations: dict[str, str] = {}
        self.sites: dict[Instruction, int] = {}

    def site(self, instruction: Instruction) -> tuple[int, Site]:
        """The instruction's number as a site, and its description."""
        if instruction not in self.sites:
            if len(self.sites) == MOST_SITES:
                raise NotEmulatedError(f"a kernel with over {MOST_SITES} memory instructions")
            self.sites[instruction] = len(self.sites)
            self.program.sites.append(Site(instruction.name, instruction.lines))
        return self.sites[instruction], self.program.sites[self.sites[instruction]]


def function_address(function: Function, module: Module) -> int:
    return FIRST_FUNCTION + list(module.functions).index(function.name)


class Frame:
    """The state of one function's translation."""

    def __init__(self, unit: Unit, body: Body) -> None:
        self.unit, self.body, self.code = unit, body, Code(unit.declarations)
        self.machine = Value(self.code, "i64", "%machine")
        self.thread = self.machine_field("thread")
        self.block = self.thread_field("block")
        self._buffers: dict[type[Record], Value] = {}
        self.counter: Counter | None = None
        if unit.variant.counts:
            called_in = (
                self.code.word(0) if body.function.is_kernel else self.thread_field("context")
            )
            self.counter = Counter(body, self.code, unit.program, called_in)
        self.purposes = Purposes(body)
        self.carry = self.code.variable("i1")
        self.labels = {label: self.code.new_name() for label in body.labels}
        self.locals: dict[Variable, Value] = {}
        """The addresses of the variables in local memory."""
        signature = body.function.results + body.function.parameters
        self._cells = {each: Value(self.code, "ptr", f"%p{n}") for n, each in enumerate(signature)}
        # These registers never hold a subnormal, so reading them needs no flush.
        writers = [(leaves(each.operands[:1]), _flushes(each)) for each in body.instructions]
        self.flushed = {leaf for written, flushes in writers if flushes for leaf in written}
        self.flushed -= {leaf for written, flushes in writers if not flushes for leaf in written}

    def cell(self, variable: Variable) -> Value:
        """A pointer to where a register or a call's parameter is kept."""
        if variable in self.unit.offsets:
            return self.machine_field("parameters").advanced(self.unit.offsets[variable])
        if variable not in self._cells:
            type = register_type(variable) if variable.space == "reg" else f"[{variable.size} x i8]"
            self._cells[variable] = self.code.variable(type)
        return self._cells[variable]

    def address(self, variable: Variable) -> Value:
        """A variable's address in its own state space."""
        if variable in self.locals:
            return self.locals[variable]
        if variable.space == "shared":
            return self.code.word(self.unit.layout.addresses[variable])
        if variable in self.unit.offsets:  # The address must fit a register of 32 bits.
            return self.code.word(self.unit.offsets[variable])
        if variable.name not in self.unit.module.variables:
            raise NotEmulatedError(f"the .{variable.space} variable {variable.name} in a function")
        number = list(self.unit.module.variables).index(variable.name)
        return self.machine_field("variables").advanced(8 * number).load("i64")

    def label(self, label: object) -> str:
        if not isinstance(label, Label):
            raise NotEmulatedError(f"a branch to {label}")
        return f"label %{self.labels[label]}"

    def in_machine(self, *path: str) -> Value:
        """A pointer to a field of the `Machine`."""
        return self.machine.advanced(offset_of(Machine.dtype, *path))

    def in_thread(self, *path: str) -> Value:
        """A pointer to a field of the running `Thread`."""
        return self.thread.advanced(offset_of(Thread.dtype, *path))

    def machine_field(self, name: str) -> Value:
        return self.in_machine(name).load("i64")

    def thread_field(self, name: str) -> Value:
        return self.in_thread(name).load("i64")

    def block_field(self, name: str) -> Value:
        return self.block.advanced(offset_of(Block.dtype, name)).load("i64")

    def buffer(self, record: type[Record]) -> Value:
        """A pointer to a record on the thread's stack, for handing operands to the runtime."""
        if record not in self._buffers:
            self._buffers[record] = self.code.variable(f"[{record.dtype.itemsize} x i8]", False)
        return self._buffers[record]

    def runtime(self, function: str, *arguments: Value | int) -> Value:
        """Call one of the functions in `_runtime/entries.py`."""
        self.unit.program.parts.add(PART_OF[function])
        words = map(self.code.word, arguments)
        return self.code.call(runtime_symbol(function), "i64", self.machine, *words)


def runtime_symbol(function: str) -> str:
    return f"virtual_gpu_{function}"


def register_type(register: Variable) -> str:
    return {"f32": "float", "f64": "double"}.get(register.type.name, f"i{register.type.bits}")


def _flushes(instruction: Instruction) -> bool:
    types = [each for each in instruction.modifiers if each[-1].isdigit()]
    return "ftz" in instruction.modifiers and types == ["f32"] and instruction.opcode != "slct"
