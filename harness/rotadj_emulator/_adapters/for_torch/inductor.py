"""Inductor, whose Triton kernels go the way of any others, and are tuned without timing."""

from collections.abc import Callable
from typing import Any

import torch

from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._patching import Original, when_imported, wrap


def adapt() -> None:
    """Adapt each part as it is imported, which takes seconds that most programs need not spend."""
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    when_imported("torch._inductor.config", _configure)
    when_imported("torch._inductor.runtime.benchmarking", _run_in_place_of_timing)
    when_imported("torch._inductor.runtime.triton_heuristics", _narrow_the_choice)


def _configure(config: Any) -> None:
    config.use_static_cuda_launcher = False  # It would pass by Triton's launcher, which is ours.
    config.compile_threads = 1  # Each worker would first have to import torch.
    config.triton.cudagraph_trees = False  # They are built on the caching allocator's checkpoints.


def _run_in_place_of_timing(benchmarking: Any) -> None:
    def once(_: object, call: Callable[[], object], *__: object, **___: object) -> float:
        if gpu.sanitizes:
            call()
        return 1.0

    for kind in type(benchmarking.benchmarker).__mro__[:-1]:
        for name in ("benchmark_gpu", "benchmark_gpu_with_cuda_graph"):
            setattr(kind, name, once)


def _narrow_the_choice(heuristics: Any) -> None:
    def precompile_some(precompile: Original, tuner: Any) -> None:
        if gpu.tunes_one and tuner.configs:
            tuner.configs = gpu.by_lot(tuner.configs)[:1]
        precompile(tuner)

    wrap(heuristics.CachingAutotuner, "_precompile_worker", precompile_some)
