"""Sums over sequences of any lengths, added in place: rotadj check examples/segment_sums.py"""

import numpy as np
import torch
import triton
import triton.language as tl

from rotadj_harness import Input, kernel


@triton.jit
def add_segments(x, ends, total, width: tl.constexpr, mean: tl.constexpr):
    segment, lanes = tl.program_id(0), tl.arange(0, width)
    start, stop = tl.load(ends + segment), tl.load(ends + segment + 1)
    own = tl.zeros([width], tl.float32)
    for row in range(start, stop):
        own += tl.load(x + row * width + lanes)
    if mean:
        own /= tl.maximum(stop - start, 1)
    places = total + segment * width + lanes
    tl.store(places, tl.load(places) + own)


def offsets(rng, T, B, D):
    """They are sorted, and some sequences are empty."""
    return np.concatenate([[0], np.sort(rng.integers(0, T + 1, B - 1)), [T]])


def reference(x, ends, total, *, mean):
    lengths = ends.diff()
    sums = torch.zeros_like(total).index_add_(0, torch.repeat_interleave(lengths), x)
    total += sums / lengths.clamp(min=1)[:, None] if mean else sums


@kernel(
    reference=reference,
    inputs={"x": "T 2*D", "ends": Input("B+1", make=offsets), "total": "B 2*D"},
    sizes={"T": (1, 1024), "B": range(2, 33, 2), "D": {16, 32}},
    options={"mean": (False, True)},
    mutates=("total",),
    devices=("cuda",),
)
def segment_sums(x, ends, total, *, mean):
    add_segments[(len(total),)](x, ends, total, x.shape[1], mean, num_warps=1)
