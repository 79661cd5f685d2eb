"""Allocating, copying and setting memory."""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.memory import Allocation, Kind, Span, bytes_at
from rotadj_emulator._device.streams import Stream
from rotadj_emulator._driver.devices import FIRST_CONTEXT
from rotadj_emulator._driver.exports import Int, Ints, Unsigned, Words, export, getter, put
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status

ON_HOST, TO_DEVICE, TO_HOST, ON_DEVICE, INFERRED = range(5)
"""The values of `cudaMemcpyKind`."""

_of_graphs = WeakValueDictionary[int, Allocation]()
"""The memory that graphs allocate, by address."""


@export("cuMemAlloc cudaMalloc", kind="device")
@export("cuMemAllocManaged cudaMallocManaged", kind="managed")
@export("cuMemHostAlloc cuMemAllocHost cudaHostAlloc cudaMallocHost", kind="pinned")
def allocate(pointer: Words, size: int, kind: Kind = "device") -> None:
    gpu.streams.forbid_unsafe_call(f"allocating {kind} memory", gpu.caller.capture_mode)
    pointer[0] = gpu.memory.allocate(size, kind, gpu.bound_device())


@export("cuMemAllocFromPoolAsync cudaMallocFromPoolAsync")
@export("cuMemAllocAsync cudaMallocAsync", pool=0)
def allocate_in_order(pointer: Words, size: int, pool: int, stream: Stream) -> None:
    """Allocate on a stream. Other streams must wait for that, so it counts as a write."""
    memory = gpu.memory
    pointer[0] = address = memory.allocate(size, "device", stream.device)
    if stream.capture and (allocation := memory.allocations.at(address)):
        _of_graphs[address], array = allocation, memory.arrays.at(address)

        def work() -> None:  # In a graph the address is fixed, and each launch gets it blank.
            assert array
            memory.register(allocation, is_blank=True)
            array.written = memory.arrays.overlapping(address, size)[0].written
            memory.arrays.add(array)  # The captured launches know this one.
            memory.poison(address, size)

        gpu.streams.submit(stream, "allocate", work)
    else:
        gpu.streams.submit(stream, "allocate", writes=[Span(address, size)])


@export("cuMemHostRegister cudaHostRegister")
def pin(address: int, size: int) -> None:
    if gpu.memory.allocations.overlapping(address, size):
        raise CudaError(Status.HOST_MEMORY_ALREADY_REGISTERED)
    gpu.memory.register(Allocation(address, size, "pinned", gpu.bound_device()))


def free(address: int, is_pinned: bool = False) -> None:
    if address:
        if (gpu.memory.kind_at(address) == "pinned") != is_pinned:
            raise CudaError(Status.INVALID_VALUE)
        gpu.memory.free(address)


@export("cuMemFreeAsync cudaFreeAsync")
def free_in_order(address: int, stream: Stream) -> None:
    """Free memory on a stream. It may be handed out again at once, so this counts as a write."""
    if stream.capture and address:
        if not (owned := _of_graphs.get(address)):  # A graph may free only a graph's memory.
            raise CudaError(Status.INVALID_VALUE)
        gpu.streams.submit(stream, "free", lambda: free(address), writes=[owned])
        return
    if allocation := gpu.memory.allocations.at(address):
        gpu.streams.submit(stream, "free", writes=[allocation])
    free(address)


@export("cuMemFree cudaFree")
def free_when_idle(address: int) -> None:
    """Free memory after waiting for the device's work, as CUDA does and programs count on."""
    gpu.streams.forbid_unsafe_call("freeing memory", gpu.caller.capture_mode)
    if allocation := gpu.memory.allocations.at(address):
        streams = gpu.streams.of_device(allocation.device)
        if not (gpu.streams.fault or any(each.capture for each in streams)):
            gpu.streams.synchronize(*streams)
    free(address)


@export("cuMemFreeHost cudaFreeHost")
def free_pinned(address: int) -> None:
    gpu.streams.forbid_unsafe_call("freeing pinned memory", gpu.caller.capture_mode)
    free(address, is_pinned=True)


@export("cuMemHostUnregister cudaHostUnregister")
def unpin(address: int) -> None:
    if gpu.memory.kind_at(address) != "pinned":
        raise CudaError(Status.HOST_MEMORY_NOT_REGISTERED)
    gpu.memory.free(address)


@export("cudaDeviceReset")
def reset() -> None:
    """Free the device's arrays. The variables of modules stay, as the runtime reloads those."""
    gpu.streams.fault = None
    gpu.synchronize(device := gpu.bound_device())
    for each in gpu.memory.allocations.overlapping(0, 2**64):
        array = gpu.memory.arrays.at(each.start)
        if each.device == device and each.pages is not None and array and array.size == each.size:
            gpu.memory.free(each.start)


class _Pool:
    """A pool of `cudaMallocAsync`. It keeps no memory back, so there is nothing to tune."""


getter("cudaMemPoolCreate cudaDeviceGetMemPool cudaDeviceGetDefaultMemPool", [Words], _Pool)


@export("cudaMemPoolSetAttribute cudaMemPoolTrimTo cudaMemPoolDestroy")
def tune_pool(handle: int) -> None:
    gpu.resource(handle, _Pool)


@export("cuMemGetInfo cudaMemGetInfo")
def free_and_total(unused: Words, total: Words) -> None:
    total[0] = gpu.memory.capacity()
    unused[0] = max(total[0] - gpu.memory.used[gpu.bound_device()], 0)


def _allocation(address: int) -> Allocation:
    if not (allocation := gpu.memory.allocations.at(address)):
        raise CudaError(Status.INVALID_VALUE)
    return allocation


@export("cuMemHostGetDevicePointer cudaHostGetDevicePointer")
def mapped_pointer(pointer: Words, address: int) -> None:
    _allocation(address)
    pointer[0] = address


@export("cuMemGetAddressRange")
def address_range(start: Words, size: Words, address: int) -> None:
    allocation = _allocation(address)
    put((start, allocation.start), (size, allocation.size))


@export("cudaPointerGetAttributes")
def pointer_record(record: int, address: int) -> None:
    found = gpu.memory.allocations.at(address)
    kind = {"pinned": 1, "device": 2, "managed": 3}[found.kind] if found else 0
    fields = kind, found.device if found else -2, address * bool(kind), address * (kind != 2)
    ctypes.memmove(record, struct.pack("iiQQ", *fields), 24)


@export("cuPointerGetAttribute")
def pointer_attribute(place: int, attribute: Int, address: int) -> None:
    found = _allocation(address)
    values = {  # By `CUpointer_attribute`.
        1: ctypes.c_uint64(FIRST_CONTEXT + found.device),  # CONTEXT
        2: ctypes.c_int(1 if found.kind == "pinned" else 2),  # MEMORY_TYPE
        3: ctypes.c_uint64(address),  # DEVICE_POINTER
        4: ctypes.c_uint64(address * (found.kind != "device")),  # HOST_POINTER
        8: ctypes.c_int(found.kind == "managed"),  # IS_MANAGED
        9: ctypes.c_int(found.device),  # DEVICE_ORDINAL
        11: ctypes.c_uint64(found.start),  # RANGE_START_ADDR
        12: ctypes.c_uint64(found.size),  # RANGE_SIZE
    }
    if attribute not in values:
        raise NotEmulatedError(f"attribute {attribute} of cuPointerGetAttribute")
    ctypes.memmove(place, ctypes.byref(values[attribute]), ctypes.sizeof(values[attribute]))


@export("cuPointerGetAttributes")
def pointer_attributes(count: Int, which: Ints, places: Words, at: int) -> None:
    for n in range(count if gpu.memory.allocations.at(at) else 0):
        pointer_attribute(places[n], which[n], at)


class Strided(NamedTuple):
    """The memory that a copy or a set covers: runs of one width, each at its offset."""

    start: int
    width: int
    offsets: Sequence[int] = (0,)

    def spans(self) -> list[Span]:
        return [Span(self.start + offset, self.width) for offset in self.offsets]

    def require(self, on_device: bool) -> None:
        """Refuse runs that go past their allocation, or have none but must be `on_device`."""
        # Ordinary host memory cannot be checked.
        allocation, size = gpu.memory.allocations.at(self.start), self.offsets[-1] + self.width
        if not (allocation.holds(self.start, size) if allocation else not on_device):
            raise CudaError(Status.INVALID_VALUE)

    def spans_to_write(self) -> list[Span]:
        """The runs, or none if they are much of the memory that a trial has only reserved."""
        return [] if gpu.options.sample and self.width * len(self.offsets) > 2**24 else self.spans()


def copy_rows(target: Strided, source: Strided, kind: int, handle: int | None) -> None:
    """Queue a copy on a stream. With no stream it is a call such as `cudaMemcpy`.

    The host waits for such a call's copy, unless that stays on one device or comes from pageable
    memory. Then the bytes may still be on their way when the call returns.
    """
    memory, stream = gpu.memory, gpu.stream(handle or 0)
    if not ON_HOST <= kind <= INFERRED:
        raise CudaError(Status.INVALID_MEMCPY_DIRECTION)
    if not (target.width and target.offsets):
        return
    if not (target.start and source.start):
        raise CudaError(Status.INVALID_VALUE)
    target.require(kind in (TO_DEVICE, ON_DEVICE))
    source.require(kind in (TO_HOST, ON_DEVICE))
    sides = ["device" if memory.kind_at(e.start) == "device" else "host" for e in (source, target)]
    origin, goal = (memory.allocations.at(each.start) for each in (source, target))
    others = {e.device for e in (origin, goal) if e and e.kind == "device"} - {stream.device}
    is_staged = not origin and sides[1] == "device"
    if handle is None:
        waits = bool(others) or ("host" in sides and not is_staged)
        gpu.streams.synchronize(*[stream] * is_staged, *(gpu.streams.null[n] for n in others))
    else:
        waits = not goal and not stream.capture

    def work() -> None:
        target.require(sides[1] == "device")  # A graph may outlive its memory.
        source.require(sides[0] == "device")
        for span, offset in zip(target.spans_to_write(), source.offsets, strict=False):
            memory.copy(span.start, source.start + offset, span.size)

    # CUDA is done with ordinary host memory when the call returns, so that races with nothing.
    reads, writes = (e.spans() if memory.kind_at(e.start) else [] for e in (source, target))
    name = "copy from {} to {}".format(*sides)
    gpu.streams.submit(stream, name, work, reads=reads, writes=writes)
    if waits:
        gpu.streams.synchronize(stream)


@export("cudaMemcpyAsync")
@export("cudaMemcpy", handle=None)
def copy(to: int, source: int, size: int, kind: Int, handle: int | None) -> None:
    copy_rows(Strided(to, size), Strided(source, size), kind, handle)


for _way, _kind in {"HtoD": TO_DEVICE, "DtoH": TO_HOST, "DtoD": ON_DEVICE, "": INFERRED}.items():
    export(f"cuMemcpy{_way}Async", kind=_kind)(copy)
    export(f"cuMemcpy{_way}", kind=_kind, handle=None)(copy)


@export("cudaMemcpyPeerAsync")
@export("cudaMemcpyPeer", handle=None)
def copy_across(target: int, _: Int, source: int, __: Int, size: int, handle: int | None) -> None:
    copy(target, source, size, ON_DEVICE, handle)


def fill_rows(target: Strided, pattern: bytes, handle: int) -> None:
    def work() -> None:
        target.require(on_device=True)
        for span in target.spans_to_write():
            cells = bytes_at(span.start, span.size).view(f"u{len(pattern)}")
            cells[:] = int.from_bytes(pattern, "little")
            gpu.memory.mark_written(span.start, span.size)

    if target.width and target.offsets:
        target.require(on_device=True)
        gpu.streams.submit(gpu.stream(handle), "memset", work, writes=target.spans())


def fill(target: int, value: Unsigned, count: int, handle: int, size: int) -> None:
    fill_rows(Strided(target, count * size), value.to_bytes(4, "little")[:size], handle)


for _name, _size in {"cudaMemset": 1, "cuMemsetD8": 1, "cuMemsetD16": 2, "cuMemsetD32": 4}.items():
    export(f"{_name}Async", size=_size)(fill)
    export(_name, size=_size, handle=0)(fill)
