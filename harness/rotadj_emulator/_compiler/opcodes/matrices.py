"""The tensor cores' instructions, in which a warp holds a matrix in fragments.

A lane's group is its number divided by 4, and picks a row. The remainder picks columns.
"""

from rotadj_emulator._compiler.opcodes.integers import clamped
from rotadj_emulator._compiler.opcodes.memory import Access, checked
from rotadj_emulator._compiler.opcodes.warps import Exchange
from rotadj_emulator._compiler.registers import lane
from rotadj_emulator._compiler.rounding import decoded, encoded, rounded
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._compiler.values import Value, joined
from rotadj_emulator._ptx.body import Operand, leaves
from rotadj_emulator._ptx.types import B32, F32, Type
from rotadj_emulator._runtime.state import DEPTH, FRAGMENT_LINES, READS, WARP

_TF32_BITS = 0xFFFFE000  # The hardware ignores the rest of a float.
_ROWS = 16
_FACTORS = {"f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8"}


@opcode("ldmatrix")
def ldmatrix(step: Step) -> None:
    """Lanes 8n to 8n + 7 give the addresses of the rows of matrix n."""
    for modifier in ("aligned", "m8n8"):
        step.required(modifier)
    step.required("shared", "shared::cta")
    count, is_transposed = int(step.required("x1", "x2", "x4")[1]), step.has("trans")
    own = lane(step.frame).resized(32)
    group, place, rows = own >> 2, own & 3, Exchange(step, step.source(1, B32), with_all=True)

    def load(row: Value, offset: Value, size: int) -> Value:
        address = rows.offer_of(row, 0) + offset
        return checked(step, Access(READS, size, "shared"), address).load(f"i{8 * size}")

    values = [
        joined([load(8 * n + 2 * place + k, 2 * group, 2) for k in (0, 1)])
        if is_transposed
        else load(8 * n + group, 4 * place, 4)
        for n in range(count)
    ]
    for target, value in zip(leaves(step.operands[0]), values, strict=True):
        step.write(target, value)


@opcode("mma", "fs")
def mma(step: Step) -> None:
    """D = A B + C. Each sum is made in double precision, and rounded once."""
    for modifier in ("aligned", "row", "col"):
        step.required(modifier)
    depth = int(step.required("m16n8k32", "m16n8k16", "m16n8k8", "m16n8k4").partition("k")[2])
    result, left, right, addend = step.types
    if not {left.name, right.name} <= _FACTORS:
        step.refuse()
    frame, own = step.frame, lane(step.frame).resized(64)
    group, place = own >> 2, own & 3
    first = frame.thread_field("index") / WARP * FRAGMENT_LINES
    lines = frame.in_machine("fragments").convert("ptrtoint", "i64")

    def lay_out(register: Operand, factor: Type, line: Value, part: int) -> None:
        numbers = _numbers(step, register, factor)
        for k, number in enumerate(numbers):
            column = (4 * part + place) * len(numbers) + k
            (lines + ((first + line) * DEPTH + column) * 8).store(number)

    Exchange(step, own, with_all=True)  # Every lane has finished with the last matrices.
    for n, register in enumerate(leaves(step.operands[1])):
        lay_out(register, left, group + 8 * (n % 2), n // 2)
    for n, register in enumerate(leaves(step.operands[2])):
        lay_out(register, right, group + _ROWS, n)
    Exchange(step, own, with_all=True)

    sums = []
    addends = [c for register in leaves(step.operands[3]) for c in _numbers(step, register, addend)]
    for n, c in enumerate(addends):
        row, column = first + group + 8 * (n // 2), first + _ROWS + 2 * place + n % 2
        frame.runtime("multiply", row, column, depth)
        total = frame.in_machine("product").load("double") + c
        if result.kind == "s":
            whole = total.convert("fptosi", "i64").with_sign(True)
            sums.append(clamped(whole, result) if step.has("satfinite") else whole.resized(32))
        else:
            exact = rounded(total, result, "rn") if result.is_narrow else total.to_float("float")
            sums.append(encoded(exact, result))
    step.write(step.operands[0], joined(sums))


def _numbers(step: Step, register: Operand, element: Type) -> list[Value]:
    """The numbers in a register, as doubles."""
    parts = step.read(register, B32).split(32 // element.bits)
    if element.kind != "f":
        return [part.with_sign(element.signed).to_float("double") for part in parts]
    if element.bits < 32:
        return [decoded(part, element) for part in parts]
    bits = step.read(register, F32)
    return [(bits & _TF32_BITS if element.name == "tf32" else bits).as_float().to_float("double")]
