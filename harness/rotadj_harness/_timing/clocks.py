"""Timing one call and measuring its memory, on a CPU or a GPU."""

import contextlib
import ctypes
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from rotadj.extend import ArrayKind

Result = TypeVar("Result")
Seen = TypeVar("Seen")

FLUSH_BYTES = 2**28  # Several times any GPU's L2 cache.
MOST_FLUSHES = 64
LONGEST_SETTLE_SECONDS = 0.5


class Timing(NamedTuple):
    seconds: float
    wall: float


class Clock:
    def time(
        self, call: Callable[[], Result], look: Callable[[Result], Seen]
    ) -> tuple[Timing, Seen]:
        """`look` gets the call's result at the first moment when it should be complete."""
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
        return Timing(seconds, seconds), look(result)

    @contextlib.contextmanager
    def peak_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        """The growth of resident memory. Only Linux can restart its high-water mark."""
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
        deadline = time.perf_counter() + LONGEST_SETTLE_SECONDS
        while time.perf_counter() < deadline:
            used = time.process_time()
            time.sleep(0.004)
            if time.process_time() - used < 0.001:
                return


class CudaClock(Clock):
    def __init__(self, kind: ArrayKind, device: str, flush_bytes: int = FLUSH_BYTES) -> None:
        self._cuda, self._is_torch, self._xp = kind.xp.cuda, kind.name == "torch", kind.xp
        self._flushes = 8
        self._flush = kind.full((flush_bytes,), 0, "uint8", device)

    def time(
        self, call: Callable[[], Result], look: Callable[[Result], Seen]
    ) -> tuple[Timing, Seen]:
        """By events, with L2 flushed. A second call gives the wall time, to a device-wide wait."""
        options = {"enable_timing": True} if self._is_torch else {}
        start, stop = self._cuda.Event(**options), self._cuda.Event(**options)
        self._synchronize()
        for _ in range(self._flushes):  # They also keep the stream busy while the call is queued.
            self._flush[...] = 0
        start.record()
        result = call()
        stop.record()
        if start.query() if self._is_torch else start.done:  # The stream ran dry: hold it longer.
            self._flushes = min(2 * self._flushes, MOST_FLUSHES)
        seen = look(result)  # On the same stream, so that work on any other is not in it yet.
        self._flush[...] = 0
        self._synchronize()
        began = time.perf_counter()
        call()
        self._synchronize()
        wall = time.perf_counter() - began
        elapsed = (
            start.elapsed_time(stop) if self._is_torch else self._cuda.get_elapsed_time(start, stop)
        )
        return Timing(elapsed / 1000, wall), seen

    @contextlib.contextmanager
    def peak_memory(self, report: Callable[[int], None]) -> Iterator[None]:
        """The growth of the array library's pool."""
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
