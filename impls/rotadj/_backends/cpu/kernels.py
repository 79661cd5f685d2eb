"""Compiling each kernel when it is first needed, and keeping it on disk."""

import os
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import types

from rotadj._backends.caching import compile_cached
from rotadj._backends.cpu import tasks, team
from rotadj._backends.cpu.atomics import add_at, scatter_atomically
from rotadj._backends.cpu.gather import gather
from rotadj._backends.cpu.scatter import scatter
from rotadj._backends.cpu.stencils import Operator
from rotadj._model.job import Variant

SHARING = (types.int64,) * 4
"""A signature starts with a task, the addresses of scratch and mailboxes, and a helper count."""

_BACKENDS = Path(__file__).parents[1]
SOURCES = (
    *(_BACKENDS / name for name in ("cpu", "frames.py")),
    *(_BACKENDS.parent / name for name in ("_model", "_threads.py")),
)

_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit a compiler that is half way through.
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


@cache
def rotation_kernel(variant: Variant, atomic: bool, group: int) -> Any:
    """`tasks.run_tasks` for one operator."""
    (operation, method, _), dtype = variant, np.dtype(variant.dtype)
    pixel, poses = numba.from_dtype(dtype), _array(types.float64, 2)
    transposed, derivative = operation.is_adjoint, operation.is_derivative
    signature = *SHARING, _array(pixel, 3), types.Array(pixel, 3, "C"), poses, pixel, types.boolean
    strategy = scatter_atomically if atomic else scatter if transposed else gather
    with _compiling:
        work_on = _strip_function(strategy, Operator(method, derivative, dtype, group))
        move = _strip_function(gather, Operator("nearest", False, dtype))
        if atomic or derivative or move is work_on:
            move = None
        bound = {
            "work_on": work_on,
            "move": move,
            "transposed": transposed,
            "derivative": derivative,
            "atomic": atomic,
            "group": group,
        }
        return _compile(tasks.run_tasks, work_on.__qualname__, signature, **bound)


@cache
def _strip_function(strategy: Any, operator: Operator) -> Any:
    function = strategy(operator)
    # The name becomes a symbol. Cached kernels that shared one would run each other's code.
    function.__qualname__ = "_".join([strategy.__name__, *map(str, operator)])
    return function


@cache
def adding_kernel(dtype: np.dtype) -> Callable[..., None]:
    pixel = numba.from_dtype(dtype)
    signature = (
        *SHARING,
        types.Array(pixel, 1, "A"),
        _array(types.int64, 1),
        _array(pixel, 1),
    )
    with _compiling:
        return _compile(add_at, dtype.name, signature)


@cache
def serving_address() -> int:
    """That of `team.serve` as a C function. Numba never unloads code."""
    with _compiling:
        return _compile(team.serve, "helper", types.void(types.int64), numba.cfunc).address


def _array(element: Any, rank: int) -> Any:
    return types.Array(element, rank, "A", readonly=True)


def _compile(function: Any, label: str, signature: Any, jit: Any = numba.njit, **bound: Any) -> Any:
    decorator = partial(jit, signature, nogil=True, error_model="numpy", _nrt=False)
    label += "_checked" * bool(numba.config.BOUNDSCHECK)
    return compile_cached(function, decorator, SOURCES, label, **bound)
