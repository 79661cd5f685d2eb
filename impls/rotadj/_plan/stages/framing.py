"""A shift, or an output with other sides, for a backend that does not accept "shift".

If the two frames are whole pixels apart, both are windows on one larger canvas, which the backend
can turn. A fraction of a pixel would need a second interpolation, which is another operator.
"""

from typing import NoReturn

import numpy as np

from rotadj._arrays.kinds import kind_of
from rotadj._arrays.specs import Spec
from rotadj._model.job import CENTER, RATES, SHIFT, Job
from rotadj._model.types import Array, Sides
from rotadj._plan.call import Call
from rotadj._plan.stages.stage import Planner, Stage

FARTHEST_SHIFT = 8
"""The largest shift, in lengths of the longest side. The canvas grows with the shift."""

Window = tuple[slice, slice, slice]


def _lacks_shifts(call: Call) -> bool:
    return call.is_shifted and "shift" not in call.backend.accepts


class WholeShiftsOnly(Stage):
    """Refuses the shifts that a canvas cannot do exactly, before any image is written."""

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        super().__init__(call, source, target, plan)
        self._call = call

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        return _lacks_shifts(call)

    def forward(self, job: Job) -> None:
        layout, poses = self._call.layout, kind_of(job.poses).to_numpy(job.poses)
        shifts, sides = poses[:, SHIFT], layout.input_sides + layout.output_sides
        if self._call.method == "fft" and (shifts.any() or sides[:2] != sides[2:]):
            self._refuse("a shift or an output_shape with 'fft'")
        if (shifts % 1).any():
            self._refuse("frames that are a fraction of a pixel apart")
        if abs(shifts).max() > FARTHEST_SHIFT * max(*sides, 128):
            self._refuse("so large a shift")
        if poses[:, RATES][:, SHIFT].any():
            self._refuse("a derivative by the shift")
        self.inner(job)

    def _refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(
            f"backend {self._call.backend.name!r} cannot do {what}; for that, it must list"
            ' "shift" in its `accepts`'
        )


class Framing(Stage):
    """Pads the input to a canvas, and crops the output from that. The transpose swaps the two."""

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        self._kind, self._device, self._layout = call.kind, call.device, call.layout
        self.inner = plan(call._replace(is_shifted=False, adds=False), source, target)

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        return _lacks_shifts(call)

    def forward(self, job: Job) -> None:
        for part in self._with_one_shift(job):
            canvas, poses, in_input, in_output = self._arrange(part.poses)
            self._through(part._replace(poses=poses), canvas, in_input, in_output)

    def transposed(self, job: Job) -> None:
        for part in self._with_one_shift(job):
            canvas, poses, in_input, in_output = self._arrange(part.poses)
            self._through(part._replace(poses=poses), canvas, in_output, in_input)

    def _with_one_shift(self, job: Job) -> list[Job]:
        shifts = self._kind.to_numpy(job.poses[:, SHIFT])
        return [job] if (shifts == shifts[0]).all() else job.parts(1)

    def _arrange(self, poses: Array) -> tuple[Sides, Array, Window, Window]:
        """The canvas's sides, the poses on it, and the windows of the input and the output."""
        shift = self._kind.to_numpy(poses[0, SHIFT]).astype(int)
        starts = np.maximum(shift, 0), np.maximum(-shift, 0)
        stops = starts[0] + self._layout.input_sides, starts[1] + self._layout.output_sides
        moved = self._kind.copy(poses, "float64")
        moved[:, SHIFT] = 0
        moved[:, CENTER] += self._kind.adopt(starts[0].astype(float), self._device)
        in_input, in_output = (
            (slice(None), slice(top, bottom), slice(left, right))
            for (top, left), (bottom, right) in zip(starts, stops, strict=True)
        )
        return tuple(np.maximum(*stops).tolist()), moved, in_input, in_output

    def _through(self, job: Job, canvas: Sides, padded: Window, cropped: Window) -> None:
        kind, shape = self._kind, (len(job.source), *canvas)
        source = kind.full(shape, job.fill, kind.dtype(job.source), self._device)
        source[padded], result = job.source, kind.xp.empty_like(source)
        self.inner(Job(source, result, job.poses, job.fill))
        kind.store(
            job.target, result[cropped].sum(0)[None] if job.sums else result[cropped], job.add
        )
