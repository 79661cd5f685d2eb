"""Fibers: each GPU thread has a stack of its own, so it can wait at a barrier inside any call.

The scheduler is a fiber too. Any of them can hand a request to Python and be resumed afterwards.
"""

from rotadj_emulator._runtime.pointers import Word, address_of, call, rarely, site_of
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.state import Machine, Request, Thread

SAVED = ("rbx", "rbp", "r12", "r13", "r14", "r15")
"""The registers that a callee must keep, in the System V convention for x86-64."""

FRAME_BYTES = 8 * (len(SAVED) + 1)
"""The size of what tops a suspended fiber's stack: `SAVED`, the last first, and where to go on."""

ASSEMBLY = (
    ".globl switch_fiber, start_fiber",
    # A switch saves the stack pointer at its first argument, and continues on its second.
    "switch_fiber:",
    *(f"pushq %{register}" for register in SAVED),
    "movq %rsp, (%rdi)",
    "movq %rsi, %rsp",
    *(f"popq %{register}" for register in reversed(SAVED)),
    "retq",
    # A new fiber finds its function in r15, what follows that in r14, and the machine in r13.
    "start_fiber:",
    "movq %r13, %rdi",
    "callq *%r15",
    "movq %r13, %rdi",
    "callq *%r14",
)

_SUSPENDED, _SCHEDULER = (offset_of(Machine.dtype, name) for name in ("suspended", "scheduler"))
_STACK = offset_of(Thread.dtype, "stack")


def new_fiber(machine: Machine, top: int, function: int) -> int:
    """The stack pointer of a fiber that will call `function` and then finish."""
    pointer = top - FRAME_BYTES
    Word.at(pointer).value = function
    Word.at(pointer + 8).value = machine.finish
    Word.at(pointer + 16).value = address_of(machine)
    Word.at(pointer + FRAME_BYTES - 8).value = machine.start_fiber
    return pointer


def resume(machine: Machine, thread: Thread) -> None:
    """Switch from the scheduler to a thread, until that suspends itself."""
    call(machine.switch, address_of(machine) + _SCHEDULER, thread.stack)


def suspend(machine: Machine, thread: Thread) -> None:
    """Switch from a thread back to the scheduler."""
    call(machine.switch, address_of(thread) + _STACK, machine.scheduler)


@rarely
def ask(machine: Machine, request: int, site: int, address: int) -> None:
    """Hand control to Python, and return once it has dealt with the request."""
    machine.report.request, machine.report.site, machine.report.address = request, site, address
    call(machine.switch, address_of(machine) + _SUSPENDED, machine.host)


@rarely
def report(machine: Machine, request: Request, site: int, address: int) -> None:
    """Tell Python of a hazard, once for each kind and instruction in a launch."""
    record = site_of(machine, site)
    if not record.reported >> request & 1:
        record.reported |= 1 << request
        ask(machine, request, site, address)
