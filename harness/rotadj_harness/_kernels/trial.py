"""The laws that hold for any kernel, and trying them on one."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from rotadj.extend import KINDS
from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Claims, LeftOut, NoAnswer, Violation, inner
from rotadj_harness._core.guards import Caller, Watch
from rotadj_harness._core.poison import poison_the_pool
from rotadj_harness._core.scope import Scope, Step
from rotadj_harness._core.search import Search, spread
from rotadj_harness._core.trial import Trial
from rotadj_harness._core.workers import free_memory
from rotadj_harness._kernels.cases import Cases
from rotadj_harness._kernels.kernel import Kernel, KernelCase
from rotadj_harness._kernels.problems import Backward, Forward

BYTES_PER_ELEMENT = 160  # The reference works on several copies in double precision.
MOST_ELEMENTS, HUGE_ELEMENTS = 2**25, 2**40
SECONDS_PER_ELEMENT = 4e-6  # What the virtual GPU may need on top of the time limit.
DRAWN_CASES, QUICK_CASES, QUICK_ELEMENTS = 6, 3, 2**18
EQUAL_CALLS, REPEATS, THREADS, ROUNDS = 40, 10, 3, 3


def _memory(f: Forward) -> Claims:
    """No output is left as a pool of memory had it."""
    x = f.draw(0)
    poison_the_pool(
        f.caller.kind, f.caller.device, [each.values.size for each in f.expected(x)], f.case.dtype
    )
    yield f.against_reference(x, f(x))


def _history(f: Forward) -> Claims:
    """Each input changes alone, and then one element does."""
    x, other = list(f.draw(0)), f.draw(1)
    changes = [laws.Change("", f, x)]
    for n, value in enumerate(other):
        x = [*x[:n], value, *x[n + 1 :]]
        changes.append(laws.Change(value.name, f, x))
    edited, place = x[0].numbers.copy(), slice(x[0].numbers.size // 2, x[0].numbers.size // 2 + 1)
    edited.flat[place] = changes[0].x[0].numbers.flat[place]
    changes.append(laws.Change("one element", f, [x[0]._replace(numbers=edited), *x[1:]]))
    return laws.history(changes[:-1] if f.kernel.is_a_task else changes)


class Law(NamedTuple):
    statement: Callable[[Forward], Claims]
    cases: Callable[[Cases], list[KernelCase]]


LAWS = {
    "reference": Law(laws.reference, Cases.whole),
    "sizes": Law(laws.reference, Cases.sizes),
    "values": Law(laws.reference, Cases.values),
    "strides": Law(laws.reference, Cases.strides),
    "memory": Law(_memory, Cases.typical),
    "alignment": Law(laws.alignment, Cases.packed),
    "history": Law(_history, Cases.typical),
    "replay": Law(partial(laws.staleness, calls=EQUAL_CALLS), Cases.typical),
    "threads": Law(lambda f: laws.threads([f] * THREADS, ROUNDS), Cases.typical),
    "races": Law(partial(laws.repeatability, repeats=REPEATS), Cases.collisions),
    "gradient": Law(laws.reference, Cases.gradients),
}


class KernelTrial(Trial[KernelCase]):
    def __init__(self, kernel: Kernel, device: str = "cpu", watch: Watch = nullcontext) -> None:
        self.kernel, kind = kernel, KINDS[kernel.arrays]
        self.caller = Caller(kind, kernel.home(device), watch)
        self._most_elements = HUGE_ELEMENTS

    @cached_property
    def _cases(self) -> Cases:
        return Cases(self.kernel)

    def steps(self, scope: Scope) -> list[Step]:
        dtypes = [each for each in self.kernel.dtypes if each in (scope.dtypes or [each])]
        return [
            Step(law, "", dtype) for law in LAWS if law in (scope.laws or LAWS) for dtype in dtypes
        ]

    def why_skipped(self, step: Step) -> str | None:
        if step.law == "strides" and "strides" not in self.kernel.accepts:
            return "the kernel takes only dense inputs"
        return (
            "it lists no gradients"
            if step.law == "gradient" and not self.kernel.gradients
            else None
        )

    def search(
        self, step: Step, seed: int, scope: Scope, announce: Callable[[KernelCase], None]
    ) -> Search[KernelCase]:
        search = Search(partial(self.claims, step.law), announce)
        seed = zlib.crc32(f"{seed} {step.law} {step.dtype}".encode())
        self._most_elements = HUGE_ELEMENTS if scope.huge else MOST_ELEMENTS
        cases = LAWS[step.law].cases(self._cases)
        if scope.quick:
            small = [case for case in cases if case.size <= QUICK_ELEMENTS]
            is_varied = step.law in ("values", "strides", "gradient")
            cases = small[:10] if is_varied else list(spread(small, QUICK_CASES))
            cases = cases[:1] if step.law == "replay" else cases  # It makes the most calls.
        search.visit(
            case.but(dtype=step.dtype, seed=(seed + n) % 2**16) for n, case in enumerate(cases)
        )
        if step.law == "values" and not (scope.quick or self.kernel.is_a_task):
            drawn = self._cases.drawn().map(lambda case: case and case.but(dtype=step.dtype))
            search.draw(drawn, DRAWN_CASES, seed)
        return search

    def call_once(self) -> None:
        with suppress(NoAnswer, LeftOut):
            for case in self._cases.typical()[:1]:
                list(self.claims("reference", case.but(dtype=self.kernel.dtypes[0])))

    def admits(self, case: KernelCase) -> bool:
        ranges = self.kernel.ranges
        return (
            isinstance(case, KernelCase)
            and case.sizes.keys() == ranges.keys()
            and all(low <= case.sizes[name] <= high for name, (low, high) in ranges.items())
            and (case.least or {}).items() <= {n: low for n, (low, _) in ranges.items()}.items()
        )

    def case_of(self, **keywords: Any) -> KernelCase:
        return KernelCase(**keywords)

    def claims(self, law: str, case: KernelCase) -> Claims:
        if not self.kernel.runs_at(case.sizes):
            raise NoAnswer
        size = self.kernel.elements(case.sizes)
        if size > min(self._most_elements, free_memory() / BYTES_PER_ELEMENT):
            raise LeftOut(f"{case}, which has {size:,} elements; choose smaller sizes with --size")
        problem = (Backward if law == "gradient" else Forward)(self.kernel, self.caller, case)
        with self.caller.under(grace=size * SECONDS_PER_ELEMENT):
            yield from LAWS[law].statement(problem)

    def likely_cause(self, case: KernelCase, violation: Violation) -> str | None:
        claim = violation.comparison
        wrong = claim.excess() > 1
        if (
            "the reference" not in claim.what
            or np.shape(claim.got) != np.shape(claim.expected)
            or not np.ndim(claim.bound)
        ):
            return None
        got, right = (np.atleast_1d(each) for each in (claim.got, claim.expected))
        if not np.isfinite(got[wrong]).any():
            overflows = case.values in ("large", "far negative", "offset", "spread")
            return (
                "a value overflows on the way"
                if overflows
                else "part of it is never written, or is NaN"
            )
        if not got[wrong].any():
            return "it is zero where the reference is not"
        if case.layout != "dense":
            return "the strides are taken for dense ones"
        gain = inner(right, got).real / (inner(right, right).real or 1)
        if got.size > 2 and claim._replace(expected=gain * right).worst().excess <= 1:
            return "it is off by a constant factor"
        is_slight = abs(got - right).max() < 0.02 * abs(right).max()
        return (
            "part of the work is done in too low a precision"
            if is_slight and wrong.mean() > 0.1
            else None
        )
