"""The ways in which an array can lie in memory. Each is a view of a dense store."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rotadj.extend import SameKind, kind_of


class Layout(NamedTuple):
    """One way for an array to lie in memory, as a view of a dense store."""

    store: Callable[[np.ndarray], np.ndarray]
    """Makes the dense store from the array's values."""
    view: Callable[[SameKind, tuple[int, ...]], SameKind]
    """Makes the array from the tested code's copy of the store, and the array's shape."""
    fit: Callable[[np.ndarray], np.ndarray] = lambda values: values
    """Changes values into ones that the layout can hold."""


def _spaced(step: int, padding: int) -> Layout:
    """The layout with a step along the last axis, and padding after each row.

    The gaps repeat the first value, which is a legal one.
    """

    def store(values: np.ndarray) -> np.ndarray:
        if not values.ndim or not values.size:
            return values
        wide = np.full((*values.shape[:-1], step * values.shape[-1] + padding), values.flat[0])
        wide[..., : step * values.shape[-1] : step] = values
        return wide

    return Layout(
        store, lambda array, shape: array[..., : step * shape[-1] : step] if shape else array
    )


def _swapped(array: SameKind) -> SameKind:
    return array.swapaxes(0, -1) if array.ndim else array


def _expanded(axes: int | None) -> Layout:
    """The layout whose first `axes`, or all, have a stride of 0, like torch's gradient of a sum."""

    def store(values: np.ndarray) -> np.ndarray:
        return np.asarray(values[(slice(1),) * len(values.shape[:axes])])

    def fit(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(store(values), values.shape).copy()

    return Layout(store, lambda array, shape: array.expand(shape), fit)


FAR = "far rows"
"""The layout in which one input's last row starts 2^31 elements after its first.

Nothing between the rows is touched.
"""
MOST_FAR_ROWS = 256


def far_apart(array: SameKind) -> SameKind:
    """A copy of an array in the layout `FAR`. With three rows or more, the stride fits 32 bits."""
    kind, shape = kind_of(array), tuple(array.shape)
    inner = [math.prod(shape[n + 1 :]) for n in range(1, len(shape))]
    strides = -(-(2**31) // (16 * (shape[0] - 1))) * 16, *inner
    span = (shape[0] - 1) * strides[0] + math.prod(shape[1:])
    if kind.name == "torch":
        spread = kind.xp.empty(span, dtype=array.dtype, device=array.device).as_strided(
            shape, strides
        )
    else:
        steps = [stride * array.itemsize for stride in strides]
        spread = kind.xp.lib.stride_tricks.as_strided(
            kind.xp.empty(span, array.dtype), shape, steps
        )
    spread[...] = array
    return spread


LAYOUTS = {
    "dense": Layout(lambda values: values, lambda array, shape: array),
    "transposed": Layout(_swapped, lambda array, shape: _swapped(array)),
    "padded rows": _spaced(1, 3),
    "every other element": _spaced(2, 0),
    "expanded": _expanded(None),
    "expanded rows": _expanded(1),
}
STRIDED = "transposed", "padded rows", "every other element"
