"""The cards that the virtual GPU can claim to be, and the limits that they share."""

from functools import cache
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
MEMORY_BYTES = 80 * 2**30


class Attribute(NamedTuple):
    """One device attribute of a card."""

    number: int
    """Its value in `CUdevice_attribute`."""
    value: int
    offset: int | None = None
    """Where it lies in CUDA 13's `cudaDeviceProp`, if that has it."""
    size: int = 4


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
            "warps": THREADS_PER_MULTIPROCESSOR // 32 // warps,
            "blocks": MOST_BLOCKS,
            "registers": by_registers // warps,
            "shared memory": self.shared_per_multiprocessor // (shared + -shared % 128 + 1024),
        }

    @property
    @cache  # noqa: B019
    def attributes(self) -> dict[str, Attribute]:
        """The card's device attributes, by CUDA's names. Any other is 0: the card lacks that."""
        (x, y, z), (grid_x, grid_y, grid_z) = LONGEST_BLOCK, LONGEST_GRID
        shared = self.shared_per_multiprocessor
        return {
            "MAX_THREADS_PER_BLOCK": Attribute(1, 1024, 320),
            "MAX_BLOCK_DIM_X": Attribute(2, x, 324),
            "MAX_BLOCK_DIM_Y": Attribute(3, y, 328),
            "MAX_BLOCK_DIM_Z": Attribute(4, z, 332),
            "MAX_GRID_DIM_X": Attribute(5, grid_x, 336),
            "MAX_GRID_DIM_Y": Attribute(6, grid_y, 340),
            "MAX_GRID_DIM_Z": Attribute(7, grid_z, 344),
            "MAX_SHARED_MEMORY_PER_BLOCK": Attribute(8, SHARED_BYTES, 296, size=8),
            "TOTAL_CONSTANT_MEMORY": Attribute(9, CONSTANT_BYTES, 352, size=8),
            "WARP_SIZE": Attribute(10, 32, 308),
            "MAX_PITCH": Attribute(11, 2**31 - 1, 312, size=8),
            "MAX_REGISTERS_PER_BLOCK": Attribute(12, REGISTERS, 304),
            "CLOCK_RATE": Attribute(13, self.clock_khz),
            "TEXTURE_ALIGNMENT": Attribute(14, 512, 368, size=8),
            "MULTIPROCESSOR_COUNT": Attribute(16, self.multiprocessors, 384),
            "CAN_MAP_HOST_MEMORY": Attribute(19, 1, 392),
            "CONCURRENT_KERNELS": Attribute(31, 1, 560),
            "MEMORY_CLOCK_RATE": Attribute(36, self.memory_clock_khz),
            "GLOBAL_MEMORY_BUS_WIDTH": Attribute(37, 5120, 592),
            "L2_CACHE_SIZE": Attribute(38, self.l2_bytes, 596),
            "MAX_THREADS_PER_MULTIPROCESSOR": Attribute(39, THREADS_PER_MULTIPROCESSOR, 604),
            "ASYNC_ENGINE_COUNT": Attribute(40, 3, 584),
            "UNIFIED_ADDRESSING": Attribute(41, 1, 588),
            "COMPUTE_CAPABILITY_MAJOR": Attribute(75, self.capability[0], 360),
            "COMPUTE_CAPABILITY_MINOR": Attribute(76, self.capability[1], 364),
            "STREAM_PRIORITIES_SUPPORTED": Attribute(78, 1, 608),
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": Attribute(81, shared, 624, size=8),
            "MAX_REGISTERS_PER_MULTIPROCESSOR": Attribute(82, REGISTERS, 632),
            "MANAGED_MEMORY": Attribute(83, 1, 636),
            "CONCURRENT_MANAGED_ACCESS": Attribute(89, 1, 656),
            "COOPERATIVE_LAUNCH": Attribute(95, 1, 668),
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": Attribute(97, self.shared_by_request, 672, size=8),
            "HOST_REGISTER_SUPPORTED": Attribute(99, 1, 704),
            "MAX_BLOCKS_PER_MULTIPROCESSOR": Attribute(106, MOST_BLOCKS, 688),
            "RESERVED_SHARED_MEMORY_PER_BLOCK": Attribute(111, 1024, 696, size=8),
            "MEMORY_POOLS_SUPPORTED": Attribute(115, 1, 720),
            "CLUSTER_LAUNCH": Attribute(120, self.has_clusters, 748),
            "TENSOR_MAP_ACCESS_SUPPORTED": Attribute(127, self.has_clusters),
        }


CARDS = {
    # The capability, the multiprocessors, their shared memory, the L2 cache and the two clocks.
    "h100": Card("h100", (9, 0), 132, 228 * 1024, 50 * 2**20, 1_980_000, 2_619_000),
    "a100": Card("a100", (8, 0), 108, 164 * 1024, 40 * 2**20, 1_410_000, 1_593_000),
}
CARD_NAMES = tuple(CARDS)
"""The names of the cards that `install` accepts. The first is the default."""
