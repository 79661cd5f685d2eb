"""Run by test_processes.py with the CPU kernels' bounds checks on, from before they load."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rotadj import (
    fbp,
    project,
    project_adjoint,
    rotate,
    rotate_adjoint,
    rotate_dangle,
    set_num_threads,
)
from rotadj._backends.cpu import backend as cpu
from rotadj._backends.cpu import layouts, native, traffic
from rotadj._backends.cpu.kernels import adding_kernel
from rotadj._frontends.derivatives import Operator, all_rates
from rotadj._plan.arguments import Pose
from rotadj.extend import Operation

# Small images are to take the ways of large ones too.
traffic.STREAMED_BYTES, traffic.CACHED_BYTES = 2**14, 2**12
cpu.GROUPED_IMAGES, cpu.WAKING_PIXELS = 4, 2**8
cpu.REARRANGED_PIXELS, layouts.SHORTEST_SLIDE = 2**14, 1
finite = st.floats(allow_nan=False, allow_infinity=False)
sides = st.integers(1, 9) | st.integers(1, 300)
near = st.floats(-320, 320) | st.integers(-9, 600).map(lambda n: n / 2)


@settings(max_examples=800, derandomize=True, deadline=None, database=None)
@given(
    call=st.sampled_from(
        [
            (rotate, "nearest", "uint8", "numba-cpu"),
            (rotate, "bilinear", "float32", "numba-cpu"),
            (rotate, "bicubic", "complex128", "numba-cpu"),
            (rotate_adjoint, "nearest", "float64", "numba-cpu"),
            (rotate_adjoint, "bilinear", "complex64", "numba-cpu"),
            (rotate_adjoint, "bicubic", "float32", "numba-cpu"),
            (rotate_adjoint, "bilinear", "float32", "numba-cpu-atomic"),
            (rotate, "spline3", "float32", "numba-cpu"),
            (rotate_dangle, "bilinear", "float32", "numba-cpu"),
        ]
    ),
    shape=st.tuples(sides, sides),
    angle=finite | st.floats(-7, 7) | st.integers(-8, 8).map(lambda n: n * np.pi / 4),
    center=st.just("middle") | st.tuples(near, near) | st.tuples(near | finite, near | finite),
    count=st.sampled_from([1, 2, 5]),
    step=st.sampled_from([1, -1, 2]),
    shift=st.just((0, 0)) | st.tuples(near, near) | st.tuples(near | finite, near | finite),
    other=st.none() | st.tuples(sides, sides),
)
def fuzz(call, shape, angle, center, step, count, shift, other):
    function, method, dtype, backend = call
    x = np.random.default_rng(0).uniform(1, 9, (count, *shape)).astype(dtype)[..., ::step]
    options = {"method": method, "center": center, "shift": shift}
    if other:
        is_adjoint = function is rotate_adjoint
        options |= {"input_shape": (count, *other)} if is_adjoint else {"output_shape": other}
    got = function(x, angle, backend=backend, **options)
    if max(map(abs, shift + (() if center == "middle" else center))) < 1000:
        right = function(x, angle, backend="reference", **options)
        scale = 2000 if function is rotate_dangle else 1
        np.testing.assert_allclose(got, right, atol=2e-5 * scale)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(sides, sides),
    first=st.floats(-7, 7) | st.just(0.0),
    center=st.just("middle") | st.tuples(near, near) | st.tuples(near | finite, near | finite),
    shift=st.just((0, 0)) | st.tuples(near, near),
    detectors=sides,
)
def fuzz_sinograms(shape, first, center, shift, detectors):
    x = np.random.default_rng(0).uniform(1, 9, shape).astype("float32")
    options = {"angle": first + np.arange(20) * np.pi / 8, "center": center, "shift": shift}
    y = project(x, detectors=detectors, **options)
    back = project_adjoint(y, input_shape=shape, **options)
    y, back = y.astype(float), back.astype(float)
    assert np.vdot(back, x) == pytest.approx(np.vdot(y, y), rel=1e-5, abs=1e-9)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(sides, sides),
    other=st.tuples(sides, sides),
    angle=st.floats(-7, 7) | st.just(0.0),
    shift=st.just((0, 0)) | st.tuples(near, near) | st.tuples(near | finite, near | finite),
    channels=st.sampled_from([3, 5]),
)
def fuzz_colours_rates_and_fbp(shape, other, angle, shift, channels):
    random = np.random.default_rng(0)
    x, y = (random.uniform(1, 9, size).astype("float32") for size in ((*shape, channels), other))
    options = {"shift": shift, "output_shape": other}
    for image in (x, x.astype("uint8")):
        turn = partial(rotate, angle=angle, dtype=image.dtype, **options)
        got = turn(image, axes=(0, 1), fill=range(channels))
        np.testing.assert_array_equal(got[..., 2], turn(image[..., 2].copy(), fill=2))
    tangent = Operator(Operation.TANGENT, "bilinear", None, 0, other)
    by_angle = all_rates(tangent, x[..., 0], y, Pose(angle, "middle", shift))[0]
    views = partial(fbp, y[:9], angle + np.arange(len(y[:9])), input_shape=shape, shift=shift)
    back = views()
    if max(map(abs, shift)) < 1000:
        terms = rotate_dangle(x[..., 0], angle, **options).astype(float) * y
        assert by_angle == pytest.approx(terms.sum(), abs=1e-5 * (1 + abs(terms).sum()))
        np.testing.assert_allclose(back, views(backend="reference"), atol=1e-4)


assert native.CHECKS_BOUNDS
set_num_threads(3)
for bad in (0, 50_000, 99_999):  # Whichever thread trips a check, the caller must hear of it.
    index = np.where(np.arange(100_000) == bad, 2, 0)
    with pytest.raises(IndexError):
        adding_kernel(np.dtype(float))(*cpu._team(3), np.zeros(2), index, np.ones(len(index)))
fuzz()
fuzz_sinograms()
fuzz_colours_rates_and_fbp()
print("the checks are on, and nothing tripped them")
