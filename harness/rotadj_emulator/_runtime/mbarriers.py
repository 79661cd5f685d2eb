"""The barriers in shared memory that count arrivals and bytes, and complete in phases."""

from rotadj_emulator._runtime import ordering, state
from rotadj_emulator._runtime.accesses import Actor
from rotadj_emulator._runtime.clocks import join
from rotadj_emulator._runtime.pointers import Word, noinline
from rotadj_emulator._runtime.requests import Request, report
from rotadj_emulator._runtime.rows import BITS64
from rotadj_emulator._runtime.sanitizer import access, owner_of
from rotadj_emulator._runtime.spinning import spin
from rotadj_emulator._runtime.state import MOST_MBARRIERS, MOST_THREADS, Machine, Mbarrier

VALID = 0x6D626172 << 32
"""The upper half of an initialised mbarrier's word. The lower half is its record's number."""

MOST_ARRIVALS = 2**20 - 1


def initialise_mbarrier(machine: Machine, site: int, address: int, count: int) -> None:
    """Set up an mbarrier for `count` arrivals a phase, or invalidate it if that is negative."""
    block, number = machine.block, 0
    machine.time += 1
    BITS64.store(machine.value, machine.time)  # No two are stores of one value.
    word = Word.at(access(machine, site, address, 8))
    while number < block.mbarrier_count and block.mbarriers[number].address != address:
        number += 1
    word.value = 0
    if count == 0 or count > MOST_ARRIVALS or number == MOST_MBARRIERS:
        report(machine, Request.NO_MBARRIER, site, address)
    elif count > 0:
        block.mbarrier_count = max(block.mbarrier_count, number + 1)
        each, word.value = block.mbarriers[number], VALID | number
        each.address, each.count, each.pending = address, count, count
        each.bytes, each.phase, each.clock, each.completed = 0, 0, 0, 0


@noinline
def mbarrier_at(machine: Machine, site: int, address: int) -> Mbarrier | None:
    """The record of the mbarrier at an address, if there is one."""
    number = Word.at(access(machine, site, address, 8)).value ^ VALID
    if state.in_shared(machine, address):
        owner = owner_of(machine, address)
        each = owner.mbarriers[number]
        if 0 <= number < owner.mbarrier_count and each.address == address:
            return each
    report(machine, Request.NO_MBARRIER, site, address)
    return None


def actor_of(mbarrier: Mbarrier) -> int:
    """The actor that stands for the copies which report to an mbarrier."""
    return Actor.MBARRIER * MOST_THREADS + (Word.at(mbarrier.address).value & MOST_MBARRIERS - 1)


@noinline
def update(machine: Machine, mbarrier: Mbarrier, clock: int, arrivals: int, bytes: int) -> None:
    """Count arrivals and expected bytes. A phase ends when neither is outstanding."""
    mbarrier.clock = join(machine.clocks, mbarrier.clock, clock)
    mbarrier.pending -= arrivals
    mbarrier.bytes += bytes
    machine.progress = True
    if mbarrier.pending <= 0 and not mbarrier.bytes:
        owner = owner_of(machine, mbarrier.address)
        mbarrier.clock = ordering.with_actor(machine, mbarrier.clock, owner, actor_of(mbarrier))
        mbarrier.completed, mbarrier.pending = mbarrier.clock, mbarrier.count
        mbarrier.phase += 1


def arrive_at_mbarrier(
    machine: Machine, site: int, address: int, order: int, count: int, bytes: int, drops: int
) -> int:
    """Arrive `count` times, and expect `bytes` more.

    If it `drops`, later phases expect fewer. The result is the state before the arrival: the
    pending count, in the bits above the phase.
    """
    if not (mbarrier := mbarrier_at(machine, site, address)):
        return 0
    before = mbarrier.pending << 32 | mbarrier.phase & 2**32 - 1
    if count > mbarrier.pending:
        report(machine, Request.EXTRA_ARRIVAL, site, address)
    mbarrier.count -= count * drops
    clock = ordering.released(machine, order, ordering.FENCED_IN_BLOCK) if count else 0
    update(machine, mbarrier, clock, count, bytes)
    return before


def arrive_after_copies(machine: Machine, site: int, address: int, count: int) -> None:
    """Tie the running thread's copies so far to this phase, for `cp.async.mbarrier.arrive`."""
    thread, actor = machine.thread, Actor.COPY * MOST_THREADS + machine.thread.index
    if mbarrier := mbarrier_at(machine, site, address):
        # The copies come after what the thread had done, so whoever follows them follows that.
        clock = ordering.with_warp(machine, thread.knows.clock, thread.warp)
        clock = ordering.with_actor(machine, clock, machine.block, actor)
        update(machine, mbarrier, clock, count, 0)


def test_mbarrier(machine: Machine, site: int, address: int, order: int, phase: int) -> int:
    """Whether the phase of this parity is over. If so, the thread follows its arrivals."""
    if mbarrier := mbarrier_at(machine, site, address):
        if not (mbarrier.phase ^ phase) & 1:
            spin(machine, site, False)
            return False
        ordering.learn(machine, mbarrier.completed, order, 0)
    return True
