"""NumPy and CPU torch in the place of libraries of machine code."""

import cupy
import numpy as np
import pytest
import torch

from rotadj_emulator import NotEmulatedError
from rotadj_emulator._device import streams

SQUARE = np.random.default_rng(0).normal(size=(2, 4, 4))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda xp, a: a[0] @ a[1].T, "cublas"),
        (lambda xp, a: a @ a, "cublas"),
        (lambda xp, a: xp.fft.fftn(a, axes=(0, 1)), "cuFFT"),
        (lambda xp, a: xp.sort(a), "Thrust's sort"),
        (lambda xp, a: xp.argsort(a[0]), "Thrust's argsort"),
        (lambda xp, a: xp.lexsort(a[0]), "Thrust's lexsort"),
        (lambda xp, a: xp.linalg.solve(a, a[0, 0]), "cuSOLVER's solve"),
        (lambda xp, a: xp.linalg.svd(a[0].T, compute_uv=False), "cuSOLVER's svd"),
        (lambda xp, a: xp.linalg.eigh(a, "U")[0], "cuSOLVER's eigh"),
    ],
)
def test_a_library_call_is_numpy_s_and_is_traced(operations, call, name):
    results = []
    queued = operations(lambda: results.append(call(cupy, cupy.asarray(SQUARE))))
    np.testing.assert_allclose(results[0].get(), call(np, SQUARE), rtol=1e-12)
    assert any(each.name.startswith(name) and each.name.endswith("by NumPy") for each in queued)


def test_a_descending_sort_is_stable_and_puts_nan_last():
    """CuPy asks for it from 14.3 on."""
    x, order = cupy.asarray([[1, np.nan, 3, 1, np.nan, 3]] * 2), cupy.empty((2, 6), np.intp)
    cupy.cuda.thrust.argsort(x.dtype, order.data.ptr, x.data.ptr, 0, [2, 6], True)
    cupy.cuda.thrust.sort(x.dtype, x.data.ptr, 0, [2, 6], True)
    assert order.tolist() == [[2, 5, 0, 3, 1, 4]] * 2
    np.testing.assert_array_equal(x.get(), [[3, 3, 1, 1, np.nan, np.nan]] * 2)


def test_a_plan_of_the_user_s_own():
    from cupyx.scipy import fft, fftpack

    x = cupy.asarray(SQUARE)
    plan = fftpack.get_fft_plan(x, axes=(1, 2), value_type="R2C")
    np.testing.assert_allclose(fft.rfft2(x, plan=plan).get(), np.fft.rfft2(SQUARE), atol=1e-12)


@pytest.mark.parametrize("dtype", "fdFD")
def test_the_routines_of_blas(dtype):
    from cupy import cublas

    values = (SQUARE + 1j * SQUARE[::-1] if dtype.isupper() else SQUARE).astype(dtype)
    (a, b), (x, y) = values, values[:, 0]
    sizes, lower = abs(x.real) + abs(x.imag), np.tril(a @ a.T)
    cases = [
        (cublas.iamax, [x], sizes.argmax() + 1),
        (cublas.iamin, [x], sizes.argmin() + 1),
        (cublas.asum, [x], sizes.sum()),
        (cublas.nrm2, [x], np.linalg.norm(x)),
        (cublas.dotu, [x, y], x @ y),
        (cublas.dotc, [x, y], np.vdot(x, y)),
        (cublas.scal, [2, x], 2 * x),
        (cublas.axpy, [2, x, y], 2 * x + y),
        (cublas.geru, [2, x, y, a], 2 * np.outer(x, y) + a),
        (cublas.gerc, [2, x, y, a], 2 * np.outer(x, y.conj()) + a),
        (cublas.gemv, ["T", 2, a, x, 3, y], 2 * a.T @ x + 3 * y),
        (cublas.gemm, ["H", "N", a, b], a.conj().T @ b),
        (cublas.geam, ["T", "H", 2, a, 3, b], 2 * a.T + 3 * b.conj().T),
        (cublas.dgmm, ["R", a, x], a * x),
        (cublas.syrk, ["N", a, 0 * a, 1, 0, True], lower),
    ]
    if dtype.islower():
        banded = np.diag(a[0]) + np.diag(a[1, :3], 1) + np.diag(a[1, :3], -1)
        cases.append((cublas.sbmv, [1, 2, a[:2], x, 3, y, True], 2 * banded @ x + 3 * y))
    for routine, given, expected in cases:
        arrays = {n: cupy.asarray(e, order="F") for n, e in enumerate(given) if np.ndim(e)}
        result = routine(*(arrays.get(n, each) for n, each in enumerate(given)))
        result = arrays[max(arrays)] if result is None else result
        np.testing.assert_allclose(result.get(), expected, atol=1e-5, err_msg=routine.__name__)


def test_a_cuda_array():
    channels = cupy.cuda.texture.ChannelFormatDescriptor(32, 0, 0, 0, 2)
    array, back = cupy.cuda.texture.CUDAarray(channels, 4, 4, 2), np.zeros((2, 4, 4), "f4")
    array.copy_from(SQUARE.astype("f4"))
    array.copy_to(back)
    assert np.array_equal(back, SQUARE.astype("f4"))


@pytest.mark.slow
def test_a_callback_of_the_fft():
    source = """__device__ cufftReal doubled(void* x, unsigned long long n, void*, void*) {
        return 2 * ((cufftReal*)x)[n];
    }"""
    with cupy.fft.config.set_cufft_callbacks(source, cb_load_name="doubled", cb_ver="jit"):
        spectrum = cupy.fft.rfft(cupy.asarray(SQUARE, "f4"))
    np.testing.assert_allclose(spectrum.get(), 2 * np.fft.rfft(SQUARE), atol=1e-5)


def test_a_singular_matrix_spoils_only_its_own_inverse():
    inverses = cupy.linalg.inv(cupy.asarray([np.zeros((2, 2)), 2 * np.eye(2)])).get()
    assert (np.isnan(inverses[0]).all(), inverses[1].tolist()) == (True, [[0.5, 0], [0, 0.5]])


def test_random_numbers_follow_their_seeds():
    def drawn(seed):
        cupy.random.seed(seed)
        newer = cupy.random.default_rng(seed).uniform(2, 4, 2000, "float32")
        return cupy.random.randn(2000).get(), newer.get()

    normal, uniform = drawn(1)
    assert np.array_equal(drawn(1), (normal, uniform)) and not np.array_equal(drawn(2)[0], normal)
    assert (normal.std(), uniform.mean()) == pytest.approx((1, 3), abs=0.06)
    assert uniform.dtype == "float32"


def test_the_rest_is_refused_by_name():
    with pytest.raises(NotEmulatedError, match="sgetriBatched of cuBLAS"):
        cupy.cuda.cublas.sgetriBatched()
    with pytest.raises(NotEmulatedError, match="accelerators"):
        cupy._core.set_routine_accelerators(["cub"])


def test_a_product_races_with_another_stream(seen):
    a = cupy.asarray(SQUARE[0])
    with cupy.cuda.Stream(non_blocking=True) as other:
        b = a @ a
    b.get()
    other.synchronize()
    assert [(each.kind, "cublas" in str(each)) for each in seen.take()] == [("race", True)]


def test_times_warn_once(monkeypatch):
    monkeypatch.setattr(streams.Event, "has_warned", False)
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(), stop.record()
    with pytest.warns(RuntimeWarning, match="mean nothing") as warned:
        start.elapsed_time(stop), start.elapsed_time(stop)
    assert len(warned) == 1
