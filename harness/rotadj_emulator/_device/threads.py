"""Putting a library's thread-local hook on every thread of the process."""

import atexit
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from rotadj_emulator._patching import Original, wrap

_hooks: list[Callable[[], AbstractContextManager[object]]] = []


class _Entered(threading.local):
    def __init__(self) -> None:
        self.count, self.stack = 0, ExitStack()


_entered = _Entered()


def on_every_thread(hook: Callable[[], AbstractContextManager[object]]) -> None:
    """Enter a context on each thread: a new one as it starts, and an old one at its `catch_up`."""
    if not _hooks:
        wrap(threading.Thread, "start", _start)
        atexit.register(lambda: _entered.stack.close())
    _hooks.append(hook)
    catch_up()


def catch_up() -> None:
    """Enter the hooks that this thread has not entered yet."""
    while _entered.count < len(_hooks):
        _entered.count += 1
        _entered.stack.enter_context(_hooks[_entered.count - 1]())


def _start(start: Original, thread: threading.Thread) -> None:
    wrap(thread, "run", _run)
    start(thread)


def _run(run: Original) -> None:
    with _entered.stack:
        catch_up()
        run()
