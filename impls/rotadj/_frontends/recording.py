"""A call on tensors, done so that autograd, a transform or a tracer sees it."""

import torch
from torch import Tensor

from rotadj._arrays.handover import borrowing
from rotadj._arrays.kinds import CUPY, TORCH, kind_of
from rotadj._arrays.rounding import converted
from rotadj._frontends import autograd
from rotadj._frontends.autograd import as_tensor
from rotadj._frontends.derivatives import Inputs, Operator
from rotadj._frontends.watchers import is_channels_last, is_recorded, is_traced, transforms
from rotadj._model.operation import Operation
from rotadj._model.types import INTEGERS, SameKind
from rotadj._plan.arguments import LAST_AXES, NO_SHIFT, Pose, Request, as_image, checked_pose
from rotadj._plan.call import check_out, checked_call
from rotadj._plan.fills import as_numbers, fitted
from rotadj._plan.plans import plan_for


def value_of(angle: Tensor, needer: str) -> float:
    """An angle's value, which torch.func.grad knows but torch.compile and vmap do not."""
    try:
        value = angle.item()
    except RuntimeError:
        value = None
    if not isinstance(value, float):
        raise ValueError(f"{needer} needs the angle's value, but that is being traced")
    return value


def stacked(value: SameKind) -> SameKind:
    """Stack a sequence that holds tensors into one tensor, so that their gradients are not lost."""
    if value is NO_SHIFT or not isinstance(value, (list, tuple)):
        return value
    items = [stacked(item) for item in value]
    tensors = [item for item in items if isinstance(item, Tensor)]
    if not tensors:
        return value
    items = [as_tensor(_kept(item)).to(tensors[0].device) for item in items]
    return torch.stack(torch.broadcast_tensors(*items))


def _kept(value: SameKind) -> SameKind:
    """A part of the pose for autograd to keep. Another library's array may change, so is copied."""
    if value is None or isinstance(value, (int, float, str, tuple, Tensor)):
        return value
    if kind_of(value) is not CUPY:
        return as_tensor(value)
    device = "cpu" if TORCH.why_unavailable(("cuda",)) else CUPY.device(value)
    with borrowing([value], TORCH, device):
        return TORCH.adopt(value, device).clone()


def differentiable(x: Tensor, *arguments: SameKind) -> Tensor:
    """Do a call so that autograd, a transform or a tracer sees it.

    The arguments are `compute`'s, and then the fields of the request, which no graph can hold.
    """
    angle, center, shift, fill, out, operation, *options = arguments
    if isinstance(fill, Tensor) and is_traced(fill):
        raise TypeError("fill must be a number or a list of them while torch traces")
    fill = as_numbers(fill)
    request = Request._make((Operation(operation), *options[:-1], getattr(fill, "shape", ())))
    x = as_image(x, "y" if request.operation.is_adjoint else "x")
    pose = checked_pose(angle, center, shift, read=False)
    tensors = [each for each in (x, *pose, out) if isinstance(each, Tensor)]
    if isinstance(request.output_shape, str) and isinstance(angle, Tensor) and is_traced(angle):
        raise ValueError("output_shape='expand' needs the angle's value, but that is being traced")
    if is_traced(*tensors):  # Symbolic sizes cannot be a plan's key.
        call = checked_call(request, x, pose)
        check_out(out, x, call)
    else:
        call = plan_for(request, x, pose, out).call
    if out is not None and (transforms() or any(map(is_recorded, tensors))):
        raise ValueError("out cannot be used while autograd is recording")

    axes = call.layout.axes
    source: Tensor = x if TORCH.dtype(x) == call.exact_dtype else converted(x, call.exact_dtype)
    if axes != LAST_AXES:  # A needless view would lose its hooks to an edit in place.
        source = torch.moveaxis(source, axes, LAST_AXES)
    if request.fills:
        source = source.expand(torch.broadcast_shapes(source.shape, (*request.fills, 1, 1)))
    operator = Operator.of(call, request.backend, fitted(fill, call.dtype))
    result = autograd.TORCH_FRAMEWORK.apply(operator, Inputs(source, Pose(*map(_kept, pose))))
    if call.dtype != call.exact_dtype:
        result = converted(result.detach() if call.dtype in INTEGERS else result, call.dtype)
    if axes != LAST_AXES:
        result = torch.moveaxis(result, LAST_AXES, axes).contiguous()
    if out is None:
        keeps_format = result.ndim == 4 and is_channels_last(x) and not call.projects
        return result.contiguous(memory_format=torch.channels_last) if keeps_format else result
    return out.add_(result) if request.accumulate else out.copy_(result)
