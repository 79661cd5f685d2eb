"""Where torch's CUDA kernels differ from its CPU kernels, or have no counterpart among them."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rotadj_emulator._adapters.for_torch.backend import LIBRARIES
from rotadj_emulator._errors import refusing

COMPOSITES = "aten::copy_", "aten::_convolution", "aten::convolution_backward"
"""The operators that have one kernel for all devices, which itself calls on machine code."""

_HALVES = torch.float16, torch.bfloat16
_PRODUCTS = "mm", "bmm", "addmm", "baddbmm", "addbmm", "addmv", "dot"
_SUMMING = (
    *(*_PRODUCTS, "_convolution", "convolution_backward", "embedding_dense_backward"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "nll_loss_forward"),
)
"""The operators that a card computes in float32, for inputs of 16 bits, and rounds once."""
_FUSED_ATTENTION = "_ZN2at6native22_fused_sdp_choice_stubE"


@cache
def kernel_for(operator: OpOverload, key: str = "CPU") -> Callable[..., Any]:
    """An operator's kernel for one dispatch key, whatever its tensors are."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return partial(operator._handle.redispatch_boxed, keys)


def on_the_host(operator: OpOverload, has_cpu_kernel: bool) -> Callable[..., object] | None:
    """A function of CPU tensors that gives what the operator does on a card, if there is one."""
    name = operator._opname
    if name == "native_dropout":  # The CPU's kernel would draw from the CPU's generator.
        return _dropout
    if name in _PRODUCTS and operator._overloadname.startswith("dtype"):
        plain = "out" if operator._overloadname.endswith("out") else "default"
        return partial(_in_float32, name, kernel_for(getattr(operator.overloadpacket, plain)))
    if not (has_cpu_kernel or operator.name() in COMPOSITES):
        return None
    kernel = kernel_for(operator)
    return partial(_in_float32, name, kernel) if name.removesuffix("_") in _SUMMING else kernel


def of_other_operators(operator: OpOverload) -> Callable[..., object]:
    """A CUDA kernel for an operator that the CPU has none of its own for."""
    if operator._opname in DIFFERENTIABLE:
        return DIFFERENTIABLE[operator._opname]
    if operator._opname in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        return lambda *_: False
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CPU"):
        return kernel_for(operator)  # It calls other operators, whatever the device.
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator, refusing(f"{operator}, whose kernel is machine code"))


def choose_plain_attention() -> None:
    """Leave attention to plain operators. The CUDA build would ask NVIDIA's runtime what fits."""
    library = ctypes.CDLL(str(LIBRARIES / "libtorch_cpu.so"))
    for_cuda = 1  # A `DispatchStub` starts with its function for the CPU.
    (ctypes.c_void_p * 2).in_dll(library, _FUSED_ATTENTION)[for_cuda] = None


def _in_float32(name: str, kernel: Callable[..., Any], /, **given: Any) -> object:
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    inputs = {each.dtype for key, each in tensors.items() if key not in ("out", "grad_input")}
    if name in _PRODUCTS and not any(each.is_floating_point or each.is_complex for each in inputs):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {min(map(str, inputs))}')
    halves = inputs.intersection(_HALVES) | {given.get("input_dtype")}.intersection(_HALVES)
    wanted = given.pop("out_dtype", None)
    is_mixed = len(inputs) > 1 and not (wanted or name.startswith(("native_", "nll", "embedding")))
    if len(halves) != 1 or is_mixed:  # The CPU's kernel refuses a mixture, as a card's does.
        return kernel(**given)
    dtype = wanted or (torch.float32 if given.get("half_to_float") else halves.pop())
    wide = {key: each.float() for key, each in tensors.items() if each.dtype in _HALVES}
    plain = {"half_to_float": False, "input_dtype": torch.float32}
    result = kernel(**given | wide | {key: plain[key] for key in plain if key in given})
    for key in (key for key, value in wide.items() if value is result):  # It is the output.
        if given[key].shape != result.shape:
            given[key].resize_(result.shape)
        return given[key].copy_(result)
    if isinstance(result, Tensor):
        return result.to(dtype)
    if name == "native_layer_norm":  # Its statistics stay in float32.
        return result[0].to(dtype), *result[1:]
    return tuple(None if each is None else each.to(dtype) for each in result)


def _dropout(input: Tensor, p: float, train: bool | None, generator: torch.Generator) -> object:
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return input * mask * (1 / (1 - p) if p < 1 else 0), mask


def _lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cx: Tensor,
    input_bias: Tensor | None = None, hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, cell, leave = gates.chunk(4, 1)
    enter, forget, cell, leave = enter.sigmoid(), forget.sigmoid(), cell.tanh(), leave.sigmoid()
    cy = forget * cx + enter * cell
    return leave * cy.tanh(), cy, torch.cat([enter, forget, cell, leave], 1)


def _gru_cell(
    input_gates: Tensor, hidden_gates: Tensor, hx: Tensor,
    input_bias: Tensor | None = None, hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    own, hidden = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    reset, keep = (own[0] + hidden[0]).sigmoid(), (own[1] + hidden[1]).sigmoid()
    new = (own[2] + reset * hidden[2]).tanh()
    return new + keep * (hx - new), torch.cat([reset, keep, new, hx, hidden[2]], 1)


DIFFERENTIABLE = {"_thnn_fused_lstm_cell": _lstm_cell, "_thnn_fused_gru_cell": _gru_cell}
"""Operators that are written in others, above autograd, which so needs no kernel for a gradient."""
