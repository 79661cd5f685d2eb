"""Allocating, copying and setting memory."""

import ctypes
import struct

from rotadj_emulator import _cards
from rotadj_emulator._device.gpu import VirtualGpu
from rotadj_emulator._device.memory import Allocation, Kind, bytes_at
from rotadj_emulator._driver.devices import FIRST_CONTEXT
from rotadj_emulator._driver.exports import Int, Ints, Words, export
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status

TO_DEVICE, TO_HOST, ON_DEVICE, INFERRED = 1, 2, 3, 4
"""The values of `cudaMemcpyKind`."""


def _allocate(gpu: VirtualGpu, size: int, kind: Kind) -> int:
    return gpu.memory.allocate(size, kind, gpu.bound_device())


@export("cuMemAlloc", "cudaMalloc", "cuMemAllocAsync", "cudaMallocAsync")
def allocate(gpu: VirtualGpu, pointer: Words, size: int) -> None:
    pointer[0] = _allocate(gpu, size, "device")


@export("cuMemAllocManaged", "cudaMallocManaged")
def allocate_managed(gpu: VirtualGpu, pointer: Words, size: int) -> None:
    pointer[0] = _allocate(gpu, size, "managed")


@export("cuMemHostAlloc", "cuMemAllocHost", "cudaHostAlloc")
def allocate_pinned(gpu: VirtualGpu, pointer: Words, size: int) -> None:
    pointer[0] = _allocate(gpu, size, "pinned")


@export("cuMemHostRegister", "cudaHostRegister")
def pin(gpu: VirtualGpu, address: int, size: int) -> None:
    if gpu.memory.allocations.overlapping(address, size):
        raise CudaError(Status.HOST_MEMORY_ALREADY_REGISTERED)
    gpu.memory.register(Allocation(address, size, "pinned", gpu.bound_device()))


@export(
    *("cuMemFree", "cudaFree", "cuMemFreeAsync", "cudaFreeAsync", "cuMemFreeHost", "cudaFreeHost"),
    *("cuMemHostUnregister", "cudaHostUnregister"),
)
def free(gpu: VirtualGpu, address: int) -> None:
    if address:
        gpu.memory.free(address)


@export("cuMemGetInfo", "cudaMemGetInfo")
def room(gpu: VirtualGpu, unused: Words, total: Words) -> None:
    total[0] = _cards.memory_bytes()
    unused[0] = max(_cards.memory_bytes() - gpu.memory.used[gpu.bound_device()], 0)


def _allocation(gpu: VirtualGpu, address: int) -> Allocation:
    if not (allocation := gpu.memory.allocations.at(address)):
        raise CudaError(Status.INVALID_VALUE)
    return allocation


@export("cuMemHostGetDevicePointer")
def mapped_pointer(gpu: VirtualGpu, pointer: Words, address: int) -> None:
    _allocation(gpu, address)
    pointer[0] = address


@export("cuMemGetAddressRange")
def address_range(gpu: VirtualGpu, start: Words, size: Words, address: int) -> None:
    allocation = _allocation(gpu, address)
    for place, value in ((start, allocation.start), (size, allocation.size)):
        if place:
            place[0] = value


@export("cudaPointerGetAttributes")
def pointer_record(gpu: VirtualGpu, record: int, address: int) -> None:
    found = gpu.memory.allocations.at(address)
    kind = {"pinned": 1, "device": 2, "managed": 3}[found.kind] if found else 0
    fields = kind, found.device if found else -2, address * bool(kind), address * (kind != 2)
    ctypes.memmove(record, struct.pack("iiQQ", *fields), 24)


@export("cuPointerGetAttribute")
def pointer_attribute(gpu: VirtualGpu, place: int, attribute: Int, address: int) -> None:
    found = _allocation(gpu, address)
    values = {
        1: ctypes.c_uint64(FIRST_CONTEXT + found.device),
        2: ctypes.c_int(1 if found.kind == "pinned" else 2),
        3: ctypes.c_uint64(address),
        4: ctypes.c_uint64(address * (found.kind != "device")),
        8: ctypes.c_int(found.kind == "managed"),
        9: ctypes.c_int(found.device),
        11: ctypes.c_uint64(found.start),
        12: ctypes.c_uint64(found.size),
    }
    if attribute not in values:
        raise NotEmulatedError(f"attribute {attribute} of cuPointerGetAttribute")
    ctypes.memmove(place, ctypes.byref(values[attribute]), ctypes.sizeof(values[attribute]))


@export("cuPointerGetAttributes")
def pointer_attributes(gpu: VirtualGpu, count: Int, which: Ints, places: Words, at: int) -> None:
    for n in range(count if gpu.memory.allocations.at(at) else 0):
        pointer_attribute(gpu, places[n], which[n], at)


@export("cudaMemcpyAsync")
def copy(gpu: VirtualGpu, target: int, source: int, size: int, kind: Int, handle: int) -> None:
    memory, stream = gpu.memory, gpu.stream(handle)
    memory.require(target, size, kind in (TO_DEVICE, ON_DEVICE))
    memory.require(source, size, kind in (TO_HOST, ON_DEVICE))
    sides = ["device" if memory.kind_at(at) == "device" else "host" for at in (source, target)]
    is_pageable = not memory.kind_at(target)
    if is_pageable:
        gpu.streams.forbid_during_capture(stream)

    def work() -> None:
        memory.require(target, size, sides[1] == "device")  # A graph may outlive its memory.
        memory.require(source, size, sides[0] == "device")
        memory.copy(target, source, size)

    gpu.streams.submit(stream, "copy from {} to {}".format(*sides), work)
    if is_pageable:
        gpu.streams.synchronize(stream)


@export("cudaMemcpy")
def copy_now(gpu: VirtualGpu, target: int, source: int, size: int, kind: Int) -> None:
    copy(gpu, target, source, size, kind, 0)
    if kind != ON_DEVICE:
        gpu.streams.synchronize(gpu.stream(0))


def _export_copies(suffix: str, kind: int) -> None:
    @export(f"cuMemcpy{suffix}")
    def now(gpu: VirtualGpu, target: int, source: int, size: int) -> None:
        copy_now(gpu, target, source, size, kind)

    @export(f"cuMemcpy{suffix}Async")
    def queued(gpu: VirtualGpu, target: int, source: int, size: int, handle: int) -> None:
        copy(gpu, target, source, size, kind, handle)


for _kind in {"HtoD": TO_DEVICE, "DtoH": TO_HOST, "DtoD": ON_DEVICE, "": INFERRED}.items():
    _export_copies(*_kind)


@export("cudaMemcpyPeerAsync")
def copy_across(
    gpu: VirtualGpu, target: int, _: Int, source: int, __: Int, size: int, handle: int
) -> None:
    copy(gpu, target, source, size, ON_DEVICE, handle)


@export("cudaMemcpyPeer")
def copy_across_now(gpu: VirtualGpu, target: int, _: Int, source: int, __: Int, size: int) -> None:
    copy(gpu, target, source, size, ON_DEVICE, 0)


@export("cuMemsetD8Async", "cudaMemsetAsync")
def fill(gpu: VirtualGpu, target: int, byte: Int, size: int, handle: int) -> None:
    def work() -> None:
        gpu.memory.require(target, size, on_device=True)
        bytes_at(target, size)[:] = byte & 0xFF
        gpu.memory.mark_written(target, size)

    if size:
        gpu.streams.submit(gpu.stream(handle), "memset", work)


@export("cuMemsetD8", "cudaMemset")
def fill_now(gpu: VirtualGpu, target: int, byte: Int, size: int) -> None:
    fill(gpu, target, byte, size, 0)
