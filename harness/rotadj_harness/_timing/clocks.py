"""Timing one call and measuring its memory, on a CPU or a GPU."""

import contextlib
import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter  # This is bound before a contender's file could replace it.
from typing import Any, NamedTuple, TypeVar

from rotadj.extend import ArrayKind

Result = TypeVar("Result")
Task = Callable[..., Any]

FLUSH_BYTES = 2**28  # Several times any GPU's L2 cache.
MOST_FLUSHES = 64
LONGEST_SETTLE_SECONDS = 0.5


class Timing(NamedTuple):
    """The times of one call, in seconds."""

    seconds: float
    """The time that is reported. On a GPU, CUDA events measure it."""
    wall: float
    """The time by the host's clock, until all work was done."""
    host: float | None = None
    """On a GPU, the time until the call returned."""
    kernel: float | None = None
    """On a GPU, the time of the device's work alone, if that could be told apart."""

    @staticmethod
    def median(timings: Sequence["Timing"]) -> "Timing":
        """The median of each time, over the calls for which it is known."""
        known = ([t for t in column if t is not None] for column in zip(*timings, strict=True))
        return Timing._make(statistics.median(times) if times else None for times in known)


class Clock:
    """Times calls, and measures their memory, on the CPU."""

    def now(self) -> float:
        return perf_counter()

    def time(self, call: Callable[[], Result]) -> tuple[Timing, Result]:
        start = self.now()
        result = call()
        seconds = self.now() - start
        return Timing(seconds, seconds), result

    def time_kernels(self, renew: Task, call: Task, look: Task) -> tuple[float, Any] | None:
        """Time the device's work apart from the host's. Only a GPU has that, so here it is None."""
        return None

    @contextlib.contextmanager
    def peak_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        """Report the peak growth of resident memory in a block, in bytes.

        Only Linux can restart its high-water mark, so elsewhere nothing is reported.
        """
        try:
            ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed before would hide it.
            Path("/proc/self/clear_refs").write_text("5")
            before = _resident_peak()
        except (OSError, AttributeError, TypeError):
            yield
        else:
            yield
            report(_resident_peak() - before)

    def settle(self) -> None:
        """Wait until no thread spins, as OpenMP's would into a rival's turn."""
        deadline = perf_counter() + LONGEST_SETTLE_SECONDS
        while perf_counter() < deadline:
            used = time.process_time()
            time.sleep(0.004)
            if time.process_time() - used < 0.001:
                return


class CudaClock(Clock):
    """Times calls with CUDA events, and measures their memory, through torch or CuPy."""

    def __init__(self, kind: ArrayKind, device: str, flush_bytes: int = FLUSH_BYTES) -> None:
        self._cuda, self._is_torch, self._xp = kind.xp.cuda, kind.name == "torch", kind.xp
        self._flush, self._flushes = kind.full((flush_bytes,), 0, "uint8", device), 8
        if self._is_torch:
            self._event = partial(self._cuda.Event, enable_timing=True)
            self._milliseconds = self._cuda.Event.elapsed_time
        else:
            self._event, self._milliseconds = self._cuda.Event, self._cuda.get_elapsed_time

    def time(self, call: Callable[[], Result]) -> tuple[Timing, Result]:
        """Time a call from an idle device with a cold L2 cache, until every stream is idle again.

        So the host's time counts whether or not the call synchronises, and no stream can hide work.
        """
        start, stop = self._event(), self._event()
        self._flush[...] = 0
        self._synchronize()
        began = self.now()
        start.record()
        result = call()
        returned = self.now()
        self._synchronize()
        stop.record()
        wall = self.now() - began
        stop.synchronize()
        return Timing(self._milliseconds(start, stop) / 1000, wall, returned - began), result

    def time_kernels(self, renew: Task, call: Task, look: Task) -> tuple[float, Any] | None:
        """Time the device's work alone, and return that with what `look` saw of the result.

        The call is queued behind cache flushes, which hide the host's time. If they ran out too
        soon, this returns None.

        `renew` writes the new input behind them too, and the result is read straight after the
        call. So work on another stream, which the events would miss, gives `look` a wrong result.
        """
        start, stop = self._event(), self._event()
        for _ in range(self._flushes):
            self._flush[...] = 0
        renew()
        self._flush[...] = 0
        start.record()
        result = call()
        stop.record()
        has_run_dry = start.query() if self._is_torch else start.done
        seen = look(result)
        self._synchronize()
        if has_run_dry:
            self._flushes = min(2 * self._flushes, MOST_FLUSHES)
            return None
        return self._milliseconds(start, stop) / 1000, seen

    @contextlib.contextmanager
    def peak_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        """Report the peak growth of the array library's memory pool in a block, in bytes."""
        if self._is_torch:
            self._cuda.reset_peak_memory_stats()
            measure = self._cuda.max_memory_allocated
        else:
            pool = self._xp.get_default_memory_pool()
            pool.free_all_blocks()
            measure = pool.total_bytes
        before = measure()
        yield
        report(measure() - before)

    def _synchronize(self) -> None:
        (self._cuda if self._is_torch else self._cuda.Device()).synchronize()


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
