"""The check that every load, store and atomic goes through."""

from rotadj_emulator._runtime.fibers import ask, report
from rotadj_emulator._runtime.pointers import (
    Extent,
    Machine,
    Thread,
    address_of,
    byte_at,
    extent_at,
    extent_of,
    fill,
    rarely,
    site_of,
    thread_at,
)
from rotadj_emulator._runtime.races import watch
from rotadj_emulator._runtime.state import (
    ATOMIC,
    MACHINE,
    OVERHANGS,
    READS,
    WRITES,
    Request,
    offset_of,
)

MOST_POLLS = 2**22
"""How often a thread may find the same value in one place before it counts as waiting forever."""

_VOID = offset_of(MACHINE, "void")


def access(machine: Machine, index: int, address: int) -> int:
    """Check an access by site `index`, and return the address that it is to use."""
    site, thread = site_of(machine, index), thread_at(machine.thread)
    start, size = address, site.size
    thread.last_access = index
    extent = extent_at(site.extent)
    if not (site.extent and _holds(extent, address, size)):
        extent = thread.local
        if not _holds(extent, address, size):
            if not _locate(machine, index, address):
                return _refuse(machine)
            extent = extent_at(site.extent)
            start = max(address, extent.start)
            size = min(address + size, extent.stop) - start
            if size < site.size and _changes_outside(machine, index, start - address, size):
                report(machine, Request.OVERHANG, index, address)
                return _refuse(machine)
    if address & site.size - 1:
        report(machine, Request.MISALIGNED, index, address)
    if extent.written:
        flags = extent.written + start - extent.start
        if site.access & READS and _is_blank(flags, size, site.needed):
            report(machine, Request.UNINITIALISED, index, address)
        if site.access & WRITES:
            fill(flags, size, 1)
    if extent.stores or extent.atomics:
        watch(machine, thread, index, extent, start, size)
    if site.access & ATOMIC:
        _count_polls(machine, thread, index, address)
    return address


@rarely
def _changes_outside(machine: Machine, index: int, first: int, count: int) -> bool:
    """A compare-and-swap leaves the bits that it would change in `value`."""
    site, changes = site_of(machine, index), 0
    for offset in range(site.size if site.access & WRITES else 0):
        changes |= machine.value[offset] * (not first <= offset < first + count)
    return changes != 0


def _holds(extent: Extent, address: int, size: int) -> bool:
    return extent.start <= address <= extent.stop - size


def _is_blank(flags: int, size: int, needed: int) -> bool:
    """A vector that is only copied may hold a struct's padding, so part of it is enough."""
    written = 0
    for offset in range(size):
        written |= byte_at(flags + offset).value << offset
    return written == 0 or ~written & needed & (1 << size) - 1 != 0


@rarely
def _locate(machine: Machine, index: int, address: int) -> bool:
    """Point the site at the extent that holds the address. Python adds one, or reports why not."""
    site, known = site_of(machine, index), machine.extent_count
    for number in range(known):
        extent = extent_of(machine, number)
        overlaps = extent.start - site.size < address < extent.stop and site.access & OVERHANGS
        if extent.origin == site.origin and (overlaps or _holds(extent, address, site.size)):
            site.extent = address_of(extent)
            return True
    if site.reported >> Request.LOCATE & 1:
        return False
    ask(machine, Request.LOCATE, index, address)
    if machine.extent_count == known:
        site.reported |= 1 << Request.LOCATE
        return False
    site.extent = address_of(extent_of(machine, known))
    return True


def _refuse(machine: Machine) -> int:
    """A refused load reads zeros, and a refused store is lost."""
    fill(address_of(machine) + _VOID, 32, 0)
    return address_of(machine) + _VOID


def _count_polls(machine: Machine, thread: Thread, index: int, address: int) -> None:
    seen = 0
    for offset in range(min(site_of(machine, index).size, 8)):
        seen = seen << 8 | byte_at(address + offset).value
    thread.polls = thread.polls + 1 if address == thread.polled and seen == thread.seen else 0
    thread.polled, thread.seen = address, seen
    if thread.polls > MOST_POLLS:
        ask(machine, Request.STALLED, index, address)
