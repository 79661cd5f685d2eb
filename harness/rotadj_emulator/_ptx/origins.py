"""Where each address comes from, so that an access is held to the array that it was meant for.

Without this, an overrun that lands in a neighbouring array would be a legal address. The analysis
ignores the order of instructions, so it can name too many origins but never too few.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import product
from typing import Any, NamedTuple

from rotadj_emulator._ptx.body import Body, Instruction, Offset, Operand, elements_of, leaves
from rotadj_emulator._ptx.declarations import Immediate, Variable, packed
from rotadj_emulator._ptx.flow import closure, grouped

ANYWHERE, VARIABLES, SHARED, LOCAL = -1, -2, -3, -4
"""The origins that are no parameter: unknown, a module's variable, shared and local memory."""

Origins = frozenset[int]
"""Where a pointer may come from: the four constants, or offsets in the kernel's parameters."""

_OF_SPACE = {"shared": SHARED, "local": LOCAL, "const": VARIABLES, "global": VARIABLES}
_KEEP_POINTERS = "mov cvta cvt add sub mad and or xor selp min max mapa".split()  # noqa: SIM905

_STAGED = "shared"
"""The source of a value from shared memory. It may be any pointer, unless it is added to one."""


class _Added(NamedTuple):
    """A register that is added to a pointer."""

    register: Hashable


class Provenance:
    """The flow of pointers through a kernel and the functions that it calls."""

    def __init__(self, bodies: list[Body]) -> None:
        self._offsets = offsets = dict[Any, int](packed(bodies[0].function.parameters)[0])
        instructions = [each for body in bodies for each in body.instructions]
        self._pointers: set[Operand] = set()
        """The registers that surely hold a pointer."""
        writes = Counter(leaf for each in instructions for leaf in each.results)
        kept = (each for each in instructions if each.opcode in ("mov", "add", "cvta"))
        for each in (each for each in kept if writes[each.leaves[0]] == 1):
            match each.opcode, *each.operands:
                # A struct's fields are read through a register with the parameter's address.
                case "mov", Variable() as own, Variable() as base if base in offsets:
                    offsets[own] = offsets[base]
                case "add", own, Variable() as base, Immediate(int(step)) if base in offsets:
                    offsets[own] = offsets[base] + step
                case "add" | "cvta", *_:
                    if each.opcode == "cvta" or not self._pointers.isdisjoint(each.leaves[1:]):
                        self._pointers.add(each.leaves[0])
        self._sources = grouped(flow for each in instructions for flow in self._flows(each))

    def of(self, address: Operand, space: str | None) -> Origins:
        """The origins of an address in a state space."""
        if space in ("shared", "local"):
            return frozenset([_OF_SPACE[space]])
        seen = closure([(_node(leaf), False) for leaf in leaves(address)], self._behind)
        found = frozenset(node for node, _ in seen if isinstance(node, int))
        return found if found and ANYWHERE not in found else frozenset([ANYWHERE])

    def _behind(self, step: tuple[Hashable, bool]) -> list[tuple[Hashable, bool]]:
        """The sources of a node, each with whether it has been added to a pointer on its way."""
        node, is_added = step
        if isinstance(node, _Added):
            return [(node.register, True)]
        sources = [ANYWHERE] if node == _STAGED and not is_added else self._sources.get(node, ())
        return [(each, is_added) for each in sources]

    def _flows(self, instruction: Instruction) -> Iterator[tuple[Hashable, Hashable]]:
        """Each pair of a target and a source between which an instruction may pass a pointer."""
        opcode, operands = instruction.opcode, instruction.operands
        if opcode == "call":
            results, callee, arguments = call_parts(operands)
            yield from ((leaf, ANYWHERE) for leaf in leaves(results) if isinstance(leaf, Variable))
            for own, given in zip(getattr(callee, "parameters", ()), arguments, strict=False):
                yield own, given if isinstance(given, Variable) else ANYWHERE
        elif opcode == "st" and "param" in instruction.modifiers:
            if isinstance(parameter := leaves(operands[0])[0], Variable):
                yield from ((parameter, _node(leaf)) for leaf in leaves(operands[1]))
        elif opcode == "ld" and "param" in instruction.modifiers:
            for index, leaf in enumerate(_wide(operands[0])):
                yield leaf, self._parameter(operands[1], 8 * index)
        elif opcode in ("ld", "ldu", "atom") or (opcode == "mov" and type(operands[1]) is list):
            source = _STAGED if "shared" in instruction.modifiers else ANYWHERE
            yield from ((leaf, source) for leaf in _wide(operands[0]))
        elif opcode == "add" and len(self._pointers.intersection(operands[1:])) == 1:
            for leaf, each in product(_wide(operands[0]), operands[1:]):
                yield leaf, _node(each) if each in self._pointers else _Added(_node(each))
        elif opcode in _KEEP_POINTERS:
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
    results, callee, *rest = operands if isinstance(operands[0], list) else [[], *operands]
    return elements_of(results), callee, rest[0] if rest and isinstance(rest[0], list) else []
