"""Running a grid: one block at a time, and in a block each thread until it has to wait."""

from rotadj_emulator._runtime.fibers import ask, new_fiber, report, resume, suspend
from rotadj_emulator._runtime.pointers import (
    Machine,
    Thread,
    address_of,
    extent_of,
    fill,
    rarely,
    site_of,
    thread_at,
    thread_of,
)
from rotadj_emulator._runtime.state import (
    DEPTH,
    LOCAL_BYTES,
    MOST_BARRIERS,
    SHUFFLES,
    STACK_BYTES,
    STACK_RESERVE,
    WARP,
    Request,
    State,
)

FUEL = 256
"""The loop iterations in a thread's turn. A thread that spins must let the others run."""

MOST_STEPS = 256
"""How often a warp that keeps in step may go on before the next warp has its turn."""

ABSENT = 2**32 - 1
"""What a shuffle gets from a lane that takes no part. As a float it is a NaN."""

_UP, _DOWN, _INDEX = map(SHUFFLES.index, ("up", "down", "idx"))

SWITCHES_PER_PAUSE = 2**15


def run_grid(machine: Machine) -> int:
    machine.launched = machine.time + 1
    width, height = machine.block_dim_x, machine.block_dim_y
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        thread.x, thread.y = index % width, index // width % height
        thread.index, thread.z = index, index // (width * height)
        thread.stack_limit = machine.stacks + index * STACK_BYTES + STACK_RESERVE
        thread.local.start = machine.local_window + index * LOCAL_BYTES
        thread.local.written = machine.local_written and machine.local_written + index * LOCAL_BYTES
    for block in range(machine.first_block, machine.grid_x * machine.grid_y * machine.grid_z):
        machine.block, machine.block_x = block, block % machine.grid_x
        machine.block_y = block // machine.grid_x % machine.grid_y
        machine.block_z = block // (machine.grid_x * machine.grid_y)
        _start_block(machine)
        while _take_turns(machine):
            _release(machine)
    ask(machine, Request.DONE, 0, 0)
    return 0


def wait(machine: Machine, state: int, site: int, mask: int, expected: int, offer: int) -> int:
    """Suspend the running thread. Kernels call this at barriers, in long loops and at their end."""
    thread = thread_at(machine.thread)
    names_lanes = state == State.WARP_BARRIER or state == State.EXCHANGE
    if names_lanes and not mask >> thread.index % WARP & 1:
        report(machine, Request.OUTSIDE_MASK, site, mask)
        mask |= 1 << thread.index % WARP
    thread.state, thread.site, thread.mask = state, site, mask
    thread.expected, thread.offer = expected, offer
    suspend(machine, thread)
    return 0


def shuffle(
    machine: Machine, site: int, mode: int, offer: int, distance: int, control: int, mask: int
) -> int:
    """Another lane's 32 bits, and above them whether that lane is in range."""
    thread = thread_at(machine.thread)
    own, segment, distance = thread.index % WARP, control >> 8 & 31, distance & 31
    limit = own & segment | control & 31 & ~segment
    source = own - distance if mode == _UP else own + distance if mode == _DOWN else own ^ distance
    source = own & segment | distance & ~segment if mode == _INDEX else source
    is_inside = source >= limit if mode == _UP else source <= limit
    source = source if is_inside else own
    wait(machine, State.EXCHANGE, site, mask, 0, offer)
    took_part = thread.mask >> source & 1
    return is_inside << 32 | (machine.offers[thread.index - own + source] if took_part else ABSENT)


def keep_step(machine: Machine, site: int, is_store: int) -> int:
    """Go on to a run of loads or of stores. Before stores, every lane finishes its loads."""
    thread = thread_at(machine.thread)
    if machine.in_step and thread.phase & 1 != is_store:
        thread.phase += 1
        if is_store:
            wait(machine, State.CONVERGENCE, site, 0, 0, 0)
    return 0


def finish(machine: Machine) -> int:
    thread = thread_at(machine.thread)
    thread.state = State.FINISHED
    suspend(machine, thread)
    return 0


def request(machine: Machine, kind: int, site: int, argument: int) -> int:
    ask(machine, kind, site, argument)
    return 0


def multiply(machine: Machine, row: int, column: int, depth: int) -> int:
    """Leave the product of two lines of a warp's fragments in the machine."""
    total = 0.0
    for k in range(depth):
        total += machine.fragments[row * DEPTH + k] * machine.fragments[column * DEPTH + k]
    machine.product = total
    return 0


def push_frame(machine: Machine, site: int, size: int, stack_pointer: int) -> int:
    """Give a function `size` bytes of local memory, and return their address in that space."""
    thread = thread_at(machine.thread)
    local = thread.local
    used = local.stop - local.start
    if used + size > LOCAL_BYTES or stack_pointer < thread.stack_limit:
        ask(machine, Request.OVERFLOW, site, 0)
    if local.written:
        fill(local.written + used, size, 0)
    local.stop += size
    return local.stop - size - machine.local_window


@rarely
def _start_block(machine: Machine) -> None:
    machine.block_started, machine.acquired = machine.time + 1, 0
    for barrier in range(MOST_BARRIERS):
        machine.arrived[barrier] = 0
    for index in range(machine.extent_count):
        extent = extent_of(machine, index)
        if extent.is_shared and extent.written:
            fill(extent.written, extent.stop - extent.start, 0)
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        thread.state, thread.last_access, thread.polls = State.READY, -1, 0
        thread.local.stop, thread.phase = thread.local.start, 0
        top = machine.stacks + (index + 1) * STACK_BYTES
        thread.stack = new_fiber(machine, top, machine.kernel)


@rarely
def _take_turns(machine: Machine) -> bool:
    """Run each thread that is ready, and return whether any has yet to finish.

    A warp goes on as far as it can alone. So if a later warp uses what it loads from a place that
    this one stores to, the result is wrong, as it may be on a GPU.
    """
    unfinished = False
    for first in range(0, machine.thread_count, WARP):
        last = min(first + WARP, machine.thread_count)
        for _ in range(MOST_STEPS):
            for index in range(first, last):
                unfinished |= _take_turn(machine, thread_of(machine, index))
            if not (machine.in_step and _step_on(machine, first, last)):
                break
    return unfinished


def _take_turn(machine: Machine, thread: Thread) -> bool:
    if thread.state == State.READY:
        machine.thread, thread.fuel = address_of(thread), FUEL
        machine.time += 1
        resume(machine, thread)
        machine.switches += 1
        if machine.switches % SWITCHES_PER_PAUSE == 0:
            ask(machine, Request.PAUSE, 0, 0)
    return thread.state != State.FINISHED


def _step_on(machine: Machine, first: int, last: int) -> bool:
    """Wake the lanes of a warp that wait only for each other, and return whether there are any."""
    woken = False
    for index in range(first, last):
        thread = thread_of(machine, index)
        if thread.state > State.BLOCK_BARRIER:
            _release_lanes(machine, thread, False)
            woken |= thread.state == State.READY
    return woken


@rarely
def _release(machine: Machine) -> None:
    """Wake the threads whose wait is over."""
    barriers = 0
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        if thread.state == State.BLOCK_BARRIER:
            barriers |= 1 << thread.mask
        elif thread.state > State.BLOCK_BARRIER:
            _release_lanes(machine, thread, False)
    for barrier in range(MOST_BARRIERS):
        if barriers >> barrier & 1:
            _release_barrier(machine, barrier, False)
    for index in range(machine.thread_count):
        if thread_of(machine, index).state == State.READY:
            return
    _break_deadlock(machine)


@rarely
def _release_lanes(machine: Machine, thread: Thread, by_force: bool) -> None:
    """Wake a thread and the lanes that it waits for, if each of them has come or returned."""
    first, state, lanes = thread.index - thread.index % WARP, thread.state, 0
    for lane in range(min(WARP, machine.thread_count - first)):
        other = thread_of(machine, first + lane)
        if state == State.CONVERGENCE:
            lanes |= (other.state == state and other.site == thread.site) << lane
        elif thread.mask >> lane & 1 and other.state != State.FINISHED:
            if other.state == state and other.mask == thread.mask:
                lanes |= 1 << lane
            elif not by_force:
                return
    if state == State.WARP_BARRIER:
        _order_lanes(machine, thread, thread.mask)
    for lane in range(WARP):
        if lanes >> lane & 1:
            other = thread_of(machine, first + lane)
            machine.offers[first + lane] = other.offer
            other.state, other.mask = State.READY, lanes


def _order_lanes(machine: Machine, thread: Thread, mask: int) -> None:
    """After a warp barrier, each lane comes after all that any of them came after."""
    first = thread.index - thread.index % WARP
    count = min(WARP, machine.thread_count - first)
    for lane in range(count):
        if mask >> lane & 1:
            thread.synced[lane] = machine.time
            theirs = thread_of(machine, first + lane).synced
            for k in range(WARP):
                thread.synced[k] = max(thread.synced[k], theirs[k])
    for lane in range(count):
        if mask >> lane & 1:
            theirs = thread_of(machine, first + lane).synced
            for k in range(WARP):
                theirs[k] = thread.synced[k]


@rarely
def _release_barrier(machine: Machine, barrier: int, by_force: bool) -> None:
    """A barrier waits for the count that it states, or else for all that have not returned."""
    present, running, votes, leader = 0, 0, 0, thread_of(machine, 0)
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        running += thread.state != State.FINISHED
        if thread.state == State.BLOCK_BARRIER and thread.mask == barrier:
            if not present:
                leader = thread
            present, votes = present + 1, votes + thread.offer
    needed = (
        min(leader.expected - machine.arrived[barrier], running) if leader.expected else running
    )
    if present < needed and not by_force:
        return
    if not leader.expected:
        _check_attendance(machine, leader)
    machine.arrived[barrier], machine.barrier_time = 0, machine.time
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        if thread.state == State.BLOCK_BARRIER and thread.mask == barrier:
            thread.state, thread.offer, thread.expected = State.READY, votes, present
            thread.last_access = -1


def _check_attendance(machine: Machine, leader: Thread) -> None:
    bit = site_of(machine, leader.site).bit
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        if thread.state == State.FINISHED:
            if thread.last_access >= 0 and site_of(machine, thread.last_access).beyond & bit:
                _report_pair(machine, Request.PASSED_BARRIER, leader, thread, thread.last_access)
        elif thread.site != leader.site and site_of(machine, thread.site).bit and bit:
            _report_pair(machine, Request.OTHER_BARRIER, leader, thread, thread.site)


@rarely
def _break_deadlock(machine: Machine) -> None:
    """Report the first thread that waits, and let it go on."""
    first = 0
    while first < machine.thread_count and thread_of(machine, first).state == State.FINISHED:
        first += 1
    if first == machine.thread_count:
        return
    thread, other = thread_of(machine, first), thread_of(machine, first)
    for index in range(first, machine.thread_count):
        each = thread_of(machine, index)
        if each.state != State.FINISHED and (each.site != thread.site or each.mask != thread.mask):
            other = each
            break
    _report_pair(machine, Request.DEADLOCK, thread, other, other.site)
    if thread.state == State.BLOCK_BARRIER:
        _release_barrier(machine, thread.mask, True)
    else:
        _release_lanes(machine, thread, True)


@rarely
def _report_pair(machine: Machine, kind: Request, thread: Thread, other: Thread, site: int) -> None:
    machine.thread, machine.other_thread = address_of(thread), other.index
    machine.other_block, machine.other_site = machine.block, site
    report(machine, kind, thread.site, 0)
