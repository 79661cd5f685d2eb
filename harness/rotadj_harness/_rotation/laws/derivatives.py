"""Laws of the derivatives by angle, centre and shift."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import rotadj
from rotadj.extend import Operation, SameKind, rotate_in_plain_torch, standing_in
from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Claims, Comparison, inner, widened
from rotadj_harness._rotation import inputs, oracle
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.law import law, needs
from rotadj_harness._rotation.problems import Decided, GuardedBackend, Transposes

FORWARD, ADJOINT, TANGENT, TANGENT_ADJOINT = Operation

STEP = 1e-7
"""The step of the central differences. Their error comes from rounding, not from curvature."""

Loss = Callable[[SameKind, SameKind], SameKind]
"""An elementwise function of the rotated image and a constant, as NumPy arrays or as tensors."""

LOSSES: dict[str, tuple[Loss, Loss]] = {
    # Each is a real function of the rotated image `z`, and its gradient, df/dRe + i df/dIm.
    "|z - c|^2": (lambda z, c: abs(z - c) ** 2, lambda z, c: 2 * (z - c)),
    # This one changes with the phase of z, so a missing conjugate shows.
    "Re(c z^2)": (lambda z, c: (c * z * z).real, lambda z, c: 2 * (c * z).conj()),
}


@law("tangent", inputs.MEDIUM._replace(blobs=inputs.TWO_BLOBS), needs("tangent"))
def tangent(subject: GuardedBackend, case: Case) -> Claims:
    """T x is the derivative of the definition, T^T is its transpose, and on a kink they agree."""
    yield from laws.reference(Decided(subject, TANGENT, case))
    if TANGENT_ADJOINT in subject.operations:
        yield from laws.reference(Decided(subject, TANGENT_ADJOINT, case))
        yield from laws.adjoint(Transposes(subject, TANGENT, case))


@law("gradient", inputs.FEW._replace(blobs=inputs.TWO_BLOBS), needs("tangent", "adjoint"))
def gradient(subject: GuardedBackend, case: Case) -> Claims:
    """The written gradient, torch's own autograd and float64 central differences agree."""
    rows = case.per_image(_table(case))
    # `fft` jumps at 45 degrees, and torch cannot see through the snap to a quarter turn.
    eighths = rows[:, 0] / (np.pi / 4)
    rows[:, 0] += 0.05 * (abs(eighths - eighths.round()) < 1e-3)
    case = _with_table(case, rows)
    x, c, dx, drows = case.images(0), case.images(1, ADJOINT), case.images(2), case.direction()
    lever = sum(map(max, case.sides, case.output_shape[1:])) + abs(rows).max()
    mask = oracle.decided(TANGENT, case, oracle.slack(case) + 4 * STEP * lever)
    # An image gradient is within this. A pose's sums it over the pixels, times their speed.
    bound = 16 * oracle.tolerance(FORWARD, case).max() * max(abs(x).max(), abs(c).max()) ** 2
    pose_bounds = bound * np.sqrt(c[0].size) * np.array([lever, 2, 2, 2, 2][: rows.shape[1]])
    units = np.eye(rows.shape[1]).tolist()
    changes = [subject.apply(TANGENT, x, case.but(rates=tuple(unit))) for unit in units]

    for name, (loss, cotangent) in LOSSES.items():

        def total(step: float, loss: Loss = loss) -> float:
            moved = _with_table(case, rows + step * drows)
            return np.sum(mask * loss(oracle.exact(FORWARD, x + step * widened(dx), moved), c))

        grad = (mask * cotangent(subject.apply(FORWARD, x, case), c)).astype(case.dtype)
        rates = (widened(grad).conj() * changes).real.sum((2, 3)).T  # This is Re <grad, T(e) x>.
        written = {"written": (subject.apply(ADJOINT, grad, case), rates)}
        if find_spec("torch"):
            written["autograd"], plain = _by_autograd(subject, case, loss, x, c, mask)
            for way, (by_image, by_pose) in written.items():
                what = f"the {way} gradient of {name} differs from plain torch's"
                yield Comparison(f"{what}, by the image", by_image, plain[0], bound)
                yield Comparison(f"{what}, by the pose", by_pose, plain[1], pose_bounds)
        difference = (total(STEP) - total(-STEP)) / (2 * STEP)
        noise = 64 * oracle.DOUBLE * lever * np.sqrt(c.size) / STEP
        for way, (by_image, by_pose) in written.items():
            along = inner(by_image, dx).real + np.sum(by_pose * drows)
            what = f"the {way} gradient of {name} differs from central differences"
            room = noise + np.sum(pose_bounds * (1 + abs(drows)))
            yield Comparison(what, along, difference, room)


def _table(case: Case) -> np.ndarray:
    """A row for each pose with its angle, centre and any shift: the columns of its direction."""
    return np.hstack([case.poses, case.all_shifts])[:, : 5 if case.is_shifted else 3]


def _with_table(case: Case, rows: np.ndarray) -> Case:
    poses, shifts = (tuple(map(tuple, part.tolist())) for part in (rows[:, :3], rows[:, 3:]))
    return case.but(poses=poses, shifts=shifts if case.is_shifted else ())


def _by_autograd(subject: GuardedBackend, case: Case, loss: Loss, *arrays: np.ndarray) -> tuple:
    """The gradients by images and poses: through the library's rules, and by plain operations."""
    import torch

    x, c, mask = arrays
    sides, size = case.output_shape[1:], _table(case).shape[1]
    offset = torch.tensor(np.subtract(sides, case.sides) / 2)

    def through_the_subject(image: SameKind, rows: SameKind) -> SameKind:
        options = {"shift": rows[:, 3:] - offset, "output_shape": sides} if size > 3 else {}
        options |= {"center": rows[:, 1:3], "method": case.method, "backend": name}
        return rotadj.rotate(image, rows[:, 0], axes=(-2, -1), **options)

    def gradients(rotate: Callable[..., SameKind], image: np.ndarray) -> tuple:
        rows = np.hstack([case.poses, case.all_shifts])
        leaves = [torch.tensor(array, requires_grad=True) for array in (image, rows)]
        total = (torch.from_numpy(mask) * loss(rotate(*leaves), torch.from_numpy(c))).sum()
        by_image, by_pose = torch.autograd.grad(total, leaves, materialize_grads=True)
        return by_image.numpy(force=True), by_pose.numpy()[:, :size]

    plainly = partial(rotate_in_plain_torch, method=case.method, sides=sides)
    with standing_in(_Guarded(subject)) as name:
        return gradients(through_the_subject, x), gradients(plainly, widened(x))


class _Guarded(rotadj.Backend):
    """The subject as a backend, so that calls from autograd are guarded and timed too."""

    accepts = ("shift",)

    def __init__(self, subject: GuardedBackend) -> None:
        def run(op: Operation, x: np.ndarray, out: np.ndarray, *rest: Any, **options: Any) -> None:
            out[...] = subject.run(op, x, out, *rest, **options)

        self.methods = subject.backend.methods
        for operation in Operation:
            setattr(self, operation, partial(run, operation))
