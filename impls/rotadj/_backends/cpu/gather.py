"""The forward kernels. Each tile of the result is made from a patch: a copy of what it reads.

A patch has the outside of the image filled in, keeps offsets within 32 bits, and spares the cache
the collisions that power-of-two row lengths cause.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

from rotadj._backends.cpu import footprints, memory, positions, traffic
from rotadj._backends.cpu.borders import CROPS, Columns
from rotadj._backends.cpu.control import Variable, loop, when
from rotadj._backends.cpu.footprints import SPANS_SIZE, Interval, Run, list_spans, span
from rotadj._backends.cpu.memory import Buffer, Fill, as_pixel, interleave, repeated
from rotadj._backends.cpu.positions import FRACTION_BITS, LONGEST_RUN, TERMS_SIZE, Block, tabulate
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, at_address, on_stack
from rotadj._backends.cpu.stencils import Operator, Vector, blend
from rotadj._backends.cpu.strips import LONGEST_LEAD, STRIP_ROWS, Work, each_tile
from rotadj._backends.cpu.traffic import copy_row, deliver, is_uncached, is_zero
from rotadj._backends.cpu.vectors import FLOAT64, INT32, INT64, Value, larger, smaller, where
from rotadj._backends.cpu.windows import read_windows

TILE_ROW_BYTES = 1024
ROWS_AHEAD = 12
"""How many rows ahead of the one being copied to prefetch, over all images of a group."""


class Row(NamedTuple):
    """One row of a tile, whose patch is ready."""

    operator: Operator
    block: Block
    patch: Buffer
    pitch: int
    seen: Run
    """The outputs that are not just the fill."""
    left: Value
    width: Value
    """The tile's columns."""

    def each_vector(self, last: Value | None = None) -> AbstractContextManager[Vector]:
        """The staged loop over the vectors that hold `seen`."""
        row, start, stop = self.seen
        run = Run(row, start - (start - self.left) % self.operator.lanes, stop)
        return self.operator.each_vector(self.block, run, self.pitch, self.patch.parts, last)

    def make(self, lines: list[Buffer], last: Value) -> None:
        """Store the vectors that hold `seen`, in a line for each image."""
        with self.each_vector(last) as (step, corners, stencil):
            made = stencil.gather(read_windows(self.patch, corners, self.operator.side, self.pitch))
            for n, own in enumerate(lines):
                own.store([step], interleave(made[n * own.parts : (n + 1) * own.parts]))


def gather(operator: Operator, work: Work) -> None:
    """Compute one strip of the result, in each image of a group."""
    source, target, strip, _, _, fill, _ = work
    group, lanes, image, add = operator.group, operator.lanes, strip.image, strip.add
    # A blend that is rounded at once would run short of registers, so `deliver` rounds it.
    dtype, is_cold = target.dtype if operator.side == 1 else operator.pixel, is_uncached(target)
    is_cold &= not operator.slides  # The processor foresees long rows by itself.
    longest = LONGEST_LINE if operator.slides else LONGEST_RUN
    spare = on_stack(source.builder, longest * group, dtype)
    spare = spare.seen_as(memory.element_of(operator.pixel))
    ahead = traffic.lead(target, (image, strip.top, strip.left))
    rows = each_level_row if operator.slides else partial(each_row, is_cold=is_cold)
    with rows(operator, work, ahead) as tile:
        (row, start, stop), left, count = tile.seen, tile.left, tile.width
        # The last vector steps back to fit, so that a row is made in its own place.
        last, is_short = larger(count - lanes, 0), stop - start < count
        # A blend of fills is not quite the fill. Mending that reads the row, which two threads
        # may be making if their groups overlap.
        mends = (strip.rule == CROPS) | ~is_zero(fill)
        room = traffic.room_after(target, row, count, strip.bottom)
        room = where(add | (mends & (group > 1)), 0, room)

        def line(k: Value | int) -> Buffer:
            own = spare.after(k * longest)
            return traffic.line_of(target, (image + k, row, left), last + lanes, room, own)

        with when(~add | (start < stop)):
            with when(is_short & ~add), loop(0, count.like(group)) as k:
                gaps = (left, smaller(start, left + count)), (larger(start, stop), left + count)
                for begin, end in gaps:
                    with loop(begin - left, end - left, lanes) as step:
                        line(k).store([smaller(step, last)], repeated(fill, lanes))
            lines = list(map(line, range(group)))
            with when(start < stop):
                tile.make(lines, last)
            with when(mends & (start < stop) & is_short), loop(0, count.like(group)) as k:
                _fill_around(line(k), start - left, stop - left, last, fill)
            is_spare = lines[0].address([]) == spare.address([])
            with when(is_cold | is_spare), loop(0, count.like(group)) as k:
                # What is added has a fill of zero, so only the vectors that were made count.
                first = where(add, (start - left) // lanes * lanes, 0)
                end = where(add, smaller((stop - left).pieces(lanes) * lanes, count), count)
                place = image + k, row, left + first
                deliver(target, place, line(k).after(first), end - first, add)


@contextmanager
def each_row(operator: Operator, work: Work, ahead: Value | int, is_cold: Value) -> Iterator[Row]:
    """The staged loop over the rows of a strip's tiles. The first tile is `ahead` columns wider."""
    group, lanes, reach, rim = operator.group, operator.lanes, operator.reach, operator.rim
    pixel_size = group * operator.dtype.itemsize
    tile_columns = min(128, TILE_ROW_BYTES // pixel_size // 16 * 16)
    longest = math.ceil(math.hypot(STRIP_ROWS, tile_columns + LONGEST_LEAD)) + 6
    pitch = _spread_over_the_cache(longest + lanes, pixel_size)
    patch_size, rows_ahead = (longest + 1) * pitch * group, ROWS_AHEAD // group
    assert patch_size * operator.dtype.itemsize <= SCRATCH_BYTES

    source, _, strip, frame, motion, fill, scratch = work
    term, _, top, bottom, first, last, _, _, _, rule = strip
    (_, height, width), builder = source.shape, source.builder
    patch = at_address(scratch, patch_size, operator.pixel).grouped(group)
    terms = on_stack(builder, TERMS_SIZE, operator.term_type)
    seen, spans = (on_stack(builder, SPANS_SIZE, "i4") for _ in range(2))
    corners, shown_columns = (on_stack(builder, LONGEST_RUN, "i4") for _ in range(2))
    # A sample on a cropped image's border may have a tap outside, which must not bring in the fill.
    outside = [where(rule == CROPS, 0, part) for part in as_pixel(fill)]
    list_spans(seen, operator.in_view(frame, source, rule), (top, bottom), (first, last))
    next_tile = [(slope * tile_columns).to(INT64) for slope in (frame.sin, frame.cos)]

    def load_row(block: Block, row: Value, rows: Interval, border: Columns | None) -> None:
        run, later = span(spans, rows[0], row), row + rows_ahead
        down = where(is_cold & (later < rows[1]), rows_ahead, 0)
        ahead = down, span(spans, rows[0], row + down).start - run.start
        at = (row - block.buffer_top) * pitch - block.buffer_left
        copy_row(patch, at, source, term, run, ahead, outside, border)

    with each_tile(strip, tile_columns, ahead) as (left, right):
        tile, count = (top, bottom, left, right), right - left
        columns = count.pieces(lanes) * lanes
        needed = footprints.footprint_of(frame, top, left, bottom - top, columns, 0.0, reach)
        rows = larger(needed.top, -rim), smaller(needed.bottom, height + rim)
        sides = larger(needed.left, -rim), smaller(needed.right, width + rim)
        border = None
        if operator.continues:
            rows, sides = (needed.top, needed.bottom), (needed.left, needed.right)
            border = Columns(shown_columns, needed.left, rule)
            border.tabulate(needed.right - needed.left + lanes, width)
        list_spans(spans, needed, rows, sides)
        # The patch starts a row early, for the vectors that are written before their place.
        block = Block(frame, motion, top, left, needed.top - 1, needed.left, terms, corners)
        tabulate(block, bottom - top, columns + lanes)
        with loop(*rows) as row:
            load_row(block, row, rows, border)
        with loop(top, bottom) as row:
            with when(is_cold):
                images = term, term + group
                traffic.look_ahead(source, images, tile, row, (spans, rows), next_tile)
            _, start, stop = span(seen, top, row)
            run = Run(row, larger(start, left), smaller(stop, right))
            yield Row(operator, block, patch, pitch, run, left, count)


def _fill_around(line: Buffer, start: Value, stop: Value, last: Value, fill: Fill) -> None:
    """Fill what the vectors of a run have made before its `start` and after its `stop`."""
    lanes = line.width
    for edge in (start, stop - 1):
        step = smaller(edge - edge % lanes, last)
        stays = (step - start).to(INT32).counted(lanes).below((stop - start).to(INT32))
        made = line.load([step])
        line.store([step], where(interleave([stays] * line.parts), made, repeated(fill, lanes)))


def _spread_over_the_cache(pixels: int, size: int) -> int:
    """A row pitch of at least so many pixels that is an odd number of cache lines."""
    per_line = memory.CACHE_LINE // size
    return (-(-pixels // per_line) | 1) * per_line


LEVEL_COLUMNS = 1024
LONGEST_LINE = LEVEL_COLUMNS + 80
"""The room for a tile's row, its taps, and the vectors that are written past its ends."""


class LevelRow(NamedTuple):
    """One row of a tile, with the lines that it reads."""

    operator: Operator
    sources: list[Buffer]
    fractions: list[Value]
    seen: Run
    left: Value
    width: Value

    def make(self, lines: list[Buffer], last: Value) -> None:
        """Store the vectors that hold `seen`."""
        lanes, taps = self.operator.lanes, range(self.operator.side)
        down, across = (each.spread(lanes * lines[0].parts) for each in self.fractions)
        start, stop = self.seen.start - self.left, self.seen.stop - self.left
        is_smooth = (smaller(*self.fractions) > 0) & (len(taps) > 1)
        for case in {False, len(taps) > 1}:  # Off the pixels, every tap has a weight.
            with when(is_smooth == case), loop(start - start % lanes, stop, lanes) as step:
                step, operator = smaller(step, last), self.operator._replace(is_finite=case)
                window = ([[own.load([step + tap])] for tap in taps] for own in self.sources)
                made = blend(operator, down, across, window) if len(taps) > 1 else next(window)[0]
                lines[0].store([step], made[0])


@contextmanager
def each_level_row(operator: Operator, work: Work, ahead: Value | int) -> Iterator[LevelRow]:
    """Do `each_row` for a frame that only shifts, with the same weights in fixed point.

    All outputs of a row have the same weights, and their windows lie side by side. So rows are long
    and come in the order of memory, and a ring of a few lines stands in for the patch.
    """
    source, _, strip, frame, _, fill, scratch = work
    term, _, top, bottom, first, last, _, _, _, rule = strip
    side, lanes, builder = operator.side, operator.lanes, source.builder
    ring = at_address(scratch, side * LONGEST_LINE, operator.pixel)
    seen = on_stack(builder, SPANS_SIZE, "i4")
    outside = [where(rule == CROPS, 0, part) for part in as_pixel(fill)]
    list_spans(seen, operator.in_view(frame, source, rule), (top, bottom), (first, last))

    def corner(row: Value, column: Value) -> tuple[list[Value], list[Value]]:
        """An output's first tap, and its fractions."""
        terms = positions.row_terms(frame, row.to(FLOAT64) - frame.anchor_row)
        wholes, rests = zip(*map(positions.to_fixed, terms), strict=True)
        parts = zip((frame.anchor_row.to(INT64), column), wholes, rests, strict=True)
        places = [at + (whole + (rest >> FRACTION_BITS)).to(INT64) for at, whole, rest in parts]
        tap = operator.method.taps()[0]
        return [at + tap for at in places], list(map(positions.fraction_of, rests))

    def line(row: Value) -> Buffer:
        return ring.after((row + (side << 32)) % side * LONGEST_LINE)

    with each_tile(strip, LEVEL_COLUMNS, ahead) as (left, right):
        (begin, start), _ = corner(top, left)
        stop, copied, border = start + larger(right - left, lanes) + side - 1, Variable(begin), None
        if operator.continues:
            border = Columns(on_stack(builder, LONGEST_LINE, "i4"), start, rule)
            border.tabulate(stop - start + lanes, source.shape[2])
        with loop(top, bottom) as row:
            (begin, _), fractions = corner(row, left)
            run = span(seen, top, row)
            run = Run(row, larger(run.start, left), smaller(run.stop, right))
            with when(run.start < run.stop):
                with loop(larger(copied.value, begin), begin + side) as n:
                    wanted, none = Run(n, start, stop), (n.like(0), n.like(0))
                    copy_row(line(n), lanes - start, source, term, wanted, none, outside, border)
                copied.value = begin + side
            sources = [line(begin + k).after(lanes) for k in range(side)]
            yield LevelRow(operator, sources, fractions, run, left, right - left)
