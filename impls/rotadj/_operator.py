"""Rotation and projection as linear operators, for solvers."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from rotadj._api import rotate, rotate_adjoint
from rotadj._arrays.kinds import is_instance, kind_of
from rotadj._model.operation import Operation
from rotadj._model.types import ArrayLike, SameKind, Shape, Sides
from rotadj._plan.arguments import LAST_AXES, NO_SHIFT, Pose, Request, as_integers, checked_pose
from rotadj._plan.call import checked_call
from rotadj._plan.layout import Layout, without_row
from rotadj._plan.plans import checked
from rotadj._projection import project, project_adjoint, projecting

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class _Linear:
    """One of a pair of functions, with its geometry fixed."""

    _function: Callable[..., SameKind]
    _transpose: Callable[..., SameKind]
    output_shape: Shape

    def __init__(self, input_shape: Shape, dtype: DTypeLike) -> None:
        self.input_shape = as_integers(input_shape, "input_shape")
        if len(self.input_shape) < 2 or min(self.input_shape) < 0:
            raise ValueError(f"input_shape must have 2 or more sizes, none negative: {input_shape}")
        try:
            self.dtype = np.dtype(_name(dtype) if is_instance(dtype, "torch", "dtype") else dtype)
        except TypeError:
            raise TypeError(f"dtype must be one that NumPy has, not {dtype!r}") from None
        if self.dtype.kind not in "fc":
            raise TypeError(f"dtype must be a floating or complex type, not {self.dtype}")
        self._frame: dict[str, object] = {}

    def _fix(
        self, request: Request, angle: ArrayLike, center: str | ArrayLike, shift: ArrayLike
    ) -> Layout:
        example = np.broadcast_to(np.zeros((), self.dtype), self.input_shape)
        pose = checked_pose(angle, center, shift, read=not _needs_gradient(angle, center, shift))
        layout = checked_call(checked(request, example, pose), example, pose).layout
        kept = map(_copy, (angle, center, shift), pose)
        self._arguments = dict(zip(Pose._fields, kept, strict=True))
        self._arguments |= {
            "method": request.method,
            "axes": layout.axes,
            "backend": request.backend,
        }
        return layout

    def __call__(self, x: ArrayLike, *, out: SameKind = None) -> SameKind:
        _require_shape("x", x, self.input_shape)
        return self._function(x, out=out, **self._frame, **self._arguments)

    @property
    def H(self) -> "_Adjoint":
        """The adjoint operator."""
        return _Adjoint(self)

    def to_scipy(self) -> "LinearOperator":
        """A `scipy.sparse.linalg.LinearOperator` on flattened arrays."""
        from scipy.sparse.linalg import LinearOperator  # Slow to import.

        def flat(operator: Callable[..., SameKind], shape: Shape) -> Callable[..., np.ndarray]:
            def apply(vector: np.ndarray) -> np.ndarray:
                promoted = np.asarray(vector, np.result_type(vector, self.dtype))
                return operator(promoted.reshape(shape)).ravel()

            return apply

        return LinearOperator(
            (math.prod(self.output_shape), math.prod(self.input_shape)),
            matvec=flat(self, self.input_shape),
            rmatvec=flat(self.H, self.output_shape),
            dtype=self.dtype,
        )

    def __repr__(self) -> str:
        shapes = f"{self.input_shape} -> {self.output_shape}"
        return f"<{type(self).__name__} {shapes}, {self._arguments['method']}>"


class Rotation(_Linear):
    """`rotate` with a fixed geometry: `op(x)` applies it, and `op.H(y)` its adjoint.

    The arguments are `rotate`'s. `dtype` is what `to_scipy()` reports; a call keeps the dtype of
    its input, as `rotate` does.
    """

    _function, _transpose = staticmethod(rotate), staticmethod(rotate_adjoint)

    def __init__(
        self,
        input_shape: Shape,
        angle: ArrayLike,
        *,
        dtype: DTypeLike = np.float64,
        method: str = "bilinear",
        center: str | ArrayLike = "middle",
        shift: ArrayLike = NO_SHIFT,
        output_shape: Sides | str | None = None,
        axes: tuple[int, int] = LAST_AXES,
        mode: str = "constant",
        backend: str | None = None,
    ) -> None:
        super().__init__(input_shape, dtype)
        request = Request(Operation.FORWARD, method, axes, backend, output_shape, mode=mode)
        layout = self._fix(request, angle, center, shift)
        self.output_shape, self._arguments["mode"] = layout.result, mode
        self._frame["output_shape"] = None if output_shape is None else layout.output_sides


class Projection(_Linear):
    """`project` with a fixed geometry. It is used as a `Rotation` is."""

    _function, _transpose = staticmethod(project), staticmethod(project_adjoint)

    def __init__(
        self,
        input_shape: Shape,
        angle: ArrayLike,
        *,
        detectors: int | None = None,
        dtype: DTypeLike = np.float64,
        method: str = "bilinear",
        center: str | ArrayLike = "middle",
        shift: ArrayLike = NO_SHIFT,
        axes: tuple[int, int] = LAST_AXES,
        backend: str | None = None,
    ) -> None:
        super().__init__(input_shape, dtype)
        request = projecting(self.input_shape, detectors, method, axes, backend)
        layout = self._fix(request, angle, center, shift)
        self.output_shape = without_row(layout.result, layout.axes)
        self._frame["detectors"] = layout.output_sides[1]


@dataclass(frozen=True)
class _Adjoint:
    H: _Linear

    @property
    def input_shape(self) -> Shape:
        return self.H.output_shape

    @property
    def output_shape(self) -> Shape:
        return self.H.input_shape

    def __call__(self, y: ArrayLike, *, out: SameKind = None, accumulate: bool = False) -> SameKind:
        _require_shape("y", y, self.input_shape)
        shape, arguments = self.output_shape, self.H._arguments
        return self.H._transpose(y, input_shape=shape, out=out, accumulate=accumulate, **arguments)

    def to_scipy(self) -> "LinearOperator":
        return self.H.to_scipy().H


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _needs_gradient(*values: object) -> bool:
    return any(getattr(value, "requires_grad", False) for value in values)


def _require_shape(name: str, array: SameKind, wanted: Shape) -> None:
    if (shape := tuple(np.shape(array))) != wanted:
        raise ValueError(f"{name} must have shape {wanted}, not {shape}")


def _copy(given: object, checked: SameKind) -> SameKind:
    """A tensor stays one, so that gradients still reach it. The dtype decides quarter turns."""
    value = given if is_instance(given, "torch", "Tensor") else checked
    if value is None or isinstance(value, str | float | tuple):
        return value
    return kind_of(value).copy(value, kind_of(value).dtype(value))
