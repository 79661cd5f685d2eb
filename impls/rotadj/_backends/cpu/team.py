"""How a kernel shares its tasks with helper threads. None of it needs the GIL.

Each helper watches a mailbox. A caller puts the address of a job in a free mailbox, the helper
marks it as taken, and both claim tasks until none is left. A job that was not taken is withdrawn,
so a caller waits only for a task that has begun.
"""

import os
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import register_jitable

from rotadj._backends.cpu.calls import repeat_call
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, at_address, on_stack
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.vectors import INT32, Value, call
from rotadj._threads import MOST_THREADS

EVERY_TASK = -1

# A mailbox holds a state, a lock on which its helper sleeps, the helper's first share, and whether
# it has missed a job. Whoever ends the state ASLEEP releases that lock, and nobody else does.
STATE, LOCK, SHARE, MISSED = range(4)
MAILBOX_SIZE = CACHE_LINE // 8
FREE, ASLEEP = range(2)  # Any other state is a job's even address, plus one once it is taken.

# A job holds a call, the numbers of tasks, failures and shares, the caller's floating-point mode,
# and then each share's claims.
RECORD, COUNT, FAILED, SHARES, MODE = range(5)
CLAIMS = MODE + 16  # The mode is a `fenv_t`, which has 32 bytes on x86 and fewer on ARM.
JOB_SIZE = CLAIMS + MOST_THREADS

# Some tens of microseconds. A thread waits this long before it yields its core, because beside
# torch's spinning threads a yield costs milliseconds.
SPINS = 5000
# Waking takes as long as a small call, so a helper yields for half a millisecond before it sleeps.
YIELDS = 1000
# If that made it miss a job, its core is in demand. It then sleeps at once after so many calls.
CROWDED_CALLS = 200


@register_jitable
def share_out(scratch: int, mailboxes: int, helpers: int, count: int, record: int) -> None:
    """Repeat the call in a `record` from `this_call` for each task below `count`."""
    job, helpers = on_stack(JOB_SIZE, np.int64), min(helpers, max(count - 1, 0))
    job[RECORD], job[COUNT], job[FAILED], job[SHARES] = record, count, 0, helpers + 1
    job[CLAIMS : CLAIMS + job[SHARES]] = 0
    if helpers:
        _save_mode(job)
    _work(job, 0, scratch, mailboxes, helpers)
    offer = _address(job)
    for k in range(helpers):
        mailbox = at_address(mailboxes + k * CACHE_LINE, MAILBOX_SIZE, np.int64)
        if _swap_if(mailbox, offer, FREE) == offer:
            mailbox[MISSED] = 1
        spins = 0
        while _swap_if(mailbox, FREE, FREE) == offer + 1:
            spins += 1
            if spins > SPINS:
                _yield(job)
    if job[FAILED]:  # Nothing but Numba's bounds checks, if they are on, can raise in a kernel.
        raise IndexError("an access is out of bounds")


def serve(address: int) -> None:
    """The whole life of the helper whose mailbox is at `address`."""
    mailbox = at_address(address, MAILBOX_SIZE, np.int64)
    scratch = on_stack(SCRATCH_BYTES, np.uint8)
    crowded = 0
    while True:
        is_free = _linger(mailbox, 0 if crowded else YIELDS)
        crowded = max(crowded - 1, 0) if is_free else CROWDED_CALLS
        offer = _swap_if(mailbox, FREE, ASLEEP)
        if offer == FREE:
            _sleep(mailbox[LOCK])
        elif _swap_if(mailbox, offer, offer + 1) == offer:
            job = at_address(offer, JOB_SIZE, np.int64)
            _adopt_mode(job)
            _work(job, mailbox[SHARE], _address(scratch), 0, 0)
            _swap_if(mailbox, offer + 1, FREE)


@register_jitable
def _linger(mailbox: Any, yields: int) -> bool:
    """Wait a while for an offer. It is False if one came and went while the core was given away."""
    for turn in range(SPINS + yields):
        if _swap_if(mailbox, FREE, FREE) != FREE:
            break
        if turn >= SPINS:
            mailbox[MISSED] = 0
            _yield(mailbox)
            if mailbox[MISSED]:
                return False
    return True


@register_jitable
def _work(job: Any, own: int, scratch: int, mailboxes: int, helpers: int) -> None:
    """Claim tasks until none is left. The caller offers the job to its `helpers` meanwhile.

    Each thread starts on a share of its own, whose memory it may still have in its cache.
    """
    offer, count, shares = _address(job), job[COUNT], job[SHARES]
    for step in range(shares):
        share = (own + step) % shares
        first, end = count * share // shares, count * (share + 1) // shares
        task = first + _increment(job, CLAIMS + share)
        while task < end:
            for k in range(helpers):  # Each time, because another caller may have let one go.
                mailbox = at_address(mailboxes + k * CACHE_LINE, MAILBOX_SIZE, np.int64)
                state = _swap_if(mailbox, FREE, offer)
                if state == ASLEEP and _swap_if(mailbox, ASLEEP, offer) == ASLEEP:
                    _wake(mailbox[LOCK])
            if repeat_call(job[RECORD], task, scratch):
                _increment(job, FAILED)
            task = first + _increment(job, CLAIMS + share)


@staged
def _address(job: Buffer) -> Value:
    return job.address([])


@staged
def _increment(job: Buffer, field: Value) -> Value:
    return job.atomic_add([field], [field.like(1)])[0]


@staged
def _swap_if(mailbox: Buffer, old: Value, new: Value) -> Value:
    return mailbox.compare_and_swap([old.like(STATE)], old, new)


@staged
def _sleep(lock: Value) -> None:
    call(lock.builder, "PyThread_acquire_lock", INT32, lock.raw, INT32(1))


@staged
def _wake(lock: Value) -> None:
    call(lock.builder, "PyThread_release_lock", ir.VoidType(), lock.raw)


@staged
def _save_mode(job: Buffer) -> None:
    """`torch.set_flush_denormal`, for one, changes the mode of a single thread."""
    call(job.builder, "fegetenv", INT32, job.address([MODE]).raw)


@staged
def _adopt_mode(job: Buffer) -> None:
    call(job.builder, "fesetenv", INT32, job.address([MODE]).raw)


@staged
def _yield(job: Buffer) -> None:
    call(job.builder, "SwitchToThread" if os.name == "nt" else "sched_yield", INT32)
