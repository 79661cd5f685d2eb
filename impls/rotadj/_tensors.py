"""The way in for torch tensors: straight to the backend if nothing watches, else by autograd."""

from typing import Any

import torch

from rotadj import _api, _autograd_shortcut, _shortcut, _workarounds
from rotadj._arguments import Options, as_image, check_out, normalise
from rotadj._arrays import CUPY, TORCH, kind_of
from rotadj._autograd import Settings, is_recorded, is_watched, operate
from rotadj._handover import borrowing
from rotadj._layout import LAST_AXES


def apply(op: str, x: Any, angle: Any, center: Any, out: Any, options: Options) -> Any:
    angle, center = _stacked(angle), _stacked(center)
    if torch.compiler.is_compiling():
        center = center if isinstance(center, str) else _as_tensor(center)
        return _differentiable(op, x, _as_tensor(angle), center, out, *options)
    if is_watched(x, angle, center, out):
        quick = _autograd_shortcut.attempt(op, x, angle, center, options) if out is None else None
        return _differentiable(op, x, angle, center, out, *options) if quick is None else quick
    result = _attempt_shortcut(op, x, angle, center, out, options)
    if result is None:
        result = _api.apply(op, x, angle, center, out, options)
    if out is not None:
        torch.autograd.graph.increment_version(out)  # It was written behind torch's back.
    return result


def _attempt_shortcut(op: str, x: Any, angle: Any, center: Any, out: Any, options: Options) -> Any:
    if op == "tangent" or not x.is_cpu or type(angle) not in _shortcut.REAL:
        return None
    if options.backend not in (None, "numba-cpu"):  # Storage that NumPy has seen cannot be resized.
        return None
    try:
        image = x.numpy()
        result = x.new_empty(x.shape) if out is None and not options.accumulate else out
        target = torch.Tensor.numpy(result)
    except (TypeError, RuntimeError, ValueError):  # They are not what NumPy can see as it is.
        return None
    return None if _shortcut.attempt(op, image, angle, center, target, options) is None else result


def _stacked(value: Any) -> Any:
    """A sequence that holds tensors as one tensor, so that their gradients are not lost."""
    if not isinstance(value, (list, tuple)):
        return value
    items = [_stacked(item) for item in value]
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    if not tensors:
        return value
    items = [_as_tensor(item).to(tensors[0].device) for item in items]
    return torch.stack(torch.broadcast_tensors(*items))


def _as_tensor(value: Any) -> Any:
    """Numbers as a tensor, in a way that torch.compile does not specialise on their values."""
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if isinstance(value, (list, tuple)):
        return torch.stack([_as_tensor(item) for item in value])
    if kind_of(value) is CUPY:
        device = "cpu" if TORCH.why_unavailable(("cuda",)) else CUPY.device(value)
        with borrowing([value], TORCH, device):
            return TORCH.adopt(value, device).clone()
    return value if isinstance(value, torch.Tensor) else torch.as_tensor(value.copy())


@torch.compiler.allow_in_graph
def _differentiable(op: str, x: Any, angle: Any, center: Any, out: Any, *keywords: Any) -> Any:
    options = Options(*keywords)
    x = as_image(x, "y" if op == "adjoint" else "x")
    call = normalise(op, x, angle, center, options, read=False)
    check_out(out, options.accumulate, x, call)
    layout = call.layout
    angle, center = _as_tensor(call.angle), _as_tensor(call.center)
    if out is not None and (
        _workarounds.torch_transforms() or any(map(is_recorded, (x, angle, center, out)))
    ):
        raise ValueError("out cannot be used while autograd is recording")

    settings = Settings(op, call.method, options.backend, call.fill, layout.split(layout.result))
    direction = None if call.direction is None else _as_tensor(call.direction)
    source = layout.images_last(TORCH.cast(x, call.dtype))
    result = operate(settings, source, angle, center, direction)
    if layout.axes != LAST_AXES:  # A needless view would lose its hooks to an edit in place.
        result = torch.moveaxis(result, LAST_AXES, layout.axes).contiguous()
    if out is None:
        return result
    return out.add_(result) if options.accumulate else out.copy_(result)
