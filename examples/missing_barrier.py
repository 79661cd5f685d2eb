"""A CUDA kernel that lacks a `__syncthreads()`. Run it with `rotadj emulate`."""

import cupy

SOURCE = """extern "C" __global__ void reverse(float* x) {
    __shared__ float tile[64];
    const int t = threadIdx.x;
    tile[t] = x[t];
    x[t] = tile[63 - t];
}"""

cupy.RawKernel(SOURCE, "reverse")((1,), (64,), (cupy.arange(64, dtype="float32"),))
