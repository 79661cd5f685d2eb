"""The scheduler and the sanitizer, which kernels call. `_compiler/lowering.py` compiles them."""
