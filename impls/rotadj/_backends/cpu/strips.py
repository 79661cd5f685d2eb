"""Strips: the rows of tiles that threads share out."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cpu.footprints import SPANS_SIZE, footprint_of, list_spans, span
from rotadj._backends.cpu.scratch import on_stack
from rotadj._backends.cpu.traffic import flood, wipe
from rotadj._backends.frames import Frame, inverse_of

STRIP_ROWS, NARROWEST_STRIP, WIDEST_STRIP = 64, 128, 8192
FEWEST_STRIPS = 16
WIDEST_REACH = 4.25  # A window extends no further from its position, in any direction.


class Strip(NamedTuple):
    """A piece of the target's `image`, and the source's image that makes one `term` of it."""

    term: int
    image: int
    top: int
    bottom: int
    left: int
    right: int
    add: bool
    opens: bool
    closes: bool
    """A strip of one tile may keep an adjoint's sums in scratch, from term to term."""


@register_jitable
def strip_columns(bands: int, width: int, alone: bool) -> int:
    """Wide strips are the cheapest, but threads need enough of them to share."""
    if alone or bands >= FEWEST_STRIPS:
        return WIDEST_STRIP
    columns = width * bands // FEWEST_STRIPS
    return min((columns // NARROWEST_STRIP + 1) * NARROWEST_STRIP, WIDEST_STRIP)


@register_jitable
def trim(source: Any, target: Any, strip: Strip, writes: Frame, fill: Any) -> Strip:
    """Fill the ends that the source, placed by `writes`, does not reach, and return the rest."""
    term, image, top, bottom, left, right, add, _, _ = strip
    if target.shape[1] <= STRIP_ROWS and target.shape[2] <= NARROWEST_STRIP:
        return strip  # Looking would cost more than it could save.
    first, last = _in_reach(source, strip, writes)
    if not add:
        _fill(target, image, (top, bottom), (left, first), fill)
        _fill(target, image, (top, bottom), (last, right), fill)
    return Strip(term, image, top, bottom, first, last, add, True, True)


@register_jitable
def _in_reach(source: Any, strip: Strip, writes: Frame) -> tuple[int, int]:
    """The first and the last column. Only whole tiles are worth leaving out."""
    (_, height, width), (top, bottom, left, right) = source.shape, strip[2:6]
    read = footprint_of(
        inverse_of(writes), top, left, bottom - top, right - left, 0.0, WIDEST_REACH
    )
    if read.bottom <= 0 or read.top >= height or read.right <= 0 or read.left >= width:
        return right, right
    spans = on_stack(SPANS_SIZE, np.int32)
    reached = footprint_of(writes, 0, 0, height, width, WIDEST_REACH, 0.0)
    list_spans(spans, reached, (top, bottom), (left, right))
    first, last = right, left
    for row in range(top, bottom):
        _, start, stop = span(spans, top, row)
        if start < stop:
            first = min(first, start - (start - left) % NARROWEST_STRIP)
            last = max(last, min(stop + (left - stop) % NARROWEST_STRIP, right))
    return first, max(first, last)


@register_jitable
def _fill(target: Any, image: int, rows: Any, columns: Any, fill: Any) -> None:
    (top, bottom), (left, right) = rows, columns
    is_clear, count = fill == 0 and target.strides[2] == target.itemsize, right - left
    if is_clear and count * target.itemsize == target.strides[1]:
        bottom, count = top + 1, count * (bottom - top)
    for row in range(top, bottom if count else top):
        if is_clear:
            wipe(target, (image, row, left), count)
        else:
            flood(target, image, (row, left, right), fill)
