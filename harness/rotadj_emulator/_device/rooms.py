"""Address space for resident blocks: their threads, stacks, and shared and local memory."""

import numpy as np

from rotadj_emulator._device.memory import reserve
from rotadj_emulator._runtime.state import (
    LOCAL_BYTES,
    MOST_MBARRIERS,
    MOST_THREADS,
    SHARED_WINDOW,
    STACK_BYTES,
    Block,
    Mbarrier,
    Thread,
)

MOST_BLOCKS = 2**13
"""The length of the table of resident blocks, which is more than any card holds at once."""


class Rooms:
    """The memory of the resident clusters, with a room for each. Little of it is ever touched.

    A launch with no clusters starts in a lasting room, whose pages are there already.
    """

    def __init__(self) -> None:
        self.blocks = reserve(MOST_BLOCKS * Block.dtype.itemsize).view(Block.dtype)
        self._others: list[np.ndarray] = []
        self._lasting = self._lay_out(self.blocks[:1], MOST_THREADS, STACK_BYTES)
        self._first = self.blocks[:1].tobytes()
        self._first_bytes = self.blocks[:1].view(np.uint8).data

    def open(self, number: int, size: int, threads: int, stack_bytes: int, tracked: bool) -> None:
        """Make room for a cluster of `size` blocks. Only `tracked` local memory has flags."""
        blocks = self.blocks[number * size : (number + 1) * size]
        if number or size > 1:
            self._others.append(self._lay_out(blocks, threads, stack_bytes))
        else:
            self._first_bytes[:] = self._first
        if not tracked:
            blocks["local_written"] = 0

    def release(self) -> None:
        self._others.clear()

    @staticmethod
    def _lay_out(blocks: np.ndarray, threads: int, stack_bytes: int) -> np.ndarray:
        sizes = {
            "shared_window": SHARED_WINDOW,
            "local_window": threads * LOCAL_BYTES,
            "local_written": threads * LOCAL_BYTES,
            "stacks": threads * stack_bytes,
            "threads": threads * Thread.dtype.itemsize,
            "mbarriers": MOST_MBARRIERS * Mbarrier.dtype.itemsize,
        }
        # Any local address must be told from a global one, whatever the block's size.
        length = max(sum(sizes.values()), SHARED_WINDOW + (MOST_THREADS + threads) * LOCAL_BYTES)
        pages = reserve(len(blocks) * length, huge_pages=False)
        start, blocks["stack_bytes"] = pages.ctypes.data, stack_bytes
        for name, size in sizes.items():
            blocks[name] = range(start, start := start + len(blocks) * size, size)
        return pages
