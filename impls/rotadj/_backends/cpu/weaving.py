"""Copying planes into an array whose batch is its fastest axis, a whole cache line at a time."""

import numpy as np

from rotadj._backends.cpu.calls import Task
from rotadj._backends.cpu.control import loop, when
from rotadj._backends.cpu.footprints import Run
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer
from rotadj._backends.cpu.prefetching import prefetch
from rotadj._backends.cpu.vectors import Value

PLANES = 16
"""The images that are rotated into planes before they are woven into the result."""
PIXELS_AHEAD = 12


def planes_for(target: np.ndarray) -> np.ndarray:
    """Allocate the planes that are woven into `target`.

    A gap after each plane keeps a pixel's channels from meeting in one set of the cache.
    """
    size = target[0].size
    room = np.empty((PLANES, size + CACHE_LINE // target.itemsize), target.dtype)
    return room[:, :size].reshape(PLANES, *target.shape[1:])


def weave(task: Task, planes: Buffer, target: Buffer, add: Value) -> None:
    """Copy or add `planes` to `target`. Both are `(H, W, PLANES)`, and a task is a row."""
    row = task.among(target.shape[0])
    target, zero = target.dense(), row.like(0)
    with loop(0, target.shape[1], 1) as column:
        prefetch(target, row, Run(column + PIXELS_AHEAD, zero, zero + PLANES + target.per_line - 1))
        place = [row, column, zero]
        pixel = planes.apart().load(place, PLANES)
        with when(add):
            target.store(place, pixel + target.load(place, PLANES))
        with when(add == 0):
            target.store(place, pixel)
