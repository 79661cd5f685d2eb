"""The state of a launch, of its blocks and threads, and of each detector."""

from enum import IntEnum
from typing import Annotated

from rotadj_emulator._runtime.records import U1, U2, U4, Record

WARP, WARP_GROUP, MOST_THREADS = 32, 128, 1024
MOST_BARRIERS, MOST_MBARRIERS = 16, 1024
STACK_BYTES = 2**22 + 576  # The odd part spreads the threads' stacks over the cache's sets.
STACK_RESERVE = STACK_BYTES // 2
"""How much of a thread's stack must be left for a function to be entered."""
LOCAL_BYTES = 2**19 + 576
"""The address space of one thread's local memory."""
SHARED_SLOT, SHARED_SLOTS = 2**19, 256
"""The size and number of the slots in a block's shared memory.

Each shared variable has a slot to itself, so that an overrun lands in no other.
"""
SHARED_WINDOW = SHARED_SLOT * SHARED_SLOTS
"""The address space of one block's shared memory.

A cluster's windows lie side by side, so a signed offset from a block's own reaches them all.
"""

READS, WRITES, ATOMIC, IN_BLOCK, OVERHANGS = 1, 2, 4, 8, 16
"""The bits of a site's `access`. With `IN_BLOCK`, it is atomic only among one block's threads.

An atomic on one or two bytes is made by a compare-and-swap of the word round them. That word
`OVERHANGS` an array which ends within it, and does no harm while the bytes outside stay the same.
"""
OBSERVES, ACQUIRES, RELEASES, UPDATES, COUNTS = 32, 64, 128, 256, 512
"""The bits of a site's `access` that say how an atomic synchronises.

An access `OBSERVES` if the kernel uses the value that it reads. It `UPDATES` if it reads and writes
in one step, and `COUNTS` if that update adds.
"""
VOLATILE, READ_ONLY, ASYNC_PROXY = 1024, 2048, 4096
"""The bits of a site's `access` for its path to memory.

The read-only cache and the async proxy do not see ordinary stores.
"""

SHUFFLES = "up", "down", "bfly", "idx"

PHASE_BITS, SITE_BITS = 12, 16
"""The bits that a `Stamp` has for the thread's phase, and for the site."""
MIXER = 0x2545F4914F6CDD1D
"""An odd multiplier for hashing."""
GROUPS_KEPT = 16
"""How many of a thread's latest groups of asynchronous operations are remembered."""


class State(IntEnum):
    """What a thread is waiting for."""

    READY = 0
    FINISHED = 1
    GATHERING = 2
    """Waiting for the last thread of a warp or a warp group, which will do the work of all."""
    BLOCK_BARRIER = 3
    WARP_BARRIER = 4
    EXCHANGE = 5
    """Waiting for the other lanes of a shuffle or a vote."""
    CONVERGENCE = 6
    """Waiting for whichever lanes reach the same instruction."""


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


class Request(IntEnum):
    """Why native code hands control to Python. `_device/hazards.py` words those that are faults."""

    DONE = 0
    PAUSE = 1
    """A chance for Python to see a Ctrl-C. Nothing else is needed."""
    LOCATE = 2
    """An access lies in no known extent, so Python must add one or report it."""
    ROOM = 3
    """The scheduler needs memory for one more resident cluster."""
    PRINT = 4
    TRAP = 5
    ASSERT = 6
    OVERFLOW = 7
    STALLED = 8
    MISALIGNED = 9
    UNINITIALISED = 10
    OVERHANG = 11
    CONSTANT = 12
    RACE = 13
    STALE = 14
    UNFENCED = 15
    PASSED_BARRIER = 16
    SKIPPED_BARRIER = 17
    OTHER_BARRIER = 18
    DEADLOCK = 19
    OUTSIDE_MASK = 20
    BARRIER_COUNT = 21
    NO_MBARRIER = 22
    EXTRA_ARRIVAL = 23
    LEFT_IN_FLIGHT = 24
    ABSENT_BLOCK = 25
    REGISTER_IN_FLIGHT = 26
    REGISTER_UNFENCED = 27
    BAD_TENSOR_MAP = 28
    INTERLEAVED = 29
    BAD_START = 30
    EARLY_END = 31
    BAD_SIZE = 32


class Stamp(Record):
    """The race detector's record of one access to a cell of memory."""

    when: int
    """From the high bits down: the time, the low bits of the thread's phase, and the site."""
    block: U4
    actor: U2
    """The kind of actor, times `MOST_THREADS`, plus its number in the block."""


class Extent(Record):
    """A range of memory that accesses of one origin may touch, with the detectors' records."""

    start: int
    stop: int
    origin: int
    """The index, in the kernel's `uses`, of the pointers that may touch it."""
    written: int
    """The address of a flag for each byte, or 0 if all are initialised."""
    is_shared: int
    is_constant: int
    shift: int
    """The size of the race detectors' cells, which have `2**shift` bytes."""
    stores: int
    """The address of two stamps for each cell's plain stores, or 0 if those are not watched."""
    atomics: int
    """The address of the stamps for atomic writes, or 0."""
    loads: int
    """The address of the stamps for loads, or 0."""
    has_flags: int
    """Whether the kernel might observe an atomic write here."""
    touched: int
    """The address of a byte for each cell, counted from address 0, for races between streams."""
    following: int
    """The address of the next extent in its list, or 0."""


class Site(Record):
    """An instruction that the sanitizer watches."""

    access: int
    """What the instruction does to memory, in bits such as `READS` and `ATOMIC`."""
    size: int
    needed: int
    """A bit for each byte of a load that the kernel computes with."""
    origin: int
    """The index, in the kernel's `uses`, of where its pointer may come from."""
    deed: int
    """The bit that the access sets in an extent's `touched`."""
    bit: int
    """The bit that stands for this site, if it is a barrier for the whole block."""
    beyond: int
    """The bits of the barriers that the site comes after."""
    is_aligned: int
    """Whether all threads must wait at this very barrier."""
    extent: int
    """The address of the extent that the site last touched, or 0."""
    reported: int
    """A bit for each `Request` that the site has reported in this launch."""


class Knowledge(Record):
    """What happens before a thread's next access. `ordering.py` explains the clocks."""

    clock: int
    seen_in_block: int
    """What its relaxed reads have found from its own block. Any fence will acquire that."""
    seen: int
    """What its relaxed reads have found from any block. A wider fence will acquire that."""
    published: int
    """The `FENCED` view of the clock at the thread's last atomic write."""


class Polling(Record):
    """What tells a thread that spins from one that works. See `spinning.py`."""

    trail: int
    """A sum over the addresses and polled values since the thread was last at the anchor."""
    lap: int
    """The `trail` of the lap before this one."""
    anchor: int
    """The polled address at which a lap begins."""
    misses: int
    """The polls of other addresses since the last one of the anchor."""
    span: int
    """How many misses there may be before the anchor moves."""
    address: int
    """The address that the thread last polled, or 0 if a fence has come since."""


class Groups(Record):
    """A thread's asynchronous operations of one kind, which it waits for in groups."""

    committed: int
    finished: int
    """The time up to which the operations have been waited for."""
    times: Annotated[list[int], GROUPS_KEPT]
    """When each of the latest groups was committed."""


class Thread(Record):
    """One GPU thread of a resident block."""

    x: int
    y: int
    z: int
    index: int
    block: int
    """The address of the thread's `Block`."""
    state: int
    stack: int
    stack_limit: int
    fuel: int
    """The loop iterations that are left in the thread's turn."""
    site: int
    """The site at which the thread waits."""
    mask: int
    """The lanes or the barrier that the thread waits for.

    It wakes with the lanes that took part.
    """
    expected: int
    """The threads that its barrier counts, or 0 for all. It wakes with the number that came."""
    offer: int
    """The thread's value for the others. After a barrier, it is the count of true offers."""
    given: int
    """A copy of `offer` for the other lanes to read, made once they have met."""
    last_access: int
    """The site of the thread's latest access since a block's barrier, or -1."""
    phase: int
    """The thread's changes between loading and storing, in a launch that keeps in step."""
    context: int
    """A hash of the calls and loop turns that led here. See `_compiler/counting.py`."""
    cluster_phase: int
    """How often the thread has arrived at the cluster's barrier."""
    bulk_site: int
    """The site of the thread's latest bulk copy out of shared memory."""
    bulk_time: int
    """The time of that bulk copy, or 0 if there was none."""
    register_fence: int
    """Whether `wgmma` needs a fence. See `_compiler/flight.py`."""
    knows: Knowledge
    polling: Polling
    local: Extent
    groups: Annotated[list[Groups], 3]
    """The groups of the thread's copies, of its bulk copies and of its products."""


class Barrier(Record):
    """A barrier of a block or a cluster, with the clock that its arrivals pass on."""

    arrived: int
    """How many threads have arrived without waiting."""
    clock: int


class Cluster(Record):
    """What the blocks of a cluster share. An ordinary launch has one block in each."""

    running: int
    """How many of the cluster's threads have not finished."""
    spins: int
    """Whether the cluster last stopped to wait for another block."""
    extents: int
    """The address of the first in the list of extents in shared memory, or 0."""
    phase: int
    barrier: Barrier
    completed: int
    """The barrier's clock at the end of its last phase."""


class Block(Record):
    """A place for a resident block. Python gives it the fields before `rank`."""

    threads: int
    stacks: int
    stack_bytes: int
    shared_window: int
    local_window: int
    local_written: int
    mbarriers: int
    rank: int
    number: int
    x: int
    y: int
    z: int
    started: int
    """The time at which the block started."""
    running: int
    """How many of the block's threads have not finished."""
    barrier_time: int
    """The time of the last full barrier, which orders all of the block's earlier accesses."""
    mbarrier_count: int
    rounds: int
    cluster: Cluster
    """The state of the block's cluster. Only the block of rank 0 uses this."""
    barriers: Annotated[list[Barrier], MOST_BARRIERS]
    spins_until: Annotated[list[int], MOST_THREADS // WARP]
    """For each warp, the round up to which its turns are no sign of progress."""
    visitor: Stamp
    """The last access to this block's shared memory by another block."""


class Mbarrier(Record):
    """The state of an mbarrier. Its word of shared memory holds this record's number."""

    address: int
    count: int
    """The arrivals that each phase expects."""
    pending: int
    """The arrivals that this phase still expects."""
    bytes: int
    """The bytes that this phase still expects."""
    phase: int
    clock: int
    completed: int
    """The clock at the end of the last phase."""


class Clocks(Record):
    """The heap in which a launch keeps its vector clocks. See `clocks.py`."""

    is_on: int
    depth: int
    """The number of digits in an actor's key."""
    nodes: int
    spare: int
    """The address of the second heap, which a collection swaps with `nodes`."""
    count: int
    limit: int
    """The `count` of nodes past which garbage is collected."""
    budget: int
    """The steps that the join in hand may still take."""
    memo: int
    flags: int
    """The address of the table of locations that carry a release."""
    has_flags: int


class Signature(Record):
    """Whom the race detector charges with the access in hand."""

    block: int
    actor: int
    access: int


class Report(Record):
    """What native code tells Python."""

    request: int
    site: int
    address: int
    size: int
    other_actor: int
    other_block: int
    other_site: int


class Machine(Record):
    """The state of one launch. Time counts the threads' turns, and goes on between launches."""

    thread: int
    """The address of the running `Thread`."""
    block: int
    """The address of the running `Block`."""
    time: int
    launched: int
    """The time at which this launch began."""
    kernel: int
    parameters: int
    variables: int
    sites: int
    extents: int
    extent_count: int
    global_extents: int
    """The address of the first in the list of extents outside shared memory, or 0."""
    thread_count: int
    block_dim_x: int
    block_dim_y: int
    block_dim_z: int
    grid_x: int
    grid_y: int
    grid_z: int
    cluster_x: int
    cluster_y: int
    cluster_z: int
    cluster_size: int
    next_cluster: int
    blocks: int
    rooms: int
    """How many clusters have a place in `blocks`."""
    is_full: int
    """Whether the card can hold no more clusters."""
    dynamic_shared: int
    multiprocessors: int
    workspace: int
    """What a cooperative launch gives its kernel for `grid.sync()`."""
    in_step: int
    """Whether a warp's lanes all finish a run of global loads before any of them stores."""
    progress: int
    """Whether anything has happened in this round that could end a wait."""
    idle_turns: int
    spinner: int
    """The address of the last thread that polled in vain, or 0."""
    spin_site: int
    """The site at which the spinner polled."""
    waits_for_others: int
    """Whether a thread of this round spun on global memory, which another block might change."""
    defers: int
    """Whether a thread of this round is about to write a flag, and the other blocks go first."""
    deferrals: int
    """How many more times a block may let the others go first."""
    marks: int
    """The address of a byte for each of the program's `marks`, which coverage reads."""
    tallies: int
    """The address of a `counters.Tally` for each instruction, or 0 if nothing is counted."""
    table: int
    """The address of the counters' hash table."""
    scratch: int
    """The address of the tensor cores' `matrices.Scratch`."""
    switch: int
    start_fiber: int
    finish: int
    host: int
    """Python's stack pointer, while native code runs."""
    scheduler: int
    """The scheduler's stack pointer, while a thread runs."""
    suspended: int
    """The stack pointer of the fiber that waits for Python's answer."""
    switches: int
    signature: Signature
    clocks: Clocks
    report: Report
    value: Annotated[list[U1], 32]
    """The bytes that a store is about to write, for the race detector to compare."""
    void: Annotated[list[U1], 32]
    """The bytes that an illegal access reads or writes in place of its target."""
