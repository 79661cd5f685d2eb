"""Building CUDA C++ for the virtual GPU, and loading it beside a stand-in for the runtime."""
