"""A thread's calls, its local memory and its end."""

from rotadj_emulator._runtime.accesses import Actor
from rotadj_emulator._runtime.lanes import count, lanes_in
from rotadj_emulator._runtime.ordering import groups_of
from rotadj_emulator._runtime.pointers import copy, fill
from rotadj_emulator._runtime.requests import Request, ask, report
from rotadj_emulator._runtime.rows import ALL, WARP
from rotadj_emulator._runtime.stamps import enter_lane
from rotadj_emulator._runtime.state import BLANK, Machine


def finish(machine: Machine, mask: int) -> None:
    """End some of the running lanes."""
    block, warp, cluster = machine.block, machine.warp, machine.leader.cluster
    for lane in lanes_in(mask if warp.is_dirty else 0):
        thread = warp.threads[lane]
        if thread.bulk_time > groups_of(warp, lane, Actor.BULK_READ).finished:
            enter_lane(machine, lane)
            report(machine, Request.LEFT_IN_FLIGHT, thread.bulk_site, 0)
        cluster.barrier.arrived -= thread.cluster_phase > cluster.phase
    cluster.running -= count(mask)
    block.running -= count(mask)
    warp.live &= ~mask
    warp.ready &= ~mask
    machine.progress = True


def push_frame(machine: Machine, site: int, size: int) -> int:
    """Return the offset of `size` more bytes of local memory. A negative size gives some back."""
    local = machine.thread.local
    _check_depth(machine, site, size)
    if local.written and size > 0:
        fill(local.written + local.stop - local.start, size, 0)
        fill(local.stop, size, BLANK)
    local.stop += size
    return local.stop - size - machine.block.local_window


def _check_depth(machine: Machine, site: int, size: int) -> None:
    thread = machine.thread
    if thread.local.stop - thread.local.start + thread.spilled + size > machine.local_bytes:
        ask(machine, Request.OVERFLOW, site, 0)


def spill(machine: Machine, site: int, size: int) -> int:
    """Return the address of a slot for what a recursive call must keep, or give the latest back."""
    thread = machine.thread
    _check_depth(machine, site, size)
    thread.spilled += size
    return thread.local.start + machine.local_bytes - thread.spilled + min(size, 0)


def pass_on(machine: Machine, mask: int, target: int, step: int, source: int, size: int) -> None:
    """Copy the lanes' values of one parameter of a call to another, which may differ in size."""
    if mask == ALL and step == size:
        copy(target, source, WARP * size)
    else:
        for lane in lanes_in(mask):
            copy(target + lane * step, source + lane * size, min(step, size))
