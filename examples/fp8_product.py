"""A product of float8 matrices for an H100, through tensor descriptors.

rotadj check examples/fp8_product.py --quick
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from rotadj_harness import Input, kernel

TILE = 64


@triton.jit
def multiply(a, b, c, depth, TILE: tl.constexpr):
    # A descriptor fills what lies past an edge with zeros, and stores nothing there.
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, depth, TILE):
        total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
    c.store([row, column], total)


def described(matrix):
    """A descriptor needs an address that is a multiple of 16, which a view need not have."""
    aligned = matrix.clone() if matrix.data_ptr() % 16 else matrix
    return TensorDescriptor.from_tensor(aligned, [TILE, TILE])


@kernel(
    reference=lambda a, b: a.double().matmul(b.double().T).float(),
    inputs={"a": Input("M K", dtype="float8_e4m3fn"), "b": Input("N K", dtype="float8_e4m3fn")},
    # Each row must be a multiple of 16 bytes.
    sizes={"M": (1, 200), "N": range(4, 201, 4), "K": range(16, 257, 16)},
    # An H100 keeps fewer bits in these sums than float32 has.
    precision="float16",
    devices=("cuda",),
)
def fp8_product(a, b):
    c = torch.empty(len(a), len(b), dtype=torch.float32, device=a.device)
    grid = triton.cdiv(len(a), TILE), triton.cdiv(len(b), TILE)
    multiply[grid](described(a), described(b), described(c), a.shape[1], TILE)
    return c
