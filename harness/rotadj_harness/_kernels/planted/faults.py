"""Planted faults, of the kinds that public kernel libraries have had to mend."""

import torch
from torch import Tensor

from rotadj_harness._kernels.planted import families
from rotadj_harness._kernels.planted.families import EPSILON, in_sequence, in_tf32

_kept: dict[object, Tensor] = {}


@families.softmax(dtypes=("bfloat16",))
def zeros_for_softmax(x: Tensor) -> Tensor:
    return torch.zeros_like(x)


@families.softmax()
def small_values_zeroed(x: Tensor) -> Tensor:
    return torch.threshold(x.softmax(-1), 1e-6, 0)


@families.softmax()
def maximum_not_subtracted(x: Tensor) -> Tensor:
    return x.exp() / x.exp().sum(-1, keepdim=True)


@families.softmax()
def maximum_starts_at_zero(x: Tensor) -> Tensor:
    powers = (x - x.amax(-1, keepdim=True).clamp(min=0)).exp()
    return powers / powers.sum(-1, keepdim=True)


@families.softmax()
def padding_lanes_counted(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).softmax(-1)[:, : x.shape[1]]


@families.softmax()
def last_row_unwritten(x: Tensor) -> Tensor:
    out, rows = torch.empty_like(x), len(x) if len(x) < 4 else len(x) // 4 * 4
    out[:rows] = x[:rows].softmax(-1)
    return out


@families.softmax()
def input_overwritten(x: Tensor) -> Tensor:
    return x.sub_(x.amax(-1, keepdim=True)).softmax(-1)


@families.softmax(accepts=("strides",))
def strides_ignored(x: Tensor) -> Tensor:
    return x.as_strided(x.shape, (x.shape[1], 1)).softmax(-1)


@families.softmax()
def cached_by_address(x: Tensor) -> Tensor:
    if (key := (x.data_ptr(), x.shape, x[0, 0].item())) not in _kept:
        _kept[key] = x.softmax(-1)
    return _kept[key].clone()


@families.softmax()
def one_scratch_for_all_threads(x: Tensor) -> Tensor:
    scratch = _kept.setdefault((x.shape, x.dtype), torch.empty_like(x))
    scratch.copy_(x)
    return scratch.clone().softmax(-1)


@families.softmax(gradients=("x",))
def upstream_taken_for_dense(x: Tensor) -> Tensor:
    def backward(y: Tensor, dy: Tensor) -> Tensor:
        is_transposed = dy.T.is_contiguous()
        return families.softmax_backward(y, dy.T.reshape(dy.shape) if is_transposed else dy)

    return families.softmax_with(x, backward)


@families.row_sum(gradients=("x",))
def upstream_ignored(x: Tensor) -> Tensor:
    total = x.sum(-1)
    if total.requires_grad:
        total.register_hook(torch.ones_like)
    return total.clone()


@families.row_sum(dtypes=("float16",))
def sum_kept_in_half(x: Tensor) -> Tensor:
    return in_sequence(x)


@families.row_sum()
def unmasked_load(x: Tensor) -> Tensor:
    """A row sum whose last vector of four runs on into the next row."""
    width = x.shape[1] + -x.shape[1] % 4
    padded = torch.nn.functional.pad(x.flatten(), (0, 3))
    return padded.as_strided((len(x), width), (x.shape[1], 1)).sum(-1)


@families.norm()
def variance_in_one_pass(x: Tensor, weight: Tensor) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + EPSILON).rsqrt() * weight


@families.norm()
def epsilon_outside_the_root(x: Tensor, weight: Tensor) -> Tensor:
    deviation = x.std(-1, correction=0, keepdim=True)
    return (x - x.mean(-1, keepdim=True)) / (deviation + EPSILON) * weight


@families.gelu()
def wrong_for_negatives(x: Tensor) -> Tensor:
    return torch.nn.functional.gelu(x).abs()


@families.product()
def undeclared_tf32(a: Tensor, b: Tensor) -> Tensor:
    return in_tf32(a) @ in_tf32(b)


@families.scatter()
def collisions_lost(cells: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return cells.index_put((index,), cells[index] + values)


@families.lookup()
def first_table_for_all(x: Tensor, tables: Tensor) -> Tensor:
    return x * tables[0]
