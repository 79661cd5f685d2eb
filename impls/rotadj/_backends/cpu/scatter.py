"""The adjoint kernels. Each tile of the result sums, in cells of its own, all that lands on it.

No two threads share a tile, so there are no atomics, and the order of each sum is fixed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cpu.footprints import SPANS_SIZE, footprint_of, list_spans, span
from rotadj._backends.cpu.memory import Buffer, separate
from rotadj._backends.cpu.positions import LONGEST_RUN, TERMS_SIZE, Block, tabulate
from rotadj._backends.cpu.prefetching import is_uncached, prefetch_moved
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, at_address, on_stack
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.stencils import Operator
from rotadj._backends.cpu.strips import STRIP_ROWS, Strip
from rotadj._backends.cpu.traffic import (
    LONGEST_LEAD,
    blank,
    deliver,
    fetch,
    is_direct,
    lead,
    line_of,
)
from rotadj._backends.cpu.vectors import Value, loop
from rotadj._backends.cpu.windows import Cells
from rotadj._backends.frames import Frame, Motion, inverse_of

TILE_ROW_BYTES = 512


def scatter(operator: Operator) -> Callable[..., None]:
    """The function that computes one strip of the result, in each image of a group."""
    pixel, term_type, group = operator.dtype.type, operator.term_type, operator.group
    lanes, reach, rim = operator.lanes, operator.reach, operator.rim
    tile_columns = TILE_ROW_BYTES // (group * operator.dtype.itemsize)
    # The cells in the rim catch the lanes that run past the tile, and never reach the result.
    layout = Cells(operator.side, tile_columns + LONGEST_LEAD + 2 * rim)
    pitch, slots, (above, before) = layout.pitch, layout.slots, (n - 1 for n in layout.block)
    cell_size, spare_size = slots * group, LONGEST_RUN * group
    size = (STRIP_ROWS + 2 * rim) * pitch * cell_size
    assert size * operator.dtype.itemsize <= SCRATCH_BYTES

    @staged
    def spread(
        cells: Buffer, source: Buffer, term: Value, block: Block, run: Any, zero: Any
    ) -> None:
        with operator.each_vector(block, run, pitch, slots) as (step, corners, stencil):
            place = run[0], block.left + step
            images = source.seen_as(cells.element)
            rows = [fetch(images, [term + k, *place], zero) for k in range(group)]
            pixels = [part for row in rows for part in separate(row, cells.parts)]
            layout.add(cells.grouped(group), corners, stencil.scatter(pixels))

    @staged
    def collect(line: Buffer, cells: Buffer, corner: Value, count: Value) -> None:
        with loop(0, count, lanes) as step:
            sums = layout.take(cells.grouped(group), corner + step)
            for k, own in enumerate(separate(sums, group)):  # Only real images come in groups.
                line.store([step + k * LONGEST_RUN], own)

    @register_jitable
    def work_on(
        source: Any,
        target: Any,
        strip: Strip,
        frame: Frame,
        motion: Motion,
        zero: Any,
        scratch: int,
    ) -> None:
        term, image, top, bottom, left, last, add, opens, closes = strip
        _, height, width = source.shape
        cells, spare = at_address(scratch, size, pixel), on_stack(spare_size, pixel)
        terms, corners = on_stack(TERMS_SIZE, term_type), on_stack(LONGEST_RUN, np.int32)
        spans = on_stack(SPANS_SIZE, np.int32)
        inverse = inverse_of(frame)
        next_tile = int(inverse.sin * tile_columns), int(inverse.cos * tile_columns)

        right = min(left + tile_columns + lead(target, (image, top, left)), last)
        cleared = 0  # Columns of cells that the last tile cleared, in all but the bottom rows.
        while left < last:
            count = right - left
            for row in range(-above, bottom - top if opens else -above):
                at = (row + rim) * pitch + rim
                start = cleared - before if row < bottom - top - above else -before
                blank(cells, (at + start) * cell_size, (at + count) * cell_size, zero)
            readers = footprint_of(inverse, top, left, bottom - top, count, reach, 0.0)
            rows = max(readers.top, 0), min(readers.bottom, height)
            columns = max(readers.left, 0), min(readers.right, width)
            list_spans(spans, readers, rows, columns)
            block = Block(frame, motion, rows[0], columns[0], top - rim, left - rim, terms, corners)
            tabulate(block, rows[1] - rows[0], columns[1] - columns[0] + 2 * lanes)
            for row in range(rows[0], rows[1]):
                run = span(spans, rows[0], row)
                if is_uncached(source):
                    for k in range(group):
                        prefetch_moved(source, term + k, run, next_tile)
                spread(cells, source, term, block, run, zero)
            in_place = group == 1 and count % lanes == 0 and not add and is_direct(target, spare)
            for row in range(top, bottom if closes else top):
                line = line_of(target, (image, row, left), count, pixel) if in_place else spare
                collect(line, cells, (row - top + rim) * pitch + rim, count)
                for k in range(group):
                    deliver(target, (image + k, row, left), line[k * LONGEST_RUN :], count, add)
            left, right, cleared = right, min(right + tile_columns, last), count

    return work_on
