"""numba-cuda 0.30."""

import re
from typing import Any

from cuda.core import ObjectCode
from numba.cuda import codegen, dispatcher, lowering
from numba.cuda.cudadrv import driver, nvvm

from rotadj.extend import import_numba_cuda
from rotadj_harness._virtual_gpu.driver.exports import Exports
from rotadj_harness._virtual_gpu.errors import NotEmulatedError
from rotadj_harness._virtual_gpu.gpu import VirtualGpu


def adapt(gpu: VirtualGpu, exports: Exports) -> None:
    import_numba_cuda()
    if driver.driver.initialization_error:
        raise NotEmulatedError("a process that imported numba.cuda before the virtual GPU started")
    _compile_with_lines()
    _link_to_ptx()
    _watch_arguments(gpu)


def _compile_with_lines() -> None:
    """Device functions get source lines too, since their options are those of the dispatcher."""
    find_line = lowering.get_func_def_lineno
    # For a lambda it would warn of lines that the user did not ask for.
    lowering.get_func_def_lineno = lambda f: find_line(f) or f.__code__.co_firstlineno
    initialise = dispatcher.CUDADispatcher.__init__

    def with_lines(self: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(self, *arguments, **keywords)
        self.targetoptions["lineinfo"] = not self.targetoptions.get("debug")

    dispatcher.CUDADispatcher.__init__ = with_lines
    # The notes on variables come with the lines, and NVVM rejects some large kernels for them.
    replace = nvvm.llvm_replace
    nvvm.llvm_replace = lambda ir: replace(re.sub(r'(?m)^ *call void @"llvm\.dbg\..*\n', "", ir))


def _link_to_ptx() -> None:
    """Where Numba would link machine code, it gets the PTX. Its cache keeps the two apart."""
    describe = codegen.JITCUDACodegen.magic_tuple

    def get_ptx(library: Any, cc: Any = None) -> Any:
        cc = library._ensure_cc(cc)
        if library.use_cooperative:
            raise NotEmulatedError("a cooperative launch")
        # Link-time optimisation is left out, since it rejects Numba's source lines.
        linker = driver._Linker(cc=cc, lto=False, lineinfo=True)
        library._link_all(linker, cc)
        if any(unit.code_type != "ptx" for unit in linker._object_codes):
            raise NotEmulatedError("linking a file that is neither CUDA C++ nor PTX")
        ptx = b"\n".join(bytes(unit.code).rstrip(b"\0") for unit in linker._object_codes)
        return ObjectCode.from_cubin(ptx)

    codegen.CUDACodeLibrary.get_cubin = get_ptx
    codegen.JITCUDACodegen.magic_tuple = lambda self: (*describe(self), "virtual GPU")


def _watch_arguments(gpu: VirtualGpu) -> None:
    """The driver sees only pointers, so a view's extent must be taken from the call."""
    launch = dispatcher._Kernel.launch

    def watched(kernel: Any, arguments: Any, *others: Any) -> None:
        with gpu.passing(arguments):
            launch(kernel, arguments, *others)

    dispatcher._Kernel.launch = watched
