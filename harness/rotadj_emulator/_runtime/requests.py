"""Asking Python for help in the middle of a launch.

Native code runs on a stack of its own, and switches back to Python's to ask. So Python never runs
inside a callback, where an exception from a signal's handler would be lost.
"""

from enum import IntEnum, unique

from rotadj_emulator._runtime.pointers import address_of, call, core
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.state import Machine

SAVED = ("rbx", "rbp", "r12", "r13", "r14", "r15")
"""The registers that a callee must keep, in the System V convention for x86-64."""

FRAME_BYTES = 8 * (len(SAVED) + 1)
"""The size of what tops a suspended stack: `SAVED`, the last first, and where to go on."""

ASSEMBLY = (
    ".globl switch_stack, start_stack",
    # A switch saves the stack pointer at its first argument, and continues on its second.
    "switch_stack:",
    *(f"pushq %{register}" for register in SAVED),
    "movq %rsp, (%rdi)",
    "movq %rsi, %rsp",
    *(f"popq %{register}" for register in reversed(SAVED)),
    "retq",
    # A new stack finds its function in r15, and the machine in r14.
    "start_stack:",
    "movq %r14, %rdi",
    "callq *%r15",
)

_SUSPENDED = offset_of(Machine.dtype, "suspended")


@unique
class Request(IntEnum):
    """Why native code hands control to Python. `_device/hazards.py` words those that are faults."""

    DONE = 0
    PAUSE = 1
    """A chance for Python to see a Ctrl-C. Nothing else is needed."""
    LOCATE = 2
    """An access lies in no known extent, so Python must add one or report it."""
    SLOT = 3
    """The scheduler needs memory for one more resident cluster."""
    CLUSTERS = 4
    """The scheduler has started all the clusters that it was given, and would take more."""
    PRINT, MORE_EPOCHS, MORE_NODES = range(5, 8)
    TRAP, ASSERT, OVERFLOW, STALLED = range(8, 12)
    MISALIGNED, OVERHANG, CONSTANT, BAD_START, BAD_SIZE = range(12, 17)
    UNINITIALISED, UNDEFINED_VALUE, UNDEFINED_ADDRESS, UNDEFINED_BRANCH = range(17, 21)
    RACE, STALE, UNFENCED, ABSENT_BLOCK, EARLY_END = range(21, 26)
    LEFT_IN_FLIGHT, REGISTER_IN_FLIGHT, REGISTER_UNFENCED = range(26, 29)
    PASSED_BARRIER, SKIPPED_BARRIER, OTHER_BARRIER, BARRIER_COUNT = range(29, 33)
    DEADLOCK, OUTSIDE_MASK, NO_MBARRIER, EXTRA_ARRIVAL = range(33, 37)
    BAD_TENSOR_MAP, INTERLEAVED, ASKEW_BOX, NEGATIVE_BOX, RAGGED_STORE = range(37, 42)


@core
def ask(machine: Machine, request: int, site: int, address: int) -> int:
    """Hand control to Python, and return once it has dealt with the request."""
    machine.report.request, machine.report.site, machine.report.address = request, site, address
    return call(machine.switch, address_of(machine) + _SUSPENDED, machine.host)


@core
def report(machine: Machine, request: Request, site: int, address: int) -> None:
    """Tell Python of a hazard, once for each kind and instruction in a launch."""
    record = machine.sites[site]
    if not record.reported >> request & 1:
        record.reported |= 1 << request
        ask(machine, request, site, address)
