"""The parent's side of a check."""

import argparse
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from rotadj_harness._commands.evidence import write_script
from rotadj_harness._commands.examiner import EVERYTHING, Examiner, Scope, row_for, script_path
from rotadj_harness._commands.targets import Target, survey
from rotadj_harness._core.terminal import UsageError, complain, exit_status, say
from rotadj_harness._core.workers import Worker, WorkerError
from rotadj_harness._results.rows import FAILURES, CheckRow
from rotadj_harness._results.writing import Table, run_folder
from rotadj_harness._rotation.trial import LAWS
from rotadj_harness._virtual_gpu.errors import CANNOT_EMULATE


def check(options: argparse.Namespace) -> int:
    if unknown := [name for name in options.law if name not in LAWS]:
        raise UsageError(f"no law is called {unknown[0]!r}; there are {', '.join(LAWS)}")
    scope = Scope(options.law, options.method, options.dtype, options.quick)
    folder, seed, timeout = run_folder(options.out), options.seed, options.timeout
    with Table[CheckRow](folder, CheckRow) as table:
        found = survey(options.backends, folder, timeout, emulates=not options.no_emulation)
        for target in found.targets:
            say(f"{target.name} ({target.label}), seed {seed}")
            shown = len(table.rows)
            for rows in by_law(examine(target, folder, seed, timeout, scope), table):
                _show(rows)
            say(f"  {_tally(table.rows[shown:])}")
    statuses = {row.status for row in table.rows}
    if table.rows:
        say(f"{_tally(table.rows)} in all; the table is {table.path}")
    if statuses <= {"skip"}:
        complain("nothing ran")
    is_incomplete = any(row.detail.startswith(CANNOT_EMULATE) for row in table.rows)
    is_wrong = found.wrong or is_incomplete or statuses <= {"skip"}
    return exit_status(bool(statuses & set(FAILURES)), is_wrong)


def examine(
    target: Target, folder: Path, seed: int, timeout: float, scope: Scope = EVERYTHING
) -> Generator[CheckRow, None, None]:
    """After a worker dies, the rest is skipped: each further try might cost another time-out."""
    if target.status:
        yield row_for(target, ("load", "", ""), seed, target.status, target.reason)
        return
    log = target.log(Path(), "check")
    with Worker(Examiner, folder / log, timeout) as worker:
        try:
            steps = worker.call("start", target, folder, seed, scope)
        except WorkerError as error:
            yield row_for(target, ("load", "", ""), seed, error.status, f"{error}; see {log}")
            return
        broken: dict[tuple[str, str], str] = {}
        for step in steps:
            if step[1:] in broken:
                yield row_for(target, step, seed, "skip", broken[step[1:]])
                continue
            worker.last_note = None
            try:
                row = worker.call("examine", step)
            except WorkerError as error:
                detail = f"{error}; see {log}"
                if case := worker.last_note:
                    script = script_path(folder, target, step)
                    write_script(script, target, step[0], case)
                    detail = f"{error}, on {case}; see {log} and {script.relative_to(folder)}"
                row = row_for(target, step, seed, error.status, detail)
            if row.status in ("crash", "timeout"):
                spoiled = [step] if worker.alive else steps
                broken |= {
                    other[1:]: f"not tried after a {row.status} in {row.law}" for other in spoiled
                }
            yield row


def by_law(rows: Iterator[CheckRow], table: Table[CheckRow]) -> Iterator[list[CheckRow]]:
    """Each row is saved as it comes, and shown with the others of its law."""
    for _, group in groupby(rows, lambda row: row.law):
        start = len(table.rows)
        for row in group:
            table.add(row)
        yield table.rows[start:]


def _show(rows: list[CheckRow]) -> None:
    failures = [row for row in rows if row.status in FAILURES]
    passes = [row for row in rows if row.status == "pass"]
    closest = max(passes, key=lambda row: (row.error or 0) / (row.bound or 1), default=rows[0])
    row = failures[0] if failures else closest
    numbers = "" if row.error is None else f"error {row.error:.1e}, bound {row.bound:.1e}"
    examples = sum(row.examples or 0 for row in rows)
    summary = row.detail if row.status == "skip" else f"{examples:5} examples  {numbers}"
    say(f"  {row.law:20} {row.status.upper() if failures else row.status:8}{summary}".rstrip())
    if failures:
        others = f" (and {len(failures) - 1} more in the table)" if len(failures) > 1 else ""
        say(f"      {row.method} {row.dtype}{others}: {row.detail}")


def _tally(rows: Sequence[CheckRow]) -> str:
    return ", ".join(f"{n} {status}" for status, n in Counter(row.status for row in rows).items())
