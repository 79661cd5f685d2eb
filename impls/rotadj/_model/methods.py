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

SNAP = 1e-9
"""A position this close to a tie or to a kink is on it."""

QUARTER_TURN_ROUNDING = 2.0**-51
"""An angle is a quarter turn if it is within this share of itself (2 to 4 ulps) of one."""

SINGLE_ROUNDING = 2.0**-23
"""The same share for an angle in float32."""

QUARTER_TURN_LIMIT = 2.0**-20
"""No wider gap counts as rounding, or every huge angle would be a quarter turn."""


def polynomial(coefficients: tuple[float, ...], u: Number) -> Number:
    """Horner's rule, lowest power first."""
    total: Number = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * u + coefficient if coefficient else total * u
    return total


@dataclass(frozen=True)
class Method:
    """An even kernel that is 1 at distance 0, and 0 at every other whole distance."""

    pieces: tuple[tuple[float, ...], ...]
    """Piece `k` is the weight at distance `k + u`, as a polynomial in `u`, for 0 <= u < 1."""

    rounds: bool = False
    """Whether a position moves to its nearest pixel first."""

    @property
    def radius(self) -> int:
        return len(self.pieces)

    @property
    def slopes(self) -> tuple[tuple[float, ...], ...]:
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

    def tap_weight(self, tap: int, fraction: Number) -> Number:
        """The weight of one of `taps()`, for a position `fraction` past a whole number."""
        if tap <= 0:
            return polynomial(self.pieces[-tap], fraction)
        return polynomial(_mirrored(self.pieces[tap - 1]), fraction)

    def tap_slope(self, tap: int, fraction: Number) -> Number:
        """The derivative of `tap_weight` by the fraction."""
        if tap <= 0:
            return polynomial(self.slopes[-tap], fraction)
        return -polynomial(_mirrored(self.slopes[tap - 1]), fraction)

    def weight(self, distance: Number, where: Where) -> Number:
        """The weight at a distance in [0, radius]."""
        return _piecewise(self.pieces, distance, where)

    def slope(self, offset: Number, where: Where) -> Number:
        """The weight's derivative by position, at `offset` = position - pixel, within the radius.

        On a kink it is the mean of the two one-sided derivatives.
        """
        distance = abs(offset)
        slope = _piecewise(self.slopes, distance, where) + 0 * distance
        if self.kinked:
            slope = where(distance == self.radius, slope * 0.5, where(distance == 0, 0, slope))
        return where(offset < 0, -slope, slope)


def _mirrored(piece: tuple[float, ...]) -> tuple[float, ...]:
    """The coefficients of u -> piece(1 - u)."""
    terms = list(enumerate(piece))
    return tuple((-1) ** k * sum(c * math.comb(n, k) for n, c in terms) for k, _ in terms)


def _piecewise(pieces: tuple[tuple[float, ...], ...], distance: Number, where: Where) -> Number:
    value = polynomial(pieces[0], distance)
    for k, piece in enumerate(pieces[1:], start=1):
        value = where(distance < k, value, polynomial(piece, distance - k))
    return value


METHODS = {
    "nearest": Method(((1.0, -1.0),), rounds=True),
    "bilinear": Method(((1.0, -1.0),)),
    # Keys' cubic convolution with a = -1/2.
    "bicubic": Method(((1.0, 0.0, -2.5, 1.5), (0.0, -0.5, 1.0, -0.5))),
}

METHOD_NAMES = (*METHODS, "fft")
