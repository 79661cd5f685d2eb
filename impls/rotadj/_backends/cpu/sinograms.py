"""Bilinear projection of one float32 image at many angles, and its transpose.

Many angles repay a copy of the image in which a window is one vector, so no tile needs a patch.
A tap of weight zero takes part too, so the input must be finite.
"""

from typing import Any

import numpy as np

from rotadj._backends.cpu.calls import this_call
from rotadj._backends.cpu.footprints import footprint_of
from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.rays import (
    CORNERS_SIZE,
    LANES,
    RIM,
    ROWS,
    TERMS_SIZE,
    Box,
    Bundle,
    each_row,
    rows_in_view,
)
from rotadj._backends.cpu.scratch import at_address, on_stack
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.stencils import weighted_sum
from rotadj._backends.cpu.team import EVERY_TASK, share_out
from rotadj._backends.cpu.traffic import fetch
from rotadj._backends.cpu.vectors import FLOAT32, Value, loop, where
from rotadj._backends.cpu.windows import Cells, read_windows
from rotadj._backends.frames import frame_of, inverse_of
from rotadj._model.methods import METHODS

BILINEAR = METHODS["bilinear"]
VIEWS = 16  # Neighbours in angle read much the same pixels, so they walk side by side.
TILE = 128
CELLS = Cells(2, TILE + 2 * RIM + 4)
PITCH, CELLS_SIZE = CELLS.pitch, (TILE + 2 * RIM) * CELLS.pitch * CELLS.slots


def paired(image: np.ndarray) -> np.ndarray:
    """Each pixel beside the one below it."""
    pairs = np.zeros((*(side + 2 * RIM for side in image.shape), 2), np.float32)
    pairs[RIM:-RIM, RIM:-RIM, 0] = pairs[RIM - 1 : -RIM - 1, RIM:-RIM, 1] = image
    return pairs


def project(
    task: int, scratch: int, mailboxes: int, helpers: int, pairs: Any, target: Any, poses: Any
) -> None:
    """A task is one bundle in a few views. Each sum has the order that `gather` gives it."""
    count, rows, columns = target.shape
    bundles = -(-columns // LANES)
    if task == EVERY_TASK:
        share_out(scratch, mailboxes, helpers, -(-count // VIEWS) * bundles, this_call())
        return
    box = Box(0, 0, pairs.shape[0] - 2 * RIM, pairs.shape[1] - 2 * RIM, pairs.shape[1])
    terms, corners = on_stack(TERMS_SIZE, np.int32), on_stack(CORNERS_SIZE, np.int32)
    sums, start, left = on_stack(LANES, np.float32), task // bundles * VIEWS, task % bundles * LANES
    for view in range(start, min(start + VIEWS, count)):
        frame = frame_of(poses[view], max(box.height, rows), max(box.width, columns))
        first, last = rows_in_view(frame, left, box, rows)
        sums[:] = 0
        for top in range(first, last, ROWS):
            _sum(sums, pairs, Bundle(frame, top, min(top + ROWS, last), left, terms, corners), box)
        for lane in range(min(LANES, columns - left)):
            target[view, 0, left + lane] = sums[lane]


def back_project(
    task: int,
    scratch: int,
    mailboxes: int,
    helpers: int,
    source: Any,
    image: Any,
    poses: Any,
    add: bool,
) -> None:
    """A task is one tile, whose cells take all views in their order."""
    (count, rows, columns), (height, width) = source.shape, image.shape
    across = -(-width // TILE)
    if task == EVERY_TASK:
        share_out(scratch, mailboxes, helpers, -(-height // TILE) * across, this_call())
        return
    row, column = task // across * TILE, task % across * TILE
    box = Box(row, column, min(TILE, height - row), min(TILE, width - column), PITCH)
    terms, corners = on_stack(TERMS_SIZE, np.int32), on_stack(CORNERS_SIZE, np.int32)
    cells, line = at_address(scratch, CELLS_SIZE, np.float32), on_stack(TILE, np.float32)
    cells[:] = 0
    for view in range(count):
        frame = frame_of(poses[view], max(height, rows), max(width, columns))
        rays = footprint_of(inverse_of(frame), row, column, box.height, box.width, 1.0, 0.0)
        for left in range(max(rays.left, 0), min(rays.right, columns), LANES):
            first, last = rows_in_view(frame, left, box, rows)
            for top in range(first, last, ROWS):
                bundle = Bundle(frame, top, min(top + ROWS, last), left, terms, corners)
                _spread(cells, source, view, bundle, box)
    for down in range(box.height):
        _collect(line, cells, (down + RIM) * PITCH + RIM, box.width)
        own = image[row + down, column : column + box.width]
        for k in range(box.width):
            own[k] = own[k] + line[k] if add else line[k]


@staged
def _sum(sums: Buffer, pairs: Buffer, bundle: Bundle, box: Box) -> None:
    flat = pairs.viewed([pairs.size // pairs.pixel_size], [pairs.pixel_size]).grouped(2)
    with each_row(bundle, box, 1) as (corners, down, across):
        lines = zip(*read_windows(flat, corners, 2, 0)[0], strict=True)
        value = _blend([_blend(list(line), across) for line in lines], down)
        sums.store([box.top.like(0)], sums.load([box.top.like(0)]) + value)


@staged
def _spread(cells: Buffer, source: Buffer, view: Value, bundle: Bundle, box: Box) -> None:
    values = fetch(source, [view, view.like(0), bundle.left], view.like(0).to(FLOAT32))
    with each_row(bundle, box, CELLS.slots) as (corners, down, across):
        lines = [weight * values for weight in _weights(down)]
        CELLS.add(cells, corners, [[[w * line] for w in _weights(across)] for line in lines])


@staged
def _collect(line: Buffer, cells: Buffer, corner: Value, count: Value) -> None:
    with loop(0, count, LANES) as step:
        line.store([step], CELLS.take(cells, corner + step))


def _weights(fraction: Value) -> list[Value]:
    return [BILINEAR.tap_weight(tap, fraction, where) for tap in BILINEAR.taps()]


def _blend(values: list[Value], fraction: Value) -> Value:
    return weighted_sum(BILINEAR, _weights(fraction), values)[1]
