"""Running a grid: each thread until it has to wait, and each block until it waits for another.

A room is the memory for one resident cluster, which is usually one block. The blocks of an ordinary
launch run one after another, in one room. A block that spins on global memory keeps its room, and
the next one gets a new room, up to what the card can hold. In a small grid a block also steps back
before it writes a flag, and the waiting blocks poll after each such write. So each wait ends as
early as it can.
"""

from rotadj_emulator._runtime.barriers import release, release_lanes
from rotadj_emulator._runtime.clocks import start_afresh
from rotadj_emulator._runtime.fibers import ask, new_fiber, resume
from rotadj_emulator._runtime.ordering import collect_garbage, is_ordered, time_in
from rotadj_emulator._runtime.pointers import address_of, fill, rarely, thread_of
from rotadj_emulator._runtime.races import report_with
from rotadj_emulator._runtime.state import (
    LOCAL_BYTES,
    MOST_BARRIERS,
    MOST_THREADS,
    SITE_BITS,
    STACK_BYTES,
    STACK_RESERVE,
    WARP,
    WARP_GROUP,
    Block,
    Extent,
    Machine,
    Request,
    State,
    Thread,
)

FUEL = 256
"""The loop iterations in a thread's turn. A thread that spins must let the others run."""

MOST_STEPS = 256
"""How often a warp that keeps in step may go on before the next warp has its turn."""

PATIENCE, LEAST_ROUNDS = 2**21, 16
"""The turns with no progress, and the rounds of each block, after which a wait is a deadlock."""

SMALL_GRID, DEFERRALS = 64, 256
"""The largest grid whose blocks step back before they write a flag, and how often they may."""

SWITCHES_PER_PAUSE = 2**15
"""The threads' turns between two chances for Python to see a Ctrl-C."""


def run_grid(machine: Machine) -> int:
    """Run all blocks of a launch. This is the scheduler's fiber."""
    machine.launched, machine.idle_turns = machine.time + 1, 0
    start_afresh(machine.clocks)
    is_small = machine.grid_x * machine.grid_y * machine.grid_z <= SMALL_GRID
    machine.deferrals = DEFERRALS * (is_small and machine.clocks.is_on)
    _furnish(machine, 0)
    is_waiting = True
    while is_waiting:
        is_waiting, room = False, 0
        while room < machine.rooms or _open_a_room(machine):
            is_waiting |= _run_room(machine, _first_in(machine, room))
            for other in range(machine.rooms if machine.deferrals else 0):
                if other != room and _first_in(machine, other).cluster.spins:
                    is_waiting |= _run_room(machine, _first_in(machine, other))
            room += 1
    ask(machine, Request.DONE, 0, 0)
    return 0


def _first_in(machine: Machine, room: int) -> Block:
    return Block.of(machine.blocks, room * machine.cluster_size)


def _has_more(machine: Machine) -> bool:
    """Whether any cluster has yet to start."""
    blocks = machine.grid_x * machine.grid_y * machine.grid_z
    return machine.next_cluster * machine.cluster_size < blocks


def _open_a_room(machine: Machine) -> bool:
    """Ask Python for a room for one more cluster, and return whether there is one."""
    if machine.is_full or not _has_more(machine):
        return False
    ask(machine, Request.ROOM, 0, 0)
    if not machine.is_full:
        _furnish(machine, machine.rooms - 1)
    return not machine.is_full


@rarely
def _furnish(machine: Machine, room: int) -> None:
    """Give the threads of a new room what stays the same from block to block."""
    width, height = machine.block_dim_x, machine.block_dim_y
    for rank in range(machine.cluster_size):
        block = Block.of(machine.blocks, room * machine.cluster_size + rank)
        block.rank, block.cluster.running, block.cluster.extents = rank, 0, 0
        for index in range(machine.thread_count):
            thread = thread_of(block, index)
            thread.x, thread.y = index % width, index // width % height
            thread.index, thread.z = index, index // (width * height)
            thread.block = address_of(block)
            top = block.stacks + (index + 1) * block.stack_bytes
            thread.stack_limit = top - STACK_BYTES + STACK_RESERVE
            thread.local.start = block.local_window + index * LOCAL_BYTES
            thread.local.written = block.local_written and block.local_written + index * LOCAL_BYTES


@rarely
def _run_room(machine: Machine, first: Block) -> bool:
    """Run clusters in one room, and return whether the last of them has yet to finish."""
    first.cluster.spins = False
    while first.cluster.running or _has_more(machine):
        if not first.cluster.running:
            _start_cluster(machine, first)
        machine.progress, machine.waits_for_others, machine.defers = False, False, False
        for rank in range(machine.cluster_size):
            block = Block.of(address_of(first), rank)
            if block.running:
                _take_turns(machine, block)
                if block.running:
                    release(machine, block)
                elif time_in(block.visitor) >= block.started:
                    _check_farewell(machine, block)
        turns = min(machine.thread_count, WARP_GROUP) * machine.cluster_size
        machine.idle_turns += turns
        if machine.progress:
            machine.idle_turns, machine.spinner = 0, 0
        elif (
            machine.spinner and machine.idle_turns > PATIENCE + LEAST_ROUNDS * machine.rooms * turns
        ):
            machine.thread = machine.spinner
            ask(machine, Request.STALLED, machine.spin_site, _has_more(machine))
        first.cluster.spins = machine.waits_for_others and not (machine.progress or machine.defers)
        if first.cluster.spins or machine.defers:
            return True
    return False


@rarely
def _check_farewell(machine: Machine, block: Block) -> None:
    """Report a block whose end is not ordered after another block's use of its shared memory."""
    for index in range(machine.thread_count):
        if is_ordered(machine, thread_of(block, index), block.visitor):
            return
    site = block.visitor.when & (1 << SITE_BITS) - 1
    report_with(machine, Request.EARLY_END, site, block.visitor, 0)


@rarely
def _start_cluster(machine: Machine, first: Block) -> None:
    cluster, number = first.cluster, machine.next_cluster
    across, down = machine.grid_x // machine.cluster_x, machine.grid_y // machine.cluster_y
    machine.next_cluster += 1
    machine.time += 1
    for rank in range(machine.cluster_size):
        block, layer = Block.of(address_of(first), rank), rank // machine.cluster_x
        block.x = number % across * machine.cluster_x + rank % machine.cluster_x
        block.y = number // across % down * machine.cluster_y + layer % machine.cluster_y
        block.z = number // (across * down) * machine.cluster_z + layer // machine.cluster_y
        _start_block(machine, block)
    cluster.running = machine.thread_count * machine.cluster_size
    following = cluster.extents
    while following:
        extent = Extent.at(following)
        following = extent.following
        if extent.written:
            fill(extent.written, extent.stop - extent.start, 0)


def _start_block(machine: Machine, block: Block) -> None:
    block.number = block.x + machine.grid_x * (block.y + machine.grid_y * block.z)
    block.started, block.running = machine.time, machine.thread_count
    block.barrier_time, block.mbarrier_count, block.rounds, block.visitor.when = 0, 0, 0, 0
    cluster = block.cluster
    cluster.phase, cluster.completed, cluster.barrier.arrived, cluster.barrier.clock = 0, 0, 0, 0
    for n in range(MOST_BARRIERS):
        block.barriers[n].arrived, block.barriers[n].clock = 0, 0
    for n in range(MOST_THREADS // WARP):
        block.spins_until[n] = 0
    for index in range(machine.thread_count):
        thread = thread_of(block, index)
        knows, polling = thread.knows, thread.polling
        thread.state, thread.last_access = State.READY, -1
        thread.phase, thread.register_fence = 0, 0
        thread.local.stop, thread.cluster_phase, thread.bulk_time = thread.local.start, 0, 0
        knows.clock, knows.seen, knows.seen_in_block, knows.published = 0, 0, 0, 0
        polling.anchor, polling.span, polling.address = 0, 0, 0
        for n in range(3):
            thread.groups[n].committed, thread.groups[n].finished = 0, 0
        top = block.stacks + (index + 1) * block.stack_bytes
        thread.stack = new_fiber(machine, top, machine.kernel)


def _take_turns(machine: Machine, block: Block) -> None:
    """Give a turn to each thread of a block that is ready.

    A warp goes on as far as it can alone. So if a later warp uses what it loads from a place that
    this one stores to, the result is wrong, as it may be on a GPU.
    """
    machine.block, machine.signature.block = address_of(block), block.number
    block.rounds += 1
    for first in range(0, machine.thread_count, WARP):
        last, has_worked = min(first + WARP, machine.thread_count), False
        for _ in range(MOST_STEPS):
            for index in range(first, last):
                has_worked |= _take_turn(machine, thread_of(block, index))
            if not (machine.in_step and _step_on(machine, block, first, last)):
                break
        machine.progress |= has_worked and block.rounds > block.spins_until[first // WARP]


def _take_turn(machine: Machine, thread: Thread) -> bool:
    """Run a thread, if it is ready, until it next waits.

    The result says whether it did more than follow other warps from one barrier to the next.
    """
    if thread.state != State.READY:
        return False
    machine.thread, machine.signature.actor, thread.fuel = address_of(thread), thread.index, FUEL
    machine.time += 1
    resume(machine, thread)
    if machine.clocks.count > machine.clocks.limit:
        collect_garbage(machine)
    machine.switches += 1
    if machine.switches % SWITCHES_PER_PAUSE == 0:
        ask(machine, Request.PAUSE, 0, 0)
    return thread.state != State.BLOCK_BARRIER


def _step_on(machine: Machine, block: Block, first: int, last: int) -> bool:
    """Wake the lanes of a warp that wait only for each other, and return whether there are any."""
    woken = False
    for index in range(first, last):
        thread = thread_of(block, index)
        if thread.state > State.BLOCK_BARRIER:
            release_lanes(machine, thread, False)
            woken |= thread.state == State.READY
    return woken
