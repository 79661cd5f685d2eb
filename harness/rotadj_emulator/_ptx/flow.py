"""The flow of control in a function, what that depends on, and walks over any graph."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property, reduce
from itertools import accumulate
from operator import and_
from typing import Any, TypeVar

from rotadj_emulator._ptx.body import Body, Instruction, Label, Line, Operand, leaves
from rotadj_emulator._ptx.declarations import NAME, Variable
from rotadj_emulator._ptx.module import Function, Module

Node = TypeVar("Node")
Key = TypeVar("Key")
Edges = Callable[[Node], Iterable[Node]]

ENDS = "ret", "exit", "trap"
_DECIDE = "bra", "brx", *ENDS

_FROM_MEMORY = "ld", "ldu", "atom", "ldmatrix", "wmma", "wgmma", "mbarrier", "call"
_WORD = re.compile(rf"(?<![\w$]){NAME}")


class Flow:
    """The control-flow graph of a function, over the positions of its instructions."""

    def __init__(self, body: Body) -> None:
        self._instructions = body.instructions
        self._next = [_successors(each, n) for n, each in enumerate(body.instructions)] + [[]]
        before = grouped((later, n) for n, each in enumerate(self._next) for later in each)
        self._previous = [before[n] for n in range(len(self._next))]

    def beyond(self, barriers: list[int], positions: Iterable[int]) -> list[int]:
        """For each position, a bit for the barriers that it comes after and cannot lead back to.

        That tells a thread which went round a barrier from one that returned before it. Both end
        while others wait, and PTX has no word for the difference. But only the first goes on to do
        work that comes after the barrier.
        """
        instructions, by_lines = self._instructions, dict[tuple[Line, ...], int]()
        after, before = (_spread(barriers, each) for each in (self._next, self._previous))
        for each, bits in zip(instructions, after, strict=False):
            by_lines[each.lines] = by_lines.get(each.lines, 0) | bits
        places = [instructions[position].lines for position in barriers]
        without_lines = sum(1 << n for n, lines in enumerate(places) if not lines)

        # The compiler copies and merges the tails of branches, so source lines decide.
        @cache
        def written_after(lines: tuple[Line, ...]) -> int:
            later = (n for n, each in enumerate(places) if each and _is_written_later(lines, each))
            return by_lines[lines] & sum(1 << n for n in later)

        later = {n: written_after(instructions[n].lines) for n in positions}
        return [(after[n] & without_lines | bits) & ~before[n] for n, bits in later.items()]

    def decided_by(self, branch: int) -> set[int]:
        """The positions that a branch may lead round: those before all its ways have met."""
        meetings = self._on_all_ways[branch] & ~(1 << branch)
        ways = closure([branch], lambda at: (n for n in self._next[at] if not meetings >> n & 1))
        return ways - {branch}

    @cached_property
    def _on_all_ways(self) -> list[int]:
        """For each position, a bit for those that every way from there to the end goes through."""
        ways, earlier = [-1] * len(self._next), None
        while earlier != (earlier := ways.copy()):
            for n in reversed(range(len(ways))):
                may_end = not self._next[n] or self._instructions[n].opcode in ENDS
                shared = reduce(and_, (ways[later] for later in self._next[n]), may_end - 1)
                ways[n] = shared | 1 << n
        return ways

    def loop_exits(self) -> set[int]:
        """The positions of the branches that may leave a loop."""
        exits = set[int]()
        for head, ends in depth_first(0, self._next.__getitem__)[1].items():
            body = closure(ends, self._previous.__getitem__, head)
            exits |= {n for n in body if not body.issuperset(self._next[n])}
        return exits


def closure(starts: Iterable[Node], neighbours: Edges[Node], *known: Node) -> set[Node]:
    """The starts, the `known` nodes, and all that the starts reach without passing those."""
    found, pending = set(known), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


def reachable(kernel: Function, module: Module) -> list[Body]:
    """The bodies of a kernel and of every function that it might call."""
    bodies, names = list[Body](), {**module.variables, **module.functions}

    def named_by(user: Any) -> list[Any]:
        if isinstance(user, Function):
            bodies.append(Body(user, module))
            named = (leaf for each in bodies[-1].instructions for leaf in each.leaves)
            return [each for each in named if getattr(each, "space", "") != "reg"]
        # A table of virtual functions is reached through such initialisers.
        words = _WORD.findall(" ".join(getattr(user, "initial", ())))
        return [names[word] for word in words if word in names]

    closure([kernel], named_by)
    for number, each in enumerate(each for body in bodies for each in body.instructions):
        each.number = number
    return bodies


def grouped(pairs: Iterable[tuple[Key, Node]]) -> dict[Key, list[Node]]:
    """For each first of these pairs, all its seconds. Any other key has none."""
    groups = defaultdict(list)
    for key, node in pairs:
        groups[key].append(node)
    return groups


def depth_first(entry: Node, successors: Edges[Node]) -> tuple[list[Node], dict[Node, list[Node]]]:
    """A graph's nodes in reverse postorder, and for each loop's head those that go back to it."""
    latches: dict[Node, list[Node]] = {}
    finished, seen, path, walks = [], {entry}, {entry}, [(entry, iter(successors(entry)))]
    while walks:
        node, rest = walks[-1]
        if (successor := next(rest, None)) is None:
            path.remove(node)
            finished.append(walks.pop()[0])
        elif successor in path:
            latches.setdefault(successor, []).append(node)
        elif successor not in seen:
            seen.add(successor)
            path.add(successor)
            walks.append((successor, iter(successors(successor))))
    return finished[::-1], latches


def live_words(body: Body) -> list[int]:
    """How many 32-bit registers are live at each position, from first mention to last."""
    spans: dict[Variable, list[int]] = {}
    for position, instruction in enumerate(body.instructions):
        for leaf in instruction.leaves:
            if isinstance(leaf, Variable) and leaf.space == "reg":
                spans.setdefault(leaf, [position, position])[1] = position
    changes = [0] * (len(body.instructions) + 1)
    for register, (first, last) in spans.items():
        changes[first] += (words := (register.type.bits + 16) // 32)
        changes[last + 1] -= words
    return list(accumulate(changes))


def _is_written_later(lines: tuple[Line, ...], barrier: tuple[Line, ...]) -> bool:
    own, other = ([line.number for line in reversed(each)] for each in (lines, barrier))
    return all(own) and own >= other


def _successors(instruction: Instruction, position: int) -> list[int]:
    if instruction.opcode not in _DECIDE:
        return [position + 1]
    labels = [each for each in instruction.operands if isinstance(each, Label)]
    targets = [target for label in labels for target in label.targets or [label]]
    positions = [target.position for target in targets if isinstance(target, Label)]
    return positions + [position + 1] * bool(instruction.guard)


def _spread(starts: list[int], neighbours: list[list[int]]) -> list[int]:
    """For each position, a bit for each of the starts that it can be reached from."""
    bits = [0] * len(neighbours)
    for number, start in enumerate(starts):
        bits[start] = 1 << number
    # A walk ends where it brings nothing new, so the start that leads to the others goes first.
    pending = sorted(starts, reverse=starts[0] + 1 in neighbours[starts[0]])
    while pending:
        position = pending.pop()
        for each in neighbours[position]:
            if bits[position] & ~bits[each]:
                bits[each] |= bits[position]
                pending.append(each)
    return bits


def independent_of_data(body: Body) -> set[int]:
    """The positions of the accesses that no loaded value gives an address to, or leads round."""
    flow, instructions = Flow(body), body.instructions
    loaded, branches, count = set[Operand](), set[int](), -1
    decided: set[int] = set()
    """The positions that only some values lead to."""
    while count < (count := len(loaded) + len(decided)):
        for position, each in enumerate(instructions):
            sources = each.leaves[len(each.results) :] + leaves(each.guard or [])
            depends = not loaded.isdisjoint(sources)
            if depends and each.opcode in _DECIDE and position not in branches:
                branches.add(position)
                decided |= flow.decided_by(position)
            if depends or position in decided or _loads(each, body):
                loaded.update(leaf for leaf in each.results if isinstance(leaf, Variable))
    return {n for n, each in enumerate(instructions) if loaded.isdisjoint(_where(each))} - decided


def _loads(instruction: Instruction, body: Body) -> bool:
    is_an_argument = not set(body.function.parameters).isdisjoint(instruction.leaves)
    return instruction.opcode in _FROM_MEMORY and not is_an_argument


def _where(access: Instruction) -> list[Operand]:
    """What says where an access goes, and whether it is made. A value that it moves does not."""
    first = {"st": 0, "red": 0, "ld": 1, "ldu": 1, "atom": 1}.get(access.opcode)
    places = access.operands if first is None else access.operands[first]
    return leaves([places, access.guard or []])
