"""Compiling a GPU kernel to PTX for a given architecture, with no GPU and no driver."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numba

from rotadj.extend import import_numba_cuda


def compile_with_nvrtc(
    source: str, expression: str, architecture: int, options: Sequence[str] = ()
) -> str:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.addNameExpression(program, expression)
        # CuPy adds -ftz=true to every compile.
        nvrtc.compileProgram(program, [*options, "-ftz=true", f"-arch=compute_{architecture}"])
        return nvrtc.getPTX(program).decode().rstrip("\0")
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)


def compile_with_numba(
    function: Callable[..., None], arguments: Sequence[object], architecture: int, **options: object
) -> str:
    capability, signature = divmod(architecture, 10), tuple(map(numba.typeof, arguments))
    cuda, device = import_numba_cuda(), SimpleNamespace(compute_capability=capability)
    # numba-cuda 0.30 asks the driver for the device whenever it compiles a device function.
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: device):
        return cuda.compile_ptx(function, signature, cc=capability, **options)[0]


class Assembly(NamedTuple):
    registers: int
    spilled_bytes: int


def assemble(ptx: str, entry: str | None = None) -> Assembly | None:
    """A kernel's registers and spills, from ptxas. None if that is not installed, or refuses."""
    if not (ptxas := _find_ptxas()):
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx, "ascii", "replace")
        target = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0]
        command = [ptxas, "-v", f"-arch={target}", *(["-e", entry] if entry else ()), "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, text=True, capture_output=True).stderr
    registers, spills = (
        list(map(int, re.findall(rf"(\d+) {words}", report)))
        for words in ("registers", "bytes spill")
    )
    return Assembly(max(registers), sum(spills)) if registers else None


def _find_ptxas() -> str | None:
    if find_spec("cuda") and find_spec("cuda.pathfinder"):
        from cuda.pathfinder import find_nvidia_binary_utility

        if path := find_nvidia_binary_utility("ptxas"):
            return path
    triton = find_spec("triton")
    folders = (
        [str(Path(triton.origin).parent / "backends/nvidia/bin")]
        if triton and triton.origin
        else []
    )
    return shutil.which("ptxas", path=os.pathsep.join([*folders, *os.get_exec_path()]))


def atomics_in(ptx: str) -> set[str]:
    """The atomic operations in PTX, such as "add.f32". A "cas" is a loop, not a native one."""
    return set(
        re.findall(r"\b(?:atom|red)\.(?:\w+\.)*?((?:add|cas|exch)\.(?:\w+\.)?[bfsu]\d+)", ptx)
    )
