"""Asking for memory ahead of time. A slanted tile's rows are too short for the CPU to guess."""

from collections.abc import Sequence

from rotadj._backends.cpu.control import loop, when
from rotadj._backends.cpu.footprints import Interval, Run, span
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


def prefetch(images: Buffer, image: Value, run: Run) -> None:
    row, start, stop = run
    with loop(start, stop, images.per_line) as column:
        images.prefetch([image, row, column])


def prefetch_moved(images: Buffer, image: Value, run: Run, shift: Sequence[Value]) -> None:
    """Prefetch what lies on the image of a run, once that has moved down and across by `shift`."""
    (_, height, width), row = images.shape, run.row + shift[0]
    start, stop = larger(run.start + shift[1], 0), smaller(run.stop + shift[1], width)
    with when(row.below(height)):
        prefetch(images, image, Run(row, start, stop + (images.per_line - 1)))


def look_ahead(
    source: Buffer,
    term: Value,
    group: int,
    tile: Sequence[Value],
    row: Value,
    spans: Buffer,
    rows: Interval,
    shift: Sequence[Value],
) -> None:
    """While one row of a tile is made, ask for that row's share of what is read next.

    In a stack of small images, that is the next group in the order of memory, which comes fastest.
    Otherwise it is the next tile's patch: the `spans` of this one's `rows`, moved by `shift`.
    """
    (top, bottom, left, right), (first, end) = tile, rows
    count, height, width = source.shape
    is_stack = (count > 1) & (height * width * source.pixel_size <= SMALL_IMAGE_BYTES)
    with loop(term, term + group) as image:
        with when(is_stack):
            start = left * (bottom - top) + (row - top) * (right - left)
            prefetch(source, image + group, Run(top, start, start + right - left))
        with when(~is_stack):
            share = larger(end - first, 0).pieces(bottom - top)
            start = first + (row - top) * share
            with loop(start, smaller(start + share, end)) as own:
                prefetch_moved(source, image, span(spans, first, own), shift)
