"""Device memory. It is the host's, with a record of what lives where and what has been written."""

import ctypes
import mmap
import os
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from rotadj_emulator._cards import DEVICES, MEMORY_BYTES
from rotadj_emulator._device import transfers
from rotadj_emulator._device.host_memory import unguard
from rotadj_emulator._device.operations import History
from rotadj_emulator._device.transfers import Axes, Layout
from rotadj_emulator._errors import CudaError, Status

MAP_NORESERVE = 0x4000  # Python's mmap module has this name only from 3.13.

MOST_POISONED_BYTES = 2**26  # A larger array may count on its pages never being touched.
_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

# It starts at 1, since NumPy takes a buffer at 0 for none.
_ADDRESS_SPACE: Any = (ctypes.c_char * 2**62).from_address(1)

Kind = Literal["device", "pinned", "managed"]


def reserve(size: int, huge_pages: bool = True) -> np.ndarray:
    """Zeroed bytes that take no memory until they are touched."""
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    if not huge_pages:
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def array_at(at: int, shape: Axes, dtype: DTypeLike, strides: Axes | None = None) -> np.ndarray:
    """A NumPy view of the array whose first element is at an address, by default in C's order."""
    return np.ndarray(shape, dtype, _ADDRESS_SPACE, max(at - 1, 0), strides)


def bytes_at(address: int, size: int) -> np.ndarray:
    return array_at(address, (size,), np.uint8)


@dataclass(eq=False)
class Span:
    """A range of addresses."""

    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size

    def holds(self, address: int, size: int) -> bool:
        return self.start <= address <= self.stop - size


@dataclass(eq=False)
class Allocation(Span):
    """Memory that the driver has handed out. A library's pool may cut it into many arrays."""

    kind: Kind
    device: int
    pages: np.ndarray | None = None
    """The mapping that holds the memory, or None if it belongs to someone else."""
    lent: set[tuple[int, int]] = field(default_factory=set)
    """The start and stop of each view whose address C++ has asked for."""
    history: History = field(default_factory=History)
    is_in_a_graph: bool = False

    def __post_init__(self) -> None:
        if self.kind != "device":
            stop = self.stop if self.pages is None else self.start + self.pages.size
            self.history.host_pages = range(self.start, stop)


@dataclass(eq=False)
class Array(Span):
    """Memory that a kernel may touch."""

    device: int | None = None
    """The device that holds the array, or None if every device can reach it."""
    written: np.ndarray | None = None
    """A flag for each byte that has been written, or None if all count as initialised."""
    name: str = "an array"
    is_shared: bool = False
    is_constant: bool = False

    @classmethod
    def of(cls, start: int, size: int, device: int, is_blank: bool) -> "Array":
        return cls(start, size, device, np.zeros(size, np.uint8) if is_blank else None)


Member = TypeVar("Member", bound=Span)


class Spans(Generic[Member]):
    """Spans that do not overlap, by address."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._members: dict[int, Member] = {}

    def add(self, member: Member) -> Member:
        """Add a span, and remove any that it overlaps."""
        self.remove(member.start, member.size)
        return self.put(member)

    def put(self, member: Member) -> Member:
        """Add a span that is known to overlap none."""
        self._members[member.start] = member
        insort(self._starts, member.start)
        return member

    def take(self, start: int) -> Member | None:
        """Remove the span that starts at an address, if there is one."""
        if member := self._members.pop(start, None):
            del self._starts[bisect_left(self._starts, start)]
        return member

    def remove(self, start: int, size: int = 1) -> None:
        for member in self.overlapping(start, size):
            self.take(member.start)

    def overlapping(self, start: int, size: int) -> list[Member]:
        found, n = [], bisect_left(self._starts, start + size)
        while n and (member := self._members[self._starts[n - 1]]).start + member.size > start:
            found.append(member)
            n -= 1
        return found[::-1]

    def at(self, address: int) -> Member | None:
        before = bisect_right(self._starts, address)
        member = self._members[self._starts[before - 1]] if before else None
        return member if member and address < member.start + member.size else None


class Memory:
    """The allocations of all devices, and the arrays within them."""

    def __init__(self, only_reserves: Callable[[], object] = lambda: False) -> None:
        self.allocations, self.arrays = Spans[Allocation](), Spans[Array]()
        self.used, self._only_reserves = [0] * DEVICES, only_reserves
        self.listeners: list[Callable[[Allocation, bool], None]] = []
        """Functions that hear of each allocation as it comes, with True, and as it goes."""

    def capacity(self) -> int:
        """A device's bytes. The host must have them, unless a trial launch hardly touches them."""
        return MEMORY_BYTES if self._only_reserves() else min(MEMORY_BYTES, _HOST_BYTES)

    def allocate(self, size: int, kind: Kind, device: int) -> int:
        if size > self.capacity() - self.used[device]:
            raise CudaError(Status.OUT_OF_MEMORY)
        if not size:
            return 0
        pages = reserve(size + mmap.PAGESIZE)  # The gap keeps one's end from being another's start.
        start = pages.ctypes.data
        self.register(Allocation(start, size, kind, device, pages), is_blank=kind == "device")
        self.poison(start, size)
        return start

    def register(self, allocation: Allocation, is_blank: bool = False) -> None:
        """Record an allocation, in the place of any that it overlaps, as one array."""
        for stale in self.allocations.overlapping(allocation.start, allocation.size):
            self.free(stale.start)
        self.allocations.put(allocation)
        for listener in self.listeners:
            listener(allocation, True)
        self.used[allocation.device] += allocation.size * (allocation.kind != "pinned")
        self.declare_array(allocation.start, allocation.size, is_blank)

    def free(self, address: int) -> None:
        if not (allocation := self.allocations.take(address)):
            raise CudaError(Status.INVALID_VALUE)
        if allocation.history.host_pages:
            unguard(allocation.history)
        for listener in self.listeners:
            listener(allocation, False)
        self.arrays.remove(address, allocation.size)
        self.used[allocation.device] -= allocation.size * (allocation.kind != "pinned")

    def declare_array(self, start: int, size: int, is_blank: bool = True) -> None:
        """Make part of an allocation an array of its own."""
        if (allocation := self.allocations.at(start)) and allocation.kind == "device":
            self.arrays.add(Array.of(start, size, allocation.device, is_blank))
        else:  # The host's writes to such memory cannot be seen.
            self.arrays.add(Array(start, size))

    def poison(self, start: int, size: int) -> None:
        """Fill new device memory with NaN, so that what no kernel writes shows on the host."""
        transfers.note("", Layout(start, size))
        if size <= MOST_POISONED_BYTES and self.kind_at(start) == "device":
            ctypes.memset(start, 0xFF, size)

    def retired(self, arrays: Iterable[Array]) -> list[Array]:
        """Stand-ins for the arrays that have gone back to a pool which still holds their memory."""
        gone = [each for each in arrays if self.arrays.at(each.start) is not each]
        return [Array(e.start, e.size, e.device) for e in gone if self.allocations.at(e.start)]

    def kind_at(self, address: int) -> Kind | None:
        return allocation.kind if (allocation := self.allocations.at(address)) else None

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy bytes with their flags, so that what was uninitialised stays so in its copy."""
        ctypes.memmove(target, source, size)
        transfers.note(transfers.COPY, Layout(target, size), [Layout(source, size)])
        origin = self.arrays.at(source)
        if origin and origin.written is not None and origin.holds(source, size):
            self.mark_written(target, size, origin.written[source - origin.start :][:size])
        else:
            self.mark_written(target, size)

    def mark_written(self, start: int, size: int, flags: np.ndarray | None = None) -> None:
        """Mark a range as initialised, or give each of its bytes the flag in `flags`."""
        for array in self.arrays.overlapping(start, size):
            first, last = max(start, array.start), min(start + size, array.stop)
            if flags is None and last - first == array.size:
                array.written = None
            elif array.written is not None:
                part = 1 if flags is None else flags[first - start : last - start]
                array.written[first - array.start : last - array.start] = part
