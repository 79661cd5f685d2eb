"""The public functions."""

from typing import Any

import numpy as np

from rotadj import _shortcut
from rotadj._arguments import Options, as_image, check_out, normalise
from rotadj._arrays import is_instance, is_numba_array, kind_of
from rotadj._layout import LAST_AXES
from rotadj._staging import execute


def rotate(
    x: Any,
    angle: Any,
    *,
    method: str = "bilinear",
    center: Any = "middle",
    axes: tuple[int, int] = LAST_AXES,
    fill: complex = 0,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Rotate images counter-clockwise by `angle` radians. Output pixel `(i, j)` reads `x` at

        row    = cy + cos(angle) (i - cy) + sin(angle) (j - cx)
        column = cx - sin(angle) (i - cy) + cos(angle) (j - cx)

    Args:
        x: A NumPy, torch, CuPy, Numba or Dask array. The result is of the same kind, on the same
            device.
        angle: One angle, or an array that broadcasts against the batch.
        method: "nearest", "bilinear", "bicubic" or "fft".
        center: "middle", "fft" (`H // 2, W // 2`), `(cy, cx)`, or an array `(..., 2)`.
        axes: The row axis and the column axis. The others are the batch.
        fill: The value that continues the image beyond its border.
        out: An array to write the result into.
        backend: A name from `backends()`. By default, the fastest for the device.
    """
    return _route("forward", x, angle, center, out, Options(method, axes, backend, fill))


def rotate_adjoint(
    y: Any,
    angle: Any,
    *,
    method: str = "bilinear",
    center: Any = "middle",
    axes: tuple[int, int] = LAST_AXES,
    input_shape: tuple[int, ...] | None = None,
    out: Any = None,
    accumulate: bool = False,
    backend: str | None = None,
) -> Any:
    """Apply the transpose of `rotate`'s matrix, which is not the rotation by `-angle`.

    The arguments are `rotate`'s, and:

    Args:
        input_shape: The shape of `rotate`'s input. What it broadcast is summed.
        accumulate: Add into `out` instead of overwriting it.
    """
    options = Options(method, axes, backend, 0, input_shape, accumulate)
    return _route("adjoint", y, angle, center, out, options)


def rotate_dangle(
    x: Any,
    angle: Any,
    *,
    method: str = "bilinear",
    center: Any = "middle",
    axes: tuple[int, int] = LAST_AXES,
    backend: str | None = None,
) -> Any:
    """The derivative of `rotate` by the angle. On a kink it is the mean of the two sides."""
    return _route("tangent", x, angle, center, None, Options(method, axes, backend))


def _route(op: str, x: Any, angle: Any, center: Any, out: Any, options: Options) -> Any:
    if type(x) is np.ndarray:
        result = _shortcut.attempt(op, x, angle, center, out, options)
        if result is not None:
            return result
    elif is_instance(x, "torch", "Tensor"):
        from rotadj import _tensors

        return _tensors.apply(op, x, angle, center, out, options)
    for name, value in (("angle", angle), ("center", center)):
        if getattr(value, "requires_grad", False):
            raise TypeError(f"{name} requires a gradient, so the image must be a torch tensor too")
    if type(x) is not np.ndarray and is_instance(x, "dask.array", "Array"):
        from rotadj import _dask

        return _dask.apply(op, x, angle, center, out, options)
    if is_numba_array(x):
        from rotadj import _numba_arrays

        return _numba_arrays.apply(apply, op, x, angle, center, out, options)
    return apply(op, x, angle, center, out, options)


def apply(op: str, x: Any, angle: Any, center: Any, out: Any, options: Options) -> Any:
    """Check the arguments and compute, now and outside autograd."""
    x = as_image(x, "y" if op == "adjoint" else "x")
    call = normalise(op, x, angle, center, options)
    check_out(out, options.accumulate, x, call)
    if out is None:
        kind = kind_of(x)
        out = kind.empty(call.layout.result, call.dtype, kind.device(x))
    images_last = call.layout.images_last
    execute(call, images_last(x), images_last(as_image(out, "out")), options.accumulate)
    return out
