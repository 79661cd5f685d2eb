"""The laws in the caller's own process: as pytest tests, and for repeating one failure."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rotadj.extend import DTYPES, backend_names, get_backend

LONGEST_REPEAT_SECONDS = 30


def law_tests(
    *backends: str, seed: int = 0, dtypes: Sequence[str] = DTYPES, quick: bool = False
) -> Callable[..., None]:
    """A pytest test that runs each law that applies to the named backends, or to all of them.

        test_laws = rotadj_harness.law_tests("my-kernel")

    A backend that cannot run is skipped with the reason; where there is no GPU, a backend that
    needs one runs on the virtual one. With `quick`, each law tries only a few small cases.
    """
    import pytest

    from rotadj_harness._commands.examiner import steps_for
    from rotadj_harness._commands.in_pytest import targets_for, verdict_of
    from rotadj_harness._commands.targets import Target
    from rotadj_harness._core.scope import Scope, Step
    from rotadj_harness._rotation.trial import LAWS

    def parameters(target: Target) -> list[object]:
        if target.status:
            return [pytest.param(target, Step("load"), id=target.name)]
        backend = get_backend(target.name, ready=False)
        steps = steps_for(backend, Scope(dtypes=dtypes)) if dtypes else []
        steps = [step for step in steps if not LAWS[step.law].why_skipped(backend)]
        names = ("-".join(filter(None, (target.name, target.label, *step))) for step in steps)
        return [
            pytest.param(target, step, id=name) for step, name in zip(steps, names, strict=True)
        ]

    targets = [target for name in backends or backend_names() for target in targets_for(name)]

    @pytest.mark.parametrize(("target", "step"), [p for t in targets for p in parameters(t)])
    def test_laws(target: Target, step: Step) -> None:
        if target.status:
            pytest.skip(target.reason)
        status, message = verdict_of(target, step, seed, quick)
        if status == "fail":
            pytest.fail(message, pytrace=False)
        if status == "skip":
            pytest.skip(message)

    return test_laws


def reproduce(
    *,
    backend: str,
    law: str,
    file: str | None = None,
    device: str = "cpu",
    repeats: int = 1,
    **case: Any,
) -> None:
    """Try one law on one input, and raise if it fails. `rotadj check` writes calls to this.

    A failure that comes by chance is tried `repeats` times, or for half a minute.
    """
    from rotadj_harness._commands.evidence import sentence
    from rotadj_harness._commands.examiner import subject_of
    from rotadj_harness._commands.targets import Target
    from rotadj_harness._core.comparisons import Violation
    from rotadj_harness._rotation.cases import Case
    from rotadj_harness._rotation.trial import LAWS, judge

    subject = subject_of(Target(backend, device, Path(file) if file else None))
    subject.patience, deadline = math.inf, time.monotonic() + LONGEST_REPEAT_SECONDS
    try:
        for _ in range(repeats):
            judge(subject, LAWS[law], Case(**case))
            if time.monotonic() > deadline:
                break
    except Violation as violation:
        _, error, bound = violation.comparison.worst()
        message = sentence(violation.comparison, Case(**case), None)
        raise AssertionError(f"{message}; error {error:.2e}, bound {bound:.2e}") from None
