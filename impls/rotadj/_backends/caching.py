"""Keeping Numba's compiled code on disk, and fresh."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any


def compile_cached(function: Any, label: str, jit: Callable[..., Any], **bound: Any) -> Any:
    """Apply `jit(cache=...)` to a copy of `function` in which the globals `bound` are replaced.

    Numba files its cache under the function's name, and notices edits to that function's file
    alone. So `label` must name the variant, and hold a digest of all else that shapes the code.
    """
    copy = FunctionType(
        function.__code__, function.__globals__ | bound, closure=function.__closure__
    )
    copy.__qualname__ = f"{function.__name__}_{label}"
    try:
        return jit(cache=True)(copy)
    except (RuntimeError, OSError):  # No cache folder can be written.
        return jit(cache=False)(copy)


def digest_of(*sources: Path, settings: object = "") -> str:
    digest = hashlib.sha256(str(settings).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]
