"""What a command runs: a backend, and where."""

from dataclasses import dataclass
from pathlib import Path

from rotadj import Backend, BackendUnavailableError
from rotadj.extend import KINDS, backend_names, get_backend, is_built_in
from rotadj_harness._commands.loading import import_file
from rotadj_harness._core.workers import file_name
from rotadj_harness._results.rows import EMULATED
from rotadj_harness._virtual_gpu import hosting

IMPORT_SECONDS = 30.0  # What loading a backend may take on top of the time limit.
GPU_BACKENDS = ("numba-cuda", "numba-cuda-atomic", "cupy", "cupy-atomic")


@dataclass(frozen=True)
class Target:
    name: str
    device: str = "cpu"
    """Where it works, or "emulated"."""
    file: Path | None = None
    status: str | None = None
    """If it cannot run, the status of its row: "skip", "crash" or "timeout"."""
    reason: str = ""
    origin: str = ""
    """It tells this target apart from another with the same name."""

    @property
    def title(self) -> str:
        """The `backend` column."""
        return f"{self.name} ({self.origin})" if self.origin else self.name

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
        return folder / "logs" / f"{file_name(command, self.title, self.label)}.log"

    def load(self) -> Backend:
        """If it is emulated, this process is switched over to the virtual GPU."""
        if self.device == EMULATED:
            hosting.install()
        if self.file and self.name not in backend_names(entry_points=False):
            import_file(self.file)
        return get_backend(self.name)


def locate(name: str, file: Path | None = None, emulates: bool = True) -> list[Target]:
    """Where a registered backend can run, judging by what it declares."""
    try:
        devices = _devices_of(get_backend(name))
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


def _devices_of(backend: Backend) -> list[str]:
    """A torch backend that can use a GPU does; the built-in one runs on the CPU as well."""
    kind = KINDS[backend.arrays]
    home = kind.home("cpu", backend.devices)
    if backend.arrays == "torch" and kind.xp.cuda.is_available():
        gpu = kind.home("cuda:0", backend.devices)
        return [gpu, home] if is_built_in(backend.name) and gpu != home else [gpu]
    return [home]


def _why_not_emulated(name: str) -> str | None:
    if name.startswith("cupy"):
        return hosting.why_not_hosted("cupy")
    # Its arrays are CuPy's, or else torch's.
    reason = hosting.why_not_hosted("numba-cuda", "cupy")
    return reason and hosting.why_not_hosted("numba-cuda", "torch") and reason
