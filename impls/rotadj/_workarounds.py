"""Other projects' bugs and private APIs, each with the versions that it is known for."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np

from rotadj._model.types import SameKind

_configuring = threading.Lock()


def torch_transforms() -> list[str]:
    """The active `torch.func` transforms, such as "Jvp" and "Vmap".

    torch 2.11 to 2.13 have no public way to ask. It is needed because a `jvp` of a `jvp` through
    an `autograd.Function` gives zero without an error.
    """
    import torch

    return [level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()]


def torch_is_tracing(tensors: Iterable[SameKind]) -> bool:
    """Whether these tensors' memory must not be used directly, although they look plain.

    In torch 2.11 to 2.13, neither a dispatch mode (as in `make_fx`), nor the batched gradients of
    `is_grads_batched`, nor a tensor that has outlived its transform shows in a public property.
    """
    import torch

    functorch = torch._C._functorch
    wrapped = functorch.is_legacy_batchedtensor, functorch.is_functorch_wrapped_tensor
    modes = torch._C._len_torch_dispatch_stack() or torch_transforms()
    return bool(modes) or any(test(tensor) for tensor in tensors for test in wrapped)


def is_zero_tensor(tensor: SameKind) -> bool:
    """Autograd in torch 2.11 to 2.13 may pass a gradient of zeros that has no memory."""
    return tensor._is_zerotensor()


@contextmanager
def without_occupancy_warning() -> Iterator[None]:
    """numba-cuda 0.30 warns of a small grid, and a small image is no fault.

    `warnings.catch_warnings` would make the caller's warnings show again that are due only once.
    """
    from numba.cuda.core import config

    with _configuring:
        before, config.CUDA_LOW_OCCUPANCY_WARNINGS = config.CUDA_LOW_OCCUPANCY_WARNINGS, False
        try:
            yield
        finally:
            config.CUDA_LOW_OCCUPANCY_WARNINGS = before


def import_numba_cuda() -> ModuleType:
    """`numba.cuda`. In numba-cuda 0.30 every compile looks up `np.row_stack`, gone in NumPy 2.5."""
    if not hasattr(np, "row_stack"):
        np.__dict__["row_stack"] = np.vstack
    from numba import cuda

    return cuda
