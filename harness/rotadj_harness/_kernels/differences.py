"""Central differences with an estimate of their own error."""

import math
from typing import NamedTuple

import numpy as np

from rotadj_harness._core.comparisons import widened
from rotadj_harness._core.precision import SINGLE, Precision
from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.report import Broken, UserFunction

MOST_STEPS = 40
SHORT_STEP = 2.0**-8
"""The share of x, and of 1, to which steps must shrink. Longer ones can agree by chance."""

NOISE_SAMPLES = 12


class Slope(NamedTuple):
    """An estimate of a directional derivative. `doubt` is how far off it may be."""

    value: float = 0.0
    doubt: float = math.inf
    bend: float = 0.0
    """How much the slope changes over a step as large as x."""


class Differences:
    """Central differences of a scalar function at `x`, in double precision if it accepts that."""

    def __init__(self, function: UserFunction, x: Value, random: np.random.Generator) -> None:
        self._function, self._x = function, widened(x.numbers)
        self._dtype = self._x.dtype.name
        if math.isnan(self._value(self._x)):
            self._dtype = x.dtype
        self._middle = self._value(self._x)
        result = function(self._x, self._dtype)
        self._epsilon = Precision.of(result.dtype if result.is_float else "float64").epsilon
        self._noise = self._measured_noise(random)

    def slope(self, direction: np.ndarray, enough: float) -> Slope:
        """Estimate the derivative along a direction.

        Steps shrink until neighbouring extrapolations agree to within `enough`. Long steps suffer
        from curvature and jumps, and short ones from rounding, so no one step suits every function.
        Where two estimates contradict each other, the shorter step is right.
        """
        own, typical = float(abs(self._x[direction != 0]).mean()), float(abs(self._x).mean()) or 1.0
        scale, short = own or typical, SHORT_STEP * min(own or typical, 1)
        best, slopes, bends = Slope(), list[float](), list[float]()
        for step in max(own, typical) * 4.0 ** -np.arange(1, MOST_STEPS):
            values = np.array([self._value(self._x + sign * step * direction) for sign in (1, -1)])
            if values[0] == values[1] and any(slopes):
                break  # The step has vanished in rounding.
            slopes.append((values[0] - values[1]) / (2 * step))
            bends.append(abs(values.sum() - 2 * self._middle) / step**2 * scale)
            if len(slopes) < 4:
                continue
            refined = (16 * np.array(slopes[-3:]) - slopes[-4:-1]) / 15
            noise = self._rounding(values, step, slopes[-1], scale) / step
            found = Slope(refined[1], abs(np.diff(refined)).max() + noise, bends[-4])
            is_belied = abs(found.value - best.value) > 8 * (found.doubt + best.doubt)
            best = found if found.doubt < best.doubt or is_belied else best
            if step <= short and (best.doubt <= enough or noise > best.doubt):
                break
        return best

    def _rounding(self, values: np.ndarray, step: float, slope: float, scale: float) -> float:
        """The rounding error in one difference, from the function's values and from the points."""
        is_single = (values == values.astype(np.float32)).all()
        of_values = max(self._epsilon, SINGLE * is_single) * abs(values).max()
        of_points = Precision.of(self._dtype).epsilon * (scale + step) * abs(slope)
        return max(of_values + of_points, 4 * self._noise) / 4

    def _measured_noise(self, random: np.random.Generator) -> float:
        """Measure how far the function's values scatter about a smooth curve near x.

        A function may round to float32 on the way. Then it is a staircase at that scale.
        """
        offsets = random.uniform(-1, 1, NOISE_SAMPLES)
        along = 16 * SINGLE * self._x * random.uniform(0.5, 1.5, self._x.shape)
        values = (
            np.array([self._value(self._x + offset * along) for offset in offsets]) - self._middle
        )
        if not np.isfinite(values).all():
            return 0.0
        residue = values - np.polyval(np.polyfit(offsets, values, 3), offsets)
        # More than single precision explains is the function's own shape.
        return min(1.5 * float(residue.std()), 64 * SINGLE * (abs(self._middle) + 1))

    def _value(self, point: np.ndarray) -> float:
        """The function's value, or NaN outside its domain, which a long step may leave."""
        try:
            return float(self._function(point, self._dtype).numbers.real.item())
        except Broken:
            return math.nan
