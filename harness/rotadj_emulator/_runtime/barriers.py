"""Where threads wait for each other: when each wait ends, and what it orders.

A block and a cluster have barriers. The lanes of a warp have meetings: shuffles, votes,
`__syncwarp` and products. If all of a meeting's lanes are running, they go straight on. Otherwise
they wait with their offers, since the others may come from another instruction.
"""

from rotadj_emulator._runtime import ordering
from rotadj_emulator._runtime.accesses import ACQUIRES
from rotadj_emulator._runtime.clocks import join
from rotadj_emulator._runtime.lanes import count, lanes_in, lowest
from rotadj_emulator._runtime.pointers import core, noinline
from rotadj_emulator._runtime.requests import Request, report
from rotadj_emulator._runtime.rows import ALL, LANES, ROW32, WARP
from rotadj_emulator._runtime.spinning import rest, spin
from rotadj_emulator._runtime.stamps import enter_lane
from rotadj_emulator._runtime.state import Machine, Offers, Warp, warp_of
from rotadj_emulator._runtime.sweeps import drop_log


def meet(machine: Machine, site: int, mask: int, orders: int) -> None:
    """Bring the running lanes to the meeting in `Warp.direct`. One that `orders` is a barrier."""
    warp = machine.warp
    named = warp.direct.lanes[lowest(mask)]
    if named & warp.live != mask or mask & (ROW32.load(warp.direct.lanes) != named):
        _wait(machine, warp, site, mask, orders)
    elif orders:
        _order(machine, warp, named, mask)
    else:
        ROW32.store(warp.direct.lanes, mask)
        warp.meeting = warp.direct


@noinline
def _wait(machine: Machine, warp: Warp, site: int, mask: int, orders: int) -> None:
    named, own = ROW32.load(warp.direct.lanes), ROW32.cast(1) << LANES
    for lane in lanes_in(mask & (named & own == 0)):
        enter_lane(machine, lane)
        report(machine, Request.OUTSIDE_MASK, site, warp.direct.lanes[lane])
        warp.has_strays = True
    ROW32.blend(warp.awaited, named | own, mask)
    ROW32.blend(warp.sites, site, mask)
    _pass_on(warp.pending, warp.direct, mask)
    warp.ready &= ~mask
    if orders:
        warp.syncing |= mask
    else:
        warp.exchanging |= mask


def _pass_on(target: Offers, source: Offers, mask: int) -> None:
    ROW32.blend(target.low, ROW32.load(source.low), mask)
    ROW32.blend(target.high, ROW32.load(source.high), mask)


@core
def _order(machine: Machine, warp: Warp, named: int, present: int) -> None:
    """Order what the named lanes have done before what the present ones do next."""
    if not machine.clocks.is_on:
        return
    if named & warp.lanes == warp.lanes and present == warp.live:
        warp.synced, clock = machine.time, ordering.shared_clock(machine, 0, warp, warp.lanes)
        machine.time += 1
    else:
        clock = ordering.with_lanes(machine, 0, warp, named)
        warp.learned = machine.time
    ordering.give_clock(warp, present, clock)


@noinline
def wake_meetings(machine: Machine, warp: Warp) -> None:
    """Wake each group of lanes whose members have all come or returned."""
    waiting = warp.syncing | warp.exchanging
    while waiting:
        waiting &= ~_wake_with(machine, warp, lowest(waiting), False)


def _wake_with(machine: Machine, warp: Warp, lane: int, by_force: bool) -> int:
    """Wake a lane and those that wait with it, if none is missing. Return those lanes."""
    named, orders = warp.awaited[lane], warp.syncing >> lane & 1
    present = (warp.syncing if orders else warp.exchanging) & (ROW32.load(warp.awaited) == named)
    if by_force or present == named & warp.live:
        if orders:
            _order(machine, warp, named, present)
        _pass_on(warp.given, warp.pending, present)
        ROW32.blend(warp.given.lanes, present, present)
        warp.syncing &= ~present
        warp.exchanging &= ~present
        warp.ready |= present
    return present


def gather(machine: Machine, site: int, mask: int, warps: int) -> bool:
    """Wait for all lanes of so many warps. The last to come get True, and do the work of all."""
    warp = machine.warp
    if warps == 1 and mask == ALL:
        return True
    warp.gathering |= mask
    warp.ready &= ~mask
    ROW32.blend(warp.sites, site, mask)
    first = warp.first // WARP // warps * warps
    for n in range(first, first + warps):
        other = warp_of(machine, n)
        if n >= machine.warp_count or other.gathering != ALL or ROW32.load(other.sites) != site:
            return False
    for n in range(first, first + warps):
        warp_of(machine, n).ready, warp_of(machine, n).gathering = ALL, 0
    if mask != ALL:  # The lanes that came earlier are now behind.
        warp.next_entry = 0
    return True


def wait_at_barrier(machine: Machine, site: int, mask: int, votes: int) -> None:
    """Stop the running lanes at a barrier. `machine.others` has its number and its count."""
    warp = machine.warp
    ROW32.blend(warp.sites, site, mask)
    ROW32.blend(warp.awaited, ROW32.load(machine.others[0]), mask)
    ROW32.blend(warp.expected, ROW32.load(machine.others[1]), mask)
    warp.votes = warp.votes & ~mask | votes & mask
    warp.at_barrier |= mask
    warp.ready &= ~mask


def arrive(machine: Machine, mask: int) -> None:
    """Arrive at a block's barrier without waiting, for `bar.arrive`, once the warp has met.

    A warp counts once, and passes on only what it has done before.
    """
    block, warp, lane = machine.block, machine.warp, lowest(mask)
    lanes, barrier = warp.meeting.lanes[lane], block.barriers[machine.others[0][lane]]
    if lowest(lanes) == lane:
        barrier.clock = ordering.with_lanes(machine, barrier.clock, warp, lanes)
        barrier.arrived += WARP
        machine.progress = True
        if barrier.arrived >= machine.others[1][lane]:
            barrier.arrived, barrier.clock = 0, 0


@noinline
def release(machine: Machine) -> None:
    """Wake the block's threads whose barrier is complete. If none can go on, report a deadlock."""
    numbers = 0
    for n in range(machine.warp_count):
        warp = warp_of(machine, n)
        waiting = warp.at_barrier
        while waiting:
            number = warp.awaited[lowest(waiting)]
            numbers |= 1 << number
            waiting &= ~_lanes_at(warp, number)
    for number in lanes_in(numbers):
        _release_barrier(machine, number, False)
    warps = machine.warp_count
    if not any(warp_of(machine, k).ready | warp_of(machine, k).resting for k in range(warps)):
        _break_deadlock(machine)


def _lanes_at(warp: Warp, number: int) -> int:
    return warp.at_barrier & (ROW32.load(warp.awaited) == number)


def _whole_warp_at(warp: Warp, number: int) -> int:
    """The lanes of a warp that wait at a barrier, if no other lane is still to come."""
    return warp.live if _lanes_at(warp, number) == warp.live else 0


@noinline
def _release_barrier(machine: Machine, number: int, by_force: bool) -> None:
    """Wake the threads at one of a block's barriers, if it is complete or `by_force`.

    A barrier waits for the warps that it counts, or else for all that have not returned.
    """
    barrier, present, votes, leader, expected = machine.block.barriers[number], 0, 0, 0, 0
    counted, learned = barrier.arrived, 0
    for n in range(machine.warp_count):
        warp = warp_of(machine, n)
        lanes = _lanes_at(warp, number)
        if lanes and not present:
            leader, expected = warp.first + lowest(lanes), warp.expected[lowest(lanes)]
        present, votes = present + count(lanes), votes + count(lanes & warp.votes)
        counted += WARP * (lanes != 0 and lanes == warp.live)
        learned = max(learned, warp.learned)
    everyone = machine.warp_count * WARP
    is_full = present == machine.block.running and expected <= everyone
    if not (is_full or by_force or 0 < expected <= counted):
        return
    if expected % WARP:
        _report_pair(machine, Request.BARRIER_COUNT, leader, leader, expected)
    if not expected:
        _check_arrivals(machine, leader, number)
    clock = barrier.clock
    if not expected or (expected >= everyone and not barrier.arrived):
        clock = _order_the_block(machine, clock)
        learned = machine.time if barrier.clock else learned
    else:
        for n in range(machine.warp_count):
            if lanes := _whole_warp_at(warp := warp_of(machine, n), number):
                clock = ordering.with_lanes(machine, clock, warp, lanes)
        learned = machine.time
    barrier.arrived, barrier.clock = 0, 0
    for n in range(machine.warp_count):
        warp = warp_of(machine, n)
        lanes = _lanes_at(warp, number)
        ROW32.blend(warp.last_access, 0, lanes)
        ROW32.blend(warp.expected, votes << 16 | present, lanes)
        warp.at_barrier &= ~lanes
        warp.ready |= lanes
        if clock and lanes:
            ordering.give_clock(warp, lanes, clock)
            warp.learned = max(warp.learned, learned)


def _order_the_block(machine: Machine, clock: int) -> int:
    """Order all that a block's threads have done, and add all that they know to a clock."""
    machine.block.barrier_time, machine.block.copies_done = machine.time, machine.time
    machine.time += 1
    drop_log(machine)
    for n in range(machine.warp_count):
        warp = warp_of(machine, n)
        if warp.copied > warp.copies_done:
            machine.block.copies_done = min(machine.block.copies_done, warp.copies_done)
        clock = ordering.shared_clock(machine, clock, warp, warp.lanes)
    return clock


def _site_of_thread(machine: Machine, index: int) -> int:
    return warp_of(machine, index // WARP).sites[index % WARP]


def _check_arrivals(machine: Machine, leader: int, number: int) -> None:
    """Report threads that went round the barrier at which `leader` waits, or wait at another."""
    site = _site_of_thread(machine, leader)
    own = machine.sites[site]
    for n in range(machine.warp_count):
        warp = warp_of(machine, n)
        for lane in lanes_in(warp.lanes & ~(warp.live & (ROW32.load(warp.sites) == site))):
            index, last, there = warp.first + lane, warp.last_access[lane] - 1, warp.sites[lane]
            if warp.live >> lane & 1:
                other = machine.sites[there]
                if own.bit and other.bit and own.is_aligned and other.is_aligned:
                    _report_pair(machine, Request.OTHER_BARRIER, leader, index, there)
            elif last >= 0 and machine.sites[last].beyond & own.bit:
                _report_pair(machine, Request.PASSED_BARRIER, leader, index, last)
            elif own.is_aligned and _whole_warp_at(warp, number):
                _report_pair(machine, Request.SKIPPED_BARRIER, leader, index, site)


@noinline
def _break_deadlock(machine: Machine) -> None:
    """Report the first thread that waits, and let it go on."""
    warp = warp_of(machine, 0)
    while not warp.live:
        warp = warp_of(machine, warp.first // WARP + 1)
    lane = lowest(warp.live)
    first, site, awaited = warp.first + lane, warp.sites[lane], warp.awaited[lane]
    other = first
    for n in range(machine.warp_count - 1, -1, -1):
        each = warp_of(machine, n)
        elsewhere = (ROW32.load(each.awaited) != awaited) & ~each.gathering
        elsewhere |= ROW32.load(each.sites) != site
        if each.live & elsewhere:
            other = each.first + lowest(each.live & elsewhere)
    _report_pair(machine, Request.DEADLOCK, first, other, _site_of_thread(machine, other))
    if warp.at_barrier >> lane & 1:
        _release_barrier(machine, awaited, True)
    elif warp.gathering >> lane & 1:
        warp.ready, warp.gathering = warp.gathering, 0
    else:
        _wake_with(machine, warp, lane, True)


@noinline
def _report_pair(machine: Machine, kind: Request, thread: int, other: int, site: int) -> None:
    """Report a fault between two threads of a block. `site` is where the other one is."""
    machine.thread, machine.signature.actor = machine.block.threads[thread], thread
    machine.report.other_actor, machine.report.other_site = other, site
    machine.report.other_block = machine.block.number
    report(machine, kind, _site_of_thread(machine, thread), 0)


def arrive_in_cluster(machine: Machine, access: int) -> None:
    """Arrive at the cluster's barrier without waiting, for `barrier.cluster.arrive`."""
    barrier = machine.leader.cluster.barrier
    clock = ordering.released(machine, access, ordering.FENCED_IN_BLOCK)
    barrier.clock = join(machine.clocks, barrier.clock, clock)
    barrier.arrived += 1
    machine.thread.cluster_phase += 1
    machine.progress = True


def wait_for_cluster(machine: Machine, site: int, mask: int) -> int:
    """Return whether every thread of the cluster has arrived or returned. If not, lanes rest."""
    cluster = machine.leader.cluster
    for lane in lanes_in(mask):
        enter_lane(machine, lane)
        if machine.thread.cluster_phase > cluster.phase:
            if cluster.barrier.arrived < cluster.running:
                spin(machine, site, False)
                return rest(machine, mask)
            cluster.completed, cluster.barrier.arrived = cluster.barrier.clock, 0
            cluster.phase += 1
        ordering.learn(machine, cluster.completed, ACQUIRES, 0)
    return True
