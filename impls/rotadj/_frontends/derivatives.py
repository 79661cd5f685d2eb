"""The derivative rules, for any framework of automatic differentiation.

With `A` the rotation and `T(d)` its derivative along a direction `d` of the pose, the rules of `A`,
`A^T`, `T` and `T^T` need only each other. So derivatives by the image exist to any order, and a
framework never sees a kernel, an allocation or an FFT. The image axes are last.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rotadj._model.job import ANGLE, CENTER, POSE_SIZE, SHIFT
from rotadj._model.operation import Operation
from rotadj._model.types import Array, Shape
from rotadj._plan.arguments import Pose
from rotadj._plan.fills import Fill
from rotadj._plan.layout import full_batch

_UNITS = np.eye(POSE_SIZE)
_COLUMNS = range(POSE_SIZE)


class Operator(NamedTuple):
    """All of a call that has no derivative."""

    operation: Operation
    method: str
    backend: str | None
    fill: Fill
    shape: Shape
    """The result's shape. An adjoint sums down to it."""
    mode: str = "constant"
    projects: bool = False

    def to(self, operation: Operation, shape: Shape) -> "Operator":
        return Operator(operation, self.method, self.backend, 0, tuple(shape), *self[5:])


class Inputs(NamedTuple):
    """What an operator is applied to."""

    image: Array
    pose: Pose
    direction: Array | None = None


class Framework(Protocol):
    """The few operations that the rules are written in. Each must be differentiable itself."""

    def apply(self, operator: Operator, inputs: Inputs) -> Array: ...

    def widened(self, images: Array) -> Array:
        """Images in half precision become float32."""

    def less(self, images: Array, constants: np.ndarray) -> Array:
        """Each image less a number of its own."""

    def inner(self, upstream: Array, other: Array) -> Array:
        """`Re <upstream, other>` for each image. A zero in `upstream` cancels even a NaN."""

    def columns(self, values: Sequence[Array | float]) -> Array:
        """The values, broadcast together and stacked along a new last axis."""

    def sum_to(self, values: Array, shape: Shape) -> Array:
        """The transpose of broadcasting."""


def pull_back(
    framework: Framework, operator: Operator, inputs: Inputs, cotangent: Array, shape: Shape
) -> Array:
    """The gradient by the image, whose shape is given. The image itself is not needed."""
    transposed, back = operator.operation.transposed, inputs._replace(image=cotangent)
    if transposed.is_adjoint:
        return framework.apply(operator.to(transposed, shape), back)
    whole = *full_batch(cotangent.shape, inputs.pose, inputs.direction), *shape[-2:]
    return framework.sum_to(framework.apply(operator.to(transposed, whole), back), shape)


def pull_back_to(
    name: str, framework: Framework, operator: Operator, inputs: Inputs, cotangent: Array
) -> Array:
    """The gradient by "angle", "center", "shift" or "direction".

    Along the unit direction `e` it is `Re <cotangent, T(e) x>`, or that with `T^T`.
    """
    x, y = framework.widened(inputs.image), framework.widened(cotangent)
    x = _less_fill(framework, x, operator.fill)
    is_adjoint = operator.operation.is_adjoint
    moved, fixed = (y, x) if is_adjoint else (x, y)
    shape = *full_batch(moved.shape, inputs.pose, None), *fixed.shape[-2:]

    def rate(column: int) -> Array:
        tangent = operator.to(Operation.TANGENT, shape)
        change = framework.apply(tangent, Inputs(moved, inputs.pose, _UNITS[column]))
        return framework.inner(change, fixed) if is_adjoint else framework.inner(fixed, change)

    if name == "angle":
        return framework.sum_to(rate(ANGLE), np.shape(inputs.pose.angle))
    columns = {"center": _COLUMNS[CENTER], "shift": _COLUMNS[SHIFT], "direction": _COLUMNS}[name]
    value = getattr(inputs if name == "direction" else inputs.pose, name)
    return framework.sum_to(framework.columns(list(map(rate, columns))), np.shape(value))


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
    """The weights sum to 1, so `x` continued by `fill` moves as `x - fill` continued by 0 does.

    Outputs that a NaN or infinite fill reaches have no derivative, and it leaves the rest alone.
    """
    if isinstance(fill, np.ndarray):
        return framework.less(x, np.where(np.isfinite(fill), fill, 0))
    return x - fill if fill != 0 and np.isfinite(fill) else x
