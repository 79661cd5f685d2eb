"""The docs' figures, made from one machine's tables: python scripts/figures.py results/MACHINE

Each replaces what stands between `<!-- NAME -->` and `<!-- end -->` in a Markdown file.
"""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean

from rotadj_harness._core.terminal import duration, table
from rotadj_harness._results import text
from rotadj_harness._results.plots import Plots
from rotadj_harness._results.reading import read_bench, read_table
from rotadj_harness._results.rows import QualityRow

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
RIVALS = {"forward": "opencv", "adjoint": "grid_sample"}


def blocks(home: Path) -> dict[str, str]:
    facts = json.loads((home / "run.json").read_text())
    versions = facts["packages"]
    return {
        "machine": f"{facts['cpu']}, {facts['cores']} cores, OpenCV {versions['opencv-python']},"
        f" torch {versions['torch']}; the tables are in `results/{home.name}`.",
        "headline": _headline(home),
        "cases": _cases(home),
        "quality": table(*text.quality_grid(read_table(home, QualityRow)), markdown=True),
    }


def filled(page: str, home: Path) -> str:
    for name, block in blocks(home).items():
        page = re.sub(
            f"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{block}\n\2", page, flags=re.S
        )
    return page


def refresh(home: Path) -> None:
    for page in PAGES:
        page.write_text(filled(page.read_text(), home))
    rows = [row for row in read_bench(home) if row.median_s and row.method == "bilinear"]
    Plots([row for row in rows if row.op != "gradient"]).speed().savefig(
        ROOT / "docs" / "speed.png"
    )


def _headline(home: Path) -> str:
    rows = read_bench(home / "small") + read_bench(home / "large")
    lines = []
    for (shape, threads), group in text.grouped(rows, lambda row: (row.shape, row.threads)).items():
        times = text.grouped(group, lambda row: (row.backend, row.op))
        line = [shape, str(threads)]
        for op, rival in RIVALS.items():
            ours, theirs = (
                geometric_mean(row.median_s or 0 for row in times[name, op])
                for name in ("numba-cpu", rival)
            )
            line += [duration(ours), f"{theirs / ours:.2f}x"]
        lines.append(line)
    header = ["shape", "threads", "forward", "over OpenCV", "adjoint", "over torch's backward"]
    return table(header, lines, markdown=True)


def _cases(home: Path) -> str:
    lines = []
    for setting, group in text.by_case(read_bench(home)).items():
        ours = next(row for row in group if row.backend == "numba-cpu")
        best = [row.backend for row in group if row.is_yardstick and row.speedup == 1]
        versus = f"{ours.speedup:.1f}x {best[0]}" if best else ""
        cells = duration(ours.median_s), f"{ours.copy_share:.0%}", versus, f"{ours.error:.0e}"
        lines.append([" ".join(setting[:4]), *cells])
    return table(
        ["case", "median", "of copy speed", "over the fastest peer", "error"], lines, markdown=True
    )


if __name__ == "__main__":
    refresh(Path(sys.argv[1]))
