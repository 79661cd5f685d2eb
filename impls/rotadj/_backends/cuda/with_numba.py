"""The `numba-cuda` and `numba-cuda-atomic` backends, on CuPy's arrays or else on torch's."""

from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rotadj._arrays.kinds import CUPY, NEEDS_CUDA, TORCH, kind_of
from rotadj._backends.caching import compile_cached, why_numba_is_off
from rotadj._backends.cuda.launch import Argument, Atomic, Cuda, Kernel, Triple
from rotadj._workarounds import import_numba_cuda, without_occupancy_warning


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

    def launch(self, kernel: Kernel, grid: Triple, block: Triple, *arguments: Argument) -> None:
        cuda, kind = import_numba_cuda(), kind_of(arguments[0])
        device = kind.device(arguments[0])
        _, handle = kind.stream(device).__cuda_stream__()
        with cuda.gpus[int(device.partition(":")[2])]:
            # Without sync=False, Numba would wait for the stream that each array names.
            views = [
                value if np.isscalar(value) else cuda.as_cuda_array(value, sync=False)
                for value in arguments
            ]
            dispatcher, stream = _dispatcher(kernel), cuda.external_stream(handle) if handle else 0
            with without_occupancy_warning():
                configured = dispatcher[grid, block, stream]
            configured(*views)


class NumbaCudaAtomic(Atomic, NumbaCuda):
    pass


@cache
def _dispatcher(kernel: Kernel) -> Any:
    from rotadj._backends.cuda.numba_kernels import function_of

    backends = Path(__file__).parents[1]
    sources = backends / "cuda", backends / "frames.py", backends.parent / "_model"
    return compile_cached(function_of(kernel), import_numba_cuda().jit, sources, "_".join(kernel))
