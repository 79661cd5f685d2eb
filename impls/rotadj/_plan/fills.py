"""`fill`: checking it, and cutting a call with an array of them into calls with one each."""

import math
from collections.abc import Iterator
from functools import cache
from typing import TypeAlias

import numpy as np

from rotadj._arrays.kinds import is_instance, kind_of
from rotadj._model.types import INTEGERS, Array, DType, SameKind
from rotadj._plan.arguments import LAST_AXES, Placement, Request, as_image, read_back
from rotadj._plan.layout import Layout

Fill: TypeAlias = complex | np.ndarray

NUMBERS = int, float, complex


def as_numbers(fill: SameKind) -> Fill:
    """Check `fill`, and return it as a number or an array of numbers on the host."""
    if type(fill) in NUMBERS:
        return fill
    for name, number in (("SymInt", int), ("SymFloat", float)):
        if is_instance(fill, "torch", name):  # Reading it makes torch.compile fix its value.
            return number(fill)
    if getattr(fill, "requires_grad", False):
        raise TypeError("fill must hold plain numbers, since it has no gradient")
    values = read_back(as_image(fill, "fill"))
    if values.dtype.kind not in "biufc":
        raise TypeError(f"fill must be a number or an array of numbers, not {fill!r}")
    return values.copy() if values.ndim else values.item()


def fitted(fill: Fill, dtype: DType) -> Fill:
    """Check that `fill` fits the result's dtype.

    A number gets the Python type that suits that dtype, and an array stays as it is.
    """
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
    if dtype.startswith("complex"):
        return complex(_within(fill.real, dtype), _within(fill.imag, dtype))
    return _within(fill.real, dtype)


def holds(dtype: DType, number: complex) -> bool:
    """Whether a dtype can hold a number: exactly if it is an integer, or else without overflow."""
    if number.imag != 0 and not dtype.startswith("complex"):
        return False
    if dtype == "bool":
        return number in (0, 1)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return limits.min <= number.real <= limits.max and number.real % 1 == 0
    _, overflow = _limits(dtype)
    return not (overflow <= abs(number.real) < math.inf or overflow <= abs(number.imag) < math.inf)


def _within(number: float, dtype: DType) -> float:
    """Round a number just past the dtype's largest, which torch would refuse to store."""
    largest, _ = _limits(dtype)
    return math.copysign(largest, number) if largest < abs(number) < math.inf else float(number)


@cache
def _limits(dtype: DType) -> tuple[float, int]:
    """The largest finite number, and the least that rounds to infinity.

    The largest as it is printed, such as 3.4028235e38, lies between the two.
    """
    limits = np.finfo("float32" if dtype == "bfloat16" else dtype)
    digits = 8 if dtype == "bfloat16" else limits.nmant + 1
    top, half_step = 2**limits.maxexp, 2 ** (limits.maxexp - digits - 1)
    return float(top - 2 * half_step), top - half_step


def one_by_one(
    request: Request, layout: Layout, x: Array, pose: Placement, fills: np.ndarray, out: Array
) -> Iterator[tuple[SameKind, ...]]:
    """The arguments of a call for each fill, on views of the arrays."""
    x, out = (kind_of(each).xp.moveaxis(each, layout.axes, LAST_AXES) for each in (x, out))
    request = request._replace(axes=LAST_AXES, output_shape=layout.output_sides, is_users=False)

    def cut(value: SameKind, index: tuple[int, ...], own_axes: int) -> SameKind:
        batch = getattr(value, "shape", ())[: -own_axes or None]
        axes = list(zip(batch[::-1], index[::-1], fills.shape[::-1], strict=False))[::-1]
        parts = [slice(at, at + 1) if min(size, n) > 1 else slice(None) for size, at, n in axes]
        return value[(..., *parts, *[slice(None)] * own_axes)] if parts else value

    for index in np.ndindex(fills.shape):
        image = cut(x, index, 2)[(None,) * (out.ndim - x.ndim)]
        own = map(cut, pose, [index] * 3, (0, 1, 1))
        yield request._replace(fills=()), image, *own, fills[index].item(), cut(out, index, 2)
