"""What a command runs: a backend or another kernel, and where."""

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rotadj import Backend, BackendUnavailableError
from rotadj.extend import KINDS, backend_names, get_backend, is_built_in
from rotadj_harness._commands.loading import import_file
from rotadj_harness._core.guards import Watch
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._core.trial import Trial
from rotadj_harness._core.workers import file_name
from rotadj_harness._kernels.bench import Outline
from rotadj_harness._kernels.declaration import DECLARED
from rotadj_harness._kernels.kernel import Kernel
from rotadj_harness._kernels.trial import KernelTrial
from rotadj_harness._results import machine
from rotadj_harness._results.rows import EMULATED
from rotadj_harness._rotation.subject import Subject
from rotadj_harness._rotation.trial import RotationTrial
from rotadj_harness._virtual_gpu import hosting

IMPORT_SECONDS = 30.0  # What loading a backend may take on top of the time limit.
GPU_BACKENDS = ("numba-cuda", "numba-cuda-atomic", "cupy", "cupy-atomic")


class Choices(NamedTuple):
    """The options that change what a file of kernels means."""

    against: Path | None = None
    """A KernelBench task, which the file answers."""
    sizes: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, options: argparse.Namespace) -> "Choices":
        return cls(options.against and options.against.absolute(), tuple(options.size))


NO_CHOICES = Choices()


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
    is_a_kernel: bool = False
    """Whether it is any kernel, rather than a backend."""
    choices: Choices = NO_CHOICES
    outline: Outline | None = None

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

    def load(self) -> Backend | Kernel:
        """If it is emulated, this process is switched over to the virtual GPU."""
        if self.device == EMULATED:
            hosting.install()
        if self.file and self.is_a_kernel:
            named = [each for each in kernels_of(self.file, self.choices) if each.name == self.name]
            if not named:
                raise UsageError(f"{self.file} no longer has the kernel {self.name}")
            return named[-1]
        if self.file and self.name not in backend_names(entry_points=False):
            import_file(self.file)
        return get_backend(self.name)

    def trial(self, watch: Watch = nullcontext) -> Trial[Any]:
        if isinstance(loaded := self.load(), Kernel):
            return KernelTrial(loaded, self.home, watch)
        return RotationTrial(Subject(loaded, self.home, watch))


def kernels_of(path: Path, choices: Choices) -> Sequence[Kernel]:
    """Those that this process has once the file is imported."""
    if not choices.against:
        import_file(path)
        return [each.with_sizes(dict(choices.sizes)) for each in DECLARED]
    if reason := KINDS["torch"].why_unavailable():
        raise UsageError(f"--against needs torch, but {reason}")
    from rotadj_harness._kernels.kernelbench import Task, refuse_extensions

    if (
        path.is_file()
        and b"cpp_extension" in path.read_bytes()
        and (hosting.active() or not machine.gpu_name())
    ):
        refuse_extensions()
    if not callable(answer := getattr(import_file(path), "ModelNew", None)):
        raise UsageError(f"{path} is no KernelBench answer: it lacks ModelNew")
    return [Task(choices.against, answer, path.stem, dict(choices.sizes))]


def locate_kernel(kernel: Kernel, file: Path, choices: Choices = NO_CHOICES) -> Target:
    kind, target = (
        KINDS[kernel.arrays],
        Target(kernel.name, "cpu", file, is_a_kernel=True, choices=choices),
    )
    if reason := kind.why_unavailable(kernel.devices):
        target = replace(
            target, status="skip", reason=f"kernel {kernel.name} cannot run here: {reason}"
        )
    elif (home := kernel.home("cuda:0")) != "cpu" and not kind.why_unavailable(("cuda",)):
        target = replace(target, device=EMULATED if hosting.active() else home)
    return replace(target, outline=Outline.of(kernel, target.home))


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
