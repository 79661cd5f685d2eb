"""Loading modules and launching their kernels."""

import ctypes
import os
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from rotadj_emulator import _cards
from rotadj_emulator._cards import Card
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.kernels import Configuration, Kernel
from rotadj_emulator._device.libraries import Library
from rotadj_emulator._driver import exports
from rotadj_emulator._driver.exports import Int, Ints, Text, Unsigned, Words, export, getter, serve
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status
from rotadj_emulator._runtime.records import start_of

COOPERATIVE, CLUSTER, OVERLAPS = 2, 4, 6
"""The numbers of some attributes of a launch, in `CUlaunchAttributeID`."""

_LAUNCH_CONFIG = struct.Struct("7I4xQQI")
_LAUNCH_ATTRIBUTE = struct.Struct("i4x3I52x")

MAX_DYNAMIC_SHARED_SIZE_BYTES, NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14
ATTRIBUTES: dict[int, Callable[[Kernel, Card], int]] = {
    1: lambda kernel, card: kernel.static_shared,
    2: lambda kernel, card: sum(each.size for each in kernel.library.module.constants),
    3: lambda kernel, card: kernel.program.local_bytes,
    0: Kernel.largest_block,
    4: lambda kernel, card: kernel.registers(card),
    5: lambda kernel, card: card.architecture,  # The versions of the PTX and of the binary.
    6: lambda kernel, card: card.architecture,
    7: lambda kernel, card: 0,  # It is not compiled with `-dlcm=ca`.
    MAX_DYNAMIC_SHARED_SIZE_BYTES: lambda kernel, card: kernel.most_dynamic_shared,
}
"""A kernel's attributes, by `CUfunction_attribute` and in the order of `cudaFuncAttributes`."""

kernel_in = cache(Kernel)
"""A library's kernel by name. It is made once, since it keeps the attributes that are set."""
handle_of = cache(gpu.handle_for)


@export("cuModuleLoadData cuModuleLoadDataEx", is_in_context=True)
@export("cuLibraryLoadData", is_in_context=False)
def load(handle: Words, image: Text, is_in_context: bool) -> None:
    device = gpu.bound_device() if is_in_context else None
    if image.startswith((b"\x7fELF", b"\x50\xed\x55\xba")):
        raise NotEmulatedError("a cubin or a fatbin, which is machine code; compile to PTX")
    if b".version" not in image:
        raise CudaError(Status.INVALID_PTX)
    handle[0] = gpu.handle_for(Library(image.decode(errors="replace"), gpu.memory, device))


@export("cuModuleLoad", is_in_context=True)
@export("cuLibraryLoadFromFile", is_in_context=False)
def load_file(handle: Words, path: Text, is_in_context: bool) -> None:
    try:
        image = Path(os.fsdecode(path)).read_bytes().rstrip(b"\0")
    except OSError:
        raise CudaError(Status.FILE_NOT_FOUND) from None
    load(handle, image, is_in_context)


@export("cuModuleGetFunction cuLibraryGetKernel")
def get_kernel(handle: Words, library: Library, name: Text) -> None:
    kernel = kernel_in(library, name.decode())
    claims = (conventions_of(kernel) for conventions_of in gpu.conventions)
    kernel.conventions = next(filter(None, claims), kernel.conventions)
    if not kernel.conventions.is_the_librarys:
        kernel.library.check()
    handle[0] = handle_of(kernel)


serve("cuModuleUnload cuLibraryUnload", [Library], Library.unload)
getter("cuKernelGetFunction cuLibraryGetModule", [Words, int], lambda handle: handle)
getter("cuKernelGetLibrary", [Words, Kernel], lambda kernel: kernel.library)


@export("cuModuleGetGlobal cuLibraryGetGlobal")
def get_variable(start: Words, size: Words, library: Library, name: Text) -> None:
    if not (variable := library.variables(gpu.bound_device()).get(name.decode())):
        raise CudaError(Status.NOT_FOUND)
    exports.put((start, variable.start), (size, variable.size))


@export("cuFuncGetAttribute cuKernelGetAttribute")
def get_attribute(value: Ints, number: Int, kernel: Kernel) -> None:
    value[0] = ATTRIBUTES[number](kernel, gpu.card) if number in ATTRIBUTES else 0


@export("cuFuncSetAttribute")
def set_attribute(kernel: Kernel, number: Int, value: Int) -> None:
    if number == MAX_DYNAMIC_SHARED_SIZE_BYTES:
        if not 0 <= value <= gpu.card.shared_by_request - kernel.static_shared:
            raise CudaError(Status.INVALID_VALUE)
        kernel.dynamic_shared_limit = value
    elif number == NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
        kernel.largest_cluster = _cards.LARGEST_CLUSTER if value else _cards.PORTABLE_CLUSTER


@export("cuKernelSetAttribute")
def set_kernel_attribute(number: Int, value: Int, kernel: Kernel) -> None:
    set_attribute(kernel, number, value)


@export("cuOccupancyMaxActiveBlocksPerMultiprocessor")
@export("cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
def occupancy(blocks: Ints, kernel: Kernel, threads: Int, dynamic: int) -> None:
    blocks[0] = kernel.occupancy(threads, dynamic, gpu.card)


@export("cuOccupancyMaxActiveClusters")
def resident_clusters(clusters: Ints, kernel: Kernel, config: int) -> None:
    clusters[0] = kernel.resident(configuration_at(config)[0], gpu.card)


@export("cuOccupancyMaxPotentialBlockSize cuOccupancyMaxPotentialBlockSizeWithFlags")
def best_block(blocks: Ints, size: Ints, kernel: Kernel, _: int, dynamic: int, limit: Int) -> None:
    size[0] = min(kernel.largest_block(gpu.card), limit or 2**31)
    blocks[0] = kernel.occupancy(size[0], dynamic, gpu.card) * gpu.card.multiprocessors


def launch(kernel: Kernel, configuration: Configuration, stream: int, arguments: Words) -> None:
    if kernel.offsets and not arguments:
        raise NotEmulatedError("a launch whose arguments are packed into one buffer")
    parameters = np.zeros(kernel.parameter_bytes, np.uint8)
    start = start_of(parameters)
    for n, (parameter, offset) in enumerate(kernel.offsets.items()):
        ctypes.memmove(start + offset, arguments[n], parameter.size)
    gpu.launch(kernel, configuration, parameters, gpu.stream(stream))


@export("cuLaunchKernel", is_cooperative=False)
@export("cuLaunchCooperativeKernel", is_cooperative=True)
def launch_by_sides(
    kernel: Kernel,
    grid_x: Unsigned, grid_y: Unsigned, grid_z: Unsigned, x: Unsigned, y: Unsigned, z: Unsigned,
    dynamic_shared: Unsigned, stream: int, arguments: Words, is_cooperative: bool,
) -> None:  # fmt: skip
    sides = (grid_x, grid_y, grid_z), (x, y, z)
    configuration = Configuration(*sides, dynamic_shared, is_cooperative=is_cooperative)
    launch(kernel, configuration, stream, arguments)


def configuration_at(address: int) -> tuple[Configuration, int]:
    """What a `CUlaunchConfig` or a `cudaLaunchConfig_t` holds, and its stream."""
    record = ctypes.string_at(address, _LAUNCH_CONFIG.size)
    *sides, shared, stream, start, count = _LAUNCH_CONFIG.unpack(record)
    records = ctypes.string_at(start, count * _LAUNCH_ATTRIBUTE.size) if count else b""
    given = {number: (a, b, c) for number, a, b, c in _LAUNCH_ATTRIBUTE.iter_unpack(records)}
    cluster, is_cooperative = given.get(CLUSTER, (1, 1, 1)), bool(given.get(COOPERATIVE, [0])[0])
    about = shared, cluster, is_cooperative, bool(given.get(OVERLAPS, [0])[0])
    return Configuration(tuple(sides[:3]), tuple(sides[3:]), *about), stream


@export("cuLaunchKernelEx")
def launch_with_attributes(config: int, kernel: Kernel, arguments: Words) -> None:
    launch(kernel, *configuration_at(config), arguments)
