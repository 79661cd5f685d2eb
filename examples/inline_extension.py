"""A CUDA C++ extension of torch: rotadj check examples/inline_extension.py"""

import torch
from torch.utils.cpp_extension import load_inline

from rotadj_harness import kernel

SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

template <typename T>
__global__ void swish_kernel(const T* x, T* y, int64_t count) {
    int64_t n = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (n < count) y[n] = x[n] / (1 + exp(-x[n]));
}

torch::Tensor swish(torch::Tensor x) {
    TORCH_CHECK(x.is_cuda(), "x must be on a GPU");
    x = x.contiguous();
    auto y = torch::empty_like(x);
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "swish", [&] {
        swish_kernel<<<(x.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
            x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel());
    });
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return y;
}
"""
extension = load_inline("swish", "torch::Tensor swish(torch::Tensor x);", SOURCE, functions="swish")


@kernel(
    reference=torch.nn.functional.silu,
    inputs={"x": "M N"},
    sizes={"M": (1, 64), "N": (1, 1024)},
    dtypes=("float32", "float64"),
    devices=("cuda",),
)
def swish(x):
    return extension.swish(x)
