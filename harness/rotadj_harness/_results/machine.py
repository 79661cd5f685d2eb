"""The facts about a machine that a timing depends on."""

import contextlib
import ctypes
import json
import platform
import re
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import rotadj
from rotadj_harness._results.writing import write_atomically

PACKAGES = ["rotadj", "numpy", "scipy", "numba", "llvmlite", "torch", "numba-cuda", "cupy"]
PACKAGES += ["triton", "opencv-python", "scikit-image", "kornia", "hypothesis", "pandas", "dask"]
PACKAGES += ["jax", "nvidia-cuda-nvcc"]
ALIASES = {"cupy": ("-cuda12x", "-cuda13x"), "opencv-python": ("-headless",)}


def describe(card: str | None = None) -> dict[str, Any]:
    """The facts about this machine and its packages that run.json records."""
    query = "--query-gpu=driver_version", "--format=csv,noheader"
    gpu, driver = gpu_name(), _output("nvidia-smi", *query).partition("\n")[0]
    cpu, cores = _cpu(), rotadj.get_num_threads()
    name = re.sub(r"[^a-z0-9]+", "-", f"{cpu} {cores} cores {gpu}".lower()).strip("-")
    facts: dict[str, Any] = {"machine": name, "cpu": cpu, "cores": cores}
    facts["memory_gib"] = round(psutil.virtual_memory().total / 2**30)
    facts |= {"gpu": gpu, "driver": driver} | ({"virtual_card": card} if card else {})
    facts["system"] = f"{platform.system()} {platform.machine()}"
    facts |= {"python": platform.python_version(), "commit": _commit()}
    facts["packages"] = {name: _version(name) for name in PACKAGES}
    return facts | {"started": time.strftime("%Y-%m-%dT%H:%M:%S%z")}


def record_run(folder: Path, facts: dict[str, object], hashes: dict[str, str]) -> None:
    """Write run.json. A check and a benchmark may share a folder, and both keep their files."""
    path, files = folder / "run.json", {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        files = dict(json.loads(path.read_bytes())["files"])
    write_atomically(path, json.dumps(facts | {"files": files | hashes}, indent=2) + "\n")


def _cpu() -> str:
    """The CPU's name, with LLVM's name for its design: a virtual machine may give only the make."""
    from llvmlite.binding import get_host_cpu_name

    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = re.sub(r"\((R|TM)\)", "", found[1]) if found else name
    return f"{name} ({get_host_cpu_name()})"


def gpu_name() -> str:
    """The name of CUDA's first device. nvidia-smi has another order, and lists hidden ones too."""
    name, device = ctypes.create_string_buffer(256), ctypes.c_int()
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)):
            driver.cuDeviceGetName(name, len(name), device)
    return name.value.decode()


def _commit() -> str:
    """The commit of the checkout that rotadj runs from, if any. A + marks changes to its code."""
    git = "git", "-C", str(Path(rotadj.__file__).parent)
    if not _output(*git, "ls-files", "__init__.py"):
        return ""
    changed = _output(*git, "status", "--porcelain", "--", ".", "../../harness")
    return _output(*git, "rev-parse", "--short", "HEAD") + "+" * bool(changed)


def _version(name: str) -> str:
    for suffix in ("", *ALIASES.get(name, ())):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name + suffix)
    return rotadj.__version__ if name == "rotadj" else ""


def _output(*command: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=20)
        return output.strip()
    return ""
