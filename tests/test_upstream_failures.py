"""Five public failures of other projects. Each must work here, and its broken twin be caught."""

import numpy as np
import pytest
import torch

from rotadj import rotate, rotate_adjoint
from rotadj_harness import check_gradient, check_operator
from rotadj_harness._commands import doctor
from rotadj_harness._commands.check.in_pytest import verdict_of
from rotadj_harness._core.comparisons import Violation, require_all
from rotadj_harness._core.trial import Step
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.planted.plain import Plain
from rotadj_harness._rotation.trial import RotationTrial
from rotadj_harness._targets.target import locate

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU"),
    ),
]
everywhere = pytest.mark.parametrize("device", DEVICES)
both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def by_autograd(function):
    return lambda x: torch.autograd.grad(function(x.requires_grad_()), x)[0]


@everywhere
def test_diffimagerotation_complex_gradient(noise, backend, device):
    side, angle = 32 if device == "cpu" else 4, np.radians(0.1)
    x = torch.from_numpy(noise(side, side, dtype="complex64")).to(device)

    def loss(x):
        return rotate(x, angle, backend=backend).abs().sum()

    def real_lane_only(x):
        return rotate_adjoint(rotate(x, angle).sgn().real, angle).to(x.dtype)

    check_gradient(loss, by_autograd(loss), x).raise_if_failed()
    assert not check_gradient(loss, real_lane_only, x).ok
    assert not check_gradient(loss, lambda x: by_autograd(loss)(x).conj(), x).ok


@pytest.mark.parametrize(
    "name",
    [
        "numba-cpu-atomic",
        pytest.param("numba-cuda-atomic", marks=pytest.mark.slow),
        pytest.param("cupy-atomic", marks=pytest.mark.slow),
    ],
)
def test_numba_8309_complex_atomics(name):
    class RealLaneOnly(Plain):
        def scatter_add(self, out, index, values):
            np.add.at(out.real, index, values.real)

    case = Case((1, 1, 256 * 64), ((0.0, 0.0, 0.0),), dtype="complex128")
    (target,) = locate(name)
    assert verdict_of(target, Step("atomics", "", "complex128"), seed=0) == ("pass", "")
    with pytest.raises(Violation, match="16384 additions"):
        require_all(RotationTrial(RealLaneOnly()).claims("atomics", case))


def test_numba_8309_a_broken_toolchain_is_named():
    def cannot_compile(cell, value):
        cell.real.add(value)

    assert doctor.numba_verdict().startswith("compiles to native atomics")
    assert "BROKEN" in doctor.numba_verdict(cannot_compile)
    assert "8309" in doctor.numba_verdict(cannot_compile)


@everywhere
def test_enzyme_differentiating_past_an_fft(noise, device):
    x = torch.from_numpy(noise(12, 10) if device == "cpu" else noise(2, 4)).to(device)

    def loss(x):
        return torch.fft.rfft2(rotate(x, 0.4, method="fft")).abs().square().sum()

    def through_irfft(x):
        spectrum = torch.fft.rfft2(rotate(x, 0.4, method="fft"))
        return rotate_adjoint(
            torch.fft.irfft2(2 * spectrum, x.shape, norm="forward"), 0.4, method="fft"
        )

    check_gradient(loss, by_autograd(loss), x).raise_if_failed()
    assert not check_gradient(loss, through_irfft, x).ok
    assert not check_operator(np.fft.rfft, np.fft.irfft, (16,), "float64").ok


@everywhere
@both_precisions
def test_cuarrays_gradient_through_mod(noise, device, dtype):
    x = torch.from_numpy(10 * noise(40)).to(device, dtype)

    def loss(x):
        return torch.remainder(x, 2 * np.pi).sum()

    check_gradient(loss, torch.ones_like, x).raise_if_failed()
    torch.testing.assert_close(by_autograd(loss)(x.clone()), torch.ones_like(x))
    other = torch.float64 if dtype == torch.float32 else torch.float32
    assert "dtype" in str(check_gradient(loss, lambda x: torch.ones_like(x, dtype=other), x))
    assert not check_gradient(loss, lambda x: torch.ones_like(x, dtype=other), x).ok
    assert not check_gradient(loss, torch.zeros_like, x).ok

    image = torch.from_numpy(noise(9, 9)).to(device)

    def wrapped(angle):
        return (
            rotate(image.to(angle.dtype), torch.remainder(angle, 2 * np.pi), method="bicubic")
            .square()
            .sum()
        )

    check_gradient(wrapped, by_autograd(wrapped), x[:3]).raise_if_failed()


@everywhere
@both_precisions
def test_enzyme_1771_gompertz_makeham(device, dtype):
    random = np.random.default_rng(0)
    z, start, end = random.random((10, 5)), random.uniform(30, 40, 10), random.uniform(50, 60, 10)
    params = torch.from_numpy(random.uniform(-3, -2, (5, 3))).to(device, dtype)

    def unpack(params):
        data = [torch.from_numpy(v).to(params) for v in (z, start, end, np.arange(10) == 3)]
        return *data, *torch.exp(data[0] @ params).T

    def loss(params):
        _, t0, t, died, g, rate, e = unpack(params)
        log_survival = -e * (t - t0) - g / rate * (torch.exp(rate * t) - torch.exp(rate * t0))
        return (log_survival + died * torch.log(e + g * torch.exp(rate * t))).sum()

    def closed_form(params, truncated=True):
        z, t0, t, died, g, rate, e = unpack(params)
        t0 = t0 * truncated
        late, early = torch.exp(rate * t), torch.exp(rate * t0)
        share = died / (e + g * late)
        by_g = share * late - (late - early) / rate
        by_rate = (
            share * g * t * late + g * (late - early) / rate**2 - g * (t * late - t0 * early) / rate
        )
        return z.T @ torch.stack([g * by_g, rate * by_rate, e * (share - (t - t0))], 1)

    check_gradient(loss, closed_form, params).raise_if_failed()
    check_gradient(loss, by_autograd(loss), params).raise_if_failed()
    assert not check_gradient(loss, lambda p: closed_form(p, truncated=False), params).ok
