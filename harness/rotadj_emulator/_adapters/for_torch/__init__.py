"""The adapter for torch, of any build.

torch's own kernels are machine code. So a tensor stays a CPU tensor to torch's C++, and only
Python sees it on a CUDA device. The mark is on its storage, which kernels then take as theirs.
"""

import torch

from rotadj_emulator._adapters.for_torch import cuda, eager, operations, placement, tensors
from rotadj_emulator._adapters.importing import when_imported
from rotadj_emulator._device.gpu import VirtualGpu
from rotadj_emulator._driver.exports import Exports


def adapt(gpu: VirtualGpu, exports: Exports) -> None:
    placement.ledger = placement.Ledger(gpu)
    cuda.replace_functions()
    operations.watch()
    tensors.replace_methods()
    tensors.replace_factories()
    eager.replace_compile()
    when_imported("torch.utils.cpp_extension", lambda: _adapt_extensions(exports))


def _adapt_extensions(exports: Exports) -> None:
    from rotadj_emulator._adapters.for_torch import extensions

    extensions.adapt(exports)


def probe() -> object:
    """Take a small gradient on the device, which gives [1, 2] if the adapter fits this version."""
    with torch.enable_grad():
        x = torch.tensor([0.5, 1.0], device="cuda", requires_grad=True)
        (x * x).sum().backward()
    return x.grad.is_cuda and not x.grad.cpu().is_cuda and x.grad.tolist()
