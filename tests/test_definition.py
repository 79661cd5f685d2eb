"""The operator is the one that the docs define, by witnesses from outside the project."""

import numpy as np
import pytest
import skimage.transform
from scipy import ndimage

from rotadj import rotate, rotate_adjoint, rotate_dangle
from rotadj_harness._rotation.bench.quality import quality_rows

SHAPES = [(1, 1), (1, 9), (8, 1), (7, 7), (8, 8), (13, 20), (131, 70)]
ACCURACY = {"float32": 2e-6, "complex64": 2e-6, "float64": 1e-11, "complex128": 1e-11}
METHODS = ["nearest", "bilinear", "bicubic", "fft"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("angle", [0.3, -1.1, 2.5, 40.0])
@pytest.mark.parametrize(("method", "order"), [("nearest", 0), ("bilinear", 1)])
def test_reference_is_scipy(noise, shape, angle, method, order):
    x = noise(*shape, dtype="complex128")
    theirs = ndimage.rotate(
        x, np.degrees(angle), reshape=False, order=order, mode="grid-constant", cval=0.5
    )
    ours = rotate(x, angle, method=method, fill=0.5, backend="reference")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-11)


@pytest.mark.parametrize("shape", SHAPES)
def test_bicubic_is_scikit_image(noise, backend, shape):
    x = noise(*shape)
    theirs = skimage.transform.rotate(x, np.degrees(0.7), order=3, clip=False)
    np.testing.assert_allclose(
        rotate(x, 0.7, method="bicubic", backend=backend), theirs, rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("angle", [0.3, np.pi / 4, 1.2, 2.0, np.pi, -2.5, -1.0])
@pytest.mark.parametrize(("shape", "center"), [((80, 80), (39.5, 39.5)), ((75, 96), (33.2, 50.0))])
def test_fft_turns_a_gaussian(backend, angle, shape, center):
    def gaussian(row, column):
        return np.exp(-((row - 37) ** 2) / 18 - (column - 44) ** 2 / 26 + 0.2j * row)

    (i, j), (cy, cx), cos, sin = np.indices(shape), center, np.cos(angle), np.sin(angle)
    turned = gaussian(cy + cos * (i - cy) + sin * (j - cx), cx - sin * (i - cy) + cos * (j - cx))
    got = rotate(gaussian(i, j), angle, center=center, method="fft", backend=backend)
    np.testing.assert_allclose(got, turned, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_quality_after_a_full_turn():
    scores = {row.method: row.psnr_db for row in quality_rows(with_peers=False)}
    assert scores["fft"] > 37
    expected = {"bilinear": 25.8, "bicubic": 30.5, "spline3": 33.1, "spline5": 35.4}
    assert {method: scores[method] for method in expected} == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(each, marks=[pytest.mark.slow] * ("complex" in each)) for each in ACCURACY],
)
@pytest.mark.parametrize("method", METHODS)
def test_accuracy_on_small_images(noise, dtype, method):
    for shape in SHAPES:
        x, options = (
            noise(3, *shape, dtype=dtype),
            {"angle": [0.6, -2.0, np.pi / 6], "method": method},
        )
        for function in (rotate, rotate_adjoint):
            right = function(x.astype(np.result_type(x, float)), **options, backend="reference")
            for name in ("numba-cpu", "numba-cpu-atomic", "torch"):
                assert (
                    abs(function(x, **options, backend=name) - right).max()
                    <= ACCURACY[dtype] * abs(x).max()
                )


@pytest.mark.parametrize("function", [rotate, rotate_adjoint])
@pytest.mark.parametrize("shape", [(2048, 2048), (4096, 130)])
def test_accuracy_on_large_images(noise, function, shape):
    x, angle = np.sign(noise(*shape)), 0.61 if shape[1] > 200 else 3.12
    right = function(x, angle, backend="reference")
    for name in ("numba-cpu", "torch"):
        for dtype in ("float32", "float64"):
            assert (
                abs(function(x.astype(dtype), angle, backend=name) - right).max() <= ACCURACY[dtype]
            )


@pytest.mark.parametrize("method", METHODS)
def test_quarter_turns_keep_every_bit(noise, backend, method):
    x = noise(6, 6, dtype="float32")
    x[0, :4] = np.nan, -0.0, np.inf, 1e-42
    for turns in (1, 2, -1, 4, 41):
        options = {"angle": turns * np.pi / 2, "method": method, "backend": backend}
        assert rotate(x, **options).tobytes() == np.rot90(x, turns).tobytes()
        assert rotate_adjoint(x, **options).tobytes() == np.rot90(x, -turns).tobytes()
    wide = rotate_adjoint(np.ones((2, 6)), np.pi / 2, method=method, backend=backend)
    assert wide.tobytes() == np.array([[0.0, 0, 1, 1, 0, 0]] * 2).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("short", "read"), [(0, 2), (5e-10, 2), (3e-9, 1)])
def test_a_tie_goes_up(backend, dtype, short, read):
    options = {"center": (0, (1.5 - short) / 2), "method": "nearest", "backend": backend}
    x = np.arange(4, dtype=dtype)[None]
    assert rotate(x, np.pi, **options)[0, 0] == read
    assert rotate_adjoint((x == 0).astype(dtype), np.pi, **options).argmax() == read


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("angle", [0.0, np.pi / 2, 0.4])
def test_dangle_is_what_a_central_difference_sees(noise, backend, method, angle):
    x, options = noise(9, 9), {"method": method, "backend": backend}
    ahead, behind = (rotate(x, angle + step, **options) for step in (1e-7, -1e-7))
    np.testing.assert_allclose(
        rotate_dangle(x, angle, **options), (ahead - behind) / 2e-7, atol=2e-5
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_far_centre(noise, backend, method):
    x, options = noise(6, 7), {"method": method, "backend": backend}
    for far in (1e4, 1e18, -1e300):
        assert not rotate(x, 0.5, center=(far, far), **options).any()
        assert not rotate_adjoint(x, 0.5, center=(3, far), **options).any()
        np.testing.assert_array_equal(rotate(x, 0.0, center=(far, 1), **options), x)
    shifted = rotate(x, 1e-12, center=(0, -2e12), **options)
    np.testing.assert_allclose(shifted[:-2], x[2:], atol=1e-9)


@pytest.mark.parametrize("method", METHODS[:3])
def test_a_nan_fill_reaches_only_the_taps_outside(noise, backend, method):
    x, options = noise(12, 15), {"method": method, "backend": backend}
    filled, plain = rotate(x, 0.5, fill=np.nan, **options), rotate(x, 0.5, **options)
    outside = rotate(0 * x, 0.5, fill=1, method=method, backend="reference") != 0
    np.testing.assert_array_equal(np.isnan(filled), outside)
    np.testing.assert_allclose(filled[~outside], plain[~outside], atol=1e-14)
    np.testing.assert_array_equal(rotate(x, 0.0, fill=np.nan, **options), x)
