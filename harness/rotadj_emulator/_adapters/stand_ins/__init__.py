"""NumPy in the place of the libraries that CuPy calls, whose kernels are machine code."""
