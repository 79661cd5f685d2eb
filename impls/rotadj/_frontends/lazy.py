"""Lazy rotation of Dask arrays, a block of whole images at a time."""

import math

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from rotadj._arrays.kinds import NUMPY
from rotadj._model.types import Array, SameKind, Shape
from rotadj._plan.arguments import (
    LAST_AXES,
    Options,
    Pose,
    Request,
    as_image,
    checked_pose,
)
from rotadj._plan.call import Call, check_out, checked_call
from rotadj._plan.fills import as_numbers, fitted
from rotadj._plan.layout import batch_of, padded
from rotadj._plan.plans import checked, compute

Chunks = tuple[int | Shape, ...]


def apply(options: Options, x: da.Array, *arguments: SameKind) -> da.Array:
    angle, center, shift, fill, out = arguments
    fill = as_numbers(fill)
    request = Request(*options)._replace(fills=np.shape(fill))
    call, pose = _checked(request, x, Pose(angle, center, shift), out)
    layout, rank, shape = call.layout, len(call.layout.batch), call.layout.result
    kept, sides = padded(batch_of(shape, layout.axes), rank), [shape[axis] for axis in layout.axes]
    summed = tuple(axis for axis in range(rank) if kept[axis] != layout.batch[axis])
    dtype = "float32" if summed and call.dtype == "float16" else call.dtype

    images = da.moveaxis(x, layout.axes, LAST_AXES)
    images = images[(None,) * (rank + 2 - images.ndim)]
    images = images.rechunk(_whole_images(images))
    growth = max(math.prod(sides) // max(math.prod(images.shape[-2:]), 1), 1)
    chunks = _batch_chunks(images, layout.batch, np.dtype(dtype).itemsize * growth)

    batch = tuple(range(rank))
    index = *batch, rank, rank + 1
    blocks = [images, index, _spread(pose.angle, layout.batch, chunks), batch]
    for pair in pose[1:]:
        if pair is None or isinstance(pair, str):
            blocks += [pair, None]
        else:
            blocks += [_spread(pair, (*layout.batch, 2), (*chunks, (2,))), (*batch, rank + 2)]
    fill = fitted(fill, call.dtype)
    blocks += [_spread(fill, layout.batch, chunks), batch] if request.fills else [fill, None]
    plain = request._replace(axes=LAST_AXES, output_shape=None, input_shape=None, fills=())
    result = da.blockwise(
        _rotate_block,
        index,
        *blocks,
        request=plain._replace(dtype=None if request.dtype is None else call.dtype),
        sides=tuple(sides),
        summed=summed,
        adjust_chunks=dict.fromkeys(summed, 1) | {rank: sides[0], rank + 1: sides[1]},
        concatenate=True,
        meta=x._meta.astype(dtype),
    )
    if summed:
        result = result.sum(summed, keepdims=True).astype(call.dtype)
    return da.moveaxis(result[(0,) * (rank + 2 - len(shape))], LAST_AXES, layout.axes)


def _checked(request: Request, x: da.Array, pose: Pose, out: object) -> tuple[Call, Pose]:
    """The checks see stand-ins for the lazy arrays, so that nothing is computed."""
    if out is not None:
        raise TypeError("out cannot be used with a Dask array; use dask.array.store on the result")
    if isinstance(request.output_shape, str) and isinstance(pose.angle, da.Array):
        raise ValueError("output_shape='expand' needs the angle's value, but that is lazy")
    example, *values = map(_stand_in, (x, *pose))
    eager = checked_pose(*values)
    call = checked_call(checked(request, example, eager), example, eager)
    check_out(None, example, call)
    pairs = zip(pose, eager, strict=True)
    return call, Pose(*(given if isinstance(given, da.Array) else value for given, value in pairs))


def _stand_in(value: SameKind) -> SameKind:
    if not isinstance(value, da.Array):
        return value
    if any(map(math.isnan, value.shape)):
        raise ValueError("the Dask array has unknown chunk sizes; call compute_chunk_sizes() on it")
    as_image(value._meta, "each block of the Dask array")
    return np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _rotate_block(
    images: Array, *arguments: SameKind, request: Request, sides: Shape, summed: Shape
) -> Array:
    angle, center, shift, fill = arguments
    if not request.operation.is_adjoint:
        return compute(request._replace(output_shape=sides), images, angle, center, shift, fill)
    batch = np.broadcast_shapes(images.shape[:-2], angle.shape)
    kept = (1 if axis in summed else size for axis, size in enumerate(batch))
    images = images.astype("float32") if summed and images.dtype == "float16" else images
    images = np.broadcast_to(images, (*batch, *images.shape[-2:]))
    return compute(request._replace(input_shape=(*kept, *sides)), images, angle, center, shift)


def _whole_images(images: da.Array) -> dict[int, int | str]:
    """Where images are split across blocks, joining them must not make the blocks huge."""
    split = images.numblocks[-2:] != (1, 1) and 0 not in images.shape
    return {**dict.fromkeys(range(images.ndim - 2) if split else (), "auto"), -2: -1, -1: -1}


def _batch_chunks(images: da.Array, batch: Shape, itemsize: int) -> Chunks:
    """The images' own chunks, and along broadcast axes as many as fit Dask's chunk size."""
    limit = parse_bytes(dask.config.get("array.chunk-size"))
    room = max(1, limit // max(1, math.prod(images.chunksize) * itemsize))
    chunks = []
    for size, own, length in zip(batch, images.chunks, images.shape, strict=False):
        chunks.append(own if length == size else max(1, min(size, room)))
        room = room if length == size else max(1, room // max(1, size))
    return tuple(chunks)


def _spread(values: SameKind, shape: Shape, chunks: Chunks) -> da.Array:
    if isinstance(values, da.Array):
        return da.broadcast_to(values, shape).rechunk(chunks)
    return da.from_array(np.broadcast_to(NUMPY.adopt(values, "cpu"), shape).copy(), chunks=chunks)
