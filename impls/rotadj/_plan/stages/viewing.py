"""Stages that only look at the caller's arrays in another way, or need not look at all."""

from rotadj._arrays.kinds import NUMPY, TORCH
from rotadj._arrays.specs import Spec
from rotadj._model.job import Job
from rotadj._model.types import Shape
from rotadj._plan.arguments import LAST_AXES
from rotadj._plan.call import Call
from rotadj._plan.layout import batch_of
from rotadj._plan.stages.stage import Planner, Stage


class Blank(Stage):
    """Ends a call that needs no kernel: there is no pixel to read or write, or the matrix is 0."""

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        pass

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        is_zero = call.method == "nearest" and call.operation.is_derivative
        return is_zero or 0 in source.shape + target.shape

    def forward(self, job: Job) -> None:
        if not job.add:
            job.target[...] = job.fill


class AsNumpy(Stage):
    """Views CPU tensors as arrays for a NumPy backend.

    It comes early, since NumPy's views cost less.
    """

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        self.inner = plan(call, source._replace(kind=NUMPY), target._replace(kind=NUMPY))

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        is_on_the_host = source.kind is TORCH and call.kind is NUMPY and call.origin == "cpu"
        is_known = "bfloat16" not in (source.dtype, target.dtype)
        return is_on_the_host and is_known and source.is_plain and target.is_plain

    def forward(self, job: Job) -> None:
        source, target, poses, fill, add = job
        self.inner(Job(TORCH.to_numpy(source), TORCH.to_numpy(target), poses, fill, add))


class ImagesLast(Stage):
    """Moves the row axis and the column axis to the end, as views."""

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        self._axes = call.layout.axes
        self._name = "permute" if source.kind is TORCH else "transpose"
        self._orders = [self._last(tuple(range(len(each.shape)))) for each in (source, target)]
        self.inner = plan(call, self._moved(source), self._moved(target))

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        return call.layout.axes != LAST_AXES

    def forward(self, job: Job) -> None:
        # A call of `moveaxis` takes as long as a small image does.
        source, target = (getattr(job[n], self._name)(self._orders[n]) for n in (0, 1))
        self.inner(Job(source, target, job.poses, job.fill, job.add))

    def _moved(self, spec: Spec) -> Spec:
        return spec.viewed(self._last(spec.shape), self._last(spec.strides))

    def _last(self, sizes: Shape) -> Shape:
        return (*batch_of(sizes, self._axes), *(sizes[axis] for axis in self._axes))
