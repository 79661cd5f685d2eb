"""`rotadj compare`: did the code get slower, or only the machine?"""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rotadj_harness._core.terminal import OK, complain, duration, exit_status, number, table
from rotadj_harness._results.reading import read_bench
from rotadj_harness._results.rows import FAILURES, BenchRow
from rotadj_harness._results.text import Grid, grouped, label, side_by_side
from rotadj_harness._results.writing import as_csv

BAD = ("slower", "new failure")
LEAST_DOUBT = 0.06
"""However tight its interval, a yardstick differs by about this much between processes."""


class Change(NamedTuple):
    old: BenchRow | None
    new: BenchRow | None
    verdict: str
    ratio: float | None = None
    """New time over old, with the machine's drift divided out."""
    drift: float | None = None


class Shift(NamedTuple):
    """The logarithm of a ratio of times, and the half-width of its 95% interval."""

    size: float
    doubt: float


def compare(first: Path, second: Path | None, style: str, threshold: float) -> int:
    old = read_bench(first)
    if second is None:
        _print(side_by_side(old, as_numbers=style == "csv"), style)
        return OK
    new = read_bench(second)
    machines = [sorted({row.machine.lower() for row in rows}) for rows in (old, new)]
    if machines[0] != machines[1]:
        complain(f"warning: the machines differ: {' and '.join(map(', '.join, machines))}")
    changes = judge(old, new, threshold)
    _print(_grid(changes, as_numbers=style == "csv"), style)
    tally = Counter(change.verdict for change in changes)
    summary = ", ".join(f"{count} {verdict}" for verdict, count in tally.items())
    print(
        f"\n{summary}. The threshold is {threshold:.0%}.",
        file=sys.stdout if style != "csv" else sys.stderr,
    )
    shared = any(change.old and change.new for change in changes)
    if not shared:
        complain("the two tables have no case in common")
    return exit_status(any(verdict in tally for verdict in BAD), not shared)


def judge(old: Sequence[BenchRow], new: Sequence[BenchRow], threshold: float) -> list[Change]:
    before, after = ({row.key: row for row in rows} for rows in (old, new))
    shifts = {key: _shift(before[key], row) for key, row in after.items() if key in before}
    yardsticks = grouped((key for key in shifts if after[key].is_yardstick), lambda key: key[1:])
    changes = []
    for key in before | after:
        drift = _drift([shift for other in yardsticks.get(key[1:], []) if (shift := shifts[other])])
        changes.append(_change(before.get(key), after.get(key), drift, threshold))
    return changes


def _shift(old: BenchRow, new: BenchRow) -> Shift | None:
    """Noise only adds time, so a row's level is halfway from its median to its interval's low end.

    The median alone jumps about on a machine that flips between two speeds.
    """
    if not (old.median_s and new.median_s):
        return None
    low, median, high = np.log([[r.ci_low_s, r.median_s, r.ci_high_s] for r in (old, new)]).T  # type: ignore[arg-type]
    return Shift(float(np.diff(low + median)[0] / 2), math.hypot(*(high - low) / 2))


def _drift(shifts: list[Shift]) -> Shift:
    """The mean over the yardsticks of the same case. The steady ones count most."""
    if not shifts:
        return Shift(0.0, 0.0)
    weights = [1 / (shift.doubt**2 + LEAST_DOUBT**2) for shift in shifts]
    return Shift(float(np.average([s.size for s in shifts], weights=weights)), sum(weights) ** -0.5)


def _change(old: BenchRow | None, new: BenchRow | None, drift: Shift, threshold: float) -> Change:
    failed = [bool(row and row.status in FAILURES) for row in (old, new)]
    if failed[1]:
        return Change(old, new, "still failing" if failed[0] else "new failure")
    if not (old and new):
        return Change(old, new, "only in old" if old else "only in new")
    if not (shift := _shift(old, new)):
        untimed = (
            "no longer timed" if old.median_s else "newly timed" if new.median_s else "not timed"
        )
        return Change(old, new, "mended" if failed[0] and new.median_s else untimed)
    if new.is_yardstick:
        return Change(old, new, "yardstick", drift=math.exp(shift.size))
    size, doubt, limit = (
        shift.size - drift.size,
        math.hypot(shift.doubt, drift.doubt),
        math.log1p(threshold),
    )
    if abs(size) > max(limit, doubt):
        verdict = "slower" if size > 0 else "faster"
    else:
        verdict = "same" if max(abs(size), doubt) <= limit else "too noisy"
    return Change(old, new, verdict, math.exp(size), math.exp(drift.size))


def _grid(changes: list[Change], as_numbers: bool) -> Grid:
    body: list[list[object]] = []
    for old, new, verdict, ratio, drift in changes:
        row = new or old
        assert row
        times = [
            each and (each.median_s if as_numbers else duration(each.median_s) or each.status)
            for each in (old, new)
        ]
        who = label(row.backend, row.device), row.setting.describe()
        body.append(
            [
                *who,
                *(time or "" for time in times),
                number(drift, ".2f"),
                number(ratio, ".2f"),
                verdict,
            ]
        )
    return ["backend", "case", "old", "new", "machine", "code", "verdict"], body


def _print(grid: Grid, style: str) -> None:
    sys.stdout.write(
        as_csv(*grid) if style == "csv" else table(*grid, markdown=style == "markdown") + "\n"
    )
