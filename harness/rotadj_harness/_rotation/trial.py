"""Trying one law on one backend, with the cases that suit both."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial

from rotadj_harness._core.comparisons import Measure, require_all
from rotadj_harness._core.scope import EVERYTHING, Scope
from rotadj_harness._core.search import Search
from rotadj_harness._rotation import inputs, oracle
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.law import LAWS, Law
from rotadj_harness._rotation.laws import algebra, conduct, derivatives, promises, scale
from rotadj_harness._rotation.subject import Subject

# Importing them adds their laws, in this order.
__all__ = ["LAWS", "algebra", "conduct", "derivatives", "promises", "scale"]

LONGEST_SIDE = 72
LONGEST_FFT_SIDE = 70  # The reference's dense transforms grow with the cube of the side.
QUICK_CASES, QUICK_PIXELS = 2, 2**14
RESIZED_CASES, WHOLE_PIXELS = 4, 2**21


def try_law(
    subject: Subject,
    law: Law,
    method: str,
    dtype: str,
    seed: int,
    announce: Callable[[Case], None] = lambda _: None,
    scope: Scope = EVERYTHING,
) -> Search[Case]:
    search = Search(partial(law.statement, subject), announce)
    if reason := law.why_skipped(subject.backend):
        search.skipped = reason
        return search
    seed = zlib.crc32(f"{seed} {law.name} {method} {dtype}".encode())
    takes_shifts = "shift" in subject.backend.accepts

    def fitted(case: Case) -> Case | None:
        case = case.but(method=method or "bilinear", dtype=dtype)
        case = case if takes_shifts else case.but(shifts=(), output_sides=None)
        return case if _suits(law, case) else None

    chosen = _within(scope, law, _inputs(subject, law, method))
    corners = enumerate([*chosen.corners, *(chosen.shifted if takes_shifts else ())])
    search.visit(filter(None, (fitted(case.but(seed=(seed + n) % 2**16)) for n, case in corners)))
    if chosen.others:
        search.draw(chosen.others(LONGEST_SIDE).map(fitted), chosen.examples, seed)
    search.narrow_down()
    if not search.examples:
        search.skipped = "none of its cases suits this run"
    return search


def judge(subject: Subject, law: Law, case: Case) -> Measure:
    """Raises `Violation` or `CallError` unless the law holds on this case."""
    return require_all(law.statement(subject, case))


def _inputs(subject: Subject, law: Law, method: str) -> inputs.Inputs:
    if method == "fft" and law.against_reference and not subject.built_in:
        blobs = inputs.BLOBS
        return blobs if law.name == "reference" else blobs._replace(corners=blobs.corners[:2])
    corners, wide = law.inputs.corners, len(law.inputs.corners) > 30
    if method == "fft" and wide and subject.built_in:  # They all share one fft, which has no tiles.
        return law.inputs._replace(corners=corners[::3])
    return law.inputs


def _within(scope: Scope, law: Law, chosen: inputs.Inputs) -> inputs.Inputs:
    if scope.shapes and law.methods:
        shapes = [s for s in scope.shapes if (math.prod(s) > WHOLE_PIXELS) == (law.name == "large")]
        movable = [case for case in chosen.corners if case.data != "blob"]
        some = _spread(movable, 1 if scope.quick or law.is_costly else RESIZED_CASES)
        stacks = [(math.prod(shape[:-2]), shape[-2], shape[-1]) for shape in shapes]
        return inputs.Inputs([case.resized(stack) for stack in stacks for case in some])
    if scope.quick:
        small = [case for case in chosen.corners if case.size <= QUICK_PIXELS]
        return inputs.Inputs(_spread(small, QUICK_CASES), shifted=chosen.shifted[:1])
    return chosen._replace(corners=[*chosen.corners, *(chosen.huge if scope.huge else ())])


def _spread(cases: Sequence[Case], count: int) -> Sequence[Case]:
    """Evenly spaced ones, up to the last."""
    return cases[:: -max(len(cases) // count, 1)][:count][::-1]


def _suits(law: Law, case: Case) -> bool:
    if not law.methods:
        return True
    longest = max(case.sides + case.output_shape[1:])
    if case.method == "fft" and case.data != "blob" and longest > LONGEST_FFT_SIDE:
        return not law.against_reference and longest < 300
    # Where the working precision cannot place a sample within a pixel, nothing can be judged.
    return law.promise or oracle.slack(case).max() < 0.25
