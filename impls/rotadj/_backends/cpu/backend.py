"""The `numba-cpu` and `numba-cpu-atomic` backends."""

import math
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from rotadj._backends.built_in import UNORDERED, BuiltIn
from rotadj._backends.caching import why_numba_is_off
from rotadj._backends.cpu.helpers import MAILBOXES, helpers_for
from rotadj._backends.cpu.kernels import adding_kernel, rotation_kernel
from rotadj._backends.cpu.scratch import of_this_thread
from rotadj._backends.cpu.team import EVERY_TASK
from rotadj._model.backend import OPT_INS
from rotadj._model.job import Job, Step, Variant
from rotadj._model.operation import Operation
from rotadj._model.types import INTEGERS
from rotadj._threads import get_num_threads

GROUPS = {Operation.FORWARD: 4, Operation.ADJOINT: 2}
GROUPED_PIXELS = 2**22  # Less work than this does not pay for compiling another kernel.
GROUPED_IMAGES = 16  # The last group overlaps the one before it, which is cheap only among many.
WAKING_PIXELS = 2**12  # Waking a thread takes about as long as making this many.
LONGEST_CALL_PIXELS = 2**25  # Python hears of a Ctrl-C only between two calls of a kernel.


class NumbaCpu(BuiltIn):
    accepts = OPT_INS

    def why_unavailable(self) -> str | None:
        return why_numba_is_off()

    def interpolator(self, variant: Variant) -> Step:
        return _move_integers if variant.dtype in INTEGERS else _launcher(variant).run


class NumbaCpuAtomic(NumbaCpu):
    promises, scatters = UNORDERED, True

    def interpolator(self, variant: Variant) -> Step:
        if variant.operation.is_adjoint:
            return _launcher(variant, atomic=True).scatter
        return super().interpolator(variant)

    def scatter_add(self, out: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
        index, values = np.asarray(index, np.int64), np.asarray(values, out.dtype)
        if index.shape != values.shape or (
            index.size and not 0 <= index.min() <= index.max() < len(out)
        ):
            raise ValueError(f"index must hold one position in [0, {len(out)}) for each value")
        adding_kernel(out.dtype)(*_team(get_num_threads()), out, index, values)


class _Launcher:
    """It picks a job's kernel and threads. Each kernel is compiled when it is first needed."""

    def __init__(self, variant: Variant, atomic: bool) -> None:
        self._variant, self._atomic = variant, atomic
        self._least_shared = min(4 * WAKING_PIXELS, GROUPED_PIXELS)
        # Sharing the weights gains nothing for wider pixels.
        can_group = variant.dtype == "float32" and variant.method != "nearest" and not atomic
        self._group = GROUPS.get(variant.operation, 1) if can_group else 1

    def run(self, job: Job) -> None:
        source, target = job.source, job.target
        if source.size < self._least_shared > target.size:
            scratch, poses = of_this_thread.address, job.poses
            self._single(EVERY_TASK, scratch, 0, 0, source, target, poses, job.fill, job.add)
            return
        pixels = max(source.size // len(source), target.size // len(target))
        for part in job.parts(max(LONGEST_CALL_PIXELS // pixels, 1)):
            self._share_out(part, pixels * len(part.source))

    def scatter(self, job: Job) -> None:
        if not job.add:
            job.target.fill(0)
        self.run(job)

    def _share_out(self, job: Job, pixels: int) -> None:
        # Threads wake one after another, so each new one must save more than the last.
        most = max(math.isqrt(pixels // WAKING_PIXELS), pixels // (16 * WAKING_PIXELS), 1)
        is_large = len(job.target) >= GROUPED_IMAGES and pixels >= GROUPED_PIXELS
        kernel = self._grouped if is_large and job.is_shared and not job.add else self._single
        kernel(*_team(min(most, get_num_threads())), *job)

    @cached_property
    def _single(self) -> Callable[..., None]:
        return self._compiled(1)

    @cached_property
    def _grouped(self) -> Callable[..., None]:
        return self._compiled(self._group)

    def _compiled(self, group: int) -> Callable[..., None]:
        """Numba's dispatch by type is left out, since a plan's arrays are known to fit."""
        kernel = rotation_kernel(self._variant, self._atomic, group)
        return kernel.get_overload(kernel.signatures[0])


def _team(threads: int) -> tuple[int, ...]:
    return EVERY_TASK, of_this_thread.address, MAILBOXES, helpers_for(threads)


@cache
def _launcher(variant: Variant, atomic: bool = False) -> _Launcher:
    return _Launcher(variant, atomic)


def _move_integers(job: Job) -> None:
    """They are only moved, so one kernel serves each size."""
    bits = np.dtype(f"u{job.target.itemsize}")
    fill = np.array(job.fill, job.target.dtype).view(bits).item()
    launcher = _launcher(Variant(Operation.FORWARD, "nearest", bits.name))
    launcher.run(Job(job.source.view(bits), job.target.view(bits), job.poses, fill))
