"""Turning a command line's names and files into targets, in workers, since an import can crash.

A file does not say whether it needs a GPU: a Numba CUDA kernel may take NumPy arrays, and a Triton
one may fall back to torch. So where there is no GPU, a file that may use one is tried on the
virtual GPU, and stays there if it launches a kernel or cannot run without.
"""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import rotadj_emulator
from rotadj.extend import backend_names, is_built_in
from rotadj_emulator import NotEmulatedError
from rotadj_harness._core.comparisons import Violation
from rotadj_harness._core.guards import CallError, sanitized
from rotadj_harness._core.terminal import UsageError, complain
from rotadj_harness._core.workers import Link, Worker, WorkerError
from rotadj_harness._kernels import declaration
from rotadj_harness._results import machine
from rotadj_harness._results.rows import EMULATED
from rotadj_harness._targets.loading import IMPORT_SECONDS, noting_sources
from rotadj_harness._targets.subjects import NO_CHOICES, Choices, Rotation
from rotadj_harness._targets.target import Target, locate, locate_kernel, preparation_for

GPU_MODULES = ("cupy", "numba.cuda", "triton")

Emulation = Literal["never", "without a GPU", "always"]
"""When targets are put on the virtual GPU."""


@dataclass
class Found:
    """The targets that a command line's names and files stand for."""

    targets: list[Target] = field(default_factory=list)
    hashes: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each of the user's files that were loaded, by its path."""
    wrong: bool = False
    """Whether a name or a file was wrong, or a named backend cannot run."""
    failing: set[str] = field(default_factory=set)
    """The backends of one name or file that raised on a small image, if they were tried."""
    imports_a_gpu: bool = False

    @property
    def card(self) -> str | None:
        """The card of the virtual GPU, if any target runs there."""
        return next((t.preparation.card for t in self.targets if t.is_emulated), None)


@dataclass(frozen=True)
class Finder:
    """Loads each name or file in workers, to learn its targets and where they can run."""

    folder: Path
    timeout: float
    emulation: Emulation = "without a GPU"
    choices: Choices = NO_CHOICES
    card: str | None = None

    def find(self, specs: Sequence[str] = ()) -> Found:
        """Find the targets for backends' names and files. No `specs` means every backend."""
        if self.choices != NO_CHOICES and not (specs and all(map(is_a_file, specs))):
            both = "--against and --size"
            raise UsageError(f"{both} go with files of kernels, and with no backend's name")
        if self.emulation == "always" and (reason := rotadj_emulator.why_unavailable()):
            raise UsageError(reason)
        found, origins = Found(), list[str]()
        distinct = {Path(s).resolve() if is_a_file(s) else s: s for s in specs or backend_names()}
        first = next(filter(is_built_in, distinct.values()), "")
        with self._worker(first, hosts=self.emulation == "always") as for_built_ins:
            for spec in distinct.values():
                try:
                    loaded = self._loaded(spec, for_built_ins)
                except UsageError as error:
                    complain(error)
                    found.wrong = True
                    continue
                found.targets += [replace(each, card=self.card) for each in loaded.targets]
                found.hashes |= loaded.hashes
                origins += [spec] * len(loaded.targets)
        for target in found.targets:
            if specs and target.status == "skip":
                complain(target.reason)
                found.wrong = True
        found.targets = _told_apart(found.targets, origins)
        return found

    def _loaded(self, spec: str, for_built_ins: Worker) -> Found:
        try:
            if not is_built_in(spec):
                return self._outside(spec)
            emulates = self.emulation == "without a GPU"
            return for_built_ins.call(_load, spec, NO_CHOICES, False, emulates)
        except WorkerError as error:
            subject = Rotation(Path(spec).stem if is_a_file(spec) else spec)
            target = Target(subject, status=error.status, reason=f"while loading: {error.detail}")
            return Found([target])

    def _worker(self, spec: str, hosts: bool) -> Worker:
        source = Path(spec).absolute() if is_a_file(spec) else spec
        log = self.folder / "logs" / "loading.log"
        return Worker(log, self.timeout, preparation_for(source, hosts, self.card))

    def _ask(self, spec: str, hosts: bool, tries: bool) -> Found:
        """Load a name or a file in a new process, which has no other's names or modules."""
        with self._worker(spec, hosts) as worker:
            return worker.call(_load, spec, self.choices, tries, False)

    def _outside(self, spec: str) -> Found:
        """Load code that is not built in: with the virtual GPU, without it, or both ways."""
        is_forced, emulates = self.emulation == "always", self.emulation != "never"
        if not is_forced and (machine.gpu_name() or rotadj_emulator.why_unavailable()):
            return self._ask(spec, hosts=False, tries=False)
        if not (is_forced or (self.choices.against and emulates) or may_use_a_gpu(Path(spec))):
            plain = self._without_a_gpu(spec, tries=False)
            if plain and not (plain.imports_a_gpu or any(each.status for each in plain.targets)):
                return plain
        virtual = self._ask(spec, hosts=True, tries=True)
        if emulates and all(target.is_emulated for target in virtual.targets):
            return virtual
        plain = self._without_a_gpu(spec, tries=True)
        return replace(virtual, targets=[self._placed(t, virtual, plain) for t in virtual.targets])

    def _without_a_gpu(self, spec: str, tries: bool) -> Found | None:
        """Load a name or a file without the virtual GPU, or return None if it does not load.

        The virtual GPU then shows whether that is why.
        """
        try:
            return self._ask(spec, hosts=False, tries=tries)
        except (UsageError, WorkerError) as error:
            if isinstance(error, WorkerError) and error.status == "timeout":
                raise
            return None

    def _placed(self, target: Target, virtual: Found, plain: Found | None) -> Target:
        """Choose where a target runs, from how it fared with the virtual GPU and without."""
        name, emulates = target.name, self.emulation != "never"
        if target.is_emulated and emulates:
            return target
        own = [t for t in (plain.targets if plain else ()) if t.name == name and not t.status]
        is_just_broken = name in virtual.failing and not target.is_emulated
        if plain and own and (is_just_broken or name not in plain.failing):
            return own[0]
        if target.status or emulates:
            return target if target.status else replace(target, device=EMULATED)
        reason = f"{name!r} needs a GPU; `rotadj check` can try it on the virtual one"
        return replace(target, device="cuda", status="skip", reason=reason)


def is_a_file(spec: str) -> bool:
    return spec.endswith(".py") or "/" in spec


def may_use_a_gpu(file: Path) -> bool:
    return file.is_file() and bool(re.search(rb"cuda|cupy|triton", file.read_bytes()))


def _told_apart(targets: list[Target], specs: list[str]) -> list[Target]:
    """Give an `origin` to the targets that share a name: their file's name, or else its path.

    Two files may register one name, as a kernel does before and after an edit.
    """
    pairs, told = list(zip(targets, specs, strict=True)), []
    for target, spec in pairs:
        files = [Path(s).name for t, s in pairs if (t.name, t.label) == (target.name, target.label)]
        origin = spec if files.count(Path(spec).name) > 1 else Path(spec).name
        told.append(replace(target, origin=origin) if len(files) > 1 else target)
    return told


def _load(link: Link, spec: str, choices: Choices, tries: bool, emulates: bool) -> Found:
    """Load a name or a file in this worker, and list its targets.

    With `tries`, each is called once. With `emulates`, a built-in GPU backend that cannot run
    here is marked as emulated.
    """
    hashes, failing, hosts = dict[str, str](), set[str](), rotadj_emulator.installed_card()
    with link.watch(IMPORT_SECONDS * (10 if hosts else 1)):
        if is_a_file(spec):
            targets = _targets_in(Path(spec).absolute(), choices, hashes)
        elif spec in (names := backend_names()):
            targets = locate(spec, emulates=emulates)
        else:
            raise UsageError(f"no backend is called {spec!r}; there are {', '.join(names)}")
        if hosts and (reason := rotadj_emulator.why_left_out()):
            targets = [replace(each, status="skip", reason=reason) for each in targets]
        if tries:
            targets = [each if each.status else _tried(each, failing) for each in targets]
    return Found(targets, hashes, failing=failing, imports_a_gpu=_imports_a_gpu())


def _targets_in(path: Path, choices: Choices, hashes: dict[str, str]) -> list[Target]:
    before = set(backend_names(entry_points=False))
    files = [path, *filter(None, [choices.against])]
    with noting_sources(files, hashes), declaration.collecting_errors() as errors:
        kernels = choices.subject("", path).load_all()
    if twice := [name for name, n in Counter(each.name for each in kernels).items() if n > 1]:
        raise UsageError(f"{path} has two kernels that are called {twice[0]}")
    known = {name for each in kernels for name in each.allowed}
    unknown = [name for name, _ in choices.sizes if name not in known]
    if unknown and not (choices.against or errors):
        sizes = ", ".join(sorted(known)) or "no sizes"
        raise UsageError(f"--size names {unknown[0]!r}, but {path} has {sizes}")
    names = [name for name in backend_names(entry_points=False) if name not in before]
    if not (names or kernels or errors):
        ways = '@rotadj.register("name") on a class, or @rotadj_harness.kernel(...) on a function'
        raise UsageError(f"{path} registers no backend; put {ways}")
    targets = [target for name in names for target in locate(name, path, emulates=False)]
    targets += [locate_kernel(each, path, choices) for each in kernels]
    for name, why in errors:
        targets.append(Target(choices.subject(name, path), "cpu", "skip", f"{path}, {name}: {why}"))
    return targets


def _imports_a_gpu() -> bool:
    return any(module in sys.modules for module in GPU_MODULES)


def _tried(target: Target, failing: set[str]) -> Target:
    """Call a target once, and return it with its device. If it raises, its name joins `failing`.

    On the virtual GPU, the target stays emulated only if it is seen to use that.
    """
    loaded = target.subject.load()
    if target.is_emulated and (loaded.devices or loaded.arrays == "cupy"):
        return target
    with sanitized(show=True) as seen:
        try:
            target.trial().call_once()
        except Violation:
            pass
        except (CallError, NotEmulatedError):
            failing.add(target.name)
    is_stuck = target.name in failing and _imports_a_gpu()
    is_on_it = rotadj_emulator.installed_card() and (seen.launches or is_stuck)
    return replace(target, device=EMULATED if is_on_it else "cpu")
