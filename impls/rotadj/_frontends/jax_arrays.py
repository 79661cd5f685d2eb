"""The way in for JAX arrays: the checks see stand-ins, and the work is bound to a primitive."""

import jax
import jax.numpy as jnp
import numpy as np

from rotadj._arrays.kinds import is_jax_tracer
from rotadj._frontends.derivatives import Inputs, Operator
from rotadj._frontends.jax_rules import Jax, on_the_host
from rotadj._model.types import INTEGERS, SameKind
from rotadj._plan.arguments import LAST_AXES, Pose, Request, checked_pose, checked_request
from rotadj._plan.call import check_out, checked_call
from rotadj._plan.fills import as_numbers, fitted
from rotadj._plan.plans import compute


def apply(request: Request, x: jax.Array, *arguments: SameKind) -> jax.Array | np.ndarray:
    """Do a call on a JAX array. The arguments are `compute`'s."""
    *pose, fill, out = arguments
    if out is not None:
        if isinstance(x, jax.core.Tracer) or not isinstance(out, np.ndarray):
            raise TypeError("out cannot be used with JAX, whose arrays never change")
        return compute(request, x, *arguments)
    fill = as_numbers(on_the_host(fill) if _is_concrete(fill) else fill)
    request = checked_request(request)._replace(fills=np.shape(fill))
    # NumPy has no bfloat16, so the host sees float32.
    is_half = (request.dtype or x.dtype.name) == "bfloat16"
    request = request._replace(dtype="float32") if is_half else request
    given = list(map(_stacked, pose))
    example, known = _stand_in(x), checked_pose(*map(_stand_in, given))
    if request.output_shape == "expand" and isinstance(given[0], jax.Array):
        value = checked_pose(value_of(given[0], "output_shape='expand'"), "middle", None).angle
        known = known._replace(angle=value)
    call = checked_call(request, example, known)
    check_out(None, example, call)

    axes = call.layout.axes
    dtype, exact = (jax.dtypes.canonicalize_dtype(d).name for d in (call.dtype, call.exact_dtype))
    # The host rounds into an integer. Any other conversion is left to JAX, which differentiates it.
    source = jnp.moveaxis(x if dtype in INTEGERS else x.astype(exact), axes, LAST_AXES)
    if request.fills:
        source = jnp.broadcast_to(source, np.broadcast_shapes(source.shape, (*request.fills, 1, 1)))
    operator = Operator.of(call, request.backend, fitted(fill, "bfloat16" if is_half else dtype))
    inputs = Inputs(source, Pose(*map(_kept, given, known)))
    result = Jax().apply(operator, inputs, dtype if dtype in INTEGERS else exact)
    return jnp.moveaxis(result.astype("bfloat16" if is_half else dtype), LAST_AXES, axes)


def value_of(angle: jax.Array, needer: str) -> np.ndarray:
    """An angle's value, which is known under `grad` and `jvp` but not under `jit` and `vmap`."""
    value = jax.lax.stop_gradient(angle)
    if isinstance(value, jax.core.Tracer):
        advice = "call without it, or make the angle static"
        raise ValueError(f"{needer} needs the angle's value, but that is being traced; {advice}")
    return on_the_host(value)


def _is_concrete(value: object) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _stacked(value: SameKind) -> SameKind:
    """Stack a sequence that holds traced values into one array, which keeps their derivatives."""
    if isinstance(value, list | tuple) and any(map(is_jax_tracer, jax.tree.leaves(value))):
        return jnp.asarray(value)
    return on_the_host(value) if _is_concrete(value) else value


def _stand_in(value: SameKind) -> SameKind:
    """A NumPy array with a JAX array's shape and dtype, for the checks. Any other value stays."""
    if not isinstance(value, jax.Array):
        return value
    dtype = "float32" if value.dtype == jnp.bfloat16 else value.dtype
    return np.broadcast_to(np.zeros((), dtype), value.shape)


def _kept(given: object, known: SameKind) -> SameKind:
    """A part of the pose to bind. Any other library's array is copied, since it may change."""
    if isinstance(given, jax.Array):
        return given
    return known if known is None or isinstance(known, float | str | tuple) else known.copy()
