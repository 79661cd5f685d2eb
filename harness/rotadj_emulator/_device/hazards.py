"""Putting what the runtime has found into words."""

import linecache
import sysconfig
from pathlib import Path
from typing import Any

from rotadj_emulator._compiler.program import Site
from rotadj_emulator._device.extents import Reach
from rotadj_emulator._device.kernels import Configuration, Kernel, Triple
from rotadj_emulator._device.printing import failed_assertion
from rotadj_emulator._findings import Hazard
from rotadj_emulator._ptx.body import Line
from rotadj_emulator._runtime.state import ATOMIC, WARP, WRITES, Request

OUT_OF_BOUNDS, MISALIGNED, RACE = "out of bounds", "misaligned", "race"
UNINITIALISED, BARRIER, TRAP = "uninitialised", "barrier", "trap"

_CAUSES = {
    # By the kind, and by whether the memory is shared.
    (OUT_OF_BOUNDS, False): "a bounds test or a mask is missing, or off by one",
    (MISALIGNED, False): "a vector access counts on an alignment that a view need not have",
    (RACE, False): "threads meet at one cell, so an atomic is needed, or a barrier is missing",
    (RACE, True): "a barrier is missing, or an atomic",
    (UNINITIALISED, False): "the memory is not cleared first",
    (UNINITIALISED, True): "a barrier is missing, or part of the tile is never filled",
    (BARRIER, False): "a barrier stands under a condition that only some threads meet",
}

_HEADERS = (".h", ".hpp")
_PACKAGES = sysconfig.get_path("purelib")


class Witness:
    """The machine at the moment of a request."""

    def __init__(
        self, kernel: Kernel, configuration: Configuration, machine: Any, thread: int
    ) -> None:
        self._kernel, self._configuration, self._machine = kernel, configuration, machine
        self.site = kernel.program.sites[machine["site"]]
        self.address = int(machine["address"])
        self.who = self._name(thread, machine["block"])
        self._lane = thread % WARP

    def hazard(self, kind: str, story: str) -> Hazard:
        is_shared = "shared array" in story or "shared memory" in story
        cause = _CAUSES.get((kind, is_shared)) or _CAUSES.get((kind, False))
        file, number = _authors_line(self.site.lines) or (None, None)
        return Hazard(kind, self._kernel.name, self._place(self.site), story, file, number, cause)

    def out_of_bounds(self, nearest: Reach | None, is_local: bool) -> Hazard:
        if is_local:
            where = "outside its local arrays"
        elif not nearest:
            where = f"at address {self.address % 2**64:#x}, where no array lives"
        elif nearest.span.holds(self.address, self.site.size):
            where = f"of an array that is on device {nearest.array.device}"
        else:
            where = self._location(nearest)
        return self.hazard(OUT_OF_BOUNDS, f"{self.who} {_deed(self.site)} {where}")

    def of_access(self, request: Request, reach: Reach | None) -> Hazard:
        deed = f"{self.who} {_deed(self.site)} {self._location(reach)}"
        if request == Request.MISALIGNED:
            return self.hazard(
                MISALIGNED, f"{deed}; the address is no multiple of {self.site.size}"
            )
        if request == Request.UNINITIALISED:
            return self.hazard(UNINITIALISED, f"{deed}, where nothing has been written")
        other, site = self._other()
        story = f"{deed}, and {other} {_verb(site)} there, {self._place(site)}; nothing orders them"
        return self.hazard(RACE, story)

    def of_trap(self, request: Request) -> Hazard:
        if request == Request.ASSERT:
            return self.hazard(
                TRAP, f"{self.who} fails to assert `{failed_assertion(self.address)}`"
            )
        deed = "executes a trap" if request == Request.TRAP else "overflows its stack"
        return self.hazard(TRAP, f"{self.who} {deed}")

    def of_barrier(self, request: Request) -> Hazard:
        if request == Request.OUTSIDE_MASK:
            story = (
                f"{self.who} is lane {self._lane}, which the mask {self.address:#010x} leaves out"
            )
            return self.hazard(BARRIER, story)
        other, site = self._other()
        outcome = {
            Request.PASSED_BARRIER: f"goes past without stopping, and {_verb(site)} memory",
            Request.OTHER_BARRIER: "waits at another",
            Request.DEADLOCK: "is stuck too",
        }[request]
        return self.hazard(BARRIER, f"{self.who} waits, but {other} {outcome}, {self._place(site)}")

    def _other(self) -> tuple[str, Site]:
        machine = self._machine
        name = self._name(machine["other_thread"], machine["other_block"])
        return name, self._kernel.program.sites[machine["other_site"]]

    def _name(self, thread: int, block: int) -> str:
        grid, sides, _ = self._configuration
        return f"thread {_coordinates(thread, sides)} of block {_coordinates(block, grid)}"

    def _location(self, reach: Reach | None) -> str:
        if not reach:
            return "of its local memory"
        offset = self.address - reach.span.start
        return f"at byte {offset} of {reach.array.name} of {reach.span.size} bytes"

    def _place(self, site: Site) -> str:
        place = source_line(self._kernel, site.lines)
        return (
            f"at {place}" if place else f"at `{site.instruction}`, which has no line in the source"
        )


def source_line(kernel: Kernel, lines: tuple[Line, ...]) -> str | None:
    """The file and the line that an instruction comes from, with the line's text."""
    if not (line := _authors_line(lines)):
        return None
    sources, (file, number) = kernel.library.module.sources, line
    if file in sources:
        text = "".join(sources[file].splitlines()[number - 1 : number])
    else:
        text = linecache.getline(file, number)
    return f"{Path(file).name} line {number}" + (f" (`{text.strip()}`)" if text.strip() else "")


def _authors_line(lines: tuple[Line, ...]) -> Line | None:
    known = [line for line in lines if line.number]
    return next(filter(is_the_authors, known), known[-1]) if known else None


def is_the_authors(line: Line) -> bool:
    """A line in a toolkit's header or in a library is of less use than the one that calls it."""
    return not (line.file.endswith(_HEADERS) or line.file.startswith(_PACKAGES))


def _verb(site: Site) -> str:
    if site.access & ATOMIC:
        return "atomically updates" if site.access & WRITES else "polls"
    return "writes" if site.access & WRITES else "reads"


def _deed(site: Site) -> str:
    return f"{_verb(site)} {site.size} byte{'s' * (site.size > 1)}"


def _coordinates(index: int, sides: Triple) -> tuple[int, ...]:
    index = int(index)
    return index % sides[0], index // sides[0] % sides[1], index // (sides[0] * sides[1])
