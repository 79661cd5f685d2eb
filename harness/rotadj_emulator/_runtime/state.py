"""The records that Python, the runtime and the compiled kernels share."""

from enum import IntEnum

import numpy as np

WARP, MOST_THREADS = 32, 1024
MOST_BARRIERS = 16
STACK_BYTES = 2**22 + 576  # The odd part spreads the threads' stacks over the cache's sets.
STACK_RESERVE = STACK_BYTES // 2
"""A function is entered only while so much of the stack is left."""
LOCAL_BYTES = 2**19 + 576
SHARED_SLOT, SHARED_SLOTS = 2**19, 1024
"""Each shared variable has a slot to itself, so that an overrun lands in no other."""
FENCED_BLOCKS = 2**16
FRAGMENT_LINES, DEPTH = 24, 32
"""In a product of matrices, a warp lays out 16 rows and 8 columns of up to 32 numbers each."""

READS, WRITES, ATOMIC, IN_BLOCK, OVERHANGS = 1, 2, 4, 8, 16
"""The bits of a site's `access`. With `IN_BLOCK`, it is atomic only among one block's threads.

An atomic on one or two bytes is made by a compare-and-swap of the word round them. That word
`OVERHANGS` an array which ends within it, and does no harm while the bytes outside stay the same.
"""

SHUFFLES = "up", "down", "bfly", "idx"


class State(IntEnum):
    """What a thread is waiting for."""

    READY = 0
    FINISHED = 1
    BLOCK_BARRIER = 2
    WARP_BARRIER = 3
    EXCHANGE = 4
    """The other lanes of a shuffle or a vote."""
    CONVERGENCE = 5
    """Whichever lanes reach the same instruction."""


class Request(IntEnum):
    """Why native code hands control to Python."""

    DONE = 0
    PAUSE = 1
    """Nothing is needed, but Python must get the chance to see a Ctrl-C."""
    LOCATE = 2
    PRINT = 3
    TRAP = 4
    ASSERT = 5
    OVERFLOW = 6
    STALLED = 7
    MISALIGNED = 8
    UNINITIALISED = 9
    RACE = 10
    PASSED_BARRIER = 11
    OTHER_BARRIER = 12
    DEADLOCK = 13
    OUTSIDE_MASK = 14
    OVERHANG = 15


def _record(words: str, *others: tuple[object, ...]) -> np.dtype:
    return np.dtype([*((name, "i8") for name in words.split()), *others], align=True)


STAMP = _record("when", ("block", "u4"), ("thread", "u2"), ("site", "u2"))
"""Who last touched a piece of memory. `when` is the time, above the low bits of its phase."""

PHASE_BITS = 16

EXTENT = _record("start stop origin written is_shared shift stores atomics loads")
"""Memory that accesses of one origin may touch.

`written` is the address of a flag for each byte, or 0 if all are initialised. The last three are
the addresses of two stamps for each cell of `2**shift` bytes, or 0 if no such access is watched.
"""

SITE = _record("access size needed origin bit beyond extent reported")
"""An instruction that the sanitizer watches.

`needed` has a bit for each byte of a load that the kernel computes with.
A barrier has a `bit` of its own, and `beyond` holds the bits of the barriers that a site comes
after. `extent` is the one that the site last touched. `reported` has a bit for each `Request`.
"""

THREAD = _record(
    "x y z index state stack stack_limit site last_access mask expected offer fuel polled"
    " polls seen context phase",
    ("local", EXTENT),
    ("synced", "i8", WARP),
)
"""`synced` holds, for each lane of the warp, the time up to which its accesses are ordered.

A waiting thread has a lane `mask` or a barrier's number in `mask`, and its value in `offer`. It
wakes with the lanes that took part in `mask`, or a barrier's count of true offers in `offer`.
In a launch that keeps in step, `phase` counts its changes between loading and storing.
"""

MACHINE = _record(
    "kernel parameters variables sites extents extent_count threads thread_count thread"
    " block_x block_y block_z block_dim_x block_dim_y block_dim_z grid_x grid_y grid_z block"
    " marks tallies table in_step first_block dynamic_shared multiprocessors"
    " shared_window local_window local_written stacks"
    " switch start_fiber finish host scheduler suspended switches"
    " time launched block_started barrier_time fenced_in_block acquired"
    " request site address other_thread other_block other_site",
    ("value", "u1", 32),
    ("void", "u1", 32),
    ("arrived", "i8", MOST_BARRIERS),
    ("offers", "i8", MOST_THREADS),
    ("fenced", "i8", FENCED_BLOCKS),
    ("fragments", "f8", MOST_THREADS // WARP * FRAGMENT_LINES * DEPTH),
    ("product", "f8"),
)
"""One launch. Time counts the turns that threads take, and never starts again.

A store leaves its bytes in `value` first. An access that is refused goes to `void` instead.
"""


ENTRY = _record("key time count")
"""A slot in the hash table of what the running block's warps have done already."""

TABLE_BITS = 14, 18, 24
"""The table has levels of these sizes, so that a small block's entries stay in the cache."""

MIXER = 0x2545F4914F6CDD1D


def offset_of(record: np.dtype, *path: str) -> int:
    """That of a field, or of a field within a field."""
    if not (path and record.fields):
        return 0
    inner, offset = record.fields[path[0]][:2]
    return offset + offset_of(inner, *path[1:])
