"""Running a grid: one block at a time, and in a block each thread until it has to wait."""

from rotadj_harness._virtual_gpu.runtime.fibers import ask, new_fiber, report, resume, suspend
from rotadj_harness._virtual_gpu.runtime.pointers import (
    Record,
    address_of,
    extent_of,
    fill,
    machine_at,
    native,
    rarely,
    site_of,
    thread_at,
    thread_of,
)
from rotadj_harness._virtual_gpu.runtime.state import (
    DEPTH,
    LOCAL_BYTES,
    MOST_BARRIERS,
    STACK_BYTES,
    WARP,
    Request,
    State,
)

FUEL = 256
"""The loop iterations in a thread's turn. A thread that spins must let the others run."""

SWITCHES_PER_PAUSE = 2**15
STACK_RESERVE = STACK_BYTES // 4


def run_grid(address: int) -> int:
    machine = machine_at(address)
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
    ask(machine, Request.DONE.value, 0, 0)
    return 0


def wait(address: int, state: int, site: int, mask: int, expected: int, offer: int) -> int:
    """Suspend the running thread. Kernels call this at barriers, in long loops and at their end."""
    machine = machine_at(address)
    thread = thread_at(machine.thread)
    if state in (State.WARP_BARRIER, State.EXCHANGE) and not mask >> thread.index % WARP & 1:
        report(machine, Request.OUTSIDE_MASK, site, mask)
        mask |= 1 << thread.index % WARP
    thread.state, thread.site, thread.mask = state, site, mask
    thread.expected, thread.offer = expected, offer
    suspend(machine, thread)
    return 0


def finish(address: int) -> int:
    machine = machine_at(address)
    thread = thread_at(machine.thread)
    thread.state = State.FINISHED
    suspend(machine, thread)
    return 0


def request(address: int, kind: int, site: int, argument: int) -> int:
    ask(machine_at(address), kind, site, argument)
    return 0


def multiply(address: int, row: int, column: int, depth: int) -> int:
    """Leave the product of two lines of a warp's fragments in the machine."""
    machine, total = machine_at(address), 0.0
    for k in range(depth):
        total += machine.fragments[row * DEPTH + k] * machine.fragments[column * DEPTH + k]
    machine.product = total
    return 0


def push_frame(address: int, site: int, size: int, stack_pointer: int) -> int:
    """Give a function `size` bytes of local memory, and return their address in that space."""
    machine = machine_at(address)
    thread = thread_at(machine.thread)
    local = thread.local
    used = local.stop - local.start
    if used + size > LOCAL_BYTES or stack_pointer < thread.stack_limit:
        ask(machine, Request.OVERFLOW.value, site, 0)
    if local.written:
        fill(local.written + used, size, 0)
    local.stop += size
    return local.stop - size - machine.local_window


@rarely
def _start_block(machine: Record) -> None:
    machine.block_started, machine.acquired = machine.time + 1, 0
    machine.arrived[:] = 0
    for index in range(machine.extent_count):
        extent = extent_of(machine, index)
        if extent.is_shared and extent.written:
            fill(extent.written, extent.stop - extent.start, 0)
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        thread.state, thread.last_access, thread.polls = State.READY, -1, 0
        thread.local.stop = thread.local.start
        top = machine.stacks + (index + 1) * STACK_BYTES
        thread.stack = new_fiber(machine, top, machine.kernel)


@rarely
def _take_turns(machine: Record) -> bool:
    """Run each thread that is ready, and return whether any has yet to finish."""
    unfinished = False
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        if thread.state == State.READY:
            machine.thread, thread.fuel = address_of(thread), FUEL
            machine.time += 1
            resume(machine, thread)
            machine.switches += 1
            if machine.switches % SWITCHES_PER_PAUSE == 0:
                ask(machine, Request.PAUSE.value, 0, 0)
        unfinished |= thread.state != State.FINISHED
    return unfinished


@rarely
def _release(machine: Record) -> None:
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
def _release_lanes(machine: Record, thread: Record, by_force: bool) -> None:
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


@native
def _order_lanes(machine: Record, thread: Record, mask: int) -> None:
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
def _release_barrier(machine: Record, barrier: int, by_force: bool) -> None:
    """A barrier waits for the count that it states, or else for all that have not returned."""
    present, running, votes, leader = 0, 0, 0, thread_of(machine, 0)
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        running += thread.state != State.FINISHED
        if thread.state == State.BLOCK_BARRIER and thread.mask == barrier:
            leader = leader if present else thread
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


@native
def _check_attendance(machine: Record, leader: Record) -> None:
    bit = site_of(machine, leader.site).bit
    for index in range(machine.thread_count):
        thread = thread_of(machine, index)
        if thread.state == State.FINISHED:
            if thread.last_access >= 0 and site_of(machine, thread.last_access).beyond & bit:
                _report_pair(machine, Request.PASSED_BARRIER, leader, thread, thread.last_access)
        elif thread.site != leader.site and site_of(machine, thread.site).bit and bit:
            _report_pair(machine, Request.OTHER_BARRIER, leader, thread, thread.site)


@rarely
def _break_deadlock(machine: Record) -> None:
    """Report the first thread that waits, and let it go on."""
    first = 0
    while thread_of(machine, first).state == State.FINISHED:
        first += 1
    thread = other = thread_of(machine, first)
    for index in range(first, machine.thread_count):
        each = thread_of(machine, index)
        if each.state != State.FINISHED and (each.site, each.mask) != (thread.site, thread.mask):
            other = each
            break
    _report_pair(machine, Request.DEADLOCK, thread, other, other.site)
    if thread.state == State.BLOCK_BARRIER:
        _release_barrier(machine, thread.mask, True)
    else:
        _release_lanes(machine, thread, True)


@rarely
def _report_pair(machine: Record, kind: Request, thread: Record, other: Record, site: int) -> None:
    machine.thread, machine.other_thread = address_of(thread), other.index
    machine.other_block, machine.other_site = machine.block, site
    report(machine, kind, thread.site, 0)
