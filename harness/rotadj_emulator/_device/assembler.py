"""NVIDIA's assembler, where it is installed. It checks modules and counts registers."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rotadj_emulator._cache import cached, stamps
from rotadj_emulator._ptx.body import Line

_in_wheels = ["nvidia/cu13/bin", "nvidia/cuda_nvcc/bin"]
_NOT_THE_CODES = re.compile(r"Unsupported \.version|is not defined for option|Unresolved extern")
"""The messages that are no fault of the code: the assembler is older than the PTX, or must link."""


class Assembly(NamedTuple):
    """What the assembler says of a kernel."""

    registers: int
    spilled_bytes: int


@cache
def path() -> str | None:
    folders = [os.path.join(home, part) for part in _in_wheels for home in sys.path]
    folders += [os.path.join(home, "bin") for home in [os.environ.get("CUDA_HOME")] if home]
    return shutil.which("ptxas", path=os.pathsep.join([*folders, *os.get_exec_path()]))


def also_look_in(folder: str) -> None:
    """Add a folder, relative to `sys.path`, in which a library ships an assembler of its own."""
    _in_wheels.insert(1, folder)
    path.cache_clear()


def complaint(ptx: str) -> tuple[str, Line | None] | None:
    """The first error in a module, with its line in the source. No code is generated."""
    for unit in re.split(r"(?m)^(?=\.version\s)", ptx)[1:]:
        said = _run(unit, "--compile-only", f"-arch=compute_{_target(unit)}")
        found = re.search(r"line (\d+); (?:error|fatal) *: *(.*)", said)
        if found and not _NOT_THE_CODES.search(said):
            return found[2], _source_of(unit, int(found[1]))
    return None


def assemble(ptx: str, entry: str | None = None, architecture: int = 0) -> Assembly | None:
    """The registers and spills of a kernel, or a module's worst. None if it cannot be assembled."""
    is_own = not architecture or _target(ptx).startswith(str(architecture))
    options = f"-arch=sm_{_target(ptx) if is_own else architecture}", "-v"
    said = _run(ptx, *options, *(["-e", entry] if entry else ()))
    registers = list(map(int, re.findall(r"(\d+) registers", said)))
    spills = sum(map(int, re.findall(r"(\d+) bytes spill", said)))
    return Assembly(max(registers), spills) if registers else None


def _target(ptx: str) -> str:
    found = re.search(r"\.target\s+sm_(\w+)", ptx)
    return found[1] if found else ""


def _source_of(ptx: str, number: int) -> Line | None:
    """The source line of a line of PTX. Inline assembly stands under the last `.loc` before it."""
    before = "\n".join(ptx.split("\n")[:number])
    places = re.findall(r"\.loc\s+(\d+)\s+(\d+)", before)
    file = places and re.search(rf'\.file\s+{places[-1][0]}\s+"([^"]*)"', ptx)
    return Line(file[1], int(places[-1][1])) if file else None


def _run(ptx: str, *options: str) -> str:
    """Run the assembler, through the cache, and return its messages. Without one there are none."""
    if not (program := path()):
        return ""

    def run() -> str:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "module.ptx").write_text(ptx, "ascii", "replace")
            command = [program, *options, "module.ptx"]
            return subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr

    return cached(f"{stamps([Path(program)])} {options} {ptx!a}", run)
