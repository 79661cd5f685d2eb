"""A kernel, with the functions that it calls, as one LLVM module."""

from collections import defaultdict
from contextlib import nullcontext

from rotadj_harness._virtual_gpu.compiler import opcodes
from rotadj_harness._virtual_gpu.compiler.frames import Frame, Unit
from rotadj_harness._virtual_gpu.compiler.program import ENTRY, Program
from rotadj_harness._virtual_gpu.compiler.step import Step
from rotadj_harness._virtual_gpu.ptx.body import Body, Instruction, leaves
from rotadj_harness._virtual_gpu.ptx.declarations import Variable
from rotadj_harness._virtual_gpu.ptx.flow import Flow
from rotadj_harness._virtual_gpu.ptx.module import Function, Module
from rotadj_harness._virtual_gpu.ptx.types import PRED

FRAME_ALIGNMENT = 64


def translate(kernel: Function, module: Module, counts: bool) -> tuple[str, Program]:
    unit = Unit(kernel, module, counts)
    definitions = [_definition(unit, body) for body in unit.bodies]
    _relate_to_barriers(unit)
    return "\n".join([*definitions, *unit.declarations.values()]), unit.program


def _definition(unit: Unit, body: Body) -> str:
    frame, function = Frame(unit, body), body.function
    code, labels = frame.code, defaultdict(list)
    for label, name in frame.labels.items():
        labels[label.position].append(name)
    size = _push_frame(frame)
    for position, instruction in enumerate([*body.instructions, None]):
        for name in labels[position]:
            code.place(name)
        if instruction:
            if (counter := frame.counter) and counter.reach(position):
                frame.runtime("count_block", counter.number, counter.context)
            if counter and instruction.opcode == "call":
                frame.in_thread("context").store(counter.of_a_call())
            step, guard = Step(frame, instruction, position), instruction.guard
            with code.when(step.read(guard, PRED)) if guard else nullcontext():
                step.translate()
    code.place(opcodes.RETURN)
    if size:
        top = frame.in_thread("local", "stop")
        top.store(top.load("i64") - size)
    if body is unit.bodies[0]:
        return f"define void @{ENTRY}(i64 %machine) nounwind {{\n{code}\nret void\n}}"
    count = len(function.results + function.parameters)
    parameters = ", ".join(["i64 %machine", *(f"ptr %p{n}" for n in range(count))])
    symbol = opcodes.symbol_of(function)
    return f"define internal void {symbol}({parameters}) nounwind {{\n{code}\nret void\n}}"


def _push_frame(frame: Frame) -> int:
    """Lay out the function's local memory. A parameter whose address is taken is copied there."""
    body, code = frame.body, frame.code
    variables = [each for each in body.variables if each.space == "local"]
    if body.function.is_kernel and not variables:
        return 0
    moved = [leaves(each.operands[1]) for each in body.instructions if each.opcode == "mov"]
    copies = [each for each in body.function.parameters if [each] in moved]
    offsets: dict[Variable, int] = {}
    size = 0
    for variable in variables + copies * (not body.function.is_kernel):
        offsets[variable] = size + -size % variable.alignment
        size = offsets[variable] + variable.size
    # The padding goes first, so that an overrun at the end is seen at once.
    largest = max((variable.alignment for variable in offsets), default=1)
    size += -size % largest
    padding = -size % FRAME_ALIGNMENT
    prologue = Instruction("call", [], [], None, body.instructions[0].lines if size else ())
    stack = code.call("llvm.stacksave.p0", "ptr").convert("ptrtoint", "i64")
    base = frame.runtime("push_frame", frame.unit.site(prologue)[0], size + padding, stack)
    frame.locals = {variable: base + (padding + offset) for variable, offset in offsets.items()}
    for variable in offsets:
        if variable.space == "param":
            _copy_to_local_memory(frame, variable)
    return size + padding


def _copy_to_local_memory(frame: Frame, parameter: Variable) -> None:
    code, type = frame.code, f"[{parameter.size} x i8]"
    offset, flags = frame.locals[parameter], frame.machine_field("local_written")
    (frame.machine_field("local_window") + offset).store(frame.cell(parameter).load(type))
    with code.when(flags.differs(0)):
        ones = int.from_bytes(b"\1" * parameter.size, "little")
        (flags + offset).store(code.constant(f"i{8 * parameter.size}", ones))


def _relate_to_barriers(unit: Unit) -> None:
    """Give each block-wide barrier a bit, and note it in the accesses that come after it."""
    sites = {instruction: unit.program.sites[n] for instruction, n in unit.sites.items()}
    number = 0
    for body in unit.bodies:
        barriers = [each for each in body.instructions if each in sites and sites[each].bit]
        flow = Flow(body)
        for barrier in barriers:
            # Barriers past the 62nd share a last bit, which no access has.
            sites[barrier].bit, number = 1 << min(number, 62), number + 1
            for instruction in flow.beyond(barrier) & sites.keys() if number <= 62 else ():
                sites[instruction].beyond |= sites[barrier].bit
