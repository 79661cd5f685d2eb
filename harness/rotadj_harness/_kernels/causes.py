"""Naming the likely cause of a kernel's wrong result. A cause is named only on evidence."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from rotadj_harness._core.comparisons import Comparison
from rotadj_harness._core.guards import Arrays, sanitized
from rotadj_harness._core.tracing import Rerun
from rotadj_harness._kernels import triton_control
from rotadj_harness._kernels.arrays import FAR, Value
from rotadj_harness._kernels.cases import MOST
from rotadj_harness._kernels.kernel import UPSTREAM
from rotadj_harness._kernels.problems import Forward
from rotadj_harness._kernels.run import Holds

NUDGE, NUDGES = 2.0**-6, 5
"""The relative size of a nudge to the inputs, and how many are tried.

A nudge changes all rounding errors, and leaves the error of a wrong formula as it is.
"""
SLIGHT, OTHERS = 0.02, 4
"""The largest relative error that may be of rounding, and on how many more inputs."""


def likely_cause(f: Forward, claim: Comparison, holds: Holds) -> str | None:
    """Name the likely cause of a false claim, or return None. `holds` tries the law on a case."""
    case = f.case
    if f"changes its {UPSTREAM}" in claim.what:
        return "it is written in place, though another branch of the graph may share it"
    if "the reference" not in claim.what or np.shape(claim.got) != np.shape(claim.expected):
        return None
    if not np.ndim(claim.bound) and np.ndim(claim.got):
        return None
    if (known := f.kernel.known_cause(case)) or case.size > MOST:
        return known
    with triton_control.without_fusion() as launched, sanitized() as seen:
        seen.rejections.clear()
        if holds(case) and launched:
            return "Triton fuses a product with a sum; it passes with enable_fp_fusion=False"
    if seen.rejections:
        return f"an error of CUDA's goes unchecked: {seen.rejections[0].replace(';', ',')}"
    if case.layouts and holds(case.but(layouts={})):
        is_far = FAR in case.layouts.values()
        return "an offset wraps in 32 bits" if is_far else "the strides are taken for dense ones"
    if case.other_sizes is not None and holds(case.but(other_sizes=None)):
        return "the two calls share state, such as a workspace or an autotuner's choice"
    return None


def is_imprecise(f: Forward) -> bool:
    """Whether the errors are slight on any input, yet change wholly with a slight change of one."""
    with suppress(Exception), np.errstate(all="ignore"):  # The kernel need not take these inputs.
        # On one input, a wrong element may happen to be close to the right one.
        others = map(f.but(values="signed", kinds={}).draw, range(1, 1 + OTHERS))
        if f.case.size <= MOST and _is_rounding(f):
            pairs = (pair for x in others for pair in zip(f.unjudged(x), f.exact(x), strict=True))
            errors = ((abs(a.numbers - b.numbers).max(), abs(b.numbers).max()) for a, b in pairs)
            return all(error <= SLIGHT * max(size, 1) for error, size in errors)
    return False


def rerun(f: Forward, claim: Comparison) -> Rerun:
    """The means to repeat the call behind a claim about one whole result."""
    x = f.draw(0)
    n = next(n for n, each in enumerate(f.exact(x)) if claim.what.startswith(f"{each.name} "))

    def result(call: Callable[[list[Value]], list[Value]], inputs: Arrays) -> np.ndarray:
        return call([Value.of(each.name, inputs[each.name], each.dtype) for each in x])[n].numbers

    kernel, reference = partial(result, f.unjudged), partial(result, partial(f.reference, bits=64))
    return Rerun(f.caller, {e.name: e.numbers for e in x}, kernel, reference, n, f.kernel.made)


def _is_rounding(f: Forward) -> bool:
    """Whether the errors stay slight, and yet change wholly with a slight change of the inputs."""
    x, random, errors = f.draw(0), f.case.random(98), []
    for _ in range(NUDGES):
        near = [each.times(1 - NUDGE * random.random(each.numbers.shape)) for each in x]
        expected = f.expected(near)
        errors.append(f(near) - np.concatenate([each.values.ravel() for each in expected]))
        if not abs(errors[-1]).max() < SLIGHT * max(np.max(each.scale) for each in expected):
            return False
    return bool(np.std(errors, 0).sum() > 0.25 * np.mean(np.abs(errors), 0).sum())
