"""Keeping what Numba compiles in the cache on disk, and fresh."""

import contextlib
import hashlib
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING

from rotadj._backends import disk
from rotadj._workarounds import around_numba_compiles, cache_numba_in, numba_compiler_lock

if TYPE_CHECKING:
    from numba.core.dispatcher import Dispatcher

_open_folders: set[tuple[int, Path]] = set()
"""The cache folders that a process is compiling in. A recursive function comes back to its own."""


def compile_cached(
    function: Callable[..., object],
    jit: Callable[..., Callable[..., "Dispatcher"]],
    sources: tuple[Path, ...],
    label: str = "",
    **bound: object,
) -> "Dispatcher":
    """Apply `jit(cache=...)` to a copy of `function` in which the globals `bound` are replaced.

    The cache knows a function by its name and the text of its file alone. So `label` must tell the
    function's variants apart, and `sources` must list the files and folders that shape its code.
    If no cache can be written, it is compiled without one.
    """
    import numba

    names = function.__globals__ | bound
    copy = FunctionType(function.__code__, names, closure=function.__closure__)
    copy.__qualname__ = f"{function.__name__}_{label}_{disk.digest_of(sources)}"
    linecache.checkcache(function.__code__.co_filename)
    if text := linecache.getlines(function.__code__.co_filename, function.__globals__):
        key = disk.key_of(copy.__module__, copy.__qualname__, text, numba.__version__, sys.version)
        with contextlib.suppress(RuntimeError, OSError):
            folder = disk.folder("numba") / key
            cache_numba_in(folder, copy)
            with _opened(folder):
                compiled = jit(cache=True)(copy)
            around_numba_compiles(compiled, partial(_opened, folder))
            return compiled
    return jit(cache=False)(copy)


def why_numba_is_off() -> str | None:
    import numba

    reason = "NUMBA_DISABLE_JIT is set, and its kernels exist only as compiled code"
    return reason if numba.config.DISABLE_JIT else None


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[None]:
    """Let Numba use a function's folder, which is emptied unless it is as it was last left."""
    own = os.getpid(), folder
    # Numba's lock comes first, or two threads could each hold the one that the other waits for.
    with numba_compiler_lock():
        if own in _open_folders:
            yield
            return
        with disk.locked(folder / "checksum") as seal:
            if (sealed := seal.read()) != _checksum_of(folder):
                for path in _files_in(folder):
                    path.unlink()
            _open_folders.add(own)
            try:
                yield
            finally:
                _open_folders.remove(own)
            if (checksum := _checksum_of(folder)) != sealed:
                disk.rewrite(seal, checksum)


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.nb[ic]"))


def _checksum_of(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in _files_in(folder):
        digest.update(os.fsencode(path.name) + hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()
