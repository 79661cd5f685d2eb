"""The declarations that the planted kernels share, each with its reference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rotadj_harness._kernels.declaration import Input, kernel

EPSILON = 1e-5
ROWS = {"M": 256, "N": 4096}


def family(reference: Callable[..., Tensor], greatest: dict[str, int], **inputs: Any) -> Any:
    """`kernel` for one reference and its inputs, with sizes from 1 to the `greatest`."""
    sizes = {name: (1, size) for name, size in greatest.items()}
    return partial(kernel, reference=reference, inputs=inputs, sizes=sizes)


softmax = family(lambda x: x.softmax(-1), ROWS, x="M N")
row_sum = family(lambda x: x.sum(-1), ROWS, x="M N")
gelu = family(functional.gelu, {"N": 9999}, x="N")
norm = family(lambda x, w: torch.layer_norm(x, w.shape, w, eps=EPSILON), ROWS, x="M N", weight="N")
product = family(torch.matmul, {"M": 64, "K": 1024, "N": 64}, a="M K", b="K N")
_TERMS = {"cells": "K", "index": Input("N", dtype="int64", low=0, high="K"), "values": "N"}
scatter = family(lambda cells, *terms: cells.index_add(0, *terms), {"K": 4096, "N": 64}, **_TERMS)
lookup = family(lambda x, t: x * t[:, None], {"B": 8, "M": 64, "N": 64}, x="B M N", tables="B N")


def softmax_with(x: Tensor, backward: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Softmax with a custom backward pass, which takes the result and the upstream gradient."""

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor) -> Tensor:
            ctx.save_for_backward(y := x.softmax(-1))
            return y

        @staticmethod
        def backward(ctx: torch.autograd.function.FunctionCtx, dy: Tensor) -> Tensor:
            return backward(ctx.saved_tensors[0], dy)

    return Softmax.apply(x)


def softmax_backward(y: Tensor, dy: Tensor) -> Tensor:
    wide, upstream = (each if each.itemsize > 2 else each.float() for each in (y, dy))
    return (wide * (upstream - (wide * upstream).sum(-1, keepdim=True))).to(y.dtype)


def in_sequence(x: Tensor) -> Tensor:
    """The sums of the rows, one term after another, in the dtype of `x`."""
    return torch.from_numpy(x.numpy().cumsum(-1, x.numpy().dtype)[:, -1].copy())


def in_tf32(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & -(2**13)).view(torch.float32)
