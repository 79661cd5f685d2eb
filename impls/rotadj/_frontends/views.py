"""The share of a half turn that each view of a sinogram stands for, on any kind of array."""

import math
import sys
from types import ModuleType
from typing import cast

import numpy as np

from rotadj._arrays.kinds import NUMPY, TORCH, is_instance, is_jax_array, is_jax_tracer, kind_of
from rotadj._model.types import HALVES, DType, SameKind, Shape
from rotadj._plan.arguments import Request, as_angle
from rotadj._plan.layout import batch_of, padded, refuse_poses, with_sides


def weighted(request: Request, rows: SameKind, angle: SameKind) -> SameKind:
    """Each view times half of the gaps to its two neighbours, in angle modulo a half turn."""
    kind = TORCH if is_instance(rows, "torch", "Tensor") else kind_of(rows)
    axes = cast(tuple[int, int], request.axes)
    if kind is TORCH:  # torch's own operations, so that a tracer can follow them.
        from rotadj._frontends.autograd import as_tensor

        xp, angle = sys.modules["torch"], as_tensor(angle).detach().double()
    elif is_jax_array(rows) and any(map(is_jax_tracer, sys.modules["jax"].tree.leaves(angle))):
        from rotadj._frontends.jax_rules import gathered

        xp = sys.modules["jax.numpy"]
        (angle,) = gathered([xp.asarray(angle)])
    else:
        xp, angle = np, np.asarray(NUMPY.adopt(as_angle(angle), "cpu"), float)
    batch = batch_of(cast(Shape, request.input_shape), axes)
    refuse_poses({"angle": tuple(angle.shape)}, batch, projects=True)
    views = tuple(angle.shape[: max(angle.ndim - len(batch), 0)])
    if (given := batch_of(tuple(rows.shape), axes)) != views + batch or 0 in views:
        raise ValueError(
            f"y has the batch {given}, but must have one or more views {views}, as angle has,"
            f" in front of input_shape's batch {batch}"
        )
    if kind is NUMPY and rows.dtype.kind in "OSUMm":  # The call's own checks name this fault.
        return rows
    turns = angle.reshape(math.prod(views), -1) % math.pi
    order, each = xp.argsort(turns, 0), list(range(turns.shape[1]))
    gaps = xp.roll(turns[order, each], -1, 0) - turns[order, each]
    gaps = xp.concatenate([gaps[:-1], gaps[-1:] + math.pi])
    shares = ((gaps + xp.roll(gaps, 1, 0)) / 2)[xp.argsort(order, 0), each]
    shares = shares.reshape(with_sides(padded(tuple(angle.shape), len(given)), axes, (1, 1)))
    if kind is TORCH:
        return rows * shares.to(rows.device, _real(str(rows.dtype).removeprefix("torch."), xp))
    library = sys.modules["jax.numpy"] if is_jax_array(rows) else np
    shares = shares.astype(_real(rows.dtype.name, library))
    if kind is NUMPY:
        return rows * shares
    with kind.using(kind.device(rows)):
        return rows * kind.adopt(shares, kind.device(rows))


def _real(dtype: DType, xp: ModuleType) -> SameKind:
    """The type of the shares, which gives a product the dtype that any adjoint has."""
    if dtype in HALVES:
        return getattr(xp, dtype)
    is_double = dtype in ("float64", "complex128", "int32", "uint32", "int64", "uint64")
    return float if is_double else xp.float32
