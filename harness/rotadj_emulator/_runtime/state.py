"""The state of a launch, of its blocks and threads, and of each detector."""

from enum import IntEnum
from typing import Annotated

from rotadj_emulator._runtime.records import U1, U2, U4, Record

WARP, WARP_GROUP, MOST_THREADS = 32, 128, 1024
MOST_BARRIERS, MOST_MBARRIERS = 16, 1024
STACK_BYTES = 2**22 + 576  # The odd part spreads the threads' stacks over the cache's sets.
STACK_RESERVE = STACK_BYTES // 2
"""A function is entered only while so much of the stack is left."""
LOCAL_BYTES = 2**19 + 576
SHARED_SLOT, SHARED_SLOTS = 2**19, 256
"""Each shared variable has a slot to itself, so that an overrun lands in no other."""
SHARED_WINDOW = SHARED_SLOT * SHARED_SLOTS
"""A cluster's windows lie side by side, so a signed offset from a block's own reaches them all."""

READS, WRITES, ATOMIC, IN_BLOCK, OVERHANGS = 1, 2, 4, 8, 16
"""The bits of a site's `access`. With `IN_BLOCK`, it is atomic only among one block's threads.

An atomic on one or two bytes is made by a compare-and-swap of the word round them. That word
`OVERHANGS` an array which ends within it, and does no harm while the bytes outside stay the same.
"""
OBSERVES, ACQUIRES, RELEASES, UPDATES, COUNTS = 32, 64, 128, 256, 512
"""How an atomic access synchronises.

It `OBSERVES` if the kernel uses the value that it reads. One that `UPDATES` reads and writes in
one step, and it `COUNTS` if that adds.
"""
VOLATILE, READ_ONLY, ASYNC_PROXY = 1024, 2048, 4096
"""Its path to memory. The read-only cache and the async proxy do not see ordinary stores."""

SHUFFLES = "up", "down", "bfly", "idx"

PHASE_BITS, SITE_BITS = 12, 16
MIXER = 0x2545F4914F6CDD1D
GROUPS_KEPT = 16


class State(IntEnum):
    """What a thread is waiting for."""

    READY = 0
    FINISHED = 1
    GATHERING = 2
    """The last thread of a warp or a warp group, which will do the work of all."""
    BLOCK_BARRIER = 3
    WARP_BARRIER = 4
    EXCHANGE = 5
    """The other lanes of a shuffle or a vote."""
    CONVERGENCE = 6
    """Whichever lanes reach the same instruction."""


class Actor(IntEnum):
    """Who makes an access. An asynchronous operation is not the thread that started it."""

    THREAD = 0
    COPY = 1
    """A thread's `cp.async`."""
    BULK_READ = 2
    BULK_WRITE = 3
    """The two sides of a thread's bulk copies out of shared memory, which finish apart."""
    PRODUCT = 4
    """A warp group's `wgmma`."""
    MBARRIER = 5
    """The copies that report to one mbarrier."""


ACTORS = 8


class Request(IntEnum):
    """Why native code hands control to Python."""

    DONE = 0
    PAUSE = 1
    """Nothing is needed, but Python must get the chance to see a Ctrl-C."""
    LOCATE = 2
    ROOM = 3
    """Memory for one more resident cluster."""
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
    """Who last touched a piece of memory."""

    when: int
    """The time, above the low bits of the thread's phase, above the site."""
    block: U4
    actor: U2
    """The kind of actor, times `MOST_THREADS`, plus its number in the block."""


class Extent(Record):
    """Memory that accesses of one origin may touch."""

    start: int
    stop: int
    origin: int
    written: int
    """The address of a flag for each byte, or 0 if all are initialised."""
    is_shared: int
    is_constant: int
    shift: int
    """A cell has `2**shift` bytes."""
    stores: int
    atomics: int
    loads: int
    """Each is the address of two stamps for each cell, or 0 if no such access is watched."""
    has_flags: int
    """Whether the kernel might observe an atomic write here."""
    touched: int
    """The address of a byte for each cell, counted from address 0, for races between streams."""
    following: int


class Site(Record):
    """An instruction that the sanitizer watches."""

    access: int
    size: int
    needed: int
    """A bit for each byte of a load that the kernel computes with."""
    origin: int
    deed: int
    """What it adds to an extent's `touched`."""
    bit: int
    """A barrier for the whole block has one of its own."""
    beyond: int
    """The bits of the barriers that the site comes after."""
    is_aligned: int
    """Whether all threads must wait at this very barrier."""
    extent: int
    """The one that it last touched."""
    reported: int
    """A bit for each `Request`."""


class Knowledge(Record):
    """What happens before a thread's next access. `ordering.py` explains the clocks."""

    clock: int
    seen_in_block: int
    seen: int
    """What its relaxed reads have found, and its next fence of each scope will acquire."""
    published: int
    """What it had fenced at its last atomic write."""


class Polling(Record):
    """What tells a thread that spins from one that works. See `spinning.py`."""

    trail: int
    """A sum over the addresses and polled values since the thread was last at the anchor."""
    lap: int
    """That sum, the time before."""
    anchor: int
    misses: int
    span: int
    address: int
    """What it last polled, if no fence has come since."""


class Groups(Record):
    """A thread's asynchronous operations of one kind, which it waits for in groups."""

    committed: int
    finished: int
    """Those that began up to this time have been waited for."""
    times: Annotated[list[int], GROUPS_KEPT]
    """When each of the latest groups was committed."""


class Thread(Record):
    x: int
    y: int
    z: int
    index: int
    block: int
    state: int
    stack: int
    stack_limit: int
    fuel: int
    site: int
    """Where it waits."""
    mask: int
    """The lanes or the barrier that it waits for. It wakes with the lanes that took part."""
    expected: int
    offer: int
    """Its value for the others. After a barrier, it holds the count of true offers."""
    given: int
    """Its offer, once the lanes have met."""
    last_access: int
    phase: int
    """In a launch that keeps in step, this counts its changes between loading and storing."""
    context: int
    cluster_phase: int
    """How often it has arrived at the cluster's barrier."""
    bulk_site: int
    bulk_time: int
    """Its latest bulk copy out of shared memory."""
    register_fence: int
    """Whether `wgmma` needs a fence. See `_compiler/flight.py`."""
    knows: Knowledge
    polling: Polling
    local: Extent
    groups: Annotated[list[Groups], 3]
    """For its copies, its bulk copies and its products."""


class Barrier(Record):
    arrived: int
    """How many threads have come and gone on."""
    clock: int


class Cluster(Record):
    """What the blocks of a cluster share. An ordinary launch has one block in each."""

    running: int
    """How many of its threads have not finished."""
    spins: int
    """Whether it last stopped to wait for another block."""
    extents: int
    """The first of a list of those in shared memory."""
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
    running: int
    barrier_time: int
    """All that its threads did up to this time is ordered before all that they do later."""
    mbarrier_count: int
    rounds: int
    cluster: Cluster
    """Only the block of rank 0 uses this."""
    barriers: Annotated[list[Barrier], MOST_BARRIERS]
    spins_until: Annotated[list[int], MOST_THREADS // WARP]
    """For each warp, the round up to which its turns are no sign of progress."""
    visitor: Stamp
    """The last access to its shared memory by another block."""


class Mbarrier(Record):
    """The state of an mbarrier. Its word of shared memory holds this record's number."""

    address: int
    count: int
    pending: int
    bytes: int
    phase: int
    clock: int
    completed: int
    """The clock at the end of the last phase."""


class Clocks(Record):
    """The heap in which a launch keeps its vector clocks. See `clocks.py`."""

    is_on: int
    depth: int
    nodes: int
    spare: int
    count: int
    limit: int
    budget: int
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
    """One launch. Time counts the turns that threads take, and goes on from launch to launch."""

    thread: int
    block: int
    """The two that are running."""
    time: int
    launched: int
    kernel: int
    parameters: int
    variables: int
    sites: int
    extents: int
    extent_count: int
    global_extents: int
    """The first of a list."""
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
    dynamic_shared: int
    multiprocessors: int
    workspace: int
    """What a cooperative launch gives its kernel for `grid.sync()`."""
    in_step: int
    progress: int
    """Whether anything has happened in this round that could end a wait."""
    idle_turns: int
    spinner: int
    spin_site: int
    """The last thread that polled in vain, and where."""
    waits_for_others: int
    """Whether one did so in this round in global memory, which another block might change."""
    defers: int
    """Whether a thread of this round is about to write a flag, and the other blocks go first."""
    deferrals: int
    """How often that may still happen."""
    marks: int
    tallies: int
    table: int
    scratch: int
    switch: int
    start_fiber: int
    finish: int
    host: int
    scheduler: int
    suspended: int
    switches: int
    signature: Signature
    clocks: Clocks
    report: Report
    value: Annotated[list[U1], 32]
    """A store leaves its bytes here first."""
    void: Annotated[list[U1], 32]
    """An access that is refused goes here instead."""
