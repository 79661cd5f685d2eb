"""Telling a thread that waits in a loop from one that works.

A thread spins if it makes the same accesses, and polls the same values, in two laps in a row. A lap
runs from one poll of an anchor address to the next. The anchor moves ever more rarely, as in
Brent's search for a cycle, so a loop over any number of flags is found.
"""

from rotadj_emulator._runtime.ordering import fence
from rotadj_emulator._runtime.pointers import address_of, rarely
from rotadj_emulator._runtime.state import MIXER, WARP, Block, Machine, State, Thread
from rotadj_emulator._runtime.threads import wait

GRACE = 64
"""The rounds after a lane has spun in which its warp's turns are no sign of progress."""


@rarely
def poll(machine: Machine, index: int, address: int, value: int, is_global: bool) -> None:
    """Record an atomic read of a value, and decide whether the running thread spins."""
    thread = Thread.at(machine.thread)
    polling = thread.polling
    polling.trail += value * MIXER
    polling.address = address
    if address == polling.anchor:
        if polling.trail == polling.lap:
            spin(machine, thread, index, is_global)
        else:
            machine.progress = True
        polling.lap, polling.trail, polling.misses = polling.trail, 0, 0
    elif polling.misses < polling.span:
        polling.misses += 1
    else:
        polling.anchor, polling.span = address, 2 * polling.span + 1
        polling.lap, polling.trail, polling.misses = -1, 0, 0


def spin(machine: Machine, thread: Thread, index: int, is_global: bool) -> None:
    """Note that a thread has waited in vain at a site. It will yield at the end of its loop."""
    block = Block.at(thread.block)
    block.spins_until[thread.index // WARP] = block.rounds + GRACE
    thread.fuel = 1
    if is_global or not machine.waits_for_others:
        machine.spinner, machine.spin_site = address_of(thread), index
    machine.waits_for_others |= is_global


def hesitate(machine: Machine, is_global: bool) -> int:
    """Yield before a write to a flag, so that a wait which ends too soon does so here too."""
    if is_global and machine.deferrals:
        machine.deferrals -= 1
        machine.defers = True
    return wait(machine, State.READY, 0, 0, 0, 0)


def fence_in_a_loop(machine: Machine, index: int, access: int) -> int:
    """Execute a fence, and count it as a poll unless there was one since the last fence.

    A fence makes plain loads repeat too, so a loop round one may be a wait.
    """
    thread = Thread.at(machine.thread)
    if not thread.polling.address:
        poll(machine, index, -1 - index, 0, True)
    thread.polling.address = 0
    return fence(machine, access)
