"""Judging a large result at little more than the cost of one call of the reference.

Most elements lie within the part of their bound that needs no measuring. The whole bound is
measured only for the others, and for a sample of their peers.
"""

from functools import partial

import numpy as np

from rotadj_harness._core.comparisons import Comparison, widened
from rotadj_harness._core.precision import Precision
from rotadj_harness._kernels import bounds
from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.cases import MOST
from rotadj_harness._kernels.problems import Forward, Inputs

CHUNK = 2**16
"""How many elements are compared at a time. A smaller problem is judged whole."""
PEERS = 4
"""How many elements are sampled for each suspect."""


def judged(
    f: Forward, x: Inputs, outputs: list[Value] | None = None
) -> tuple[Comparison, list[Value]]:
    """The claim that the kernel's outputs are the reference's, and those. It is called for none."""
    exact = f.exact(x)
    if max(each.numbers.size for each in (*x, *exact)) <= CHUNK:
        outputs = f.outputs(x) if outputs is None else outputs
        return f.against_reference(x, f.flat(x, outputs)), outputs
    outputs = f.unjudged(x) if outputs is None else outputs
    f.require_form(x, outputs)
    screens = list(map(partial(_screened, x), outputs, exact, f.precisions(x)))
    if not any(suspects.size for suspects, _ in screens):
        return max((claim for _, claim in screens), key=Comparison.worst), outputs
    random, places = f.case.random(97), []
    for (suspects, _), each in zip(screens, exact, strict=True):
        size, wanted = each.numbers.size, max(CHUNK, PEERS * suspects.size)
        chosen = random.random(size, "f4") * size < wanted
        chosen[suspects] = True
        places.append(np.flatnonzero(chosen))
    part = f.only(x, places)
    claim = part.against_reference(x, part.flat(x, part.selected(outputs)))
    if claim.worst().excess <= 1:
        return claim, outputs
    if f.case.size <= MOST:  # The whole result makes a picture, and may show the cause.
        return f.against_reference(x, f.flat(x, outputs)), outputs
    n = next(n for n, each in enumerate(exact) if claim.what.startswith(f"{each.name} differs"))
    at = claim.excess().argmax()
    index = tuple(map(int, np.unravel_index(places[n][at], exact[n].numbers.shape)))
    return Comparison(f"{claim.what} at {index}", *(np.ravel(e)[at] for e in claim[1:])), outputs


def _screened(
    x: Inputs, got: Value, exact: Value, precision: Precision
) -> tuple[np.ndarray, Comparison]:
    """The places that exceed the least bound, and the claim for the chunk that comes closest."""
    ours, theirs = got.numbers.ravel(), exact.numbers.ravel()
    what, suspects = f"{exact.name} differs from the reference", [np.zeros(0, int)]
    closest, most = Comparison(what, 0.0, 0.0, 0.0), 0.0
    if not exact.is_float:
        return np.flatnonzero(ours != theirs), closest
    for start in range(0, ours.size, CHUNK):
        own, right = (widened(each[start : start + CHUNK]) for each in (ours, theirs))
        bound = bounds.least(x, exact, precision) * abs(right) + precision.tiny
        excess = abs(own - right) / bound
        if not (worst := excess.max()) <= 1:
            is_a_fill = np.isinf(right) & (own == right)
            suspects.append(start + np.flatnonzero(~((excess <= 1) | is_a_fill)))
        elif worst > most:
            closest, most = Comparison(what, own, right, bound), worst
    return np.concatenate(suspects), closest
