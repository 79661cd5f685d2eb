"""The native code that kernels call: the scheduler and the sanitizer. Numba compiles it."""
