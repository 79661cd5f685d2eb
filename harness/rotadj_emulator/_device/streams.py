"""Streams, events and graphs.

Work is done at once, in the order of the calls. What a real GPU would have guaranteed of that
order is recorded beside it, in vector clocks.
"""

import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rotadj_emulator import _cards
from rotadj_emulator._errors import CudaError, Status

LOG_LENGTH = 10_000
PATIENCE = 1000
"""How often long work is reported as unfinished, so that a loop which polls it still ends."""

Clock = dict["Stream", int]
"""For each stream, how many of its operations are known to have finished."""

Work = Callable[[], None]


@dataclass(eq=False)
class Graph:
    nodes: list[tuple[str, Work]] = field(default_factory=list)
    is_invalid: bool = False


@dataclass(eq=False)
class Stream:
    device: int
    handle: int = 0
    """It is 0 for a device's null stream."""
    blocks: bool = True
    """Whether it takes turns with the null stream."""
    priority: int = 0
    clock: Clock = field(default_factory=dict)
    capture: Graph | None = None
    long_work: int = 0
    """The number of its latest operation that stands for long work, or 0."""
    polls: int = 0

    def stay_busy(self) -> None:
        """Its last operation counts as running until the host waits for it."""
        self.long_work, self.polls = self.clock[self], 0


@dataclass(eq=False)
class Event:
    clock: Clock = field(default_factory=dict)
    seconds: float | None = None
    capture: Graph | None = None

    def milliseconds_until(self, other: "Event") -> float:
        """By the host's clock, so this is the time that emulating took."""
        if self.seconds is None or other.seconds is None:
            raise CudaError(Status.INVALID_HANDLE)
        return 1000 * (other.seconds - self.seconds)


class Operation(NamedTuple):
    name: str
    """A kernel's, or one such as "copy" or "torch.add"."""
    stream: Stream
    clock: Clock

    def precedes(self, other: "Operation") -> bool:
        """Whether a real GPU would finish this before it starts the other."""
        return self is not other and other.clock.get(self.stream, 0) >= self.clock[self.stream]

    def __str__(self) -> str:
        stream = f"stream {self.stream.handle:#x}" if self.stream.handle else "the null stream"
        return f"{self.name} on device {self.stream.device}, {stream}"


class Streams:
    def __init__(self) -> None:
        self.null = [Stream(device) for device in range(_cards.DEVICES)]
        self.created: list[Stream] = []
        self.log: deque[Operation] = deque(maxlen=LOG_LENGTH)
        self.traces = False
        self._host: Clock = {}

    def submit(self, stream: Stream, name: str, work: Work = lambda: None) -> None:
        if stream.capture:
            stream.capture.nodes.append((name, work))
            return
        self._order(stream)
        stream.clock[stream] = stream.clock.get(stream, 0) + 1
        self.log.append(Operation(name, stream, dict(stream.clock)))
        if self.traces:
            print(f"rotadj: {self.log[-1]}", file=sys.stderr, flush=True)
        work()

    def record(self, event: Event, stream: Stream) -> None:
        event.capture = stream.capture
        if not stream.capture:
            self._order(stream)
            event.clock, event.seconds = dict(stream.clock), time.perf_counter()

    def wait(self, stream: Stream, event: Event) -> None:
        """Waiting for an event that was captured brings a stream into that capture."""
        stream.capture = stream.capture or event.capture
        _merge(stream.clock, event.clock)

    def synchronize(self, *streams: Stream) -> None:
        self.forbid_during_capture(*streams)
        for stream in streams:
            self._order(stream)
            self.observe(stream.clock)

    def observe(self, clock: Clock) -> None:
        """The host learns that work has finished, so all later work comes after it."""
        _merge(self._host, clock)

    def is_done(self, subject: Stream | Event) -> bool:
        """Ask without waiting."""
        if isinstance(subject, Stream):
            self.forbid_during_capture(subject)
            self._order(subject)
        for stream, count in subject.clock.items():
            if self._host.get(stream, 0) < stream.long_work <= count and stream.polls < PATIENCE:
                stream.polls += 1
                return False
        self.observe(subject.clock)
        return True

    def left_running(self) -> Operation | None:
        """The last operation on a created stream that the host has not waited for, if any."""
        late = {each for each in self.created if each.clock.get(each, 0) > self._host.get(each, 0)}
        return (
            next((each for each in reversed(self.log) if each.stream in late), None)
            if late
            else None
        )

    def of_device(self, device: int) -> list[Stream]:
        return [self.null[device], *(each for each in self.created if each.device == device)]

    def destroy(self, stream: Stream) -> None:
        self.created.remove(stream)
        for clock in (self._host, *(each.clock for each in self.null + self.created)):
            clock.pop(stream, None)

    def begin_capture(self, stream: Stream) -> None:
        if stream.capture or not stream.handle:
            raise CudaError(
                Status.ILLEGAL_STATE if stream.capture else Status.STREAM_CAPTURE_UNSUPPORTED
            )
        stream.capture = Graph()

    def end_capture(self, stream: Stream) -> Graph:
        if not (graph := stream.capture):
            raise CudaError(Status.ILLEGAL_STATE)
        for each in self.created:
            each.capture = None if each.capture is graph else each.capture
        if graph.is_invalid:
            raise CudaError(Status.STREAM_CAPTURE_INVALIDATED)
        return graph

    def forbid_during_capture(
        self, *streams: Stream, status: Status = Status.STREAM_CAPTURE_UNSUPPORTED
    ) -> None:
        for graph in filter(None, (stream.capture for stream in streams)):
            graph.is_invalid = True
            raise CudaError(status)

    def _order(self, stream: Stream) -> None:
        """Put a stream after all that the host has seen, and apply the null stream's rule."""
        _merge(stream.clock, self._host)
        if not stream.handle:
            blocking = [each for each in self.of_device(stream.device) if each.blocks]
            self.forbid_during_capture(*blocking, status=Status.STREAM_CAPTURE_IMPLICIT)
            for other in blocking:
                _merge(stream.clock, other.clock)
        elif stream.blocks:
            _merge(stream.clock, self.null[stream.device].clock)


def _merge(clock: Clock, other: Clock) -> None:
    for stream, count in other.items():
        if count > clock.get(stream, 0):
            clock[stream] = count
