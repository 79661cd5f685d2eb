"""Setting the outputs that lie outside the image to `fill`, where no tap should blend the two."""

import cmath

from rotadj._arrays.kinds import kind_of
from rotadj._arrays.specs import Spec
from rotadj._backends.mapping import Mapping
from rotadj._model.job import Job
from rotadj._model.methods import CROPPED, TAPPED
from rotadj._model.operation import Operation
from rotadj._model.types import Array
from rotadj._plan.call import Call
from rotadj._plan.stages.stage import Planner, Stage


class Marking(Stage):
    """Sets the outputs that read outside the image to `fill`, after the rotation.

    It serves SciPy's "constant" on a backend that has no modes, and a NaN fill on any.

    A spline or `fft` would spread that fill. The transpose zeroes those outputs in a copy of its
    source.
    """

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        super().__init__(call, source, target, plan)
        self._call = call

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        spreads = call.operation is Operation.FORWARD and call.method not in TAPPED
        if call.mode == CROPPED:
            return not call.has_modes
        return spreads and call.mode == "constant" and not call.projects

    def forward(self, job: Job) -> None:
        if self._call.mode != CROPPED and cmath.isfinite(job.fill):
            self.inner(job)
            return
        self.inner(job if cmath.isfinite(job.fill) else job._replace(fill=0))
        _mark(job.target, Mapping.of_job(self._call.operation, job), job.fill)

    def transposed(self, job: Job) -> None:
        for part in job.parts(max(1, 2**22 // job.source[0].nbytes)):
            source = self._call.kind.copy(part.source, self._call.working_dtype)
            _mark(source, Mapping.of_job(self._call.operation, part), 0)
            self.inner(part._replace(source=source))


def _mark(images: Array, mapping: Mapping, value: complex) -> None:
    kind, (start, stop) = kind_of(images), mapping.spans()
    columns = kind.arange(images.shape[2], kind.device(images))
    images[...] = kind.xp.where((columns < start) | (columns >= stop), value, images)
