"""Plain loops for what lies beyond an image's border. NumPy's indexing takes many times as long."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np

from rotadj._backends.cpu.calls import ArrayKind, Task
from rotadj._backends.cpu.kernels import Kernel, kernel_of
from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.traffic import flood
from rotadj._backends.cpu.vectors import FLOAT64, Variable, larger, loop, smaller, when, where


def _compiled(body: Callable[..., None]) -> Callable[..., None]:
    """A staged kernel as a function of NumPy arrays, which does its tasks in their order."""

    @cache
    def kernel(*kinds: Any) -> Kernel:
        return kernel_of(body, tuple(ArrayKind(*kind) for kind in kinds))

    @wraps(body)
    def run(*arrays: np.ndarray) -> None:
        kernel(*[(array.dtype, array.ndim) for array in arrays])(0, 0, 0, *arrays)

    return run


@_compiled
def take(task: Task, images: Buffer, rows: Buffer, columns: Buffer, window: Buffer) -> None:
    """Copy the pixels in these rows and columns into `window`."""
    n = task.among(window.shape[0])
    down, across = n % rows.shape[0], n % columns.shape[0]
    with loop(0, window.shape[1]) as i:
        (row,) = rows.read([down, i])
        with loop(0, window.shape[2]) as j:
            window.write([n, i, j], images.read([n, row, *columns.read([across, j])]))


@_compiled
def fold(task: Task, window: Buffer, rows: Buffer, columns: Buffer, images: Buffer) -> None:
    """The transpose of `take`. All that lies past an edge is summed in double precision."""
    n, last = task.among(window.shape[0]), window.shape[2] - 1
    image, down, across = (n % each.shape[0] for each in (images, rows, columns))
    with loop(0, window.shape[1]) as i:
        (row,) = rows.read([down, i])
        before, sums = Variable(n.like(-1)), [Variable(n.to(FLOAT64)) for _ in range(window.parts)]
        with loop(0, last + 1) as j:
            column, after = (columns.read([across, at])[0] for at in (j, smaller(j + 1, last)))
            for total, part in zip(sums, window.read([n, i, j]), strict=True):
                wide = part.to(FLOAT64)
                total.value = where(column == before.value, total.value + wide, wide)
            with when((j == last) | (after != column)):
                old = zip(images.read([image, row, column]), sums, strict=True)
                new = [(part.to(FLOAT64) + total.value).to(part.element) for part, total in old]
                images.write([image, row, column], new)
            before.value = column


@_compiled
def mark(task: Task, images: Buffer, ends: Buffer, value: Buffer) -> None:
    """Set what lies in each row's outer span but not in its inner one. `ends` holds both spans."""
    n, (_, height, width) = task.among(images.shape[0]), images.shape
    with loop(0, height) as i:
        first, last, start, stop = (ends.read([n % ends.shape[0], i, k])[0] for k in range(4))
        for left, right in (first, smaller(start, last)), (larger(stop, first), last):
            flood(images, n, (i, larger(left, 0), smaller(right, width)), value.read([0]))
