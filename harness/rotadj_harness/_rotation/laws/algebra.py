"""Laws of the operator itself: which matrix it is, and that it is one."""

from functools import partial

from rotadj.extend import Operation
from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Claims
from rotadj_harness._rotation import inputs
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.law import law, needs, of_each_operation, unless_another
from rotadj_harness._rotation.problems import Decided, GuardedBackend, Rotating, Transposes


@law("reference", inputs.WIDE._replace(blobs=inputs.BLOBS), unless_another)
def reference(subject: GuardedBackend, case: Case) -> Claims:
    """A x and A^T y are those of the float64 definition."""
    for operation in subject.rotations:
        yield from laws.reference(Decided(subject, operation, case))


@law("adjoint", inputs.WIDE, needs("adjoint"))
def adjoint(subject: GuardedBackend, case: Case) -> Claims:
    return laws.adjoint(Transposes(subject, Operation.FORWARD, case))


@law("linearity", inputs.NARROW)
def linearity(subject: GuardedBackend, case: Case) -> Claims:
    """Each operation is linear, and the two parts of a complex image rotate alike."""
    for problem in subject.problems(case):
        yield from laws.linearity(problem)
    if case.is_complex:
        f = Rotating(subject, Operation.FORWARD, case)
        x = f.draw(0)
        parts = f(x.real.astype(x.dtype)) + f((1j * x.imag).astype(x.dtype))
        yield f.alike("the two parts do not rotate alike", parts, f(x), f.size(x))


law("scaling", inputs.NARROW)(of_each_operation(partial(laws.scaling, share_of_range=0.7)))
