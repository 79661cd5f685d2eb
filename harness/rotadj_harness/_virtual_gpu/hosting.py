"""Switching a process over to the virtual GPU. That cannot be undone."""

import importlib
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from rotadj_harness._virtual_gpu.errors import NotEmulatedError

if TYPE_CHECKING:
    from rotadj_harness._virtual_gpu.gpu import VirtualGpu


class Library(NamedTuple):
    module: str
    """Its adapter runs as soon as this has been imported."""
    adapter: str
    distribution: str
    oldest: tuple[int, int]
    newest: tuple[int, int]
    """The adapter uses private parts of the library, which are known between these versions."""
    extra: str = "cuda13"


LIBRARIES = {
    "cupy": Library("cupy", "for_cupy", "cupy-cuda13x", (14, 0), (14, 99)),
    "numba-cuda": Library("numba.cuda", "for_numba", "numba-cuda", (0, 30), (0, 30)),
    "torch": Library("torch", "for_torch", "torch", (2, 11), (2, 13), "torch"),
    "triton": Library("triton", "for_triton", "triton", (3, 6), (3, 9), "triton"),
}
MACHINE_CODE = {
    f"cupy_backends.cuda.libs.{name.lower()}": name
    for name in ("cuBLAS", "cuRAND", "cuSOLVER", "cuSPARSE", "cuTENSOR")
}

_gpu: "VirtualGpu | None" = None
hosted: list[str] = []
"""The libraries that find the virtual GPU in this process. It is empty if there is none."""


class LibraryNotEmulatedError(NotEmulatedError, ImportError):
    """A program that can do without the library catches this, as it would if that were missing."""


def active() -> "VirtualGpu | None":
    return _gpu


@contextmanager
def checking_only_addresses() -> Iterator[None]:
    """Looking for races would take many times the memory of a large array."""
    if not _gpu:
        yield
        return
    before, _gpu.options = _gpu.options, _gpu.options._replace(sanitizes=False)
    try:
        yield
    finally:
        _gpu.options = before


def why_not_hosted(*names: str) -> str | None:
    """In one line, why the virtual GPU cannot run here, or cannot run the named libraries."""
    if (sys.platform, platform.machine(), platform.libc_ver()[0]) != ("linux", "x86_64", "glibc"):
        return "the virtual GPU needs Linux with glibc on x86-64"
    for library in map(LIBRARIES.__getitem__, names):
        try:
            version = metadata.version(library.distribution)
        except metadata.PackageNotFoundError:
            return f"the virtual GPU needs {library.distribution}, from the extra {library.extra}"
        if not library.oldest <= tuple(map(int, version.split(".")[:2])) <= library.newest:
            fits = "{}.{} to {}.{}".format(*library.oldest, *library.newest)
            return f"the virtual GPU hosts {library.distribution} {fits}, not {version}"
    return None


def install(libraries: Sequence[str] = tuple(LIBRARIES)) -> "VirtualGpu":
    """From now on these libraries find the virtual GPU. Each is adapted when it is imported."""
    global _gpu
    if _gpu:
        return _gpu
    if reason := why_not_hosted():
        raise NotEmulatedError(f"this platform: {reason}")
    from rotadj_harness._virtual_gpu.driver.library import load_driver
    from rotadj_harness._virtual_gpu.gpu import VirtualGpu

    gpu = VirtualGpu()
    exports = load_driver(gpu)

    def adapt(name: str) -> None:
        if reason := why_not_hosted(name):  # The program may not need it on a GPU.
            gpu.suspicion = NotEmulatedError(f"this {name}: {reason}")
        else:
            module = f"{__package__}.adapters.{LIBRARIES[name].adapter}"
            importlib.import_module(module).adapt(gpu, exports)

    _gpu = gpu
    hosted.extend(libraries)
    pending = {LIBRARIES[name].module: name for name in libraries}
    sys.meta_path.insert(0, _Finder(pending, adapt))
    for module in pending.keys() & sys.modules.keys():
        adapt(pending.pop(module))
    return gpu


class _Finder(MetaPathFinder):
    def __init__(self, pending: dict[str, str], adapt: Callable[[str], None]) -> None:
        self._pending, self._adapt = pending, adapt

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name in MACHINE_CODE:
            raise LibraryNotEmulatedError(f"{MACHINE_CODE[name]}, whose kernels are machine code")
        if name not in self._pending:
            return None
        library = self._pending.pop(name)  # The other finders may ask this one again.
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        finally:
            self._pending[name] = library
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                self._adapt(library)

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec
