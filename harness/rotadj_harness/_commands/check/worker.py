"""The worker's side of a check: one target, and a row for each law that it is asked about."""

import os
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

from hypothesis.configuration import set_hypothesis_home_dir

import rotadj_emulator
from rotadj_emulator import profiling
from rotadj_harness._commands.check import evidence
from rotadj_harness._core.comparisons import Violation
from rotadj_harness._core.guards import CallError
from rotadj_harness._core.scope import Scope, Step
from rotadj_harness._core.search import Search, Shrinkable
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._core.trial import Outcome
from rotadj_harness._core.workers import Link, file_name
from rotadj_harness._results.rows import EMULATED, CheckRow
from rotadj_harness._targets.target import IMPORT_SECONDS, Target

UNUSABLE = "it cannot be judged: "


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

    def row(
        self, step: Step, outcome: Outcome, examples: int = 0, discarded: int | None = None
    ) -> CheckRow:
        (status, detail, worst), who = outcome, (self.target.title, self.target.label)
        error, bound = (worst.error, worst.bound) if worst else (None, None)
        return CheckRow(*who, *step, status, error, bound, examples, self.seed, detail, discarded)

    def write_script(self, step: Step, case: Shrinkable, is_erratic: bool = False) -> Path:
        """Write a script that repeats a failure, and return its path from the run's folder."""
        path = Path("failures", f"{file_name(self.target.title, self.target.label, *step)}.py")
        evidence.write_script(self.folder / path, self.target, step.law, case, is_erratic)
        return path


class CheckWorker:
    """The object in a check's worker, whose methods the parent calls."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def start(self, check: Check) -> list[Step]:
        """Load the target, and list what there is to try."""
        self._check = check
        if check.share.step > 1:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[check.share])
        self._seed_the_gpu()
        # Or Hypothesis would leave its files in the user's folder.
        set_hypothesis_home_dir(Path(tempfile.gettempdir(), "rotadj-hypothesis"))
        with self._link.watch(IMPORT_SECONDS * (10 if check.target.device == EMULATED else 1)):
            self._trial = check.target.trial(self._link.watch)
        return self._trial.steps(check.scope)

    def attempt(self, step: Step, suspect: Shrinkable | None = None) -> CheckRow:
        check = self._check
        self._seed_the_gpu()
        try:
            search = self._trial.attempt(step, check.seed, check.scope, self._link.note, suspect)
        except UsageError as error:  # The fault is the declaration's, so other targets go on.
            return check.row(step, Outcome("skip", f"{UNUSABLE}{error}"))
        return self._row(step, search)

    def _seed_the_gpu(self) -> None:
        """Restart the orders of blocks, so that they depend on no earlier step."""
        if rotadj_emulator.installed_card():
            rotadj_emulator.install(seed=self._check.seed)

    def shrink(self, step: Step, case: Shrinkable) -> CheckRow | None:
        """The row of a smaller case that fails too, if there is one."""
        search = self._trial.shrink(step.law, case, self._link.note)
        return self._row(step, search) if search.problem else None

    def is_spoilt(self) -> bool:
        return self._trial.caller.is_spoilt()

    def unrun_lines(self) -> list[str]:
        return profiling.unrun_lines()

    def _row(self, step: Step, search: Search[Shrinkable]) -> CheckRow:
        """The row for a search's outcome. This also writes a failure's script and picture."""
        check, case, problem, files = self._check, search.case, search.problem, ""
        if case is not None and problem:
            self._link.note(case)
            script = check.write_script(step, case, search.is_erratic)
            files = f"; see {script}"
        if isinstance(problem, CallError):
            traceback.print_exception(problem.__cause__ or problem)
            files = f"; see {check.log} and {script}"
        outcome = self._trial.outcome(step.law, search)
        if isinstance(problem, Violation) and outcome.worst:
            evidence.write_picture(check.folder / script.with_suffix(".png"), problem.comparison)
            files += " and .png"
        return check.row(step, outcome.extended(files), search.examples, search.discarded)
