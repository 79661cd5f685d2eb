"""The `numba-cpu` and `numba-cpu-atomic` backends."""

from typing import Any

import numpy as np

from rotadj._backend import OPT_INS
from rotadj._backends.built_in import UNORDERED, BuiltIn, Job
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


class NumbaCpuAtomic(NumbaCpu):
    promises = UNORDERED

    def interpolate(self, job: Job) -> None:
        if not job.transposed:
            super().interpolate(job)
            return
        if not job.add:
            job.out.fill(0)
        _launch(job, atomic=True)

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
    dtype = out.dtype
    kernel = rotation_kernel(op, method, dtype, atomic)
    arguments = np.zeros(1, np.int64), source, out, angle, center, direction, dtype.type(fill), add
    threads = source.size // PIXELS_PER_THREAD
    run_together(min(threads, get_num_threads()) if threads > 1 else 1, kernel, *arguments)
