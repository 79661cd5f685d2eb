"""Who must see an operation on tensors, and when NumPy may do it on their memory instead.

torch 2.11 to 2.16 have no public way to ask most of this. A small call is mostly these questions,
so their functions are looked up once.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _functorch, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from rotadj._arrays.kinds import TORCH
from rotadj._model.types import DTYPES, INTEGERS, SameKind

NOBODY, AUTOGRAD, TRACER = range(3)
"""Who must see an operation. Under a tracer or a transform, the tensors' memory is off limits."""

_PLAIN, _NO_TENSORS = {Tensor, torch.nn.Parameter}, {type(None), str, float, tuple, np.ndarray}
_NUMPYS = {getattr(torch, name) for name in (*DTYPES, *INTEGERS, "float16")}
"""The dtypes that NumPy has too."""

# The gradients of `is_grads_batched`, and a tensor that has outlived its transform, look plain.
_is_batched = _functorch.is_legacy_batchedtensor
_is_wrapped = _functorch.is_functorch_wrapped_tensor


def watcher_of(*values: SameKind) -> int:
    watcher = NOBODY
    for each in values:
        if type(each) in _PLAIN:
            if each.is_meta or _is_batched(each) or _is_wrapped(each):
                return TRACER
            if (each.requires_grad or forward_ad._current_level >= 0) and is_recorded(each):
                watcher = AUTOGRAD
        elif type(each) not in _NO_TENSORS and isinstance(each, Tensor):
            return TRACER
    return TRACER if _len_torch_dispatch_stack() or _are_functorch_transforms_active() else watcher


def is_traced(*values: object) -> bool:
    return watcher_of(*values) == TRACER


def is_recorded(tensor: Tensor) -> bool:
    """Whether autograd follows a tensor, in reverse or in forward mode."""
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return needs_grad or forward_ad.unpack_dual(tensor).tangent is not None


def may_move(*values: SameKind) -> bool:
    """Whether autograd may want a derivative by one of these. In forward mode it always may."""
    for each in values:
        if type(each) in _PLAIN and each.requires_grad:
            return True
    return forward_ad._current_level >= 0


def transforms() -> list[str]:
    """The active `torch.func` transforms, such as "Jvp" and "Vmap".

    A `jvp` of a `jvp` through an `autograd.Function` would give zero without an error.
    """
    return [level.key().name for level in _functorch.get_interpreter_stack() or ()]


def bare_apply(function: SameKind) -> Callable[..., Tensor]:
    """A `Function`'s `apply` without its wrapper for transforms, which takes as long as a call."""
    return super(torch.autograd.Function, function).apply


def for_numpy(x: Tensor, backend: object) -> np.ndarray | None:
    """NumPy's view of `x`, whose every step costs less, if a call can be done on that."""
    is_known = x.is_cpu and x.dtype in _NUMPYS and backend in (None, "numba-cpu")
    is_plain = is_known and x.layout is torch.strided and not (x.is_nested or x._is_zerotensor())
    return x.numpy(force=True) if is_plain else None


def is_channels_last(x: Tensor) -> bool:
    is_other = x.ndim == 4 and TORCH.is_strided(x) and not x.is_contiguous()
    # `vmap` knows no memory format.
    return is_other and not transforms() and x.is_contiguous(memory_format=torch.channels_last)


def unwatched(value: SameKind) -> SameKind:
    """A part of a pose as `compute` takes it: as NumPy's array if it can be, and with no graph."""
    if type(value) in _NO_TENSORS or not isinstance(value, Tensor):
        return value
    return value.numpy(force=True) if value.is_cpu and value.dtype in _NUMPYS else value.detach()
