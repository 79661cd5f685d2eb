"""The stand-in for torch's caching allocator. Each storage is an allocation of its own."""

import ctypes
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, finalize, ref

import numpy as np
import torch

from rotadj_emulator import _cards
from rotadj_emulator._adapters.for_torch import backend
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.locking import LOCK
from rotadj_emulator._device.memory import Allocation, Array
from rotadj_emulator._device.operations import History
from rotadj_emulator._device.streams import Event, Graph, Stream
from rotadj_emulator._driver.exports import Int, Ints, Words, export, getter
from rotadj_emulator._errors import CudaError, Status

BLOCK_BYTES = 512
"""The unit to which torch's allocator aligns each address, and rounds up each size."""
SPARE_BYTES, MOST_SPARES = 4096, 4
"""The largest allocation that is kept for reuse, and how many of a size. It only saves time."""


@dataclass(eq=False)
class Pool:
    """The private memory of some graphs. What is freed stays valid for as long as they live."""

    id: tuple[int, int]
    freed: list[Allocation] = field(default_factory=list)

    def __post_init__(self) -> None:
        finalize(self, _orphans.extend, self.freed)


@dataclass(slots=True)
class _Storage:
    allocation: Allocation
    stream: Stream
    """The stream that was current at the allocation, and that may use the memory again."""
    pool: "ref[Pool] | None" = None
    recorded: frozenset[Stream] = frozenset()
    """The streams for which `record_stream` makes the allocator wait."""


@dataclass(slots=True)
class Statistic:
    """One quantity of `torch.cuda.memory_stats`, with its names."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        self.peak = max(self.peak, self.current)

    def remove(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


sizes = [Statistic() for _ in range(_cards.DEVICES)]
counts = [Statistic() for _ in range(_cards.DEVICES)]
fractions = [1.0] * _cards.DEVICES
"""The share of each device's memory that torch may use."""
pools = WeakKeyDictionary[Graph, Pool]()
"""The pool of each graph that torch has captured."""

_blocks: dict[int, _Storage] = {}
_spares: dict[tuple[int, int], list[Allocation]] = {}
_orphans: list[Allocation] = []
_still_in_use: dict[tuple[Stream, int], History] = {}
"""Freed memory that other streams may be working on, by its own stream and its rounded size."""


def allocate(size: int, device: int, is_blank: bool = True) -> int:
    stream, rounded = backend.stream_on(device), size + -size % BLOCK_BYTES
    gpu.contexts.add(device)
    if not size:
        return 0
    if spares := _spares.get((device, size)):
        allocation = spares.pop()
        gpu.memory.arrays.put(Array.of(allocation.start, size, device, is_blank))
    else:
        allocation = _new_allocation(size, device, is_blank)
    _blocks[allocation.start] = block = _Storage(allocation, stream)
    if stream.capture and stream.capture in pools:
        block.pool = ref(pools[stream.capture])
    elif _still_in_use and (earlier := _still_in_use.pop((stream, rounded), None)):
        allocation.history, earlier.is_reused = earlier, bool(earlier.entries)
    if is_blank:
        gpu.memory.poison(allocation.start, size)
    sizes[device].add(rounded)
    counts[device].add(1)
    return allocation.start


def _new_allocation(size: int, device: int, is_blank: bool) -> Allocation:
    if size > (free := int(fractions[device] * gpu.memory.capacity()) - gpu.memory.used[device]):
        sizes = f"Tried to allocate {size} bytes. GPU {device} has {free} free."
        raise torch.OutOfMemoryError(f"CUDA out of memory. {sizes}")
    pages = np.empty(size + BLOCK_BYTES, np.uint8)  # The gap keeps its end from being a start.
    start = -(-pages.ctypes.data // BLOCK_BYTES) * BLOCK_BYTES
    gpu.memory.register(allocation := Allocation(start, size, "device", device, pages), is_blank)
    return allocation


def on_device(model: torch.Tensor, device: int) -> torch.Tensor:
    """A new device tensor with a CPU tensor's layout and values, or a meta tensor's layout."""
    size = model.untyped_storage().nbytes()
    address = allocate(size, device, is_blank=model.is_meta)
    return backend.native.rotadj_on_device(model._cdata, address, size, device)


def release(address: int) -> None:
    if not (block := _blocks.pop(address, None)):
        gpu.resource(address, Event, remove=True)  # Events end by the same queue.
    elif block.allocation.kind != "device" or not _is_kept(block):
        _withdraw(block.allocation)


def _is_kept(block: _Storage) -> bool:
    """Count a block as freed, and return whether a graph's pool or the spares have taken it."""
    allocation = block.allocation
    device, size, entries = allocation.device, allocation.size, allocation.history.entries
    sizes[device].remove(rounded := size + -size % BLOCK_BYTES)
    counts[device].remove(1)
    if pool := block.pool and block.pool():
        pool.freed.append(allocation)
        return True
    users = entries.keys() - {block.stream}
    if users and users.isdisjoint(block.recorded):
        _still_in_use[block.stream, rounded] = allocation.history
        return False
    if size > SPARE_BYTES or allocation.is_in_a_graph:
        return False
    spares = _spares.setdefault((device, size), [])
    if len(spares) == MOST_SPARES or not gpu.memory.arrays.take(allocation.start):
        return False
    entries.clear()
    allocation.lent.clear()
    spares.append(allocation)
    return True


def empty_cache() -> None:
    while _spares:
        for allocation in _spares.popitem()[1]:
            _withdraw(allocation)


def _withdraw(allocation: Allocation) -> None:
    if gpu.memory.allocations.at(allocation.start) is allocation:  # A device's reset frees it too.
        gpu.memory.free(allocation.start)


def follow_frees() -> None:
    """Release what torch has freed since the last call, whenever anyone takes the lock."""
    count = ctypes.c_int.in_dll(backend.native, "rotadj_freed_count")

    def catch_up() -> None:
        while count.value:
            release(backend.native.rotadj_next_freed())
        while _orphans:
            _withdraw(_orphans.pop())

    LOCK.on_entry.append(catch_up)


export("rotadjCopy")(gpu.memory.copy)
getter("rotadjIsPinned", [int, Ints], lambda address: gpu.memory.kind_at(address) == "pinned")


@export("rotadjAllocate")
def _allocate(size: int, is_pinned: Int, address: Words, index: Ints) -> None:
    index[0] = device = gpu.current_device
    if not is_pinned:
        try:
            address[0] = allocate(size, device)
        except torch.OutOfMemoryError:
            raise CudaError(Status.OUT_OF_MEMORY) from None
    elif allocation := gpu.memory.allocations.at(gpu.memory.allocate(size, "pinned", device)):
        address[0] = allocation.start
        _blocks[allocation.start] = _Storage(allocation, backend.stream_on(device))


@export("rotadjDeviceOf")
def _device_of(address: int, device: Ints) -> None:
    allocation = gpu.memory.allocations.at(address)
    device[0] = allocation.device if allocation else gpu.current_device


@export("rotadjRecordStream")
def record_stream(address: int, device: Int, handle: int) -> None:
    if block := _blocks.get(address):
        block.recorded |= {backend.stream_of(device, handle)}
