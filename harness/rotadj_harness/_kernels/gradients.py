"""`check_gradient`: is one function the gradient of another?"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from rotadj.extend import DTYPES, kind_of
from rotadj_harness._core.comparisons import Claims, Comparison, inner, nowhere, widened
from rotadj_harness._core.guards import Caller
from rotadj_harness._core.noise import signed_noise
from rotadj_harness._core.precision import Precision
from rotadj_harness._kernels.report import Broken, Function, Report, UserFunction, finding

MOST_COORDINATES, MIXED_DIRECTIONS = 48, 6
STEPS = 4.0 ** -np.arange(1, 15)  # Times the size of x.
VAGUE = 0.05
"""Differences that are less sure than this share of the gradient's size prove nothing."""


def check_gradient(
    function: Function, gradient: Function, x: ArrayLike, *, seed: int = 0
) -> Report:
    """Check `gradient(x)` against central differences of the real-valued `function`.

    For complex `x` the gradient is `df/dRe + i df/dIm`, as in torch. It must have the shape and
    the dtype of `x`. The differences are taken in double precision if `function` accepts that.
    """
    kind = kind_of(x)
    point = np.array(kind.to_numpy(x))
    if point.dtype.name not in DTYPES:
        raise TypeError(f"x must have one of the dtypes {DTYPES}, not {point.dtype}")
    if not point.size or not np.isfinite(point).all():
        raise ValueError("x must be finite and not empty")
    caller = Caller(kind, kind.device(x))
    pair = UserFunction("function", function, caller), UserFunction("gradient", gradient, caller)
    check = _Check(*pair, point, seed)
    first = finding("calls", check.calls)
    rest = (
        (finding("dtype", check.dtype), finding("gradient", check.differences)) if first.ok else ()
    )
    return Report((first, *rest))


class _Check:
    def __init__(
        self, function: UserFunction, gradient: UserFunction, x: np.ndarray, seed: int
    ) -> None:
        self._function, self._gradient, self._x = function, gradient, x
        self._random = np.random.default_rng(seed)

    def calls(self) -> Claims:
        x, value = self._x, self._function(self._x)
        if value.size != 1 or np.any(value.imag) or not np.isfinite(value).all():
            raise Broken(f"function must return one finite real number, not {value!r:.60}")
        self._claimed = claimed = self._gradient(x)
        yield nowhere(
            f"gradient has shape {claimed.shape}, not {x.shape}", claimed.shape != x.shape
        )
        yield nowhere("gradient is not finite", ~np.isfinite(claimed))
        try:
            self._function(widened(x))
            self._point = widened(x)
        except Broken:
            self._point = x

    def dtype(self) -> Claims:
        got, wanted = self._claimed.dtype, self._x.dtype
        yield nowhere(f"gradient has dtype {got}, but x has {wanted}", got != wanted)

    def differences(self) -> Claims:
        claimed, epsilon = widened(self._claimed), Precision.of(self._x.dtype.name).epsilon
        sure = False
        for name, direction in self._directions():
            size = abs(claimed).max() * np.linalg.norm(direction)
            # The gradient is itself a rounded sum, and perhaps of terms that cancel.
            rounding = 256 * epsilon * size
            slope, doubt, bend = self._slope(direction, max(rounding / 8, 1e-10 * size))
            along = inner(claimed, direction).real
            sure |= doubt <= VAGUE * max(size, abs(slope), bend) or doubt < 1e-12
            what = (
                f"along {name} the gradient gives {along:.9g}, and central differences {slope:.9g}"
            )
            yield Comparison(
                what,
                along,
                slope,
                rounding + 8 * doubt + 16 * epsilon * bend,
            )
        yield nowhere(
            "the function is too rough or too noisy at x for differences to judge", not sure
        )

    def _directions(self) -> Iterator[tuple[str, np.ndarray]]:
        x, units = self._x, (1, 1j) if np.iscomplexobj(self._x) else (1,)
        order = np.concatenate(
            [[0, x.size - 1], self._random.permutation(x.size)[:MOST_COORDINATES]]
        )
        for index in dict.fromkeys(order.tolist()):
            impulse = (np.arange(x.size) == index).reshape(x.shape)
            place = list(map(int, np.unravel_index(index, x.shape)))
            yield from ((f"x{place}{'.imag' * (unit == 1j)}", unit * impulse) for unit in units)
        if x.size > MOST_COORDINATES:
            # No element of these is small, so a wrong element anywhere shows.
            for _ in range(MIXED_DIRECTIONS):
                yield (
                    "a random direction",
                    np.sum([u * signed_noise(self._random, x.shape) for u in units], 0),
                )
            if self._claimed.any():
                own = self._claimed if len(units) == 2 else self._claimed.real
                yield "itself", widened(own) / abs(own).max()

    def _slope(self, direction: np.ndarray, enough: float) -> tuple[float, float, float]:
        """The slope, its doubt, and how much it changes over a step as large as x.

        Steps shrink until neighbouring extrapolations agree. Long steps suffer from curvature and
        jumps, and short ones from rounding, so no one step suits every function.
        """
        point, scale = self._point, float(abs(self._x).mean()) or 1.0
        slopes: list[float] = []
        bends: list[float] = []
        best, middle = (np.inf, 0.0, 0.0), self._value(point)
        for step in STEPS * scale:
            values = np.array([self._value(point + sign * step * direction) for sign in (1, -1)])
            if values[0] == values[1] and any(slopes):
                break  # The step has vanished in rounding.
            slopes.append((values[0] - values[1]) / (2 * step))
            bends.append(abs(values.sum() - 2 * middle) / step**2 * scale)
            if len(slopes) >= 4:
                refined = [
                    (16 * b - a) / 15 for a, b in zip(slopes[-4:-1], slopes[-3:], strict=True)
                ]
                single = (values == values.astype(np.float32)).all() or point.real.itemsize == 4
                noise = (
                    np.finfo(np.float32 if single else float).eps * abs(values).max() / (4 * step)
                )
                doubt = abs(np.diff(refined)).max() + noise
                best = min(best, (doubt, refined[1], bends[-4])) if np.isfinite(doubt) else best
                if best[0] <= enough:
                    break
        return best[1], best[0], best[2]

    def _value(self, point: np.ndarray) -> float:
        """NaN outside the function's domain, which a long step may leave."""
        try:
            return float(self._function(np.asarray(point, self._point.dtype)).real.item())
        except Broken:
            return np.nan
