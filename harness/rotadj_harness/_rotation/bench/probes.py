"""A few rows of a workload's matrix, which check a result for any input at next to no cost."""

from functools import partial
from typing import NamedTuple

import numpy as np

from rotadj.extend import Operation
from rotadj_harness._rotation import oracle, windows
from rotadj_harness._rotation.bench import borders, projections
from rotadj_harness._rotation.bench.workloads import Workload
from rotadj_harness._rotation.cases import TAPPED, Case

PROBES, DENSE_PROBES = 64, 2
"""How many outputs are probed for a method with taps, and for `fft` or a spline.

A row of the latter has few zeros, and costs a whole transform.
"""


class Probes(NamedTuple):
    """A few outputs of a workload, each with the inputs that it reads and their weights."""

    outputs: np.ndarray
    """The image, the row and the column of each probe, of shape `(3, probes)`."""
    inputs: np.ndarray
    """For each probe, the flat indices of the inputs that it reads."""
    weights: np.ndarray

    @classmethod
    def of_projection(cls, workload: Workload) -> "Probes":
        place, weights = projections.matrix_row(workload)
        inputs = np.flatnonzero(weights)[None]
        return cls(np.array(place)[:, None], inputs, weights.ravel()[inputs])

    @classmethod
    def of(cls, workload: Workload, decided: np.ndarray) -> "Probes":
        """Choose random probes for a rotation. `decided` marks its outputs that are near no tie."""
        case, op, is_fan = workload.case, workload.operation, workload.layout == "fan"
        count, *sides = case.shape_for(op.transposed)
        terms = count if is_fan and op.is_adjoint else 1
        wanted = max(PROBES // terms, 2) if case.method in TAPPED else DENSE_PROBES
        # Most lie in the middle, which is always in view.
        starts, stops = (
            [0, *(s // 5 for s in sides)],
            [count // terms, *(s - s // 5 for s in sides)],
        )
        outputs = np.random.default_rng().integers(starts, stops, (wanted, 3))
        outputs = outputs if op.is_adjoint else outputs[decided[tuple(outputs.T)]]
        row_of = (
            partial(_row, op, case)
            if workload.mode == "constant"
            else partial(borders.matrix_row, workload)
        )
        rows = [[row_of((image + n, *pixel)) for n in range(terms)] for image, *pixel in outputs]
        size = np.prod(case.shape_for(op)[1:]) * (
            1 if is_fan and workload.op != "adjoint" else count
        )
        joined = [np.hstack(row) for row in rows]
        table = np.zeros((len(joined), 2, max((row.shape[1] for row in joined), default=0)))
        for cells, row in zip(table, joined, strict=True):
            cells[:, : row.shape[1]] = row
        return cls(outputs.T, table[:, 0].astype(np.int64) % size, table[:, 1])

    def error(self, read: np.ndarray, seen: np.ndarray) -> float:
        """The largest error, given the values `read` at `inputs` and lanes `seen` at `outputs`."""
        expected = np.einsum("pk,pk...->p...", self.weights, read)
        expected = expected.clip(0, 255) if seen.dtype == np.uint8 else expected
        return float(abs(seen - expected).max(initial=0))


def _row(op: Operation, case: Case, pixel: tuple[int, ...]) -> np.ndarray:
    """The flat indices and the weights of one row, from the transpose of an impulse."""
    image, row, column = (slice(index, index + 1) for index in pixel)
    if case.method == "fft":
        pose = case.poses[pixel[0] % len(case.poses)]
        small, starts = case.but(shape=(1, *case.sides), poses=(pose,)), [pixel[0], 0, 0]
        impulse = np.zeros(small.shape_for(op.transposed))
        impulse[0, row, column] = 1
    else:
        small, source, _ = windows.crop(op, case, (image, row, column))
        impulse, starts = np.ones((1, 1, 1)), [each.start for each in source]
    weights = oracle.exact(op.transposed, impulse, small)
    places = np.argwhere(weights) + starts
    return np.array([np.ravel_multi_index(places.T, case.shape_for(op)), weights[weights != 0]])
