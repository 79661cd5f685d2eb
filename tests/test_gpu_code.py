"""What the compilers make of the GPU kernels. test_laws.py runs them on the virtual GPU."""

import re
import subprocess

import numpy as np
import pytest

from rotadj import backends, rotate
from rotadj._backends.cuda import with_cupy
from rotadj._backends.cuda.launch import all_kernels
from rotadj._model.job import Job, Variant
from rotadj.extend import get_backend
from rotadj_harness._commands import toolchains


def cupy_ptx(kernel, architecture):
    program = with_cupy.source(), with_cupy.expression(kernel)
    return toolchains.compile_with_nvrtc(*program, architecture, with_cupy.OPTIONS)


def numba_ptx(kernel, architecture):
    """For the types that the shipped launch code passes."""
    from rotadj._backends.cuda.numba_kernels import function_of

    launches = {}
    backend = get_backend("numba-cuda" + "-atomic" * (kernel.name != "gather"), ready=False)
    backend.launch = lambda launched, _, __, *arguments: launches.update({launched: arguments})
    image = np.zeros((1, 2, 2), kernel.dtype or "float32")
    if kernel.name == "add_at":
        backend.scatter_add(image[0, 0], np.arange(2), image[0, 0])
    variant = Variant(kernel.operation, kernel.method or "bilinear", image.dtype.name)
    backend.interpolate(variant, Job(image, image.copy(), np.zeros((1, 5))))
    return toolchains.compile_with_numba(function_of(kernel), launches[kernel], architecture)


def spilled_bytes(ptx, architecture, folder):
    from cuda.pathfinder import find_nvidia_binary_utility

    (folder / "kernel.ptx").write_text(ptx)
    command = [find_nvidia_binary_utility("ptxas"), "-v", f"-arch=sm_{architecture}", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, text=True, capture_output=True, check=True).stderr
    spills = re.findall(r"(\d+) bytes spill", report)
    assert spills
    return sum(map(int, spills))


def architectures():
    """`make test` assembles the float32 bilinear kernels, for one architecture."""
    for kernel in all_kernels():
        is_usual = kernel.dtype in ("", "float32") and kernel.method in ("", "bilinear")
        for architecture in (75, 80, 90):
            marks = () if is_usual and architecture == 90 else pytest.mark.slow
            name = "-".join([*filter(None, kernel), str(architecture)])
            yield pytest.param(kernel, architecture, id=name, marks=marks)


@pytest.mark.parametrize(("kernel", "architecture"), list(architectures()))
@pytest.mark.parametrize("compile_ptx", [cupy_ptx, numba_ptx])
def test_every_kernel_compiles(tmp_path, compile_ptx, kernel, architecture):
    atomic = kernel.name in ("scatter", "add_at")
    ptx = compile_ptx(kernel, architecture)
    assert f".target sm_{architecture}" in ptx
    assert spilled_bytes(ptx, architecture, tmp_path) == 0
    assert toolchains.atomics_in(ptx) == ({f"add.f{kernel.real[-2:]}"} if atomic else set())
    has_kinks = kernel.method == "bilinear" and kernel.operation.is_derivative
    if kernel.dtype and kernel.real == "float32" and not (kernel.method == "nearest" or has_kinks):
        assert not re.search(r"\b(add|sub|mul|fma|div)(\.\w+)*\.f64", ptx)


def test_emulation_is_never_chosen_or_timed(cli):
    if backends()["cupy"].available:
        pytest.skip("this machine has a GPU, so nothing needs emulating")
    with pytest.raises(RuntimeError, match="cannot run here"):
        rotate(np.ones((2, 2)), 1.0, backend="cupy")
    assert cli("bench", "cupy", "--shape", "8x8")[0] == 2
    assert cli("check", "cupy", "--no-emulation")[0] == 2
