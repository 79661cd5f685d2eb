"""`output_shape` and `shift`."""

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.autograd import gradcheck

import rotadj
from rotadj import Rotation, rotate, rotate_adjoint, rotate_dangle
from rotadj_harness._rotation.definition import Definition
from rotadj_harness._rotation.planted.plain import Differentiable

METHODS = ["nearest", "bilinear", "bicubic", "fft"]


def test_expand_is_scipy_s_reshape(noise, backend):
    x = noise(30, 47)
    for degrees in range(0, 360, 7):
        theirs = ndimage.rotate(x, degrees, order=1, mode="grid-constant")
        ours = rotate(x, np.radians(degrees), output_shape="expand", backend=backend)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10, strict=True)


@pytest.mark.parametrize("center", ["middle", "fft"])
@pytest.mark.parametrize("sides", [(4, 4), (5, 4), (1, 2), (3, 5), (6, 11)])
def test_expand_loses_no_pixel(center, sides):
    x = 1.0 + np.arange(np.prod(sides)).reshape(sides)
    options = {"center": center, "output_shape": "expand", "backend": "reference"}
    for turns in range(-2, 3):
        turned = rotate(x, turns * np.pi / 2, **options)
        assert turned[turned != 0].tolist() == np.rot90(x, turns).ravel().tolist()
    assert rotate(x, 0.0, **options).shape == sides
    for angle in np.linspace(-3, 3, 25):
        frame = rotate(x, angle, **options).shape
        # The way back says where each pixel lands, which is a quarter of one inside the frame.
        landings = Definition(frame, sides, -angle, center).positions()
        assert (landings >= -0.25).all() and (np.subtract(frame, 0.75) >= landings.T).all()


def test_expand_holds_every_angle():
    assert rotate(np.ones((30, 47)), [0, np.pi / 2], output_shape="expand").shape == (2, 47, 47)
    assert rotate(np.ones((30, 47, 3)), np.pi / 2, axes=(0, 1), output_shape="expand").shape == (
        47,
        30,
        3,
    )


@pytest.mark.parametrize("center", ["middle", "fft", (2.2, 5.0)])
@pytest.mark.parametrize("sides", [(7, 10), (12, 5), (1, 1)])
def test_the_formula(noise, backend, center, sides):
    x, angle, (sy, sx) = noise(7, 10), 0.7, (1.3, -0.6)
    cy, cx = {"middle": (3, 4.5), "fft": (3, 5)}.get(center, center)
    oy, ox = np.array(sides) // 2 - (3, 5) if center == "fft" else np.subtract(sides, (7, 10)) / 2
    i, j = np.indices(sides)
    u, v, cos, sin = i - oy - sy - cy, j - ox - sx - cx, np.cos(angle), np.sin(angle)
    places = cy + cos * u + sin * v, cx - sin * u + cos * v
    expected = ndimage.map_coordinates(x, places, order=1, mode="grid-constant", cval=2)
    options = {"center": center, "shift": (sy, sx), "output_shape": sides, "backend": backend}
    np.testing.assert_allclose(rotate(x, angle, fill=2, **options), expected, atol=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_whole_steps_keep_every_bit(noise, backend, method):
    x, options = noise(5, 8, dtype="float32"), {"method": method, "backend": backend}
    x[0, :2] = np.nan, -0.0
    turned = rotate(x, np.pi / 2, output_shape="expand", **options)
    assert turned.tobytes() == np.rot90(x).tobytes()
    assert (
        rotate_adjoint(turned, np.pi / 2, input_shape=x.shape, **options).tobytes() == x.tobytes()
    )
    moved = rotate(x, 0.0, shift=(1, 2), **options)
    assert moved.tobytes() == np.pad(x, ((1, 0), (2, 0)))[:5, :8].tobytes()


def test_fft_moves_a_gaussian(backend):
    def gaussian(row, column):
        return np.exp(-((row - 37) ** 2) / 18 - (column - 44) ** 2 / 26)

    (i, j), options = np.indices((101, 66)), {"method": "fft", "backend": backend}
    for angle in (0.3, 1.2, -2.5):
        u, v, cos, sin = i - 50 - 4.3, j - 32.5 + 2.1, np.cos(angle), np.sin(angle)
        x = gaussian(*np.indices((75, 96)))
        got = rotate(x, angle, shift=(4.3, -2.1), output_shape=(101, 66), **options)
        expected = gaussian(37 + cos * u + sin * v, 47.5 - sin * u + cos * v)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_shifts_broadcast_and_the_adjoint_sums_them(noise, backend, method):
    x, shift, y = noise(5, 2, 6), noise(3, 1, 2), noise(3, 4, 2, 9)
    options = {"angle": [0.4, 2.0], "axes": (2, 0), "method": method, "backend": backend}
    got = rotate(x, shift=shift, output_shape=(9, 4), **options)
    for n in range(3):
        alone = rotate(x, shift=tuple(shift[n, 0]), output_shape=(9, 4), **options)
        np.testing.assert_allclose(got[n], alone, atol=1e-13)
    back = rotate_adjoint(y, shift=shift, input_shape=x.shape, **options)
    assert np.vdot(got, y) == pytest.approx(np.vdot(x, back), abs=1e-11)


def test_an_empty_frame():
    assert rotate(np.ones((3, 4)), 0.3, output_shape=(0, 5)).shape == (0, 5)
    assert rotate(np.ones((0, 4)), 0.3, output_shape=(1, 2), fill=7).tolist() == [[7, 7]]
    assert rotate_adjoint(np.ones((0, 5)), 0.3, input_shape=(1, 2)).tolist() == [[0, 0]]


def test_integers_and_a_far_shift(backend):
    x = np.arange(1, 13, dtype="int64").reshape(3, 4) + 2**60
    got = rotate(x, 0.0, method="nearest", output_shape=(5, 6), fill=-1, backend=backend)
    np.testing.assert_array_equal(got, np.pad(x, 1, constant_values=-1), strict=True)
    for far in (1e4, -1e18, 1e300):
        assert not rotate(x / 2, 0.5, shift=(far, 1), backend=backend).any()


@pytest.mark.parametrize("name", ["numba-cpu", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(
    ("function", "frame"),
    [(rotate, {"output_shape": (5, 3)}), (rotate_adjoint, {"input_shape": (5, 3)})],
)
def test_gradcheck(noise, function, frame, method, name):
    def turn(x, angle, center, shift):
        return function(x, angle, center=center, shift=shift, method=method, backend=name, **frame)

    values = noise(2, 3, 4), np.array([0.4, -2.1]), np.array([1.3, 1.2]), noise(2, 2)
    leaves = [torch.tensor(value, requires_grad=True) for value in values]
    assert gradcheck(turn, leaves, check_forward_ad=True, check_batched_grad=True)


def test_transforms_and_tracing(noise):
    x, shifts = torch.tensor(noise(4, 5)), torch.tensor(noise(3, 2))

    def turn(x, shift, angle=0.4):
        return rotate(x, angle, shift=shift, center="fft", output_shape="expand")

    torch.testing.assert_close(torch.func.vmap(turn, (None, 0))(x, shifts), turn(x, shifts))
    compiled = torch.compile(turn, fullgraph=True, backend="aot_eager")
    gradients = [torch.func.jacfwd(lambda s: turn(x, s).square().sum())(shifts)]
    gradients += torch.autograd.grad(compiled(x, shifts.requires_grad_()).square().sum(), shifts)
    torch.testing.assert_close(*gradients)
    angle = torch.tensor(0.4, requires_grad=True)
    assert turn(x, (0, 0), angle).shape == (6, 6)
    with pytest.raises(ValueError, match=r"expand.* traced"):
        torch.func.grad(lambda angle: turn(x, (0, 0), angle).sum())(angle)


def test_rotation(noise):
    x, shift = noise(5, 8), noise(2)
    op, expected = (
        f(given, [0.3, 1.0], shift=shift, output_shape="expand")
        for f, given in ((Rotation, x.shape), (rotate, x))
    )
    shift[:], y = 0, noise(*op.output_shape)
    np.testing.assert_array_equal(op(x), expected)
    assert np.vdot(op(x), y) == pytest.approx(np.vdot(x, op.H(y)))
    assert op.to_scipy().shape == (y.size, x.size)
    for wrong, operator in ((y[:, 1:], op), (noise(6, 8), Rotation(x.shape, 0.3))):
        with pytest.raises(ValueError, match="y must have shape"):
            operator.H(wrong)


@pytest.mark.parametrize("center", ["fft", (2, 3.5)])
def test_dask(noise, center):
    x, shift = noise(3, 7, 8), noise(2, 1, 2)
    options = {"angle": [0.3, 1, 2], "center": center}
    y = rotate(x, shift=shift, output_shape=(10, 5), **options)
    for function, given, frame in (
        (rotate, x, {"output_shape": (10, 5)}),
        (rotate_dangle, x, {"output_shape": (10, 5)}),
        (rotate_adjoint, y, {"input_shape": x.shape}),
    ):
        lazy = function(da.from_array(given, 2), shift=da.from_array(shift, 1), **frame, **options)
        eager = function(given, shift=shift, **frame, **options)
        assert lazy.shape == eager.shape
        np.testing.assert_allclose(lazy.compute(), eager, atol=1e-13, strict=True)
    assert rotate(da.from_array(x), np.pi / 2, output_shape="expand").shape == (3, 8, 7)
    with pytest.raises(ValueError, match=r"expand.* lazy"):
        rotate(da.from_array(x), da.zeros(3), output_shape="expand")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"output_shape": "grow"}, ValueError, "output_shape must be"),
        ({"output_shape": (2, 3, 4)}, ValueError, "output_shape must be"),
        ({"output_shape": (-1, 4)}, ValueError, "output_shape must be"),
        ({"output_shape": (4.0, 4)}, TypeError, "output_shape must be a sequence of integers"),
        ({"output_shape": 4}, TypeError, "output_shape must be"),
        ({"output_shape": (1, 2**29)}, ValueError, "output_shape has sides"),
        ({"output_shape": "expand", "center": (1, 1)}, ValueError, "expand.* center"),
        ({"shift": 1}, ValueError, "shift must have shape"),
        ({"shift": (0, np.nan)}, ValueError, "shift must be finite"),
        ({"shift": (1j, 0)}, TypeError, "shift must hold real"),
        ({"shift": np.zeros((2, 2))}, ValueError, "shift has batch shape"),
        ({"shift": torch.ones(2, requires_grad=True)}, TypeError, "shift requires a gradient"),
    ],
)
def test_a_bad_argument_is_named(options, error, words):
    with pytest.raises(error, match=words):
        rotate(np.ones((3, 4, 5)), 0.3, **options)


@pytest.mark.usefixtures("registry")
class TestABackendThatKnowsNoShift:
    @pytest.fixture(autouse=True)
    def mine(self, registry):
        @rotadj.register("mine")
        class Mine(Differentiable):
            dtypes = ("float64",)

            def tangent(self, x, out, geometry, direction):
                assert (x.shape, len(geometry), direction.shape[1]) == (out.shape, 4, 3)
                super().tangent(x, out, geometry, direction)

    @pytest.mark.parametrize("shift", [(0, 0), (2, -7), [[1, 0], [-3, 2]]])
    def test_whole_pixels_are_built_round_it(self, noise, shift):
        x, y = noise(2, 5, 8), noise(2, 9, 4)
        for function, given, options in (
            (rotate, x, {"output_shape": (9, 4), "fill": np.nan}),
            (rotate_dangle, x, {"output_shape": (9, 4)}),
            (rotate_adjoint, y, {"input_shape": (5, 8)}),
        ):
            options |= {"angle": [0.4, 2.0], "shift": shift}
            got = function(given, backend="mine", **options)
            np.testing.assert_allclose(got, function(given, **options), atol=1e-12)

    def test_the_rest_names_the_opt_in(self):
        x, out = np.ones((2, 5, 8)), np.zeros((2, 5, 8))
        for options in ({"shift": [[1, 1], [0.5, 0]], "out": out}, {"output_shape": (6, 8)}):
            with pytest.raises(NotImplementedError, match='"shift" in its `accepts`'):
                rotate(x, 0.3, backend="mine", **options)
        assert not out.any()
        shift = torch.ones(2, requires_grad=True)
        with pytest.raises(NotImplementedError, match="derivative by the shift"):
            rotate(torch.tensor(x), 0.3, shift=shift, backend="mine").sum().backward()
