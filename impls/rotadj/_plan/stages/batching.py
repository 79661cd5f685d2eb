"""Viewing a batch of any shape as the `(B, H, W)` stacks that a backend takes, with no copy."""

import math
from itertools import product
from operator import mod
from typing import NamedTuple

from rotadj._arrays.kinds import NUMPY
from rotadj._arrays.specs import Spec
from rotadj._model.job import FEWEST_VIEWS, GROUPED_IMAGES, SHARING_PIXELS, Direct, Job, job_of
from rotadj._model.methods import FILTERED, TAPPED
from rotadj._model.types import Shape, size_of
from rotadj._plan.call import Call
from rotadj._plan.layout import padded
from rotadj._plan.stages import Planner, Step

MOST_CHANNELS = 4


class _Run(NamedTuple):
    """Neighbouring batch axes that both arrays can walk with a single stride."""

    size: int
    source_stride: int
    target_stride: int
    is_shared: bool
    """Whether the pose stays the same along the run."""


def packing(call: Call, source: Spec, target: Spec, plan: Planner) -> Step | None:
    """Take a picture's few channels out of the batch, if the backend takes them as one pixel."""
    layout, count = call.layout, math.prod(call.layout.batch[-1:])

    def is_packed(spec: Spec) -> bool:
        size, is_there = size_of(spec.dtype), spec.kind is NUMPY and spec.is_plain
        steps = spec.shape[-3:-2] + spec.strides[-3::2]
        return is_there and steps == (count, size, count * size)

    def first(spec: Spec) -> Spec:
        return spec.viewed(*(each[:-3] + each[-2:] for each in (spec.shape, spec.strides)))

    is_shared = 2 <= count <= MOST_CHANNELS and math.prod(layout.poses[-1:]) == 1
    is_shared &= is_packed(source) and is_packed(target)
    if not (is_shared and call.built_in.packs(call.variant, source, target)):
        return None
    layout = layout._replace(batch=layout.batch[:-1], poses=layout.poses[:-1])
    packed = call._replace(layout=layout, channels=count, fills_channels=False)
    inner = plan(packed, first(source), first(target))

    def step(job: Job) -> None:
        images, results, poses, fill, add = job
        fill = tuple(fill.tolist()) if call.fills_channels else fill
        inner(job_of((images[..., 0, :, :], results[..., 0, :, :], poses, fill, add)))

    return inner if isinstance(inner, Direct) and not call.fills_channels else step


def batching(call: Call, source: Spec, target: Spec, plan: Planner) -> Step | None:
    """Make the longest run of batch axes the backend's batch, and loop over the others.

    A source with a stride of 0 is broadcast. The transpose of that is a target with a stride of 0,
    which gets a sum. So one walk serves both ways.
    """
    batch, xp, poses_xp = call.layout.batch, source.kind.xp, call.kind.xp
    if len(batch) == 1 and source.shape[:-2] == target.shape[:-2] == batch:
        return None
    runs = _runs(call, source, target)
    longest = max(range(len(runs)), key=lambda axis: (*_merit(call, runs[axis]), axis))
    longest = len(runs) - 1 if call.fills_channels else longest
    run, sizes = runs[longest], tuple(each.size for each in runs)
    reads = sizes + source.shape[-2:]
    writes = (*(each.size if each.target_stride else 1 for each in runs), *target.shape[-2:])
    broadcasts = math.prod(source.shape[:-2]) < math.prod(sizes)
    spreads_poses = 1 < math.prod(call.layout.poses) < math.prod(sizes)
    loops_a_sum = any(not each.target_stride for n, each in enumerate(runs) if n != longest)
    inner = plan(
        call._replace(adds=call.adds or loops_a_sum),
        _stack(source, run.size, run.source_stride),
        _stack(target, writes[longest], run.target_stride),
    )
    if isinstance(inner, Direct) and len(sizes) == 1 and not spreads_poses:
        return inner
    if not batch:  # A new axis costs half as much as a new shape.
        return lambda job: inner(job_of((job[0][None], job[1][None], job[2], job[3], job[4])))

    def loop(job: Job) -> None:
        (sources, targets, poses, fill, add), is_shared = job, job.is_shared
        if longest != len(sizes) - 1:
            sources, targets = (xp.moveaxis(each, longest, -3) for each in (sources, targets))
        if not is_shared:
            poses = poses.reshape(*sizes, -1)
            poses = poses if longest == len(sizes) - 1 else poses_xp.moveaxis(poses, longest, -2)
            poses = poses[..., :1, :] if run.is_shared else poses
        for index in product(*map(range, sources.shape[:-3])):
            place = tuple(map(mod, index, targets.shape)) if loops_a_sum else index
            own = poses if is_shared else poses[index]
            inner(job_of((sources[index], targets[place], own, fill, add or place != index)))

    def step(job: Job) -> None:
        images, results, poses, fill, add = job
        if broadcasts:
            images = xp.broadcast_to(images, batch + images.shape[-2:])
        if spreads_poses:  # Each image gets a row.
            cells, width = poses.reshape(*call.layout.poses, -1), poses.shape[-1]
            poses = poses_xp.broadcast_to(cells, (*batch, width)).reshape(-1, width)
        stacks = job_of((images.reshape(reads), results.reshape(writes), poses, fill, add))
        (inner if len(sizes) == 1 else loop)(stacks)

    return step


def _merit(call: Call, run: _Run) -> tuple[int, ...]:
    """How well a run suits as the backend's batch. The greatest is chosen.

    On the CPU, a pixel's channels share their weights, as a projected volume's slices do.
    But a slice that is seen in many views is projected sooner on its own, while it is in the cache.
    """
    is_innermost = 0 < run.source_stride <= size_of(call.dtype)
    is_large = call.device == "cpu" and math.prod(call.layout.input_sides) >= SHARING_PIXELS
    is_sliced = call.projects and run.size >= 4 and call.method in TAPPED
    is_of_one_image = 0 in (run.source_stride, run.target_stride) and not run.is_shared
    are_views = call.variant.makes_sinograms and is_of_one_image and run.size >= FEWEST_VIEWS
    is_shared = is_large and run.is_shared and (is_innermost or is_sliced)
    are_filtered = call.method in FILTERED and is_of_one_image
    return are_filtered, is_large and are_views, is_shared, _is_grouped(call, run), run.size


def _is_grouped(call: Call, run: _Run) -> bool:
    """Whether the CPU makes a run's images in groups, which repays a loop over the other runs."""
    has_groups = call.device == "cpu" and call.variant.group > 1 and not call.projects
    is_large = run.size * math.prod(call.layout.input_sides) >= 2 * SHARING_PIXELS
    return has_groups and run.is_shared and run.size >= GROUPED_IMAGES and is_large


def _runs(call: Call, source: Spec, target: Spec) -> list[_Run]:
    batch, runs = call.layout.batch, list[_Run]()
    walks = _strides(source, batch), _strides(target, batch), padded(call.layout.poses, len(batch))
    for size, read, write, poses in zip(batch, *walks, strict=True):
        if size == 1:
            continue
        run = _Run(size, read, write, poses == 1)
        follows = runs and runs[-1][1:3] == (size * read, size * write) and not call.fills_channels
        # A run that is made in groups stays apart from one along which the pose changes.
        if follows and (runs[-1].is_shared or not _is_grouped(call, run)):
            last = runs.pop()
            run = run._replace(size=last.size * size, is_shared=last.is_shared and run.is_shared)
        runs.append(run)
    return runs or [_Run(1, 0, 0, True)]


def _strides(spec: Spec, batch: Shape) -> Shape:
    """An array's strides along the batch's axes, with 0 where it has one image for all."""
    sizes, strides = (padded(each[:-2], len(batch)) for each in (spec.shape, spec.strides))
    return tuple(stride * (size > 1) for size, stride in zip(sizes, strides, strict=True))


def _stack(spec: Spec, count: int, stride: int) -> Spec:
    return spec.viewed((count, *spec.shape[-2:]), (stride, *spec.strides[-2:]))
