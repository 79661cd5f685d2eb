"""The spline methods: a prefilter, and then a B-spline's taps on the coefficients that it gives."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rotadj._arrays.kinds import kind_of
from rotadj._backends.continuation import fold, take
from rotadj._backends.mapping import FARTHEST, Mapping
from rotadj._model.job import ANGLE, CENTER, POSE_SIZE, SHIFT, Job, Step, Variant
from rotadj._model.methods import CROPPED, METHODS, QUARTER_TURN_LIMIT, SPLINES
from rotadj._model.prefilters import prefilter_of
from rotadj._model.types import Array, size_of

HOST_CHUNK_BYTES, DEVICE_CHUNK_BYTES = 2**20, 2**26


class Filtering(NamedTuple):
    """One pass of a separable filter over each image."""

    source: Array
    target: Array
    start: int
    """The row and the column of the source that the target's first pixel lies on."""
    fill: complex = 0
    add: bool = False
    mode: str = "constant"
    """How the source is continued."""


Filter = Callable[[Filtering], None]
Weights = tuple[float, ...]


def prefiltered(variant: Variant, taps: Step, prefilter: Filter) -> Step:
    """The step of a spline method: the prefilter and then the taps, or the transpose of that.

    The coefficients have a rim, beyond which they go on as the image does. A periodic mode needs
    none. A cropped image is mirrored, and sampled only between its outer pixels, so its rim is as
    wide as the taps.
    """
    reach = len(prefilter_of(variant.method, variant.dtype)) - 1
    mode = "reflect" if variant.mode == CROPPED else variant.mode
    radius = METHODS[SPLINES.get(variant.method, variant.method)].radius
    rim = {"constant": reach, "edge": reach, CROPPED: radius}.get(variant.mode, 0)
    offsets = np.zeros((1, POSE_SIZE * (1 + variant.operation.is_derivative)))
    offsets[:, CENTER], offsets[:, SHIFT] = rim, -rim

    def moved(poses: Array) -> Array:
        if type(poses) is np.ndarray:  # The general way would add a fifth to a small call.
            return poses + offsets
        poses = kind_of(poses).copy(poses, "float64")
        center, shift = poses[:, CENTER], poses[:, SHIFT]
        center += rim  # Through an index, this would launch a copy too.
        shift -= rim
        return poses

    def grown(images: Array, by: int) -> Array:
        kind, (count, height, width) = kind_of(images), images.shape
        shape = count, height + 2 * by, width + 2 * by
        return kind.empty(shape, variant.dtype, kind.device(images))

    def parts(job: Job, images: Array) -> list[Job]:
        budget = HOST_CHUNK_BYTES if kind_of(images).device(images) == "cpu" else DEVICE_CHUNK_BYTES
        pixels = math.prod(side + 2 * rim for side in images.shape[1:])
        return job.parts(max(1, budget // (pixels * size_of(variant.dtype))))

    def sample(job: Job, images: Array) -> None:
        (source, target, poses, fill, add), made = job, grown(images, rim)
        prefilter(Filtering(images, made, -rim, fill, False, mode))
        if len(made) < len(source):
            made = kind_of(made).xp.broadcast_to(made, (len(source), *made.shape[1:]))
        taps(Job(made, target, moved(poses), fill, add))

    def spread(job: Job) -> None:
        taps(Job(job.source, coefficients := grown(job.target, rim), moved(job.poses)))
        if mode == "constant":
            prefilter(Filtering(coefficients, job.target, rim, add=job.add))
            return
        prefilter(Filtering(coefficients, window := grown(coefficients, reach), -reach))
        if not job.add:
            job.target[...] = 0
        fold(window, _corner(window, -rim - reach), job.target, mode)

    def forward(job: Job) -> None:
        is_one = len(job.source) == 1 or kind_of(job.source).strides(job.source)[0] == 0
        for part in [job] if is_one else parts(job, job.source):
            sample(part, part.source[:1] if is_one else part.source)

    def transposed(job: Job) -> None:
        for part in [job] if job.sums else parts(job, job.target):
            spread(part)

    return transposed if variant.operation.is_adjoint else forward


def with_exact_turns(variant: Variant, step: Step, move: Step, job: Job) -> None:
    """Do a job with `step`, but with `move` for the images whose pose only permutes pixels.

    A spline or a shear gives a permutation only to rounding, and would spread its NaNs.
    """
    is_one = type(job.poses) is np.ndarray and len(job.poses) == 1
    angle = job.poses.item(ANGLE) if is_one else 0
    if abs(math.sin(angle) * math.cos(angle)) > 2 * QUARTER_TURN_LIMIT:
        step(job)  # The full test takes longer than a small image does.
        return
    mapping = Mapping.of_job(variant.operation, job, FARTHEST if variant.continues else None)
    kind, permutes = kind_of(job.target), mapping.permutes()
    if (device := kind_of(permutes).device(permutes)) != "cpu":  # No value is read back from there.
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


def filter_by_lines(along_rows: Callable[..., Array], weights: Weights, job: Filtering) -> None:
    """Filter both axes with `along_rows`, which keeps only the outputs that it reads whole."""
    kind, reach = kind_of(job.target), len(weights) - 1
    _, height, width = job.target.shape
    sides, dtype = (height + 2 * reach, width + 2 * reach), kind.dtype(job.target)
    if job.mode != "constant":
        window = take(job.source, _corner(job.source, job.start - reach), sides, job.mode)
    else:
        rim, window = reach - job.start, job.source
        if rim:
            window = kind.full((len(window), *sides), job.fill, dtype, kind.device(window))
            window[:, rim:-rim, rim:-rim] = job.source
    result = along_rows(along_rows(window, weights).swapaxes(1, 2), weights).swapaxes(1, 2)
    kind.store(job.target, result, job.add)


def by_slices(lines: Array, weights: Weights) -> Array:
    """Filter along the last axis by sums of slices, and keep the outputs whose taps are inside."""
    reach, length = len(weights) - 1, lines.shape[-1] - 2 * len(weights) + 2
    total = 0
    for k in range(reach, 0, -1):  # The smallest terms come first.
        pair = lines[..., reach - k :][..., :length] + lines[..., reach + k :][..., :length]
        pair *= weights[k]
        pair += total
        total = pair
    return total + weights[0] * lines[..., reach : reach + length]


def _corner(like: Array, start: int) -> Array:
    return kind_of(like).full((1, 2), start, "float64", kind_of(like).device(like))
