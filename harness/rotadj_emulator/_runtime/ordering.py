"""The happens-before relation of the PTX memory model, for threads and asynchronous operations.

Each thread has a clock with several views. `KNOWN` says, for each actor, up to when its accesses
happen before the thread's next one. The others say how much of that some fence has covered. All
views pass together along each edge: a barrier, or a release that an acquire observes.

A thread's own accesses, and those before the last full barrier of its block or its warp, are known
without the clock. So an ordinary kernel never makes one.
"""

from typing import Annotated

from rotadj_emulator._runtime import accesses, clocks, state
from rotadj_emulator._runtime.accesses import ACQUIRES, ACTORS, RELEASES, SCOPES, UPDATES, Actor
from rotadj_emulator._runtime.clocks import join, kept, part, with_part
from rotadj_emulator._runtime.lanes import lanes_in, lowest
from rotadj_emulator._runtime.pointers import core, noinline
from rotadj_emulator._runtime.records import Record
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.stamps import actor_in, block_of, time_in
from rotadj_emulator._runtime.state import MOST_THREADS, Block, Groups, Machine, Warp

KNOWN, FENCED_IN_BLOCK, FENCED_IN_CLUSTER, FENCED, PROXIED_GLOBAL, PROXIED_SHARED = range(6)
"""The views of a thread's clock: all that it knows, and what each kind of fence has covered."""

FLAGS, PROBES = 2**16, 8
"""The size of the table of `Flag`s, and how many places a look-up tries.

Locations that find no place share one more record, which may hide a race.
"""


class Flag(Record):
    """A location that atomic writes have released something to."""

    address: int
    time: int
    clocks: Annotated[list[int], SCOPES]
    """What may be acquired here within each scope."""
    groups: Annotated[list[int], SCOPES]
    """The block and the cluster that those clocks are for."""
    reader: int
    """The stamp of its last read. The writes that it saw come before whatever follows it."""
    lanes: int
    """The lanes of that reader's warp that have read it at the same time."""


def is_ordered(machine: Machine, stamp: int) -> bool:
    """Whether a stamped access of this launch happens before the running thread's next one."""
    block, thread, actor, time = machine.block, machine.thread, actor_in(stamp), time_in(stamp)
    may_be_known = actor == thread.index or (actor < MOST_THREADS and time <= block.barrier_time)
    may_be_known |= actor // WARP == thread.index // WARP and time <= thread.warp.synced
    if may_be_known and time >= block.started and block_of(machine, stamp) == block.number:
        return True
    return thread.knows.clock != 0 and is_in_view(machine, stamp, KNOWN)


@noinline
def is_in_view(machine: Machine, stamp: int, view: int) -> bool:
    """Whether one view of a thread's clock covers a stamped access."""
    known = part(machine.clocks, machine.thread.knows.clock, view)
    time = clocks.time_of(machine.clocks, known, _key(block_of(machine, stamp), actor_in(stamp)))
    return _relative(machine, time_in(stamp)) <= time


def _key(block: int, actor: int) -> int:
    """An actor's key in a clock, unique in the grid."""
    return block * ACTORS * MOST_THREADS + actor


def _relative(machine: Machine, time: int) -> int:
    """A time as clocks hold it, counted from the start of the launch."""
    return min(time - machine.launched + 1, clocks.NODE - 1)


def _tick(machine: Machine) -> int:
    """Return the clock time so far, and advance it so that every later access has a later one."""
    machine.time += 1
    return _relative(machine, machine.time - 1)


@core
def _knowing(machine: Machine, clock: int, value: int, key: int, spread: int) -> int:
    """A clock that also knows a value for all keys that are `key` but for `spread` last digits."""
    heap = machine.clocks
    for digit in range(spread, heap.depth):
        value = with_part(heap, 0, key >> digit * clocks.BITS & clocks.WIDTH - 1, value)
    return with_part(heap, clock, KNOWN, join(heap, part(heap, clock, KNOWN), value))


@core
def with_actor(machine: Machine, clock: int, block: Block, actor: int) -> int:
    """Add to a clock all that one actor has done so far."""
    if not machine.clocks.is_on:
        return 0
    return _knowing(machine, clock, _tick(machine), _key(block.number, actor), 0)


def with_warp(machine: Machine, clock: int, warp: Warp) -> int:
    """Add to a clock what a warp's last barrier has ordered, if that is later than its block's."""
    if warp.synced <= machine.block.barrier_time:
        return clock
    time, key = _relative(machine, warp.synced), _key(machine.block.number, warp.first)
    return _knowing(machine, clock, time, key, 1)


def shared_clock(machine: Machine, clock: int, warp: Warp, lanes: int) -> int:
    """Join the clocks of some of a warp's lanes into a clock."""
    last = 0
    for lane in lanes_in(lanes & warp.lanes if warp.has_clocks else 0):
        if warp.threads[lane].knows.clock != last:
            last = warp.threads[lane].knows.clock
            clock = join(machine.clocks, clock, last)
    return clock


def give_clock(warp: Warp, lanes: int, clock: int) -> None:
    """Make a clock that of some lanes, unless it is empty."""
    if clock:
        warp.is_dirty, warp.has_clocks = True, True
        for lane in lanes_in(lanes):
            warp.threads[lane].knows.clock = clock


@core
def with_lanes(machine: Machine, clock: int, warp: Warp, lanes: int) -> int:
    """Add to a clock all that some lanes of a warp have done so far, and all that they know."""
    if not machine.clocks.is_on:
        return 0
    clock = with_warp(machine, shared_clock(machine, clock, warp, lanes), warp)
    own = clocks.of_lanes(machine.clocks, _tick(machine), lanes)
    return _knowing(machine, clock, own, _key(machine.block.number, warp.first), 1)


@core
def snapshot(machine: Machine) -> int:
    """The running thread's clock with all that it knows without one, for others to take over."""
    block, thread = machine.block, machine.thread
    clock = with_warp(machine, thread.knows.clock, thread.warp)
    clock = with_actor(machine, clock, block, thread.index)
    if not machine.clocks.is_on or block.barrier_time < block.started:
        return clock
    time = _relative(machine, block.barrier_time)
    return _knowing(machine, clock, time, _key(block.number, 0), 2)


@core
def released(machine: Machine, access: int, view: int) -> int:
    """The clock that a write passes on: all if it releases, and else what a fence has covered."""
    heap = machine.clocks
    clock = snapshot(machine) if access & RELEASES else machine.thread.knows.clock
    if not (known := part(heap, clock, KNOWN if access & RELEASES else view)):
        return 0
    return with_part(heap, with_part(heap, clock, KNOWN, known), FENCED_IN_BLOCK, known)


def scope_of(access: int) -> int:
    return 0 if access & accesses.IN_BLOCK else 1 if access & accesses.IN_CLUSTER else 2


def group_of(machine: Machine, block: int, scope: int) -> int:
    """A number that two blocks share if one scope holds them both."""
    if scope != 1:
        return 0 if scope else block
    x, y = block % machine.grid_x, block // machine.grid_x % machine.grid_y
    z = block // (machine.grid_x * machine.grid_y) % machine.cluster_z
    inside = x % machine.cluster_x + machine.grid_x * (y % machine.cluster_y + machine.grid_y * z)
    return block - inside


def learn(machine: Machine, clock: int, access: int, scope: int) -> None:
    """Join a clock into a thread's: at once if the access acquires, or at a fence of the scope."""
    thread, knows = machine.thread, machine.thread.knows
    if not access & ACQUIRES:
        knows.seen[scope] = join(machine.clocks, knows.seen[scope], clock)
        return
    clock = join(machine.clocks, knows.clock, clock)
    if clock != knows.clock:  # It may know of other threads, which the filter must be told.
        give_clock(thread.warp, 1 << thread.index % WARP, clock)
        thread.warp.learned = machine.time


@noinline
def fence(machine: Machine, access: int) -> None:
    """Acquire what the thread's relaxed reads have seen, and make later atomic writes release."""
    for scope in range(scope_of(access) + 1 if access & ACQUIRES else 0):
        learn(machine, machine.thread.knows.seen[scope], access, scope)
    if access & RELEASES:
        cover(machine, FENCED_IN_BLOCK, FENCED_IN_BLOCK + scope_of(access))


@noinline
def cover(machine: Machine, first: int, last: int) -> None:
    """Note in a range of views that a fence has covered all that the running thread knows."""
    thread, heap = machine.thread, machine.clocks
    known, clock = part(heap, snapshot(machine), KNOWN), thread.knows.clock
    for view in range(first, last + 1):
        clock = with_part(heap, clock, view, known)
    give_clock(thread.warp, 1 << thread.index % WARP, clock)


@noinline
def flag_at(machine: Machine, address: int, since: int, creates: bool) -> Flag | None:
    """A location's `Flag`, unless it has none from `since` on and gets none."""
    heap = machine.clocks
    if not (heap.has_flags or creates):
        return None
    flag = Flag.at(heap.flags, FLAGS)
    for probe in range(PROBES):
        each = Flag.at(heap.flags, (address * state.MIXER >> 32) + probe & FLAGS - 1)
        if each.address == address or each.time < machine.launched:
            flag = each
            break
    if flag.time < (since if flag.address == address else machine.launched):
        if not creates:
            return None
        flag.address, flag.time, heap.has_flags = address, machine.time, True
        flag.clocks[0], flag.clocks[1], flag.clocks[2], flag.reader = 0, 0, 0, 0
    return flag


@noinline
def observe(machine: Machine, flag: Flag, access: int) -> None:
    """Let an atomic read learn what has been released to its location, as far as its scope goes.

    Beyond the model, the first count after a fence acquires too. NVIDIA's samples find the last
    block to finish in that way, and read the others' results with no second fence.
    """
    knows, heap = machine.thread.knows, machine.clocks
    if access & accesses.COUNTS and part(heap, knows.clock, FENCED) != knows.published:
        access |= ACQUIRES
    for scope in range(scope_of(access) + 1):
        if flag.groups[scope] == group_of(machine, machine.block.number, scope):
            learn(machine, flag.clocks[scope], access, scope)


@noinline
def publish(machine: Machine, address: int, access: int, since: int) -> None:
    """Record what an atomic write releases. A store replaces a `Flag`'s clocks; an update adds."""
    heap, knows = machine.clocks, machine.thread.knows
    knows.published = part(heap, knows.clock, FENCED)
    clock = released(machine, access, FENCED_IN_BLOCK)
    if not (flag := flag_at(machine, address, since, clock != 0)):
        return
    for scope in range(SCOPES):
        if scope > scope_of(access):
            clock = 0
        elif scope and not access & RELEASES:
            clock = released(machine, access, FENCED_IN_BLOCK + scope)
        group = group_of(machine, machine.block.number, scope)
        adds = (access & UPDATES or flag.address != address) and flag.groups[scope] == group
        flag.clocks[scope] = join(heap, flag.clocks[scope] if adds else 0, clock)
        flag.groups[scope] = group


def groups_of(warp: Warp, lane: int, kind: int) -> Groups:
    """A lane's groups for one kind of `Actor`. The two sides of a bulk copy share theirs."""
    return warp.threads[lane].groups[kind // 2]


def products_finished(machine: Machine, lanes: int) -> int:
    return groups_of(machine.warp, lowest(lanes), Actor.PRODUCT).finished


def commit(machine: Machine, lanes: int, kind: int) -> None:
    """Close a group of each lane's asynchronous operations. It may be empty."""
    warp = machine.warp
    for lane in lanes_in(lanes):
        groups = groups_of(warp, lane, kind)
        groups.times[groups.committed % state.GROUPS_KEPT] = machine.time
        groups.committed += 1
    warp.is_dirty = True
    machine.time += 1


def wait_for_groups(machine: Machine, lanes: int, kind: int, pending: int) -> None:
    """Order all but the latest groups before each lane's next access."""
    warp = machine.warp
    # Lanes that wait for one time, with one clock, go on to share a clock.
    alike, shared_time, shared_clock = 0, 0, 0
    for lane in lanes_in(lanes):
        groups, clock = groups_of(warp, lane, kind), warp.threads[lane].knows.clock
        if pending < min(groups.committed, state.GROUPS_KEPT):
            time = groups.times[(groups.committed - 1 - pending) % state.GROUPS_KEPT]
            groups.finished = max(groups.finished, time)
            if time != shared_time or clock != shared_clock:
                _follow(machine, alike, kind, shared_clock, shared_time)
                alike, shared_time, shared_clock = 0, time, clock
            alike |= 1 << lane
    _follow(machine, alike, kind, shared_clock, shared_time)
    if kind == Actor.COPY:
        warp.copies_done = machine.time - 1
        for lane in lanes_in(warp.copiers):
            warp.copies_done = min(warp.copies_done, groups_of(warp, lane, kind).finished)


@noinline
def _follow(machine: Machine, lanes: int, kind: int, clock: int, time: int) -> None:
    """Give lanes a clock that also knows of their own operations of a kind, up to a time."""
    first, heap, time = machine.warp.first, machine.clocks, _relative(machine, time)
    if not (lanes and heap.has_async):
        return
    for each in range(Actor.BULK_READ if kind == Actor.BULK_WRITE else kind, kind + 1):
        key = _key(machine.block.number, each * MOST_THREADS)
        if kind == Actor.PRODUCT:
            clock = _knowing(machine, clock, time, key + first // state.WARP_GROUP, 0)
        else:
            clock = _knowing(machine, clock, clocks.of_lanes(heap, time, lanes), key + first, 1)
    give_clock(machine.warp, lanes, clock)


@noinline
def collect_garbage(machine: Machine) -> None:
    """Keep only the clocks that are in use. No suspended function may hold one."""
    heap = machine.clocks
    clocks.start_afresh(heap)
    for number in range(machine.slots * machine.cluster_size):
        block = machine.blocks[number]
        block.cluster.barrier.clock = kept(heap, block.cluster.barrier.clock)
        block.cluster.completed = kept(heap, block.cluster.completed)
        for n in range(state.MOST_BARRIERS):
            block.barriers[n].clock = kept(heap, block.barriers[n].clock)
        for n in range(block.mbarrier_count):
            each = block.mbarriers[n]
            each.clock, each.completed = kept(heap, each.clock), kept(heap, each.completed)
        for n in range(machine.thread_count):
            knows = block.threads[n].knows
            knows.clock, knows.published = kept(heap, knows.clock), kept(heap, knows.published)
            for scope in range(SCOPES):
                knows.seen[scope] = kept(heap, knows.seen[scope])
        heap.limit += machine.thread_count
    for n in range(FLAGS + 1 if heap.has_flags else 0):
        flag = Flag.at(heap.flags, n)
        for scope in range(SCOPES if flag.time >= machine.launched else 0):
            flag.clocks[scope] = kept(heap, flag.clocks[scope])
