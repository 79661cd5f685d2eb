"""Finding the instruction that first made a NaN or an infinity which has reached memory."""

import math
import sys
from collections.abc import Iterable
from functools import partial
from itertools import takewhile

import numpy as np

from rotadj_emulator._device.launches import Launch
from rotadj_emulator._device.memory import bytes_at
from rotadj_emulator._ptx.declarations import F32, F64, Type
from rotadj_emulator._runtime.accesses import WRITES
from rotadj_emulator._tracing import flows
from rotadj_emulator._tracing.graph import ValueGraph, walk
from rotadj_emulator._tracing.logs import Log, Node, Result

_TOPS = 0x7C00, 0x7E00, 0x7F80, 0x7FC0, 0x7FF0, 0x7FF8, 0x7FFF
"""The top 16 bits, with no sign, of the infinities and NaNs that arithmetic makes in any format."""

Makers = dict[Result, tuple[float, list[float] | None]]
"""Instructions with their results and operands. A constant, as `log` gives for zero, has None."""


def first_maker(graph: ValueGraph, roots: Iterable[Node], from_finite: bool = True) -> str | None:
    """In words, where these values were first made a NaN or an infinity from finite operands.

    Without `from_finite`, it is where they were first made a NaN from infinities.
    """
    makers: Makers = {}
    walk(roots, partial(_not_finite, graph, makers))
    for node in sorted(makers, key=lambda each: (graph.time(each), each.lane)):
        # A compiler may move a select to the line that uses it, but leaves its test.
        is_chosen = node.instruction.opcode == "selp"
        last = next(iter(graph.sources(node)[::-1] * is_chosen), node)
        place = next(filter(None, map(node.log.place, node.log.history(last))), None)  # type: ignore[arg-type]
        (result, operands), what = makers[node], f"`{node.instruction.name}`"
        if operands is None:
            what, operands = "the line", _given_to_the_line(graph, node, place) or None
        if operands is not None and all(map(math.isfinite, operands)) == from_finite:
            given = " and ".join(f"{each:.6g}" for each in operands) or "finite factors"
            how = f"where {what} gives {result} for {given}, in {node.log.who(node)}"
            return f"at {place or 'no line of the source'}, {how}"
    return None


def _not_finite(graph: ValueGraph, makers: Makers, node: Node) -> list[Node]:
    """The sources of a value that may be why it is not finite. This also adds to `makers`."""
    if not isinstance(node, Result) or flows.halves(node):
        return graph.sources(node)
    each = node.instruction
    if each.opcode in ("selp", "mov"):
        found = flows.chosen(node) if each.opcode == "selp" else graph.sources(node)
        type = flows.types_of(each)[0]
        is_a_float = type.kind == "f" or any(getattr(e, "pattern", None) for e in each.leaves)
        number = flows.number(node.bits, F64 if type.bits == 64 else F32)
        if is_a_float and not math.isfinite(number) and flows.is_constant(found):
            makers[node] = number, None
            return []
        return found
    is_a_product = flows.is_a_product(each) and flows.types_of(each)[0].kind == "f"
    if not (is_a_product or flows.is_arithmetic(each)):
        return [] if each.opcode in ("cvt", "setp", "set") else graph.sources(node)
    if math.isfinite(result := flows.number(node.bits, flows.types_of(each)[0], node.offset)):
        return []
    if is_a_product:
        found = [e for type, row in flows.factors(node) for e in row if _is_suspect(e, type)]
        makers |= {} if found else {node: (result, [])}
        return found
    values, sources = zip(*flows.terms(node), strict=True)
    found = [e for v, own in zip(values, sources, strict=True) if not math.isfinite(v) for e in own]
    if all(map(math.isfinite, values)) or (math.isnan(result) and not any(map(math.isnan, values))):
        makers[node] = result, list(values)
    if each.opcode == "fma" and math.isinf(values[1]) and flows.is_constant(found):
        makers[node] = result, None
        return []
    return found


def _given_to_the_line(graph: ValueGraph, node: Result, place: str | None) -> list[float]:
    """The floats from which a line has come to give a constant, if they are why it has."""

    def is_inside(each: Node) -> bool:
        is_computed = isinstance(each, Result) and each.instruction.opcode != "ld"
        return is_computed and (each == node or each[0].place(each) in (None, place))

    # A test that only decides a branch is not among the sources.
    before = takewhile(is_inside, node.log.history(node))
    for roots in [node], [each for each in before if each.instruction.opcode == "setp"]:
        users, found = walk(roots, lambda each: graph.sources(each) * is_inside(each)), {}
        for each, user in users.items():
            if isinstance(each, Result) and not (is_inside(each) or flows.is_constant([each])):
                types = flows.types_of(user.instruction)  # type: ignore[union-attr]
                if types and types[-1].kind == "f" and user.instruction.opcode != "selp":  # type: ignore[union-attr]
                    found[graph.time(each)] = flows.number(each.bits, types[-1], each.offset)
        if found:
            return [found[time] for time in sorted(found)]
    return []


def _is_suspect(node: Node, type: Type) -> bool:
    """Whether part of a tensor core's operand is not finite, or is not known to be."""
    if not isinstance(node, Result):
        return True
    offsets = range(node.offset, node.offset + node.size, type.size)
    return not all(math.isfinite(flows.number(node.bits, type, each)) for each in offsets)


class FirstNan:
    """The receiver of recordings for `--first-nan`, which prints a line for a launch at most."""

    _told = 0
    """The launch that has last had its line."""

    def __call__(self, launch: Launch, data: np.ndarray) -> None:
        if launch.grid_id == self._told:
            return
        log = Log(launch, data)
        found = log.load <= 1 and first_maker(ValueGraph([log]), _suspects(log))
        words = found and f"the first NaN or infinity is made {found}"
        if log.load > 1:
            words = f"--first-nan cannot follow {log.name}, since one block runs too long"
        if words:
            self._told = launch.grid_id
            sys.stdout.flush()
            print(f"rotadj: {words}", file=sys.stderr, flush=True)


def _suspects(log: Log) -> list[Node]:
    """The first writes to global memory that may have left a float there which is not finite."""
    numbers = np.flatnonzero((log.kinds & WRITES > 0) & (log.accesses["is_global"] > 0))
    addresses, sizes = log.accesses["address"][numbers], log.accesses["size"][numbers]
    found, start = [], int(addresses.min(initial=2**62)) & -2
    for offset in range(0, sizes.max(initial=0) - 1, 2):
        own = np.flatnonzero(sizes > offset + 1)
        words = bytes_at(start, int(addresses.max()) + 64 - start & -2).view(np.uint16)
        tops = words[(addresses[own] + offset - start) // 2] & 0x7FFF
        found += [(int(numbers[n]), offset) for n in own[np.isin(tops, _TOPS)][:4096]]
    writes = ((log.access(number, True), offset) for number, offset in sorted(found)[:4096])
    return [each._replace(address=each.address + offset, size=2) for each, offset in writes]
