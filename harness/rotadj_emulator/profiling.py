"""What the warps of some launches have executed, line by line, and what would bound an H100."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from rotadj_emulator._device.hazards import source_line
from rotadj_emulator._device.kernels import Kernel
from rotadj_emulator._hosting import active

__all__ = ["Counts", "Profile", "compared_constants", "profiling", "unrun_lines"]

ISSUED_PER_CLOCK, BYTES_PER_CLOCK = 4, 12.9
"""For one of an H100's multiprocessors, which copy 3 TB/s in all. L1 serves one line or pass."""


class Counts(NamedTuple):
    """Each is by warp."""

    instructions: int
    global_lines: int
    global_sectors: int
    shared_passes: int

    def clocks(self, least_bytes: int) -> dict[str, float]:
        """What each resource would need alone. They are for comparing, and are no time."""
        return {
            "memory": least_bytes / BYTES_PER_CLOCK,
            "instructions": self.instructions / ISSUED_PER_CLOCK,
            "L1 and shared memory": self.global_lines + self.shared_passes,
        }


class Profile:
    """The counts of some launches."""

    def __init__(self) -> None:
        self.launches: list[tuple[str, str]] = []
        """The PTX and the symbol of each launch's kernel."""
        self._by_line: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(4, int))

    def _add(self, kernel: Kernel, tallies: np.ndarray) -> None:
        self.launches.append((kernel.library.module.text, kernel.function.name))
        for (lines, block), (_, *memory) in zip(
            kernel.program.counted, tallies.tolist(), strict=True
        ):
            if executions := tallies[block]["executions"]:
                place = source_line(kernel, lines) or f"no line of `{kernel.name}`"
                self._by_line[place] += executions, *memory

    @property
    def by_line(self) -> dict[str, Counts]:
        return {place: Counts(*counts.tolist()) for place, counts in self._by_line.items()}

    @property
    def total(self) -> Counts:
        return Counts(*sum(self._by_line.values(), np.zeros(4, int)).tolist())


@contextmanager
def profiling() -> Iterator[Profile]:
    """Count what the launches of this block execute."""
    if not (gpu := active()):
        raise RuntimeError("there is nothing to count until `rotadj_emulator.install` is called")
    profile, before = Profile(), gpu.options
    gpu.options = before._replace(tallied=profile._add)
    try:
        yield profile
    finally:
        gpu.options = before


def unrun_lines() -> list[str]:
    """The source lines, with their text, that this process's kernels have and have never run."""
    return gpu.engine.coverage.unrun_lines() if (gpu := active()) else []


def compared_constants() -> list[float]:
    """The numbers that this process's kernels compare with. A whole one is an `int`."""
    return gpu.engine.coverage.constants() if (gpu := active()) else []
