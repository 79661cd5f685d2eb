"""The cards that the virtual GPU can claim to be, and the limits that they share."""

import os
from typing import NamedTuple

DEVICES = 2
"""How many devices the virtual GPU has."""
RUNTIME_VERSION, DRIVER_VERSION = 13000, 13990
"""The CUDA versions that are reported. A library warns of a driver older than its compiler."""
THREADS_PER_MULTIPROCESSOR, REGISTERS = 2048, 2**16
"""The threads and the registers that one multiprocessor holds."""
MOST_BLOCKS, MOST_REGISTERS, REGISTER_GRAIN = 32, 255, 256
"""The most blocks on a multiprocessor and registers in a thread, and a warp's unit of registers."""
PORTABLE_CLUSTER, LARGEST_CLUSTER = 8, 16
"""The most blocks in a cluster: by default, and for a kernel that opts in to more."""
LONGEST_GRID, LONGEST_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
SHARED_BYTES, CONSTANT_BYTES = 48 * 1024, 2**16
"""A block's shared memory unless it asks for more, and a module's constant memory."""


def memory_bytes() -> int:
    """The size of a device's memory: 80 GiB, or less if the host, which provides it, has less."""
    return min(80 * 2**30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


class Card(NamedTuple):
    """The figures of one model of GPU."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_per_multiprocessor: int
    l2_bytes: int
    clock_khz: int
    memory_clock_khz: int

    @property
    def architecture(self) -> int:
        """The compute capability as one number, such as 90."""
        return 10 * self.capability[0] + self.capability[1]

    @property
    def shared_by_request(self) -> int:
        """The most shared memory that a block may ask for. The system keeps a kilobyte."""
        return self.shared_per_multiprocessor - 1024

    @property
    def has_clusters(self) -> bool:
        """Whether the card has Hopper's clusters, and with them the tensor memory unit."""
        return self.architecture >= 90

    def blocks_by_limit(self, threads: int, registers: int, shared: int) -> dict[str, int]:
        """How many blocks of a kernel each resource of one multiprocessor has room for."""
        warps, grains = -(-threads // 32), -(-32 * registers // REGISTER_GRAIN)
        # Each quarter of a multiprocessor has its own registers.
        by_registers = REGISTERS // 4 // (max(grains, 1) * REGISTER_GRAIN) * 4
        return {
            "blocks": MOST_BLOCKS,
            "threads": THREADS_PER_MULTIPROCESSOR // 32 // warps,
            "registers": by_registers // warps,
            "shared memory": self.shared_per_multiprocessor // (shared + -shared % 128 + 1024),
        }

    @property
    def attributes(self) -> dict[int, int]:
        """The card's device attributes. Any other is 0: the card lacks that feature."""
        return {
            1: 1024,  # Threads in a block.
            **dict(enumerate((*LONGEST_BLOCK, *LONGEST_GRID), start=2)),
            8: SHARED_BYTES,
            9: CONSTANT_BYTES,
            10: 32,  # The warp's size.
            11: 2**31 - 1,  # The largest pitch.
            12: REGISTERS,  # In a block.
            13: self.clock_khz,
            14: 512,  # Textures' alignment.
            16: self.multiprocessors,
            19: 1,  # It can map host memory.
            31: 1,  # It can run kernels side by side.
            36: self.memory_clock_khz,
            37: 5120,  # The memory bus's width.
            38: self.l2_bytes,
            39: THREADS_PER_MULTIPROCESSOR,
            40: 3,  # Copy engines.
            41: 1,  # It has unified addressing.
            75: self.capability[0],
            76: self.capability[1],
            78: 1,  # It has stream priorities.
            81: self.shared_per_multiprocessor,
            82: REGISTERS,  # In a multiprocessor.
            83: 1,  # It has managed memory.
            89: 1,  # The host may touch that while kernels run.
            95: 1,  # It has cooperative launches.
            97: self.shared_by_request,
            106: MOST_BLOCKS,
            111: 1024,  # The shared memory that the system keeps in each block.
            115: 1,  # It has `cudaMallocAsync`.
            120: self.has_clusters,
            127: self.has_clusters,  # It has tensor maps.
        }


CARDS = {
    "h100": Card("h100", (9, 0), 132, 228 * 1024, 50 * 2**20, 1_980_000, 2_619_000),
    "a100": Card("a100", (8, 0), 108, 164 * 1024, 40 * 2**20, 1_410_000, 1_593_000),
}
CARD_NAMES = tuple(CARDS)
"""The names of the cards that `install` accepts. The first is the default."""
