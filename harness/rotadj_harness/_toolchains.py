"""Compiling the GPU kernels for a given architecture, with no GPU and no driver."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from rotadj import Geometry, _registry
from rotadj._backends.cuda import with_cupy
from rotadj._backends.cuda.launch import Kernel
from rotadj._workarounds import import_numba_cuda
from rotadj_harness._workarounds import pretend_device

ARCHITECTURES = (75, 80, 90)


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int


def cupy_ptx(kernel: Kernel, architecture: int) -> str:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(with_cupy.source(), "kernels.cu", [], [])
    try:
        nvrtc.addNameExpression(program, with_cupy.expression(kernel))
        # CuPy adds -ftz=true to every compile.
        options = [*with_cupy.OPTIONS, "-ftz=true", f"-arch=compute_{architecture}"]
        nvrtc.compileProgram(program, options)
        return nvrtc.getPTX(program).decode().rstrip("\0")
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)


def numba_ptx(kernel: Kernel, architecture: int) -> str:
    from rotadj._backends.cuda.numba_kernels import function_of

    return compile_with_numba(function_of(kernel), _launched_arguments(kernel), architecture)


def compile_with_numba(
    function: Callable[..., None], arguments: Sequence[Any], architecture: int
) -> str:
    capability, signature = divmod(architecture, 10), tuple(map(numba.typeof, arguments))
    with pretend_device(capability):
        return import_numba_cuda().compile_ptx(function, signature, cc=capability)[0]


def assemble(ptx: str, architecture: int) -> Resources:
    """What `ptxas` makes of one kernel."""
    from cuda.pathfinder import find_nvidia_binary_utility

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.ptx")
        path.write_text(ptx)
        command = [find_nvidia_binary_utility("ptxas"), "-v", f"-arch=sm_{architecture}", path]
        report = subprocess.run(command, cwd=folder, text=True, capture_output=True)
    registers = re.search(r"Used (\d+) registers", report.stderr)
    if report.returncode or not registers:
        raise RuntimeError(f"ptxas failed: {report.stderr}")
    spills = re.findall(r"(\d+) bytes spill", report.stderr)
    return Resources(int(registers[1]), sum(map(int, spills)))


def atomics_in(ptx: str) -> set[str]:
    """The atomic operations, such as "add.f32". A "cas" is a loop standing in for a native one."""
    return set(
        re.findall(r"\b(?:atom|red)\.(?:\w+\.)*?((?:add|cas|exch)\.(?:\w+\.)?[bfsu]\d+)", ptx)
    )


def _launched_arguments(kernel: Kernel) -> Sequence[Any]:
    """What the shipped launch code passes to this kernel."""
    launches: dict[Kernel, Sequence[Any]] = {}

    def record(launched: Kernel, grid: Any, block: Any, *arguments: Any) -> None:
        launches[launched] = arguments

    backend: Any = _registry.build("numba-cuda" if kernel.name == "gather" else "numba-cuda-atomic")
    backend.launch = record
    image = np.zeros((1, 2, 2), kernel.dtype or "float32")
    if kernel.name == "add_at":
        backend.scatter_add(image.ravel(), np.arange(4), image.ravel())
    else:
        geometry = Geometry(kernel.method or "bilinear", np.zeros(1), np.zeros((1, 2)))
        direction = [np.zeros((1, 3))] if kernel.op.startswith("tangent") else []
        getattr(backend, kernel.op or "forward")(image, image.copy(), geometry, *direction)
    return launches[kernel]
