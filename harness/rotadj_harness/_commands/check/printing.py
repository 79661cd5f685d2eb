"""A check's verdict for a person to read: a line for each law, and each distinct fault once."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rotadj_harness._core.terminal import say
from rotadj_harness._core.trial import CAUSE, COVERED, ERRATIC
from rotadj_harness._results.rows import FAILURES, CheckRow, grouped

MOST_LINES = 20


def show(rows: list[CheckRow]) -> None:
    """Print one line for the rows of one law."""
    failures = [row for row in rows if row.status in FAILURES]
    passes = [row for row in rows if row.status == "pass"]
    closest = max(passes, key=lambda row: (row.error or 0) / (row.bound or 1), default=rows[0])
    row = failures[0] if failures else closest
    numbers = "" if row.error is None else f"error {row.error:.1e}, bound {row.bound:.1e}"
    examples = sum(row.examples or 0 for row in rows)
    noun = "example" if examples == 1 else "examples"
    if discarded := sum(row.discarded or 0 for row in rows):
        numbers += f"; {discarded} more discarded"
    summary = row.detail if row.status == "skip" else f"{examples:5} {noun:8}  {numbers}"
    say(f"  {row.law:20} {row.status.upper() if failures else row.status:8}{summary}".rstrip())


def sum_up(own: Sequence[CheckRow], folder: Path, unrun_lines: list[str]) -> None:
    """Print each distinct fault of a target once, and then its tally and what was not covered."""
    faults = grouped((row for row in own if row.status in FAILURES), _gist).values()
    # The first is the one that most laws share.
    for rows in sorted(faults, key=lambda rows: -len({row.law for row in rows})):
        first, laws = rows[0], ", ".join(dict.fromkeys(row.law for row in rows))
        more = len({(row.method, row.dtype) for row in rows}) - 1
        others = f" and {more} more" if more else ""
        say(f"  Fails {laws}, in {' '.join(filter(None, (first.method, first.dtype)))}{others}:")
        for n, line in enumerate(first.detail.split("\n")):
            say(f"      {'  ' * bool(n)}{line}")
    if faults:
        say(f"  Those files are in {folder}")
    say(f"  {tally(own) or 'it has none of the chosen methods and dtypes'}")
    notes = (f"  In {row.law}, {row.detail}." for row in own if row.detail.startswith(COVERED))
    for note in dict.fromkeys(notes):
        say(note)
    if unrun_lines:
        say(f"  No case ran {'these lines' if unrun_lines[1:] else 'this line'} of the kernel:")
    more = len(unrun_lines[MOST_LINES:])
    for line in [*unrun_lines[:MOST_LINES], *[f"and {more} more"] * bool(more)]:
        say(f"      {line}")


def _gist(row: CheckRow) -> str:
    """Reduce a failure's detail to a key that failures with the same cause share."""
    detail, _, trace = row.detail.partition("\n")
    cause = re.search(f"{CAUSE}([^;]*)", detail)
    if detail.startswith(ERRATIC) or cause:
        return cause[1] + "".join(re.findall(r" line \d+", detail)[:1]) if cause else ERRATIC
    words = re.sub(r"[-+]?\d[\d.e+j-]*| at \(.*?\)", "", detail.partition(", on ")[0])
    return words + " and is not finite" * bool(re.search("holds -?(nan|inf)", trace))


def tally(rows: Sequence[CheckRow]) -> str:
    return ", ".join(f"{n} {status}" for status, n in Counter(row.status for row in rows).items())
