"""The `numba-cuda` and `numba-cuda-atomic` backends, on CuPy's arrays or else on torch's."""

from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rotadj._arrays.kinds import CUPY, NEEDS_CUDA, TORCH, kind_of
from rotadj._backends.caching import compile_cached, why_numba_is_off
from rotadj._backends.cuda.launch import Atomic, Call, Cuda, Kernel, Launcher, Triple
from rotadj._model.types import Array
from rotadj._workarounds import import_numba_cuda, without_occupancy_warning

if TYPE_CHECKING:
    from numba.cuda.dispatcher import CUDADispatcher

MOST_REGISTERS = 64
"""The registers of a thread in the commonest kernels, so that a multiprocessor holds 1,024."""


class NumbaCuda(Cuda):
    @cached_property
    def arrays(self) -> str:  # type: ignore[override]
        return TORCH.name if CUPY.why_unavailable() else CUPY.name

    def why_unavailable(self) -> str | None:
        if find_spec("numba_cuda") is None:
            return f"numba-cuda is missing; {NEEDS_CUDA}"
        if not import_numba_cuda().is_available():
            return "Numba finds no CUDA GPU; it needs one, and NVIDIA's driver"
        return why_numba_is_off()

    def launcher(self, kernel: Kernel) -> Launcher:
        return partial(_launch, kernel)


class NumbaCudaAtomic(Atomic, NumbaCuda):
    pass


def _launch(kernel: Kernel, grid: Triple, block: Triple, *arguments: Array | Call | int) -> None:
    """Launch a kernel on the stream of its arrays' library.

    Arrays go as their addresses, since wrapping one for Numba takes longer than a launch.
    """
    cuda, kind = import_numba_cuda(), kind_of(arguments[0])
    device = kind.device(arguments[0])
    _, handle = kind.stream(device).__cuda_stream__()
    with cuda.gpus[int(device.partition(":")[2])]:
        dispatcher, stream = _dispatcher(kernel), cuda.external_stream(handle) if handle else 0
        with without_occupancy_warning():
            configured = dispatcher[grid, block, stream]
        configured(*(a if isinstance(a, int | Call) else kind.address(a) for a in arguments))


def launch_bounds(kernel: Kernel) -> tuple[int, int]:
    """The most threads in a block, and the fewest blocks that a multiprocessor must hold."""
    threads = 32 * kernel.warps or 256
    is_lean = kernel.dtype == "float32" and kernel.method in ("", "nearest", "bilinear")
    return threads, 2**16 // (MOST_REGISTERS * threads) if is_lean else 1


@cache
def _dispatcher(kernel: Kernel) -> "CUDADispatcher":
    from rotadj._backends.cuda.numba_kernels import function_of

    here = Path(__file__).parent
    jit = partial(import_numba_cuda().jit, launch_bounds=launch_bounds(kernel))
    sources = here, here.parents[1] / "_model"
    return compile_cached(function_of(kernel), jit, sources, "_".join(map(str, kernel)))
