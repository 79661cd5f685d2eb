"""The end of every plan: the call into the backend."""

from rotadj._arrays.kinds import NUMPY
from rotadj._arrays.specs import Spec
from rotadj._backends.built_in import BuiltIn
from rotadj._model.backend import Geometry
from rotadj._model.job import ANGLE, CENTER, POSE_SIZE, RATES, SHIFT, Job, Step
from rotadj._model.types import Array
from rotadj._plan.call import Call
from rotadj._plan.stages import Planner


def direct(call: Call, source: Spec, target: Spec, plan: Planner) -> Step | None:
    """End a call early, if the backend can do it as it stands."""
    is_plain = source.kind is NUMPY and source.is_plain and target.is_plain
    is_plain &= not call.fills_channels
    return call.built_in.direct(call.variant, source, target) if is_plain else None


def step_for(call: Call) -> Step:
    """The step that hands a job to the backend.

    A built-in one takes the job as it is, and any other gets it through the public interface.
    """
    if isinstance(call.backend, BuiltIn):
        return call.backend.bind(call.variant)
    kind, device, rates = call.kind, call.device, POSE_SIZE if call.is_shifted else SHIFT.start

    def step(job: Job) -> None:
        def per_image(columns: Array) -> Array:
            return kind.full((len(job.source), *columns.shape[1:]), columns, "float64", device)

        angle, center = per_image(job.poses[:, ANGLE]), per_image(job.poses[:, CENTER])
        arguments = [job.source, job.target, Geometry(call.method, angle, center, job.is_shared)]
        if call.operation.is_derivative:
            arguments.append(per_image(job.poses[:, RATES][:, :rates]))
        # A backend sees a keyword only if it has opted in, and only when that matters.
        options: dict[str, object] = {"add": True} if job.add else {}
        if job.fill != 0:
            options["fill"] = job.fill
        if call.is_shifted:
            options["shift"] = per_image(job.poses[:, SHIFT])
        getattr(call.backend, call.operation)(*arguments, **options)

    return step
