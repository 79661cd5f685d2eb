"""What the warps of some launches have executed, and what that would ask of a real card."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from rotadj_emulator import _cards
from rotadj_emulator._compiler.program import Counted
from rotadj_emulator._device.assembler import Assembly, assemble
from rotadj_emulator._device.hazards import source_line
from rotadj_emulator._device.launches import Launch
from rotadj_emulator._hosting import active, launch_options
from rotadj_emulator._ptx.flow import grouped
from rotadj_emulator._runtime.counters import SECTOR_BYTES
from rotadj_emulator._runtime.rows import WARP

__all__ = ["Assembly", "Counts", "Executed", "Occupancy", "Profile", "Rates", "Run"]
__all__ += ["assemble", "compared_constants", "profiling", "reach", "unrun_lines"]

MOST_WARPS = _cards.THREADS_PER_MULTIPROCESSOR // WARP
SCHEDULERS = 4
"""A multiprocessor's warp schedulers. Each issues one instruction a clock."""


class Rates(NamedTuple):
    """What one multiprocessor can do in a clock. Its L1 serves lines, or one shared pass."""

    memory_bytes: float
    l2_bytes: float
    tensor_flops: int
    """The tensor cores' operations on 16-bit factors."""
    instructions: int = SCHEDULERS
    lines: float = 1.1
    """The lines of global memory. A naive SGEMM's published time on an A6000 shows 1.05."""

    @classmethod
    def of(cls, card: _cards.Card) -> "Rates":
        """Estimate a card's rates from those measured on an H100.

        An H100 copies 3.0 TB/s, which is 89.5% of what its bus can carry, and reads 4.9 from L2.
        Another card is taken to reach that share of its bus, and as much from L2 in a clock.
        """
        copied = 0.895 * 2 * card.memory_clock_khz * 5120 / 8
        tensor_flops = 4096 if card.architecture >= 90 else 2048
        return cls(copied / card.multiprocessors / card.clock_khz, 18.7, tensor_flops)


class Counts(NamedTuple):
    """Totals of what was executed. An instruction or a request counts once for each warp."""

    instructions: int
    global_lines: int
    global_sectors: int
    shared_passes: int

    def clocks(self, least_bytes: int, rates: Rates | None = None) -> dict[str, float]:
        """The clocks that each resource would need alone. They are for comparing, not a time."""
        rates = rates or Rates.of(_cards.CARDS[_cards.CARD_NAMES[0]])
        return {
            "memory": least_bytes / rates.memory_bytes,
            "instructions": self.instructions / rates.instructions,
            "L1 and shared memory": self.global_lines / rates.lines + self.shared_passes,
        }


class Executed(NamedTuple):
    """One PTX instruction and its counts. `counters.Tally` explains those from `executions` on."""

    place: str
    name: str
    is_guarded: bool
    live_words: int
    executions: int
    lanes: int
    lines: int
    sectors: int
    least_sectors: int
    used_bytes: int
    l2_sectors: int
    passes: int
    least_passes: int
    local_bytes: int

    @property
    def l2_bytes(self) -> int:
        return self.l2_sectors * SECTOR_BYTES

    @property
    def tensor_flops(self) -> int:
        """Its multiplications plus additions on the tensor cores. Four warps share a `wgmma`."""
        if not (found := re.match(r"(wg)?mma\..*\bm(\d+)n(\d+)k(\d+)", self.name)):
            return 0
        flops = 2 * math.prod(map(int, found.groups()[1:]))
        return self.executions * flops // (4 if found[1] else 1)

    def tensor_clocks(self, rates: Rates) -> float:
        """The clocks that the tensor cores would need, by the width of the factors.

        The first type in the instruction's name is the result's, and the second is a factor's.
        """
        if not self.tensor_flops:
            return 0
        factor = re.findall(r"\.(?:[bt]?f|[sub])(\d+)\b|\.e\dm\d", self.name)[1]
        return self.tensor_flops * int(factor or 8) / 16 / rates.tensor_flops


class Occupancy(NamedTuple):
    """What one multiprocessor can hold of a kernel at once."""

    blocks: int
    warps: int
    limit: str
    """What sets the limit: "warps" at full occupancy, "registers", "shared memory" or "blocks"."""

    @property
    def share(self) -> float:
        """The resident warps, as a fraction of the most that a multiprocessor can hold."""
        return self.warps / MOST_WARPS


class Run(NamedTuple):
    """The launches of one kernel with one grid and block."""

    kernel: str
    ptx: str
    symbol: str
    card: _cards.Card
    blocks: int
    threads: int
    """The threads of one block."""
    shared_bytes: int
    """The shared memory of one block, static and dynamic."""
    instructions: list[Executed]
    """The instructions that were executed, in the order of the PTX."""

    def occupancy(self, registers: int | None) -> Occupancy:
        """The occupancy, as CUDA's calculator has it. Unknown registers limit nothing."""
        most = self.card.blocks_by_limit(self.threads, registers or 1, self.shared_bytes)
        limit = min(most, key=most.__getitem__)
        return Occupancy(most[limit], most[limit] * -(-self.threads // WARP), limit)


class Profile:
    """The counts of some launches."""

    def __init__(self) -> None:
        self.launches: list[tuple[str, str]] = []
        """The PTX and the symbol of each launch's kernel."""
        self._sums: dict[object, tuple[Launch, list[Counted], np.ndarray]] = {}

    def _add(self, launch: Launch, tallies: np.ndarray) -> None:
        kernel, table = launch.kernel, tallies.view(np.int64).reshape(len(tallies), -1)
        self.launches.append((kernel.library.module.text, kernel.function.name))
        first = launch, kernel.program.counted, np.zeros_like(table)
        self._sums.setdefault((self.launches[-1], launch.configuration), first)[2][...] += table

    @property
    def runs(self) -> list[Run]:
        return [_run_of(*each) for each in self._sums.values()]

    @property
    def by_line(self) -> dict[str, Counts]:
        lines = grouped((each.place, each) for run in self.runs for each in run.instructions)
        return {place: _counts_of(instructions) for place, instructions in lines.items()}

    @property
    def total(self) -> Counts:
        return _counts_of(each for run in self.runs for each in run.instructions)


def _run_of(launch: Launch, counted: list[Counted], table: np.ndarray) -> Run:
    kernel, shape, tallies = launch.kernel, launch.configuration, table.tolist()
    places = {lines: source_line(kernel, lines) for lines in {each.lines for each in counted}}
    instructions, nowhere = [], f"no line of `{kernel.name}`"
    for (lines, block, *about), own in zip(counted, tallies, strict=True):
        # A tally opens with `executions` and `lanes`, which only the head of a basic block has.
        if (head := tallies[block][:2])[0]:
            instructions.append(Executed._make([places[lines] or nowhere, *about, *head, *own[2:]]))
    code = kernel.name, kernel.library.module.text, kernel.function.name
    sizes = math.prod(shape.grid), shape.threads, kernel.static_shared + shape.dynamic_shared
    return Run(*code, launch.card, *sizes, instructions)


def _counts_of(instructions: Iterable[Executed]) -> Counts:
    rows = [(each.executions, each.lines, each.sectors, each.passes) for each in instructions]
    return Counts(*map(sum, zip((0, 0, 0, 0), *rows, strict=True)))


@contextmanager
def profiling() -> Iterator[Profile]:
    """Count what the launches inside this `with` block execute."""
    profile = Profile()
    with launch_options("count", tallied=profile._add):
        yield profile


def unrun_lines() -> list[str]:
    """The source lines of this process's kernels that no thread has run, with their text."""
    return gpu.engine.coverage.unrun_lines() if (gpu := active()) else []


def reach() -> int:
    """A count that grows when a kernel is specialised anew, or a thread runs a new part of one."""
    return gpu.engine.coverage.reach() if (gpu := active()) else 0


def compared_constants() -> list[float]:
    """The numbers that this process's kernels compare with. A whole one is an `int`."""
    return gpu.engine.coverage.constants() if (gpu := active()) else []
