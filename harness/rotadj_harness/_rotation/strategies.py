"""The cases that Hypothesis draws. Importing it is slow, so only a law that draws imports this."""

import tempfile
from pathlib import Path

import hypothesis
import numpy as np
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from rotadj.extend import SNAP
from rotadj_harness._core.workers import is_a_worker
from rotadj_harness._rotation import oracle
from rotadj_harness._rotation.cases import ANGLES, PI, QUARTER_TURNS, Case, centers

SIDES, SEEDS = st.integers(1, 72), st.integers(0, 2**16)


def drawn(name: str, count: int, seed: int) -> list[Case]:
    """Cases from one of `STRATEGIES`. The search shrinks them itself, as it does the corners."""
    if is_a_worker():  # Or Hypothesis would leave its files in the user's folder.
        home = Path(tempfile.gettempdir(), "rotadj-hypothesis")
        hypothesis.configuration.set_hypothesis_home_dir(home)
    plain: dict = {"database": None, "deadline": None, "derandomize": False}
    plain |= {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
    settings = hypothesis.settings(max_examples=count + 1, **plain)  # The first is the simplest.
    found, given = list[Case](), hypothesis.given(STRATEGIES[name])
    hypothesis.seed(seed)(settings(given(lambda case: found.append(case))))()
    return found


@st.composite
def _any(draw: st.DrawFn) -> Case:
    side = st.integers(1, 12) | SIDES
    height, width, count = draw(side), draw(side), draw(st.integers(1, 3))
    angle = st.floats(-7, 7) | st.sampled_from(ANGLES) | st.floats(-100, 100)
    anywhere = st.tuples(st.floats(-2, height + 1), st.floats(-2, width + 1))
    center = st.sampled_from(centers(height, width)) | anywhere
    poses = tuple((draw(angle), *draw(center)) for _ in range(draw(st.sampled_from([count, 1]))))
    data = draw(st.sampled_from(["noise", "impulses", "smooth"]))
    case = Case((count, height, width), poses, data, draw(SEEDS))
    if not draw(st.booleans()):
        return case
    sides = draw(st.none() | st.tuples(side, side))
    offsets = np.subtract(sides or case.sides, case.sides) / 2
    steps = st.floats(-8, 8) | st.integers(-8, 8).map(lambda n: n / 2)
    shifts = tuple(tuple(offset + draw(steps) for offset in offsets.tolist()) for _ in poses)
    return case.but(shifts=shifts, output_sides=sides)


@st.composite
def _on_grid(draw: st.DrawFn) -> Case:
    height, width, half = draw(SIDES), draw(SIDES), draw(st.sampled_from([0.0, 0.5]))
    row, column = draw(st.integers(-1, height)), draw(st.integers(-1, width))
    pose = draw(st.sampled_from(QUARTER_TURNS)), row + half, column + half
    case, shift = Case((1, height, width), (pose,), seed=draw(SEEDS)), st.integers(-9, 9).map(float)
    if not draw(st.booleans()):
        return case
    return case.but(shifts=((draw(shift), draw(shift)),), output_sides=(draw(SIDES), draw(SIDES)))


def has_clear_taps(case: Case) -> bool:
    """Whether each position is exact or off the pixels, so that rounding decides no tap."""
    for pose, shift in zip(np.array(case.poses), case.all_shifts, strict=True):
        at, turns = oracle.positions(pose, shift, case), pose[0] / (PI / 2)
        exact = turns.is_integer() and not np.fmod([*pose[1:], *shift], 0.25).any()
        if not exact and abs(at - np.rint(at)).min() <= SNAP:
            return False
    return True


STRATEGIES = {"any": _any(), "clear": _any().filter(has_clear_taps), "on grid": _on_grid()}
