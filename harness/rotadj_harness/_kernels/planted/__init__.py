"""Kernels with planted faults, and right ones, that are no rotations."""
