"""Right kernels that round in other ways than their references. None may be failed."""

import torch
from torch import Tensor

from rotadj_harness._kernels.planted.families import (
    EPSILON,
    gelu,
    in_sequence,
    in_tf32,
    norm,
    product,
    row_sum,
    scatter,
    softmax,
    softmax_backward,
    softmax_with,
)

LOG2_E = 1.4426950408889634


@softmax(dtypes=("float32", "bfloat16"), accepts=("strides",))
def softmax_in_base_2(x: Tensor) -> Tensor:
    powers = (x.float() * LOG2_E - x.float().amax(-1, keepdim=True) * LOG2_E).exp2()
    return (powers * (1 / in_sequence(powers))[:, None]).to(x.dtype)


@softmax(dtypes=("float16",), gradients=("x",))
def backward_from_a_rounded_result(x: Tensor) -> Tensor:
    return softmax_with(x, softmax_backward)


@row_sum(dtypes=("float32", "float64", "float16"))
def sum_in_sequence(x: Tensor) -> Tensor:
    return in_sequence(x.flip(-1).to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


@norm(dtypes=("float32", "bfloat16"), gradients=("x", "weight"))
def norm_rounded_before_its_weight(x: Tensor, weight: Tensor) -> Tensor:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred * (centred.square().mean(-1, keepdim=True) + EPSILON).rsqrt()).to(
        x.dtype
    ) * weight


@gelu(gradients=("x",))
def gelu_that_cancels(x: Tensor) -> Tensor:
    return x * (1 + torch.erf(x * 0.5**0.5)) / 2


@product(precision="tf32")
def declared_tf32(a: Tensor, b: Tensor) -> Tensor:
    return in_tf32(a) @ in_tf32(b)


@scatter(dtypes=("complex64",))
def scatter_in_any_order(cells: Tensor, index: Tensor, values: Tensor) -> Tensor:
    order = torch.randperm(len(index))
    return cells.index_add(0, index[order], values[order])
