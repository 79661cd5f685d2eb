"""The hazard of host code that touches device memory, which here would simply work.

The host's code is compiled to call `host_accesses.c` before each access. That misses what other
libraries do with a pointer, but for the C library's `COPIERS`.
"""

import ctypes
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import chain, starmap
from pathlib import Path

from rotadj_emulator import _findings
from rotadj_emulator._cache import digest, stored
from rotadj_emulator._cpp import toolchain
from rotadj_emulator._device.callers import NATIVE_CALLERS, hazard_at, native_stack
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.hazards import OUT_OF_BOUNDS
from rotadj_emulator._device.locking import LOCK, called_from_c, locked
from rotadj_emulator._device.memory import Allocation
from rotadj_emulator._errors import CompileError
from rotadj_emulator._ptx.body import Line

# Headers must not learn of the sanitizer, and a fortified copier would pass by the wrapped ones.
FLAGS = "-fsanitize=kernel-address", "-U__SANITIZE_ADDRESS__", "-U_FORTIFY_SOURCE"
COPIERS = {"memcpy", "memmove", "memset", "memcmp", "fread", "fwrite"}

_SOURCE = Path(__file__).with_suffix(".c")
_RULE = "which only a kernel or a copy may touch"
_CAUSE = "a device pointer is used on the host, where a copy or a kernel is needed"
_NOT_THE_USERS = re.compile(r"^/usr/(?:include|lib)/|/(?:site|dist)-packages/|^\?\?|tmpxft_")
_STUB = "__device_stub_"

_libraries: dict[str, Callable[[Line], Line]] = {}


class HostHazard(_findings.Hazard):
    """A hazard in host code. Its `kernel` is the name of a function of the host."""

    def __str__(self) -> str:
        return f"{self.kind} in the host's `{self.kernel}`, {self.place}: {self.story}"


def watch(library: Path, relocate: Callable[[Line], Line]) -> None:
    """Watch a library that is about to be loaded. `relocate` gives the user's name for a line."""
    _libraries[str(library)] = relocate
    _watcher()


def forget_reports() -> None:
    """Forget which lines have been reported, so that they can be reported again."""
    _watcher().rotadj_mark(0, 0, 0)


@cache
def _watcher() -> ctypes.PyDLL:
    """Load `host_accesses.c`, and keep it told of device memory."""
    command = toolchain.host_compiler(), "-xc", "-O2", "-shared", "-fPIC", str(_SOURCE)
    path = stored((toolchain.identity(), digest(_SOURCE)), ".so", partial(toolchain.make, command))
    watcher = ctypes.PyDLL(str(path), ctypes.RTLD_GLOBAL)
    watcher.rotadj_mark.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int
    shared = set[Allocation]()

    def mark(allocation: Allocation, is_live: bool) -> None:
        if allocation.kind == "device":
            watcher.rotadj_mark(allocation.start, allocation.size, is_live)
        else:
            (shared.add if is_live else shared.discard)(allocation)

    def calling_line() -> Line | None:
        # Looking costs time, and a race needs a second stream or memory that the host shares.
        found = _users_frame() if shared or gpu.streams.created else None
        return found[1] if found else None

    pointer = ctypes.c_void_p.in_dll(watcher, "rotadj_on_host_access")
    pointer.value = ctypes.cast(_on_access, ctypes.c_void_p).value
    with LOCK:
        gpu.memory.listeners.append(mark)
        NATIVE_CALLERS.append(calling_line)
        for allocation in gpu.memory.allocations.overlapping(0, 2**64):
            mark(allocation, True)
    return watcher


@locked
def _report(address: int, size: int, writes: int) -> None:
    array = gpu.memory.arrays.at(address)
    if array and array.device is None:  # A `__managed__` variable lies among its module's others.
        return
    function, line = _users_frame() or ("code", None)
    where = array and f"byte {address - array.start} of {array.name} of {array.size} bytes"
    access = f"{'writes' if writes else 'reads'} {size} byte{'s' * (size > 1)}"
    story = f"the host {access} at {where or 'memory'} on the device, {_RULE}"
    _findings.report(HostHazard(*hazard_at(line, OUT_OF_BOUNDS, function, story, _CAUSE)))


_Callback = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int)
_on_access = _Callback(called_from_c(lambda *access: _report(*access)))


def _users_frame() -> tuple[str, Line] | None:
    """The function and the line of the innermost call that the user wrote."""
    frames, callee = (frame for frame in native_stack() if frame[0] in _libraries), ""
    for function, place in chain.from_iterable(starmap(_calls, frames)):
        # nvcc gives the kernel's own line to a launch's stub and to its caller.
        if place and _STUB not in function + callee:
            return function.partition("(")[0], place
        callee = function
    return None


@cache
def _calls(library: str, offset: int) -> list[tuple[str, Line | None]]:
    """The functions that make the call which returns to an offset, each with the user's line."""
    calls = []
    with suppress(CompileError, OSError):
        said = toolchain.run(["addr2line", "-Cfie", library, hex(offset - 1)]).splitlines()
        for function, place in zip(said[::2], said[1::2], strict=False):
            found = None if _NOT_THE_USERS.search(place) else re.match(r"(.*):(\d+)", place)
            line = _libraries[library](Line(found[1], int(found[2]))) if found else None
            calls.append((function, line))
    return calls
