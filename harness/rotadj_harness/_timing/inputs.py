"""An input that is new at every call, in the same memory."""

import math

import numpy as np

from rotadj.extend import ArrayKind

GRAIN = 0.25
"""How far each element's own factor may be from 1."""

LARGEST_FACTOR = 2 * (1 + GRAIN)
OFFSETS = 2**18


class ChangingInput:
    """A timed call's input, whose values change between calls while its address stays.

    The values are only multiplied, so zeros stay zeros and the picture stays recognisable.
    """

    def __init__(self, values: np.ndarray, kind: ArrayKind, device: str) -> None:
        self.array = kind.adopt(np.array(values), device)
        self._random = np.random.default_rng()
        self._plane = values.shape[-2:]
        grain = self._random.uniform(1 - GRAIN, 1 + GRAIN, math.prod(self._plane) + OFFSETS)
        self._is_whole = values.dtype.kind == "u"
        parts = values, grain.astype("float32" if self._is_whole else values.real.dtype)
        if device == "cpu":  # NumPy does the work, so that torch's threads stay asleep.
            self._xp, self._target, (self._base, self._grain) = np, kind.to_numpy(self.array), parts
        else:
            self._xp, self._target = kind.xp, self.array
            self._base, self._grain = (kind.adopt(np.array(each), device) for each in parts)

    def rescale(self) -> float:
        """Make the input a multiple of the original values, and return the factor."""
        factor = 1 if self._is_whole else self._factor()
        self._xp.multiply(self._base, factor, out=self._target)
        return factor

    def scramble(self) -> None:
        """Give the input values that are no multiple, and no mixture, of any that it has held."""
        start = int(self._random.integers(OFFSETS))
        grain = self._grain[start : start + math.prod(self._plane)].reshape(self._plane)
        if self._is_whole:
            self._target[...] = self._base * (grain / (1 + GRAIN))
            return
        self._xp.multiply(self._base, grain, out=self._target)
        self._xp.multiply(self._target, self._factor(), out=self._target)

    def _factor(self) -> float:
        return float(self._random.choice((-1, 1)) * self._random.uniform(0.5, 2))
