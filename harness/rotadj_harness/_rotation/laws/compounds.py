"""Laws of what the public functions make of a rotation: frames, modes, fills and projections.

The plan's stages build these for every backend, `reference` included, so the judge is `Definition`.
"""

import math
from functools import partial
from typing import Any

import numpy as np

import rotadj
from rotadj.extend import Operation
from rotadj_harness._core.comparisons import Claims, Comparison, inner, widened
from rotadj_harness._rotation import inputs, oracle
from rotadj_harness._rotation.cases import SPLINES, TAPPED, Case
from rotadj_harness._rotation.definition import Definition
from rotadj_harness._rotation.law import law
from rotadj_harness._rotation.problems import GuardedBackend

Pair = tuple[np.ndarray, np.ndarray]

MODES = "constant", "edge", "reflect", "symmetric", "wrap"
FILL = -0.75

# An outside backend does not answer for what the library builds.
compound_law = partial(law, methods=(*TAPPED, *SPLINES), outside=lambda *_: ())


@compound_law("modes", inputs.OFF_TIES)
def modes(subject: GuardedBackend, case: Case) -> Claims:
    """A mode rotates the image as `np.pad` continues it, and its adjoint is the transpose."""
    x, y = case.images(), case.images(1, Operation.ADJOINT)
    bound = oracle.tolerance(Operation.FORWARD, case) * np.maximum(oracle.peak(x), abs(FILL))
    for mode in MODES:
        call, definitions = partial(_call, subject, case, mode=mode), _definitions(case, mode, FILL)
        got = call("rotate", x, fill=FILL, output_shape=y.shape[1:])
        expected = np.array(list(map(Definition.rotate, definitions, x)))
        yield Comparison(f"mode {mode!r} differs from the definition", got, expected, bound)
        back = call("rotate_adjoint", y, input_shape=x.shape)
        linear = np.array(list(map(Definition.rotate, _definitions(case, mode), x)))
        yield _transposes(f"mode {mode!r}", (x, back), (linear, y), bound)


@compound_law("projection", inputs.OFF_TIES)
def projection(subject: GuardedBackend, case: Case) -> Claims:
    """A projection is the sum of a tall rotation's rows, and back-projection is its transpose."""
    x, y = case.images(), case.images(1, Operation.ADJOINT)[:, 0]
    each = (oracle.tolerance(Operation.FORWARD, case) * oracle.peak(x))[:, 0]
    bound = math.hypot(*case.sides) * each
    got = _call(subject, case, "project", x, detectors=y.shape[1])[0]
    expected = np.array(list(map(Definition.project, _definitions(case), x)))
    yield Comparison("project differs from the definition", got, expected, bound)
    back = _call(subject, case, "project_adjoint", y[None], input_shape=x.shape)
    yield _transposes("project", (x, back), (got, y), bound)


def _placements(case: Case) -> np.ndarray:
    """For each pose, its angle, its centre, and the shift that a caller would pass."""
    offset = np.subtract(case.output_shape[1:], case.sides) / 2
    return np.hstack([case.poses, case.all_shifts - offset])


def _definitions(case: Case, mode: str = "constant", fill: float = 0) -> list[Definition]:
    define = partial(Definition, case.sides, case.output_shape[1:], method=case.method, mode=mode)
    poses = case.per_image(_placements(case))
    return [define(angle, (cy, cx), (sy, sx), fill=fill) for angle, cy, cx, sy, sx in poses]


def _call(subject: GuardedBackend, case: Case, function: str, x: np.ndarray, **options: Any) -> Any:
    poses = _placements(case) if len(case.poses) == 1 else case.per_image(_placements(case))
    options |= {"method": case.method, "center": poses[:, 1:3], "backend": subject.backend.name}
    options |= {"shift": poses[:, 3:]} if case.is_shifted else {}
    angle = poses[None, :, 0] if "project" in function else poses[:, 0]  # One view of each image.
    call = partial(getattr(rotadj, function), x, angle, axes=(-2, -1), **options)
    return subject.caller.call(call)


def _transposes(name: str, inputs: Pair, outputs: Pair, bound: np.ndarray) -> Comparison:
    """The claim that a compound and its adjoint pass the dot test.

    The bound is a norm, since against random signs errors add in squares.
    """
    room = 8 * float(np.linalg.norm(bound * widened(outputs[1])))
    what = f"the adjoint of {name} fails the dot test"
    return Comparison(what, inner(*inputs), inner(*outputs), room)
