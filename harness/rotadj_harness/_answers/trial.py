"""Trying the laws on an answer, whose task was written for one set of sizes and its own values."""

import math
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rotadj_emulator import installed_card
from rotadj_harness._core.comparisons import LEFT_OUT, Claims, Comparison, nowhere, widened
from rotadj_harness._core.guards import CallError, HazardSeen, sanitized
from rotadj_harness._core.search import FAULTS
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._core.trial import TASKS_OWN, Scope, Skipped, Step
from rotadj_harness._kernels import laws, values
from rotadj_harness._kernels.cases import MANY, MOST, PRIMES, Cases
from rotadj_harness._kernels.greatest import LAUNCH
from rotadj_harness._kernels.kernel import KernelCase, Sizes
from rotadj_harness._kernels.problems import HAS_SHAPE, Forward
from rotadj_harness._kernels.run import LawRun
from rotadj_harness._kernels.trial import KernelTrial

if TYPE_CHECKING:
    from rotadj_harness._answers.task import Task

CASES_IF_LARGE = {"reference": math.inf, LAUNCH: math.inf, "values": 1, "own_kernel": 1}
"""How many cases each law gets of a task that cannot be made small. The others get none."""
TOO_LARGE = ", since the task cannot be made small; name the law to try them"
SHOWS = "it shows at the task's own sizes"
DROPOUT_CALLS, MOST_RATIO = 24, 3
"""Two spreads of so many calls differ by that ratio in two of a million normal samples."""


class TaskCases(Cases):
    """The cases for an answer to a task, which names no range, so few other sizes are tried."""

    mixed_kinds = values.OWN, "signed", "spread", "sparse"
    shrinks = False  # A failure at other sizes could be another fault.
    whose, remedy = TASKS_OWN, " (choose smaller ones with --size)"

    def _bases(self) -> tuple[Sizes, Sizes, Sizes]:
        sizes = self._kernel.fitted(self._kernel.greatest, MANY)
        return sizes, sizes, sizes

    def _ranges(self) -> list[str]:
        return []

    def _odd(self, most: int) -> Sizes:
        return self._small

    def _corners(self, name: str) -> list[int]:
        own = self._small[name]
        return sorted({1, max(own - 1, 1), own + 1, max(p for p in (1, *PRIMES) if p <= own)})


def _side_stream(run: LawRun) -> Iterable[KernelCase]:
    if "streams" not in run.scope.laws:
        raise Skipped("a task uses the default stream; name this law to try another")
    return run.typical()


def _dropout(f: Any) -> Claims:
    """In training, a result varies from call to call about as much as the reference's does."""
    x = f.draw(0)
    expected = f.expected(x)
    f.require_form(x, f.unjudged(x))
    with f.kernel.training():
        runs = [(f.unjudged(x), f.reference(x, 0)) for _ in range(DROPOUT_CALLS)]
    for n, each in enumerate(expected):
        sides = ([widened(run[side][n].numbers) for run in runs] for side in range(2))
        ours, theirs = (float(np.linalg.norm(np.std(side, 0))) for side in sides)
        what = f"in training, {each.exact.name} varies by {ours:.2g} from call to call, but by"
        bound = max(ours, theirs) * (1 - 1 / MOST_RATIO) + np.linalg.norm(each.bound)
        yield Comparison(f"{what} {theirs:.2g} with the task's dropout", ours, theirs, bound)


def _own_kernel(f: Forward) -> Claims:
    """The answer launches a kernel, and its result changes if all that those write is erased."""
    from rotadj_emulator.tracing import erasing

    x = f.draw(0)
    with sanitized(sanitize=True) as seen:
        results = f.unjudged(x)
        yield nowhere("the answer launches no kernel of its own", not seen.launches)
        for other in x, f.but(values="signed").draw(0):
            try:
                results = results if other is x else f.unjudged(other)
            except FAULTS:
                continue  # An input that the answer refuses shows nothing of its kernel.
            try:
                with erasing():
                    pairs = list(zip(f.unjudged(other), results, strict=True))
            except (*FAULTS, ValueError):
                return
            if not all(np.array_equal(a.numbers, b.numbers, equal_nan=True) for a, b in pairs):
                return
    what = "the answer's result comes from torch, and its kernel is a decoy"
    yield nowhere(f"{what}: the result is the same if all that its kernels write is erased", True)


def _unless_seen(trial: KernelTrial) -> str | None:
    is_seen = installed_card() or trial.caller.device == "cpu"
    return None if is_seen else "only the virtual GPU sees launches; add --sanitize"


LAWS = laws.LAWS | {"streams": replace(laws.LAWS["streams"], cases=_side_stream)}
_unless_dropout = laws.unless("has_dropout", "the task has no dropout")
LAWS["dropout"] = laws.KernelLaw(_dropout, lambda run: run.cases.typical(), _unless_dropout)
LAWS["own_kernel"] = laws.once(_own_kernel, lambda run: run.cases.typical()[-1:], _unless_seen)
LAWS[LAUNCH] = LAWS.pop(LAUNCH)  # It stays the last.


class AnswerTrial(KernelTrial):
    """The laws in `LAWS`, applied to one answer."""

    kernel: "Task"
    laws, case_lists = LAWS, TaskCases

    def cases(self, step: Step, seed: int, scope: Scope) -> Generator[KernelCase, None, None]:
        most = math.inf if step.law in scope.laws else CASES_IF_LARGE.get(step.law, 0)
        with closing(super().cases(step, seed, scope)) as cases:
            for count, case in enumerate(cases):
                if count >= most and case.size > 4 * MOST:
                    raise Skipped(f"{LEFT_OUT} all cases{' but one' * bool(count)}{TOO_LARGE}")
                yield case

    def remark(self, law: str, case: KernelCase, problem: Exception) -> str:
        if law == "own_kernel":
            return ""
        mode = "; both models were in eval mode, since the task has dropout"
        mode *= self.kernel.has_dropout and law != "dropout"
        where = self._at_own_sizes(law, case, problem)
        return f"{super().remark(law, case, problem)}{mode}; {where}"

    def _at_own_sizes(self, law: str, case: KernelCase, problem: Exception) -> str:
        """Say whether an answer's failure shows at its task's own sizes."""
        sizes = self.kernel.greatest
        if case.sizes == sizes:
            return SHOWS
        own = case.but(sizes=sizes, size=self.kernel.elements(sizes), edits=False)
        # A trial launch judges no value, and looks for no race.
        kind = problem.hazard.kind if isinstance(problem, HazardSeen) else None
        is_for_a_launch = isinstance(problem, CallError) or kind == "out of bounds"
        is_for_a_launch |= HAS_SHAPE in str(problem)
        own = own.but(is_a_trial_launch=own.size > MOST or not self._fits(own))
        self._passed = None
        if not self.caller.is_spoilt() and (is_for_a_launch or not own.is_a_trial_launch):
            with suppress(UsageError):
                if self._holds(law, own) is False:
                    return SHOWS
        if not self._passed or self._passed.obstacle:
            return "the task's own sizes are too large to tell whether it shows at those"
        how = "a trial launch" if own.is_a_trial_launch else "the same case"
        return f"it shows only at other sizes, since {how} passes at the task's own"
