"""The state of a launch, of its blocks, warps and threads."""

from typing import Annotated

from rotadj_emulator._runtime import detectors
from rotadj_emulator._runtime.accesses import SCOPES
from rotadj_emulator._runtime.records import U1, Pointer, Record
from rotadj_emulator._runtime.rows import WARP, Lanes32, Lanes64, Row

WARP_GROUP, MOST_THREADS = 128, 1024
MOST_BARRIERS, MOST_MBARRIERS = 16, 1024
MOST_SHUFFLED = 128
"""The most blocks that start in a random order among themselves."""
MOST_LOCAL_BYTES = 2**19 + 576  # The odd part spreads the threads' frames over the cache's sets.
"""The local memory of a thread whose functions may call themselves."""
WIDEST_ACCESS = 32
BLANK = 0xFF
"""The bytes of watched shared and local memory before they are written. As floats they are NaN."""
SHARED_SLOT, SHARED_SLOTS = 2**19, 256
"""The size and number of the slots in a block's shared memory.

Each shared variable has a slot to itself, so that an overrun lands in no other.
"""
SHARED_WINDOW = SHARED_SLOT * SHARED_SLOTS
"""The address space of one block's shared memory.

A cluster's windows lie side by side, so a signed offset from a block's own reaches them all.
"""

MIXER = 0x2545F4914F6CDD1D
"""An odd multiplier for hashing."""
GROUPS_KEPT = 16
"""How many of a thread's latest groups of asynchronous operations are remembered."""


class Knowledge(Record):
    """What happens before a thread's next access. `ordering.py` explains the clocks."""

    clock: int
    seen: Annotated[list[int], SCOPES]
    """What its relaxed reads have found, by the narrowest scope of a fence that acquires it."""
    published: int
    """The `FENCED` view of the clock at the thread's last atomic write."""


class Polling(Record):
    """What tells a thread that spins from one that works. See `spinning.py`."""

    lap: int
    """The thread's entry in `Warp.trails` at the end of the lap before this one."""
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


class Offers(Record):
    """What the lanes of a warp bring to a meeting, such as a shuffle."""

    low: Lanes32
    high: Lanes32
    lanes: Lanes32
    """For each lane, the mask of those that take part with it."""


class Warp(Record):
    """One warp of a resident block. The rows of its registers follow it, from `ROWS` on.

    A field with no other type is a mask of lanes, unless it says otherwise.
    """

    x: Lanes32
    y: Lanes32
    z: Lanes32
    pcs: Lanes32
    """Where in the kernel's table each lane goes on, unless it is running."""
    sites: Lanes32
    """The site at which each lane waits."""
    awaited: Lanes32
    """The mask of the lanes, or the number of the barrier, that each lane waits for."""
    expected: Lanes32
    """The threads that each lane's barrier counts, or 0 for all.

    The lane wakes with the number that came, and from bit 16 up the number that voted true.
    """
    last_access: Lanes32
    """One more than the site of each lane's latest access since a block's barrier, or 0."""
    trails: Lanes64
    """A sum over each lane's addresses and polled values in its present lap."""
    direct: Offers
    """The offers of the running lanes."""
    pending: Offers
    """The offers of the lanes that wait for others."""
    given: Offers
    """The offers of the lanes that have just been woken."""
    meeting: Pointer[Offers]
    """The offers that the running lanes are to read."""
    first: int
    """The index of the warp's first thread."""
    lanes: int
    live: int
    ready: int
    resting: int
    """The lanes that sit out the rest of this round."""
    at_barrier: int
    syncing: int
    exchanging: int
    gathering: int
    spinning: int
    votes: int
    carry: int
    undefined: int
    """The lanes whose latest offer to a shuffle was undefined."""
    has_strays: int
    """Whether a lane was outside its own mask, which then explains any absent one."""
    never: int
    """No lane. Its opposite guards the instructions that have no guard."""
    needs_fence: int
    has_waited: int
    """The state of `wgmma`'s fence. See `_compiler/flight.py`."""
    next_entry: int
    """The address of the first entry at which ready lanes are parked."""
    fuel: int
    """The loop iterations that are left in the warp's turn."""
    spins_until: int
    """The round up to which the warp's turns are no sign of progress."""
    is_dirty: int
    has_clocks: int
    """Whether any of its `Thread` records has been used, and whether any has a clock."""
    registers: int
    """The registers of each thread, which `setmaxnreg` changes."""
    phase: int
    """How often the warp has changed between loading and storing, if the launch keeps in step."""
    synced: int
    """The time of the last barrier of the whole warp, which orders its earlier accesses."""
    learned: int
    """A time from which on its clocks know of no thread's access."""
    copiers: int
    copied: int
    """The time of the warp's latest `cp.async`."""
    copies_done: int
    """A time up to which all its lanes have waited for those copies."""
    threads: Pointer[list["Thread"]]


ROWS = Warp.dtype.itemsize + -Warp.dtype.itemsize % 64


class Thread(Record):
    """What is kept for one thread. An ordinary kernel needs none of it."""

    index: int
    block: Pointer["Block"]
    warp: Pointer[Warp]
    spilled: int
    """The bytes at the top of its local memory that hold the registers of recursive calls."""
    cluster_phase: int
    """How often the thread has arrived at the cluster's barrier."""
    bulk_site: int
    """The site of the thread's latest bulk copy out of shared memory."""
    bulk_time: int
    """The time of that bulk copy, or 0 if there was none."""
    knows: Knowledge
    polling: Polling
    local: detectors.Extent
    groups: Annotated[list[Groups], 3]
    """The groups of the thread's copies, of its bulk copies and of its products."""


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
    extents: Pointer[detectors.Extent]
    """The first in the list of extents in shared memory, if any."""
    is_early: int
    """Whether it may overlap the launch before, since no thread has waited for that."""
    phase: int
    barrier: Barrier
    completed: int
    """The barrier's clock at the end of its last phase."""


class Block(Record):
    """A place for a resident block. Python gives it the fields before `rank`."""

    threads: Pointer[list[Thread]]
    warps: int
    shared_window: int
    local_window: int
    local_written: int
    mbarriers: Pointer[list[Mbarrier]]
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
    copies_done: int
    """A time up to which that barrier orders the block's `cp.async` too."""
    spare_registers: int
    """The registers, for each lane, that its warps have given up and none has taken."""
    order: Annotated[list[U1], MOST_THREADS // WARP]
    """The numbers of the warps, in the order of their turns."""
    mbarrier_count: int
    rounds: int
    cluster: Cluster
    """The state of the block's cluster. Only the block of rank 0 uses this."""
    barriers: Annotated[list[Barrier], MOST_BARRIERS]
    visitor: int
    """The stamp of the last access to this block's shared memory by another block."""


class Machine(Record):
    """One core's state in a launch. Time ticks at synchronisation, and goes on between launches."""

    addresses: Lanes64
    """The lanes' addresses for an access, in 32 bits each if its site `is_windowed`."""
    values: Annotated[list[U1], WARP * WIDEST_ACCESS]
    """The bytes that the lanes store or have loaded, one lane after another."""
    others: Annotated[list[Lanes32], 2]
    """More operands of an instruction."""
    reach: detectors.Reach
    thread: Pointer[Thread]
    warp: Pointer[Warp]
    block: Pointer[Block]
    """The running thread, if there is only one, and its warp and block."""
    time: int
    launched: int
    """The time at which this launch began."""
    code: int
    """The address of the kernel's table of handlers."""
    entry: int
    """Where in that table the threads start."""
    warp_bytes: int
    blank_bytes: int
    """The bytes of the first rows, which may be read before they are written, and start as 0."""
    shared_bytes: int
    local_bytes: int
    """The address space that is used of a block's shared memory, and of a thread's local."""
    parameters: int
    variables: int
    sites: Pointer[list[detectors.Site]]
    extents: Pointer[list[detectors.Extent]]
    extent_count: int
    global_extents: Pointer[detectors.Extent]
    """The first in the list of extents outside shared memory, if any."""
    thread_count: int
    warp_count: int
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
    last_cluster: int
    """The end of the range of clusters that the scheduler has been given."""
    may_get_more: int
    seed: int
    """What chooses the order of blocks and of warps, or 0 for the order of their numbers."""
    shuffled_from: int
    order: Annotated[list[U1], MOST_SHUFFLED]
    """The order of the clusters from that place on."""
    overlaps: int
    """Whether this is a programmatic dependent launch."""
    mode_scale: int
    """What a mode is multiplied by. It is `EARLY` while the running cluster `is_early`."""
    registers: int
    """The registers that each thread starts with, or 0 if `setmaxnreg` has no effect."""
    undefined: int
    """The lanes whose value is undefined, in the access or the shuffle in hand."""
    blocks: Pointer[list[Block]]
    slots: int
    """How many clusters have a place in `blocks`."""
    is_full: int
    """Whether the card can hold no more clusters."""
    dynamic_shared: int
    static_shared: int
    grid_id: int
    multiprocessors: int
    architecture: int
    filters: int
    """Whether the filter may clear accesses. It changes no report, and only a test turns it off."""
    polls: int
    """Whether the kernel has any instruction that may spin."""
    workspace: int
    """What a cooperative launch gives its kernel for `grid.sync()`."""
    in_step: int
    """Whether a block's loads are taken to come before its stores of a later phase."""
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
    cached: int
    """The address of the counters' table of the sectors in L1."""
    recording: int
    """The address of a traced launch's `Recording`, or 0."""
    scratch: int
    """The address of the tensor cores' `matrices.Scratch`."""
    switch: int
    host: int
    """Python's stack pointer, while native code runs."""
    suspended: int
    """The native code's stack pointer, while it waits for Python's answer."""
    work: int
    """The turns and loop iterations since the last pause."""
    ticks: int
    """The value of `%clock`, which only grows, and says nothing of a GPU's time."""
    leader: Pointer[Block]
    """The block of rank 0 in the running cluster."""
    epochs: detectors.Epochs
    sight: detectors.Sight
    log: detectors.AccessLog
    signature: detectors.Signature
    clocks: detectors.Clocks
    report: detectors.Report
    value: Annotated[list[U1], WIDEST_ACCESS]
    """The bytes that one lane's store is about to write, for the race detector to compare."""
    void: Annotated[list[U1], WIDEST_ACCESS]
    """The bytes that an illegal access reads or writes in place of its target."""


def warp_of(machine: Machine, number: int) -> Warp:
    return Warp.at(machine.block.warps + number * machine.warp_bytes)


def in_shared(machine: Machine, addresses: Row) -> int:
    """Which addresses lie in the running cluster's shared memory."""
    offsets = addresses - machine.leader.shared_window
    span = (machine.cluster_size - 1) * SHARED_WINDOW + machine.shared_bytes
    return (offsets >= 0) & (offsets < span)


def in_local(machine: Machine, addresses: Row) -> int:
    """Which addresses lie in the running block's local memory."""
    offsets = addresses - machine.block.local_window
    return (offsets >= 0) & (offsets < machine.thread_count * machine.local_bytes)
