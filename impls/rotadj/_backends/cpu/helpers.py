"""The helper threads of the CPU kernels: starting them, and forgetting them after a fork.

Numba's own `parallel=True` is not used: its OpenMP layer kills forked children and resets torch's
thread count, and its workqueue layer aborts when two Python threads call at once. Nor is a pool
that runs Python, which takes about as long to hand work over as a 256 x 256 image takes to rotate.

The threads and their locks come from Python's portable C layer. Unlike `threading`, it works at
exit, and gevent cannot swap in a coroutine, which a helper would never leave.
"""

import contextlib
import ctypes
import os
import threading

import numpy as np

from rotadj._backends.cpu.kernels import serving_address
from rotadj._backends.cpu.team import BELL, FREE, SEAT_SIZE, SHARE, STATE
from rotadj._threads import MOST_THREADS

STACK_BYTES = 2**22  # A kernel keeps its buffers there, and a program may have set a small default.

_seats = np.zeros((MOST_THREADS, SEAT_SIZE), np.int64)
_hired = 0
_hiring = threading.Lock()


def seats_for(threads: int) -> np.ndarray:
    """The seats that a kernel may offer its tasks on, if it is to use so many threads."""
    if _hired < threads - 1:
        _hire(threads - 1)
    return _seats[: threads - 1]


def _hire(count: int) -> None:
    global _hired
    serve = serving_address()
    with _hiring, contextlib.ExitStack() as afterwards:
        afterwards.callback(threading.stack_size, threading.stack_size(STACK_BYTES))
        while _hired < count:
            seat, bell = _seats[_hired], _call_python("PyThread_allocate_lock")
            _call_python("PyThread_acquire_lock", bell, 1)
            _call_python("Py_IncRef", id(_seats))  # A helper outlives this module.
            seat[STATE], seat[BELL], seat[SHARE] = FREE, bell, _hired + 1
            _hired += 1
            # If the system has no thread to spare, the offers on this seat are never taken.
            _call_python("PyThread_start_new_thread", serve, seat.ctypes.data)


def _call_python(name: str, *words: int) -> int:
    kind = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * len(words))
    return kind((name, ctypes.pythonapi))(*words)


def _forget() -> None:
    global _hired, _hiring
    _hired, _hiring = 0, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
