"""The `numba-cpu` and `numba-cpu-atomic` backends."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rotadj._arguments import Call
from rotadj._backend import DTYPES, OPT_INS, TAPPED
from rotadj._backends.built_in import UNORDERED, BuiltIn, Job, Prepared
from rotadj._backends.cpu.helpers import seats_for
from rotadj._backends.cpu.kernels import adding_kernel, rotation_kernel
from rotadj._backends.cpu.team import EVERY_TASK
from rotadj._threads import get_num_threads

GROUPS = {"forward": 4, "adjoint": 2}
GROUPED_PIXELS = 2**22  # Less work than this does not pay for compiling another kernel.
GROUPED_IMAGES = 16  # Up to three are made twice, so groups cannot add.
WAKING_PIXELS = 2**12  # Waking a thread takes about as long as making this many.


class NumbaCpu(BuiltIn):
    accepts = OPT_INS

    def interpolate(self, job: Job) -> None:
        if job.out.dtype.kind in "biu":  # They are only moved, so one kernel serves each size.
            bits = np.dtype(f"u{job.out.itemsize}")
            fill = np.array(job.fill, job.out.dtype).view(bits)[()]
            job = job._replace(source=job.source.view(bits), out=job.out.view(bits), fill=fill)
        _launch(job)

    def prepare(self, call: Call, stack: tuple[int, ...], add: bool) -> Prepared | None:
        if call.method not in TAPPED or call.dtype not in DTYPES:
            return None
        dtype = np.dtype(call.dtype)
        group = 1 if add else _group(call.op, call.method, dtype, stack)
        kernel = rotation_kernel(call.op, call.method, dtype, False, group)
        unchecked = kernel.get_overload(kernel.signatures[0])  # The types are known to fit.
        launch = _launcher(unchecked, math.prod(stack))
        rest = np.zeros(1), np.array([call.center], float), None, dtype.type(call.fill), add

        def prepared(source: np.ndarray, out: np.ndarray, angle: float) -> None:
            launch(source.reshape(stack), out.reshape(stack), angle, *rest)

        return prepared


class NumbaCpuAtomic(NumbaCpu):
    promises = UNORDERED

    def interpolate(self, job: Job) -> None:
        if not job.transposed:
            super().interpolate(job)
            return
        if not job.add:
            job.out.fill(0)
        _launch(job, atomic=True)

    def prepare(self, call: Call, stack: tuple[int, ...], add: bool) -> Prepared | None:
        return super().prepare(call, stack, add) if call.op == "forward" else None

    def scatter_add(self, out: Any, index: Any, values: Any) -> None:
        index, values = np.asarray(index, np.int64), np.asarray(values, out.dtype)
        if index.shape != values.shape or (
            index.size and not 0 <= index.min() <= index.max() < len(out)
        ):
            raise ValueError(f"index must hold one position in [0, {len(out)}) for each value")
        adding_kernel(out.dtype)(EVERY_TASK, seats_for(get_num_threads()), out, index, values)


def _launch(job: Job, atomic: bool = False) -> None:
    op, source, out, (method, angle, center, shared), direction, fill, add = job
    group = _group(op, method, out.dtype, out.shape) if shared and not (add or atomic) else 1
    kernel = rotation_kernel(op, method, out.dtype, atomic, group)
    tables = angle, center, direction
    _launcher(kernel, source.size)(source, out, 0.0, *tables, out.dtype.type(fill), add)


def _group(op: str, method: str, dtype: np.dtype, stack: tuple[int, ...]) -> int:
    """How many images with one geometry to make at once. Wider pixels gain nothing by it."""
    is_large = stack[0] >= GROUPED_IMAGES and math.prod(stack) >= GROUPED_PIXELS
    return GROUPS.get(op, 1) if is_large and method != "nearest" and dtype == np.float32 else 1


def _launcher(kernel: Callable[..., None], pixels: int) -> Callable[..., None]:
    """`kernel` for every task, on as many threads as that much work pays for."""
    # Threads wake one after another, so each new one must save more than the last.
    most = max(math.isqrt(pixels // WAKING_PIXELS), pixels // (16 * WAKING_PIXELS))
    if most < 2:
        return partial(kernel, EVERY_TASK, seats_for(1))
    return lambda *arguments: kernel(
        EVERY_TASK, seats_for(min(most, get_num_threads())), *arguments
    )
