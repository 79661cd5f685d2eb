"""The derivative rules, for any framework of automatic differentiation.

With `A` the rotation and `T(d)` its derivative along a direction `d` of the pose, the rules of `A`,
`A^T`, `T` and `T^T` need only each other. So derivatives by the image exist to any order, and a
framework never sees a kernel, an allocation or an FFT. The image axes are last.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from rotadj._arrays.kinds import kind_of
from rotadj._backends import registry
from rotadj._backends.built_in import BuiltIn
from rotadj._model.job import ANGLE, CENTER, POSE_SIZE, SHIFT, Job, Variant
from rotadj._model.operation import Operation
from rotadj._model.types import Array, DType, SameKind, Shape
from rotadj._plan.arguments import LAST_AXES, Pose, checked_pose, request_of
from rotadj._plan.call import Call
from rotadj._plan.fills import Fill
from rotadj._plan.layout import full_batch, images_last
from rotadj._plan.plans import compute, plan_for

_UNITS = np.eye(POSE_SIZE)
_COLUMNS = range(POSE_SIZE)
_PARTS: dict[str, int | slice] = {"angle": ANGLE, "center": CENTER, "shift": SHIFT}
OWN_AXES = 2, 0, 1, 1, 1
"""How many of each input's last axes are not the batch."""


class Operator(NamedTuple):
    """The settings of a call: all of it that has no derivative."""

    operation: Operation
    method: str
    backend: str | None
    fill: Fill
    shape: Shape
    """The result's shape. An adjoint sums down to it."""
    mode: str = "constant"
    projects: bool = False

    @classmethod
    def of(cls, call: Call, backend: str | None, fill: Fill) -> "Operator":
        """The operator that does a call, once the image axes are last."""
        shape = images_last(call.layout.result, call.layout.axes)
        return cls(call.operation, call.method, backend, fill, shape, call.mode, call.projects)

    def to(self, operation: Operation, shape: Shape) -> "Operator":
        """Another operation with these settings and no fill, whose result has this shape."""
        return Operator(operation, self.method, self.backend, 0, tuple(shape), *self[-2:])


class Inputs(NamedTuple):
    """What an operator is applied to."""

    image: Array
    pose: Pose
    direction: Array | None = None

    @classmethod
    def of(cls, values: Sequence[SameKind]) -> "Inputs":
        """The inputs from image, angle, centre, shift and direction. This undoes `flat`."""
        return cls(values[0], Pose(*values[1:4]), values[4])

    @property
    def flat(self) -> tuple[SameKind, ...]:
        return self.image, *self.pose, self.direction


class Framework:
    """The few operations that the rules are written in. Each must be differentiable itself.

    This class serves NumPy, and a library that spells them alike has only to set `xp` and `apply`.
    """

    xp: ModuleType = np

    def apply(self, operator: Operator, inputs: Inputs) -> Array:
        return evaluate(operator, inputs)

    def widened(self, images: Array) -> Array:
        """The images, in float32 if they were in half precision."""
        return self.xp.asarray(images, self.xp.promote_types(images.dtype, "float32"))

    def less(self, images: Array, constants: np.ndarray) -> Array:
        """Subtract from each image a number of its own."""
        own = constants if images.dtype.kind == "c" else constants.real
        return images - own.astype(images.dtype)[..., None, None]

    def inner(self, upstream: Array, other: Array) -> Array:
        """`Re <upstream, other>` for each image. A zero in either cancels even a NaN."""
        other = self.xp.where((upstream == 0) & ~self.xp.isfinite(other), 0, other)
        upstream = self.xp.where((other == 0) & ~self.xp.isfinite(upstream), 0, upstream)
        return (other * upstream.conj()).real.sum((-2, -1))

    def columns(self, values: Sequence[Array | float]) -> Array:
        """The values, broadcast together and stacked along a new last axis."""
        xp, dtype = self.xp, self.xp.result_type("float32", *values)
        return xp.stack(xp.broadcast_arrays(*(xp.asarray(each, dtype) for each in values)), -1)

    def sum_to(self, values: Array, shape: Shape) -> Array:
        """The transpose of broadcasting."""
        if values.shape == shape:
            return values
        sizes = enumerate(values.shape, -values.ndim)
        axes = [axis for axis, size in sizes if axis < -len(shape) or shape[axis] != size]
        return values.sum(tuple(axes)).reshape(shape)


def evaluate(
    operator: Operator, inputs: Inputs, dtype: DType | None = None, out: Array | None = None
) -> Array:
    """Compute an operator's result, once the framework has handed over plain arrays."""
    operation, method, backend, fill, shape, mode, projects = operator
    x, pose, direction = inputs
    output_shape = input_shape = None
    if not operation.is_adjoint:
        output_shape = None if shape[-2:] == x.shape[-2:] else shape[-2:]
    elif x.shape != shape != (whole := (*full_batch(x.shape, pose, direction), *x.shape[-2:])):
        x, input_shape = kind_of(x).xp.broadcast_to(x, whole), shape
    options = output_shape, mode, dtype, input_shape, False, projects, False, ()
    request = request_of((operation, method, LAST_AXES, backend, *options))
    return compute(request, x, *pose, fill, out, direction, True)


def batched(
    xp: ModuleType,
    operator: Operator,
    inputs: Inputs,
    axes: Sequence[int | None],
    size: int,
    own_axes: Shape = OWN_AXES,
) -> tuple[Operator, Inputs]:
    """Rewrite a `vmap` over these axes of the flat inputs as one call, whose result it leads."""
    entries = list(zip(inputs.flat, axes, own_axes, strict=False))
    ranks = (getattr(value, "ndim", 0) - own - (axis is not None) for value, axis, own in entries)
    rank = max(*ranks, len(operator.shape) - 2)

    def leading(value: Array, axis: int | None, own: int) -> Array:
        if axis is None:
            return value
        return xp.moveaxis(value, axis, 0)[(slice(None), *[None] * (rank + 1 + own - value.ndim))]

    shape = size, *[1] * (rank + 2 - len(operator.shape)), *operator.shape
    return operator._replace(shape=shape), Inputs.of([leading(*entry) for entry in entries])


def pull_back(
    framework: Framework, operator: Operator, inputs: Inputs, cotangent: Array, shape: Shape
) -> Array:
    """The gradient by the image, whose shape is given. The image itself is not needed."""
    transposed, back = operator.operation.transposed, Inputs(cotangent, *inputs[1:])
    if transposed.is_adjoint:
        return framework.apply(operator.to(transposed, shape), back)
    whole = *full_batch(cotangent.shape, inputs.pose, inputs.direction), *shape[-2:]
    return framework.sum_to(framework.apply(operator.to(transposed, whole), back), shape)


def pull_back_to(
    name: str,
    framework: Framework,
    operator: Operator,
    inputs: Inputs,
    cotangent: Array,
    rates: Array | None = None,
) -> Array:
    """The gradient by "angle", "center", "shift" or "direction". `rates` are `all_rates`'."""
    columns = _PARTS.get(name, slice(None))
    shape = np.shape(getattr(inputs if name == "direction" else inputs.pose, name))
    if rates is not None:
        return framework.sum_to(rates[..., columns], shape)
    tangent = tangent_of(framework, operator, inputs, cotangent)
    rate = partial(rate_along, framework, *tangent, inputs.pose)
    if isinstance(columns, slice):
        return framework.sum_to(framework.columns(list(map(rate, _COLUMNS[columns]))), shape)
    return framework.sum_to(rate(ANGLE), shape)


def tangent_of(
    framework: Framework, operator: Operator, inputs: Inputs, cotangent: Array
) -> tuple[Operator, Array, Array]:
    """The `T`, `x` and `y` for which the gradient along a direction `e` is `Re <y, T(e) x>`."""
    x, y = framework.widened(inputs.image), framework.widened(cotangent)
    x = _less_fill(framework, x, operator.fill)
    moved, fixed = (y, x) if operator.operation.is_adjoint else (x, y)
    shape = *full_batch(moved.shape, inputs.pose, None), *fixed.shape[-2:]
    return operator.to(Operation.TANGENT, shape), moved, fixed


def has_one_pass(operator: Operator, image: Array) -> bool:
    """Whether `all_rates` serves an operator on the CPU."""
    backend = registry.get(operator.backend) if operator.backend else registry.default_for("cpu")
    variant = Variant(Operation.TANGENT, operator.method, "", operator.mode, operator.projects)
    is_empty = 0 in operator.shape or 0 in image.shape
    return isinstance(backend, BuiltIn) and backend.sums_rates(variant) and not is_empty


def all_rates(tangent: Operator, x: Array, y: Array, pose: Pose, pools: bool = False) -> np.ndarray:
    """Each image's gradient by the five columns of its pose, in one pass. See `tangent_of`.

    A caller that `pools` sums over the images of each pose, so one may get its neighbours' share.
    """
    options = y.shape[-2:], tangent.mode, None, None, False, False, False, ()
    request = request_of((*tangent[:2], LAST_AXES, tangent.backend, *options))
    plan, batch = plan_for(request, x, pose := checked_pose(*pose), None), tangent.shape[:-2]
    call, variant = plan.call, plan.variant
    y = y if y.shape[:-2] == batch else np.broadcast_to(y, batch + y.shape[-2:])
    images = np.ascontiguousarray(x, variant.dtype).reshape(-1, *x.shape[-2:])
    y = np.ascontiguousarray(y, variant.dtype).reshape(-1, *y.shape[-2:])
    job, poses = Job(images, y, plan.table(pose, None)), call.layout.poses
    pooled = math.prod(x.shape[-3:-2]) if pools and math.prod(poses[-1:]) == 1 else 1
    rates = call.built_in.rates(variant, job, _places(batch, x.shape[:-2], poses), pooled)
    return rates.reshape(*batch, POSE_SIZE)


@lru_cache(16)
def _places(batch: Shape, *shapes: Shape) -> np.ndarray:
    """For each shape, which of its entries each entry of the batch is broadcast from."""
    numbers = (np.arange(math.prod(shape), dtype=np.int64).reshape(shape) for shape in shapes)
    return np.stack([np.broadcast_to(each, batch).ravel() for each in numbers])


def rate_along(
    framework: Framework, tangent: Operator, x: Array, y: Array, pose: Pose, column: int
) -> Array:
    """Each image's gradient by one column of the pose. See `tangent_of`."""
    return framework.inner(y, framework.apply(tangent, Inputs(x, pose, _UNITS[column])))


def push_forward(
    framework: Framework, operator: Operator, inputs: Inputs, tangents: Sequence[Array | None]
) -> Array:
    """The result's tangent, from those of image, angle, centre, shift and direction, or None."""
    terms, (image, angle, center, shift, direction) = [], tangents
    if image is not None:
        terms.append(framework.apply(operator._replace(fill=0), inputs._replace(image=image)))
    if not all(each is None for each in (angle, center, shift)):
        pairs = ((0.0, 0.0) if p is None else (p[..., 0], p[..., 1]) for p in (center, shift))
        direction = framework.columns([0.0 if angle is None else angle, *sum(pairs, ())])
        operation = operator.operation.derivative
    else:
        operation = operator.operation  # A tangent is linear in its direction.
    if direction is not None:
        moving = Inputs(_less_fill(framework, inputs.image, operator.fill), inputs.pose, direction)
        terms.append(framework.apply(operator.to(operation, operator.shape), moving))
    return sum(terms[1:], terms[0])


def _less_fill(framework: Framework, x: Array, fill: Fill) -> Array:
    """`x - fill`, which has the same derivative by the pose with no fill.

    The weights sum to 1, so `x` continued by `fill` moves as `x - fill` continued by 0 does.
    Outputs that a NaN or infinite fill reaches have no derivative, and it leaves the rest alone.
    """
    if isinstance(fill, np.ndarray):
        return framework.less(x, np.where(np.isfinite(fill), fill, 0))
    return x - fill if fill != 0 and np.isfinite(fill) else x
