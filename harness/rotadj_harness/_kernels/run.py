"""How a law chooses its cases as it runs, by what the reference and the kernel are seen to do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import rotadj_emulator
from rotadj_emulator import profiling
from rotadj_harness._core.comparisons import NoAnswer
from rotadj_harness._core.search import spread
from rotadj_harness._core.stress import LIBRARIES, at_each_line
from rotadj_harness._core.trial import TASKS_OWN, Scope, Trial
from rotadj_harness._kernels import values
from rotadj_harness._kernels.arrays import FLOATS, Value
from rotadj_harness._kernels.cases import Cases
from rotadj_harness._kernels.kernel import Kernel, KernelCase
from rotadj_harness._kernels.problems import Forward

QUICK_CASES, QUICK_ELEMENTS = 3, 2**18
NOT_QUICK = "--quick leaves it out"

PATIENCE, MOST_DRAWS = 6, 48
"""How many drawn cases in a row may reach nothing new, and how many are drawn at the most."""

NEARLY_ALL = 0.95

_OURS = Path(__file__).parents[1], Path(rotadj_emulator.__file__).parent
_NO_LAUNCHERS = *LIBRARIES, *map(str, _OURS), "<"

Holds = Callable[[KernelCase], bool | None]


@dataclass
class LawRun:
    """One law's pass over one kernel."""

    trial: Trial[KernelCase]
    kernel: Kernel
    scope: Scope
    cases: Cases
    problem: Callable[[KernelCase], Forward]
    holds: Holds
    """Tries the law on a case, apart from the verdict."""
    fits: Callable[[KernelCase], bool]
    """Whether a case is small enough to be judged by value."""
    judged_whole: set[tuple[type[Forward], str]]
    """The passes and dtypes that any law has judged by value at the greatest sizes."""
    passed: Forward | None = None
    """The problem of the last case, if the law was seen to hold on it."""

    @cached_property
    def operands(self) -> Sequence[Value]:
        """An example of each input and upstream gradient, or none if no case is small enough."""
        cases = filter(self.fits, self.cases.typical())
        return next((self.problem(case).draw(0) for case in cases), [])

    @property
    def spares_the_greatest(self) -> bool:
        """--quick does, unless they are a task's own, which are all that it was written for."""
        return self.scope.quick and self.cases.whose != TASKS_OWN

    def some(self, cases: Sequence[KernelCase], count: int = QUICK_CASES) -> Sequence[KernelCase]:
        """The cases, or with --quick a few small ones that are evenly spaced."""
        return spread(self.first(cases, len(cases)), count) if self.scope.quick else cases

    def typical(self) -> Sequence[KernelCase]:
        return self.some(self.cases.typical())

    def first(self, cases: Sequence[KernelCase], count: int) -> Sequence[KernelCase]:
        """The cases, or with --quick the first few that are small."""
        small = [case for case in cases if case.size <= QUICK_ELEMENTS]
        return small[:count] if self.scope.quick else cases


def hunt(run: LawRun) -> Iterator[KernelCase]:
    """Draw cases while they reach new specialisations, or new lines of a kernel or its launcher."""
    lines, idle = set[tuple[str, int]](), 0
    with at_each_line(lambda at: lines.add((at.f_code.co_filename, at.f_lineno)), _NO_LAUNCHERS):
        for _ in range(MOST_DRAWS):
            before = len(lines), profiling.reach()
            yield from run.cases.drawn(run.operands)
            idle = idle + 1 if (len(lines), profiling.reach()) == before else 0
            if idle == PATIENCE:
                return


def with_infinities(run: LawRun) -> list[KernelCase]:
    """Cases with -inf in the inputs for which the reference's results then stay mostly finite.

    Whole rows go only where nearly all stay finite, as for a logit, but not for a mere factor.
    """
    if run.scope.quick:
        return []
    real = [e.name for e in run.operands if e.dtype in FLOATS and "complex" not in e.dtype]
    names = [name for name in real if name in run.kernel.unbounded]
    shares = {name: _finite_share(run, name) for name in names}
    cases = []
    for kind in values.MASKED:
        least = NEARLY_ALL if kind == values.MASKED_ROWS else values.MOSTLY
        cases += run.cases.masked(kind, [name for name in names if shares[name] >= least])
    return cases


def _finite_share(run: LawRun, name: str) -> float:
    """The least share of finite elements in a float result, if one input has scattered -inf."""
    for case in filter(run.fits, run.cases.masked(values.MASKED_ELEMENTS, [name])):
        problem = run.problem(case)
        with suppress(NoAnswer):
            results = problem.reference(problem.draw(2), 64)
            floats = [each.numbers for each in results if each.is_float and each.numbers.size]
            return min((float(np.isfinite(each).mean()) for each in floats), default=0)
    return 0
