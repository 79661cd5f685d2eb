"""How a kernel shares its tasks with helper threads. None of it needs the GIL.

Each helper watches a mailbox. A caller puts the address of a job in a free mailbox, the helper
marks it as taken, and both claim tasks until none is left. A job that was not taken is withdrawn,
so a caller waits only for a task that has begun.
"""

import os

from llvmlite import ir

from rotadj._backends.cpu.calls import COUNT_TASKS, call_at
from rotadj._backends.cpu.control import Variable, loop, loop_while, when
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, at_address, on_stack
from rotadj._backends.cpu.vectors import INT32, Value, call, larger, smaller, where
from rotadj._threads import MOST_THREADS

# A mailbox holds its own address, a state, a lock on which its helper sleeps, the helper's first
# share, and whether it has missed a job. Whoever ends the state ASLEEP releases that lock, and
# nobody else does.
ADDRESS, STATE, LOCK, SHARE, MISSED = range(5)
MAILBOX_SIZE = CACHE_LINE // 8
FREE, ASLEEP = range(2)  # Any other state is a job's even address, plus one once it is taken.

# A job holds a kernel and the record of its arguments, the numbers of tasks, failures and shares,
# the caller's floating-point mode, and then each share's claims.
KERNEL, RECORD, COUNT, FAILED, SHARES, MODE = range(6)
CLAIMS = MODE + 16  # The mode is a `fenv_t`, which has 32 bytes on x86 and fewer on ARM.
JOB_SIZE = CLAIMS + MOST_THREADS

# Some tens of microseconds. A thread waits this long before it yields its core, because beside
# torch's spinning threads a yield costs milliseconds.
SPINS = 5000
# Waking takes as long as a small call, so a helper yields for half a millisecond before it sleeps.
YIELDS = 1000
# If that made it miss a job, its core is in demand. It then sleeps at once after so many calls.
CROWDED_CALLS = 200


def share_out(
    kernel: Value, record: Value, scratch: Value, mailboxes: Value, helpers: Value
) -> Value:
    """Call a kernel for each of its tasks, and return how many tripped a bounds check."""
    builder, count = kernel.builder, call_at(kernel, record, record.like(COUNT_TASKS), scratch)
    job, helpers = on_stack(builder, JOB_SIZE, "i8"), smaller(helpers, larger(count - 1, 0))
    job[KERNEL], job[RECORD], job[COUNT] = kernel, record, count
    job[FAILED], job[SHARES], offer = 0, helpers + 1, job.address([])
    with loop(0, helpers + 1) as share:
        job[CLAIMS + share] = 0
    with when(helpers > 0):  # `torch.set_flush_denormal`, for one, sets a single thread's mode.
        call(builder, "fegetenv", INT32, job.address([MODE]).raw)
    _work(job, count.like(0), scratch, mailboxes, helpers)
    with loop(0, helpers) as k:
        mailbox, spins = _mailbox(mailboxes + k * CACHE_LINE), Variable(k.like(0))
        with when(_swap_if(mailbox, offer, FREE) == offer):
            mailbox[MISSED] = 1
        with loop_while(lambda: _swap_if(mailbox, FREE, FREE) == offer + 1, builder):
            spins.value += 1
            with when(spins.value > SPINS):
                _yield(builder)
    return job[FAILED]


def serve(address: Value) -> None:
    """Take and do the jobs offered in the mailbox at `address`. This is a helper's whole life."""
    builder, mailbox, zero = address.builder, _mailbox(address), address.like(0)
    scratch, crowded = on_stack(builder, SCRATCH_BYTES, "u1"), Variable(zero)
    with loop_while(lambda: zero == 0, builder):
        has_missed = _linger(mailbox, where(crowded.value > 0, 0, YIELDS))
        crowded.value = where(has_missed, CROWDED_CALLS, larger(crowded.value - 1, 0))
        offer = _swap_if(mailbox, FREE, ASLEEP)
        with when(offer == FREE):
            call(builder, "PyThread_acquire_lock", INT32, mailbox[LOCK].raw, INT32(1))
        with when(offer != FREE), when(_swap_if(mailbox, offer, offer + 1) == offer):
            job = at_address(offer, JOB_SIZE, "i8")
            call(builder, "fesetenv", INT32, job.address([MODE]).raw)
            _work(job, mailbox[SHARE], scratch.address([]), zero, zero)
            _swap_if(mailbox, offer + 1, FREE)


def _linger(mailbox: Buffer, yields: Value) -> Value:
    """Wait a while for an offer. Say whether one came and went while the core was given away."""
    turn, missed = Variable(yields.like(0)), Variable(yields.like(0))

    def goes_on() -> Value:
        is_free = _swap_if(mailbox, FREE, FREE) == FREE
        return is_free & (turn.value < SPINS + yields) & (missed.value == 0)

    with loop_while(goes_on, mailbox.builder):
        with when(turn.value >= SPINS):
            mailbox[MISSED] = 0
            _yield(mailbox.builder)
            missed.value = mailbox[MISSED]
        turn.value += 1
    return missed.value != 0


def _work(job: Buffer, own: Value, scratch: Value, mailboxes: Value, helpers: Value) -> None:
    """Claim tasks until none is left. The caller offers the job to its `helpers` meanwhile.

    Each thread starts on a share of its own, whose memory it may still have in its cache.
    """
    offer, count, shares = job.address([]), job[COUNT], job[SHARES]
    with loop(0, shares) as step:
        share = (own + step) % shares
        first, end = count * share // shares, count * (share + 1) // shares
        task = Variable(first + _increment(job, CLAIMS + share))
        with loop_while(lambda: task.value < end, job.builder):
            with loop(0, helpers) as k:  # Each time, because another caller may have let one go.
                _offer(_mailbox(mailboxes + k * CACHE_LINE), offer)
            with when(call_at(job[KERNEL], job[RECORD], task.value, scratch) != 0):
                _increment(job, FAILED)
            task.value = first + _increment(job, CLAIMS + share)


def _offer(mailbox: Buffer, job: Value) -> None:
    is_asleep = _swap_if(mailbox, FREE, job) == ASLEEP
    with when(is_asleep), when(_swap_if(mailbox, ASLEEP, job) == ASLEEP):
        call(job.builder, "PyThread_release_lock", ir.VoidType(), mailbox[LOCK].raw)


def _mailbox(address: Value) -> Buffer:
    return at_address(address, MAILBOX_SIZE, "i8")


def _increment(job: Buffer, field: Value | int) -> Value:
    return job.atomic_add([field], [job.shape[0].like(1)])[0]


def _swap_if(mailbox: Buffer, old: Value | int, new: Value | int) -> Value:
    return mailbox.compare_and_swap([STATE], *map(mailbox.shape[0].like, (old, new)))


def _yield(builder: ir.IRBuilder) -> None:
    call(builder, "SwitchToThread" if os.name == "nt" else "sched_yield", INT32)
