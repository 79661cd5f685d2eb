"""`fill`: checking it, and cutting a call with an array of them into calls with one each."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from rotadj._arrays.kinds import kind_of
from rotadj._model.types import INTEGERS, Array, DType
from rotadj._plan.arguments import LAST_AXES, Placement, Request, as_image
from rotadj._plan.layout import Layout

Fill: TypeAlias = complex | np.ndarray

NUMBERS = int, float, complex
_LARGEST_BFLOAT16 = 3.3895313892515355e38


def as_numbers(fill: Any) -> Fill:
    """A number, or an array of them on the host."""
    if type(fill) in NUMBERS:
        return fill
    if getattr(fill, "requires_grad", False):
        raise TypeError("fill must hold plain numbers, since it has no gradient")
    values = as_image(fill, "fill")
    kind = kind_of(values)
    values = kind.to_numpy(
        kind.cast(values, "float32") if kind.dtype(values) == "bfloat16" else values
    )
    if values.dtype.kind not in "biufc":
        raise TypeError(f"fill must be a number or an array of numbers, not {fill!r}")
    return values.copy() if values.ndim else values.item()


def fitted(fill: Fill, dtype: DType) -> Fill:
    """A number gets the Python type that suits the result's dtype. An array is only checked."""
    if isinstance(fill, np.ndarray):
        for number in fill.ravel().tolist():
            fitted(number, dtype)
        return fill
    if fill == 0:
        return 0
    if not holds(dtype, fill):
        raise ValueError(f"fill {fill!r} does not fit the result's dtype, {dtype}")
    if dtype in INTEGERS:
        return int(fill.real)
    return complex(fill) if dtype.startswith("complex") else float(fill.real)


def holds(dtype: DType, number: complex) -> bool:
    if number.imag != 0 and not dtype.startswith("complex"):
        return False
    if dtype == "bool":
        return number in (0, 1)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return limits.min <= number.real <= limits.max and number.real % 1 == 0
    largest = _largest(dtype)
    return not (largest < abs(number.real) < math.inf or largest < abs(number.imag) < math.inf)


@cache
def _largest(dtype: DType) -> float:
    return _LARGEST_BFLOAT16 if dtype == "bfloat16" else float(np.finfo(dtype).max)


def one_by_one(
    request: Request, layout: Layout, x: Array, pose: Placement, fills: np.ndarray, out: Array
) -> Iterator[tuple[Any, ...]]:
    """The arguments of a call for each fill, on views of the arrays."""
    x, out = (kind_of(each).xp.moveaxis(each, layout.axes, LAST_AXES) for each in (x, out))
    request = request._replace(axes=LAST_AXES, output_shape=layout.output_sides, fills=())

    def cut(value: Any, index: tuple[int, ...], own_axes: int) -> Any:
        batch = getattr(value, "shape", ())[: -own_axes or None]
        axes = list(zip(batch[::-1], index[::-1], fills.shape[::-1], strict=False))[::-1]
        parts = [slice(at, at + 1) if min(size, n) > 1 else slice(None) for size, at, n in axes]
        return value[(..., *parts, *[slice(None)] * own_axes)] if parts else value

    for index in np.ndindex(fills.shape):
        image = cut(x, index, 2)[(None,) * (out.ndim - x.ndim)]
        own = map(cut, pose, [index] * 3, (0, 1, 1))
        yield request, image, *own, fills[index].item(), cut(out, index, 2)
