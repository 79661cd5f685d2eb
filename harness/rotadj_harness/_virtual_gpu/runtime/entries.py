"""The runtime's functions as native code, compiled on first use and kept in Numba's cache."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba

from rotadj.extend import compile_cached
from rotadj_harness._virtual_gpu.runtime import counters, races, sanitizer, scheduler

FUNCTIONS: tuple[Callable[..., int], ...] = (
    scheduler.run_grid,
    scheduler.wait,
    scheduler.finish,
    scheduler.request,
    scheduler.multiply,
    scheduler.push_frame,
    sanitizer.access,
    races.fence,
    counters.count_block,
    counters.count_access,
)
"""Each takes the machine's address and then other 64-bit words, and returns one."""


@cache
def compiled() -> dict[str, Any]:
    def build(function: Callable[..., int]) -> Any:
        signature = numba.int64(*[numba.int64] * len(inspect.signature(function).parameters))
        options = {"error_model": "numpy", "_nrt": False, "boundscheck": False}
        jit = partial(numba.cfunc, signature, **options)
        return compile_cached(function, jit, (Path(__file__).parent,))

    return {function.__name__: build(function) for function in FUNCTIONS}
