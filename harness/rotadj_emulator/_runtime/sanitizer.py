"""The rules for one thread's load, store or atomic. `filter.py` spares most accesses them."""

from rotadj_emulator._runtime import accesses, state
from rotadj_emulator._runtime.accesses import ATOMIC, OBSERVES, OVERHANGS, READS, VOLATILE, WRITES
from rotadj_emulator._runtime.detectors import Extent
from rotadj_emulator._runtime.pointers import Byte, address_of, core, fill, noinline
from rotadj_emulator._runtime.races import differs, watch
from rotadj_emulator._runtime.recording import record_access
from rotadj_emulator._runtime.requests import Request, ask, report
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.spinning import poll
from rotadj_emulator._runtime.stamps import signed
from rotadj_emulator._runtime.state import Block, Machine
from rotadj_emulator._runtime.sweeps import flush_log

UNDEFINED = 3
"""The flag of a byte that has been written with an undefined value."""


@core
def access(machine: Machine, index: int, address: int, size: int) -> int:
    """Check the running thread's access by site `index`, and return the address to use."""
    site, thread = machine.sites[index], machine.thread
    warp, lane = thread.warp, thread.index % WARP
    start, extent = address, site.extent
    machine.signature.site, machine.signature.access = index, site.access
    if site.access & VOLATILE and site.access & WRITES:
        _suspect_an_update(machine, warp.last_access[lane], address)
    warp.last_access[lane] = index + 1
    warp.trails[lane] += address
    if not (extent and holds(extent, address, size)):
        extent = thread.local
        if not holds(extent, address, size):
            if not _locate(machine, index, address, size):
                return _refuse(machine)
            extent, whole = site.extent, size
            start = max(address, extent.start)
            size = min(address + size, extent.stop) - start
            if size < whole and _changes_outside(machine, index, start - address, size):
                report(machine, Request.OVERHANG, index, address)
                return _refuse(machine)
    if machine.recording:
        record_access(machine, index, start, size, not extent.is_shared and extent != thread.local)
    if address & site.size - 1:
        report(machine, Request.MISALIGNED, index, address)
    if extent.written:
        _track_written(machine, index, address, extent.written + start - extent.start, size)
    if machine.undefined >> lane & 1 and site.access & WRITES:
        _store_undefined(machine, index, extent, start, size)
    if machine.cluster_size > 1 and extent.is_shared and extent.written:
        _visit(machine, index, address)
    if shadow := extent.shadow:
        if shadow.touched:
            for cell in range(start >> shadow.shift, (start + size - 1 >> shadow.shift) + 1):
                Byte.at(shadow.touched + cell).value |= site.mode * machine.mode_scale
        if shadow.logged == machine.log.serial:
            flush_log(machine)
        if shadow.stores or shadow.atomics:
            watch(machine, extent, start, size)
    if site.access & OBSERVES:
        value = sum(Byte.at(start, n).value << 8 * n for n in range(min(size, 8)))
        poll(machine, index, address, value, not extent.is_shared)
    elif site.access & (ATOMIC | WRITES | accesses.UPDATES) == ATOMIC | WRITES:
        # A changed flag is progress, since it may end another thread's wait.
        machine.progress |= differs(address, address_of(machine.value), size)
    return address


def _suspect_an_update(machine: Machine, last_access: int, address: int) -> None:
    """Count a volatile store as plain if it comes straight after a poll of the same place.

    Such a pair stands in for an atomic, and loses updates.
    """
    if machine.thread.polling.address == address and last_access:
        before = machine.sites[last_access - 1].access
        if before & VOLATILE and before & READS:
            machine.signature.access &= ~ATOMIC


@noinline
def _visit(machine: Machine, index: int, address: int) -> None:
    """Check and record an access to the shared memory of another block of the cluster.

    That memory exists only from a cluster barrier until its block ends.
    """
    if (owner := owner_of(machine, address)).rank != machine.block.rank:
        if not (owner.running and machine.leader.cluster.phase):
            machine.report.other_block = owner.number
            report(machine, Request.ABSENT_BLOCK, index, address)
        else:
            owner.visitor = signed(machine)
            machine.clocks.has_async |= machine.signature.actor >= state.MOST_THREADS


@noinline
def _changes_outside(machine: Machine, index: int, first: int, count: int) -> bool:
    """Whether a compare-and-swap would change a byte outside the `count` bytes from `first`.

    The swap leaves the bits that it would change in `machine.value`.
    """
    size = machine.sites[index].size if machine.sites[index].access & WRITES else 0
    return any(machine.value[n] and not first <= n < first + count for n in range(size))


def _track_written(machine: Machine, index: int, address: int, flags: int, size: int) -> None:
    """Report a read of memory that nothing has written, and mark what a write covers."""
    site = machine.sites[index]
    if site.access & READS and _is_blank(flags, size, site.needed):
        report(machine, Request.UNINITIALISED, index, address)
    if site.access & WRITES:
        fill(flags, size, 1)
    elif site.access & READS and all(Byte.at(flags, n).value == UNDEFINED for n in range(size)):
        machine.undefined |= 1 << machine.thread.index % WARP


@noinline
def _store_undefined(machine: Machine, index: int, extent: Extent, start: int, size: int) -> None:
    """Report an undefined value in global memory. Shared and local memory only pass it on."""
    if not (extent.is_shared or extent == machine.thread.local):
        report(machine, Request.UNDEFINED_VALUE, index, start)
    elif extent.written:
        fill(extent.written + start - extent.start, size, UNDEFINED)
        # Each pointer's origin has its own extent of the array.
        each = machine.leader.cluster.extents
        while each:
            each.written_to, each = each.start, each.following


def _is_blank(flags: int, size: int, needed: int) -> bool:
    """Whether a load finds no byte written, or one of its `needed` bytes unwritten.

    A vector that is only copied may hold a struct's padding, so part of it is enough.
    """
    written = sum((Byte.at(flags, n).value & 1) << n for n in range(size))
    return written == 0 or ~written & needed & (1 << size) - 1 != 0


def _refuse(machine: Machine) -> int:
    """The address for an illegal access to use, where a load reads zeros and a store is lost."""
    fill(address_of(machine.void), state.WIDEST_ACCESS, 0)
    return address_of(machine.void)


def holds(extent: Extent, address: int, size: int) -> bool:
    return extent.start <= address <= extent.stop - size


def owner_of(machine: Machine, address: int) -> Block:
    """The block of the running cluster in whose shared memory an address lies."""
    rank = (address - machine.leader.shared_window) // state.SHARED_WINDOW
    return Block.at(address_of(machine.leader), rank)


@noinline
def _locate(machine: Machine, index: int, address: int, size: int) -> bool:
    """Point the site at the extent that holds the address. Python adds one, or reports why not."""
    site, cluster = machine.sites[index], machine.leader.cluster
    if not (extent := known_extent(machine, index, address, size)):
        if site.reported >> Request.LOCATE & 1:
            return False
        known, machine.report.size = machine.extent_count, size
        ask(machine, Request.LOCATE, index, address)
        if machine.extent_count == known:
            site.reported |= 1 << Request.LOCATE
            return False
        extent = machine.extents[known]
        if extent.is_shared:
            extent.following, cluster.extents = cluster.extents, extent
        else:
            extent.following, machine.global_extents = machine.global_extents, extent
    if extent.is_constant and site.access & WRITES:
        report(machine, Request.CONSTANT, index, address)
        return False
    site.extent = extent
    return True


@noinline
def known_extent(machine: Machine, index: int, address: int, size: int) -> Extent:
    """The extent that allows an access, if Python has added it already."""
    found = _search(machine, index, machine.leader.cluster.extents, address, size)
    return found or _search(machine, index, machine.global_extents, address, size)


def _search(machine: Machine, index: int, extent: Extent, address: int, size: int) -> Extent:
    """The extent that allows an access, if there is one in the list from `extent` on."""
    site = machine.sites[index]
    while extent:
        overlaps = extent.start - size < address < extent.stop and site.access & OVERHANGS
        if extent.origin == site.origin and (overlaps or holds(extent, address, size)):
            break
        extent = extent.following
    return extent
