"""One step of a check as a pytest test."""

import atexit
import inspect
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import rotadj_emulator
from rotadj.extend import get_backend, is_built_in
from rotadj_harness._core.forking import Preparation
from rotadj_harness._core.guards import unwatched
from rotadj_harness._core.trial import Scope, Step
from rotadj_harness._core.workers import Link, Worker, WorkerError, is_a_worker
from rotadj_harness._kernels.declaration import DECLARED
from rotadj_harness._targets.finding import Finder, may_use_a_gpu
from rotadj_harness._targets.target import Target, locate, locate_kernel


def targets_for(subject: str | Callable[..., object]) -> list[Target]:
    """The targets for a backend's name, or for a function under `@kernel` or its name."""
    if kernels := [k for k in DECLARED if subject in (k.original, k.title, k.family, k.name)]:
        return _on_the_virtual_gpu([locate_kernel(k, k.file) for k in kernels], kernels[0].file)
    if not isinstance(subject, str):
        raise TypeError(f"{subject!r} is neither a backend's name nor a function under @kernel")
    targets = locate(subject)
    with suppress(Exception):  # The row of a backend that cannot be built gives the reason.
        if not is_built_in(subject):
            file = Path(inspect.getfile(type(get_backend(subject, ready=False))))
            return _on_the_virtual_gpu(targets, file)
    return targets


def _on_the_virtual_gpu(targets: list[Target], file: Path) -> list[Target]:
    """Move to the virtual GPU those of a file's targets that need it.

    The virtual GPU takes over a whole process, so the file is tried in a worker.
    """
    if rotadj_emulator.installed_card() or is_a_worker() or not may_use_a_gpu(file):
        return targets
    with tempfile.TemporaryDirectory() as folder:
        found = Finder(Path(folder), math.inf).find([str(file)]).targets
    emulated = {each.name: each for each in found if each.is_emulated}
    return [emulated.get(each.name, each) for each in targets]


def steps_of(target: Target, dtypes: Sequence[str], methods: Sequence[str]) -> list[Step]:
    """The steps that apply to a target. Nothing is run, so no device is needed."""
    trial = target.subject.trial(target.home, unwatched, runs=False)
    steps = trial.steps(Scope(methods=methods, dtypes=dtypes)) if methods and dtypes else []
    return [step for step in steps if not trial.laws[step.law].why_skipped(trial)]


def verdict_of(target: Target, step: Step, seed: int, quick: bool = False) -> tuple[str, str]:
    """Run one step, and return its status and the reason.

    This raises `AssertionError` if the backend raised. The virtual GPU takes over a whole process,
    so an emulated target runs in a worker.
    """
    if target.status:
        return "skip", target.reason
    if not target.is_emulated or rotadj_emulator.installed_card():
        return _verdict(None, target, step, seed, quick)
    worker = _emulator(target.preparation)
    try:
        return worker.call(_verdict, target, step, seed, quick)
    except WorkerError as error:
        log = worker.log.read_text() if worker.log.exists() else ""
        raise AssertionError(f"{error}\n{log}") from None


def _verdict(_: Link | None, target: Target, step: Step, seed: int, quick: bool) -> tuple[str, str]:
    trial = target.trial()
    search = trial.attempt(step, seed, Scope(quick=quick))
    outcome = trial.outcome(step.law, search)
    if search.problem and outcome.status == "crash":
        raise AssertionError(f"the backend raised {outcome}") from search.problem.__cause__
    return outcome.status, "" if outcome.status == "pass" else str(outcome)


@cache
def _emulator(preparation: Preparation) -> Worker:
    folder = tempfile.TemporaryDirectory(prefix="rotadj-")
    worker = Worker(Path(folder.name, "emulator.log"), math.inf, preparation)
    atexit.register(folder.cleanup)
    atexit.register(worker.close)
    return worker
