"""Asking for memory ahead of time. A slanted tile's rows are too short for the CPU to guess."""

from typing import Any

from rotadj._backends.cpu.control import loop, when
from rotadj._backends.cpu.footprints import span
from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.vectors import Value, larger, smaller

CACHED_BYTES = 2**20
"""The size above which prefetching pays. Less is likely in a near cache, where it only costs."""
SMALL_IMAGE_BYTES = 2**22
"""The largest image that counts as small.

In a stack of these, the next ones fit a far cache too.
"""


def is_uncached(images: Buffer) -> Value:
    """Whether prefetching pays. It does not for the rays of a projection, which are all one row."""
    return (images.size > CACHED_BYTES) & (images.strides[1] != 0)


def prefetch(images: Buffer, image: Value, run: Any) -> None:
    row, start, stop = run
    with loop(start, stop, images.per_line) as column:
        images.prefetch([image, row, column])


def prefetch_moved(images: Buffer, image: Value, run: Any, shift: Any) -> None:
    """Prefetch what lies on the image of a run, once that has moved down and across by `shift`."""
    (_, height, width), row = images.shape, run[0] + shift[0]
    start, stop = larger(run[1] + shift[1], 0), smaller(run[2] + shift[1], width)
    with when(row.below(height)):
        prefetch(images, image, (row, start, stop + (images.per_line - 1)))


def look_ahead(
    source: Buffer, term: Value, group: int, tile: Any, row: Value, next_patch: Any
) -> None:
    """While one row of a tile is made, ask for that row's share of what is read next.

    In a stack of small images, that is the next group in the order of memory, which comes fastest.
    Otherwise it is the next tile's patch: this one's spans and their rows, and a shift.
    """
    (top, bottom, left, right), (spans, (first, end), shift) = tile, next_patch
    count, height, width = source.shape
    is_stack = (count > 1) & (height * width * source.pixel_size <= SMALL_IMAGE_BYTES)
    with loop(term, term + group) as image:
        with when(is_stack):
            start = left * (bottom - top) + (row - top) * (right - left)
            prefetch(source, image + group, (top, start, start + right - left))
        with when(~is_stack):
            share = larger(end - first, 0).pieces(bottom - top)
            start = first + (row - top) * share
            with loop(start, smaller(start + share, end)) as own:
                prefetch_moved(source, image, span(spans, first, own), shift)
