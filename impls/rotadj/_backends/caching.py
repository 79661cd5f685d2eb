"""Keeping Numba's compiled code on disk, and fresh."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any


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
        return jit(cache=True)(copy)
    except (RuntimeError, OSError):
        return jit(cache=False)(copy)


@cache
def _digest_of(sources: tuple[Path, ...]) -> str:
    digest = hashlib.sha256()
    for source in sources:
        for file in sorted(source.rglob("*.py")) if source.is_dir() else [source]:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]
