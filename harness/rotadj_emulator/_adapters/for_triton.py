"""The adapter for Triton. It gets a driver in Python, whose launches go straight to the GPU."""

import hashlib
import inspect
import math
import os
import random
import re
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton._C.libtriton import nvidia
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime import _allocation, cache
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import PTXASError

from rotadj_emulator._adapters.for_torch.blanks import view_of
from rotadj_emulator._cache import stamps
from rotadj_emulator._cards import LARGEST_CLUSTER, REGISTERS
from rotadj_emulator._device import assembler
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.kernels import Configuration, Conventions, Kernel
from rotadj_emulator._device.libraries import Library
from rotadj_emulator._device.locking import locked
from rotadj_emulator._driver import tensor_maps
from rotadj_emulator._errors import refusing
from rotadj_emulator._patching import Original, wrap
from rotadj_emulator._ptx.module import Module
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.state import MOST_THREADS

CONVENTIONS = Conventions(keeps_in_step=True, races_in_shared=True)
"""What Triton's kernels count on. Its compiler places the threads, and shared memory is its own."""
GLUON_CONVENTIONS = Conventions(keeps_in_step=True)
"""What Gluon's kernels count on. Their author manages shared memory, and places the waits."""

_ABSENT: Any = object()
_FLOAT_CODES = {"fp16": "e", "fp32": "f", "f32": "f", "fp64": "d"}


def adapt() -> None:
    compiler, driver = backends["nvidia"].compiler, backends["nvidia"].driver
    wrap(sys.modules[ASTSource.__module__], "get_sass", partial(_disassemble, compiler.make_cubin))
    # The PTX stands in for the machine code, under another key in Triton's cache.
    compiler.make_cubin = lambda self, ptx, *_: _checked(_with_true_lines(ptx)).encode()
    compiler.hash = lambda self: f"virtual GPU {self.target.arch}"
    wrap(ASTSource, "hash", _key_with_the_file)
    cache.triton_key = _installed_files
    # Counting the registers takes long, so it waits until someone asks.
    count = locked(lambda self: _loaded(self.function, self.src).registers(gpu.card))
    CompiledKernel.n_regs = property(count, lambda *_: None)

    class Driver(driver):  # type: ignore[misc,valid-type]
        def __init__(self) -> None:
            self.utils, self.launcher_cls = _Utilities, lambda *about: partial(_launch, *about)
            self.get_current_device = torch.cuda.current_device
            self.set_current_device = torch.cuda.set_device
            self.get_device_capability = torch.cuda.get_device_capability
            self.get_current_stream = lambda device: torch._C._cuda_getCurrentRawStream(device)

        def get_current_target(self) -> GPUTarget:
            return GPUTarget("cuda", gpu.card.architecture, WARP)

    triton.runtime.driver.set_active(Driver())
    assembler.also_look_in("triton/backends/nvidia/bin")
    wrap(Autotuner, "_bench", _time_by_lot)
    wrap(Autotuner, "prune_configs", _in_order)
    Autotuner.do_bench = staticmethod(_run_once)
    Autotuner.check_disk_cache = lambda tuner, key, configs, tune: tune()
    nvidia.cublas.CublasLt = _CublasLt


def probe() -> object:
    """Run a small kernel, which gives [1, 2] if the adapter fits this version."""

    @triton.jit
    def count(x):  # type: ignore[no-untyped-def]
        tl.store(x + tl.arange(0, 2), tl.arange(0, 2) + 1)

    count[(1,)](x := torch.empty(2, dtype=torch.int32, device="cuda"))
    return x.tolist()


def _disassemble(make_cubin: Original, get_sass: Original, ptx: bytes) -> str:
    """Give the true machine code to whoever reads `asm["sass"]`."""
    backend = make_backend(triton.runtime.driver.active.get_current_target())
    options = backend.parse_options({})
    return get_sass(make_cubin(backend, ptx.decode(), {}, options, gpu.card.architecture))


def _key_with_the_file(key: Original, source: ASTSource) -> str:
    """Add a kernel's file to Triton's cache key, or a hazard in a copy would name the original."""
    file = os.path.realpath(inspect.getfile(source.fn.fn))
    return hashlib.sha256(os.fsencode(key(source) + file)).hexdigest()


@lru_cache
def _installed_files() -> str:
    """Key Triton's cache by its files' sizes and times. Hashing them would take half a second."""
    root = Path(triton.__file__).parent
    return str(stamps(sorted([*root.rglob("*.py"), *root.glob("_C/*.so")])))


def _with_true_lines(ptx: str) -> str:
    """Resolve links to files, and drop the lines that LLVM counts on within inline assembly."""
    ptx = re.sub(r'(\.file\s+\d+ ")(/[^"]*)', lambda at: at[1] + os.path.realpath(at[2]), ptx)
    inline = r"(?s)// begin inline asm.*?// end inline asm"
    return re.sub(inline, lambda found: re.sub(r"\.loc\s.*", "", found[0]), ptx)


def _checked(ptx: str) -> str:
    """Return the PTX, or raise Triton's error if NVIDIA's assembler refuses it."""
    if found := assembler.complaint(ptx):
        raise PTXASError(f"{found[0]}, at {Module(ptx).quoted(found[1])}")
    return ptx


def _tensor_map(
    address: int, swizzle: int, size: int, element: int,
    box: list[int], shape: list[int], strides: list[int], padding: int,
) -> bytes:  # fmt: skip
    """A tensor map. Triton lists the outermost axis first, and counts strides in elements."""
    layout = shape[::-1], [size * stride for stride in strides[-2::-1]], box[::-1], [1] * len(box)
    return tensor_maps.encoded(element, address, *layout, swizzle, padding)


class _Utilities:
    """The stand-in for the C module by which Triton's driver loads kernels and queries a card."""

    @staticmethod
    @locked
    def load_binary(name: str, ptx: bytes, shared: int, device: int) -> tuple[object, ...]:
        kernel = Kernel(Library(ptx.decode(), gpu.memory, device), name)
        kernel.dynamic_shared_limit, kernel.largest_cluster = shared, LARGEST_CLUSTER
        registers = spills = 0
        return kernel.library, kernel, registers, spills, MOST_THREADS

    @staticmethod
    def get_device_properties(device: int) -> dict[str, int]:
        sizes = {"max_shared_mem": gpu.card.shared_by_request, "max_num_regs": REGISTERS}
        return sizes | {"multiprocessor_count": gpu.card.multiprocessors, "warpSize": WARP}

    unload_module = set_printf_fifo_size = staticmethod(lambda _: None)
    fill_tma_descriptor = fill_tma_descriptor_tiled = _tensor_map
    fill_tma_descriptor_im2col = refusing("a tensor map for im2col")


def _loaded(kernel: Kernel, source: ASTSource) -> Kernel:
    """Give a kernel the conventions of its language, which Triton does not tell the loader."""
    kernel.conventions = GLUON_CONVENTIONS if source.language.name == "GLUON" else CONVENTIONS
    return kernel


@locked
def _launch(
    source: ASTSource, metadata: Any, x: int, y: int, z: int, stream: int, kernel: Kernel,
    *others: object,
) -> None:  # fmt: skip
    """The stand-in for the C launcher that Triton would compile for a kernel."""
    maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
    values = others[4:]  # The first four are Triton's metadata and hooks.
    arguments = list(_flattened(source.signature.values(), values, maps))
    if size := x * y * z * metadata.num_ctas * metadata.global_scratch_size:
        allocate = _allocation._allocator.get()
        arguments.append(("*", allocate(size, metadata.global_scratch_align, stream)))
    parameters = np.zeros(kernel.parameter_bytes, np.uint8)
    for (type, value), (slot, offset) in zip(arguments, kernel.offsets.items(), strict=False):
        parameters.data[offset : offset + slot.size] = _packed(type, value, slot.size)
    grid, block = (x * metadata.num_ctas, y, z), (metadata.num_warps * WARP, 1, 1)
    flags = metadata.launch_cooperative_grid, metadata.launch_pdl
    shape = Configuration(grid, block, metadata.shared, (metadata.num_ctas, 1, 1), *flags)
    if x * y * z and not _tuning.only_loads:  # Triton passes over an empty grid.
        with gpu.passing(view_of(value) for _, value in arguments if isinstance(value, Tensor)):
            gpu.set_device(gpu.current_device)
            gpu.launch(_loaded(kernel, source), shape, parameters, gpu.stream(stream))


def _flattened(types: Iterable, values: Iterable, maps: Iterator) -> Iterator[tuple[str, Any]]:
    """Each run-time argument with its type, after tuples and tensor descriptors are taken apart."""
    # As in Triton's own launcher, the constants after the last argument may be left out.
    for type, value in zip_longest(types, values, fillvalue=_ABSENT):
        if type is _ABSENT or (value is _ABSENT and type != "constexpr"):
            raise TypeError("the launch has another number of arguments than its kernel")
        if isinstance(type, tuple):
            yield from _flattened(type, value, maps)
        elif type.startswith("tensordesc"):
            unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)
            yield from (("", e) for e in make_tensordesc_arg(value, next(maps, None), *unused))
        elif type != "constexpr":
            yield type, value


def _packed(type: str, value: Any, size: int) -> bytes:
    """The bytes of one argument."""
    if isinstance(value, bytes):
        return value
    if type in _FLOAT_CODES:
        return struct.pack(_FLOAT_CODES[type], value)
    if type == "bf16":
        return struct.pack("f", value)[2:]
    if isinstance(value, Tensor) and value.numel() and not (value.is_cuda or value.is_pinned()):
        hint = 'a `@kernel` gets its tensors on the GPU by `devices=("cuda",)`'
        raise ValueError(f"Pointer argument cannot be accessed from Triton (cpu tensor?); {hint}")
    number = value.data_ptr() if hasattr(value, "data_ptr") else int(value or 0)
    return (number % 256**size).to_bytes(size, "little")


class _CublasLt:
    """torch on the CPU, in the place of Triton's wrapper of cuBLAS. B is stored transposed."""

    def __init__(self, workspace: Tensor) -> None:
        self.matmul = lambda a, b, out: self.gemm(a, b, out, out, 1.0, 0.0)

    def gemm(self, a: Tensor, b: Tensor, c: Tensor, out: Tensor, alpha: float, beta: float) -> None:
        out.copy_(torch.addmm(c.float(), a.float(), b.float().T, alpha=alpha, beta=beta))


class _Tuning(threading.local):
    only_loads = False
    """Whether a kernel is compiled and loaded, to see if it fits the card, but is not launched."""
    has_chosen = False


_tuning = _Tuning()


def _run_once(call: Callable[[], None], **_: object) -> list[float]:
    """Run a configuration of the autotuner under the sanitizer, in place of timing it."""
    _tuning.only_loads = gpu.tunes_one
    try:
        if gpu.sanitizes or gpu.tunes_one:
            call()
    finally:
        _tuning.only_loads = False
    return [0.0]


def _in_order(prune: Original, *args: object) -> list[triton.Config]:
    """Order the configurations. If only one is tried, it is the first that compiles and fits."""
    _tuning.has_chosen, configs = False, prune(*args)
    return gpu.by_lot(configs) if gpu.tunes_one else configs


def _time_by_lot(bench: Original, /, *args: Any, config: object, **kwargs: Any) -> list[float]:
    """Draw a time by the sizes, so that the laws see each configuration, and a failure repeats."""
    if gpu.tunes_one and _tuning.has_chosen:
        return [math.inf] * 3
    sizes = [each for each in (*args, *kwargs.values()) if isinstance(each, int)]
    time = bench(*args, config=config, **kwargs)[0]
    _tuning.has_chosen = time < math.inf
    return [time + random.Random(f"{sizes} {config}").random()] * 3
