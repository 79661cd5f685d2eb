import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from rotadj import Projection, Rotation, rotate, rotate_adjoint, rotate_dangle
from rotadj._frontends import derivatives, tensors
from rotadj.extend import rotate_in_plain_torch, thread_limit

FUNCTIONS = {
    "rotate": rotate,
    "adjoint": lambda y, angle, **options: rotate_adjoint(
        y, angle, input_shape=y.shape[1:], **options
    ),
}


@pytest.fixture
def leaves(noise):
    values = noise(2, 4, 5, dtype="complex128"), [0.4, -2.1], [1.3, 2.2]
    return [torch.tensor(np.array(value), requires_grad=True) for value in values]


def loss(x, angle, center, turn=rotate):
    return (turn(x, angle, center=center).abs() ** 2 * torch.arange(5)).sum()


def plainly(x, angle, center):
    poses = torch.cat([angle[:, None], center.expand(2, 2), angle.new_zeros(2, 2)], 1)
    return rotate_in_plain_torch(x, poses, "bilinear", x.shape[1:])


@pytest.mark.parametrize(
    ("name", "fast"),
    [
        ("numba-cpu", False),
        ("torch", True),
        pytest.param("torch", False, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("method", ["bilinear", "bicubic", "fft"])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.slow
def test_full_gradcheck(leaves, function, method, name, fast):
    def turn(x, angle, center):
        return function(x, angle, center=center, method=method, backend=name)

    assert gradcheck(turn, leaves, check_forward_ad=True, fast_mode=fast)


@pytest.mark.parametrize("angles", [(), (1, 3), (2, 1), (2, 3)])
@pytest.mark.parametrize("function", [rotate, rotate_adjoint])
@pytest.mark.parametrize("method", ["nearest", "bilinear", "fft"])
def test_numbers_for_a_centre_give_the_gradients_that_a_tensor_gives(
    noise, function, angles, method
):
    x, seed = (torch.tensor(noise(2, 3, 5, 4, dtype="complex128")).mT.conj() for _ in range(2))
    leaves, found = (x.requires_grad_(), torch.tensor(noise(*angles), requires_grad=True)), {}
    for center in (1, 2.5), torch.tensor([1, 2.5]):
        turned = function(*leaves, center=center, method=method)
        found[isinstance(center, tuple)] = turned, grad(turned, leaves, seed)
    torch.testing.assert_close(found[True], found[False], rtol=1e-12, atol=1e-12)


def test_every_mode_about_a_named_centre(leaves):
    x, angle, _ = leaves
    assert gradcheck(rotate, (x, angle), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(lambda x: rotate(x, 0.4), x, check_fwd_over_rev=True)
    assert gradcheck(lambda x: grad(loss(x, angle, "middle"), angle, create_graph=True), x)
    for again in (False, True):
        total = checkpoint(loss, x, angle, "middle", use_reentrant=False)
        expected = grad(loss(x, angle, torch.tensor([1.5, 2])), (x, angle))
        torch.testing.assert_close(grad(total, (x, angle), create_graph=again), expected)


def test_gradcheck_with_axes_fill_and_a_broadcast(noise):
    x, angle, row = (
        torch.tensor(v, requires_grad=True) for v in (noise(4, 5, 2), noise(3, 1), np.array(1.7))
    )

    def turn(x, angle, row):
        return rotate(x, angle, center=(row, 2.1), axes=(1, 0), fill=2.5)

    assert gradcheck(turn, (x, angle, row), check_forward_ad=True, check_batched_grad=True)


def test_double_backward_by_the_image(leaves):
    x, angle, center = leaves
    assert gradgradcheck(lambda x: rotate(x, angle, center=center), x, check_fwd_over_rev=True)
    assert gradcheck(lambda x: grad(loss(x, angle, center), angle, create_graph=True), x)
    assert gradcheck(lambda a: grad(loss(x, a, center), x, create_graph=True), angle)
    assert gradcheck(lambda x: rotate_dangle(x, angle.detach()), x, check_forward_ad=True)


def test_transforms_agree_with_plain_torch(leaves):
    expected = grad(loss(*leaves, plainly), leaves)
    x, angle, center = (leaf.detach() for leaf in leaves)
    torch.testing.assert_close(func.grad(loss, (0, 1, 2))(x, angle, center), expected)
    torch.testing.assert_close(func.jacfwd(lambda a: loss(x, a, center))(angle), expected[1])
    torch.testing.assert_close(func.jacrev(lambda c: loss(x, angle, c))(center), expected[2])
    each = func.vmap(func.grad(loss, (0, 1)), (0, 0, None))(x, angle, center)
    torch.testing.assert_close(each, expected[:2])
    fan = func.vmap(lambda a: rotate(x, a), out_dims=1)(angle)
    torch.testing.assert_close(fan, rotate(x[:, None], angle[None]))
    hessians = (func.hessian(loss)(x.real, angle, center, turn) for turn in (rotate, plainly))
    torch.testing.assert_close(*hessians)


SECOND_DERIVATIVES = {
    "backward": lambda f, a: grad(grad(f(a.requires_grad_()), a, create_graph=True)[0], a),
    "grad-grad": lambda f, a: func.grad(func.grad(f))(a),
    "hessian": lambda f, a: func.hessian(f)(a),
    "jvp-jvp": lambda f, a: func.jacfwd(func.jacfwd(f))(a),
    "grad-jvp": lambda f, a: func.jacrev(func.jacfwd(f))(a),
}


@pytest.mark.parametrize("second", SECOND_DERIVATIVES.values(), ids=SECOND_DERIVATIVES)
def test_a_second_derivative_by_the_angle_raises(noise, second):
    x = torch.tensor(noise(4, 5))
    with pytest.raises(NotImplementedError, match="rotadj"):
        second(lambda angle: rotate(x, angle, method="bicubic").sum(), torch.tensor(0.4).double())


@pytest.mark.slow
def test_compile_gives_the_same_gradients(leaves):
    compiled = torch.compile(loss, fullgraph=True)
    torch.testing.assert_close(grad(compiled(*leaves), leaves), grad(loss(*leaves), leaves))


def test_compile_takes_new_angles_shapes_and_strides(noise):
    def there_and_back(x, angle):
        return (
            rotate_adjoint(rotate(x.mT, angle, center=(2, 1.5)), angle, input_shape=x.mT.shape) * 2
        )

    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager")
    for n in range(12):  # More than the limit on recompiles.
        x = torch.tensor(noise(4 + n, 6))
        torch.testing.assert_close(compiled(x, 0.1 * n), there_and_back(x, 0.1 * n))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex64])
def test_gradients_keep_their_dtype(dtype):
    def gradients(dtype):
        x = torch.arange(20.0).reshape(4, 5).to(dtype).requires_grad_()
        angle = torch.tensor(0.3, requires_grad=True)
        return grad(rotate(x, angle).sum().abs(), (x, angle))

    by_x, by_angle = gradients(dtype)
    assert (by_x.dtype, by_angle.dtype) == (dtype, torch.float32)
    right = gradients(torch.float64)
    assert right[0].min() > 0.3 < abs(right[1])
    torch.testing.assert_close((by_x.real.double(), by_angle), right, rtol=4e-3, atol=0)


def test_backward_saves_no_grid_and_skips_what_is_not_needed(monkeypatch):
    ops, saved = [], []
    for owner, name in (derivatives, "compute"), (derivatives, "all_rates"), (tensors, "compute"):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda op, *a, own=own: ops.append(op[0]) or own(op, *a))
    for x_needs, work, most in ((True, "adjoint", 0), (False, "tangent", 64)):
        x, angle = (
            torch.ones(8, 8, requires_grad=x_needs),
            torch.tensor(0.3, requires_grad=not x_needs),
        )
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.numel()) or t, lambda t: t
        ):
            turned = rotate(x, angle)
        turned.sum().backward()
        assert (ops, max(saved, default=0)) == (["forward", work], most)
        ops.clear()


def test_a_pose_that_changes_after_the_forward_does_not_change_the_gradient():
    x, upstream, angle = torch.rand(9, 8, requires_grad=True), torch.rand(9, 8), torch.tensor([0.3])
    turned, right = rotate(x, angle), rotate_adjoint(upstream, angle)[0]
    angle += 1
    torch.testing.assert_close(torch.autograd.grad(turned, x, upstream[None])[0], right)


@pytest.mark.parametrize("fill", [0, 1])
def test_a_hook_outlives_an_edit_in_place(fill):
    turned, seen = rotate(torch.ones(3, 3, requires_grad=True), 0.3, fill=fill), []
    turned.register_hook(seen.append)
    turned.mul_(2).sum().backward()
    assert [gradient.sum() for gradient in seen] == [18]


def test_nearest_has_a_zero_derivative():
    angle = torch.tensor(0.3, requires_grad=True)
    assert grad(rotate(torch.rand(5, 5), angle, method="nearest").sum(), angle)[0] == 0


def test_out_and_autograd():
    x, out = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3)
    with pytest.raises(ValueError, match="out cannot be used while autograd"):
        rotate(x, 0.3, out=out)
    product = (x * out).sum()
    with torch.no_grad():
        rotate(x, 0.3, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.backward()


def test_a_nan_angle_is_refused_under_autograd_too():
    with pytest.raises(ValueError, match="angle must be finite"):
        rotate(torch.ones(3, 3), torch.tensor(np.nan, requires_grad=True))


@pytest.mark.parametrize("operator", [Rotation, Projection])
def test_an_operator_is_fitted_by_its_parameter(operator):
    rows, columns = torch.meshgrid(*[torch.arange(12.0).double()] * 2, indexing="ij")
    x = torch.exp(-((rows - 5) ** 2 + (columns - 5) ** 2) / 8)
    observed = operator(x.shape, [0.3, 1.0], shift=(0, 1.5), backend="reference")(x)
    shift = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))
    op = operator(x.shape, [0.3, 1.0], shift=shift, backend="reference")
    for _ in range(8):
        error = (op(x) - observed).square().sum()
        with torch.no_grad():
            shift -= 4 * grad(error, shift)[0] / observed.square().sum()
    assert shift[1].item() == pytest.approx(1.5, abs=0.01)


@pytest.mark.parametrize("operator", [Rotation, Projection])
def test_an_operator_follows_only_what_requires_a_gradient(noise, operator):
    angle, row = (torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (0.1, 1))
    x, column, shift = torch.tensor(noise(4, 5)), torch.tensor(2.0), torch.tensor([0.5, 1.0])
    with torch.no_grad():
        op = operator(x.shape, angle, center=(row, column), shift=shift, backend="reference")
        for each in (angle, row, column, shift):
            each += 0.25
    right = operator(x.shape, 0.35, center=(1.25, 2), shift=(0.5, 1), backend="reference")
    torch.testing.assert_close(op.H(op(x)), right.H(right(x)))
    assert all(grad(op.H(op(x)).sum(), (angle, row)))
    np.testing.assert_allclose(op.to_scipy() @ x.numpy().ravel(), right(x).ravel(), atol=1e-12)

    def total(angle):
        return operator(x.shape, angle, backend="reference")(x).sum()

    torch.testing.assert_close(func.grad(total)(angle), grad(total(angle), angle)[0])


@pytest.mark.parametrize(
    ("method", "dtype", "mode"),
    [
        ("bilinear", "float32", "constant"),
        pytest.param("bilinear", "complex128", "reflect", marks=pytest.mark.slow),
        pytest.param("bicubic", "float64", "constant", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("function", [rotate, rotate_adjoint])
def test_one_pass_gives_the_gradient_by_the_whole_pose(noise, function, method, dtype, mode):
    """At angle 0 the samples are on kinks. A NaN with no upstream gradient adds nothing."""
    x, seed = (noise(*shape, dtype=dtype) for shape in ((2, 3, 70, 139), (2, 3, 70, 139)))
    pose = np.array([[0.0], [2.3]]), np.array([30.0, 61.5]), noise(1, 3, 2).round(0)
    if function is rotate:
        x[1, 1, 40, 50] = np.nan
        spoiled = rotate(x, pose[0], center=pose[1], shift=pose[2], method="bicubic", mode=mode)
        seed[np.isnan(spoiled)] = 0
    found = []
    for name, threads in (("reference", 1), (None, 1), (None, 3)):
        angle, center, shift = leaves = [torch.tensor(each, requires_grad=True) for each in pose]
        options = {"center": center, "shift": shift, "method": method, "mode": mode}
        with thread_limit(threads):
            turned = function(torch.tensor(x), angle, backend=name, **options)
            found.append(
                torch.cat([each.ravel() for each in grad(turned, leaves, torch.tensor(seed))])
            )
    bound = (1e-5 if dtype == "float32" else 1e-11) * found[0].abs().max()
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=bound)
    assert torch.equal(found[1], found[2])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize(
    ("shape", "poses"),
    [((2, 8), (2, 1)), ((1, 8), (2, 1)), ((16,), ()), ((2, 8), (1, 8)), ((3, 6), (3, 1))],
)
def test_channels_that_share_a_pose_all_add_to_its_gradient(noise, shape, poses, mode):
    x = torch.tensor(noise(*shape, 70, 21, dtype="float32"))
    seed = torch.tensor(noise(*np.broadcast_shapes(shape, poses), 70, 21, dtype="float32"))
    angle = torch.tensor(np.arange(np.prod(poses)).reshape(poses) * 2.3, requires_grad=True)
    shift = torch.tensor([0.3, -1.0], dtype=torch.float64, requires_grad=True)
    right, got = (
        grad(rotate(x, angle, shift=shift, mode=mode, backend=name), (angle, shift), seed)
        for name in ("reference", None)
    )
    torch.testing.assert_close(got, right, rtol=0, atol=1e-5 * right[0].abs().max().item())


@pytest.mark.parametrize("records", [False, True])
def test_channels_last_and_torchvisions_types_are_kept(noise, monkeypatch, records):
    # torchvision's own start needs its compiled operators, which may be for another build of torch.
    monkeypatch.setitem(sys.modules, "torchvision", module_from_spec(find_spec("torchvision")))
    tv_tensors = import_module("torchvision.tv_tensors")
    x = torch.tensor(noise(2, 3, 5, 6), requires_grad=records)
    turned = rotate(x.contiguous(memory_format=torch.channels_last), 0.4)
    assert turned.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(turned, rotate(x, 0.4))
    for kind in (tv_tensors.Image, tv_tensors.Mask):
        turned = rotate(kind(x), 0.4)
        assert (type(turned), turned.requires_grad) == (kind, records)
        torch.testing.assert_close(turned.as_subclass(torch.Tensor), rotate(x, 0.4))


@pytest.mark.slow
def test_an_eager_call_does_not_import_dynamo(python):
    python("""
        import sys, torch, rotadj
        angle = torch.tensor(0.3, requires_grad=True)
        rotadj.rotate(torch.ones(4, 4, requires_grad=True), angle).sum().backward()
        rotadj.ndimage.rotate(torch.ones(4, 4), 30, order=1)
        assert "torch._dynamo" not in sys.modules
    """)


def test_a_pose_in_tuples_may_have_a_batch(noise):
    y, center = torch.tensor(noise(4, 5)), torch.tensor([1.5, 2.0], requires_grad=True)
    angles, shifts = (0.3, 0.7), ((1, 0.5), (0, -1))
    for function in (rotate, rotate_adjoint):
        found = [
            grad(
                function(y, kind(angles), center=center, shift=kind(shifts)).square().sum(), center
            )
            for kind in (tuple, np.array)
        ]
        torch.testing.assert_close(*found)
