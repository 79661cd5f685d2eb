"""The runtime's functions as native code, compiled on first use and kept in Numba's cache."""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from rotadj._backends.caching import compile_cached, digest_of
from rotadj_harness._virtual_gpu.runtime import races, sanitizer, scheduler

FUNCTIONS: tuple[Callable[..., int], ...] = (
    scheduler.run_grid,
    scheduler.wait,
    scheduler.finish,
    scheduler.request,
    scheduler.push_frame,
    sanitizer.access,
    races.fence,
)
"""Each takes the machine's address and then other 64-bit words, and returns one."""


@cache
def compiled() -> dict[str, Any]:
    digest = digest_of(*Path(__file__).parent.glob("*.py"))

    def build(function: Callable[..., int]) -> Any:
        signature = numba.int64(*[numba.int64] * len(inspect.signature(function).parameters))
        options = {"error_model": "numpy", "_nrt": False, "boundscheck": False}
        return compile_cached(function, digest, lambda **o: numba.cfunc(signature, **o, **options))

    return {function.__name__: build(function) for function in FUNCTIONS}
