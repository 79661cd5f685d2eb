"""The interpolation methods, each as its support and its weights.

The formulas use only arithmetic and a `where` that the caller passes in, so the same lines serve
torch tensors and the CPU kernels' LLVM vectors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

Number: TypeAlias = Any
"""A float, a tensor, or a vector in code that is being compiled."""

Where = Callable[[Number, Number, Number], Number]
Pieces = tuple[tuple[float, ...], ...]

SNAP = 1e-9
"""The distance, in pixels, within which a position counts as on a tie or on a kink."""

QUARTER_TURN_ROUNDING = 2.0**-51
"""The relative error (2 to 4 ulps) within which a float64 angle counts as a quarter turn."""

SINGLE_ROUNDING = 2.0**-23
"""The relative error within which a float32 angle counts as a quarter turn."""

QUARTER_TURN_LIMIT = 2.0**-20
"""The widest gap to a quarter turn that counts as rounding, or every huge angle would be one."""


def polynomial(coefficients: tuple[float, ...], u: Number) -> Number:
    """Evaluate a polynomial at `u` by Horner's rule. The lowest power comes first."""
    if coefficients in ((0, 1), (1, -1)):  # On tensors, each operation is a pass over memory.
        return 1 - u if coefficients[0] else u
    total: Number = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * u + coefficient if coefficient else total * u
    return total


@dataclass(frozen=True)
class Method:
    """An interpolation method: an even, piecewise polynomial kernel whose weights sum to 1."""

    pieces: Pieces
    """The kernel's polynomials in `u`. Piece `k` is the weight at distance `k * step + u`."""
    rounds: bool = False
    """Whether a position moves to its nearest pixel first."""
    step: float = 1
    """The length of a piece: a pixel, or half of one."""

    @property
    def radius(self) -> int:
        return round(len(self.pieces) * self.step)

    @property
    def interpolates(self) -> bool:
        """Whether a sample on a pixel is that pixel."""
        return self.pieces[0][0] == 1

    @property
    def slopes(self) -> Pieces:
        """The derivative of each piece."""
        return tuple(tuple(n * c for n, c in enumerate(piece))[1:] for piece in self.pieces)

    @property
    def kinked(self) -> bool:
        """Whether the slope jumps at whole distances."""
        return self.slopes[0][0] != 0

    def taps(self, derivative: bool = False) -> range:
        """The pixels that a sample can read, counted from the floor of its position."""
        if self.rounds:
            return range(1)
        # On a kink, the mean of the one-sided slopes reaches one pixel further back.
        back = self.radius if derivative and self.kinked else self.radius - 1
        return range(-back, self.radius + 1)

    @property
    def readers(self) -> int:
        """The side of a square of outputs that holds all those that read one input pixel."""
        reach = 0.5 if self.rounds else self.radius
        return int(2 * reach * 2**0.5) + 1

    def tap_weight(self, tap: int, fraction: Number, where: Where) -> Number:
        """The weight of one of `taps()`, for a position `fraction` past a whole number."""
        return self._at_tap(self.pieces, tap, fraction, where)

    def tap_slope(self, tap: int, fraction: Number, where: Where) -> Number:
        """The derivative of `tap_weight` by the fraction."""
        slope = self._at_tap(self.slopes, tap, fraction, where)
        return slope if tap <= 0 else -slope

    def _at_tap(self, pieces: Pieces, tap: int, fraction: Number, where: Where) -> Number:
        first, count = round(abs(tap) / self.step), round(1 / self.step)
        if tap <= 0:
            return self._piecewise(pieces[first : first + count], fraction, where)
        nearing = tuple(_mirrored(pieces[first - 1 - k], self.step) for k in range(count))
        return self._piecewise(nearing, fraction, where)

    def _piecewise(self, pieces: Pieces, distance: Number, where: Where) -> Number:
        value = polynomial(pieces[0], distance)
        for k, piece in enumerate(pieces[1:], start=1):
            start = k * self.step
            value = where(distance < start, value, polynomial(piece, distance - start))
        return value

    def weight(self, distance: Number, where: Where) -> Number:
        """The weight at a distance in [0, radius]."""
        return self._piecewise(self.pieces, distance, where)

    def slope(self, offset: Number, where: Where) -> Number:
        """The weight's derivative by position, at `offset` = position - pixel, within the radius.

        On a kink it is the mean of the two one-sided derivatives.
        """
        distance = abs(offset)
        slope = self._piecewise(self.slopes, distance, where) + 0 * distance
        if self.kinked:
            slope = where(distance == self.radius, slope * 0.5, where(distance == 0, 0, slope))
        return where(offset < 0, -slope, slope)


def _mirrored(piece: tuple[float, ...], step: float) -> tuple[float, ...]:
    """The coefficients of u -> piece(step - u)."""
    terms = list(enumerate(piece))
    return tuple(
        (-1) ** k * sum(c * math.comb(n, k) * step ** (n - k) for n, c in terms[k:])
        for k, _ in terms
    )


def _b_spline(order: int) -> Method:
    """The B-spline of an order, as a sum of truncated powers, one for each knot.

    An even order has its knots between pixels.
    """
    step, half_width = (1 if order % 2 else 0.5), (order + 1) / 2
    gains = {half_width - k: (-1) ** k * math.comb(order + 1, k) for k in range(order + 1)}

    def coefficient(start: float, power: int) -> float:
        ahead = (g * (knot - start) ** (order - power) for knot, g in gains.items() if knot > start)
        return (-1) ** power * math.comb(order, power) * sum(ahead) / math.factorial(order)

    starts = (k * step for k in range(round(math.ceil(half_width) / step)))
    pieces = tuple(tuple(coefficient(start, n) for n in range(order + 1)) for start in starts)
    return Method(pieces, step=step)


TAPPED = {
    "nearest": Method(((1.0, -1.0),), rounds=True),
    "bilinear": Method(((1.0, -1.0),)),
    # Keys' cubic convolution with a = -1/2.
    "bicubic": Method(((1.0, 0.0, -2.5, 1.5), (0.0, -0.5, 1.0, -0.5))),
}
"""The methods that blend a few pixels, their *taps*, and need no prefilter."""
BASES = {f"_basis{order}": _b_spline(order) for order in range(2, 6)}
"""B-splines, which smooth. They are private: a spline is one of them after a prefilter."""

METHODS = TAPPED | BASES
"""The methods that a kernel can be compiled for."""

SPLINES = {name.replace("_basis", "spline"): name for name in BASES}
"""The basis that each spline method samples its coefficients with."""
FILTERS = "ramp", "shepp-logan", "cosine", "hamming", "hann", None
FILTERED = {f"_fbp {name}": name for name in FILTERS}
"""The private methods of `fbp`, whose adjoint filters each view and reads it at each pixel."""

METHOD_NAMES = (*TAPPED, "fft", *SPLINES)

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
CROPPED = "_cropped"
"""The private mode for SciPy's "constant": `reflect` between the outer pixels, `fill` beyond."""
