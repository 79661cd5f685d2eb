"""The detectors' vocabulary: what an access does, and who makes it."""

from enum import IntEnum

READS, WRITES, ATOMIC, IN_BLOCK, OVERHANGS = 1, 2, 4, 8, 16
"""The bits of a site's `access`. With `IN_BLOCK`, it is atomic only among one block's threads.

An atomic on one or two bytes is made by a compare-and-swap of the word round them. That word
`OVERHANGS` an array which ends within it, and does no harm while the bytes outside stay the same.
"""
IN_CLUSTER, SCOPES = 8192, 3
"""The bit for a cluster's scope. The scopes are numbered from the block's to the grid's."""
OBSERVES, ACQUIRES, RELEASES, UPDATES, COUNTS = 32, 64, 128, 256, 512
"""The bits of a site's `access` that say how an atomic synchronises.

An access `OBSERVES` if the kernel uses the value that it reads. It `UPDATES` if it reads and writes
in one step, and `COUNTS` if that update adds.
"""
VOLATILE, READ_ONLY, ASYNC_PROXY = 1024, 2048, 4096
"""The bits of a site's `access` for its path to memory.

The read-only cache and the async proxy do not see ordinary stores.
"""


class Actor(IntEnum):
    """Who makes an access. An asynchronous operation is not the thread that started it."""

    THREAD = 0
    COPY = 1
    """A thread's `cp.async`."""
    BULK_READ = 2
    """The reading side of a thread's bulk copies out of shared memory."""
    BULK_WRITE = 3
    """The writing side of those bulk copies, which is waited for separately."""
    PRODUCT = 4
    """A warp group's `wgmma`."""
    MBARRIER = 5
    """The copies that report to one mbarrier."""


ACTORS = 8
"""The room that a clock's keys leave for kinds of `Actor`."""
