"""Trying one law on one backend, with the cases that suit both."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from rotadj.extend import Operation
from rotadj_harness._core.comparisons import Claims, Violation
from rotadj_harness._core.scope import Scope, Step
from rotadj_harness._core.search import Search, spread
from rotadj_harness._core.side_stream import NOT_ON_A_GPU
from rotadj_harness._core.trial import Trial
from rotadj_harness._rotation import diagnosis, inputs, oracle
from rotadj_harness._rotation.cases import TAPPED, Case
from rotadj_harness._rotation.law import LAWS, Law
from rotadj_harness._rotation.laws import algebra, compounds, conduct, derivatives, promises, scale
from rotadj_harness._rotation.subject import Subject

# Importing them adds their laws, in this order.
__all__ = ["LAWS", "algebra", "compounds", "conduct", "derivatives", "promises", "scale"]

LONGEST_SIDE = 72
LONGEST_FFT_SIDE = 70  # The reference's dense transforms grow with the cube of the side.
QUICK_CASES, QUICK_PIXELS = 2, 2**14
RESIZED_CASES, WHOLE_PIXELS = 4, 2**21


class RotationTrial(Trial[Case]):
    """The laws of rotation, applied to one backend."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self._backend = subject, subject.backend
        self.caller = subject.caller

    def steps(self, scope: Scope) -> list[Step]:
        laws = [law for law in LAWS.values() if law.name in (scope.laws or LAWS)]
        chosen = self._backend, scope.methods, scope.dtypes
        return [Step(law.name, *variant) for law in laws for variant in law.variants(*chosen)]

    def why_skipped(self, step: Step) -> str | None:
        if step.law == "streams" and not self.caller.device.startswith("cuda"):
            return NOT_ON_A_GPU
        return LAWS[step.law].why_skipped(self._backend)

    def search(
        self, step: Step, seed: int, scope: Scope, announce: Callable[[Case], None]
    ) -> Search[Case]:
        law, search = LAWS[step.law], Search(partial(self.claims, step.law), announce)
        seed, takes_shifts = (
            zlib.crc32(f"{seed} {' '.join(step)}".encode()),
            "shift" in self._backend.accepts,
        )
        self.subject.patience = scope.patience

        def fitted(case: Case) -> Case | None:
            case = case.but(
                method=step.method or "bilinear",
                dtype=step.dtype,
                precision=self._backend.precision,
            )
            case = case if takes_shifts else case.but(shifts=(), output_sides=None)
            return case if _suits(law, case) else None

        chosen = _within(scope, law, _inputs(self.subject, law, step.method))
        corners = enumerate([*chosen.corners, *(chosen.shifted if takes_shifts else ())])
        search.visit(
            filter(None, (fitted(case.but(seed=(seed + n) % 2**16)) for n, case in corners))
        )
        if chosen.others:
            search.draw(chosen.others(LONGEST_SIDE).map(fitted), chosen.examples, seed)
        return search

    def claims(self, law: str, case: Case) -> Claims:
        return LAWS[law].statement(self.subject, case)

    def call_once(self) -> None:
        method, dtype = min(self._backend.methods), min(self._backend.dtypes)
        case = diagnosis.PROBE.but(method=method, dtype=dtype)
        self.subject.apply(Operation.FORWARD, case.images(), case)

    def admits(self, case: Case) -> bool:
        is_declared = isinstance(case, Case) and case.precision == self._backend.precision
        return is_declared and ("shift" in self._backend.accepts or not case.is_shifted)

    def case_of(self, **keywords: Any) -> Case:
        return Case(**keywords, precision=self._backend.precision)

    def likely_cause(self, case: Case, violation: Violation, law: str) -> str | None:
        return diagnosis.likely_cause(self.subject, case, violation)


def _inputs(subject: Subject, law: Law, method: str) -> inputs.Inputs:
    """The cases of a law for one backend and method."""
    if method == "fft" and law.against_reference and not subject.built_in:
        blobs = inputs.BLOBS
        return blobs if law.name == "reference" else blobs._replace(corners=blobs.corners[:2])
    corners, wide = law.inputs.corners, len(law.inputs.corners) > 30
    # One fft serves all built-in backends, and their splines have the tiles of the other methods.
    if method not in TAPPED and wide and subject.built_in:
        return law.inputs._replace(corners=corners[::3])
    return law.inputs


def _within(scope: Scope, law: Law, chosen: inputs.Inputs) -> inputs.Inputs:
    """Narrow or widen a law's cases as --shape, --quick and --huge ask."""
    if scope.shapes and law.methods and not law.is_for_built_ins:
        shapes = [s for s in scope.shapes if (math.prod(s) > WHOLE_PIXELS) == (law.name == "large")]
        movable = [case for case in chosen.corners if case.data != "blob"]
        some = spread(movable, 1 if scope.quick or law.is_costly else RESIZED_CASES)
        stacks = [(math.prod(shape[:-2]), shape[-2], shape[-1]) for shape in shapes]
        return inputs.Inputs([case.resized(stack) for stack in stacks for case in some])
    if scope.quick:
        small = [case for case in chosen.corners if case.size <= QUICK_PIXELS]
        return inputs.Inputs(spread(small, QUICK_CASES), shifted=chosen.shifted[:1])
    return chosen._replace(corners=[*chosen.corners, *(chosen.huge if scope.huge else ())])


def _suits(law: Law, case: Case) -> bool:
    """Whether a law can judge a case, and at a bearable cost."""
    if not law.methods:
        return True
    longest = max(case.sides + case.output_shape[1:])
    if case.method == "fft" and case.data != "blob" and longest > LONGEST_FFT_SIDE:
        return not law.against_reference and longest < 300
    # Where the working precision cannot place a sample within a pixel, nothing can be judged.
    return law.promise or oracle.slack(case).max() < 0.25
