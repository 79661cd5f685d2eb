"""Laws of the operator itself: which matrix it is, and that it is one."""

import time

from rotadj.extend import Operation
from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Claims
from rotadj_harness._core.search import TooSlow
from rotadj_harness._rotation import inputs
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.law import law
from rotadj_harness._rotation.problems import Decided, Rotating, Transposes, each_operation
from rotadj_harness._rotation.subject import Subject

SLOWEST_CALL_SECONDS = 20


@law("reference", inputs.WIDE, against_reference=True)
def reference(subject: Subject, case: Case) -> Claims:
    """A x and A^T y are those of the float64 definition."""
    for operation in (Operation.FORWARD, Operation.ADJOINT):
        yield from laws.reference(Decided(subject, operation, case))


@law("adjoint", inputs.WIDE)
def adjoint(subject: Subject, case: Case) -> Claims:
    return laws.adjoint(Transposes(subject, Operation.FORWARD, case))


@law("linearity", inputs.NARROW)
def linearity(subject: Subject, case: Case) -> Claims:
    """The two parts of a complex image rotate alike, too."""
    for problem in each_operation(subject, case):
        yield from laws.linearity(problem)
    if case.is_complex:
        f = Rotating(subject, Operation.FORWARD, case)
        x = f.draw(0)
        parts = f(x.real.astype(x.dtype)) + f((1j * x.imag).astype(x.dtype))
        yield f.alike("the two parts do not rotate alike", parts, f(x), f.size(x))


@law("scaling", inputs.NARROW)
def scaling(subject: Subject, case: Case) -> Claims:
    for problem in each_operation(subject, case):
        yield from laws.scaling(problem, share_of_range=0.7)


@law("sizes", inputs.HUGE, methods=("bilinear", "bicubic", "nearest"), once=True)
def sizes(subject: Subject, case: Case) -> Claims:
    """The reference law holds past 2^16 rows, columns and images, and past 2^20 pixels."""
    count, height, width = case.shape
    sample = case.but(shape=(-(-count // 64), min(height, 130), min(width, 130)))
    seconds = min(_seconds(subject, sample) for _ in range(2)) * min(64, case.size / sample.size)
    if seconds > SLOWEST_CALL_SECONDS:
        raise TooSlow(f"a call on {case} would take over {SLOWEST_CALL_SECONDS} s")
    subject.caller.grace += 4 * seconds
    try:
        for operation in subject.operations:
            if case.size > 2**20 or not operation.is_derivative:
                yield from laws.reference(Decided(subject, operation, case))
    finally:
        subject.caller.grace -= 4 * seconds


def _seconds(subject: Subject, case: Case) -> float:
    start = time.perf_counter()
    subject.apply(Operation.ADJOINT, case.images(0, Operation.ADJOINT), case)
    return time.perf_counter() - start
