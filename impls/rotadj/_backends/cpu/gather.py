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
from rotadj._backends.cpu.memory import VECTOR_BYTES, Buffer, interleave, on_stack
from rotadj._backends.cpu.positions import LONGEST_RUN, TERMS_SIZE, Block, tabulate
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.stencils import Operator
from rotadj._backends.cpu.strips import STRIP_ROWS, Strip
from rotadj._backends.cpu.traffic import (
    CACHED_BYTES,
    LONGEST_LEAD,
    blank,
    copy_row,
    deliver,
    lead,
    line_for,
    prefetch,
    prefetch_span,
)
from rotadj._backends.cpu.windows import read_windows
from rotadj._backends.frames import Frame, Motion, inverse_of

TILE_COLUMNS = 128
PATCH_ROWS = math.ceil(math.hypot(STRIP_ROWS, TILE_COLUMNS + LONGEST_LEAD)) + 6
PITCH = (PATCH_ROWS + VECTOR_BYTES // 4 + 15) // 32 * 32 + 16  # A vector more, and odd in lines.
PATCH_SIZE = (PATCH_ROWS + 1) * PITCH
SMALL_IMAGE_BYTES = 2**22  # In a stack of these, the next one fits a far cache beside this one.
COPY_AHEAD = 12  # Rows.


def gather(operator: Operator) -> Callable[..., None]:
    """The function that computes one strip of the result."""
    pixel, term_type = operator.dtype.type, operator.term_type
    lanes, reach, rim = operator.lanes, operator.reach, operator.rim

    @staged
    def sample(line: Buffer, patch: Buffer, block: Block, run: Any) -> None:
        with operator.each_vector(block, run, PITCH) as (step, corners, stencil):
            windows = read_windows(patch, corners, operator.side, PITCH)
            line.store([step], interleave(stencil.gather(windows)))

    @register_jitable
    def work_on(
        source: Any, target: Any, strip: Strip, frame: Frame, motion: Motion, fill: Any
    ) -> None:
        term, image, top, bottom, left, last, add = strip
        _, height, width = target.shape
        patch, spare = on_stack(PATCH_SIZE, pixel), on_stack(LONGEST_RUN, pixel)
        terms, corners = on_stack(TERMS_SIZE, term_type), on_stack(LONGEST_RUN, np.int32)
        seen, spans = on_stack(SPANS_SIZE, np.int32), on_stack(SPANS_SIZE, np.int32)
        whole_image = footprint_of(inverse_of(frame), 0, 0, height, width, reach, 0.0)
        list_spans(seen, whole_image, (top, bottom), (left, last))
        uncached = target.size * target.itemsize > CACHED_BYTES
        stacked = len(source) > 1 and height * width * source.itemsize <= SMALL_IMAGE_BYTES
        next_tile = int(frame.sin * TILE_COLUMNS), int(frame.cos * TILE_COLUMNS)

        right = min(left + TILE_COLUMNS + lead(target, (image, top, left)), last)
        while left < last:
            count = right - left
            columns = (count + lanes - 1) // lanes * lanes
            needed = footprint_of(frame, top, left, bottom - top, columns, 0.0, reach)
            first, end = max(needed.top, -rim), min(needed.bottom, height + rim)
            list_spans(
                spans,
                needed,
                (first, end),
                (max(needed.left, -rim), min(needed.right, width + rim)),
            )
            # The patch starts a row early, for the vectors that are written before their place.
            block = Block(frame, motion, top, left, needed.top - 1, needed.left, terms, corners)
            tabulate(block, bottom - top, columns)
            for row in range(first, end):
                if uncached and row + COPY_AHEAD < end:
                    prefetch_span(source, term, span(spans, first, row + COPY_AHEAD), (0, 0))
                at = (row - block.buffer_top) * PITCH - block.buffer_left
                copy_row(patch, at, source, term, span(spans, first, row), fill)

            fetched = first
            for row in range(top, bottom):
                # Ask for what comes next a little at a time, while this tile is made.
                if uncached and stacked:
                    start = left * (bottom - top) + (row - top) * count  # In the order of memory.
                    prefetch(source, term + 1, (top, start, start + count))
                elif uncached:
                    while (fetched - first) * (bottom - top) < (row + 1 - top) * (end - first):
                        prefetch_span(source, term, span(spans, first, fetched), next_tile)
                        fetched += 1
                line = line_for(target, (image, row, left), count, add, lanes, spare)
                _, start, stop = span(seen, top, row)
                start, stop = max(start, left), min(stop, right)
                if stop - start < count:
                    blank(line, 0, count, fill)
                if start < stop:
                    sample(line, patch, block, (row, start - (start - left) % lanes, stop))
                deliver(target, (image, row, left), line, count, add)
            left, right = right, min(right + TILE_COLUMNS, last)

    return work_on
