"""Keeping Numba's compiled code on disk, and fresh."""

import collections
import hashlib
import io
import pickletools
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

PICKLES = {".nbi": 2, ".nbc": 1}
"""How many of them Numba puts in an index, and in a file of code."""


def compile_cached(
    function: Callable[..., object],
    jit: Callable[..., Any],
    sources: tuple[Path, ...],
    label: str = "",
    **bound: object,
) -> Any:
    """Apply `jit(cache=...)` to a copy of `function` in which the globals `bound` are replaced.

    Numba files its cache under the function's name, and notices edits to that function's file
    alone. So `label` must tell the function's variants apart, and `sources` must list the files
    and folders that shape its code. If no cache can be written, it is compiled without one.
    """
    copy = FunctionType(
        function.__code__, function.__globals__ | bound, closure=function.__closure__
    )
    copy.__qualname__ = f"{function.__name__}_{label}_{_digest_of(sources)}"
    try:
        _drop_damaged_files(copy)
        return jit(cache=True)(copy)
    except (RuntimeError, OSError):
        return jit(cache=False)(copy)


def why_numba_is_off() -> str | None:
    import numba

    is_off = numba.config.DISABLE_JIT
    return (
        "NUMBA_DISABLE_JIT is set, and its kernels exist only as compiled code" if is_off else None
    )


def _drop_damaged_files(function: FunctionType) -> None:
    """A crash or a full disk can cut a file short, and Numba would then raise in every process."""
    import numba

    folder = Path(numba.njit(cache=True)(function).stats.cache_path)
    for path in folder.glob(f"*.{function.__qualname__}-*.nb[ic]"):
        stream = io.BytesIO(path.read_bytes())
        try:
            for _ in range(PICKLES[path.suffix]):
                collections.deque(pickletools.genops(stream), maxlen=0)
        except ValueError:
            path.unlink(missing_ok=True)


@cache
def _digest_of(sources: tuple[Path, ...]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        for file in sorted(source.rglob("*.py")) if source.is_dir() else [source]:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
