"""Splines, modes, fills and result dtypes."""

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import ndimage

import rotadj
from rotadj import Rotation, rotate, rotate_adjoint, rotate_dangle
from rotadj_harness._rotation.planted.plain import Plain

MODES = "edge", "reflect", "symmetric", "wrap"
SPLINES = "spline3", *(pytest.param(f"spline{n}", marks=pytest.mark.slow) for n in (2, 4, 5))


@pytest.mark.parametrize("method", SPLINES)
def test_a_spline_is_scipys(noise, backend, method):
    x = noise(2, 21, 30)
    padded = np.pad(x, [(0, 0), (60, 60), (60, 60)], constant_values=1.5)
    right = ndimage.rotate(padded, 35, (1, 2), reshape=False, order=int(method[-1]), mode="nearest")
    got = rotate(x, np.radians(35), method=method, fill=1.5, backend=backend)
    np.testing.assert_allclose(got, right[:, 60:-60, 60:-60], atol=1e-12)


@pytest.mark.parametrize("method", ["spline4", "spline5"])
@pytest.mark.slow
def test_the_corners_of_the_widest_windows_are_not_trimmed(noise, method):
    y, options = noise(43, 43), {"method": method, "input_shape": (147, 147)}
    right = rotate_adjoint(y, 0.73, backend="reference", **options)
    np.testing.assert_allclose(rotate_adjoint(y, 0.73, **options), right, atol=1e-11)


@pytest.mark.parametrize("method", ["spline3", "spline5", "fft"])
@pytest.mark.slow
def test_single_precision_keeps_its_accuracy_on_the_hardest_images(method):
    x = np.stack([np.ones((400, 400)), np.indices((400, 400)).sum(0) % 2 * 2 - 1])
    for function in (rotate, rotate_adjoint):
        got = function(x.astype("float32"), 0.6, method=method)
        assert got.dtype == "float32"
        assert abs(got - function(x, 0.6, method=method)).max() < 2e-6


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("method", ["nearest", "bilinear", "spline3"])
@pytest.mark.parametrize("sides", [(1, 1), (2, 3), (9, 150)])
def test_a_mode_is_np_pad_and_has_its_adjoint(noise, backend, mode, method, sides):
    x, y, angles = noise(2, *sides), noise(3, 2, 70, 12), np.array([[0.4], [2.0], [0.0]])
    options = {"method": method, "shift": (30.2, -7.3), "backend": backend}
    padded = np.pad(x, [(0, 0), (110, 110), (110, 110)], mode)
    for function in (rotate_dangle, rotate):
        got = function(x, angles, mode=mode, output_shape=(70, 12), **options)
        right = function(padded, angles, output_shape=(70, 12), **options | {"backend": None})
        np.testing.assert_allclose(got, right, atol=1e-10)
    back = rotate_adjoint(y, angles, mode=mode, input_shape=x.shape, **options)
    assert np.vdot(back, x) == pytest.approx(np.vdot(y, got))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shift", [(0, 300), (0, -300), (470, 0), (-700, 700)])
def test_a_small_window_far_from_the_middle_of_a_large_image(backend, mode, shift):
    x = np.arange(1e6).reshape(1000, 1000)
    top, left = 484 + 300 - np.array(shift)
    right = np.pad(x, 300, mode)[top : top + 32, left : left + 32]
    options = {"shift": shift, "mode": mode, "backend": backend}
    np.testing.assert_array_equal(rotate(x, 0.0, output_shape=(32, 32), **options), right)
    back = rotate_adjoint(np.ones((32, 32)), 0.0, input_shape=x.shape, **options)
    np.testing.assert_array_equal(back.ravel(), np.bincount(right.astype(int).ravel(), None, 10**6))


@pytest.mark.parametrize("far", [12e3, 12e12, 12 * 2.0**900])
def test_distance_costs_neither_memory_nor_the_result(noise, peak_bytes, far):
    x = noise(4, 6)
    for mode in MODES[1:]:
        np.testing.assert_array_equal(rotate(x, 0.0, shift=(2 * far, 0), mode=mode), x)
    np.testing.assert_array_equal(rotate(x, 0.0, shift=(far, 0), mode="edge"), x[[0] * 4])
    assert peak_bytes(lambda: rotate(x, 0.3, shift=(far, 0), mode="edge")) < 10**5


def test_modes_are_built_round_a_released_backend(noise, registry):
    rotadj.register("old")(type("Old", (Plain,), {"dtypes": ("float64",)}))
    x, options = noise(2, 7, 9), {"mode": "reflect", "center": (1.3, 9.1)}
    for function in (rotate, rotate_adjoint):
        got = function(x, [0.4, 2.5], backend="old", **options)
        np.testing.assert_allclose(got, function(x, [0.4, 2.5], **options), atol=1e-12)
    with pytest.raises(NotImplementedError, match='"shift" in its `accepts`'):
        rotate(x, 0.4, shift=(0.5, 0), backend="old", **options)


@pytest.mark.parametrize("mode", ["constant", *MODES])
def test_gradients_solvers_and_dask(noise, mode):
    x, options = noise(4, 5), {"method": "spline3", "mode": mode, "output_shape": (6, 3)}
    leaves = [
        torch.tensor(each, requires_grad=True) for each in (x, np.array(0.4), noise(2), noise(2))
    ]

    def turned(x, angle, center, shift):
        return rotate(x, angle, center=center, shift=shift, **options)

    assert torch.autograd.gradcheck(turned, leaves, check_forward_ad=True)
    right, op = rotate(x, 0.4, **options), Rotation(x.shape, 0.4, **options)
    np.testing.assert_array_equal(rotate(da.from_array(x, 2), 0.4, **options), right)
    np.testing.assert_array_equal(op(x), right)
    assert np.vdot(op.H(right), x) == pytest.approx(np.vdot(right, right))


@pytest.mark.parametrize("method", ["nearest", "bilinear", "spline3", "fft"])
def test_each_colour_has_its_own_fill(noise, backend, method):
    x, fills, angles = noise(9, 12, 3), [0.0, -2.5, np.nan], np.array([[0.5], [2.3]])
    options = {"method": method, "backend": backend}
    right = np.stack(
        [rotate(x[..., k], angles[:, 0], fill=fills[k], **options) for k in range(3)], -1
    )
    for array in (x, torch.tensor(x, requires_grad=True), da.from_array(x, 2)):
        got = rotate(array, angles, axes=(0, 1), fill=fills, **options)
        np.testing.assert_allclose(got.detach() if torch.is_tensor(got) else got, right, atol=1e-12)
    assert np.isnan(right[..., 2]).any((1, 2)).all()
    assert np.isfinite(right[:, 3:6, 4:8]).all()


def test_fills_may_widen_the_batch_and_be_differentiated_through(noise):
    leaves = [torch.tensor(each, requires_grad=True) for each in (noise(4, 5), np.array(0.4))]

    def turned(x, angle):
        return rotate(x, angle, fill=[1.0, -2.0], mode="constant", dtype=torch.float64)

    assert torch.autograd.gradcheck(turned, leaves, check_forward_ad=True)
    compiled = torch.compile(turned, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*leaves), turned(*leaves))
    with pytest.raises(ValueError, match="fill has batch shape"):
        rotate(np.ones((3, 4, 4)), 0.4, fill=[1, 2])


@pytest.mark.parametrize(
    ("dtype", "printed", "too_large"),
    [
        ("float16", 65519, 65520),
        ("bfloat16", 3.39e38, 3.4e38),
        ("float32", 3.4028235e38, 3.4028236e38),
    ],
)
def test_a_fill_fits_if_it_rounds_to_a_finite_number(dtype, printed, too_large):
    x = torch.ones(3, 3, dtype=getattr(torch, dtype))
    for backend in ("torch", "reference"):
        got = rotate(x, 0.0, shift=(1, 0), fill=-printed, backend=backend)
        assert got[0].tolist() == [torch.finfo(x.dtype).min] * 3
    with pytest.raises(ValueError, match="does not fit"):
        rotate(x, 0.3, fill=too_large)


@pytest.mark.parametrize(
    ("given", "dtype", "fill"),
    [
        ("uint64", "int64", -1),
        ("int64", "uint64", 2**64 - 1),
        ("int64", "int32", 5),
        ("uint8", "int32", 2**24 + 1),
    ],
)
def test_nearest_moves_integers_into_another_dtype_exactly(given, dtype, fill):
    own, other = np.iinfo(given), np.iinfo(dtype)
    labels = [own.min, own.max, own.max // 8 + 2, 1]
    right = [[fill, *(min(max(n, other.min), other.max) for n in labels[:-1])]]
    x, options = np.array([labels], given), {"method": "nearest", "backend": "reference"}
    for array in (x, torch.from_numpy(x)):
        assert rotate(array, 0.0, shift=(0, 1), dtype=dtype, fill=fill, **options).tolist() == right


def test_fft_is_continued_by_its_fill(noise, backend):
    x, options = noise(12, 12), {"method": "fft", "backend": backend}
    np.testing.assert_allclose(rotate(x, 0.4, fill=3, **options), rotate(x - 3, 0.4, **options) + 3)
    np.testing.assert_array_equal(rotate(x, np.pi / 2, fill=3, **options), np.rot90(x))
    marked = np.isnan(rotate(x, 0.4, fill=np.nan, **options))
    np.testing.assert_array_equal(marked, np.isnan(rotate(x, 0.4, fill=np.nan)))


@pytest.mark.parametrize("side", [8, 300])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32", "int64", "uint64"])
@pytest.mark.slow
def test_an_integer_result_is_rounded_and_saturated(side, dtype):
    values = [0.49999997, 0.5, 2.5, -0.5, -2.4, np.nan, 1e30, -np.inf]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    right = np.resize(
        np.array([0, 1, 3, max(low, -1), max(low, -2), 0, high, low], dtype), (side, side)
    )
    x = np.resize(np.float32(values), (side, side))
    for array in (x, torch.tensor(x), torch.tensor(x, requires_grad=True), da.from_array(x)):
        got = np.asarray(rotate(array, 0.0, dtype=dtype))
        np.testing.assert_array_equal(got, right, strict=True)


@pytest.mark.parametrize(("method", "share"), [("bilinear", 0.05), ("spline3", 0.5)])
@pytest.mark.slow
def test_a_photograph_gets_no_float_copy(peak_bytes, method, share):
    photo = np.random.default_rng(0).integers(0, 256, (500, 600, 3), np.uint8)
    options = {"axes": (0, 1), "method": method, "fill": 9}
    out = rotate(photo, 0.6, dtype=np.uint8, **options)
    peak = peak_bytes(lambda: rotate(photo, 0.6, dtype=np.uint8, out=out, **options))
    assert peak < share * 4 * photo.size
    assert abs(out - rotate(photo / 1.0, 0.6, **options).clip(0, 255)).max() < 0.501


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "nearest"}, "mode must be one of"),
        ({"mode": "edge", "method": "fft"}, "mode must be 'constant' with method 'fft'"),
        ({"dtype": "U3"}, "dtype must be"),
        ({"dtype": "bfloat16"}, "numpy does not have"),
        ({"dtype": "float64"}, "would lose the imaginary part"),
        ({"fill": ["red"]}, "fill must be"),
    ],
)
def test_a_bad_option_is_named(options, message):
    x = np.ones((3, 3), complex if "imaginary" in message else float)
    with pytest.raises((TypeError, ValueError), match=message):
        rotate(x, 0.3, **options)


@pytest.mark.parametrize("function", [rotate, rotate_adjoint, rotate_dangle])
def test_fft_on_a_thin_image_needs_no_square(noise, peak_bytes, monkeypatch, function):
    x, angles = noise(2, 3, 400), [0.01, 1.4]
    whole = function(x, angles, method="fft")
    monkeypatch.setattr("rotadj._backends.fourier.PANEL_BYTES", 2**17)
    monkeypatch.setattr("rotadj._backends.shears.HOST_CHUNK", 2**13)
    np.testing.assert_allclose(function(x, angles, method="fft"), whole, atol=1e-10)
    assert peak_bytes(lambda: function(x[0], 0.3, method="fft")) < 8 * 400**2
