"""Following uninitialised elements through torch's own operators.

An operator that only moves elements is run a second time, on shadows of its data that are 1 where
an element is blank. An elementwise result is blank where an operand is. Any other result counts as
written.
"""

import ctypes
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
import torch

from rotadj_emulator._device.extents import View
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.transfers import Layout

Shadows = list[torch.Tensor] | None
_memchr = ctypes.CDLL(None).memchr
_memchr.restype, _memchr.argtypes = ctypes.c_uint64, [ctypes.c_uint64] * 3


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors of an argument or a result, which may be a list or None."""
    if isinstance(value, torch.Tensor):
        return [value]
    parts = value if isinstance(value, list | tuple) else ()
    return [tensor for each in parts for tensor in tensors_in(each)]


def layout_of(tensor: torch.Tensor) -> Layout:
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return Layout(tensor.data_ptr(), tensor.itemsize, tuple(tensor.shape), strides)


def in_bytes(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the strides of a tensor's bytes, with an element's on a last axis."""
    size = tensor.itemsize
    return (*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1)


def view_of(tensor: torch.Tensor) -> View:
    strides = None if tensor.is_contiguous() else layout_of(tensor).strides
    return View.of(tensor.data_ptr(), tensor.shape, strides, tensor.itemsize)


def _flags(tensor: torch.Tensor, creates: bool = False) -> np.ndarray | None:
    """The flags of a tensor's bytes, laid out as `in_bytes` says. None if all are written."""
    address = tensor.data_ptr()
    if not (tensor.numel() and (array := gpu.memory.arrays.at(address))):
        return None
    if array.written is None and creates and array.device is not None:
        array.written = np.ones(array.size, np.uint8)
    if array.written is None or not array.holds(address, view_of(tensor).span.size):
        return None
    if not (creates or _memchr(array.written.ctypes.data, 0, array.size)):
        array.written = None
        return None
    shape, strides = in_bytes(tensor)
    return np.ndarray(shape, np.uint8, array.written, address - array.start, strides)


def _has_blanks(tensor: torch.Tensor) -> bool:
    return (flags := _flags(tensor)) is not None and not flags.all()


def _shadow(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_shadow, value))
    if (flags := _flags(value)) is None:
        return torch.zeros(value.shape, dtype=torch.float32)
    is_blank = reduce(np.logical_or, (flags[..., n] == 0 for n in range(value.itemsize)))
    return torch.from_numpy(np.array(is_blank, np.float32, order="C"))


def of_moved(run: Callable, given: dict, data: list[str], sources: list[str]) -> Shadows:
    """The shadows of a mover's results, or None if its `sources` have no blank."""
    if not any(_has_blanks(each) for name in sources for each in tensors_in(given[name])):
        return None
    neutral = {name: value for name, value in (("value", 0), ("alpha", 1)) if name in given}
    return tensors_in(run(**given | neutral | {name: _shadow(given[name]) for name in data}))


def of_elementwise(operands: Iterable[torch.Tensor]) -> Shadows:
    """The shadow of an elementwise result, before broadcasting, or None if it has no blank."""
    shadows = [_shadow(each) for each in operands if _has_blanks(each)]
    return [reduce(torch.add, shadows)] if shadows else None


def mark(tensor: torch.Tensor, shadow: torch.Tensor | None) -> None:
    """Mark a tensor's own elements as written, but for those that the shadow has as blank."""
    if shadow is not None and shadow.any():
        if (flags := _flags(tensor, creates=True)) is not None:
            flags[...] = (shadow == 0).numpy()[..., None]
    elif tensor.is_contiguous():
        gpu.memory.mark_written(tensor.data_ptr(), tensor.nbytes)
    elif (flags := _flags(tensor)) is not None:
        flags[...] = 1
