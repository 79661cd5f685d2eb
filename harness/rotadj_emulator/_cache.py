"""Compiled code on disk, which processes share. It is found by all that it was made from."""

import atexit
import fcntl
import hashlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

Built = TypeVar("Built")
Build = Callable[[Path], object]
"""A function that writes a file at the given path."""

MOST_BYTES = 200 * 2**20
"""How much is kept of the files that `stored` makes."""


def cached(
    key: str, build: Callable[[], Built], is_valid: Callable[[Built], bool] = lambda _: True
) -> Built:
    """What `build` gave for this key, in any process. A damaged entry is built again."""
    with ExitStack() as stack:
        file, data = None, b""
        with suppress(OSError):  # The cache only saves time.
            path = _folder("kernels") / _checksum(key).hex()[:32]
            file = stack.enter_context(open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b"))
            fcntl.flock(file, fcntl.LOCK_EX)  # A second process waits for the first one's result.
            data = file.read()
        if data[:32] == _checksum(key, data[32:]) and is_valid(known := pickle.loads(data[32:])):
            return known
        payload = pickle.dumps(built := build())
        with suppress(OSError):
            if file:
                os.pwrite(file.fileno(), _checksum(key, payload) + payload, 0)
                file.truncate(32 + len(payload))
        return built


def stored(
    key: object, suffix: str, build: Build, is_current: Callable[[], bool] = lambda: True
) -> Path:
    """The file that `build` makes, which is made only once for a key that names all its inputs.

    `is_current` says, after a build, whether the inputs are still those of the key. If they are
    not, the file serves this once.
    """
    folder, name = _folder("cpp"), _checksum(repr(key)).hex()[:32]

    def make() -> tuple[Path, str | None]:
        with tempfile.TemporaryDirectory(prefix="rotadj-") as scratch:
            build(made := Path(scratch, f"made{suffix}"))
            # A library that is loaded must never change under its name.
            path = folder / f"{name}-{str(digest(made))[:16]}{suffix}"
            os.replace(shutil.move(made, folder / f"{name}.new"), path)
        _trim(folder, path)
        return path, digest(path) if is_current() else "stale"

    path, _ = cached(str(folder / name), make, lambda known: digest(known[0]) == known[1])
    with suppress(OSError):  # It may be another user's.
        os.utime(path)
    return path


def digest(path: Path) -> str | None:
    with suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return None


def stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """The path, size and time of each file that exists, for a key that changes when they do."""
    states = ((file, file.stat()) for file in files if file.exists())
    return [(str(file), state.st_size, state.st_mtime_ns) for file, state in states]


def _checksum(key: str, payload: bytes = b"") -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _folder(part: str) -> Path:
    """A part of the cache. If that cannot be written, a folder that ends with this process."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    with suppress(OSError):
        (folder := home / "rotadj" / part).mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _temporary_folder()


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="rotadj-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _trim(folder: Path, newest: Path) -> None:
    """Remove the files that have gone unused the longest, until the rest fit."""
    total = 0
    with suppress(OSError):  # Another process may be doing the same.
        for path in sorted(folder.glob("*-*"), key=os.path.getmtime, reverse=True):
            total += path.stat().st_size
            if total > MOST_BYTES and path != newest:
                path.unlink()
