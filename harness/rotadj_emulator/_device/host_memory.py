"""Seeing the host touch pinned or managed memory that a stream is still using.

The pages under an unfinished operation are protected, so the host's access faults. The handler
reports the race and opens the page, and the access goes on.
"""

import ctypes
import mmap
import re
import signal
import struct
from collections.abc import Callable, Collection
from typing import TypeVar

from rotadj_emulator._device.footprints import READ, UPDATED, WRITTEN, Footprint
from rotadj_emulator._device.locking import LOCK, called_from_c
from rotadj_emulator._device.operations import History

Result = TypeVar("Result")

PAGE, OPEN = mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE

SMALL = 2**16
"""The largest allocation whose partly used pages are guarded. In others `read` would fail there."""

_SA_SIGINFO, _SA_NODEFER = 4, 0x40000000
_FAULT_ADDRESS, _INSTRUCTION, _ERROR_CODE = 16, 168, 192  # In `siginfo_t` and `ucontext_t`.
_IS_A_WRITE = 2
_ATOMIC = re.compile(rb"\x66?(\xf0|[\x40-\x4f]?[\x86\x87])")
"""The start of an x86 instruction that is atomic: one with `lock`, or `xchg`."""

_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64)
_ACTION = struct.Struct("Q128xi12x")
"""C's `struct sigaction`, with its handler and its flags."""


def _whole_pages(span: range) -> range:
    """The pages wholly within a range. Registered memory shares its others with Python's heap."""
    return range(span.start + -span.start % PAGE, span.stop - span.stop % PAGE)


def _protect(span: range, protection: int = OPEN) -> None:
    """Set the protection of the pages that lie wholly within a range of addresses."""
    if pages := _whole_pages(span):
        ctypes.pythonapi.mprotect(*map(ctypes.c_uint64, (pages.start, len(pages))), protection)


def unguard(history: History) -> None:
    """Open the pages of an allocation that is freed, since they may be used for anything next."""
    _protect(history.host_pages)
    history.host_pages = range(0)


class HostMemory:
    """The guard on pinned and managed pages. `touch` judges an access, and says if it raced."""

    def __init__(self, touch: Callable[[History, Footprint], bool]) -> None:
        self._touch, self._guarded = touch, set[History]()
        self._handler, self._before = _Handler(self._on_fault), b""

    def guard(self, others: Collection[History] = ()) -> None:
        """Protect what is in use now, in these allocations and in those from before."""
        if not (others or self._guarded):
            return
        histories = self._guarded | {each for each in others if each.host_pages}
        self._open()
        self._guarded = {each for each in histories if each.entries and each.host_pages}
        if self._guarded:
            self._take_over()
        for history in self._guarded:
            pages, base = _whole_pages(history.host_pages), history.host_pages.start
            prints = [each for entries in history.entries.values() for _, each in entries]
            for each in sorted(prints, key=lambda each: each.modes & (WRITTEN | UPDATED)):
                slack = PAGE - 1 if len(pages) <= SMALL else 0
                start, stop = base + each.start - slack, base + each.stop + slack
                protection = 0 if each.modes & (WRITTEN | UPDATED) else mmap.PROT_READ
                _protect(range(max(start, pages.start), min(stop, pages.stop)), protection)

    def unguarded(self, work: Callable[[], Result]) -> Result:
        """Do the device's work, which the host does here, with all pages open."""
        if not self._guarded:
            return work()
        guarded, self._guarded = self._open(), set()
        try:
            return work()
        finally:
            self.guard(guarded)

    def _open(self) -> set[History]:
        for history in self._guarded:
            _protect(history.host_pages)
        return self._guarded

    def _take_over(self) -> None:
        """Install the handler of SIGSEGV, which `faulthandler`, for one, may have replaced."""
        own = ctypes.cast(self._handler, ctypes.c_void_p).value
        action, before = _ACTION.pack(own, _SA_SIGINFO | _SA_NODEFER), ctypes.c_buffer(_ACTION.size)
        ctypes.pythonapi.sigaction(signal.SIGSEGV, action, before)
        self._before = self._before if _ACTION.unpack(before)[0] == own else before.raw

    @called_from_c
    def _on_fault(self, _: int, details: int, context: int) -> None:
        address = ctypes.c_uint64.from_address(details + _FAULT_ADDRESS).value
        with LOCK:
            history = next((each for each in self._guarded if address in each.host_pages), None)
            if not history:  # The access is tried again, and then meets the earlier handler.
                ctypes.pythonapi.sigaction(signal.SIGSEGV, self._before, None)
                return
            writes = ctypes.c_uint64.from_address(context + _ERROR_CODE).value & _IS_A_WRITE
            offset, page = address - history.host_pages.start, address - address % PAGE
            code = ctypes.string_at(ctypes.c_uint64.from_address(context + _INSTRUCTION).value, 3)
            mode = UPDATED if _ATOMIC.match(code) else WRITTEN if writes else READ
            has_raced = self._touch(history, Footprint(offset, offset + 1, mode))
            _protect(history.host_pages if has_raced else range(page, page + PAGE))
