"""Trying all sizes at their greatest at once: by value, or else by a trial launch.

That is a call at sizes that are too large to compute, on memory that is only reserved. The virtual
GPU checks each launch's limits, and runs some of its blocks. No value is judged.
"""

import math
import re
import traceback
from collections.abc import Iterator
from contextlib import nullcontext

import rotadj_emulator
from rotadj_harness._core.comparisons import LEFT_OUT, Claims, nowhere
from rotadj_harness._core.guards import CallError, sanitized
from rotadj_harness._core.terminal import joined, one_line
from rotadj_harness._core.trial import COVERED, Skipped
from rotadj_harness._kernels.arrays import results_of
from rotadj_harness._kernels.backward import Backward, recorded
from rotadj_harness._kernels.cases import MANY, MOST
from rotadj_harness._kernels.kernel import KernelCase, described
from rotadj_harness._kernels.problems import HAS_SHAPE, Forward
from rotadj_harness._kernels.run import NOT_QUICK, QUICK_ELEMENTS, LawRun

LAUNCH = "launch"
"""The name of the law that makes the trial launch."""

WRAPPING = 2**31
MOST_ELEMENTS = 2**25
"""The most elements that are judged by value, unless --huge is given."""

NO_MEMORY = "the memory cannot be reserved"


def up_to_the_greatest(run: LawRun) -> Iterator[KernelCase]:
    """Ever larger cases, to be judged by value. The trial's note then says how far they came."""
    kernel, is_quick = run.kernel, run.scope.quick
    if run.spares_the_greatest or not (whole := run.cases.of(kernel.greatest)):
        return
    top, passed = whole[0], list[Forward]()
    limits = (MANY,) if is_quick else (MOST,) if top.size <= MOST else (MANY, MOST, math.inf)
    for case in run.cases.of(*(kernel.fitted(top.sizes, limit) for limit in limits)):
        is_too_large = case.size > QUICK_ELEMENTS if is_quick else not run.fits(case)
        if is_too_large or not _is_affordable(case, passed, run):
            break
        yield case.but(edits=not is_quick)
        if f := run.passed:
            passed.append(f)
            run.trial.note = f"{COVERED}by value up to {described(case.sizes)}" * bool(case.sizes)
            if case == top:
                run.trial.note += f", {run.cases.whose} sizes" * bool(run.trial.note)
                run.judged_whole.add((type(f), case.dtype))
                return
    if LAUNCH not in (run.scope.laws or [LAUNCH]):
        run.trial.note = joined(run.trial.note, f"{_left_out(run)}`{LAUNCH}` was not chosen")


def launches(run: LawRun) -> Iterator[KernelCase]:
    """The trial launch at the greatest sizes, unless those have been judged in full."""
    if run.spares_the_greatest:
        raise Skipped(NOT_QUICK)
    kernel = run.kernel
    for top in run.cases.of(kernel.greatest):
        passes = Forward, *[Backward] * bool(kernel.gradients)
        is_judged = all((each, top.dtype) in run.judged_whole for each in passes)
        # Above `MOST`, only one configuration of an autotuned kernel has been judged.
        if is_judged and top.size <= MOST:
            raise Skipped(f"{run.cases.whose} sizes were judged by value")
        if run.trial.has_failed and top.size <= MOST:
            raise Skipped("the sizes are small, and another law has failed")
        excuse = f"{run.cases.whose} sizes were judged only by value, since "
        case = top.but(is_a_trial_launch=True, excuse=excuse if is_judged else _left_out(run))
        yield case
        obstacle = first = _obstacle(run)
        # Sizes that do fit may still be enough for an offset to wrap.
        while obstacle and obstacle.startswith(NO_MEMORY) and case.size > WRAPPING:
            sizes = kernel.fitted(case.sizes, case.size * 0.75)
            if sizes == case.sizes:
                break
            yield (case := case.but(sizes=sizes, size=kernel.elements(sizes)))
            obstacle = _obstacle(run)
        if not (obstacle or is_judged):
            run.trial.note = f"{COVERED}only by a trial launch at {described(case.sizes)}"
        if first:
            raise Skipped(case.excuse + first)


def _obstacle(run: LawRun) -> str | None:
    return run.passed.obstacle if run.passed else "the call cannot be emulated"


def _left_out(run: LawRun) -> str:
    sizes = described(run.kernel.greatest)
    return f"{LEFT_OUT} {run.cases.whose} sizes, {sizes}{run.cases.remedy}, since "


def _is_affordable(case: KernelCase, passed: list[Forward], run: LawRun) -> bool:
    """Whether a case's time and results stay in bounds, if they grow as they have so far."""
    if case.size <= MOST or not passed:
        return True
    first, last = passed[0], passed[-1]

    def expected(before: float, now: float, least_power: float) -> float:
        is_known = before and now and last.case.size > first.case.size
        power = math.log(now / before, last.case.size / first.case.size) if is_known else 1
        return now * (case.size / max(last.case.size, 1)) ** min(max(power, least_power), 3)

    is_small = expected(first.results, last.results, 0) <= 2 * MOST_ELEMENTS or run.scope.huge
    return is_small and expected(first.seconds, last.seconds, 1) <= run.scope.patience / 2


def trial_launch(f: Forward) -> Claims:
    """Each launch keeps to the card's limits and to its arrays, in the backward pass too.

    If the call cannot finish for a reason that is not the kernel's fault, `f.obstacle` says so.
    """
    kernel, device = f.kernel, f.caller.device
    if not (rotadj_emulator.installed_card() and device.startswith("cuda")):
        f.obstacle = "a trial launch needs arrays on the virtual GPU"
        return

    def call() -> None:
        function, arrays = kernel.function(f.case, device), kernel.reserve(f.case, device)
        results = results_of(function(*arrays))
        shapes.extend(tuple(each.shape) for each in results if hasattr(each, "shape"))
        if kernel.gradients:
            recorded(kernel, function, arrays)()

    operators, shapes = None, list[tuple[int, ...]]()
    if kernel.arrays == "torch":
        from rotadj_harness._kernels.reserving import Reserving

        operators = Reserving()
    with sanitized() as seen, rotadj_emulator.sampling_blocks() as sample:
        seen.rejections.clear()
        try:
            with operators or nullcontext():
                f.caller.call(call)
        except CallError as error:
            # Its frames hold the arrays.
            traceback.clear_frames((error.__cause__ or error).__traceback__)
            words = one_line(error.__cause__ or error)
            if re.search("out ?of ?memory|MemoryError|allocate memory", words, re.I):
                f.obstacle = f"{NO_MEMORY} ({words})"
            elif operators and operators.has_guessed:
                f.obstacle = f"the call depends on values ({words})"
            elif not _refused_launches(seen):
                raise
        finally:
            if kernel.arrays == "cupy":  # Or its pool would leave later calls no memory.
                f.caller.kind.xp.get_default_memory_pool().free_all_blocks()
        for reason in _refused_launches(seen):
            yield nowhere(reason.replace(";", ","), True)
    for got, right in zip(shapes, kernel.result_shapes(f.case.sizes) or (), strict=False):
        what = f"the output {HAS_SHAPE} {got}, but the reference's has {right}"
        yield nowhere(what, got != right)
    f.obstacle = f.obstacle or next(iter(sample.unfinished), None)


def _refused_launches(seen: rotadj_emulator.Seen) -> list[str]:
    return [reason for reason in seen.rejections if reason.startswith("kernel `")]
