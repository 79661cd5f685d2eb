"""What can be shown of the GPU kernels without a GPU. test_laws.py runs them emulated."""

import re

import numpy as np
import pytest
from rotadj_harness._gpu import compilation
from rotadj_harness._gpu.emulation import GPU_BACKENDS, emulate, relaunched
from rotadj_harness._gpu.host_build import HostError, HostProgram

from rotadj import Geometry, _registry, rotate, rotate_adjoint
from rotadj._backends.cuda import launch, with_cupy
from rotadj._backends.cuda.launch import Kernel, all_kernels
from rotadj_harness._laws.subject import Subject
from rotadj_harness._laws.trial import LAWS, try_law


@pytest.mark.parametrize(
    "kernel", list(all_kernels()), ids=lambda kernel: "-".join(filter(None, kernel))
)
@pytest.mark.parametrize("compile_ptx", [compilation.cupy_ptx, compilation.numba_ptx])
def test_every_kernel_compiles(compile_ptx, kernel):
    atomic = kernel.name in ("scatter", "add_at")
    for architecture in compilation.ARCHITECTURES:
        ptx = compile_ptx(kernel, architecture)
        assert f".target sm_{architecture}" in ptx
        assert compilation.assemble(ptx, architecture).spilled_bytes == 0
        assert compilation.atomics_in(ptx) == ({f"add.f{kernel.real[-2:]}"} if atomic else set())
        decides = kernel.method == "nearest" or (
            kernel.method == "bilinear" and "tangent" in kernel.op
        )
        if kernel.dtype and kernel.real == "float32" and not decides:
            assert not re.search(r"\b(add|sub|mul|fma|div)(\.\w+)*\.f64", ptx)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize("name", ["cupy", "cupy-atomic"])
def test_the_host_build_is_clean_under_sanitizers(sanitizer, name):
    subject = Subject(
        relaunched(name, HostProgram(with_cupy.source(), sanitizer).launch), emulated=True
    )
    for law in (LAWS["memory"], LAWS["atomics"]):
        for method, dtype in law.variants(subject.backend):
            outcome = try_law(subject, law, method, dtype, seed=1)
            assert outcome.problem is None, outcome.problem.__cause__


@pytest.mark.parametrize(
    ("sanitizer", "right", "wrong", "report"),
    [
        (
            "address",
            "unsigned(i) < unsigned(height)",
            "unsigned(i) <= unsigned(height)",
            "heap-buffer-overflow",
        ),
        (
            "thread",
            "atomicAdd(&lane[k], weight * other.lane[k])",
            "lane[k] += weight * other.lane[k]",
            "data race",
        ),
    ],
)
def test_a_planted_fault_trips_its_sanitizer(noise, sanitizer, right, wrong, report):
    assert right in with_cupy.source()
    kernels = [Kernel("prepare"), Kernel("scatter", "complex64", "adjoint", "bilinear")]
    program = HostProgram(with_cupy.source().replace(right, wrong), sanitizer, kernels)
    y, geometry = (
        noise(1, 43, 40, dtype="complex64"),
        Geometry("bilinear", np.ones(1), np.full((1, 2), 20.0)),
    )
    with pytest.raises(HostError, match=report):
        relaunched("cupy-atomic", program.launch).adjoint(y, y.copy(), geometry)


@pytest.mark.parametrize("name", GPU_BACKENDS)
@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_a_geometry_that_is_not_finite_gives_nan(noise, name, method):
    x, backend = noise(3, 3, 4, dtype="float32"), emulate(name)
    geometry = Geometry(
        method, np.array([np.nan, 0.3, 0.3]), np.array([[1, 1], [np.inf, 1], [1, 1]])
    )
    for function in (backend.forward, backend.adjoint):
        out = np.zeros_like(x)
        function(x, out, geometry)
        assert np.isnan(out[:2]).all()
        assert np.isfinite(out[2]).all()


@pytest.mark.parametrize("name", GPU_BACKENDS)
@pytest.mark.parametrize("shared", [True, False])
def test_a_batch_longer_than_the_grid(noise, monkeypatch, name, shared):
    monkeypatch.setattr(launch, "LONGEST_GRID_Y", 2)
    x, angle = noise(19, 2, 3), 0.4 if shared else noise(19)
    with _registry.standing_in(emulate(name)) as emulated:
        for function in (rotate, rotate_adjoint):
            np.testing.assert_allclose(
                function(x, angle, backend=emulated), function(x, angle), atol=1e-13
            )


@pytest.mark.parametrize("name", ["cupy", "cupy-atomic"])
@pytest.mark.parametrize(
    ("shape", "angle", "center"),
    [
        ((65_600, 1, 2), [0.3] * 65_600, "middle"),
        ((70_000, 3), 2e-5, "middle"),
        ((300, 2), np.pi, (290.0, 0.5)),
        ((200, 310), -2.0, (80.3, 170.9)),
    ],
)
def test_fixed_point_keeps_its_accuracy_at_length(noise, name, shape, angle, center):
    x = np.sign(noise(*shape, dtype="float32"))
    with _registry.standing_in(emulate(name)) as emulated:
        for function in (rotate, rotate_adjoint):
            got, right = (
                function(x, angle, center=center, backend=emulated),
                function(x.astype(float), angle, center=center),
            )
            assert abs(got - right).max() <= 2e-6


def test_emulation_is_never_chosen_or_timed(cli):
    if _registry.why_unavailable("cupy") is None:
        pytest.skip("this machine has a GPU, so nothing needs emulating")
    with pytest.raises(RuntimeError, match="cannot run here"):
        rotate(np.ones((2, 2)), 1.0, backend="cupy")
    assert cli("bench", "cupy", "--shape", "8x8")[0] == 2
    assert cli("check", "cupy", "--no-emulation")[0] == 2
