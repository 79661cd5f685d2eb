"""The check that every load, store and atomic goes through."""

from rotadj_harness._virtual_gpu.runtime.fibers import ask, report
from rotadj_harness._virtual_gpu.runtime.pointers import (
    Record,
    address_of,
    byte_at,
    extent_at,
    extent_of,
    fill,
    machine_at,
    native,
    rarely,
    site_of,
    thread_at,
)
from rotadj_harness._virtual_gpu.runtime.races import watch
from rotadj_harness._virtual_gpu.runtime.state import (
    ATOMIC,
    MACHINE,
    READS,
    WRITES,
    Request,
    offset_of,
)

MOST_POLLS = 2**22
"""How often a thread may find the same value in one place before it counts as waiting forever."""

_VOID = offset_of(MACHINE, "void")


def access(address_of_machine: int, index: int, address: int) -> int:
    """Check an access by site `index`, and return the address that it is to use."""
    machine = machine_at(address_of_machine)
    site, thread = site_of(machine, index), thread_at(machine.thread)
    size = site.size
    thread.last_access = index
    extent = extent_at(site.extent)
    if not (site.extent and _holds(extent, address, size)):
        extent = thread.local
        if not _holds(extent, address, size):
            if not _locate(machine, index, address):
                return _refuse(machine)
            extent = extent_at(site.extent)
    if address & size - 1:
        report(machine, Request.MISALIGNED, index, address)
    if extent.written:
        flags = extent.written + address - extent.start
        if site.access & READS and _is_blank(flags, size, site.needed):
            report(machine, Request.UNINITIALISED, index, address)
        if site.access & WRITES:
            fill(flags, size, 1)
    if extent.stores or extent.atomics:
        watch(machine, thread, index, extent, address)
    if site.access & ATOMIC:
        _count_polls(machine, thread, index, address)
    return address


@native
def _holds(extent: Record, address: int, size: int) -> bool:
    return extent.start <= address <= extent.stop - size


@native
def _is_blank(flags: int, size: int, needed: int) -> bool:
    """A vector that is only copied may hold a struct's padding, so part of it is enough."""
    written = 0
    for offset in range(size):
        written |= byte_at(flags + offset).value << offset
    return written == 0 or ~written & needed & (1 << size) - 1 != 0


@rarely
def _locate(machine: Record, index: int, address: int) -> bool:
    """Point the site at the extent that holds the address. Python adds one, or reports why not."""
    site, known = site_of(machine, index), machine.extent_count
    for number in range(known):
        extent = extent_of(machine, number)
        if extent.origin == site.origin and _holds(extent, address, site.size):
            site.extent = address_of(extent)
            return True
    if site.reported >> Request.LOCATE.value & 1:
        return False
    ask(machine, Request.LOCATE.value, index, address)
    if machine.extent_count == known:
        site.reported |= 1 << Request.LOCATE.value
        return False
    site.extent = address_of(extent_of(machine, known))
    return True


@native
def _refuse(machine: Record) -> int:
    """A refused load reads zeros, and a refused store is lost."""
    fill(address_of(machine) + _VOID, 32, 0)
    return address_of(machine) + _VOID


@native
def _count_polls(machine: Record, thread: Record, index: int, address: int) -> None:
    seen = 0
    for offset in range(min(site_of(machine, index).size, 8)):
        seen = seen << 8 | byte_at(address + offset).value
    thread.polls = thread.polls + 1 if (address, seen) == (thread.polled, thread.seen) else 0
    thread.polled, thread.seen = address, seen
    if thread.polls > MOST_POLLS:
        ask(machine, Request.STALLED.value, index, address)
