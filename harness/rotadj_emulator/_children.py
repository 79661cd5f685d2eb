"""Passing the virtual GPU on to Python child processes, and their findings back.

A child finds `_startup/sitecustomize.py` on its path, and the settings in its environment. It
writes to the inbox of the nearest ancestor that watches, which is a file in that one's memory.
"""

import base64
import json
import os
import pickle
import threading
from pathlib import Path
from typing import Any

SETTINGS, INBOX = "ROTADJ_VIRTUAL_GPU", "ROTADJ_VIRTUAL_GPU_INBOX"
"""The environment variables that give a child its settings, and the path of the inbox."""
STARTUP = str(Path(__file__).with_name("_startup"))


class _Inbox:
    """This process's own inbox, how far that has been read, and the path of its ancestor's."""

    def __init__(self) -> None:
        self.parent = os.environ.get(INBOX)
        self.descriptor: int | None = None
        self.position, self.lock = 0, threading.Lock()


_inbox = _Inbox()


def pass_on(settings: dict[str, Any]) -> None:
    """Make the Python processes that start from now on call `install` with these settings."""
    os.environ[SETTINGS] = json.dumps(settings)
    paths = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([STARTUP, *paths]))


def inherited() -> dict[str, Any]:
    """The settings that this process or an ancestor has passed on. Empty if there are none."""
    return json.loads(os.environ.get(SETTINGS, "{}"))


def open_inbox() -> None:
    """Start to receive the findings of the child processes that start from now on."""
    if _inbox.descriptor is None and SETTINGS in os.environ:
        _inbox.descriptor = os.memfd_create("findings")
        os.environ[INBOX] = f"/proc/{os.getpid()}/fd/{_inbox.descriptor}"


def read_inbox() -> list[object]:
    """The findings that child processes have sent since the last call."""
    if _inbox.descriptor is None:
        return []
    with _inbox.lock:
        size = os.fstat(_inbox.descriptor).st_size - _inbox.position
        *lines, unfinished = os.pread(_inbox.descriptor, size, _inbox.position).split(b"\n")
        _inbox.position += size - len(unfinished)
    return [pickle.loads(base64.b64decode(line)) for line in lines]


def tell_parent(finding: object) -> bool:
    """Send a finding to the ancestor that watches, and return whether there is one."""
    try:
        # If the ancestor has gone, its number may be another process's by now.
        if not (_inbox.parent and os.readlink(_inbox.parent).startswith("/memfd:findings")):
            return False
        with open(_inbox.parent, "ab", buffering=0) as inbox:
            inbox.write(base64.b64encode(pickle.dumps(finding)) + b"\n")
    except OSError:
        return False
    return True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inbox.__init__)  # type: ignore[misc]
