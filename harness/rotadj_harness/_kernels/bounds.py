"""The reference's result, and how far from it a right kernel can be, element by element.

Nothing is known of the function, so the bound is measured: the reference runs in double precision
on inputs that are shaken as rounding would shake them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rotadj_harness._core.comparisons import Comparison, NoAnswer, nowhere, widened
from rotadj_harness._core.precision import Precision
from rotadj_harness._kernels.arrays import Value

Reference = Callable[[Sequence[Value], int], list[Value]]
"""It widens the inputs to so many bits, and gives the results."""

SHAKES = 12
FINEST_SHAKE = 2.0**-40  # A finer one would drown in the reference's own rounding.

ROUNDINGS = 16
"""Those that a short formula makes in the precision of its sums, fast mathematics included."""

COARSE_ROUNDINGS = 4
"""Those that it makes in half precision, or in whichever is coarser than its sums."""


class Expected(NamedTuple):
    name: str
    values: np.ndarray
    bound: np.ndarray

    def against(self, got: Value) -> Comparison:
        if got.numbers.shape != self.values.shape:
            shapes = f"shape {got.numbers.shape}, but the reference's has {self.values.shape}"
            return nowhere(f"{self.name} has {shapes}", True)
        return Comparison(
            f"{self.name} differs from the reference", got.numbers, self.values, self.bound
        )


class Setting(NamedTuple):
    precision: Precision
    native_bits: int
    """The reference also runs this narrow, and the rounding of its own formula is allowed."""
    units: Sequence[float]
    """For each result, the size of the terms that may cancel in it although no input shows them."""
    is_nearly_constant: bool


def expectations(
    reference: Reference, inputs: Sequence[Value], setting: Setting, random: np.random.Generator
) -> list[Expected]:
    """It raises `NoAnswer` where the reference gives none that the dtype holds."""
    exact, native = (reference(inputs, bits) for bits in (64, setting.native_bits))
    precision, largest = setting.precision, max((each.numbers.size for each in inputs), default=1)
    if not all(
        np.all(abs(widened(each.numbers)) < precision.largest / 2) for each in exact + native
    ):
        raise NoAnswer
    shake = max(precision.epsilon, FINEST_SHAKE)
    spreads = _spreads(reference, inputs, exact, shake, random)
    longest = max((side for each in inputs for side in each.numbers.shape), default=1)
    peak = max(
        (float(abs(each.numbers).max(initial=1)) for each in inputs if each.is_float), default=1
    )
    found = []
    for result, own, spread, unit in zip(exact, native, spreads, setting.units, strict=True):
        if not result.is_float:  # An index is exact, unless rounding could decide it.
            found.append(Expected(result.name, result.numbers, np.where(spread > 0, np.inf, 0)))
            continue
        size, spread = abs(widened(result.numbers)), spread / shake
        terms = max(longest, largest / max(size.size, 1))
        # The errors of a sum in any order grow with the root of its length, or else all add up.
        sums = (ROUNDINGS + math.sqrt(terms)) * (
            size + spread
        ) + terms / 2 * size * setting.is_nearly_constant
        cancelled = ROUNDINGS / 2 * (unit * peak + _rms(size))
        coarse = COARSE_ROUNDINGS * (size + spread + unit / 2)
        slip = abs(widened(own.numbers) - result.numbers)
        bound = precision.roundings(sums + cancelled, coarse)
        bound += (
            4 * slip + 8 * _rms(slip) + _stored(own) * size + precision.tiny * math.sqrt(4 + terms)
        )
        found.append(Expected(result.name, result.numbers, bound))
    return found


def _spreads(
    reference: Reference,
    inputs: Sequence[Value],
    exact: list[Value],
    shake: float,
    random: np.random.Generator,
) -> list[np.ndarray]:
    """The rms change of each element when each input changes by about `shake` of itself."""

    def shaken(value: Value) -> Value:
        if not value.is_float:
            return value
        noise = random.standard_normal(value.numbers.shape)
        # A zero moves too, so that either side of a kink there is allowed.
        return value._replace(
            numbers=np.asarray(widened(value.numbers) * (1 + shake * noise) + 1e-100 * noise)
        )

    squares = [np.zeros(each.numbers.shape) for each in exact]
    for _ in range(SHAKES):
        try:
            results = reference(list(map(shaken, inputs)), 64)
        except NoAnswer:  # The shake has left the reference's domain.
            continue
        for total, result, still in zip(squares, results, exact, strict=True):
            if result.numbers.shape == total.shape:
                total += np.nan_to_num(abs(widened(result.numbers) - still.numbers) ** 2, posinf=0)
    return [np.sqrt(total / SHAKES) for total in squares]


def units_of(reference: Reference, draws: Sequence[Sequence[Value]]) -> list[float] | None:
    """The typical size of each result on inputs of about 1, or 0 if it scales with its inputs.

    A function that does not scale has a constant in it, against which a right kernel may cancel,
    as in `1 + erf(x)`. None if the reference has no answer for these inputs.
    """
    doubled = [
        each._replace(numbers=each.numbers * 2) if each.is_float else each for each in draws[0]
    ]
    runs = [[widened(each.numbers) for each in reference(inputs, 64)] for inputs in draws]
    if not all(np.isfinite(each).all() for run in runs for each in run):
        return None
    try:
        others = [widened(each.numbers) for each in reference(doubled, 64)]
    except NoAnswer:
        others = [np.full(1, np.nan)] * len(runs[0])

    def unit(results: Sequence[np.ndarray], other: np.ndarray) -> float:
        multiples = (2.0**power * results[0] for power in range(-3, 5))
        scales = other.shape == results[0].shape and any(
            np.allclose(other, each, 1e-9, 0) for each in multiples
        )
        return 0.0 if scales else _rms(np.concatenate([abs(each).ravel() for each in results]))

    return list(map(unit, zip(*runs, strict=True), others))


def _stored(result: Value) -> float:
    """A reference may store its result more coarsely than its inputs."""
    return Precision.of(result.dtype).epsilon if result.is_float else 0.0


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(values))) if values.size else 0.0
