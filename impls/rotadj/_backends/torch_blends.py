"""The `torch` backend's usual case, one axis after the other, on images with a rim.

The rim holds the outside, so no tap needs a test, and all taps of a window share one index.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from rotadj._arrays.kinds import TORCH
from rotadj._backends.mapping import Mapping
from rotadj._model.job import Job
from rotadj._model.methods import Method

if TYPE_CHECKING:
    from torch import Tensor


class Axis(NamedTuple):
    """The weights of each tap along one axis, for a band of outputs."""

    weights: "list[Tensor]"
    is_on_a_pixel: "Tensor | None"
    """Where only tap 0 may be read. It is None if that is known to be nowhere."""


class Band(NamedTuple):
    """Some rows of the output, with the corners of their windows and their weights."""

    rows: slice
    corners: "Tensor"
    down: Axis
    across: Axis


def gather(method: Method, mapping: Mapping, job: Job, height: int) -> None:
    """Rotate into the job's target, in bands of `height` rows."""
    torch, side, own = TORCH.xp, 2 * method.radius, method.radius - 1
    rimmed = _rimmed(job.source, side, job.fill)
    rimmed[:, side:-side, side:-side] = job.source
    flat, pitch = lanes_of(rimmed).flatten(1, 2).movedim(-1, 0), rimmed.shape[2]

    def blend(axis: Axis, taps: "list[Tensor]") -> "Tensor":
        total = taps[0] * axis.weights[0]
        for tap, weight in zip(taps[1:], axis.weights[1:], strict=True):
            total.addcmul_(tap, weight)
        return (
            total
            if axis.is_on_a_pixel is None
            else torch.where(axis.is_on_a_pixel, taps[own], total)
        )

    for rows, corners, down, across in _bands(method, mapping, height, flat.dtype):
        index = corners.expand(*flat.shape[:2], -1, -1)
        images = flat[:, :, None].expand(-1, -1, index.shape[2], -1)
        lines = [
            blend(across, [images[..., a * pitch + b :].gather(3, index) for b in range(side)])
            for a in range(side)
        ]
        lanes_of(job.target[:, rows]).copy_(blend(down, lines).movedim(0, -1))
        if job.fill != 0:  # A blend of fills is not quite the fill.
            row, column, (all_rows, _) = corners // pitch, corners % pitch, mapping.input_sides
            outside = (row % (all_rows + side) == 0) | (column % (pitch - side) == 0)
            torch.Tensor.masked_fill_(job.target[:, rows], outside, job.fill)


def scatter(method: Method, mapping: Mapping, job: Job, height: int) -> None:
    """Add the transpose of `gather` to the target. A missing term is -0.0, which changes no bit."""
    side, own = 2 * method.radius, method.radius - 1
    rimmed = _rimmed(job.target, side, 0)
    flat, pitch = lanes_of(rimmed).fill_(-0.0).flatten(1, 2).movedim(-1, 0), rimmed.shape[2]

    def shares(axis: Axis, values: "Tensor") -> "Iterator[Tensor]":
        for tap, weight in enumerate(axis.weights):
            is_spared = axis.is_on_a_pixel is not None and tap != own
            yield (
                (values * weight).masked_fill_(axis.is_on_a_pixel, -0.0)
                if is_spared
                else values * weight
            )

    for rows, corners, down, across in _bands(method, mapping, height, flat.dtype):
        index = corners.flatten(1).expand(*flat.shape[:2], -1)
        for a, line in enumerate(shares(down, lanes_of(job.source[:, rows]).movedim(-1, 0))):
            for b, terms in enumerate(shares(across, line)):
                flat[..., a * pitch + b :].scatter_add_(2, index, terms.flatten(2))
    lanes_of(job.target).add_(lanes_of(rimmed[:, side:-side, side:-side]))


def lanes_of(images: "Tensor") -> "Tensor":
    """A real view of images, with a last axis for the one or two parts of a pixel."""
    return TORCH.xp.view_as_real(images) if images.is_complex() else images[..., None]


def _rimmed(like: "Tensor", rim: int, fill: complex) -> "Tensor":
    count, height, width = like.shape
    return like.new_full((count, height + 2 * rim, width + 2 * rim), fill)


def _bands(method: Method, mapping: Mapping, height: int, real: object) -> Iterator[Band]:
    torch, device, side = TORCH.xp, TORCH.device(mapping.cos), 2 * method.radius
    down, across = (TORCH.arange(n, device) - (n - 1) / 2 for n in mapping.output_sides)
    by_row, by_column = (
        mapping.position(down[:, None], 0),
        (mapping.sin * across, mapping.cos * across),
    )

    def along(axis: int, rows: slice) -> "tuple[Tensor, Axis]":
        size = mapping.input_sides[axis]
        at = (by_row[axis][:, rows] + ((size - 1) / 2 + method.radius + 1)) + by_column[axis]
        # A position that is further out reads the rim, off its pixels.
        at = (at if at.is_cpu else at.nan_to_num_()).clamp_(0.5, size + side + 0.5)
        whole = at.floor()
        fraction = at.sub_(whole).to(real)
        weights = [method.tap_weight(tap, fraction, torch.where) for tap in method.taps()]
        may_be_whole = method.interpolates and not (at.is_cpu and fraction.amin() > 0)
        return whole, Axis(weights, fraction == 0 if may_be_whole else None)

    for top in range(0, len(down), height):
        rows = slice(top, top + height)
        (row, rows_axis), (column, columns_axis) = along(0, rows), along(1, rows)
        corners = column.add_(row, alpha=mapping.input_sides[1] + 2 * side).long()
        yield Band(rows, corners, rows_axis, columns_axis)
