"""An object in a process of its own, so that its crash or hang ends nothing else."""

import contextlib
import ctypes
import faulthandler
import io
import math
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

from rotadj_harness._core.terminal import UsageError, one_line
from rotadj_harness._virtual_gpu import hosting

NAME = "rotadj worker"
POLL_SECONDS = 0.1
MOST_LOG_BYTES, KEPT_LOG_BYTES = 2**25, 2**20
MEMORY_SHARE = 0.9  # Of what is free when a worker starts.
PR_SET_PDEATHSIG = 1


class WorkerError(Exception):
    """A call did not return. `status` is "crash" or "timeout"."""

    def __init__(self, status: str, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class Link:
    """The worker's end: it tells the parent what is going on."""

    def __init__(self, pipe: Any, deadline: Any, timeout: float) -> None:
        self._pipe, self._deadline, self.timeout = pipe, deadline, timeout

    @contextlib.contextmanager
    def watch(self, grace: float = 0.0) -> Iterator[None]:
        """The parent kills the worker if this block outlasts the time limit."""
        self._deadline.value = time.monotonic() + self.timeout + grace
        try:
            yield
        finally:
            self._deadline.value = math.inf

    def note(self, value: Any) -> None:
        self._pipe.send(("note", value))


class Worker:
    """`factory(link)` in a new process. All that it prints goes to `log`."""

    def __init__(self, factory: Callable[[Link], Any], log: Path, timeout: float) -> None:
        self.log, self.timeout = log, timeout
        self.last_note: Any = None
        log.parent.mkdir(exist_ok=True)
        self._log_start = log.stat().st_size if log.exists() else 0
        self._most_memory = MEMORY_SHARE * free_memory()
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, theirs = context.Pipe()
        self._deadline = context.RawValue("d", math.inf)
        arguments = factory, theirs, self._deadline, timeout, log.absolute(), hosting.hosted
        self._process = context.Process(target=_serve, name=NAME, args=arguments)
        self._process.start()
        theirs.close()

    @property
    def alive(self) -> bool:
        return not self._pipe.closed

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._pipe.send((method, arguments))
            while True:
                kind, value = self._receive()
                if kind == "result":
                    return value
                if kind != "note":
                    raise UsageError(value) if kind == "usage" else WorkerError("crash", value)
                self.last_note = value
        except (EOFError, OSError):
            self._process.join(1)
            cause = _cause_of_death(self._process.exitcode)
            self.close()
            raise WorkerError("crash", cause) from None

    def close(self) -> None:
        with contextlib.suppress(psutil.Error):
            for child in (
                psutil.Process(self._process.pid).children(recursive=True)
                if self._process.is_alive()
                else ()
            ):
                child.kill()
        self._process.kill()
        self._process.join()
        self._pipe.close()
        if self.log.exists() and not self.log.stat().st_size:
            self.log.unlink()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self) -> tuple[str, Any]:
        while not self._pipe.poll(POLL_SECONDS):
            if not self._process.is_alive():  # A child of its own may be holding the pipe open.
                raise EOFError
            self._enforce_limits()
        return self._pipe.recv()

    def _enforce_limits(self) -> None:
        if time.monotonic() > self._deadline.value:
            if hasattr(signal, "SIGUSR1") and self._process.pid:
                os.kill(self._process.pid, signal.SIGUSR1)  # It logs where it is stuck.
                time.sleep(POLL_SECONDS)
            self._stop("timeout", f"a call did not return within {self.timeout:g} s")
        if self.log.exists() and self.log.stat().st_size > self._log_start + MOST_LOG_BYTES:
            self._stop("crash", f"it printed more than the limit of {MOST_LOG_BYTES >> 20} MiB")
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self._process.pid).memory_info().rss > self._most_memory:
                limit = f"{self._most_memory / 2**30:.1f} GiB"
                self._stop("crash", f"it took more memory than the limit of {limit}")

    def _stop(self, status: str, cause: str) -> NoReturn:
        self.close()
        if self.log.exists() and self.log.stat().st_size > self._log_start + MOST_LOG_BYTES:
            os.truncate(self.log, self._log_start + KEPT_LOG_BYTES)
        raise WorkerError(status, cause)


def free_memory() -> int:
    """In bytes. A container may allow less than the machine has."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def is_a_worker() -> bool:
    return multiprocessing.current_process().name == NAME


def file_name(*parts: str) -> str:
    """Backend names can hold anything."""
    return re.sub(r"[^\w-]+", "_", "-".join(filter(None, parts)), flags=re.ASCII)[:120]


def _cause_of_death(code: int | None) -> str:
    if code is not None and code < 0:
        return f"the worker died of {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    return f"the worker exited with status {code}"


def _serve(
    factory: Callable[[Link], Any],
    pipe: Any,
    deadline: Any,
    timeout: float,
    log: Path,
    hosted: list[str],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # What a kernel prints must be in the log before it crashes.
    sys.stdout = io.TextIOWrapper(
        io.FileIO(1, "w", closefd=False), errors="replace", write_through=True
    )
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    if hosted:  # The worker sees the GPU that its parent sees.
        hosting.install(hosted)
    served = factory(Link(pipe, deadline, timeout))
    while True:
        method, arguments = pipe.recv()
        try:
            reply = "result", getattr(served, method)(*arguments)
        except UsageError as error:
            reply = "usage", str(error)
        except Exception as error:
            traceback.print_exc()
            reply = (
                "error",
                one_line(error.__cause__ if not error.args and error.__cause__ else error),
            )
        sys.stdout.flush()
        pipe.send(reply)


def _die_with_parent() -> None:
    """A kernel that never lets go of the interpreter stops this thread, but not Linux's signal."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
