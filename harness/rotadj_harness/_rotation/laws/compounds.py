"""Laws of what the public functions make of a rotation: boundary modes, and projections."""

import math
from functools import partial

import numpy as np

import rotadj
from rotadj.extend import Operation
from rotadj_harness._core.comparisons import Claims, Comparison, inner, widened
from rotadj_harness._rotation import inputs, oracle
from rotadj_harness._rotation.cases import SPLINES, TAPPED, Case
from rotadj_harness._rotation.law import law
from rotadj_harness._rotation.subject import Subject

MODES = "edge", "reflect", "symmetric", "wrap"
MARGIN = 48  # A prefilter's weights are below rounding from here on.

compound_law = partial(law, methods=(*TAPPED, *SPLINES), is_for_built_ins=True)


@compound_law("modes", inputs.OFF_TIES)
def modes(subject: Subject, case: Case) -> Claims:
    """A mode rotates the image as `np.pad` continues it, and its adjoint is the transpose."""
    x, y, rim = case.images(), case.images(1), 2 * sum(case.sides) + MARGIN
    poses = tuple((angle, row + rim, column + rim) for angle, row, column in case.poses)
    bound = oracle.tolerance(Operation.FORWARD, case) * oracle.peak(x)
    for mode in MODES:
        padded = np.pad(x, [(0, 0), (rim, rim), (rim, rim)], mode)  # type: ignore[call-overload]
        wide = case.but(
            shape=padded.shape, poses=poses, shifts=((-rim, -rim),), output_sides=case.sides
        )
        got = _call(subject, case, "rotate", x, mode=mode)
        expected = oracle.exact(Operation.FORWARD, padded, wide)
        yield Comparison(f"mode {mode!r} differs from padding", got, expected, bound)
        back = _call(subject, case, "rotate_adjoint", y, mode=mode)
        yield _transposes(f"mode {mode!r}", (x, back), (got, y), bound)


@compound_law("projection", inputs.OFF_TIES)
def projection(subject: Subject, case: Case) -> Claims:
    """A projection is the sum of a tall rotation's rows, and back-projection is its transpose."""
    x, rim, (height, width) = case.images(), sum(case.sides) + MARGIN, case.sides
    tall = case.but(shifts=((rim, 0),), output_sides=(height + 2 * rim, width))
    bound = (
        math.hypot(height, width)
        * (oracle.tolerance(Operation.FORWARD, case) * oracle.peak(x))[:, 0]
    )
    got, y = _call(subject, case, "project", x), case.images(1)[:, 0]
    expected = oracle.exact(Operation.FORWARD, x, tall).sum(1)
    yield Comparison("project differs from the sum of the reference's rows", got, expected, bound)
    back = _call(subject, case, "project_adjoint", y, input_shape=x.shape)
    yield _transposes("project", (x, back), (got, y), bound)


def _call(
    subject: Subject, case: Case, function: str, x: np.ndarray, **options: object
) -> np.ndarray:
    poses = np.array(case.poses) if len(case.poses) == 1 else case.per_image(case.poses)
    options |= {"method": case.method, "center": poses[:, 1:], "backend": subject.backend.name}
    return subject.caller.call(partial(getattr(rotadj, function), x, poses[:, 0], **options))


def _transposes(
    name: str,
    inputs: tuple[np.ndarray, np.ndarray],
    outputs: tuple[np.ndarray, np.ndarray],
    bound: np.ndarray,
) -> Comparison:
    """Against random signs, errors add in squares."""
    room = 8 * float(np.linalg.norm(bound * widened(outputs[1])))
    return Comparison(
        f"the adjoint of {name} fails the dot test", inner(*inputs), inner(*outputs), room
    )
