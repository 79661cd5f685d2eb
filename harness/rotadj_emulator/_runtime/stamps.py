"""The race detector's record of one access, in one word.

From the high bits down, a stamp has the time, two marks, the actor and the site. Its block
and its phase follow from the time, since each change of those begins an epoch.
"""

from rotadj_emulator._runtime.accesses import ACTORS, Actor
from rotadj_emulator._runtime.detectors import Epoch
from rotadj_emulator._runtime.pointers import core, noinline
from rotadj_emulator._runtime.requests import Request, ask
from rotadj_emulator._runtime.rows import Row
from rotadj_emulator._runtime.state import MOST_THREADS, WARP_GROUP, Machine

SITE_BITS, TIME_SHIFT, STAMP_BYTES = 16, 31, 8
SITES, ACTOR = 2**SITE_BITS - 1, ACTORS * MOST_THREADS - 1 << SITE_BITS
CHANGED, LOADED = 2**29, 2**30
"""The marks of a store that replaces a value which its own actor has met at the same time, or
which an earlier load has read."""
LAST_TIME = 2 ** (63 - TIME_SHIFT) - 1


def are_of_one_moment(first: Row, second: Row) -> int:
    """Whether stamps have the same actor and the same time."""
    return (first ^ second) & ~(SITES | CHANGED | LOADED) == 0


def time_in(stamp: int) -> int:
    return stamp >> TIME_SHIFT


def actor_in(stamp: int) -> int:
    return (stamp & ACTOR) >> SITE_BITS


def signed(machine: Machine) -> int:
    """The stamp of the access in hand."""
    signature = machine.signature
    return machine.time << TIME_SHIFT | signature.actor << SITE_BITS | signature.site


@noinline
def epoch_of(machine: Machine, stamp: int) -> Epoch:
    low, high = 0, machine.epochs.count
    while high - low > 1:
        middle = (low + high) // 2
        if machine.epochs.table[middle].start <= time_in(stamp):
            low = middle
        else:
            high = middle
    return machine.epochs.table[low]


def block_of(machine: Machine, stamp: int) -> int:
    """The number of the block that a stamp of this launch belongs to."""
    if time_in(stamp) >= machine.signature.since:
        return machine.signature.block
    return epoch_of(machine, stamp).block


def sign_for(machine: Machine, block: int, phase: int) -> None:
    """Charge the next accesses to a block, in one of its phases."""
    if block != machine.signature.block or phase != machine.signature.phase:
        _begin_epoch(machine, block, phase)


@core
def _begin_epoch(machine: Machine, block: int, phase: int) -> None:
    signature, epochs = machine.signature, machine.epochs
    machine.time += 1
    if block != signature.block:
        signature.since = machine.time
    signature.block, signature.phase = block, phase
    if machine.clocks.is_on:
        if epochs.count == epochs.capacity:
            ask(machine, Request.MORE_EPOCHS, 0, 0)
        epoch = epochs.table[epochs.count]
        epoch.start, epoch.block, epoch.phase = machine.time, block, phase
        epochs.count += 1


def enter_lane(machine: Machine, lane: int) -> None:
    """Make one lane of the running warp the running thread, for the rules that go lane by lane."""
    warp, kind = machine.warp, machine.signature.kind
    index, warp.is_dirty, machine.thread = warp.first + lane, True, warp.threads[lane]
    number = index // WARP_GROUP if kind == Actor.PRODUCT else index
    machine.signature.actor = kind * MOST_THREADS + number


def keep_step(machine: Machine, is_store: int) -> None:
    """Go on to a run of global loads or of stores, in a launch that keeps in step."""
    warp = machine.warp
    if machine.in_step and warp.phase & 1 != is_store:
        warp.phase += 1
        sign_for(machine, machine.signature.block, warp.phase)
