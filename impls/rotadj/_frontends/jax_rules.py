"""The bridge from JAX's transforms to the derivative rules: one primitive, computed on the host.

`gathered` and `spread` let that primitive take arrays that are spread over a mesh of devices.
"""

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from rotadj._frontends import derivatives, xla
from rotadj._frontends.derivatives import Inputs, Operator
from rotadj._model.job import COLUMNS, POSE_SIZE
from rotadj._model.operation import NO_SECOND_DERIVATIVE, Operation
from rotadj._model.types import Array, DType
from rotadj._plan.arguments import read_back

if TYPE_CHECKING:
    from jax.core import ShapedArray

Item = TypeVar("Item")

_operate = Primitive("rotadj")


@dataclass(frozen=True, eq=False, repr=False)
class _Static:
    """The primitive's static parameter: all of a call but its JAX arrays."""

    operator: Operator
    constants: tuple[object, ...]
    """Image, angle, centre, shift and direction, with `...` in the place of each JAX array.

    A pose that is given as numbers stays here, and so keeps float64 where JAX has only float32.
    """
    dtype: DType
    moving: tuple[int, ...]
    """The columns of the direction that may be other than zero."""
    sums: bool = False
    """Whether the call is `all_rates`. Its `y` is then the direction, and its result one row."""

    def computed(self, operands: Sequence[Array], out: np.ndarray | None = None) -> np.ndarray:
        inputs = self.inputs(map(on_the_host, operands))
        if not self.sums:
            return derivatives.evaluate(self.operator, inputs, self.dtype, out)
        out = np.empty(self.operator.shape, self.dtype) if out is None else out
        x, *_, y = inputs.flat
        out[..., 0, :] = derivatives.all_rates(self.operator, x, y, inputs.pose)
        return out

    def placed(self, operands: Sequence[Item]) -> list[Item | None]:
        """Spread `operands` over the five inputs, with None in the place of each constant."""
        rest = iter(operands)
        return [next(rest) if each is ... else None for each in self.constants]

    def inputs(self, operands: Iterable[Array]) -> Inputs:
        rest = iter(operands)
        return Inputs.of([next(rest) if each is ... else each for each in self.constants])

    def __repr__(self) -> str:
        return f"{self.operator.method} {self.operator.operation}"


@dataclass(frozen=True)
class Jax(derivatives.Framework):
    """JAX, for the derivative rules. Its `moving` is that of the calls that it makes."""

    xp = jnp
    moving: tuple[int, ...] = ()

    def apply(
        self, operator: Operator, inputs: Inputs, dtype: DType | None = None, sums: bool = False
    ) -> jax.Array:
        image, pose, direction = inputs
        values = jnp.asarray(image), *pose, direction
        constants = tuple(... if isinstance(each, jax.Array) else each for each in values)
        static = _Static(operator, constants, dtype or values[0].dtype.name, self.moving, sums)
        return _bound([each for each in values if isinstance(each, jax.Array)], static)


def _bound(operands: Sequence[jax.Array], static: _Static) -> jax.Array:
    """Apply the primitive to operands of any sharding."""
    result = _operate.bind(*gathered(operands), static=static)
    gaps = zip(static.placed(operands), (0, 2, 1, 1, 1), strict=True)
    pairs = [(each, gap) for each, gap in gaps if each is not None and not static.sums]
    return spread(result, pairs)


def on_the_host(array: jax.Array) -> np.ndarray:
    """A JAX array's values, in a dtype of NumPy's own."""
    values = np.asarray(array)
    return read_back(values) if values.dtype.kind == "V" else values


@_operate.def_impl
def _eagerly(*operands: jax.Array, static: _Static) -> jax.Array:
    """Compute the primitive at once, outside `jit`.

    A callback would be compiled for each call, and would hide the type of an error.
    """
    place = next((each.sharding for each in operands if getattr(each, "committed", False)), None)
    place = place.update(spec=PartitionSpec()) if isinstance(place, NamedSharding) else place
    return jax.device_put(static.computed(operands), place)


@_operate.def_abstract_eval
def _described(*operands: "ShapedArray", static: _Static) -> "ShapedArray":
    """The result's abstract value. In `shard_map`, it varies between devices as operands do."""
    image, shape = operands[0], static.operator.shape
    whole = image.sharding.update(spec=PartitionSpec())
    return image.update(shape=shape, dtype=np.dtype(static.dtype), weak_type=False, sharding=whole)


def _lowered(
    context: "mlir.LoweringRuleContext", *operands: "mlir.ir.Value", static: _Static
) -> "Sequence[mlir.ir.Value]":
    """Work on XLA's own buffers, on the CPU."""
    constants = [None if each is ... else (each,) for each in static.constants]
    identity = pickle.dumps((static.operator, static.sums, constants))
    return xla.lowered(lambda *own: static.computed(own[:-1], own[-1]), identity, context, operands)


def _called_back(
    context: "mlir.LoweringRuleContext", *operands: "mlir.ir.Value", static: _Static
) -> "Sequence[mlir.ir.Value]":
    """Call back into Python from any other device, through copies on the host.

    `jax.pure_callback` of JAX 0.10 would first copy the operands on one of XLA's threads, and wait
    for ever if none is free, as on a machine with one core.
    """
    emit = partial(mlir.emit_python_callback, has_side_effect=False, returns_token=False)
    arguments = None, list(operands), context.avals_in, context.avals_out
    return emit(context, lambda *arrays: (static.computed(arrays),), *arguments)[0]


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], *, static: _Static
) -> tuple[jax.Array, jax.Array]:
    result = _operate.bind(*operands, static=static)
    given = [None if type(t) is ad.Zero or t.dtype == jax.dtypes.float0 else t for t in tangents]
    rates = static.placed(given)
    if all(rate is None for rate in rates) or not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    if static.sums:
        if any(rate is not None for rate in rates[1:4]):
            raise NotImplementedError(NO_SECOND_DERIVATIVE)
        x, *pose, y = operands
        pairs = [(rates[0], y)] * (rates[0] is not None) + [(x, rates[4])] * (rates[4] is not None)
        return result, sum(_bound([a, *pose, b], static) for a, b in pairs)
    moving = [column for n in range(3) if rates[n + 1] is not None for column in COLUMNS[n]]
    framework, inputs = Jax(tuple(moving) or static.moving), static.inputs(operands)
    return result, derivatives.push_forward(framework, static.operator, inputs, rates)


def _transposed(
    cotangent: jax.Array, *operands: jax.Array, static: _Static
) -> list[jax.Array | None]:
    """The transpose rule. A call is linear in its image, and a tangent in its direction too."""
    results: list[jax.Array | None] = [None] * len(operands)
    inputs, framework = static.inputs(operands), Jax(static.moving)
    unknown = [each for each in operands if ad.is_undefined_primal(each)]
    if len(unknown) > 1 or any(map(ad.is_undefined_primal, inputs.pose)):
        raise NotImplementedError("rotadj is linear in the image, not in angle, center or shift")
    if type(cotangent) is ad.Zero:
        return results
    rule, wanted = (framework, static.operator, inputs), unknown[0].aval
    if static.sums:
        (x, pose, y), own = inputs, 0 if ad.is_undefined_primal(inputs.image) else -1
        operation, other = (Operation.TANGENT, x) if own else (Operation.TANGENT_ADJOINT, y)
        shape = (*cotangent.shape[:-2], *wanted.shape[-2:]) if own else wanted.shape
        moved = Inputs(jnp.conj(other), pose, cotangent[..., 0, :])
        result = Jax(tuple(range(POSE_SIZE))).apply(static.operator.to(operation, shape), moved)
        results[own] = framework.sum_to(result, wanted.shape)
    elif ad.is_undefined_primal(inputs.image):
        results[0] = derivatives.pull_back(*rule, cotangent, wanted.shape)
    else:
        # JAX pairs a cotangent with a tangent without the conjugate that the rules take.
        tangent, x, y = derivatives.tangent_of(*rule, jnp.conj(cotangent))
        if derivatives.has_one_pass(tangent, x):
            row = tangent._replace(shape=(*tangent.shape[:-2], 1, POSE_SIZE))
            dtype = jnp.finfo(x.dtype).dtype.name
            rates = framework.apply(row, Inputs(x, inputs.pose, y), dtype, sums=True)[..., 0, :]
        else:
            rate = partial(derivatives.rate_along, framework, tangent, x, y, inputs.pose)
            columns = [rate(n) if n in static.moving else 0.0 for n in range(POSE_SIZE)]
            rates = framework.columns(columns)
        results[-1] = framework.sum_to(rates, wanted.shape).astype(wanted.dtype)
    return results


def _batched(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, static: _Static
) -> tuple[jax.Array, int]:
    size = next(v.shape[axis] for v, axis in zip(operands, axes, strict=True) if axis is not None)
    inputs, shape = static.inputs(operands), static.operator.shape
    own = *derivatives.OWN_AXES[:-1], 1 + static.sums
    mapped = static.placed(axes)
    operator, inputs = derivatives.batched(jnp, static.operator, inputs, mapped, size, own)
    values = zip(inputs.flat, static.constants, strict=True)
    moved = [value for value, constant in values if constant is ...]
    result = _bound(moved, replace(static, operator=operator))
    return result.reshape(size, *shape), 0


mlir.register_lowering(_operate, _called_back)
mlir.register_lowering(_operate, _lowered, platform="cpu")
ad.primitive_jvps[_operate] = _jvp
ad.primitive_transposes[_operate] = _transposed
batching.primitive_batchers[_operate] = _batched


def gathered(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """The operands, each whole along the mesh's explicit axes, and all varying along the same ones.

    Inside `shard_map`, JAX then sums over the devices the gradient by what they share.
    """
    varying = frozenset().union(*map(_varying, operands))
    whole = [_resharded(each, each, ()) if _is_split(each) else each for each in operands]
    pairs = ((each, tuple(varying - _varying(each))) for each in whole)
    return [jax.lax.pcast(each, axes, to="varying") if axes else each for each, axes in pairs]


def spread(result: jax.Array, operands: Sequence[tuple[jax.Array, int]]) -> jax.Array:
    """The result, split as the operands were along each axis that it shares with one.

    With each operand comes the number of axes by which its own end before the result's.
    """
    if not (split := [(each, gap) for each, gap in operands if _is_split(each)]):
        return result
    spec, used = [None] * result.ndim, set[object]()
    for each, gap in split:
        own = zip(each.shape, jax.typeof(each).sharding.spec, strict=False)
        for axis, (size, names) in enumerate(own, result.ndim - gap - each.ndim):
            wanted = {*names} if isinstance(names, tuple) else {names} - {None}
            is_shared = 0 <= axis < result.ndim - 2 * (gap > 0) and result.shape[axis] == size
            if is_shared and spec[axis] is None and not wanted & used:
                spec[axis], used = names, used | wanted
    return _resharded(result, split[0][0], spec)


def _varying(array: jax.Array) -> frozenset[object]:
    return jax.typeof(array).manual_axis_type.varying


def _is_split(array: jax.Array) -> bool:
    return any(names is not None for names in jax.typeof(array).sharding.spec)


def _resharded(array: jax.Array, like: jax.Array, spec: Sequence[object]) -> jax.Array:
    owner = jax.typeof(like) if isinstance(like, jax.core.Tracer) else like
    return jax.sharding.reshard(array, NamedSharding(owner.sharding.mesh, PartitionSpec(*spec)))
