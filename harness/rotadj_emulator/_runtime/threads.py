"""What a kernel calls to wait, to meet the other lanes of its warp, and to end."""

from rotadj_emulator._runtime.fibers import ask, report, suspend
from rotadj_emulator._runtime.ordering import groups_of
from rotadj_emulator._runtime.pointers import fill, first_of_cluster, rarely, thread_of
from rotadj_emulator._runtime.state import (
    LOCAL_BYTES,
    SHUFFLES,
    WARP,
    Actor,
    Block,
    Machine,
    Request,
    State,
    Thread,
)

ABSENT = 2**32 - 1
"""What a shuffle gets from a lane that takes no part. As a float it is a NaN."""

_UP, _DOWN, _INDEX = map(SHUFFLES.index, ("up", "down", "idx"))


def wait(machine: Machine, state: int, site: int, mask: int, expected: int, offer: int) -> int:
    """Suspend the running thread. Kernels call this at barriers and in long loops."""
    thread = Thread.at(machine.thread)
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
    """Exchange values in a warp, for `shfl`.

    The result has another lane's 32 bits, and above them whether that lane is in range.
    """
    thread = Thread.at(machine.thread)
    own, segment, distance = thread.index % WARP, control >> 8 & 31, distance & 31
    limit = own & segment | control & 31 & ~segment
    source = own - distance if mode == _UP else own + distance if mode == _DOWN else own ^ distance
    source = own & segment | distance & ~segment if mode == _INDEX else source
    is_inside = source >= limit if mode == _UP else source <= limit
    source = source if is_inside else own
    wait(machine, State.EXCHANGE, site, mask, 0, offer)
    other = thread_of(Block.at(thread.block), thread.index - own + source)
    return is_inside << 32 | (other.given if thread.mask >> source & 1 else ABSENT)


@rarely
def gather(machine: Machine, site: int, width: int, offer: int) -> bool:
    """Wait for a warp or a warp group. Its last thread gets True, and must do the work of all.

    The others go on only after that thread's turn, so it can use each one's `offer`.
    """
    thread = Thread.at(machine.thread)
    block, first = Block.at(thread.block), thread.index - thread.index % width
    thread.offer = offer
    for n in range(width):
        index = first + width - 1 - n
        other = thread_of(block, index)
        if index != thread.index and not (
            index < machine.thread_count and other.state == State.GATHERING and other.site == site
        ):
            wait(machine, State.GATHERING, site, 0, 0, offer)
            return False
    for index in range(first, first + width):
        thread_of(block, index).state = State.READY
    return True


def keep_step(machine: Machine, site: int, is_store: int) -> int:
    """Go on to a run of loads or of stores. Before stores, every lane finishes its loads."""
    thread = Thread.at(machine.thread)
    if machine.in_step and thread.phase & 1 != is_store:
        thread.phase += 1
        if is_store:
            wait(machine, State.CONVERGENCE, site, 0, 0, 0)
    return 0


def finish(machine: Machine) -> int:
    """End the running thread."""
    thread, block = Thread.at(machine.thread), Block.at(machine.block)
    if thread.bulk_time > groups_of(thread, Actor.BULK_READ).finished:
        report(machine, Request.LEFT_IN_FLIGHT, thread.bulk_site, 0)
    cluster = first_of_cluster(block).cluster
    cluster.barrier.arrived -= thread.cluster_phase > cluster.phase
    cluster.running -= 1
    block.running -= 1
    thread.state, machine.progress = State.FINISHED, True
    suspend(machine, thread)
    return 0


def request(machine: Machine, kind: int, site: int, argument: int) -> int:
    """Hand a request to Python from a kernel, as for `printf` or a trap."""
    ask(machine, kind, site, argument)
    return 0


def complain(machine: Machine, kind: Request, site: int, argument: int) -> int:
    """Report a hazard that a kernel's own compiled checks have found."""
    report(machine, kind, site, argument)
    return 0


def push_frame(machine: Machine, site: int, size: int, stack_pointer: int) -> int:
    """Give a function `size` bytes of local memory, and return their address in that space."""
    thread = Thread.at(machine.thread)
    local = thread.local
    used = local.stop - local.start
    if used + size > LOCAL_BYTES or stack_pointer < thread.stack_limit:
        ask(machine, Request.OVERFLOW, site, 0)
    if local.written:
        fill(local.written + used, size, 0)
    local.stop += size
    return local.stop - size - Block.at(thread.block).local_window
