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
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from types import FrameType
from typing import Any

import rotadj_emulator
from rotadj.extend import ArrayKind, SameKind
from rotadj_harness._core.comparisons import LeftOut

_M_PERTURB = -6
_ALL_ONES = 0x100  # glibc fills new memory with the complement of this number's low byte.
_MALLOPT = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: None

BALLAST_BYTES, BALLAST_ROUNDS = 2**27, 200
"""The size of a buffer, and how often it is cleared, to keep a real GPU busy for milliseconds."""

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


@contextmanager
def at_each_line(visit: Callable[[FrameType], object], skipped: tuple[str, ...]) -> Iterator[None]:
    """A context that visits each line that this thread runs, but in the folders `skipped`."""

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename.startswith(skipped):
            return None
        visit(frame)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def starting_line(count: int) -> threading.Barrier:
    """The place where so many threads meet, if their calls may overlap."""
    with suppress(KeyError, ValueError):  # No parallel kernel of Numba's has run.
        if sys.modules["numba"].threading_layer() == "workqueue":  # It would end the process.
            raise LeftOut("calls from many threads, which Numba's workqueue forbids; install tbb")
    return threading.Barrier(count)


def taking_turns(start: threading.Barrier) -> AbstractContextManager[None]:
    """Wait for the other threads, and return a context that pauses at each line of the user's."""
    pauses, before = count(1), sys.gettrace()
    start.wait()

    def pause(_: FrameType) -> None:
        time.sleep(1e-5)
        if next(pauses) == MOST_PAUSES:
            sys.settrace(before)  # Being traced would slow the rest of the call.

    return at_each_line(pause, LIBRARIES)
