"""Starting a process in milliseconds, as a fork of a server that has done the imports.

A server runs none of the user's code and touches no real GPU, so each fork is as good as new.
"""

import atexit
import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeAlias

import rotadj_emulator

CAN_FORK = sys.platform == "linux"  # macOS's libraries do not survive a fork.
LONGEST_START_SECONDS = 300

Main = Callable[..., None]
Process: TypeAlias = "BaseProcess | _Fork"

_SERVE = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as this; this.serve()"


class Preparation(NamedTuple):
    """The set-up that a new process does before it gets its work."""

    modules: tuple[str, ...] = ()
    """The modules to import. For "module:function", the function is called too."""
    card: str | None = None
    """The card that the virtual GPU emulates, or None for no virtual GPU."""

    def apply(self) -> None:
        if self.card:
            rotadj_emulator.install(self.card)
        for module, _, function in (each.partition(":") for each in self.modules):
            with contextlib.suppress(Exception):  # Whoever needs it imports it again, and says why.
                loaded = importlib.import_module(module)
                if function:
                    getattr(loaded, function)()


def start(preparation: Preparation, function: Main, *arguments: Any) -> tuple[Process, Connection]:
    """Call `function(pipe, *arguments)` in a new process, and return it with our pipe end."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        if not CAN_FORK:
            work = preparation, function, theirs, arguments
            process = multiprocessing.get_context("spawn").Process(target=_prepared, args=work)
            process.start()
            return process, ours
        if not (server := _server_for(preparation)).is_ready:
            # An import has crashed. The worker will show where.
            server = _server_for(preparation._replace(modules=()))
        request = os.getcwd(), sys.path, pickle.dumps((function, arguments))
        return _Fork(server, server.ask(request, theirs)), ours


def _prepared(preparation: Preparation, function: Main, pipe: Connection, arguments: tuple) -> None:
    preparation._replace(modules=()).apply()
    function(pipe, *arguments)


_servers: dict[object, "_Server"] = {}
_starting = threading.Lock()


def _server_for(preparation: Preparation) -> "_Server":
    """The fork server for a preparation, which is started if none is running.

    Each environment has its own server, since a library may read it while being imported.
    """
    environment = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    cores = frozenset(os.sched_getaffinity(0))
    key = preparation, frozenset(environment.items()), os.getpid(), cores
    with _starting:
        if key not in _servers or _servers[key].has_died():
            _servers[key] = _Server(preparation, environment)
        return _servers[key]


class _Server:
    """The parent's handle on a process that has done the imports, and forks on request."""

    def __init__(self, preparation: Preparation, environment: dict[str, str]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._lock, self.is_ready = threading.Lock(), False
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        ends = [theirs.fileno()]
        words = [sys.executable, *flags, "-c", _SERVE, *map(str, ends + sys.path)]
        silent: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with theirs:
            self._process = subprocess.Popen(words, pass_fds=ends, env=environment, **silent)
        self._pipe.send(preparation)
        atexit.register(self._stop)
        with contextlib.suppress(EOFError, OSError):
            self.is_ready = self._pipe.poll(LONGEST_START_SECONDS) and self._pipe.recv()

    def has_died(self) -> bool:
        return self.is_ready and self._process.poll() is not None

    def ask(self, request: object, pipe: Connection | None = None) -> Any:
        """Ask the server to fork for some work, or for a pid's exit code, and return its reply."""
        with self._lock:
            try:
                self._pipe.send(request)
                if pipe:
                    reduction.send_handle(self._pipe, pipe.fileno(), self._process.pid)
                return self._pipe.recv()
            except BaseException as error:  # A late reply would be taken for the next one.
                self._stop()
                if isinstance(error, EOFError):
                    raise OSError("the process that starts workers has died") from None
                raise

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()


class _Fork:
    """A process that a server has forked.

    The server reaps it only when asked, so until then no other process can get its pid.
    """

    def __init__(self, server: _Server, pid: int) -> None:
        self._server, self.pid, self._code = server, pid, None

    @property
    def exitcode(self) -> int | None:
        if self._code is None:
            try:
                self._code = self._server.ask(self.pid)
            except OSError:  # A fork dies with its server.
                self._code = -signal.SIGKILL  # type: ignore[assignment]
        return self._code

    def join(self, timeout: float = math.inf) -> None:
        deadline = time.monotonic() + timeout
        while self.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.002)

    def kill(self) -> None:
        if self.exitcode is None:
            os.kill(self.pid, signal.SIGKILL)


def serve() -> None:
    """The fork server's main loop: do the imports, then fork and reap on request."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    gc.disable()  # Collecting would free nothing in the imports, and take a fifth of their time.
    pipe.recv().apply()
    gc.freeze()
    gc.enable()
    pipe.send(True)
    with contextlib.suppress(EOFError, OSError):
        while True:
            if isinstance(request := pipe.recv(), int):
                pid, status = os.waitpid(request, os.WNOHANG)
                pipe.send(os.waitstatus_to_exitcode(status) if pid else None)
                continue
            with Connection(reduction.recv_handle(pipe)) as theirs:
                if not (pid := os.fork()):
                    pipe.close()
                    _work(theirs, *request)
            pipe.send(pid)
    os._exit(0)


def _work(pipe: Connection, folder: str, path: list[str], work: bytes) -> None:
    """Run the pickled call in a new fork, with the parent's folder and path, and then exit."""
    status = 1
    try:
        os.set_inheritable(pipe.fileno(), False)
        os.chdir(folder)
        sys.path[:], sys.argv[:] = path, [""]
        importlib.invalidate_caches()
        function, arguments = pickle.loads(work)
        function(pipe, *arguments)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
