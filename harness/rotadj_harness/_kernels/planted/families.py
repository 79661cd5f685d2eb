"""The declarations that the planted kernels share, each with its reference."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from rotadj_harness._kernels.declaration import Input, kernel

EPSILON = 1e-5
ROWS = {"M": (1, 256), "N": (1, 4096)}

softmax = partial(kernel, reference=lambda x: x.softmax(-1), inputs={"x": "M N"}, sizes=ROWS)
row_sum = partial(kernel, reference=lambda x: x.sum(-1), inputs={"x": "M N"}, sizes=ROWS)
gelu = partial(kernel, reference=functional.gelu, inputs={"x": "N"}, sizes={"N": (1, 9999)})
norm = partial(
    kernel,
    reference=lambda x, weight: torch.layer_norm(x, weight.shape, weight, eps=EPSILON),
    inputs={"x": "M N", "weight": "N"},
    sizes=ROWS,
)
product = partial(
    kernel,
    reference=torch.matmul,
    inputs={"a": "M K", "b": "K N"},
    sizes={"M": (1, 64), "K": (1, 1024), "N": (1, 64)},
)
scatter = partial(
    kernel,
    reference=lambda cells, index, values: cells.index_add(0, index, values),
    inputs={"cells": "K", "index": Input("N", dtype="int64", low=0, high="K"), "values": "N"},
    sizes={"K": (1, 4096), "N": (1, 64)},
)
lookup = partial(
    kernel,
    reference=lambda x, tables: x * tables[:, None],
    inputs={"x": "B M N", "tables": "B N"},
    sizes={"B": (1, 8), "M": (1, 64), "N": (1, 64)},
)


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
