"""The `numba-cpu` and `numba-cpu-atomic` backends."""

import math
from functools import cache, partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rotadj._arrays.specs import Spec
from rotadj._backends.built_in import UNORDERED, BuiltIn, store
from rotadj._backends.cpu import interleaved, kernels, layouts, sinograms
from rotadj._backends.cpu.borders import RULES
from rotadj._backends.cpu.helpers import MAILBOXES, helpers_for
from rotadj._backends.cpu.kernels import Kernel, Storage
from rotadj._backends.cpu.memory import CACHE_LINE, vector_width
from rotadj._backends.cpu.native import FEATURES
from rotadj._backends.cpu.scratch import of_this_thread
from rotadj._backends.cpu.sinograms import COPIES, Quarters, sum_of_copies, turned_copies
from rotadj._backends.cpu.strips import STRIP_ROWS
from rotadj._backends.splines import Filter, Filtering
from rotadj._model.backend import OPT_INS
from rotadj._model.job import FEWEST_VIEWS, GROUPED_IMAGES, POSE_SIZE, Direct, Job, Step, Variant
from rotadj._model.methods import TAPPED
from rotadj._model.operation import Operation
from rotadj._model.types import INTEGERS, DType, SameKind, size_of
from rotadj._threads import get_num_threads

WAKING_PIXELS = 2**12
"""The pixels that can be made in about the time that waking a thread takes."""
LONGEST_CALL_PIXELS = 2**25
"""The most pixels in one call of a kernel. Python hears of a Ctrl-C only between two calls."""
REARRANGED_PIXELS = 2**16
"""The fewest pixels that are laid out anew for a kernel. Fewer lie in the cache at any strides."""
MOST_PAIRED_PIXELS = 2**22
"""The largest image that the sinogram kernels copy. A paired copy has twice the image's size."""
SHORT_INTEGERS = "uint8", "int8", "uint16", "int16"
HALF = ("float16",) if {"+f16c", "+neon"} & {*FEATURES.split(",")} else ()
"""Half precision, if the processor can convert it."""


class NumbaCpu(BuiltIn):
    """The default CPU backend, whose adjoint needs no atomics."""

    accepts, projects, has_modes, fills_channels = OPT_INS, True, True, True

    def takes(self, variant: Variant, array: Spec) -> bool:
        if array.dtype == variant.dtype or variant.method == "fft":
            return variant.method != "fft"
        if not variant.operation.is_adjoint:
            is_half = array.dtype in HALF and not variant.projects
            return (is_half or array.dtype in SHORT_INTEGERS) and variant.dtype == "float32"
        is_one_pass = variant.method in TAPPED and variant.mode == "constant"
        return array.dtype in HALF and is_one_pass and not (variant.projects or self.scatters)

    def packs(self, variant: Variant, source: Spec, target: Spec) -> bool:
        is_forward = variant.operation is Operation.FORWARD
        is_real = variant.dtype in ("float32", "float64", "uint8")
        return is_forward and is_real and self._is_ready(variant, source, target)

    def direct(self, variant: Variant, source: Spec, target: Spec) -> Direct | None:
        if not self._is_ready(variant, source, target):
            return None
        if variant.dtype in INTEGERS:
            variant = variant._replace(dtype=_bits(variant.dtype).name)
            source, target = (each._replace(dtype=variant.dtype) for each in (source, target))
        return _launcher(variant).direct(source, target)

    def _is_ready(self, variant: Variant, source: Spec, target: Spec) -> bool:
        """Whether a rotation kernel needs no stage's help with these arrays."""
        is_plain = variant.method in TAPPED and self.has_modes and not variant.projects
        return is_plain and self.takes(variant, source) and self.takes(variant, target)

    def interpolator(self, variant: Variant) -> Step:
        if variant.dtype in INTEGERS and variant.channels == 1:
            bits = _bits(variant.dtype)
            return partial(_move_integers, bits, _launcher(variant._replace(dtype=bits.name)))
        return partial(_project, variant) if variant.projects else _launcher(variant).run

    def sums_rates(self, variant: Variant) -> bool:
        return variant.method in ("bilinear", "bicubic") and not variant.projects

    def rates(self, variant: Variant, job: Job, places: np.ndarray, pooled: int) -> np.ndarray:
        count, height, width = job.target.shape
        group = variant._replace(operation=Operation.FORWARD).group
        is_grouped = variant.method == "bilinear" and count >= GROUPED_IMAGES and not pooled % group
        kernel = kernels.rates_kernel(variant, group if is_grouped else 1)
        rates = np.zeros((count, -(-height // STRIP_ROWS), POSE_SIZE))
        arguments = *job[:3], places, rates, RULES.index(variant.mode)
        kernel(*_team_for(2 * count * height * width), *arguments)
        return rates.sum(1) if height > STRIP_ROWS else rates[:, 0]

    def smear(self, job: Job) -> bool:
        if len(job.target) > 1 or job.source.dtype.kind != "f":
            return False
        rim, pixels = 2 * vector_width(job.source.dtype), job.target.size
        job = job._replace(source=np.pad(job.source, ((0, 0), (0, 0), (rim, rim))))
        kernel = kernels.smearing_kernel(Storage.of(job.source, job.target))
        for part in job.parts(max(4 * LONGEST_CALL_PIXELS // pixels, 1)):
            kernel(*_team_for(pixels * len(part.source) // 4), *part[:3], part.add)
        return True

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
        if index.shape != values.shape or not ((index >= 0) & (index < len(out))).all():
            raise ValueError(f"index must hold one position in [0, {len(out)}) for each value")
        if not out.flags.writeable:
            raise TypeError("out must be writeable")
        kernels.adding_kernel(out.dtype)(*_team(get_num_threads()), out, index, values)


class _Launcher:
    """Picks each job's kernel and threads. Each kernel is compiled when it is first needed."""

    def __init__(self, variant: Variant, atomic: bool = False, is_finite: bool = False) -> None:
        self._variant, self._atomic, self._dtype = variant, atomic, np.dtype(variant.dtype)
        self._group, self._rule = 1 if atomic else variant.group, RULES.index(variant.mode)
        self._compiled, self._is_finite = cache(self._compile), is_finite

    def direct(self, source: Spec, target: Spec) -> Direct | None:
        """The step for dense rows that are too few to repay any but the usual kernel."""
        count, channels, rule = target.shape[0], self._variant.channels, self._rule
        pixels = max(math.prod(each.shape) for each in (source, target))
        is_dense = all(s.strides[2] == channels * size_of(s.dtype) for s in (source, target))
        group = self._group if count >= GROUPED_IMAGES else 1
        if not is_dense or pixels > REARRANGED_PIXELS:
            return None
        reads, writes = (
            as_strided(np.empty(1, each.dtype), each.shape, each.strides, writeable=False)
            for each in (source, target)
        )
        storage = reads.dtype, writes.dtype, writes.flags.c_contiguous
        compiled = cache(partial(self._compiled, *storage))  # A plan may be made and never run.

        def step(job: Job) -> None:
            images, results, poses, fill, add = job
            team = _team_for(pixels * channels)
            fill = fill if channels == 1 else self._pixel(fill, reads, writes)
            kernel = compiled(1 if add or len(poses) > 1 else group, False)
            kernel(*team, (images, reads), (results, writes), poses, fill, add, rule)

        return Direct(step)

    def run(self, job: Job) -> None:
        source, target, channels = job.source, job.target, self._variant.channels
        pixels = max(source.size // len(source), target.size // len(target)) * channels
        is_large = pixels * len(source) >= REARRANGED_PIXELS
        if channels > 1:
            job = job._replace(fill=self._pixel(job.fill, source, target))
        elif source.strides[2] != source.itemsize or target.strides[2] != target.itemsize:
            job = layouts.upright(self._variant, job) if is_large else job
            if not self._atomic and (lanes := layouts.interleaved_lanes(self._variant, job)):
                self._interleaved(job, pixels, lanes)
                return
            if is_large and not self._atomic and layouts.is_worth_weaving(job):
                self._woven(job, pixels)
                return
        elif is_large and (views := layouts.as_transposes(self._variant, job)):
            _transpose(*views)
            return
        elif is_large and layouts.are_tiny(self._variant, job):
            self._tiny(job, pixels)
            return
        for part in job.parts(max(LONGEST_CALL_PIXELS // pixels, 1)):
            self._planar(part, pixels * len(part.source))

    def sum(self, job: Job) -> None:
        """Run a kernel that only adds to its target, which is cleared unless the job adds."""
        if not job.add:
            job.target[:, : 1 if job.target.strides[1] == 0 else None] = 0
        self.run(job if self._atomic else job._replace(add=True))

    def _pixel(self, fill: SameKind, source: np.ndarray, target: np.ndarray) -> SameKind:
        """The fill of several channels as a kernel takes it: a tuple, or a word of bytes."""
        fill = fill if type(fill) is tuple else (fill,) * self._variant.channels
        is_word = source.dtype == target.dtype == np.uint8
        return int.from_bytes(map(int, fill), "little") if is_word else fill

    def _interleaved(self, job: Job, pixels: int, lanes: int) -> None:
        """Rotate interleaved channels in place, with a channel in each vector lane."""
        for part in job.parts(interleaved.WIDEST_PIXEL_BYTES // self._dtype.itemsize):
            if lanes := lanes if part is job else layouts.interleaved_lanes(self._variant, part):
                storage = Storage(part.source.dtype, part.target.dtype, False)
                kernel = kernels.interleaved_kernel(self._variant, storage, lanes)
                fills = np.full(len(part.source), part.fill, self._dtype)
                kernel(*_team_for(pixels * len(fills)), *part[:3], fills, part.add, self._rule)
            else:
                self._planar(part, pixels * len(part.source))

    def _woven(self, job: Job, pixels: int) -> None:
        """Rotate a few images at a time into planes, and weave those into the target."""
        # A gap after each plane keeps a pixel's channels from meeting in one set of the cache.
        dtype, size = job.target.dtype, job.target[0].size
        room = np.empty((layouts.PLANES, size + CACHE_LINE // dtype.itemsize), dtype)
        planes = room[:, :size].reshape(-1, *job.target.shape[1:])
        for part in job.parts(len(planes)):
            if len(part.target) < len(planes):
                self._planar(part, pixels * len(part.source))
                continue
            self._planar(part._replace(target=planes, add=False), pixels * len(planes))
            _transpose(planes.transpose(1, 0, 2), part.target.transpose(1, 2, 0), part.add)

    def _tiny(self, job: Job, pixels: int) -> None:
        """Interleave some images at a time, rotate them so, and part them into the target."""
        # An odd number of cache lines keeps a pixel's images from meeting in one set of the cache.
        count = min(len(job.source), REARRANGED_PIXELS // pixels // 32 * 32 - 16, 1008)
        before, after = (np.empty((*each.shape[1:], count), each.dtype) for each in job[:2])
        work = Job(before.transpose(2, 0, 1), after.transpose(2, 0, 1), job.poses, job.fill)
        images, results = (each.reshape(1, len(each), -1) for each in job[:2])
        for start in range(0, len(job.source), count):
            start = min(start, len(job.source) - count)
            _transpose(images[:, start : start + count], before.reshape(1, -1, count))
            self.run(work)
            _transpose(after.reshape(1, -1, count), results[:, start : start + count])

    def _planar(self, job: Job, pixels: int) -> None:
        """Rotate plane by plane, or in groups that share their weights."""
        if isinstance(job.fill, np.ndarray):
            for part, fill in zip(job.parts(1), job.fill.tolist(), strict=True):
                self._planar(part._replace(fill=fill), pixels // len(job.fill))
            return
        count, slides = len(job.target), layouts.only_slides(self._variant, job)
        group = self._group if job.is_shared and count >= GROUPED_IMAGES and not slides else 1
        if job.add and (spare := count % group):  # An overlap would be added twice.
            self._planar(job.part(slice(count - spare, count)), pixels // count * spare)
            job = job.part(slice(0, count - spare))
        storage = job.source.dtype, job.target.dtype, job.target.flags.c_contiguous
        self._compiled(*storage, group, slides)(*_team_for(pixels), *job, self._rule)

    def _compile(
        self, source: np.dtype, target: np.dtype, is_dense: bool, group: int, slides: bool
    ) -> Kernel:
        variant, storage = self._variant._replace(projects=False), Storage(source, target, is_dense)
        settings = self._atomic, self._is_finite, storage, group, slides
        return kernels.rotation_kernel(variant, *settings)


def _project(variant: Variant, job: Job) -> None:
    """Project or back-project, with the sinogram kernels if they suit the job."""
    is_adjoint, has_many_views = variant.operation.is_adjoint, len(job.poses) >= FEWEST_VIEWS
    is_one = job.sums if is_adjoint else job.source.strides[0] == 0
    # The test is cheap beside many views, whose kernels then need not keep a NaN from spreading.
    values = job.source[:, 0] if is_adjoint else job.source[0]
    is_finite = is_one and has_many_views and bool(np.isfinite(values).all())
    if is_finite and variant.makes_sinograms and (is_adjoint or values.size <= MOST_PAIRED_PIXELS):
        (_spread_views if is_adjoint else _sum_views)(job)
    else:
        launcher = _launcher(variant, is_finite=is_finite)
        (launcher.run if is_adjoint else launcher.sum)(job)


def _sum_views(job: Job) -> None:
    image = job.source[0]
    shared = Quarters.of(job.poses, image, job.target)
    kernel, views = kernels.sinogram_kernel(False, COPIES if shared else 1), job.target
    source = turned_copies(image) if shared else sinograms.paired(image)
    job = Job(shared.rays, shared.rays, shared.poses) if shared else job
    for part in job.parts(max(LONGEST_CALL_PIXELS // job.target[0].size, FEWEST_VIEWS)):
        kernel(*_team_for(part.target.size), source, part.target, part.poses)
    if shared:
        views[:, 0] = shared.sums.take(shared.places)


def _spread_views(job: Job) -> None:
    image, work = job.target[0], job
    if shared := image.size <= MOST_PAIRED_PIXELS and Quarters.of(job.poses, image, job.source):
        np.add.at(shared.sums.reshape(-1), shared.places.ravel(), job.source[:, 0].ravel())
        work = Job(shared.rays, np.empty((1, len(image), COPIES * len(image)), "f4"), shared.poses)
    kernel = kernels.sinogram_kernel(True, COPIES if shared else 1)
    for part in work.parts(max(LONGEST_CALL_PIXELS // image.size, 1)):
        kernel(*_team_for(image.size * len(part.source)), *part[:3], part.add)
    if shared:
        store(job, sum_of_copies(work.target.reshape(*image.shape, COPIES)))


def _transpose(source: np.ndarray, target: np.ndarray, add: bool = False) -> None:
    kernels.transposing_kernel(target.dtype)(*_team_for(target.size // 4), source, target, add)


def _filter(method: str, dtype: np.dtype, job: Filtering) -> None:
    kernel = kernels.filter_kernel(method, dtype, Storage.of(job.source, job.target))
    kernel(*_team_for(job.target.size), *job[:-1], RULES.index(job.mode))


def _team_for(pixels: int) -> tuple[int, ...]:
    """A kernel's first three arguments, with as many helpers as so many pixels repay."""
    if pixels < 4 * WAKING_PIXELS:
        return of_this_thread.address, 0, 0
    # Threads wake one after another, so each new one must save more than the last.
    most = max(math.isqrt(pixels // WAKING_PIXELS), pixels // (16 * WAKING_PIXELS))
    return _team(min(most, get_num_threads()))


def _team(threads: int) -> tuple[int, ...]:
    """A kernel's first three arguments: its scratch, the mailboxes and the number of helpers."""
    return of_this_thread.address, MAILBOXES, helpers_for(threads)


_launcher = cache(_Launcher)


def _bits(dtype: DType) -> np.dtype:
    """The type that stands for an integer, which `nearest` only moves."""
    return np.dtype(f"u{size_of(dtype)}")


def _move_integers(bits: np.dtype, launcher: _Launcher, job: Job) -> None:
    fill = np.array(job.fill, job.target.dtype).view(bits)
    fill = fill if fill.ndim else fill.item()
    launcher.run(Job(job.source.view(bits), job.target.view(bits), job.poses, fill))
