"""The parts of `make gpu` that its rehearsal cannot reach: a sanitizer's reports, and the times."""

import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import compute_sanitizer
import rotadj_emulator
from rotadj_harness._commands.bench.command import _with_ratios
from rotadj_harness._results.rows import BenchRow

AGREEMENT = Path(__file__).parents[1] / "scripts" / "agreement.py"
REPORTS = """========= COMPUTE-SANITIZER
========= Invalid __global__ write of size 4 bytes
=========     at planted_no_bounds_test+0x70
=========     by thread (36,0,0) in block (1,0,0)
=========     Address 0x7f0000000190 is out of bounds
=========
scan is printed by the program itself
========= Invalid __global__ read of size 16 bytes
=========     at load(float *)+0x10 in a.cu:3
=========     Address 0x7f0000000004 is misaligned
=========         Device Frame: vector(float *)+0x30 in a.cu:9
=========
========= Error: Race reported between Write access at scan+0x100 in a.cu:42
=========     and Read access at scan+0x200 in a.cu:57 [3 hazards]
=========
========= Uninitialized __global__ memory read of size 4 bytes
=========     at 0x88 in blank
========= Barrier error detected. Divergent thread(s) in warp.
=========     at rescan(int *, int)+0xf0 in a.cu:79
========= ERROR SUMMARY: 5 errors
"""


@pytest.mark.parametrize(
    ("kernel", "kinds"),
    [
        ("planted_no_bounds_test", {"out of bounds"}),
        ("vector", {"misaligned"}),
        ("scan", {"race"}),
        ("blank", {"uninitialised"}),
        ("rescan", {"barrier"}),
        ("planted_no_bounds", set()),
    ],
)
def test_a_report_goes_to_the_kernel_that_it_names(kernel, kinds):
    assert compute_sanitizer.hazards_in(REPORTS, [kernel]) == kinds


def test_a_tool_that_refuses_the_device_has_not_run():
    assert compute_sanitizer.has_run(REPORTS)
    assert not compute_sanitizer.has_run("========= Error: Device not supported\n" + REPORTS)
    assert not compute_sanitizer.has_run("")


@pytest.mark.slow
def test_the_table_of_agreement_outlives_a_program_that_kills_its_process(tmp_path, monkeypatch):
    """The stand-in for the tool dies at its first start, and after that gives the reports above."""
    if reason := rotadj_emulator.why_unavailable("cupy"):
        pytest.skip(reason)
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(
        f"#!{sys.executable}\nimport os, sys\n"
        "command = sys.argv[sys.argv.index(sys.executable):]\n"
        "if 'tree_sum' in command: sys.exit(7)\n"
        f"print({REPORTS!r}, flush=True)\n"
        "os.execv(command[0], [*command, '--virtual'])\n"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(compute_sanitizer, "TOOLS", ("memcheck",))
    script = runpy.run_path(str(AGREEMENT))
    known = script["programs"]()
    names = ["tree_sum", "scan", "no bounds test", "no barrier"]
    runs = {
        run: script["outcomes"](names, before, tmp_path / run, flags)
        for run, before, flags in [
            ("virtual", [], ["--virtual"]),
            ("memcheck", compute_sanitizer.command("memcheck"), []),
        ]
    }
    runs["plain"] = {name: runs["memcheck"][name] for name in names[:2]}
    table = pd.DataFrame(script["row_of"](name, known[name], runs, tmp_path) for name in names)
    assert table[["virtual_gpu", "memcheck", "hazards", "values"]].to_numpy().tolist() == [
        ["none", "its process ended with 7", "", "its process ended with 7"],
        ["none", "race", "only the card", "agree"],
        ["out of bounds", "out of bounds", "agree", ""],
        ["race", "none", "only the virtual GPU", ""],
    ]


def test_an_unfinished_run_has_its_rows_so_far(tmp_path):
    (logs := tmp_path / "agreement").mkdir()
    (logs / "virtual.jsonl").write_text('["a", [2], [], ""]\n["b", [1], [], ""]\n["c", [')
    (logs / "plain.jsonl").write_text('["a", [2.5], [], ""]\n')
    known = dict.fromkeys("abc", SimpleNamespace(hazard="", tolerance=(0.1, 0)))
    runs = ["virtual", "plain", "memcheck"]
    runpy.run_path(str(AGREEMENT))["write_table"](tmp_path, known, runs, "cuda")
    table = pd.read_csv(tmp_path / "agreement.csv", dtype=str, keep_default_na=False)
    assert table[["program", "values", "card_values", "virtual_values"]].to_numpy().tolist() == [
        ["a", "differ", "2.5", "2"],
        ["b", "", "", ""],
    ]


def test_the_share_of_a_gpu_s_copy_leaves_out_the_host():
    case = "forward", "bilinear", "float32", "8x8", 0.5, 1, "camera"
    copy = BenchRow("", "copy", "cuda", *case, "pass", 0, 30, 29, 31, "", host_s=20, kernel_s=10)
    own = replace(copy, backend="cupy", median_s=40, ci_high_s=41, kernel_s=20)
    assert _with_ratios(own, [copy]).copy_share == 10 / 20
    assert _with_ratios(replace(own, kernel_s=None), [copy]).copy_share == 10 / 40
    assert _with_ratios(own, [replace(copy, kernel_s=None)]).copy_share is None
