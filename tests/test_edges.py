"""Awkward surroundings: small stacks, damaged caches, limits, signals, masks and units."""

import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import pytest
import torch

from rotadj import _threads, rotate, rotate_adjoint
from rotadj._backends.cpu import backend as cpu
from rotadj_harness._core import workers
from rotadj_harness._results.reading import read_bench
from rotadj_harness._results.text import summary

ROTADJ = sys.executable, "-m", "rotadj_harness"


def test_a_thread_with_a_small_stack(python):
    code = """
        import threading, numpy as np, rotadj
        x, found = np.ones((200, 200)), []
        functions = rotadj.rotate, rotadj.rotate_adjoint
        expected = [function(x, 0.6) for function in functions]
        threading.stack_size(128 * 1024)
        thread = threading.Thread(target=lambda: found.extend(f(x, 0.6) for f in functions))
        thread.start(), thread.join()
        print(np.array_equal(found, expected))
    """
    assert python(code) == "True\n"


def test_masks_and_units_are_never_lost_in_silence():
    class Frame:
        def __init__(self, **attributes):
            vars(self).update(attributes)

        def __array__(self, dtype=None, copy=None):
            return np.ones((5, 5))

    with pytest.raises(TypeError, match="mask would be lost"):
        rotate(Frame(mask=np.eye(5, dtype=bool)), 0.6)
    with pytest.warns(UserWarning, match="carries a unit"):
        rotate(Frame(mask=None, unit="adu"), 0.6)
    with pytest.raises(TypeError, match="angle carries a unit"):
        rotate(np.ones((5, 5)), Frame(data=Frame(units="degree")))


def test_a_quarter_turn_in_single_precision_is_exact():
    x = torch.arange(16.0).reshape(4, 4)
    assert torch.equal(rotate(x, torch.deg2rad(torch.tensor(90.0)), fill=np.nan), x.rot90())


def test_a_nan_that_the_loss_leaves_out_spoils_no_gradient(noise):
    x = torch.from_numpy(noise(9, 9))
    x[3, 4], angle = np.nan, torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
    kept = rotate(x, 0.4).isfinite()
    (gradient,) = torch.autograd.grad(rotate(x, angle)[kept].sum(), angle)
    slope = (rotate(x, 0.4 + 1e-7) - rotate(x, 0.4 - 1e-7))[kept].sum() / 2e-7
    assert gradient.item() == pytest.approx(slope.item(), rel=1e-5)


def test_a_long_sum_returns_to_python_between_its_parts(monkeypatch, noise):
    y, angles, parts = noise(12, 64, 64), np.arange(12.0), []
    expected, share_out = rotate_adjoint(y, angles, input_shape=(64, 64)), cpu._Launcher._planar
    monkeypatch.setattr(cpu, "LONGEST_CALL_PIXELS", 5 * 64 * 64)
    monkeypatch.setattr(cpu, "REARRANGED_PIXELS", 1)  # A small job is never cut.
    monkeypatch.setattr("rotadj._plan.plans._plans", {})
    monkeypatch.setattr(
        cpu._Launcher, "_planar", lambda *a: parts.append(len(a[1].source)) or share_out(*a)
    )
    assert np.array_equal(rotate_adjoint(y, angles, input_shape=(64, 64)), expected)
    assert parts == [5, 5, 2]


@pytest.mark.parametrize("variable", _threads.VARIABLES)
def test_a_variable_limits_the_threads(python, variable):
    code = (
        "import rotadj as r\nfor n in (None, 3): r.set_num_threads(n); print(r.get_num_threads())"
    )
    assert python(code, **{variable: "1"}).split() == ["1", "3"]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, [2]),
        ({"cpu.max": "max 100000"}, []),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, [1]),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_container_s_quota(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert list(_threads._quotas(tmp_path)) == cores


def test_with_numba_switched_off(python):
    code = "import math, rotadj; print(rotadj.rotate([[1.0, 2.0]], math.pi, backend='numba-cpu'))"
    assert python(code, NUMBA_DISABLE_JIT="1") == "[[2. 1.]]\n"


class Turn(torch.nn.Module):
    def forward(self, x, angle):
        return rotate(x, angle, shift=(0.5, 1.0)).square().sum()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_exported_program_has_the_gradient_and_a_trace_is_refused(noise):
    leaves = torch.tensor(noise(5, 6), requires_grad=True), torch.tensor(0.4, requires_grad=True)
    exported = torch.export.export(Turn(), leaves).module()
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*leaves), leaves) for f in (exported, Turn()))
    )
    with pytest.raises(NotImplementedError, match=r"use torch\.export"):
        torch.jit.trace(Turn(), leaves)


def test_atomics_obey_torch_s_demand_for_determinism(monkeypatch):
    x = torch.ones(4, 4, requires_grad=True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    rotate(x, 0.3).sum().backward()
    with pytest.raises(RuntimeError, match="no deterministic implementation"):
        rotate(x, 0.3, backend="numba-cpu-atomic").sum().backward()


def test_a_dask_angle_with_unknown_chunks():
    angles = da.arange(4.0)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        rotate(da.ones((3, 4, 4)), angles[angles > 0])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("while True: print('x' * 999)", "printed more than the limit of 32 MiB"),
        (
            "[np.ones(2**23) for _ in range(40) if not time.sleep(0.02)]",
            "more memory than the limit of 0.9 GiB",
        ),
        ("print('here', end=''); os.abort()", "SIGABRT"),
    ],
)
def test_a_runaway_kernel_gets_a_row(cli, kernel_file, monkeypatch, body, words):
    monkeypatch.setattr(workers, "free_memory", lambda: 2**30)
    path = kernel_file("wild", f"def forward(self, x, out, geometry):\n    {body}")
    status, printed = cli("check", path, "--fail-fast", "--out=run")
    log = "".join(path.read_text() for path in Path("run/logs").iterdir())
    assert (status, words in printed, len(log) <= 2**20) == (1, True, True), printed
    assert "abort" not in body or log.startswith("here")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills a child with its parent")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_worker_outlives_the_command(kernel_file, tmp_path, number, status):
    body = """
        def forward(self, x, out, geometry):
            open("pid", "w").write(str(os.getpid()))
            sum(range(10**15))  # It never lets go of the interpreter.
    """
    command = *ROTADJ, "check", kernel_file("endless", body), "--out=run"
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (
            (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()
        ):
            time.sleep(0.05)
        worker = psutil.Process(int((tmp_path / "pid").read_text()))
        process.send_signal(number)
        assert process.wait(30) == status
    _, alive = psutil.wait_procs([worker], 3)
    assert [each.status() for each in alive] in ([], [psutil.STATUS_ZOMBIE])
    assert number == signal.SIGKILL or not (tmp_path / "run" / "check.csv").exists()


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
def test_an_output_that_cannot_be_written(redirection):
    table = Path(__file__).with_name("data") / "version-1"
    command = "sh", "-c", f'"$@" {redirection}', "sh", *ROTADJ, "compare", table
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr


def test_the_answer_is_our_best_beside_the_best_peer_over_all_angles():
    first = read_bench(Path(__file__).with_name("data") / "version-1")[0]
    first = replace(first, op="forward", shape="30x40", threads=2, status="pass", input="camera")
    times = {"fast": (1, 4), "slow": (3, 3), "opencv": (8, 18), "scipy": (50, 1e3), "copy": (1, 1)}
    rows = [
        replace(first, backend=name, angle=angle, output_shape=sides, median_s=seconds)
        for name, pair in (times | {"lost an angle": (0.1, None)}).items()
        for angle, sides, seconds in zip((np.pi / 2, np.pi), ("40x30", "30x40"), pair, strict=True)
    ]
    rows += [replace(row, mode="edge") for row in rows[:2]]
    rows += [replace(row, threads=1) for row in rows[2:4]]
    (_, lines), notes = summary(rows)
    case = f"forward {first.method} {first.dtype} 30x40, expanded"
    assert lines == [
        [case, "fast", "2 s", "opencv", "12 s", "6.00x"],
        [f"{case}, edge", "fast", "2 s", "", "", ""],
        [f"{case}, 1 thread", "slow", "3 s", "", "", ""],
    ]
    assert notes[0] == "Unless a case says otherwise: 2 angles, 2 threads, camera."
    assert "geometric mean over 90 and 180 deg" in notes[1]
