"""The tensor cores' instructions. Each hands its registers to a loop in `_runtime/matrices.py`."""

import re

import numpy as np

from rotadj_emulator._compiler.opcodes.accesses import (
    Access,
    address_of,
    checked,
    declared,
    space_of,
    window,
)
from rotadj_emulator._compiler.opcodes.warps import Exchange
from rotadj_emulator._compiler.registers import lane
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._compiler.values import Value, joined, where
from rotadj_emulator._ptx.body import Operand, leaves
from rotadj_emulator._ptx.types import B32, B64, PRED, S32, TYPES, Type
from rotadj_emulator._runtime.copies import CHUNK
from rotadj_emulator._runtime.matrices import (
    DEPTH_FIRST,
    IN_REGISTERS,
    TRANSPOSED,
    B,
    Fragments,
    Shape,
)
from rotadj_emulator._runtime.numbers import FORMATS
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.state import (
    ASYNC_PROXY,
    READS,
    WARP,
    WARP_GROUP,
    WRITES,
    Actor,
    Request,
)


class _Operands:
    """The running thread's `Fragments`, as the instruction fills them."""

    def __init__(self, step: Step, types: list[Type], width: int = WARP, **others: object) -> None:
        step.required("sync")
        step.required("aligned")
        names = (re.fullmatch(r"m(\d+)n(\d+)k(\d+)", each) for each in step.instruction.modifiers)
        found = next(filter(None, names), None) or step.refuse()
        step.has(found[0])
        rows, columns, depth = map(int, found.groups())
        formats = [FORMATS.get(each.name) or step.refuse() for each in types]
        shape = np.zeros((), Shape.dtype)
        sizes = {"rows": rows * WARP // width, "columns": columns, "depth": depth, "width": width}
        fields = {**sizes, "formats": formats, "saturates": step.has("satfinite"), **others}
        for name, value in fields.items():
            shape[name] = value
        self._step, self._record = step, step.frame.buffer(Fragments)
        self.address = self._record.as_word()
        for n, word in enumerate(np.frombuffer(shape.tobytes(), np.uint64).tolist()):
            self.field("shape", 8 * n).store(step.code.word(word))

    def field(self, name: str, further: int = 0) -> Value:
        return self._record.advanced(offset_of(Fragments.dtype, name) + further)

    def put(self, name: str, registers: Operand, element: Type) -> None:
        word = element if element.bits >= 32 else B32
        for n, register in enumerate(leaves(registers)):
            self.field(name, n * word.size).store(self._step.read(register, word))

    def take(self, registers: Operand, element: Type) -> None:
        bits = max(element.bits, 32)
        for n, register in enumerate(leaves(registers)):
            self._step.write(register, self.field("c", n * bits // 8).load(f"i{bits}"))


@opcode("mma", "fs")
def mma(step: Step) -> None:
    step.ignore("row", "col", "rn")
    result, *others = step.types
    # The only product of another layout is Volta's, in which a warp makes four.
    if "m8n8k4" in step.instruction.modifiers and result.bits < 64:
        step.refuse()
    _multiply_fragments(step, [*others, result])


def _multiply_fragments(step: Step, types: list[Type]) -> None:
    operands = _Operands(step, types)
    for name, registers, element in zip("abc", step.operands[1:], types, strict=False):
        operands.put(name, registers, element)
    operands.field("adds").store(step.code.word(1))
    step.frame.runtime("multiply", step.site, operands.address)
    operands.take(step.operands[0], types[-1])


@opcode("wmma", "fsu")
def wmma(step: Step) -> None:
    """Load, store or multiply fragments.

    A fragment's layout is opaque, and here it is that of `mma` for tiles side by side.
    """
    step.ignore("row", "col", "rn")
    action, types = step.required("load", "store", "mma"), step.types
    if action == "mma":
        factors = types[1:3] if len(types) == 4 else [TYPES["f16"]] * 2
        _multiply_fragments(step, [*factors, types[-1], types[0]])
        return
    if step.type.bits < 8:
        step.refuse()
    matrix, stores = min("abcd".index(step.required(*"abcd")), 2), action == "store"
    operands, space = _Operands(step, types * 4), space_of(step)
    pointer, registers = step.operands[:2] if stores else step.operands[1::-1]
    is_transposed = step.has("col") != (matrix == B)
    stride = step.source(2, S32) if step.operands[2:] else step.refuse()
    if stores:
        operands.put("c", registers, step.type)
    access = Access(WRITES if stores else READS, step.type.size, space, pointer)
    count = len(leaves(registers)) * max(32 // step.type.bits, 1)
    call = operands.address, matrix, count, address_of(step, pointer, space), stride
    step.frame.runtime("move_fragment", declared(step, access), *call, is_transposed, stores)
    if not stores:
        operands.take(registers, step.type)


@opcode("wgmma")
def wgmma(step: Step) -> None:
    step.ignore("sync", "aligned")
    action = step.required("fence", "commit_group", "wait_group", "mma_async")
    if action == "commit_group":
        step.frame.runtime("commit", Actor.PRODUCT)
    elif action == "wait_group":
        step.frame.runtime("wait_for_groups", Actor.PRODUCT, step.number(0))
    elif action == "mma_async":
        _multiply_in_a_warp_group(step)


def _multiply_in_a_warp_group(step: Step) -> None:
    (sums, a, b, adds, *others), (result, *factors) = step.operands, step.types
    numbers = [step.number(n) for n in range(4, 4 + len(others))]
    signs, turns = numbers[:2] or [1, 1], [0, 0, *numbers[2:]][-2:]
    places = [TRANSPOSED if turn else DEPTH_FIRST for turn in turns]
    places[0] = IN_REGISTERS if isinstance(a, list) else places[0]
    types, is_negated = [*factors, result, result], signs[0] != signs[1]
    operands = _Operands(step, types, WARP_GROUP, places=places, is_negated=is_negated)
    for n, factor in enumerate((a, b)):
        if isinstance(factor, list):
            operands.put("a", factor, factors[0])
        else:
            operands.field("descriptors", 8 * n).store(step.read(factor, B64))
    operands.put("c", sums, result)
    operands.field("adds").store(step.read(adds, PRED).resized(64))
    site = declared(step, Access(READS | ASYNC_PROXY, CHUNK, "shared", needed=0))
    step.frame.runtime("multiply", site, operands.address)
    operands.take(sums, result)


@opcode("ldmatrix stmatrix")
def move_matrices(step: Step) -> None:
    """Load or store 8 x 8 matrices.

    Lanes 8n to 8n + 7 give the addresses of the rows of matrix n.
    """
    for modifier in ("aligned", "m8n8"):
        step.required(modifier)
    step.required("x1", "x2", "x4")
    stores, is_transposed = step.opcode == "stmatrix", step.has("trans")
    pointer, registers = step.operands if stores else step.operands[::-1]
    base, own = window(step, "shared"), lane(step.frame)
    rows = Exchange(step, address_of(step, pointer, space_of(step)) - base, with_all=True)
    access = Access(WRITES if stores else READS, 2 if is_transposed else 4, "shared")
    group, place = own >> 2, own & 3
    with step.code.when((own < 8 * len(leaves(registers))) & (rows.own & CHUNK - 1).differs(0)):
        step.frame.runtime("complain", Request.BAD_START, step.site, CHUNK)
    for n, register in enumerate(leaves(registers)):
        pairs = (
            [(2 * place + k, 2 * group) for k in (0, 1)] if is_transposed else [(group, 4 * place)]
        )
        addresses = [base + rows.offer_of(8 * n + row, 0) + offset for row, offset in pairs]
        if stores:
            for at, part in zip(addresses, step.read(register, B32).split(len(pairs)), strict=True):
                step.frame.in_machine("value").store(part)
                checked(step, access, at).store(part)
        else:
            parts = [checked(step, access, at).load(f"i{8 * access.size}") for at in addresses]
            step.write(register, joined(parts))


@opcode("movmatrix")
def transpose(step: Step) -> None:
    for modifier in ("aligned", "m8n8", "trans"):
        step.required(modifier)
    own, rows = lane(step.frame).resized(32), Exchange(step, step.source(1, B32), with_all=True)
    words = (rows.offer_of(8 * (own & 3) + 4 * k + (own >> 3), 0) for k in (0, 1))
    is_odd = (own & 4).differs(0)
    step.result(joined([where(is_odd, word >> 16, word).resized(16) for word in words]))
