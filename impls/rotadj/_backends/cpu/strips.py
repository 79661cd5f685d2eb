"""Strips: the rows of tiles that threads share out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from rotadj._backends.cpu.control import Variable, loop, loop_while, when
from rotadj._backends.cpu.footprints import SPANS_SIZE, Run, footprint_of, list_spans, span
from rotadj._backends.cpu.frames import Frame, Motion, inverse_of
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer, Fill
from rotadj._backends.cpu.scratch import on_stack
from rotadj._backends.cpu.traffic import flood, is_zero, wipe
from rotadj._backends.cpu.vectors import Value, larger, smaller, where

STRIP_ROWS, NARROWEST_STRIP, WIDEST_STRIP = 64, 128, 8192
FEWEST_STRIPS = 16
LONGEST_LEAD = CACHE_LINE // 4
"""A bound on what `lead` returns, and on how much a tile may be wider than the others."""
WIDEST_REACH = 4.25
"""The furthest that any window extends from its position, in any direction."""


class Strip(NamedTuple):
    """A block of the target's `image`, and the source's image that makes one `term` of it."""

    term: Value
    image: Value
    top: Value
    bottom: Value
    left: Value
    right: Value
    add: Value
    opens: Value
    """Whether this is the first term, so that an adjoint's sums start from zero."""
    closes: Value
    """Whether this is the last term, so that the sums are written out.

    A strip of one tile may keep an adjoint's sums in scratch, from term to term.
    """
    rule: Value


class Work(NamedTuple):
    """What a routine gets, to make one strip of the result."""

    source: Buffer
    target: Buffer
    strip: Strip
    frame: Frame
    motion: Motion
    fill: Fill
    """The outside of a forward's source. An adjoint gets zero."""
    scratch: Value


def strip_columns(bands: Value, width: Value, is_alone: Value) -> Value:
    """The width of a strip. Wide ones are the cheapest, but threads need enough to share."""
    columns = (width * bands // FEWEST_STRIPS // NARROWEST_STRIP + 1) * NARROWEST_STRIP
    return where(is_alone | (bands >= FEWEST_STRIPS), WIDEST_STRIP, smaller(columns, WIDEST_STRIP))


@contextmanager
def each_tile(strip: Strip, columns: int, ahead: Value | int) -> Iterator[tuple[Value, Value]]:
    """The staged loop over the left and right of a strip's tiles.

    The first is `ahead` columns wider, and the last takes in what would be a sliver.
    """
    done, end = Variable(strip.left), Variable(strip.left + columns + ahead)
    with loop_while(lambda: done.value < strip.right, strip.left.builder):
        left = done.value
        right = where(strip.right - left <= columns + LONGEST_LEAD, strip.right, end.value)
        yield left, right
        done.value, end.value = right, right + columns


def trim(source: Buffer, target: Buffer, strip: Strip, writes: Frame, fill: Fill) -> Strip:
    """Fill the ends that the source, placed by `writes`, does not reach, and return the rest."""
    left, right = Variable(strip.left), Variable(strip.right)
    # In a small image, looking would cost more than it could save.
    with when((target.shape[1] > STRIP_ROWS) | (target.shape[2] > NARROWEST_STRIP)):
        left.value, right.value = first, last = in_reach(source, strip, writes, NARROWEST_STRIP)
        with when(~strip.add), loop(0, first.like(2)) as side:
            ends = where(side == 0, strip.left, last), where(side == 0, first, strip.right)
            _fill(target, strip._replace(left=ends[0], right=ends[1]), fill)
    return strip._replace(left=left.value, right=right.value)


def in_reach(source: Buffer, strip: Strip, writes: Frame, unit: int) -> tuple[Value, Value]:
    """The columns of a strip that the source, placed by `writes`, reaches, in whole units."""
    _, height, width = source.shape
    top, bottom, left, right = strip.top, strip.bottom, strip.left, strip.right
    block = top, left, bottom - top, right - left
    read = footprint_of(inverse_of(writes), *block, 0.0, WIDEST_REACH)
    first, last = Variable(right), Variable(left)
    with when((read.bottom > 0) & (read.top < height) & (read.right > 0) & (read.left < width)):
        spans = on_stack(source.builder, SPANS_SIZE, np.int32)
        reached = footprint_of(writes, 0, 0, height, width, WIDEST_REACH, 0.0)
        list_spans(spans, reached, (top, bottom), (left, right))
        with loop(top, bottom) as row:
            _, start, stop = span(spans, top, row)
            with when(start < stop):
                first.value = smaller(first.value, start - (start - left) % unit)
                end = left + (stop - left).pieces(unit) * unit
                last.value = larger(last.value, smaller(end, right))
    return first.value, larger(first.value, last.value)


def _fill(target: Buffer, strip: Strip, fill: Fill) -> None:
    image, top, bottom, left, right = strip.image, strip.top, strip.bottom, strip.left, strip.right
    is_clear, count = is_zero(fill) & target.is_dense, right - left
    is_one_run = is_clear & (count * target.pixel_size == target.strides[1])
    with when(count > 0), loop(top, where(is_one_run, top + 1, bottom)) as row:
        with when(is_clear):
            wipe(target, (image, row, left), where(is_one_run, count * (bottom - top), count))
        with when(~is_clear):
            flood(target, image, Run(row, left, right), fill)
