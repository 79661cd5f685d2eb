"""What a command runs: a backend or another kernel, and where."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import rotadj_emulator
from rotadj import Backend, BackendUnavailableError
from rotadj.extend import KINDS, get_backend, gpu_backends, is_built_in
from rotadj_harness._core.forking import Preparation
from rotadj_harness._core.guards import Watch, unwatched
from rotadj_harness._core.trial import Trial
from rotadj_harness._kernels.bench import outline
from rotadj_harness._kernels.kernel import Kernel
from rotadj_harness._results.rows import EMULATED
from rotadj_harness._results.writing import file_name
from rotadj_harness._targets.loading import opening_imports
from rotadj_harness._targets.subjects import NO_CHOICES, Choices, Rotation, Subject

GPU_BACKENDS = tuple(gpu_backends())
SLOW_IMPORTS = {
    # With each library, what it would import as it first compiles or checks a kernel.
    "rotadj": ("rotadj_harness._rotation.strategies",),
    "numba": ("numba", "numba.core.registry"),
    "torch": ("torch",),
    "triton": ("torch", "triton.compiler.code_generator", "triton.runtime.cache:triton_key"),
    "cupy": ("cupy",),
    "numba.cuda": ("numba.cuda",),
}
THE_LAWS = "rotadj_harness._targets.finding"  # Every worker needs it, and what it imports.
CUDA_IMPORTS = "cupy", "numba.cuda"
BUILT_IN_IMPORTS = {"numba": "numba", "torch": "torch", "kornia": "torch"}  # By a part of the name.


@dataclass(frozen=True)
class Target:
    """A subject on one device, or with the reason that it cannot run."""

    subject: Subject
    device: str = "cpu"
    """The device that the subject works on, or "emulated" for the virtual GPU."""
    status: str | None = None
    """The status of a target that cannot run: "skip", "crash" or "timeout". Otherwise None."""
    reason: str = ""
    origin: str = ""
    """The file that the target comes from, if another target has the same name."""
    card: str | None = None
    """The card of the virtual GPU, if one was chosen."""

    @property
    def name(self) -> str:
        return self.subject.name

    @property
    def title(self) -> str:
        """The `backend` column."""
        return f"{self.name} ({self.origin})" if self.origin else self.name

    @property
    def label(self) -> str:
        """The `device` column."""
        return self.device.partition(":")[0]

    @property
    def is_emulated(self) -> bool:
        return self.device == EMULATED

    @property
    def home(self) -> str:
        """The device as the array libraries know it."""
        return "cuda:0" if self.is_emulated else self.device

    @property
    def hardware(self) -> str:
        """The kind of device as `--device` names it."""
        return self.home.partition(":")[0]

    def log(self, folder: Path, command: str) -> Path:
        return folder / "logs" / f"{file_name(command, self.title, self.label)}.log"

    @property
    def preparation(self) -> Preparation:
        """The imports, and any virtual GPU, that the target's worker can set up ahead."""
        return preparation_for(self.subject.file or self.name, self.is_emulated, self.card)

    def settle(self) -> Subject:
        """Return the subject, after switching this process to the virtual GPU if it is emulated."""
        if self.is_emulated:
            rotadj_emulator.install(self.card)
        return self.subject

    def trial(self, watch: Watch = unwatched) -> Trial[Any]:
        return self.settle().trial(self.home, watch)


def preparation_for(source: Path | str, emulates: bool, card: str | None = None) -> Preparation:
    """The set-up of a worker for a file, or for the name of a backend or a peer."""
    if isinstance(source, Path):
        modules = opening_imports(source)
    else:
        modules = {"rotadj", *(each for word, each in BUILT_IN_IMPORTS.items() if word in source)}
        modules |= {each.replace("-", ".") for each in gpu_backends().get(source, [()])[0]}
    # A real GPU's libraries may start CUDA as they are imported, which does not survive a fork.
    wanted = [m for m in SLOW_IMPORTS if m in modules and (emulates or m not in CUDA_IMPORTS)]
    card = card or rotadj_emulator.installed_card() or rotadj_emulator.CARD_NAMES[0]
    imports = dict.fromkeys(each for module in wanted for each in SLOW_IMPORTS[module])
    return Preparation((THE_LAWS, *imports), card if emulates else None)


def locate_kernel(kernel: Kernel, file: Path, choices: Choices = NO_CHOICES) -> Target:
    """The target for a kernel that is no rotation, on the device that it asks for."""
    kind, subject = KINDS[kernel.arrays], choices.subject(kernel.name, file)
    target = Target(subject)
    if reason := kind.why_unavailable(kernel.devices):
        reason = f"kernel {kernel.name} cannot run here: {rotadj_emulator.why_left_out() or reason}"
        target = replace(target, status="skip", reason=reason)
    elif (home := kernel.home("cuda:0")) != "cpu" and not kind.why_unavailable(("cuda",)):
        target = replace(target, device=EMULATED if rotadj_emulator.installed_card() else home)
    return replace(target, subject=replace(subject, family=outline(kernel, target.home)))


def locate(name: str, file: Path | None = None, emulates: bool = True) -> list[Target]:
    """The targets of a registered backend: one for each device that it declares and can run on."""
    subject = Rotation(name, file)
    try:
        devices, hosts = _devices_of(get_backend(name)), rotadj_emulator.installed_card()
        return [Target(subject, EMULATED if hosts and each != "cpu" else each) for each in devices]
    except BackendUnavailableError as error:
        if file and error.__cause__ and not isinstance(error.__cause__, ImportError | TypeError):
            raise error.__cause__ from None
        reason = rotadj_emulator.why_left_out() or str(error)
    if name not in GPU_BACKENDS:
        return [Target(subject, "cpu", "skip", reason)]
    obstacles = (rotadj_emulator.why_unavailable(*libraries) for libraries in gpu_backends()[name])
    first, *others = obstacles if emulates else ["emulation is off"]
    if first and all(others):
        return [Target(subject, "cuda", "skip", f"{reason} ({first})")]
    return [Target(subject, EMULATED)]


def _devices_of(backend: Backend) -> list[str]:
    """The devices to run a backend on.

    A torch backend that can use a GPU does, and the built-in one runs on the CPU as well.
    """
    kind = KINDS[backend.arrays]
    home = kind.home("cpu", backend.devices)
    if backend.arrays == "torch" and kind.xp.cuda.is_available():
        gpu = kind.home("cuda:0", backend.devices)
        return [gpu, home] if is_built_in(backend.name) and gpu != home else [gpu]
    return [home]
