"""The `numba-cpu` and `numba-cpu-atomic` backends."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rotadj._backend import DTYPES, OPT_INS, TAPPED
from rotadj._arguments import Call
from rotadj._backends.built_in import UNORDERED, BuiltIn, Job, Prepared
from rotadj._backends.cpu.kernels import adding_kernel, rotation_kernel
from rotadj._threads import get_num_threads, run_together

PIXELS_PER_THREAD = 2**16  # Less work than this does not pay for waking a thread.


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
        dtype, pixels = np.dtype(call.dtype), math.prod(stack)
        kernel = rotation_kernel(call.op, call.method, dtype, False)
        unchecked = kernel.get_overload(kernel.signatures[0])  # The types are known to fit.
        rest = np.array([call.center], float), None, dtype.type(call.fill), add

        def prepared(source: np.ndarray, out: np.ndarray, angle: float) -> None:
            images = source.reshape(stack), out.reshape(stack)
            _run(pixels, unchecked, *images, np.array((angle,)), *rest)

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
        kernel = adding_kernel(out.dtype)
        run_together(get_num_threads(), kernel, np.zeros(1, np.int64), out, index, values)


def _launch(job: Job, atomic: bool = False) -> None:
    op, source, out, (method, angle, center, _), direction, fill, add = job
    kernel = rotation_kernel(op, method, out.dtype, atomic)
    _run(source.size, kernel, source, out, angle, center, direction, out.dtype.type(fill), add)


def _run(pixels: int, kernel: Callable[..., None], *arguments: Any) -> None:
    threads = pixels // PIXELS_PER_THREAD
    threads = min(threads, get_num_threads()) if threads > 1 else 1
    run_together(threads, kernel, np.zeros(1, np.int64), *arguments)
