"""What a client tells the general laws: a function under test, its inputs, and its bounds."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np

from rotadj_harness._core.comparisons import Bound, Comparison
from rotadj_harness._core.guards import Caller
from rotadj_harness._core.precision import Precision

Input = TypeVar("Input")


class Problem(ABC, Generic[Input]):
    """One function under test, on inputs of one shape and dtype, with its reference and bounds."""

    name: str
    caller: Caller
    trials: int = 1
    """How many inputs a law draws."""

    @abstractmethod
    def __call__(self, x: Input) -> np.ndarray:
        """The function's result, from a guarded call."""

    @abstractmethod
    def draw(self, number: int) -> Input:
        """A random input. The same number gives the same input."""

    @abstractmethod
    def against_reference(self, x: Input, got: np.ndarray) -> Comparison:
        """The claim that `got` is the right result for `x`."""

    @abstractmethod
    def size(self, x: Input) -> Bound:
        """The magnitude of an input, as `alike` takes it."""

    @abstractmethod
    def alike(self, what: str, got: np.ndarray, expected: np.ndarray, size: Bound) -> Comparison:
        """The claim that two results of inputs of this size differ by rounding alone."""


class Linear(Problem[np.ndarray]):
    """A linear function of one array."""

    precision: Precision
    weights: tuple[complex, float]
    """Two factors for a linear combination. The first is complex if the function must allow it."""


class AdjointPair(ABC):
    """Two linear functions, of which each should be the other's adjoint."""

    forward: Linear
    adjoint: Linear
    is_real: bool = False
    """Whether the inner product is `Re <a, b>`, as a map between real and complex arrays needs."""

    @abstractmethod
    def product_bound(self, x: np.ndarray, y: np.ndarray) -> float:
        """How far rounding can part `<A x, y>` from `<x, A^H y>`."""

    @abstractmethod
    def matrices(self) -> tuple[np.ndarray, np.ndarray, Bound] | None:
        """Each side's results for impulses, as rows, and a bound on an entry. None if too large."""

    def locate(self, x: np.ndarray, y: np.ndarray) -> str:
        """Words that lead to the fault behind a failed dot test, if there is a way to find it."""
        return ""
