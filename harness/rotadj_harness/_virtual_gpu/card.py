"""The card that the virtual GPU claims to be. Its limits are an H100's."""

import psutil

DEVICES = 2
CAPABILITY = 9, 0
RUNTIME_VERSION, DRIVER_VERSION = 13000, 13990
"""A library warns of a driver that is older than its compiler."""
MULTIPROCESSORS, THREADS_PER_MULTIPROCESSOR = 132, 2048
LONGEST_GRID, LONGEST_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
SHARED_BYTES, SHARED_BYTES_BY_REQUEST, SHARED_PER_MULTIPROCESSOR = 48 * 1024, 227 * 1024, 228 * 1024
CONSTANT_BYTES = 2**16
MEMORY_BYTES = min(80 * 2**30, psutil.virtual_memory().total)
"""Device memory is the host's, so there cannot be more of it."""

ATTRIBUTES = {
    # By their numbers in `CUdevice_attribute`. Any other is 0: the card lacks that feature.
    1: 1024,  # Threads in a block.
    **dict(enumerate((*LONGEST_BLOCK, *LONGEST_GRID), start=2)),
    8: SHARED_BYTES,
    9: CONSTANT_BYTES,
    10: 32,  # The warp's size.
    11: 2**31 - 1,  # The largest pitch.
    12: 2**16,  # Registers in a block.
    13: 1_980_000,  # The clock, in kHz.
    14: 512,  # Textures' alignment.
    16: MULTIPROCESSORS,
    19: 1,  # It can map host memory.
    31: 1,  # It can run kernels side by side.
    36: 2_619_000,  # The memory's clock, in kHz.
    37: 5120,  # The memory bus's width.
    38: 50 * 2**20,  # The L2 cache.
    39: THREADS_PER_MULTIPROCESSOR,
    40: 3,  # Copy engines.
    41: 1,  # It has unified addressing.
    75: CAPABILITY[0],
    76: CAPABILITY[1],
    78: 1,  # It has stream priorities.
    81: SHARED_PER_MULTIPROCESSOR,
    82: 2**16,  # Registers in a multiprocessor.
    83: 1,  # It has managed memory.
    89: 1,  # The host may touch that while kernels run.
    97: SHARED_BYTES_BY_REQUEST,
    106: 32,  # Blocks on a multiprocessor.
}
