"""Projection: a rotation into rows so many that no ray is cut short, and the sum of those rows."""

import math

import numpy as np

from rotadj._arrays.kinds import NUMPY
from rotadj._arrays.specs import Spec
from rotadj._backends.built_in import BuiltIn
from rotadj._model.job import ANGLE, CENTER, SHIFT, Job
from rotadj._model.prefilters import reach_of
from rotadj._model.types import Array
from rotadj._plan.call import Call
from rotadj._plan.stages.stage import Planner, Stage

HOST_PIXELS, DEVICE_PIXELS = 2**19, 2**24
"""The pixels that are rotated before they are summed, on the CPU and on a GPU."""


class Projecting(Stage):
    """Sums the rotated rows into the job's one row of output. The transpose repeats that row.

    A backend that projects gets the row with a stride of 0. Any other turns a few angles at a time.
    """

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        self._call, self._kind, layout = call, call.kind, call.layout
        self._is_fused = isinstance(call.backend, BuiltIn) and call.backend.projects
        margin = 2 * reach_of(call.method, call.working_dtype)
        rows = math.ceil(math.hypot(*(side + margin for side in layout.input_sides))) + 2
        self._sides = rows, layout.output_sides[1]
        budget = HOST_PIXELS if call.device == "cpu" else DEVICE_PIXELS
        self._count = max(1, budget // max(map(math.prod, (self._sides, layout.input_sides))))
        layout = layout._replace(output_sides=self._sides)
        inner = call._replace(projects=self._is_fused, layout=layout, is_shifted=True)
        self.inner = plan(inner, source, target)

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        return call.projects

    def forward(self, job: Job) -> None:
        job = job._replace(poses=self._centred(job.poses))
        if self._is_fused:
            self.inner(job._replace(target=self._repeated(job.target)))
            return
        for part in job.parts(self._count):
            rays = self._empty(len(part.target), *self._sides)
            self.inner(part._replace(target=rays))
            part.target[:, 0] = rays.sum(1)

    def transposed(self, job: Job) -> None:
        kind, call = self._kind, self._call
        job = job._replace(source=self._repeated(job.source), poses=self._centred(job.poses))
        if self._is_fused:
            self.inner(job)
            return
        for part in job.parts(self._count):
            images = self._empty(len(part.source), *call.layout.input_sides)
            self.inner(Job(kind.dense(part.source, call.working_dtype), images, part.poses))
            kind.store(part.target, images.sum(0)[None] if part.sums else images, part.add)

    def _centred(self, poses: Array) -> Array:
        """The poses, shifted so that the image lies midway along the rays.

        A shift by whole rows changes no sum.
        """
        xp, (height, width) = self._kind.xp, self._call.layout.input_sides
        angle, (row, column) = poses[:, ANGLE], poses[:, CENTER].T
        down, across = (height - 1) / 2 - row, (width - 1) / 2 - column
        landing = row + xp.cos(angle) * down - xp.sin(angle) * across
        moved, fraction = self._kind.copy(poses, "float64"), poses[:, SHIFT.start] % 1
        moved[:, SHIFT.start] = fraction + xp.round((self._sides[0] - 1) / 2 - landing - fraction)
        return moved

    def _repeated(self, rows: Array) -> Array:
        shape = len(rows), *self._sides
        if self._kind is not NUMPY:
            return self._kind.xp.broadcast_to(rows, shape)
        return np.lib.stride_tricks.as_strided(rows, shape, (rows.strides[0], 0, rows.strides[2]))

    def _empty(self, *shape: int) -> Array:
        return self._kind.empty(shape, self._call.working_dtype, self._call.device)
