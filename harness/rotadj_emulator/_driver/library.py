"""The stand-in for `libcuda.so.1`, and the ways in which a library asks it for more."""

import ctypes
import os
import pkgutil
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from rotadj_emulator._cards import RUNTIME_VERSION
from rotadj_emulator._device.callers import library_at, native_stack
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._driver import elf, exports
from rotadj_emulator._driver.exports import HANDLERS, Int, Ints, Text, Words, export, put
from rotadj_emulator._errors import NotEmulatedError, Status

SONAME = "libcuda.so.1"
_FOR_PER_THREAD = 2
"""The flag of `cuGetProcAddress` that asks for the per-thread default stream."""
_REFUSED = """cuCtxCreate cuCtxDestroy cuLinkCreate cuLinkAddData cuLinkAddFile cuLinkComplete
    cuLinkDestroy"""
"""These are looked up by name, so they must exist in order to be named when they are called."""
_ON_THE_WAY = "_ctypes", "libffi", "libc.", "libpthread", "libcudart"
"""The libraries that lie between a callback and the code that has called the runtime."""


def load_driver(only_probing: set[str]) -> None:
    """Load the stand-in, so that whoever opens the driver gets the virtual GPU.

    The packages that are `only_probing` ask their own runtime for a GPU, and carry on without.
    """
    with suppress(OSError):
        ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
        raise NotEmulatedError("a process that has loaded NVIDIA's driver already")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f"{__package__}.{module.name}")  # Each adds its handlers.
    export("cuGetExportTable", only_probing=only_probing)(export_table)
    names = [name for name in HANDLERS if re.fullmatch(r"cu[A-Z]\w+", name)]
    addresses = {name: exports.address(name) for name in (*names, *_REFUSED.split())}
    elf.load_library(SONAME, addresses | {f"{name}_v2": at for name, at in addresses.items()})


@export("cuGetProcAddress cudaGetDriverEntryPointByVersion")
@export("cudaGetDriverEntryPoint", version=RUNTIME_VERSION)
def look_up(name: Text, place: Words, version: Int, flags: int, found: Ints) -> None:
    """Look a function up. A changed signature is entered as "name@version" too."""
    versioned = f"{name.decode()}@{version}"
    known = versioned if versioned in HANDLERS else name.decode()
    is_per_thread = flags == _FOR_PER_THREAD if flags else gpu.caller.default_stream != 0
    place[0] = exports.address(known + exports.PER_THREAD_SUFFIX * is_per_thread)
    put((found, 0))


def export_table(only_probing: set[str]) -> int:
    """Refuse the first call of each copy of NVIDIA's runtime, which needs NVIDIA's own driver."""
    # Python's own executable may go by the name of any script.
    python, _ = library_at(ctypes.cast(ctypes.pythonapi.Py_IncRef, ctypes.c_void_p).value or 0)
    paths = [Path(library) for library, _ in native_stack() if library != python]
    outside = (path for path in paths if not path.name.startswith(_ON_THE_WAY))
    if (caller := next(outside, None)) and only_probing.isdisjoint(caller.parts):
        raise NotEmulatedError(
            f"NVIDIA's own CUDA runtime, which {caller.name} was built with; run its source"
            " with `rotadj emulate PROGRAM.cu`, or load that with torch's `cpp_extension`"
        )
    return Status.NOT_SUPPORTED
