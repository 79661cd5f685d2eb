"""Giving each register a row, which others use before and after its life.

A lane keeps to its own place in each row, so lanes that have parted do not disturb each other. That
holds only while a row is reused at one width.
"""

from collections import defaultdict
from collections.abc import Set
from heapq import heappop, heappush
from itertools import count

from rotadj_emulator._compiler.basic_blocks import BasicBlock
from rotadj_emulator._compiler.statements import Statement
from rotadj_emulator._ptx.declarations import PRED, Variable
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.state import ROWS


class Lives:
    """When each register of one function holds a value that may still be read."""

    def __init__(self, blocks: dict[BasicBlock, list[Statement]], fixed: Set[Variable]) -> None:
        self.spans: dict[Variable, list[int]] = {}
        """The first and the last position of each life."""
        self._entering = entering = dict[BasicBlock, set[Variable]]()
        written, places, positions = {block: set(fixed) for block in blocks}, {}, count()
        for block, statements in blocks.items():
            first, entering[block] = next(positions), set()
            for statement, position in zip(statements, positions, strict=False):
                sources, targets = statement.reads, statement.writes
                if statement.instruction.guard:  # The other lanes keep their old values.
                    sources += [*targets, statement.instruction.predicate]
                entering[block] |= set(sources) - written[block]
                written[block].update(targets)
                for variable in sources + targets:
                    self.spans.setdefault(variable, [position, position])[1] = position
            places[block] = first, next(positions)
        edges, size = [(block, later) for block in blocks for later in block.successors], -1
        while size < (size := sum(map(len, entering.values()))):
            for block, later in reversed(edges):
                entering[block] |= entering[later] - written[block]
        # Only a way back can carry a life past its first or its last mention.
        for block, head in edges:
            for variable in entering[head] if places[head] <= places[block] else ():
                first, last = self.spans[variable]
                self.spans[variable] = [min(first, places[head][0]), max(last, places[block][1])]

    def at(self, block: BasicBlock) -> list[Variable]:
        """The registers that are alive where a block begins, but for the `fixed` ones."""
        return [each for each in self.spans if each in self._entering[block]]


def _row_bytes(variable: Variable) -> int:
    return 4 if variable.type == PRED else variable.size * WARP


class Rows:
    """The rows of a kernel's registers, as offsets from their warp."""

    def __init__(self) -> None:
        self.offsets: dict[Variable, int] = {}
        self.end = ROWS
        self._free: dict[int, list[int]] = defaultdict(list)

    def keep(self, variable: Variable) -> None:
        """Give a register a row that nothing else has."""
        size = _row_bytes(variable)
        if not (free := self._free[size]):  # Rows start on cache lines, which small ones share.
            free += range(self.end, self.end + max(size, 64), size or 64)[::-1]
            self.end += size + -size % 64
        self.offsets[variable] = free.pop()

    def share(self, lives: Lives) -> None:
        """Give rows to the other registers of a function. Its callers' rows are not reused."""
        self._free.clear()
        alive: list[tuple[int, int, int]] = []
        for variable, (first, last) in sorted(lives.spans.items(), key=lambda each: each[1][0]):
            while alive and alive[0][0] < first:
                _, size, offset = heappop(alive)
                self._free[size].append(offset)
            if variable not in self.offsets:
                self.keep(variable)
                heappush(alive, (last, _row_bytes(variable), self.offsets[variable]))
