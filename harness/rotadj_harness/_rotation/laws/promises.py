"""The stricter laws, which bind a backend that lists them in `promises`."""

import numpy as np

from rotadj.extend import Operation
from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Claims, Comparison, same_bits
from rotadj_harness._rotation import inputs, oracle
from rotadj_harness._rotation.cases import TAPPED, Case
from rotadj_harness._rotation.law import law
from rotadj_harness._rotation.problems import Decided, each_operation
from rotadj_harness._rotation.subject import Subject


@law("deterministic", inputs.CONTENDED, promise=True)
def deterministic(subject: Subject, case: Case) -> Claims:
    for problem in each_operation(subject, case):
        yield from laws.determinism(problem)


@law("exact-quarter-turns", inputs.ON_GRID, promise=True)
def exact_quarter_turns(subject: Subject, case: Case) -> Claims:
    """A quarter turn that maps the grid onto itself is the permutation, NaN included."""
    for operation in (Operation.FORWARD, Operation.ADJOINT):
        x = case.images(0, operation)
        special = np.resize(np.array([np.nan, np.inf, -np.inf]), x.size).reshape(x.shape)
        x.real = np.where(case.random(1).random(x.shape) < 0.2, special, x.real)
        got, expected = subject.apply(operation, x, case), oracle.exact(operation, x, case)
        # Adding 0 forgives the sign of a zero that stands for the outside.
        what = f"{operation} is not the exact permutation"
        yield same_bits(what, got + 0, expected.astype(x.dtype))


@law("accurate-positions", inputs.FAR_REACHING, promise=True, methods=TAPPED)
def accurate_positions(subject: Subject, case: Case) -> Claims:
    """The reference law holds with no more slack than float64 positions need."""
    for operation in (Operation.FORWARD, Operation.ADJOINT):
        yield from laws.reference(Decided(subject, operation, case, oracle.DOUBLE))


@law("symmetric-kinks", inputs.ON_KINKS, promise=True, needs="tangent", methods=("bilinear",))
def symmetric_kinks(subject: Subject, case: Case) -> Claims:
    """On a kink, the derivative is the mean of the two one-sided ones."""
    for f in each_operation(subject, case):
        if f.operation.is_derivative:
            x, what = f.draw(0), f"{f.name} is not the mean of the two sides"
            bound = oracle.tolerance(f.operation, case) * oracle.peak(x)
            yield Comparison(what, f(x), oracle.exact(f.operation, x, case), bound)
