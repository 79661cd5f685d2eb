"""The adjoint kernels. Each tile of the result sums, in cells of its own, all that lands on it.

No two threads share a tile, so there are no atomics, and the order of each sum is fixed.

A mode that continues the image scatters onto the continued image, in the forward's frame, and folds
that. The atomic backend has a kernel of its own, in which each output adds into what it read.
"""

from collections.abc import Sequence

from rotadj._backends.cpu import positions, strips, traffic
from rotadj._backends.cpu.borders import CROPS, WRAP, Columns, shown
from rotadj._backends.cpu.calls import Task
from rotadj._backends.cpu.control import Variable, loop, loop_while, when
from rotadj._backends.cpu.footprints import SPANS_SIZE, Run, footprint_of, list_spans, span
from rotadj._backends.cpu.frames import inverse_of, permutes
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer, separate
from rotadj._backends.cpu.positions import LONGEST_RUN, TERMS_SIZE, Block, tabulate
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, WINDOW_BYTES, at_address, on_stack
from rotadj._backends.cpu.stencils import Operator
from rotadj._backends.cpu.strips import LONGEST_LEAD, STRIP_ROWS, WIDEST_REACH, Work, each_tile
from rotadj._backends.cpu.traffic import Place, blank, deliver, fetch, flood, is_uncached, line_of
from rotadj._backends.cpu.vectors import FLOAT64, INT64, Value, larger, smaller, where
from rotadj._backends.cpu.windows import Cells

TILE_ROW_BYTES = 512


def scatter(operator: Operator, work: Work, origin: Sequence[Value | int] = (0, 0)) -> None:
    """Compute one strip of the result, in each image of a group. The target starts at `origin`."""
    pixel, term_type, group = operator.dtype.type, operator.term_type, operator.group
    lanes, reach, rim = operator.lanes, operator.reach, operator.rim
    tile_columns = TILE_ROW_BYTES // (group * operator.dtype.itemsize)
    # The cells in the rim catch the lanes that run past the tile, and never reach the result.
    layout = Cells(operator.side, tile_columns + LONGEST_LEAD + 2 * rim)
    pitch, slots, (above, before) = layout.pitch, layout.slots, (n - 1 for n in layout.block)
    cell_size, spare_size = slots * group, LONGEST_RUN * group
    size = (STRIP_ROWS + 2 * rim) * pitch * cell_size
    assert size * operator.dtype.itemsize <= SCRATCH_BYTES - WINDOW_BYTES

    source, target, strip, frame, motion, zero, scratch = work
    term, image, top, bottom, first, _, add, opens, closes, rule = strip
    (_, height, width), builder, inverse = source.shape, source.builder, inverse_of(frame)
    cells, spare = at_address(scratch, size, pixel), on_stack(builder, spare_size, pixel)
    terms, corners = on_stack(builder, TERMS_SIZE, term_type), on_stack(builder, LONGEST_RUN, "i4")
    seen, spans = on_stack(builder, SPANS_SIZE, "i4"), on_stack(builder, SPANS_SIZE, "i4")
    crops = rule == CROPS
    next_tile = [(slope * tile_columns).to(INT64) for slope in (inverse.sin, inverse.cos)]

    def spread(block: Block, run: Run) -> None:
        row, start, stop = span(seen, block.top, run.row)
        start, stop = where(crops, start, 0), where(crops, stop, width)
        run = Run(row, larger(run.start, start), smaller(run.stop, stop))
        # The row ends where the view does, so the lanes that run past that fetch zeros.
        images = source.viewed([*source.shape[:2], stop], source.strides).seen_as(cells.element)
        with operator.each_vector(block, run, pitch, slots) as (step, corners, stencil):
            place = run.row, block.left + step
            rows = [fetch(images, [term + k, *place], zero) for k in range(group)]
            pixels = [part for row in rows for part in separate(row, cells.parts)]
            layout.add(cells.grouped(group), corners, stencil.scatter(pixels))

    def collect(row: Value, left: Value, count: Value) -> None:
        place, whole = (row - origin[0], left - origin[1]), count.pieces(lanes) * lanes
        room = where(add, 0, traffic.room_after(target, row, count, bottom))

        def line(k: Value | int) -> Buffer:
            return line_of(target, (image + k, *place), whole, room, spare.after(k * LONGEST_RUN))

        lines = list(map(line, range(group)))
        with loop(0, count, lanes) as step:
            sums = layout.take(cells.grouped(group), (row - top + rim) * pitch + rim + step)
            for own, made in zip(lines, separate(sums, group), strict=True):
                own.store([step], made)  # Only real images come in groups.
        is_spare = lines[0].address([]) == spare.address([])
        with when(is_spare | is_uncached(target)), loop(0, count.like(group)) as k:
            deliver(target, (image + k, *place), line(k), count, add)

    # These are the columns of cells that the last tile cleared, in all but the bottom rows.
    cleared = Variable(first.like(0))
    with each_tile(strip, tile_columns, traffic.lead(target, (image, top, first))) as (left, right):
        count = right - left
        with when(opens), loop(-above, bottom - top) as row:
            at = (row + rim) * pitch + rim
            start = where(row < bottom - top - above, cleared.value, 0) - before
            blank(cells, (at + start) * cell_size, (at + count) * cell_size, zero)
        readers = footprint_of(inverse, top, left, bottom - top, count, reach, 0.0)
        rows = larger(readers.top, 0), smaller(readers.bottom, height)
        columns = larger(readers.left, 0), smaller(readers.right, width)
        list_spans(spans, readers, rows, columns)
        with when(crops):
            list_spans(seen, operator.in_view(frame, target, rule), rows, (width.like(0), width))
        block = Block(frame, motion, rows[0], columns[0], top - rim, left - rim, terms, corners)
        tabulate(block, rows[1] - rows[0], columns[1] - columns[0] + 2 * lanes)
        with loop(*rows) as row:
            run = span(spans, rows[0], row)
            with when(is_uncached(source)):
                for k in range(group):
                    traffic.prefetch_moved(source, term + k, run, next_tile)
            spread(block, run)
        with when(closes), loop(top, bottom) as row:
            collect(row, left, count)
        cleared.value = count


PITCH, TABLE_SIZE = WINDOW_BYTES // STRIP_ROWS, 1024
"""The bytes in a row of the window that is folded, and the most columns folded at once."""


def scatter_and_fold(operator: Operator, work: Work) -> None:
    """Compute whole rows of the result, from the strips that show them, in their order."""
    source, target, band, frame, _, zero, scratch = work
    height, size = target.shape[1], target.pixel_size
    shape, step = [*map(height.like, (1, STRIP_ROWS, PITCH // size))], (PITCH - CACHE_LINE) // size
    window = target.viewed(shape, [0, PITCH, size], scratch + (SCRATCH_BYTES - WINDOW_BYTES))
    with when(~band.add), loop(band.top, band.bottom) as row:
        flood(target, band.image, Run(row, band.left, band.right), zero)
    reached = footprint_of(frame, 0, 0, source.shape[1], source.shape[2], 0.0, WIDEST_REACH)
    done, band = Variable(reached.top), band._replace(add=band.add.like(False))

    def is_in_band() -> Value:
        return (shown(done.value, height, band.rule) - band.top).below(band.bottom - band.top)

    with loop_while(lambda: done.value < reached.bottom, target.builder):
        top, row = done.value, shown(done.value, height, band.rule)
        end = smaller(top + STRIP_ROWS, reached.bottom)
        with loop_while(lambda: (done.value < end) & is_in_band(), target.builder):
            done.value += 1
        strip = band._replace(top=top, bottom=done.value, left=reached.left, right=reached.right)
        with when(strip.bottom == top):  # Skip the rows that are too near to show the band.
            after = where(band.rule == WRAP, height - row, row - band.bottom + 1)
            done.value = top + where(row < band.top, band.top - row, after)
        with when(strip.bottom > top):
            start, stop = strips.in_reach(source, strip, frame, target.width)
            with loop(start, stop, step) as left:
                piece = strip._replace(left=left, right=smaller(left + step, stop))
                own = piece._replace(image=top.like(0))
                scatter(operator, work._replace(target=window, strip=own), (top, left))
                _fold(window, piece._replace(term=own.image), left, target, band.rule)


def fold(task: Task, windows: Buffer, starts: Buffer, images: Buffer, rule: Value) -> None:
    """The kernel of `continuation.fold`: add each window to the pixels that it shows.

    A task is a window, and the tasks must be done in their order.
    """
    n, (_, height, width) = task.among(windows.shape[0]), windows.shape
    top, first = (starts.read([n % starts.shape[0], axis])[0] for axis in (0, 1))
    with loop(first, first + width, TABLE_SIZE) as left:
        block = top, top + height, left, smaller(left + TABLE_SIZE, first + width)
        _fold(windows, (n, n % images.shape[0], *block), first, images, rule)


def _fold(window: Buffer, strip: Place, first: Value, images: Buffer, rule: Value) -> None:
    """Add a strip to the pixels that it shows. The window starts at its top, in column `first`."""
    (_, height, width), (term, image, top, bottom, left, right) = images.shape, strip[:6]
    columns = Columns(on_stack(images.builder, TABLE_SIZE, "i4"), left, rule)
    columns.tabulate(right - left, width)
    start, zero = smaller(larger(left, 0), right), left.like(0).to(FLOAT64)
    stop = start + larger(smaller(right, width) - start, 0) // images.width * images.width
    sums, yes = [Variable(zero) for _ in range(images.parts)], zero == 0
    with loop(top, bottom) as place:
        row, address = shown(place, height, rule), window.address([term, place - top])
        line = window.viewed(window.shape[2:], [window.pixel_size], address)
        deliver(images, (image, row, start), line.after(start - first), stop - start, yes)
        for begin, end in (left, start), (stop, right):
            # Neighbours that show one pixel, as all do past an edge, are summed in float64.
            with loop(begin, end) as column:
                for total, part in zip(sums, line.read([column - first]), strict=True):
                    total.value += part.to(FLOAT64)
                index, after = (image, row, columns.at(column)), smaller(column + 1, end - 1)
                with when((after == column) | (columns.at(after) != index[2])):
                    old = zip(images.read(index), sums, strict=True)
                    images.write(index, [(a.to(FLOAT64) + b.value).to(a.element) for a, b in old])
                    for total in sums:
                        total.value = zero


ADDS_PER_TASK = 256
"""The adds in a task of `add_at`. They are few, so that the threads interleave finely."""


def scatter_atomically(operator: Operator, work: Work) -> None:
    """Scatter one strip of the source into a target that holds a sum."""
    source, target, strip, frame, motion, *_ = work
    method, derivative, real = operator.method, operator.derivative, source.element
    taps, (images, height, width) = method.taps(derivative), target.shape
    # A lone permutation is stored, because adding would lose the sign of a zero.
    is_lone = (source.shape[0] == images) & ~strip.add
    moves = permutes(frame) & is_lone & (method.interpolates and not derivative)
    with loop(strip.top, strip.bottom) as own_row, loop(strip.left, strip.right) as own_column:
        pixel = source.read([strip.term, own_row, own_column])
        place = own_row.to(FLOAT64) - frame.anchor_row, own_column.to(FLOAT64) - frame.anchor_column
        speeds = positions.velocity(frame, motion, *place, real) if derivative else None
        ats = positions.position(frame, *place)
        settled = (positions.settle(method, frame, at, real, derivative) for at in ats)
        (top, down), (left, across) = settled
        top, left = (top + frame.anchor_row).to(INT64), (left + frame.anchor_column).to(INT64)
        for a in taps:
            for b in taps:
                weight, read = positions.entry(method, (down - a, across - b), speeds)
                index = strip.image, top + a, left + b
                read = read & index[1].below(height) & index[2].below(width)
                with when(read & moves):
                    target.write(index, pixel)
                with when(read & ~moves):
                    target.atomic_add(index, [weight * part for part in pixel])


def add_at(task: Task, out: Buffer, index: Buffer, values: Buffer) -> None:
    """The kernel that does `out[index[k]] += values[k]` with atomic adds."""
    (count,) = index.shape
    first = task.among(count.pieces(ADDS_PER_TASK)) * ADDS_PER_TASK
    with loop(first, smaller(first + ADDS_PER_TASK, count)) as k:
        out.atomic_add([index[k]], values.read([k]))
