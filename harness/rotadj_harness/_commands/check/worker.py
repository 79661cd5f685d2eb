"""The worker's side of a check: one target, a row for each step, and the evidence of a failure."""

import os
import traceback
from pathlib import Path
from typing import NamedTuple

import rotadj_emulator
from rotadj_emulator import profiling
from rotadj_harness._commands.check.picture import write_picture
from rotadj_harness._core.comparisons import Violation
from rotadj_harness._core.guards import CallError
from rotadj_harness._core.search import Search, Shrinkable
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._core.trial import Outcome, Scope, Step
from rotadj_harness._core.workers import Link
from rotadj_harness._results.rows import CheckRow
from rotadj_harness._results.writing import file_name
from rotadj_harness._targets.loading import IMPORT_SECONDS
from rotadj_harness._targets.target import Target

UNUSABLE = "it cannot be judged: "
ERRATIC_REPEATS = 2000
NOTES = {"poses": "  # Angle, centre row, centre column; the images take them in turn."}

SCRIPT = '''"""Repeats a failure of the law {law!r}. It exits with 0 once that is mended."""

from rotadj_harness import reproduce

reproduce(
{arguments})
'''


class Check(NamedTuple):
    """What both sides know of the check of one target."""

    target: Target
    folder: Path
    seed: int
    timeout: float
    scope: Scope = Scope()
    share: slice = slice(0, None, 1)
    """The part of the cores that falls to one of several workers."""

    @property
    def log(self) -> Path:
        """The worker's log, from the run's folder."""
        return self.target.log(Path(), f"check{self.share.start or ''}")

    def row(self, step: Step, outcome: Outcome, search: Search | None = None) -> CheckRow:
        examples, discarded = (search.examples, search.discarded) if search else (0, None)
        (status, detail, worst), who = outcome, (self.target.title, self.target.label)
        error, bound = (worst.error, worst.bound) if worst else (None, None)
        return CheckRow(*who, *step, status, error, bound, examples, self.seed, detail, discarded)

    def write_script(self, step: Step, case: Shrinkable, is_erratic: bool = False) -> Path:
        """Write a script that repeats a failure, and return its path from the run's folder."""
        target, repeats = self.target, ERRATIC_REPEATS if is_erratic else 1
        keywords = target.subject.keywords() | {"device": target.device}
        keywords |= {"card": target.card} if target.card else {}
        keywords |= {"law": step.law, **case.keywords(), "repeats": repeats}
        lines = (f"    {key}={value!r},{NOTES.get(key, '')}\n" for key, value in keywords.items())
        text = SCRIPT.format(law=step.law, arguments="".join(lines))
        path = Path("failures", f"{file_name(target.title, target.label, *step)}.py")
        (self.folder / path.parent).mkdir(exist_ok=True)
        (self.folder / path).write_text(text, encoding="utf-8")
        return path


class CheckWorker(Link):
    """The worker's side of a check, whose methods the parent calls."""

    def start(self, check: Check) -> list[Step]:
        """Load the target, and list what there is to try."""
        self._check = check
        if check.share.step > 1:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[check.share])
        self._seed_the_gpu()
        with self.watch(IMPORT_SECONDS * (10 if check.target.is_emulated else 1)):
            self._trial = check.target.trial(self.watch)
        self._trial.announce = self.note
        return self._trial.steps(check.scope)

    def attempt(self, step: Step, suspect: Shrinkable | None = None) -> CheckRow:
        check = self._check
        self._seed_the_gpu()
        try:
            search = self._trial.attempt(step, check.seed, check.scope, suspect)
        except UsageError as error:  # The fault is the declaration's, so other targets go on.
            return check.row(step, Outcome("skip", f"{UNUSABLE}{error}"))
        return self._row(step, search)

    def _seed_the_gpu(self) -> None:
        """Restart the orders of blocks, so that they depend on no earlier step."""
        if rotadj_emulator.installed_card():
            rotadj_emulator.install(seed=self._check.seed)

    def shrink(self, step: Step, case: Shrinkable) -> CheckRow | None:
        """The row of a smaller case that fails too, if there is one."""
        (search := self._trial.search(step.law)).shrink(case)
        return self._row(step, search) if search.problem else None

    def is_spoilt(self) -> bool:
        return self._trial.caller.is_spoilt()

    def unrun_lines(self) -> list[str]:
        return profiling.unrun_lines()

    def _row(self, step: Step, search: Search[Shrinkable]) -> CheckRow:
        """The row for a search's outcome. This also writes a failure's script and picture."""
        check, case, problem, files = self._check, search.case, search.problem, ""
        if case is not None and problem:
            self.note(case)
            script = check.write_script(step, case, search.is_erratic)
            files = f"; see {script}"
        if isinstance(problem, CallError):
            traceback.print_exception(problem.__cause__ or problem)
            files = f"; see {check.log} and {script}"
        outcome = self._trial.outcome(step.law, search)
        if isinstance(problem, Violation) and outcome.worst:
            write_picture(check.folder / script.with_suffix(".png"), problem.comparison)
            files += " and .png"
        return check.row(step, outcome.extended(files), search)
