"""`check_gradient`: is one function the gradient of another, by central differences?"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rotadj.extend import kind_of
from rotadj_harness._core.comparisons import Claims, Comparison, inner, nowhere, widened
from rotadj_harness._core.guards import Caller
from rotadj_harness._core.laws import signed_noise
from rotadj_harness._core.precision import SINGLE, Precision
from rotadj_harness._kernels import report
from rotadj_harness._kernels.arrays import FLOATS, Value
from rotadj_harness._kernels.report import Broken, Function, Report, UserFunction

MOST_COORDINATES, MIXED_DIRECTIONS = 48, 6
VAGUE = 0.05
"""Differences prove nothing if their doubt is over this share of the gradient's size."""

MOST_STEPS = 40
SHORT_STEP = 2.0**-8
"""The share of x, and of 1, to which steps must shrink. Longer ones can agree by chance."""

NOISE_SAMPLES = 12


def check_gradient(
    function: Function,
    gradient: Function,
    x: ArrayLike,
    *,
    seed: int = 0,
    precision: str | float | None = None,
) -> Report:
    """Check `gradient(x)` against central differences of the real-valued `function`.

    For complex `x` the gradient is `df/dRe + i df/dIm`, as in torch; if `x` is a JAX array, it is
    the conjugate of that, as in `jax.grad`. It must have the shape and the dtype of `x`. The
    differences are taken in double precision if `function` accepts that.
    `precision` is "tf32", a dtype's name or an epsilon, for a gradient that rounds more coarsely
    than `x` by design.
    """
    kind, point = kind_of(x), Value.fetched("x", x)
    if not point.is_float:
        raise TypeError(f"x must have one of the dtypes {FLOATS}, not {point.dtype}")
    if not point.numbers.size or not np.isfinite(point.numbers).all():
        raise ValueError("x must be finite and not empty")
    how = Caller(kind, kind.device(x)), isinstance(x, getattr(sys.modules.get("jax"), "Array", ()))
    pair = UserFunction("function", function, *how), UserFunction("gradient", gradient, *how)
    check = _Check(*pair, point, np.random.default_rng(seed), Precision.of(point.dtype, precision))
    return report.tried(calls=check.calls, dtype=check.dtype, gradient=check.differences)


@dataclass
class _Check:
    """The laws of `check_gradient` at one point. `calls` must run first."""

    function: UserFunction
    gradient: UserFunction
    point: Value
    random: np.random.Generator
    precision: Precision

    def calls(self) -> Claims:
        _, x, dtype = self.point
        value, self._x = self.function(x, dtype).numbers, widened(x)
        if value.size != 1 or np.any(value.imag) or not np.isfinite(value).all():
            raise Broken(f"function must return one finite real number, not {value!r:.60}")
        _, claimed, self._claimed_dtype = self.gradient(x, dtype)
        # For complex inputs, JAX's convention is the conjugate of the one that is checked.
        self._claimed = widened(claimed.conj() if self.gradient.is_jax else claimed)
        what = f"gradient has shape {claimed.shape}, not {x.shape}"
        yield nowhere(what, claimed.shape != x.shape)
        yield nowhere("gradient is not finite", ~np.isfinite(claimed))

    def dtype(self) -> Claims:
        got, wanted = self._claimed_dtype, self.point.dtype
        yield nowhere(f"gradient has dtype {got}, but x has {wanted}", got != wanted)

    def differences(self) -> Claims:
        claimed, precision, sure = self._claimed, self.precision, False
        differences = Differences(self.function, self.point, self.random)
        scales = np.where(self._x == 0, abs(self._x).mean() or 1.0, abs(self._x))
        for name, direction in self._directions():
            # The gradient is a rounded sum, perhaps of terms that cancel. They are no larger than
            # its largest element, whether x is measured in one unit or each element in its own.
            size = min(abs(claimed * u).max() * np.linalg.norm(direction / u) for u in (1, scales))
            rounding = precision.roundings(256 * size, 2 * size)
            slope, doubt, bend = differences.slope(direction, max(rounding / 8, 1e-10 * size))
            along = inner(claimed, direction).real
            sure |= doubt <= VAGUE * max(size, abs(slope), bend) or doubt < 1e-12
            gives = f"the gradient gives {along:.9g}, and central differences {slope:.9g}"
            bound = rounding + 8 * doubt + precision.roundings(16 * bend, 2 * bend)
            yield Comparison(f"along {name} {gives}", along, slope, bound)
        what = "the function is too rough or too noisy at x for differences to judge"
        yield nowhere(what, not sure)

    def _directions(self) -> Iterator[tuple[str, np.ndarray]]:
        x, units = self._x, (1, 1j) if np.iscomplexobj(self._x) else (1,)
        some = self.random.permutation(x.size)[:MOST_COORDINATES].tolist()
        for index in dict.fromkeys([0, x.size - 1, *some]):
            impulse = (np.arange(x.size) == index).reshape(x.shape)
            place = list(map(int, np.unravel_index(index, x.shape)))
            yield from ((f"x{place}{'.imag' * (unit == 1j)}", unit * impulse) for unit in units)
        if x.size > MOST_COORDINATES:
            # No element of these is small, so a wrong element anywhere shows.
            for _ in range(MIXED_DIRECTIONS):
                parts = [unit * signed_noise(self.random, x.shape) for unit in units]
                yield "a random direction", np.sum(parts, 0)
            if self._claimed.any():
                own = self._claimed if len(units) == 2 else self._claimed.real
                yield "itself", widened(own) / abs(own).max()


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
        values = np.array([self._value(self._x + n * along) for n in offsets]) - self._middle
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
