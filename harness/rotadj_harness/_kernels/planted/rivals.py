"""What KernelBench's check and `gradcheck` make of a kernel, each used as people use it."""

import torch

from rotadj.extend import KINDS
from rotadj_harness._kernels.kernel import Kernel, KernelCase

TRIALS = 5
SIDE = 4  # A full gradcheck is slow on anything larger.


def allclose(kernel: Kernel) -> bool:
    """Whether KernelBench's check objects to a kernel.

    It runs at the greatest sizes, on values from 0 to 1, to 1e-4 or in half precision 1e-2.
    """
    case = KernelCase(kernel.greatest, kernel.dtypes[0], "positive")
    tolerance = 1e-2 if case.dtype.endswith("16") else 1e-4
    for number in range(TRIALS):
        functions = kernel.function(case, "cpu"), kernel.reference(case, 16)
        got, expected = (function(*_tensors(kernel, case, number)) for function in functions)
        if not torch.allclose(got, expected, tolerance, tolerance):
            return True
    return False


def gradcheck(kernel: Kernel) -> bool | None:
    """Whether torch's `gradcheck` objects, in double precision. None if there is no gradient."""
    if not kernel.gradients:
        return None
    case = KernelCase(dict.fromkeys(kernel.allowed, SIDE), "float64")
    inputs = [each.requires_grad_(each.is_floating_point()) for each in _tensors(kernel, case, 0)]
    return not torch.autograd.gradcheck(kernel.function(case, "cpu"), inputs, raise_exception=False)


def _tensors(kernel: Kernel, case: KernelCase, number: int) -> list[torch.Tensor]:
    return [each.placed(KINDS["torch"]) for each in kernel.draw(case, number)]
