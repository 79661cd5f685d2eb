"""The modes and SciPy's hard border, which `numba-cpu` applies inside its kernels."""

import numpy as np
import pytest
from scipy import ndimage as theirs
from whole_definition import Definition

from rotadj import ndimage as ours
from rotadj import rotate, rotate_adjoint, rotate_dangle
from rotadj._threads import limited_to

MODES = "edge", "reflect", "symmetric", "wrap"


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def exhaustive(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("dtype", "method"),
    [
        ("float64", "bilinear"),
        slow("float32", "spline3"),
        slow("complex64", "bicubic"),
        exhaustive("float32", "nearest"),
        exhaustive("float32", "spline2"),
        exhaustive("complex128", "spline5"),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_is_its_definition_at_any_thread_count(noise, mode, dtype, method):
    for sides, frame, angle, shift in [
        ((1, 2), (70, 30), 0.6, (0, 0)),
        ((131, 7), (9, 300), -2.0, (1000.3, -77.1)),
        ((66, 150), (80, 140), 0.3, (30, 41.5)),
        ((70, 5), (150, 6), np.pi, (3.5, 0.5)),
    ]:
        x, y = noise(*sides, dtype=dtype), noise(*frame, dtype=dtype)
        right = Definition(sides, frame, angle, shift=shift, method=method, mode=mode)
        options, results = {"method": method, "mode": mode, "shift": shift}, []
        for threads in (1, 3):
            with limited_to(threads):
                back = rotate_adjoint(y, angle, input_shape=sides, **options)
                results.append((rotate(x, angle, output_shape=frame, **options), back))
        np.testing.assert_equal(*results)
        bound = 2e-6 if dtype in ("float32", "complex64") else 1e-11
        terms = abs(right.rotate_adjoint(np.ones(frame))).max().clip(1)
        assert abs(results[0][0] - right.rotate(x)).max() <= bound * abs(x).max()
        assert abs(results[0][1] - right.rotate_adjoint(y)).max() <= bound * abs(y).max() * terms
        if dtype == "float64":
            got = rotate_dangle(x, angle, output_shape=frame, **options)
            np.testing.assert_allclose(got, right.rotate_dangle(x), atol=1e-8)


@pytest.mark.parametrize("dtype", [slow("float32"), "float64"])
@pytest.mark.parametrize("mode", ["constant", "nearest", "mirror", "reflect", "grid-wrap"])
def test_the_adjoint_has_the_very_weights_of_the_forward(mode, dtype):
    x, options = np.zeros((150, 300), dtype), {"order": 1, "mode": mode}
    for pixel in [(20, 30), (64, 128), (140, 290), (147, 170)]:
        x[...] = 0
        x[pixel] = 1
        column = ours.rotate(x, 35, **options)
        assert column.any()
        for reader in map(tuple, np.argwhere(column)):
            y = np.zeros_like(column)
            y[reader] = 1
            assert ours.rotate_adjoint(y, 35, x.shape, **options)[pixel] == column[reader]


@pytest.mark.parametrize("order", [1, 3, slow(0), exhaustive(2), exhaustive(5)])
def test_nothing_crosses_the_hard_border(noise, order):
    x, options = noise(140, 170), {"order": order, "reshape": False}
    for angle in (0.01, 35, 90, 200):
        right = theirs.rotate(x, angle, cval=1e300, **options)
        outside = right == 1e300
        for cval in (0, 1e300, np.nan):
            got = ours.rotate(x, angle, cval=cval, **options)
            np.testing.assert_allclose(got, np.where(outside, cval, right), atol=1e-9)
        spoiled = ours.rotate_adjoint(np.where(outside, np.nan, 0), angle, x.shape, order=order)
        assert not spoiled.any()


@pytest.mark.parametrize(
    ("colours", "dtype", "order"),
    [
        slow(3, "uint8", 1),
        exhaustive(2, "uint8", 1),
        exhaustive(3, "uint8", 3),
        exhaustive(4, "uint8", 0),
        slow(9, "float32", 1),
        exhaustive(3, "int16", 0),
    ],
)
@pytest.mark.parametrize("mode", ["constant", "grid-constant", "nearest", "mirror", "grid-wrap"])
def test_colours_have_the_bits_of_their_planes(noise, mode, colours, dtype, order):
    options = {"order": order, "mode": mode, "cval": 7}
    for sides, angle in [((190, 201), 35), ((190, 201), 90), ((11000, 3), -0.4)]:
        x = (100 * abs(noise(*sides, colours))).astype(dtype)
        planes = [ours.rotate(x[..., k].copy(), angle, **options) for k in range(colours)]
        np.testing.assert_array_equal(ours.rotate(x, angle, **options), np.stack(planes, -1))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_large_stack_with_gaps_has_the_bits_of_its_images(noise, mode):
    x = noise(17, 500, 1000, dtype="float32")[:, ::-1, ::2]
    for function in (rotate, rotate_adjoint):
        alone = [function(image.copy(), 0.6, mode=mode) for image in x]
        np.testing.assert_array_equal(function(x, 0.6, mode=mode), alone)
    added = rotate_adjoint(x.copy(), 0.6, mode=mode, out=x.copy(), accumulate=True)
    np.testing.assert_allclose(added, x + alone, rtol=1e-5, atol=1e-4)


def test_a_far_fraction_is_no_permutation_for_a_spline(noise):
    x, options = noise(4, 6), {"method": "spline3", "mode": "wrap"}
    near, far = (rotate(x, 0.0, shift=(rows + 0.5, 0), **options) for rows in (0, 4e6))
    np.testing.assert_allclose(far, near, atol=1e-12)
