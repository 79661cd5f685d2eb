"""Following a value in memory back to the line that stored it, and to what it was computed from."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from rotadj_emulator._device import transfers
from rotadj_emulator._device.hazards import source_line
from rotadj_emulator._device.launches import Launch
from rotadj_emulator._device.transfers import Layout
from rotadj_emulator._hosting import launch_options
from rotadj_emulator._runtime.accesses import READS, WRITES
from rotadj_emulator._runtime.recording import MOST_ACCESSES, MOST_ENTRIES
from rotadj_emulator._runtime.state import MOST_THREADS
from rotadj_emulator._tracing import flows
from rotadj_emulator._tracing.graph import MOST_NODES, Moved, ValueGraph, ancestry, walk
from rotadj_emulator._tracing.logs import Bytes, Log, Node, Result
from rotadj_emulator._tracing.nans import first_maker

__all__ = ["LIMIT", "Layout", "Origin", "Trace", "erasing", "tracing"]

LIMIT = f"{MOST_ENTRIES:,} instructions of warps, and {MOST_ACCESSES:,} accesses of threads"


class Trace:
    """What the launches, the copies and the libraries' operators in a `tracing` block have done."""

    def __init__(self) -> None:
        self._steps: list[Any] = []
        self._load = 0.0

    @property
    def is_whole(self) -> bool:
        """Whether the launches have kept within `LIMIT`. If not, the trace can say nothing."""
        return self._load <= 1

    @cached_property
    def _graph(self) -> ValueGraph:
        return ValueGraph(self._steps)

    @property
    def has_launches(self) -> bool:
        return self._load > 0

    def origin(self, address: int, size: int) -> "Origin | None":
        """Where some bytes came from, or None if nothing has written them."""
        write = self._graph.last_write(int(address), size)
        return write and Origin(self._graph, write)

    def places(self, addresses: np.ndarray, writes: bool) -> list[str]:
        """The lines at which kernels have read any of these addresses, or written them."""
        found, addresses = dict[str | None, None](), np.sort(addresses, None)
        for log in (each for each in self._steps if isinstance(each, Log)):
            starts, is_own = log.accesses["address"], log.kinds & (WRITES if writes else READS) > 0
            ends = map(addresses.searchsorted, (starts, starts + log.accesses["size"]))
            numbers = np.flatnonzero(is_own & np.less(*ends))
            for n in numbers[np.unique(log.accesses["site"][numbers], return_index=True)[1]]:
                found[log.place(log.access(n, writes))] = None
        return list(filter(None, found))

    def idle(self, writes: bool) -> list[str]:
        """The lines with a load, or a store, of global memory that no thread has run."""
        found: dict[str | None, bool] = {}
        for log in (each for each in reversed(self._steps) if isinstance(each, Log)):
            run = set(np.unique(log.accesses["site"]).tolist())
            for n, site in enumerate(log.program.sites):
                if site.access & (WRITES if writes else READS) and ".global" in site.instruction:
                    place = source_line(log.launch.kernel, site.lines)
                    found[place] = found.get(place, True) and n not in run
        return [place for place, is_idle in found.items() if place and is_idle]

    def _add(self, launch: Launch, data: np.ndarray) -> None:
        self._steps.append(log := Log(launch, data))
        self._load += log.load
        if not self.is_whole:
            self._steps.clear()


class Origin:
    """One value in memory, with its store and all that it was computed from."""

    def __init__(self, graph: ValueGraph, write: Bytes) -> None:
        self._graph, self._write = graph, write
        # A copy of a kernel's result, or a cast, says less than the kernel's own store.
        while isinstance(write.step, Moved) and len(sources := graph.sources(write)) == 1:
            write = sources[0]  # type: ignore[assignment]
        self._store = write if isinstance(write.step, Log) else self._write
        self.block = write.step.block(write) if isinstance(write.step, Log) else None
        """The block that stored it, or None if no kernel did."""

    @property
    def store(self) -> tuple[str, str | None]:
        """Who stored the value, and at which line."""
        return self._store.step.who(self._store), self._store.step.place(self._store)

    @cached_property
    def _nodes(self) -> dict[Node, Node | None]:
        return walk([self._write], self._graph.sources)

    @property
    def has_kernel(self) -> bool:
        """Whether any kernel has had a part in the value."""
        return bool(self.block) or any(isinstance(each[0], Log) for each in self._nodes)

    @property
    def is_whole(self) -> bool:
        """Whether the value comes from few enough others that all have been found."""
        return len(self._nodes) < MOST_NODES

    @cached_property
    def _reads(self) -> list[Bytes]:
        reads = (e for e in self._nodes if isinstance(e, Bytes) and not e.is_written)
        return [each for each in reads if not self._graph.sources(each)]

    def _reads_of(self, addresses: np.ndarray) -> Iterator[tuple[Bytes, np.ndarray]]:
        """Each read of some of these elements, with their flat indices."""
        order = np.argsort(addresses, None)
        starts, sizes = np.array([each[2:4] for each in self._reads], int).reshape(-1, 2).T
        ends = addresses.ravel()[order].searchsorted([starts, starts + sizes])
        for read, first, last in zip(self._reads, *ends, strict=True):
            if first < last:
                yield read, order[first:last]

    def uses(self, addresses: np.ndarray) -> np.ndarray:
        """Mark the elements at these addresses that the value comes from."""
        used = np.zeros(addresses.shape, bool)
        for _, indices in self._reads_of(addresses):
            used.flat[indices] = True
        return used

    def loads(self, addresses: np.ndarray) -> list[str]:
        """The lines at which a kernel has read any of these elements, or a copy, for the value."""
        ways = (ancestry(read, self._nodes) for read, _ in self._reads_of(addresses))
        firsts = (next((e for e in way if isinstance(e[0], Log)), None) for way in ways)
        return self._places(self._first_runs(filter(None, firsts)))

    def overlooks(self, addresses: np.ndarray) -> bool:
        """Whether the blocks that have read for the value have read all of these addresses too."""
        reads = (each for each in self._reads if isinstance(each.step, Log))
        blocks = {(each.step, each.step.thread(each) // MOST_THREADS) for each in reads}
        found = np.zeros(addresses.shape, bool)
        for log, block in blocks if len(blocks) <= 8 else ():
            own = log.accesses[log.accesses["thread"] // MOST_THREADS == block]
            for size in np.unique(own["size"]):
                found |= np.isin(addresses // size, own["address"][own["size"] == size] // size)
        return bool(found.all())

    def route(self, addresses: np.ndarray) -> list[str]:
        """Lines that these elements have passed on their way to the value, in their order."""
        reads = (read for read, _ in self._reads_of(addresses))
        passed = walk(reads, lambda node: list(filter(None, [self._nodes[node]])))
        return self._places(self._first_runs(passed))

    def lines(self, of_integers: bool) -> list[str]:
        """The value's lines: those that compute or choose floats, the accesses, and the others."""

        def rank(node: Node) -> int:
            if isinstance(node, Bytes):
                return 1
            is_a_choice = (each := node.instruction).opcode in ("selp", "setp", "shfl")
            return 0 if is_a_choice or flows.is_arithmetic(each) or flows.is_a_product(each) else 2

        firsts = sorted(self._firsts, key=rank)
        return self._places(each for each in firsts if rank(each) < 2 + of_integers)

    def in_order(self, places: Container[str]) -> list[str]:
        """Some of the value's lines, in the order in which they first ran."""
        return [each for each in self._places(self._firsts) if each in places]

    @cached_property
    def _firsts(self) -> list[Node]:
        return self._first_runs(self._nodes)

    def fills(self) -> list[str]:
        """The loads whose default for a masked lane has changed the value.

        A thread's own default is left out, since that is how a border is padded.
        """
        own = self.block and (self._store.step, self._store.step.thread(self._store))
        found = (e for e in walk([self._write], self._effective) if isinstance(e, Result))
        moves = (e for e in found if flows.is_constant([e]) and (e.log, e.log.thread(e)) != own)
        return list(filter(None, dict.fromkeys(e.log.load_into(e) for e in moves)))

    def _effective(self, node: Node) -> list[Node]:
        """The sources of a value, but for the zeros in a sum and the losers of a comparison."""
        if not isinstance(node, Result) or flows.halves(node):
            sources = self._graph.sources(node)
            is_a_sum = isinstance(node, Bytes) and node.is_written and len(sources) > 1
            return [e for e in sources if not (is_a_sum and isinstance(e, Result) and not e.bits)]
        opcode = node.instruction.opcode
        if not flows.is_arithmetic(node.instruction):
            sources = flows.chosen(node) if opcode == "selp" else self._graph.sources(node)
            return [] if flows.is_a_product(node.instruction) else sources
        terms = flows.terms(node)
        if opcode in ("min", "max"):
            best = (min if opcode == "min" else max)(value for value, _ in terms)
            terms = [each for each in terms if each[0] == best]
            terms *= len(terms) == 1
        elif opcode == "mul":
            terms = [e for e in terms if not e[0]] or [e for e in terms if e[0] != 1]
        elif opcode in ("add", "sub", "fma"):  # A zero counts only as in x - mean.
            terms = terms[2:] if opcode == "fma" and not (terms[0][0] and terms[1][0]) else terms
            terms = [each for n, each in enumerate(terms) if each[0] or (opcode, n) == ("sub", 0)]
        return [each for _, sources in terms for each in sources]

    def maker(self, from_finite: bool) -> str | None:
        """In words, where the value was made a NaN or an infinity, from finite operands or not."""
        return first_maker(self._graph, [self._write], from_finite)

    def _first_runs(self, nodes: Iterable[Node]) -> list[Node]:
        """The first of these values that each instruction or transfer has given, in their order."""
        ordered = sorted(nodes, key=self._graph.time, reverse=True)
        firsts = {(type(e), e[0].instruction(e)): e for e in ordered}
        return sorted(firsts.values(), key=self._graph.time)

    @staticmethod
    def _places(nodes: Iterable[Node]) -> list[str]:
        return list(filter(None, dict.fromkeys(node[0].place(node) for node in nodes)))


@contextmanager
def tracing() -> Iterator[Trace]:
    """Record the work inside this `with` block. That makes its launches several times slower."""
    trace = Trace()
    with launch_options("trace", recorded=trace._add):
        transfers.listeners.append(trace._steps)
        try:
            yield trace
        finally:
            transfers.listeners.pop()


@contextmanager
def erasing() -> Iterator[None]:
    """Spoil all that each launch inside this `with` block writes, to show what depends on it.

    The bytes become zeros, which are safe as indices too, unless they are all zeros already.
    """

    def erase(data: np.ndarray, is_written: np.ndarray) -> None:
        data[is_written] = 0 if data[is_written].any() else 0x3C

    with launch_options("trace", wrote=erase):
        yield
