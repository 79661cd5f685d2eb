"""Laws of the operator itself: which matrix it is, and that it is one."""

import math
import time

import numpy as np

from rotadj._backend import OPS
from rotadj_harness._laws import inputs, oracle
from rotadj_harness._laws.cases import Case
from rotadj_harness._laws.law import Claims, law
from rotadj_harness._laws.oracle import agreement, peak, rounding, tolerance
from rotadj_harness._laws.subject import Subject
from rotadj_harness._laws.verdicts import Comparison, inner, widened

LARGEST_MATRIX = 48
"""Pixels. Up to here the two matrices are compared entry by entry."""

SLOWEST_CALL_SECONDS = 20


class TooSlow(Exception):
    """The backend would take too long on a case. That is no fault of correctness."""


def agrees(subject: Subject, case: Case, op: str, epsilon: float | None = None) -> Comparison:
    source = case.images()
    if op.endswith("adjoint"):
        source = case.images(1) * oracle.decided(op, case)
    return agreement(op, source, subject.apply(op, source, case), case, epsilon)


def operators(subject: Subject) -> list[str]:
    return [op for op in OPS if subject.has(op)]


def transposes(subject: Subject, case: Case, op: str, transpose: str) -> Claims:
    x, y = case.images(0), case.images(1)
    ax, aty = subject.apply(op, x, case), subject.apply(transpose, y, case)
    # The two sides may round a position differently, but must settle a tie or a kink alike.
    room = tolerance(op, case) * peak(x)
    if op == "forward" and case.data == "smooth" and case.method != "nearest":
        room = oracle.sway(op, x, case)[1] + rounding(case) * peak(x)
    terms = 2 * room * abs(widened(y))
    # Against random signs, errors add in squares. Eight deviations are never reached by chance.
    bound = terms.sum() if case.data != "noise" else min(terms.sum(), 8 * np.linalg.norm(terms))
    yield Comparison(f"<{op} x, y> is not <x, {transpose} y>", inner(ax, y), inner(x, aty), bound)

    size = math.prod(case.sides)
    if size <= LARGEST_MATRIX:
        basis = case.but(shape=(size, *case.sides), poses=case.poses[:1])
        unit = 0.6 + 0.8j if case.is_complex else 1
        impulses = (np.eye(size) * unit).reshape(basis.shape).astype(case.dtype)
        matrix, other = (
            subject.apply(f, impulses, basis).reshape(size, size) for f in (op, transpose)
        )
        what = f"the matrix of {transpose} is not the transpose of {op}'s"
        yield Comparison(what, other, matrix.T, tolerance(op, basis)[0])


@law("reference", inputs.WIDE, against_reference=True)
def reference(subject: Subject, case: Case) -> Claims:
    """A x and A^T y are those of the float64 definition."""
    yield agrees(subject, case, "forward")
    yield agrees(subject, case, "adjoint")


@law("adjoint", inputs.WIDE)
def adjoint(subject: Subject, case: Case) -> Claims:
    """<A x, y> = <x, A^T y>, and on small images the two matrices are transposes."""
    yield from transposes(subject, case, "forward", "adjoint")


@law("linearity", inputs.NARROW)
def linearity(subject: Subject, case: Case) -> Claims:
    """A (a x + b z) = a A x + b A z, with complex a for complex images; and A 0 = 0."""
    x, z = case.images(0), case.images(1, "noise")
    a, b = (0.3 - 1.1j if case.is_complex else -1.3), 40.7
    # Each side is a rounded sum, of terms as large as this.
    bound = 4 * rounding(case) * (abs(a) * peak(x) + b * peak(z))
    for op in operators(subject):
        mixed, ax, az, zero = (subject.apply(op, v, case) for v in (a * x + b * z, x, z, 0 * x))
        yield Comparison(f"{op} is not linear", mixed, a * ax + b * az, bound * gain(op, case))
        yield Comparison(f"{op} of zero is not zero", zero, 0.0, 0.0)
    if case.is_complex:
        real, imaginary = (
            subject.apply("forward", v.astype(x.dtype), case) for v in (x.real, 1j * x.imag)
        )
        whole = subject.apply("forward", x, case)
        yield Comparison("the two parts do not rotate alike", real + imaginary, whole, bound / b)


@law("scaling", inputs.NARROW)
def scaling(subject: Subject, case: Case) -> Claims:
    """A (s x) = s A x, for powers of two near both ends of the dtype's range."""
    x, large = case.images(), 2.0 ** int(0.7 * np.finfo(case.dtype).maxexp)
    for op in operators(subject):
        plain, bound = subject.apply(op, x, case), 4 * rounding(case) * peak(x) * gain(op, case)
        for factor in (large, 1 / large):
            scaled = widened(subject.apply(op, x * factor, case)) / factor
            yield Comparison(f"{op} does not scale by {factor:.0e}", scaled, plain, bound)


@law("sizes", inputs.HUGE, methods=("bilinear", "bicubic", "nearest"), once=True)
def sizes(subject: Subject, case: Case) -> Claims:
    """The reference law holds past 2^16 rows, columns and images, and past 2^20 pixels."""
    count, height, width = case.shape
    sample = case.but(shape=(-(-count // 64), min(height, 130), min(width, 130)))
    seconds = min(_seconds(subject, sample) for _ in range(2)) * min(64, case.size / sample.size)
    if seconds > SLOWEST_CALL_SECONDS:
        raise TooSlow(f"a call on {case} would take over {SLOWEST_CALL_SECONDS} s")
    subject.grace = 4 * seconds
    try:
        yield from reference(subject, case)
        if case.size > 2**20:
            yield from (agrees(subject, case, op) for op in operators(subject)[2:])
    finally:
        subject.grace = 0.0


def _seconds(subject: Subject, case: Case) -> float:
    start = time.perf_counter()
    subject.apply("adjoint", case.images(), case)
    return time.perf_counter() - start


def gain(op: str, case: Case) -> np.ndarray | float:
    """How much larger than its input an operator's terms can be."""
    return 4 * oracle.speed(case) if op.startswith("tangent") else 1.0
