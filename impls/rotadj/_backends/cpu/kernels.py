"""Compiling each kernel when it is first needed, and keeping it on disk."""

import os
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from rotadj._backends.caching import compile_cached
from rotadj._backends.cpu import filtering, interleaved, sinograms, tasks, team, weaving
from rotadj._backends.cpu.atomics import add_at, scatter_atomically
from rotadj._backends.cpu.gather import gather
from rotadj._backends.cpu.scatter import scatter
from rotadj._backends.cpu.stencils import Operator
from rotadj._model.job import Variant
from rotadj._model.methods import BASES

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


class Storage(NamedTuple):
    """How a kernel's two arrays lie in memory."""

    source: np.dtype
    target: np.dtype
    layout: str
    """The target's: "C" if it is contiguous, and otherwise "A"."""

    @classmethod
    def of(cls, source: np.ndarray, target: np.ndarray) -> "Storage":
        return cls(source.dtype, target.dtype, "C" if target.flags.c_contiguous else "A")

    def signature(self, *others: Any) -> tuple[Any, ...]:
        source, target = map(numba.from_dtype, self[:2])
        return *SHARING, _array(source, 3), types.Array(target, 3, self.layout), *others


def _job_signature(variant: Variant, storage: Storage) -> tuple[Any, ...]:
    pixel = numba.from_dtype(np.dtype(variant.dtype))
    return storage.signature(_array(types.float64, 2), pixel, types.boolean)


@cache
def rotation_kernel(variant: Variant, storage: Storage, atomic: bool, group: int) -> Any:
    """`tasks.run_tasks` for one operator."""
    operation, method, dtype = variant.operation, variant.method, np.dtype(variant.dtype)
    transposed, derivative = operation.is_adjoint, operation.is_derivative
    strategy = scatter_atomically if atomic else scatter if transposed else gather
    with _compiling:
        work_on = _strip_function(strategy, Operator(method, derivative, dtype, group))
        move = _strip_function(gather, Operator("nearest", False, dtype))
        if atomic or derivative or move is work_on or method in BASES:
            move = None
        bound = {
            "work_on": work_on,
            "move": move,
            "transposed": transposed,
            "derivative": derivative,
            "atomic": atomic,
            "group": group,
        }
        return _entry(tasks.run_tasks, storage, _job_signature(variant, storage), **bound)


@cache
def interleaved_kernel(variant: Variant, storage: Storage, lanes: int) -> Any:
    operator, signature = (
        Operator(variant.method, False, np.dtype(variant.dtype)),
        _job_signature(variant, storage),
    )
    with _compiling:
        work_on = _strip_function(
            interleaved.interleaved, operator, variant.operation.is_adjoint, lanes
        )
        return _entry(interleaved.run_tiles, storage, signature, work_on=work_on)


@cache
def filter_kernel(method: str, dtype: np.dtype, storage: Storage) -> Any:
    flag, columns = types.boolean, filtering.TILE_ROW_BYTES // dtype.itemsize
    signature = storage.signature(types.int64, flag, numba.from_dtype(dtype), flag)
    with _compiling:
        work_on = _strip_function(filtering.tile_filter, method, dtype)
        return _entry(
            filtering.run_tiles, storage, signature, work_on=work_on, tile_columns=columns
        )


@cache
def sinogram_kernel(transposed: bool) -> Callable[..., None]:
    single, poses = partial(types.Array, types.float32), _array(types.float64, 2)
    with _compiling:
        if transposed:
            arguments = _array(types.float32, 3), single(2, "A"), poses, types.boolean
            return _compile(sinograms.back_project, "bilinear", (*SHARING, *arguments))
        signature = *SHARING, single(3, "C"), single(3, "A"), poses
        return _compile(sinograms.project, "bilinear", signature)


@cache
def weaving_kernel(dtype: np.dtype) -> Callable[..., None]:
    signature = Storage(dtype, dtype, "A").signature(types.boolean)
    with _compiling:
        return _compile(weaving.weave, dtype.name, signature)


@cache
def _strip_function(strategy: Any, *settings: Any) -> Any:
    function = strategy(*settings)
    # The name becomes a symbol. Cached kernels that shared one would run each other's code.
    words = (word for each in settings for word in (each if isinstance(each, tuple) else [each]))
    function.__qualname__ = "_".join([strategy.__name__, *map(str, words)])
    return function


def _entry(function: Any, storage: Storage, signature: Any, **bound: Any) -> Callable[..., None]:
    """Numba's dispatch by type is left out, since the arrays are known to fit."""
    label = "_".join([bound["work_on"].__qualname__, *map(str, storage)])
    kernel = _compile(function, label, signature, **bound)
    return kernel.get_overload(kernel.signatures[0])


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
