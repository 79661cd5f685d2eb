"""What a tensor says of its device, and the calls that put one on a device."""

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch.autograd.function import FunctionCtx
from torch.utils._device import DeviceContext

from rotadj_emulator._adapters.for_torch import cuda, operations, ordering, placement
from rotadj_emulator._adapters.for_torch.cuda import DeviceLike
from rotadj_emulator._adapters.for_torch.placement import (
    Placement,
    address_of,
    device_of,
    placement_of,
)
from rotadj_emulator._device import threads
from rotadj_emulator._device.gpu import view_of

Base = torch._C.TensorBase
"""The base class of `torch.Tensor`, which keeps the methods that are replaced here."""

_plain_deepcopy, _plain_dlpack = torch.Tensor.__deepcopy__, torch.Tensor.__dlpack__
_DLPACK_CUDA = 2

FACTORIES = (
    *("empty", "empty_strided", "empty_permuted", "zeros", "ones", "full", "eye", "arange"),
    *("linspace", "logspace", "rand", "randn", "randint", "randperm", "normal", "tensor"),
    *("scalar_tensor", "tril_indices", "triu_indices", "hann_window", "hamming_window"),
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
)
METHOD_FACTORIES = [
    f"new_{n}" for n in ("empty", "empty_strided", "zeros", "ones", "full", "tensor")
]


def _is_cuda(device: DeviceLike) -> bool:
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _index_or_host(device: DeviceLike) -> int | None:
    return cuda.index_of(device) if _is_cuda(device) else None


class _Move(torch.autograd.Function):
    """A copy to another device. To torch's C++ it would be no copy at all."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, device: int | None, is_async: bool) -> torch.Tensor:
        operations.latest.is_moving = True
        try:
            copy = tensor.clone()
        finally:
            operations.latest.is_moving = False
        placement.ledger.place(copy, Placement(device, is_pinned=is_async and device is None))
        if device is not None or device_of(tensor) is not None:
            cuda.copy(tensor, copy, is_async)
        return copy

    @staticmethod
    def setup_context(
        ctx: FunctionCtx, inputs: tuple[torch.Tensor, int | None, bool], output: torch.Tensor
    ) -> None:
        ctx.source, ctx.target = device_of(inputs[0]), inputs[1]

    @staticmethod
    def backward(ctx: FunctionCtx, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Move.apply(grad, ctx.source, False), None, None

    @staticmethod
    def jvp(ctx: FunctionCtx, tangent: torch.Tensor, *_: None) -> torch.Tensor:
        return _Move.apply(tangent, ctx.target, False)


def _moved(tensor: torch.Tensor, device: int | None, is_async: bool = False) -> torch.Tensor:
    threads.catch_up()
    return tensor if device_of(tensor) == device else _Move.apply(tensor, device, is_async)


def _to(tensor: torch.Tensor, *args: object, **kwargs: Any) -> torch.Tensor:
    first = args[0] if args else kwargs.get("other", kwargs.get("device"))
    device = first.device if isinstance(first, torch.Tensor) else kwargs.get("device", first)
    if not isinstance(device, str | int | torch.device) or isinstance(device, bool):
        return Base.to(tensor, *args, **kwargs)
    if _is_cuda(device) and device is first:
        args, kwargs = (("cpu", *args[1:]), kwargs) if args else (args, kwargs | {"device": "cpu"})
    elif _is_cuda(device) and "device" in kwargs:
        kwargs["device"] = "cpu"
    result = Base.to(tensor, *args, **kwargs)
    is_async = kwargs.get("non_blocking", any(each is True for each in args[1:3]))
    return result if result.is_meta else _moved(result, _index_or_host(device), is_async)


def _cuda(
    tensor: torch.Tensor, device: DeviceLike = None, non_blocking: bool = False, **_: object
) -> torch.Tensor:
    return _moved(tensor, cuda.index_of(device), non_blocking)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    placement.ledger.place(tensor, Placement(is_pinned=True))
    return tensor


def _record_stream(tensor: torch.Tensor, stream: cuda.Stream) -> None:
    if device_of(tensor) is not None:
        placement_of(tensor).recorded |= {stream._stream}


def _tolist(tensor: torch.Tensor) -> object:
    if (device := device_of(tensor)) is None:
        ordering.touch_from_the_host([tensor])
    else:
        ordering.submit(device, "copy", [tensor])
        cuda.current_stream(device).synchronize()
    return Base.tolist(tensor)


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> np.ndarray:
    if device_of(tensor) is not None and not force:
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() first."
        )
    if tensor.is_cpu:
        ordering.touch_from_the_host([tensor])
    return Base.numpy(tensor if tensor.is_cpu else tensor.detach().cpu(), force=force)


def _data_ptr(tensor: torch.Tensor) -> int:
    placement.ledger.expose(tensor)
    return address_of(tensor)


def _deepcopy(tensor: torch.Tensor, memo: dict[int, object]) -> torch.Tensor:
    device, copy = device_of(tensor), _plain_deepcopy(tensor, memo)
    if device_of(copy) != device:
        placement.ledger.place(copy, Placement(device))
    return copy


def _dlpack(tensor: torch.Tensor, *, stream: int | None = None, **options: object) -> object:
    """Export a tensor by DLPack. The capsule is a CPU tensor's, with its device corrected."""
    if (device := device_of(tensor)) is None or options.get("dl_device") == (1, 0):
        return _plain_dlpack(tensor.cpu(), stream=stream, **options)
    if tensor.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    placement.ledger.expose(tensor)
    capsule = torch._C._to_dlpack(tensor)
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    record = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int * 2).from_address(record + 8)[:] = [_DLPACK_CUDA, device]
    return capsule


def _property(name: str, on_device: Callable[[int], object]) -> property:
    """A tensor property that answers with `on_device` for a tensor on a virtual device."""
    plain = getattr(Base, name).__get__

    def get(tensor: torch.Tensor) -> object:
        return plain(tensor) if (device := device_of(tensor)) is None else on_device(device)

    return property(get)


def replace_methods() -> None:
    methods = {
        "device": _property("device", lambda device: torch.device("cuda", device)),
        "is_cuda": _property("is_cuda", lambda _: True),
        "is_cpu": _property("is_cpu", lambda _: False),
        "get_device": lambda self: -1 if (device := device_of(self)) is None else device,
        "to": _to,
        "cuda": _cuda,
        "cpu": lambda self, *args, **kwargs: _moved(Base.cpu(self, *args, **kwargs), None),
        "type_as": lambda self, other: self.to(other),
        "numpy": _numpy,
        "__deepcopy__": _deepcopy,
        "__dlpack__": _dlpack,
        "data_ptr": _data_ptr,
        "tolist": _tolist,
        "pin_memory": lambda self: self if self.is_pinned() else _pinned(self.clone()),
        "is_pinned": lambda self: placement_of(self).is_pinned,
        "record_stream": _record_stream,
        **{name: _factory(getattr(Base, name)) for name in METHOD_FACTORIES},
    }
    for name, method in methods.items():
        setattr(torch.Tensor, name, method)


def _default_device(args: tuple[object, ...]) -> DeviceLike:
    """The device of a new tensor: that of the first argument, or else torch's default."""
    if args and isinstance(args[0], torch.Tensor):
        return args[0].device
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), "cpu")


def _factory(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a function such as `torch.zeros`, so that it makes a CPU tensor and marks its device."""
    name = make.__name__
    takes_a_model = name.endswith("_like") or name.startswith("new_") or name == "tensor"

    @wraps(make)
    def factory(
        *args: object, device: DeviceLike = None, pin_memory: bool = False, **kwargs: object
    ) -> torch.Tensor:
        threads.catch_up()
        if device is None and ("out" in kwargs or name == "normal"):
            return make(*args, **kwargs)
        device = _default_device(args if takes_a_model else ()) if device is None else device
        index = _index_or_host(device)
        result = make(*args, device=device if index is None else "cpu", **kwargs)
        own = placement_of(result)
        if (own.device, own.is_certain) != (index, True):
            placement.ledger.place(result, own.moved_to(index))
            if index is not None and own.device is None and not own.is_blank:
                ordering.submit(index, name, writes=[result])
                if name.endswith("tensor"):  # Its values are copied from the host.
                    cuda.current_stream(index).synchronize()
        return _pinned(result) if pin_memory else result

    return factory


def _converter(convert: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap `as_tensor` or `asarray`, which copy to a device only if they must."""

    @wraps(convert)
    def converter(
        data: object, *args: object, device: DeviceLike = None, **kwargs: object
    ) -> torch.Tensor:
        if not isinstance(data, torch.Tensor) and hasattr(data, "__cuda_array_interface__"):
            data = _borrowed(data)
        device = _default_device((data,)) if device is None else device
        index = _index_or_host(device)
        result = convert(data, *args, device=device if index is None else "cpu", **kwargs)
        return result if result.is_meta else _moved(result, index)

    return converter


def _borrowed(array: Any) -> torch.Tensor:
    """A tensor on another library's device memory."""
    interface, gpu = array.__cuda_array_interface__, placement.ledger.gpu
    pointer, span = view_of(interface)
    memory = (ctypes.c_char * span.size).from_address(span.start or 1)
    memory.owner = array  # type: ignore[attr-defined]
    shape, dtype, strides = interface["shape"], interface["typestr"], interface.get("strides")
    offset = pointer - span.start
    tensor = torch.from_numpy(np.ndarray(shape, dtype, memoryview(memory), offset, strides))
    allocation = gpu.memory.allocations.at(pointer)
    device = allocation.device if allocation else gpu.current_device
    placement.ledger.place(tensor, Placement(device, is_borrowed=True))
    return tensor


def replace_factories() -> None:
    for name in FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name)))
    torch.as_tensor, torch.asarray = _converter(torch.as_tensor), _converter(torch.asarray)
    torch.fft.fftfreq, torch.fft.rfftfreq = map(_factory, (torch.fft.fftfreq, torch.fft.rfftfreq))
    from_dlpack = torch.from_dlpack

    def through_the_interface(array: object, **options: object) -> torch.Tensor:
        on_device = hasattr(array, "__cuda_array_interface__")
        return torch.as_tensor(array) if on_device else from_dlpack(array, **options)

    torch.from_dlpack = torch.utils.dlpack.from_dlpack = through_the_interface
