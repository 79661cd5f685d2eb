"""Where each address comes from, so that an access is held to the array that it was meant for.

Without this, an overrun that lands in a neighbouring array would be a legal address. The analysis
ignores the order of instructions, so it can name too many origins but never too few.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from rotadj_emulator._ptx.body import Body, Instruction, Offset, Operand, leaves
from rotadj_emulator._ptx.declarations import Variable
from rotadj_emulator._ptx.module import Function

ANYWHERE, VARIABLES, SHARED, LOCAL = -1, -2, -3, -4
"""The origins that are no parameter: unknown, a module's variable, shared and local memory."""

Origins = frozenset[int]
"""Where a pointer may come from: the four constants, or offsets in the kernel's parameters."""

_OF_SPACE = {"shared": SHARED, "local": LOCAL, "const": VARIABLES, "global": VARIABLES}
_KEEP_POINTERS = (
    "mov",
    "cvta",
    "cvt",
    "add",
    "sub",
    "and",
    "or",
    "xor",
    "selp",
    "min",
    "max",
    "mapa",
)


def parameter_offsets(kernel: Function) -> tuple[dict[Variable, int], int]:
    """Where each parameter lies in the launch's buffer, and the size of that."""
    offsets, end = {}, 0
    for parameter in kernel.parameters:
        offsets[parameter] = end + -end % parameter.alignment
        end = offsets[parameter] + parameter.size
    return offsets, end


class Provenance:
    """The flow of pointers through a kernel and the functions that it calls."""

    def __init__(self, bodies: list[Body]) -> None:
        self._offsets = parameter_offsets(bodies[0].function)[0]
        self._sources: dict[Hashable, list[Hashable]] = defaultdict(list)
        instructions = [each for body in bodies for each in body.instructions]
        for instruction in instructions:
            for target, source in self._flows(instruction):
                self._sources[target].append(source)

    def of(self, address: Operand, space: str | None) -> Origins:
        """The origins of an address in a state space."""
        if space in ("shared", "local"):
            return frozenset([_OF_SPACE[space]])
        nodes, seen = [_node(leaf) for leaf in leaves(address)], set[Hashable]()
        while nodes:
            if (node := nodes.pop()) not in seen:
                seen.add(node)
                nodes += self._sources.get(node, [])
        found = frozenset(node for node in seen if isinstance(node, int))
        return found if found and ANYWHERE not in found else frozenset([ANYWHERE])

    def _flows(self, instruction: Instruction) -> Iterator[tuple[Hashable, Hashable]]:
        """Each pair of a target and a source between which an instruction may pass a pointer."""
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "call":
            yield from _call_flows(operands)
        elif opcode == "st" and "param" in instruction.modifiers:
            if isinstance(parameter := leaves(operands[0])[0], Variable):
                yield from ((parameter, _node(leaf)) for leaf in leaves(operands[1]))
        elif opcode == "ld" and "param" in instruction.modifiers:
            for index, leaf in enumerate(_wide(operands[0])):
                yield leaf, self._parameter(operands[1], 8 * index)
        elif opcode in ("ld", "ldu", "atom") or (opcode == "mov" and type(operands[1]) is list):
            yield from ((leaf, ANYWHERE) for leaf in _wide(operands[0]))
        elif opcode in (*_KEEP_POINTERS, "mad"):
            sources = leaves(operands[3 if opcode == "mad" else 1 :])
            yield from ((leaf, _node(each)) for leaf in _wide(operands[0]) for each in sources)

    def _parameter(self, address: Operand, further: int) -> Hashable:
        if not (isinstance(address, Offset) and isinstance(address.base, Variable)):
            return ANYWHERE
        if address.base in self._offsets:
            return self._offsets[address.base] + address.offset + further
        return address.base if address.base.space == "param" else ANYWHERE


def _node(leaf: Operand) -> Hashable:
    """An operand's node in the flow of pointers: a register itself, or a variable's origin."""
    if not isinstance(leaf, Variable):
        return None
    return leaf if leaf.space == "reg" else _OF_SPACE.get(leaf.space, ANYWHERE)


def _wide(operand: Operand) -> list[Variable]:
    """The registers that could hold a global address."""
    return [each for each in leaves(operand) if isinstance(each, Variable) and each.size == 8]


def call_parts(operands: list[Operand]) -> tuple[list[Operand], Operand, list[Operand]]:
    """A call's results, its callee and its arguments."""
    results, (callee, *rest) = (
        (operands[0], operands[1:]) if isinstance(operands[0], list) else ([], operands)
    )
    return results, callee, rest[0] if rest and isinstance(rest[0], list) else []


def _call_flows(operands: list[Operand]) -> Iterator[tuple[Hashable, Hashable]]:
    results, callee, arguments = call_parts(operands)
    yield from ((leaf, ANYWHERE) for leaf in leaves(results) if isinstance(leaf, Variable))
    if isinstance(callee, Function):
        for parameter, argument in zip(callee.parameters, arguments, strict=False):
            yield parameter, argument if isinstance(argument, Variable) else ANYWHERE
