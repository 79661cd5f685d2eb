"""An RMS norm and its backward pass in Triton: rotadj check examples/rms_norm.py"""

import torch
import triton
import triton.language as tl

from rotadj_harness import kernel

EPSILON = 1e-5


@triton.jit
def normalised(x, width, epsilon, block: tl.constexpr):
    columns = tl.arange(0, block)
    places, live = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    row = tl.load(x + places, live, other=0)
    gain = tl.rsqrt(tl.sum(row * row) / width + epsilon)
    return row * gain, gain, columns, places, live


@triton.jit
def forward_rows(x, weight, out, width, epsilon, block: tl.constexpr):
    unit, _, columns, places, live = normalised(x, width, epsilon, block)
    tl.store(out + places, unit * tl.load(weight + columns, live), live)


@triton.jit
def backward_rows(x, weight, dy, dx, dweight, width, epsilon, block: tl.constexpr):
    unit, gain, columns, places, live = normalised(x, width, epsilon, block)
    upstream = tl.load(dy + places, live, other=0)
    weighted = upstream * tl.load(weight + columns, live, other=0)
    tl.store(dx + places, gain * (weighted - unit * tl.sum(weighted * unit) / width), live)
    tl.atomic_add(dweight + columns, upstream * unit, live)


def launch(rows, x, *arrays):
    block = max(triton.next_power_of_2(x.shape[1]), 128)
    rows[(len(x),)](x, *arrays, x.shape[1], EPSILON, block)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        launch(forward_rows, x, weight, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dx, dweight = torch.empty_like(x), torch.zeros_like(weight)
        launch(backward_rows, x, weight, dy.contiguous(), dx, dweight)
        return dx, dweight


@kernel(
    reference=lambda x, weight: torch.rms_norm(x, weight.shape, weight, EPSILON),
    inputs={"x": "M N", "weight": "N"},
    sizes={"M": (1, 1024), "N": (1, 2048)},
    devices=("cuda",),
    gradients=("x", "weight"),
)
def rms_norm(x, weight):
    return RmsNorm.apply(x, weight)
