"""What a command needs of the code under test: a rotation, a `@kernel`, an answer, or a peer.

A subject is a few plain values, so it can be sent to a worker. Only there is its code loaded.
"""

import argparse
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import rotadj_emulator
from rotadj import Backend, get_num_threads
from rotadj.extend import KINDS, backend_names, get_backend, is_built_in
from rotadj_harness._answers.trial import AnswerTrial
from rotadj_harness._core.comparisons import NoAnswer
from rotadj_harness._core.guards import Watch
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._core.trial import Trial, chosen
from rotadj_harness._kernels import bench
from rotadj_harness._kernels.declaration import DECLARED, collecting_errors
from rotadj_harness._kernels.kernel import Kernel
from rotadj_harness._kernels.trial import KernelTrial
from rotadj_harness._results import machine
from rotadj_harness._results.rows import COMPILED, COPY, EAGER, QualityRow
from rotadj_harness._rotation.bench import planning
from rotadj_harness._rotation.bench.answers import Answer
from rotadj_harness._rotation.bench.peers import PEERS
from rotadj_harness._rotation.bench.quality import quality_rows
from rotadj_harness._rotation.bench.timed import TimedRotation, why_skipped
from rotadj_harness._rotation.bench.workloads import Workload
from rotadj_harness._rotation.trial import RotationTrial
from rotadj_harness._targets.loading import import_file
from rotadj_harness._timing.measurement import TimedCall, Verdict

LAW_NAMES = [*{**RotationTrial.laws, **KernelTrial.laws, **AnswerTrial.laws}]
PROFILED_SHAPE = 1, 1024, 1024

Options = argparse.Namespace
Limit = AbstractContextManager[object]
AnyWorkload = Workload | bench.KernelWorkload


@dataclass(frozen=True)
class Subject:
    """A picklable name for code under test, from which a command loads, checks and times it."""

    name: str
    file: Path | None = None
    family: Hashable = field(default=(), kw_only=True)
    """Subjects of one family have the same workloads, and are timed side by side."""

    unit: ClassVar[str] = "elements"
    """What a workload's size is counted in."""
    excuses: ClassVar[type[Exception]] = NoAnswer
    """An error of this type, as a benchmark is set up, is a reason to skip and no failure."""

    @property
    def is_trusted(self) -> bool:
        """Whether the code is not the user's, so that it may take long to compile."""
        return is_built_in(self.name)

    def load(self) -> Any:
        """Import the code under test, and return it."""

    def trial(self, device: str, watch: Watch, runs: bool = True) -> Trial[Any]:
        """The subject's laws. Without `runs` they can only be listed, which needs no device."""
        raise NotImplementedError

    def keywords(self) -> dict[str, object]:
        """The arguments with which `reproduce` finds the subject again."""
        return {"backend": self.name, "file": self.file and str(self.file)}

    def workloads(self, options: Options, contenders: int) -> Sequence[AnyWorkload]:
        """What its family is timed on, by so many contenders at once."""
        raise NotImplementedError

    def profiled(self, options: Options) -> Sequence[AnyWorkload]:
        return self.workloads(options, 1)

    def peers(self, device: str, options: Options) -> list[tuple["Subject", str]]:
        """What it is timed beside on a device, each with the device that it runs on."""
        raise NotImplementedError

    def takes(self, workload: Any) -> bool:
        """Whether it is timed on one of its family's workloads."""
        return True

    def case(self, workload: Any, scratch: Path) -> Any:
        """What a worker needs to run a workload."""
        return workload

    def timed(self, case: Any, device: str, limit: Limit) -> TimedCall | Verdict:
        """The call to time, or the reason that there is none. `limit` is for setting it up."""
        raise NotImplementedError

    def quality(self, options: Options) -> Sequence[QualityRow]:
        """The rows of quality.csv, if a benchmark with these options has any."""
        return []


@dataclass(frozen=True)
class Rotation(Subject):
    """A backend of rotadj."""

    family: Hashable = field(default="rotation", kw_only=True)
    unit = "pixels"

    def load(self) -> Backend | None:
        if self.file and self.name not in backend_names(entry_points=False):
            import_file(self.file)
        return get_backend(self.name)

    def trial(self, device: str, watch: Watch, runs: bool = True) -> RotationTrial:
        backend = (runs and self.load()) or get_backend(self.name, ready=False)
        return RotationTrial(backend, device, watch)

    def workloads(self, options: Options, contenders: int) -> Sequence[Workload]:
        planning.require_room(workloads := planning.plan(options), contenders)
        return workloads

    def profiled(self, options: Options) -> Sequence[Workload]:
        usual = {"shape": options.shape or [PROFILED_SHAPE], "dtype": options.dtype or ["float32"]}
        return self.workloads(Options(**vars(options) | usual), 1)

    def peers(self, device: str, options: Options) -> list[tuple[Subject, str]]:
        names = [name for name in PEERS if name == COPY or not options.no_peers]
        return [(Peer(n), device) for n in names if device.partition(":")[0] in PEERS[n].devices]

    def takes(self, workload: Workload) -> bool:
        return self.name not in workload.left_out

    def case(self, workload: Workload, scratch: Path) -> Answer:
        return Answer(workload, scratch)

    def timed(self, case: Answer, device: str, limit: Limit) -> TimedCall | Verdict:
        with limit:
            backend = self.load()
            if reason := why_skipped(self.name, backend, device, case.workload):
                return Verdict("skip", reason)
            return TimedRotation(self.name, backend, device, case)

    def quality(self, options: Options) -> Sequence[QualityRow]:
        is_special = options.shape or options.sweep or options.input
        return [] if is_special else [*quality_rows(not options.no_peers)]


@dataclass(frozen=True)
class Peer(Rotation):
    """Another library's rotation."""

    is_trusted = True

    def load(self) -> None:
        return None

    def takes(self, workload: Workload) -> bool:
        return super().takes(workload) and PEERS[self.name].takes(workload)


class Choices(NamedTuple):
    """The options that change what a file of kernels means."""

    against: Path | None = None
    """A KernelBench task, which the file answers."""
    sizes: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, options: Options) -> "Choices":
        return cls(options.against and options.against.absolute(), tuple(options.size))

    def subject(self, name: str, file: Path) -> "AnyKernel":
        return (TaskAnswer if self.against else AnyKernel)(name, file, self)


NO_CHOICES = Choices()


@dataclass(frozen=True)
class AnyKernel(Subject):
    """A function under `@kernel`."""

    file: Path
    choices: Choices = NO_CHOICES
    family: tuple[bench.KernelWorkload, ...] = field(default=(), kw_only=True)
    """Its `bench.outline`, once it has been loaded."""

    trial_type: ClassVar[type[KernelTrial]] = KernelTrial

    def load_all(self) -> Sequence[Kernel]:
        """Import the file, and return all kernels that this process then has."""
        with collecting_errors():  # They were named as the targets were found.
            import_file(self.file)
        return [each.with_sizes(dict(self.choices.sizes)) for each in DECLARED]

    def load(self) -> Kernel:
        if not (named := [each for each in self.load_all() if each.name == self.name]):
            raise UsageError(f"{self.file} no longer has the kernel {self.name}")
        return named[-1]

    def trial(self, device: str, watch: Watch, runs: bool = True) -> KernelTrial:
        declared = (each for each in reversed(DECLARED) if each.name == self.name)
        return self.trial_type(self.load() if runs else next(declared), device, watch)

    def workloads(self, options: Options, contenders: int) -> Sequence[bench.KernelWorkload]:
        own = (each for each in self.family if chosen([each.op], options.op))
        own = (each for each in own if chosen([each.dtype], options.dtype))
        threads = dict.fromkeys(options.threads or [get_num_threads()])
        return [each._replace(threads=n) for each in own for n in threads]

    def peers(self, device: str, options: Options) -> list[tuple[Subject, str]]:
        is_torch = self.family and self.family[0].arrays == "torch"
        names = [] if options.no_peers else [EAGER, COMPILED] if is_torch else [EAGER]
        home = device if is_torch else "cpu"
        return [(Reference(n, self.file, family=self.family, kernel=self), home) for n in names]

    def timed(self, case: bench.KernelWorkload, device: str, limit: Limit) -> TimedCall:
        """`limit` is not applied, since the set-up runs the reference at the full size."""
        return bench.TimedKernel(self.load(), "", device, case)


@dataclass(frozen=True)
class TaskAnswer(AnyKernel):
    """The answer to a KernelBench task."""

    trial_type = AnswerTrial

    def load_all(self) -> Sequence[Kernel]:
        if reason := KINDS["torch"].why_unavailable():
            raise UsageError(f"--against needs torch, but {reason}")
        from rotadj_harness._answers.task import Task, refuse_extensions

        path, (task, sizes) = self.file, self.choices
        may_build = path.is_file() and b"cpp_extension" in path.read_bytes()
        if may_build and not (rotadj_emulator.installed_card() or machine.gpu_name()):
            refuse_extensions()
        names = vars(import_file(path))
        if not (task and callable(answer := names.get("ModelNew", names.get("Model")))):
            raise UsageError(f"{path} is no KernelBench answer: it lacks ModelNew, and Model too")
        return [Task(task, answer, path.stem, dict(sizes))]

    def keywords(self) -> dict[str, object]:
        task, sizes = self.choices
        return super().keywords() | {"against": str(task), "size": dict(sizes)}


@dataclass(frozen=True)
class Reference(Subject):
    """A kernel's reference as its peer. The name says how it is run."""

    kernel: AnyKernel = field(kw_only=True)

    is_trusted, excuses = True, Exception

    def load(self) -> Kernel:
        return self.kernel.load()

    def timed(self, case: bench.KernelWorkload, device: str, limit: Limit) -> TimedCall:
        return bench.TimedKernel(self.load(), self.name, device, case)
