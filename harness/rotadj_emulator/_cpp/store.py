"""Compiled files on disk, by the content that they were made from. Processes share them."""

import atexit
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

MOST_BYTES = 200 * 2**20

Build = Callable[[Path], Iterable[Path]]
"""A function that writes a file at the given path, and returns the user's files that it read."""


def digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None


def stored(key: object, suffix: str, build: Build) -> Path:
    """The file that `build` makes. It is made again if it, or a file that it came from, changes."""
    folder, name = _folder(), hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    with open(folder / f"{name}.json", "a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)  # A second process waits for the first one's result.
        record.seek(0)
        with suppress(ValueError, OSError, KeyError, TypeError):
            known = json.loads(record.read())
            if all(digest(Path(file)) == value for file, value in known["digests"].items()):
                os.utime(path := Path(known["path"]))
                return path
        with tempfile.TemporaryDirectory(prefix="rotadj-") as scratch:
            sources = list(build(made := Path(scratch, f"made{suffix}")))
            # A library that is loaded must never change under its name.
            path = folder / f"{name}-{str(digest(made))[:16]}{suffix}"
            os.replace(shutil.move(made, folder / f"{name}.new"), path)
        record.truncate(0)
        digests = {str(file): digest(file) for file in (path, *sources)}
        json.dump({"path": str(path), "digests": digests}, record)
    _trim(folder, name)
    return path


def _folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    with suppress(OSError):
        (folder := home / "rotadj" / "cpp").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _temporary_folder()


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="rotadj-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _trim(folder: Path, newest: str) -> None:
    """Remove the files that have gone unused the longest, until the rest fit."""
    with suppress(OSError):  # Another process may be doing the same.
        files = [(path.stat(), path) for path in folder.glob("*-*")]
        total = 0
        for status, path in sorted(files, key=lambda each: -each[0].st_mtime):
            total += status.st_size
            if total > MOST_BYTES and not path.name.startswith(newest):
                path.unlink()
                (folder / f"{path.name.partition('-')[0]}.json").unlink(missing_ok=True)
