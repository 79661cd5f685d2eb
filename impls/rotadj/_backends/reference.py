"""The `reference` backend: the definition, as explicit float64 matrices.

It shares no arithmetic with the other backends, so that their mistakes cannot hide in it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import solve_banded

from rotadj._backends import reference_fft
from rotadj._backends.built_in import BuiltIn
from rotadj._backends.reference_turn import Turn
from rotadj._model.job import Job, Step, Variant
from rotadj._model.methods import SNAP

BLOCK = 2**17
"""The outputs whose rows of the matrix are held at once."""
RIM = 48
"""The padding for a spline. This far from the image, its coefficients are the fill to 17 digits."""
ORDERS = {f"spline{order}": order for order in range(2, 6)}


class Kernel(NamedTuple):
    """An interpolation kernel: its radius, and its weight and slope at an offset."""

    reach: int
    weight: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray], np.ndarray]


def _hat(t: np.ndarray) -> np.ndarray:
    return np.maximum(1 - abs(t), 0)


def _hat_slope(t: np.ndarray) -> np.ndarray:
    """The hat's slope. `sign` is 0 on a kink, which makes this the mean of the two sides there."""
    return (np.sign(t - 1) + np.sign(t + 1)) / 2 - np.sign(t)


def _keys(t: np.ndarray) -> np.ndarray:
    d = np.minimum(abs(t), 2)
    return np.where(d < 1, (1 - d) * (1 + d - 1.5 * d * d), -0.5 * (d - 1) * (d - 2) ** 2)


def _keys_slope(t: np.ndarray) -> np.ndarray:
    d = np.minimum(abs(t), 2)
    return np.sign(t) * np.where(d < 1, d * (4.5 * d - 5), -0.5 * (d - 2) * (3 * d - 4))


def _b_spline(order: int, t: np.ndarray) -> np.ndarray:
    half, total = (order + 1) / 2, np.zeros_like(t)
    for k in range(math.ceil(half)):
        total += (-1) ** k * math.comb(order + 1, k) * np.maximum(half - k - abs(t), 0) ** order
    return total / math.factorial(order)


def _b_spline_slope(order: int, t: np.ndarray) -> np.ndarray:
    return _b_spline(order - 1, t + 0.5) - _b_spline(order - 1, t - 0.5)


def _coefficients(order: int, images: np.ndarray) -> np.ndarray:
    """The coefficients of the spline through the pixels. This map is its own transpose."""
    reach = order // 2
    band = _b_spline(order, np.arange(-reach, reach + 1.0))[:, None]
    for _ in range(2):
        lines = images.transpose(2, 0, 1)
        system = band.repeat(len(lines), 1), lines.reshape(len(lines), -1)
        solved = solve_banded((reach, reach), *system, check_finite=False)
        images = solved.reshape(lines.shape).swapaxes(0, 1)
    return images


KERNELS = {
    "nearest": Kernel(0, _hat, np.zeros_like),
    "bilinear": Kernel(1, _hat, _hat_slope),
    "bicubic": Kernel(2, _keys, _keys_slope),
} | {
    name: Kernel(order // 2 + 1, partial(_b_spline, order), partial(_b_spline_slope, order))
    for name, order in ORDERS.items()
}


def entries(method: str, turn: Turn, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that each output reads, -1 if outside, and their weights: `(outputs, taps)`."""
    kernel, sides, derivative = KERNELS[method], turn.input_sides, turn.is_derivative
    pixels = np.stack(np.divmod(outputs, turn.output_sides[1])).astype(float)
    at = turn.matrix @ pixels + turn.shift[:, None]
    if method == "nearest":
        at = np.floor(at + 0.5 + SNAP)
    elif derivative and method == "bilinear":
        at = np.where(abs(at - np.rint(at)) <= SNAP, np.rint(at), at)
    back = kernel.reach if derivative else max(kernel.reach - 1, 0)
    steps = np.arange(-back, kernel.reach + 1)
    taps = np.floor(at)[:, None] + steps[:, None]
    offsets = at[:, None] - taps
    weights = kernel.weight(offsets)
    if derivative:
        speeds = turn.matrix_rate @ pixels + turn.shift_rate[:, None]
        slopes = kernel.slope(offsets) * speeds[:, None]
        products = slopes[0][:, None] * weights[1] + weights[0][:, None] * slopes[1]
    else:
        products = weights[0][:, None] * weights[1]
    size = math.prod(sides)
    inside = (taps >= 0) & (taps < np.reshape(sides, (2, 1, 1)))
    rows, columns = np.where(inside, taps, -size).astype(np.int64)
    flat = np.maximum(rows[:, None] * sides[1] + columns, -1)
    return flat.reshape(-1, len(outputs)).T, products.reshape(-1, len(outputs)).T


def blocks(method: str, turn: Turn) -> Iterator[tuple[slice, sparse.csr_array]]:
    """The matrix, some rows at a time. Its first column is the weight of all that is outside."""
    count, size = math.prod(turn.output_sides), math.prod(turn.input_sides)
    for start in range(0, count, BLOCK):
        outputs = np.arange(start, min(start + BLOCK, count))
        pixels, weights = entries(method, turn, outputs)
        read = weights != 0
        ends = np.concatenate([[0], np.cumsum(read.sum(1))])
        matrix = sparse.csr_array((weights[read], pixels[read] + 1, ends), (len(outputs), size + 1))
        yield slice(start, start + len(outputs)), matrix


class Reference(BuiltIn):
    accepts = ("broadcasts", "fill", "shift")

    def bind(self, variant: Variant) -> Step:
        """The function for a variant's jobs. This backend has splines and an `fft` of its own."""
        return self.interpolator(variant)

    def interpolate(self, variant: Variant, job: Job) -> None:
        operation, method = variant.operation, variant.method
        for part in [job] if job.is_shared else job.parts(1):
            with np.errstate(all="ignore"):
                turn = Turn.of(operation, part)
                only_moves = turn.permutes or (method == "nearest" and not operation.is_adjoint)
                if only_moves and not operation.is_derivative:
                    _move(part, turn, operation.is_adjoint)
                else:
                    _multiply(method, part, turn, operation.is_adjoint)


def _multiply(method: str, job: Job, turn: Turn, transposed: bool) -> None:
    """Do a job by products with the float64 matrix.

    The two parts of a complex image go through the real matrix as images of their own.
    """
    count, is_complex = len(job.source), np.iscomplexobj(job.source)
    lanes = np.concatenate([job.source.real, job.source.imag]) if is_complex else job.source
    fills = np.repeat([job.fill.real, job.fill.imag][: 1 + is_complex], count)
    if method == "fft":
        result = reference_fft.apply(lanes.astype(float), turn, transposed)
    elif method in ORDERS:
        result = _through_a_spline(method, lanes, fills, turn, transposed)
    else:
        result = _product(method, lanes, fills, turn, transposed)
    job.target.real = result[:count]
    if is_complex:
        job.target.imag = result[count:]


def _product(
    method: str, lanes: np.ndarray, fills: np.ndarray, turn: Turn, transposed: bool
) -> np.ndarray:
    sides = turn.input_sides if transposed else turn.output_sides
    vectors = np.vstack([fills, lanes.reshape(len(lanes), -1).T], dtype=float)
    products = np.zeros((1 + math.prod(sides), len(lanes)))
    for outputs, matrix in blocks(method, turn):
        if transposed:
            products += matrix.T @ vectors[1:][outputs]
        else:
            products[1:][outputs] = matrix @ vectors
    return products[1:].T.reshape(-1, *sides)


def _through_a_spline(
    method: str, lanes: np.ndarray, fills: np.ndarray, turn: Turn, transposed: bool
) -> np.ndarray:
    sides = tuple(side + 2 * RIM for side in turn.input_sides)
    turn, order = turn._replace(input_sides=sides, shift=turn.shift + RIM), ORDERS[method]
    if transposed:
        spread = _product(method, lanes, fills, turn, True)
        return _coefficients(order, spread)[:, RIM:-RIM, RIM:-RIM]
    levels = fills[:, None, None]
    padded = np.pad(lanes.astype(float) - levels, [(0, 0), (RIM, RIM), (RIM, RIM)])
    return _product(method, _coefficients(order, padded), 0 * fills, turn, False) + levels


def _move(job: Job, turn: Turn, transposed: bool) -> None:
    """Apply a matrix of single ones by copying, which keeps every bit."""
    source, target = (array.reshape(len(array), -1) for array in (job.source, job.target))
    target[...] = job.fill
    for outputs, matrix in blocks("nearest", turn):
        inside = matrix.indices > 0
        reads, writes = matrix.indices[inside] - 1, np.arange(outputs.start, outputs.stop)[inside]
        reads, writes = (writes, reads) if transposed else (reads, writes)
        target[:, writes] = source[:, reads]
