"""What a command needs of any code under test: its laws, their scope, and words for a failure."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple

from rotadj_harness._core.comparisons import Claims, Measure, Violation, require_all
from rotadj_harness._core.guards import Caller, HazardSeen
from rotadj_harness._core.search import Case, Search
from rotadj_harness._core.terminal import joined, one_line

CAUSE = "; likely cause: "
COVERED = "sizes were tried "
"""The start of a row's note on its sizes."""
SELDOM = "too little was judged: only "
TASKS_OWN = "the task's own"
ERRATIC = "the same input gives different results, as a data race or leftover state would"


class Step(NamedTuple):
    """One law with one method and dtype. Each step gives one row of a check."""

    law: str
    method: str = ""
    dtype: str = ""

    @property
    def variant(self) -> tuple[str, str]:
        """The method and the dtype, which the steps of different laws share."""
        return self.method, self.dtype


class Scope(NamedTuple):
    """The laws, methods, dtypes and shapes that a check tries. An empty list means all."""

    laws: Sequence[str] = ()
    methods: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    shapes: Sequence[tuple[int, ...]] = ()
    quick: bool = False
    huge: bool = False
    patience: float = 30.0
    """The seconds that a call may be expected to take. A slower case is left out."""


def chosen(available: Iterable[str], asked: Sequence[str]) -> list[str]:
    """Those of the available names that an option asks for, or all if it was not given."""
    return [each for each in available if each in asked or not asked]


@dataclass(frozen=True)
class Law:
    """A law, with all that decides where it is tried. Its trial gives each part its arguments."""

    statement: Callable[..., Claims]
    """Its claims about one case."""
    cases: Callable[..., Iterable[Any]]
    """Its cases. Each is tried before the next is asked for. This may raise `Skipped`."""
    why_skipped: Callable[[Any], str | None] = lambda trial: None
    """Its reason to skip a trial, if that is known before anything runs."""
    variants: Callable[[Any, Scope], Iterable[tuple[str, str]]] = lambda trial, scope: (
        ("", dtype) for dtype in chosen(trial.dtypes, scope.dtypes)
    )
    """The methods and dtypes in which it is tried. Each pair gives a row."""


class Skipped(Exception):
    """A law does not apply, for the reason given."""


def unless_on_a_gpu(trial: "Trial[Any]") -> str | None:
    return None if trial.caller.device.startswith("cuda") else "its arrays are not on a GPU"


class Outcome(NamedTuple):
    """How a step has ended, in the words of its row."""

    status: str
    detail: str = ""
    worst: Measure | None = None

    def extended(self, words: str) -> "Outcome":
        """This outcome with more words on its first line. Any other lines are a trace."""
        first, *rest = self.detail.partition("\n")
        return self._replace(detail="".join([first, words, *rest]))

    def __str__(self) -> str:
        numbers = self.worst and f"; error {self.worst.error:.2e}, bound {self.worst.bound:.2e}"
        return self.extended(numbers or "").detail


class Trial(ABC, Generic[Case]):
    """The laws applied to one piece of code under test, as a command drives them."""

    laws: Mapping[str, Law]
    dtypes: Iterable[str]
    caller: Caller
    announce: Callable[[Case], None] = staticmethod(lambda case: None)
    note = ""
    """What the last step's row should say of the cases that were covered, if none fails."""
    has_failed = False

    @abstractmethod
    def cases(self, step: Step, seed: int, scope: Scope) -> Generator[Case, None, None]:
        """The cases of a step, for a search that tries each as it comes."""

    @abstractmethod
    def claims(self, law: str, case: Case) -> Claims:
        """What one law claims about one case."""

    @abstractmethod
    def call_once(self) -> None:
        """Make one small call, which shows whether the code can run here."""

    @abstractmethod
    def admits(self, case: Case) -> bool:
        """Whether the code, as it is declared now, must be right on this case."""

    @abstractmethod
    def case_of(self, **keywords: Any) -> Case:
        """Rebuild a case from its `keywords`."""

    @abstractmethod
    def cause(self, law: str, case: Case, violation: Violation) -> str | None:
        """A guess at the mistake behind a failure. The guess never decides a verdict."""

    @abstractmethod
    def traced(self, law: str, case: Case, violation: Violation) -> list[str]:
        """The lines that `tracing.told` gives for a failure, if it is of a wrong value."""

    def steps(self, scope: Scope) -> list[Step]:
        """The laws, methods and dtypes to try within a scope."""
        names = chosen(self.laws, scope.laws)
        return [Step(law, *each) for law in names for each in self.laws[law].variants(self, scope)]

    def attempt(self, step: Step, seed: int, scope: Scope, suspect: Case | None = None) -> Search:
        """Run one step: search for a failure and shrink it, or say why nothing was tried.

        A `suspect` is a case that failed before an edit. It is tried first.
        """
        search, self.note = self.search(step.law), ""
        try:
            if reason := self.laws[step.law].why_skipped(self):
                raise Skipped(reason)
            search.visit([suspect] if suspect and self.admits(suspect) else [])
            search = search if search.problem else self.search(step.law)
            seed = zlib.crc32(" ".join(filter(None, (str(seed), *step))).encode())
            with closing(self.cases(step, seed, scope)) as cases:
                search.visit(cases)
        except Skipped as reason:
            search.skipped = str(reason)
        search.narrow_down()
        self.has_failed |= bool(search.problem)
        if search.skipped or search.examples:
            return search
        if count := search.discarded:
            search.skipped = f"the reference has no finite answer in any of {count} cases"
        elif scope.quick:
            search.skipped = "--quick leaves out all its cases, which are large"
        else:
            search.skipped = "the options leave it no case"
        return search

    def search(self, law: str) -> Search[Case]:
        return Search(partial(self.judge, law), self.announce, self.caller.is_spoilt)

    def judge(self, law: str, case: Case) -> Measure:
        return require_all(self.claims(law, case))

    def outcome(self, law: str, search: Search[Case]) -> Outcome:
        """Put a search's result into words."""
        case, problem, note = search.case, search.problem, self.note
        if case is not None and isinstance(problem, Violation):
            return self.failure(law, case, problem, search.is_erratic)
        if case is not None and problem:
            notes = "".join(f", with {each}" for each in getattr(problem, "__notes__", ()) if each)
            cause, remark = one_line(problem.__cause__ or problem), self.remark(law, case, problem)
            return Outcome("crash", f"{cause}{notes}, on {case}{remark}")
        if search.skipped:
            return Outcome("skip", joined(search.skipped, note))
        if search.discarded > search.examples:
            total = search.examples + search.discarded
            note = joined(f"{SELDOM}{search.examples} of {total} cases have a finite answer", note)
        return Outcome("pass", note, search.worst)

    def failure(self, law: str, case: Case, fault: Violation, is_erratic: bool = False) -> Outcome:
        """Describe a failure, with its likely cause, and the trace of a wrong value below.

        A result that comes by chance gets no cause, since it has no pattern to name.
        """
        sentence = f"{fault.comparison.located()}, on {self.described(law, case)}"
        if isinstance(fault, HazardSeen):  # The values may be right, so there is no error.
            cause, worst = fault.hazard.likely_cause, None
        else:
            cause = None if is_erratic or self.caller.is_spoilt() else self.cause(law, case, fault)
            worst = fault.comparison.worst()
        sentence += (f"{CAUSE}{cause}" if cause else "") + self.remark(law, case, fault)
        if is_erratic:
            return Outcome("fail", f"{ERRATIC}: {sentence}", worst)
        lines = self.traced(law, case, fault) if worst and not self.caller.is_spoilt() else []
        return Outcome("fail", "\n".join([sentence, *lines]), worst)

    def described(self, law: str, case: Case) -> str:
        """A failing case in words."""
        return str(case)

    def remark(self, law: str, case: Case, problem: Exception) -> str:
        """What else a reader should know of a failure. It is empty, or starts with a semicolon."""
        return ""
