"""Reading, comparing and reporting result files. No clock is involved."""

import csv
import io
import re
import shutil
from base64 import b64decode
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from PIL import Image, ImageColor

from rotadj_harness._core.terminal import UsageError, duration
from rotadj_harness._results import plots
from rotadj_harness._results.compare import judge
from rotadj_harness._results.reading import read_bench, read_table
from rotadj_harness._results.rows import BenchRow, CheckRow, ProfileRow, QualityRow
from rotadj_harness._results.writing import Table

DATA = Path(__file__).with_name("data")
VERSION_1 = DATA / "version-1"
ROWS = read_bench(VERSION_1)
TEXT = (VERSION_1 / "bench.csv").read_text()
CELLS = list(csv.reader(io.StringIO(TEXT)))


def saved(cells, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(cells)
    return file.getvalue()


def write(folder, rows):
    Path(folder).mkdir()
    with Table(Path(folder), BenchRow) as table:
        table.add(*rows)
    return table.path


def scaled(row, factor):
    names = ("median_s", "ci_low_s", "ci_high_s") if row.median_s else ()
    return replace(row, **{name: getattr(row, name) * factor for name in names})


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        *(("1", kind) for kind in (BenchRow, CheckRow, QualityRow)),
        *(("2", kind) for kind in (BenchRow, CheckRow, QualityRow, ProfileRow)),
    ],
)
def test_a_released_version_opens_whole(version, kind):
    folder = DATA / f"version-{version}"
    with (folder / kind.FILE).open() as file:
        written = list(csv.DictReader(file))
    for row, cells in zip(read_table(folder, kind), written, strict=True):
        assert cells.pop("format_version") == version
        assert {
            name: "" if (value := getattr(row, name)) is None else str(value) for name in cells
        } == cells


commas = [[re.sub(r"^(-?\d+)\.", r"\1,", cell) for cell in row] for row in CELLS]
RESAVED = {
    "bom-crlf": ("\ufeff" + saved(CELLS)).encode(),
    "semicolons": saved(commas, delimiter=";").encode("cp1252"),
    "quoted-decimal-commas": saved(commas, quoting=csv.QUOTE_ALL).encode(),
    "utf-16-tabs": saved(CELLS, delimiter="\t").encode("utf-16"),
    "reordered-extra": saved([[*row[::-1], "note", ""] for row in CELLS]).encode(),
    "header-case": saved([[f" {name.upper()} " for name in CELLS[0]], *CELLS[1:]]).encode(),
    "status-case": TEXT.replace(",pass,", ",PASS,").encode(),
    "titles-gaps": (
        "sep=,\nMy run, Monday\n\n" + TEXT.replace("\n", "\n,,,\n") + "the end\n"
    ).encode(),
}


@pytest.mark.parametrize("data", RESAVED.values(), ids=RESAVED)
def test_a_resaved_table_reads_the_same(tmp_path, data):
    (tmp_path / "bench.csv").write_bytes(data)
    assert read_bench(tmp_path) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["café", "Müller\u2019s \u20ac kernel", "señal à 35°"])
def test_names_survive_each_encoding(tmp_path, encoding, name):
    text = saved(commas, delimiter=";").replace("numba-cpu", name)
    (tmp_path / "bench.csv").write_bytes(text.encode(encoding))
    assert read_bench(tmp_path) == [
        replace(r, backend=r.backend.replace("numba-cpu", name)) for r in ROWS
    ]


def test_version_2_adds_its_columns_last_and_compares_with_version_1(cli):
    framed = replace(ROWS[0], output_shape="30x40", op="project", dtype="bfloat16")
    path = write("new", [*ROWS, framed])
    added = "output_shape", "mode", "sizes", "mean_s", "worst_s", "host_s", "kernel_s"
    header, first, *_ = csv.reader(io.StringIO(path.read_text()))
    assert (header, first[0]) == ([*CELLS[0], *added], "2")
    assert read_bench(path) == [*ROWS, framed]
    status, printed = cli("compare", VERSION_1, path)
    assert (status, "1 only in new" in printed, "only in old" in printed) == (0, True, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("PK\x03\x04", "workbook"),
        (TEXT.splitlines()[0], "no rows"),
        (TEXT.replace("median_s", "median"), "lacks the column median_s"),
        (TEXT.replace("wall_s", "status"), "column status twice"),
        (TEXT.replace("\n1,", "\n3,"), "newer rotadj"),
        (TEXT[:-30], "cells, but the header has"),
        (TEXT + TEXT.splitlines()[1], "two rows for"),
        (TEXT.replace(",forward,", ",forward.,"), "op is 'forward.'"),
        (TEXT.replace(str(ROWS[0].angle), "NaN"), "angle is nan"),
        (TEXT.replace(",pass,", ",good,"), "status is 'good'"),
        (TEXT.replace(str(ROWS[0].median_s), "0.00"), "line 2: median_s must be a positive"),
        (TEXT.replace(str(ROWS[0].median_s), '"1.234,5"'), "not a plain number"),
    ],
    ids=lambda value: value[:24],
)
def test_what_could_be_misread_is_named(tmp_path, text, words):
    (tmp_path / "bench.csv").write_text(text)
    with pytest.raises(UsageError, match=words):
        read_bench(tmp_path)


def test_names_stay_text_everywhere(cli):
    names = ["=cmd|' /C calc'!A0", "'=quoted", "<script>$x^$</script>", "NaN", "\x1b[2Jwipe"]
    path = write("run", [replace(ROWS[0], backend=name, detail=name) for name in names])
    assert [row.backend for row in read_bench(path)][:4] == names[:4]
    status, printed = cli("compare", path, "--format", "csv")
    for text in (path.read_text(), printed):
        assert not any(
            cell.startswith("=") for row in csv.reader(io.StringIO(text)) for cell in row
        )
    assert (status, "\x1b" in printed) == (0, False)
    assert cli("report", "run")[0] == 0
    assert "<script>" not in Path("run/report.html").read_text()


def test_the_report_stands_alone(cli):
    shutil.copytree(VERSION_1, "run")
    assert cli("report", "run")[0] == 0
    page = Path("run/report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 3
    for encoded in re.findall(r'base64,([^"]+)', page):
        colours = {
            rgb
            for _, rgb in Image.open(io.BytesIO(b64decode(encoded))).convert("RGB").getcolors(2**20)
        }
        assert {ImageColor.getrgb(each[0]) for each in (plots.OURS, plots.PEERS)} <= colours
    assert '<td>adjoint</td><td class="pass">' in page
    assert cli("report", ".")[0] == 2


@pytest.mark.parametrize("style", ["text", "csv", "markdown"])
def test_one_file_goes_side_by_side(cli, style):
    status, printed = cli("compare", VERSION_1 / "bench.csv", "--format", style)
    header, *lines = printed.splitlines()
    assert status == 0
    assert re.search(r"numba-cpu.*copy.*opencv", header)
    assert len(lines) == len({row.setting for row in ROWS}) + (style == "markdown")
    for row in ROWS:
        time = str(row.median_s) if style == "csv" else duration(row.median_s)
        own = next(
            line for line in lines if re.search(rf"{row.op}\W.*{row.dtype}\W.*{row.shape}", line)
        )
        assert (time if row.median_s else row.status) in own


def test_each_mark_is_drawn_at_its_row_s_speed():
    timed = [row for row in ROWS if row.median_s]
    figures = plots.Plots(timed)
    marks = [line.get_xdata()[0] for line in figures.speed().axes[0].lines[1::2]]
    assert sorted(marks) == pytest.approx(sorted(row.pixels_per_s / 1e6 for row in timed), rel=1e-3)
    for figure in (figures.accuracy(), figures.scaling()):
        assert all(len(axes.lines) > 1 for axes in figure.axes)


@pytest.mark.parametrize(
    ("machine", "code", "spread", "verdict", "status"),
    [
        (1, 1, 0.01, "same", 0),
        (2, 1, 0.01, "same", 0),
        (1, 1.5, 0.01, "slower", 1),
        (0.5, 1.5, 0.01, "slower", 1),
        (2, 0.6, 0.01, "faster", 0),
        (1, 1.3, 0.3, "too noisy", 0),
    ],
)
def test_verdicts(cli, machine, code, spread, verdict, status):
    old = [
        replace(row, ci_low_s=row.median_s * (1 - spread), ci_high_s=row.median_s * (1 + spread))
        for row in ROWS
        if row.median_s
    ]
    new = [scaled(row, machine * (1 if row.is_yardstick else code)) for row in old]
    assert {change.verdict for change in judge(old, new, 0.2)} == {verdict, "yardstick"}
    assert cli("compare", write("old", old), write("new", new))[0] == status


def test_failures_lone_cases_and_other_machines(cli):
    failing = replace(ROWS[0], status="fail", median_s=None)
    new = [
        replace(row, machine="other")
        for row in (failing, *ROWS[2:], replace(ROWS[0], backend="new"))
    ]
    status, printed = cli("compare", VERSION_1, write("new", new))
    assert status == 1
    for words in ("1 new failure", "1 only in old", "1 only in new", "the machines differ"):
        assert words in printed
    assert cli("compare", "new", "new")[0] == 0


def test_the_rule_on_recorded_runs():
    """21 real runs, told apart by `machine`. `slowed` is numba-cpu made 50% slower."""
    rows = read_table(DATA / "repeated-runs.csv", BenchRow)
    runs = [[row for row in rows if row.machine == f"run-{n}"] for n in range(21)]

    def verdict(old, new, taken):
        new = [
            replace(r, backend="numba-cpu") if r.backend == taken else r
            for r in new
            if r.is_yardstick or r.backend == taken
        ]
        return next(
            c.verdict for c in judge(old, new, 0.2) if c.new and c.new.backend == "numba-cpu"
        )

    assert [verdict(*pair, "numba-cpu") for pair in pairwise(runs)].count("slower") <= 1
    assert [verdict(*pair, "slowed") for pair in pairwise(runs)].count("slower") >= 18


def timed(backend, seconds, **changes):
    times = {"ci_low_s": 0.99 * seconds, "median_s": seconds, "ci_high_s": 1.01 * seconds}
    return replace(ROWS[0], backend=backend, **times, **changes)


MINE, OTHER = timed("mine", 218e-6), timed("other", 1e-3)
SKIPPED = replace(MINE, status="skip", median_s=None)
FAILING = replace(SKIPPED, status="fail")


@pytest.mark.parametrize(
    ("old", "new", "statuses"),
    [
        ([MINE], [MINE], [0, 0]),
        ([MINE], [OTHER], [2, 1]),
        ([MINE], [SKIPPED], [2, 1]),
        ([SKIPPED], [SKIPPED], [2, 2]),
        ([timed("copy", 1e-3)], [timed("copy", 1e-3)], [2, 2]),
        ([MINE, OTHER], [OTHER], [0, 1]),
        ([MINE, OTHER], [SKIPPED, OTHER], [0, 1]),
        ([SKIPPED, OTHER, timed("scipy", 1)], [OTHER], [0, 0]),
        ([FAILING], [FAILING], [0, 1]),
        ([MINE], [replace(MINE, ci_high_s=1e-3)], [0, 1]),
        ([replace(MINE, mean_s=220e-6)], [replace(MINE, mean_s=5e-3)], [1, 1]),
    ],
)
def test_the_status_with_and_without_strict(cli, old, new, statuses):
    paths = write("old", old), write("new", new)
    assert [cli("compare", *paths, *flag)[0] for flag in ([], ["--strict"])] == statuses


@pytest.mark.parametrize(
    ("copy", "copy_change", "change", "verdict"),
    [
        (3e-6, 0.5, 1, "same"),
        (3e-6, 2, 2, "slower"),
        (60e-6, 2, 2, "same"),
        (60e-6, 2, 1, "faster"),
    ],
)
def test_a_copy_counts_only_if_it_is_like_the_kernel(copy, copy_change, change, verdict):
    old = [MINE, timed("copy", copy)]
    assert judge(old, list(map(scaled, old, (change, copy_change))), 0.2)[0].verdict == verdict


def test_the_change_is_shown_with_and_without_the_drift(cli):
    old = [MINE, timed("opencv", 1e-3)]
    paths = write("old", old), write("new", map(scaled, old, (3, 2)))
    assert re.search(
        r"raw +machine +code.*\nmine .* 3.00 +2.00 +1.50 +slower", cli("compare", *paths)[1]
    )


def test_one_backend_is_judged_by_another(cli):
    both, later = write("both", [MINE, OTHER]), write("later", [timed("other", 218e-6)])
    assert cli("compare", both, "--pair", "mine=other")[0] == 1
    assert "1 faster" in cli("compare", both, "--pair", "other=Mine")[1]
    assert "1 same" in cli("compare", both, later, "--pair", "mine=other")[1]
    status, printed = cli("compare", both, "--pair", "mine=absent")
    assert (status, "only mine, other" in printed) == (2, True)


def test_two_checks_compare_by_their_verdicts(cli):
    old = Path("old.csv")
    old.write_text((VERSION_1 / "check.csv").read_text().replace(",fail,", ",pass,"))
    assert cli("compare", old, old, "--strict")[0] == 0
    for status, words, codes in (
        ("fail", "1 new failure", [1, 1]),
        ("skip", "1 no longer checked", [0, 1]),
    ):
        Path("new.csv").write_text(old.read_text().replace(",pass,", f",{status},", 1))
        results = [cli("compare", old, "new.csv", *flag) for flag in ([], ["--strict"])]
        assert ([code for code, _ in results], words in results[0][1]) == (codes, True)
    status, printed = cli("compare", old, VERSION_1 / "bench.csv")
    assert (status, "two of a kind" in printed) == (2, True)
