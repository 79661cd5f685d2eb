"""A contender as a closure whose set-up is outside the timing, and the arrays that it works on."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rotadj.extend import kind_of
from rotadj_harness._results.rows import STORAGES
from rotadj_harness._rotation.bench.workloads import Workload

Array: TypeAlias = Any
"""An array of whichever library a contender works in."""


class Result(NamedTuple):
    images: Array
    """`(B, H, W, lanes)`, a view of what the contender made."""
    by_angle: Array = None


class Runner(NamedTuple):
    call: Callable[[], Array]
    read: Callable[[Array], Result]
    """From what `call` returned, outside the timing."""


Prepare = Callable[[Array, Workload], Runner]


def lanes(images: Array) -> Array:
    kind = kind_of(images)
    if not kind.dtype(images).startswith("complex"):
        return images[..., None]
    if kind.name == "torch":
        return kind.xp.view_as_real(images)
    return images[..., None].view(images.real.dtype)


def as_held(images: Array, workload: Workload) -> Array:
    """`(B, H, W)` with its axes as a user would have them."""
    if workload.storage in ("planes", "fortran"):
        return images
    return kind_of(images).xp.moveaxis(images, STORAGES[workload.storage], (0, 1, 2))


def differentiating(
    x: Array,
    workload: Workload,
    rotate: Callable[..., Array],
    cotangent: Callable[..., Array] = lambda x: x,
) -> Runner:
    """Forward, then backward by image and angle, with the image itself as the cotangent."""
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


def trial_seconds(runner: Runner, x: Array) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        runner.call()
        kind_of(x).wait(str(x.device))
        return time.perf_counter() - start

    return min(seconds(), seconds())


def result_like(x: Array, workload: Workload) -> Array:
    """An array for the result, which the library would make in C order."""
    kind, shape = kind_of(x), workload.case.shape_for(workload.operation.transposed)
    order = STORAGES["planes" if workload.storage == "fortran" else workload.storage]
    if workload.op == "project_adjoint":
        shape = 1, *shape[1:]
    poison = 77 if workload.dtype == "uint8" else math.nan
    out = kind.full([shape[axis] for axis in order], poison, workload.dtype, kind.device(x))
    return kind.xp.moveaxis(out, (0, 1, 2), order)


def image_by_image(x: Array, out: Array, workload: Workload) -> list[tuple[Array, float, Array]]:
    degrees = np.degrees(workload.angles).tolist()
    return [(x[n % len(x)], degrees[n % len(degrees)], target) for n, target in enumerate(out)]


def filling(out: Array, call: Callable[[], Array]) -> Runner:
    result = Result(lanes(out))
    return Runner(call, lambda _: result)
