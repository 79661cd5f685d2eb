"""`rotadj check`, on the parent's side: check each target, and save its rows."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, redirect_stdout, suppress
from itertools import count, groupby
from pathlib import Path
from typing import NoReturn

from rotadj_emulator import NotEmulatedError
from rotadj_harness._commands.check.client import CheckClient, Suspects
from rotadj_harness._commands.check.documents import as_json, write_junit
from rotadj_harness._commands.check.printing import show, sum_up, tally
from rotadj_harness._commands.check.worker import UNUSABLE, Check
from rotadj_harness._core import terminal
from rotadj_harness._core.comparisons import LEFT_OUT
from rotadj_harness._core.terminal import WRONG_CALL, UsageError, complain, exit_status, say
from rotadj_harness._core.trial import SELDOM, TASKS_OWN, Scope
from rotadj_harness._kernels.greatest import LAUNCH
from rotadj_harness._results import machine
from rotadj_harness._results.rows import FAILURES, CheckRow, grouped
from rotadj_harness._results.writing import Table, run_folder
from rotadj_harness._targets.finding import Emulation, Finder, is_a_file
from rotadj_harness._targets.subjects import LAW_NAMES, Choices

POLL_SECONDS = 0.03
CANNOT_EMULATE = str(NotEmulatedError("")).strip()
GAPS = LEFT_OUT, CANNOT_EMULATE, SELDOM
NOT_ALL = "--quick has left out most cases, and all the large ones"

Contents = dict[Path, bytes | None]
"""The bytes in each file, or None if it cannot be read.

A file's time would miss a save that follows another at once.
"""


def check(options: argparse.Namespace) -> int:
    run = _CheckRun(options)
    if not options.json:
        return run.start()
    terminal.complaints.clear()
    try:
        with redirect_stdout(sys.stderr):
            status = run.start()
    except UsageError as error:
        complain(error)
        status = WRONG_CALL
    gaps = _named(row for row in run.rows if row.status == "skip" or row.detail.startswith(GAPS))
    print(as_json(status, run.rows, run.folder, run.gaps + gaps + [NOT_ALL] * options.quick))
    return status


class _CheckRun:
    """A check, with what one round of `--watch` leaves for the next, and the last for `--json`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._suspects = options, defaultdict[str, Suspects](dict)
        self._files: Contents = {}
        self.folder: Path | None = None
        self.rows: Sequence[CheckRow] = ()
        self.gaps: list[str] = []
        """What was not checked, beside what the rows say."""

    def start(self) -> int:
        options = self._options
        if unknown := [name for name in options.law if name not in LAW_NAMES]:
            raise UsageError(f"no law is called {unknown[0]!r}; there are {', '.join(LAW_NAMES)}")
        if options.watch and options.json:
            raise UsageError("--json prints one document, so it does not go with --watch")
        return self._at_each_save() if options.watch else self._once(run_folder(options.out))

    def _at_each_save(self) -> NoReturn:
        options = self._options
        if not (named := [Path(each).absolute() for each in options.backends if is_a_file(each)]):
            raise UsageError("--watch needs a file to watch")
        folder = run_folder(options.out)
        folders = (each for n in count(1) if not (each := folder / str(n)).exists())
        while True:
            self._files = _contents([*named, *filter(None, [options.against]), *self._files])
            self._once(run_folder(next(folders)))
            say("Waiting for a save; Ctrl-C ends this.")
            wait_for_a_save(self._files)

    def _once(self, folder: Path) -> int:
        if junit := self._options.junit:
            run_folder(junit.parent)
        with Table[CheckRow](folder, CheckRow) as table:
            self.folder, self.rows, self.gaps = folder, table.rows, []
            try:
                is_wrong = self._each_target(folder, table)
            finally:
                if junit:
                    write_junit(junit, table.rows)
        rows = table.rows
        for gap in _named(row for row in rows if row.detail.startswith(GAPS)):
            say(f"Not checked for {gap}")
        if rows and self._options.quick:
            say(f"{NOT_ALL}.")
        if rows:
            say(f"{tally(rows)} in all; the table is {table.path}")
        if is_empty := all(row.status == "skip" for row in rows):
            complain("nothing ran")
        has_failed = any(row.status in FAILURES for row in rows)
        return exit_status(has_failed, is_wrong or is_empty or _is_incomplete(rows))

    def _each_target(self, folder: Path, table: Table[CheckRow]) -> bool:
        """Check each target in turn, and return whether a name or a file was wrong."""
        options, seed, timeout = self._options, self._options.seed, self._options.timeout
        choices = options.law, options.method, options.dtype, options.shape
        scope = Scope(*choices, options.quick, options.huge)
        emulation: Emulation = "never" if options.no_emulation else "without a GPU"
        emulation = "always" if options.sanitize else emulation
        finder = Finder(folder, timeout, emulation, Choices.of(options), options.card)
        found = finder.find(options.backends)
        if options.watch:
            self._files = _contents(map(Path, found.hashes)) | self._files
        if found.targets:
            machine.record_run(folder, machine.describe(found.card), found.hashes)
        for target in sorted(found.targets, key=lambda target: not self._suspects[target.title]):
            card = f", on a virtual {found.card}" * target.is_emulated
            say(f"{target.title} ({target.label}), seed {seed}{card}")
            start, suspects = len(table.rows), self._suspects[target.title]
            client = CheckClient(Check(target, folder, seed, timeout, scope), suspects)
            with closing(client.rows()) as rows:
                for _, of_a_law in groupby(_saved(rows, table, options.fail_fast), lambda r: r.law):
                    show(list(of_a_law))
            sum_up(own := table.rows[start:], folder, client.unrun_lines)
            self.gaps += (f"{target.title}: no case ran {line}" for line in client.unrun_lines)
            if options.fail_fast and any(row.status in FAILURES for row in own):
                break
        return found.wrong


def _named(gaps: Iterable[CheckRow]) -> list[str]:
    return list(dict.fromkeys(f"{row.backend}, in {row.law}: {row.detail}" for row in gaps))


def _is_incomplete(rows: Sequence[CheckRow]) -> bool:
    """Whether so much was left out that there is no verdict."""
    gaps = CANNOT_EMULATE, UNUSABLE, f"{LEFT_OUT} {TASKS_OWN}"
    # A trial launch judges no value, so it makes no verdict if it is all that could be done.
    by_value = grouped((row for row in rows if row.law != LAUNCH), lambda row: row.backend)
    unjudged = (own for own in by_value.values() if all(row.status == "skip" for row in own))
    has_a_gap = any(gap in row.detail for row in rows for gap in gaps)
    return has_a_gap or any(row.detail.startswith(LEFT_OUT) for own in unjudged for row in own)


def _contents(paths: Iterable[Path]) -> Contents:
    found: Contents = dict.fromkeys(paths)
    for path in found:
        with suppress(OSError):
            found[path] = path.read_bytes()
    return found


def wait_for_a_save(known: Contents) -> None:
    """Return once the files differ from `known`, and have stayed the same for one poll.

    An editor may remove a file, or empty it, before it writes.
    """
    before = known
    while (now := _contents(known)) == known or now != before:
        before = now
        time.sleep(POLL_SECONDS)


def _saved(rows: Iterator[CheckRow], table: Table[CheckRow], stops: bool) -> Iterator[CheckRow]:
    """Save each row as it comes, and pass it on. With `stops`, a failure is the last."""
    for row in rows:
        table.add(row)
        yield row
        if stops and row.status in FAILURES:
            return
