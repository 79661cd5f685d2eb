"""What each kind of instruction computes a value from.

Data is followed byte by byte, but not what decides an address or a branch. Where a rule is not
exact, it names too much and never too little.
"""

import re
import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rotadj_emulator._compiler.opcodes.warps import SHUFFLES, shuffle_source
from rotadj_emulator._ptx.body import Instruction, Operand, leaves
from rotadj_emulator._ptx.declarations import B32, TYPES, Type
from rotadj_emulator._runtime.accesses import WRITES
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.state import WARP_GROUP
from rotadj_emulator._tracing.logs import Bytes, Log, Node, Result

_ARITHMETIC = "add sub mul fma mad div rcp sqrt rsqrt ex2 lg2 sin cos tanh min max abs neg cvt"
_LOADS = "ld", "ldu", "atom", "ldmatrix", "wmma"
_ACROSS_LANES = "vote", "redux", "match", "movmatrix"


@lru_cache(2**14)
def types_of(instruction: Instruction) -> list[Type]:
    return [TYPES[each] for each in instruction.modifiers if each in TYPES]


def is_a_product(instruction: Instruction) -> bool:
    return instruction.opcode in ("mma", "wgmma") or "mma" in instruction.modifiers


@lru_cache(2**14)
def is_arithmetic(instruction: Instruction) -> bool:
    """Whether an instruction computes floats from the floats in its own lane."""
    kinds = {each.kind for each in types_of(instruction)}
    return instruction.opcode in _ARITHMETIC.split() and kinds == {"f"}


def number(bits: int, type: Type, offset: int = 0) -> float:
    """The float at a byte of a register. Those of 8 bits all count as 1."""
    type, bits = type.lane, bits >> offset // type.lane.size * type.lane.bits
    if type.bits < 16:
        return 1.0
    bits, size = (bits << 16, 4) if type.name == "bf16" else (bits, type.size)
    data = (bits % 256**size).to_bytes(size, "little")
    return struct.unpack("<" + {2: "e", 4: "f", 8: "d"}[size], data)[0]


def terms(node: Result) -> list[tuple[float, list[Node]]]:
    """The operands of one float that `is_arithmetic` gives, each with where it comes from."""
    log, types, operands = node.log, types_of(node.instruction), node.instruction.operands[1:]
    type, part = types[-1], node.offset // types[0].lane.size
    if types[0].lane != types[0] and type.lane == type:  # Two numbers are packed, the last first.
        operands = operands[1 - part % 2 :][:1]
    offset = part * type.lane.size * (type.lane != type)
    values = (number(log.bits(e, node.entry, node.lane, type), type, offset) for e in operands)
    sources = (_cut([each], type.size, offset, type.lane.size) for each in _held(node, operands))
    return list(zip(values, sources, strict=True))


def halves(node: Result) -> list[Node]:
    """The two floats of a packed pair, if a node has bytes of both."""
    types = types_of(node.instruction)
    is_packed = is_arithmetic(node.instruction) and types[0].lane != types[0]
    if is_a_product(node.instruction):
        is_packed = types[0].name == "f16"
    size = types[0].lane.size if is_packed else node.size
    starts = range(node.offset, node.offset + node.size, size) if node.size > size else ()
    return [node._replace(offset=start, size=size) for start in starts]


def of_result(node: Result) -> list[Node]:
    """What some bytes of a register were computed from."""
    log, entry, lane, offset, size = node
    each, target, _, sources = log.logged(entry)
    if pair := halves(node):
        return pair
    if is_arithmetic(each):
        return [source for _, found in terms(node) for source in found]
    if is_a_product(each):
        return [source for _, found in factors(node) for source in found]
    if each.opcode in _LOADS and (reads := log.accesses_of(entry, lane)):
        width = types_of(each)[-1].size if each.opcode in _LOADS[:3] else getattr(target, "size", 4)
        start = leaves(each.operands[0]).index(target) * width + offset  # type: ignore[arg-type]
        start %= len(reads) * reads[0].size  # A fragment may hold its elements twice.
        return _cut(reads, reads[0].size, start, min(size, width - offset))
    if each.opcode == "mov":
        (targets, parts), whole = map(leaves, each.operands), types_of(each)[0].size
        start = targets.index(target) * whole // len(targets) + offset  # type: ignore[arg-type]
        return _cut(_held(node, parts), whole // len(parts), start, size)
    if each.opcode == "selp":
        return chosen(node) + _whole(_held(node, each.operands[3:]))
    if each.opcode == "shfl":
        return _cut(_held(node, each.operands[1:2], _shuffled_lane(node)), 4, offset, size)
    if each.opcode == "prmt" and each.modifiers == ["b32"]:
        selector, both = log.bits(each.operands[3], entry, lane), _held(node, each.operands[1:3])
        picks = (selector >> 4 * n & 7 for n in range(offset, offset + size))
        return [source for pick in picks for source in _cut(both, 4, pick, 1)]
    if getattr(target, "space", "") == "param":  # It may be filled one field at a time.
        sources = [*sources, target] if each.opcode == "st" else sources  # type: ignore[list-item]
    lanes = range(WARP) if each.opcode in _ACROSS_LANES else [lane]
    return [source for n in lanes for source in _whole(_held(node, sources, n))]


def of_write(node: Bytes) -> list[Node]:
    """What a kernel's store, atomic or copy has written some bytes from."""
    log: Log = node.step
    each, entry, lane = log.instruction(node), log.entry_of(node), log.lane(node)
    offset = node.address - log.access(node.number, True).address
    if each.opcode == "cp":  # The site before is the copy's load, unless it fills with zeros.
        site, thread = log.accesses[["site", "thread"]][node.number].item()
        for n in reversed(range(max(node.number - 2 * WARP, 0), node.number)):
            if log.accesses[n]["thread"] == thread and log.accesses[n]["entry"] == entry:
                read = log.access(n, False) if log.accesses[n]["site"] == site - 1 else None
                old = [node._replace(is_written=False)] * ("reduce" in each.modifiers)
                return _cut([read], 16, offset, node.size) + old
        return []
    writes = [write.number for write in log.accesses_of(entry, lane, WRITES)]
    offset += writes.index(node.number) * log.access(node.number, True).size
    parts, types = leaves(each.operands[1 + (each.opcode == "atom") :][:1]), types_of(each)
    if "cas" in each.modifiers:
        parts = leaves(each.operands[3])
    width = max(types[-1].size, 4 * (each.opcode in ("wmma", "stmatrix"))) if types else 1
    found = _cut([log.writer(part, entry, lane) for part in parts], width, offset, node.size)
    updates = each.opcode in ("atom", "red") and not {"exch", "cas"} & {*each.modifiers}
    return found + [node._replace(is_written=False)] * updates


def is_constant(nodes: list[Node]) -> bool:
    """Whether these values are numbers of the kernel's code, which have only been moved."""
    moves = [e for e in nodes if isinstance(e, Result) and e.instruction.opcode == "mov"]
    return moves == nodes and all(is_constant(of_result(each)) for each in moves)


def chosen(node: Result) -> list[Node]:
    """The operand that a `selp` has picked."""
    _, yes, no, choice = node.instruction.operands
    picked = yes if node.log.bits(choice, node.entry, node.lane) else no
    return _cut(_held(node, [picked]), 16, node.offset, node.size)


def factors(node: Result) -> list[tuple[Type, list[Node]]]:
    """The row of A, the column of B and the element of C behind one result of a tensor core.

    `_runtime/matrices.py` explains the fragments.
    """
    log, each, types = node.log, node.instruction, types_of(node.instruction)
    sizes = re.search(r"m(\d+)n(\d+)k(\d+)", each.name)
    (rows, columns, depth), is_wide = map(int, sizes.groups()), each.opcode == "wgmma"  # type: ignore[union-attr]
    sums, a, b, c = each.operands[:4]
    if is_wide:
        adds, rows = log.bits(c, node.entry, node.lane), rows // 4
        c, types = sums if adds else [], [*types, types[0]]
    kinds = types[1:3] if len(types) == 4 else [TYPES["f16"]] * 2
    tiles, parts = rows // 8, depth // (4 * max(32 // kinds[0].bits, 1))
    n = log.logged(node.entry).place
    n = 2 * n + node.offset // 2 if types[0].size == 2 else n
    (right, down), row, column = divmod(n // 2, tiles), node.lane // 4, node.lane % 4 * 2 + n % 2

    def line(registers: list[Operand], group: int) -> list[Node]:
        return [e for k in range(4) for e in _whole(_held(node, registers, 4 * group + k))]

    if is_wide:
        chunks, turns = _chunks(node, columns), [0, 0, *(e.value for e in each.operands[6:])][-2:]  # type: ignore[union-attr]
        first = log.thread(node) % WARP_GROUP // WARP * rows + 8 * down + row
        of_b = _in_shared(log, chunks[-2 * columns :], 8 * right + column, turns[1])
    else:
        of_b = line(leaves(b)[right * parts :][:parts], column)
    if isinstance(a, list):
        of_a = line(a[down::tiles][:parts], row)
    else:
        of_a = _in_shared(log, chunks, first, turns[0])
    size = types[-1].size
    of_c = _cut(_held(node, leaves(c)), max(size, 4), n * size, size)
    return [(kinds[0], of_a), (kinds[1], of_b), (types[-1], of_c)]


def _chunks(node: Result, columns: int) -> list[int]:
    """The loads of a `wgmma`'s factors. The last of its four warps to come has made them all."""
    log, count = node.log, 2 * columns + 128 * (not isinstance(node.instruction.operands[1], list))
    found = _loads_of(log, node.instruction.number, log.thread(node) // WARP_GROUP)
    return found[: found.searchsorted(log.entries["accesses"][node.entry])][-count:].tolist()


@lru_cache(64)
def _loads_of(log: Log, instruction: int, group: int) -> np.ndarray:
    site = next(n for n, each in enumerate(log.program.sites) if each.number == instruction)
    is_own = log.accesses["thread"] // WARP_GROUP == group
    return np.flatnonzero(is_own & (log.accesses["site"] == site))


def _in_shared(log: Log, chunks: list[int], line: int, is_transposed: object) -> list[Node]:
    """One line of a factor in shared memory. Each eight lines have sixteen chunks."""
    tile = [log.access(n, False) for n in chunks[line // 8 * 16 :][:16]]
    if is_transposed:
        return [each._replace(address=each.address + line % 8 * 2, size=2) for each in tile]
    return [*tile[line % 8 :: 8]]


def _shuffled_lane(node: Result) -> int:
    each, own = node.instruction, node.lane
    distance, control = (node.log.bits(e, node.entry, own, B32) for e in each.operands[2:4])
    (mode,) = set(SHUFFLES).intersection(each.modifiers)
    source, is_inside = shuffle_source(mode, own, distance, control)
    return source if is_inside else own


def _held(node: Result, operands: Sequence[Operand], lane: int | None = None) -> list[Node | None]:
    lane = node.lane if lane is None else lane
    return [node.log.writer(each, node.entry, lane) for each in operands]


def _whole(nodes: list[Node | None]) -> list[Node]:
    return list(filter(None, nodes))


def _cut(parts: Sequence[Node | None], width: int, start: int, size: int) -> list[Node]:
    """Some bytes of parts that lie end to end, each in so many. A constant's part is None."""
    found: list[Node] = []
    for n in range(start // width, min(-(-(start + size) // width), len(parts))):
        if part := parts[n]:
            first = max(start - n * width, 0)
            count = min(start + size - n * width, width, part.size) - first
            if count > 0 and isinstance(part, Result):
                found.append(Result(part.log, part.entry, part.lane, first, count))
            elif count > 0 and isinstance(part, Bytes):
                found.append(Bytes(part.step, part.number, part.address + first, count, False))
    return found
