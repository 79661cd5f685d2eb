"""From the names and files on a command line to the backends to run, and where."""

import importlib.util
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rotadj import Backend, BackendUnavailableError
from rotadj.extend import KINDS, backend_names, get_backend, is_built_in
from rotadj_harness._core.terminal import UsageError, complain, one_line
from rotadj_harness._core.workers import Link, Worker, WorkerError, file_name
from rotadj_harness._results.rows import EMULATED
from rotadj_harness._virtual_gpu import hosting

IMPORT_SECONDS = 30.0  # What loading a backend may take on top of the time limit.
GPU_BACKENDS = ("numba-cuda", "numba-cuda-atomic", "cupy", "cupy-atomic")


@dataclass(frozen=True)
class Target:
    name: str
    device: str = "cpu"
    """Where its arrays live, or "emulated"."""
    file: Path | None = None
    status: str | None = None
    """If it cannot run, the status of its row: "skip", "crash" or "timeout"."""
    reason: str = ""

    @property
    def label(self) -> str:
        """The `device` column."""
        return self.device.partition(":")[0]

    @property
    def home(self) -> str:
        """The device as the array libraries know it."""
        return "cuda:0" if self.device == EMULATED else self.device

    @property
    def is_on_a_gpu(self) -> bool:
        return self.home.startswith("cuda")

    def log(self, folder: Path, command: str) -> Path:
        return folder / "logs" / f"{file_name(command, self.name, self.label)}.log"

    def load(self) -> Backend:
        """If it is emulated, this process is switched over to the virtual GPU."""
        if self.device == EMULATED:
            hosting.install()
        if self.file and self.name not in backend_names(entry_points=False):
            load_file(self.file)
        return get_backend(self.name)


@dataclass
class Survey:
    targets: list[Target] = field(default_factory=list)
    wrong: bool = False
    """Whether a name or a file was wrong, or a named backend cannot run."""


def survey(specs: Sequence[str], folder: Path, timeout: float, emulates: bool) -> Survey:
    """Find out in workers, since even importing a backend can crash. No `specs` means all."""
    found, log = Survey(), folder / "logs" / "loading.log"
    worker = None
    try:
        for spec in dict.fromkeys(specs or backend_names()):
            is_file = spec.endswith(".py") or "/" in spec
            worker = worker if worker and worker.alive else Worker(_Surveyor, log, timeout)
            try:
                targets = worker.call("file" if is_file else "name", spec, emulates)
            except UsageError as error:
                complain(error)
                targets, found.wrong = [], True
            except WorkerError as error:
                reason = f"while loading: {error}; see logs/{log.name}"
                targets = [
                    Target(Path(spec).stem if is_file else spec, status=error.status, reason=reason)
                ]
            for target in targets:
                if specs and target.status == "skip":
                    complain(target.reason)
                    found.wrong = True
                found.targets.append(target)
    finally:
        if worker:
            worker.close()
    return found


def load_file(path: Path) -> list[str]:
    """Import a file, and return the names of the backends that it registers."""
    before = set(backend_names(entry_points=False))
    taken = not path.stem.isidentifier() or path.stem in sys.modules
    name = f"_rotadj_file_{len(sys.modules)}" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"{path}: no such Python file")
    sys.path.append(str(path.parent))
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except (Exception, SystemExit) as error:
        if _is_compile_error(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UsageError(f"{path}{lines[-1] if lines else ''}: {one_line(error)}") from error
    names = [name for name in backend_names(entry_points=False) if name not in before]
    if not names:
        raise UsageError(f'{path} registers no backend; put @rotadj.register("name") on a class')
    return names


def devices_of(backend: Backend) -> list[str]:
    """A torch backend that can use a GPU does; the built-in one runs on the CPU as well."""
    kind = KINDS[backend.arrays]
    home = kind.home("cpu", backend.devices)
    if backend.arrays == "torch" and kind.xp.cuda.is_available():
        gpu = kind.home("cuda:0", backend.devices)
        return [gpu, home] if is_built_in(backend.name) and gpu != home else [gpu]
    return [home]


def _is_compile_error(error: BaseException) -> bool:
    """A kernel that is compiled on import has failed, rather than the file being wrong."""
    return any(
        word in kind.__name__ for kind in type(error).__mro__ for word in ("Compil", "Numba")
    )


class _Surveyor:
    def __init__(self, link: Link) -> None:
        self._link = link

    def file(self, spec: str, emulates: bool) -> list[Target]:
        path = Path(spec).absolute()
        with self._link.watch(IMPORT_SECONDS):
            return [target for name in load_file(path) for target in locate(name, path, False)]

    def name(self, name: str, emulates: bool) -> list[Target]:
        if name not in backend_names():
            raise UsageError(
                f"no backend is called {name!r}; there are {', '.join(backend_names())}"
            )
        with self._link.watch(IMPORT_SECONDS):
            return locate(name, None, emulates)


def locate(name: str, file: Path | None = None, emulates: bool = True) -> list[Target]:
    try:
        devices = devices_of(get_backend(name))
        is_virtual = {device: device != "cpu" and bool(hosting.active()) for device in devices}
        return [Target(name, EMULATED if is_virtual[each] else each, file) for each in devices]
    except BackendUnavailableError as error:
        if file and error.__cause__ and not isinstance(error.__cause__, ImportError | TypeError):
            raise error.__cause__ from None
        reason = str(error)
    if name not in GPU_BACKENDS:
        return [Target(name, "cpu", file, "skip", reason)]
    obstacle = _why_not_emulated(name) if emulates else "emulation is off"
    return [
        Target(name, "cuda", file, "skip", f"{reason} ({obstacle})")
        if obstacle
        else Target(name, EMULATED)
    ]


def _why_not_emulated(name: str) -> str | None:
    if name.startswith("cupy"):
        return hosting.why_not_hosted("cupy")
    # Its arrays are CuPy's, or else torch's.
    reason = hosting.why_not_hosted("numba-cuda", "cupy")
    return reason and hosting.why_not_hosted("numba-cuda", "torch") and reason
