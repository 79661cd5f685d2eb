"""`check_gradient`: is one function the gradient of another?"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from rotadj.extend import kind_of
from rotadj_harness._core.comparisons import Claims, Comparison, inner, nowhere, widened
from rotadj_harness._core.guards import Caller
from rotadj_harness._core.noise import signed_noise
from rotadj_harness._core.precision import Precision
from rotadj_harness._kernels import for_jax
from rotadj_harness._kernels.arrays import FLOATS, Value
from rotadj_harness._kernels.differences import Differences
from rotadj_harness._kernels.report import Broken, Function, Report, UserFunction, finding

MOST_COORDINATES, MIXED_DIRECTIONS = 48, 6
VAGUE = 0.05
"""Differences prove nothing if their doubt is over this share of the gradient's size."""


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
    kind, is_jax = kind_of(x), for_jax.is_jax_array(x)
    point = for_jax.fetched("x", x) if is_jax else Value.fetched("x", x)
    if not point.is_float:
        raise TypeError(f"x must have one of the dtypes {FLOATS}, not {point.dtype}")
    if not point.numbers.size or not np.isfinite(point.numbers).all():
        raise ValueError("x must be finite and not empty")
    caller = Caller(kind, kind.device(x))
    of_value, of_gradient = (
        (for_jax.JaxFunction, for_jax.JaxGradient) if is_jax else (UserFunction, UserFunction)
    )
    pair = of_value("function", function, caller), of_gradient("gradient", gradient, caller)
    check = _Check(*pair, point, seed, Precision.of(point.dtype, precision))
    first = finding("calls", check.calls)
    rest = (
        (finding("dtype", check.dtype), finding("gradient", check.differences)) if first.ok else ()
    )
    return Report((first, *rest))


class _Check:
    """The laws of `check_gradient` at one point. `calls` must run first."""

    def __init__(
        self,
        function: UserFunction,
        gradient: UserFunction,
        x: Value,
        seed: int,
        precision: Precision,
    ) -> None:
        self._function, self._gradient, self._precision = function, gradient, precision
        self._given, self._x, self._random = x, widened(x.numbers), np.random.default_rng(seed)

    def calls(self) -> Claims:
        _, x, dtype = self._given
        value = self._function(x, dtype).numbers
        if value.size != 1 or np.any(value.imag) or not np.isfinite(value).all():
            raise Broken(f"function must return one finite real number, not {value!r:.60}")
        _, claimed, self._claimed_dtype = self._gradient(x, dtype)
        self._claimed = widened(claimed)
        yield nowhere(
            f"gradient has shape {claimed.shape}, not {x.shape}", claimed.shape != x.shape
        )
        yield nowhere("gradient is not finite", ~np.isfinite(claimed))

    def dtype(self) -> Claims:
        got, wanted = self._claimed_dtype, self._given.dtype
        yield nowhere(f"gradient has dtype {got}, but x has {wanted}", got != wanted)

    def differences(self) -> Claims:
        claimed, precision, sure = self._claimed, self._precision, False
        differences = Differences(self._function, self._given, self._random)
        scales = np.where(self._x == 0, abs(self._x).mean() or 1.0, abs(self._x))
        for name, direction in self._directions():
            # The gradient is a rounded sum, perhaps of terms that cancel. They are no larger than
            # its largest element, whether x is measured in one unit or each element in its own.
            size = min(
                abs(claimed).max() * np.linalg.norm(direction),
                abs(claimed * scales).max() * np.linalg.norm(direction / scales),
            )
            rounding = precision.roundings(256 * size, 2 * size)
            slope, doubt, bend = differences.slope(direction, max(rounding / 8, 1e-10 * size))
            along = inner(claimed, direction).real
            sure |= doubt <= VAGUE * max(size, abs(slope), bend) or doubt < 1e-12
            what = (
                f"along {name} the gradient gives {along:.9g}, and central differences {slope:.9g}"
            )
            yield Comparison(
                what, along, slope, rounding + 8 * doubt + precision.roundings(16 * bend, 2 * bend)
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
