"""Making a plan for a call, keeping it, and running it."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import isfinite

import numpy as np

from rotadj._arrays.handover import borrowing, following
from rotadj._arrays.kinds import NUMPY, kind_of
from rotadj._arrays.specs import Spec
from rotadj._backends import registry
from rotadj._model.job import Job, Step, job_of
from rotadj._model.types import Array, ArrayLike, Pair, SameKind
from rotadj._plan import arguments
from rotadj._plan.arguments import INTEGER, NO_SHIFT, Placement, Pose, Request, as_angle, as_image
from rotadj._plan.call import Call, check_out, checked_call
from rotadj._plan.fills import NUMBERS, as_numbers, fitted, one_by_one
from rotadj._plan.layout import expanded
from rotadj._plan.poses import Tabulator
from rotadj._plan.stages import Stage, converting, filling, framing, kernel, viewing
from rotadj._plan.stages.batching import batching, packing
from rotadj._plan.stages.continuing import continuing
from rotadj._plan.stages.projecting import projecting
from rotadj._plan.stages.reconstructing import reconstructing

STAGES: tuple[Stage, ...] = (
    viewing.blank,
    viewing.alerting,
    framing.whole_shifts_only,
    viewing.as_numpy,
    viewing.moving_axes,
    converting.relabelling,
    converting.bytewise,
    converting.summing_widely,
    packing,
    batching,
    kernel.direct,
    converting.copying,
    converting.adopting,
    reconstructing,
    projecting,
    continuing,
    filling.marking,
    framing.whole_shifts_only,  # Again, since rays and windows have shifts of their own.
    framing.framing,
    filling.filling,
)
"""The stages, in the order in which a job passes those that its call needs."""

MOST_PLANS = 512

_plans: dict[Hashable, "Plan"] = {}


def compute(
    request: Request,
    x: ArrayLike,
    angle: ArrayLike,
    center: str | ArrayLike,
    shift: ArrayLike | None,
    fill: SameKind = 0,
    out: Array | None = None,
    direction: Array | None = None,
    is_fresh: bool = False,
) -> Array:
    """Check a call, and do it now. Every front end ends here.

    `direction` is `(..., 5)`. An `out` that `is_fresh` is known not to overlap the input.
    """
    if type(x) is not np.ndarray:
        x = as_image(x, "y" if request.operation.is_adjoint else "x")
    pose: Placement
    if type(center) is str and (shift is NO_SHIFT or shift is None):
        pose = angle if type(angle) is float and isfinite(angle) else as_angle(angle), center, None
    else:
        pose = arguments.checked_pose(angle, center, shift)
    if type(fill) not in NUMBERS:
        fill = as_numbers(fill)
        request = request._replace(fills=getattr(fill, "shape", ()))
    if type(fill) is not int or fill:  # A bad fill is named before a bad `out`.
        fill = fitted(fill, plan_for(request, x, pose, None, direction).call.dtype)
    plan = plan_for(request, x, pose, out, direction)
    if out is None:
        out = target = plan.allocate()
    else:
        kind, target = plan.caller, out if type(out) is np.ndarray else as_image(out, "out")
        if not is_fresh and kind.overlap(x, target):
            copy = kind.copy(x, kind.dtype(x))
            return compute(request, copy, angle, center, shift, fill, out, direction)
    if type(fill) is np.ndarray:
        if not plan.call.fills_channels:
            for each in one_by_one(request, plan.call.layout, x, pose, fill, target):
                compute(*each)
            return out
        fill = fill.ravel() if "complex" in plan.call.dtype else fill.real.ravel()
    if plan.is_on_the_host or plan.is_in_place():
        plan.step(job_of((x, target, plan.table(pose, direction), fill, plan.adds)))
    else:
        with plan.queued(pose, direction):
            plan.step(Job(x, target, plan.table(pose, direction), fill, plan.adds))
    return out


def plan_for(
    request: Request, x: Array, pose: Placement, out: Array | None, direction: Array | None = None
) -> "Plan":
    """Find a call's plan in the cache, or check the call and make one.

    The key holds no value of an image or a pose, so calls that differ in those share a plan.
    """
    if type(request.output_shape) is str:
        request = expanded(request, x.shape, Pose(*pose))
    axes, sides, input_shape = request.axes, request.output_shape, request.input_shape
    # Only options that are equal if they mean the same can be a key before they are checked.
    for sizes in () if axes is sides is input_shape is None else (axes, sides, input_shape):
        if not (sizes is None or (type(sizes) is tuple and INTEGER.issuperset(map(type, sizes)))):
            request = arguments.checked_request(request)
            break
    if type(request.accumulate) is not bool:
        request = arguments.checked_request(request)
    angle, center, shift = pose
    key = (
        request,
        request.backend is None or id(registry.get(request.backend)),
        (x.shape, x.strides, x.dtype, x.flags.num) if type(x) is np.ndarray else kind_of(x).key(x),
        out is None or kind_of(out).key(out),
        type(angle) is float or (angle.shape if type(angle) is np.ndarray else _key_of(angle)),
        center if type(center) is str else _key_of(center),
        shift is None or _key_of(shift),
        direction is None or _key_of(direction),
    )
    try:
        return _plans[key]
    except (KeyError, TypeError):  # An option that cannot be hashed is named by the checks.
        pass
    call = checked_call(request, x, Pose(*pose), direction)
    if len(_plans) >= MOST_PLANS:
        _plans.clear()
    return _plans.setdefault(key, Plan(call, x, Pose(*pose), out, direction))


def _key_of(value: str | Pair | Array) -> Hashable:
    """The part of an angle, a centre, a shift or a direction that a plan depends on."""
    if type(value) is np.ndarray:
        return value.shape
    if isinstance(value, tuple | str):
        return (2,) if isinstance(value, tuple) else value
    return kind_of(value).key(value)


class Plan:
    """All that can be decided about a call without a value. It serves all calls with one key."""

    def __init__(
        self, call: Call, x: Array, pose: Pose, out: Array | None, direction: Array | None
    ) -> None:
        check_out(out, x, call)
        source = Spec.of(x)
        target = source.dense(call.layout.result, call.dtype) if out is None else Spec.of(out)
        self.call, self.caller, self._device = call, source.kind, call.device
        self.variant = call.variant
        self.adds, self.is_on_the_host = call.adds, call.origin == call.device == "cpu"
        self.allocate = source.kind.allocator(target.shape, call.dtype, call.origin)
        arrays = (each for each in (x, *pose, direction) if kind_of(each) is not NUMPY)
        places = {(kind_of(each), kind_of(each).device(each)) for each in arrays}
        self._is_in_one_library = places == {(call.kind, call.device)} and source.kind is call.kind
        self.table = Tabulator(call, pose, direction).table
        self.step = _step_for(call, source, target)

    def is_in_place(self) -> bool:
        """Whether the work would go to the right device and stream without a hand-over."""
        return self._is_in_one_library and self.caller.is_current(self._device)

    @contextmanager
    def queued(self, pose: Placement, direction: Array | None) -> Iterator[None]:
        """A context in which the backend's work goes to the right device and stream.

        That is the caller's stream, if the caller has one on the backend's device.
        """
        worker, origin, device = self.call.kind, self.call.origin, self._device
        leader = self.caller if origin == device else worker
        with (
            self.caller.using(origin),
            borrowing((*pose, direction), leader, device),
            following(worker, leader, device),
        ):
            yield


def _step_for(call: Call, source: Spec, target: Spec, stages: Sequence[Stage] = STAGES) -> Step:
    """Chain the stages that a call needs, and end them with the backend's kernel."""
    for position, stage in enumerate(stages, start=1):
        if step := stage(call, source, target, partial(_step_for, stages=stages[position:])):
            return step
    return kernel.step_for(call)
