"""The public functions."""

from collections.abc import Callable
from sys import modules

import numpy as np

from rotadj._arrays import kinds
from rotadj._arrays.kinds import lazy_data
from rotadj._frontends.labels import by_name
from rotadj._model.operation import Operation
from rotadj._model.types import ArrayLike, SameKind, Shape, Sides
from rotadj._plan.arguments import NO_SHIFT, Request, as_image, request_of
from rotadj._plan.plans import compute

_FORWARD, _ADJOINT, _TANGENT = Operation.FORWARD, Operation.ADJOINT, Operation.TANGENT
_REST, _ADJOINTS_REST = Request(_FORWARD)[7:], Request(_ADJOINT)[9:]  # These are the defaults.


def rotate(
    x: ArrayLike,
    angle: ArrayLike,
    *,
    method: str = "bilinear",
    center: str | ArrayLike = "middle",
    shift: ArrayLike = NO_SHIFT,
    output_shape: Sides | str | None = None,
    axes: tuple[int, int] | None = None,
    mode: str = "constant",
    fill: ArrayLike = 0,
    dtype: object = None,
    out: SameKind = None,
    backend: str | None = None,
) -> SameKind:
    """Turn images counter-clockwise by `angle` radians about `center`, and move them by `shift`.

    With no shift and the same sides, output pixel `(i, j)` reads `x` at

        row    = cy + cos(angle) (i - cy) + sin(angle) (j - cx)
        column = cx - sin(angle) (i - cy) + cos(angle) (j - cx)

    Args:
        x: A NumPy, torch, JAX, CuPy, Numba or Dask array. The result is of the same kind, on the
            same device.
        angle: One angle, or an array that broadcasts against the batch.
        method: "nearest", "bilinear", "bicubic", "spline2" to "spline5", or "fft".
        center: "middle", "fft" (`H // 2, W // 2`), `(cy, cx)`, or an array `(..., 2)`.
        shift: The pixels to move down and right by, as a pair or an array `(..., 2)`.
        output_shape: The result's `(height, width)`, in a frame that shares the input's middle.
            "expand" makes it just large enough for the whole image.
        axes: The row axis and the column axis. The others are the batch. By default they are the
            last two, unless the array looks like a colour picture, which must name them.
        mode: How the image goes on beyond its border, as in `np.pad`: "constant", "edge",
            "reflect", "symmetric" or "wrap".
        fill: The constant, or an array of them that broadcasts against the batch.
        dtype: The result's dtype. Into an integer, values are rounded to nearest and saturated.
        out: An array to write the result into.
        backend: A name from `backends()`. By default, the fastest for the device.
    """
    fields = _FORWARD, method, axes, backend, output_shape, mode, dtype
    request = request_of(fields + _REST)
    if "xarray" in modules:
        angle, center, shift, fill = by_name(x, axes, angle, center, shift, fill)
    return front_end(x)(request, x, angle, center, shift, fill, out)


def rotate_adjoint(
    y: ArrayLike,
    angle: ArrayLike,
    *,
    method: str = "bilinear",
    center: str | ArrayLike = "middle",
    shift: ArrayLike = NO_SHIFT,
    axes: tuple[int, int] | None = None,
    mode: str = "constant",
    input_shape: Shape | None = None,
    out: SameKind = None,
    accumulate: bool = False,
    backend: str | None = None,
) -> SameKind:
    """Apply the transpose of `rotate`'s matrix, which is not the rotation by `-angle`.

    The arguments are `rotate`'s, and:

    Args:
        y: An array with the shape of `rotate`'s result.
        input_shape: The shape of `rotate`'s input, if that differs. What it broadcast is summed.
        accumulate: Add into `out` instead of overwriting it.
    """
    fields = _ADJOINT, method, axes, backend, None, mode, None, input_shape, accumulate
    request = request_of(fields + _ADJOINTS_REST)
    if "xarray" in modules:
        angle, center, shift = by_name(y, axes, angle, center, shift, input_shape=input_shape)
    return front_end(y)(request, y, angle, center, shift, 0, out)


def rotate_dangle(
    x: ArrayLike,
    angle: ArrayLike,
    *,
    method: str = "bilinear",
    center: str | ArrayLike = "middle",
    shift: ArrayLike = NO_SHIFT,
    output_shape: Sides | str | None = None,
    axes: tuple[int, int] | None = None,
    mode: str = "constant",
    backend: str | None = None,
) -> SameKind:
    """The derivative of `rotate` by the angle. On a kink it is the mean of the two sides."""
    request = Request(_TANGENT, method, axes, backend, output_shape, mode)
    angle, center, shift = by_name(x, axes, angle, center, shift)
    return front_end(x)(request, x, angle, center, shift, 0, None)


def as_array(x: ArrayLike, name: str, out: SameKind = None) -> SameKind:
    """An input as an array that has a shape and can be indexed, and that keeps its front end."""
    if type(x) is np.ndarray:
        return x
    if (data := lazy_data(x)) is not x and out is None:
        return data
    return as_image(x, name) if front_end(x) is compute or data is not x else x


def front_end(x: ArrayLike) -> Callable[..., SameKind]:
    """The function that does a call on this kind of array.

    Each takes `compute`'s arguments, and is imported only once its library is in use.
    """
    if type(x) is np.ndarray or type(x).__module__ == "cupy":
        return compute
    if kinds.is_instance(x, "torch", "Tensor"):
        import rotadj._frontends.tensors as tensors  # This form of import takes the least time.

        return tensors.apply
    if kinds.is_jax_array(x):
        from rotadj._frontends import jax_arrays

        return jax_arrays.apply
    if kinds.is_dask_array(lazy_data(x)):
        from rotadj._frontends.lazy import calls

        return calls.apply
    if kinds.is_numba_array(x):
        from rotadj._frontends import numba_arrays

        return numba_arrays.apply
    return compute
