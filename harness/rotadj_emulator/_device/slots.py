"""Address space for resident blocks: their warps, their threads, and shared and local memory."""

import ctypes
import mmap
import os
import weakref

from rotadj_emulator._compiler.program import Program
from rotadj_emulator._device.memory import MAP_NORESERVE, reserve
from rotadj_emulator._runtime import state
from rotadj_emulator._runtime.records import Words
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.state import SHARED_WINDOW, Block, Mbarrier, Thread

MOST_BLOCKS = 2**13
"""The length of the table of resident blocks, which is more than any card holds at once."""
WINDOW_ALIGNMENT = 2**24
"""As on a card, the low bits of a generic address in shared memory are its offset there."""
LOCAL_MARGIN = 2**19
"""The unused bytes on each side of a block's local memory, so that an overrun lands in no array."""

_THREAD_BYTES = state.MOST_THREADS * Thread.dtype.itemsize
_MBARRIER_BYTES = state.MOST_MBARRIERS * Mbarrier.dtype.itemsize
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype, _libc.mmap.argtypes = ctypes.c_int64, [ctypes.c_int64] * 6
_libc.munmap.argtypes = [ctypes.c_int64] * 2


class _Mapping:
    """Zeroed address space that starts on a multiple of `WINDOW_ALIGNMENT`."""

    def __init__(self, size: int) -> None:
        # Python's own `mmap` could not give back the excess, which thousands of slots would feel.
        self.size = size + -size % mmap.PAGESIZE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
        whole, protection = self.size + WINDOW_ALIGNMENT, mmap.PROT_READ | mmap.PROT_WRITE
        if (first := _libc.mmap(0, whole, protection, flags, -1, 0)) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.start = first + -first % WINDOW_ALIGNMENT
        _libc.munmap(first, self.start - first)
        _libc.munmap(self.start + self.size, first + whole - self.start - self.size)
        weakref.finalize(self, _libc.munmap, self.start, self.size).atexit = False


class Slots:
    """The memory of the resident clusters, with a slot for each. Little of it is ever touched."""

    def __init__(self) -> None:
        self.blocks = reserve(MOST_BLOCKS * Block.dtype.itemsize, False).view(Block.dtype)
        self.address = self.blocks.ctypes.data
        self._mappings: list[_Mapping] = []
        self._first_layout: tuple[object, ...] = ()
        self._first_windows: list[int] = []

    def open(self, slot: int, size: int, threads: int, code: Program, tracked: bool) -> list[int]:
        """Lay out `size` blocks, and return their shared windows. `tracked` locals have flags."""
        shared = (size - 1) * SHARED_WINDOW + code.shared_span
        local, warps = threads * code.local_stride, -(-threads // WARP) * code.warp_bytes
        if not slot and (layout := (size, shared, local, warps, tracked)) == self._first_layout:
            return self._first_windows
        parts = {
            "threads": _THREAD_BYTES,
            "mbarriers": _MBARRIER_BYTES + -(_THREAD_BYTES + _MBARRIER_BYTES) % 64,
            "warps": warps,
            "local_written": local + LOCAL_MARGIN,
            "local_window": local + LOCAL_MARGIN + -2 * local % 64,
        }
        length = shared + size * sum(parts.values())
        if slot == len(self._mappings) or self._mappings[slot].size < length:
            self._mappings[slot:] = [_Mapping(length)]
        start = self._mappings[slot].start
        windows, start = [start + rank * SHARED_WINDOW for rank in range(size)], start + shared
        for place, window in enumerate(windows, slot * size):
            block = Words(Block, self.address + place * Block.dtype.itemsize)
            block["shared_window"] = window
            for name, length in parts.items():
                block[name] = start * (tracked or name != "local_written")
                start += length
        if not slot:
            self._first_layout, self._first_windows = layout, windows
        return windows

    def release(self) -> None:
        del self._mappings[1:]  # The first slot lasts, so that the next launch finds its pages.
