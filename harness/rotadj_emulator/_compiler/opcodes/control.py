"""Branches, calls and the end of a thread."""

from rotadj_emulator._compiler.frames import function_address
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._compiler.values import Value
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._ptx.body import Label, Operand
from rotadj_emulator._ptx.declarations import Variable
from rotadj_emulator._ptx.module import Function
from rotadj_emulator._ptx.origins import call_parts
from rotadj_emulator._ptx.types import B64, U32
from rotadj_emulator._runtime.state import Request, State

RETURN = "return"
"""The label of a function's epilogue."""

_SERVICES = {"vprintf": Request.PRINT, "__assertfail": Request.ASSERT}
"""The functions that the driver supplies."""


def symbol_of(function: Function) -> str:
    return f'@"ptx.{function.name}"'


def _yield_now_and_then(step: Step, targets: list[Operand]) -> None:
    """Spend fuel at a backward branch, and yield when none is left.

    The loop may be waiting for another thread, which must get its turn.
    """
    if any(isinstance(each, Label) and each.position <= step.position for each in targets):
        fuel = step.frame.in_thread("fuel")
        fuel.store(left := fuel.load("i64") - 1)
        with step.code.when(left.equals(0)):
            step.frame.runtime("wait", State.READY, 0, 0, 0, 0)


@opcode("bra")
def bra(step: Step) -> None:
    step.ignore("uni")
    _yield_now_and_then(step, step.operands)
    step.code.leave(f"br {step.frame.label(step.operands[0])}")


@opcode("brx")
def brx(step: Step) -> None:
    step.ignore("idx", "uni")
    index, table = step.source(0, U32), step.operands[1]
    targets = table.targets if isinstance(table, Label) else step.refuse()
    _yield_now_and_then(step, targets)
    for n, target in enumerate(targets):
        with step.code.when(index.equals(n)):
            step.code.leave(f"br {step.frame.label(target)}")
    trap(step)


@opcode("call")
def call(step: Step) -> None:
    step.ignore("uni")
    results, callee, arguments = call_parts(step.operands)
    cells = [_cell(step, each) for each in results + arguments]
    if isinstance(callee, Function):
        _invoke(step, callee, results, arguments)
    elif isinstance(callee, Variable):
        _dispatch(step, step.read(callee, B64), results, arguments)
    elif isinstance(callee, str) and callee in _SERVICES:
        # Python finds the addresses of the results and the arguments in one array.
        array = step.code.variable(f"[{len(cells)} x ptr]")
        for n, cell in enumerate(cells):
            array.advanced(8 * n).store(cell)
        step.frame.runtime("request", _SERVICES[callee], step.site, array.as_word())
    else:
        raise NotEmulatedError(f"a call to the device function `{callee}`, which has no PTX")


def _cell(step: Step, operand: Operand) -> Value:
    if not (isinstance(operand, Variable) and operand.space == "param"):
        raise NotEmulatedError("a PTX call that passes its arguments in registers")
    return step.frame.cell(operand)


def _fits(function: Function, results: list[Operand], arguments: list[Operand]) -> bool:
    """Whether a call matches a function's signature.

    Across modules, a caller may declare a result that the function lacks, or none.
    """
    pairs = zip(function.results, results, strict=False)
    has_room = all(own.size <= getattr(given, "size", 0) for own, given in pairs)
    return has_room and len(function.parameters) == len(arguments)


def _invoke(
    step: Step, function: Function, results: list[Operand], arguments: list[Operand]
) -> None:
    if not _fits(function, results, arguments):
        raise NotEmulatedError(f"a call that does not match the definition of `{function.name}`")
    cells = [_cell(step, each) for each in results[: len(function.results)]]
    cells += [step.code.variable(f"[{each.size} x i8]") for each in function.results[len(cells) :]]
    cells += [_cell(step, each) for each in arguments]
    listed = ", ".join(map(str, [step.frame.machine, *cells]))
    step.code.do(f"call void {symbol_of(function)}({listed})")


def _dispatch(step: Step, address: Value, results: list[Operand], arguments: list[Operand]) -> None:
    """Call through a pointer. A pointer to no fitting function traps."""
    unit, code = step.frame.unit, step.code
    done = code.new_name()
    for function in (body.function for body in unit.bodies[1:]):
        if _fits(function, results, arguments):
            with code.when(address.equals(function_address(function, unit.module))):
                _invoke(step, function, results, arguments)
                code.leave(f"br label %{done}")
    trap(step)
    code.place(done)


@opcode("ret")
def ret(step: Step) -> None:
    step.ignore("uni")
    step.code.leave(f"br label %{RETURN}")


@opcode("exit")
def exit_(step: Step) -> None:
    step.frame.runtime("finish")
    step.code.leave("unreachable")


@opcode("trap")
def trap(step: Step) -> None:
    step.frame.runtime("request", Request.TRAP, step.site, 0)
    step.code.leave("unreachable")


@opcode("nanosleep")
def nanosleep(step: Step) -> None:
    step.frame.runtime("wait", State.READY, 0, 0, 0, 0)
