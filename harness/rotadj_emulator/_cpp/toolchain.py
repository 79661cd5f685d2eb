"""nvcc and the host's compiler: where they are, and their flags for the virtual GPU."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from rotadj_emulator._cache import stamps
from rotadj_emulator._cards import Card
from rotadj_emulator._errors import CompileError, NotEmulatedError

OLDEST_ARCHITECTURE = 75
"""The oldest architecture that CUDA 13 compiles for."""
SPARE_HEADERS = Path(__file__).with_name("include")
"""The folder of headers for the emulated parts of libraries whose own headers may be missing."""

_TARGET = re.compile(r"--?(?:arch|code|gencode|gpu-architecture|gpu-code|generate-code)(=.*)?")
_REPLACED = re.compile(
    # The flags that choose the form of the output, and those that take a value with them.
    r"-(?:G|-device-debug|-?shared|c|dlto|-?dlink|-device-link|-run|run)"
    r"|--?(?:o|output-file|cudart|cudadevrt|compress-mode)(=.*)?()"
)
MACHINE_CODE = r"cublas|cudnn|curand|cusparse|cusolver|cufft|nvrtc|nccl|npp"
_MISSING_HEADER = re.compile(rf"fatal error: ((?:{MACHINE_CODE})\w*\.h): No such file")
_UNDECLARED = re.compile(r"\W((?:cublas|cusparse|cusolver)\w+)\W (?:is undefined|was not declared)")


def find_nvcc() -> Path | None:
    """The nvcc of the extra `cuda13`, if installed. The runtime's stand-in fits no other."""
    places = (Path(folder, "nvidia/cu13/bin/nvcc").absolute() for folder in sys.path)
    return next(filter(os.path.isfile, places), None)


def nvcc() -> Path:
    if found := find_nvcc():
        return found
    remedy = "install the extra cuda13, or pip install 'cuda-toolkit[nvcc,cccl]==13.*'"
    raise NotEmulatedError(f"CUDA C++ without nvcc; {remedy}")


def cuda_include() -> Path:
    return nvcc().parents[1] / "include"


def host_compiler() -> str:
    if found := shutil.which("g++"):
        return found
    raise NotEmulatedError("CUDA C++ without a host compiler; install g++, as by `apt install g++`")


def identity() -> object:
    """What tells one installation of the compilers from another, without running them."""
    files = Path(host_compiler()).resolve(), nvcc(), cuda_include() / "cccl/cub/version.cuh"
    return stamps(files)


def for_card(flags: Sequence[str], card: Card) -> list[str]:
    """A user's flags for nvcc, with plain PTX in the place of the targets that they name.

    As on a GPU, the code is that of the newest target which the card can run. If there is none,
    it is the card's own.
    """
    kept, named, words = [], [], iter(flags)
    for flag in words:
        if flag in ("-dc", "--device-c"):
            kept.append("-rdc=true")
        elif found := _TARGET.fullmatch(flag):
            named += re.findall(r"(?:compute|sm)_(\d+)(a?)", found[1] or next(words, ""))
        elif not (found := _REPLACED.fullmatch(flag)):
            kept.append(flag)
        elif found[2] is not None and not found[1]:
            next(words, None)
    fitting = [(int(number), own) for number, own in named if int(number) <= card.architecture]
    number, own = max(fitting, default=(card.architecture, ""))
    target = f"compute_{max(number, OLDEST_ARCHITECTURE)}{own}"
    return [*kept, f"-gencode=arch={target},code={target}", "--no-compress", "-lineinfo"]


def make(command: Sequence[str], target: Path, say: Callable[[str], object] = len) -> None:
    """Run a compiler with this output, and give its messages to `say`."""
    say(run([*command, "-o", target]))


def run(command: Sequence[str | Path]) -> str:
    """Run a tool and return all that it said, which is raised instead if it fails."""
    result = subprocess.run(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, errors="replace")
    if not result.returncode:
        return result.stdout
    if header := _MISSING_HEADER.search(result.stdout):
        raise NotEmulatedError(f"code that includes {header[1]}, which is not installed")
    if (name := _UNDECLARED.search(result.stdout)) and not (cuda_include() / "cublas.h").exists():
        raise NotEmulatedError(f"{name[1]}; the only stand-ins are cuBLAS's gemm and gemv")
    raise CompileError(result.stdout.rstrip() or f"{command[0]} ended with {result.returncode}")
