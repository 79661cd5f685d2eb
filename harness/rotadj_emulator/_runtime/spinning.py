"""Telling a thread that waits in a loop from one that works.

A thread spins if it makes the same accesses, and polls the same values, in two laps in a row. A lap
runs from one poll of an anchor address to the next. The anchor moves ever more rarely, as in
Brent's search for a cycle, so a loop over any number of flags is found.
"""

from rotadj_emulator._runtime.lanes import lowest
from rotadj_emulator._runtime.ordering import fence
from rotadj_emulator._runtime.pointers import address_of, core
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.stamps import enter_lane
from rotadj_emulator._runtime.state import MIXER, Machine

FUEL = 256
"""The loop iterations in a warp's turn, since it may be waiting for another."""

FAIR_ROUNDS = 64
"""How often lanes that are still in a loop sit out a round, for the other lanes of their warp.

That parts the warp, which is slow. But not every wait is seen to be one.
"""

GRACE = 64
"""The rounds after a lane has spun in which its warp's turns are no sign of progress."""


@core
def poll(machine: Machine, index: int, address: int, value: int, is_global: bool) -> None:
    """Record an atomic read of a value, and decide whether the running thread spins."""
    thread = machine.thread
    polling, warp, lane = thread.polling, thread.warp, thread.index % WARP
    trail = warp.trails[lane] + value * MIXER
    polling.address = address
    if address == polling.anchor:
        if trail == polling.lap:
            spin(machine, index, is_global)
        else:
            machine.progress = True
        polling.lap, trail, polling.misses = trail, 0, 0
    elif polling.misses < polling.span:
        polling.misses += 1
    else:
        polling.anchor, polling.span = address, 2 * polling.span + 1
        polling.lap, trail, polling.misses = -1, 0, 0
    warp.trails[lane] = trail


def spin(machine: Machine, index: int, is_global: bool) -> None:
    """Note that a thread has waited in vain at a site. It will rest at the end of its loop."""
    warp = machine.thread.warp
    warp.spins_until = machine.block.rounds + GRACE
    warp.spinning |= 1 << machine.thread.index % WARP
    if is_global or not machine.waits_for_others:
        machine.spinner, machine.spin_site = address_of(machine.thread), index
    machine.waits_for_others |= is_global


def rest(machine: Machine, lanes: int) -> int:
    """Let some of the running lanes sit out the rest of the round."""
    warp = machine.warp
    warp.resting |= lanes
    warp.ready &= ~lanes
    warp.spinning &= ~lanes
    return 0


def end_lap(machine: Machine, lanes: int) -> int:
    """Decide which lanes may go round a loop again, when some spin or the fuel has run out."""
    warp = machine.warp
    if warp.fuel <= 0 and machine.block.rounds % FAIR_ROUNDS == 0:
        warp.fuel = FUEL
        return rest(machine, lanes)
    return rest(machine, lanes & warp.spinning)


def yield_before_store(machine: Machine, lanes: int, is_global: bool) -> int:
    """Rest before a write to a flag, so that a wait which ends too soon does so here too."""
    if is_global and machine.deferrals:
        machine.deferrals -= 1
        machine.defers = True
    return rest(machine, lanes)


def fence_in_a_loop(machine: Machine, index: int, access: int) -> None:
    """Execute a fence, and count it as a poll unless there was one since the last fence.

    A fence makes plain loads repeat too, so a loop round one may be a wait.
    """
    thread = machine.thread
    if not thread.polling.address:
        poll(machine, index, -1 - index, 0, True)
    thread.polling.address = 0
    fence(machine, access)


def set_registers(machine: Machine, site: int, mask: int, count: int) -> int:
    """Execute `setmaxnreg`, and return True. If the block has too few to spare, the lanes rest."""
    block, warp = machine.block, machine.warp
    if machine.registers and count - warp.registers > block.spare_registers:
        enter_lane(machine, lowest(mask))
        spin(machine, site, False)
        return rest(machine, mask)
    block.spare_registers -= count - warp.registers
    warp.registers = count
    return True


def wait_for_the_launch_before(machine: Machine) -> None:
    """Execute `griddepcontrol.wait`. One thread's wait counts for its cluster, which may follow."""
    machine.leader.cluster.is_early, machine.mode_scale = False, 1
