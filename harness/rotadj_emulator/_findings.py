"""What the virtual GPU finds, and who hears of it: a watcher, the parent process, or the user."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast

from rotadj_emulator import _children
from rotadj_emulator._errors import CudaError, InternalError, NotEmulatedError, Status


class Hazard(NamedTuple):
    """A fault of a kernel that the sanitizer has seen."""

    kind: str
    """The kind of fault, such as "race", "out of bounds" or "barrier"."""
    kernel: str
    place: str
    """The source line, with its text."""
    story: str
    """Which threads did what."""
    file: str | None = None
    """The source file, or None for an instruction that has no line in the source."""
    line: int | None = None
    """The line's number, or None for such an instruction."""
    likely_cause: str | None = None
    source_checksum: int = 0
    """A checksum of a source that was given as text, since all those share one file name."""

    @property
    def key(self) -> tuple[object, ...]:
        """What the repeats of a hazard have in common."""
        return self.kind, self.kernel, self.place, self.source_checksum

    def __str__(self) -> str:
        return f"{self.kind} in kernel `{self.kernel}`, {self.place}: {self.story}"


Finding = Hazard | NotEmulatedError | InternalError
Choice = TypeVar("Choice")


@dataclass(eq=False)
class Seen:
    """What has happened on the virtual GPU during one `watching` block."""

    launches: int = 0
    """How many kernels this process has launched."""
    operations: int = 0
    """How many operations of any kind, such as launches and copies, this process has run."""
    rejections: list[str] = field(default_factory=list)
    """Why a real card too would have refused each call that got an error, such as a launch."""
    _findings: list[Finding] = field(default_factory=list)
    _settings: dict[str, object] = field(default_factory=dict)

    @property
    def hazards(self) -> list[Hazard]:
        collect()
        return [each for each in self._findings if isinstance(each, Hazard)]

    @property
    def refusals(self) -> list[NotEmulatedError]:
        """The calls that the driver could not emulate. A library raises its own error for those."""
        collect()
        return [each for each in self._findings if isinstance(each, NotEmulatedError)]

    def take(self) -> list[Finding]:
        """Return the findings so far, and forget them."""
        collect()
        findings, self._findings = self._findings, []
        return findings


watchers: list[Seen] = []
"""The records of the open `watching` blocks, with the innermost last."""
_shown: set[object] = set()


@contextmanager
def watching(
    *,
    sanitize: bool | None = None,
    show: bool = False,
    on_compile: Callable[[str], AbstractContextManager[object]] | None = None,
) -> Iterator[Seen]:
    """Collect the hazards of every thread and Python child process, which outer blocks then miss.

    With `sanitize=False`, races and uninitialised memory are not looked for. With `show`, each
    finding is printed too. `on_compile(name)` is entered round the translation of each kernel.
    If the fault is the virtual GPU's own, the block ends with `InternalError`.
    """
    collect()
    _children.open_inbox()
    settings: dict[str, object] = {"sanitize": sanitize, "show": show, "on_compile": on_compile}
    watchers.append(seen := Seen(_settings=settings))
    try:
        yield seen
    finally:
        collect()
        if seen in watchers:  # A process that was forked inside the block has forgotten it.
            watchers.remove(seen)
        for finding in seen._findings:
            if isinstance(finding, InternalError):
                raise finding


def setting(name: str, default: Choice) -> Choice:
    """An option of `watching`, from the innermost block that sets it, or else the default."""
    for seen in reversed(watchers):
        if (choice := seen._settings[name]) is not None:
            return cast(Choice, choice)
    return default


def report(finding: Finding) -> None:
    """Give a finding to the innermost watcher, or else to an ancestor process, or else print it."""
    if watchers:
        watchers[-1]._findings.append(finding)
    is_heard = not watchers[-1]._settings["show"] if watchers else _children.tell_parent(finding)
    # A kernel in a loop repeats its hazards, so each is shown the first time only.
    if not is_heard and identity(finding) not in _shown:
        _shown.add(identity(finding))
        sys.stdout.flush()
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(finding))
        print(f"rotadj: {text}", file=sys.stderr, flush=True)


def refused(status: Status, reason: str) -> CudaError:
    """Make the error that a real card would give, and print the reason: only a status crosses C."""
    for seen in watchers:
        seen.rejections.append(reason)
    if reason not in _shown:
        _shown.add(reason)
        print(f"rotadj: {reason}", file=sys.stderr, flush=True)
    (error := CudaError(status)).add_note(reason)
    return error


def identity(finding: Finding) -> object:
    """What the repeats of a finding have in common."""
    return finding.key if isinstance(finding, Hazard) else str(finding)


def collect() -> None:
    """Report the findings that child processes have sent."""
    for finding in _children.read_inbox():
        report(cast(Finding, finding))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watchers.clear)
