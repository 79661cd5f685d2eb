"""Stages that only look at the caller's arrays in another way, or need not look at all."""

import warnings
from operator import methodcaller

from rotadj._arrays.kinds import NUMPY, TORCH
from rotadj._arrays.specs import Spec
from rotadj._model.job import Direct, Job, Step, job_of
from rotadj._model.types import Shape
from rotadj._plan.arguments import LAST_AXES
from rotadj._plan.call import Call
from rotadj._plan.layout import images_last
from rotadj._plan.stages import Planner


def blank(call: Call, source: Spec, target: Spec, plan: Planner) -> Step | None:
    """End a call that needs no kernel: there is no pixel to read or write, or the matrix is 0."""

    def step(job: Job) -> None:
        if not job.add:
            job.target[...] = job.fill

    is_zero = call.method == "nearest" and call.operation.is_derivative
    return step if is_zero or 0 in source.shape + target.shape else None


def alerting(call: Call, source: Spec, target: Spec, plan: Planner) -> Step | None:
    """Raise or warn, as torch's own operations do, if an atomic adjoint must be deterministic."""
    scatters = call.built_in.scatters and call.operation.is_adjoint and call.method != "fft"
    if not (scatters and source.kind is TORCH):
        return None
    inner = plan(call, source, target)
    message = (
        f"the adjoint of backend {call.backend.name!r} has no deterministic implementation, but"
        " torch.use_deterministic_algorithms(True) is set; use a backend without atomics"
    )

    def step(job: Job) -> None:
        if TORCH.xp.are_deterministic_algorithms_enabled():
            if not TORCH.xp.is_deterministic_algorithms_warn_only_enabled():
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=2)
        inner(job)

    return step


def as_numpy(call: Call, source: Spec, target: Spec, plan: Planner) -> Step | None:
    """View CPU tensors as arrays for a NumPy backend, and early, since NumPy's views cost less."""
    is_on_the_host = source.kind is TORCH and call.kind is NUMPY and call.origin == "cpu"
    is_known = "bfloat16" not in (source.dtype, target.dtype)
    if not (is_on_the_host and is_known and source.is_plain and target.is_plain):
        return None
    inner, view = plan(call, *(s._replace(kind=NUMPY) for s in (source, target))), TORCH.to_numpy
    return lambda job: inner(job_of((view(job.source), view(job.target), *job[2:])))


def moving_axes(call: Call, source: Spec, target: Spec, plan: Planner) -> Step | None:
    """Move the row axis and the column axis to the end, as views."""
    if (axes := call.layout.axes) == LAST_AXES:
        return None

    def moved(spec: Spec) -> tuple[Spec, Shape]:
        shape, strides = images_last(spec.shape, axes), images_last(spec.strides, axes)
        return spec.viewed(shape, strides), images_last(tuple(range(len(shape))), axes)

    (source, reads), (target, writes) = moved(source), moved(target)
    # A call of `moveaxis` takes as long as a small image does.
    inner, name = plan(call, source, target), "permute" if source.kind is TORCH else "transpose"
    if isinstance(inner, Direct):
        return inner
    read, write = methodcaller(name, reads), methodcaller(name, writes)
    return lambda job: inner(job_of((read(job.source), write(job.target), *job[2:])))
