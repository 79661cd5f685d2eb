"""Right kernels that round in other ways than their references. None may be failed."""

import torch
from torch import Tensor

from rotadj_harness._kernels.planted import families
from rotadj_harness._kernels.planted.families import EPSILON, in_sequence, in_tf32

LOG2_E = 1.4426950408889634


@families.softmax(dtypes=("float32", "bfloat16"), accepts=("strides",))
def softmax_in_base_2(x: Tensor) -> Tensor:
    powers = (x.float() * LOG2_E - x.float().amax(-1, keepdim=True) * LOG2_E).exp2()
    return (powers * (1 / in_sequence(powers))[:, None]).to(x.dtype)


@families.softmax(dtypes=("float16",), gradients=("x",))
def backward_from_a_rounded_result(x: Tensor) -> Tensor:
    return families.softmax_with(x, families.softmax_backward)


@families.row_sum(dtypes=("float32", "float64", "float16"))
def sum_in_sequence(x: Tensor) -> Tensor:
    return in_sequence(x.flip(-1).to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)


@families.norm(dtypes=("float32", "bfloat16"), gradients=("x", "weight"))
def norm_rounded_before_its_weight(x: Tensor, weight: Tensor) -> Tensor:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    normed = centred * (centred.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
    return normed.to(x.dtype) * weight


@families.gelu(gradients=("x",))
def gelu_that_cancels(x: Tensor) -> Tensor:
    return x * (1 + torch.erf(x * 0.5**0.5)) / 2


@families.product(precision="tf32")
def declared_tf32(a: Tensor, b: Tensor) -> Tensor:
    return in_tf32(a) @ in_tf32(b)


@families.scatter(dtypes=("complex64",))
def scatter_in_any_order(cells: Tensor, index: Tensor, values: Tensor) -> Tensor:
    order = torch.randperm(len(index))
    return cells.index_add(0, index[order], values[order])
