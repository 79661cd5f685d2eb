"""What the compilers make of the GPU kernels. test_laws.py runs them on the virtual GPU."""

from functools import cache
from unittest import mock

import numpy as np
import pytest

from rotadj import backends, rotate
from rotadj._backends.cuda import launch, with_cupy, with_numba
from rotadj._model.job import BarePose
from rotadj_emulator.profiling import assemble
from rotadj_harness._commands import doctor

KERNELS = list(dict.fromkeys([*with_cupy.Cupy().kernels(), *with_cupy.CupyAtomic().kernels()]))


def cupy_ptx(kernel, architecture):
    program = with_cupy.source(), with_cupy.expression(kernel)
    return doctor.compile_with_nvrtc(*program, architecture, with_cupy.OPTIONS)


def numba_ptx(kernel, architecture):
    (ptx,) = numba_library(kernel).get_asm_strs(cc=divmod(architecture, 10))
    return ptx


@cache
def numba_library(kernel):
    """The kernel as NVVM gets it. That takes most of the time, and serves every architecture."""
    from rotadj._backends.cuda.numba_kernels import function_of

    images, poses = launch.Images(*[1] * 5), launch.described(BarePose((0.0,) * 10, {}))
    call = launch.Call(images, images, 1, 1, 1, 0.0, 0.0, poses)
    arguments = [0] * 5 if kernel.name == "add_at" else [0, 0, call]
    options = {"launch_bounds": with_numba.launch_bounds(kernel)}
    # In numba-cuda 0.30, this makes `compile_ptx` return the library in place of its PTX.
    with mock.patch("numba.cuda.codegen.CUDACodeLibrary.get_asm_strs", lambda self, cc: [self]):
        return doctor.compile_with_numba(function_of(kernel), arguments, 75, **options)


def is_usual(kernel):
    return kernel.dtype == "float32" and kernel.method in ("", "bilinear")


def architectures():
    """The float32 bilinear kernels are assembled for three architectures, and others for one."""
    for kernel in KERNELS:
        is_widest = kernel.dtype == "complex128" and kernel.method in ("bicubic", "_basis5")
        if not (is_usual(kernel) or kernel.warps or is_widest):
            continue  # The laws compile those between the narrowest and the widest.
        for architecture in (75, 80, 90) if is_usual(kernel) else (90,):
            marks = (
                () if kernel.warps and is_usual(kernel) and architecture == 90 else pytest.mark.slow
            )
            name = "-".join(map(str, [*filter(None, kernel), architecture]))
            yield pytest.param(kernel, architecture, id=name, marks=marks)


@pytest.mark.parametrize(("kernel", "architecture"), list(architectures()))
@pytest.mark.parametrize("compile_ptx", [cupy_ptx, pytest.param(numba_ptx, marks=pytest.mark.slow)])
def test_a_kernel_assembles(compile_ptx, kernel, architecture):
    atomic = kernel.name in ("scatter", "add_at")
    ptx = compile_ptx(kernel, architecture)
    assert f".target sm_{architecture}" in ptx
    registers, spilled_bytes = assemble(ptx)
    assert spilled_bytes == 0
    assert registers <= 64 or not is_usual(kernel)
    assert doctor.atomics_in(ptx) == ({f"add.f{kernel.real[-2:]}"} if atomic else set())


def test_emulation_is_never_chosen_or_timed(cli):
    if backends()["cupy"].available:
        pytest.skip("this machine has a GPU, so nothing needs emulating")
    with pytest.raises(RuntimeError, match="cannot run here"):
        rotate(np.ones((2, 2)), 1.0, backend="cupy")
    assert cli("bench", "cupy", "--shape", "8x8")[0] == 2
    assert cli("check", "cupy", "--no-emulation")[0] == 2
