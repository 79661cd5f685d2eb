"""How much a time has changed between two runs, and how much of that is the machine's doing."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rotadj_harness._results.rows import COPY, BenchRow

LEAST_DOUBT = 0.06
"""The share by which a yardstick's time differs between processes, however tight its interval."""

JITTER_SECONDS = 2e-6
"""The part of any call's time that depends on where its code and arrays happen to lie."""

STEADY = 0.25
"""The doubt beyond which the yardsticks' joint shift counts only in part."""

ALIKE, UNLIKE = 10, 40
"""How many times as fast as a kernel the copy may be to count in full, and to count at all."""


class Shift(NamedTuple):
    """The logarithm of a ratio of times, and the half-width of its 95% interval."""

    size: float = 0.0
    doubt: float = 0.0


def shift_between(old: BenchRow, new: BenchRow) -> Shift | None:
    """How a row's time has changed between two runs, or None if either has no time.

    Noise only adds time, so a row's level is halfway from its median to its interval's low end. The
    median alone jumps about on a machine that flips between two speeds.
    """
    if not (old.median_s and new.median_s):
        return None
    times = np.array([[row.ci_low_s, row.median_s, row.ci_high_s] for row in (old, new)], float)
    low, median, high = np.log(times).T
    levels = (low + median) / 2
    if (old.is_uneven or new.is_uneven) and old.mean_s and new.mean_s and not new.is_yardstick:
        levels = np.log([old.mean_s, new.mean_s])
    return Shift(float(levels[1] - levels[0]), math.hypot(*(high - low) / 2))


def drift_of(kernel: BenchRow, yardsticks: Iterable[tuple[BenchRow, BenchRow]]) -> Shift:
    """The machine's drift: the weighted mean shift of the yardsticks of a kernel's case.

    Each counts as far as it is steady, and like the kernel.
    """
    total = moment = 0.0
    for old, new in yardsticks:
        if (shift := shift_between(old, new)) and old.median_s and kernel.median_s:
            doubt = math.hypot(shift.doubt, LEAST_DOUBT, JITTER_SECONDS / old.median_s)
            ratio = kernel.median_s / old.median_s if old.backend.lower() == COPY else 1
            weight = np.interp(math.log(ratio), np.log([ALIKE, UNLIKE]), [1, 0]) / doubt**2
            total, moment = total + weight, moment + weight * shift.size
    enough = max(total, STEADY**-2)
    return Shift(moment / enough, math.sqrt(total) / enough)
