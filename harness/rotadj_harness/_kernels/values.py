"""The kinds of value that an input is drawn from."""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from rotadj_harness._core.precision import EIGHTHS, Precision
from rotadj_harness._kernels.arrays import FLOATS, Value

OWN = "the task's own"
"""The kind of value that a KernelBench task makes itself."""

Shaper = Callable[[np.ndarray, np.ndarray, float], np.ndarray]
"""A function that makes one kind of value from normal noise, uniform noise and the epsilon.

The uniform noise lies in [0, 1), and the epsilon is the dtype's.
"""

Shape = tuple[int, ...]
Bounds = tuple[float | None, float | None]

NEAR = "near "
"""The prefix of a kind such as "near 0.5", which mixes that number and its neighbours into noise.
"""


def _blocks(uniform: np.ndarray) -> np.ndarray:
    """Mark the zeros of "zero blocks": every fourth row, the last column, and the first quarter.

    A lone row may be all zeros.
    """
    height, width = (1, 1, *uniform.shape)[-2:]
    rows, columns = np.ogrid[:height, :width]
    corner = (rows < (height + 1) // 2) & (columns < (width + 1) // 2)
    is_blank = height == 1 and uniform.ndim > 1 and uniform.size > 0 and uniform.flat[0] < 0.5
    zeros = corner | (rows % 4 == 2) | (columns == width - 1) & (width > 2) | is_blank
    return zeros.reshape(uniform.shape[-2:])


KINDS: dict[str, Shaper] = {
    "signed": lambda normal, uniform, epsilon: normal,
    "positive": lambda normal, uniform, epsilon: uniform,
    "all negative": lambda normal, uniform, epsilon: -0.1 - abs(normal),
    "far negative": lambda normal, uniform, epsilon: normal - 128,
    "spread": lambda normal, uniform, epsilon: 8 * normal,
    "large": lambda normal, uniform, epsilon: 100 * normal,
    "small": lambda normal, uniform, epsilon: normal * max(epsilon, 2.0**-22),
    # The offset leaves the noise two thirds of its bits, and a sum of squares one third.
    "offset": lambda normal, uniform, epsilon: normal + 2.0 ** -round(np.log2(epsilon) / 3),
    "constant": lambda normal, uniform, epsilon: np.full_like(normal, 1.5),
    "sparse": lambda normal, uniform, epsilon: normal * (uniform < 0.1),
    "zero blocks": lambda normal, uniform, epsilon: np.where(_blocks(uniform), 0, normal),
    "ties": lambda normal, uniform, epsilon: np.round(normal) + 0.0,
}

KINDS_OF_INDICES = "signed", "constant", "far negative", "sparse"
"""The kinds that differ for whole numbers."""

MASKED_ELEMENTS, MASKED_BLOCKS, MASKED_ROWS = MASKED = "scattered -inf", "-inf blocks", "-inf rows"
"""The kinds with -inf among signed values, as a mask leaves it among logits."""
MOSTLY = 0.5
"""The share of a result that must stay finite for such a case to count."""


def _mask(kind: str, uniform: np.ndarray) -> np.ndarray:
    """Mark the places of -inf. A block is the start, the end or the middle of a row."""
    if kind == MASKED_ELEMENTS:
        return uniform < 0.25
    *sides, width = uniform.shape or (1,)
    rows, columns = np.ogrid[: math.prod(sides), :width]
    if kind == MASKED_ROWS:
        hidden = np.broadcast_to((rows if sides else columns) % 4 == 1, (rows.size, width))
    else:
        quarters = np.take(((0, 2, 1, 0), (3, 4, 3, 0)), rows % 4, axis=1)
        starts, stops = quarters * width // 4
        hidden = (starts <= columns) & (columns < stops) & (width > 1)
    return hidden.reshape(uniform.shape)


def is_nearly_constant(kind: str) -> bool:
    """Whether, on this kind of value, the terms of a sum may all round the same way."""
    kinds = "constant", "small", "sparse", "offset", "far negative", "zero blocks", "ties"
    return kind in kinds or kind.startswith(NEAR)


def drawn(
    name: str, kind: str, shape: Shape, dtype: str, random: Generator, bounds: Bounds = (None, None)
) -> Value:
    """A random input of one kind, shape and dtype. Real values keep within `bounds`."""
    if dtype not in FLOATS + EIGHTHS:
        return Value.of(name, _integers(kind, shape, dtype, random, bounds), dtype)

    def part() -> np.ndarray:
        normal = random.standard_normal(shape)
        if kind == "signed":  # The largest cases are of this kind, and need no more.
            return normal
        uniform = random.random(shape)
        if kind in MASKED:
            return np.where(_mask(kind, uniform), -np.inf, normal)
        if kind in KINDS:
            return KINDS[kind](normal, uniform, Precision.of(dtype).epsilon)
        factors = np.choose((uniform * 16).astype(int) % 4, (1, 1 + 2**-6, 1 - 2**-6, 2))
        return np.where(uniform < 0.5, float(kind.removeprefix(NEAR)) * factors, normal)

    if dtype.startswith("complex"):
        return Value.of(name, part() + 1j * part(), dtype)
    return _within(Value.of(name, part(), dtype), bounds, random)


def _within(value: Value, bounds: Bounds, random: Generator) -> Value:
    """Replace the numbers that lie outside the bounds, also where rounding puts them there."""
    if bounds == (None, None):
        return value
    name, numbers, dtype = value
    low = -np.inf if bounds[0] is None else bounds[0]
    high = np.inf if bounds[1] is None else bounds[1]
    if np.isfinite(high - low):
        others, safe = random.uniform(low, high, numbers.shape), (low + high) / 2
    elif np.isfinite(low):
        others, safe = low + abs(numbers), low + abs(low) + 1
    else:
        others, safe = high - abs(numbers), high - abs(high) - 1
    for replacement in (others, safe):
        is_inside = (np.float64(low) <= numbers) & (numbers < np.float64(high))
        numbers = Value.of(name, np.where(is_inside, numbers, replacement), dtype).numbers
    return Value(name, numbers, dtype)


def _integers(kind: str, shape: Shape, dtype: str, random: Generator, bounds: Bounds) -> np.ndarray:
    """Random integers within bounds.

    As indices, they reach both ends of their range, or collide in one place or in a few.
    """
    low, high = bounds
    if low is None:
        is_signed = dtype.startswith("int") and (high is None or high <= 0)
        low = min(high or 0, 0) - 9 if is_signed else 0
    if high is None:
        high = 2 if dtype == "bool" else max(low, 0) + 10
    first, last = math.ceil(low), math.ceil(high) - 1
    ends_and_middle = [first, (first + last) // 2, last]
    pools = {"constant": [last], "far negative": [first], "sparse": ends_and_middle}
    if kind in pools:
        return np.asarray(random.choice(pools[kind], shape))
    numbers = np.asarray(random.integers(first, last, shape, endpoint=True))
    if kind.startswith(NEAR) and first <= (number := int(float(kind.removeprefix(NEAR)))) <= last:
        numbers = np.where(random.random(shape) < 0.5, number, numbers)
    numbers.flat[:1], numbers.flat[-1:] = last, first if numbers.size > 1 else last
    return numbers
