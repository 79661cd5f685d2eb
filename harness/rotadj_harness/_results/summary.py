"""The answer of a run, in sentences."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from rotadj_harness._results.rows import COPY, FAILURES, BenchRow, CheckRow, grouped, label
from rotadj_harness._results.text import by_case

NOISY = 0.2
"""An interval wider than this share of its median could change a ranking."""

LEGEND = (
    "A ratio above 1 means faster. `inexact` marks a peer that does the same job less accurately"
    " than rotadj's bounds."
)


def of_timings(rows: Sequence[BenchRow]) -> Iterator[str]:
    """Who is fastest in each case, what failed, and which figures are in doubt."""
    for setting, case in by_case(rows).items():
        timed = [row for row in case if row.median_s and row.backend != COPY]
        if ranked := sorted(timed, key=lambda row: row.median_s or 0):
            yield f"{setting.describe()}: {_lead(*ranked)}."
    for name, failed in grouped((r for r in rows if r.status in FAILURES), _name).items():
        yield f"FAILED: {name}, in {_cases(failed)}: {failed[0].detail}."
    if noisy := grouped(filter(_is_noisy, rows), _name):
        listed = ", ".join(f"{name} in {_cases(group)}" for name, group in noisy.items())
        yield f"Too noisy to trust within {NOISY:.0%}: {listed}. A larger --budget may help."


def of_laws(rows: Sequence[CheckRow]) -> Iterator[str]:
    for name, own in grouped(rows, _name).items():
        passed, failed = (
            list(dict.fromkeys(row.law for row in own if row.status in statuses))
            for statuses in (["pass"], FAILURES)
        )
        if failed:
            yield f"{name} FAILS {', '.join(failed)}."
        else:
            yield (
                f"{name} passes all {len(passed)} laws that were tried."
                if passed
                else f"{name} was not tried."
            )


def _lead(first: BenchRow, *others: BenchRow) -> str:
    """Those whose intervals reach the first one's are level with it."""
    if not others:
        return f"only {_name(first)} was timed"
    level = list(takewhile(lambda row: (row.ci_low_s or 0) <= (first.ci_high_s or 0), others))
    lead = " and ".join(map(_name, (first, *level))) + (" are level" if level else " is fastest")
    if len(level) == len(others):
        return lead
    behind = others[len(level)]
    ratio = (behind.median_s or 0) / (first.median_s or 1)
    return f"{lead}, {ratio:.3g} times as fast as {_name(behind)}"


def _is_noisy(row: BenchRow) -> bool:
    width = (row.ci_high_s or 0) - (row.ci_low_s or 0)
    return row.is_uneven or width > 2 * NOISY * (row.median_s or 0)


def _name(row: BenchRow | CheckRow) -> str:
    return label(row.backend, row.device) + " (inexact)" * (row.status == "inexact")


def _cases(rows: Sequence[BenchRow]) -> str:
    return f"{len(rows)} case{'s' * (len(rows) > 1)}"
