"""Kernels with planted faults, and right ones, on which the harness tests itself."""
