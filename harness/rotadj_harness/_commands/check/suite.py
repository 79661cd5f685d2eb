"""The laws in the caller's own process: as pytest tests, and for repeating one failure."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rotadj.extend import METHOD_NAMES, backend_names
from rotadj_harness._kernels.arrays import FLOATS

LONGEST_REPEAT_SECONDS = 30


def law_tests(
    *backends: str | Callable[..., object],
    seed: int = 0,
    dtypes: Sequence[str] = FLOATS,
    methods: Sequence[str] = METHOD_NAMES,
    quick: bool = False,
) -> Callable[..., None]:
    """A pytest test that runs each law that applies to the named backends, or to all of them.

        test_laws = rotadj_harness.law_tests("my-kernel")

    A function under `@kernel` may stand for a name. What cannot run is skipped with the reason;
    where there is no GPU, what needs one runs on the virtual one. With `quick`, each law tries only
    a few small cases.
    """
    import pytest

    from rotadj_harness._commands.check.in_pytest import steps_of, targets_for, verdict_of
    from rotadj_harness._core.trial import Step
    from rotadj_harness._targets.target import Target

    parameters = []
    for target in (each for name in backends or backend_names() for each in targets_for(name)):
        for step in [Step("load")] if target.status else steps_of(target, dtypes, methods):
            parts = [target.name] if target.status else [target.name, target.label, *step]
            parameters.append(pytest.param(target, step, id="-".join(filter(None, parts))))

    @pytest.mark.parametrize(("target", "step"), parameters)
    def test_laws(target: Target, step: Step) -> None:
        status, message = verdict_of(target, step, seed, quick)
        if status == "fail":
            pytest.fail(message, pytrace=False)
        if status == "skip":
            pytest.skip(message)

    return test_laws


def reproduce(*, backend: str, law: str, repeats: int = 1, **case: Any) -> None:
    """Try one law on one input, and raise if it fails. `rotadj check` writes calls to this.

    `case` has the input's keywords, with those that say where the code is and where it runs.
    A failure that comes by chance is tried `repeats` times, or for half a minute.
    """
    from rotadj_harness._core.comparisons import Violation
    from rotadj_harness._targets.subjects import Choices, Rotation, Subject
    from rotadj_harness._targets.target import Target

    file, against, size, card = (case.pop(key, None) for key in ("file", "against", "size", "card"))
    subject: Subject = Rotation(backend, Path(file) if file else None)
    if file and "sizes" in case:
        choices = Choices(Path(against) if against else None, tuple((size or {}).items()))
        subject = choices.subject(backend, Path(file))
    trial = Target(subject, case.pop("device", "cpu"), card=card).trial()
    chosen, deadline = trial.case_of(**case), time.monotonic() + LONGEST_REPEAT_SECONDS
    try:
        for _ in range(repeats):
            trial.judge(law, chosen)
            if time.monotonic() > deadline:
                break
    except Violation as violation:
        raise AssertionError(str(trial.failure(law, chosen, violation, repeats > 1))) from None
