"""Shaking a reference's inputs, by random changes the size of rounding, to see its results move."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rotadj_harness._core.comparisons import NoAnswer, widened
from rotadj_harness._kernels.arrays import Value

Reference = Callable[[Sequence[Value], int], list[Value]]
"""A function that widens the inputs to so many bits, and returns the reference's results."""

SHAKES, MOST_SHAKES = 12, 96
PATIENCE, PATIENCE_IF_LARGE, LARGE = 48, 12, 2**18
"""How many shakes in a row may explain nothing before a search ends: fewer from `LARGE` elements.
"""

SEVERAL_ANSWERS = 5
"""An element seen with so many answers is taken to have more, as the index of a tie does."""

_SUM, _SQUARES, _LARGEST = range(3)
_HASH = np.uint64(0x9E3779B97F4A7C15)


class Movement(NamedTuple):
    """How far each element of one result moves when the inputs are shaken."""

    rms: np.ndarray
    jumps: np.ndarray
    """Whether each element moves by one step or not at all, as at a threshold."""


class Shaker:
    """Runs a reference on randomly perturbed copies of one set of inputs."""

    def __init__(
        self, reference: Reference, inputs: Sequence[Value], random: np.random.Generator
    ) -> None:
        self._reference, self._inputs, self._random = reference, inputs, random
        self._floats = [each.numbers.shape for each in inputs if each.is_float]

    def movements(self, exact: list[Value], shake: float) -> list[Movement]:
        """How far each result moves when each input changes by about `shake` of itself."""
        sums = [np.zeros((3, *each.numbers.shape)) for each in exact]
        for _ in range(SHAKES if self._floats else 0):
            results = self._results(self._noise(), shake)
            for total, result, still in zip(sums, results, exact, strict=False):
                if result.numbers.shape == still.numbers.shape:
                    change = np.nan_to_num(abs(difference(result, still)), posinf=0)
                    total[_SUM] += change
                    total[_SQUARES] += change * change
                    total[_LARGEST] = np.maximum(total[_LARGEST], change)
        return [
            Movement(np.sqrt(squares / SHAKES), squares > 0.98 * plain * largest)
            for plain, squares, largest in sums
        ]

    def explains(
        self, number: int, exact: Value, errors: np.ndarray, room: np.ndarray, steps: "Steps"
    ) -> np.ndarray:
        """Mark the errors in result `number` that exceed `room` but suit a nearby input."""
        places = np.flatnonzero(~(abs(errors) <= room))
        error, room, is_known = (each.ravel()[places] for each in (errors, room, steps.known))
        low, high = np.zeros((2, len(places)))
        is_met, answers = np.zeros(len(places), bool), np.zeros(len(places), np.uint64)
        is_explained, idle = is_met, 0
        still = exact._replace(numbers=exact.numbers.ravel()[places])
        patience = PATIENCE if sum(map(math.prod, self._floats)) < LARGE else PATIENCE_IF_LARGE
        for results in self._nearby(steps.shake) if np.isfinite(error).all() else ():
            if len(results) > number and results[number].numbers.shape == exact.numbers.shape:
                moved = results[number]._replace(numbers=results[number].numbers.ravel()[places])
                change = np.nan_to_num(difference(moved, still), posinf=0, neginf=0)
                low, high = np.minimum(low, change.real), np.maximum(high, change.real)
                is_met = is_met | (abs(change - error) <= room)
                answers |= np.uint64(1) << (change.real.copy().view(np.uint64) * _HASH >> 58)
            has_more = (np.bitwise_count(answers) >= SEVERAL_ANSWERS) | steps.allows_between
            margin = room + (high - low) / 4 * (not exact.is_float)
            is_between = has_more & (low - margin <= error.real) & (error.real <= high + margin)
            if not exact.is_float and len(places):  # The margin reaches past no element's answers.
                base = widened(still.numbers)
                is_between &= ((base + low).min() <= base + error) & (
                    base + error <= (base + high).max()
                )
            is_a_step = is_known | (high - low > 8 * room)
            before, is_explained = (
                is_explained,
                is_a_step & (is_met | is_between & np.isreal(error)),
            )
            idle = 0 if is_explained.sum() > before.sum() else idle + 1
            if is_explained.all() or idle == patience:
                break
        explained = np.zeros(errors.size, bool)
        explained[places] = is_explained
        return explained.reshape(errors.shape)

    def _nearby(self, shake: float) -> Iterator[list[Value]]:
        """The reference's results for nearby inputs, each shake followed by its opposite.

        The first shakes are ramps, which make the first or the last of equal values win.
        """
        if not self._floats:
            return
        yield self._results(None, 0)
        ramps = [np.linspace(-1.7, 1.7, math.prod(shape)).reshape(shape) for shape in self._floats]
        for n in range(MOST_SHAKES // 2):
            noise = self._noise() if n else ramps
            yield self._results(noise, shake)
            yield self._results([-each for each in noise], shake)

    def _noise(self) -> list[np.ndarray]:
        """Uniform noise with a variance of 1, for each float input."""
        return [(self._random.random(shape) - 0.5) * math.sqrt(12) for shape in self._floats]

    def _results(self, noise: list[np.ndarray] | None, shake: float) -> list[Value]:
        """The reference's results for inputs shaken by `noise`, or an empty list if it has none.

        With no noise, the inputs are used as they are, in the working precision.
        """
        noises = iter(noise or ())

        def shaken(value: Value) -> Value:
            if noise is None or not value.is_float:
                return value
            numbers, own = widened(value.numbers), next(noises)
            # A zero moves too, so that either side of a kink there is allowed.
            return value._replace(numbers=np.asarray(numbers * (1 + shake * own) + 1e-100 * own))

        with suppress(NoAnswer):  # The shake may leave the reference's domain.
            return self._reference(list(map(shaken, self._inputs)), 32 if noise is None else 64)
        return []


class Steps(NamedTuple):
    """How a result may differ where the function steps, so that rounding decides it."""

    shake: float
    """The largest relative change of an input that rounding could amount to."""
    known: np.ndarray
    """The elements that are known to lie at a step."""
    allows_between: bool
    """Whether any value between the answers on the two sides of a step is right too."""


def difference(got: Value, exact: Value) -> np.ndarray:
    """`got - exact` in doubles. Integers are subtracted first, so only equal ones give 0."""
    a, b = got.numbers, exact.numbers
    if a.dtype.kind in "fc" or b.dtype.kind in "fc":
        return np.asarray(widened(a) - widened(b))
    gap = a.astype(np.uint64) - b.astype(np.uint64)
    return np.where(a >= b, widened(gap), -widened(-gap))
