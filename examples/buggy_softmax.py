"""A softmax with a common fault: rotadj check examples/buggy_softmax.py --quick"""

import torch
import triton
import triton.language as tl

from rotadj_harness import kernel


@triton.jit
def softmax_rows(x, out, width, block: tl.constexpr):
    columns = tl.arange(0, block)
    places, live = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + places, live, other=0.0)
    powers = tl.exp(row - tl.max(row))
    tl.store(out + places, powers / tl.sum(powers), live)


@kernel(
    reference=lambda x: torch.softmax(x, -1),
    inputs={"x": "M N"},
    sizes={"M": (1, 256), "N": (1, 1024)},
    devices=("cuda",),
)
def softmax(x):
    out = torch.empty_like(x)
    softmax_rows[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out
