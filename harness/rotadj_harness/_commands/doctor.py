"""`rotadj doctor`: what is installed, what can run, and whether the GPU toolchain is sound."""

import argparse
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numba
import numpy as np

from rotadj.extend import import_numba_cuda
from rotadj_harness._core.forking import Preparation
from rotadj_harness._core.terminal import exit_status, install_hint, one_line, table
from rotadj_harness._core.workers import Link, Worker, WorkerError
from rotadj_harness._results import machine
from rotadj_harness._results.rows import EMULATED
from rotadj_harness._targets.finding import Finder

TIMEOUT = 120.0
ARCHITECTURE = 75
CUDA_PROBE = """__global__ void add(double2* cell, double2 value) {
    atomicAdd(&cell->x, value.x);
    atomicAdd(&cell->y, value.y);
}"""
cuda: Any = None  # `numba.cuda`, once it is needed.


def doctor(options: argparse.Namespace) -> int:
    facts = machine.describe()
    packages = facts.pop("packages")
    rows = [(key, value or "none") for key, value in facts.items() if key != "started"]
    rows += [(name, version or "not installed") for name, version in packages.items()]
    rows.append(("g++, for CUDA C++ and emulated torch", shutil.which("g++") or "not installed"))
    print(table(("fact", "value"), rows), end="\n\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        states = {EMULATED: "has no GPU here; `rotadj check` runs it emulated, on the virtual GPU"}
        targets = Finder(folder, TIMEOUT).find().targets
        rows = [(t.name, t.reason or states.get(t.device, f"runs on {t.device}")) for t in targets]
        print(table(("backend", "state"), rows), end="\n\n")
        probes = [(package, _probe(package, folder)) for package in ("numba_cuda", "cupy")]
    print(table(("toolchain", "complex atomic add"), probes))
    return exit_status(any(verdict.startswith("BROKEN") for _, verdict in probes), False)


def add_to_parts(cell: np.ndarray, value: complex) -> None:
    """A Numba CUDA kernel that adds a complex number atomically, to probe the toolchain."""
    cuda.atomic.add(cell.real, 0, value.real)
    cuda.atomic.add(cell.imag, 0, value.imag)


def numba_verdict(kernel: Callable[..., None] = add_to_parts) -> str:
    """Say whether numba-cuda compiles a complex atomic add to native atomics."""
    global cuda
    cuda = import_numba_cuda()
    arguments = np.zeros(1, np.complex128), 1j
    hint = "atomic adds on .real and .imag, as in numba issue 8309; try another numba-cuda"
    return _verdict(lambda: compile_with_numba(kernel, arguments, ARCHITECTURE), hint)


def _verdict(compile_kernel: Callable[[], str], hint: str) -> str:
    try:
        atomics = atomics_in(compile_kernel())
    except Exception as error:
        return f"BROKEN: it cannot compile {hint} ({one_line(error)})"
    if atomics != {"add.f64"}:
        return f"BROKEN: it emits no native {hint}"
    return f"compiles to native atomics for sm_{ARCHITECTURE}"


def _probe(package: str, folder: Path) -> str:
    if not find_spec(package):
        return f"not installed; {install_hint('cuda13')}"
    with Worker(folder / "logs" / "probe.log", TIMEOUT, Preparation()) as worker:
        try:
            return worker.call(_compile, package)
        except WorkerError as error:
            return f"BROKEN: {error}"


def _compile(link: Link, package: str) -> str:
    with link.watch():
        if package == "numba_cuda":
            return numba_verdict()
        hint = "atomic adds with NVRTC"
        return _verdict(lambda: compile_with_nvrtc(CUDA_PROBE, "add", ARCHITECTURE), hint)


def compile_with_nvrtc(source: str, name: str, architecture: int, flags: Sequence[str] = ()) -> str:
    """Compile a kernel to PTX for an architecture, with no GPU and no driver."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.addNameExpression(program, name)
        # CuPy adds -ftz=true to every compile.
        nvrtc.compileProgram(program, [*flags, "-ftz=true", f"-arch=compute_{architecture}"])
        return nvrtc.getPTX(program).decode().rstrip("\0")
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)


def compile_with_numba(kernel: Any, arguments: Sequence, architecture: int, **options: Any) -> str:
    capability, signature = divmod(architecture, 10), tuple(map(numba.typeof, arguments))
    cuda, device = import_numba_cuda(), SimpleNamespace(compute_capability=capability)
    # numba-cuda 0.30 asks the driver for the device whenever it compiles a device function.
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device):
        return cuda.compile_ptx(kernel, signature, cc=capability, **options)[0]


def atomics_in(ptx: str) -> set[str]:
    """The atomic operations in PTX, such as "add.f32". A "cas" is a loop, not a native one."""
    atomic = r"\b(?:atom|red)\.(?:\w+\.)*?((?:add|cas|exch)\.(?:\w+\.)?[bfsu]\d+)"
    return set(re.findall(atomic, ptx))
