"""The adapter for CuPy, built for CUDA 13."""

import ctypes
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cupy
from cupy._core import _accelerator
from cupy.cuda import compiler
from cupy_backends.cuda import libs
from cupy_backends.cuda.api import runtime
from cupyx.jit._interface import _JitRawKernel

from rotadj_emulator._adapters.stand_ins import blas, fft, linalg, randoms, sorting
from rotadj_emulator._adapters.stand_ins.host import view_of
from rotadj_emulator._device import threads
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.kernels import Conventions, Kernel
from rotadj_emulator._device.locking import LOCK
from rotadj_emulator._driver import elf, exports
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._patching import Original, wrap
from rotadj_emulator._ptx.module import with_source

SOURCE_NAME = "CUDA source"
"""What a hazard calls the text that was given to `RawKernel` or `RawModule`."""

_TYPE_FLAGS_OFFSET, _IMMUTABLE = 168, 1 << 8  # In CPython's PyTypeObject.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def adapt() -> None:
    _redirect_runtime()
    compiler._use_ptx = True
    wrap(compiler, "_compile_with_cache_cuda", _with_lines)
    wrap(compiler._NVRTCProgram, "compile", _with_text)
    wrap(compiler, "compile_using_nvcc", _to_ptx)
    _watch_arguments()
    _excuse_own_kernels()
    threads.on_every_thread(_Pools)
    # CUB's reductions are machine code. Without them, CuPy compiles its own.
    for setter in ("set_routine_accelerators", "set_reduction_accelerators"):
        getattr(_accelerator, setter)([])
        for module in (_accelerator, cupy._core):
            setattr(module, setter, _refuse_accelerators)
    # CuPy would look for cuBLAS and its like on disk before the import that refuses them.
    libs._submodules, libs._submodules_runtime_link = (), (*libs._submodules, "nvrtc", "nvtx")
    for library in (blas, fft, linalg, randoms, sorting):
        library.stand_in()


def _refuse_accelerators(names: Sequence[object]) -> None:
    if names:
        raise NotEmulatedError("CuPy's accelerators, such as CUB, whose kernels are machine code")


def probe() -> object:
    """Run a small kernel, which gives [1, 2] if the adapter fits this version."""
    source = 'extern "C" __global__ void probe(int* x) { x[threadIdx.x] = threadIdx.x + 1; }'
    cupy.RawKernel(source, "probe")((1,), (2,), (x := cupy.empty(2, "int32"),))
    return x.tolist()


def _excuse_own_kernels() -> None:
    """Exempt CuPy's own kernels, some of which race or read blank shared memory by design."""
    given: list[str] = []  # A user's kernel may be named like them, so what users give is noted.

    def note(*values: object) -> None:
        if not sys._getframe(2).f_globals.get("__name__", "").startswith(("cupy.", "cupyx.")):
            given.extend(each for each in values if isinstance(each, str) and "cupy" in each)

    def noting(base: type) -> type:
        """A stand-in for a class of kernels, which notes the strings that it is called with."""

        class Kind(type):
            def __instancecheck__(cls, value: object) -> bool:
                return isinstance(value, base) if cls is own else super().__instancecheck__(value)

            def __call__(cls, *args: object, **kwargs: object) -> object:
                note(*args, *kwargs.values())
                return base(*args, **kwargs) if cls is own else super().__call__(*args, **kwargs)

        own = Kind(base.__name__, (base,), {"__doc__": base.__doc__, "__module__": "cupy"})
        return own

    def conventions_of(kernel: Kernel) -> Conventions | None:
        stem = kernel.name.partition("__")[0]  # CuPy appends the types to a name.
        is_own = stem.startswith(("cupy_", "cupyx_")) and not any(stem in text for text in given)
        return Conventions(races_in_shared=True, is_the_librarys=True) if is_own else None

    def note_function(initialise: Original, kernel: object, function: Any, *rest: object) -> None:
        if not function.__module__.startswith(("cupy.", "cupyx.")):
            given.append(function.__name__)
        initialise(kernel, function, *rest)

    for name in ("RawKernel", "RawModule", "ElementwiseKernel", "ReductionKernel"):
        setattr(cupy, name, noting(getattr(cupy, name)))
    wrap(_JitRawKernel, "__init__", note_function)
    gpu.conventions.append(conventions_of)


def _redirect_runtime() -> None:
    """Make CuPy's copy of NVIDIA's runtime, which needs NVIDIA's driver, jump to ours."""
    for name, address in _runtime_functions().items():
        if name.startswith("cuda") and name[4].isupper():
            elf.overwrite(address, elf.jump_to(exports.address(name)))


def _runtime_functions() -> dict[str, int]:
    """The address of each function in that copy. From 14.3 on, it is the one in cuda-bindings."""
    if tuple(map(int, cupy.__version__.split(".")[:2])) >= (14, 3):
        capsules = sys.modules["cuda.bindings.cyruntime"].__pyx_capi__
        return {name: _pointer_in(each, _name_of(each)) for name, each in capsules.items()}
    offsets = elf.functions_in(Path(runtime.__file__))
    if "cudaMalloc" not in offsets:
        raise NotEmulatedError("this build of CuPy: it needs the symbols that PyPI's wheel has")
    anchor = ctypes.cast(ctypes.CDLL(runtime.__file__).PyInit_runtime, ctypes.c_void_p).value or 0
    return {name: anchor - offsets["PyInit_runtime"] + at for name, at in offsets.items()}


def _with_lines(compile: Original, source: str, options: tuple, *rest: Any, **named: Any) -> Any:
    """Ask for source lines. The options are in the key of CuPy's cache."""
    if not {"-lineinfo", "--generate-line-info"} & set(options):
        options += ("-lineinfo",)
    return compile(source, (*options, "-DROTADJ_VIRTUAL_GPU"), *rest, **named)


def _with_text(compile: Original, program: Any, *rest: Any) -> tuple[bytes, object]:
    """Attach its source to NVRTC's PTX."""
    code, mapping = compile(program, *rest)
    if program.method == "ptx" and program.src:
        ptx = code.decode().rstrip("\0").replace(f'"{program.name}"', f'"{SOURCE_NAME}"')
        code = with_source(ptx, SOURCE_NAME, program.src).encode()
    return code, mapping


def _to_ptx(nvcc: Original, source: str, *rest: Any, code_type: str = "cubin", **named: Any) -> Any:
    """Get PTX with its source for `backend="nvcc"` too, where CuPy asks for machine code."""
    ptx = nvcc(source, *rest, code_type="ptx", **named | {"separate_compilation": False})
    if code_type == "ptx":
        return ptx
    text = re.sub(r'(\.file\s+\d+ )"[^"]*/[0-9a-f]{32,}\.cu"', rf'\1"{SOURCE_NAME}"', ptx.decode())
    return with_source(text, SOURCE_NAME, source).encode()


def _watch_arguments() -> None:
    """Tell the GPU the extent of each view in a launch, since the driver sees only pointers."""
    function, call = cupy.cuda.Function, cupy.cuda.Function.__call__

    def watched(self: object, grid: Any, block: Any, args: Any, *rest: Any, **named: Any) -> object:
        with gpu.passing(view_of(each) for each in args if isinstance(each, cupy.ndarray)):
            return call(self, grid, block, args, *rest, **named)

    flags = ctypes.c_ulong.from_address(id(function) + _TYPE_FLAGS_OFFSET)
    if flags.value != function.__flags__:
        raise NotEmulatedError(f"CuPy on this Python, {sys.version}")
    flags.value &= ~_IMMUTABLE
    function.__call__ = watched
    flags.value |= _IMMUTABLE


class _Pools(cupy.cuda.MemoryHook):
    """A hook that tells the sanitizer of each array's own extent within a memory pool's block."""

    name = "rotadj's virtual GPU"

    def malloc_postprocess(self, *, mem_ptr: int, size: int, **_: object) -> None:
        with LOCK:
            if mem_ptr:
                gpu.memory.declare_array(mem_ptr, size)
                gpu.memory.poison(mem_ptr, size)

    def free_preprocess(self, *, mem_ptr: int, **_: object) -> None:
        with LOCK:
            gpu.memory.arrays.remove(mem_ptr)

    alloc_postprocess = free_preprocess  # A new block is no array itself.
