"""Trying one law on one backend: the corners, then Hypothesis's examples, then shrinking."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import hypothesis
import numpy as np

from rotadj_harness._laws import algebra, conduct, derivatives, inputs, oracle, promises
from rotadj_harness._laws.cases import Case
from rotadj_harness._laws.law import LAWS, Law
from rotadj_harness._laws.subject import BackendError, Subject
from rotadj_harness._laws.verdicts import Measure, Violation, require
from rotadj_harness._virtual_gpu.errors import NotEmulatedError

__all__ = ["LAWS", "algebra", "conduct", "derivatives", "promises"]  # Importing them adds laws.

LONGEST_SIDE = 72
LONGEST_FFT_SIDE = 70  # The reference's dense transforms grow with the cube of the side.
QUICK_CASES, QUICK_PIXELS = 2, 2**14
SHRINK_STEPS, SHRINK_PIXELS = 80, 2**20


@dataclass
class Outcome:
    examples: int = 0
    worst: Measure = Measure()  # noqa: RUF009 - immutable
    skipped: str | None = None
    case: Case | None = None
    """The smallest case found that fails, with `problem`."""
    problem: Violation | BackendError | None = None


def try_law(
    subject: Subject,
    law: Law,
    method: str,
    dtype: str,
    seed: int,
    announce: Callable[[Case], None] = lambda _: None,
    quick: bool = False,
) -> Outcome:
    outcome = Outcome(skipped=law.why_skipped(subject.backend))
    if outcome.skipped:
        return outcome
    seed = zlib.crc32(f"{seed} {law.name} {method} {dtype}".encode())

    def holds(case: Case) -> bool:
        announce(case)
        try:
            worst = judge(subject, law, case)
        except (algebra.TooSlow, NotEmulatedError) as reason:
            outcome.skipped = str(reason)
        except (Violation, BackendError) as problem:
            if outcome.problem is None or type(problem) is type(outcome.problem):
                outcome.case, outcome.problem = case, problem
                return False
        else:
            outcome.worst = max(outcome.worst, worst)
        return True

    def example(case: Case) -> None:
        case = case.but(method=method or "bilinear", dtype=dtype)
        if outcome.problem is None and _suits(subject, law, case):
            outcome.examples += 1
            holds(case)

    chosen = _inputs(subject, law, method)
    chosen = _a_few(chosen) if quick else chosen
    for n, corner in enumerate(chosen.corners):
        example(corner.but(seed=(seed + n) % 2**16))
    if chosen.others and outcome.problem is None:
        drawn = hypothesis.given(chosen.others(LONGEST_SIDE))(example)
        hypothesis.seed(seed)(_settings(chosen.examples)(drawn))()
    if outcome.case and outcome.case.data != "blob":
        _shrink(outcome.case, holds)
    if not outcome.examples:
        outcome.skipped = "none of its cases suits this run"
    return outcome


def judge(subject: Subject, law: Law, case: Case) -> Measure:
    """Raises `Violation` or `BackendError` unless the law holds on this case."""
    with np.errstate(all="ignore"):
        return max(map(require, law.statement(subject, case)), default=Measure())


def _settings(examples: int) -> hypothesis.settings:
    # Shrinking is done here instead: Hypothesis does not shrink the corners, which are given.
    return hypothesis.settings(
        max_examples=examples + 1,  # Its first example is always the simplest one.
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def _inputs(subject: Subject, law: Law, method: str) -> inputs.Inputs:
    if method == "fft" and law.against_reference and not subject.built_in:
        return inputs.BLOBS if law.name == "reference" else inputs.Inputs(inputs.BLOBS.corners[:2])
    corners, wide = law.inputs.corners, len(law.inputs.corners) > 30
    if method == "fft" and wide and subject.built_in:  # They all share one fft, which has no tiles.
        return law.inputs._replace(corners=corners[::3])
    return law.inputs


def _a_few(chosen: inputs.Inputs) -> inputs.Inputs:
    """The largest small corner, and others evenly spread below it."""
    small = [case for case in chosen.corners if case.size <= QUICK_PIXELS]
    return inputs.Inputs(small[:: -max(len(small) // QUICK_CASES, 1)][:QUICK_CASES][::-1])


def _suits(subject: Subject, law: Law, case: Case) -> bool:
    if not law.methods:
        return True
    if case.method == "fft" and case.data != "blob" and max(case.sides) > LONGEST_FFT_SIDE:
        return not law.against_reference and max(case.sides) < 300
    # Where the working precision cannot place a sample within a pixel, nothing can be judged.
    return law.promise or oracle.slack(case).max() < 0.25


def _shrink(case: Case, holds: Callable[[Case], bool]) -> None:
    steps, pixels = SHRINK_STEPS, SHRINK_PIXELS
    candidates = _simpler(case)
    while steps > 0 and pixels > 0 and (candidate := next(candidates, None)):
        if candidate != case:
            steps, pixels = steps - 1, pixels - candidate.size
            if not holds(candidate):
                case, candidates = candidate, _simpler(candidate)


def _simpler(case: Case) -> Iterator[Case]:
    count, height, width = case.shape
    if len(case.poses) > 1:
        yield from (case.but(shape=(1, height, width), poses=(pose,)) for pose in case.poses[:9])
    for fewer in (count // 2, count - 1):
        if fewer > 0:
            yield case.but(shape=(fewer, height, width), poses=case.poses[:fewer])
    halves, less = ((height + 1) // 2, (width + 1) // 2), (max(height - 1, 1), max(width - 1, 1))
    for rows, columns in (halves, less):
        for sides in ((rows, width), (height, columns)):
            # Whole steps keep a centre's fraction, on which ties and kinks depend.
            down, across = (height - sides[0]) // 2, (width - sides[1]) // 2
            moved = tuple((a, row - down, column - across) for a, row, column in case.poses)
            yield case.but(shape=(count, *sides), poses=moved)
