"""`rotadj profile`: what one call executes on the virtual GPU. Nothing here is a time."""

import argparse
import tempfile
from dataclasses import fields
from pathlib import Path

from rotadj_harness._commands.profile.worker import count
from rotadj_harness._core.terminal import complain, exit_status, say
from rotadj_harness._core.workers import Worker, WorkerError
from rotadj_harness._results import machine
from rotadj_harness._results.rows import FAILURES, ProfileRow
from rotadj_harness._results.writing import Table, run_folder
from rotadj_harness._targets.finding import Finder
from rotadj_harness._targets.subjects import AnyWorkload, Choices
from rotadj_harness._targets.target import GPU_BACKENDS, Target
from rotadj_harness._timing.measurement import Verdict

COLUMNS = {column.name for column in fields(ProfileRow)}


def profile(options: argparse.Namespace) -> int:
    vars(options).update(sweep=[], input=[], output_shape=[], mode=[], threads=[1])
    folder = run_folder(options.out)
    with Table[ProfileRow](folder, ProfileRow) as table, tempfile.TemporaryDirectory() as scratch:
        finder = Finder(folder, options.timeout, "always", Choices.of(options), options.card)
        found = finder.find(options.backends or GPU_BACKENDS)
        emulated = {target.name for target in found.targets if target.is_emulated}
        for name in {target.name for target in found.targets if not target.status} - emulated:
            complain(f"{name} launches no kernel on a GPU, so there is nothing to count")
            found.wrong = True
        for target in found.targets:
            if target.is_emulated or target.status:
                log, limit = target.log(folder, "profile"), options.timeout
                with Worker(log, limit, target.preparation) as worker:
                    for workload in target.subject.profiled(options):
                        table.add(row := _row(worker, target, workload, Path(scratch)))
                        if row.status == "timeout":  # Each further case might cost as long.
                            break
    if table.rows:
        machine.record_run(folder, machine.describe(found.card), found.hashes)
        say(f"These are counts on the virtual GPU, not times. The table is {table.path}")
    statuses = {row.status for row in table.rows}
    return exit_status(bool(statuses & set(FAILURES)), found.wrong or "pass" not in statuses)


def _row(worker: Worker, target: Target, workload: AnyWorkload, scratch: Path) -> ProfileRow:
    """Profile one workload, and print what was found."""
    verdict, story = Verdict(target.status or "skip", target.reason), list[str]()
    columns = {key: value for key, value in workload.setting._asdict().items() if key in COLUMNS}
    if not target.status:
        case = target.subject.case(workload, scratch)
        try:
            verdict, counts, story = worker.call(count, target, case, workload.setting.elements)
            columns |= counts
        except WorkerError as error:
            verdict = Verdict(error.status, error.detail)
    status, detail, *_ = verdict
    say(f"{target.title}: {str(workload.setting).replace(', 1 thread', '')}")
    for line in story or [f"{status}: {detail}"]:
        say(f"  {line}")
    return ProfileRow(target.title, target.label, **columns, status=status, detail=detail)
