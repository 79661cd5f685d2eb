"""The right answer to a workload, and the verdict on a contender's."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotadj import Backend
from rotadj.extend import Operation
from rotadj_harness._core.precision import Precision
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._rotation import oracle
from rotadj_harness._rotation.bench import borders, projections
from rotadj_harness._rotation.bench.probes import Probes
from rotadj_harness._rotation.bench.runners import lanes
from rotadj_harness._rotation.bench.workloads import Workload

CHUNK = 2**20
FAINTEST = 1e-20  # In float32, the squares of fainter values vanish.
ACCURATE = {32: 2e-6, 64: 1e-11}
"""The error over max|x| that the built-in backends keep within, by the bits of a real number."""

GAIN = 3e-4
"""How far a result's fitted gain may be from 1.

Errors of position average out of it, so it can be held this tightly at any size.
"""

UNRELATED = 0.3
"""The rms error, as a share of the answer's spread, past which a result is wrong, not rough."""


class Misfit(NamedTuple):
    """How far a contender's result is from the right answer."""

    error: float
    """The largest error, over max|x|."""
    relative_rms: float
    gain: float
    """The result's fitted gain, less 1."""
    angle_error: float
    """The error of the gradient by the angle, over the sum of its terms' magnitudes."""


@dataclass(frozen=True)
class Answer:
    """A workload's input and right result, against which each contender is judged.

    The arrays are in files, which the workers map and so share.
    """

    workload: Workload
    folder: Path
    peak: float
    by_angle: np.ndarray | None
    angle_terms: float
    probes: Probes
    promises: tuple[str, ...] | None = None
    """The promises of the backend that is judged, or None for a peer."""
    precision: str | float | None = None

    @classmethod
    def of(cls, workload: Workload, folder: Path) -> "Answer":
        case, x = workload.case, workload.images()
        forward = workload.op == "forward"
        if workload.projects:
            _save(folder, x, projections.expected(workload, x))
            return cls(
                workload,
                folder,
                peak=float(abs(x).max()) or 1.0,
                by_angle=None,
                angle_terms=0.0,
                probes=Probes.of_projection(workload),
            )
        # Either neighbour is right at a tie, so those outputs are neither judged nor fed back.
        decided = oracle.decided(Operation.FORWARD, case)
        if not forward and workload.method == "nearest":
            x *= decided if len(x) == len(decided) else decided.all(0)
        stack = np.broadcast_to(x, case.shape_for(workload.operation))
        if workload.mode == "constant":
            expected = oracle.exact(workload.operation, stack, case)
        else:
            expected = borders.expected(workload, stack)
        if workload.file and not abs(expected).max() > FAINTEST:
            raise UsageError(
                f"{workload.file} is blank where {workload} reads it, so nothing could be checked"
            )
        if workload.dtype == "uint8":
            expected = expected.clip(0, 255)
        if workload.layout == "fan" and not forward:
            expected = expected.sum(0, keepdims=True)
        if forward and workload.method == "nearest":
            expected[~decided] = np.nan
        by_angle, size = None, 0.0
        if workload.op == "gradient":
            terms = (stack.conj() * oracle.exact(Operation.TANGENT, stack, case)).real
            by_angle, size = (
                terms.reshape(len(case.poses), -1).sum(1),
                abs(terms).sum() / len(case.poses),
            )
        _save(folder, x, expected)
        probes = Probes.of(workload, decided)
        return cls(
            workload,
            folder,
            peak=float(abs(x).max()) or 1.0,
            by_angle=by_angle,
            angle_terms=size,
            probes=probes,
        )

    @property
    def terms(self) -> int:
        """How many values of rotated images are summed into one value of the result."""
        if self.workload.op == "project":
            return math.ceil(math.hypot(*self.workload.shape[-2:]))
        sums = self.workload.layout == "fan" and self.workload.op != "forward"
        return self.workload.stack[0] if sums else 1

    @property
    def step(self) -> float:
        """What rounding to an integer may add to an error, over max|x|."""
        return 0.5 / self.peak if self.workload.dtype == "uint8" else 0.0

    def for_backend(self, backend: Backend | None) -> "Answer":
        if not backend:
            return self
        return replace(self, promises=tuple(backend.promises), precision=backend.precision)

    @property
    def bound(self) -> float:
        """The largest error that a backend may have, over max|x|."""
        case = self.workload.case.but(precision=self.precision)
        epsilon = oracle.DOUBLE if "accurate-positions" in (self.promises or ()) else None
        return self.step + self.terms * (
            oracle.tolerance(Operation.FORWARD, case, epsilon).max() + oracle.rounding(case)
        )

    def load(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r"))

    def misfit(self, got: np.ndarray, by_angle: np.ndarray | None, factor: float) -> Misfit:
        """Measure the errors of a result that was computed from the input times `factor`."""
        expected = self.load("expected")
        step = max(1, CHUNK // expected[0, 0].size)
        worst, sums = 0.0, np.zeros(5)
        for image, top in np.ndindex(len(expected), math.ceil(expected.shape[1] / step)):
            rows = image, slice(top * step, (top + 1) * step)
            right = expected[rows].ravel()
            miss = np.true_divide(got[rows], factor, dtype=float).ravel() - right
            if self.workload.method == "nearest" or self.workload.projects:
                miss, right = miss[~np.isnan(right)], right[~np.isnan(right)]
            worst = np.maximum(worst, abs(miss).max(initial=0))
            # einsum, because BLAS would leave threads spinning.
            pairs = (miss, miss), (miss, right), (right, right)
            sums += [*(np.einsum("i,i", *pair) for pair in pairs), right.sum(), right.size]
        squares, along, power, total, count = sums
        spread = max(power - total**2 / (count or 1), 0.01 * power) or 1.0
        angle_error = 0.0
        if self.by_angle is not None and by_angle is not None:
            angle_error = abs(by_angle / factor**2 - self.by_angle).max() / (self.angle_terms or 1)
        return Misfit(
            error=float(worst) / self.peak,
            relative_rms=math.sqrt(squares / spread),
            gain=along / (power or 1),
            angle_error=angle_error,
        )

    def verdict(self, misfit: Misfit, own_fft: bool) -> tuple[str, str]:
        """The status that a misfit earns, and its reason. `own_fft` marks outside code."""
        promises, gain = (
            self.promises,
            max(GAIN, 2 * Precision.of("float64", self.precision).epsilon),
        )
        workload, case = self.workload, self.workload.case
        if not misfit.relative_rms <= UNRELATED:
            return "fail", f"the result is wrong: rms error {misfit.relative_rms:.2g} of its spread"
        if promises is None:
            exact = misfit.error <= self.step + self.terms * ACCURATE[np.finfo(case.dtype).bits]
            return (
                ("pass", "") if exact else ("inexact", "less accurate than the built-in backends")
            )
        if workload.method == "fft" and own_fft:
            return "pass", "its fft is compared only roughly, since this image is not smooth"
        bound = self.bound
        if misfit.error > bound:
            return "fail", f"error {misfit.error:.2g} is over the bound {bound:.2g}"
        if abs(misfit.gain) > gain + self.step:
            return "fail", f"the result has a gain of {1 + misfit.gain:.6g}"
        on_kinks = (
            "symmetric-kinks" not in promises and min(abs(np.sin(2 * workload.angles))) < 1e-3
        )
        if not (misfit.angle_error <= max(bound, gain) or on_kinks):
            return (
                "fail",
                f"the gradient by the angle is off by {misfit.angle_error:.2g} of its terms",
            )
        return "pass", ""


def _save(folder: Path, x: np.ndarray, expected: np.ndarray) -> None:
    if np.iscomplexobj(expected):  # A pixel that is not judged is NaN in both parts.
        expected.imag[np.isnan(expected.real)] = np.nan
    for name, array in (("x", x), ("expected", lanes(expected))):
        (folder / f"{name}.npy").unlink(missing_ok=True)  # A worker may still have it mapped.
        np.save(folder / f"{name}.npy", array)
