"""The tensor cores' instructions. A product hands its rows to `_runtime/matrices.py`."""

import re
from functools import reduce

import numpy as np

from rotadj_emulator._compiler.forms import Access, Argument, Is, Leaf
from rotadj_emulator._compiler.opcodes.warps import exchange
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._llvm import Value, joined, where
from rotadj_emulator._ptx.body import Operand, leaves
from rotadj_emulator._ptx.declarations import B32, B64, PRED, S32, TYPES, Type
from rotadj_emulator._runtime import matrices, ordering
from rotadj_emulator._runtime.accesses import ASYNC_PROXY, READS, WRITES, Actor
from rotadj_emulator._runtime.copies import CHUNK
from rotadj_emulator._runtime.matrices import FORMATS, A, B, C, Scratch, Shape
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.requests import Request
from rotadj_emulator._runtime.rows import WARP


def _sizes(step: Step) -> list[int]:
    """The rows, the columns and the depth in an instruction's name."""
    step.needs("sync", "aligned")
    names = (re.fullmatch(r"m(\d+)n(\d+)k(\d+)", each) for each in step.instruction.modifiers)
    found = next(filter(None, names), None) or step.refuse()
    step.has(found[0])
    return list(map(int, found.groups()))


def _in_scratch(step: Step, name: str) -> Value:
    return step.machine_field("scratch").advanced(offset_of(Scratch.dtype, name))


def _multiply(step: Step, types: list[Type], operands: list[Operand], **others: object) -> None:
    """Multiply. The types and the registers are those of A, B, C and D, which has its own."""
    shape, fragments = np.zeros((), Shape.dtype), list(map(leaves, operands))
    for name, value in {"warps": 1, "saturates": step.has("satfinite"), **others}.items():
        shape[name] = value
    shape["rows"], shape["columns"], shape["depth"] = _sizes(step)
    shape["rows"] //= shape["warps"]
    shape["formats"] = [FORMATS.get(each.name) or step.refuse() for each in types]
    shape["starts"] = np.cumsum([0, *map(len, fragments[:-1])])
    adds = step.uniform(step.source(3, PRED)) if step.opcode == "wgmma" else 1
    words = np.frombuffer(shape.tobytes(), np.uint64).tolist()
    _in_scratch(step, "shape").store(step.code.vector("i64", words))
    _in_scratch(step, "adds").store(step.code.word(adds))
    site, places = step.site, []
    for fragment in fragments:
        for each in fragment:
            index = each.index if isinstance(each, Leaf) and each.space == "reg" else step.refuse()
            (step.form.writes if fragment is fragments[-1] else step.form.reads).append(index)
            places.append(step.place_of(Argument(Is.ROW, index)))
    step.wait(matrices.multiply, site, step.mask, places[0])


@opcode("mma", "fs")
def mma(step: Step) -> None:
    step.ignore("row", "col", "rn")
    result, *others = step.types
    # The only product of another layout is Volta's, in which a warp makes four.
    if "m8n8k4" in step.instruction.modifiers and result.bits < 64:
        step.refuse()
    _multiply(step, [*others, result], [*step.operands[1:4], step.operands[0]])


@opcode("wmma", "fsu")
def wmma(step: Step) -> None:
    """Load, store or multiply fragments.

    A fragment's layout is opaque, and here it is that of `mma` for tiles side by side. One with
    room for more holds its elements twice.
    """
    step.ignore("row", "col", "rn")
    action, types = step.required("load", "store", "mma"), step.types
    if action == "mma":
        factors = types[1:3] if len(types) == 4 else [TYPES["f16"]] * 2
        _multiply(step, [*factors, types[-1], types[0]], [*step.operands[1:4], step.operands[0]])
    elif step.type.bits < 8 or not step.operands[2:]:
        step.refuse()
    else:
        _move_fragment(step, min("abcd".index(step.required(*"abcd")), C), action == "store")


def _move_fragment(step: Step, matrix: int, stores: bool) -> None:
    pointer, registers = step.operands[:2] if stores else step.operands[1::-1]
    type, space = step.type, step.space(pointer)
    access = Access(WRITES if stores else READS, type.size, space, pointer)
    start = step.offset(pointer, space)
    stride = step.source(2, S32).resized(start.bits) * type.size
    step.complain(Request.BAD_START, ((start | stride) & CHUNK - 1).differs(0), CHUNK)
    run, is_transposed = max(32 // type.bits, 1), step.has("col") != (matrix == B)
    addresses = []
    for line, along in _positions(_sizes(step), matrix, run):
        outer, inner = (along, line) if is_transposed else (line, along)
        steps = (step.code.vector(start.type, each) for each in (outer, inner * type.size))
        addresses.append(start + next(steps) * stride + next(steps))
    if stores:
        word = type if type.bits >= 32 else B32
        elements = [part for each in leaves(registers) for part in step.read(each, word).split(run)]
        for at, element in zip(addresses, elements, strict=True):
            step.store_lanes(access, at, [element])
        return
    elements = [step.load_lanes(access, at)[0] for at in addresses] * len(leaves(registers))
    for n, register in enumerate(leaves(registers)):
        step.write(register, joined(elements[n * run :][:run]))


def _positions(sizes: list[int], matrix: int, run: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each element of a fragment, each lane's row, or its column of B, and the other axis."""
    (rows, columns, depth), (group, place) = sizes, divmod(np.arange(WARP), 4)
    tiles, parts = rows // 8, depth // (4 * run)
    if matrix == C:
        pairs = (divmod(n, tiles) for n in range(rows * columns // (2 * WARP)))
        return [(group + 8 * t, 8 * part + 2 * place + odd) for part, t in pairs for odd in (0, 1)]
    if matrix == A:
        registers = [(tile, part) for part in range(parts) for tile in range(tiles)]
    else:
        registers = [(tile, part) for tile in range(columns // 8) for part in range(parts)]
    return [(group + 8 * t, (4 * p + place) * run + n) for t, p in registers for n in range(run)]


@opcode("wgmma")
def wgmma(step: Step) -> None:
    step.ignore("sync", "aligned")
    action = step.required("fence", "commit_group", "wait_group")
    if action == "commit_group":
        step.runtime(ordering.commit, step.mask, Actor.PRODUCT)
    elif action == "wait_group":
        step.runtime(ordering.wait_for_groups, step.mask, Actor.PRODUCT, step.number(0))


@opcode("wgmma.mma_async")
def multiply_in_a_warp_group(step: Step) -> None:
    (sums, a, b, *_), (result, *factors), uniform = step.operands, step.types, step.uniform
    numbers = [step.number(n) for n in range(4, len(step.operands))]
    signs, turns = numbers[:2] or [1, 1], [0, 0, *numbers[2:]][-2:]
    places = [matrices.TRANSPOSED if turn else matrices.DEPTH_FIRST for turn in turns]
    places[0] = matrices.IN_REGISTERS if isinstance(a, list) else places[0]
    for n, factor in enumerate((a, b)):
        if not isinstance(factor, list):
            _in_scratch(step, "descriptors").advanced(8 * n).store(uniform(step.read(factor, B64)))
    step.declare(Access(READS | ASYNC_PROXY, CHUNK, "shared", needed=0))
    operands: list[Operand] = [a if isinstance(a, list) else [], [], sums, sums]
    about = {"warps": 4, "places": places, "is_negated": signs[0] != signs[1]}
    _multiply(step, [*factors, result, result], operands, **about)


@opcode("$register_fence")
def register_fence(step: Step) -> None:
    needs, has_waited = step.warp_field("needs_fence"), step.warp_field("has_waited")
    if step.required("fence", "wait_group") == "fence":
        step.in_warp("needs_fence").store(needs & ~step.mask)
        step.in_warp("has_waited").store(has_waited & ~step.mask)
    else:
        step.in_warp("has_waited").store(has_waited | step.mask)


@opcode("$take_off")
def take_off(step: Step) -> None:
    """Check a product's fence, and give the time from which its registers are in flight."""
    step.complain(Request.REGISTER_UNFENCED, step.warp_field("needs_fence").as_truths(WARP))
    step.result(step.machine_field("time"))


@opcode("$in_flight")
def in_flight(step: Step) -> None:
    """Check that the registers with these shadows have been waited for."""
    latest = reduce(Value.at_least, (step.read(shadow, B64) for shadow in step.operands))
    finished = step.runtime(ordering.products_finished, step.mask)
    step.complain(Request.REGISTER_IN_FLIGHT, latest > finished)
    if step.has("writes"):
        needs = step.warp_field("needs_fence") | step.warp_field("has_waited") & step.mask
        step.in_warp("needs_fence").store(needs)


@opcode("ldmatrix stmatrix")
def move_matrices(step: Step) -> None:
    """Load or store 8 x 8 matrices. Lanes 8n to 8n + 7 give the addresses of matrix n's rows."""
    step.needs("aligned", "m8n8")
    step.required("x1", "x2", "x4")
    stores, is_transposed = step.opcode == "stmatrix", step.has("trans")
    pointer, registers = step.operands if stores else step.operands[::-1]
    space, kind = step.space(pointer), WRITES if stores else READS
    own = step.offset(pointer, space)
    own = own if space == "shared" else (own - step.window("shared")).resized(32)
    rows = exchange(step, own, with_all=True)[1].with_sign(True)
    is_askew = (step.lane_numbers < 8 * len(leaves(registers))) & (rows & CHUNK - 1).differs(0)
    step.complain(Request.BAD_START, is_askew, CHUNK)
    group, place = divmod(np.arange(WARP), 4)

    def addresses(matrix: int, row: np.ndarray, offset: np.ndarray) -> Value:
        return rows.shuffled(8 * matrix + row) + step.code.vector("i32", offset)

    plain = [(group, 4 * place)]
    pairs = [(2 * place + k, 2 * group) for k in (0, 1)] if is_transposed else plain
    access = Access(kind, 4 // len(pairs), "shared")
    for n, register in enumerate(leaves(registers)):
        step.count(Access(kind, 4, "shared"), addresses(n, *plain[0]))
        places = [addresses(n, *pair) for pair in pairs]
        if stores:
            for at, part in zip(places, step.read(register, B32).split(len(pairs)), strict=True):
                step.store_lanes(access, at, [part])
        else:
            step.write(register, joined([step.load_lanes(access, at)[0] for at in places]))


@opcode("movmatrix")
def transpose(step: Step) -> None:
    step.needs("aligned", "m8n8", "trans")
    (_, rows), own = exchange(step, step.source(1, B32), with_all=True), np.arange(WARP)
    words = (rows.shuffled(8 * (own & 3) + 4 * k + (own >> 3)) for k in (0, 1))
    is_odd = (step.lane_numbers & 4).differs(0)
    step.result(joined([where(is_odd, word >> 16, word).resized(16) for word in words]))
