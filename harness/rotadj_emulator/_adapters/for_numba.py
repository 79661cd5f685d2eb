"""The adapter for numba-cuda."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from cuda.core import ObjectCode
from numba import cuda
from numba.cuda import codegen, debuginfo, dispatcher, lowering
from numba.cuda.cudadrv import driver
from numba.cuda.cudadrv.devicearray import DeviceNDArray

from rotadj_emulator._device.extents import View
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.kernels import Conventions, Kernel
from rotadj_emulator._errors import NotEmulatedError


def adapt() -> None:
    # Every compile looks `row_stack` up, and NumPy 2.5 has none.
    vars(np).setdefault("row_stack", np.vstack)
    if driver.driver.initialization_error and not cuda.config.DISABLE_CUDA:
        raise NotEmulatedError("a process that imported numba.cuda before the virtual GPU started")
    _compile_with_lines()
    _link_to_ptx()
    _watch_arguments()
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


def _compile_with_lines() -> None:
    """Make Numba compile with source lines.

    Device functions get them too, since their options are those of the dispatcher.
    """
    find_line = lowering.get_func_def_lineno
    # For a lambda Numba would warn of lines that the user did not ask for.
    lowering.get_func_def_lineno = lambda f: find_line(f) or f.__code__.co_firstlineno
    initialise = dispatcher.CUDADispatcher.__init__

    def with_lines(self: dispatcher.CUDADispatcher, *arguments: object, **keywords: object) -> None:
        initialise(self, *arguments, **keywords)
        self.targetoptions["lineinfo"] = not self.targetoptions.get("debug")

    dispatcher.CUDADispatcher.__init__ = with_lines
    # Notes on variables and types come with the lines. Numba fails to write some, such as that of
    # an empty tuple, and NVVM rejects some large kernels for them.
    builder, describe = debuginfo.CUDADIBuilder, debuginfo.CUDADIBuilder._di_subroutine_type
    builder.mark_variable = builder.update_variable = lambda *_, **__: None
    builder._di_subroutine_type = lambda self, line, function, _: describe(self, line, function, {})


def _link_to_ptx() -> None:
    """Make Numba's linker give PTX in the place of machine code. Its cache keeps the two apart."""
    describe = codegen.JITCUDACodegen.magic_tuple

    def get_ptx(library: codegen.CUDACodeLibrary, cc: tuple[int, int] | None = None) -> ObjectCode:
        cc = library._ensure_cc(cc)
        library.needs_cudadevrt = False
        # Link-time optimisation is left out, since it rejects Numba's source lines.
        linker = driver._Linker(cc=cc, lto=False, lineinfo=True)
        library._link_all(linker, cc)
        if any(unit.code_type != "ptx" for unit in linker._object_codes):
            raise NotEmulatedError("linking a file that is neither CUDA C++ nor PTX")
        ptx = b"\n".join(bytes(unit.code).rstrip(b"\0") for unit in linker._object_codes)
        if library.use_cooperative:
            ptx += Path(__file__).with_name("grid_sync.ptx").read_bytes()
        return ObjectCode.from_cubin(ptx)

    codegen.CUDACodeLibrary.get_cubin = get_ptx
    codegen.JITCUDACodegen.magic_tuple = lambda self: (*describe(self), "virtual GPU")


def _views(arguments: Iterable[object]) -> Iterator[View]:
    """The views among a kernel's arguments.

    Numba's own arrays cannot always give their `__cuda_array_interface__`.
    """
    for each in arguments:
        if isinstance(each, tuple):
            yield from _views(each)
        elif isinstance(each, DeviceNDArray):
            pointer = driver.device_pointer(each) if each.size else 0
            yield View.of(pointer, each.shape, each.strides, each.dtype.itemsize)
        elif given := getattr(each, "__cuda_array_interface__", None):
            itemsize = np.dtype(given["typestr"]).itemsize
            yield View.of(given["data"][0], given["shape"], given.get("strides"), itemsize)


def _watch_arguments() -> None:
    """Tell the GPU the extent of each view in a launch, since the driver sees only pointers."""
    launch = dispatcher._Kernel.launch

    def watched(kernel: dispatcher._Kernel, arguments: Iterable[object], *others: object) -> None:
        with gpu.passing(_views(arguments)):
            launch(kernel, arguments, *others)

    dispatcher._Kernel.launch = watched
