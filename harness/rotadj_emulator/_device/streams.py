"""Streams, events and graphs.

Work is done at once, in the order of the calls. What a real GPU would have guaranteed of that
order is recorded beside it, in vector clocks, and races are found from those.
"""

import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import ClassVar
from weakref import WeakSet

from rotadj_emulator import _cards, _findings
from rotadj_emulator._device import transfers
from rotadj_emulator._device.callers import calling_line
from rotadj_emulator._device.footprints import READ, WRITTEN, Footprint
from rotadj_emulator._device.host_memory import HostMemory
from rotadj_emulator._device.memory import Allocation, Memory, Span
from rotadj_emulator._device.operations import Clock, History, Operation, Queue, Touch, race
from rotadj_emulator._errors import CudaError, KernelFault, Status

LOG_LENGTH = 10_000
PATIENCE = 1000
"""How often long work is reported as unfinished, so that a loop which polls it still ends."""

NO_TIMES = "times from CUDA events, and so from `do_bench`, mean nothing on the virtual GPU"

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
"""The values of `cudaStreamCaptureMode`, which say whose allocations a capture forbids."""

Work = Callable[[], Sequence[Touch] | None]
"""The body of an operation. It may return what it has touched."""
Ranges = Sequence[Span]


@dataclass(eq=False)
class Graph:
    """A CUDA graph: the operations that were captured, by name and in order."""

    nodes: list[tuple[str, Work]] = field(default_factory=list)
    is_invalid: bool = False
    origin: Queue | None = None
    """The stream on which the capture began, or None once it has ended."""
    mode: int = RELAXED
    thread: int = field(default_factory=threading.get_ident)
    clocks: dict[Queue, Clock] = field(default_factory=dict)
    """The order among the captured operations, for each stream that has joined the capture."""
    held: list[Allocation] = field(default_factory=list)
    """The memory that the operations name. If it is freed, nothing else may get its addresses."""

    def hold(self, allocations: Iterable[Allocation | None]) -> None:
        for allocation in filter(None, allocations):
            allocation.is_in_a_graph = True
            self.held.append(allocation)

    def spoilt(self, status: Status) -> CudaError:
        """The error for a call that a capture forbids. As in CUDA, the capture is then invalid."""
        self.is_invalid = True
        return CudaError(status)


@dataclass(eq=False)
class Stream(Queue):
    """A CUDA stream, with the clock of all that its next operation comes after."""

    blocks: bool = True
    """Whether the stream takes turns with the null stream."""
    priority: int = 0
    clock: Clock = field(default_factory=dict)
    capture: Graph | None = None
    long_work: int = 0
    """The number of the stream's latest operation that stands for long work, or 0."""
    polls: int = 0
    is_destroyed: bool = False

    def stay_busy(self) -> None:
        """Let the last operation count as running until the host waits for it."""
        self.long_work, self.polls = self.clock[self], 0


@dataclass(eq=False)
class Event:
    """A CUDA event, with the clock of its stream at the moment when it was recorded."""

    is_timed: bool = True
    device: int | None = None
    """The device whose streams may record the event, or None if its library checks that."""
    clock: Clock = field(default_factory=dict)
    seconds: float | None = None
    capture: Graph | None = None
    has_warned: ClassVar[bool] = False

    def milliseconds_until(self, other: "Event") -> float:
        """The time between two events by the host's clock, so the time that emulating took."""
        if self.seconds is None or other.seconds is None or not (self.is_timed and other.is_timed):
            raise CudaError(Status.INVALID_HANDLE)
        if len({self.device, other.device} - {None}) > 1:
            raise _findings.refused(Status.INVALID_HANDLE, "the events are of different devices")
        if not Event.has_warned:
            Event.has_warned = True
            with suppress(RuntimeWarning):  # A filter must not fail a call that comes through C.
                warnings.warn(NO_TIMES, RuntimeWarning, stacklevel=3)
        return 1000 * (other.seconds - self.seconds)


class Streams:
    """The streams of all devices, and the order among them and the host."""

    def __init__(self, memory: Memory, sanitizes: Callable[[], bool]) -> None:
        self.null = [Stream(device) for device in range(_cards.DEVICES)]
        self.created: list[Stream] = []
        self.log: deque[Operation] = deque(maxlen=LOG_LENGTH)
        self.traces = False
        self.fault: IntEnum | None = None
        """The status of a trap. All later work and waiting fail with it, as on a real card."""
        self._memory, self._sanitizes = memory, sanitizes
        self._host: Clock = {}
        self._signalled: Clock = {}
        self._busy = WeakSet[History]()
        self.host_memory = HostMemory(self.touch_from_the_host)

    def submit(
        self, stream: Stream, name: str, work: Work = list, reads: Ranges = (), writes: Ranges = ()
    ) -> None:
        """Queue an operation. It races with any other that clashes, unless one comes first."""
        if reads or writes:
            spans = [(each, READ) for each in reads] + [(each, WRITTEN) for each in writes]
            work = partial(self._touching, spans, work)
        if graph := stream.capture:
            graph.nodes.append((name, work))
            graph.clocks[stream][stream] = len(graph.nodes)
            return
        self._order(stream)
        stream.clock[stream] = stream.clock.get(stream, 0) + 1
        self.log.append(operation := Operation(name, stream, dict(stream.clock), calling_line()))
        for seen in _findings.watchers:
            seen.operations += 1
        if self.traces:
            print(f"rotadj: {operation}", file=sys.stderr, flush=True)
        for each in writes if transfers.listeners else ():
            sources = (transfers.Layout(span.start, span.size) for span in reads)
            transfers.note(name, transfers.Layout(each.start, each.size), sources)
        try:
            touches = self.host_memory.unguarded(work)
        except KernelFault as fault:
            self.fault = fault.status
            raise
        if touches and self._sanitizes():
            self._watch(operation, touches)

    def call_back(self, stream: Stream, function: Callable[[], object]) -> None:
        """Queue a host function. It may wake any thread, so the host's accesses come after it."""

        def signal() -> None:
            _merge(self._signalled, self.log[-1].clock)
            function()

        self.submit(stream, "a host function", signal)

    def _touching(self, spans: list[tuple[Span, int]], work: Work) -> list[Touch]:
        """Do some work, and add the spans that were declared for it to what it has touched."""
        touches = []
        for span, modes in spans:
            if span.size and (owner := self._memory.allocations.at(span.start)):
                start = span.start - owner.start
                touches.append(Touch(owner.history, Footprint(start, start + span.size, modes)))
        return [*touches, *(work() or ())]

    def _watch(self, operation: Operation, touches: Sequence[Touch]) -> None:
        """Report an operation's races, and add it to the history of each allocation it touched."""
        hazards = {
            id(earlier): race(earlier, operation, place, history.is_reused)
            for history, footprint in touches
            if len(history.entries) > (operation.stream in history.entries)
            for earlier, place in history.races(footprint, operation.clock)
        }
        for history, footprint in touches:
            if footprint.early:
                for earlier, place in history.overlaps(footprint.early, operation):
                    hazards[id(earlier)] = race(earlier, operation, place)
            if not history.entries:
                self._busy.add(history)
            history.add(operation, footprint)
        self.host_memory.guard([history for history, _ in touches if history.host_pages])
        for hazard in hazards.values():
            _findings.report(hazard)

    def touch_from_the_host(self, history: History, footprint: Footprint) -> bool:
        """Report an access to pinned memory if it races with a stream, and return if it does."""
        _merge(self._signalled, self._host)
        found = history.races(footprint, self._signalled)
        for earlier, place in found:
            _findings.report(race(earlier, calling_line(), place))
        return bool(found)

    def record(self, event: Event, stream: Stream) -> None:
        if event.device not in (None, stream.device):
            reason = f"an event of device {event.device} is recorded on device {stream.device}"
            raise _findings.refused(Status.INVALID_HANDLE, reason)
        event.capture = stream.capture
        if stream.capture:
            event.clock, event.seconds = dict(stream.capture.clocks[stream]), None
        else:
            self._order(stream)
            event.clock, event.seconds = dict(stream.clock), time.perf_counter()

    def wait(self, stream: Stream, event: Event) -> None:
        """Make a stream wait for an event. A captured event brings the stream into that capture."""
        graph = event.capture
        if graph and graph.origin and stream.capture in (None, graph):
            if not stream.handle:
                raise graph.spoilt(Status.STREAM_CAPTURE_IMPLICIT)
            stream.capture = graph
            _merge(graph.clocks.setdefault(stream, {}), event.clock)
        elif stream.capture and (graph or event.clock):
            raise stream.capture.spoilt(Status.STREAM_CAPTURE_ISOLATION)
        elif not graph:
            _merge(stream.clock, event.clock)

    def synchronize(self, *subjects: Stream | Event) -> None:
        """Make the host wait for streams or events."""
        _forbid_waiting_for(subjects)
        for subject in subjects:
            self._observe(self._clock_of(subject))

    def _observe(self, clock: Clock) -> None:
        """Let the host learn that a clock's work has finished, so all later work comes after it."""
        self.raise_fault()
        if not _merge(self._host, clock):
            return
        for history in list(self._busy):
            history.forget(self._host)
            if not history.entries:
                self._busy.remove(history)
        self.host_memory.guard()
        for stream in [each for each in self.created if each.is_destroyed]:
            self.destroy(stream)

    def raise_fault(self) -> None:
        if self.fault:
            raise CudaError(self.fault)

    def _clock_of(self, subject: Stream | Event) -> Clock:
        if isinstance(subject, Stream):
            self._order(subject)
        return subject.clock

    def is_done(self, subject: Stream | Event) -> bool:
        """Whether a stream or an event has finished. A yes counts as a wait by the host."""
        _forbid_waiting_for([subject])
        clock = self._clock_of(subject)
        for stream in self.null + self.created:
            count = clock.get(stream, 0)
            if self._host.get(stream, 0) < stream.long_work <= count and stream.polls < PATIENCE:
                stream.polls += 1
                return False
        self._observe(clock)
        return True

    def left_running(self) -> Operation | None:
        """The last operation on a created stream that the host has not waited for, if any."""
        late = {each for each in self.created if each.clock.get(each, 0) > self._host.get(each, 0)}
        latest = reversed(self.log) if late else ()
        return next((each for each in latest if each.stream in late), None)

    def of_device(self, device: int) -> list[Stream]:
        return [self.null[device], *(each for each in self.created if each.device == device)]

    def destroy(self, stream: Stream) -> None:
        """Destroy a stream. Its work goes on, so it is kept until the host has seen that finish."""
        stream.is_destroyed = True
        if stream.clock.get(stream, 0) <= self._host.get(stream, 0):
            self.created.remove(stream)
            for clock in (self._host, *(each.clock for each in self.null + self.created)):
                clock.pop(stream, None)

    def begin_capture(self, stream: Stream, mode: int) -> None:
        checked_mode(mode)
        if stream.capture:
            raise CudaError(Status.ILLEGAL_STATE)
        if not stream.handle:
            raise CudaError(Status.STREAM_CAPTURE_UNSUPPORTED)
        stream.capture = Graph(origin=stream, mode=mode, clocks={stream: {}})

    def end_capture(self, stream: Stream) -> Graph:
        if not (graph := stream.capture):
            raise CudaError(Status.ILLEGAL_STATE)
        if graph.origin is not stream:
            raise graph.spoilt(Status.STREAM_CAPTURE_UNMATCHED)
        graph.origin = None
        for each in self.created:
            each.capture = None if each.capture is graph else each.capture
        if graph.is_invalid:
            raise CudaError(Status.STREAM_CAPTURE_INVALIDATED)
        joined = graph.clocks[stream]
        if any(clock.get(each, 0) > joined.get(each, 0) for each, clock in graph.clocks.items()):
            raise CudaError(Status.STREAM_CAPTURE_UNJOINED)
        return graph

    def replay(self, graph: Graph, stream: Stream) -> None:
        if stream.capture:
            stream.capture.held += graph.held
        for name, work in graph.nodes:
            self.submit(stream, name, work)

    def forbid_unsafe_call(self, what: str, own_mode: int) -> None:
        """Refuse a call that no graph could replay, if a capture's mode and the thread's say so."""
        for graph in filter(None, (stream.capture for stream in self.created)):
            is_own = graph.thread == threading.get_ident() and RELAXED not in (graph.mode, own_mode)
            if is_own or graph.mode == own_mode == GLOBAL:
                graph.is_invalid = True
                reason = f"{what} is not permitted while a stream is being captured"
                raise _findings.refused(Status.STREAM_CAPTURE_UNSUPPORTED, reason)

    def _order(self, stream: Stream) -> None:
        """Put a stream after all that the host has seen, and apply the null stream's rule."""
        self.raise_fault()
        _merge(stream.clock, self._host)
        if not stream.handle:
            for other in self.created:
                if other.blocks and other.device == stream.device:
                    if other.capture:
                        raise other.capture.spoilt(Status.STREAM_CAPTURE_IMPLICIT)
                    _merge(stream.clock, other.clock)
        elif stream.blocks:
            _merge(stream.clock, self.null[stream.device].clock)


def checked_mode(mode: int) -> int:
    if not GLOBAL <= mode <= RELAXED:
        raise CudaError(Status.INVALID_VALUE)
    return mode


def _forbid_waiting_for(subjects: Iterable[Stream | Event]) -> None:
    for each in subjects:
        if (graph := each.capture) and graph.origin:
            if isinstance(each, Event):
                raise graph.spoilt(Status.CAPTURED_EVENT)
            raise graph.spoilt(Status.STREAM_CAPTURE_UNSUPPORTED)


def _merge(clock: Clock, other: Clock) -> bool:
    """Add to a clock what another knows, and return whether any of that is new."""
    is_new = False
    for stream, count in other.items():
        if count > clock.get(stream, 0):
            clock[stream], is_new = count, True
    return is_new
