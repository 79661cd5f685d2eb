"""One step of a check as a pytest test."""

import atexit
import inspect
import math
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from rotadj.extend import get_backend, is_built_in
from rotadj_harness._commands.evidence import explanation
from rotadj_harness._commands.examiner import subject_of
from rotadj_harness._commands.survey import GPU_WORDS, Emulation, survey
from rotadj_harness._commands.targets import Target, locate
from rotadj_harness._core.comparisons import Violation
from rotadj_harness._core.scope import Scope, Step
from rotadj_harness._core.workers import Link, Worker, WorkerError
from rotadj_harness._results.rows import EMULATED
from rotadj_harness._rotation.trial import LAWS, try_law
from rotadj_harness._virtual_gpu import hosting


def targets_for(name: str) -> list[Target]:
    """Another process, which the virtual GPU needs, finds a user's backend by its file."""
    targets = locate(name)
    if is_built_in(name) or hosting.active():
        return targets
    with suppress(Exception):  # The row of a backend that cannot be built gives the reason.
        file = Path(inspect.getfile(type(get_backend(name, ready=False))))
        if GPU_WORDS.search(file.read_bytes()):
            with tempfile.TemporaryDirectory() as folder:
                found = survey([str(file)], Path(folder), math.inf, Emulation.WITHOUT_A_GPU).targets
            return [t for t in found if (t.name, t.device) == (name, EMULATED)] or targets
    return targets


def verdict_of(target: Target, step: Step, seed: int, quick: bool = False) -> tuple[str, str]:
    """The status and its reason. It raises `AssertionError` if the backend raised.

    The virtual GPU takes over a whole process, so it is given another one than the caller's.
    """
    if target.device != EMULATED or hosting.active():
        return _verdict(target, step, seed, quick)
    if not _emulator().alive:
        _emulator.cache_clear()
    try:
        return _emulator().call("verdict", target, step, seed, quick)
    except WorkerError as error:
        log = _emulator().log
        raise AssertionError(f"{error}\n{log.read_text() if log.exists() else ''}") from None


def _verdict(target: Target, step: Step, seed: int, quick: bool = False) -> tuple[str, str]:
    subject = subject_of(target)
    outcome = try_law(
        subject, LAWS[step.law], step.method, step.dtype, seed, scope=Scope(quick=quick)
    )
    problem, case = outcome.problem, outcome.case
    if isinstance(problem, Violation) and case:
        message = explanation(subject, case, problem, outcome.is_erratic)
        _, error, bound = problem.comparison.worst()
        return "fail", f"{message}; error {error:.2e}, bound {bound:.2e}"
    if problem:
        raise AssertionError(f"the backend raised on {case}") from problem.__cause__
    return ("skip", outcome.skipped) if outcome.skipped else ("pass", "")


class _Emulator:
    def __init__(self, link: Link) -> None:
        self.verdict = _verdict


@cache
def _emulator() -> Worker:
    folder = tempfile.TemporaryDirectory(prefix="rotadj-")
    worker = Worker(_Emulator, Path(folder.name, "emulator.log"), math.inf)
    atexit.register(folder.cleanup)
    atexit.register(worker.close)
    return worker
