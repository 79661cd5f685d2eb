"""Judging a large result at little more than the cost of one call of the reference.

Most elements lie within the part of their bound that needs no measuring. The whole bound is
measured only for the others, and for a sample of their peers.
"""

from collections.abc import Sequence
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


def is_small(f: Forward, x: Inputs) -> bool:
    return max(each.numbers.size for each in (*x, *f.exact(x))) <= CHUNK


def judged(f: Forward, x: Inputs, outputs: list[Value]) -> tuple[Comparison, Sequence[float]]:
    """The claim that the kernel's outputs are the reference's, and the largest error in each."""
    if is_small(f, x):
        return _measured(f, x, outputs)
    f.require_form(x, outputs)
    exact, random, places = f.exact(x), f.case.random(97), []
    screens = map(partial(_screened, x), outputs, exact, f.precisions(x))
    suspects, closest, errors = zip(*screens, strict=True)
    if not any(map(len, suspects)):
        return max(closest, key=Comparison.worst), errors
    for own, each in zip(suspects, exact, strict=True):
        size, wanted = each.numbers.size, max(CHUNK, PEERS * own.size)
        chosen = random.random(size, "f4") * size < wanted
        chosen[own] = True
        places.append(np.flatnonzero(chosen))
    part = f.only(x, places)
    claim, of_the_part = _measured(part, x, part.selected(outputs))
    if claim.worst().excess > 1:
        if f.case.size <= MOST:  # The whole result makes a picture, and may show the cause.
            return _measured(f, x, outputs)
        n = next(n for n, e in enumerate(exact) if claim.what.startswith(f"{e.name} differs"))
        at = claim.excess().argmax()
        index = tuple(map(int, np.unravel_index(places[n][at], exact[n].numbers.shape)))
        claim = Comparison(f"{claim.what} at {index}", *(np.ravel(e)[at] for e in claim[1:]))
    return claim, np.maximum(errors, of_the_part).tolist()


def _measured(f: Forward, x: Inputs, outputs: list[Value]) -> tuple[Comparison, list[float]]:
    claims = f.claims(x, f.flat(x, outputs))
    errors = [np.max(each.error(), initial=0, where=np.isfinite(each.expected)) for each in claims]
    return max(claims, key=lambda claim: claim.worst().excess), errors


def _screened(x: Inputs, got: Value, exact: Value, precision: Precision) -> tuple:
    """The places past the least bound, the closest chunk's claim, and the others' largest error."""
    ours, theirs = got.numbers.ravel(), exact.numbers.ravel()
    what, suspects = f"{exact.name} differs from the reference", [np.zeros(0, int)]
    closest, most, largest = Comparison(what, 0.0, 0.0, 0.0), 0.0, 0.0
    if not exact.is_float:
        return np.flatnonzero(ours != theirs), closest, largest
    for start in range(0, ours.size, CHUNK):
        own, right = (widened(each[start : start + CHUNK]) for each in (ours, theirs))
        bound = bounds.least(x, exact, precision) * abs(right) + precision.tiny
        excess = (errors := abs(own - right)) / bound
        if not (worst := excess.max()) <= 1:
            is_a_fill, errors = np.isinf(right) & (own == right), errors[excess <= 1]
            suspects.append(start + np.flatnonzero(~((excess <= 1) | is_a_fill)))
        elif worst > most:
            closest, most = Comparison(what, own, right, bound), worst
        largest = errors.max(initial=largest)
    return np.concatenate(suspects), closest, largest
