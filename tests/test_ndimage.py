"""`rotadj.ndimage` beside SciPy."""

import importlib.util
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage as theirs

from rotadj import ndimage as ours

MODES = [
    "constant",
    "grid-constant",
    "nearest",
    "mirror",
    "reflect",
    "grid-mirror",
    "wrap",
    "grid-wrap",
]


def bound(order):
    return 1e-4 if order > 3 else 1e-6


@pytest.mark.slow
def test_scipys_own_tests_pass_with_ours_in_its_place(tmp_path):
    (tmp_path / "swap.py").write_text(
        "import rotadj, scipy.ndimage\n"
        "def pytest_runtest_setup():\n"
        "    scipy.ndimage.rotate = rotadj.ndimage.rotate\n"
        "    scipy.ndimage._interpolation.affine_transform = None\n"
    )
    file = importlib.util.find_spec("scipy.ndimage.tests.test_interpolation").origin
    options = "-q", "-p", "swap", "-p", "no:cacheprovider", "-W", "ignore"
    command = sys.executable, "-m", "pytest", *options, f"{file}::TestRotate"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.splitlines()[-1].split()[0]) > 50


@pytest.mark.parametrize(
    "order", [1, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2, 4, 5))]
)
@pytest.mark.parametrize("mode", MODES)
@settings(max_examples=6)
@given(
    sides=st.tuples(st.integers(32, 45), st.integers(32, 45)),
    axes=st.sampled_from([(1, 0), (0, 2), (-1, -2)]),
    angle=st.sampled_from([17.3, -128.9, 401.7, 89.3]),
    reshape=st.booleans(),
    prefilter=st.booleans(),
    dtype=st.sampled_from(["float64", "complex128", "int32"]),
    is_array=st.booleans(),
)
def test_it_agrees_with_scipy_and_has_its_adjoint(
    mode, order, sides, axes, angle, reshape, prefilter, dtype, is_array
):
    random = np.random.default_rng(sides)
    x = np.moveaxis(100 * random.normal(size=(*sides, 2)), (0, 1), axes)
    x = (x + 1j * x[::-1] if dtype == "complex128" else x).astype(dtype)
    options = {"axes": axes, "order": order, "mode": mode, "prefilter": prefilter}
    result = "float64" if dtype == "int32" else dtype
    right = theirs.rotate(x, angle, reshape=reshape, output=result, cval=30, **options)
    output = np.empty_like(right) if is_array else result
    got = ours.rotate(x, angle, reshape=reshape, output=output, cval=30, **options)
    assert (got is output) == is_array
    assert (got.shape, got.dtype) == (right.shape, right.dtype)
    assert abs(got - right).max() < bound(order) * abs(x).max()

    y = random.normal(size=right.shape).astype(result)
    forward = np.vdot(y, ours.rotate(x, angle, reshape=reshape, output=result, **options))
    assert np.vdot(ours.rotate_adjoint(y, angle, x.shape, **options), x) == pytest.approx(
        forward, rel=1e-9
    )


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64", "float32"])
@pytest.mark.parametrize(("mode", "cval"), [("constant", 7), ("constant", -40.2), ("wrap", 0)])
@pytest.mark.slow
def test_the_result_has_the_inputs_dtype(dtype, mode, cval):
    x = np.random.default_rng(0).integers(0, 256, (150, 160, 3)).astype(dtype)
    got, right = (each.rotate(x, 33, mode=mode, cval=cval) for each in (ours, theirs))
    assert got.dtype == right.dtype == dtype
    miss = abs(got.astype(float) - right)
    assert miss.max() <= 1
    assert (miss > 1e-3).mean() < 1e-3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("angle", [0, 90, 180, -90, 720])
def test_quarter_turns_keep_the_whole_border(noise, mode, angle):
    x = noise(5, 8)
    np.testing.assert_array_equal(
        ours.rotate(x, angle, mode=mode, cval=np.nan), np.rot90(x, angle // 90)
    )


@pytest.mark.parametrize("mode", ["constant", "mirror", "wrap"])
def test_tensors_and_dask_arrays_give_the_same(noise, mode):
    x = noise(3, 9, 8)
    right = ours.rotate(x, 25, (1, 2), mode=mode, cval=2)
    for array in (
        torch.tensor(x),
        torch.tensor(x, requires_grad=True),
        da.from_array(x, (2, 5, 8)),
    ):
        got = ours.rotate(array, 25, (1, 2), mode=mode, cval=2)
        assert type(got) is type(array)
        np.testing.assert_allclose(got.detach() if torch.is_tensor(got) else got, right, atol=1e-12)
    small = x[0, :3, :4]
    leaves = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (small, 25)]
    assert torch.autograd.gradcheck(lambda x, a: ours.rotate(x, a, mode=mode, cval=2), leaves)


@pytest.mark.parametrize("cval", [-3.4028235e38, 1e39])
@pytest.mark.parametrize(("mode", "order"), [("constant", 3), ("grid-constant", 1)])
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_cval_at_the_end_of_float32_or_beyond(noise, cval, mode, order):
    x, options = noise(33, 40, dtype="float32"), {"mode": mode, "order": order, "cval": cval}
    right = theirs.rotate(x, 31, **options)
    for array in (x, torch.tensor(x), da.from_array(x)):
        got = np.asarray(ours.rotate(array, 31, **options))
        np.testing.assert_allclose(got, right, rtol=1e-6, atol=1e-5, strict=True)


def test_a_mask_is_refused_only_if_it_hides_something(noise):
    x, out = noise(6, 7), np.ma.zeros((6, 7))
    right = theirs.rotate(x, 31, reshape=False, order=1)
    for masked in (np.ma.array(x), np.ma.masked_invalid(x)):
        np.testing.assert_allclose(ours.rotate(masked, 31, reshape=False, order=1), right)
    assert ours.rotate(x, 31, reshape=False, order=1, output=out) is out
    np.testing.assert_allclose(out, right)
    with pytest.raises(TypeError, match="mask would be lost"):
        ours.rotate(np.ma.masked_less(x, 0), 31)


@pytest.mark.parametrize(
    ("options", "dynamic"),
    [
        ({"cval": -3.4028235e38}, False),
        pytest.param({"reshape": False, "output": np.float32}, True, marks=pytest.mark.slow),
        pytest.param({"mode": "wrap", "axes": [0, 1]}, False, marks=pytest.mark.slow),
    ],
)
def test_it_compiles_whole(noise, options, dynamic):
    def turned(x, angle):
        y = ours.rotate(x, angle, order=1, **options)
        return y, ours.rotate_adjoint(y.clip(-9), angle, x.shape, order=1)

    torch.compiler.reset()
    compiled = torch.compile(turned, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for n in range(10 if dynamic else 1):  # More than the limit on recompiles.
        x, angle = torch.tensor(noise(6 + n, 20)), 31.0 + n
        got = compiled(x, angle)
        np.testing.assert_allclose(got[0], theirs.rotate(x, angle, order=1, **options), atol=1e-6)
        torch.testing.assert_close(got[1], turned(x, angle)[1])


@pytest.mark.parametrize(
    ("options", "outside"),
    [
        ({"mode": "wrap"}, None),
        ({"mode": "wrap", "output": "int64"}, None),
        ({"mode": "mirror"}, None),
        ({"cval": -1.0}, 0),
        ({"cval": 2**64 - 1}, 2**64 - 1),
        ({"cval": 2.5, "output": "int64"}, 3),
    ],
)
def test_order_0_keeps_large_labels(options, outside):
    numbers = np.arange(42).reshape(6, 7)
    labels, mode = numbers.astype("uint64") + 2**60, options.get("mode", "constant")
    moved = theirs.rotate(numbers, 31, order=0, mode=mode, cval=-1).ravel().tolist()
    for array in (labels, torch.from_numpy(labels), da.from_array(labels, 4)):
        got = np.asarray(ours.rotate(array, 31, order=0, **options))
        assert got.dtype == options.get("output", "uint64")
        assert got.ravel().tolist() == [outside if n < 0 else 2**60 + n for n in moved]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4,), {}),
        ((4, 4), {"axes": (0, 1, 2)}),
        ((4, 4), {"axes": (0, 0.5)}),
        ((4, 4), {"axes": (0, 2)}),
        ((4, 4), {"order": 6}),
        ((4, 4), {"mode": "edge"}),
        ((4, 4), {"output": np.empty((4, 4))}),
        ((4, 4), {"output": "U1"}),
    ],
)
def test_the_errors_are_scipys(shape, options):
    with pytest.raises((ValueError, RuntimeError)) as error:
        theirs.rotate(np.ones(shape), 30, **options)
    with pytest.raises(error.type, match=str(error.value)):
        ours.rotate(np.ones(shape), 30, **options)


def test_a_call_that_was_made_before_is_the_same_call(noise, monkeypatch):
    monkeypatch.setattr(ours, "_known", {})
    x = noise(33, 40)
    variants = [
        {},
        {"reshape": False},
        {"cval": 2.5},
        {"axes": (0, -1), "mode": "mirror"},
        {"output": np.float64, "order": 1},
        {"output": np.empty((33, 40)), "reshape": False},
    ]
    for angle in (31, 31.1, np.float64(75)):
        for options in variants:
            got = ours.rotate(x, angle, **options).copy()
            np.testing.assert_allclose(got, theirs.rotate(x, angle, **options), atol=1e-9)
    assert len(ours._known) == 10  # Four of them have other sides at the last angle.
    for image in (np.asfortranarray(x), x.astype(">f8"), np.tile(x, 2)[:, ::2]):
        np.testing.assert_allclose(ours.rotate(image, 31), theirs.rotate(image, 31), atol=1e-9)
    right, own = ours.rotate(x, 31, reshape=False, order=1, output=x.copy()), x.copy()
    np.testing.assert_array_equal(ours.rotate(own, 31, reshape=False, order=1, output=own), right)
    np.testing.assert_equal(*(ours.rotate_adjoint(x, 31, (20, 30)) for _ in range(2)))
    with pytest.raises(TypeError):
        ours.rotate(x, 31, order=3.0)
    with pytest.raises(ValueError, match="finite"):
        ours.rotate(x, np.nan, reshape=False)
    with pytest.raises(RuntimeError, match="output shape"):
        ours.rotate(x, 31, output=np.empty((40, 33)), reshape=False)
    for _ in range(2):
        with pytest.warns(UserWarning, match="promoting"):
            ours.rotate(x + 1j, 31, output=np.float64, order=1)
