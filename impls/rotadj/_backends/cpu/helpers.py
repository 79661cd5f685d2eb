"""The helper threads of the CPU kernels: starting them, and forgetting them after a fork.

Numba's own `parallel=True` is not used: its OpenMP layer kills forked children and resets torch's
thread count, and its workqueue layer aborts when two Python threads call at once. Nor is a pool
that runs Python, which takes about as long to hand work over as a 256 x 256 image takes to rotate.

The threads and their locks come from Python's portable C layer. Unlike `threading`, it works at
exit, and gevent cannot swap in a coroutine, which a helper would never leave.
"""

import contextlib
import os
import threading

import numpy as np

from rotadj._backends.cpu.calls import call_python
from rotadj._backends.cpu.kernels import serving_address
from rotadj._backends.cpu.team import ADDRESS, FREE, LOCK, MAILBOX_SIZE, SHARE, STATE
from rotadj._threads import MOST_THREADS

STACK_BYTES = 2**22
"""A helper's stack, which holds its scratch. A program may have set a small default."""

_mailboxes = np.zeros((MOST_THREADS, MAILBOX_SIZE), np.int64)
MAILBOXES = _mailboxes.ctypes.data
_started = 0
_starting = threading.Lock()


def helpers_for(threads: int) -> int:
    """Start the helpers that a kernel needs to use so many threads, and return their number."""
    if _started < threads - 1:
        _start(threads - 1)
    return threads - 1


def _start(count: int) -> None:
    global _started
    serve = serving_address()
    with _starting, contextlib.ExitStack() as afterwards:
        afterwards.callback(threading.stack_size, threading.stack_size(STACK_BYTES))
        while _started < count:
            mailbox, lock = _mailboxes[_started], call_python("PyThread_allocate_lock")
            call_python("PyThread_acquire_lock", lock, 1)
            call_python("Py_IncRef", id(_mailboxes))  # A helper outlives this module.
            mailbox[STATE], mailbox[LOCK], mailbox[SHARE] = FREE, lock, _started + 1
            mailbox[ADDRESS] = mailbox.ctypes.data  # So it is also the record that `serve` takes.
            _started += 1
            # If the system has no thread to spare, the offers in this mailbox are never taken.
            call_python("PyThread_start_new_thread", serve, mailbox.ctypes.data)


def _forget() -> None:
    global _started, _starting
    _started, _starting = 0, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
