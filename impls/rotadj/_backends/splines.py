"""The spline methods: a prefilter, and then a B-spline's taps on the coefficients that it gives."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from rotadj._arrays.kinds import kind_of
from rotadj._backends.continuation import fold, take
from rotadj._backends.mapping import Mapping
from rotadj._model.job import CENTER, SHIFT, Job, Step, Variant
from rotadj._model.methods import METHODS, SPLINES
from rotadj._model.prefilters import prefilter_of
from rotadj._model.types import Array, DType, size_of

HOST_CHUNK_BYTES, DEVICE_CHUNK_BYTES = 2**20, 2**26


class Filtering(NamedTuple):
    """One pass of a separable filter over each image."""

    source: Array
    target: Array
    start: int
    """The row and the column of the source that the target's first pixel lies on."""
    mirrors: bool = False
    """Whether the source is continued by reflection, and not by `fill`."""
    fill: complex = 0
    add: bool = False


Filter = Callable[[Filtering], None]


class Prefiltered:
    """The coefficients have a rim, which holds all of them that differ from `fill`.

    A mirrored image is sampled only between its outer pixels, so its rim is as wide as the taps.
    """

    def __init__(self, variant: Variant, taps: Step, prefilter: Filter) -> None:
        self._variant, self._taps, self._prefilter = variant, taps, prefilter
        self._reach = len(prefilter_of(variant.method, variant.dtype)) - 1
        basis = METHODS[SPLINES.get(variant.method, variant.method)]
        self._rim = basis.radius if variant.mirrors else self._reach

    def forward(self, job: Job) -> None:
        repeats = kind_of(job.source).strides(job.source)[0] == 0
        for part in [job] if repeats else job.parts(self._count(job.source)):
            self._sample(part, part.source[:1] if repeats else part.source)

    def _sample(self, job: Job, images: Array) -> None:
        coefficients, mirrors = self._grown(images, self._rim), self._variant.mirrors
        self._prefilter(Filtering(images, coefficients, -self._rim, mirrors, job.fill))
        shape = len(job.source), *coefficients.shape[1:]
        source = kind_of(images).xp.broadcast_to(coefficients, shape)
        self._taps(job._replace(source=source, poses=self._moved(job.poses)))

    def transposed(self, job: Job) -> None:
        for part in [job] if job.sums else job.parts(self._count(job.target)):
            self._spread(part)

    def _spread(self, job: Job) -> None:
        coefficients = self._grown(job.target, self._rim)
        self._taps(Job(job.source, coefficients, self._moved(job.poses)))
        if self._variant.mirrors:
            self._unmirror(coefficients, job)
        else:
            self._prefilter(Filtering(coefficients, job.target, self._rim, add=job.add))

    def _unmirror(self, coefficients: Array, job: Job) -> None:
        window = self._grown(coefficients, self._reach)
        self._prefilter(Filtering(coefficients, window, -self._reach))
        if not job.add:
            job.target[...] = 0
        fold(window, _corner(window, -self._rim - self._reach), job.target, "reflect")

    def _moved(self, poses: Array) -> Array:
        moved = kind_of(poses).copy(poses, "float64")
        moved[:, CENTER] += self._rim
        moved[:, SHIFT] -= self._rim
        return moved

    def _grown(self, images: Array, rim: int) -> Array:
        kind, (count, height, width) = kind_of(images), images.shape
        shape = count, height + 2 * rim, width + 2 * rim
        return kind.empty(shape, self._variant.dtype, kind.device(images))

    def _count(self, images: Array) -> int:
        is_on_the_host = kind_of(images).device(images) == "cpu"
        pixels = math.prod(side + 2 * self._rim for side in images.shape[1:])
        budget = HOST_CHUNK_BYTES if is_on_the_host else DEVICE_CHUNK_BYTES
        return max(1, budget // (pixels * size_of(self._variant.dtype)))


def with_exact_turns(variant: Variant, step: Step, move: Step, job: Job) -> None:
    """A spline or a shear gives a permutation only to rounding, and would spread its NaNs."""
    kind, permutes = kind_of(job.target), Mapping.of_job(variant.operation, job).permutes()
    if (device := kind.device(job.target)) != "cpu":  # No value is read back from there.
        moved = kind.empty(job.target.shape, variant.dtype, device)
        step(job)
        move(job._replace(target=moved))
        job.target[...] = kind.xp.where(permutes, moved, job.target)
        return
    start = 0
    for moves, run in groupby(permutes.reshape(-1).tolist()):
        stop = len(job.source) if job.is_shared else start + len(list(run))
        (move if moves else step)(job.part(slice(start, stop)))
        start = stop


def filter_by_lines(
    along_rows: Callable[[Array, tuple[float, ...]], Array],
    weights: tuple[float, ...],
    job: Filtering,
) -> None:
    """A filter from one that runs along the last axis, and keeps only what it reads whole."""
    kind, reach = kind_of(job.target), len(weights) - 1
    _, height, width = job.target.shape
    sides, dtype = (height + 2 * reach, width + 2 * reach), kind.dtype(job.target)
    if job.mirrors:
        window = take(job.source, _corner(job.source, job.start - reach), sides, "reflect")
    else:
        window = _padded(job.source, reach - job.start, job.fill, dtype)
    result = along_rows(along_rows(window, weights).swapaxes(1, 2), weights).swapaxes(1, 2)
    kind.store(job.target, result, job.add)


def by_slices(lines: Array, weights: tuple[float, ...]) -> Array:
    reach, length = len(weights) - 1, lines.shape[-1] - 2 * len(weights) + 2
    total = 0
    for k in range(reach, 0, -1):  # The smallest terms come first.
        pair = lines[..., reach - k :][..., :length] + lines[..., reach + k :][..., :length]
        pair *= weights[k]
        pair += total
        total = pair
    return total + weights[0] * lines[..., reach : reach + length]


def _padded(images: Array, rim: int, fill: complex, dtype: DType) -> Array:
    if not rim:
        return images
    kind, (count, height, width) = kind_of(images), images.shape
    window = kind.full((count, height + 2 * rim, width + 2 * rim), fill, dtype, kind.device(images))
    window[:, rim:-rim, rim:-rim] = images
    return window


def _corner(like: Array, start: int) -> Array:
    return kind_of(like).full((1, 2), start, "float64", kind_of(like).device(like))
