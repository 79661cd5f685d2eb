"""What every stage of a plan has in common."""

from collections.abc import Callable

from rotadj._arrays.specs import Spec
from rotadj._model.job import Job, Step
from rotadj._plan.call import Call

Planner = Callable[[Call, Spec, Spec], Step]
"""A function that plans the later stages, for the source and target that a stage hands on."""


class Stage:
    """A linear step round the later stages, with its transpose.

    The constructor decides all that it can, so that a job only has to be done.
    """

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        self.inner = plan(call, source, target)

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        raise NotImplementedError

    def forward(self, job: Job) -> None:
        """Do a job of the rotation or of its tangent."""
        raise NotImplementedError

    def transposed(self, job: Job) -> None:
        """Do a job of an adjoint. A stage that treats source and target alike is its own."""
        self.forward(job)
