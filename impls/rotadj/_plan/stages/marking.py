"""Setting the outputs that lie outside the image to `fill`, where no tap should blend the two."""

import cmath
import math

import numpy as np

from rotadj._arrays.kinds import NUMPY, kind_of
from rotadj._arrays.specs import Spec
from rotadj._backends.mapping import Mapping
from rotadj._model.job import Job
from rotadj._model.methods import CROPPED, TAPPED
from rotadj._model.operation import Operation
from rotadj._model.types import Array
from rotadj._plan.call import Call
from rotadj._plan.stages.stage import Planner, Stage

WIDEST_RIM = 10


class Marking(Stage):
    """SciPy's "constant" asks for it. So does a NaN fill, which a spline or `fft` would spread.

    The transpose zeroes those outputs in a copy of its source.
    """

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        super().__init__(call, source, target, plan)
        self._call = call

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        spreads = call.operation is Operation.FORWARD and call.method not in TAPPED
        return call.mode == CROPPED or (spreads and not call.projects)

    def forward(self, job: Job) -> None:
        if self._call.mode != CROPPED and cmath.isfinite(job.fill):
            self.inner(job)
            return
        # Where no tap reaches the image or its rim, a finite fill is in place already.
        fill, margin = (job.fill, WIDEST_RIM) if cmath.isfinite(job.fill) else (0, math.inf)
        self.inner(job._replace(fill=fill))
        _mark(job.target, Mapping.of_job(self._call.operation, job), job.fill, margin)

    def transposed(self, job: Job) -> None:
        for part in job.parts(max(1, 2**22 // job.source[0].nbytes)):
            source = self._call.kind.copy(part.source, self._call.working_dtype)
            _mark(source, Mapping.of_job(self._call.operation, part), 0)
            self.inner(part._replace(source=source))


def _mark(images: Array, mapping: Mapping, value: complex, margin: float = math.inf) -> None:
    kind, spans = kind_of(images), mapping.spans()
    if kind is NUMPY:
        from rotadj._backends.cpu import borders

        ends = np.concatenate([*mapping.spans(margin), *spans], -1).astype(np.int64)
        borders.mark(images, ends, np.array([value], images.dtype))
    else:
        columns = kind.arange(images.shape[2], kind.device(images))
        images[...] = kind.xp.where((columns < spans[0]) | (columns >= spans[1]), value, images)
