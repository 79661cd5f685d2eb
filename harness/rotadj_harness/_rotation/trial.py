"""Trying one law on one backend, with the cases that suit both."""

from collections.abc import Generator
from typing import Any

from rotadj.extend import Operation
from rotadj_harness._core.comparisons import Claims, Violation
from rotadj_harness._core.trial import Scope, Step, Trial
from rotadj_harness._rotation import diagnosis
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.law import LAWS
from rotadj_harness._rotation.laws import algebra, compounds, conduct, derivatives, promises, scale
from rotadj_harness._rotation.problems import GuardedBackend

# Importing them adds their laws, in this order.
__all__ = ["LAWS", "algebra", "compounds", "conduct", "derivatives", "promises", "scale"]


class RotationTrial(GuardedBackend, Trial[Case]):
    """The laws of rotation, applied to one backend."""

    laws = LAWS

    def cases(self, step: Step, seed: int, scope: Scope) -> Generator[Case, None, None]:
        self.patience = scope.patience
        yield from LAWS[step.law].cases(self, step, seed, scope)

    def claims(self, law: str, case: Case) -> Claims:
        return LAWS[law].statement(self, case)

    def call_once(self) -> None:
        method, dtype = min(self.backend.methods), min(self.backend.dtypes)
        case = diagnosis.PROBE.but(method=method, dtype=dtype)
        self.apply(Operation.FORWARD, case.images(), case)

    def admits(self, case: Case) -> bool:
        is_declared = isinstance(case, Case) and case.precision == self.backend.precision
        return is_declared and ("shift" in self.backend.accepts or not case.is_shifted)

    def case_of(self, **keywords: Any) -> Case:
        return Case(**keywords, precision=self.backend.precision)

    def cause(self, law: str, case: Case, violation: Violation) -> str | None:
        return diagnosis.likely_cause(self, case, violation)

    def traced(self, law: str, case: Case, violation: Violation) -> list[str]:
        return diagnosis.traced(self, case, violation)
