"""The C functions of the CUDA driver and runtime, served by the virtual GPU."""
