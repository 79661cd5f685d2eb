"""A kernel, with the functions that it calls, as one LLVM module."""

import math
from collections import defaultdict
from collections.abc import Container
from contextlib import nullcontext

from rotadj_emulator._compiler import opcodes
from rotadj_emulator._compiler.counting import live_words
from rotadj_emulator._compiler.flight import Flight
from rotadj_emulator._compiler.frames import Frame, Unit
from rotadj_emulator._compiler.program import ENTRY, Program, Variant
from rotadj_emulator._compiler.step import Step
from rotadj_emulator._ptx.body import Body, Instruction, Line, leaves
from rotadj_emulator._ptx.declarations import Immediate, Variable
from rotadj_emulator._ptx.flow import Flow
from rotadj_emulator._ptx.module import Function, Module
from rotadj_emulator._ptx.types import PRED
from rotadj_emulator._runtime.state import STACK_BYTES

FRAME_ALIGNMENT = 64
RUNTIME_STACK = 2**15 + 576
"""The stack that the runtime and a signal's handler may need on top of a kernel's own frame."""

_ACCESSES, _BRANCHES = ("ld", "st", "atom", "red"), ("bra", "brx", "ret", "exit")


def translate(kernel: Function, module: Module, variant: Variant) -> tuple[str, Program]:
    """A kernel's LLVM text, and its `Program`, which has no object code yet."""
    unit = Unit(kernel, module, variant)
    definitions = [_definition(unit, body) for body in unit.bodies]
    _relate_to_barriers(unit)
    unit.program.length = sum(len(body.instructions) for body in unit.bodies)
    unit.program.registers = max(max(live_words(body), default=0) for body in unit.bodies)
    text = "\n".join([*definitions, *unit.declarations.values()])
    needed = RUNTIME_STACK + 64 * (text.count("\n") // 8)
    unit.program.stack_bytes = STACK_BYTES if unit.bodies[1:] else min(needed, STACK_BYTES)
    return text, unit.program


def _definition(unit: Unit, body: Body) -> str:
    """The LLVM definition of one PTX function."""
    frame, function = Frame(unit, body), body.function
    code, labels = frame.code, defaultdict(list)
    for label, name in frame.labels.items():
        labels[label.position].append(name)
    size, steps = _push_frame(frame), _changes_of_step(frame, labels)
    run: set[Line] | None = None
    flight = Flight(body) if unit.variant.watches_registers else None
    for position, instruction in enumerate([*body.instructions, None]):
        for name in labels[position]:
            code.place(name)
        if instruction:
            if run is None or labels[position]:
                run = _mark(frame)
            lines = [line for line in instruction.lines if line.number]
            if instruction.opcode == "setp":
                numbers = (each.value for each in instruction.leaves if isinstance(each, Immediate))
                unit.program.constants.update(filter(math.isfinite, numbers))
            if (counter := frame.counter) and counter.reach(position):
                frame.runtime("count_block", counter.number, counter.context)
            if counter and instruction.opcode == "call":
                frame.in_thread("context").store(counter.of_a_call())
            step, guard = Step(frame, instruction, position), instruction.guard
            if position in steps:  # Outside the guard, since every lane must take the step.
                frame.runtime("keep_step", step.site, steps[position])
            with code.when(step.read(guard, PRED)) if guard else nullcontext():
                if guard and instruction.opcode in _ACCESSES:
                    _mark(frame).update(lines)
                else:
                    run.update(lines)
                step.translate()
                if flight:
                    flight.follow(step)
            if instruction.opcode in _BRANCHES:
                run = None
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


def _mark(frame: Frame) -> set[Line]:
    """Emit a coverage mark, and return the set for the source lines that it stands for."""
    marks = frame.unit.program.marks
    frame.machine_field("marks").advanced(len(marks)).store(frame.code.constant("i8", 1))
    marks.append(set())
    return marks[-1]


def _changes_of_step(frame: Frame, labels: Container[int]) -> dict[int, bool]:
    """The positions at which a run of global loads or stores may begin, and whether it stores."""
    changes: dict[int, bool] = {}
    latest = None
    for position, each in enumerate(frame.body.instructions * frame.unit.variant.keeps_in_step):
        if position in labels or each.opcode == "call":
            latest = None
        is_global = not any(m.startswith(("shared", "param", "local")) for m in each.modifiers)
        if each.opcode in ("fence", "prefetch"):
            continue
        if "global" in each.modifiers or (is_global and each.opcode in ("ld", "st", "atom")):
            if latest != (is_store := each.opcode in ("st", "atom", "red", "tensormap")):
                changes[position] = is_store
            latest = is_store
    return changes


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
    frame.unit.program.local_bytes += size
    prologue = Instruction("call", [], [], None, body.instructions[0].lines if size else ())
    stack = code.call("llvm.stacksave.p0", "ptr").as_word()
    base = frame.runtime("push_frame", frame.unit.site(prologue)[0], size + padding, stack)
    frame.locals = {variable: base + (padding + offset) for variable, offset in offsets.items()}
    for variable in offsets:
        if variable.space == "param":
            _copy_to_local_memory(frame, variable)
    return size + padding


def _copy_to_local_memory(frame: Frame, parameter: Variable) -> None:
    code, type = frame.code, f"[{parameter.size} x i8]"
    offset, flags = frame.locals[parameter], frame.block_field("local_written")
    (frame.block_field("local_window") + offset).store(frame.cell(parameter).load(type))
    with code.when(flags.differs(0)):
        ones = int.from_bytes(b"\1" * parameter.size, "little")
        (flags + offset).store(code.constant(f"i{8 * parameter.size}", ones))


def _relate_to_barriers(unit: Unit) -> None:
    """Give each block-wide barrier a bit, and note it in the accesses that come after it."""
    sites = {instruction: unit.program.sites[n] for instruction, n in unit.sites.items()}
    number = 0
    for body in unit.bodies:
        barriers = [each for each in body.instructions if each in sites and sites[each].bit]
        if not barriers:
            continue
        flow = Flow(body)
        for barrier in barriers:
            # Barriers past the 62nd share a last bit, which no access has.
            sites[barrier].bit, number = 1 << min(number, 62), number + 1
            for instruction in flow.beyond(barrier) & sites.keys() if number <= 62 else ():
                sites[instruction].beyond |= sites[barrier].bit
