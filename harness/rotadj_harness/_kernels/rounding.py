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


class _Errors:
    """Running statistics of the errors in one result, with each element weighted by its scale."""

    def __init__(self) -> None:
        self.count = 0
        self._error_squares = self._rounding_squares = self._error_by_value = 0.0
        self._value_squares = 0.0

    def add(self, expected: Expected, got: np.ndarray, epsilon: float) -> None:
        is_large = abs(expected.values) > expected.bound / 64
        counts = (expected.scale > 0) & np.isfinite(got) & is_large
        values, scale = expected.values[counts].real, expected.scale[counts]
        # An element near underflow has a bound far above its scale, and so counts for little.
        weight = np.minimum(1, 16 * epsilon * scale / expected.bound[counts]) / scale
        errors = (got[counts].real - values) * weight / epsilon
        values, scale = values * weight, scale * weight
        self.count += len(errors)
        self._error_squares += errors @ errors
        self._rounding_squares += ONE_ROUNDING * scale @ scale
        self._error_by_value += errors @ values
        self._value_squares += values @ values

    @property
    def variance(self) -> float:
        return self._error_squares / (self._rounding_squares or 1)

    @property
    def bias(self) -> float:
        return self._error_by_value / (self._value_squares or 1)

    @property
    def doubt(self) -> float:
        """The relative standard error of the variance."""
        return math.sqrt(2 / max(self.count, 1))

    @property
    def doubt_of_bias(self) -> float:
        return math.sqrt(self._error_squares / (self._value_squares or 1) / max(self.count, 1))


def has_a_narrow_result(f: Forward) -> bool:
    dtypes = [each.dtype for each in f.own(f.draw(0))] or [f.case.dtype]
    return bool({*dtypes, *f.kernel.returns} & {*HALVES, *EIGHTHS})


def rounding(f: Forward) -> Claims:
    """The errors have no bias, and no more variance than a few roundings or the reference make.

    More inputs are drawn only while the verdict is in doubt.
    """
    totals: dict[str, tuple[_Errors, _Errors]] = {}
    for number in count():
        x = f.draw(number)
        outputs = f.outputs(x)
        yield f.against_reference(x, f.flat(x, outputs))
        own = f.unwidened(x) or [each.exact for each in f.expected(x)]
        for expected, *results in zip(f.expected(x), outputs, own, strict=True):
            epsilon = Precision.of(results[0].dtype).epsilon if results[0].is_float else 0
            if epsilon := max(epsilon, f.precision(x).epsilon) * (epsilon > SINGLE):
                pair = totals.setdefault(expected.exact.name, (_Errors(), _Errors()))
                for errors, result in zip(pair, results, strict=True):
                    errors.add(expected, widened(result.numbers), epsilon)
        f.forget(x)
        if all(_excess(*pair, -4) <= 1 for pair in totals.values()):
            return
        is_enough = all(errors.count >= ENOUGH_ELEMENTS for errors, _ in totals.values())
        is_clear = any(_excess(*pair, 4) > 1 for pair in totals.values())
        if number + 1 == MOST_DRAWS or (number + 1 >= FEWEST_DRAWS and (is_enough or is_clear)):
            for name, pair in totals.items():
                yield from _claims(name, *pair, 2)
            return


def _excess(errors: _Errors, own: _Errors, doubts: float) -> float:
    return max(claim.worst().excess for claim in _claims("", errors, own, doubts))


def _claims(name: str, errors: _Errors, own: _Errors, doubts: float) -> Claims:
    """The claims on bias and variance, giving the kernel the benefit of `doubts` standard errors.

    `own` holds the errors of the reference in the kernel's dtype.
    """
    bias = max(abs(errors.bias) - doubts * errors.doubt_of_bias, 0)
    way = "towards zero, as truncating is" if errors.bias < 0 else "away from zero"
    what = f"{name} is biased {way}, by {abs(errors.bias):.2f} epsilons{DECLARE}"
    yield Comparison(what, bias, 0.0, MOST_BIAS + max(np.sign(errors.bias) * own.bias, 0))
    most = MOST_VARIANCE * max(1, own.variance)
    what = f"{name} errs more than a few roundings do, as if partial results were rounded{DECLARE}"
    yield Comparison(what, errors.variance * max(1 - doubts * errors.doubt, 0), 0.0, most)
