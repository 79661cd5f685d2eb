"""`rotadj report`: one HTML page that needs no other file."""

import argparse
import base64
import io
import json
import re
import warnings
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from rotadj_harness._core.terminal import OK, UsageError, plain, say
from rotadj_harness._results import text
from rotadj_harness._results.plots import Plots
from rotadj_harness._results.reading import read_bench, read_table
from rotadj_harness._results.rows import FAILURES, STATUSES, BenchRow, CheckRow, QualityRow
from rotadj_harness._results.writing import write_atomically

FIGURES: dict = {"Speed beside the peers and the copy limit": Plots.speed}
FIGURES |= {"Accuracy against speed": Plots.accuracy, "Scaling with size": Plots.scaling}


def report(options: argparse.Namespace) -> int:
    say(f"The report is {write_page(options.folder)}")
    return OK


def write_page(folder: Path) -> Path:
    check, bench, quality = (folder / kind.FILE for kind in (CheckRow, BenchRow, QualityRow))
    if not (check.is_file() or bench.is_file()):
        raise UsageError(f"{folder} is not a folder that holds {check.name} or {bench.name}")
    checks = read_table(check, CheckRow) if check.is_file() else []
    timings = read_bench(bench) if bench.is_file() else []
    timed = [row for row in timings if row.median_s]
    figures = {title: draw(Plots(timed)) for title, draw in FIGURES.items() if timed}
    engine = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    engine.filters |= {"plain": plain}
    page = engine.from_string(Path(__file__).with_suffix(".html").read_text()).render(
        {"text": text, "STATUSES": STATUSES, "FAILURES": FAILURES},
        timings=timings,
        checks=checks,
        machine=_machine(folder / "run.json"),
        failures=[(row, _picture(folder, row)) for row in checks if row.status in FAILURES],
        figures={title: _encoded(figure) for title, figure in figures.items() if figure},
        quality=quality.is_file() and text.quality_grid(read_table(quality, QualityRow)),
    )
    write_atomically(folder / "report.html", page)
    return folder / "report.html"


def _machine(path: Path) -> list[str]:
    """The facts in run.json, as lines of text."""
    if not path.is_file():
        return []
    try:
        facts = json.loads(path.read_text(encoding="utf-8"))
        groups = facts, facts.pop("packages"), facts.pop("files", {})
        return [", ".join(f"{k}: {v}" for k, v in group.items() if v) for group in groups if group]
    except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def _picture(folder: Path, row: CheckRow) -> str:
    """The picture of a failed row in base 64, or "" if it has no such file."""
    found = re.search(r"(failures/[\w-]+)\.py and \.png(?:, in ([\w-]+)/)?", row.detail)
    path = folder / (found[2] or "") / f"{found[1]}.png" if found else folder
    return base64.b64encode(path.read_bytes()).decode() if path.is_file() else ""


def _encoded(figure: Figure) -> str:
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A name may be in a script that the font lacks.
        figure.savefig(picture, format="png", dpi=110)
    return base64.b64encode(picture.getvalue()).decode()
