"""A likely cause for a failure, where its pattern is a known one. It never decides a verdict."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from rotadj.extend import Operation
from rotadj_emulator import installed_card
from rotadj_harness._core.comparisons import Comparison, Violation, inner, require
from rotadj_harness._core.guards import Unwritten
from rotadj_harness._core.search import FAULTS
from rotadj_harness._core.tracing import MOST_ELEMENTS, Rerun, told
from rotadj_harness._rotation import oracle
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.problems import Decided, GuardedBackend

PROBE = Case((1, 11, 14), ((0.6, 4.3, 7.1),))
"""A case big and lopsided enough to tell the known mistakes apart, which a shrunk case is not."""

LEAST_INTERIOR = 0.25
"""The share of an image that must be interior before a fault is put down to the border."""


def likely_cause(subject: GuardedBackend, case: Case, violation: Violation) -> str | None:
    comparison = violation.comparison
    probe = PROBE.but(method=case.method, dtype=case.dtype, precision=case.precision)
    ops = [each for each in subject.operations if each is not Operation.TANGENT_ADJOINT]
    for op in ops if case.method != "fft" or subject.built_in else ():
        x = probe.images()
        try:
            got = subject.apply(op, x, probe)
        except Unwritten:
            with subject.caller.under(poison=0), suppress(*FAULTS):
                require(oracle.agreement(op, x, subject.apply(op, x, probe), probe))
                return f"the {op} is right only if out holds zeros, so it must clear out first"
            return None
        except FAULTS:
            return None
        claim = oracle.agreement(op, x, got, probe)
        if claim.worst().excess > 1:
            for cause, mistaken in _mistakes(op, x, got, probe):
                if abs(got - mistaken).max() < 0.02 * claim.worst().error:
                    return cause
            found = _precision(claim, probe) or _pattern(claim, probe, op is Operation.FORWARD)
            return found or (_lost_terms(subject, probe) if op is Operation.ADJOINT else None)
    if case.data == "periodic":
        return "small images are right, so look for a capped grid, a narrow index or a tiled path"
    return _pattern(comparison, case, comparison.what.startswith("forward"))


def traced(subject: GuardedBackend, case: Case, violation: Violation) -> list[str]:
    """Follow a wrong pixel back, if an operation has left one on the virtual GPU."""
    what = violation.comparison.what
    op = next((e for e in subject.rotations if re.match(f"{e} (differs from|leaves) ", what)), None)
    if not (op and installed_card()) or case.size > MOST_ELEMENTS or case.method == "fft":
        return []
    f = Decided(subject, op, case)
    x = f.draw(0)
    sides = lambda z: f(z["source"]), lambda z: oracle.exact(op, z["source"], case)
    with suppress(*FAULTS), subject.caller.under(poison=0):
        if (claim := f.against_reference(x, f(x))).worst().excess > 1:
            return told(claim, case.size, partial(Rerun, subject.caller, {"source": x}, *sides))
    return []


def _mistakes(op: Operation, x: np.ndarray, got: np.ndarray, case: Case) -> Iterator[tuple]:
    """Each common mistake in words, with the result that it would give."""
    angle, row, column = case.poses[0]
    right = oracle.exact(op, x, case)

    def posed(*pose: float, op: Operation = op) -> np.ndarray:
        return oracle.exact(op, x, case.but(poses=(pose,)))

    if op is Operation.ADJOINT:
        forward = partial(posed, op=Operation.FORWARD)
        yield "the adjoint equals the rotation by -angle", forward(-angle, row, column)
        yield "the adjoint equals the forward", forward(angle, row, column)
    yield f"the {op} turns the wrong way, or swaps rows and columns", posed(-angle, row, column)
    yield "the angle is taken for degrees", posed(np.radians(angle), row, column)
    yield "the centre's row and column are swapped", posed(angle, column, row)
    yield "the centre is ignored", posed(angle, *((side - 1) / 2 for side in case.sides))
    for size, name in ((0.5, "half a pixel"), (1, "a pixel")):
        for down, across in size * (np.indices((3, 3)).reshape(2, -1).T - 1):
            yield f"the centre is off by {name}", posed(angle, row + down, column + across)
    yield f"the {op} drops the imaginary part", right.real
    yield f"the {op} has a stray conjugate", right.conj()
    yield f"the {op} swaps the real and imaginary parts", 1j * right.conj()
    for method in sorted({"nearest", "bilinear", "bicubic"} - {case.method}):
        yield f"the {op} is that of {method}", oracle.exact(op, x, case.but(method=method))
    gain = inner(right, got).real / (inner(right, right).real or 1)
    yield f"the {op} has a gain of {gain:.6g}", gain * right


def _lost_terms(subject: GuardedBackend, probe: Case) -> str | None:
    """Recognise an adjoint that loses additions where outputs share a tap.

    With no negative term, such an adjoint is never too large, and is right in places.
    """
    ones = np.ones(probe.shape, probe.dtype)
    right = oracle.exact(Operation.ADJOINT, ones, probe).real
    with suppress(*FAULTS):
        missing = right - subject.apply(Operation.ADJOINT, ones, probe).real
        if missing.min() > -1e-3 and missing.max() > 1e-2 and (missing[right > 0.5] < 1e-3).any():
            return "the adjoint loses terms where outputs share a tap: use atomics, or np.add.at"
    return None


def _precision(claim: Comparison, case: Case) -> str | None:
    error = claim.worst().error / np.abs(claim.expected).max(initial=1)
    if np.finfo(case.dtype).bits == 64 and error < 1e-5:
        return "part of the work is done in single precision"
    return "weights or positions are too coarse" if error < 1e-2 else None


def _pattern(claim: Comparison, case: Case, reads_border: bool) -> str | None:
    """Describe where the wrong pixels lie, if in one row or column, the border or later images."""
    wrong = claim.excess() > 1
    if wrong.shape != case.shape or case.output_sides or wrong.all():
        return None
    images, rows, columns = (np.unique(axis) for axis in wrong.nonzero())
    for name, found, size in (("row", rows, case.shape[1]), ("column", columns, case.shape[2])):
        if len(found) == 1 and size > 2 and wrong.sum() > 1:
            return f"only {name} {found[0]} of {size} differs"
    if min(case.sides) > 8 and wrong.sum() > 3 and case.method != "fft":
        rim = np.ones(case.shape)
        rim[:, 2:-2, 2:-2] = 0
        if reads_border:  # The outputs that do not read wholly from within the image.
            rim = abs(oracle.exact(Operation.FORWARD, 1 - rim, case) - 1) > 1e-9
        if (rim == 0).mean() > LEAST_INTERIOR and not (wrong & (rim == 0)).any():
            return "only the border differs"
    if len(images) < case.shape[0] and images[0] > 0:
        return f"the images before image {images[0]} of the batch are right"
    return None
