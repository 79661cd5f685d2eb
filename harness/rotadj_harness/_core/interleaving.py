"""Making calls from several threads overlap, without waiting for a lucky schedule."""

import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TypeVar

from rotadj_harness._core.comparisons import LeftOut

Result = TypeVar("Result")

MOST_PAUSES = 200
"""The most pauses in one call. A kernel that loops in Python has shown its shared state by then."""

_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def _require_safe_threads() -> None:
    """Leave the case out if Numba uses its last-resort thread pool, "workqueue".

    That pool ends the process when two parallel kernels overlap.
    """
    with suppress(ValueError):  # No parallel kernel has run.
        if "numba" in sys.modules and sys.modules["numba"].threading_layer() == "workqueue":
            raise LeftOut(
                "calls from several threads, which Numba's workqueue forbids; install tbb"
            )


class Interleaver:
    """Makes calls overlap: threads start together, and pause at each line of the tested code."""

    def __init__(self, count: int) -> None:
        self._start = threading.Barrier(count)

    def run(self, tasks: Sequence[Callable[[], Result]]) -> list[Result]:
        _require_safe_threads()
        with ThreadPoolExecutor(len(tasks)) as pool:
            return list(pool.map(lambda task: task(), tasks))

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """Wait for the other threads, then pause at each line outside installed libraries."""
        pauses = iter(range(MOST_PAUSES))

        def pause(frame: FrameType, event: str, _: object) -> object:
            if frame.f_code.co_filename.startswith(_LIBRARIES):
                return None
            if next(pauses, None) is None:
                sys.settrace(before)  # Being traced would slow the rest of the call.
                return None
            time.sleep(1e-5)
            return pause

        before = sys.gettrace()
        self._start.wait()
        sys.settrace(pause)  # type: ignore[arg-type]
        try:
            yield
        finally:
            sys.settrace(before)
