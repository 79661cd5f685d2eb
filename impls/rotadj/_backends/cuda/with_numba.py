"""The `numba-cuda` and `numba-cuda-atomic` backends, on CuPy's arrays or else on torch's."""

from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rotadj._arrays import CUPY, NEEDS_CUDA, TORCH, kind_of
from rotadj._backends.caching import compile_cached, digest_of
from rotadj._backends.cuda.launch import Atomic, Cuda, Kernel, Triple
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
        return None

    def launch(self, kernel: Kernel, grid: Triple, block: Triple, *arguments: Any) -> None:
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

    label = "_".join([*filter(None, kernel), _digest()])
    return compile_cached(function_of(kernel), label, import_numba_cuda().jit)


@cache
def _digest() -> str:
    here = Path(__file__).parent
    return digest_of(*here.glob("*.py"), here.parent / "frames.py", here.parents[1] / "_methods.py")
