"""The record of a launch as a graph, which is built only where it is walked."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from rotadj_emulator._compiler.program import Logged
from rotadj_emulator._device.hazards import coordinates, source_line
from rotadj_emulator._device.launches import Launch
from rotadj_emulator._ptx.body import Instruction, Negated, Operand
from rotadj_emulator._ptx.declarations import B64, Immediate, Type, pattern_of
from rotadj_emulator._ptx.flow import grouped
from rotadj_emulator._runtime.accesses import READS, WRITES
from rotadj_emulator._runtime.recording import MOST_ACCESSES, MOST_ENTRIES, Recording
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.state import MOST_THREADS, WIDEST_ACCESS


class Result(NamedTuple):
    """Some bytes of one lane of a register, as an entry has written them."""

    log: "Log"
    entry: int
    lane: int
    offset: int
    size: int

    @property
    def instruction(self) -> Instruction:
        return self.log.logged(self.entry).instruction

    @property
    def bits(self) -> int:
        return int(self.log.entries["row"][self.entry, self.lane])


class Bytes(NamedTuple):
    """Some bytes of memory, as one access or one element of a transfer has read or written them."""

    step: Any
    """The `Log`, or the `graph.Moved`."""
    number: int
    address: int
    size: int
    is_written: bool


Node = Result | Bytes


class Log:
    """One recording, with the indices that find the last writer of a register or an address."""

    def __init__(self, launch: Launch, data: np.ndarray) -> None:
        self.launch, self.program = launch, launch.kernel.program
        self.name, whole = f"kernel `{launch.kernel.name}`", data.view(Recording.dtype)
        counts = int(whole["entry_count"][0]), int(whole["access_count"][0])
        self.load = max(counts[0] / MOST_ENTRIES, counts[1] / MOST_ACCESSES)
        """How full the recording is. Past 1, some of it is lost."""
        self.entries = whole["entries"][0, : counts[0]]
        self.accesses = whole["accesses"][0, : counts[1]]
        self.kinds = np.array([e.access for e in self.program.sites], int)[self.accesses["site"]]
        """The `access` bits of each access."""
        self._writers: dict[int, dict[object, list[int]]] = {}

    @cached_property
    def _columns(self) -> dict[str, list[int]]:
        return {name: self.entries[name].tolist() for name in ("thread", "step", "mask")}

    def logged(self, entry: int) -> Logged:
        return self.program.logged[self._columns["step"][entry]]

    def _has(self, entry: int, lane: int) -> int:
        return self._columns["mask"][entry] >> lane & 1

    def thread(self, node: Node) -> int:
        if isinstance(node, Bytes):
            return int(self.accesses["thread"][node.number])
        return self._columns["thread"][node.entry] + node.lane

    def instruction(self, node: Node) -> Instruction:
        if isinstance(node, Result):
            return node.instruction
        return self.logged(min(self.entry_of(node), len(self.entries) - 1)).instruction

    def entry_of(self, node: Node) -> int:
        return node.entry if isinstance(node, Result) else int(self.accesses["entry"][node.number])

    def place(self, node: Node) -> str | None:
        """The source line of a value. That of a library's kernel would tell the user nothing."""
        kernel, lines = self.launch.kernel, self.instruction(node).lines
        return None if kernel.conventions.is_the_librarys else source_line(kernel, lines)

    def load_into(self, node: Result) -> str | None:
        """The line of a load from global memory into the register of a result, if there is one."""
        load = self._loads.get(self.logged(node.entry).target)
        return source_line(self.launch.kernel, load.lines if load else ())

    @cached_property
    def _loads(self) -> dict[object, Instruction]:
        logged = self.program.logged
        return {target: each for each, target, *_ in logged if each.name.startswith("ld.global")}

    def block(self, node: Node) -> tuple[int, ...]:
        return coordinates(self.thread(node) // MOST_THREADS, self.launch.configuration.grid)

    def who(self, node: Node) -> str:
        thread = coordinates(self.thread(node) % MOST_THREADS, self.launch.configuration.block)
        return f"thread {thread} of block {self.block(node)} of {self.name}"

    @cached_property
    def _warps(self) -> dict[int, list[int]]:
        """The entries of each warp, by its first thread."""
        return grouped(zip(self._columns["thread"], count()))

    def history(self, node: Result) -> Iterator[Result]:
        """A result, and those that its thread has had before, from the latest."""
        entries = reversed(self._warps[self._columns["thread"][node.entry]])
        own = (each for each in entries if each <= node.entry and self._has(each, node.lane))
        return (Result(self, each, node.lane, 0, 1) for each in own)

    def writer(self, operand: Operand, entry: int, lane: int) -> Result | None:
        """The result that one lane of an operand holds before an entry's instruction."""
        if isinstance(operand, Negated):
            operand = operand.predicate
        if (warp := self._columns["thread"][entry]) not in self._writers:
            self._writers[warp] = grouped((self.logged(e).target, e) for e in self._warps[warp])
        found = [] if isinstance(operand, list) else self._writers[warp].get(operand, [])
        for n in reversed(range(bisect_left(found, entry - self.logged(entry).place))):
            if self._has(found[n], lane):
                return Result(self, found[n], lane, 0, getattr(operand, "size", 0))
        return None

    def bits(self, operand: Operand, entry: int, lane: int, type: Type = B64) -> int:
        """What an operand holds in one lane before an entry's instruction."""
        if isinstance(operand, Immediate):
            return pattern_of(operand, type)
        writer = self.writer(operand, entry, lane)
        return (writer.bits if writer else 0) ^ isinstance(operand, Negated)

    def accesses_of(self, entry: int, lane: int, kind: int = READS) -> list[Bytes]:
        """One lane's reads or writes, in their order, in an entry's instruction."""
        entry, thread = entry - self.logged(entry).place, self._columns["thread"][entry] + lane
        first, last = self.entries["accesses"][entry - 1] * (entry > 0), self.entries[entry][-1]
        own = (self.accesses["thread"][first:last] == thread) & (self.kinds[first:last] & kind > 0)
        return [self.access(n, kind == WRITES) for n in (first + own.nonzero()[0]).tolist()]

    def access(self, number: int, is_written: bool) -> Bytes:
        address, *_, size, _ = self.accesses[number].item()
        return Bytes(self, number, address, size, is_written)

    def lane(self, node: Node) -> int:
        return self.thread(node) % WARP

    @cached_property
    def _cells(self) -> np.ndarray:
        """The writes, by their cells and then in their order. No access spans two cells."""
        numbers = np.flatnonzero(self.kinds & WRITES)
        cells = self.accesses["address"][numbers] // WIDEST_ACCESS
        order = np.argsort(cells, kind="stable")
        return np.stack([cells[order], numbers[order]])

    def last_write(self, address: int, before: float) -> Bytes | None:
        """The last write to a byte, among the accesses before a number."""
        cell, (cells, numbers) = address // WIDEST_ACCESS, self._cells
        first = cells.searchsorted(cell)
        last = bisect_left(numbers, before, first, cells.searchsorted(cell + 1))
        writes = (self.access(int(numbers[n]), True) for n in reversed(range(first, last)))
        return next((each for each in writes if 0 <= address - each.address < each.size), None)
