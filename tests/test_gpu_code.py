"""What the compilers make of the GPU kernels. test_laws.py runs them on the virtual GPU."""

import re

import numpy as np
import pytest

from rotadj import _registry, rotate
from rotadj._backends.cuda.launch import all_kernels
from rotadj_harness import _toolchains


@pytest.mark.parametrize(
    "kernel", list(all_kernels()), ids=lambda kernel: "-".join(filter(None, kernel))
)
@pytest.mark.parametrize("compile_ptx", [_toolchains.cupy_ptx, _toolchains.numba_ptx])
def test_every_kernel_compiles(compile_ptx, kernel):
    atomic = kernel.name in ("scatter", "add_at")
    for architecture in _toolchains.ARCHITECTURES:
        ptx = compile_ptx(kernel, architecture)
        assert f".target sm_{architecture}" in ptx
        assert _toolchains.assemble(ptx, architecture).spilled_bytes == 0
        assert _toolchains.atomics_in(ptx) == ({f"add.f{kernel.real[-2:]}"} if atomic else set())
        decides = kernel.method == "nearest" or (
            kernel.method == "bilinear" and "tangent" in kernel.op
        )
        if kernel.dtype and kernel.real == "float32" and not decides:
            assert not re.search(r"\b(add|sub|mul|fma|div)(\.\w+)*\.f64", ptx)


def test_emulation_is_never_chosen_or_timed(cli):
    if _registry.why_unavailable("cupy") is None:
        pytest.skip("this machine has a GPU, so nothing needs emulating")
    with pytest.raises(RuntimeError, match="cannot run here"):
        rotate(np.ones((2, 2)), 1.0, backend="cupy")
    assert cli("bench", "cupy", "--shape", "8x8")[0] == 2
    assert cli("check", "cupy", "--no-emulation")[0] == 2
