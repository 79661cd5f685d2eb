"""The `numba-cpu` and `numba-cpu-atomic` backends."""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np

from rotadj._arrays.specs import Spec
from rotadj._backends.built_in import UNORDERED, BuiltIn, store
from rotadj._backends.cpu import kernels, layouts, sinograms, weaving
from rotadj._backends.cpu.borders import RULES
from rotadj._backends.cpu.helpers import MAILBOXES, helpers_for
from rotadj._backends.cpu.kernels import Storage
from rotadj._backends.cpu.quarters import Quarters, turned_copies
from rotadj._backends.cpu.scratch import of_this_thread
from rotadj._backends.splines import Filter, Filtering
from rotadj._model.backend import OPT_INS
from rotadj._model.job import FEWEST_VIEWS, Job, Step, Variant
from rotadj._model.methods import BASES
from rotadj._model.operation import Operation
from rotadj._model.types import INTEGERS
from rotadj._threads import get_num_threads

GROUPS = {Operation.FORWARD: 4, Operation.ADJOINT: 2}
"""How many images with one pose share their weights in a grouped kernel."""
GROUPED_PIXELS = 2**22
"""The fewest pixels for a grouped kernel.

Less work than this does not pay for compiling another kernel.
"""
GROUPED_IMAGES = 16
"""The fewest images for a grouped kernel.

The last group overlaps the one before it, which is cheap only among many.
"""
WAKING_PIXELS = 2**12
"""The pixels that can be made in about the time that waking a thread takes."""
LONGEST_CALL_PIXELS = 2**25
"""The most pixels in one call of a kernel. Python hears of a Ctrl-C only between two calls."""
IN_PLACE_PIXELS = 2**16
"""The fewest pixels that are read in any layout.

Fewer are copied sooner than a kernel for their layout is even loaded.
"""
MOST_PAIRED_PIXELS = 2**22
"""The largest image that the sinogram kernels copy. A paired copy has twice the image's size."""
SHORT_INTEGERS = "uint8", "int8", "uint16", "int16"


class NumbaCpu(BuiltIn):
    """The default CPU backend, whose adjoint needs no atomics."""

    accepts, projects, has_modes = OPT_INS, True, True

    def takes(self, variant: Variant, array: Spec) -> bool:
        is_short = array.dtype in SHORT_INTEGERS and variant.dtype == "float32"
        is_known = array.dtype == variant.dtype or (is_short and not variant.operation.is_adjoint)
        is_sinogram = variant.makes_sinograms and array.shape[1] == 1 and not is_short
        is_large = is_sinogram or math.prod(array.shape) >= IN_PLACE_PIXELS
        return is_known and is_large and variant.method != "fft"

    def interpolator(self, variant: Variant) -> Step:
        if variant.dtype in INTEGERS:
            return partial(_move_integers, variant.mode)
        launcher = _launcher(variant)
        if variant.makes_sinograms:
            return partial(_back_project if variant.operation.is_adjoint else _project, launcher)
        sums = variant.projects and not variant.operation.is_adjoint
        return launcher.sum if sums else launcher.run

    def prefilter(self, variant: Variant) -> Filter:
        return partial(_filter, variant.method, np.dtype(variant.dtype))


class NumbaCpuAtomic(NumbaCpu):
    """The CPU backend whose adjoint scatters with atomic adds."""

    promises, scatters, has_modes = UNORDERED, True, False

    def interpolator(self, variant: Variant) -> Step:
        if variant.operation.is_adjoint:
            return _launcher(variant, atomic=True).sum
        return super().interpolator(variant)

    def scatter_add(self, out: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
        index, values = np.asarray(index, np.int64), np.asarray(values, out.dtype)
        if index.shape != values.shape or (
            index.size and not 0 <= index.min() <= index.max() < len(out)
        ):
            raise ValueError(f"index must hold one position in [0, {len(out)}) for each value")
        if not out.flags.writeable:
            raise TypeError("out must be writeable")
        kernels.adding_kernel(out.dtype)(*_team(get_num_threads()), out, index, values)


class _Launcher:
    """Picks each job's kernel and threads. Each kernel is compiled when it is first needed."""

    def __init__(self, variant: Variant, atomic: bool) -> None:
        self._variant, self._atomic, self._dtype = variant, atomic, np.dtype(variant.dtype)
        # Sharing the weights gains nothing for wider pixels, or for more taps.
        can_group = variant.dtype == "float32" and variant.method not in ("nearest", *BASES)
        only_alone = atomic or (variant.continues and variant.operation.is_adjoint)
        self._group = GROUPS.get(variant.operation, 1) if can_group and not only_alone else 1
        self._rule = RULES.index(variant.mode)

    def run(self, job: Job) -> None:
        source, target = job.source, job.target
        is_plain = source.dtype is target.dtype is self._dtype and target.flags.c_contiguous
        if is_plain and source.size < 4 * WAKING_PIXELS > target.size:
            scratch, poses = of_this_thread.address, job.poses
            self._plain(scratch, 0, 0, source, target, poses, job.fill, job.add, self._rule)
            return
        pixels = max(source.size // len(source), target.size // len(target))
        if is_plain and len(source) == 1 and source.strides[2] == source.itemsize:
            self._plain(*_team_for(pixels), *job, self._rule)
            return
        has_gaps = source.strides[2] != source.itemsize or target.strides[2] != target.itemsize
        if has_gaps and pixels * len(source) >= IN_PLACE_PIXELS:
            if layouts.is_a_photograph(self._variant, job):
                self._packed(job, pixels)
                return
            job = layouts.upright(self._variant, job)
            if not self._atomic and layouts.interleaved_lanes(self._variant, job):
                self._interleaved(job, pixels)
                return
            if not self._atomic and layouts.is_worth_weaving(job):
                self._woven(job, pixels)
                return
        for part in job.parts(max(LONGEST_CALL_PIXELS // pixels, 1)):
            self._planar(part, pixels * len(part.source))

    def sum(self, job: Job) -> None:
        """Run a kernel that only adds to its target, which is cleared unless the job adds."""
        if not job.add:
            job.target[:, : 1 if job.target.strides[1] == 0 else None] = 0
        self.run(job if self._atomic else job._replace(add=True))

    def _packed(self, job: Job, pixels: int) -> None:
        """Rotate a photograph as one image whose pixels are words."""
        colours, fill = np.dtype(f"V{len(job.source)}"), int(job.fill.real) * 0x01010101
        kernel = self._compiled(Storage(colours, colours, True), 1)
        arguments = job.source[:1], job.target[:1], job.poses, fill, False, self._rule
        kernel(*_team_for(pixels), *arguments)

    def _interleaved(self, job: Job, pixels: int) -> None:
        """Rotate interleaved channels in place, with a channel in each vector lane."""
        for part in job.parts(layouts.channels_at_once(self._variant)):
            if lanes := layouts.interleaved_lanes(self._variant, part):
                storage = Storage.of(part.source, part.target)._replace(is_contiguous=False)
                kernel = kernels.interleaved_kernel(self._variant, storage, lanes)
                kernel(*_team_for(pixels * len(part.source)), *part, self._rule)
            else:
                self._planar(part, pixels * len(part.source))

    def _woven(self, job: Job, pixels: int) -> None:
        """Rotate a few images at a time into planes, and weave those into the target."""
        planes, weave = weaving.planes_for(job.target), kernels.weaving_kernel(job.target.dtype)
        for part in job.parts(len(planes)):
            if len(part.target) < len(planes):
                self._planar(part, pixels * len(part.source))
                continue
            is_large = pixels * len(job.source) >= GROUPED_PIXELS
            self._planar(part._replace(target=planes, add=False), pixels * len(planes), is_large)
            arrays = (each.transpose(1, 2, 0) for each in (planes, part.target))
            weave(*_team_for(planes.size), *arrays, part.add)

    def _planar(self, job: Job, pixels: int, is_large: bool = False) -> None:
        """Rotate plane by plane, or in groups that share their weights."""
        count, group = len(job.target), 1
        is_worth_it = pixels >= GROUPED_PIXELS or is_large
        if job.is_shared and count >= GROUPED_IMAGES and is_worth_it:
            group = self._group
        if job.add and (spare := count % group):  # An overlap would be added twice.
            self._planar(job.part(slice(count - spare, count)), pixels // count * spare)
            job = job.part(slice(0, count - spare))
        kernel = self._compiled(Storage.of(job.source, job.target), group)
        kernel(*_team_for(pixels), *job, self._rule)

    @cached_property
    def _plain(self) -> Callable[..., None]:
        return self._compiled(Storage(self._dtype, self._dtype, True), 1)

    def _compiled(self, storage: Storage, group: int) -> Callable[..., None]:
        return kernels.rotation_kernel(Variant(*self._variant[:4]), storage, self._atomic, group)


def _project(launcher: _Launcher, job: Job) -> None:
    """Project with the sinogram kernel if that suits the job, or else with the general one."""
    image, has_many_views = job.source[0], len(job.poses) >= FEWEST_VIEWS
    is_one = job.source.strides[0] == 0 and image.size <= MOST_PAIRED_PIXELS
    if not (is_one and has_many_views and np.isfinite(image).all()):
        launcher.sum(job)
        return
    shared = Quarters.of(job.poses, image, job.target)
    kernel, views = kernels.sinogram_kernel(False, 4 if shared else 1), job.target
    source = turned_copies(image) if shared else sinograms.paired(image)
    job = Job(shared.rays, shared.rays, shared.poses) if shared else job
    for part in job.parts(max(LONGEST_CALL_PIXELS // job.target[0].size, FEWEST_VIEWS)):
        kernel(*_team_for(part.target.size), source, part.target, part.poses)
    if shared:
        views[:, 0] = shared.sums.take(shared.places)


def _back_project(launcher: _Launcher, job: Job) -> None:
    """Back-project with the sinogram kernel if that suits the job, or else with the general one."""
    if not (job.sums and len(job.poses) >= FEWEST_VIEWS and np.isfinite(job.source[:, 0]).all()):
        launcher.run(job)
        return
    image, work = job.target[0], job
    if shared := image.size <= MOST_PAIRED_PIXELS and Quarters.of(job.poses, image, job.source):
        np.add.at(shared.sums.reshape(-1), shared.places.ravel(), job.source[:, 0].ravel())
        work = Job(shared.rays, np.empty((1, len(image), 4 * len(image)), "f4"), shared.poses)
    kernel = kernels.sinogram_kernel(True, 4 if shared else 1)
    for part in work.parts(max(LONGEST_CALL_PIXELS // image.size, 1)):
        kernel(
            *_team_for(image.size * len(part.source)),
            part.source,
            part.target,
            part.poses,
            part.add,
        )
    if shared:
        store(job, sum(np.rot90(work.target[0, :, turns::4], -turns) for turns in range(4)))


def _filter(method: str, dtype: np.dtype, job: Filtering) -> None:
    kernel = kernels.filter_kernel(method, dtype, Storage.of(job.source, job.target))
    kernel(*_team_for(job.target.size), *job[:-1], RULES.index(job.mode))


def _team_for(pixels: int) -> tuple[int, ...]:
    """A kernel's first three arguments, with as many helpers as so many pixels repay."""
    # Threads wake one after another, so each new one must save more than the last.
    most = max(math.isqrt(pixels // WAKING_PIXELS), pixels // (16 * WAKING_PIXELS), 1)
    return _team(min(most, get_num_threads()) if most > 1 else 1)


def _team(threads: int) -> tuple[int, ...]:
    """A kernel's first three arguments: its scratch, the mailboxes and the number of helpers."""
    return of_this_thread.address, MAILBOXES, helpers_for(threads)


@cache
def _launcher(variant: Variant, atomic: bool = False) -> _Launcher:
    return _Launcher(variant, atomic)


def _move_integers(mode: str, job: Job) -> None:
    """Rotate integers with `nearest`. They are only moved, so one kernel serves each size."""
    bits = np.dtype(f"u{job.target.itemsize}")
    fill = np.array(job.fill, job.target.dtype).view(bits).item()
    launcher = _launcher(Variant(Operation.FORWARD, "nearest", bits.name, mode))
    launcher.run(Job(job.source.view(bits), job.target.view(bits), job.poses, fill))
