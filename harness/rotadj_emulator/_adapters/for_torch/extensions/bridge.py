"""Python's side of `bridge.cpp`, and the operations that an extension's C++ asks for."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from rotadj_emulator._adapters.for_torch import cuda, placement
from rotadj_emulator._adapters.for_torch.placement import HOST, Placement, device_of, placement_of
from rotadj_emulator._cpp import host_accesses
from rotadj_emulator._cpp.building import WRAPPED
from rotadj_emulator._device import threads
from rotadj_emulator._device.gpu import VirtualGpu
from rotadj_emulator._driver.exports import Int, Ints, Text, Words, export
from rotadj_emulator._errors import NotEmulatedError

registered: set[str] = set()
"""The operators to which an extension has given a kernel that CUDA tensors would reach."""

_TYPED_POINTER = re.compile(r"_ZNK2at10TensorBase\d+(?:const_|mutable_)?data_ptrI\w+")
_GUARD = "_ZN3c104impl18getDeviceGuardImplENS_10DeviceTypeE"
_storage_at = torch.UntypedStorage._new_with_weak_ptr
_FUNCTION = ".text\n.globl {0}\n.type {0},@function\n{0}:\n.cfi_startproc\n{1}\n.cfi_endproc\n"
_PRELUDE = """push %rdi
.cfi_adjust_cfa_offset 8
call rotadj_lend@PLT
pop %rdi
.cfi_adjust_cfa_offset -8
jmp __real_{}@PLT"""


def assembly(needed: set[str]) -> str:
    """The assembly for what C++ cannot say: a prelude that lends memory in each `data_ptr<T>`.

    It also sends libtorch's look-up of a device guard to the bridge.
    """
    typed = sorted(filter(_TYPED_POINTER.fullmatch, needed))
    functions = {WRAPPED + name: _PRELUDE.format(name) for name in typed}
    functions[_GUARD] = "jmp rotadj_guard@PLT"
    return "".join(_FUNCTION.format(*each) for each in functions.items())


@export("rotadjDeviceOf")
def device_of_storage(gpu: VirtualGpu, storage: int, index: Ints) -> None:
    device = getattr(_storage_at(storage), "virtual_placement", HOST).device
    index[0] = -1 if device is None else device


@export("rotadjLend")
def lend(gpu: VirtualGpu, storage: int, start: int, size: int) -> None:
    """Let kernels reach a part of a storage whose address C++ has asked for."""
    if allocation := placement.ledger.expose_storage(_storage_at(storage)):
        allocation.lent.add((start, start + size))
    host_accesses.forget_reports(gpu)


@export("rotadjBorrow")
def borrow(gpu: VirtualGpu, storage: int, device: Int) -> None:
    """Mark a storage that C++ has made round existing device memory."""
    _storage_at(storage).virtual_placement = Placement(device, is_borrowed=True)


@export("rotadjGetStream")
def get_stream(gpu: VirtualGpu, device: Int, handle: Words) -> None:
    handle[0] = cuda.stream_on(gpu.checked(device)).handle


@export("rotadjSetStream")
def set_stream(gpu: VirtualGpu, device: Int, handle: int) -> None:
    stream, before = gpu.stream(handle) if handle else gpu.streams.null[device], gpu.current_device
    cuda.set_stream(cuda.Stream.of(stream))
    gpu.set_device(before)


@export("rotadjRefuse")
def refuse(gpu: VirtualGpu, what: Text) -> None:
    raise NotEmulatedError(what.decode())


def divert(
    mode: TorchDispatchMode, operation: OpOverload, args: tuple[object, ...], kwargs: dict[str, Any]
) -> Callable[[], object] | None:
    """How to run an operation that only an extension asks for, or None for any other."""
    device = kwargs.get("device")
    if device is not None and (device.type == "cuda" or device == torch.device("cpu", 0)):
        return lambda: _on_device(mode, operation, args, kwargs)
    if registered and getattr(operation, "_name", None) in registered:
        tensors = torch.utils._pytree.tree_leaves((args, kwargs))
        if any(isinstance(e, torch.Tensor) and device_of(e) is not None for e in tensors):
            return lambda: _by_its_kernel(mode, operation, args, kwargs)
    if kwargs.get("pin_memory"):
        return lambda: mode.__torch_dispatch__(operation, (), args, kwargs | {"pin_memory": False})
    return None


def _on_device(
    mode: TorchDispatchMode, operation: OpOverload, args: tuple[object, ...], kwargs: dict[str, Any]
) -> torch.Tensor:
    """Make the result on the CPU, and mark it with the device that was asked for."""
    index = cuda.index_of(kwargs["device"]) if kwargs["device"].type == "cuda" else None
    result = mode.__torch_dispatch__(operation, (), args, kwargs | {"device": torch.device("cpu")})
    own = placement_of(result)
    if (own.device, own.is_certain) != (index, True):
        placement.ledger.place(result, own.moved_to(index))
        if own.device is not None and index is None:
            cuda.current_stream(own.device).synchronize()
        elif own.device is None and index is not None and not own.is_blank:
            cuda.submit(index, operation._opname, writes=[result])
            if operation._opname == "_to_copy" and not kwargs.get("non_blocking"):
                cuda.current_stream(index).synchronize()
    return result


def _by_its_kernel(
    mode: TorchDispatchMode,
    operation: OpOverload,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    """Run an operator by the CUDA kernel that an extension has registered.

    The mode is put back, since the kernel calls torch's operations in its turn.
    """
    threads.catch_up()
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
        return operation.redispatch(keys, *args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def kernels_now() -> set[str]:
    """The operators that have a kernel of their own for CUDA tensors, or one for any tensors."""
    keys = "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd"
    return {
        name for key in keys for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
    }
