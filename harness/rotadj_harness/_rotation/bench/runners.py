"""A contender as a closure whose set-up is outside the timing, and the arrays that it works on."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rotadj.extend import SameKind, kind_of
from rotadj_harness._results.rows import STORAGES
from rotadj_harness._rotation.bench.workloads import Workload
from rotadj_harness._rotation.cases import SPLINES

ORDERS = {"nearest": 0, "bilinear": 1, "bicubic": 3} | {name: int(name[-1]) for name in SPLINES}


class Result(NamedTuple):
    """What a contender has made, in the one form that is checked."""

    images: SameKind
    """A view of the result, of shape `(B, H, W, lanes)`."""
    by_angle: SameKind | None = None


class Runner(NamedTuple):
    """A contender that is set up for one workload. Only `call` is timed."""

    call: Callable[[], object]
    read: Callable[[Any], Result]
    """Turns what `call` returned into a `Result`, outside the timing."""


Prepare = Callable[[SameKind, Workload], Runner]


def lanes(images: SameKind) -> SameKind:
    """A real view with one more axis: the real and imaginary parts, or the one real value."""
    kind = kind_of(images)
    if not kind.dtype(images).startswith("complex"):
        return images[..., None]
    if kind.name == "torch":
        return kind.xp.view_as_real(images)
    return images[..., None].view(images.real.dtype)


def axes_of(workload: Workload) -> tuple[int, ...]:
    """The row axis and the column axis of what `as_held` gives."""
    order = STORAGES["planes" if workload.storage == "fortran" else workload.storage]
    return order.index(1), order.index(2)


def as_held(images: SameKind, workload: Workload) -> SameKind:
    """A view of `(B, H, W)` with its axes in the order that a user of this storage would have."""
    if workload.storage in ("planes", "fortran"):
        return images
    return kind_of(images).xp.moveaxis(images, STORAGES[workload.storage], (0, 1, 2))


def like_ndimage(rotate: Callable[..., SameKind], x: SameKind, workload: Workload) -> Runner:
    """A runner for SciPy's call as people write it, with no output given.

    Its angle changes very slightly from call to call.
    """
    degrees, is_alone = math.degrees(workload.angle), len(x) == 1
    axes = (0, 1) if is_alone else axes_of(workload)
    source = x[0] if is_alone else as_held(x, workload)
    options = {"reshape": bool(workload.output_shape), "order": ORDERS[workload.method]}
    # The change is far below any bound, but off a quarter turn SciPy would lose the border.
    angles = itertools.cycle((degrees + 1e-13 * bool(degrees % 90) * np.arange(4096)).tolist())

    def read(result: SameKind) -> Result:
        moved = result[None] if is_alone else kind_of(x).xp.moveaxis(result, axes, (1, 2))
        return Result(lanes(moved))

    return Runner(lambda: rotate(source, next(angles), axes, **options), read)


def differentiating(
    x: SameKind,
    workload: Workload,
    rotate: Callable[..., SameKind],
    cotangent: Callable[..., SameKind] = lambda x: x,
) -> Runner:
    """A runner for forward and backward, by image and angle, with the image as the cotangent."""
    import torch

    leaves = (
        x.detach().requires_grad_(),
        torch.tensor(workload.angles, device=x.device, requires_grad=True),
    )
    seed = cotangent(x.expand(workload.stack))
    return Runner(
        lambda: torch.autograd.grad(rotate(*leaves), leaves, seed, materialize_grads=True),
        lambda gradients: Result(lanes(gradients[0]), gradients[1]),
    )


def trial_seconds(runner: Runner, x: SameKind) -> float:
    """The faster of two calls, for choosing between ways to run a peer."""

    def seconds() -> float:
        start = time.perf_counter()
        runner.call()
        kind_of(x).wait(str(x.device))
        return time.perf_counter() - start

    return min(seconds(), seconds())


def result_like(x: SameKind, workload: Workload) -> SameKind:
    """A poisoned array for a workload's result, in C order as the library would make it."""
    kind, shape = kind_of(x), workload.case.shape_for(workload.operation.transposed)
    order = STORAGES["planes" if workload.storage == "fortran" else workload.storage]
    if workload.op == "project_adjoint":
        shape = 1, *shape[1:]
    poison = 77 if workload.dtype == "uint8" else math.nan
    out = kind.full([shape[axis] for axis in order], poison, workload.dtype, kind.device(x))
    return kind.xp.moveaxis(out, (0, 1, 2), order)


def image_by_image(
    x: SameKind, out: SameKind, workload: Workload
) -> list[tuple[SameKind, float, SameKind]]:
    """For each image of the result, its source, its angle in degrees, and its part of `out`."""
    degrees = np.degrees(workload.angles).tolist()
    return [(x[n % len(x)], degrees[n % len(degrees)], target) for n, target in enumerate(out)]


def filling(out: SameKind, call: Callable[[], object]) -> Runner:
    """A runner for a call that writes its result into `out`."""
    result = Result(lanes(out))
    return Runner(call, lambda _: result)
