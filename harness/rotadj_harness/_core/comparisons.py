"""The claims that a law yields, each an error against a bound, and how they are judged."""

from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

Bound: TypeAlias = float | np.ndarray

LEFT_OUT = "left out"


class Comparison(NamedTuple):
    """The claim that `got` is within `bound` of `expected`, element by element."""

    what: str
    got: complex | np.ndarray
    expected: complex | np.ndarray
    bound: Bound

    @np.errstate(all="ignore")
    def excess(self, error: np.ndarray | None = None) -> np.ndarray:
        """Each element's error over its bound. The claim is false above 1, and for a NaN."""
        error = self.error() if error is None else error
        return np.where(error == 0, 0, np.fmin(error / self.bound, np.inf))

    def worst(self) -> "Measure":
        """The error and the bound at the element whose `excess` is largest."""
        excess = self.excess(error := self.error())
        if not excess.size:
            return Measure()
        at = np.unravel_index(excess.argmax(), excess.shape)
        bound = np.broadcast_to(self.bound, excess.shape)[at]
        return Measure(float(excess[at]), float(error[at]), float(bound))

    def located(self) -> str:
        """The claim's description, with the index of its worst element."""
        excess = self.excess()
        place = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        return f"{self.what} at {place}" if excess.size > 1 else self.what

    def error(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            error = np.atleast_1d(abs(widened(self.got) - widened(self.expected)))
        # Equal infinities have no difference.
        return np.where(self.got == self.expected, 0, error) if np.isnan(error).any() else error


Claims: TypeAlias = Generator[Comparison, None, None]


class Measure(NamedTuple):
    """An error beside its bound, where it came closest to it or went furthest past it."""

    excess: float = 0.0
    error: float = 0.0
    bound: float = 0.0


class Violation(Exception):
    """A law's claim is false. `comparison` is that claim."""

    configuration: int | None = 0
    """The number of the autotuned configuration that has made it so."""

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(comparison.what)
        self.comparison = comparison


class LeftOut(Exception):
    """A case cannot be tried here, for lack of time or memory. The run must say so."""

    def __str__(self) -> str:
        return f"{LEFT_OUT} {self.args[0]}"


class NoAnswer(Exception):
    """The reference has no result for a case that the dtype holds, so the case does not count."""


def require(comparison: Comparison) -> Measure:
    """Raise `Violation` if a claim is false, and otherwise return its worst element."""
    measure = comparison.worst()
    if measure.excess > 1:
        raise Violation(comparison)
    return measure


def require_all(claims: Claims) -> Measure:
    """Raise `Violation` at the first false claim, or return the worst element of them all."""
    # A law that is left open would keep its conditions in force for the laws after it.
    with np.errstate(all="ignore"), closing(claims):
        return max(map(require, claims), default=Measure())


def same_bits(what: str, got: np.ndarray, expected: np.ndarray) -> Comparison:
    """The claim that two arrays are equal bit for bit, except that any NaN equals any other.

    The error is 1 at each element that differs.
    """
    got, expected = (np.stack([np.real(array), np.imag(array)]) for array in (got, expected))
    equal = (got == expected) & (np.signbit(got) == np.signbit(expected))
    return nowhere(what, ~(equal | (np.isnan(got) & np.isnan(expected))).all(0))


def nowhere(what: str, wrong: ArrayLike) -> Comparison:
    """The claim that `wrong` is false everywhere. `what` describes the failure."""
    return Comparison(what, np.asarray(wrong, float), 0.0, 0.0)


def widened(values: ArrayLike) -> np.ndarray:
    """The values in double precision."""
    return np.asarray(values, complex if np.iscomplexobj(values) else float)


def inner(a: ArrayLike, b: ArrayLike) -> complex:
    """`<a, b>`, summed pairwise in double precision."""
    return complex(np.sum(widened(a).conj() * widened(b)))
