"""The operators and methods that make, resize or share a storage, and compute nothing."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch._ops import OpOverload

from rotadj_emulator._adapters.for_torch import allocator, backend
from rotadj_emulator._adapters.for_torch.differences import kernel_for
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.locking import locked
from rotadj_emulator._errors import refusing

aten = torch.ops.aten
_NOWHERE = torch.device("meta")


def _empty(operator: OpOverload, *args: object, **options: Any) -> torch.Tensor:
    if options.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    model = kernel_for(operator, "Meta")(*args, **options | {"device": _NOWHERE})
    device = options.get("device")
    tensor = allocator.on_device(model, backend.or_current(device and device.index))
    is_deterministic = torch._C._get_deterministic_algorithms()
    if is_deterministic and torch._C._get_deterministic_fill_uninitialized_memory():
        takes_nan = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
        tensor.fill_(float("nan") if takes_nan else torch.iinfo(tensor.dtype).max)
    return tensor


def _in_place(operator: OpOverload, tensor: torch.Tensor, *args: Any, **kwargs: object) -> object:
    """Run `resize_` or `set_` by the CPU's kernel, which grows a storage by its own allocator."""
    if operator._opname == "set_" and not args:
        return _in_place(aten.set_.source_Tensor, tensor, tensor.new_empty(0))
    source = args[0] if operator._opname == "set_" else tensor
    storage = source.untyped_storage() if isinstance(source, torch.Tensor) else source
    storage = getattr(storage, "_untyped_storage", storage)
    before, size = storage.data_ptr(), storage.nbytes()
    device = backend.exchange_device(tensor.get_device())
    try:
        kernel_for(operator)(tensor, *args, **kwargs)
    finally:
        backend.exchange_device(device, makes_context=False)
    if size and storage.data_ptr() != before:  # The old memory lasts until the lock is released.
        gpu.memory.copy(storage.data_ptr(), before, size)
    return tensor


def lay_out(tensor: torch.Tensor, model: torch.Tensor) -> None:
    """Make an `out` argument follow its stand-in, which the operator may have resized."""
    if tensor.shape != model.shape or tensor.stride() != model.stride():
        has_moved = model.is_cpu and model.data_ptr() != tensor.data_ptr()
        layout = tensor.untyped_storage(), tensor.storage_offset(), model.shape, model.stride()
        _in_place(aten.set_.source_Storage_storage_offset, tensor, *layout)
        if has_moved:
            backend.native.rotadj_on_host(tensor._cdata, 0).copy_(model)


def _record_stream(_: OpOverload, tensor: torch.Tensor, stream: torch.Stream) -> None:
    address = tensor.untyped_storage().data_ptr()
    allocator.record_stream(address, stream.device_index, stream.stream_id)


KERNELS: dict[str, Callable[..., object]] = {
    "empty": _empty,
    "empty_strided": _empty,
    "_efficientzerotensor": lambda _, *args, **options: torch.zeros(*args, **options),
    "resize_": _in_place,
    "set_": _in_place,
    "record_stream": _record_stream,
}
"""The CUDA kernels by their operators' names. Each gets the operator and then its arguments."""


def adapt_methods() -> None:
    """Replace the methods of a storage that would go straight to torch's own CUDA code."""
    kind = torch.UntypedStorage
    create, resize = kind.__new__, kind.resize_

    def new(cls: type, *args: Any, device: Any = None, **options: object) -> torch.UntypedStorage:
        if device is None or torch.device(device).type != "cuda":
            return create(cls, *args, **options, **({} if device is None else {"device": device}))
        with torch._C._DisableTorchDispatch():
            if args and not isinstance(args[0], int):
                return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    @wraps(resize)
    @locked
    def resize_(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if not storage.is_cuda or not storage.resizable():
            return resize(storage, size)
        other = kind(size, device=storage.device)
        if kept := min(size, storage.nbytes()):
            other[:kept].copy_(storage[:kept])
        backend.native.rotadj_swap_memory(storage._cdata, other._cdata)
        return storage

    kind.__new__, kind.resize_ = staticmethod(new), resize_
    kind._share_cuda_ = refusing("sharing a CUDA tensor with another process")
