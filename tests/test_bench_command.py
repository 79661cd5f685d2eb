"""`rotadj bench`. Nothing here asserts a speed."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import rotadj
from rotadj.extend import KINDS
from rotadj_harness._cli import parser
from rotadj_harness._results.reading import read_bench
from rotadj_harness._results.rows import TIMED
from rotadj_harness._rotation.bench import workloads
from rotadj_harness._rotation.bench.answers import Answer
from rotadj_harness._rotation.bench.peers import PEERS
from rotadj_harness._rotation.bench.pictures import load_image
from rotadj_harness._rotation.bench.planning import plan
from rotadj_harness._rotation.bench.timed import ChangingInput
from rotadj_harness._timing import sampler
from rotadj_harness._timing.clocks import Timing

QUICK = "--dtype", "float32", "--budget", "0.01", "--out", "run"
CHEATS = {
    "replays": """
        kept = None
        def forward(self, x, out, geometry):
            if self.kept is None:
                super().forward(x, out, geometry)
                self.kept = out.copy()
            out[...] = self.kept
    """,
    "wrong-when-large": """
        def forward(self, x, out, geometry):
            super().forward(x, out, geometry)
            out[-1, 150:151, 149] += 0.2
    """,
    "tires": """
        calls = 0
        def forward(self, x, out, geometry):
            self.calls += 1
            kept = out[0, 150, 150]
            super().forward(x, out, geometry)
            if self.calls > 3:
                out[0, 150, 150] = 9 + kept
    """,
    "slight-gain": "def forward(self, x, out, geometry): super().forward(x * 1.001, out, geometry)",
}


@pytest.mark.slow
def test_no_time_for_a_wrong_answer(cli, kernel_file):
    files = [kernel_file(name, body) for name, body in CHEATS.items()]
    files += [
        kernel_file("dies", "def forward(self, x, out, geometry): os.abort()"),
        kernel_file("=honest"),
    ]
    status, printed = cli(
        "bench", *files, "--shape", "300x300", "--op", "forward", "--no-peers", *QUICK
    )
    rows = {row.backend: row for row in read_bench(Path("run"))}
    assert status == 1, printed
    expected = dict.fromkeys(CHEATS, "fail") | {"dies": "crash", "=honest": "pass", "copy": "pass"}
    assert {name: row.status for name, row in rows.items()} == expected
    for line in Path("run/bench.csv").read_text().splitlines():
        assert ",fail," not in line or ",,,," in line
    assert "FAILED: dies, in 1 case" in printed
    assert printed.splitlines()[-1].split()[4] == "=honest"
    assert ",'=honest," in Path("run/bench.csv").read_text()


def test_no_input_is_a_mixture_of_earlier_ones(noise):
    values, seen = noise(2, 9, 8) * (noise(9, 8) > 0), []
    changing = ChangingInput(values, KINDS["numpy"], "cpu")
    for _ in range(12):
        changing.scramble()
        seen.append(changing.array.flatten())
        assert np.array_equal(changing.array == 0, values == 0)
    assert np.linalg.matrix_rank(seen) == 12


GAMES = {
    # It trusts four samples, and so replays a result that it should not.
    "rescales": """
        last = None
        def forward(self, x, out, geometry):
            if self.last is None:
                super().forward(x, out, geometry)
                self.last = x[0, 20, 20:24].sum(), out.copy()
            out[...] = self.last[1] * x[0, 20, 20:24].sum() / self.last[0]
    """,
    "slows-the-clock": """
        from rotadj_harness._timing import clocks
        clocks.perf_counter = lambda: time.monotonic() / 20
    """,
    "replaces-the-timer": """
        time.perf_counter = lambda: time.monotonic() / 20
        def forward(self, x, out, geometry):
            time.sleep(0.01)
            super().forward(x, out, geometry)
    """,
    "stalls": """
        calls = 0
        def forward(self, x, out, geometry):
            self.calls += 1
            time.sleep(0.1 * (self.calls % 4 == 0))
            rotadj.rotate(x, geometry.angle, center=geometry.center, out=out)
    """,
}


@pytest.mark.slow
def test_the_benchmark_cannot_be_gamed(cli, kernel_file):
    files = [kernel_file(name, body) for name, body in GAMES.items()]
    status, printed = cli("bench", *files, "--shape=64x64", "--op=forward", "--no-peers", *QUICK)
    rows = {row.backend: row for row in read_bench(Path("run"))}
    assert status == 1
    assert "stale" in rows["rescales"].detail
    assert "clock runs at" in rows["slows-the-clock"].detail
    assert rows["rescales"].median_s is rows["slows-the-clock"].median_s is None
    assert rows["replaces-the-timer"].median_s >= 0.01  # A sleep is never cut short.
    assert rows["stalls"].worst_s >= 0.1 > rows["stalls"].mean_s >= 0.1 / 8
    assert "stalls, pass: uneven" in printed


def test_before_and_after_stand_side_by_side_with_their_hashes(cli, kernel_file):
    paths = [Path(folder, "kernel.py").absolute() for folder in ("old", "new")]
    for path, body in zip(paths, ("pass", "adjoint = None"), strict=True):
        path.parent.mkdir()
        path.write_text(kernel_file("mine", body).read_text() + "\nimport six\nassert six.OURS")
        path.with_name("six.py").write_text(f"OURS = {body!r}")  # A package has this name too.
    status, printed = cli(
        "bench", "old/kernel.py", "new/kernel.py", "--shape=9x9", "--no-peers", *QUICK
    )
    rows = {(row.backend, row.op): row.status for row in read_bench(Path("run"))}
    assert status == 0, printed
    assert [rows["mine (old/kernel.py)", op] for op in ("forward", "adjoint")] == ["pass", "pass"]
    assert [rows["mine (new/kernel.py)", op] for op in ("forward", "adjoint")] == ["pass", "skip"]
    assert json.loads(Path("run/run.json").read_text())["files"] == {
        str(file): hashlib.sha256(file.read_bytes()).hexdigest()
        for path in paths
        for file in (path, path.with_name("six.py"))
    }


def test_a_blank_crop_is_never_timed(cli):
    np.save("frame.npy", np.pad(np.zeros((20, 20)), 2, constant_values=1))
    status, printed = cli(
        "bench", "numba-cpu", "--input=frame.npy", "--shape=8x8", "--angle", "-35deg"
    )
    assert (status, "is blank where" in printed) == (2, True)


@pytest.mark.parametrize("op", ["forward", "adjoint"])
@pytest.mark.parametrize("method", ["nearest", "bicubic", "fft"])
@pytest.mark.parametrize(
    ("layout", "sides"), [("shared", "expand"), ("per-image", ""), ("fan", "")]
)
def test_a_probe_is_a_row_of_the_matrix(tmp_path, op, method, layout, sides):
    workload = workloads.Workload(op, method, "float64", (3, 14, 19), 0.6, 1, None, layout, sides)
    answer = Answer(workload, tmp_path)
    read = answer.load("x").ravel()[answer.probes.inputs][..., None]
    seen = answer.load("expected")[tuple(answer.probes.outputs)]
    assert answer.probes.error(read, seen) < 1e-12 < answer.probes.error(1.01 * read, seen)


@pytest.mark.parametrize("method", ["nearest", "spline3"])
@pytest.mark.parametrize("mode", ["edge", "wrap", "ndimage"])
def test_a_probe_knows_the_border(tmp_path, method, mode):
    workload = workloads.Workload("forward", method, "float64", (2, 5, 40), 0.6, 1, mode=mode)
    answer = Answer(workload, tmp_path)
    read = answer.load("x").ravel()[answer.probes.inputs][..., None]
    assert answer.probes.error(read, answer.load("expected")[tuple(answer.probes.outputs)]) < 1e-9


def test_a_run_with_no_choices_has_the_common_calls_at_four_angles():
    usual = plan(parser().parse_args(["bench", "torch"]))
    swept = Counter(replace(each, angle=0) for each in usual)
    assert {each.mode for each, count in swept.items() if count == 4} == {
        "constant",
        "edge",
        "reflect",
        "ndimage",
    }
    assert not any("torch" in each.left_out for each in usual)
    assert not any("scipy" in each.left_out for each in usual if each.mode == "ndimage")
    assert not any(each.left_out for each in plan(parser().parse_args(["bench", "--op=forward"])))


@pytest.mark.slow
def test_every_peer_does_the_same_job_in_every_layout(cli):
    layouts = [f"--layout={layout}" for layout in ("shared", "per-image", "fan")]
    ops = [f"--op={op}" for op in ("forward", "adjoint", "gradient")]
    status, printed = cli(
        "bench", "numba-cpu", "--shape", "2x40x57", "--dtype", "complex64", *layouts, *ops, *QUICK
    )
    rows = read_bench(Path("run"))
    assert status == 0, printed
    assert {row.backend for row in rows} >= {
        "opencv",
        "scipy",
        "grid_sample",
        "kornia",
        "scikit-image",
    }
    for row in rows:
        assert row.status in TIMED
        assert row.error < (0.02 if row.backend == "opencv" else 1e-4)
        assert row.ci_low_s <= row.median_s <= row.ci_high_s
        assert row.samples >= 6
        (copy,) = (r for r in rows if r.backend == "copy" and r.setting == row.setting)
        assert row.copy_share == pytest.approx(copy.median_s / row.median_s, rel=1e-3)
    assert json.loads(Path("run/run.json").read_text())["packages"]["numba"]
    assert "<img" in Path("run/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "peers"),
    [
        ("--dtype=uint8 --storage=interleaved --op=forward", {"opencv", "scipy"}),
        ("--dtype=uint8 --storage=interleaved --mode=ndimage --output-shape=expand", {"scipy"}),
        ("--dtype=float32 --mode=reflect --mode=wrap", {"opencv", "scipy"}),
        ("--dtype=float32 --method=fft --op=forward", {"bare-ffts"}),
        ("--dtype=float32 --storage=rows --storage=fortran", set()),
        ("--dtype=float32 --method=spline3 --output-shape=expand", {"scipy"}),
        ("--dtype=float32 --dtype=complex64 --op=project --op=project_adjoint", {"radon"}),
    ],
)
def test_colours_volumes_splines_and_sinograms(cli, options, peers):
    assert (
        cli(
            "bench", "numba-cpu", "--shape=3x60x70", "--budget=0.01", "--out=run", *options.split()
        )[0]
        == 0
    )
    rows = read_bench(Path("run"))
    assert {row.status for row in rows if row.backend == "numba-cpu"} == {"pass"}
    assert {row.status for row in rows} <= {*TIMED, "skip"}
    assert {row.backend for row in rows if row.median_s} - {"numba-cpu", "copy", "astra"} == peers


@pytest.mark.parametrize("sides", [(24, 24), (25, 25), (24, 31)])
def test_radon_is_read_about_our_centre(sides):
    rows, columns = np.indices(sides)
    blob = np.exp(-((rows - 9) ** 2 + (columns - 14) ** 2) / 18)
    workload = workloads.Workload(
        "project", "bilinear", "float64", (8, *sides), 0.6, 1, layout="fan"
    )
    runner = PEERS["radon"].prepare(blob[None], workload)
    theirs = runner.read(runner.call())[0][:, 0, :, 0]
    assert abs(theirs - rotadj.project(blob, workload.angles)).max() < 0.15  # The peak is 7.5.


def test_the_derived_columns(cli, kernel_file):
    body = """
        accepts = ("shift",)
        def forward(self, x, out, geometry, shift=None):
            np.ones(2**23)
            rotadj.extend.get_backend("numba-cpu").forward(x, out, geometry, shift=shift)
    """
    options = "--shape=40x50", "--op=forward", "--output-shape=expand", *QUICK
    assert cli("bench", "numba-cpu", kernel_file("hungry", body), *options)[0] == 0
    rows = {row.backend: row for row in read_bench(Path("run"))}
    assert {name: row.output_shape for name, row in rows.items()} == dict.fromkeys(
        ("numba-cpu", "hungry", "opencv", "scipy"), "61x64"
    )
    for row in rows.values():
        assert row.pixels_per_s == pytest.approx(2000 / row.median_s, rel=1e-3)
        assert row.speedup == pytest.approx(rows["opencv"].median_s / row.median_s, rel=1e-3)
    assert rows["hungry"].peak_extra_bytes == pytest.approx(2**26, rel=0.1)
    assert rows["numba-cpu"].peak_extra_bytes < 2**22


@pytest.mark.slow
def test_pytest_benchmark_records_the_same_samples(tmp_path):
    options = f"numba-cpu --shape 20x20 --op adjoint --dtype float32 --no-peers --out {tmp_path}"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "tests/benchmarks/test_bench.py",
        f"--bench={options}",
    ]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST")}
    subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, check=True, capture_output=True
    )
    recorded = json.loads((tmp_path / "pytest-benchmark.json").read_text())["benchmarks"]
    medians = {entry["extra_info"]["backend"]: entry["stats"]["median"] for entry in recorded}
    assert medians == pytest.approx(
        {row.backend: row.median_s for row in read_bench(tmp_path)}, rel=1e-4
    )


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_rows(tmp_path):
    command = [
        sys.executable,
        "-m",
        "rotadj_harness",
        "bench",
        "numba-cpu",
        "--sweep=size",
        "--no-peers",
        *QUICK,
    ]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stdout if line.startswith("[2/"))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert read_bench(tmp_path / "run")[0].shape == "16x16"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shape", "100000x100000x100"], "MiB of memory"),
        (["--shape", "512"], "not a shape"),
        (["--input", "absent.png"], "cannot read absent.png"),
        (["--mode", "edge", "--op", "adjoint"], "only with --op forward"),
        (["--angle", "nan"], "not an angle"),
        (["no-such-backend", "--shape", "8x8"], "no backend is called"),
    ],
)
def test_a_wrong_call_is_exit_2(cli, arguments, words):
    status, printed = cli("bench", *arguments)
    assert (status, words in printed) == (2, True)


def test_input_files(tmp_path):
    grey = np.arange(1, 21, dtype=np.uint8).reshape(4, 5)
    np.save(tmp_path / "a.npy", grey)
    Image.fromarray(np.dstack([grey] * 3)).save(tmp_path / "colour.png")
    Image.fromarray(grey.astype(np.uint16) * 3000).save(tmp_path / "deep.png")
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([grey] * 2), photometric="minisblack")
    tifffile.imwrite(tmp_path / "colour.tiff", np.dstack([grey] * 3))
    tifffile.imwrite(tmp_path / "doubles.tif", grey / 7)
    tifffile.imwrite(
        tmp_path / "planar.tif", np.stack([grey] * 3), photometric="rgb", planarconfig="separate"
    )
    Image.fromarray(grey).save(tmp_path / "lzw.tif", compression="tiff_lzw")
    palette = Image.fromarray(255 - grey).convert("P")
    palette.putpalette(np.arange(256, dtype=np.uint8)[::-1].repeat(3).tobytes())
    palette.save(tmp_path / "palette.tif")
    for path in tmp_path.iterdir():
        assert len(load_image(path)) == 1 + (path.name == "stack.tif")
        np.testing.assert_allclose(load_image(path)[-1], grey / 20, atol=1e-6)


def test_lossy_and_turned_pictures(tmp_path):
    ramp = np.add.outer(np.arange(16), 8 * np.arange(24)).astype(np.uint8)
    exif = Image.Exif()
    exif[274] = 6  # The camera was held on its side.
    Image.fromarray(np.rot90(ramp)).save(tmp_path / "turned.jpg", exif=exif, quality=100)
    Image.fromarray(ramp).save(tmp_path / "lossy.tif", compression="jpeg", quality=100)
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(load_image(path)[0], ramp / ramp.max(), atol=0.02)


def test_the_interval_holds_the_median_95_times_in_100():
    random = np.random.default_rng(0)
    for count in (6, 10, 40):
        estimates = [sampler.estimate(random.lognormal(size=count)) for _ in range(2000)]
        assert 0.945 < np.mean([each.low <= 1 <= each.high for each in estimates]) < 0.99


def test_rounds_interleave_and_stop(monkeypatch):
    order, now = [], iter(range(10**6))

    def contender(name, times):
        times = iter(times)
        return lambda: (
            order.append(name) or ((seconds := next(times, None)) and Timing(seconds, seconds))
        )

    steady = {
        "a": contender("a", [1e-3] * 99),
        "b": contender("b", [2e-3] * 99),
        "c": contender("c", [1e-3]),
    }
    assert [len(each) for each in sampler.interleave(steady, budget=9).values()] == [6, 6, 1]
    assert "".join(order[:6]) == "abcbca"
    noisy = {"a": contender("a", [1e-3, 2e-3] * 99), "slow": contender("slow", [5.0] * 99)}
    monkeypatch.setattr(sampler, "monotonic", lambda: next(now))
    assert [len(each) for each in sampler.interleave(noisy, 9).values()] == [14, 6]
