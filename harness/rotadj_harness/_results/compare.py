"""`rotadj compare`: did the code get slower, or only the machine? Did a verdict change?"""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from rotadj_harness._core.terminal import (
    OK,
    UsageError,
    complain,
    duration,
    exit_status,
    number,
    table,
)
from rotadj_harness._results.drift import Shift, drift_of, shift_between
from rotadj_harness._results.reading import read_results
from rotadj_harness._results.rows import FAILURES, BenchRow, CheckRow, grouped, label
from rotadj_harness._results.text import Grid, laws_grid, side_by_side
from rotadj_harness._results.writing import as_csv

Row = TypeVar("Row", BenchRow, CheckRow)

BAD = {"slower", "new failure"}
IN_DOUBT = {"still failing", "too noisy"}
LOST = {"only in old", "no longer timed", "no longer checked"}
"""The verdicts of rows that no longer have a result. With --strict these and `IN_DOUBT` fail."""

JUDGED = BAD | IN_DOUBT | {"same", "faster", "mended"}


class Change(NamedTuple, Generic[Row]):
    """A row of the old table, its match in the new one, and the verdict on the difference."""

    old: Row | None
    new: Row | None
    verdict: str
    ratio: float | None = None
    """New time over old, with the machine's drift divided out."""
    drift: float | None = None

    @property
    def row(self) -> Row:
        row = self.new or self.old
        assert row
        return row


def compare(options: argparse.Namespace) -> int:
    old, style = read_results(options.first), options.format
    if options.second is None and not options.pair:
        is_check = isinstance(old[0], CheckRow)
        _print(laws_grid(old) if is_check else side_by_side(old, as_numbers=style == "csv"), style)
        return OK
    new = old if options.second is None else read_results(options.second)
    if type(old[0]) is not type(new[0]):
        raise UsageError("one table is a check's and the other a benchmark's; give two of a kind")
    if options.pair:
        old, new = _paired(old, new, options.pair, is_one_table=old is new)
    if isinstance(old[0], CheckRow):
        changes: Sequence[Change[Any]] = judge_checks(old, new)
        remark = ""
        _print(_check_grid(changes), style)
    else:
        _warn_of_other_machines(old, new)
        changes, remark = (
            judge(old, new, options.threshold),
            f" The threshold is {options.threshold:.0%}.",
        )
        _print(_bench_grid(changes, as_numbers=style == "csv"), style)
    tally = Counter(change.verdict for change in changes)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in tally.items())
    print(f"\n{summary}.{remark}", file=sys.stderr if style == "csv" else sys.stdout)
    return _status(changes, options.strict)


def _status(changes: Sequence[Change[Row]], is_strict: bool) -> int:
    """The exit status of a comparison.

    Peers do not count, since a missing or noisy one is no fault of the code's. Nor does a skipped
    row that is gone.
    """
    own = {
        change.verdict
        for change in changes
        if not (isinstance(change.row, BenchRow) and change.row.is_yardstick)
        and (change.new or change.row.status != "skip")
    }
    if not own & JUDGED:
        complain("no row was judged: the tables have no case in common that both have a result for")
    elif own & LOST and not is_strict:
        complain("warning: some rows are lost; with --strict that would be a failure")
    return exit_status(bool(own & (BAD | IN_DOUBT | LOST if is_strict else BAD)), not own & JUDGED)


def _paired(
    old: list[Row], new: list[Row], pairs: Sequence[tuple[str, str]], is_one_table: bool
) -> tuple[list[Row], list[Row]]:
    """The old and the new rows for --pair, with each pair of backends under one name.

    The yardsticks are kept if there are two tables, since the machine can then have drifted.
    """
    sides: tuple[list[Row], list[Row]] = [], []
    for which, (rows, kept) in enumerate(zip((old, new), sides, strict=True)):
        for pair in pairs:
            own = [row for row in rows if row.backend.lower() == pair[which]]
            if not own:
                names = ", ".join(dict.fromkeys(row.backend for row in rows))
                raise UsageError(f"--pair names {pair[which]!r}, but that table has only {names}")
            kept += [replace(row, backend=" to ".join(pair)) for row in own]
        if not is_one_table:
            kept += [row for row in rows if isinstance(row, BenchRow) and row.is_yardstick]
    return sides


def _warn_of_other_machines(old: Sequence[BenchRow], new: Sequence[BenchRow]) -> None:
    machines = [sorted({row.machine.lower() for row in rows}) for rows in (old, new)]
    if machines[0] != machines[1]:
        complain(f"warning: the machines differ: {' and '.join(map(', '.join, machines))}")


def _matched(old: Sequence[Row], new: Sequence[Row]) -> list[tuple[Row | None, Row | None]]:
    before, after = ({row.key: row for row in rows} for rows in (old, new))
    return [(before.get(key), after.get(key)) for key in before | after]


def _by_status(old: Row | None, new: Row | None, doing: str) -> str | None:
    """The verdict that follows from two rows' statuses alone, or None if both have a result.

    `doing` is the verdict's verb: "timed" or "checked".
    """
    had, has = (_has_a_result(row) for row in (old, new))
    failed, fails = (bool(row and row.status in FAILURES) for row in (old, new))
    if fails:
        return "still failing" if failed else "new failure"
    if not (old and new):
        return "only in old" if old else "only in new"
    if has:
        return None if had else "mended" if failed else f"newly {doing}"
    return f"no longer {doing}" if had or failed else f"not {doing}"


def _has_a_result(row: Row | None) -> bool:
    return bool(row and (row.median_s if isinstance(row, BenchRow) else row.status == "pass"))


def judge_checks(old: Sequence[CheckRow], new: Sequence[CheckRow]) -> list[Change[CheckRow]]:
    return [Change(*pair, _by_status(*pair, "checked") or "same") for pair in _matched(old, new)]


def judge(
    old: Sequence[BenchRow], new: Sequence[BenchRow], threshold: float
) -> list[Change[BenchRow]]:
    """Judge each benchmark row against its old time, with the machine's drift divided out."""
    pairs, changes = _matched(old, new), []
    both = ((a, b) for a, b in pairs if a and b and b.is_yardstick)
    yardsticks = grouped(both, lambda pair: pair[0].case_key)
    for before, after in pairs:
        if not (before and after and (shift := shift_between(before, after))):
            changes.append(Change(before, after, _by_status(before, after, "timed") or ""))
        elif after.is_yardstick:
            changes.append(Change(before, after, "yardstick", drift=math.exp(shift.size)))
        else:
            drift = drift_of(before, yardsticks.get(after.case_key, []))
            own = Shift(shift.size - drift.size, math.hypot(shift.doubt, drift.doubt))
            ratios = math.exp(own.size), math.exp(drift.size)
            changes.append(Change(before, after, _verdict(own, math.log1p(threshold)), *ratios))
    return changes


def _verdict(shift: Shift, limit: float) -> str:
    if abs(shift.size) > max(limit, shift.doubt):
        return "slower" if shift.size > 0 else "faster"
    return "same" if max(abs(shift.size), shift.doubt) <= limit else "too noisy"


def _bench_grid(changes: Sequence[Change[BenchRow]], as_numbers: bool) -> Grid:
    def time(row: BenchRow | None) -> object:
        if not (row and row.median_s):
            return row.status if row and not as_numbers else ""
        return row.median_s if as_numbers else duration(row.median_s) + " (uneven)" * row.is_uneven

    def line(change: Change[BenchRow]) -> list[object]:
        row, (old, new, verdict, ratio, drift) = change.row, change
        ratios = drift, ratio, drift and drift * (ratio or 1)
        machine, code, raw = (number(each, ".2f") for each in ratios)
        who = label(row.backend, row.device), row.setting.describe()
        return [*who, time(old), time(new), raw, machine, code, verdict]

    header = ["backend", "case", "old", "new", "raw", "machine", "code", "verdict"]
    return header, list(map(line, changes))


def _check_grid(changes: Sequence[Change[CheckRow]]) -> Grid:
    """The table of changes between two checks. Rows that pass, or skip, in both are left out."""

    def line(change: Change[CheckRow]) -> list[object]:
        row, statuses = change.row, (r.status if r else "" for r in (change.old, change.new))
        who = label(row.backend, row.device), row.law, row.method, row.dtype
        return [*who, *statuses, change.verdict]

    shown = [change for change in changes if change.verdict not in ("same", "not checked")]
    return ["backend", "law", "method", "dtype", "old", "new", "verdict"], list(map(line, shown))


def _print(grid: Grid, style: str) -> None:
    sys.stdout.write(
        as_csv(*grid) if style == "csv" else table(*grid, markdown=style == "markdown") + "\n"
    )
