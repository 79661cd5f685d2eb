"""Judging the errors of a narrow result together, where each alone is within its bound."""

import math
from itertools import count

import numpy as np

from rotadj_harness._core.comparisons import Claims, Comparison, widened
from rotadj_harness._core.precision import EIGHTHS, HALVES, SINGLE, Precision
from rotadj_harness._kernels.bounds import Expected
from rotadj_harness._kernels.problems import Forward

ONE_ROUNDING = 0.21**2
"""The variance of the relative error of rounding to nearest, in squared epsilons."""

MOST_VARIANCE = 2.0
"""The errors' largest allowed variance, in roundings of the result and of every input.

Sums in a tree of four levels make 2.5.
"""

MOST_BIAS = 0.27
"""The errors' largest allowed bias, in epsilons. Truncation makes 0.36."""

FEWEST_DRAWS, MOST_DRAWS, ENOUGH_ELEMENTS = 16, 256, 2048
DECLARE = "; if that is by design, declare `precision`"


def _sums(expected: Expected, got: np.ndarray, epsilon: float) -> list[float]:
    """The count of a result's errors, and the sums of products from which their statistics follow.

    Each element is weighted by its scale.
    """
    is_large = abs(expected.values) > expected.bound / 64
    counts = (expected.scale > 0) & np.isfinite(got) & is_large
    values, scale = expected.values[counts].real, expected.scale[counts]
    # An element near underflow has a bound far above its scale, and so counts for little.
    weight = np.minimum(1, 16 * epsilon * scale / expected.bound[counts]) / scale
    errors = (got[counts].real - values) * weight / epsilon
    values, scale = values * weight, scale * weight
    roundings = ONE_ROUNDING * scale @ scale
    return [len(errors), errors @ errors, roundings, errors @ values, values @ values]


def has_a_narrow_result(f: Forward) -> bool:
    dtypes = [each.dtype for each in f.own(f.draw(0))] or [f.case.dtype]
    return bool({*dtypes, *f.kernel.returns} & {*HALVES, *EIGHTHS})


def rounding(f: Forward) -> Claims:
    """The errors have no bias, and no more variance than a few roundings or the reference make.

    More inputs are drawn only while the verdict is in doubt.
    """
    totals: dict[str, np.ndarray] = {}
    for number in count():
        x = f.draw(number)
        outputs = f.outputs(x)
        yield f.against_reference(x, f.flat(x, outputs))
        own = f.unwidened(x) or [each.exact for each in f.expected(x)]
        for expected, *results in zip(f.expected(x), outputs, own, strict=True):
            epsilon = Precision.of(results[0].dtype).epsilon if results[0].is_float else 0
            if epsilon := max(epsilon, f.precision(x).epsilon) * (epsilon > SINGLE):
                sums = np.array([_sums(expected, widened(e.numbers), epsilon) for e in results])
                totals[expected.exact.name] = totals.get(expected.exact.name, 0) + sums
        f.forget(x)
        if not _fails(totals, -4):
            return
        is_enough = all(sums[0, 0] >= ENOUGH_ELEMENTS for sums in totals.values())
        is_clear = number + 1 >= FEWEST_DRAWS and (is_enough or _fails(totals, 4))
        if is_clear or number + 1 == MOST_DRAWS:
            yield from _claims(totals, 2)
            return


def _fails(totals: dict[str, np.ndarray], doubts: float) -> bool:
    return any(claim.worst().excess > 1 for claim in _claims(totals, doubts))


def _claims(totals: dict[str, np.ndarray], doubts: float) -> Claims:
    """The claims on bias and variance, giving the kernel the benefit of `doubts` standard errors.

    `totals` has each result's `_sums`, for the kernel and for the reference in the kernel's dtype.
    """
    for name, sums in totals.items():
        counts, squares, roundings, by_value, values = sums.T
        counts, roundings, values = (np.where(e, e, 1) for e in (counts, roundings, values))
        (bias, own_bias), (variance, own_variance) = by_value / values, squares / roundings
        sure = max(abs(bias) - doubts * math.sqrt(squares[0] / values[0] / counts[0]), 0)
        way = "towards zero, as truncating is" if bias < 0 else "away from zero"
        what = f"{name} is biased {way}, by {abs(bias):.2f} epsilons{DECLARE}"
        yield Comparison(what, sure, 0.0, MOST_BIAS + max(np.sign(bias) * own_bias, 0))
        sure = variance * max(1 - doubts * math.sqrt(2 / counts[0]), 0)
        what = f"{name} errs more than a few roundings do, as if partial results were rounded"
        yield Comparison(what + DECLARE, sure, 0.0, MOST_VARIANCE * max(1, own_variance))
