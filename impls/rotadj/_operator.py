"""Rotation as a linear operator, for solvers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rotadj._api import rotate, rotate_adjoint
from rotadj._arguments import Options, as_geometry, normalise
from rotadj._arrays import NUMPY, kind_of, numpy_dtype
from rotadj._layout import LAST_AXES, Shape, as_integers


class Rotation:
    """`rotate` with a fixed geometry: `op(x)` applies it, and `op.H(y)` its adjoint.

    The arguments are `rotate`'s. `dtype` is what `to_scipy()` reports; a call keeps the dtype of
    its input, as `rotate` does.
    """

    def __init__(
        self,
        input_shape: Shape,
        angle: Any,
        *,
        dtype: Any = np.float64,
        method: str = "bilinear",
        center: Any = "middle",
        axes: tuple[int, int] = LAST_AXES,
        backend: str | None = None,
    ) -> None:
        self.input_shape = as_integers(input_shape, "input_shape")
        if len(self.input_shape) < 2 or min(self.input_shape) < 0:
            raise ValueError(f"input_shape must have 2 or more sizes, none negative: {input_shape}")
        try:
            self.dtype = numpy_dtype(dtype)
        except TypeError:
            raise TypeError(f"dtype must be one that NumPy has, not {dtype!r}") from None
        if self.dtype.kind not in "fc":
            raise TypeError(f"dtype must be a floating or complex type, not {self.dtype}")
        example = np.broadcast_to(np.zeros((), self.dtype), self.input_shape)
        call = normalise("forward", example, angle, center, Options(method, axes, backend))
        self.output_shape = call.layout.result
        self._geometry: dict[str, Any] = {
            "angle": _copy(angle),
            "center": _copy(center),
            "method": method,
            "axes": call.layout.axes,
            "backend": backend,
        }

    def __call__(self, x: Any, *, out: Any = None) -> Any:
        shape = tuple(np.shape(x))
        if shape != self.input_shape:
            raise ValueError(f"x must have shape {self.input_shape}, not {shape}")
        return rotate(x, out=out, **self._geometry)

    @property
    def H(self) -> "_Adjoint":
        """The adjoint operator."""
        return _Adjoint(self)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator` on flattened arrays."""
        from scipy.sparse.linalg import LinearOperator  # Slow to import.

        def flat(operator: Any, shape: Shape) -> Any:
            def apply(vector: Any) -> np.ndarray:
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
        return f"<Rotation {self.input_shape} -> {self.output_shape}, {self._geometry['method']}>"


@dataclass(frozen=True)
class _Adjoint:
    H: Rotation

    @property
    def input_shape(self) -> Shape:
        return self.H.output_shape

    @property
    def output_shape(self) -> Shape:
        return self.H.input_shape

    def __call__(self, y: Any, *, out: Any = None, accumulate: bool = False) -> Any:
        shape, geometry = self.output_shape, self.H._geometry
        return rotate_adjoint(y, input_shape=shape, out=out, accumulate=accumulate, **geometry)

    def to_scipy(self) -> Any:
        return self.H.to_scipy().H


def _copy(value: Any) -> Any:
    if isinstance(value, str | float):
        return value
    value = as_geometry(value, "geometry") if kind_of(value) is NUMPY else value
    return kind_of(value).copy(value, "float64")
