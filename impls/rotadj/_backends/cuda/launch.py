"""The launch code that the Numba and CuPy kernels share.

A call is two kernels. `prepare` turns each pose into a row of two tables, so that the host
never reads an angle. `gather` or `scatter` then gives each thread one pixel, in a few images.

That pixel is in the thread's own frame, which is the target's for `gather` and the source's for
`scatter`. Its window of weights lies in the other frame.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from rotadj._arrays.kinds import kind_of
from rotadj._backends.built_in import UNORDERED, BuiltIn
from rotadj._model.job import Job, Variant
from rotadj._model.methods import METHODS
from rotadj._model.operation import Operation
from rotadj._model.types import DTYPES, Array, DType

Triple = tuple[int, int, int]
Argument = Array | np.generic

WIDE_WORDS, FIXED_WORDS = 7, 9
"""The lengths of a row in the float64 table and in the int64 table."""

BLOCK = 8, 8, 4
"""Four 8 x 8 patches side by side. A warp's 8 x 4 pixels read few cache lines at any angle."""

LINEAR_BLOCK = 64
GROUP = 8  # Images for which a thread reuses its weights, if they share a geometry.
LONGEST_GRID_Y = 65535


class Kernel(NamedTuple):
    """One instantiation."""

    name: str
    dtype: DType = ""
    method: str = ""
    operation: Operation = Operation.FORWARD

    @property
    def real(self) -> str:
        return np.finfo(self.dtype).dtype.name

    @property
    def lanes(self) -> int:
        return 2 if self.dtype.startswith("complex") else 1


def all_kernels() -> Iterator[Kernel]:
    yield Kernel("prepare")
    for dtype in DTYPES:
        yield Kernel("add_at", dtype)
    for dtype, method, operation in product(DTYPES, METHODS, Operation):
        if not (operation.is_derivative and METHODS[method].rounds):
            yield Kernel("gather", dtype, method, operation)
            if operation.is_adjoint:
                yield Kernel("scatter", dtype, method, operation)


class Cuda(BuiltIn):
    devices = ("cuda",)
    accepts = ("broadcasts", "fill", "shift")

    def launch(self, kernel: Kernel, grid: Triple, block: Triple, *arguments: Argument) -> None:
        """Queue a kernel on the current stream. Arrays are 1-D and dense."""
        raise NotImplementedError

    def interpolate(self, variant: Variant, job: Job) -> None:
        kind, scatters = kind_of(job.target), self.scatters and variant.operation.is_adjoint
        wide, fixed = self._prepare(job)
        if scatters:
            job.target[...] = 0
        name = "scatter" if scatters else "gather"
        kernel = Kernel(name, variant.dtype, variant.method, variant.operation)
        own, other = (job.source, job.target) if scatters else (job.target, job.source)
        count, height, width = own.shape

        block = min(BLOCK[0], width), min(BLOCK[1], height), min(BLOCK[2], _ceil(width, BLOCK[0]))
        tiles_across = _ceil(width, block[0] * block[2])
        group = GROUP if job.is_shared else 1
        grid = tiles_across * _ceil(height, block[1]), min(_ceil(count, group), LONGEST_GRID_Y), 1
        repeats = kind.strides(job.source)[0] == 0
        source = job.source[0] if repeats else job.source
        stride = 0 if repeats else job.source.shape[1] * job.source.shape[2]
        sizes = map(np.int64, (*own.shape, *other.shape[1:], stride, group, tiles_across))
        fill = map(np.dtype(kernel.real).type, (job.fill.real, job.fill.imag))
        arrays = _lanes(source, kernel), _lanes(job.target, kernel), wide, fixed
        self.launch(kernel, grid, block, *arrays, *sizes, *fill)

    def _prepare(self, job: Job) -> tuple[Array, Array]:
        kind, (count, pose_size) = kind_of(job.target), job.poses.shape
        wide = kind.empty((count * WIDE_WORDS,), "float64", kind.device(job.target))
        fixed = kind.empty((count * FIXED_WORDS,), "int64", kind.device(job.target))
        poses = kind.dense(job.poses, "float64").reshape(-1)
        sides = map(max, job.source.shape[1:], job.target.shape[1:])
        sizes = map(np.int64, (count, pose_size, *sides))
        self.launch(Kernel("prepare"), *_linear(count), poses, wide, fixed, *sizes)
        return wide, fixed


class Atomic(Cuda):
    promises = UNORDERED
    scatters = True

    def scatter_add(self, out: Array, index: Array, values: Array) -> None:
        """Indices are not read back to check them: the kernel passes over those out of range."""
        kind = kind_of(out)
        if index.shape != values.shape or not kind.is_dense(out):
            raise ValueError("index must hold one position for each value, and out must be dense")
        kernel = Kernel("add_at", kind.dtype(out))
        index, values = kind.dense(index, "int64"), kind.dense(values, kernel.dtype)
        if len(index):
            arrays = _lanes(out, kernel), index, _lanes(values, kernel)
            self.launch(
                kernel, *_linear(len(index)), *arrays, *map(np.int64, (len(out), len(index)))
            )


def _lanes(array: Array, kernel: Kernel) -> Array:
    return array.reshape(-1).view(getattr(kind_of(array).xp, kernel.real))


def _linear(count: int) -> tuple[Triple, Triple]:
    return (_ceil(count, LINEAR_BLOCK), 1, 1), (min(count, LINEAR_BLOCK), 1, 1)


def _ceil(size: int, step: int) -> int:
    return -(-size // step)
