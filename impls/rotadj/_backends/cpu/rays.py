"""Bilinear projection of one image at many angles, which repay a better copy of it.

In that copy each pixel lies beside the one below it, so a window is one load and no tile needs a
patch. The weights, and the order of each sum, are those of `gather`. A tap of weight zero is read
too, so the image must be finite.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cpu.calls import this_call
from rotadj._backends.cpu.entries import column_terms, row_terms
from rotadj._backends.cpu.memory import Buffer, vector_width
from rotadj._backends.cpu.positions import FRACTION_BITS, ONE
from rotadj._backends.cpu.scratch import on_stack
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.stencils import weighted_sum
from rotadj._backends.cpu.team import EVERY_TASK, share_out
from rotadj._backends.cpu.vectors import FLOAT32, FLOAT64, INT32, INT64, Value, loop, where
from rotadj._backends.cpu.windows import read_windows
from rotadj._backends.frames import Frame, frame_of
from rotadj._model.methods import METHODS

LANES = vector_width(np.dtype("float32"))
RIM = LANES + 4  # A vector of rays that touches the image reads nothing further out.
ROWS = 128  # Of a ray, at once.
TERMS_SIZE, CORNERS_SIZE = 3 * ROWS, ROWS * LANES
BILINEAR = METHODS["bilinear"]


def paired(image: np.ndarray) -> np.ndarray:
    pairs = np.zeros((*(side + 2 * RIM for side in image.shape), 2), np.float32)
    pairs[RIM:-RIM, RIM:-RIM, 0] = pairs[RIM - 1 : -RIM - 1, RIM:-RIM, 1] = image
    return pairs


def run_views(
    task: int, scratch: int, mailboxes: int, helpers: int, pairs: Any, target: Any, poses: Any
) -> None:
    count, rows, columns = target.shape
    if task == EVERY_TASK:
        share_out(scratch, mailboxes, helpers, count, this_call())
        return
    height, width = pairs.shape[0] - 2 * RIM, pairs.shape[1] - 2 * RIM
    frame = frame_of(poses[task], max(height, rows), max(width, columns))
    terms, corners = on_stack(TERMS_SIZE, np.int32), on_stack(CORNERS_SIZE, np.int32)
    sums = on_stack(LANES, np.float32)
    for left in range(0, columns, LANES):
        sums[:] = 0
        first, last = _rows_in_view(frame, left + (LANES - 1) / 2, height, width)
        for top in range(max(first, 0), min(last, rows), ROWS):
            run = top, min(top + ROWS, last, rows), left
            _add_rows(sums, pairs, frame, run, (terms, corners))
        for lane in range(min(LANES, columns - left)):
            target[task, 0, left + lane] = sums[lane]


@register_jitable
def _rows_in_view(frame: Frame, column: float, height: int, width: int) -> tuple[int, int]:
    """Those in which a vector of rays about this column may touch the image."""
    across, margin, first, last = column - frame.anchor_column, LANES / 2 + 1, -(2.0**40), 2.0**40
    for start, slope, side in (
        (frame.anchor_row + frame.shift_row + frame.sin * across, frame.cos, height),
        (frame.anchor_column + frame.shift_column + frame.cos * across, -frame.sin, width),
    ):
        steep = slope if abs(slope) > 1e-30 else 1e-30
        ends = (-margin - start) / steep, (side - 1 + margin - start) / steep
        first, last = max(first, min(ends)), min(last, max(ends))
    if first > last:
        return 0, 0
    return math.ceil(first + frame.anchor_row), math.floor(last + frame.anchor_row) + 1


def _split(terms: tuple[Value, Value], pitch: Value) -> list[Value]:
    """The offset that a row's or a column's terms add, and their two fractions in fixed point."""
    row, column = (term.floor().to(INT32) for term in terms)
    return [row * pitch + column, *(((t - t.floor()) * ONE).rint().to(INT32) for t in terms)]


@staged
def _add_rows(sums: Buffer, pairs: Buffer, frame: Any, run: Any, tables: Any) -> None:
    (top, bottom, left), (terms, corners), pitch = run, tables, pairs.shape[1].to(INT32)
    flat = pairs.viewed([pairs.size // pairs.pixel_size], [pairs.pixel_size]).grouped(2)
    across = (left.to(FLOAT64) - frame.anchor_column).counted(LANES)
    own = _split(column_terms(frame, across), pitch)
    own[0] += (frame.anchor_row.to(INT32) + RIM) * pitch + frame.anchor_column.to(INT32) + RIM
    with loop(0, bottom - top, LANES) as step:
        down = ((top + step).to(FLOAT64) - frame.anchor_row).counted(LANES)
        for k, term in enumerate(_split(row_terms(frame, down), pitch)):
            terms.store([step + k * ROWS], term)

    def summed(step: Value) -> list[Value]:
        return [term + terms.read([step + k * ROWS])[0] for k, term in enumerate(own)]

    # Two passes, so that the loads of the second never wait for their addresses.
    with loop(0, bottom - top, 1) as step:
        offset, row, column = summed(step)
        carries = (row >> FRACTION_BITS) * pitch + (column >> FRACTION_BITS)
        corners.store([step * LANES], offset + carries)
    with loop(0, bottom - top, 1) as step:
        down, across = ((at & (ONE - 1)).to(FLOAT32) * (1 / ONE) for at in summed(step)[1:])
        places = [corners.read([step * LANES + lane])[0].to(INT64) for lane in range(LANES)]
        lines = zip(*read_windows(flat, places, 2, 0)[0], strict=True)
        value = _blend([_blend(list(line), across) for line in lines], down)
        sums.store([step.like(0)], sums.load([step.like(0)]) + value)


def _blend(values: list[Value], fraction: Value) -> Value:
    weights = [BILINEAR.tap_weight(tap, fraction, where) for tap in BILINEAR.taps()]
    return weighted_sum(BILINEAR, weights, values)[1]
