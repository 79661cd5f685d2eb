"""What the reference says, and how far from it a right kernel can be."""

from collections.abc import Iterator

import numpy as np

from rotadj import Geometry
from rotadj.extend import SNAP, Operation, get_backend
from rotadj_harness._core.comparisons import Bound, Comparison, widened
from rotadj_harness._core.precision import Precision
from rotadj_harness._rotation.cases import SPLINES, Case

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4, "fft": 4}
TAPS |= {"spline2": 4, "spline3": 6, "spline4": 8, "spline5": 12}
"""The taps of each method along one axis, which scale its rounding error.

For `fft` this stands for six transforms of a few roundings each, and for a spline it includes the
prefilter's gain.
"""

STEEPNESS = {"nearest": 0, "bilinear": 8, "bicubic": 24, "fft": 24} | dict.fromkeys(SPLINES, 32)
"""How fast each method's weights change with the position.

It is the sum of a matrix row's or column's absolute changes, per pixel that both coordinates move.
"""

DOUBLE = float(np.finfo(float).eps)


def rounding(case: Case) -> float:
    """The error of a weighted sum, over max|x|: some 16 roundings for each tap along an axis."""
    return TAPS[case.method] * Precision.of(case.dtype, case.precision).roundings(16, 2)


def reach(case: Case) -> np.ndarray:
    """For each image, a bound on the terms of a position: its sides, its centre and its shift."""
    offsets = np.hstack([np.array(case.poses)[:, 1:], case.all_shifts])
    sides = np.maximum(case.sides, case.output_shape[1:]).sum()
    return (sides + abs(case.per_image(offsets)).sum(1))[:, None, None]


def slack(case: Case) -> np.ndarray:
    """For each image, the pixels by which a position in the working precision can be off.

    A position is a few sums, each rounded. Rounding the angle moves it by that share of its arc.
    """
    angle = abs(case.per_image(case.poses))[:, :1, None]
    return (case.epsilon or Precision.of(case.dtype).epsilon) * reach(case) * (3 + angle)


def speed(case: Case) -> np.ndarray:
    """For each image, a bound on how fast its positions move along the case's direction."""
    spin, *drift = abs(case.per_image(case.direction())).T[..., None, None]
    return spin * reach(case) + 2 * sum(drift)


def peak(images: np.ndarray) -> np.ndarray:
    """max|x| for each image."""
    return abs(widened(images)).max((1, 2), keepdims=True)


def tolerance(op: Operation, case: Case) -> np.ndarray:
    """For each image, the error over max|x| from rounding and position, off ties and kinks."""
    total = rounding(case) + STEEPNESS[case.method] * slack(case)
    return 2 * total * speed(case) if op.is_derivative else total


def exact(
    op: Operation, x: np.ndarray, case: Case, nudge: np.ndarray | None = None, by: str = "reference"
) -> np.ndarray:
    """The reference's result. `nudge` moves each image's positions, by rows and columns."""
    source, function = widened(x), getattr(get_backend(by), op)
    result = np.empty(case.shape_for(op.transposed), source.dtype)
    for images, pose, shift, rates in _groups(case):
        if nudge is not None:
            shift = shift - matrix(pose[0]).T @ nudge[images][0]
        part, out = np.ascontiguousarray(source[images]), np.empty_like(result[images], order="C")
        # The poses are shared, so only the first row of each table is read.
        geometry = Geometry(case.method, pose[None, 0], pose[None, 1:], shared=True)
        function(part, out, geometry, *[rates[None]] * op.is_derivative, shift=shift[None])
        result[images] = out
    return result


def positions(pose: np.ndarray, shift: np.ndarray, case: Case) -> np.ndarray:
    """The row and the column that each output reads at, of shape `(2, outputs)`."""
    pixels, center = np.indices(case.output_shape[1:]).reshape(2, -1), pose[1:, None]
    return center + matrix(pose[0]) @ (pixels - shift[:, None] - center)


def matrix(angle: float) -> np.ndarray:
    """The 2 x 2 rotation matrix from the output's frame to the input's."""
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def sensitivity(op: Operation, source: np.ndarray, case: Case, centre: np.ndarray) -> np.ndarray:
    """How much the slack of its position can change each pixel of `centre`, the exact result.

    On a smooth image that is next to nothing, so a small error of gain shows at any size. On a kink
    it spans the two one-sided derivatives.
    """
    if case.method == "fft":
        return tolerance(op, case) * peak(source) + np.zeros(centre.shape)
    delta = slack(case) + 2 * SNAP * (op.is_derivative and case.method == "bilinear")
    ways = (1, 0), (-1, 0), (0, 1), (0, -1)
    up, down, left, right = (abs(exact(op, source, case, delta[:, 0] * w) - centre) for w in ways)
    curvature = STEEPNESS[case.method] * delta**2 * peak(source)
    return np.maximum(up, down) + np.maximum(left, right) + curvature


def agreement(op: Operation, source: np.ndarray, got: np.ndarray, case: Case) -> Comparison:
    """The claim that `got` is `op` of `source`. For an adjoint, pass `source` through `decided`."""
    what, scale = f"{op} differs from the reference", peak(source)
    if op.is_adjoint:
        bound = (tolerance(op, case) + rounding(case)) * scale  # Up to twice the terms.
        return Comparison(what, got, exact(op, source, case), bound)
    floor: Bound = tolerance(op, case) if op.is_derivative else rounding(case)
    if op.is_derivative and case.method == "bilinear":
        # Next to a kink, snapping onto it moves the reference's own position.
        floor = floor + 4 * SNAP * STEEPNESS[case.method] * speed(case) * ~decided(op, case)
    claim = Comparison(what, got, expected := exact(op, source, case), floor * scale)
    if claim.worst().excess <= 0.25:  # The room for the positions would take four more results.
        return claim
    if case.method == "nearest" and op is Operation.FORWARD:
        options = alternatives(op, source, case)
        closest = np.take_along_axis(options, abs(options - got).argmin(0)[None], 0)[0]
        return claim._replace(expected=closest)
    return claim._replace(bound=sensitivity(op, source, case, expected) + claim.bound)


def alternatives(op: Operation, source: np.ndarray, case: Case) -> np.ndarray:
    """The reference's four results with the positions at the four corners of their slack."""
    delta, corners = slack(case) + 2 * SNAP, [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    return np.stack([exact(op, source, case, delta[:, 0] * corner) for corner in corners])


def decided(op: Operation, case: Case, margin: np.ndarray | None = None) -> np.ndarray:
    """Mark the outputs with one right answer: those clear of any tie, and of a tangent's kinks."""
    clear = np.ones(case.output_shape, bool)
    if case.method == "nearest" or (case.method == "bilinear" and op.is_derivative):
        margin = slack(case.but(epsilon=None)) + 2 * SNAP if margin is None else margin
        for images, pose, shift, _ in _groups(case):
            at = positions(pose, shift, case) + 0.5 * (case.method == "nearest")
            clear[images] = abs(at - np.rint(at)).min(0).reshape(clear.shape[1:]) > margin[images]
    return clear


def _groups(case: Case) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """The images that share each pose, with that pose, its shift and its direction."""
    used = zip(case.poses[: case.shape[0]], case.all_shifts, case.direction(), strict=False)
    for n, (pose, shift, rates) in enumerate(used):
        yield slice(n, None, len(case.poses)), np.array(pose, float), shift, rates
