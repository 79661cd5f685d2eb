"""The public functions of tomography. Inside, a sinogram is a stack of images of one row."""

from functools import partial
from typing import cast

import numpy as np

from rotadj._api import as_array, front_end
from rotadj._arrays.kinds import is_numba_array
from rotadj._frontends.labels import by_name
from rotadj._frontends.views import weighted
from rotadj._model.methods import FILTERED, FILTERS
from rotadj._model.operation import Operation
from rotadj._model.types import ArrayLike, SameKind, Shape
from rotadj._plan.arguments import NO_SHIFT, Request, as_integers
from rotadj._plan.layout import image_axes


def project(
    x: ArrayLike,
    angle: ArrayLike,
    *,
    method: str = "bilinear",
    center: str | ArrayLike = "middle",
    shift: ArrayLike = NO_SHIFT,
    axes: tuple[int, int] | None = None,
    detectors: int | None = None,
    out: SameKind = None,
    backend: str | None = None,
) -> SameKind:
    """Rotate, and sum each column: an `(H, W)` image at `K` angles gives `(K, detectors)`.

    No ray is cut short, and the rotated images are never held. The arguments are `rotate`'s, and:

    Args:
        detectors: The number of columns, which share the image's middle. By default it is `W`.
    """
    angle, center, shift = by_name(x, axes, angle, center, shift)
    x = as_array(x, "x", out)
    request = projecting(x.shape, detectors, method, axes, backend)
    row_axis = cast(Shape, request.axes)[0]
    result = front_end(x)(request, x, angle, center, shift, 0, _with_row(out, row_axis, "out"))
    return result.squeeze(result.ndim + row_axis) if out is None else out


def project_adjoint(
    y: ArrayLike,
    angle: ArrayLike,
    *,
    input_shape: Shape,
    method: str = "bilinear",
    center: str | ArrayLike = "middle",
    shift: ArrayLike = NO_SHIFT,
    axes: tuple[int, int] | None = None,
    out: SameKind = None,
    accumulate: bool = False,
    backend: str | None = None,
) -> SameKind:
    """Back-project: apply the transpose of `project`. The arguments are `rotate_adjoint`'s."""
    request = Request(Operation.ADJOINT, method, axes, backend, accumulate=accumulate)
    return _back_project(request, input_shape, y, angle, center, shift, out=out)


def fbp(
    y: ArrayLike,
    angle: ArrayLike,
    *,
    input_shape: Shape,
    filter: str | None = "ramp",
    center: str | ArrayLike = "middle",
    shift: ArrayLike = NO_SHIFT,
    axes: tuple[int, int] | None = None,
    backend: str | None = None,
) -> SameKind:
    """Invert `project` by filtered back-projection, in the image's own units.

    The views cover a half or a whole turn, and need not be evenly spaced. The arguments are
    `project_adjoint`'s, and:

    Args:
        filter: "ramp", "shepp-logan", "cosine", "hamming", "hann" or None, as in scikit-image.
    """
    if not isinstance(filter, str | None) or filter not in FILTERS:
        raise ValueError(f"filter must be one of {FILTERS}, not {filter!r}")
    request = Request(Operation.ADJOINT, f"_fbp {filter}", axes, backend)
    if is_numba_array(y):  # Its views cannot be weighted as they are.
        from rotadj._frontends.numba_arrays import on_views

        return on_views(partial(_back_project, request, input_shape), y, angle, center, shift)
    return _back_project(request, input_shape, y, angle, center, shift)


def _back_project(
    request: Request, shape: Shape, y: ArrayLike, *pose: SameKind, out: SameKind = None
) -> SameKind:
    """Do `project_adjoint` or `fbp`, whose result has this shape."""
    shape = as_integers(shape, "input_shape")
    axes = image_axes(request.axes, shape, "input_shape")
    pose = by_name(y, axes, *pose, has_rows=False)
    request = request._replace(axes=axes, input_shape=shape, projects=True)
    rows = _with_row(as_array(y, "y", out), axes[0], "y")
    rows = weighted(request, rows, pose[0]) if request.method in FILTERED else rows
    return front_end(rows)(request, rows, *pose, 0, out)


def projecting(
    shape: Shape, detectors: int | None, method: str, axes: Shape | None, backend: str | None
) -> Request:
    """The request for a projection of an array with this shape."""
    axes = image_axes(axes, tuple(shape), "x")
    if detectors is None:
        detectors = shape[axes[1]]
    elif isinstance(detectors, bool) or not isinstance(detectors, int | np.integer):
        raise TypeError(f"detectors must be an integer or None, not {detectors!r}")
    elif detectors < 0:
        raise ValueError(f"detectors must not be negative: {detectors}")
    return Request(Operation.FORWARD, method, axes, backend, (1, detectors), projects=True)


def _with_row(array: SameKind, axis: int, name: str) -> SameKind:
    """View a sinogram with a row axis of size 1. What is no array is left for the checks."""
    if not hasattr(array, "ndim"):
        return array
    if array.ndim < max(-axis - 1, 1):
        raise ValueError(f"{name} has too few dimensions for a projection: {tuple(array.shape)}")
    place = array.ndim + axis + 1
    if is_numba_array(array):
        return array.reshape(*array.shape[:place], 1, *array.shape[place:])
    return array[(slice(None),) * place + (None,)]
