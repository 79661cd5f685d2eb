"""`rotadj compare`: did the code get slower, or only the machine? Did a verdict change?"""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np

from rotadj_harness._core.terminal import OK, UsageError, complain, duration, exit_status, table
from rotadj_harness._results.reading import read_results
from rotadj_harness._results.rows import COPY, FAILURES, BenchRow, CheckRow, grouped, label
from rotadj_harness._results.text import Grid, laws_grid, side_by_side
from rotadj_harness._results.writing import as_csv

Row = TypeVar("Row", BenchRow, CheckRow)

BAD = {"slower", "new failure"}
IN_DOUBT = {"still failing", "too noisy"}
LOST = {"only in old", "no longer timed", "no longer checked"}
"""The verdicts of rows that no longer have a result. With --strict these and `IN_DOUBT` fail."""

JUDGED = BAD | IN_DOUBT | {"same", "faster", "mended"}

LEAST_DOUBT = 0.06
"""The share by which a yardstick's time differs between processes, however tight its interval."""

JITTER_SECONDS = 2e-6
"""The part of any call's time that depends on where its code and arrays happen to lie."""

STEADY = 0.25
"""The doubt beyond which the yardsticks' joint shift counts only in part."""

ALIKE, UNLIKE = 10, 40
"""How many times as fast as a kernel the copy may be to count in full, and to count at all."""


class Shift(NamedTuple):
    """The logarithm of a ratio of times, and the half-width of its 95% interval."""

    size: float = 0.0
    doubt: float = 0.0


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
        return cast(Row, self.new or self.old)


def compare(options: argparse.Namespace) -> int:
    old, style = read_results(options.first), options.format
    is_check, as_numbers = isinstance(old[0], CheckRow), style == "csv"
    if options.second is None and not options.pair:
        _print(laws_grid(old) if is_check else side_by_side(old, as_numbers), style)
        return OK
    new = old if options.second is None else read_results(options.second)
    if type(old[0]) is not type(new[0]):
        raise UsageError("one table is a check's and the other a benchmark's; give two of a kind")
    if options.pair:
        old, new = _paired(old, new, options.pair)
    if is_check:
        changes = [Change(*p, _by_status(*p, "checked") or "same") for p in _matched(old, new)]
    else:
        machines = [", ".join(sorted({row.machine.lower() for row in rows})) for rows in (old, new)]
        if machines[0] != machines[1]:
            complain(f"warning: the machines differ: {machines[0]} and {machines[1]}")
        changes = judge(old, new, options.threshold)
    _print(_check_grid(changes) if is_check else _bench_grid(changes, as_numbers), style)
    tally = Counter(change.verdict for change in changes)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in tally.items())
    remark = "" if is_check else f" The threshold is {options.threshold:.0%}."
    print(f"\n{summary}.{remark}", file=sys.stderr if as_numbers else sys.stdout)
    return _status(changes, options.strict)


def _status(changes: Sequence[Change[Row]], is_strict: bool) -> int:
    """The exit status of a comparison.

    Peers do not count, since a missing or noisy one is no fault of the code's. Nor does a skipped
    row that is gone.
    """
    ours = (each for each in changes if not getattr(each.row, "is_yardstick", False))
    own = {change.verdict for change in ours if change.new or change.row.status != "skip"}
    if not own & JUDGED:
        complain("no row was judged: the tables have no case in common that both have a result for")
    elif own & LOST and not is_strict:
        complain("warning: some rows are lost; with --strict that would be a failure")
    return exit_status(bool(own & (BAD | IN_DOUBT | LOST if is_strict else BAD)), not own & JUDGED)


def _paired(old: list[Row], new: list[Row], pairs: Sequence[tuple[str, str]]) -> list[list[Row]]:
    """The old and the new rows for --pair, with each pair of backends under one name.

    The yardsticks are kept if there are two tables, since the machine can then have drifted.
    """
    sides: list[list[Row]] = [[], []]
    for which, (rows, kept) in enumerate(zip((old, new), sides, strict=True)):
        for pair in pairs:
            own = [row for row in rows if row.backend.lower() == pair[which]]
            if not own:
                names = ", ".join(dict.fromkeys(row.backend for row in rows))
                raise UsageError(f"--pair names {pair[which]!r}, but that table has only {names}")
            kept += [replace(row, backend=" to ".join(pair)) for row in own]
        if old is not new:
            kept += [row for row in rows if getattr(row, "is_yardstick", False)]
    return sides


def _matched(old: Sequence[Row], new: Sequence[Row]) -> list[tuple[Row | None, Row | None]]:
    before, after = ({row.key: row for row in rows} for rows in (old, new))
    return [(before.get(key), after.get(key)) for key in before | after]


def _by_status(old: Row | None, new: Row | None, doing: str) -> str | None:
    """The verdict that follows from two rows' statuses alone, or None if both have a result.

    `doing` is the verdict's verb: "timed" or "checked".
    """
    had, has = (row and getattr(row, "median_s", row.status == "pass") for row in (old, new))
    failed, fails = (bool(row and row.status in FAILURES) for row in (old, new))
    if fails:
        return "still failing" if failed else "new failure"
    if not (old and new):
        return "only in old" if old else "only in new"
    if has:
        return None if had else "mended" if failed else f"newly {doing}"
    return f"no longer {doing}" if had or failed else f"not {doing}"


def judge(old: list[BenchRow], new: list[BenchRow], threshold: float) -> list[Change[BenchRow]]:
    """Judge each benchmark row against its old time, with the machine's drift divided out."""
    pairs, changes = _matched(old, new), []
    both = ((a, b) for a, b in pairs if a and b and b.is_yardstick)
    yardsticks = grouped(both, lambda pair: pair[0].key[1:])  # By device and setting.
    for before, after in pairs:
        if not (before and after and (shift := _shift_between(before, after))):
            changes.append(Change(before, after, _by_status(before, after, "timed") or ""))
        elif after.is_yardstick:
            changes.append(Change(before, after, "yardstick", drift=math.exp(shift.size)))
        else:
            drift = _drift_of(before, yardsticks.get(after.key[1:], []))
            own = Shift(shift.size - drift.size, math.hypot(shift.doubt, drift.doubt))
            ratios = math.exp(own.size), math.exp(drift.size)
            changes.append(Change(before, after, _verdict(own, math.log1p(threshold)), *ratios))
    return changes


def _shift_between(old: BenchRow, new: BenchRow) -> Shift | None:
    """How a row's time has changed between two runs, or None if either has no time.

    Noise only adds time, so a row's level is halfway from its median to its interval's low end. The
    median alone jumps about on a machine that flips between two speeds.
    """
    if not (old.median_s and new.median_s):
        return None
    times = np.array([[row.ci_low_s, row.median_s, row.ci_high_s] for row in (old, new)], float)
    low, median, high = np.log(times).T
    levels = (low + median) / 2
    if (old.is_uneven or new.is_uneven) and old.mean_s and new.mean_s and not new.is_yardstick:
        levels = np.log([old.mean_s, new.mean_s])
    return Shift(float(levels[1] - levels[0]), math.hypot(*(high - low) / 2))


def _drift_of(kernel: BenchRow, yardsticks: Iterable[tuple[BenchRow, BenchRow]]) -> Shift:
    """The machine's drift: the weighted mean shift of the yardsticks of a kernel's case.

    Each counts as far as it is steady, and like the kernel.
    """
    total = moment = 0.0
    for old, new in yardsticks:
        if (shift := _shift_between(old, new)) and old.median_s and kernel.median_s:
            doubt = math.hypot(shift.doubt, LEAST_DOUBT, JITTER_SECONDS / old.median_s)
            ratio = kernel.median_s / old.median_s if old.backend.lower() == COPY else 1
            weight = np.interp(math.log(ratio), np.log([ALIKE, UNLIKE]), [1, 0]) / doubt**2
            total, moment = total + weight, moment + weight * shift.size
    enough = max(total, STEADY**-2)
    return Shift(moment / enough, math.sqrt(total) / enough)


def _verdict(shift: Shift, limit: float) -> str:
    if abs(shift.size) > max(limit, shift.doubt):
        return "slower" if shift.size > 0 else "faster"
    return "same" if max(abs(shift.size), shift.doubt) <= limit else "too noisy"


def _bench_grid(changes: Sequence[Change[BenchRow]], as_numbers: bool) -> Grid:
    def time(row: BenchRow | None) -> object:
        if not (row and row.median_s):
            return row.status if row and not as_numbers else ""
        return row.median_s if as_numbers else duration(row.median_s) + " (uneven)" * row.is_uneven

    lines = []
    for change in changes:
        row, (old, new, verdict, ratio, drift) = change.row, change
        raw = drift and drift * (ratio or 1)
        ratios = (f"{each:.2f}" if each else "" for each in (raw, drift, ratio))
        lines.append([label(row), str(row.setting), time(old), time(new), *ratios, verdict])
    return ["backend", "case", "old", "new", "raw", "machine", "code", "verdict"], lines


def _check_grid(changes: Sequence[Change[CheckRow]]) -> Grid:
    """The table of changes between two checks. Rows that pass, or skip, in both are left out."""
    lines: list[list[object]] = []
    for change in changes:
        row, statuses = change.row, (r.status if r else "" for r in (change.old, change.new))
        if change.verdict not in ("same", "not checked"):
            lines.append([label(row), row.law, row.method, row.dtype, *statuses, change.verdict])
    return ["backend", "law", "method", "dtype", "old", "new", "verdict"], lines


def _print(grid: Grid, style: str) -> None:
    text = as_csv(grid[0], *grid[1]) if style == "csv" else table(*grid, style == "markdown")
    print(text.removesuffix("\n"))
