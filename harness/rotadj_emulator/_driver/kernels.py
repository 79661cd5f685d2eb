"""Loading modules and launching their kernels."""

import ctypes
import os
import struct
from pathlib import Path

import numpy as np

from rotadj_emulator import _cards
from rotadj_emulator._device.gpu import VirtualGpu
from rotadj_emulator._device.kernels import Configuration, Kernel, Library
from rotadj_emulator._device.memory import bytes_at
from rotadj_emulator._driver.exports import Int, Ints, Text, Unsigned, Words, export
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status

MAX_DYNAMIC_SHARED = 8
"""The number of that attribute of a function."""

_LAUNCH_CONFIG = struct.Struct("7I4xQQI")
_LAUNCH_ATTRIBUTE_BYTES = 72
_UNEMULATED_ATTRIBUTES = {2: "a cooperative launch", 4: "a launch in clusters"}


def _load(gpu: VirtualGpu, image: bytes, device: int | None) -> int:
    if image.startswith((b"\x7fELF", b"\x50\xed\x55\xba")):
        raise NotEmulatedError("a cubin or a fatbin, which is machine code; compile to PTX")
    if b".version" not in image:
        raise CudaError(Status.INVALID_PTX)
    return gpu.handle_for(Library(image.decode(errors="replace"), gpu.memory, device))


def _read(path: bytes) -> bytes:
    try:
        return Path(os.fsdecode(path)).read_bytes().rstrip(b"\0")
    except OSError:
        raise CudaError(Status.FILE_NOT_FOUND) from None


@export("cuModuleLoadData", "cuModuleLoadDataEx")
def load_module(gpu: VirtualGpu, handle: Words, image: Text) -> None:
    handle[0] = _load(gpu, image, gpu.bound_device())


@export("cuModuleLoad")
def load_module_file(gpu: VirtualGpu, handle: Words, path: Text) -> None:
    load_module(gpu, handle, _read(path))


@export("cuLibraryLoadData")
def load_library(gpu: VirtualGpu, handle: Words, image: Text) -> None:
    handle[0] = _load(gpu, image, None)


@export("cuLibraryLoadFromFile")
def load_library_file(gpu: VirtualGpu, handle: Words, path: Text) -> None:
    load_library(gpu, handle, _read(path))


@export("cuModuleUnload", "cuLibraryUnload")
def unload(gpu: VirtualGpu, handle: int) -> None:
    gpu.resource(handle, Library).unload()


@export("cuModuleGetFunction", "cuLibraryGetKernel")
def get_kernel(gpu: VirtualGpu, handle: Words, library: int, name: Text) -> None:
    kernel = gpu.resource(library, Library).kernel(name.decode())
    kernel.conventions = gpu.conventions_of(kernel.name)
    handle[0] = gpu.handle_for(kernel)


@export("cuKernelGetFunction", "cuLibraryGetModule")
def same_handle(gpu: VirtualGpu, result: Words, handle: int) -> None:
    result[0] = handle


@export("cuKernelGetLibrary")
def library_of(gpu: VirtualGpu, library: Words, handle: int) -> None:
    library[0] = gpu.handle_for(gpu.resource(handle, Kernel).library)


@export("cuModuleGetGlobal", "cuLibraryGetGlobal")
def get_variable(gpu: VirtualGpu, start: Words, size: Words, library: int, name: Text) -> None:
    variables = gpu.resource(library, Library).variables(gpu.bound_device())
    if not (variable := variables.get(name.decode())):
        raise CudaError(Status.NOT_FOUND)
    for place, value in ((start, variable.start), (size, variable.size)):
        if place:
            place[0] = value


@export("cuFuncGetAttribute", "cuKernelGetAttribute")
def get_attribute(gpu: VirtualGpu, value: Ints, number: Int, handle: int) -> None:
    kernel, architecture = gpu.resource(handle, Kernel), gpu.card.architecture
    registers = min(max(kernel.program.registers, 1), 255, _cards.REGISTERS // kernel.most_threads)
    known = {0: kernel.most_threads, 1: kernel.static_shared, 3: kernel.program.local_bytes}
    known |= {4: registers, 5: architecture, 6: architecture}
    value[0] = (known | {MAX_DYNAMIC_SHARED: kernel.most_dynamic_shared}).get(number, 0)


@export("cuFuncSetAttribute")
def set_attribute(gpu: VirtualGpu, handle: int, number: Int, value: Int) -> None:
    kernel = gpu.resource(handle, Kernel)
    if number == MAX_DYNAMIC_SHARED:
        if not 0 <= value <= gpu.card.shared_by_request - kernel.static_shared:
            raise CudaError(Status.INVALID_VALUE)
        kernel.dynamic_shared_limit = value


@export("cuKernelSetAttribute")
def set_kernel_attribute(gpu: VirtualGpu, number: Int, value: Int, handle: int) -> None:
    set_attribute(gpu, handle, number, value)


@export(
    "cuOccupancyMaxActiveBlocksPerMultiprocessor",
    "cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
)
def occupancy(gpu: VirtualGpu, blocks: Ints, handle: int, threads: Int, dynamic: int) -> None:
    shared = gpu.resource(handle, Kernel).static_shared + dynamic
    by_threads = _cards.THREADS_PER_MULTIPROCESSOR // max(threads, 64)
    blocks[0] = min(by_threads, gpu.card.shared_per_multiprocessor // max(shared, 1))


@export("cuOccupancyMaxPotentialBlockSize", "cuOccupancyMaxPotentialBlockSizeWithFlags")
def best_block(
    gpu: VirtualGpu, blocks: Ints, threads: Ints, handle: int, _: int, dynamic: int, limit: Int
) -> None:
    threads[0] = min(gpu.resource(handle, Kernel).most_threads, limit or _cards.LONGEST_BLOCK[0])
    occupancy(gpu, blocks, handle, threads[0], dynamic)
    blocks[0] *= gpu.card.multiprocessors


@export("cuLaunchKernel")
def launch(
    gpu: VirtualGpu, handle: int,
    grid_x: Unsigned, grid_y: Unsigned, grid_z: Unsigned, x: Unsigned, y: Unsigned, z: Unsigned,
    dynamic_shared: Unsigned, stream_handle: int, arguments: Words,
) -> None:  # fmt: skip
    kernel, stream = gpu.resource(handle, Kernel), gpu.stream(stream_handle)
    if kernel.offsets and not arguments:
        raise NotEmulatedError("a launch whose arguments are packed into one buffer")
    parameters = np.zeros(kernel.parameter_bytes, np.uint8)
    for n, (parameter, offset) in enumerate(kernel.offsets.items()):
        parameters[offset : offset + parameter.size] = bytes_at(arguments[n], parameter.size)
    configuration = Configuration((grid_x, grid_y, grid_z), (x, y, z), dynamic_shared)
    gpu.launch(kernel, configuration, parameters, stream)


@export("cuLaunchKernelEx")
def launch_with_attributes(gpu: VirtualGpu, config: int, handle: int, arguments: Words) -> None:
    *shape, attributes, count = _LAUNCH_CONFIG.unpack(ctypes.string_at(config, _LAUNCH_CONFIG.size))
    for n in range(count):
        record = ctypes.string_at(attributes + n * _LAUNCH_ATTRIBUTE_BYTES, 12)
        number, value = struct.unpack("i4xi", record)
        if number in _UNEMULATED_ATTRIBUTES and value:
            raise NotEmulatedError(_UNEMULATED_ATTRIBUTES[number])
    launch(gpu, handle, *[*shape, arguments])


@export("cuLaunchCooperativeKernel")
def launch_cooperatively(gpu: VirtualGpu) -> None:
    raise NotEmulatedError(_UNEMULATED_ATTRIBUTES[2])
