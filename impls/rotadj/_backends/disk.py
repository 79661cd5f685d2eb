"""The cache of compiled code on disk: where it is, its keys, its locks and its checksums.

It only saves time. Whatever is missing, damaged or cannot be written is compiled again.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO

CHECKSUM_BYTES = hashlib.sha256().digest_size
PATIENCE_SECONDS = 120
"""How long to wait for a lock, whose holder may have been stopped, as by Ctrl-Z."""


def folder(part: str) -> Path:
    """Where one part of the cache is. It raises an `OSError` for a user with no home."""
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        return Path(root).expanduser().absolute() / "rotadj" / part
    except RuntimeError as error:
        raise FileNotFoundError(root) from error


def key_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@cache
def digest_of(sources: tuple[Path, ...]) -> str:
    """A key for what these files hold, and the Python files in these folders."""
    digest = hashlib.sha256()
    for source in sources:
        for file in sorted(source.rglob("*.py")) if source.is_dir() else [source]:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def kept(part: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, from the cache if it is there. One process makes it, and others wait."""
    made = None
    with contextlib.suppress(OSError):
        if found := _checked(key, (folder(part) / key).read_bytes()):
            return found
    with contextlib.suppress(OSError), locked(folder(part) / key) as file:
        if found := _checked(key, file.read()):
            return found
        made = make()
        rewrite(file, _checksum(key, made) + made)
    return made or make()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[BinaryIO]:
    """Open a file to read and write, once no one else has it. It is made if it is missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file, _lock_on(file):
        file.seek(0)
        yield file


def rewrite(file: BinaryIO, content: bytes) -> None:
    """Replace what a `locked` file holds."""
    file.truncate(0)
    file.write(content)
    file.flush()


@contextlib.contextmanager
def _lock_on(file: BinaryIO) -> Iterator[None]:
    """Hold an exclusive lock on a file.

    The system drops the lock of a process that dies. Windows has only the checksums.
    """
    if os.name == "nt":
        yield
        return
    import fcntl

    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        except OSError:  # Some network file systems have no locks.
            yield
            return
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not do, if a child has been forked.


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _checked(key: str, stored: bytes) -> bytes | None:
    content = stored[CHECKSUM_BYTES:]
    return content if stored[:CHECKSUM_BYTES] == _checksum(key, content) else None
