"""Operations on streams, and the races between them."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from rotadj_emulator._device.callers import hazard_at, place_of
from rotadj_emulator._device.footprints import UPDATED, WRITTEN, Clash, Footprint, clash
from rotadj_emulator._findings import Hazard
from rotadj_emulator._ptx.body import Line

MOST_REMEMBERED, MOST_WEIGHT = 64, 2**22
"""The most footprints, and bytes of their detail, that are kept for each allocation and stream."""


@dataclass(eq=False)
class Queue:
    """A stream, as far as order goes."""

    device: int
    handle: int = 0
    """The stream's handle, which is 0 for a device's null stream."""

    def __str__(self) -> str:
        return f"stream {self.handle:#x}" if self.handle else "the null stream"


Clock = dict[Queue, int]
"""For each stream, how many of its operations are known to have finished."""


class Operation(NamedTuple):
    """A launch, a copy or other work on a stream, with the clock of all that comes before it."""

    name: str
    """A kernel's name, or one such as "copy" or "torch.add"."""
    stream: Queue
    clock: Clock
    line: Line | None = None
    """The source line that queued the operation."""

    def is_known_to(self, clock: Clock) -> bool:
        """Whether the operation has finished, as far as a clock knows."""
        return clock.get(self.stream, 0) >= self.clock[self.stream]

    def __str__(self) -> str:
        return f"{self.name} on device {self.stream.device}, {self.stream}"


@dataclass(eq=False)
class History:
    """The operations on one allocation that the host has not yet seen finish."""

    entries: dict[Queue, deque[tuple[Operation, Footprint]]] = field(default_factory=dict)
    is_reused: bool = False
    """Whether an allocator has handed the memory out again while it had entries."""
    host_pages: range = range(0)
    """The allocation's addresses, if the host may touch them too."""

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

    def overlaps(self, early: Footprint, later: Operation) -> list[tuple[Operation, Clash]]:
        """The kernel just before a dependent launch, if it clashes with what that does early."""
        return [
            (operation, place)
            for operation, earlier in self.entries.get(later.stream, ())
            if earlier.is_overlapped
            and operation.clock[later.stream] + 1 == later.clock[later.stream]
            and (place := clash(earlier, early))
        ]

    def add(self, operation: Operation, footprint: Footprint) -> None:
        if (entries := self.entries.get(operation.stream)) is None:
            entries = self.entries[operation.stream] = deque(maxlen=MOST_REMEMBERED)
        entries.append((operation, footprint))
        while footprint.weight and len(entries) > max(MOST_WEIGHT // footprint.weight, 2):
            entries.popleft()

    def forget(self, known: Clock) -> None:
        """Drop the operations that a clock knows to have finished."""
        for stream, entries in list(self.entries.items()):
            while entries and entries[0][0].is_known_to(known):
                entries.popleft()
            if not entries:
                del self.entries[stream]
        self.is_reused &= bool(self.entries)


class Touch(NamedTuple):
    """What an operation has done to one allocation."""

    history: History
    footprint: Footprint


def race(
    earlier: Operation, later: Operation | Line | None, place: Clash, is_reused: bool = False
) -> Hazard:
    """Word a race between operations. If the later access is the host's, only its line is given."""
    if isinstance(later, Operation):
        name, line, who = later.name, later.line, f"`{later.name}` on {later.stream}"
        cause = "a stream does not wait for another, or a kernel is launched on the wrong one"
    else:
        name, line, who = earlier.name, later, "the host"
        cause = "the host does not wait for an asynchronous copy or kernel"
    if isinstance(later, Operation) and later.stream is earlier.stream:
        cause = "a dependent launch touches memory before its `griddepcontrol.wait`, or has none"
    elif is_reused:
        cause = "a tensor is freed while another stream uses it, and `record_stream` is missing"
    modes = place.first, place.second
    first, second = ("writes" if each & (WRITTEN | UPDATED) else "reads" for each in modes)
    memory = "memory that the allocator has handed out again" if is_reused else "an allocation"
    story = (
        f"{who} {second} byte {place.offset} of {memory}, and `{earlier.name}` on {earlier.stream}"
        f" {first} there, queued {place_of(earlier.line)}; nothing orders them"
    )
    return hazard_at(line, "race", name, story, cause)
