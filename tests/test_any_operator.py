"""`check_operator` and `check_gradient`."""

from functools import partial

import numpy as np
import pylops
import pytest
import torch
from scipy import sparse

from rotadj import Rotation, rotate
from rotadj_harness import check_gradient, check_operator

DTYPES = ["float32", "float64", "complex128"]
signal = pylops.signalprocessing
PYLOPS = {
    "matrix": lambda dtype, v: pylops.MatrixMult(v(30, 50), dtype=dtype),
    "diagonal": lambda dtype, v: pylops.Diagonal(v(40), dtype=dtype),
    "identity": lambda dtype, v: pylops.Identity(12, 20, dtype=dtype),
    "first-derivative": lambda dtype, v: pylops.FirstDerivative((20, 30), dtype=dtype),
    "laplacian": lambda dtype, v: pylops.Laplacian((40, 30), dtype=dtype),
    "restriction": lambda dtype, v: pylops.Restriction(50, np.array([1, 7, 30]), dtype=dtype),
    "pad": lambda dtype, v: pylops.Pad(20, (3, 4), dtype=dtype),
    "roll": lambda dtype, v: pylops.Roll(20, shift=3, dtype=dtype),
    "sum": lambda dtype, v: pylops.Sum((50_000, 2), axis=0, dtype=dtype),
    "integration": lambda dtype, v: pylops.CausalIntegration(20_000, dtype=dtype),
    "transpose": lambda dtype, v: pylops.Transpose((4, 5, 6), (2, 0, 1), dtype=dtype),
    "convolution": lambda dtype, v: signal.Convolve1D(200, v(11), offset=5, dtype=dtype),
    "fft": lambda dtype, v: signal.FFT(64, real=dtype != "complex128", engine="scipy", dtype=dtype),
    "zero": lambda dtype, v: pylops.Zero(5, 7, dtype=dtype),
}


@pytest.mark.filterwarnings("ignore:.*dtype")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("make", PYLOPS.values(), ids=PYLOPS)
def test_pylops_operators_pass(noise, make, dtype):
    op = make(dtype, lambda *shape: noise(*shape, dtype=dtype))
    for seed in range(3 if max(op.shape) < 10_000 else 1):
        check_operator(op.matvec, op.rmatvec, op.shape[1], dtype, seed=seed).raise_if_failed()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n", [16, 17, 4096])
def test_the_adjoint_of_rfft_is_not_irfft(dtype, n):
    def adjoint(y):
        return np.fft.ifft(y, n, norm="ortho").real

    def forward(x):
        return np.fft.rfft(x, norm="ortho")

    check_operator(forward, adjoint, (n,), dtype).raise_if_failed()
    assert not check_operator(forward, lambda y: np.fft.irfft(y, n, norm="ortho"), (n,), dtype).ok


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow
def test_a_single_lost_entry_is_found_and_named(dtype):
    matrix = sparse.diags_array(
        [0.3, 1.0, -0.6], offsets=[-1, 0, 2], shape=(200_000, 200_000), dtype=dtype
    )
    damaged = matrix.tocsr()
    damaged[70_001, 70_000] = 0
    report = check_operator(matrix.dot, damaged.T.dot, (200_000,), dtype)
    assert "input (70000,) and output (70001,)" in str(report)
    with pytest.raises(AssertionError, match="adjoint"):
        report.raise_if_failed()


def in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("forward", "adjoint", "words"),
    [
        (lambda x: 1j * x, lambda y: 1j * y, "A^H y"),
        (lambda x: x, lambda y: 1.001 * y, "A^H y"),
        (*(partial(rotate, angle=a, backend="reference") for a in (0.5, -0.5)), "A^H y"),
        (lambda x: x + 1e-9, lambda y: y, "not linear"),
        (lambda x: x.astype("complex64"), lambda y: y.astype("complex64"), "precision"),
        (lambda x: np.where(abs(x) < 1e-30, 0, x), lambda y: y, "does not scale"),
        (in_place, lambda y: 2 * y, "changes its input"),
        (lambda x: x, lambda y: y.ravel(), "returns shape"),
        (lambda x: x * np.nan, lambda y: y, "NaN"),
        (lambda x: x, lambda y: y[99], "raised IndexError"),
    ],
)
def test_wrong_pairs_fail_with_a_reason(forward, adjoint, words):
    report = check_operator(forward, adjoint, (40, 50), "complex128")
    assert not report
    assert words in str(report)


def test_torch_arrays():
    op = Rotation((9, 6), 0.5, backend="reference")
    pair = (lambda x: op(x).sum(0)), (lambda y: op.H(y.expand(9, 6)))
    check_operator(*pair, (9, 6), torch.complex64, arrays="torch").raise_if_failed()


GRADIENTS = {
    "squares": (lambda x: (abs(x) ** 2).sum(), lambda x: 2 * x),
    "cubes": (lambda x: (x**3).real.sum(), lambda x: 3 * (x**2).conj()),
    "wiggles": (
        lambda x: np.sin(40 * x.real).sum(),
        lambda x: (40 * np.cos(40 * x.real)).astype(x.dtype),
    ),
    "logs": (lambda x: np.log(abs(x)).sum(), lambda x: x / abs(x) ** 2),
    "offset": (lambda x: 1000 + (abs(x) ** 2).sum(), lambda x: 2 * x),
}


@pytest.mark.parametrize("dtype", [*DTYPES, "complex64"])
@pytest.mark.parametrize("size", [1, 7, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("function", "gradient"), GRADIENTS.values(), ids=GRADIENTS)
def test_gradients_are_told_from_near_misses(noise, function, gradient, size, dtype):
    x = noise(size, dtype=dtype)

    def one_lost(x):
        return gradient(x) * (np.arange(size) != np.argsort(abs(gradient(x)))[size * 3 // 4])

    check_gradient(function, gradient, x).raise_if_failed()
    assert not check_gradient(function, lambda x: 1.002 * gradient(x), x).ok
    if function is not GRADIENTS["logs"][0]:  # Its largest elements dwarf the rest.
        assert not check_gradient(function, one_lost, x).ok


def test_a_function_that_stays_in_single_precision(noise):
    x, weights = noise(20, dtype="float32"), noise(20, dtype="float32")

    def function(x):
        return float(np.tanh(x.astype("float32") * weights).sum())

    check_gradient(function, lambda x: weights / np.cosh(x * weights) ** 2, x).raise_if_failed()
    assert not check_gradient(function, lambda x: weights / np.cosh(x * weights), x).ok


def test_a_stationary_point():
    check_gradient(lambda x: np.cos(x).sum(), lambda x: -np.sin(x), np.zeros(4)).raise_if_failed()
    assert not check_gradient(lambda x: np.sin(x).sum(), np.zeros_like, np.zeros(4)).ok


def test_noise_proves_nothing(noise):
    assert not check_gradient(lambda x: noise(1)[0] * 1e3, np.ones_like, noise(4)).ok


def test_each_element_is_judged_at_its_own_scale():
    def slopes(x):
        return np.array([1 / x[0], np.cos(x[1])])

    x = np.array([1e7, 1.0])
    check_gradient(lambda x: np.log(x[0]) + np.sin(x[1]), slopes, x).raise_if_failed()
    assert not check_gradient(lambda x: 2 * np.log(x[0]) + np.sin(x[1]), slopes, x).ok
    check_gradient(lambda x: np.sin(x).sum(), np.cos, x).raise_if_failed()
    for first, is_right in ((1e-5, True), (0, False)):
        report = check_gradient(
            lambda x: 1e-5 * x[0] + 50 * x[1] ** 2,
            lambda x, first=first: np.array([first, 100 * x[1]], x.dtype),
            np.array([3e5, 1], "float32"),
        )
        assert report.ok == is_right


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(3))
def test_a_function_that_rounds_to_single_precision_on_the_way(dtype, seed):
    def function(x):
        return (x.float().softmax(0) * x).sum()

    x, gradient = torch.tensor([0.1, 0.2, 0.3], dtype=dtype), torch.func.grad(function)
    check_gradient(function, gradient, x, seed=seed).raise_if_failed()
    assert not check_gradient(function, lambda x: x.softmax(0), x, seed=seed).ok


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_operator_in_half_precision(dtype):
    matrix = torch.randn(30, 40, generator=torch.Generator().manual_seed(0)).to(dtype)
    check_operator(matrix.mv, matrix.T.mv, 40, dtype, arrays="torch").raise_if_failed()
    assert not check_operator(matrix.mv, (1.2 * matrix).T.mv, 40, dtype, arrays="torch").ok


def test_a_declared_precision_is_allowed(noise):
    def halved(x):
        return (2 * x).astype("float16").astype(x.dtype)

    for precision, is_right in ((None, False), ("float16", True)):
        assert check_operator(halved, halved, 50, "float32", precision=precision).ok == is_right
        x = noise(5, dtype="float32")
        assert check_gradient(lambda x: (x**2).sum(), halved, x, precision=precision).ok == is_right
