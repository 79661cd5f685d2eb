"""The right answer to a workload, and the verdict on a contender's.

A whole result is judged against the answer for one input. Probes, which are a few rows of the
workload's matrix, check a result for any input at next to no cost.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy  # SciPy loads its parts on first use. Importing them here would delay every command.

import rotadj
from rotadj import Backend
from rotadj.extend import SNAP, Operation, is_built_in
from rotadj_harness._core.comparisons import widened
from rotadj_harness._core.precision import Precision
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._results.rows import NDIMAGE
from rotadj_harness._rotation import oracle, windows
from rotadj_harness._rotation.bench.runners import lanes
from rotadj_harness._rotation.bench.workloads import ORDERS, Workload
from rotadj_harness._rotation.cases import TAPPED, Case
from rotadj_harness._rotation.definition import Definition
from rotadj_harness._timing.measurement import Verdict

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

VIEWS, WINDOW = 6, 12
"""How much of a projection is judged. The reference would take minutes for all of it."""

PROBES, DENSE_PROBES = 64, 2
"""How many outputs are probed for a method with taps, and for `fft` or a spline.

A row of the latter has few zeros, and costs a whole transform.
"""

_rotate = partial(rotadj.rotate, backend="reference", axes=(-2, -1))
_project = partial(rotadj.project, backend="reference", axes=(-2, -1))
_project_adjoint = partial(rotadj.project_adjoint, backend="reference", axes=(-2, -1))


class Answer:
    """A workload's input and right result, against which each contender is judged.

    The arrays are in files, which the workers map and so share. What is not judged is NaN.
    """

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload, self._folder = workload, folder
        case, x = workload.case, workload.images()
        if workload.projects:
            expected, self.probes = _projected(workload, x), _projection_probe(workload)
        else:
            # Either neighbour is right at a tie, so those outputs are neither judged nor fed back.
            decided = oracle.decided(Operation.FORWARD, case)
            if workload.op != "forward" and workload.method == "nearest":
                x *= decided if len(x) == len(decided) else decided.all(0)
            stack = np.broadcast_to(x, case.shape_for(workload.operation))
            expected, self.probes = _rotated(workload, stack), _probes(workload, decided)
            if workload.op == "forward" and workload.method == "nearest":
                expected[~decided] = np.nan
        if workload.op == "gradient":
            terms = (stack.conj() * oracle.exact(Operation.TANGENT, stack, case)).real
            self._by_angle = terms.reshape(len(case.poses), -1).sum(1)
            self._angle_terms = abs(terms).sum() / len(case.poses) or 1
        self.peak = float(abs(x).max()) or 1.0
        self._step = 0.5 / self.peak if workload.dtype == "uint8" else 0.0
        """What rounding to an integer may add to an error, over max|x|."""
        if np.iscomplexobj(expected):  # A pixel that is not judged is NaN in both parts.
            expected.imag[np.isnan(expected.real)] = np.nan
        for name, array in (("x", x), ("expected", lanes(expected))):
            (folder / f"{name}.npy").unlink(missing_ok=True)  # A worker may still have it mapped.
            np.save(folder / f"{name}.npy", array)

    def load(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self._folder / f"{name}.npy", mmap_mode="r"))

    def bound(self, backend: Backend) -> float:
        """The largest error that a backend may have, over max|x|."""
        epsilon = oracle.DOUBLE if "accurate-positions" in backend.promises else None
        case = self.workload.case.but(precision=backend.precision, epsilon=epsilon)
        of_a_term = oracle.tolerance(Operation.FORWARD, case).max() + oracle.rounding(case)
        return self._step + self.workload.terms * of_a_term

    def verdict(self, backend: Backend | None, got: Any, by_angle: Any, factor: float) -> Verdict:
        """Judge what a backend, or with None a peer, has made of the input times `factor`."""
        workload, (error, rms, gain) = self.workload, self._misfit(got, factor)
        verdict = partial(Verdict, error=error)
        if not rms <= UNRELATED:
            return verdict("fail", f"the result is wrong: rms error {rms:.2g} of its spread")
        if not backend:
            if error <= self._step + workload.terms * ACCURATE[np.finfo(workload.case.dtype).bits]:
                return verdict("pass")
            return verdict("inexact", "less accurate than the built-in backends")
        if workload.method == "fft" and not is_built_in(backend.name):
            return verdict("pass", "its fft is compared only roughly, as this image is not smooth")
        bound = self.bound(backend)
        most_gain = max(GAIN, 2 * Precision.of("float64", backend.precision).epsilon)
        if error > bound:
            return verdict("fail", f"error {error:.2g} is over the bound {bound:.2g}")
        if abs(gain) > most_gain + self._step:
            return verdict("fail", f"the result has a gain of {1 + gain:.6g}")
        on_kinks = min(abs(np.sin(2 * workload.angles))) < 1e-3
        if by_angle is None or (on_kinks and "symmetric-kinks" not in backend.promises):
            return verdict("pass")
        miss = abs(by_angle / factor**2 - self._by_angle).max() / self._angle_terms
        if miss <= max(bound, most_gain):
            return verdict("pass")
        return verdict("fail", f"the gradient by the angle is off by {miss:.2g} of its terms")

    def _misfit(self, got: np.ndarray, factor: float) -> tuple[float, float, float]:
        """The largest error over max|x|, the rms error over the spread, and the gain less 1."""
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
        return float(worst) / self.peak, math.sqrt(squares / spread), along / (power or 1)


def _rotated(workload: Workload, x: np.ndarray) -> np.ndarray:
    """The right result: SciPy's for the mode "ndimage", and otherwise the reference backend's."""
    if workload.mode == "constant":
        result = oracle.exact(workload.operation, x, workload.case)
    elif workload.mode == NDIMAGE:
        degrees, reshape = math.degrees(workload.angle), bool(workload.output_shape)
        order = ORDERS[workload.method]
        result = scipy.ndimage.rotate(widened(x), degrees, (1, 2), reshape, order=order)
    else:
        rotate = partial(_rotate, method=workload.method, mode=workload.mode)
        result = rotate(widened(x), workload.angles, output_shape=workload.output_sides)
    if workload.file and not abs(result).max() > FAINTEST:
        blank = f"{workload.file} is blank where {workload.setting} reads it"
        raise UsageError(f"{blank}, so nothing could be checked")
    result = result.clip(0, 255) if workload.dtype == "uint8" else result
    return result.sum(0, keepdims=True) if workload.sums_images else result


def _projected(workload: Workload, x: np.ndarray) -> np.ndarray:
    """The right result on a few views of a sinogram, or on the middle of a back-projection."""
    (count, height, width), angles, x = workload.stack, workload.angles, widened(x)
    if workload.op == "project":
        result, step = np.full((count, 1, width), np.nan, x.dtype), -(-count // VIEWS)
        result[::step, 0] = _project(x[0], angles[::step], method=workload.method)
        return result
    result = np.full((1, height, width), np.nan, x.dtype)
    top, left = (max(side - WINDOW, 0) // 2 for side in (height, width))
    middle = result[0, top : height - top, left : width - left]
    _project_adjoint(x[:, 0], angles, input_shape=middle.shape, out=middle, method=workload.method)
    return result


class Probes(NamedTuple):
    """A few outputs of a workload, each with the inputs that it reads and their weights."""

    outputs: np.ndarray
    """The image, the row and the column of each probe, of shape `(3, probes)`."""
    inputs: np.ndarray
    """For each probe, the flat indices of the inputs that it reads."""
    weights: np.ndarray

    def error(self, read: np.ndarray, seen: np.ndarray) -> float:
        """The largest error, given the values `read` at `inputs` and lanes `seen` at `outputs`."""
        expected = np.einsum("pk,pk...->p...", self.weights, read)
        expected = expected.clip(0, 255) if seen.dtype == np.uint8 else expected
        return float(abs(seen - expected).max(initial=0))


def _probes(workload: Workload, decided: np.ndarray) -> Probes:
    """Choose random probes for a rotation. `decided` marks its outputs that are near no tie."""
    case, op, terms = workload.case, workload.operation, workload.terms
    count, *sides = case.shape_for(op.transposed)
    wanted = max(PROBES // terms, 2) if case.method in TAPPED else DENSE_PROBES
    margins = np.array([0, *sides]) // 5  # So they lie in the middle, which is always in view.
    stops = np.subtract((count // terms, *sides), margins)
    outputs = np.random.default_rng().integers(margins, stops, (wanted, 3))
    outputs = outputs if op.is_adjoint else outputs[decided[tuple(outputs.T)]]
    is_plain = workload.mode == "constant"
    row_of = partial(_row, op, case) if is_plain else partial(_bordered_row, workload)
    rows = [np.hstack([row_of((image + n, *at)) for n in range(terms)]) for image, *at in outputs]
    table = np.zeros((len(rows), 2, max((row.shape[1] for row in rows), default=0)))
    for cells, row in zip(table, rows, strict=True):
        cells[:, : row.shape[1]] = row
    return Probes(outputs.T, table[:, 0].astype(int) % math.prod(workload.source), table[:, 1])


def _row(op: Operation, case: Case, pixel: tuple[int, ...]) -> np.ndarray:
    """The flat indices and the weights of one row, from the transpose of an impulse."""
    image, row, column = (slice(index, index + 1) for index in pixel)
    if case.method == "fft":
        pose = case.poses[pixel[0] % len(case.poses)]
        small, starts = case.but(shape=(1, *case.sides), poses=(pose,)), [pixel[0], 0, 0]
        impulse = np.zeros(small.shape_for(op.transposed))
        impulse[0, row, column] = 1
    else:
        small, source = windows.crop(op, case, (image, row, column))
        impulse, starts = np.ones((1, 1, 1)), [each.start for each in source]
    weights = oracle.exact(op.transposed, impulse, small)
    places = np.argwhere(weights) + starts
    return np.array([np.ravel_multi_index(places.T, case.shape_for(op)), weights[weights != 0]])


def _bordered_row(workload: Workload, pixel: tuple[int, ...]) -> np.ndarray:
    """The same as `_row`, for a forward whose mode is not `constant`."""
    (image, row, column), sides, is_hard = pixel, workload.stack[1:], workload.mode == NDIMAGE
    angle, mode = workload.angles[image % len(workload.angles)], workload.mode
    whole = Definition(sides, workload.output_sides, angle, method=workload.method)
    one = whole._replace(mode="reflect" if is_hard else mode).window((row, column), (1, 1))
    middle = np.subtract(sides, 1) / 2
    is_outside = is_hard and (abs(one.positions()[:, 0] - middle) > middle + SNAP).any()
    weights = one.rotate_adjoint(np.full((1, 1), 0.0 if is_outside else 1.0)).ravel()
    places = np.flatnonzero(weights != 0)
    return np.array([places + image * weights.size, weights[places]])


def _projection_probe(workload: Workload) -> Probes:
    """One probe: the middle ray of a random view, or the middle pixel of a back-projection."""
    (count, height, width), angles, method = workload.stack, workload.angles, workload.method
    if workload.op == "project":
        image, row = int(np.random.default_rng().integers(count)), 0
        ray = np.eye(1, width, width // 2)[0]
        weights = _project_adjoint(ray, angles[image], input_shape=(height, width), method=method)
    else:
        image, row, impulse = 0, height // 2, np.zeros((2 - height % 2, 2 - width % 2))
        impulse[-1, -1] = 1
        weights = _project(impulse, angles, detectors=width, method=method)
    inputs = np.flatnonzero(weights)[None]
    return Probes(np.array([[image], [row], [width // 2]]), inputs, weights.ravel()[inputs])
