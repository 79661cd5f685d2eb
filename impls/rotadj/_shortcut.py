"""A short way through the door for the commonest call, whose checks would outlast a small image.

It is a dense NumPy array, one angle and one centre. What the door decided is remembered by shape.
Anything else, and anything wrong, returns None and goes the long way.
"""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from rotadj._arguments import Call, Options, normalise, working_dtype
from rotadj._backend import Geometry
from rotadj._backends.built_in import BuiltIn, Prepared
from rotadj._layout import LAST_AXES

WHOLE = frozenset({int, np.int32, np.int64})
REAL = WHOLE | {float, np.float32, np.float64}


def attempt(op: str, x: np.ndarray, angle: Any, center: Any, out: Any, options: Options) -> Any:
    if type(center) is not str:
        if type(center) is np.ndarray and center.size == 2 and center.dtype.kind in "fiu":
            center = center.tolist()
        center = tuple(center) if type(center) is list else center
    if not (type(angle) in REAL and can_remember(center, options)):
        return None
    shape, dtype, flags = x.shape, x.dtype, x.flags
    try:
        prepared = _plan(op, shape, dtype, center, options)
    except (TypeError, ValueError):
        return None
    if not (prepared and flags.c_contiguous and flags.aligned and abs(angle) < 2**63):
        return None
    if out is None and not options.accumulate:
        out = np.empty(shape, dtype)
    elif not (type(out) is np.ndarray and out.shape == shape and out.dtype == dtype) or (
        not out.flags.carray or np.may_share_memory(x, out)
    ):
        return None
    prepared(x, out, float(angle))
    return out


def can_remember(center: Any, options: Options) -> bool:
    """Types are checked each time, because True and 1.0 would find what was remembered for 1."""
    _, axes, _, fill, input_shape, add = options
    return (
        type(fill) in REAL
        and type(add) is bool
        and (axes is LAST_AXES or _holds(axes, WHOLE))
        and (type(center) is str or _holds(center, REAL))
        and (input_shape is None or _holds(input_shape, WHOLE))
    )


def _holds(values: Any, kinds: frozenset[type]) -> bool:
    return type(values) is tuple and kinds.issuperset(map(type, values))


@lru_cache(256)
def _plan(
    op: str, shape: tuple[int, ...], dtype: np.dtype, center: Any, options: Options
) -> Prepared | None:
    if op == "tangent" or not dtype.isnative or 0 in shape:
        return None
    call = normalise(op, np.broadcast_to(np.zeros((), dtype), shape), 0.0, center, options)
    backend, layout = call.backend, call.layout
    if backend.arrays != "numpy" or layout.axes != LAST_AXES or layout.result != shape:
        return None
    if working_dtype(call.dtype, backend) != dtype.name:
        return None
    stack = math.prod(shape[:-2]), *shape[-2:]
    prepare = backend.prepare if isinstance(backend, BuiltIn) else None
    if prepare and (prepared := prepare(call, stack, options.accumulate)):
        return prepared
    return None if call.fill != 0 or options.accumulate else partial(_run, call, stack)


def _run(call: Call, stack: tuple[int, ...], x: np.ndarray, out: np.ndarray, angle: float) -> None:
    angles, centers = np.empty(stack[0]), np.empty((stack[0], 2))
    angles[:], centers[:] = angle, call.center
    geometry = Geometry(call.method, angles, centers, True)
    getattr(call.backend, call.op)(x.reshape(stack), out.reshape(stack), geometry)
