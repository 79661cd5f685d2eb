"""torch 2.11 to 2.13, of any build.

torch's own kernels are machine code. So a tensor stays a CPU tensor to torch's C++, and only
Python sees it on a CUDA device. The mark is on its storage, which kernels then take as theirs.
"""

from rotadj_harness._virtual_gpu.adapters.for_torch import cuda, operations, placement, tensors
from rotadj_harness._virtual_gpu.driver.exports import Exports
from rotadj_harness._virtual_gpu.gpu import VirtualGpu


def adapt(gpu: VirtualGpu, exports: Exports) -> None:
    placement.ledger = placement.Ledger(gpu)
    cuda.replace_functions()
    operations.watch()
    tensors.replace_methods()
    tensors.replace_factories()
