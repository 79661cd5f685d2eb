"""The worker's side of a check: one target, and a row for each law that it is asked about."""

import tempfile
import traceback
from pathlib import Path
from typing import Any

from hypothesis.configuration import set_hypothesis_home_dir

from rotadj_harness._commands import evidence
from rotadj_harness._commands.targets import IMPORT_SECONDS, Target
from rotadj_harness._core.comparisons import Violation
from rotadj_harness._core.scope import Scope, Step
from rotadj_harness._core.search import Shrinkable
from rotadj_harness._core.terminal import one_line
from rotadj_harness._core.workers import Link, file_name
from rotadj_harness._results.rows import EMULATED, CheckRow


def row_for(
    target: Target, step: Step, seed: int, status: str, detail: str, **numbers: Any
) -> CheckRow:
    numbers = {"error": None, "bound": None, "examples": 0} | numbers
    return CheckRow(target.title, target.label, *step, status, seed=seed, detail=detail, **numbers)


def script_path(folder: Path, target: Target, step: Step) -> Path:
    return folder / "failures" / f"{file_name(target.title, target.label, *step)}.py"


class Examiner:
    def __init__(self, link: Link) -> None:
        self._link = link

    def start(self, target: Target, folder: Path, seed: int, scope: Scope) -> list[Step]:
        """Load the target, and list what there is to try."""
        self._target, self._folder, self._seed, self._scope = target, folder, seed, scope
        # Or Hypothesis would leave its files in the user's folder.
        set_hypothesis_home_dir(Path(tempfile.gettempdir(), "rotadj-hypothesis"))
        with self._link.watch(IMPORT_SECONDS * (10 if target.device == EMULATED else 1)):
            self._trial = target.trial(self._link.watch)
        return self._trial.steps(scope)

    def examine(self, step: Step, suspect: Shrinkable | None = None) -> CheckRow:
        target, seed = self._target, self._seed
        outcome = self._trial.attempt(step, seed, self._scope, self._link.note, suspect)
        case, problem, worst = outcome.case, outcome.problem, outcome.worst
        if case is None or problem is None:
            if outcome.skipped:
                return row_for(
                    target, step, seed, "skip", outcome.skipped, examples=outcome.examples
                )
            status, detail = "pass", ""
        else:
            self._link.note(case)
            script = script_path(self._folder, target, step)
            evidence.write_script(script, target, step.law, case, outcome.is_erratic)
            files = str(script.relative_to(self._folder))
            if not isinstance(problem, Violation):
                cause = problem.__cause__ or problem
                traceback.print_exception(cause)
                log = target.log(Path(), "check")
                detail = f"{one_line(cause)}, on {case}; see {log} and {files}"
                return row_for(target, step, seed, "crash", detail, examples=outcome.examples)
            claim = problem.comparison
            evidence.write_picture(script.with_suffix(".png"), claim)
            detail = self._trial.explanation(case, problem, outcome.is_erratic)
            status, detail, worst = "fail", f"{detail}; see {files} and .png", claim.worst()
        numbers = {"error": worst.error, "bound": worst.bound, "examples": outcome.examples}
        return row_for(target, step, seed, status, detail, **numbers)
