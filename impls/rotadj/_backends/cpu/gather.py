"""The forward kernels. Each tile of the result is made from a patch: a copy of what it reads.

A patch has the outside of the image filled in, keeps offsets within 32 bits, and spares the cache
the collisions that power-of-two row lengths cause.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cpu.footprints import SPANS_SIZE, footprint_of, list_spans, span
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer, interleave
from rotadj._backends.cpu.positions import LONGEST_RUN, TERMS_SIZE, Block, tabulate
from rotadj._backends.cpu.prefetching import is_uncached, look_ahead
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, at_address, on_stack
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.stencils import Operator
from rotadj._backends.cpu.strips import STRIP_ROWS, Strip
from rotadj._backends.cpu.traffic import (
    LONGEST_LEAD,
    blank,
    copy_row,
    deliver,
    is_direct,
    lead,
    line_of,
)
from rotadj._backends.cpu.vectors import Value
from rotadj._backends.cpu.windows import read_windows
from rotadj._backends.frames import Frame, Motion, inverse_of

TILE_ROW_BYTES = 1024
ROWS_AHEAD = 12  # Of the one that is being copied, over all images of a group.


def gather(operator: Operator) -> Callable[..., None]:
    """The function that computes one strip of the result, in each image of a group."""
    pixel, term_type, group = operator.dtype.type, operator.term_type, operator.group
    lanes, reach, rim = operator.lanes, operator.reach, operator.rim
    pixel_size = group * operator.dtype.itemsize
    tile_columns = min(128, TILE_ROW_BYTES // pixel_size)
    longest = math.ceil(math.hypot(STRIP_ROWS, tile_columns + LONGEST_LEAD)) + 6
    pitch = _spread_over_the_cache(longest + lanes, pixel_size)
    patch_size, spare_size = (longest + 1) * pitch * group, LONGEST_RUN * group
    rows_ahead = ROWS_AHEAD // group
    assert patch_size * operator.dtype.itemsize <= SCRATCH_BYTES

    @staged
    def load(
        patch: Buffer, block: Block, source: Buffer, term: Value, run: Any, ahead: Any, fill: Any
    ) -> None:
        at = (run[0] - block.buffer_top) * pitch - block.buffer_left
        copy_row(patch.grouped(group), at, source, term, run, ahead, fill)

    @staged
    def sample(line: Buffer, patch: Buffer, block: Block, run: Any) -> None:
        with operator.each_vector(block, run, pitch) as (step, corners, stencil):
            windows = read_windows(patch.grouped(group), corners, operator.side, pitch)
            parts = stencil.gather(windows)
            for k in range(group):
                own = parts[k * line.parts : (k + 1) * line.parts]
                line.store([step + k * LONGEST_RUN], interleave(own))

    @register_jitable
    def work_on(
        source: Any,
        target: Any,
        strip: Strip,
        frame: Frame,
        motion: Motion,
        fill: Any,
        scratch: int,
    ) -> None:
        term, image, top, bottom, left, last, add, _, _ = strip
        (_, height, width), is_cold = source.shape, is_uncached(target)
        patch, spare = at_address(scratch, patch_size, pixel), on_stack(spare_size, pixel)
        terms, corners = on_stack(TERMS_SIZE, term_type), on_stack(LONGEST_RUN, np.int32)
        seen, spans = on_stack(SPANS_SIZE, np.int32), on_stack(SPANS_SIZE, np.int32)
        whole_image = footprint_of(inverse_of(frame), 0, 0, height, width, reach, 0.0)
        list_spans(seen, whole_image, (top, bottom), (left, last))
        next_tile = int(frame.sin * tile_columns), int(frame.cos * tile_columns)

        right = min(left + tile_columns + lead(target, (image, top, left)), last)
        while left < last:
            tile, count = (top, bottom, left, right), right - left
            columns = (count + lanes - 1) // lanes * lanes
            needed = footprint_of(frame, top, left, bottom - top, columns, 0.0, reach)
            rows = max(needed.top, -rim), min(needed.bottom, height + rim)
            list_spans(
                spans, needed, rows, (max(needed.left, -rim), min(needed.right, width + rim))
            )
            # The patch starts a row early, for the vectors that are written before their place.
            block = Block(frame, motion, top, left, needed.top - 1, needed.left, terms, corners)
            tabulate(block, bottom - top, columns + lanes)
            for row in range(rows[0], rows[1]):
                run, ahead = span(spans, rows[0], row), (0, 0)
                if is_cold and row + rows_ahead < rows[1]:
                    ahead = rows_ahead, span(spans, rows[0], row + rows_ahead)[1] - run[1]
                load(patch, block, source, term, run, ahead, fill)

            in_place = group == 1 and columns == count and not add and is_direct(target, spare)
            for row in range(top, bottom):
                if is_cold:
                    look_ahead(source, term, group, tile, row, (spans, rows, next_tile))
                line = line_of(target, (image, row, left), count, pixel) if in_place else spare
                _, start, stop = span(seen, top, row)
                start, stop = max(start, left), min(stop, right)
                if add and start >= stop:
                    continue
                if stop - start < count:
                    for k in range(group):
                        blank(line[k * LONGEST_RUN :], 0, count, fill)
                if start < stop:
                    sample(line, patch, block, (row, start - (start - left) % lanes, stop))
                for k in range(group):
                    own = line[k * LONGEST_RUN :]
                    if fill != 0 and start < stop:  # A blend of fills is not quite the fill.
                        own[: start - left] = fill
                        own[stop - left : count] = fill
                    if is_cold or not in_place:
                        deliver(target, (image + k, row, left), own, count, add)
            left, right = right, min(right + tile_columns, last)

    return work_on


def _spread_over_the_cache(pixels: int, size: int) -> int:
    """At least so many pixels, and an odd number of cache lines."""
    per_line = CACHE_LINE // size
    return (-(-pixels // per_line) | 1) * per_line
