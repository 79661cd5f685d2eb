"""The GPU backends: one launch plan, with kernels in CUDA C++, in Numba and in Triton."""
