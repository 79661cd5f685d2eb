"""The way in for torch tensors: straight to a plan if nothing watches, and else by autograd."""

import sys

import numpy as np
import torch
from torch import Tensor

from rotadj import _workarounds
from rotadj._arrays.handover import borrowing
from rotadj._arrays.kinds import CUPY, TORCH, kind_of
from rotadj._arrays.rounding import converted
from rotadj._frontends.autograd import (
    TORCH_FRAMEWORK,
    as_tensor,
    detached,
    is_recorded,
    is_traced,
    is_watched,
)
from rotadj._frontends.derivatives import Inputs, Operator
from rotadj._model.operation import Operation
from rotadj._model.types import INTEGERS, ArrayLike, SameKind
from rotadj._plan.arguments import (
    DTYPE_FIELD,
    LAST_AXES,
    NO_SHIFT,
    OUTPUT_SHAPE_FIELD,
    Options,
    Pose,
    Request,
    as_image,
    checked_pose,
)
from rotadj._plan.call import check_out, checked_call
from rotadj._plan.fills import as_numbers, fitted
from rotadj._plan.layout import batch_of
from rotadj._plan.plans import checked, compute, plan_for


def apply(
    options: Options,
    x: Tensor,
    angle: ArrayLike,
    center: str | ArrayLike,
    shift: ArrayLike | None,
    fill: ArrayLike,
    out: Tensor,
) -> Tensor:
    """Do a call on a tensor. The arguments are `compute`'s, with the pose as the caller gave it.

    torch.compile traces this function, but not `_differentiable`.
    """
    if torch.jit.is_tracing():
        raise NotImplementedError(
            "torch.jit.trace cannot record rotadj; use torch.export or torch.compile"
        )
    angle, center, shift = _stacked(angle), _stacked(center), _stacked(shift)
    if compiling := torch.compiler.is_compiling():
        if not (isinstance(options[OUTPUT_SHAPE_FIELD], str) and isinstance(angle, float)):
            angle = as_tensor(angle)  # "expand" needs the number itself.
        center = center if isinstance(center, str) else as_tensor(center)
        shift = None if shift is NO_SHIFT or shift is None else as_tensor(shift)
    if compiling or is_watched(x, angle, center, shift, out):
        fields: list[object] = list(options)
        if compiling:
            fields[DTYPE_FIELD] = graphable(fields[DTYPE_FIELD])
        return _differentiable(x, angle, center, shift, fill, out, options[0].value, *fields[1:])
    result = compute(options, x, detached(angle), detached(center), detached(shift), fill, out)
    if out is not None:
        torch.autograd.graph.increment_version(out)  # It was written behind torch's back.
    return result


def graphable(dtype: object) -> object:
    """A dtype in a form that torch.compile can put in a graph, which cannot hold NumPy's."""
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype


@torch.compiler.allow_in_graph
def in_one_node(module: str, function: str, *arguments: object) -> Tensor:
    """Call a function that torch.compile is not to look into. A graph can hold only its name."""
    return getattr(sys.modules[module], function)(*arguments)


def value_of(angle: Tensor, needer: str) -> float:
    """An angle's value, which torch.func.grad knows but torch.compile and vmap do not."""
    try:
        value = angle.item()
    except RuntimeError:
        value = None
    if not isinstance(value, float):
        raise ValueError(f"{needer} needs the angle's value, but that is being traced")
    return value


def _stacked(value: SameKind) -> SameKind:
    """Stack a sequence that holds tensors into one tensor, so that their gradients are not lost."""
    if value is NO_SHIFT or not isinstance(value, (list, tuple)):
        return value
    items = [_stacked(item) for item in value]
    tensors = [item for item in items if isinstance(item, Tensor)]
    if not tensors:
        return value
    items = [as_tensor(_kept(item)).to(tensors[0].device) for item in items]
    return torch.stack(torch.broadcast_tensors(*items))


def _kept(value: SameKind) -> SameKind:
    """A part of the pose for autograd to keep.

    Another library's array is copied into a tensor, since it may change before the backward.
    """
    if value is None or isinstance(value, (int, float, str, tuple, Tensor)):
        return value
    if kind_of(value) is not CUPY:
        return as_tensor(value)
    device = "cpu" if TORCH.why_unavailable(("cuda",)) else CUPY.device(value)
    with borrowing([value], TORCH, device):
        return TORCH.adopt(value, device).clone()


@torch.compiler.allow_in_graph
def _differentiable(
    x: Tensor,
    angle: ArrayLike,
    center: str | ArrayLike,
    shift: ArrayLike | None,
    fill: object,
    out: Tensor | None,
    operation: str,
    *options: object,
) -> Tensor:
    """Do a call so that autograd, a transform or a tracer sees it."""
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
        call = checked_call(checked(request, x, pose), x, pose)
        check_out(out, x, call)
    else:
        call = plan_for(request, x, pose, out).call
    if out is not None and (_workarounds.torch_transforms() or any(map(is_recorded, tensors))):
        raise ValueError("out cannot be used while autograd is recording")

    axes, shape = call.layout.axes, call.layout.result
    source: Tensor = x if TORCH.dtype(x) == call.exact_dtype else converted(x, call.exact_dtype)
    if axes != LAST_AXES:  # A needless view would lose its hooks to an edit in place.
        source = torch.moveaxis(source, axes, LAST_AXES)
        shape = *batch_of(shape, axes), shape[axes[0]], shape[axes[1]]
    if request.fills:
        source = source.expand(torch.broadcast_shapes(source.shape, (*request.fills, 1, 1)))
    settings = request.backend, fitted(fill, call.dtype), shape, call.mode, call.projects
    operator = Operator(call.operation, call.method, *settings)
    result = TORCH_FRAMEWORK.apply(operator, Inputs(source, Pose(*map(_kept, pose))))
    if call.dtype != call.exact_dtype:
        result = converted(result.detach() if call.dtype in INTEGERS else result, call.dtype)
    if axes != LAST_AXES:
        result = torch.moveaxis(result, LAST_AXES, axes).contiguous()
    if out is None:
        return result
    return out.add_(result) if request.accumulate else out.copy_(result)
