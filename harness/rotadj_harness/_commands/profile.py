"""`rotadj profile`: what one call executes on the virtual GPU. Nothing here is a time."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from rotadj.extend import is_built_in
from rotadj_emulator import NotEmulatedError
from rotadj_emulator.profiling import Counts, Profile, profiling
from rotadj_harness._commands import toolchains
from rotadj_harness._commands.subjects import Choices
from rotadj_harness._commands.survey import Emulation, survey
from rotadj_harness._commands.targets import GPU_BACKENDS, Target
from rotadj_harness._core.guards import HazardSeen, raise_findings, sanitized
from rotadj_harness._core.terminal import complain, exit_status, say
from rotadj_harness._core.workers import Link, Worker, WorkerError
from rotadj_harness._kernels.bench import KernelWorkload
from rotadj_harness._results import machine
from rotadj_harness._results.rows import EMULATED, FAILURES, ProfileRow
from rotadj_harness._results.writing import Table, run_folder
from rotadj_harness._rotation.bench.planning import plan, require_room
from rotadj_harness._rotation.bench.workloads import Workload
from rotadj_harness._timing.measurement import Verdict

WARP = 32
SHAPE = 1, 1024, 1024
COSTLIEST_LINES = 5


class Findings(NamedTuple):
    verdict: Verdict
    numbers: dict[str, Any] = {}  # noqa: RUF012 - Nothing changes it.
    by_line: dict[str, Counts] = {}  # noqa: RUF012
    least_bytes: int = 0
    """What the call must move, if it reads each input and writes each output once."""


def profile(options: argparse.Namespace) -> int:
    vars(options).update(sweep=[], input=[], output_shape=[], mode=[], threads=[1])
    defaults = {"shape": options.shape or [SHAPE], "dtype": options.dtype or ["float32"]}
    rotations = plan(argparse.Namespace(**vars(options) | defaults))
    require_room(rotations, 1)
    folder = run_folder(options.out)
    with Table[ProfileRow](folder, ProfileRow) as table, tempfile.TemporaryDirectory() as scratch:
        names = options.backends or GPU_BACKENDS
        found = survey(
            names, folder, options.timeout, Emulation.ALWAYS, Choices.of(options), options.card
        )
        emulated = {target.name for target in found.targets if target.device == EMULATED}
        for name in {target.name for target in found.targets if not target.status} - emulated:
            complain(f"{name} launches no kernel on a GPU, so there is nothing to count")
            found.wrong = True
        for target in found.targets:
            cases = target.subject.workloads(rotations, options, 1)
            if target.device == EMULATED or target.status:
                for row in _rows(target, cases, folder, Path(scratch), options.timeout):
                    table.add(row)
    if table.rows:
        machine.record_run(folder, machine.describe(found.card), found.hashes)
        say(f"These are counts on the virtual GPU, not times. The table is {table.path}")
    statuses = {row.status for row in table.rows}
    return exit_status(bool(statuses & set(FAILURES)), found.wrong or "pass" not in statuses)


def _rows(
    target: Target,
    cases: Sequence[Workload | KernelWorkload],
    folder: Path,
    scratch: Path,
    timeout: float,
) -> Iterator[ProfileRow]:
    with Worker(_Profiler, target.log(folder, "profile"), timeout, target.preparation) as worker:
        for case in cases:
            reason = target.reason or "its worker has died"
            findings = Findings(Verdict(target.status or "skip", reason))
            if worker.alive and not target.status:
                task = target.subject.case(case, scratch)
                try:
                    findings = worker.call("count", target, task)
                except WorkerError as error:
                    reason = f"{error}; see {target.log(Path(), 'profile')}"
                    findings = Findings(Verdict(error.status, reason))
            setting, (status, detail, *_) = case.setting, findings.verdict
            what = *setting[:5], setting.input, setting.sizes
            row = ProfileRow(target.title, target.label, *what, status, detail, **findings.numbers)
            say(f"{target.title}: {str(case).replace(', 1 thread', '')}")
            story = _story(row, findings, case.elements)
            for line in story if findings.by_line else [f"{status}: {detail}"]:
                say(f"  {line}")
            yield row


def _story(row: ProfileRow, findings: Findings, elements: int) -> Iterator[str]:
    total, warps = Counts(*map(sum, zip(*findings.by_line.values(), strict=True))), elements / WARP
    instructions, lines, sectors, passes = (count / warps for count in total)
    unit = "pixels" if row.method else "elements"
    launches = f"{row.launches} launch{'es' * (row.launches != 1)}"
    spills = f", {row.spilled_bytes} bytes spilled" * bool(row.spilled_bytes)
    yield f"{launches}, {row.registers or 'unknown'} registers{spills}"
    yield (
        f"for each {WARP} {unit}: {instructions:.1f} instructions,"
        f" {lines:.1f} global lines ({sectors:.1f} sectors), {passes:.1f} shared passes"
    )
    clocks = total.clocks(findings.least_bytes)
    tightest = max(clocks, key=clocks.__getitem__)
    ratios = ", ".join(f"{name} {need / clocks['memory']:.2f}" for name, need in clocks.items())
    yield f"an H100 would be bound by {tightest} (demand, over that on memory: {ratios})"
    costs = {place: max(counts.clocks(0).values()) for place, counts in findings.by_line.items()}
    for place in sorted(costs, key=costs.__getitem__, reverse=True)[:COSTLIEST_LINES]:
        own = findings.by_line[place]
        accesses = (own.global_lines + own.shared_passes) / warps
        yield f"{own.instructions / warps:7.1f} instructions {accesses:6.1f} accesses  {place}"


class _Profiler:
    def __init__(self, link: Link) -> None:
        self._link = link

    def count(self, target: Target, case: object) -> Findings:
        """A count is given only for a right result."""
        with self._link.watch(), sanitized(sanitize=False):
            if isinstance(
                call := target.settle().timed(case, target.home, "", nullcontext()), Verdict
            ):
                return Findings(call)
            try:
                call.restore()
                if not is_built_in(target.name):  # It may tune itself, or fill a cache.
                    call()
                    call.restore()
                with profiling() as counted:
                    result = call()
                raise_findings()
            except (HazardSeen, NotEmulatedError) as finding:
                return Findings(
                    Verdict("fail" if isinstance(finding, HazardSeen) else "skip", str(finding))
                )
        if not (verdict := call.judge(result)).is_timed:
            return Findings(verdict)
        if not counted.launches:
            return Findings(
                Verdict("skip", "it ran only torch's own operations, which are not counted")
            )
        return Findings(verdict, _numbers(counted), counted.by_line, call.least_bytes)


def _numbers(counted: Profile) -> dict[str, Any]:
    """The registers are those of the kernel that needs most."""
    assemblies = [toolchains.assemble(text, name) for text, name in set(counted.launches)]
    worst = max(filter(None, assemblies), default=None)
    return {
        "launches": len(counted.launches),
        **counted.total._asdict(),
        **(worst._asdict() if worst else {}),
    }
