"""Causal attention in Triton: rotadj check examples/causal_attention.py

It also returns the masked scores, whose infinities must be the reference's.
"""

import torch
import triton
import triton.language as tl

from rotadj_harness import kernel

BLOCK = 32


@triton.jit
def attend(q, k, v, out, scores, length, scale, depth: tl.constexpr, block: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, depth)
    query = tl.load(q + row * depth + lanes)
    top, total, mixed = -float("inf"), 0.0, tl.zeros([depth], tl.float32)
    for start in range(0, length, block):
        keys = start + tl.arange(0, block)
        places, seen = keys[:, None] * depth + lanes, keys <= row
        products = tl.load(k + places, seen[:, None], other=0) * query
        score = tl.where(seen, tl.sum(products, 1) * scale, -float("inf"))
        tl.store(scores + row * length + keys, score, keys < length)
        higher = tl.maximum(top, tl.max(score))
        weights, fade = tl.exp(score - higher), tl.exp(top - higher)
        values = tl.load(v + places, seen[:, None], other=0)
        mixed = mixed * fade + tl.sum(weights[:, None] * values, 0)
        top, total = higher, total * fade + tl.sum(weights)
    tl.store(out + row * depth + lanes, mixed / total)


def reference(q, k, v):
    future = torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
    scores = (q @ k.T * q.shape[1] ** -0.5).masked_fill(future, -torch.inf)
    return scores.softmax(-1) @ v, scores


@kernel(
    reference=reference,
    inputs={"q": "N D", "k": "N D", "v": "N D"},
    sizes={"N": (1, 70), "D": {16, 32}},
    devices=("cuda",),
)
def causal_attention(q, k, v):
    (length, depth), out = q.shape, torch.empty_like(q)
    scores = q.new_empty(length, length)
    # A fused product would keep the top score from cancelling itself exactly.
    options = {"num_warps": 1, "enable_fp_fusion": False}
    attend[(length,)](q, k, v, out, scores, length, depth**-0.5, depth, BLOCK, **options)
    return out, scores
