"""A contender as a closure whose set-up is outside the timing, and our own backends as such."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

import rotadj
from rotadj.extend import SameKind, kind_of
from rotadj_harness._results.rows import NDIMAGE
from rotadj_harness._rotation.bench.workloads import ORDERS, Workload

Function = Callable[..., SameKind]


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

    @classmethod
    def filling(cls, out: SameKind, call: Callable[[], object]) -> Self:
        """A runner for a call that writes its result into `out`."""
        result = Result(lanes(out))
        return cls(call, lambda _: result)

    @classmethod
    def like_ndimage(cls, rotate: Function, x: SameKind, workload: Workload) -> Self:
        """A runner for SciPy's call as people write it, with no output given.

        Its angle changes very slightly from call to call.
        """
        degrees, is_alone = math.degrees(workload.angle), len(x) == 1
        source, axes = (x[0], (0, 1)) if is_alone else (workload.as_held(x), workload.axes)
        options = {"reshape": bool(workload.output_shape), "order": ORDERS[workload.method]}
        # The change is far below any bound, but off a quarter turn SciPy would lose the border.
        angles = itertools.cycle((degrees + 1e-13 * bool(degrees % 90) * np.arange(4096)).tolist())

        def read(result: SameKind) -> Result:
            moved = result[None] if is_alone else kind_of(x).xp.moveaxis(result, axes, (1, 2))
            return Result(lanes(moved))

        return cls(lambda: rotate(source, next(angles), axes, **options), read)

    @classmethod
    def differentiating(cls, f: Function, x: SameKind, workload: Workload, view: Function) -> Self:
        """A runner for forward and backward, by image and angle. `view(x)` is the cotangent."""
        import torch

        angles = torch.tensor(workload.angles, device=x.device, requires_grad=True)
        leaves, seed = (x.detach().requires_grad_(), angles), view(x.expand(workload.stack))
        grad = partial(torch.autograd.grad, materialize_grads=True)
        return cls(lambda: grad(f(*leaves), leaves, seed), lambda by: Result(lanes(by[0]), by[1]))


def lanes(images: SameKind) -> SameKind:
    """A real view with one more axis: the real and imaginary parts, or the one real value."""
    kind = kind_of(images)
    if not kind.dtype(images).startswith("complex"):
        return images[..., None]
    if kind.name == "torch":
        return kind.xp.view_as_real(images)
    return images[..., None].view(images.real.dtype)


def through_rotadj(name: str, x: SameKind, workload: Workload) -> Runner:
    """A runner that calls a backend through rotadj's public function, with `out=` where it can."""
    if workload.mode == NDIMAGE:
        return Runner.like_ndimage(rotadj.ndimage.rotate, x, workload)
    options: dict[str, Any] = {"method": workload.method, "backend": name, "axes": (-2, -1)}
    if workload.op == "gradient":
        return Runner.differentiating(partial(rotadj.rotate, **options), x, workload, lambda x: x)
    kind, shared = kind_of(x), workload.layout == "shared"
    angle = workload.angle if shared else kind.adopt(workload.angles, kind.device(x))
    out = workload.result_like(x)
    out = out[:1] if workload.sums_images else out
    if workload.op == "project":
        return Runner.filling(out, partial(rotadj.project, x[0], angle, out=out[:, 0], **options))
    if workload.op == "project_adjoint":
        options |= {"input_shape": workload.shape[-2:], "out": out[0]}
        return Runner.filling(out, partial(rotadj.project_adjoint, x[:, 0], angle, **options))
    function = rotadj.rotate if workload.op == "forward" else rotadj.rotate_adjoint
    source, target = map(workload.as_held, (x, out))
    if workload.storage in ("interleaved", "rows"):
        options["axes"] = workload.axes
    if workload.mode != "constant":
        options["mode"] = workload.mode
    if workload.dtype == "uint8":
        options["dtype"] = "uint8"
    if workload.op == "adjoint" and out.shape != x.shape:
        options["input_shape"] = tuple(target.shape)
    elif workload.output_shape and workload.op == "forward":
        options["output_shape"] = workload.output_sides
    return Runner.filling(out, lambda: function(source, angle, out=target, **options))
