"""What the plan builds round a GPU kernel gives the CPU's results, and stays on the device."""

from functools import partial

import cupy
import numpy as np
import pytest
import torch

from rotadj import fbp, ndimage, project, project_adjoint, rotate
from rotadj_emulator.profiling import profiling


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("constant", marks=pytest.mark.slow),
        "nearest",
        pytest.param("wrap", marks=pytest.mark.slow),
    ],
)
def test_scipy_s_call(noise, mode):
    x = noise(9, 12, 2, dtype="float32")
    y = ndimage.rotate(cupy.asarray(x), 35, mode=mode, cval=2)
    np.testing.assert_allclose(y.get(), ndimage.rotate(x, 35, mode=mode, cval=2), atol=1e-5)
    back = ndimage.rotate_adjoint(y, 35, x.shape, mode=mode)
    np.testing.assert_allclose(
        back.get(), ndimage.rotate_adjoint(y.get(), 35, x.shape, mode=mode), atol=1e-4
    )


@pytest.mark.parametrize("place", [cupy.asarray, lambda x: torch.tensor(x, device="cuda")])
def test_a_photograph_with_a_fill_for_each_colour(noise, place):
    x = (90 * abs(noise(9, 12, 3))).astype("uint8")
    options = {"axes": (0, 1), "method": "spline3", "fill": (1, 2, 250), "dtype": "uint8"}
    got = np.array(rotate(place(x), place(np.array(0.6)), **options).tolist())
    assert abs(got - rotate(x, 0.6, **options)).max() <= 1


@pytest.mark.parametrize("name", ["cupy", "numba-cuda"])
def test_a_sinogram_is_one_launch_each_way(noise, name):
    """There are more views than a block holds maps for."""
    x, angles = noise(11, 37, dtype="float32"), np.linspace(0, 3, 70)
    on_device, launches = cupy.asarray(angles), []
    for function, source, options in [
        (project, x, {}),
        (project_adjoint, project(x, angles), {"input_shape": x.shape}),
    ]:
        with profiling() as counted:
            got = function(cupy.asarray(source), on_device, backend=name, **options)
        launches += [symbol for _, symbol in counted.launches if "project" in symbol]
        right = function(source, angles, **options)
        np.testing.assert_allclose(got.get(), right, atol=1e-5 * abs(right).max())
    assert len(launches) == 2


@pytest.mark.parametrize(
    "name", ["cupy", *(pytest.param(n, marks=pytest.mark.slow) for n in ("numba-cuda", "triton"))]
)
def test_fbp_takes_arrays_on_a_gpu(noise, name):
    from numba import cuda

    y, angles = noise(6, 13, dtype="float32"), noise(6)
    call = partial(fbp, input_shape=(9, 11), shift=(0, 0.3))
    place = cuda.to_device if name == "numba-cuda" else cupy.asarray
    got = call(place(y), place(angles), backend=name)
    assert type(got) is type(place(y))
    np.testing.assert_allclose(cupy.asarray(got).get(), call(y, angles), atol=1e-5)


@pytest.mark.parametrize(("method", "angle"), [("fft", 1e-3), ("spline3", 0.0)])
def test_a_side_that_float16_cannot_hold_is_placed_as_on_the_cpu(noise, method, angle):
    """CuPy fuses arithmetic on plain numbers in that dtype."""
    x, options = noise(2, 2100), {"method": method, "output_shape": (2, 5)}
    got = rotate(cupy.asarray(x), angle, **options).get()
    np.testing.assert_allclose(got, rotate(x, angle, **options), atol=1e-10)
