"""The bridge from torch's autograd, transforms and tracers to the derivative rules."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from rotadj._arrays.kinds import TORCH
from rotadj._frontends import derivatives, watchers
from rotadj._frontends.derivatives import Inputs, Operator
from rotadj._frontends.watchers import TRACER, is_channels_last, is_traced, unwatched, watcher_of
from rotadj._model.operation import NO_SECOND_DERIVATIVE, Operation
from rotadj._model.types import INTEGERS, SameKind, Shape
from rotadj._plan.arguments import Pose
from rotadj._plan.fills import as_numbers

if TYPE_CHECKING:
    from torch._functorch.autograd_function import VmapInfo

_NAMES = "image", "angle", "center", "shift", "direction"

_LARGEST_NUMPY_SUM = 2**20
"""The most pixels that NumPy sums for a gradient. Beyond that, torch's threads are faster."""


def as_tensor(value: object) -> Tensor:
    """A value as a tensor, made so that torch.compile does not specialise on the numbers in it."""
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if isinstance(value, (list, tuple)):
        return torch.stack([as_tensor(item) for item in value])
    return value if isinstance(value, Tensor) else torch.as_tensor(value.copy())  # type: ignore[attr-defined]


class _Torch(derivatives.Framework):
    """torch, for the derivative rules."""

    xp = torch

    def apply(self, operator: Operator, inputs: Inputs) -> Tensor:
        image, pose, direction = inputs
        values = [*pose, direction]
        if not (watcher := watcher_of(image, *values)):
            return _compute(operator, inputs)
        if traced := watcher == TRACER:
            values = [v if v is None or isinstance(v, str) else as_tensor(v) for v in values]
        if operator.operation.is_derivative:
            values[:3] = [_Once.apply(v) if isinstance(v, Tensor) else v for v in values[:3]]
        function = _Operator if traced else _Eager
        return function.apply(image, *values, _Opaque(operator, traced))

    def widened(self, images: Tensor) -> Tensor:
        return images if images.itemsize >= 4 else images.float()

    def less(self, images: Tensor, constants: np.ndarray) -> Tensor:
        own = constants if images.is_complex() else constants.real
        return images - images.new_tensor(own.tolist())[..., None, None]

    def inner(self, upstream: Tensor, other: Tensor) -> Tensor:
        if other.is_cpu and other.numel() <= _LARGEST_NUMPY_SUM and not watcher_of(upstream, other):
            with np.errstate(all="ignore"):
                rows = np.vecdot(TORCH.to_numpy(upstream), TORCH.to_numpy(other)).real
            if np.isfinite(sums := np.asarray(rows.sum(-1, np.float64))).all():
                return torch.from_numpy(sums)
        return Tensor.double(super().inner(upstream, other))

    def columns(self, values: Sequence[Tensor | float]) -> Tensor:
        device = next(value.device for value in values if isinstance(value, Tensor))
        tensors = [as_tensor(value).to(device, torch.float64) for value in values]
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
        return torch.stack([tensor.expand(shape) for tensor in tensors], -1)

    def sum_to(self, values: Tensor | np.ndarray, shape: Shape) -> Tensor:
        if isinstance(values, np.ndarray):
            return torch.from_numpy(np.asarray(super().sum_to(values, shape)))
        return values if values.shape == shape else values.sum_to_size(shape)


TORCH_FRAMEWORK = _Torch()


def _compute(operator: Operator, inputs: Inputs, keeps_format: bool = True) -> Tensor:
    (x, pose, direction), out = inputs, None
    pose, direction = Pose(*map(unwatched, pose)), unwatched(direction)
    if keeps_format and len(operator.shape) == 4 and is_channels_last(x) and not operator.projects:
        like = {"dtype": x.dtype, "device": x.device, "memory_format": torch.channels_last}
        out = torch.empty(operator.shape, **like)
    if (array := watchers.for_numpy(x, operator.backend)) is None:
        return derivatives.evaluate(operator, Inputs(x, pose, direction), None, out)
    result = derivatives.evaluate(operator, Inputs(array, pose, direction), None, unwatched(out))
    return torch.from_numpy(result) if out is None else out


def _all_rates(operator: Operator, inputs: Inputs, grad: Tensor) -> np.ndarray | None:
    """The gradient by the whole pose in one pass, unless it must itself be differentiable."""
    if not (grad.is_cpu and derivatives.has_one_pass(operator, inputs.image)):
        return None
    if watcher_of(grad, *inputs.flat):
        return None
    tangent, x, y = derivatives.tangent_of(TORCH_FRAMEWORK, operator, inputs, grad)
    images, others = watchers.for_numpy(x, None), watchers.for_numpy(y, None)
    if images is None or others is None:
        return None
    return derivatives.all_rates(tangent, images, others, Pose(*map(unwatched, inputs.pose)), True)


@torch.library.custom_op(
    "rotadj::operate",
    mutates_args=(),
    schema="(Tensor x, Tensor angle, Tensor? center, Tensor? shift, Tensor? direction,"
    " str? named_center, str operation, str method, str? backend, str fill, SymInt[] shape,"
    " str mode, bool projects) -> Tensor",
)
def _traced(*arguments: Any) -> Tensor:
    """The operator that a tracer records. The fill is text, as no schema holds every number."""
    *values, hidden = _untraced(*arguments)
    return _compute(hidden.operator, Inputs.of(values), keeps_format=False)


def _untraced(x: Tensor, angle: Tensor, center: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    """Convert the arguments of `_traced`, as its schema lists them, to those of `_Operator`."""
    shift, direction, named_center, operation, method, backend, text, shape, mode, projects = rest
    number = complex if x.is_complex() else float if x.is_floating_point() else int
    fill = as_numbers(np.vectorize(number, "O")(json.loads(text)).tolist())
    operator = Operator(Operation(operation), method, backend, fill, tuple(shape), mode, projects)
    return x, angle, named_center or center, shift, direction, _Opaque(operator, True)


@_traced.register_fake
def _(x: Tensor, *arguments: object) -> Tensor:
    *_, shape, _mode, _projects = arguments
    return x.new_empty(shape)


@dataclass
class _Opaque:
    """An `Operator` in a wrapper that hides it from torch.func, which would take a tuple apart."""

    operator: Operator
    is_traced: bool
    made: Tensor | None = None
    """The result, if it is known already."""


def _restored(ctx: FunctionCtx) -> Inputs:
    """The inputs that `setup_context` saved. Under a checkpoint, they can be read only once."""
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return Inputs.of([constant if tensor is None else tensor for tensor, constant in pairs])


class _Operator(torch.autograd.Function):
    """Any of the four operators. Its inputs are those of `_NAMES`, and an `_Opaque`."""

    @staticmethod
    def forward(*values: Any) -> Tensor:
        (x, angle, center, shift, direction), hidden = values[:-1], values[-1]
        if not (hidden.is_traced and is_traced(x, angle)):
            return _compute(hidden.operator, Inputs.of(values))
        operation, method, backend, fill, *rest = hidden.operator
        text = json.dumps(np.asarray(fill * 1).astype(str).tolist())
        center, name = (None, center) if isinstance(center, str) else (center, None)
        settings = name, operation.value, method, backend, text, *rest
        return _traced(x, angle, center, shift, direction, *settings)

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: Sequence[Any], output: object = None) -> None:
        x, *values, hidden = inputs
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        ctx.constants = [None, *(None if isinstance(v, Tensor) else v for v in values)]
        ctx.operator, ctx.source_shape = hidden.operator, x.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *tensors)
        ctx.save_for_forward(x, *tensors)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * (len(_NAMES) + 1)
        if grad is None:
            return tuple(gradients)
        inputs, operator, needs = _restored(ctx), ctx.operator, ctx.needs_input_grad
        rule = TORCH_FRAMEWORK, operator, inputs, grad
        values: list[Tensor] = [*inputs.pose, inputs.direction]
        rates = _all_rates(operator, inputs, grad) if any(needs[1:]) else None
        for n, value in enumerate(values, start=1):
            if needs[n] and operator.operation.is_derivative and _NAMES[n] != "direction":
                gradients[n] = torch.zeros_like(value)  # It goes to `_Once`, which raises.
            elif needs[n]:
                gradient: Tensor = derivatives.pull_back_to(_NAMES[n], *rule, rates)
                gradients[n] = gradient.to(value.device)
        if needs[0]:  # This comes last, so that it can reuse the tangent's memory.
            gradients[0] = derivatives.pull_back(*rule, ctx.source_shape)
        return tuple(gradients)

    @staticmethod
    def jvp(ctx: FunctionCtx, *tangents: Tensor | None) -> Tensor | None:
        if watchers.transforms().count("Jvp") > 1:
            raise NotImplementedError("rotadj cannot nest forward mode: torch would drop a tangent")
        inputs = _restored(ctx)
        if TORCH.dtype(inputs.image) in INTEGERS:
            return None
        return derivatives.push_forward(TORCH_FRAMEWORK, ctx.operator, inputs, tangents[:-1])

    @staticmethod
    def vmap(info: "VmapInfo", dims: Sequence[int | None], *values: Any) -> tuple[Tensor, int]:
        operator, size = values[-1].operator, info.batch_size
        call = derivatives.batched(torch, operator, Inputs.of(values), dims, size)
        return TORCH_FRAMEWORK.apply(*call).reshape(size, *operator.shape), 0


# An exported program holds the operator without its `Function`, so that needs the rule too.
_traced.register_autograd(
    lambda ctx, grad: (*_Operator.backward(ctx, grad)[:-1], *[None] * 8),
    setup_context=lambda ctx, inputs, output: _Operator.setup_context(ctx, _untraced(*inputs)),
)

# torch asks for this on every call, and working it out takes longer than a small rotation.
_Operator.forward.__signature__ = inspect.signature(_Operator.forward)  # type: ignore[attr-defined]


class _Eager(torch.autograd.Function):
    """`_Operator` in the older form, which torch.func cannot take, but which costs half as much."""

    @staticmethod
    def forward(ctx: FunctionCtx, *values: Any) -> Tensor:
        operator, made = values[-1].operator, values[-1].made
        _Operator.setup_context(ctx, values)
        return _compute(operator, Inputs.of(values)) if made is None else made

    backward, jvp = staticmethod(_Operator.backward), staticmethod(_Operator.jvp)


def recorded(operator: Operator, result: Tensor, *values: SameKind) -> Tensor:
    """Tell autograd that an operator has made a result from an image, angle, centre and shift."""
    return watchers.bare_apply(_Eager)(*values, None, _Opaque(operator, False, result))


class _Once(torch.autograd.Function):
    """The identity, which refuses to be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: Sequence[Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> NoReturn:
        raise NotImplementedError(NO_SECOND_DERIVATIVE)

    jvp = backward
