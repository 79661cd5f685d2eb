"""Switching a process over to the virtual GPU. That cannot be undone."""

import atexit
import importlib
import platform
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from rotadj_emulator import _children, _findings
from rotadj_emulator._cards import CARD_NAMES, CARDS
from rotadj_emulator._errors import NotEmulatedError, refusal_behind
from rotadj_emulator._patching import Original, when_imported, wrap

if TYPE_CHECKING:
    from rotadj_emulator._device.gpu import VirtualGpu
    from rotadj_emulator._device.sampling import Sample


class Hosted(NamedTuple):
    """A GPU library that can run on the virtual GPU, with its adapter and the versions that fit."""

    module: str
    """The module whose import sets off the adapter."""
    adapter: str
    """The adapter's module in `_adapters`."""
    distribution: str
    oldest: tuple[int, int]
    newest: tuple[int, int]
    """The newest version known to work. Adapters use private parts, so a later one is probed."""
    extra: str = "cuda13"
    """The extra of rotadj that installs the library."""
    needs_cpp: bool = False
    """Whether the adapter, or one that it builds on, has a part in C++."""


LIBRARIES = {
    "cupy": Hosted("cupy", "for_cupy", "cupy-cuda13x", (14, 0), (14, 3)),
    "numba-cuda": Hosted("numba.cuda", "for_numba", "numba-cuda", (0, 30), (0, 30)),
    "torch": Hosted("torch", "for_torch", "torch", (2, 11), (2, 16), "torch", needs_cpp=True),
    "triton": Hosted("triton", "for_triton", "triton", (3, 6), (3, 9), "triton", needs_cpp=True),
}
MACHINE_CODE = {
    f"cupy_backends.cuda.libs.{name.lower()}": name for name in ("cuSOLVER", "cuSPARSE", "cuTENSOR")
}
"""CuPy's modules whose import is refused, with the name of NVIDIA's library behind each."""
ONLY_PROBING = "torch cupy cupy_backends cupyx cuda numba_cuda triton jaxlib jax_plugins nvidia"
"""The packages that carry NVIDIA's runtime, and go on when it finds no GPU."""
AUTOTUNE = "all", "one"
"""How many of its configurations an autotuner may try. The first is the default."""


class _Settings(NamedTuple):
    """The arguments of `install`, as they are kept and passed on to child processes."""

    card: str = CARD_NAMES[0]
    sanitize: bool = True
    without: Sequence[str] = ()
    trace: bool = False
    first_nan: bool = False
    autotune: str = AUTOTUNE[0]
    seed: int = 0


_gpu: "VirtualGpu | None" = None
_settings = _Settings()
_adapted: set[str] = set()
_left_out: str | None = None


class LibraryNotEmulatedError(NotEmulatedError, ImportError):
    """A refused import. A program that can do without the library takes it for a missing one."""


def install(
    card: str | None = None,
    *,
    sanitize: bool | None = None,
    without: Sequence[str] | None = None,
    trace: bool | None = None,
    first_nan: bool | None = None,
    autotune: str | None = None,
    seed: int | None = None,
) -> None:
    """Give the virtual GPU to this process, and to the Python processes that it starts.

    `card` is "h100" at first, or "a100". With `sanitize=False`, races and uninitialised memory are
    not looked for. The libraries in `without` are left as they are. `trace` prints each operation.
    With `first_nan`, a launch that stores a NaN or an infinity prints the line that first made one.
    With `autotune="one"`, in place of "all", an autotuner tries only one of its configurations.
    The `seed`, 0 at first, picks that one, and the orders in which blocks start from now on.
    What is not given stays as it was, or as the parent process has it.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    is_the_first = not (inherited := _children.inherited())
    settings = (_settings if _gpu else _Settings(**inherited))._replace(**given)
    if settings.card not in CARDS:
        raise ValueError(f"no card is called {card!r}; there are {', '.join(CARDS)}")
    if settings.autotune not in AUTOTUNE:
        raise ValueError(f"autotune must be {' or '.join(AUTOTUNE)}, not {autotune!r}")
    if unknown := set(without or ()) - set(LIBRARIES):
        raise ValueError(f"no library is called {min(unknown)!r}; there are {', '.join(LIBRARIES)}")
    if reason := why_unavailable():
        raise NotEmulatedError(f"this platform: {reason}")
    _configure(settings)
    if _gpu and seed is not None:
        _gpu.engine.draws.cache_clear()
    _children.pass_on(settings._asdict())
    if is_the_first or _findings.watchers:
        _children.open_inbox()


def run_program(source: str | Path, arguments: Sequence[str] = (), nvcc: Sequence[str] = ()) -> int:
    """Build a CUDA C++ program and run it in a child process, after `install`.

    `nvcc` holds more flags and source files. The result is the program's exit status, or minus
    the signal that ended it. A compiler's complaint is raised as `CompileError`.
    """
    from rotadj_emulator._cpp import programs

    if not _gpu:
        raise RuntimeError("call rotadj_emulator.install() before run_program()")
    return programs.run(Path(source), arguments, nvcc)


def inherit() -> None:
    """Install the virtual GPU in a child process, if its parent has it."""
    if _children.inherited():
        install()
        wrap(sys, "excepthook", _explain)


def _explain(explain: Original, kind: type, error: BaseException, frames: object) -> None:
    """Report an uncaught refusal, since the whole program needed what was refused."""
    explain(kind, error, frames)
    if refusal := refusal_behind(error):
        _findings.report(NotEmulatedError(*refusal.args))


def active() -> "VirtualGpu | None":
    """This process's virtual GPU, or None before `install`."""
    return _gpu


def installed_card() -> str | None:
    """The name of the card, if this process has the virtual GPU."""
    return _gpu.card.name if _gpu else None


def join_streams() -> str | None:
    """Wait for every stream, and name the last operation that the host had not yet waited for."""
    if not _gpu:
        return None
    from rotadj_emulator._device.locking import LOCK

    with LOCK:
        if operation := _gpu.streams.left_running():
            _gpu.streams.synchronize(*_gpu.streams.created)
    return operation.name if operation else None


def why_unavailable(*libraries: str) -> str | None:
    """In one line, why the virtual GPU cannot run here, or cannot run the named libraries."""
    if (sys.platform, platform.machine(), platform.libc_ver()[0]) != ("linux", "x86_64", "glibc"):
        return "the virtual GPU needs Linux with glibc on x86-64"
    for library in map(LIBRARIES.__getitem__, libraries):
        if not (version := _version(library)):
            return f"the virtual GPU needs {library.distribution}, from the extra {library.extra}"
        if _numbers(version) < library.oldest:
            oldest = "{}.{}".format(*library.oldest)
            return f"the virtual GPU needs {library.distribution} {oldest} or later, not {version}"
        if library.needs_cpp and not shutil.which("g++"):
            return f"the virtual GPU needs g++ for {library.distribution}; `apt install g++` has it"
    return None


def why_left_out() -> str | None:
    """Why a library that this process has imported did not get the virtual GPU, if one did not."""
    return _left_out


def _version(library: Hosted) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(library.distribution)
    except metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> tuple[int, ...]:
    """A version's major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _configure(settings: _Settings) -> None:
    """Start the GPU if need be, apply the settings, and adapt each library once it is imported."""
    global _gpu, _settings
    from rotadj_emulator._device.gpu import gpu
    from rotadj_emulator._device.locking import hold_interruptions
    from rotadj_emulator._driver.library import load_driver

    if is_the_first := not _gpu:
        load_driver(set(ONLY_PROBING.split()))
        sys.meta_path.insert(0, _MachineCodeFinder())
        atexit.register(_findings.collect)
        hold_interruptions()
    if gpu.contexts and settings.card != gpu.card.name:
        raise ValueError(f"this process has used the card {gpu.card.name} already")
    _gpu, _settings, gpu.card = gpu, settings, CARDS[settings.card]
    gpu.options = gpu.options._replace(sanitizes=settings.sanitize, seed=settings.seed)
    gpu.options = gpu.options._replace(recorded=None)
    if settings.first_nan:
        from rotadj_emulator._tracing.nans import FirstNan

        gpu.options = gpu.options._replace(recorded=FirstNan())
    gpu.streams.traces, gpu.tunes_one = settings.trace, settings.autotune == "one"
    for name, library in LIBRARIES.items():
        if is_the_first or library.module in sys.modules:
            when_imported(library.module, partial(_adapt, name))


class _MachineCodeFinder:
    """The import hook that refuses a library of machine code."""

    def find_spec(self, name: str, *_: object) -> None:
        if name in MACHINE_CODE:
            raise LibraryNotEmulatedError(f"{MACHINE_CODE[name]}, whose kernels are machine code")


def _adapt(name: str, _: ModuleType) -> None:
    """Run a library's adapter, once. One that cannot be adapted is left out: it may go unused."""
    global _left_out
    if name in (*_adapted, *_settings.without):
        return
    _adapted.add(name)
    if reason := why_unavailable(name):
        _left_out = reason
        return
    version = _version(library := LIBRARIES[name]) or ""
    is_new = _numbers(version) > library.newest
    try:
        adapter = importlib.import_module(f"{__package__}._adapters.{library.adapter}")
        adapter.adapt()
        if is_new:
            with _findings.watching() as seen:
                if (result := adapter.probe()) != [1, 2] or seen.take():
                    raise ArithmeticError(f"a probe gave {result} or a hazard, in place of [1, 2]")
    except Exception as error:
        if not is_new:
            raise
        pin = "{}=={}.{}.*".format(library.distribution, *library.newest)
        failure = f"the virtual GPU fails with {library.distribution} {version} ({error!r:.200})"
        _left_out = f"{failure}; pip install '{pin}' is known to work"


@contextmanager
def launch_options(aim: str, **options: Any) -> Iterator[None]:
    """Change the options of the launches inside this `with` block."""
    if not (gpu := active()):
        raise RuntimeError(f"there is nothing to {aim} until `rotadj_emulator.install` is called")
    before, gpu.options = gpu.options, gpu.options._replace(**options)
    try:
        yield
    finally:
        gpu.options = before


@contextmanager
def sampling_blocks(seconds: float = 5.0) -> Iterator["Sample"]:
    """Make each launch inside this `with` block a trial, for sizes too large to run in full.

    Its limits are checked, and the grid's corners and a few other blocks are run, for at most so
    many seconds. Its arrays may be blank, so it reports only bad addresses that depend on no data.
    A large copy or set is left undone, and the devices have all of a card's memory.
    """
    from rotadj_emulator._device.sampling import Sample

    with launch_options("sample", sample=(sample := Sample(seconds))):
        yield sample
