"""Written derivative rules for torch, in terms of a backend's four operators.

With `A` the rotation and `T(d)` its derivative along `d` = (angle, centre row, centre column), the
rules of `A`, `A^T`, `T` and `T^T` need only each other. So derivatives by the image exist to any
order, and autograd never sees a kernel, an allocation or an FFT.
"""

import cmath
from typing import Any, NamedTuple

import torch
from torch.autograd.forward_ad import unpack_dual

from rotadj import _workarounds
from rotadj._arguments import Call, as_geometry, choose_backend
from rotadj._arrays import TORCH
from rotadj._backend import DTYPES
from rotadj._layout import LAST_AXES, Layout, Shape, broadcast
from rotadj._staging import execute

TRANSPOSE = {
    "forward": "adjoint",
    "adjoint": "forward",
    "tangent": "tangent_adjoint",
    "tangent_adjoint": "tangent",
}
SECOND_DERIVATIVE = "rotadj has no second derivative by the angle or the centre"


class Settings(NamedTuple):
    op: str
    method: str
    backend: str | None
    fill: Any
    batch: Shape
    """The result's. The adjoints sum down to it."""

    def to(self, op: str, batch: Shape) -> "Settings":
        return self._replace(op=op, fill=0, batch=tuple(batch))


def operate(settings: Settings, x: Any, angle: Any, center: Any, direction: Any = None) -> Any:
    """Apply an operator to `(..., H, W)`, differentiably. The geometry is float64."""
    if not is_watched(x, angle, center, direction):
        return _compute(x, angle, center, direction, *settings)
    if direction is not None:
        angle, center = _Once.apply(angle), _Once.apply(center)
    return _Operator.apply(x, angle, center, direction, _Opaque(settings))


def is_recorded(tensor: Any) -> bool:
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return needs_grad or unpack_dual(tensor).tangent is not None


def is_watched(*values: Any) -> bool:
    """Whether autograd, a transform or a tracer must see an operation on these."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return is_traced(*tensors) or any(map(is_recorded, tensors))


def is_traced(*tensors: Any) -> bool:
    plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_meta for t in tensors)
    return not plain or _workarounds.torch_is_tracing(tensors)


class _Opaque:
    """Hides a tuple from torch.func, which would take it apart."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings


@torch.library.custom_op(
    "rotadj::operate",
    mutates_args=(),
    schema="(Tensor x, Tensor angle, Tensor center, Tensor? direction, str op, str method,"
    " str? backend, str fill, SymInt[] batch) -> Tensor",
)
def _kernel(
    x: Any,
    angle: Any,
    center: Any,
    direction: Any,
    op: str,
    method: str,
    backend: Any,
    fill: str,
    batch: Any,
) -> Any:
    value = complex(fill) if x.is_complex() else float(fill) if x.is_floating_point() else int(fill)
    return _compute(x, angle, center, direction, op, method, backend, value, batch)


def _compute(x: Any, angle: Any, center: Any, direction: Any, *settings: Any) -> Any:
    op, method, backend, fill, batch = settings
    dtype, device, sides = TORCH.dtype(x), TORCH.device(x), tuple(x.shape[-2:])
    result = x.new_empty((*batch, *sides))
    layout = Layout(LAST_AXES, sides, _full_batch(x, angle, center, direction), result.shape)
    chosen = choose_backend(backend, device, op, method, dtype)
    geometry = as_geometry(angle, "angle"), as_geometry(center, "center"), direction
    arrays = x, result
    if device == "cpu" and chosen.arrays == "numpy" and dtype in DTYPES and TORCH.is_plain(x):
        arrays = TORCH.to_numpy(x), result.numpy()  # Staging has fewer questions for these.
    execute(Call(op, method, chosen, layout, dtype, *geometry, fill), *arrays)
    return result


@_kernel.register_fake
def _(x: Any, *arguments: Any) -> Any:
    return x.new_empty((*arguments[-1], *x.shape[-2:]))


def _full_batch(x: Any, angle: Any, center: Any, direction: Any) -> Shape:
    moving = () if direction is None else direction.shape[:-1]
    batch = tuple(x.shape[:-2])
    for shape in (angle.shape, center.shape[:-1], moving):
        batch = broadcast(batch, tuple(shape), "the geometry")
    return batch


def remember(ctx: Any, settings: Settings, x: Any, *geometry: Any) -> None:
    """Keep in `ctx` what the two rules need."""
    ctx.settings, ctx.source_batch = settings, x.shape[:-2]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, *geometry)
    ctx.save_for_forward(x, *geometry)


def pull_back(ctx: Any, grad: Any, *saved: Any) -> tuple[Any, ...]:
    """The reverse rule. Under a checkpoint the `saved` tensors can be read from `ctx` only once."""
    x, angle, center, direction = saved
    settings, needs = ctx.settings, ctx.needs_input_grad
    by_x = by_angle = by_center = by_direction = None
    if grad is None:
        return (None,) * 5
    if needs[0]:
        transposed = settings.to(TRANSPOSE[settings.op], ctx.source_batch)
        by_x = _operate_and_sum(transposed, grad, angle, center, direction)

    def rates(*components: int) -> Any:
        return torch.stack([_rate(settings, x, grad, angle, center, k) for k in components], -1)

    if direction is None:
        by_angle = _summed_like(rates(0)[..., 0], angle) if needs[1] else None
        by_center = _summed_like(rates(1, 2), center) if needs[2] else None
    else:
        # These zeros reach nobody: they go to `_Once`, which raises if they are asked for.
        by_angle, by_center = torch.zeros_like(angle), torch.zeros_like(center)
        by_direction = _summed_like(rates(0, 1, 2), direction) if needs[3] else None
    return by_x, by_angle, by_center, by_direction, None


def push_forward(ctx: Any, dx: Any, dangle: Any, dcenter: Any, ddirection: Any, _: None) -> Any:
    if _workarounds.torch_transforms().count("Jvp") > 1:
        raise NotImplementedError("rotadj cannot nest forward mode: torch would drop a tangent")
    x, angle, center, direction = ctx.saved_tensors
    settings, terms = ctx.settings, []
    if not (x.is_floating_point() or x.is_complex()):
        return None
    if dx is not None:
        terms.append(operate(settings._replace(fill=0), dx, angle, center, direction))
    if dangle is not None or dcenter is not None:
        dangle = torch.zeros_like(angle) if dangle is None else dangle
        dcenter = torch.zeros_like(center) if dcenter is None else dcenter.to(dangle.device)
        parts = torch.broadcast_tensors(dangle, *dcenter.to(dangle.device).unbind(-1))
        ddirection = torch.stack(parts, -1)
    if ddirection is not None:
        op = "tangent_adjoint" if settings.op.endswith("adjoint") else "tangent"
        moving = _less_fill(x, settings.fill)
        terms.append(operate(settings.to(op, settings.batch), moving, angle, center, ddirection))
    return sum(terms[1:], terms[0])


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(x: Any, angle: Any, center: Any, direction: Any, hidden: _Opaque) -> Any:
        op, method, backend, fill, batch = hidden.settings
        if not is_traced(x, angle, center):
            return _compute(x, angle, center, direction, *hidden.settings)
        # As text, because no type in a schema holds both a 64-bit integer and a complex number.
        return _kernel(x, angle, center, direction, op, method, backend, repr(fill), batch)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        remember(ctx, inputs[-1].settings, *inputs[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return pull_back(ctx, grad, *ctx.saved_tensors)

    jvp = staticmethod(push_forward)

    @staticmethod
    def vmap(info: Any, dims: Any, *inputs: Any) -> tuple[Any, int]:
        *tensors, hidden = inputs
        settings, trailing = hidden.settings, (2, 0, 1, 1)
        entries = list(zip(tensors, dims, trailing, strict=False))
        rank = max(t.ndim - own - (dim is not None) for t, dim, own in entries if t is not None)
        rank = max(rank, len(settings.batch))

        def leading(tensor: Any, dim: int | None, own: int) -> Any:
            if dim is None:
                return tensor
            return tensor.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 + own - tensor.ndim))]

        batch = (info.batch_size, *[1] * (rank - len(settings.batch)), *settings.batch)
        result = operate(settings._replace(batch=batch), *[leading(*entry) for entry in entries])
        return result.reshape(info.batch_size, *settings.batch, *result.shape[-2:]), 0


class _Once(torch.autograd.Function):
    """The identity, which refuses to be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Any) -> Any:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        raise NotImplementedError(SECOND_DERIVATIVE)

    jvp = backward


def _operate_and_sum(settings: Settings, x: Any, *geometry: Any) -> Any:
    """Only the adjoints can sum inside the kernel."""
    if settings.op.endswith("adjoint"):
        return operate(settings, x, *geometry)
    whole = operate(settings._replace(batch=_full_batch(x, *geometry)), x, *geometry)
    return whole.sum_to_size(*settings.batch, *x.shape[-2:])


def _rate(settings: Settings, x: Any, grad: Any, angle: Any, center: Any, component: int) -> Any:
    """For each image, `Re <grad, T(e) x>` along the unit direction `e`, or that with `T^T`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    x, grad = _less_fill(x.to(wide), settings.fill), grad.to(wide)
    if settings.op.endswith("adjoint"):
        x, grad = grad, x
    unit = torch.eye(3, dtype=torch.float64, device="cpu")[component]
    tangent = settings.to("tangent", _full_batch(x, angle, center, None))
    change = operate(tangent, x, angle, center, unit)
    product = change * grad.conj() if is_watched(change, grad) else change.mul_(grad.conj())
    return product.real.sum((-2, -1)).to(torch.float64)


def _less_fill(x: Any, fill: Any) -> Any:
    """The weights sum to 1, so `x` continued by `fill` moves as `x - fill` continued by 0 does.

    Outputs that a NaN or infinite fill reaches have no derivative, and it leaves the rest alone.
    """
    return x - fill if fill != 0 and cmath.isfinite(fill) else x


def _summed_like(gradient: Any, value: Any) -> Any:
    return gradient.sum_to_size(value.shape).to(value.device)
