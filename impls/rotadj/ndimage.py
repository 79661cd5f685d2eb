"""`scipy.ndimage.rotate`, and the adjoint that SciPy lacks, on NumPy, torch, CuPy and Dask arrays.

from rotadj.ndimage import rotate
"""

import math
import operator
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from rotadj._api import front_end
from rotadj._arrays import rounding
from rotadj._arrays.kinds import is_instance, kind_of
from rotadj._model.methods import CROPPED, SNAP
from rotadj._model.operation import Operation
from rotadj._model.types import INTEGERS, ArrayLike, DType, SameKind, Shape, Sides
from rotadj._plan import arguments, fills, layout
from rotadj._plan.arguments import NO_SHIFT, Pose, Request

__all__ = ["rotate", "rotate_adjoint"]

_MODES = {
    "constant": CROPPED,
    "grid-constant": "constant",
    "nearest": "edge",
    "mirror": "reflect",
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "grid-wrap": "wrap",
    "wrap": "reflect",  # Within each of its tiles.
}


def rotate(
    input: ArrayLike,
    angle: ArrayLike,
    axes: tuple[int, int] = (1, 0),
    reshape: bool = True,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> SameKind:
    """Turn an array by `angle` degrees in the plane of `axes`, as `scipy.ndimage.rotate` does.

    Args:
        input: The array. The result is of the same kind. A tensor keeps its gradients.
        axes: The two axes of the plane, in either order.
        reshape: Whether the result grows to hold the whole input.
        output: The result's dtype, or an array to write it into. By default, the input's dtype.
        order: That of the spline, from 0 to 5.
        mode: How the input goes on beyond its border, by SciPy's names.
        cval: The value beyond the border, in the modes "constant" and "grid-constant".
        prefilter: Whether the spline goes through the pixels. Without it, orders over 1 blur.
    """
    x, turn = _as_array(input), _radians(angle)
    request = _request(Operation.FORWARD, x.shape, axes, order, mode, prefilter)
    if reshape:
        request = layout.expanded(request._replace(output_shape="expand"), x.shape, _pose(turn))
    shape = layout.layout_of(request, tuple(x.shape), Pose(0.0, "middle"), None).result
    out, dtype = _output(output, x, shape)
    fill = fills.as_numbers(cval) if mode in ("constant", "grid-constant") else 0
    if mode == "wrap":
        result: SameKind = sum(_wrapped(request, x, turn, shape))
    elif dtype in INTEGERS and not fills.holds(
        dtype, complex(fill)
    ):  # It is rounded with the rest.
        result = _apply(request._replace(dtype="float64"), x, turn, fill)
    else:
        return _apply(request._replace(dtype=dtype), x, turn, fill, out)
    if is_instance(result, "dask.array", "Array"):
        return result.map_blocks(rounding.converted, dtype, dtype=dtype)
    if out is None:
        return rounding.converted(result, dtype)
    rounding.store(out, result)
    return out


def rotate_adjoint(
    input: ArrayLike,
    angle: ArrayLike,
    input_shape: Shape,
    axes: tuple[int, int] = (1, 0),
    order: int = 3,
    mode: str = "constant",
    prefilter: bool = True,
) -> SameKind:
    """Apply the transpose of `rotate` at `cval=0`, to an array with the shape of its result.

    `input_shape` is that of `rotate`'s input. The two shapes show whether it reshaped.
    """
    y, turn = _as_array(input), _radians(angle)
    input_shape = arguments.as_integers(input_shape, "input_shape")
    request = _request(Operation.ADJOINT, input_shape, axes, order, mode, prefilter)
    request = request._replace(input_shape=input_shape)
    return sum(_wrapped(request, y, turn, y.shape)) if mode == "wrap" else _apply(request, y, turn)


def _apply(request: Request, x: SameKind, turn: SameKind, fill: object = 0, out: Any = None) -> Any:
    return front_end(x)(request, x, turn, "middle", NO_SHIFT, fill, out)


def _as_array(value: Any) -> SameKind:
    is_foreign = is_instance(value, "torch", "Tensor") or is_instance(value, "dask.array", "Array")
    return value if is_foreign else arguments.as_image(value, "input")


def _radians(degrees: Any) -> SameKind:
    if np.ndim(degrees):
        raise ValueError("angle must be one number; rotadj.rotate takes an array of them")
    if is_instance(degrees, "torch", "Tensor"):
        return degrees.double() % 360 * (math.pi / 180)
    if getattr(degrees, "unit", None) or getattr(degrees, "units", None):
        raise TypeError("angle carries a unit, which would be lost; pass plain degrees")
    return math.radians(float(degrees) % 360)


def _pose(turn: SameKind) -> Pose:
    return arguments.checked_pose(turn if isinstance(turn, float) else turn.item(), "middle", None)


def _request(
    operation: Operation, shape: Shape, axes: Any, order: int, mode: str, prefilter: bool
) -> Request:
    """The errors are SciPy's, in type and in words."""
    if len(shape) < 2:
        raise ValueError("input array should be at least 2D")
    if len(axes := list(axes)) != 2:
        raise ValueError("axes should contain exactly two values")
    if not all(float(axis).is_integer() for axis in axes):
        raise ValueError("axes should contain only integer values")
    plane = sorted(int(axis) + len(shape) * (axis < 0) for axis in axes)
    if not 0 <= plane[0] < plane[1] < len(shape):
        raise ValueError("invalid rotation plane specified")
    if not 0 <= order <= 5:
        raise RuntimeError("spline order not supported")
    if mode not in _MODES:
        raise RuntimeError("boundary mode not supported")
    smooth = f"{'spline' if prefilter else '_basis'}{operator.index(order)}"
    method = {0: "nearest", 1: "bilinear"}.get(order, smooth)
    return Request(operation, method, (plane[0], plane[1]), mode=_MODES[mode])


def _output(output: Any, x: SameKind, shape: Shape) -> tuple[SameKind, DType]:
    is_array = hasattr(output, "shape") and not isinstance(output, type | np.dtype)
    if is_array and tuple(output.shape) != shape:
        raise RuntimeError("output shape not correct")
    own = arguments.as_dtype(x.dtype) if output is None or _is_complex(x.dtype) else ""
    try:
        dtype = own if output is None else arguments.as_dtype(output.dtype if is_array else output)
    except TypeError:
        raise RuntimeError("output must have numeric dtype") from None
    if _is_complex(own) and not _is_complex(dtype):
        if is_array or isinstance(output, str):
            raise RuntimeError("output must have complex dtype")
        warnings.warn("promoting specified output dtype to complex", stacklevel=3)
        dtype = np.promote_types(dtype, np.complex64).name
    return output if is_array else None, dtype


def _is_complex(dtype: object) -> bool:
    return "complex" in str(dtype)


def _wrapped(request: Request, x: SameKind, turn: SameKind, shape: Shape) -> Iterator[SameKind]:
    """SciPy's "wrap" lays the last pixel on the first, so it is a term for each tile in view."""
    is_adjoint, (rows, columns) = request.operation.is_adjoint, request.axes
    inputs = request.input_shape or x.shape
    sides = inputs[rows], inputs[columns]
    tiles = _tiles(sides, (shape[rows], shape[columns]), _pose(turn)[0])
    periods, others = np.subtract(sides, 1), tuple({*range(len(shape))} - {rows, columns})
    is_lazy = is_instance(x, "dask.array", "Array")
    kind = kind_of(x._meta if is_lazy else x)
    where = np.where if is_lazy else kind.xp.where
    if not is_adjoint and kind.dtype(x) in INTEGERS:
        request = request._replace(dtype="float64")
    for tile in list(product(*map(np.unique, tiles))) or [(0, 0)]:
        mask = np.expand_dims((tiles[0] == tile[0]) & (tiles[1] == tile[1]), others)
        mask, offset = kind.adopt(mask, kind.device(x)), periods * tile
        center, shift = (tuple(each.tolist()) for each in (periods / 2 - offset, 1.0 * offset))
        source = where(mask, x, 0) if is_adjoint else x
        term = front_end(x)(request, source, turn, center, shift, 0, None)
        yield term if is_adjoint else where(mask, term, 0)


def _tiles(sides: Sides, output_sides: Sides, angle: Any) -> list[np.ndarray]:
    """For each output, how many periods down and across it reads."""
    down, across = (np.arange(side) - (side - 1) / 2 for side in output_sides)
    cos, sin = math.cos(angle), math.sin(angle)
    places = cos * down[:, None] + sin * across, cos * across - sin * down[:, None]
    return [
        np.sign(at) * np.ceil((abs(at) - SNAP) / max(side - 1, 1) - 0.5) * (side > 1)
        for at, side in zip(places, sides, strict=True)
    ]
