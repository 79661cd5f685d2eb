"""The CUDA kernels of torch's own operators. Each runs the CPU's kernel on the same memory.

They are registered like any others, so autograd, autocast, Dynamo and a user's overrides are
torch's own code above them, and so are the operators that are made of other operators.
"""

import re
import warnings
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from rotadj_emulator._adapters.for_torch import backend, differences, storages
from rotadj_emulator._adapters.for_torch.blanks import tensors_in
from rotadj_emulator._adapters.for_torch.calls import Call, Function, Schema
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.locking import locked
from rotadj_emulator._device.streams import Event, Stream
from rotadj_emulator._errors import Status

_OF_ATEN = re.compile("aten::")
_STRUCTURAL = re.compile(
    r"_nnz|(sparse|dense)_dim|_dim[IV]|is_coalesced|_coalesced_|_sparse_coo_tensor_with_dims\w*"
    r"|empty(_like)?|_to_copy|copy_(sparse_to_sparse_)?|clone|\w*resize\w*|is_pinned|_pin_memory"
    r"|_nested_tensor_(size|strides|storage_offsets)|is_same_size"
)
"""The operators whose CPU kernel only handles a sparse or nested tensor's parts, on any device."""

_library = torch._C._dispatch_library("IMPL", "aten", "")


def register() -> None:
    """Give a CUDA kernel to each operator of ATen that has one on a card, or else has none."""
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    names = {*_registered("CPU"), *_registered("CUDA"), *differences.COMPOSITES}
    names |= {n for n in torch._C._dispatch_get_all_op_names() if not has_kernel(n, "CUDA")}
    with warnings.catch_warnings(action="ignore"):  # The CUDA build's own kernels are overridden.
        for name in filter(_OF_ATEN.match, names):
            _library.impl(name, "CUDA", partial(_kernel, name), False)
        for name, function in differences.DIFFERENTIABLE.items():
            _library.impl(name, "AutogradCUDA", function, False)
        for layout in ("Sparse", "SparseCsr", "NestedTensor"):
            for name in filter(_OF_ATEN.match, _registered(f"{layout}CPU")):
                kernel = partial(_kernel_of_a_layout, name, layout)
                _library.impl(name, f"{layout}CUDA", kernel, False)


@cache
def _registered(key: str) -> frozenset[str]:
    return frozenset(torch._C._dispatch_get_registrations_for_dispatch_key(key))


@locked
def _kernel(name: str, /, *args: object, **kwargs: object) -> object:
    with torch._C.DisableTorchFunction():
        return _operator(name)(*args, **kwargs)


@locked
def _kernel_of_a_layout(name: str, layout: str, /, *args: Any, **kwargs: Any) -> object:
    """The kernel for a sparse or nested tensor. Its parts go to the host and back."""
    arguments = (operator := _named(name))._schema.arguments
    with torch._C.DisableTorchFunction():
        if operator.is_view or _STRUCTURAL.fullmatch(operator._opname):
            return differences.kernel_for(operator, f"{layout}CPU")(*args, **kwargs)
        given = dict(zip((each.name for each in arguments), args, strict=False), **kwargs)
        device = next(each.device for each in tensors_in(list(given.values())) if each.is_cuda)
        host = tree_map_only(torch.Tensor, lambda each: each.to("cpu"), given)
        result = operator(**host)
        for name in (e.name for e in arguments if e.alias_info and e.alias_info.is_write):
            if given[name].shape != host[name].shape:
                given[name].resize_as_(host[name].to(device))
            return given[name].copy_(host[name].to(device))
        return tree_map_only(torch.Tensor, lambda each: each.to(device), result)


def _named(name: str) -> OpOverload:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@cache
def _operator(name: str) -> Function:
    packet = (operator := _named(name))._opname
    if own := storages.KERNELS.get(packet):
        return partial(own, operator)
    if operator.is_view or packet == "is_set_to":
        return differences.kernel_for(operator)
    if function := differences.on_the_host(operator, name in _registered("CPU")):
        return partial(_copy if packet == "copy_" else _compute, Schema(operator), function)
    return differences.of_other_operators(operator)


def _compute(schema: Schema, function: Function, /, *args: object, **kwargs: object) -> object:
    given: dict[str, Any] = dict(zip(schema.names, args, strict=False), **kwargs)
    call = Call(schema, function, given)
    # The host waits to learn a value or a shape, such as how many elements a mask selects.
    waits = schema.synchronises and given.get("output_size") is None
    if schema.moved and "indices" in given:
        waits = any(each.dtype == torch.bool for each in tensors_in(given["indices"]))
        waits &= not ("values" in given and given["values"].is_cpu)  # That is a masked fill.
    return _queue(call, backend.stream_on(call.device()), waits)


def _copy(
    schema: Schema, function: Function, target: Any, source: Any, non_blocking: bool = False
) -> object:
    """`copy_`. One between two devices waits for, and holds up, the stream of each."""
    call = Call(schema, function, {"self": target, "src": source})
    ends = [each for each in (source, target) if getattr(each, "is_cuda", False)]
    first, last = backend.stream_on(ends[0].get_device()), backend.stream_on(ends[-1].get_device())
    if first is not last:
        _wait(first, last)
        _queue(call, first, waits=False)
        _wait(last, first)
        return target
    if len(ends) == 2 or not target.numel():
        return _queue(call, first, waits=False)
    host = source if target.is_cuda else target
    is_pinned = isinstance(host, torch.Tensor) and gpu.memory.kind_at(host.data_ptr())
    # CUDA is done with ordinary memory when the call returns, which a graph cannot promise.
    may_go_on = is_pinned or (target.is_cuda and not first.capture)
    return _queue(call, first, waits=not (non_blocking and may_go_on))


def _queue(call: Call, stream: Stream, waits: bool) -> object:
    if stream.capture:
        if waits:
            raise stream.capture.spoilt(Status.STREAM_CAPTURE_UNSUPPORTED)
        call.capture(stream.capture)
    gpu.streams.submit(stream, call.schema.name, call.run)
    if waits:
        gpu.streams.synchronize(stream)
    result, call.result = call.result, None
    return result


def _wait(stream: Stream, other: Stream) -> None:
    gpu.streams.record(event := Event(), other)
    gpu.streams.wait(stream, event)
