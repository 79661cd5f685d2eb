"""`make gpu`: the tuning sweep, the benchmark, the tests, the laws and the sanitizers on a GPU.

Every step has a log in one folder, and a step that fails stops no other. `--rehearsal` takes the
same steps on the virtual GPU, at small sizes.
"""

import argparse
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import compute_sanitizer as sanitizer
import rotadj
import rotadj_emulator
from rotadj.extend import DTYPES, KINDS, gpu_backends
from rotadj_harness._core.terminal import (
    FAILED,
    INTERRUPTED,
    OK,
    WRONG_CALL,
    UsageError,
    complain,
    exit_status,
)
from rotadj_harness._results.page import write_page
from rotadj_harness._results.reading import read_table
from rotadj_harness._results.rows import FAILURES, CheckRow, grouped
from rotadj_harness._results.writing import Table, run_folder
from rotadj_harness._rotation.cases import TAPPED
from rotadj_harness._targets.target import GPU_BACKENDS

GRACE_SECONDS = 5  # For a step that is stopped, to save its rows.
BENCH_SHARE = 0.5  # Of the time, the most that the benchmark may take.

SCRIPTS, TESTS = Path(__file__).parent, Path(__file__).parents[1] / "tests"
ROTADJ = ["-m", "rotadj_harness"]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]

NEEDS = {
    "tune": ["cupy", "pandas"],
    "agreement": ["cupy", "pandas"],
    "tests": ["pytest", "cupy"],
    "upstream": ["pytest", "torch"],
}
"""The libraries of the steps that are not a backend's own."""

Steps = dict[str, list[str]]
"""A command for each name."""


class Scale(NamedTuple):
    python: list[str]
    bench: list[str]
    check: list[str]
    checked: list[tuple[str, str, tuple[str, ...]]]
    """The backend, the dtype and the methods of each step that checks the laws."""
    minutes: float

    @property
    def is_rehearsal(self) -> bool:
        return "emulate" in self.python


REAL = Scale(
    [sys.executable],
    ["--shape=100x512x512", "--shape=4096x4096", "--budget=1"],
    [],
    # The slowest come first. The splines share their code, and `fft` is the same for each kind of
    # array, so those are not tried in every combination.
    [
        *product(
            ["numba-cuda", "cupy", "triton"], ["float32"], [("spline2", "spline4", "spline5")]
        ),
        *product(["numba-cuda", "triton", "torch", "cupy"], DTYPES, [TAPPED]),
        *product(["cupy", "torch"], ["float32", "complex128"], [("fft",)]),
        *product(["numba-cuda-atomic", "cupy-atomic"], DTYPES, [TAPPED]),
        *product([*GPU_BACKENDS, "torch"], ["float32"], [("spline3",)]),
        ("cupy", "complex128", ("spline3",)),
    ],
    8,
)
REHEARSAL = Scale(
    [sys.executable, *ROTADJ, "emulate"],
    ["--shape=3x24x40", "--budget=0.01"],
    ["--quick"],
    # The tests compare every method on every backend in complex64. So here each backend takes
    # one dtype, and `fft`, which all share and which is slow to emulate, runs once.
    [
        ("numba-cuda", "float32", TAPPED),
        ("cupy", "float32", (*TAPPED, "fft")),
        ("triton", "float32", ("bilinear",)),
        ("numba-cuda-atomic", "complex64", ("bilinear",)),
        ("cupy-atomic", "float32", ("nearest", "bicubic")),
        ("torch", "complex64", ("bilinear",)),
    ],
    30,
)


class Runner:
    """Runs steps, each in a process group of its own, so that no child outlives it."""

    def __init__(self, folder: Path) -> None:
        self.statuses: list[int] = []
        self.interrupted = threading.Event()
        self._folder, self._cores = folder, rotadj.get_num_threads()

    def run(self, steps: Steps, deadline: float) -> None:
        """Run the steps in their order, with a core for each."""
        with ThreadPoolExecutor(self._cores) as pool:
            self.statuses += pool.map(lambda name: self._step(name, steps[name], deadline), steps)

    def _step(self, name: str, command: list[str], deadline: float) -> int:
        started = time.monotonic()
        if self.interrupted.is_set() or started > deadline:
            print(f"{name}: not started", flush=True)
            return FAILED
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        while process.poll() is None and time.monotonic() < deadline:
            if self.interrupted.wait(0.05):
                break
        status = process.returncode
        _stop(process)
        ending = "stopped" if status is None else f"exit {status}"
        print(f"{name}: {ending} after {time.monotonic() - started:.0f} s", flush=True)
        return status if status in (OK, WRONG_CALL) else FAILED


def _stop(process: subprocess.Popen[bytes]) -> None:
    for request in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, request)
            process.wait(GRACE_SECONDS)


def tests(scale: Scale, backends: list[str], folder: Path) -> Steps:
    pytest, agreement = [*scale.python, *PYTEST], [sys.executable, str(SCRIPTS / "agreement.py")]
    agreement += ["--rehearsal"] * scale.is_rehearsal + ["--torch"] * ("torch" in backends)
    left_out = " and ".join(f"not {name}" for name in GPU_BACKENDS if name not in backends)
    return {
        "tests": [*pytest, str(TESTS / "test_on_a_gpu.py"), "-k", left_out],
        "upstream": [*pytest, str(TESTS / "test_upstream_failures.py"), "-k", "cuda or cupy"],
        "agreement": [*agreement, str(folder)],
        "doctor": [*scale.python, *ROTADJ, "doctor"],
    }


def checks(scale: Scale, backends: list[str], folder: Path) -> Steps:
    steps = {}
    for backend, dtype, names in scale.checked:
        if backend in backends:
            name, methods = f"check-{backend}-{dtype}-{names[0]}", [f"--method={m}" for m in names]
            options = "--no-emulation", f"--dtype={dtype}", f"--out={folder / name}", *scale.check
            steps[name] = [*scale.python, *ROTADJ, "check", backend, *methods, *options]
    return steps


def sanitizers(scale: Scale, backends: list[str]) -> Steps:
    """The backends' kernels under each of compute-sanitizer's tools.

    A rehearsal has the virtual GPU's own sanitizer for each tool, and one backend in each step.
    """
    steps = {}
    program, own = [*scale.python, str(SCRIPTS / "unpooled.py")], gpu_backends()
    siblings = list(grouped([name for name in backends if name in own], own.get).values())
    if scale.is_rehearsal:
        for tool, (name, *_) in zip(sanitizer.TOOLS, cycle(reversed(siblings)), strict=False):
            steps[f"{tool}-{name}"] = [*program, "--quick", name]
    elif reason := sanitizer.why_unavailable():
        print(f"compute-sanitizer: skipped, since {reason}")
    else:
        for tool, names in product(sanitizer.TOOLS, siblings):
            steps[f"{tool}-{names[0]}"] = [*sanitizer.command(tool), *program, *names]
    return steps


def usable_backends(scale: Scale) -> list[str]:
    """The backends that can run here. Those on torch's tensors need its build for CUDA."""
    names = [*GPU_BACKENDS, "torch"]
    if scale.is_rehearsal:
        if reason := rotadj_emulator.why_unavailable("cupy", "numba-cuda", "torch", "triton"):
            raise UsageError(reason)
        return names
    reasons = {name: info.reason for name, info in rotadj.backends().items() if name in names}
    if all(reasons[name] for name in GPU_BACKENDS):
        raise UsageError("; ".join(str(reasons[name]) for name in GPU_BACKENDS))
    reasons["torch"] = reasons["torch"] or KINDS["torch"].why_unavailable(("cuda",))
    for name in filter(reasons.get, names):
        print(f"{name}: skipped, since {reasons[name]}")
    return [name for name in names if not reasons[name]]


def importable(steps: Steps) -> Steps:
    """The steps whose libraries import here. A broken installation may raise anything."""
    usable = dict(steps)
    for name in steps.keys() & NEEDS.keys():
        try:
            for library in NEEDS[name]:
                importlib.import_module(library)
        except Exception as error:
            print(f"{name}: skipped, since {library} does not import: {error}")
            del usable[name]
    return usable


def gather(folder: Path, names: list[str], table: Table[CheckRow]) -> None:
    """Add each step's rows to the run's table, also if the step was stopped."""
    for name in names:
        if (folder / name / CheckRow.FILE).exists():
            try:
                rows = read_table(folder / name, CheckRow)
            except UsageError as error:
                complain(error)
            else:
                table.add(*(_filed_under(name, row) for row in rows))


def _filed_under(name: str, row: CheckRow) -> CheckRow:
    """A row whose failure says in which step's folder its files lie."""
    return replace(row, detail=f"{row.detail}, in {name}/") if row.status in FAILURES else row


def main(folder: Path, scale: Scale) -> int:
    backends, started = usable_backends(scale), time.monotonic()
    if any(folder.glob("*.csv")):
        raise UsageError(f"{folder} holds tables already; choose another folder")
    runner, seconds = Runner(run_folder(folder)), 60 * scale.minutes
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: runner.interrupted.set())
    options = "--device=cuda", *scale.bench, f"--out={folder}"
    steps = {"bench": [*scale.python, *ROTADJ, "bench", *backends, *options]}
    steps["tune"] = [*scale.python, str(SCRIPTS / "tune.py"), str(folder)]
    steps |= tests(scale, backends, folder)
    if not scale.is_rehearsal:
        steps = importable(steps)
        for name in filter(steps.get, ("tune", "bench")):  # What is timed must run alone.
            runner.run({name: steps.pop(name)}, started + BENCH_SHARE * seconds)
    # From here each core has a step, so a library's own threads would only wait for one.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    laws = checks(scale, backends, folder)
    # The sanitizers come last, since they are so slow that they could take all the time.
    runner.run(steps | laws | sanitizers(scale, backends), started + seconds)
    with Table[CheckRow](folder, CheckRow) as table:
        gather(folder, list(laws), table)
    if (folder / "bench.log").exists():
        print((folder / "bench.log").read_text())
    try:
        print(f"The report is {write_page(folder)}")
    except UsageError as error:  # No step finished a row.
        complain(error)
    if runner.interrupted.is_set():
        return INTERRUPTED
    return exit_status(FAILED in runner.statuses, WRONG_CALL in runner.statuses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rehearsal", action="store_true")
    parser.add_argument("--minutes", type=float, help="the time limit for all steps together")
    options = parser.parse_args()
    chosen = REHEARSAL if options.rehearsal else REAL
    try:
        sys.exit(main(options.folder, chosen._replace(minutes=options.minutes or chosen.minutes)))
    except UsageError as error:
        complain(error)
        sys.exit(WRONG_CALL)
