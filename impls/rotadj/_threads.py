"""How many threads a call on the CPU may use."""

import contextlib
import numbers
import os
from collections.abc import Iterator

MOST_THREADS = 1024

_chosen: int | None = None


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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_THREADS)


@contextlib.contextmanager
def limited_to(n: int) -> Iterator[None]:
    before = _chosen
    set_num_threads(n)
    try:
        yield
    finally:
        set_num_threads(before)
