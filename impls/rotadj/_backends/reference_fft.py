"""The `fft` method for the reference backend, with dense DFT matrices."""

from functools import lru_cache

import numpy as np

from rotadj._backends.fourier import sheared_width
from rotadj._backends.reference_turn import Turn
from rotadj._backends.shears import MARGIN, transform_length
from rotadj._model.methods import SNAP

QUARTER = np.array([[0.0, 1.0], [-1.0, 0.0]])


def apply(images: np.ndarray, turn: Turn, transposed: bool) -> np.ndarray:
    """Rotate real `(B, H, W)`, or differentiate, or apply the transpose of either."""
    inputs, (height, width) = turn.input_sides, turn.output_sides
    cos, sin = turn.matrix[0]
    turns = (1 if sin > 0 else 3) if abs(sin) > abs(cos) + SNAP else (0 if cos > 0 else 2)
    undo = np.linalg.matrix_power(QUARTER.T, turns)
    rows, columns = inputs[::-1] if turns % 2 else inputs
    input_middle, middle = ((np.array(sides) - 1) / 2 for sides in (inputs, turn.output_sides))
    side, wide = max(inputs), sheared_width(height, width)

    # What is left after the quarter turns, about the middle, and its derivative.
    (cos, sin), (dcos, dsin) = (undo @ turn.matrix)[0], (undo @ turn.matrix_rate)[0]
    down, across = undo @ (turn.matrix @ middle + turn.shift - input_middle)
    ddown, dacross = undo @ (turn.matrix_rate @ middle + turn.shift_rate)
    slant = -sin / (1 + cos)
    dslant = (sin * dcos - dsin * (1 + cos)) / (1 + cos) ** 2
    first, second, third = (np.arange(n) - (n - 1) / 2 for n in (rows, wide, height))
    offsets = slant * (first - down) + across, sin * second + down, slant * third
    rates = dslant * (first - down) - slant * ddown + dacross, dsin * second + ddown, dslant * third
    lengths = (columns, side, wide), (rows, side, height), (wide, wide, width)
    shears = list(map(_Shear, offsets, rates, lengths))

    def chain(differentiated: int | None) -> np.ndarray:
        lines = images if transposed else np.rot90(images, turns, (1, 2))
        for k in (2, 1, 0) if transposed else (0, 1, 2):
            lines = shears[k].apply(lines, k == differentiated, transposed).swapaxes(1, 2)
        lines = lines.swapaxes(1, 2)
        return np.rot90(lines, -turns, (1, 2)) if transposed else lines

    return chain(0) + chain(1) + chain(2) if turn.is_derivative else chain(None)


class _Shear:
    """A shear as dense matrices, with offsets between the middles of a line and of its result.

    Each line is multiplied by `inverse DFT @ diagonal @ DFT`, cut to the samples in and out.
    """

    def __init__(self, offsets: np.ndarray, rates: np.ndarray, lengths: tuple[int, ...]) -> None:
        before, padded, after = lengths
        length = transform_length(padded, after)
        self.into, self.back = _dft(before, length), _dft(after, length)
        omega = 2j * np.pi * np.arange(length // 2 + 1) / length
        offsets, rates = offsets[:, None] + (before - after) / 2, rates[:, None]
        ahead = np.clip((offsets - (padded - 1)) / MARGIN, 0, 1)
        behind = np.clip((-offsets - (after - 1)) / MARGIN, 0, 1)
        gain = (1 + 2 * (ahead + behind)) * (1 - ahead - behind) ** 2
        slope = 6 * (behind * (1 - behind) - ahead * (1 - ahead)) / MARGIN
        # Each positive frequency stands for its negative twin too.
        phase = np.exp(omega * offsets) * np.where(omega == 0, 1, 2) / length
        self.diagonals = gain * phase, np.nan_to_num(rates) * (slope + gain * omega) * phase

    def apply(self, lines: np.ndarray, differentiated: bool, transposed: bool) -> np.ndarray:
        first, last = self.into, self.back.conj()
        first, last = (last, first) if transposed else (first, last)
        return (((lines @ first) * self.diagonals[differentiated]) @ last.T).real


@lru_cache(6)
def _dft(samples: int, length: int) -> np.ndarray:
    turns = np.outer(np.arange(samples), np.arange(length // 2 + 1)) % length
    return np.exp(-2j * np.pi * turns / length)
