"""Giving each register a row, which others use before and after its life.

A lane keeps to its own place in each row, so lanes that have parted do not disturb each other. That
holds only while a row is reused at one width.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from heapq import heappop, heappush

from rotadj_emulator._compiler.basic_blocks import BasicBlock
from rotadj_emulator._compiler.statements import Statement
from rotadj_emulator._ptx.body import predicate_of
from rotadj_emulator._ptx.declarations import PRED, Variable
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.state import ROWS


class Lives:
    """When each register of one function holds a value that may still be read."""

    def __init__(
        self, blocks: dict[BasicBlock, list[Statement]], fixed: Container[Variable]
    ) -> None:
        self.spans: dict[Variable, list[int]] = {}
        """The first and the last position of each life."""
        self._numbers: dict[Variable, int] = {}
        """A bit for each register that lives from one block to another."""
        self._fixed, self._position = fixed, 0
        read, written, places = {}, {}, {}
        for block, statements in blocks.items():
            first = self._position
            read[block], written[block] = self._scan(statements)
            places[block] = first, self._position
        self._variables = list(self._numbers)
        dead = {each: sum(self._numbers.get(v, 0) for v in written[each]) for each in blocks}
        self._entering, leaving = read.copy(), dict.fromkeys(blocks, 0)
        is_settled = False
        while not is_settled:
            is_settled = True
            for block in reversed(blocks):
                for successor in block.successors:
                    leaving[block] |= self._entering[successor]
                live = read[block] | leaving[block] & ~dead[block]
                is_settled &= live == self._entering[block]
                self._entering[block] = live
        for side, lives, order in ((0, self._entering, blocks), (1, leaving, reversed(blocks))):
            seen = 0
            for block in order:
                for variable in self._named(lives[block] & ~seen):
                    span = self.spans[variable]
                    span[side] = (max if side else min)(span[side], places[block][side])
                seen |= lives[block]

    def _scan(self, statements: list[Statement]) -> tuple[int, set[Variable]]:
        """The registers that a block reads before it writes them, and those that it writes."""
        spans, fixed, read, written = self.spans, self._fixed, 0, set[Variable]()
        for statement in statements:
            position = self._position = self._position + 1
            sources, targets = statement.reads, statement.writes
            if guard := statement.instruction.guard:  # The other lanes keep their old values.
                sources += [*targets, predicate_of(guard)]
            for variable in sources:
                if variable not in written and variable not in fixed:
                    read |= self._numbers.setdefault(variable, 1 << len(self._numbers))
            written.update(targets)
            for variable in sources + targets:
                if variable in spans:
                    spans[variable][1] = position
                elif variable not in fixed:
                    spans[variable] = [position, position]
        self._position += 1
        return read, written

    def _named(self, bits: int) -> Iterator[Variable]:
        while bits:
            yield self._variables[(bits & -bits).bit_length() - 1]
            bits &= bits - 1

    def at(self, block: BasicBlock) -> list[Variable]:
        """The registers that are alive where a block begins."""
        return list(self._named(self._entering[block]))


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
