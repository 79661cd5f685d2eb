"""Result rows as text: tables, and the sentences that sum up a run."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from statistics import geometric_mean
from typing import Any

from rotadj_harness._core.terminal import counted, duration, listed, number, plain, table
from rotadj_harness._results.rows import COPY, FAILURES, BenchRow, CheckRow, Setting, grouped, label

Grid = tuple[list[str], list[list[object]]]
"""A table's header and its rows."""

NOISY = 0.2
"""An interval wider than this share of its median could change a ranking."""


def conclusion(rows: Sequence[BenchRow], quality: Sequence[Any], files: str) -> str:
    """All that a benchmark prints at its end. `files` says where its files are."""
    parts = [_bench_table(rows), files, "\n".join(map(plain, doubts(rows)))]
    if quality:
        title = f"PSNR in dB after 16 turns of 22.5 degrees, {quality[0].input}"
        parts.insert(0, f"{title}\n{table(*quality_grid(quality))}")
    if answer := summary(rows):
        grid, notes = answer
        parts += ["\n".join(map(plain, notes)), table(*grid)]
    return "".join(f"\n\n{part}" for part in parts if part)


def by_case(rows: Iterable[BenchRow]) -> dict[Setting, list[BenchRow]]:
    groups = grouped(rows, lambda row: row.setting.rounded()).values()
    return {group[0].setting: group for group in groups}


def _cells(row: BenchRow) -> dict[str, str]:
    interval = f"{duration(row.ci_low_s)} to {duration(row.ci_high_s)}"
    millions = row.pixels_per_s / 1e6 if row.pixels_per_s else None
    return {
        "backend": label(row),
        "status": row.status,
        "median": duration(row.median_s),
        "95% interval": interval if row.median_s else "",
        "mean": duration(row.mean_s),
        "worst": duration(row.worst_s),
        # A slow kernel keeps two figures.
        "Mpx/s": number(millions, ",.0f" if (millions or 0) >= 10 else ".2g"),
        "of copy": number(row.copy_share, ".1%"),
        "vs peer": number(row.speedup, ".2f") + "x" * bool(row.speedup),
        "error": number(row.error, ".1e"),
        "extra MiB": number(row.peak_extra_bytes and row.peak_extra_bytes / 2**20, ".1f"),
        "kernel": duration(row.kernel_s),
        "host": duration(row.host_s),
    }


def remarks(rows: Iterable[BenchRow]) -> list[str]:
    """The rows' details that are worth showing, each once, however many cases it holds for."""
    telling = (row for row in rows if row.detail and (row.status != "inexact" or ";" in row.detail))
    return list(dict.fromkeys(f"{label(row)}, {row.status}: {row.detail}" for row in telling))


def bench_grid(rows: Iterable[BenchRow]) -> Grid:
    """Benchmark rows as a table, without the columns that are blank in every row."""
    lines = list(map(_cells, rows))
    header = [name for first in lines[:1] for name in first if any(line[name] for line in lines)]
    return header, [[line[name] for name in header] for line in lines]


def _bench_table(rows: Sequence[BenchRow]) -> str:
    """The remarks, and then a table for each case. All the tables have the same columns."""
    shown = by_case(row for row in rows if row.status != "skip")
    lines = iter(table(*bench_grid(row for group in shown.values() for row in group)).split("\n"))
    header, parts = next(lines), list(map(plain, remarks(rows)))
    for setting, group in shown.items():
        parts += ["", plain(setting), f"  {header}"]
        parts += [f"  {next(lines)}" for _ in group]
    return "\n".join(parts).lstrip()


def pivot(titles: Sequence[str], cells: Iterable[tuple[tuple, str, object]]) -> Grid:
    """Make a grid of (row, column, value) triples, in order of first mention, with blank gaps.

    A row is named by one cell under each of the `titles`.
    """
    values = {(row, column): value for row, column, value in cells}
    rows, columns = dict.fromkeys(r for r, _ in values), dict.fromkeys(c for _, c in values)
    lines = [[*row, *(values.get((row, column), "") for column in columns)] for row in rows]
    return [*titles, *columns], lines


def laws_grid(rows: Sequence[CheckRow]) -> Grid:
    """A table of laws by backends, in which a cell is the worst status over methods and dtypes."""
    worst = partial(min, key=(*FAILURES, "pass", "inexact", "skip").index)
    groups = grouped(rows, lambda row: ((row.law,), label(row))).items()
    return pivot(["law"], ((*place, worst(row.status for row in own)) for place, own in groups))


def quality_grid(rows: Sequence[Any]) -> Grid:
    return pivot(["backend"], (((r.backend,), r.method, f"{r.psnr_db:.1f}") for r in rows))


def side_by_side(rows: Sequence[BenchRow], as_numbers: bool) -> Grid:
    """A table of times, with a row for each case and a column for each backend.

    A cell with no time holds the status.
    """

    def cell(row: BenchRow) -> object:
        if as_numbers or not row.median_s:
            return row.median_s or row.status
        return duration(row.median_s) + " (inexact)" * (row.status == "inexact")

    cases = {each._replace(angle=each.rounded().angle): own for each, own in by_case(rows).items()}
    # A column that is new in version 2 is left out where it says nothing.
    usual = Setting._field_defaults
    titles = [t for t in Setting._fields if any(getattr(c, t) != usual.get(t) for c in cases)]
    name = attrgetter(*titles)
    return pivot(titles, ((name(c), label(r), cell(r)) for c in cases for r in cases[c]))


def summary(rows: Sequence[BenchRow]) -> tuple[Grid, list[str]] | None:
    """For each case, our best backend beside the best peer, over all the angles of that case.

    The table comes with notes on what the cases share, and on how to read it.
    """
    timed = [row for row in rows if row.median_s and row.backend != COPY]
    if not (cases := list(grouped(timed, _case_of).values())):
        return None
    each = list(map(_circumstances, cases))
    usual = [Counter(filter(None, column)).most_common(1) for column in zip(*each, strict=True)]
    shared = [value for found in usual for value, _ in found]
    unusual = [[part for part in own if part and part not in shared] for own in each]
    lines: list[list[object]] = []
    for case, own in zip(cases, unusual, strict=True):
        row, (ours, time), (peer, theirs) = case[0], _best(case, False), _best(case, True)
        mode = "" if row.mode == "constant" else row.mode
        title = [row.setting.title, *((_input(row)[1], _frame(row), mode) if row.method else ())]
        ratio = f"{theirs / time:.2f}x" if time and theirs else ""
        lines.append([listed(*title, *own), ours, duration(time), peer, duration(theirs), ratio])
    scope = "Unless a case says otherwise" if any(unusual) else "In all cases"
    notes = [f"{scope}: {listed(*shared)}."]
    for angles in dict.fromkeys(map(_angles, cases)):
        if len(angles) > 1:
            degrees = f"{listed(*angles[:-1])} and {angles[-1]} deg"
            notes.append(f"At {len(angles)} angles, a time is the geometric mean over {degrees}.")
    notes.append("A ratio above 1 means that ours is faster.")
    if any(row.status == "inexact" for row in timed):
        notes.append("An inexact peer does the same job less accurately than rotadj's bounds.")
    return (["case", "our best", "time", "best peer", "time", "ratio"], lines), notes


def doubts(rows: Sequence[BenchRow]) -> Iterator[str]:
    """Sentences on which contenders failed, and which figures are too noisy to trust."""
    for name, failed in grouped((r for r in rows if r.status in FAILURES), _name).items():
        yield f"FAILED: {name}, in {counted(len(failed), 'case')}: {failed[0].detail}."
    if noisy := grouped(filter(_is_noisy, rows), _name):
        which = ", ".join(f"{name} in {counted(len(own), 'case')}" for name, own in noisy.items())
        yield f"Too noisy to trust within {NOISY:.0%}: {which}. A larger --budget may help."


def law_verdicts(rows: Sequence[CheckRow]) -> Iterator[str]:
    """A sentence for each backend on the laws that it passes or fails."""
    for name, own in grouped(rows, _name).items():
        if failed := dict.fromkeys(row.law for row in own if row.status in FAILURES):
            yield f"{name} FAILS {', '.join(failed)}."
        elif passed := {row.law for row in own if row.status == "pass"}:
            yield f"{name} passes all {len(passed)} laws that were tried."
        else:
            yield f"{name} was not tried."


def _case_of(row: BenchRow) -> Hashable:
    return row.device, row.setting.rounded()._replace(angle=0, output_shape=_frame(row))


def _frame(row: BenchRow) -> str:
    """A row's output shape in words.

    Sides that hold the whole image are called "expanded", since they differ from angle to angle.
    """
    if not row.output_shape:
        return ""
    height, width = map(int, f"1x{row.shape}".split("x")[-2:])
    cos, sin = abs(math.cos(row.angle)), abs(math.sin(row.angle))
    whole = f"{int(cos * height + sin * width + 0.5)}x{int(sin * height + cos * width + 0.5)}"
    return "expanded" if row.output_shape == whole else f"into {row.output_shape}"


def _angles(case: Sequence[BenchRow]) -> tuple[str, ...]:
    angles = sorted(row.angle for row in case)
    return tuple(dict.fromkeys(f"{math.degrees(angle):.5g}" for angle in angles))


def _circumstances(case: Sequence[BenchRow]) -> tuple[str, str, str]:
    """A case's angles, threads and picture, which its label names only if they are unusual."""
    row, angles, threads = case[0], _angles(case), counted(case[0].threads, "thread")
    if not row.method:  # A kernel that is no rotation has neither an angle nor a picture.
        return "", threads, ""
    turn = f"{angles[0]} deg" if len(angles) == 1 else f"{len(angles)} angles"
    return turn, threads, _input(row)[0]


def _input(row: BenchRow) -> tuple[str, str]:
    """The picture's name, and the layout and storage that follow it in brackets."""
    name, bracket, notes = row.input.rpartition(" (")
    return (name, notes[:-1]) if bracket and notes.endswith(")") else (row.input, "")


def _best(case: Sequence[BenchRow], is_peer: bool) -> tuple[str, float | None]:
    """The name and the time of the fastest of ours, or of the peers, that has all the angles."""
    side = grouped((row for row in case if row.is_yardstick == is_peer), lambda row: row.backend)
    whole = {max(map(_name, e), key=len): e for e in side.values() if _angles(e) == _angles(case)}
    times = {name: geometric_mean(row.median_s or 0 for row in own) for name, own in whole.items()}
    return min(times.items(), key=lambda pair: pair[1], default=("", None))


def _is_noisy(row: BenchRow) -> bool:
    width = (row.ci_high_s or 0) - (row.ci_low_s or 0)
    return row.is_uneven or width > 2 * NOISY * (row.median_s or 0)


def _name(row: BenchRow | CheckRow) -> str:
    return label(row) + " (inexact)" * (row.status == "inexact")
