"""Arrays are read and written where they lie, whatever the order of their axes."""

from functools import partial

import numpy as np
import pytest

from rotadj import rotate, rotate_adjoint
from rotadj._threads import limited_to


def slow(*case):
    """Each dtype and method compiles kernels of its own, so `make test` has only a few."""
    return pytest.param(*case, marks=pytest.mark.slow)


def in_planes(function, x, axes, **options):
    planes = np.ascontiguousarray(np.moveaxis(x, axes, (-2, -1)))
    return np.moveaxis(np.stack([function(each, **options) for each in planes]), (-2, -1), axes)


@pytest.mark.parametrize(
    ("channels", "dtype", "method"),
    [
        slow(3, "float32", "bilinear"),
        (3, "uint8", "bilinear"),
        slow(3, "uint8", "nearest"),
        slow(3, "float64", "bicubic"),
        slow(2, "int16", "bilinear"),
        slow(3, "int32", "nearest"),
        slow(6, "uint16", "bicubic"),
        (21, "float32", "bilinear"),
        slow(2, "complex128", "bilinear"),
    ],
)
def test_interleaved_channels_have_the_bits_of_planes(noise, channels, dtype, method):
    x = (100 * abs(noise(190, 201, channels))).astype(dtype)
    if x.dtype.kind == "f":
        x[90, 100], x[0, 0] = np.nan, np.inf
    for angle, sides in ((0.6, None), (-2.0, (260, 131)), (np.arctan2(3, 4), None), (np.pi, None)):
        options = {
            "angle": angle,
            "method": method,
            "fill": 7,
            "dtype": dtype,
            "output_shape": sides,
        }
        right = in_planes(rotate, x, (0, 1), **options)
        for out in (None, np.empty_like(right)):
            with limited_to(3):
                np.testing.assert_array_equal(rotate(x, axes=(0, 1), out=out, **options), right)


@pytest.mark.parametrize("function", [rotate, rotate_adjoint])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("axes", [(0, 1), (0, 2), (2, 1), (1, 2)])
@pytest.mark.parametrize("method", [slow("nearest"), "bilinear", slow("bicubic")])
def test_a_volume_turns_about_any_axis(noise, function, order, axes, method):
    x = np.asarray(noise(70, 45, 83, dtype="float32"), order=order)
    x[30, 20, 40] = np.nan
    options = {"angle": 2.2, "center": (20.3, 31), "shift": (1.5, -3.2), "method": method}
    right = in_planes(function, x, axes, **options)
    for out in (None, np.empty_like(x)):
        np.testing.assert_allclose(function(x, axes=axes, out=out, **options), right, atol=1e-5)
    if function is rotate_adjoint:
        added = function(x, axes=axes, out=np.ones_like(x), accumulate=True, **options)
        np.testing.assert_allclose(added, 1 + right, atol=1e-5)


@pytest.mark.parametrize("dtype", ["uint8", slow("complex64")])
def test_planes_are_woven_into_a_result_of_any_dtype(noise, dtype):
    planes = (50 * abs(noise(37, 61, 50))).astype(dtype)
    out = np.empty((61, 50, 37), dtype).transpose(2, 0, 1)
    options = {"angle": 0.6, "dtype": dtype, "fill": 7}
    np.testing.assert_array_equal(rotate(planes, out=out, **options), rotate(planes, **options))


@pytest.mark.parametrize("shape", [(9, 11, 3), (2, 70, 61, 4), (2, 9, 11, 3), slow((40, 37, 21))])
@pytest.mark.parametrize(
    ("dtype", "method"),
    [
        ("uint8", "bilinear"),
        slow("float32", "bilinear"),
        slow("int32", "nearest"),
        slow("complex64", "bicubic"),
    ],
)
def test_each_colour_has_its_own_fill(noise, shape, dtype, method):
    x, fills = (50 * abs(noise(*shape))).astype(dtype), 200 - 7 * np.arange(shape[-1])
    for pose in ({"angle": 0.6}, {"angle": 0.0, "shift": (2.5, -1)}, {"angle": np.pi / 2}):
        call = partial(rotate, method=method, dtype=dtype, **pose)
        right = np.stack([call(x[..., n].copy(), fill=fill) for n, fill in enumerate(fills)], -1)
        np.testing.assert_array_equal(call(x, axes=(-3, -2), fill=fills), right)


@pytest.mark.parametrize("function", [rotate, rotate_adjoint])
@pytest.mark.parametrize("axes", [(1, 2), slow((0, 1))])
def test_half_precision_is_read_in_place_and_rounded_once(noise, function, axes):
    x, start = noise(17, 21, 19, dtype="float16"), noise(17, 21, 19, dtype="float16")
    right = function(x.astype("float32"), 0.6, axes=axes)
    np.testing.assert_array_equal(function(x, 0.6, axes=axes), right.astype("float16"), strict=True)
    if function is rotate_adjoint:
        added = function(x, 0.6, axes=axes, out=start.copy(), accumulate=True)
        np.testing.assert_array_equal(added, (start + right).astype("float16"))


def test_the_channels_of_each_image_share_its_weights(noise):
    x, angles = noise(3, 50, 13, 15, dtype="float32"), noise(3)
    right = [[rotate(plane, a) for plane in each] for each, a in zip(x, angles, strict=True)]
    np.testing.assert_array_equal(rotate(x, angles[:, None]), right)


@pytest.mark.parametrize("mode", ["constant", slow("reflect"), slow("edge")])
@pytest.mark.parametrize(
    ("channels", "dtype", "method"),
    [
        ((), "float32", "bilinear"),
        slow((), "complex64", "bicubic"),
        slow((), "float32", "spline3"),
        slow((3,), "float32", "bicubic"),
        slow((3,), "uint8", "bilinear"),
    ],
)
def test_a_shift_has_the_bits_of_the_usual_kernel(noise, channels, dtype, method, mode):
    x = (50 * abs(noise(70, 1100, *channels))).astype(dtype)
    if dtype != "uint8" and method != "spline3":
        x[30, 500] = np.nan
    call = partial(rotate, method=method, mode=mode, fill=7, dtype=dtype)
    axes = (-3, -2) if channels else (-2, -1)
    for shift in (3.3, -7.6), (0, 0.5), (-80.25, 1000), (2, -3), (1e-9, -1e-9):
        # Beside an image that turns, one that does not has the usual kernel too.
        angles = np.reshape([0, 0.3], (2, *[1] * len(channels)))
        right = call(np.stack([x, x]), angles, shift=shift, axes=axes)[0]
        np.testing.assert_array_equal(call(x, 0.0, shift=shift, axes=axes), right)


@pytest.mark.parametrize("dtype", ["float32", slow("uint8"), slow("float16"), slow("complex128")])
def test_a_large_quarter_turn_is_rot90(noise, dtype):
    x = (50 * abs(noise(2, 203, 331))).astype(dtype)
    for turns in (1, -1, 3):
        angle, right = turns * np.pi / 2, np.rot90(x, turns, (1, 2))
        turned = rotate(x, angle, output_shape="expand", dtype=dtype)
        np.testing.assert_array_equal(turned, right, strict=True)
        np.testing.assert_array_equal(rotate_adjoint(right.copy(), angle, input_shape=x.shape), x)
    moved = rotate(x, np.pi / 2, output_shape="expand", shift=(1, 0), dtype=dtype)
    np.testing.assert_array_equal(moved[:, 1:], np.rot90(x, 1, (1, 2))[:, :-1])


@pytest.mark.parametrize(
    ("dtype", "method"),
    [("float32", "bilinear"), slow("uint8", "bicubic"), slow("int64", "nearest")],
)
def test_tiny_images_have_the_same_bits_among_many(noise, dtype, method):
    x = (50 * abs(noise(1500, 7, 9))).astype(dtype)
    call = partial(rotate, angle=0.6, method=method, fill=3, dtype=dtype, output_shape=(8, 5))
    np.testing.assert_array_equal(call(x), np.concatenate([call(n) for n in np.split(x, 150)]))
