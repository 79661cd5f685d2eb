"""`project` is a rotation with its rows summed."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
import torch
from whole_definition import Definition

import rotadj
from rotadj import Projection, project, project_adjoint, rotate
from rotadj._backends.cpu import backend as cpu
from rotadj._backends.cpu import sinograms
from rotadj._backends.cpu.sinograms import turned_copies
from rotadj._threads import limited_to
from rotadj_harness._rotation.planted.plain import Plain

ANGLES = np.array([0.0, 0.6, np.pi / 2, -2.2])


def summed(x, angle, detectors, **options):
    rows = x.shape[-2] + 400
    return rotate(x, angle, output_shape=(rows, detectors), **options).sum(-2)


@pytest.mark.parametrize("method", ["nearest", "bilinear", "spline3"])
@pytest.mark.parametrize(
    "pose", [{}, {"center": "fft"}, {"center": (-20.2, 3), "shift": (50.3, 9)}]
)
def test_it_is_the_sum_and_has_its_adjoint(noise, backend, method, pose):
    x, y, options = noise(2, 9, 14), noise(4, 2, 71), {"method": method, **pose}
    got = project(x, ANGLES[:, None], detectors=71, backend=backend, **options)
    np.testing.assert_allclose(got, summed(x, ANGLES[:, None], 71, **options), atol=1e-11)
    back = project_adjoint(y, ANGLES[:, None], input_shape=x.shape, backend=backend, **options)
    assert np.vdot(back, x) == pytest.approx(np.vdot(y, got))


def test_other_axes_out_and_accumulate(noise):
    x = noise(9, 3, 14)
    right, out = summed(x.swapaxes(0, 1), 0.6, 14), np.empty((14, 3)).T
    assert project(x, 0.6, axes=(0, 2), out=out) is out
    np.testing.assert_allclose(out, right, atol=1e-12)
    back = project_adjoint(
        out, 0.6, input_shape=x.shape, axes=(0, 2), out=x.copy(), accumulate=True
    )
    assert np.vdot(back - x, x) == pytest.approx(np.vdot(out, out))


@pytest.mark.slow
def test_a_volume_has_the_bits_of_its_slices_at_any_thread_count(noise):
    x, angles = noise(19, 430, 440, dtype="float32"), ANGLES[:2, None]
    with limited_to(1):
        alone = np.stack([project(image, angles[:, 0]) for image in x], 1)
        back = [
            project_adjoint(y, angles[:, 0], input_shape=x.shape[1:]) for y in alone.swapaxes(0, 1)
        ]
    with limited_to(3):
        np.testing.assert_array_equal(project(x, angles), alone)
        np.testing.assert_allclose(
            project_adjoint(alone, angles, input_shape=x.shape), back, atol=1e-4
        )
        np.testing.assert_array_equal(
            project_adjoint(alone[:, 0], angles[:, 0], input_shape=x.shape[1:]), back[0]
        )


@pytest.mark.parametrize("sides", [(1, 1), (3, 200), (150, 131)])
def test_many_views_have_the_bits_of_each_alone(noise, sides):
    x, angles = noise(*sides, dtype="float32"), np.append(np.arange(9) * np.pi / 4, 5 * noise(20))
    for pose in ({}, {"center": (-9.3, 40), "detectors": 333}, {"shift": (0.4, 1e7)}):
        alone = [project(x, angle, **pose) for angle in angles]
        np.testing.assert_array_equal(project(x, angles, **pose), alone)
    x[0, 0] = np.nan
    assert np.isnan(project(x, angles)[0]).sum() == 1


@pytest.mark.parametrize("sides", [(1, 1), (3, 200), (150, 131)])
def test_many_views_are_back_projected_as_each_alone(noise, sides):
    angles = np.append(np.arange(9) * np.pi / 4, 5 * noise(20))
    y, start = noise(len(angles), 333, dtype="float32"), noise(*sides, dtype="float32")
    for pose in ({}, {"center": (-9.3, 40)}, {"shift": (0.4, 1e7)}):
        back = partial(project_adjoint, input_shape=sides, **pose)
        with limited_to(1):
            got = back(y, angles)
        np.testing.assert_allclose(got, sum(map(back, y, angles)), atol=1e-5)
        with limited_to(3):
            np.testing.assert_array_equal(back(y, angles), got)
        added = back(y, angles, out=start.copy(), accumulate=True)
        np.testing.assert_array_equal(added, start + got)


def test_a_nan_in_a_sinogram_spoils_its_own_ray_alone(noise):
    y = noise(20, 9, dtype="float32")
    y[0, 4] = np.nan
    spoiled = np.isnan(project_adjoint(y, np.arange(20.0), input_shape=(7, 9)))
    assert np.array_equal(spoiled, np.broadcast_to(np.arange(9) == 4, (7, 9)))


def test_a_volume_in_many_views_goes_by_slices_and_in_place(noise, monkeypatch):
    x, angles, calls = noise(3, 256, 256, dtype="float32"), np.arange(20.0), []
    alone, paired = np.stack([project(image, angles) for image in x], 1), sinograms.paired
    monkeypatch.setattr(sinograms, "paired", lambda image: calls.append(1) or paired(image))
    np.testing.assert_array_equal(project(x, angles[:, None]), alone)
    assert len(calls) == len(x)

    backwards = np.empty((256, 3, 20), "float32")[::-1].T
    np.testing.assert_array_equal(project(x, angles[:, None], out=backwards), alone)
    back = partial(project_adjoint, angle=angles[:, None], input_shape=x.shape)
    np.testing.assert_array_equal(back(backwards), back(alone))


def test_no_rotated_image_is_held(noise, peak_bytes):
    x, angles = noise(256, 256, dtype="float32"), np.linspace(0, 3, 90)
    op = Projection(x.shape, angles)
    assert peak_bytes(lambda: op.H(op(x))) < 4 * x.nbytes


def test_gradients_solvers_dask_and_a_released_backend(noise, registry):
    x = noise(2, 4, 5)
    leaves = [
        torch.tensor(each, requires_grad=True) for each in (x, noise(3, 1), noise(2), noise(2))
    ]

    def there_and_back(x, angle, center, shift):
        pose = {"center": center, "shift": shift, "method": "bicubic"}
        return project_adjoint(
            project(x, angle, detectors=7, **pose) ** 2, angle, input_shape=x.shape, **pose
        )

    assert torch.autograd.gradcheck(there_and_back, leaves, check_forward_ad=True)
    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*leaves), there_and_back(*leaves))

    rotadj.register("old")(type("Old", (Plain,), {"dtypes": ("float64",)}))
    op, right = Projection(x.shape, ANGLES[:, None]), summed(x, ANGLES[:, None], 5)
    assert op.to_scipy().shape == (right.size, x.size)
    for got in (op(x), op(da.from_array(x, 1)), project(x, ANGLES[:, None], backend="old")):
        np.testing.assert_allclose(got, right, atol=1e-12)
    np.testing.assert_allclose(op.H(da.from_array(right, 2)), op.H(right), atol=1e-12)


def test_bad_arguments_are_named():
    x = np.ones((4, 5))
    with pytest.raises(ValueError, match="'fft' cannot project"):
        project(x, 0.3, method="fft")
    with pytest.raises(TypeError, match="detectors"):
        project(x, 0.3, detectors=2.5)
    with pytest.raises(ValueError, match=r"out must have shape \(4, 5\), not \(4, 6\)"):
        project(x, ANGLES, out=np.empty((4, 6)))
    with pytest.raises(ValueError, match=r"y has shape \(3, 5\)"):
        project_adjoint(np.ones((3, 5)), ANGLES, input_shape=x.shape)


@pytest.mark.parametrize(("side", "detectors"), [(64, 64), (131, 190), (150, 41)])
@pytest.mark.parametrize("circle", [np.pi, -2 * np.pi])
def test_views_a_quarter_turn_apart_share_their_weights(
    noise, monkeypatch, side, detectors, circle
):
    x, y = noise(side, side, dtype="float32"), noise(24, detectors, dtype="float32")
    angles, calls = circle * np.arange(24) / 24, []
    monkeypatch.setattr(cpu, "turned_copies", lambda x: calls.append(1) or turned_copies(x))
    op = Projection(x.shape, angles, detectors=detectors)
    with limited_to(1):
        got, back = op(x), op.H(y)
    with limited_to(3):
        np.testing.assert_equal((op(x), op.H(y)), (got, back))
    assert len(calls) == 2
    views = [Definition(x.shape, (1, detectors), angle) for angle in angles[::7]]
    np.testing.assert_allclose(got[::7], [view.project(x) for view in views], atol=2e-5)
    alone = partial(project_adjoint, input_shape=x.shape)
    np.testing.assert_allclose(back, sum(map(alone, y, angles)), atol=1e-5)
    np.testing.assert_array_equal(alone(y, angles, out=x.copy(), accumulate=True), x + back)
    for pose in ({"shift": (0.3, 0)}, {"shift": (0, 1)}, {"center": (3, 3)}, {"shift": (7.5, 0)}):
        right = [project(x, angle, **pose) for angle in angles]
        np.testing.assert_allclose(project(x, angles, **pose), right, atol=2e-5)

    pixel, ray = np.zeros_like(x), np.zeros_like(y)
    pixel[side // 2 + 5, side // 2 - 9] = 1
    column = op(pixel)
    for place in map(tuple, np.argwhere(column)[::5]):
        ray[...], ray[place] = 0, 1
        assert op.H(ray)[pixel == 1] == column[place]
