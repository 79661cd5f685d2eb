"""Conditions for a call that bring out a fault which luck would hide.

New memory starts as NaN, so that a gap in it shows. Inputs come late, on a stream other than the
default one. Calls from several threads overlap, without waiting for a lucky schedule.
"""

import ctypes
import platform
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TypeVar

import numpy as np

import rotadj_emulator
from rotadj.extend import ArrayKind, SameKind
from rotadj_harness._core.comparisons import LeftOut

_M_PERTURB = -6
_ALL_ONES = 0x100  # glibc fills new memory with the complement of this number's low byte.
_MALLOPT = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: None
_BLOCKS = 4

BALLAST_BYTES, BALLAST_ROUNDS = 2**27, 200
"""The size of a buffer, and how often it is cleared, to keep a real GPU busy for milliseconds."""

Result = TypeVar("Result")

MOST_PAUSES = 200
"""The most pauses in one call. A kernel that loops in Python has shown its shared state by then."""

LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


@contextmanager
def poisoning_new_memory() -> Iterator[None]:
    """A context in which newly allocated host memory holds NaN. This works only under glibc."""
    _MALLOPT(_M_PERTURB, _ALL_ONES)
    try:
        yield
    finally:
        _MALLOPT(_M_PERTURB, 0)


def poison_the_pool(kind: ArrayKind, device: str, sizes: Sequence[int], dtype: str) -> None:
    """Fill blocks of these sizes with NaN and free them, so that a kernel's new arrays hold NaN.

    A library's memory pool hands out next the blocks that it was given back last.
    """
    blocks = [kind.full([size], np.nan, dtype, device) for size in sizes for _ in range(_BLOCKS)]
    blocks.clear()


@contextmanager
def side_stream(kind: ArrayKind, device: str) -> Iterator[None]:
    """A context in which a new stream is current. The default stream does not wait for it."""
    cuda, is_torch = kind.xp.cuda, kind.name == "torch"
    kind.wait(device)
    with kind.using(device):
        stream = cuda.Stream() if is_torch else cuda.Stream(non_blocking=True)
        try:
            with cuda.stream(stream) if is_torch else stream:
                yield
        finally:
            stream.synchronize()


def write_late(kind: ArrayKind, device: str, arrays: Sequence[SameKind]) -> None:
    """Clear the arrays now, and queue the return of their values behind long work.

    The virtual GPU needs no delay, since it sees that nothing orders the two streams.
    """
    values = [each.clone() if kind.name == "torch" else each.copy() for each in arrays]
    for array in arrays:
        array[...] = 0
    kind.wait(device)
    if not rotadj_emulator.installed_card():
        ballast = kind.full((BALLAST_BYTES,), 0, "uint8", device)
        for _ in range(BALLAST_ROUNDS):
            ballast[...] = 0
    for array, saved in zip(arrays, values, strict=True):
        array[...] = saved


def _require_safe_threads() -> None:
    """Leave the case out if Numba uses its last-resort thread pool, "workqueue".

    That pool ends the process when two parallel kernels overlap.
    """
    with suppress(ValueError):  # No parallel kernel has run.
        if "numba" in sys.modules and sys.modules["numba"].threading_layer() == "workqueue":
            what = "calls from several threads, which Numba's workqueue forbids; install tbb"
            raise LeftOut(what)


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
            if frame.f_code.co_filename.startswith(LIBRARIES):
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
