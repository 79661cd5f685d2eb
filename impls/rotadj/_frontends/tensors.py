"""The way in for torch tensors: straight to a plan if nothing watches, and else by autograd."""

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.compiler import is_compiling
from torch.jit import is_tracing

from rotadj._arrays.kinds import is_instance
from rotadj._frontends import autograd, watchers
from rotadj._frontends.derivatives import Operator
from rotadj._frontends.recording import differentiable, stacked
from rotadj._frontends.watchers import TRACER, for_numpy, is_channels_last, unwatched, watcher_of
from rotadj._model.operation import Operation
from rotadj._model.types import SameKind
from rotadj._plan.arguments import LAST_AXES, NO_SHIFT, Request, request_of
from rotadj._plan.plans import compute


def apply(request: Request, x: Tensor, *arguments: SameKind) -> Tensor:
    """Do a call on a tensor. The arguments are `compute`'s, with the pose as the user gave it."""
    if is_compiling():
        from rotadj._frontends import compiled

        return compiled.apply(request, x, *arguments)
    if is_tracing():
        raise NotImplementedError(
            "torch.jit.trace cannot record rotadj; use torch.export or torch.compile"
        )
    angle, center, shift, fill, out = arguments
    if type(x) is not Tensor and _is_picture(x):
        result = apply(request, x.as_subclass(Tensor), *arguments)
        return result if out is not None or request.projects else result.as_subclass(type(x))
    is_lasting = type(angle) in (float, Tensor) and type(center) is str and shift is NO_SHIFT
    if not is_lasting:
        angle, center, shift = stacked(angle), stacked(center), stacked(shift)
        is_lasting = type(angle) is not tuple and all(map(_is_lasting, (angle, center, shift)))
    shift = None if shift is NO_SHIFT else shift
    watcher = watcher_of(x, angle, center, shift, out)
    is_plain = watcher != TRACER and out is request.dtype is None
    is_plain = is_plain and (not watcher or (is_lasting and _is_an_operator(request, x, fill)))
    array = for_numpy(x, request.backend) if is_plain else None
    is_turned = (array is None or not array.flags.c_contiguous) and is_channels_last(x)
    is_followed = watcher and array is None and not (is_plain and x.is_cuda)
    if is_followed or (is_turned and out is None):
        return differentiable(x, angle, center, shift, fill, out, *request)
    pose = unwatched(angle), unwatched(center), unwatched(shift)
    if array is None:
        result = compute(request, x.detach() if watcher else x, *pose, fill, out)
    else:
        result = torch.from_numpy(made := compute(request, array, *pose, fill))
    if not watcher:
        if out is not None:
            torch.autograd.graph.increment_version(out)  # It was written behind torch's back.
        return result
    operation, method, _, backend, _, mode, _, _, _, projects, _, _ = request
    if array is None or operation.is_adjoint or watchers.may_move(angle, center, shift):
        operator = Operator(operation, method, backend, 0, result.shape, mode, projects)
        return autograd.recorded(operator, result, x, angle, center, shift)
    frames = None, mode, None, None if made.shape == array.shape else array.shape
    fields = Operation.ADJOINT, method, LAST_AXES, backend, *frames, False, projects, False, ()
    return _record_linear(x, [result, request_of(fields), *map(_copied, pose)])


class _Linear(torch.autograd.Function):
    """A forward that is done on the CPU, and whose pose has no gradient: the commonest call.

    Its backward is one plain call of the adjoint, and costs far less than the general rules.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, known: list[SameKind]) -> Tensor:
        result, *ctx.adjoint = known
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None]:
        request, angle, center, shift = ctx.adjoint
        is_plain = not watcher_of(grad) and grad.is_contiguous()
        if not is_plain or (array := for_numpy(grad, request.backend)) is None:
            return apply(request, grad, angle, center, shift, 0, None), None
        return torch.from_numpy(compute(request, array, angle, center, shift)), None


_record_linear = watchers.bare_apply(_Linear)


def _copied(value: SameKind) -> SameKind:
    """A part of the pose that cannot change before the backward."""
    if type(value) is np.ndarray:
        return value.copy()
    return value.clone() if isinstance(value, Tensor) else value


def _is_an_operator(request: Request, x: Tensor, fill: object) -> bool:
    """Whether a call is one of autograd's operators as it stands."""
    is_bare = request.axes in (None, LAST_AXES) and type(fill) is int and not fill
    return is_bare and x.is_floating_point() and not request.operation.is_derivative


def _is_lasting(value: SameKind) -> bool:
    """Whether a part of the pose cannot change before the backward without torch's knowledge."""
    if type(value) is tuple:
        return all(type(each) in (int, float) for each in value)
    return value is None or isinstance(value, (Tensor, str, float))


def _is_picture(x: Tensor) -> bool:
    """Whether a tensor has one of torchvision's types for pixels, by which its transforms go."""
    return any(is_instance(x, "torchvision.tv_tensors", n) for n in ("Image", "Mask", "Video"))
