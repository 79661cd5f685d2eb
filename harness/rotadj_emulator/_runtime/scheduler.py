"""Running a grid: each warp until it has to wait, and each block until it waits for another.

Each lane has a program counter. Of a warp's ready lanes, those with the lowest one run, and merge
with the lanes that they reach.

A slot is the memory for one resident cluster, which is usually one block. The blocks of an ordinary
launch run one after another, in one slot. A block that spins on global memory keeps its slot, and
the next one gets a new slot, up to what the card can hold. In a small grid a block also steps back
before it writes a flag, and the waiting blocks poll after each such write. So each wait ends as
early as it can.

A launch's seed chooses the order in which blocks start and warps take their turns.
"""

from rotadj_emulator._runtime import state
from rotadj_emulator._runtime.accesses import Actor
from rotadj_emulator._runtime.barriers import release, wake_meetings
from rotadj_emulator._runtime.cells import EARLY
from rotadj_emulator._runtime.clocks import start_afresh
from rotadj_emulator._runtime.detectors import Extent, Shadow
from rotadj_emulator._runtime.lanes import lanes_in, lowest, select
from rotadj_emulator._runtime.ordering import collect_garbage, is_ordered
from rotadj_emulator._runtime.pointers import Byte, Word, address_of, call, fill, noinline
from rotadj_emulator._runtime.races import report_with
from rotadj_emulator._runtime.requests import Request, ask
from rotadj_emulator._runtime.rows import ROW32, ROW64, WARP
from rotadj_emulator._runtime.spinning import FUEL
from rotadj_emulator._runtime.stamps import SITES, sign_for, time_in
from rotadj_emulator._runtime.state import Block, Machine, Thread, Warp, warp_of
from rotadj_emulator._runtime.sweeps import drop_log, flush_log

PATIENCE, LEAST_ROUNDS = 2**21, 16
"""The turns with no progress, and the rounds of each block, after which a wait is a deadlock."""

SMALL_GRID, DEFERRALS = 64, 256
"""The largest grid whose blocks step back before they write a flag, and how often they may."""

WORK_PER_PAUSE = 2**14
"""The turns and loop iterations between two chances for Python to see a Ctrl-C."""

_NOWHERE = 2**31 - 1


def run_grid(machine: Machine) -> int:
    """Run the clusters of a launch that Python gives to this core."""
    machine.time += 1
    machine.launched, machine.idle_turns, machine.epochs.count = machine.time, 0, 0
    machine.signature.block, machine.signature.kind = -1, Actor.THREAD
    machine.shuffled_from, machine.undefined = -1, 0
    start_afresh(machine.clocks)
    drop_log(machine)
    is_small = machine.grid_x * machine.grid_y * machine.grid_z <= SMALL_GRID
    machine.deferrals = DEFERRALS * (is_small and machine.clocks.is_on)
    _init_slot(machine, 0)
    is_waiting, most = True, 1
    while is_waiting:
        is_waiting, slot, started = False, 0, machine.next_cluster
        while slot < machine.slots or ((slot < most or is_small) and _open_a_slot(machine)):
            is_waiting |= _run_slot(machine, slot)
            for other in range(machine.slots if machine.deferrals else 0):
                if other != slot and _first_in(machine, other).cluster.spins:
                    is_waiting |= _run_slot(machine, other)
            slot += 1
        # More slots are opened only while those that there are start nothing new.
        most = 2 * slot if machine.next_cluster == started else slot
    return ask(machine, Request.DONE, 0, 0)


def _first_in(machine: Machine, slot: int) -> Block:
    return machine.blocks[slot * machine.cluster_size]


def _has_more(machine: Machine) -> bool:
    """Whether any cluster has yet to start."""
    if machine.next_cluster == machine.last_cluster and machine.may_get_more:
        ask(machine, Request.CLUSTERS, 0, 0)
    return machine.next_cluster < machine.last_cluster


def _open_a_slot(machine: Machine) -> bool:
    """Ask Python for a slot for one more cluster, and return whether there is one."""
    if machine.is_full or not _has_more(machine):
        return False
    ask(machine, Request.SLOT, 0, 0)
    if not machine.is_full:
        _init_slot(machine, machine.slots - 1)
    return not machine.is_full


@noinline
def _init_slot(machine: Machine, slot: int) -> None:
    """Give the warps and threads of a new slot what stays the same from block to block."""
    for rank in range(machine.cluster_size):
        block = machine.block = machine.blocks[slot * machine.cluster_size + rank]
        block.rank, block.cluster.running, block.cluster.extents = rank, 0, Extent.at(0)
        x, y, z = 0, 0, 0
        for index in range(machine.thread_count):
            thread, warp = block.threads[index], warp_of(machine, index // WARP)
            lane, start = index % WARP, index * machine.local_bytes
            warp.x[lane], warp.y[lane], warp.z[lane] = x, y, z
            warp.first, warp.lanes, warp.is_dirty, warp.never = index - lane, (2 << lane) - 1, 1, 0
            thread.index, thread.block, thread.warp = index, block, warp
            thread.local.start, thread.local.shadow = block.local_window + start, Shadow.at(0)
            thread.local.is_shared, warp.threads = False, block.threads[index - lane :]
            thread.local.written = block.local_written and block.local_written + start
            x += 1
            if x == machine.block_dim_x:
                x, y = 0, y + 1
            if y == machine.block_dim_y:
                y, z = 0, z + 1


@noinline
def _run_slot(machine: Machine, slot: int) -> bool:
    """Run clusters in one slot, and return whether the last of them has yet to finish."""
    machine.leader, cluster = _first_in(machine, slot), _first_in(machine, slot).cluster
    cluster.spins = False
    while cluster.running or _has_more(machine):
        if not cluster.running:
            _start_cluster(machine)
        machine.progress, machine.waits_for_others, machine.defers = False, False, False
        for rank in range(machine.cluster_size):
            block = Block.at(address_of(machine.leader), rank)
            if block.running:
                _take_turns(machine, block)
                if block.running:
                    release(machine)
                else:
                    _check_block_exit(machine)
        turns = min(machine.thread_count, state.WARP_GROUP) * machine.cluster_size
        machine.idle_turns += turns
        patience = PATIENCE + LEAST_ROUNDS * machine.slots * turns
        if machine.progress:
            machine.idle_turns, machine.spinner = 0, 0
        elif machine.spinner and machine.idle_turns > patience:
            has_more, machine.thread = _has_more(machine), Thread.at(machine.spinner)
            ask(machine, Request.STALLED, machine.spin_site, has_more)
        cluster.spins = machine.waits_for_others and not (machine.progress or machine.defers)
        if cluster.spins or machine.defers:
            flush_log(machine)
            return True
    return False


def _check_block_exit(machine: Machine) -> None:
    """Report a block whose end is not ordered after another block's use of its shared memory."""
    drop_log(machine)
    block, signature = machine.block, machine.signature
    if time_in(block.visitor) < block.started:
        return
    for index in range(machine.thread_count):
        machine.thread = block.threads[index]
        if is_ordered(machine, block.visitor):
            return
    machine.thread, signature.actor, signature.site = block.threads[0], 0, block.visitor & SITES
    report_with(machine, Request.EARLY_END, block.visitor, 0)


@noinline
def _start_cluster(machine: Machine) -> None:
    cluster, number = machine.leader.cluster, _cluster_at(machine, machine.next_cluster)
    across, down = machine.grid_x // machine.cluster_x, machine.grid_y // machine.cluster_y
    machine.next_cluster += 1
    machine.time += 1
    for rank in range(machine.cluster_size):
        block, layer = Block.at(address_of(machine.leader), rank), rank // machine.cluster_x
        block.x = number % across * machine.cluster_x + rank % machine.cluster_x
        block.y = number // across % down * machine.cluster_y + layer % machine.cluster_y
        block.z = number // (across * down) * machine.cluster_z + layer // machine.cluster_y
        _start_block(machine, block)
    cluster.running = machine.thread_count * machine.cluster_size
    cluster.is_early = machine.overlaps
    extent = cluster.extents
    while extent:
        if extent.written:
            fill(extent.written, extent.stop - extent.start, 0)
            fill(extent.start, extent.stop - extent.start, state.BLANK)
        extent.written_to, extent = extent.start, extent.following


def _start_block(machine: Machine, block: Block) -> None:
    machine.block = block
    block.number = block.x + machine.grid_x * (block.y + machine.grid_y * block.z)
    block.started, block.running, block.copies_done = machine.time, machine.thread_count, 0
    block.barrier_time, block.mbarrier_count, block.rounds, block.visitor = 0, 0, 0, 0
    cluster, block.spare_registers = block.cluster, 0
    _order_warps(machine, block)
    cluster.phase, cluster.completed, cluster.barrier.arrived, cluster.barrier.clock = 0, 0, 0, 0
    fill(block.barriers, state.MOST_BARRIERS * state.Barrier.dtype.itemsize, 0)
    for n in range(machine.warp_count):
        _start_warp(machine, warp_of(machine, n))


def _start_warp(machine: Machine, warp: Warp) -> None:
    warp.live, warp.ready, warp.resting, warp.spinning = warp.lanes, warp.lanes, 0, 0
    warp.at_barrier, warp.syncing, warp.exchanging, warp.gathering = 0, 0, 0, 0
    warp.needs_fence, warp.has_waited, warp.carry, warp.spins_until = warp.lanes, 0, 0, 0
    warp.phase, warp.synced, warp.learned, warp.registers = 0, 0, 0, machine.registers
    warp.copiers, warp.copied, warp.copies_done, warp.has_strays = 0, 0, 0, False
    ROW32.store(warp.pcs, machine.entry)
    ROW32.store(warp.last_access, 0)
    if machine.polls:
        ROW64.store(warp.trails, 0)
    if machine.blank_bytes:
        fill(address_of(warp) + state.ROWS, machine.blank_bytes, 0)
    for lane in lanes_in(warp.lanes if warp.is_dirty else 0):
        thread = warp.threads[lane]
        thread.local.stop, thread.spilled = thread.local.start, 0
        thread.cluster_phase, thread.bulk_time = 0, 0
        fill(thread.knows, state.Knowledge.dtype.itemsize, 0)
        fill(thread.polling, state.Polling.dtype.itemsize, 0)
        for n in range(3):
            thread.groups[n].committed, thread.groups[n].finished = 0, 0
    warp.is_dirty, warp.has_clocks = False, False


def _take_turns(machine: Machine, block: Block) -> None:
    """Give a turn to each warp of a block.

    A warp goes on as far as it can alone. So if a later warp uses what it loads from a place that
    this one stores to, the result is wrong, as it may be on a GPU.
    """
    machine.block = block
    machine.mode_scale = EARLY if machine.leader.cluster.is_early else 1
    block.rounds += 1
    for n in range(machine.warp_count):
        warp = warp_of(machine, block.order[n])
        if lanes := warp.ready | warp.resting:
            warp.ready, warp.resting = lanes, 0
            sign_for(machine, block.number, warp.phase)
            _take_turn(machine, warp)
            # Following other warps from one barrier to the next is no progress.
            machine.progress |= lanes & ~warp.at_barrier != 0 and block.rounds > warp.spins_until


def _take_turn(machine: Machine, warp: Warp) -> None:
    """Run a warp's lanes until all of them wait or rest, or its fuel runs out."""
    machine.warp, warp.fuel = warp, FUEL
    while warp.ready and warp.fuel > 0:
        pcs = ROW32.load(warp.pcs)
        pc, mask, others = warp.pcs[lowest(warp.ready)], warp.ready, _NOWHERE
        if mask & (pcs != pc):
            pcs = select(mask, pcs, _NOWHERE)
            pc = min(pcs)
            mask, others = pcs == pc, min(select(pcs == pc, _NOWHERE, pcs))
        entry, warp.next_entry = machine.code + pc, machine.code + others
        warp.meeting = warp.given
        call(Word.at(entry).value, entry, warp, mask, machine)
        if not warp.ready and warp.syncing | warp.exchanging:
            wake_meetings(machine, warp)
    if machine.clocks.count > machine.clocks.limit:
        collect_garbage(machine)
    machine.work += 1 + FUEL - warp.fuel
    if machine.work > WORK_PER_PAUSE:
        machine.work = 0
        ask(machine, Request.PAUSE, 0, 0)


def _cluster_at(machine: Machine, place: int) -> int:
    """The cluster that starts at a place in the sequence.

    Only those change places that any card would hold together, so a wait for an earlier one ends.
    """
    if not machine.seed:
        return place
    width = max(min(machine.multiprocessors, state.MOST_SHUFFLED) // machine.cluster_size, 1)
    first = place - place % width
    if first != machine.shuffled_from:
        clusters = machine.grid_x * machine.grid_y * machine.grid_z // machine.cluster_size
        _shuffle(address_of(machine.order), min(width, clusters - first), machine.seed + first)
        machine.shuffled_from = first
    return first + machine.order[place - first]


def _order_warps(machine: Machine, block: Block) -> None:
    last = machine.warp_count - 1
    _shuffle(address_of(block.order), last + 1, machine.seed and ~machine.seed - block.number)
    # The first warp makes a block's scalar stores, so another must come after it to see them.
    if machine.in_step and block.order[last] == 0:
        block.order[last], block.order[0] = block.order[0], 0


@noinline
def _shuffle(order: int, count: int, seed: int) -> None:
    """Write the numbers up to `count` in a random order, or in their own if the seed is 0."""
    for n in range(count):
        other = n
        if seed:
            seed = (seed ^ seed >> 31) * state.MIXER + 1
            seed = (seed ^ seed >> 29) * state.MIXER | 1
            other = (seed >> 32 & 0xFFFF) * (n + 1) >> 16
        Byte.at(order + n).value = Byte.at(order + other).value
        Byte.at(order + other).value = n
