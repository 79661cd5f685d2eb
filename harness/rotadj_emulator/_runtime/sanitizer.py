"""The check that every load, store and atomic goes through."""

from rotadj_emulator._runtime.fibers import ask, report
from rotadj_emulator._runtime.pointers import (
    Byte,
    address_of,
    fill,
    first_of_cluster,
    rarely,
    read_bytes,
    site_of,
)
from rotadj_emulator._runtime.races import sign, watch
from rotadj_emulator._runtime.records import U4, Record
from rotadj_emulator._runtime.spinning import poll
from rotadj_emulator._runtime.state import (
    ATOMIC,
    OBSERVES,
    OVERHANGS,
    READS,
    SHARED_WINDOW,
    VOLATILE,
    WRITES,
    Block,
    Extent,
    Machine,
    Request,
    Thread,
)

_ALL_WRITTEN = 0x01010101


class _FourFlags(Record):
    """The flags of a 32-bit word. Most accesses find them all set, and then need no loop."""

    value: U4


@rarely
def access(machine: Machine, index: int, address: int, size: int) -> int:
    """Check an access by site `index`, and return the address that it is to use."""
    site, thread = site_of(machine, index), Thread.at(machine.thread)
    start, extent = address, Extent.at(site.extent)
    machine.signature.access = site.access
    if site.access & VOLATILE and site.access & WRITES:
        _suspect_an_update(machine, thread, address)
    thread.last_access = index
    thread.polling.trail += address
    if not (site.extent and _holds(extent, address, size)):
        extent = thread.local
        if not _holds(extent, address, size):
            if not _locate(machine, index, address, size):
                return _refuse(machine)
            extent, whole = Extent.at(site.extent), size
            start = max(address, extent.start)
            size = min(address + size, extent.stop) - start
            if size < whole and _changes_outside(machine, index, start - address, size):
                report(machine, Request.OVERHANG, index, address)
                return _refuse(machine)
    if address & site.size - 1:
        report(machine, Request.MISALIGNED, index, address)
    if extent.written:
        flags = extent.written + start - extent.start
        if size != 4 or _FourFlags.at(flags).value != _ALL_WRITTEN:
            _track_written(machine, index, address, flags, size)
    if extent.touched:
        for cell in range(start >> extent.shift, (start + size - 1 >> extent.shift) + 1):
            Byte.at(extent.touched + cell).value |= site.deed
    elif machine.cluster_size > 1 and extent.is_shared:
        _visit(machine, thread, index, extent, address)
    if extent.stores or extent.atomics:
        watch(machine, thread, index, extent, start, size)
    if site.access & OBSERVES:
        poll(machine, index, address, read_bytes(start, min(size, 8)), not extent.is_shared)
    return address


def _suspect_an_update(machine: Machine, thread: Thread, address: int) -> None:
    """Count a volatile store as plain if it comes straight after a poll of the same place.

    Such a pair stands in for an atomic, and loses updates.
    """
    if thread.polling.address == address and thread.last_access >= 0:
        before = site_of(machine, thread.last_access).access
        if before & VOLATILE and before & READS:
            machine.signature.access &= ~ATOMIC


def owner_of(block: Block, address: int) -> Block:
    """The block of the same cluster in whose shared memory an address lies."""
    first = first_of_cluster(block)
    return Block.of(address_of(first), (address - first.shared_window) // SHARED_WINDOW)


@rarely
def _visit(machine: Machine, thread: Thread, index: int, extent: Extent, address: int) -> None:
    """Check and record an access to the shared memory of another block of the cluster.

    That memory exists only from a cluster barrier until its block ends.
    """
    block = Block.at(thread.block)
    owner = owner_of(block, address)
    if owner.rank != block.rank and extent.written:
        if not (owner.running and first_of_cluster(block).cluster.phase):
            machine.report.other_block = owner.number
            report(machine, Request.ABSENT_BLOCK, index, address)
        else:
            sign(machine, thread, index, owner.visitor)


@rarely
def _changes_outside(machine: Machine, index: int, first: int, count: int) -> bool:
    """Whether a compare-and-swap would change a byte outside the `count` bytes from `first`.

    The swap leaves the bits that it would change in `machine.value`.
    """
    site, changes = site_of(machine, index), 0
    for offset in range(site.size if site.access & WRITES else 0):
        changes |= machine.value[offset] * (not first <= offset < first + count)
    return changes != 0


def _holds(extent: Extent, address: int, size: int) -> bool:
    return extent.start <= address <= extent.stop - size


def _track_written(machine: Machine, index: int, address: int, flags: int, size: int) -> None:
    """Report a read of memory that nothing has written, and mark what a write covers."""
    site = site_of(machine, index)
    if site.access & READS and _is_blank(flags, size, site.needed):
        report(machine, Request.UNINITIALISED, index, address)
    if site.access & WRITES and size == 4:
        _FourFlags.at(flags).value = _ALL_WRITTEN
    elif site.access & WRITES:
        fill(flags, size, 1)


def _is_blank(flags: int, size: int, needed: int) -> bool:
    """Whether a load finds no byte written, or one of its `needed` bytes unwritten.

    A vector that is only copied may hold a struct's padding, so part of it is enough.
    """
    written = 0
    for offset in range(size):
        written |= Byte.at(flags + offset).value << offset
    return written == 0 or ~written & needed & (1 << size) - 1 != 0


@rarely
def _locate(machine: Machine, index: int, address: int, size: int) -> bool:
    """Point the site at the extent that holds the address. Python adds one, or reports why not."""
    site, cluster = site_of(machine, index), first_of_cluster(Block.at(machine.block)).cluster
    found = _search(machine, index, cluster.extents, address, size)
    found = found or _search(machine, index, machine.global_extents, address, size)
    if not found:
        if site.reported >> Request.LOCATE & 1:
            return False
        known, machine.report.size = machine.extent_count, size
        ask(machine, Request.LOCATE, index, address)
        if machine.extent_count == known:
            site.reported |= 1 << Request.LOCATE
            return False
        extent = Extent.of(machine.extents, known)
        found = address_of(extent)
        if extent.is_shared:
            extent.following, cluster.extents = cluster.extents, found
        else:
            extent.following, machine.global_extents = machine.global_extents, found
    if Extent.at(found).is_constant and site.access & WRITES:
        report(machine, Request.CONSTANT, index, address)
        return False
    site.extent = found
    return True


def _search(machine: Machine, index: int, first: int, address: int, size: int) -> int:
    """The address of the extent that allows an access, in the list from `first`, or 0."""
    site = site_of(machine, index)
    while first:
        extent = Extent.at(first)
        overlaps = extent.start - size < address < extent.stop and site.access & OVERHANGS
        if extent.origin == site.origin and (overlaps or _holds(extent, address, size)):
            break
        first = extent.following
    return first


def _refuse(machine: Machine) -> int:
    """The address for an illegal access to use, where a load reads zeros and a store is lost."""
    fill(address_of(machine.void), 32, 0)
    return address_of(machine.void)
