"""The reference's result, and how far from it a right kernel can be, element by element.

Nothing is known of the function, so the bound is measured: the reference runs in double precision
on inputs that are shaken as rounding would shake them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from rotadj_harness._core.comparisons import Comparison, NoAnswer, nowhere, widened
from rotadj_harness._core.precision import EIGHTHS, HALVES, Precision
from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.shaking import Reference, Shaker, difference

FINEST_SHAKE = 2.0**-40  # A finer one would drown in the reference's own rounding.

ROUNDINGS = 16
"""How many roundings a short formula may make in the precision of its sums, fast math included."""

COARSE_ROUNDINGS = 4
"""How many roundings a short formula may make in a half dtype, or in the declared `precision`."""

TRUNCATION = 1 / 4
"""The epsilons that a tensor core may lose for each term of a sum, since it rounds towards zero.

Each term loses under half of the sum's last place, and the sum is on average half its final size.
"""

STAND_IN = 1e4
"""The least magnitude that passes for an infinity which only a masked input brings about."""

PEER_BITS = 6
"""An element's bound ignores the elements over 2^PEER_BITS times as large, such as a mask's fill.
"""

Breach = Callable[[Sequence[Value]], np.ndarray]
"""A function that marks where some results lack a property of the reference's."""


class Expected(NamedTuple):
    """One result of the reference, with the error that a kernel may have at each element."""

    exact: Value
    values: np.ndarray
    """`exact` in doubles, with 0 for a NaN, and for integers that a double cannot hold."""
    bound: np.ndarray
    scale: np.ndarray
    """The size of what is rounded on the way to each element."""
    limit: float
    """The magnitude beyond which the working precision may overflow."""
    slip: Callable[[], np.ndarray]
    """Measures the reference's own error more thoroughly than the bound has."""
    explains: Callable[[np.ndarray], np.ndarray]
    """Given a kernel's errors, marks those that are the right answer to a nearby input."""
    nearby: Callable[[], Iterator[list[Value]]]
    """Gives all of the reference's results for each of some nearby inputs."""
    stand_in: float
    """The magnitude from which a number passes for an infinity of its sign."""

    def judged(self, got: Value) -> tuple[np.ndarray, bool]:
        """A kernel's result in a form to compare with `values`, and whether a step explains any.

        An element that is another right answer is replaced by the expected one.
        """
        exact = self.exact.numbers
        errors = difference(got, self.exact)
        if self.exact.is_float and not (abs(exact) < self.limit).all():
            far = np.where(np.isinf(exact), self.stand_in, self.limit)
            is_as_far = (abs(got.numbers) >= far) & (np.sign(got.numbers) == np.sign(exact))
            is_right = (got.numbers == exact) | np.isnan(exact) | (abs(exact) >= far) & is_as_far
            errors = np.where(is_right, 0, errors)
        if self.exact.is_float and not (abs(errors) <= self.bound).all():
            is_a_slip = (abs(errors) > self.bound) & (abs(errors) <= self.bound + 4 * self.slip())
            errors = np.where(is_a_slip, errors / abs(errors) * self.bound / 2, errors)
        is_explained = False if (abs(errors) <= self.bound).all() else self.explains(errors)
        errors = np.where(is_explained, 0, errors)
        judged = np.where(np.isfinite(errors), self.values + errors, got.numbers)
        return judged, bool(np.any(is_explained))

    def against(self, judged: np.ndarray) -> Comparison:
        what = f"{self.exact.name} differs from the reference"
        return Comparison(what, judged.reshape(self.values.shape), self.values, self.bound)


class Plain(NamedTuple):
    """What one result of the reference is like on inputs of about 1."""

    levels: np.ndarray
    """Each element's usual size."""
    has_a_constant: bool
    """Whether the result fails to scale with the inputs, so a kernel may cancel against a constant.
    """
    is_finite: bool


def least(inputs: Sequence[Value], result: Value, precision: Precision) -> float:
    """The part of a result's relative bound that needs no measuring."""
    roundings = ROUNDINGS + math.sqrt(_terms(inputs, result.numbers.size))
    return precision.roundings(roundings, COARSE_ROUNDINGS)


def _terms(inputs: Sequence[Value], result_size: int) -> float:
    """How long a sum behind one element of a result is taken to be."""
    largest = max((each.numbers.size for each in inputs), default=1)
    longest = max((side for each in inputs for side in each.numbers.shape), default=1)
    return max(longest, largest / max(result_size, 1))


def expectations(
    shaker: Shaker,
    precisions: Sequence[Precision],
    result_sizes: Sequence[int],
    unwidened: Sequence[Value],
    plains: Sequence[Plain] | None,
    is_nearly_constant: bool,
) -> list[Expected]:
    """Measure a bound for each of the reference's results, or raise `NoAnswer` if none fits.

    `precisions` and `result_sizes` are of each whole result, though the reference may give only
    some elements. `unwidened` has the results in the inputs' own dtypes, if the bounds would
    otherwise miss their roundings.
    """
    inputs, exact, found = shaker.inputs, shaker.exact, []
    # A kernel may have the rounding error of this run too. A gradient may read a rounded result.
    native = shaker.reference(inputs, 16 if shaker.kinked else 32)
    shaker.spare_masks()
    movements = cache(shaker.movements)
    drawn = [abs(each.numbers) for each in inputs if each.is_float and each.name not in shaker.made]
    peak = max((float(each.max(initial=1, where=np.isfinite(each))) for each in drawn), default=1)
    is_masked = any(np.isinf(each).any() for each in drawn)
    del drawn  # The shakes of a large case need the memory.
    truncation = TRUNCATION * any(each.dtype in (*HALVES, *EIGHTHS) for each in inputs)
    for n, (result, own, precision) in enumerate(zip(exact, native, precisions, strict=True)):
        largest = 2.0 ** (precision.max_exponent - 1) * (2 - precision.epsilon)
        shake, limit = max(precision.epsilon, FINEST_SHAKE), largest / 2
        reach = 2 * shake if precision.epsilon > precision.of_sums else 8 * shake
        shape, values = result.numbers.shape, widened(result.numbers)
        plain = plains[n] if plains and len(plains) == len(exact) else None
        if result.is_float:
            moved, jumps = movements(shake)[n]
            runs = [own, *unwidened[n : n + 1]]
            runs_here = [widened(each.numbers) for each in runs if each.numbers.shape == shape]
            has_gaps = is_masked or bool(plain and not plain.is_finite)
            is_ordinary = _ordinary(values, runs_here, moved, limit, has_gaps)
            size, spread = (np.where(is_ordinary, each, 0) for each in (abs(values), moved / shake))
            slips = (np.where(is_ordinary, abs(each - values), 0) for each in runs_here)
            slip = reduce(np.maximum, slips, 0 * size)
            usual = plain.levels if plain and plain.levels.shape == shape else 0 * size
            unit = _among_peers(usual, usual)[0] if plain and plain.has_a_constant else 0 * size
            jumps = jumps & (spread > 64 * (size + unit))
            spread = np.where(jumps, 0, spread)
            typical, usual_slip = _among_peers(np.maximum(size + spread, usual), size, slip)
            terms = _terms(inputs, result_sizes[n])
            # The errors of a sum in any order grow with the root of its length, or else all add up.
            sums = (ROUNDINGS + math.sqrt(terms)) * (size + spread)
            sums += terms / 2 * size * is_nearly_constant
            sums += terms * truncation * (size + spread / 2)
            cancelled = ROUNDINGS / 2 * (unit * peak + typical)
            coarse = COARSE_ROUNDINGS * (size + spread + unit / 2)
            stored = Precision.of(own.dtype) if own.is_float else precision
            bound = precision.roundings(sums + cancelled, coarse) + 4 * slip + 8 * usual_slip
            bound += stored.epsilon * size + max(precision.tiny * math.sqrt(4 + terms), stored.tiny)
            scale = np.sqrt(size**2 + spread**2 + unit**2 / 4)
            values = np.where(np.isnan(values), 0, values)
        else:
            # An index is exact, unless rounding could decide it. Kernels mark with -inf what they
            # have taken or padded, so beside -inf of the input's own no index is judged.
            bound, scale = np.full(shape, np.inf if is_masked else 0.0), np.zeros(shape)
            jumps, values = np.ones(shape, bool), values * (abs(values) < 2**52)
        bound, stand_in = np.asarray(bound), STAND_IN if is_masked else np.inf
        explains = partial(shaker.explains, n, bound, reach, np.asarray(jumps))
        nearby = partial(shaker.nearby, n, bound, reach)
        checks = cache(partial(shaker.slip, n, shake)), explains, nearby
        found.append(Expected(result, np.asarray(values), bound, scale, limit, *checks, stand_in))
    if any(each.numbers.size for each in exact) and all(np.isnan(e.numbers).all() for e in exact):
        raise NoAnswer
    return found


def _ordinary(values: np.ndarray, runs: list, moved: np.ndarray, limit: float, gaps: bool) -> Any:
    """Mark the elements that are numbers within the dtype's range, also in the narrower `runs`.

    The others must be a fill, which is not finite only in a result with `gaps`. If one is an
    overflow, this raises `NoAnswer`.
    """
    is_ordinary = abs(values) < limit
    is_a_fill = np.where(np.isfinite(values), moved == 0, gaps)
    fits = np.all([abs(each) < limit for each in runs], 0)
    if not np.where(is_ordinary, fits, is_a_fill).all():
        raise NoAnswer
    return is_ordinary


def _among_peers(levels: np.ndarray, *quantities: np.ndarray) -> list[np.ndarray]:
    """For each element, the rms of each quantity over the elements not far above its level."""
    if not levels.any():
        return [np.zeros(levels.shape)] * len(quantities)
    bits, is_zero = np.frexp(levels.ravel())[1], levels.ravel() == 0
    bits = np.maximum(bits - bits[~is_zero].min(), 0) * ~is_zero
    counts = np.bincount(bits).cumsum()
    # An element may be small by chance, so none counts as lower than the lowest hundredth.
    floor = np.searchsorted(counts, is_zero.sum() + (~is_zero).sum() / 100)
    tops = np.minimum(np.maximum(bits, floor) + PEER_BITS, len(counts) - 1).reshape(levels.shape)
    sums = (np.bincount(bits, np.square(each).ravel()).cumsum() for each in quantities)
    return [np.sqrt(each / np.maximum(counts, 1))[tops] for each in sums]


def plain_results(reference: Reference, draws: Sequence[Sequence[Value]]) -> list[Plain] | None:
    """Describe each result of the reference from a few draws of inputs of about 1.

    Returns None if the number of results varies, and raises `NoAnswer` if there are none.
    """
    runs = [[widened(each.numbers) for each in reference(inputs, 64)] for inputs in draws]
    doubled = [e._replace(numbers=e.numbers * 2) if e.is_float else e for e in draws[0]]
    others = [np.full(1, np.nan)] * len(runs[0])
    with suppress(NoAnswer):
        others = [widened(each.numbers) for each in reference(doubled, 64)]

    def plain(results: Sequence[np.ndarray], other: np.ndarray) -> Plain:
        first, alike = results[0], [abs(e) for e in results if e.shape == results[0].shape]
        levels = np.nan_to_num(np.sort(alike, 0)[len(alike) // 2], posinf=0)
        if scales := other.shape == first.shape:
            # A fill stays as it is, whatever the rest does.
            is_free = np.isfinite(first) & (other != first)
            multiples = (2.0**power * first[is_free] for power in range(-3, 5))
            scales = any(np.allclose(other[is_free], each, 1e-9, 0) for each in multiples)
        is_finite = all(np.isfinite(each).all() for each in results)
        return Plain(np.asarray(levels) * (levels < 2.0**100), not scales, is_finite)

    if any(len(run) != len(others) for run in runs):
        return None
    return list(map(plain, zip(*runs, strict=True), others))


def broken_tie(expected: list[Expected], outputs: list[Value], tied: list) -> Comparison | None:
    """A false claim, if the `tied` outputs lack a property that every nearby answer has.

    The elements that one tie decides would each be right alone, and no few shakes find every way to
    break a wide tie. But what all of them keep, a kernel must keep too: that the indices in a row
    differ, or that the shares of a gradient have the same sum.
    """
    shapes = [each.values.shape for each in expected]
    for number in tied:
        found = [each for each in _properties(expected, number) if each[1](outputs).any()]
        runs = expected[number].nearby() if found else ()
        for results in (run for run in runs if [each.numbers.shape for each in run] == shapes):
            if not (found := [each for each in found if not each[1](results).any()]):
                break
        for words, breach in found:
            name = expected[number].exact.name
            return nowhere(f"{name} breaks a tie as no nearby input does: {words}", breach(outputs))
    return None


def _properties(expected: Sequence[Expected], number: int) -> Iterator[tuple[str, Breach]]:
    exact = expected[number].exact
    axes = range(exact.numbers.ndim)

    def repeats(axis: int, results: Sequence[Value]) -> np.ndarray:
        return (np.diff(np.sort(results[number].numbers, axis), axis=axis) == 0).any(axis)

    def sums_differ(which: list[int], along: tuple, results: Sequence[Value]) -> np.ndarray:
        errors = sum(np.sum(difference(results[n], expected[n].exact), along) for n in which)
        return np.asarray(abs(errors) > 2 * sum(np.sum(expected[n].bound, along) for n in which))

    for axis in axes if exact.numbers.dtype.kind in "iu" else ():
        if not repeats(axis, [each.exact for each in expected]).any():
            yield f"it repeats an index along axis {axis}", partial(repeats, axis)
    for along in dict.fromkeys([*((axis,) for axis in axes), tuple(axes[-2:]), tuple(axes)]):
        words = f"its sum along axis {' and '.join(map(str, along))} differs"
        yield words, partial(sums_differ, [number], along)
    for other, each in enumerate(expected):
        if other != number and each.values.shape == exact.numbers.shape:
            words = f"its sum with {each.exact.name} differs"
            yield words, partial(sums_differ, [number, other], ())
