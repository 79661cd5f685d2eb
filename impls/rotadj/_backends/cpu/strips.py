"""Strips: the rows of tiles that threads share out."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from rotadj._backends.cpu.footprints import SPANS_SIZE, footprint_of, list_spans, span
from rotadj._backends.cpu.scratch import on_stack
from rotadj._backends.cpu.traffic import flood
from rotadj._backends.frames import Frame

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
    _, height, width = source.shape
    spans = on_stack(SPANS_SIZE, np.int32)
    reached = footprint_of(writes, 0, 0, height, width, WIDEST_REACH, 0.0)
    list_spans(spans, reached, (top, bottom), (left, right))
    first, last = right, left
    for row in range(top, bottom):
        _, start, stop = span(spans, top, row)
        if start < stop:  # Only whole tiles are worth leaving out.
            first = min(first, start - (start - left) % NARROWEST_STRIP)
            last = max(last, min(stop + (left - stop) % NARROWEST_STRIP, right))
    last = max(first, last)
    if not add and last - first < right - left:
        for row in range(top, bottom):
            flood(target, image, (row, left, first), fill)
            flood(target, image, (row, last, right), fill)
    return Strip(term, image, top, bottom, first, last, add, True, True)
