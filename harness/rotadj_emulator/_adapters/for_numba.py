"""The adapter for numba-cuda."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from cuda.core import ObjectCode
from numba import cuda
from numba.cuda import codegen, debuginfo, dispatcher, lowering
from numba.cuda.cudadrv import driver, nvrtc
from numba.cuda.cudadrv.devicearray import DeviceNDArray

from rotadj_emulator._cache import cached
from rotadj_emulator._device.extents import View
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.kernels import Conventions, Kernel
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._patching import Original, wrap

_GRID_SYNC = """#include <cooperative_groups.h>
extern "C" __device__ unsigned long long cudaCGGetIntrinsicHandle(cudaCGScope) { return 1; }
extern "C" __device__ cudaError_t cudaCGSynchronize(unsigned long long, unsigned) {
    cooperative_groups::this_grid().sync();
    return cudaSuccess;
}"""
"""What Numba takes from NVIDIA's device runtime, which is machine code."""


def adapt() -> None:
    # Every compile looks `row_stack` up, and NumPy 2.5 has none.
    vars(np).setdefault("row_stack", np.vstack)
    if driver.driver.initialization_error and not cuda.config.DISABLE_CUDA:
        raise NotEmulatedError("a process that imported numba.cuda before the virtual GPU started")
    wrap(dispatcher.CUDADispatcher, "__init__", _with_lines)
    # For a lambda Numba would warn of lines that the user did not ask for.
    wrap(lowering, "get_func_def_lineno", lambda find, f: find(f) or f.__code__.co_firstlineno)
    # Notes on variables and types come with the lines. Numba fails to write some, such as that of
    # an empty tuple, and NVVM rejects some large kernels for them.
    builder = debuginfo.CUDADIBuilder
    builder.mark_variable = builder.update_variable = lambda *_, **__: None
    wrap(builder, "_di_subroutine_type", lambda describe, *given: describe(*given[:-1], {}))
    codegen.CUDACodeLibrary.get_cubin = _link_to_ptx
    # Numba's cache keeps that apart from machine code.
    wrap(codegen.JITCUDACodegen, "magic_tuple", lambda describe, of: (*describe(of), "virtual GPU"))
    wrap(dispatcher._Kernel, "launch", _launch)
    gpu.conventions.append(_conventions_of)


def probe() -> object:
    """Run a small kernel, which gives [1, 2] if the adapter fits this version."""

    def count(x: DeviceNDArray) -> None:
        x[cuda.threadIdx.x] = cuda.threadIdx.x + 1

    with warnings.catch_warnings(action="ignore"):  # Numba would say that the grid is small.
        cuda.jit(count)[1, 2](x := np.zeros(2, "int32"))
    return x.tolist()


def _conventions_of(kernel: Kernel) -> Conventions | None:
    return Conventions(unnamed="_cudapy_") if "_cudapy_" in kernel.library.module.text else None


def _with_lines(initialise: Original, self: Any, *arguments: object, **keywords: object) -> None:
    """Ask for source lines in a dispatcher's options, which its device functions get too."""
    initialise(self, *arguments, **keywords)
    self.targetoptions["lineinfo"] = not self.targetoptions.get("debug")


def _link_to_ptx(library: codegen.CUDACodeLibrary, cc: tuple[int, int] | None = None) -> ObjectCode:
    """Link a kernel, and give its PTX in the place of machine code."""
    cc, library.needs_cudadevrt = library._ensure_cc(cc), False
    # Link-time optimisation is left out, since it rejects Numba's source lines.
    linker = driver._Linker(cc=cc, lto=False, lineinfo=True)
    library._link_all(linker, cc)
    if any(unit.code_type != "ptx" for unit in linker._object_codes):
        raise NotEmulatedError("linking a file that is neither CUDA C++ nor PTX")
    units = [bytes(unit.code) for unit in linker._object_codes]
    if library.use_cooperative:
        key = f"{_GRID_SYNC} {cc} {nvrtc._get_nvrtc_version()}"
        units.append(cached(key, lambda: bytes(nvrtc.compile(_GRID_SYNC, "grid.cu", cc)[0].code)))
    return ObjectCode.from_cubin(b"\n".join(unit.rstrip(b"\0") for unit in units))


def _views(arguments: Iterable[object]) -> Iterator[View]:
    """The views among a kernel's arguments."""
    for each in arguments:
        if isinstance(each, tuple):
            yield from _views(each)
        elif isinstance(each, DeviceNDArray):  # It cannot always give `__cuda_array_interface__`.
            pointer = driver.device_pointer(each) if each.size else 0
            yield View.of(pointer, each.shape, each.strides, each.dtype.itemsize)
        elif given := getattr(each, "__cuda_array_interface__", None):
            itemsize = np.dtype(given["typestr"]).itemsize
            yield View.of(given["data"][0], given["shape"], given.get("strides"), itemsize)


def _launch(launch: Original, kernel: object, arguments: Iterable[object], *rest: object) -> None:
    """Tell the GPU the extent of each view in a launch, since the driver sees only pointers."""
    with gpu.passing(_views(arguments)):
        launch(kernel, arguments, *rest)
