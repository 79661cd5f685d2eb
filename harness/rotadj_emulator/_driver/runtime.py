"""The part of CUDA's runtime that code from nvcc needs: its kernels, launches and symbols.

As such code is loaded it registers its PTX, and the host address that stands for each kernel
and variable. `<<<>>>` pushes a configuration, which the kernel's stub pops and launches with.
"""

import ctypes
import re
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Annotated

from rotadj_emulator import _findings
from rotadj_emulator._device.extents import View
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.kernels import Configuration, Kernel
from rotadj_emulator._device.libraries import Library
from rotadj_emulator._device.memory import Array, Span
from rotadj_emulator._driver import kernels, memory
from rotadj_emulator._driver.exports import LOOKUPS, Int, Ints, Text, Words, export, getter, serve
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status

_FATBIN = struct.Struct("<IHHQ")  # The magic number, the version, and the two parts' sizes.
_FUNCTION_ATTRIBUTES = struct.Struct("3Q6i88x")


class Dim3(ctypes.Structure):
    _fields_ = (("x", ctypes.c_uint), ("y", ctypes.c_uint), ("z", ctypes.c_uint))


Function = Annotated[Kernel, ctypes.c_uint64]
"""A kernel that C names by its stub or by its handle. The runtime takes either."""

rewrite = ContextVar[Callable[[str], str]]("rewrite", default=str)
"""The function through which the PTX passes that this thread registers."""
Symbols = dict[int, tuple[Library, str]]
"""The module and name of each kernel or variable, by the host address that stands for it."""
_kernels: Symbols = {}
_variables: Symbols = {}
_libc = ctypes.CDLL(None)


@export("__cudaRegisterFatBinary")
def register_module(wrapper: Words) -> int:
    *_, header, size = _FATBIN.unpack(ctypes.string_at(wrapper[1], _FATBIN.size))
    if not (ptx := re.search(rb"\.version \d[^\0]*", ctypes.string_at(wrapper[1] + header, size))):
        raise NotEmulatedError("an object file whose kernels are machine code or compressed")
    return gpu.handle_for(Library(rewrite.get()(ptx[0].decode(errors="replace")), gpu.memory))


@export("rotadjRegisterLinked")
def register_linked(callback: int, wrapper: Words) -> None:
    """Give an object of `-rdc` the module that it shares. The wrapper's first word keeps that."""
    wrapper[0] = wrapper[0] or register_module(wrapper)
    ctypes.CFUNCTYPE(None, ctypes.c_uint64)(callback)(wrapper[0])


# A module is ready once it is registered, and stays for the process's life.
serve("__cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaInitModule", [], lambda: None)


@export("__cudaRegisterFunction", symbols=_kernels)
@export("__cudaRegisterVar", symbols=_variables)
def register(library: Library, address: int, _: int, name: Text, symbols: Symbols) -> None:
    symbols[address] = library, name.decode()


@export("__cudaRegisterManagedVar")
def register_managed(library: Library, pointer: Words, _: int, name: Text) -> None:
    """Register a `__managed__` variable, of which every device and the host share one copy."""
    variable = library.variables(0)[name.decode()]
    variable.device, pointer[0] = None, variable.start
    for device in range(1, len(gpu.names)):
        library.variables(device)[name.decode()] = variable
    _variables[variable.start] = library, name.decode()


def _kernel(function: int) -> Kernel:
    if function in _kernels:
        return kernels.kernel_in(*_kernels[function])
    with suppress(CudaError):
        return gpu.resource(function, Kernel)
    raise CudaError(Status.INVALID_DEVICE_FUNCTION)


LOOKUPS[Function] = _kernel
_OCCUPANCY = "cudaOccupancyMaxActiveBlocksPerMultiprocessor"
serve(f"{_OCCUPANCY} {_OCCUPANCY}WithFlags", [Ints, Function, Int, int], kernels.occupancy)
serve("cudaFuncSetAttribute", [Function, Int, Int], kernels.set_attribute)
getter("__cudaGetKernel cudaGetKernel cudaGetFuncBySymbol", [Words, Function], kernels.handle_of)


@export("__cudaPushCallConfiguration")
def push(grid: Dim3, block: Dim3, shared: int, stream: int) -> None:
    gpu.caller.configurations.append((bytes(grid), bytes(block), shared, stream))


@export("__cudaPopCallConfiguration")
def pop(grid: int, block: int, shared: Words, stream: Words) -> None:
    *sides, shared[0], stream[0] = gpu.caller.configurations.pop()
    for place, data in zip((grid, block), sides, strict=True):
        ctypes.memmove(place, data, len(data))


def _views(kernel: Kernel, arguments: Words) -> Iterator[View]:
    """Hold each pointer to the tensors round it whose address C++ has asked for."""
    for n, parameter in enumerate(kernel.offsets):
        for word in (ctypes.c_uint64 * (parameter.size // 8)).from_address(arguments[n]):
            allocation = gpu.memory.allocations.at(word)
            if around := [e for e in allocation.lent if e[0] <= word <= e[1]] if allocation else []:
                start, stop = min(around)[0], max(stop for _, stop in around)
                yield View(word, Span(start, stop - start))


def _launch(kernel: Function, configuration: Configuration, stream: int, arguments: Words) -> None:
    """Launch as the driver does, after the runtime's own checks."""
    if not configuration.is_within_limits:
        raise CudaError(Status.INVALID_CONFIGURATION)
    if (device := gpu.stream(stream).device) != gpu.current_device:
        reason = f"a launch goes to a stream of device {device}, which is not the current device"
        raise _findings.refused(Status.INVALID_HANDLE, reason)
    _libc.fflush(None)  # The host's `printf` and a kernel's have buffers of their own.
    with gpu.passing(_views(kernel, arguments)):
        kernels.launch(kernel, configuration, stream, arguments)
    sys.stdout.flush()


@export("__cudaLaunchKernel cudaLaunchKernel", is_cooperative=False)
@export("cudaLaunchCooperativeKernel", is_cooperative=True)
def launch_by_sides(
    kernel: Function, grid: Dim3, block: Dim3, arguments: Words, shared: int, stream: int,
    is_cooperative: bool,
) -> None:  # fmt: skip
    sides = (grid.x, grid.y, grid.z), (block.x, block.y, block.z)
    configuration = Configuration(*sides, shared, is_cooperative=is_cooperative)
    _launch(kernel, configuration, stream, arguments)


@export("cudaLaunchKernelExC")
def launch_with_attributes(config: int, kernel: Function, arguments: Words) -> None:
    _launch(kernel, *kernels.configuration_at(config), arguments)


@export("cudaFuncGetAttributes")
def get_attributes(record: int, kernel: Function) -> None:
    values = (of(kernel, gpu.card) for of in kernels.ATTRIBUTES.values())
    ctypes.memmove(record, _FUNCTION_ATTRIBUTES.pack(*values), _FUNCTION_ATTRIBUTES.size)


@export("cudaOccupancyAvailableDynamicSMemPerBlock")
def shared_for(size: Words, kernel: Function, blocks: Int) -> None:
    if blocks < 1:
        raise CudaError(Status.INVALID_VALUE)
    reserved = gpu.card.shared_per_multiprocessor - gpu.card.shared_by_request
    share = gpu.card.shared_per_multiprocessor // blocks - reserved - kernel.static_shared
    size[0] = max(min(share, kernel.most_dynamic_shared), 0)


def _variable(symbol: int) -> Array:
    if symbol not in _variables:
        raise CudaError(Status.INVALID_SYMBOL)
    library, name = _variables[symbol]
    return library.variables(gpu.bound_device())[name]


getter("cudaGetSymbolAddress", [Words, int], lambda symbol: _variable(symbol).start)
getter("cudaGetSymbolSize", [Words, int], lambda symbol: _variable(symbol).size)


@export("cudaMemcpyToSymbolAsync", is_inward=True)
@export("cudaMemcpyToSymbol", is_inward=True, handle=None)
@export("cudaMemcpyFromSymbolAsync", is_inward=False)
@export("cudaMemcpyFromSymbol", is_inward=False, handle=None)
def copy_symbol(
    target: int, source: int, size: int, offset: int, kind: Int, handle: int | None, is_inward: bool
) -> None:
    variable = _variable(target if is_inward else source)
    if kind in (memory.ON_HOST, memory.TO_HOST if is_inward else memory.TO_DEVICE):
        raise CudaError(Status.INVALID_MEMCPY_DIRECTION)
    if not variable.holds(start := variable.start + offset, size):
        raise CudaError(Status.INVALID_VALUE)
    memory.copy(*((start, source) if is_inward else (target, start)), size, kind, handle)
