"""What moves between the images and a tile's buffers, a row at a time.

Borders, strides, sums and the caches are dealt with here, so the kernels see one dense case.
Memory is asked for ahead of time, since a slanted tile's rows are too short for the CPU to guess.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from operator import and_

from rotadj._backends.cpu.borders import FILLS, Columns, shown
from rotadj._backends.cpu.control import either, loop, when
from rotadj._backends.cpu.footprints import Interval, Run, span
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer, Fill, as_pixel, repeated
from rotadj._backends.cpu.vectors import FLOAT16, INT32, Value, call, join, larger, smaller, where
from rotadj._backends.cpu.windows import side_by_side

STREAMED_BYTES = 2**23
"""The size above which a result bypasses the caches. It would only push its own source out."""
ROWS_AHEAD = 2

Place = Sequence[Value]
"""The index of a pixel: its image, its row and its column."""
Spans = tuple[Buffer, Interval]
"""A table of spans, and the rows that it lists."""
CACHED_BYTES = 2**20
"""The size above which prefetching pays. Less is likely in a near cache, where it only costs."""
SMALL_IMAGE_BYTES = 2**22
"""The largest image that counts as small. In a stack of these, the next ones fit a far cache."""


def fetch(source: Buffer, index: Place, fill: Fill) -> Value:
    """Load a vector that starts on the image, continued by `fill`."""
    whole = where(source.is_dense, source.shape[2] - source.width, -1)
    return either(index[2] <= whole, lambda: source.load(index), lambda: _edge(source, index, fill))


def _edge(source: Buffer, index: Place, fill: Fill) -> Value:
    """Load a vector that has gaps or runs off the image, continued by `fill`."""
    mask = index[2].to(INT32).counted(source.width) < source.shape[2].to(INT32)
    rest = repeated(fill, source.width)
    dense, apart = (partial(each.load_some, index, mask, rest) for each in (source, source.apart()))
    return either(source.is_dense, dense, apart)


def _with_gaps(source: Buffer, index: Place, fill: Fill) -> Value:
    """Load a vector from a row that has gaps, continued by `fill`.

    It is faster than `_edge`, but would take registers from an adjoint's inner loop.
    """
    is_whole = index[2] <= source.shape[2] - source.width
    return either(is_whole, lambda: source.apart().load(index), lambda: _edge(source, index, fill))


def copy_row(
    patch: Buffer,
    at: Value,
    source: Buffer,
    image: Value,
    run: Run,
    ahead: tuple[Value, Value],
    fill: Fill,
    columns: Columns | None,
) -> None:
    """Copy a run to `at` plus its columns. Up to a vector more may be written at each end.

    It takes as many images as a pixel of the patch has room for, and asks for what lies `ahead`.
    The outside is `fill`, unless `columns` has a rule that continues the image instead.
    """
    source = source.seen_as(patch.element)
    (row, start, stop), (_, height, width), lanes = run, source.shape, source.width
    if columns:
        is_shown = row.below(height) | (columns.rule == FILLS)
        row = either(is_shown, lambda: run.row, lambda: shown(run.row, height, columns.rule))
    first, end = larger(start, 0), where(row.below(height), smaller(stop, width), 0)
    images, dense = [image + k for k in range(patch.parts // source.parts)], source.dense()

    def copy(column: Value, load: Callable[[Place], Value] = dense.load) -> None:
        vectors = [load([own, row, column]) for own in images]
        patch.store([at + column], side_by_side(vectors, source.parts))

    def beyond(start: Value, stop: Value) -> None:
        if columns:
            with when(columns.rule != FILLS), loop(start, stop, lanes) as column:
                places = [columns.at(column + lane) for lane in range(lanes)]
                copy(column, lambda index: join([source.load([*index[:2], n], 1) for n in places]))
            stop = where(columns.rule == FILLS, stop, start)
        blank(patch, at + start, at + stop, fill)

    beyond(start, smaller(stop, 0))
    # At the right edge a vector steps back to stay on the image, because masked loads are slow.
    steps_back, last = source.is_dense & (width >= lanes), width - lanes
    with when(steps_back):
        whole = first, smaller(end, last), lanes
        with when(ahead[0] == 0), loop(*whole) as column:
            copy(column)
        with when(ahead[0] > 0), loop(*whole) as column:
            copy(column)
            for own in images:
                dense.prefetch([own, row + ahead[0], column + ahead[1]])
        with when(larger(first, last) < end):
            copy(last)
    with when(steps_back == 0), loop(first, end, lanes) as column:
        copy(column, lambda index: _with_gaps(source, index, fill))
        for own, half in product(images, (0, lanes // 2)):
            source.prefetch([own, row + ahead[0], column + ahead[1] + half])
    beyond(larger(first, end), stop)


def blank(buffer: Buffer, start: Value | int, stop: Value, fill: Fill) -> None:
    """Fill a range of a flat buffer, rounded up to whole vectors."""
    with loop(start, stop, buffer.width) as step:
        buffer.store([step], repeated(fill, buffer.width * buffer.parts // len(as_pixel(fill))))


def flood(target: Buffer, image: Value, run: Run, fill: Fill) -> None:
    """Fill a run of the result."""
    (row, start, stop), lanes = run, target.width
    vector, target = repeated(fill, lanes), target.seen_as(as_pixel(fill)[0].element)
    is_whole = target.is_dense & (stop - start >= lanes)
    with when(is_whole):
        target.dense().store([image, row, start], vector)
        # A store that straddles two cache lines costs as much as two.
        excess = (target.address([image, row, start]) // target.pixel_size) & (lanes - 1)
        with loop(start + lanes - excess, stop, lanes) as column:
            target.dense().store([image, row, smaller(column, stop - lanes)], vector)
    with when(is_whole == 0), loop(start, stop, 1) as column:
        target.apart().store([image, row, column], repeated(fill, 1))


def wipe(target: Buffer, index: Place, count: Value) -> None:
    """Clear pixels that lie side by side. The C library does it twice as fast as `flood`."""
    builder, size = count.builder, count * target.pixel_size
    call(builder, "memset", size.raw.type, target.address(index).raw, INT32(0), size.raw)


def room_after(target: Buffer, row: Value, count: Value, bottom: Value) -> Value:
    """How many pixels may be written from the start of a run, whose strip is made downwards.

    A whole row may spill into the later ones, if they follow it in memory.
    """
    return where(target.strides[1] == count * target.pixel_size, (bottom - row) * count, count)


def line_of(target: Buffer, index: Place, size: Value, room: Value, spare: Buffer) -> Buffer:
    """Where a run of the result is made: in its own place if it fits and may, or in `spare`."""
    is_alike = target.dtype == spare.dtype
    in_place = (size <= room) & target.is_dense & (streams(target) == 0) & is_alike
    address = where(in_place, target.address(index), spare.address([]))
    return spare.viewed([where(in_place, room, spare.shape[0])], spare.strides, address)


def is_zero(fill: Fill) -> Value:
    return reduce(and_, (part == 0 for part in as_pixel(fill)))


def deliver(target: Buffer, index: Place, line: Buffer, count: Value, add: Value) -> None:
    """Write the pixels that were made in `line` into the result, unless they are there, or add."""
    target = target.seen_as(line.seen)
    with when(target.is_dense):
        deliver_densely(target.dense(), index, line, count, add)
    if not target.is_contiguous:
        with when(target.is_dense == 0):
            _put(target.apart(), index, line, (count.like(0), count), add)


def _put(
    target: Buffer, index: Place, line: Buffer, steps: Interval, add: Value | None = None
) -> None:
    (image, row, column), (start, stop), lanes = index, steps, target.width
    whole = start + (stop - start) // lanes * lanes

    def added(vector: Value, old: Callable[[], Value]) -> Value:
        return vector if add is None else either(add, lambda: old() + vector, lambda: vector)

    with loop(start, whole, lanes) as step:
        at = [image, row, column + step]
        target.store(at, added(line.load([step]), partial(target.load, at)))
    if add is None:  # The last vector steps back, because masked stores are slow.
        with when((start < whole) & (whole < stop)):
            target.store([image, row, column + stop - lanes], line.load([stop - lanes]))
        whole = where(start < whole, stop, whole)
    with when(whole < stop):
        at, vector = [image, row, column + whole], line.load([whole])
        mask = stop.to(INT32).lanes(lanes) < (stop - whole).to(INT32)
        target.store(at, added(vector, partial(target.load_some, at, mask, vector)), mask)


def deliver_densely(target: Buffer, index: Place, line: Buffer, count: Value, add: Value) -> None:
    """Do `deliver` for a target whose rows have no gaps, with streaming stores if those pay."""
    (image, row, column), zero = index, count.like(0)

    def ask_ahead(start: Value, stop: Value) -> None:
        with when(target.size > CACHED_BYTES):
            prefetch(target, image, Run(row + ROWS_AHEAD, column + start, column + stop))

    def plainly(start: Value, stop: Value) -> None:
        ask_ahead(start, stop)
        _put(target, index, line, (start, stop))

    in_place, converts = line.address([]) == target.address(index), target.element != line.seen
    with when((in_place | add | converts) & (target.strides[1] != 0)):
        ask_ahead(zero, count)
    if converts:
        with when(~in_place):
            _put(target, index, line, (zero, count), add if target.element == FLOAT16 else None)
        return
    with when(add):
        _put(target, index, line, (zero, count), add.like(1))
    with when((in_place | add) == 0):
        head = smaller(lead(target, index), count)
        body = head + (count - head) // target.per_line * target.per_line * streams(target)
        plainly(zero, head)
        with loop(head, body, target.per_line) as step:
            target.stream([image, row, column + step], line.load([step], target.per_line))
        plainly(body, count)


def streams(target: Buffer) -> Value:
    """Whether whole cache lines of the result are to bypass the caches, as 1 or 0."""
    steps = target.address([]) | target.strides[0] | target.strides[1]
    aligned = target.is_dense & ((steps & (target.pixel_size - 1)) == 0)
    worthwhile = (target.size > STREAMED_BYTES) & (target.pixel_size in (4, 8, 16))
    return where(aligned & worthwhile & (target.strides[1] != 0), target.size.like(1), 0)


def lead(target: Buffer, index: Place) -> Value:
    """How many pixels from `index` come before the first line that is streamed."""
    gap = (0 - target.address(index)) & (CACHE_LINE - 1)
    return gap // target.pixel_size * streams(target)


def finish(target: Buffer) -> None:
    """Let other threads see the result, if any of it was streamed."""
    with when(streams(target) == 1):
        target.fence()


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
    source: Buffer, images: Interval, tile: Place, row: Value, patch: Spans, shift: Place
) -> None:
    """While one row of a tile is made, ask for that row's share of what is read next.

    In a stack of small images, that is the next group in the order of memory, which comes fastest.
    Otherwise it is the next tile's patch: this one's, moved by `shift`.
    """
    (top, bottom, left, right), (spans, (first, end)) = tile, patch
    count, height, width = source.shape
    is_stack = (count > 1) & (height * width * source.pixel_size <= SMALL_IMAGE_BYTES)
    with loop(*images) as image:
        with when(is_stack):
            start = left * (bottom - top) + (row - top) * (right - left)
            prefetch(source, image + (images[1] - images[0]), Run(top, start, start + right - left))
        with when(~is_stack):
            share = larger(end - first, 0).pieces(bottom - top)
            start = first + (row - top) * share
            with loop(start, smaller(start + share, end)) as own:
                prefetch_moved(source, image, span(spans, first, own), shift)
