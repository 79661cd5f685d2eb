"""Taking timing samples in turns, deciding when to stop, and estimating the median."""

import math
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from time import monotonic
from typing import NamedTuple, TypeVar

from rotadj_harness._timing.clocks import Timing

Name = TypeVar("Name", bound=Hashable)
Sampler = Callable[[], Timing | None]

FEWEST_ROUNDS = 6  # The range of six samples is the first that holds the median 95% of the time.
MOST_ROUNDS = 60
TIGHT = 0.02
"""Sampling may stop once the interval is within this share of the median on each side."""


class Burst(NamedTuple):
    """Calls in a row, whose median is one sample."""

    calls: list[Timing]
    span: float
    """The seconds that the whole burst took, checks included, by the contender's own clock."""

    @property
    def sample(self) -> Timing:
        # The first call follows another contender's turn, so it is not warm.
        return Timing.median(self.calls[1:] or self.calls)


class Estimate(NamedTuple):
    """A median with its 95% confidence interval."""

    median: float
    low: float
    high: float


def estimate(samples: Sequence[float]) -> Estimate:
    """The median, and its 95% interval from order statistics, which assumes no distribution."""
    ordered, count, dropped = sorted(samples), len(samples), 0
    while sum(math.comb(count, k) for k in range(dropped + 2)) <= 0.025 * 2**count:
        dropped += 1
    return Estimate(statistics.median(ordered), ordered[dropped], ordered[-1 - dropped])


def interleave(contenders: Mapping[Name, Sampler], budget: float) -> dict[Name, list[Timing]]:
    """Sample each contender in turn, round after round, so that drift hits all alike.

    A contender that returns None drops out. `budget` is the seconds for the rounds after
    `FEWEST_ROUNDS`, and a contender whose calls are too slow for it sits those out.
    """
    samples: dict[Name, list[Timing]] = {name: [] for name in contenders}
    playing, deadline = list(contenders), math.inf
    for round_ in range(MOST_ROUNDS):
        if round_ == FEWEST_ROUNDS:
            deadline = monotonic() + budget
            playing = [name for name in playing if samples[name][-1].wall < budget / 64]
        if round_ >= FEWEST_ROUNDS:
            estimates = (estimate([timing.seconds for timing in samples[name]]) for name in playing)
            are_tight = (high - low <= 2 * TIGHT * median for median, low, high in estimates)
            if monotonic() >= deadline or all(are_tight):
                break
        for name in list(playing):
            if timing := contenders[name]():
                samples[name].append(timing)
            else:
                playing.remove(name)
        playing = playing[1:] + playing[:1]
    return samples
