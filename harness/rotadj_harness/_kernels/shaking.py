"""Shaking a reference's inputs, by random changes the size of rounding, to see its results move."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rotadj.extend import SameKind
from rotadj_harness._core.comparisons import NoAnswer, widened
from rotadj_harness._core.guards import Arrays
from rotadj_harness._kernels.arrays import Value

Reference = Callable[[Sequence[Value], int], list[Value]]
"""A function that widens the inputs to so many bits, and returns the reference's results."""

SHAKES, MOST_SHAKES = 12, 96
PATIENCE, PATIENCE_IF_LARGE, LARGE = 48, 12, 2**18
"""How many shakes in a row may explain nothing before a search ends: fewer from `LARGE` elements.
"""

NUDGE, NUDGES = 2.0**-12, 8
"""The relative size of a nudge, and how many are made."""

SEVERAL_ANSWERS = 5
"""An element seen with so many answers is taken to have more, as the index of a tie does."""

FLOAT_STEP, INDEX_STEP = 1e-30, 2.0**-20
"""How far a zero moves, to decide a tie or a kink. For an index, it must outlast an exponential."""

_SUM, _SQUARES, _LARGEST = range(3)
_HASH = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class Shaker:
    """Runs a reference on randomly perturbed copies of one set of inputs."""

    reference: Reference
    inputs: Sequence[Value]
    exact: list[Value]
    """The reference's results for the inputs as they are."""
    random: np.random.Generator
    made: Container[str]
    """The inputs that the user's function has made."""
    kinked: Container[str]
    """The inputs of a gradient, which may take either side of any kink, or any value between.

    In any other input, no rounding moves a zero or -inf.
    """

    def __post_init__(self) -> None:
        self._floats = {each.name: each.numbers.shape for each in self.inputs if each.is_float}

    def spare_masks(self) -> None:
        """Never shake a `made` input that holds whole numbers, at which a result steps."""
        for each in self.inputs:
            is_asked = each.is_float and each.name in self.made and each.name not in self.kinked
            if is_asked and (each.numbers == each.numbers.round()).all():
                runs = (self._results({each.name: np.array(s)}, 2.0**-22) for s in (1.0, -1.0))
                pairs = (pair for run in runs for pair in zip(run, self.exact, strict=False))
                if any(_differ(a, b, 0.1 * abs(widened(b.numbers)).mean()) for a, b in pairs):
                    del self._floats[each.name]

    def movements(self, shake: float) -> list[tuple[np.ndarray, np.ndarray]]:
        """How each result moves when each input changes by about `shake` of itself.

        That is each element's rms, and whether it moves by a step or not at all, as at a threshold.
        """
        sums = [np.zeros((3, *each.numbers.shape)) for each in self.exact]
        for _ in range(SHAKES if self._floats else 0):
            results = self._results(self._noise(), shake)
            for total, result, still in zip(sums, results, self.exact, strict=False):
                if result.numbers.shape == still.numbers.shape:
                    change = _distance(result, still)
                    total[_SUM] += change
                    total[_SQUARES] += change * change
                    total[_LARGEST] = np.maximum(total[_LARGEST], change)
        return [(np.sqrt(squares / SHAKES), squares > 0.98 * s * most) for s, squares, most in sums]

    def slip(self, number: int, shake: float) -> np.ndarray:
        """The most that the reference errs in single precision on some inputs near these.

        A formula may cancel in a way that no shake shows, and at an element that has no peers,
        such as a softmax's largest. There the reference's one run may be exact by luck.
        """
        shape = self.exact[number].numbers.shape
        worst = self._by_saved(number, shake) if self.kinked else np.zeros(shape)
        for _ in range(NUDGES):
            by = {name: 1 + NUDGE * each for name, each in self._noise().items()}
            nudged = [e.widened(32).times(by[e.name]) if e.name in by else e for e in self.inputs]
            with suppress(NoAnswer, IndexError):
                own, wide = (self.reference(nudged, bits)[number] for bits in (32, 64))
                if own.numbers.shape == wide.numbers.shape == shape:
                    worst = np.maximum(worst, _distance(own, wide))
        return worst

    def _by_saved(self, number: int, shake: float) -> np.ndarray:
        """How far a gradient moves if what the forward pass saves for it is off by `shake`.

        All saved values move alike, so ties stay. A kink shows on one side only, and is left out.
        """
        from torch.autograd.graph import saved_tensors_hooks

        def moved(factor: float) -> np.ndarray:
            def pack(saved: SameKind) -> SameKind:
                return saved * factor if saved.is_floating_point() else saved

            with saved_tensors_hooks(pack, lambda saved: saved):
                results = self._results({}, 0) or self.exact
            return _distance(results[number], self.exact[number])

        return np.minimum(moved(1 + shake), moved(1 - shake))

    def explains(
        self, number: int, room: np.ndarray, shake: float, known: np.ndarray, errors: np.ndarray
    ) -> np.ndarray:
        """Mark the errors in result `number` that exceed `room` but suit a nearby input.

        `shake` is the largest relative change of an input that rounding could amount to, and
        `known` marks the elements that are known to lie at a step of the function.
        """
        exact, nearby = self.exact[number], self.nearby(number, room, shake, errors)
        places = np.flatnonzero(~(abs(errors) <= room))
        error, room, is_known = (each.ravel()[places] for each in (errors, room, known))
        low, high = np.zeros((2, len(places)))
        is_met, answers = np.zeros(len(places), bool), np.zeros(len(places), np.uint64)
        is_explained, idle = is_met, 0
        still = exact._replace(numbers=exact.numbers.ravel()[places])
        blur = 4 * shake * exact.is_float  # A shake moves the far side of a step too.
        is_small = sum(map(math.prod, self._floats.values())) < LARGE
        patience = PATIENCE if is_small else PATIENCE_IF_LARGE
        for results in nearby if np.isfinite(error).all() else ():
            if len(results) > number and results[number].numbers.shape == exact.numbers.shape:
                moved = results[number]._replace(numbers=results[number].numbers.ravel()[places])
                change = np.nan_to_num(difference(moved, still), posinf=0, neginf=0)
                low, high = np.minimum(low, change.real), np.maximum(high, change.real)
                is_met = is_met | (abs(change - error) <= room + blur * abs(change))
                answers |= np.uint64(1) << (change.real.copy().view(np.uint64) * _HASH >> 58)
            has_more = (np.bitwise_count(answers) >= SEVERAL_ANSWERS) | bool(self.kinked)
            margin = room + (high - low) * (blur if exact.is_float else 1 / 4)
            is_between = has_more & (low - margin <= error.real) & (error.real <= high + margin)
            if not exact.is_float and len(places):  # The margin reaches past no element's answers.
                base = widened(still.numbers)
                least, most = (base + low).min(), (base + high).max()
                is_between &= (least <= base + error) & (base + error <= most)
            before, is_a_step = is_explained, is_known | (high - low > 8 * room)
            is_explained = is_a_step & (is_met | is_between & np.isreal(error))
            idle = 0 if is_explained.sum() > before.sum() else idle + 1
            if is_explained.all() or idle == patience:
                break
        explained = np.zeros(errors.size, bool)
        explained[places] = is_explained
        return explained.reshape(errors.shape)

    def nearby(self, number: int, room: np.ndarray, shake: float, errors: Any = None) -> Iterator:
        """The reference's results for nearby inputs, each shake followed by its opposite.

        The first shakes are ramps, which make the first or the last of equal values win. To break
        their ties, an input's zeros move apart, but only to a side where moving all of them alike
        leaves result `number` as it is. So they never cross a threshold.
        """
        if not self._floats:
            return
        yield self._results(None, 0)
        exact, sides = self.exact[number], dict[str, float]()
        step = FLOAT_STEP if exact.is_float else INDEX_STEP
        for each in self.inputs:
            has_zeros = each.name in self._floats and not each.numbers.all()
            for side in (step, -step) if has_zeros else ():
                run = self._results({each.name: np.zeros(())}, 0, {each.name: side})
                if len(run) > number and not _differ(run[number], exact, room):
                    sides.setdefault(each.name, side)
        ramp = partial(np.linspace, -1.7, 1.7)
        firsts = [ramps := {n: ramp(math.prod(s)).reshape(s) for n, s in self._floats.items()}]
        if self.kinked and errors is not None:
            # A gradient differs most at the element that the kernel has let win a tie.
            size = abs(np.nan_to_num(errors.real))
            own = np.asarray(1.7 * size / (size.max(initial=0) or 1))
            firsts.append({n: own if e.shape == own.shape else e for n, e in ramps.items()})
        for n in range(MOST_SHAKES // 2):
            noise = firsts[n] if n < len(firsts) else self._noise()
            yield self._results(noise, shake, sides)
            yield self._results({name: -each for name, each in noise.items()}, shake, sides)

    def _noise(self) -> dict[str, np.ndarray]:
        """Uniform noise with a variance of 1, for each float input."""
        shapes = self._floats.items()
        return {name: self.random.uniform(-(3**0.5), 3**0.5, shape) for name, shape in shapes}

    def _results(self, noise: Arrays | None, shake: float, sides: Mapping = {}) -> list[Value]:
        """The reference's results for inputs shaken by `noise`, or an empty list if it has none.

        With no noise, the inputs are used as they are, in the working precision.
        """

        def shaken(value: Value) -> Value:
            if noise is None or value.name not in noise:
                return value
            own, side = noise[value.name], sides.get(value.name)
            numbers = widened(value.numbers) * (1 + shake * own)
            if value.name in self.kinked:
                far = -(2 - own) / FLOAT_STEP
                numbers = np.where(np.isinf(numbers), far, numbers + FLOAT_STEP * own)
            elif side:
                numbers = np.where(numbers == 0, side * (2 + np.sign(side) * own), numbers)
            return value._replace(numbers=np.asarray(numbers))

        with suppress(NoAnswer):  # The shake may leave the reference's domain.
            return self.reference(list(map(shaken, self.inputs)), 32 if noise is None else 64)
        return []


def _distance(got: Value, exact: Value) -> np.ndarray:
    return np.nan_to_num(abs(difference(got, exact)), posinf=0)


def _differ(got: Value, exact: Value, room: np.ndarray | float) -> bool:
    is_alike = got.numbers.shape == exact.numbers.shape
    return not is_alike or bool((abs(difference(got, exact)) > room).any())


def difference(got: Value, exact: Value) -> np.ndarray:
    """`got - exact` in doubles. Integers are subtracted first, so only equal ones give 0."""
    a, b = got.numbers, exact.numbers
    if a.dtype.kind in "fc" or b.dtype.kind in "fc":
        return np.asarray(widened(a) - widened(b))
    gap = a.astype(np.uint64) - b.astype(np.uint64)
    return np.where(a >= b, widened(gap), -widened(-gap))
