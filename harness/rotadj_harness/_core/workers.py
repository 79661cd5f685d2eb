"""Code in a process of its own, so that its crash or hang ends nothing else."""

import contextlib
import ctypes
import faulthandler
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil

import rotadj_emulator
from rotadj_harness._core.forking import Preparation, start
from rotadj_harness._core.guards import sanitized
from rotadj_harness._core.terminal import UsageError, complain, one_line
from rotadj_harness._core.time_limit import TimeLimit

Result = TypeVar("Result")

POLL_SECONDS, PROGRESS_SECONDS = 0.1, 5.0
MOST_LOG_BYTES, KEPT_LOG_BYTES = 2**25, 2**20
MEMORY_SHARE = 0.9  # A worker may take this share of the memory that is free as it starts.
PR_SET_PDEATHSIG = 1

_is_a_worker = False


class WorkerError(Exception):
    """A call to a worker did not return. `status` is "crash" or "timeout"."""

    def __init__(self, status: str, cause: str, log: Path) -> None:
        super().__init__(cause)
        self.status, self.log = status, Path(log.parent.name, log.name)
        self.detail = f"{cause}; see {self.log}"


class Link:
    """The worker's end of its connection. A subclass keeps a command's state between calls."""

    def __init__(self, pipe: Connection, limit: TimeLimit) -> None:
        self._pipe, self.watch = pipe, limit.watch

    def note(self, value: object) -> None:
        """Set the parent's `Worker.last_note`, which outlives a crash of the worker."""
        self._pipe.send(("note", value))


class Worker(contextlib.AbstractContextManager["Worker"]):
    """The parent's handle on a process that starts at the first call, and again after it has died.

    All that the process prints goes to `log`. Each call's first argument is the process's `link`.
    """

    def __init__(self, log: Path, timeout: float, preparation: Preparation, link: type = Link):
        self.log, self.timeout, self._link = log, timeout, link
        if preparation.card == rotadj_emulator.installed_card():  # The worker inherits that.
            preparation = preparation._replace(card=None)
        self._preparation, self._next_progress = preparation, 0.0
        self.alive = self._is_cancelled = False
        self.last_note: Any = None

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call a function in the process, within the limits on time, memory and output."""
        if not self.alive:
            self._start()
        try:
            self._pipe.send((function, arguments))
            while not self._is_cancelled:
                kind, value = self._receive()
                if kind == "result":
                    return value
                if kind == "usage":
                    raise UsageError(value)
                if kind == "error":
                    raise WorkerError("crash", value, self.log)
                self.last_note = value
        except (EOFError, OSError):
            if not self._is_cancelled:
                self._process.join(1)
                if (code := self._process.exitcode) is None or code >= 0:
                    self._stop("crash", f"the worker exited with status {code}")
                cause = f"{signal.Signals(-code).name} ({signal.strsignal(-code)})"
                self._stop("crash", f"the worker died of {cause}")
        raise CancelledError

    def cancel(self) -> None:
        """Make a `call` in another thread, and any later one, raise `CancelledError`."""
        self._is_cancelled = True
        if self.alive:
            self._process.kill()

    def close(self) -> None:
        if not self.alive:
            return
        self.alive = False
        with contextlib.suppress(psutil.Error):
            if self._process.exitcode is None:
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
        self._process.kill()
        self._process.join()
        self._pipe.close()
        Path(self._limit.path).unlink(missing_ok=True)
        if not self._log_bytes():
            self.log.unlink(missing_ok=True)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self.log.parent.mkdir(exist_ok=True)
        self._log_start, self._limit = self._log_bytes(), TimeLimit(self.timeout)
        arguments = self._link, self.timeout, self._limit.path, self.log.absolute()
        try:
            self._process, self._pipe = start(self._preparation, _serve, *arguments)
        except BaseException:
            os.unlink(self._limit.path)
            raise
        self.alive, self._most_memory = True, MEMORY_SHARE * free_memory()

    def _log_bytes(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0

    def _receive(self) -> tuple[str, Any]:
        while not self._pipe.poll(POLL_SECONDS):
            # A child of the dead worker may be holding the pipe open.
            if self._process.exitcode is not None:
                raise EOFError
            self._enforce_limits()
            name, seconds = self._limit.compilation()
            if seconds >= min(PROGRESS_SECONDS, self.timeout) and time.time() > self._next_progress:
                complain(f"compiling {name}, {seconds:.0f} s so far; that is not in the time limit")
                self._next_progress = time.time() + 2 * PROGRESS_SECONDS
        return self._pipe.recv()

    def _enforce_limits(self) -> None:
        if callee := self._limit.overdue():
            if hasattr(signal, "SIGUSR1") and self._process.pid:
                os.kill(self._process.pid, signal.SIGUSR1)  # The worker logs where it is stuck.
                time.sleep(POLL_SECONDS)
            self._stop("timeout", f"{callee} did not return within {self.timeout:g} s")
        if self._log_bytes() > self._log_start + MOST_LOG_BYTES:
            self._stop("crash", f"it printed more than the limit of {MOST_LOG_BYTES >> 20} MiB")
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self._process.pid).memory_info().rss > self._most_memory:
                limit = f"{self._most_memory / 2**30:.1f} GiB"
                self._stop("crash", f"it took more memory than the limit of {limit}")

    def _stop(self, status: str, cause: str) -> NoReturn:
        self.close()
        if self._log_bytes() > self._log_start + MOST_LOG_BYTES:
            os.truncate(self.log, self._log_start + KEPT_LOG_BYTES)
        raise WorkerError(status, cause, self.log) from None


def free_memory() -> int:
    """The bytes of memory that are available. A container may allow less than the machine has."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def is_a_worker() -> bool:
    return _is_a_worker


def _serve(pipe: Connection, kind: type[Link], timeout: float, page: str, log: Path) -> None:
    """The worker's main function: redirect its output, build its object, and answer calls."""
    global _is_a_worker
    _is_a_worker, limit = True, TimeLimit(timeout, page)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # What a kernel prints must be in the log before it crashes.
    unbuffered = io.FileIO(1, "w", closefd=False)
    sys.stdout = io.TextIOWrapper(unbuffered, errors="replace", write_through=True)
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)
    # It ends with its parent, by a signal if it can: a kernel that holds the GIL blocks a thread.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    elif parent := multiprocessing.parent_process():
        threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()
    with sanitized(on_compile=lambda name: limit.compiling(f"`{name}` for the virtual GPU")):
        link = kind(pipe, limit)
        while request := pipe.recv_bytes():
            try:
                function, arguments = pickle.loads(request)
                reply = "result", function(link, *arguments)
            except UsageError as error:
                reply = "usage", str(error)
            except Exception as error:
                traceback.print_exc()
                reply = "error", one_line(error if error.args else error.__cause__ or error)
            sys.stdout.flush()
            pipe.send(reply)
