"""The stricter laws, which bind a backend that lists them in `promises`."""

from typing import Any

import numpy as np

from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Claims, Comparison, nowhere, same_bits
from rotadj_harness._rotation import inputs, oracle
from rotadj_harness._rotation.cases import TAPPED, Case
from rotadj_harness._rotation.law import Decorator, law, needs, of_each_operation
from rotadj_harness._rotation.problems import Decided, GuardedBackend


def promise(name: str, cases: inputs.Inputs, *functions: str, **options: Any) -> Decorator:
    """Add a law for the backends that promise it, and that have these optional functions."""

    def why_skipped(trial: Any) -> str | None:
        unpromised = None if name in trial.backend.promises else "the backend does not promise it"
        return needs(*functions)(trial) or unpromised

    return law(name, cases._replace(any_slack=True), why_skipped, **options)


promise("deterministic", inputs.CONTENDED)(of_each_operation(laws.determinism))


@promise("exact-quarter-turns", inputs.ON_GRID)
def exact_quarter_turns(subject: GuardedBackend, case: Case) -> Claims:
    """A quarter turn that maps the grid onto itself is the permutation, NaN included."""
    for operation in subject.rotations:
        x = case.images(0, operation)
        special = np.resize(np.array([np.nan, np.inf, -np.inf]), x.size).reshape(x.shape)
        x.real = np.where(case.random(1).random(x.shape) < 0.2, special, x.real)
        got, expected = subject.apply(operation, x, case), oracle.exact(operation, x, case)
        # Adding 0 forgives the sign of a zero that stands for the outside.
        what = f"{operation} is not the exact permutation"
        yield same_bits(what, got + 0, expected.astype(x.dtype))


@promise("accurate-positions", inputs.FAR_REACHING, methods=TAPPED)
def accurate_positions(subject: GuardedBackend, case: Case) -> Claims:
    """The reference law holds with no more slack than float64 positions need."""
    for operation in subject.rotations:
        yield from laws.reference(Decided(subject, operation, case.but(epsilon=oracle.DOUBLE)))


@promise("symmetric-kinks", inputs.ON_KINKS, "tangent", methods=("bilinear",))
def symmetric_kinks(subject: GuardedBackend, case: Case) -> Claims:
    """On a kink, the derivative is the mean of the two one-sided ones."""
    for f in subject.problems(case):
        if f.operation.is_derivative:
            x, what = f.draw(0), f"{f.name} is not the mean of the two sides"
            bound = oracle.tolerance(f.operation, case) * oracle.peak(x)
            yield Comparison(what, f(x), oracle.exact(f.operation, x, case), bound)


@promise("non-finite", inputs.CLEAR, methods=TAPPED)
def non_finite(subject: GuardedBackend, case: Case) -> Claims:
    """A NaN reaches just the outputs whose taps include it, from the middle and from the border.

    Only a built-in backend must also pass over a tap of weight zero inside the image.
    """
    epsilon = oracle.DOUBLE if subject.built_in else None
    for op in subject.rotations:
        x = case.images(0, op)
        middle, corners, border = np.zeros((3, *x.shape))
        middle[:, x.shape[1] // 2, x.shape[2] // 3] = 1
        corners[:, [0, 0, -1, -1], [0, -1, 0, -1]] = 1
        border[:, [0, -1]] = border[:, :, [0, -1]] = 1
        for spots in (middle, corners, border):
            reached = np.isnan(subject.apply(op, np.where(spots, np.nan, x), case))
            # Uneven values keep the weights of several taps from cancelling.
            marks = spots * case.random(1).uniform(0.5, 1, x.shape)
            exact = oracle.exact(op, marks, case)
            others = exact[None] if subject.built_in else oracle.alternatives(op, marks, case)
            faint = oracle.tolerance(op, case.but(epsilon=epsilon))
            is_read = (abs(exact) > faint) & others.all(0)
            yield nowhere(f"{op} loses a NaN", is_read & ~reached)
            yield nowhere(f"{op} spreads a NaN past its taps", reached & ~others.any(0))
