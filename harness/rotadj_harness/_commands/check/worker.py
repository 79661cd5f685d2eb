"""The worker's side of a check: one target, a row for each step, and the evidence of a failure."""

import os
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hypothesis.configuration import set_hypothesis_home_dir
from PIL import Image, ImageDraw

import rotadj_emulator
from rotadj_emulator import profiling
from rotadj_harness._core.comparisons import Comparison, Violation
from rotadj_harness._core.guards import CallError
from rotadj_harness._core.search import Search, Shrinkable
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._core.trial import Outcome, Scope, Step
from rotadj_harness._core.workers import Link
from rotadj_harness._results.rows import CheckRow
from rotadj_harness._results.writing import file_name
from rotadj_harness._targets.target import IMPORT_SECONDS, Target

UNUSABLE = "it cannot be judged: "
PANEL, GAP = 256, 20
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

    def row(
        self, step: Step, outcome: Outcome, examples: int = 0, discarded: int | None = None
    ) -> CheckRow:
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
        with self._link.watch(IMPORT_SECONDS * (10 if check.target.is_emulated else 1)):
            self._trial = check.target.trial(self._link.watch)
        self._trial.announce = self._link.note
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
            self._link.note(case)
            script = check.write_script(step, case, search.is_erratic)
            files = f"; see {script}"
        if isinstance(problem, CallError):
            traceback.print_exception(problem.__cause__ or problem)
            files = f"; see {check.log} and {script}"
        outcome = self._trial.outcome(step.law, search)
        if isinstance(problem, Violation) and outcome.worst:
            _write_picture(check.folder / script.with_suffix(".png"), problem.comparison)
            files += " and .png"
        return check.row(step, outcome.extended(files), search.examples, search.discarded)


def _write_picture(path: Path, comparison: Comparison) -> None:
    """Draw the image with the worst error: the result, the expected one, and the excess in red."""
    excess = comparison.excess()
    whole, (height, width) = excess.shape, np.atleast_2d(excess).shape[-2:]
    parts = comparison.got, comparison.expected, excess
    stacks = [np.broadcast_to(part, whole).reshape(-1, height, width) for part in parts]
    worst = np.argmax(stacks[2].max((1, 2)))
    got, expected, excess = (np.nan_to_num(s[worst], posinf=1e30, neginf=-1e30) for s in stacks)
    scale = 2 * (abs(expected).max() or abs(got).max() or 1)
    # The maxima of blocks shrink the excess to a panel, so that one wrong pixel is not lost.
    for axis, size in enumerate((height, width)):
        excess = np.maximum.reduceat(excess, np.arange(0, size, -(-size // PANEL)), axis)
    flags = np.where((excess > 1)[..., None], (0.85, 0.1, 0.1), (0.93, 0.93, 0.93))
    greys = [np.clip(0.5 + part.real / scale, 0, 1) for part in (got, expected)]

    picture = Image.new("RGB", (3 * PANEL + 4 * GAP, PANEL + 3 * GAP), "white")
    draw = ImageDraw.Draw(picture)
    draw.text((GAP, 4), f"{comparison.what} (image {worst}, {height} x {width})", "black")
    titles = "got (real part)", "expected (real part)", "red: error over its bound"
    for n, (title, pixels) in enumerate(zip(titles, [*greys, flags], strict=True)):
        panel = Image.fromarray((255 * pixels).astype(np.uint8))
        left = GAP + n * (PANEL + GAP)
        picture.paste(panel.resize((PANEL, PANEL), Image.Resampling.NEAREST), (left, 2 * GAP))
        draw.text((left, GAP + 4), title, "black")
    picture.save(path)
