"""Looking for an input on which a law fails, and shrinking it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from rotadj_emulator import NotEmulatedError
from rotadj_harness._core.comparisons import LeftOut, Measure, NoAnswer, Violation
from rotadj_harness._core.guards import CallError, HazardSeen
from rotadj_harness._core.terminal import joined

SHRINK_STEPS, SHRINK_ELEMENTS = 80, 2**20
RETRIES = 6

FAULTS = Violation, CallError
"""The ways in which the code under test fails on a case."""
UNJUDGED = NoAnswer, LeftOut, NotEmulatedError
"""The ways in which a case ends with no verdict."""


class Shrinkable(Protocol):
    """A test case that can offer smaller versions of itself."""

    @property
    def size(self) -> int: ...

    def simpler(self) -> Iterator[Self]:
        """Cases that are like this one but smaller, the most promising first."""

    def keywords(self) -> dict[str, object]:
        """Plain values, from which `Trial.case_of` makes this case again."""


Case = TypeVar("Case", bound=Shrinkable)


@dataclass
class Search(Generic[Case]):
    """The search for a case on which one law fails.

    It stops trying cases at the first failure, and keeps the outcome in its fields.
    """

    judge: Callable[[Case], Measure]
    announce: Callable[[Case], None]
    """A callback that is told of each case before its calls, which might end the process."""
    is_spoilt: Callable[[], bool]
    """Whether the process can run nothing more, so that every further case would seem to fail."""
    examples: int = 0
    discarded: int = 0
    """The number of cases that could not be judged. They do not count as examples."""
    worst: Measure = Measure()  # noqa: RUF009 - It is immutable.
    skipped: str | None = None
    case: Case | None = None
    """The smallest failing case found. `problem` says how it fails."""
    problem: Violation | CallError | None = None
    is_erratic: bool = False
    """Whether the failing case gives different results when it is repeated."""

    def visit(self, cases: Iterable[Case]) -> None:
        """Try these cases in order, up to the first failure."""
        for case in cases if self.problem is None else ():
            self.examples += 1
            if not self._holds(case):
                break

    def narrow_down(self) -> None:
        """Shrink the failure, unless it comes by chance: a smaller case would seldom show it."""
        found = self.case, self.problem
        if self.case is None or self.case.size > 4 * SHRINK_ELEMENTS or self.is_spoilt():
            return
        if not self._varies(self.case):
            self.shrink(self.case)
            if self.case == found[0] or self.is_spoilt() or not self._varies(self.case):
                return
        (self.case, self.problem), self.is_erratic = found, True

    def _varies(self, case: Case) -> bool:
        """Whether a failing case passes, or gives another result, when it is repeated.

        The order of atomic sums may change a result, but by no more than its bound.
        """
        if not isinstance(self.problem, Violation) or isinstance(self.problem, HazardSeen):
            return False
        _, first, _, bound = self.problem.comparison
        self.announce(case)
        for _ in range(RETRIES if case.size < SHRINK_ELEMENTS else 1):
            try:
                self.judge(case)
            except Violation as again:
                got = np.asarray(again.comparison.got)
                with np.errstate(all="ignore"):
                    if got.shape == np.shape(first) and not (abs(got - first) > bound).any():
                        continue
            except (CallError, *UNJUDGED):
                return False
            return True
        return False

    def shrink(self, case: Case) -> None:
        self.case, candidates = case, case.simpler()
        steps, elements = SHRINK_STEPS, SHRINK_ELEMENTS
        while steps > 0 and elements > 0 and (candidate := next(candidates, None)):
            if candidate != self.case:
                steps, elements = steps - 1, elements - candidate.size
                if not self._holds(candidate):
                    candidates = candidate.simpler()
                if self.is_spoilt():
                    return

    def _holds(self, case: Case) -> bool:
        """Try one case and record the outcome. Return False if it is now the failing case."""
        self.announce(case)
        try:
            self.worst = max(self.worst, self.judge(case))
        except NoAnswer:
            self.examples -= self.problem is None
            self.discarded += self.problem is None
        except UNJUDGED as reason:
            if str(reason) not in (self.skipped or ""):
                self.skipped = joined(self.skipped or "", str(reason))
        except FAULTS as problem:
            # A smaller case that fails in another way would tell of another fault.
            if self.problem is None or type(problem) is type(self.problem):
                self.case, self.problem = case, problem
                return False
        return True


def spread(cases: Sequence[Case], count: int) -> Sequence[Case]:
    """Up to `count` evenly spaced cases, ending with the last."""
    return cases[:: -max(len(cases) // count, 1)][:count][::-1]
