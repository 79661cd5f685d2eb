"""JAX arrays under JAX's transforms. No other test file imports JAX.

JAX compiles each operation for each new shape, so the tests share their shapes, and most use `jit`.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import rotadj
from rotadj import Rotation, ndimage, project, project_adjoint, rotate, rotate_adjoint
from rotadj_harness import check_gradient, check_operator

SHAPE = 2, 4, 5
slow = partial(pytest.param, marks=pytest.mark.slow)
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def posed(function, **options):
    def call(x, angle, center, shift):
        pose = {"center": center, "shift": shift, "method": "bicubic", "backend": "reference"}
        return function(x, angle, **pose | options)

    return call


FUNCTIONS = {
    "rotate": posed(rotate, output_shape=(3, 6), fill=[1.5, -2]),
    "rotate in a mode": posed(rotate, axes=(2, 1), mode="reflect", method="spline3"),
    "rotate by fft": posed(rotate, method="fft"),
    "rotate_adjoint": posed(rotate_adjoint, input_shape=(3, 6), mode="edge"),
    "project": lambda x, angle, *pose: posed(project, detectors=7)(x, angle[None], *pose),
    "project_adjoint": lambda y, *pose: posed(project_adjoint, input_shape=(3, 6))(y[:, 0], *pose),
}
QUICK = "rotate", "project_adjoint"
each_function = pytest.mark.parametrize("name", [n if n in QUICK else slow(n) for n in FUNCTIONS])


@pytest.fixture
def doubles():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def inputs(noise):
    return noise(*SHAPE, dtype="complex128"), np.array([0.4, -2.1]), noise(2) + 2, noise(2, 2)


@each_function
def test_jax_torch_and_central_differences_agree(doubles, noise, inputs, name):
    function, steps = FUNCTIONS[name], [noise(*v.shape, dtype=v.dtype) for v in inputs]
    weights = noise(*function(*inputs).shape, dtype="complex128")

    def moved(by):
        return function(*(value + by * step for value, step in zip(inputs, steps, strict=True)))

    def loss(*values):
        return (function(*values) * weights).real.sum()

    @jax.jit
    def derivatives(values, steps):
        return jax.jvp(function, values, steps), jax.grad(loss, range(4))(*values)

    (result, tangent), gradients = derivatives(list(inputs), steps)
    change = (moved(1e-6) - moved(-1e-6)) / 2e-6
    np.testing.assert_allclose(result, moved(0), atol=1e-13, strict=True)
    np.testing.assert_allclose(tangent, change, atol=1e-6)
    slope = sum((np.array(g) * step).real.sum() for g, step in zip(gradients, steps, strict=True))
    assert slope == pytest.approx((change * weights).real.sum(), abs=1e-6)

    leaves = [torch.tensor(value, requires_grad=True) for value in inputs]
    theirs = torch.autograd.grad((function(*leaves) * torch.tensor(weights)).real.sum(), leaves)
    for gradient, their in zip(gradients, theirs, strict=True):
        np.testing.assert_allclose(gradient, their.numpy().conj(), atol=1e-11, strict=True)


@each_function
def test_vmap_is_a_loop(doubles, inputs, name):
    function, (x, angle, center, shift) = FUNCTIONS[name], inputs
    many = np.stack([x, 2j * x, x[::-1]], -1), np.stack([center, center + 1, -center])

    @jax.jit
    def mapped(images, centers):
        both = jax.vmap(function, (-1, None, 0, None))(images, angle, centers, shift)
        return both, jax.vmap(lambda c: function(images[..., 0], angle, c, shift))(centers)

    both, alone = map(np.array, mapped(*many))
    for n, center in enumerate(many[1]):
        np.testing.assert_allclose(both[n], function(many[0][..., n], angle, center, shift))
        np.testing.assert_allclose(alone[n], function(x, angle, center, shift))


def test_the_linear_transpose_is_the_adjoint(doubles, noise):
    x, y = noise(4, 5, dtype="complex128"), noise(2, 3, 6, dtype="complex128")
    op = Rotation(x.shape, [0.4, 2.0], output_shape=(3, 6), mode="wrap", backend="reference")
    for function, transposed, like, given in ((op, op.H, x, y), (op.H, op, y, x)):
        (got,) = jax.jit(jax.linear_transpose(function, like))(given)
        np.testing.assert_allclose(got, transposed(given), atol=1e-13)


@pytest.mark.slow
def test_transforms_nest(doubles, inputs):
    (x, angle, center, shift), turn = inputs, FUNCTIONS["rotate"]

    def loss(x, angle):
        return (abs(turn(x, angle, [center[0], angle[0]], shift)) ** 2).sum()

    def differences(function):
        steps = 1e-6 * np.eye(2)
        return np.stack([(function(angle + d) - function(angle - d)) / 2e-6 for d in steps], -1)

    x, by_image = x.real, jax.jit(jax.grad(loss))
    mixed = differences(partial(by_image, x))
    np.testing.assert_allclose(jax.jit(jax.jacfwd(by_image, 1))(x, angle), mixed, atol=1e-6)
    other_way = jax.jit(jax.jacrev(jax.jacfwd(loss, 1)))(x, angle)
    np.testing.assert_allclose(np.moveaxis(other_way, 0, -1), mixed, atol=1e-6)
    each = jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss), 1), (None, 0)))(x, angle[None])
    np.testing.assert_allclose(each[0], differences(partial(loss, x)), atol=1e-6)
    hessian = np.array(jax.jit(jax.hessian(loss))(x, angle))
    change = by_image(x + 1, angle) - by_image(x, angle)  # The loss is quadratic in the image.
    np.testing.assert_allclose(hessian.sum((-3, -2, -1)), change, atol=1e-11)


def test_an_eager_call_gives_numpys_bits_in_a_jax_array(noise):
    """An angle that is given as a number keeps its float64, although JAX has only float32."""
    x, calls = noise(4, 5, dtype="float32"), (rotate, rotate_adjoint, rotadj.rotate_dangle, project)
    for call in (*calls, partial(ndimage.rotate, order=1)):
        got = call(jnp.asarray(x), 1000.1)
        assert isinstance(got, jax.Array)
        np.testing.assert_array_equal(got, call(x, 1000.1), strict=True)
    out = np.empty_like(x)
    assert rotate(jnp.asarray(x), 0.3, out=out) is out
    np.testing.assert_array_equal(out, rotate(x, 0.3))


@pytest.mark.parametrize(
    ("given", "options", "result"),
    [
        ("int32", {"method": "nearest"}, "int32"),
        ("int32", {}, "float32"),
        ("bfloat16", {}, "bfloat16"),
        slow("float16", {}, "float16"),
        slow("float32", {"dtype": jnp.uint8, "fill": 7}, "uint8"),
        slow("uint8", {"dtype": jnp.bfloat16}, "bfloat16"),
    ],
)
def test_dtypes(given, options, result):
    x, options = np.arange(20).reshape(4, 5), options | {"backend": "reference"}
    got = jax.jit(partial(rotate, angle=0.3, **options))(x.astype(given))
    right = rotate(x, 0.3, **options | {"dtype": result if "int" in result else None})
    np.testing.assert_array_equal(got, right.astype(result), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_ndimage_has_derivatives_by_image_and_degrees(doubles, noise, mode):
    x, options = noise(4, 5), {"order": 1, "mode": mode}
    y = ndimage.rotate(x, 25.0, **options)
    np.testing.assert_allclose(jax.jit(lambda x: ndimage.rotate(x, 25.0, **options))(x), y)
    by_x, by_angle = jax.vjp(partial(ndimage.rotate, **options), jnp.asarray(x), 25.0)[1](y)
    back = ndimage.rotate_adjoint(jnp.asarray(y), 25.0, x.shape, **options)
    np.testing.assert_allclose(by_x, back, atol=1e-13)
    change = ndimage.rotate(x, 25 + 1e-6, **options) - ndimage.rotate(x, 25 - 1e-6, **options)
    assert by_angle == pytest.approx(np.vdot(change, y) / 2e-6, abs=1e-7)


def test_an_operator_follows_a_traced_pose(noise):
    x = noise(4, 5, dtype="float32")
    got = jax.jit(lambda x, s: Rotation(x.shape, 0.3, shift=(1, s))(x))(x, 0.5)
    np.testing.assert_array_equal(got, rotate(x, 0.3, shift=(1, 0.5)))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, a: rotate(x, a, output_shape="expand"), ValueError, "expand.* traced"),
        (lambda x, a: Rotation(x.shape, a, output_shape="expand"), ValueError, "expand.* traced"),
        (lambda x, a: ndimage.rotate(x, a), ValueError, "reshape=True.* traced"),
        (lambda x, a: rotate(x, a, fill=a), TypeError, "fill is being traced"),
        (lambda x, a: rotate(x, a, out=x), TypeError, "out cannot be used with JAX"),
        (lambda x, a: rotate(np.ones((4, 5)), a), TypeError, "image must be a JAX array too"),
        (lambda x, a: rotate(x, a, shift=x), ValueError, r"shift must have shape \(..., 2\)"),
        (lambda x, a: rotate(x, np.nan), ValueError, "angle must be finite"),
        (lambda x, a: jax.hessian(rotate, 1)(x, a), NotImplementedError, "no second derivative"),
        (
            lambda x, a: jax.linear_transpose(partial(rotate, x), a)(x),
            NotImplementedError,
            "linear in the image",
        ),
    ],
)
def test_what_cannot_be_traced_is_named(call, error, words):
    with pytest.raises(error, match=words):
        jax.eval_shape(call, np.ones((4, 5), "float32"), 0.3)


@pytest.mark.parametrize("dtype", ["complex64", slow("bfloat16")])
def test_check_operator(dtype):
    forward, adjoint, inverse = (
        jax.jit(partial(function, angle=angle, backend="reference"))
        for function, angle in ((rotate, 0.5), (rotate_adjoint, 0.5), (rotate, -0.5))
    )
    check_operator(
        lambda x: forward(x.block_until_ready()), adjoint, (3, 2), dtype, arrays="jax"
    ).raise_if_failed()
    assert not check_operator(forward, inverse, (3, 2), dtype, arrays="jax").ok
    with pytest.raises(TypeError, match="jax_enable_x64"):
        check_operator(forward, adjoint, (3, 2), "float64", arrays="jax")


@pytest.mark.parametrize("dtype", ["complex64", slow("complex128")])
def test_check_gradient_takes_the_gradient_as_jax_gives_it(noise, dtype):
    @jax.jit
    def loss(x):
        return (rotate(x, 0.5, backend="reference") ** 2).real.sum()

    with jax.enable_x64(dtype == "complex128"):
        x, gradient = jnp.asarray(noise(2, 2, dtype=dtype)), jax.jit(jax.grad(loss))
        check_gradient(loss, gradient, x).raise_if_failed()
        assert not check_gradient(loss, lambda x: np.array(gradient(x)).conj(), x).ok


SHARDINGS = """
import sys
from functools import partial
import jax, jax.numpy as jnp, numpy as np, rotadj
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

random = np.random.default_rng(0)
pose = {"backend": None if sys.argv[1] == "rotate" else "reference"}
function = {
    "rotate": lambda x, a, s: rotadj.rotate(x, a, shift=s, fill=2.0, **pose),
    "rotate_adjoint": lambda x, a, s: rotadj.rotate_adjoint(x, a, center=s, **pose),
    "rotate_dangle": lambda x, a, s: rotadj.rotate_dangle(x, 0.3, **pose) * a[..., None, None],
    "project": lambda x, a, s: rotadj.project(x, a[None] if a.ndim else a, shift=s, **pose)
    .reshape(np.broadcast_shapes(x.shape[:-2], a.shape) + (6,)),
    "project_adjoint": lambda x, a, s: rotadj.project_adjoint(
        (x.sum(-2) * a[..., None])[(None,) * a.ndim], a[(None,) * a.ndim], shift=s, **pose,
        input_shape=(*np.broadcast_shapes(x.shape[:-2], a.shape), 4, 6),
    ),
    "ndimage": lambda x, a, s: rotadj.ndimage.rotate(x, 20, (-2, -1), order=1, mode="wrap")
    * a[..., None, None],
}[sys.argv[1]]
x, a, s = (jnp.asarray(random.normal(size=shape), "float32") for shape in ((4, 4, 6), 4, 2))
auto = jax.make_mesh((2, 2), ("d", "e"), axis_types=(AxisType.Auto,) * 2)
explicit = jax.make_mesh((2, 2), ("d", "e"))


def results(f, *given):
    loss = lambda *given: ((y := f(*given)) ** 2).sum((*range(y.ndim),))
    return f(*given), *jax.grad(loss, (0, 1, 2))(*given)


def check(f, plain, given, run=jax.jit):
    right = jax.jit(partial(results, function))(*plain)
    for got, want in zip(run(partial(results, f))(*given), right, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4 * (1 + abs(want).max()))


for plain, specs in (
    ((x[0], a, s), (P(), P("d"), P())),
    ((x, a[0], s), (P("d"), P(), P())),
    ((x, a, s), (P("d"), P("d"), P())),
):
    for mesh in (auto, explicit):
        given = [jax.device_put(v, NamedSharding(mesh, spec)) for v, spec in zip(plain, specs)]
        check(function, plain, given)
        mapped = partial(jax.shard_map, function, mesh=mesh, in_specs=specs, out_specs=P("d"))
        check(mapped(), plain, given)
        if sys.argv[1] == "rotate":
            check(mapped(check_vma=False), plain, given)
            check(mapped(axis_names={"d"}), plain, given)
            with jax.set_mesh(mesh):
                check(function, plain, given, run=lambda f: f)
                axes = [0 if spec else None for spec in specs]
                check(jax.vmap(function, axes), plain, given)
split = jax.device_put(x, NamedSharding(explicit, P("d", "e")))
eager = partial(rotadj.rotate, angle=0.3, **pose)
for turn in (eager, jax.jit(eager)):
    assert jax.typeof(turn(split)) == jax.typeof(split)
    np.testing.assert_array_equal(turn(split), turn(x))
"""
SHARDED = "rotate", "rotate_adjoint", "rotate_dangle", "project", "project_adjoint", "ndimage"


@pytest.mark.parametrize("name", [slow(SHARDED[0]), *map(exhaustive, SHARDED[1:])])
def test_every_sharding_gives_the_unsharded_result(python, name):
    python(SHARDINGS, name, XLA_FLAGS="--xla_force_host_platform_device_count=4")


def test_an_error_in_compiled_code_is_raised():
    with pytest.raises(jax.errors.JaxRuntimeError, match="angle must be finite"):
        jax.jit(rotate)(jnp.ones((4, 5)), jnp.nan).block_until_ready()


def test_a_call_that_means_two_things_is_refused_but_not_its_vmap():
    x, angles = jnp.ones((16, 16, 3)), jnp.ones(16)
    with pytest.raises(ValueError, match=r"axes=\(-3, -2\)"):
        rotate(x, 0.3)
    assert jax.jit(jax.vmap(project))(x, angles).shape == (16, 3)


def test_fbp_takes_traced_angles_and_has_its_transpose(noise):
    y, x, angles = (noise(*shape, dtype="float32") for shape in ((5, 7), (4, 6), (5,)))
    call = partial(rotadj.fbp, input_shape=x.shape)
    both = jax.jit(lambda y, a: (call(y, a), jax.grad(lambda y: (call(y, a) * x).sum())(y)))
    got, gradient = both(y, angles)
    np.testing.assert_allclose(got, call(y, angles), atol=1e-5, strict=True)
    assert np.vdot(gradient, y) == pytest.approx(np.vdot(got, x), abs=1e-5)


@pytest.mark.slow
def test_each_example_has_its_own_gradient_by_a_shared_angle(noise):
    x = jnp.asarray(noise(16, 4, 5, dtype="float32"))
    by_angle = jax.jit(jax.grad(lambda angle, image: (rotate(image, angle) ** 2).sum()))
    got = jax.vmap(by_angle, (None, 0))(0.4, x)
    np.testing.assert_allclose(got, [by_angle(0.4, image) for image in x], atol=1e-4)


@pytest.mark.slow
def test_the_gradient_in_one_pass_has_its_own_derivatives(doubles, noise):
    x, y = (noise(2, 4, 5, dtype="complex128") for _ in range(2))
    pose = np.array([[0.4, 0.3, -0.2], [2.1, 0.0, 1.4]])

    def results(backend):
        def by_pose(x, y, p):
            x = jnp.asarray(x)
            turn = lambda p: rotate(x, p[..., 0], shift=p[..., 1:], backend=backend)  # noqa: E731
            return jax.vjp(turn, p)[1](y)[0]

        pulled = jax.grad(lambda x, y: (by_pose(x, y, pose) ** 2).sum(), (0, 1))(x, y)
        pushed = jax.jvp(lambda x, y: by_pose(x, y, pose), (x, y), (y, x))
        return *pulled, *pushed, jax.vmap(by_pose)(x, y, pose)

    for got, right in zip(
        *(jax.jit(partial(results, b))() for b in (None, "reference")), strict=True
    ):
        np.testing.assert_allclose(got, right, atol=1e-9)


@pytest.mark.slow
def test_fbp_takes_sharded_views_and_slices(python):
    code = """
        import jax, numpy as np, rotadj
        from jax.sharding import NamedSharding, PartitionSpec as P

        y, a = np.random.default_rng(0).random((4, 2, 7), "f4"), np.arange(4, dtype="f4")[:, None]
        call = lambda y, a: rotadj.fbp(y, a, input_shape=(y.shape[1], 4, 6))
        both = lambda f: jax.jit(jax.value_and_grad(lambda y, a: (f(y, a) ** 2).sum()))
        mesh, (value, gradient) = jax.make_mesh((2,), ("d",)), both(call)(y, a)
        slices = P(None, "d"), P()
        mapped = jax.shard_map(call, mesh=mesh, in_specs=slices, out_specs=P("d"))
        for f, specs in ((call, (P("d"), P("d"))), (call, slices), (mapped, slices)):
            got = both(f)(*jax.device_put((y, a), tuple(NamedSharding(mesh, s) for s in specs)))
            np.testing.assert_allclose(got[0], value, rtol=1e-5)
            np.testing.assert_allclose(got[1], gradient, atol=1e-5)
    """
    python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2")
