"""The `torch` backend: plain tensor operations, on any device that has float64."""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from rotadj._arrays.kinds import TORCH
from rotadj._backends import splines, torch_blends
from rotadj._backends.built_in import UNORDERED, BuiltIn
from rotadj._backends.mapping import Mapping
from rotadj._backends.torch_blends import lanes_of
from rotadj._model.job import Job, Variant
from rotadj._model.methods import METHODS, SNAP, SPLINES, Method
from rotadj._model.prefilters import prefilter_of
from rotadj._model.types import Sides

if TYPE_CHECKING:
    from torch import Tensor

HOST_CHUNK, DEVICE_CHUNK = 2**17, 2**22
"""The pixels that are worked on at once, on the CPU and on a GPU."""
SHARING_IMAGES = 8
"""The fewest images of one pose that are blended at once, to share their weights."""


class Torch(BuiltIn):
    arrays = "torch"
    promises = UNORDERED  # On a GPU, index_add_ uses atomics.
    accepts = ("broadcasts", "fill", "shift")

    def interpolate(self, variant: Variant, job: Job) -> None:
        _, rows, columns = (job.source if variant.operation.is_adjoint else job.target).shape
        budget = HOST_CHUNK if TORCH.device(job.source) == "cpu" else DEVICE_CHUNK
        step, band = math.ceil(budget / (rows * columns)), math.ceil(budget / columns)
        method = METHODS[variant.method]
        with TORCH.xp.no_grad():
            if not (method.rounds or variant.operation.is_derivative):
                for part in job.parts(max(step, SHARING_IMAGES if job.is_shared else 1)):
                    _blend(variant, part, math.ceil(band / len(part.source)))
                return
            # Images that share a pose share their taps too.
            for part in [job] if job.is_shared else job.parts(step):
                _interpolate(variant, part, step, band)


def _blend(variant: Variant, job: Job, band: int) -> None:
    mapping, is_adjoint = Mapping.of_job(variant.operation, job), variant.operation.is_adjoint
    if is_adjoint:
        _clear(job.target, mapping)
    function = torch_blends.scatter if is_adjoint else torch_blends.gather
    function(METHODS[variant.method], mapping, job, band)
    _mark_broken(job.target, mapping)


def _interpolate(variant: Variant, job: Job, step: int, band: int) -> None:
    """Do a job tap by tap, in pieces of `step` images and `band` rows of the output."""
    mapping, is_adjoint = Mapping.of_job(variant.operation, job), variant.operation.is_adjoint
    if is_adjoint:
        _clear(job.target, mapping)
    for top in range(0, mapping.output_sides[0], band):
        rows = range(top, min(top + band, mapping.output_sides[0]))
        taps = list(_taps(METHODS[variant.method], mapping, rows))
        for source, target, *_ in job.parts(step):
            if is_adjoint:
                _scatter(source[:, top : rows.stop], taps, target)
            else:
                target[:, top : rows.stop] = _gather(source, taps, job.fill)
    _mark_broken(job.target, mapping)


def plain_rotate(x: "Tensor", poses: "Tensor", method: str, sides: Sides) -> "Tensor":
    """Rotate `(B, H, W)` in operations that torch's own autograd can follow, off the kinks."""
    mapping = Mapping.of(poses, (x.shape[1], x.shape[2]), sides)
    if method == "fft":
        from rotadj._backends.fourier import transform

        return transform(x, mapping, transposed=False)
    if method in SPLINES:
        weights = prefilter_of(method, TORCH.dtype(x))
        rim = len(weights) - 1
        coefficients = x.new_empty((len(x), x.shape[1] + 2 * rim, x.shape[2] + 2 * rim))
        splines.filter_by_lines(
            splines.by_slices, weights, splines.Filtering(x, coefficients, -rim)
        )
        x, method = coefficients, SPLINES[method]
        mapping = mapping._replace(input_sides=(x.shape[1], x.shape[2]))
    return _gather(x, _taps(METHODS[method], mapping, range(sides[0])), 0)


class Tap(NamedTuple):
    """One of the inputs that an output reads, and its weight, for all outputs at once."""

    flat_index: "Tensor"
    inside: "Tensor"
    weight: "Tensor"


def _taps(method: Method, mapping: Mapping, rows: range) -> Iterator[Tap]:
    torch, device, derivative = TORCH.xp, TORCH.device(mapping.cos), bool(mapping.rates)
    (height, width), (all_rows, all_columns) = mapping.input_sides, mapping.output_sides
    down = TORCH.arange(len(rows), device)[:, None] + (rows.start - (all_rows - 1) / 2)
    across = TORCH.arange(all_columns, device) - (all_columns - 1) / 2
    speeds = mapping.velocity(down, across) if derivative else (None, None)

    def along(position: "Tensor", speed: "Tensor", size: int) -> Iterator[tuple["Tensor", ...]]:
        at = (position + (size - 1) / 2).nan_to_num(nan=-size - 8.0)
        if method.rounds:
            at = (at + (0.5 + SNAP)).floor()
        elif derivative and method.kinked:
            at = torch.where(abs(at - at.round()) <= SNAP, at.round(), at)
        whole = at.floor()
        fraction, first = at - whole, whole.long()
        for tap in method.taps(derivative):
            pixel, offset = first + tap, fraction - tap
            weight, slope = method.weight(abs(offset), torch.where), None
            if derivative:
                near = abs(offset) <= method.radius
                weight = torch.where(near, weight, 0)
                slope = torch.where(near, method.slope(offset, torch.where), 0) * speed
            yield pixel.clamp(0, size - 1), (pixel >= 0) & (pixel < size), weight, slope

    row, column = mapping.position(down, across)
    columns = list(along(column, speeds[1], width))
    for i, row_inside, row_weight, row_slope in along(row, speeds[0], height):
        for j, column_inside, column_weight, column_slope in columns:
            if derivative:
                weight = row_slope * column_weight + row_weight * column_slope
            else:
                weight = row_weight * column_weight
            yield Tap(i * width + j, row_inside & column_inside, weight)


def _gather(images: "Tensor", taps: Iterable[Tap], fill: complex) -> "Tensor":
    torch, flat = TORCH.xp, images.flatten(1)
    total: Tensor = None
    for index, inside, weight in taps:
        values = flat.gather(1, index.flatten(1).expand(len(flat), -1))
        values = torch.where(inside, values.unflatten(1, index.shape[1:]), fill)
        # A weight of zero can still have a slope, which autograd must see.
        term = _weighted(values, weight, (weight != 0) | weight.requires_grad)
        total = term if total is None else total + term
    return torch.view_as_complex(total) if images.is_complex() else total[..., 0]


def _clear(out: "Tensor", mapping: Mapping) -> None:
    """Zero an adjoint's target, with -0.0 where a permutation will land.

    Adding to that keeps even a zero's sign.
    """
    (height, width), (rows, columns) = mapping.input_sides, mapping.output_sides
    permutes = mapping.permutes()
    out.zero_()
    if not out.is_cpu or permutes.any():
        device, cos, sin = TORCH.device(out), mapping.cos, mapping.sin
        down = TORCH.arange(height, device)[:, None] - (height - 1) / 2 - mapping.shift_row
        across = TORCH.arange(width, device) - (width - 1) / 2 - mapping.shift_column
        row, column = cos * down - sin * across, sin * down + cos * across
        lands = (abs(row) < rows / 2) & (abs(column) < columns / 2)
        lanes_of(out).masked_fill_((permutes & lands)[..., None], -0.0)


def _scatter(images: "Tensor", taps: Iterable[Tap], out: "Tensor") -> None:
    count, height, width = out.shape
    starts = TORCH.xp.arange(count, device=out.device)[:, None, None] * (height * width)
    lanes = lanes_of(out).flatten(0, 2)
    for index, inside, weight in taps:
        terms = _weighted(images, weight, inside & (weight != 0)).flatten(0, 2)
        for lane in range(lanes.shape[1]):
            lanes[:, lane].index_add_(0, (index + starts).flatten(), terms[:, lane])


def _weighted(values: "Tensor", weight: "Tensor", read: "Tensor") -> "Tensor":
    lanes = lanes_of(values)
    return TORCH.xp.where(read[..., None], lanes * weight.to(lanes.dtype)[..., None], -0.0)


def _mark_broken(out: "Tensor", mapping: Mapping) -> None:
    """Fill with NaN each image whose pose is not finite.

    A pose on a GPU is not checked beforehand, so a NaN in it must show in the result.
    """
    if not out.is_cpu:
        is_finite = TORCH.xp.isfinite(mapping.cos + mapping.arm_row + mapping.arm_column)
        out.masked_fill_(~is_finite, math.nan)
