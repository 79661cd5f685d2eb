"""The threads that CPU kernels run on.

Numba's own `parallel=True` is not used: its OpenMP layer kills forked children and resets torch's
thread count, and its workqueue layer aborts when two Python threads call at once. Nor is
`ThreadPoolExecutor`, whose futures take about as long as rotating a 256 x 256 image.
"""

import contextlib
import numbers
import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any

MOST_THREADS = 1024

_chosen: int | None = None
_offers: "SimpleQueue[_Offer]" = SimpleQueue()
_helpers: list[threading.Thread] = []


def set_num_threads(n: int | None) -> None:
    """Use at most `n` threads in a call. None restores the default."""
    global _chosen
    if n is not None:
        if isinstance(n, bool) or not isinstance(n, numbers.Integral):
            raise TypeError(f"n, the number of threads, must be an integer, not {n!r}")
        if not 1 <= int(n) <= MOST_THREADS:
            raise ValueError(f"n, the number of threads, must be 1 to {MOST_THREADS}, not {n}")
    _chosen = None if n is None else int(n)


def get_num_threads() -> int:
    """The most threads that a call uses: by default, the cores that this process may run on."""
    if _chosen:
        return _chosen
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def limited_to(n: int) -> Iterator[None]:
    before = _chosen
    set_num_threads(n)
    try:
        yield
    finally:
        set_num_threads(before)


class _Offer:
    """A call that a helper may make, unless the caller withdraws it first."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call: Callable[[], None] | None = call
        self._held = threading.Lock()
        self.error: BaseException | None = None

    def take(self) -> None:
        with self._held:
            try:
                if self._call:
                    self._call()
            except BaseException as error:
                self.error = error

    def withdraw(self) -> None:
        """Wait if a helper is at it. Afterwards, no helper touches or keeps the arguments."""
        with self._held:
            self._call = None


def run_together(threads: int, kernel: Callable[..., None], *arguments: Any) -> None:
    """Call `kernel` on this thread and on others. Any one call must be able to do all the work."""
    if len(_helpers) < threads - 1:
        _hire(threads - 1)
    call = partial(kernel, *arguments)
    offers = [_Offer(call) for _ in _helpers[: threads - 1]]
    try:
        for offer in offers:
            _offers.put(offer)
        call()
    finally:
        for offer in offers:
            offer.withdraw()
    for offer in offers:
        if offer.error:
            raise offer.error


def _hire(count: int) -> None:
    if sys.is_finalizing():  # Python 3.11 would wait for ever for the thread to start.
        return
    with contextlib.suppress(RuntimeError):  # No thread can start, as inside atexit.
        while len(_helpers) < count:
            helper = threading.Thread(target=_serve, name="rotadj", daemon=True)
            helper.start()
            _helpers.append(helper)


def _serve() -> None:
    while True:
        _offers.get().take()


def _forget_helpers() -> None:
    global _offers
    _offers = SimpleQueue()
    _helpers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
