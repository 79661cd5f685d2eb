"""`fill`, for a backend that can continue an image only by zeros."""

from rotadj._arrays.kinds import kind_of
from rotadj._arrays.specs import Spec
from rotadj._model.job import CENTER, Job
from rotadj._model.methods import TAPPED
from rotadj._model.operation import Operation
from rotadj._model.types import Array
from rotadj._plan.call import Call
from rotadj._plan.stages.stage import Planner, Stage


class Filling(Stage):
    """Applies `fill` by padding the image with it.

    The padding is so wide that a sample which reads the image stays within it.

    The samples that read none of the image are then set to `fill`. That adds a constant to a
    linear map, so neither the transpose nor the derivatives need this stage.
    """

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        super().__init__(call, source, target, plan)
        self._margin = 2 * TAPPED[call.method].radius

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        can_fill = call.operation is Operation.FORWARD and call.method in TAPPED
        return can_fill and "fill" not in call.backend.accepts

    def forward(self, job: Job) -> None:
        if job.fill == 0:
            self.inner(job)
            return
        sees = self._surrounded(job, 1, 0) != 0
        filled = self._surrounded(job, job.source, job.fill)
        job.target[...] = kind_of(filled).xp.where(sees, filled, job.fill)

    def _surrounded(self, job: Job, image: Array | int, surround: complex) -> Array:
        kind, margin = kind_of(job.source), self._margin
        dtype, device = kind.dtype(job.source), kind.device(job.source)
        source, target = (
            kind.full((count, height + 2 * margin, width + 2 * margin), surround, dtype, device)
            for count, height, width in (job.source.shape, job.target.shape)
        )
        inside, poses = slice(margin, -margin), kind.copy(job.poses, "float64")
        source[:, inside, inside] = image
        poses[:, CENTER] += margin
        self.inner(Job(source, target, poses))
        return target[:, inside, inside]


class Lifting(Stage):
    """Applies `fill` where taps have no end: `fill` makes up the weight that the image lacks."""

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        can_fill = call.operation is Operation.FORWARD and call.method not in TAPPED
        return can_fill and (call.method == "fft" or "fill" not in call.backend.accepts)

    def forward(self, job: Job) -> None:
        self.inner(job._replace(fill=0))
        if job.fill == 0:
            return
        kind = kind_of(job.target)
        ones, weights = (
            kind.full((len(job.poses), *each.shape[1:]), 1, kind.dtype(each), kind.device(each))
            for each in (job.source, job.target)
        )
        self.inner(Job(ones, weights, job.poses))
        job.target[...] = job.target + job.fill * (1 - weights.real)
