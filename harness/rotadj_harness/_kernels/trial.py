"""Trying the laws that hold for any kernel on one."""

import time
from collections.abc import Generator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from rotadj.extend import KINDS
from rotadj_harness._core.comparisons import Claims, LeftOut, NoAnswer, Violation
from rotadj_harness._core.guards import Caller, HazardSeen, Watch, sanitized, unwatched
from rotadj_harness._core.search import FAULTS, UNJUDGED
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._core.tracing import FINDING, told
from rotadj_harness._core.trial import Scope, Step, Trial
from rotadj_harness._core.workers import free_memory
from rotadj_harness._kernels import causes, triton_control
from rotadj_harness._kernels.cases import MOST, Cases
from rotadj_harness._kernels.greatest import MOST_ELEMENTS, WRAPPING, trial_launch
from rotadj_harness._kernels.kernel import Kernel, KernelCase
from rotadj_harness._kernels.laws import LAWS
from rotadj_harness._kernels.problems import Forward
from rotadj_harness._kernels.run import LawRun

BYTES_PER_ELEMENT = 160  # The reference works on several copies in double precision.
HUGE_ELEMENTS = 2**40
SECONDS_PER_ELEMENT = 4e-6  # What the virtual GPU may need on top of the time limit.
MOST_SHOWN = 16
DIFFERS, TRACING_SECONDS = " differs from the reference", 2


class KernelTrial(Trial[KernelCase]):
    """The laws in `LAWS`, applied to one kernel."""

    laws, case_lists = LAWS, Cases

    def __init__(self, kernel: Kernel, device: str = "cpu", watch: Watch = unwatched) -> None:
        self.kernel, self.dtypes, kind = kernel, kernel.dtypes, KINDS[kernel.arrays]
        self.caller = Caller(kind, kernel.home(device), watch)
        self._most_elements = HUGE_ELEMENTS
        self._passed: Forward | None = None
        self._whole: set[tuple[type[Forward], str]] = set()
        self._traced: dict[object, float] = {}
        """The seconds that have gone into tracing each kind of failure."""

    def cases(self, step: Step, seed: int, scope: Scope) -> Generator[KernelCase, None, None]:
        self._most_elements = HUGE_ELEMENTS if scope.huge else MOST_ELEMENTS
        cases = self.case_lists(self.kernel, step.dtype, seed)
        problem, holds = partial(self._problem, step.law), partial(self._holds, step.law)
        run = LawRun(self, self.kernel, scope, cases, problem, holds, self._fits, self._whole)
        for n, case in enumerate(self.laws[step.law].cases(run)):
            self._passed = None
            yield case.but(seed=(seed + n) % 2**16)
            run.passed = self._passed

    def call_once(self) -> None:
        """Make one small call of the kernel.

        The reference is not called, since a fault of its own would spoil the whole file.
        """
        for case in self.case_lists(self.kernel, self.kernel.dtypes[0]).typical()[:1]:
            problem = Forward(self.kernel, self.caller, case)
            with suppress(UsageError), triton_control.choosing(0):
                if case.size <= MOST_ELEMENTS:
                    problem.unjudged(problem.draw(0))

    def admits(self, case: KernelCase) -> bool:
        allowed = self.kernel.allowed
        is_alike = isinstance(case, KernelCase) and case.allowed in (None, allowed)
        is_alike = is_alike and case.sizes.keys() == allowed.keys()
        return is_alike and all(case.sizes[name] in own for name, own in allowed.items())

    def case_of(self, **keywords: Any) -> KernelCase:
        return KernelCase(**keywords)

    def claims(self, law: str, case: KernelCase) -> Claims:
        if not self.kernel.runs_at(case.sizes):
            raise NoAnswer
        size = self.kernel.elements(case.sizes)
        if not (case.is_a_trial_launch or self._fits(case)):
            raise LeftOut(f"{case}, which has {size:,} elements; choose smaller sizes with --size")
        own, problem, configuration, count = self.laws[law], self._problem(law, case), 0, 1
        # Smaller cases have shown the races and the configurations, which are dear on this one.
        is_dear = size > MOST and not case.is_a_trial_launch and case.sizes != self.kernel.least
        statement = trial_launch if case.is_a_trial_launch else own.statement
        grace = 0 if case.is_a_trial_launch else size * SECONDS_PER_ELEMENT

        def tried(number: int | None) -> Claims:
            nonlocal count
            sanitizer = sanitized(sanitize=False) if is_dear else nullcontext()
            with self.caller.under(grace=grace), sanitizer:
                found, seen = triton_control.configured(partial(statement, problem), number)
            count = max(count, seen)
            yield from found

        if is_dear or not own.tries_each_configuration:
            yield from tried(case.seed)
        else:
            while configuration < count:
                yield from tried(configuration)
                configuration += 1
            if count > 1 and own.tunes and not case.is_a_trial_launch:
                yield from tried(None)
        self._passed = problem

    def _fits(self, case: KernelCase) -> bool:
        most = min(self._most_elements, free_memory() / BYTES_PER_ELEMENT)
        return self.kernel.elements(case.sizes) <= most

    def _problem(self, law: str, case: KernelCase) -> Forward:
        return self.laws[law].problem(self.kernel, self.caller, case)

    def _holds(self, law: str, case: KernelCase) -> bool | None:
        """Whether a law holds on a case, or None if that cannot be judged."""
        try:
            self.judge(law, case)
        except FAULTS:
            return False
        except UNJUDGED:
            return None
        return True

    def described(self, law: str, case: KernelCase) -> str:
        """A failing case in words, with the values of each short input that the user has made."""
        has_one_draw = self.laws[law].has_one_draw and not case.is_a_trial_launch
        inputs = self.kernel.draw(case) if self.kernel.made and has_one_draw else []
        short = (e for e in inputs if e.name in self.kernel.made and e.numbers.size <= MOST_SHOWN)
        return ", ".join([str(case), *(f"{each.name}={each.numbers.tolist()}" for each in short)])

    def remark(self, law: str, case: KernelCase, problem: Exception) -> str:
        if case.masked:
            return f"; if {' and '.join(case.masked)} can never hold -inf, declare Input(low=)"
        if case.is_a_trial_launch and isinstance(problem, HazardSeen) and case.size > WRAPPING:
            return "; an offset of 32 bits would wrap at these sizes"
        return ""

    def cause(self, law: str, case: KernelCase, violation: Violation) -> str | None:
        problem, holds = self._problem(law, case), partial(self._holds, law)
        with np.errstate(all="ignore"):
            return causes.likely_cause(problem, violation.comparison, holds)

    def traced(self, law: str, case: KernelCase, violation: Violation) -> list[str]:
        claim, began = violation.comparison, time.monotonic()
        if DIFFERS not in claim.what or case.is_a_trial_launch:
            return []
        # One fault breaks many laws, and each need not wait for its own trace.
        kind = claim.what, np.isfinite(claim.got).all()
        if kind in self._traced and sum(self._traced.values()) > TRACING_SECONDS:
            return told(claim, case.size, None)
        with triton_control.choosing(violation.configuration):
            f = self._problem(law, case)
            lines = told(claim, case.size, partial(causes.rerun, f, claim))
            if not any(each.startswith(FINDING) for each in lines) and causes.is_imprecise(f):
                lines.append(f"{FINDING}part of the work is done in too low a precision")
        self._traced[kind] = self._traced.get(kind, 0) + time.monotonic() - began
        return lines
