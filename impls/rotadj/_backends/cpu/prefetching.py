"""Asking for memory ahead of time. A slanted tile's rows are too short for the CPU to guess."""

from typing import Any

from numba.extending import register_jitable

from rotadj._backends.cpu.footprints import span
from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.vectors import Value, larger, loop, smaller, when

CACHED_BYTES = 2**20  # Less than this is likely in a near cache, where prefetching only costs.
SMALL_IMAGE_BYTES = 2**22  # In a stack of these, the next ones fit a far cache too.


@register_jitable
def is_uncached(images: Any) -> bool:
    """The rays of a projection are all one row."""
    return images.size * images.itemsize > CACHED_BYTES and images.strides[1] != 0


@staged
def prefetch(images: Buffer, image: Value, run: Any) -> None:
    row, start, stop = run
    with loop(start, stop, images.per_line) as column:
        images.prefetch([image, row, column])


@staged
def prefetch_moved(images: Buffer, image: Value, run: Any, shift: Any) -> None:
    """Ask for what lies on the image of a run, once that has moved down and across by `shift`."""
    (_, height, width), row = images.shape, run[0] + shift[0]
    start, stop = larger(run[1] + shift[1], 0), smaller(run[2] + shift[1], width)
    with when(row.below(height)):
        prefetch(images, image, (row, start, stop + (images.per_line - 1)))


@register_jitable(forceinline=True)
def look_ahead(source: Any, term: int, group: int, tile: Any, row: int, next_patch: Any) -> None:
    """While one row of a tile is made, ask for that row's share of what is read next.

    In a stack of small images, that is the next group in the order of memory, which comes fastest.
    Otherwise it is the next tile's patch: this one's spans and their rows, and a shift.
    """
    (top, bottom, left, right), (spans, (first, end), shift) = tile, next_patch
    count, height, width = source.shape
    for image in range(term, term + group):
        if count > 1 and height * width * source.itemsize <= SMALL_IMAGE_BYTES:
            start = left * (bottom - top) + (row - top) * (right - left)
            prefetch(source, image + group, (top, start, start + right - left))
        else:
            share = (end - first + bottom - top - 1) // (bottom - top)
            start = first + (row - top) * share
            for own in range(start, min(start + share, end)):
                prefetch_moved(source, image, span(spans, first, own), shift)
