"""The way in for Dask arrays: check a call, and choose between blocks of whole images and tiles."""

import math
import warnings

import dask
import dask.array as da
import numpy as np
from dask.utils import format_bytes, parse_bytes

from rotadj._arrays.kinds import NUMPY, lazy_data
from rotadj._frontends.lazy import blocks, tiles
from rotadj._frontends.lazy.work import Work
from rotadj._model.types import SameKind
from rotadj._plan.arguments import LAST_AXES, Pose, Request, as_image, checked_pose
from rotadj._plan.call import Call, check_out, checked_call
from rotadj._plan.fills import as_numbers, fitted
from rotadj._plan.layout import batch_of, padded
from rotadj._plan.plans import compute

MOST_TILED_POSES = 16
"""The most poses for which images that fit a chunk are tiled, since each has tiles of its own.

With more, the images are joined instead.
"""

FARTHEST_TILED = 2.0**40
"""The farthest centre or shift that is tiled. Beyond it, float64 would lose a tile's place."""


def apply(request: Request, given: SameKind, *arguments: SameKind) -> SameKind:
    """Build the graph of a call on a Dask array. The arguments are `compute`'s."""
    x, (angle, center, shift, fill, out) = lazy_data(given), arguments
    if out is not None and x is not given:  # An xarray is computed into an array in memory.
        return compute(request, given, *arguments)
    fill = as_numbers(fill)
    request = request._replace(fills=np.shape(fill))
    angle = angle if hasattr(angle, "units") else lazy_data(angle)  # The checks refuse a unit.
    call, pose = _checked(request, x, Pose(angle, lazy_data(center), lazy_data(shift)), out)
    layout, rank, shape = call.layout, len(call.layout.batch), call.layout.result
    kept = padded(batch_of(shape, layout.axes), rank)
    summed = tuple(axis for axis in range(rank) if kept[axis] != layout.batch[axis])
    plain = request._replace(axes=LAST_AXES, output_shape=None, input_shape=None, fills=())
    plain = plain._replace(dtype=None if request.dtype is None else call.dtype, is_users=False)
    limit = parse_bytes(dask.config.get("array.chunk-size"))
    work = Work(call, plain, pose, fitted(fill, call.dtype), summed, limit)

    is_moved = layout.axes != LAST_AXES  # A move that changes nothing would still cost its tasks.
    images = da.moveaxis(x, layout.axes, LAST_AXES) if is_moved else x
    images = images[(None,) * (rank + 2 - images.ndim)]
    # An empty chunk would be a tile with no pixels.
    images = images.rechunk(tuple(tuple(filter(None, own)) or (0,) for own in images.chunks))
    result = _partial_sums(work, images)
    if summed:
        result = result.sum(summed, keepdims=True)
    result = result.astype(call.dtype)[(0,) * (rank + 2 - len(shape))]
    return da.moveaxis(result, LAST_AXES, layout.axes) if is_moved else result


def _partial_sums(work: Work, images: da.Array) -> da.Array:
    """The result, in which an axis that the adjoint sums still has an entry for each block."""
    call, limit = work.call, work.limit
    source, result = work.image_bytes(images)
    is_split, is_large = images.numblocks[-2:] != (1, 1), max(source, result) > limit
    is_tiled = is_split or result > max(limit, 4 * source)
    is_tiled &= is_large or not (call.projects or math.prod(call.layout.poses) > MOST_TILED_POSES)
    if 0 in (source, result, *call.layout.batch) or not is_tiled:
        return blocks.whole(work, images)
    if not (reason := _why_not_tiled(work)):
        return blocks.projected(work, images) if call.projects else tiles.rotated(work, images)
    if is_large:
        size = format_bytes(max(source, result))
        message = f"rotadj works on whole images of {size}, and not on tiles, because {reason}"
        warnings.warn(message, da.PerformanceWarning, stacklevel=4)
    return blocks.whole(work, images)


def _why_not_tiled(work: Work) -> str | None:
    call, pose = work.call, work.pose
    if call.method == "fft":
        return "each output of method 'fft' reads every pixel"
    if "shift" not in call.backend.accepts:
        return f'backend {call.backend.name!r} does not list "shift" in its `accepts`'
    if call.projects:
        return None
    if any(isinstance(each, da.Array) for each in pose):
        return "the angle, center or shift is lazy, so the tiles that an output reads are unknown"
    pairs = (each for each in pose[1:] if not isinstance(each, str | None))
    if any(np.abs(pair).max() > FARTHEST_TILED for pair in pairs):
        return "the center or the shift is too far away"
    return None


def _checked(request: Request, x: da.Array, pose: Pose, out: object) -> tuple[Call, Pose]:
    """Check a call on stand-ins for its lazy arrays, so that nothing is computed."""
    if out is not None:
        raise TypeError("out cannot be used with a Dask array; use dask.array.store on the result")
    if isinstance(request.output_shape, str) and isinstance(pose.angle, da.Array):
        raise ValueError("output_shape='expand' needs the angle's value, but that is lazy")
    example, *values = map(_stand_in, (x, *pose))
    eager = checked_pose(*values)
    call = checked_call(request, example, eager)
    check_out(None, example, call)
    on_the_host = (NUMPY.adopt(value, "cpu") for value in eager)
    pairs = zip(pose, on_the_host, strict=True)
    return call, Pose(*(given if isinstance(given, da.Array) else value for given, value in pairs))


def _stand_in(value: SameKind) -> SameKind:
    if not isinstance(value, da.Array):
        return value
    if any(map(math.isnan, value.shape)):
        raise ValueError("the Dask array has unknown chunk sizes; call compute_chunk_sizes() on it")
    as_image(value._meta, "each block of the Dask array")
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)
