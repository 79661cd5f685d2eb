"""A complex scatter-add in CUDA C++: rotadj check examples/scatter_add.py"""

import cupy
import numpy as np

from rotadj_harness import Input, kernel

SOURCE = r"""
extern "C" __global__ void add(float2* cells, const long long* index, const float2* values,
                               long long count) {
    const long long stride = (long long)gridDim.x * blockDim.x;
    for (long long n = blockIdx.x * blockDim.x + threadIdx.x; n < count; n += stride) {
        atomicAdd(&cells[index[n]].x, values[n].x);
        atomicAdd(&cells[index[n]].y, values[n].y);
    }
}
"""
add = cupy.RawKernel(SOURCE, "add")


def add_at(cells, index, values):
    np.add.at(cells, index, values)  # A reference gets copies, so it may change them.
    return cells


@kernel(
    reference=add_at,
    inputs={"cells": "K", "index": Input("N", dtype="int64", low=0, high="K"), "values": "N"},
    sizes={"K": (1, 4096), "N": (1, 100_000)},
    dtypes=("complex64",),
    arrays="cupy",
    parameters={"threads": (64, 256)},
)
def scatter_add(cells, index, values, *, threads):
    out, blocks = cells.copy(), min(-(-len(index) // threads), 1024)
    add((blocks,), (threads,), (out, index, values, cupy.int64(len(index))))
    return out
