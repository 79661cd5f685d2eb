"""The barriers of a warp, a block and a cluster: when each lets go, and what it orders."""

from rotadj_emulator._runtime.clocks import join
from rotadj_emulator._runtime.fibers import report
from rotadj_emulator._runtime.ordering import (
    FENCED_IN_BLOCK,
    learn,
    released,
    with_lanes,
)
from rotadj_emulator._runtime.pointers import (
    address_of,
    first_of_cluster,
    rarely,
    site_of,
    thread_of,
)
from rotadj_emulator._runtime.spinning import spin
from rotadj_emulator._runtime.state import (
    ACQUIRES,
    MOST_BARRIERS,
    WARP,
    Block,
    Machine,
    Request,
    State,
    Thread,
)
from rotadj_emulator._runtime.threads import wait

_ALL_LANES = 2**WARP - 1


@rarely
def release(machine: Machine, block: Block) -> None:
    """Wake a block's threads whose wait is over. If none can go on, report a deadlock."""
    barriers = 0
    for index in range(machine.thread_count):
        thread = thread_of(block, index)
        if thread.state == State.BLOCK_BARRIER:
            barriers |= 1 << thread.mask
        elif thread.state > State.BLOCK_BARRIER:
            release_lanes(machine, thread, False)
    for barrier in range(MOST_BARRIERS):
        if barriers >> barrier & 1:
            _release_barrier(machine, block, barrier, False)
    for index in range(machine.thread_count):
        if thread_of(block, index).state == State.READY:
            return
    _break_deadlock(machine, block)


@rarely
def release_lanes(machine: Machine, thread: Thread, by_force: bool) -> None:
    """Wake a thread and the lanes that it waits for, if each of them has come or returned."""
    block, first = Block.at(thread.block), thread.index - thread.index % WARP
    state, lanes = thread.state, 0
    for lane in range(min(WARP, machine.thread_count - first)):
        other = thread_of(block, first + lane)
        if state == State.CONVERGENCE:
            lanes |= (other.state == state and other.site == thread.site) << lane
        elif thread.mask >> lane & 1 and other.state != State.FINISHED:
            if other.state == state and other.mask == thread.mask:
                lanes |= 1 << lane
            elif not by_force:
                return
    clock = with_lanes(machine, 0, block, first, thread.mask) if state == State.WARP_BARRIER else 0
    for lane in range(WARP):
        if lanes >> lane & 1:
            other = thread_of(block, first + lane)
            other.state, other.mask, other.given = State.READY, lanes, other.offer
            other.knows.clock = clock or other.knows.clock


@rarely
def arrive(machine: Machine, site: int, number: int, expected: int) -> int:
    """Arrive at a block's barrier without waiting, for `bar.arrive`.

    A warp counts once, and passes on only what it has done before.
    """
    thread, block = Thread.at(machine.thread), Block.at(machine.block)
    wait(machine, State.EXCHANGE, site, _ALL_LANES, 0, 0)
    lane, barrier = thread.index % WARP, block.barriers[number]
    if not thread.mask & (1 << lane) - 1:
        barrier.clock = with_lanes(machine, barrier.clock, block, thread.index - lane, thread.mask)
        barrier.arrived += WARP
        machine.progress = True
        if barrier.arrived >= expected:
            barrier.arrived, barrier.clock = 0, 0
    return 0


def _lanes_in(machine: Machine, block: Block, first: int, number: int) -> int:
    """The lanes of a warp that wait at a barrier, if no other lane is still to come."""
    lanes = 0
    for lane in range(min(WARP, machine.thread_count - first)):
        thread = thread_of(block, first + lane)
        if thread.state == State.BLOCK_BARRIER and thread.mask == number:
            lanes |= 1 << lane
        elif thread.state != State.FINISHED:
            return 0
    return lanes


@rarely
def _release_barrier(machine: Machine, block: Block, number: int, by_force: bool) -> None:
    """Wake the threads at one of a block's barriers, if it is complete or `by_force`.

    A barrier waits for the warps that it counts, or else for all that have not returned.
    """
    barrier, present, votes, leader = block.barriers[number], 0, 0, thread_of(block, 0)
    for index in range(machine.thread_count):
        thread = thread_of(block, index)
        if thread.state == State.BLOCK_BARRIER and thread.mask == number:
            if not present:
                leader = thread
            present, votes = present + 1, votes + thread.offer
    expected = leader.expected
    everyone = (machine.thread_count + WARP - 1) // WARP * WARP
    is_full = present == block.running and expected <= everyone
    if not (is_full or by_force):
        count = barrier.arrived
        for first in range(0, machine.thread_count if expected else 0, WARP):
            count += WARP * (_lanes_in(machine, block, first, number) != 0)
        if not expected or count < expected:
            return
    if expected % WARP:
        _report_pair(machine, Request.BARRIER_COUNT, leader, leader, expected)
    if not expected:
        _check_attendance(machine, block, leader)
    clock = barrier.clock
    if not expected or (expected >= everyone and not barrier.arrived):
        block.barrier_time = machine.time
        for index in range(machine.thread_count):
            clock = join(machine.clocks, clock, thread_of(block, index).knows.clock)
    else:
        for first in range(0, machine.thread_count, WARP):
            lanes = _lanes_in(machine, block, first, number)
            clock = with_lanes(machine, clock, block, first, lanes) if lanes else clock
    barrier.arrived, barrier.clock = 0, 0
    for index in range(machine.thread_count):
        thread = thread_of(block, index)
        if thread.state == State.BLOCK_BARRIER and thread.mask == number:
            thread.state, thread.offer, thread.expected = State.READY, votes, present
            thread.last_access, thread.knows.clock = -1, clock or thread.knows.clock


def _check_attendance(machine: Machine, block: Block, leader: Thread) -> None:
    """Report threads that went round the barrier at which `leader` waits, or wait at another."""
    own = site_of(machine, leader.site)
    for index in range(machine.thread_count):
        thread = thread_of(block, index)
        if thread.state == State.FINISHED:
            if thread.last_access >= 0 and site_of(machine, thread.last_access).beyond & own.bit:
                _report_pair(machine, Request.PASSED_BARRIER, leader, thread, thread.last_access)
            elif own.is_aligned and _lanes_in(machine, block, index - index % WARP, leader.mask):
                _report_pair(machine, Request.SKIPPED_BARRIER, leader, thread, leader.site)
        elif thread.site != leader.site:
            other = site_of(machine, thread.site)
            if own.bit and other.bit and own.is_aligned and other.is_aligned:
                _report_pair(machine, Request.OTHER_BARRIER, leader, thread, thread.site)


@rarely
def _break_deadlock(machine: Machine, block: Block) -> None:
    """Report the first thread that waits, and let it go on."""
    first = 0
    while thread_of(block, first).state == State.FINISHED:
        first += 1
    thread, other = thread_of(block, first), thread_of(block, first)
    for index in range(first, machine.thread_count):
        each = thread_of(block, index)
        if each.state != State.FINISHED and (each.site != thread.site or each.mask != thread.mask):
            other = each
            break
    _report_pair(machine, Request.DEADLOCK, thread, other, other.site)
    if thread.state == State.BLOCK_BARRIER:
        _release_barrier(machine, block, thread.mask, True)
    elif thread.state == State.GATHERING:
        thread.state = State.READY
    else:
        release_lanes(machine, thread, True)


@rarely
def _report_pair(machine: Machine, kind: Request, thread: Thread, other: Thread, site: int) -> None:
    """Report a fault between two threads of a block. `site` is where the other one is."""
    machine.thread, machine.report.other_actor = address_of(thread), other.index
    machine.report.other_block, machine.report.other_site = Block.at(thread.block).number, site
    report(machine, kind, thread.site, 0)


def arrive_in_cluster(machine: Machine, access: int) -> int:
    """Arrive at the cluster's barrier without waiting, for `barrier.cluster.arrive`."""
    thread = Thread.at(machine.thread)
    barrier = first_of_cluster(Block.at(thread.block)).cluster.barrier
    given = released(machine, thread, access, FENCED_IN_BLOCK)
    barrier.clock = join(machine.clocks, barrier.clock, given)
    barrier.arrived += 1
    thread.cluster_phase += 1
    machine.progress = True
    return 0


def wait_for_cluster(machine: Machine, site: int) -> int:
    """Wait until every thread of the cluster has arrived or returned."""
    thread = Thread.at(machine.thread)
    cluster = first_of_cluster(Block.at(thread.block)).cluster
    while thread.cluster_phase > cluster.phase:
        if cluster.barrier.arrived >= cluster.running:
            cluster.completed, cluster.barrier.arrived = cluster.barrier.clock, 0
            cluster.phase += 1
        else:
            spin(machine, thread, site, False)
            wait(machine, State.READY, site, 0, 0, 0)
    learn(machine, thread, cluster.completed, ACQUIRES)
    return 0
