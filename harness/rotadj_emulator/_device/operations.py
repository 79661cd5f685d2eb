"""Operations on streams, and the races between them."""

import linecache
import sys
import sysconfig
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rotadj_emulator._device.footprints import UPDATED, WRITTEN, Clash, Footprint, clash
from rotadj_emulator._findings import Hazard
from rotadj_emulator._ptx.body import Line

MOST_REMEMBERED, MOST_WEIGHT = 64, 2**22
"""For each allocation and stream, only so many footprints are kept, and so much of their detail."""

_NOT_THE_AUTHORS = (
    *(sysconfig.get_path(name) for name in ("purelib", "stdlib")),
    str(Path(__file__).parents[2]),
    "<frozen",
)
NATIVE_CALLERS: list[Callable[[], Line | None]] = []
"""Each gives the line of C++ that is calling, if one is. That is closer than any of Python."""


@dataclass(eq=False)
class Queue:
    """A stream, as far as order goes."""

    device: int
    handle: int = 0
    """It is 0 for a device's null stream."""

    def __str__(self) -> str:
        return f"stream {self.handle:#x}" if self.handle else "the null stream"


Clock = dict[Queue, int]
"""For each stream, how many of its operations are known to have finished."""


class Operation(NamedTuple):
    name: str
    """A kernel's, or one such as "copy" or "torch.add"."""
    stream: Queue
    clock: Clock
    line: Line | None = None
    """The line of Python that queued it."""

    def is_known_to(self, clock: Clock) -> bool:
        return clock.get(self.stream, 0) >= self.clock[self.stream]

    def precedes(self, other: "Operation") -> bool:
        """Whether a real GPU would finish this before it starts the other."""
        return self is not other and self.is_known_to(other.clock)

    def __str__(self) -> str:
        return f"{self.name} on device {self.stream.device}, {self.stream}"


@dataclass(eq=False)
class History:
    """The operations on one allocation that the host has not yet seen finish."""

    entries: dict[Queue, deque[tuple[Operation, Footprint]]] = field(default_factory=dict)
    is_reused: bool = False
    """Whether an allocator has handed the memory out again while it had entries."""
    host_pages: range = range(0)
    """Its addresses, if the host may touch them too."""

    def races(self, footprint: Footprint, clock: Clock) -> list[tuple[Operation, Clash]]:
        """For each stream, the latest operation that clashes and is not known to be done."""
        found = []
        for entries in self.entries.values():
            for operation, earlier in reversed(entries):
                if operation.is_known_to(clock):
                    break
                if place := clash(earlier, footprint):
                    found.append((operation, place))
                    break
        return found

    def add(self, operation: Operation, footprint: Footprint) -> None:
        entries = self.entries.setdefault(operation.stream, deque(maxlen=MOST_REMEMBERED))
        entries.append((operation, footprint))
        while len(entries) > max(MOST_WEIGHT // max(footprint.weight, 1), 2):
            entries.popleft()

    def forget(self, known: Clock) -> None:
        for stream, entries in list(self.entries.items()):
            while entries and entries[0][0].is_known_to(known):
                entries.popleft()
            if not entries:
                del self.entries[stream]
        self.is_reused &= bool(self.entries)


class Touch(NamedTuple):
    history: History
    footprint: Footprint


def race(
    earlier: Operation, later: Operation | Line | None, place: Clash, is_reused: bool = False
) -> Hazard:
    """The hazard in words. Where the later access is the host's own, only its line is given."""
    if isinstance(later, Operation):
        name, line, who = later.name, later.line, f"`{later.name}` on {later.stream}"
        cause = "a stream does not wait for another, or a kernel is launched on the wrong one"
    else:
        name, line, who = earlier.name, later, "the host"
        cause = "the host does not wait for an asynchronous copy or kernel"
    if is_reused:
        cause = "a tensor is freed while another stream uses it, and `record_stream` is missing"
    first, second = ("writes" if each & (WRITTEN | UPDATED) else "reads" for each in place[1:])
    memory = "memory that the allocator has handed out again" if is_reused else "an allocation"
    story = (
        f"{who} {second} byte {place.offset} of {memory}, and `{earlier.name}` on {earlier.stream}"
        f" {first} there, queued {_at(earlier.line)}; nothing orders them"
    )
    file, number = line or (None, None)
    return Hazard("race", name, _at(line), story, file, number, cause)


def calling_line() -> Line | None:
    """The innermost line on Python's stack that belongs to no library."""
    if line := next(filter(None, (find() for find in NATIVE_CALLERS)), None):
        return line
    frame = sys._getframe(1)
    while not _is_the_authors(frame.f_code.co_filename):
        if not frame.f_back:
            return None
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


@cache
def _is_the_authors(file: str) -> bool:
    return not file.startswith(_NOT_THE_AUTHORS)


def _at(line: Line | None) -> str:
    if not line:
        return "outside Python"
    text = linecache.getline(*line).strip()
    return f"at {Path(line.file).name} line {line.number}" + f" (`{text}`)" * bool(text)
