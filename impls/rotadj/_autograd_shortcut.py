"""A short way through autograd for small CPU tensors, where overhead exceeds the kernels' time.

It takes first derivatives by image and angle, about a fixed centre. Any other call returns None,
and any other backward pass goes to the general rules.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from rotadj import _autograd, _shortcut
from rotadj._arguments import Options, as_geometry, normalise
from rotadj._arrays import TORCH
from rotadj._autograd import TRANSPOSE, Settings, is_traced, is_watched
from rotadj._backend import DTYPES, Backend, Geometry
from rotadj._layout import LAST_AXES

MOST_PIXELS = 2**20  # Above this the overhead is lost in the rest, and torch's threads sum faster.


class _Plan(NamedTuple):
    settings: Settings
    backend: Backend
    stack: tuple[int, ...]
    center: np.ndarray
    centers: np.ndarray
    turning: np.ndarray
    """The direction, for each image, in which only the angle changes."""

    def images(self, tensor: Any) -> np.ndarray:
        array = TORCH.to_numpy(tensor).reshape(self.stack)
        return array if array.flags.carray else array.copy()

    def run(self, op: str, x: Any, geometry: Geometry) -> Any:
        result = x.new_empty(x.shape)
        getattr(self.backend, op)(self.images(x), result.numpy().reshape(self.stack), geometry)
        return result

    def rates(self, x: Any, grad: Any, geometry: Geometry) -> np.ndarray:
        """For each image, `Re <grad, T x>`, or that with `T^T`."""
        x, grad = (x, grad) if self.settings.op == "forward" else (grad, x)
        source = self.images(x)
        change = np.empty_like(source)
        self.backend.tangent(source, change, geometry, self.turning)
        with np.errstate(all="ignore"):
            rows = np.vecdot(self.images(grad), change).real
            return rows.sum(-1, np.float64).reshape(self.settings.batch)


def attempt(op: str, x: Any, angle: Any, center: Any, options: Options) -> Any:
    if not (_is_cpu_tensor(x) and _shortcut.can_remember(center, options)):
        return None
    if isinstance(angle, float) and math.isfinite(angle) and not is_traced(x):
        angle = torch.from_numpy(np.array(angle))
    elif not (_is_cpu_tensor(angle) and angle.is_floating_point()) or is_traced(x, angle):
        return None
    try:
        plan = _plan(op, tuple(x.shape), TORCH.dtype(x), tuple(angle.shape), center, options)
    except (TypeError, ValueError):
        return None
    if plan is None:
        return None
    return _Quick.apply(x, angle.double(), torch.from_numpy(plan.center), None, plan)


def _is_cpu_tensor(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and value.is_cpu and value.layout == torch.strided and not value.is_nested


@lru_cache(256)
def _plan(
    op: str, shape: tuple[int, ...], dtype: str, angles: Any, center: Any, options: Options
) -> _Plan | None:
    if op == "tangent" or dtype not in DTYPES or not 0 < math.prod(shape) <= MOST_PIXELS:
        return None
    if options.backend not in (None, "numba-cpu") or options.fill != 0 or options.accumulate:
        return None
    x, angle = np.broadcast_to(np.zeros((), dtype), shape), np.broadcast_to(0.0, angles)
    call, batch = normalise(op, x, angle, center, options), shape[:-2]
    if (call.layout.axes, call.layout.batch, call.layout.result) != (LAST_AXES, batch, shape):
        return None
    settings, count = Settings(op, call.method, options.backend, 0, batch), math.prod(batch)
    tables = (np.broadcast_to(row, (count, len(row))) for row in (call.center, (1.0, 0.0, 0.0)))
    return _Plan(settings, call.backend, (count, *shape[-2:]), np.array(call.center), *tables)


class _Quick(torch.autograd.Function):
    """It has the general operator's inputs. A `setup_context` would make each call slower."""

    @staticmethod
    def forward(ctx: Any, x: Any, angle: Any, center: Any, direction: None, plan: _Plan) -> Any:
        _autograd.remember(ctx, plan.settings, x, angle, center, direction)
        angles = np.empty(plan.settings.batch)
        angles[...] = as_geometry(TORCH.to_numpy(angle), "angle")
        geometry = Geometry(plan.settings.method, angles.ravel(), plan.centers, angle.numel() == 1)
        ctx.plan, ctx.geometry = plan, geometry
        return plan.run(plan.settings.op, x, geometry)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        x, angle, *_ = saved = ctx.saved_tensors
        if grad is None or is_watched(grad, x, angle):
            return _autograd.pull_back(ctx, grad, *saved)
        plan, by_x, by_angle = ctx.plan, None, None
        if ctx.needs_input_grad[1]:  # First, so that the other gradient can reuse its memory.
            by_angle = torch.from_numpy(plan.rates(x, grad, ctx.geometry)).sum_to_size(angle.shape)
        if ctx.needs_input_grad[0]:
            by_x = plan.run(TRANSPOSE[plan.settings.op], grad, ctx.geometry)
        return by_x, by_angle, None, None, None

    jvp = staticmethod(_autograd.push_forward)
