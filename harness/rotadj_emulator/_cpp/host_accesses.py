"""The hazards of host code that touches device memory, or memory that a stream is still using.

The host's code is compiled to call `host_accesses.c` before each access. That misses what other
libraries do with a pointer, but for the C library's `COPIERS`.
"""

import ctypes
import linecache
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from rotadj_emulator import _findings
from rotadj_emulator._cpp import toolchain
from rotadj_emulator._cpp.store import digest, stored
from rotadj_emulator._device.footprints import READ, WRITTEN, Footprint
from rotadj_emulator._device.gpu import VirtualGpu
from rotadj_emulator._device.hazards import OUT_OF_BOUNDS
from rotadj_emulator._device.memory import Allocation
from rotadj_emulator._device.operations import NATIVE_CALLERS
from rotadj_emulator._driver.exports import AFTER_EACH_CALL
from rotadj_emulator._driver.foreign import native_stack
from rotadj_emulator._errors import CompileError
from rotadj_emulator._ptx.body import Line

# Headers must not learn of the sanitizer, and a fortified copier would pass by the wrapped ones.
FLAGS = "-fsanitize=kernel-address", "-U__SANITIZE_ADDRESS__", "-U_FORTIFY_SOURCE"
COPIERS = {"memcpy", "memmove", "memset", "memcmp", "fread", "fwrite"}

Place = tuple[str, int]
"""A file and a line."""

_SOURCE = Path(__file__).with_suffix(".c")
_CAUSE = "a device pointer is used on the host, where a copy or a kernel is needed"
_NOT_THE_USERS = re.compile(r"^/usr/(?:include|lib)/|/(?:site|dist)-packages/|^\?\?|tmpxft_")

_libraries: dict[str, Callable[[Place], Place]] = {}


def watch(
    gpu: VirtualGpu, library: Path, relocate: Callable[[Place], Place] = lambda at: at
) -> None:
    """Call this before the library is loaded. `relocate` gives the user's name for a line."""
    _libraries[str(library)] = relocate
    _watcher(gpu)


def forget_reports(gpu: VirtualGpu) -> None:
    """A line that has been reported will be reported again."""
    _watcher(gpu)[0].rotadj_mark(0, 0, 0)


@cache
def _watcher(gpu: VirtualGpu) -> tuple[ctypes.CDLL, object]:
    def build(target: Path) -> Iterable[Path]:
        toolchain.run(
            [toolchain.host_compiler(), "-xc", "-O2", "-shared", "-fPIC", _SOURCE, "-o", target]
        )
        return ()

    path = stored((toolchain.identity(), digest(_SOURCE)), ".so", build)
    watcher = ctypes.PyDLL(str(path), ctypes.RTLD_GLOBAL)
    watcher.rotadj_mark.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int
    is_busy: dict[Allocation, bool] = {}
    """Pinned and managed memory is watched only while a stream may be using it."""

    def mark(allocation: Allocation, is_live: bool) -> None:
        if allocation.kind == "device":
            watcher.rotadj_mark(allocation.start, allocation.size, is_live)
        elif is_live:
            is_busy[allocation] = False
        elif is_busy.pop(allocation):
            watcher.rotadj_mark(allocation.start, allocation.size, False)

    def follow_the_streams() -> None:
        for allocation, was_busy in is_busy.items():
            if was_busy != bool(allocation.history.entries):
                is_busy[allocation] = not was_busy
                watcher.rotadj_mark(allocation.start, allocation.size, not was_busy)

    def calling_line() -> Line | None:
        """Looking costs time, and with one stream only the host can race."""
        found = _users_frame() if is_busy or gpu.streams.created else None
        return Line(*found[1:]) if found else None

    signature = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int)
    callback = signature(lambda *access: _report(gpu, *access))
    pointer = ctypes.c_void_p.in_dll(watcher, "rotadj_on_host_access")
    pointer.value = ctypes.cast(callback, ctypes.c_void_p).value
    with gpu.exclusive():
        gpu.memory.listeners.append(mark)
        AFTER_EACH_CALL.append(follow_the_streams)
        NATIVE_CALLERS.append(calling_line)
        for allocation in gpu.memory.allocations.overlapping(0, 2**64):
            mark(allocation, True)
    return watcher, callback


def _report(gpu: VirtualGpu, address: int, size: int, writes: int) -> None:
    with gpu.exclusive():
        array, allocation = gpu.memory.arrays.at(address), gpu.memory.allocations.at(address)
        if allocation and allocation.kind != "device":
            _report_a_race(gpu, allocation, address, size, writes)
    # A `__managed__` variable lies among its module's others, but is on no one device.
    if not allocation or allocation.kind != "device" or (array and array.device is None):
        return
    function, file, line = _users_frame() or ("host code", None, None)
    text = linecache.getline(file, line).strip() if file and line else ""
    place = f"at {Path(file).name} line {line} (`{text}`)" if file else "at an unknown line"
    where = (
        f"byte {address - array.start} of {array.name} of {array.size} bytes" if array else "memory"
    )
    deed = f"{'writes' if writes else 'reads'} {size} byte{'s' * (size > 1)}"
    story = f"the host {deed} at {where} on the device, which only a kernel or a copy may touch"
    _findings.report(_findings.Hazard(OUT_OF_BOUNDS, function, place, story, file, line, _CAUSE))


def _report_a_race(
    gpu: VirtualGpu, allocation: Allocation, at: int, size: int, writes: int
) -> None:
    # A host function may tell any thread, by means that are not seen, that its stream is done.
    if not any(operation.name == "a host function" for operation in gpu.streams.log):
        start = at - allocation.start
        footprint = Footprint(start, start + size, WRITTEN if writes else READ)
        gpu.streams.touch_from_the_host(allocation.history, footprint)


def _users_frame() -> tuple[str, str, int] | None:
    frames = (frame for frame in native_stack() if frame.library in _libraries)
    return next(filter(None, (_users_line(*frame) for frame in frames)), None)


@cache
def _users_line(library: str, offset: int) -> tuple[str, str, int] | None:
    """The function, file and line of the call that returns to an offset, if the user wrote it."""
    with suppress(CompileError, OSError):
        said = toolchain.run(["addr2line", "-Cfie", library, hex(offset - 1)]).splitlines()
        for function, place in zip(said[::2], said[1::2], strict=False):
            if (found := re.match(r"(.*):(\d+)", place)) and not _NOT_THE_USERS.search(found[1]):
                return function.partition("(")[0], *_libraries[library]((found[1], int(found[2])))
    return None
