"""The adjoints of the modes that continue an image: scatter onto the continued image, and fold.

The frame is the forward's, so the weights have the same bits.
"""

from typing import Any

from rotadj._backends.cpu.borders import WRAP, Columns, shown
from rotadj._backends.cpu.calls import Task, call_routine
from rotadj._backends.cpu.footprints import footprint_of
from rotadj._backends.cpu.frames import Motion, frame_of, motion_of
from rotadj._backends.cpu.memory import CACHE_LINE, Buffer
from rotadj._backends.cpu.scratch import SCRATCH_BYTES, WINDOW_BYTES, on_stack
from rotadj._backends.cpu.strips import STRIP_ROWS, WIDEST_REACH, Strip, in_reach
from rotadj._backends.cpu.traffic import deliver, flood
from rotadj._backends.cpu.vectors import (
    FLOAT64,
    Value,
    Variable,
    larger,
    loop,
    loop_while,
    smaller,
    when,
    where,
)

ROW_BYTES = WINDOW_BYTES // STRIP_ROWS - CACHE_LINE
TABLE_SIZE = 1024


def fold_tasks(
    derivative: bool,
    task: Task,
    source: Buffer,
    target: Buffer,
    poses: Buffer,
    zero: Any,
    add: Value,
    rule: Value,
) -> None:
    """A task is a band of the target's rows. It takes the strips that show them, in their order."""
    (images, height, _), builder, yes = target.shape, target.builder, add.like(True)
    bands, terms = height.pieces(STRIP_ROWS), source.shape[0] // images
    number = task.among(images * bands)
    image, first = number // bands, number % bands * STRIP_ROWS
    last, size = smaller(first + STRIP_ROWS, height), target.pixel_size
    shape = list(map(first.like, (1, STRIP_ROWS, (ROW_BYTES + CACHE_LINE) // size)))
    room = task.scratch + (SCRATCH_BYTES - WINDOW_BYTES)
    window = target.viewed(shape, [0, ROW_BYTES + CACHE_LINE, size], room)
    with when(~add), loop(first, last) as row:
        flood(target, image, (row, row.like(0), target.shape[2]), zero)
    with loop(image * terms, (image + 1) * terms) as term:
        pose, sides = smaller(term, poses.shape[0] - 1), target.shape[1:]
        frame = frame_of(poses, pose, *map(larger, source.shape[1:], sides), (rule, *sides))
        motion = motion_of(frame, poses, pose) if derivative else Motion(*[frame.cos.like(0)] * 3)
        reached = footprint_of(frame, 0, 0, source.shape[1], source.shape[2], 0.0, WIDEST_REACH)
        done = Variable(reached.top)
        with loop_while(lambda: done.value < reached.bottom, builder):
            top, row = done.value, shown(done.value, height, rule)
            end = smaller(top + STRIP_ROWS, reached.bottom)

            def is_own() -> Value:
                return (shown(done.value, height, rule) - first).below(last - first)

            with loop_while(lambda: (done.value < end) & is_own(), builder):
                done.value += 1
            bottom, flags = done.value, (~yes, yes, yes)
            strip = Strip(term, top.like(0), top, bottom, *reached[2:4], *flags, rule, top, top)
            with when(bottom == top):  # No nearer row can show the band.
                after = where(rule == WRAP, height - row, row - last + 1)
                done.value = top + where(row < first, first - row, after)
            with when(bottom > top):
                start, stop = in_reach(source, strip, frame, target.width)
                with loop(start, stop, ROW_BYTES // size) as left:
                    right = smaller(left + ROW_BYTES // size, stop)
                    piece = strip._replace(left=left, right=right, target_left=left)
                    call_routine(
                        "work_on", source, window, piece, frame, motion, zero, task.scratch
                    )
                    _fold(window, piece._replace(term=piece.image, image=image), target)


def fold_window(task: Task, window: Buffer, starts: Buffer, images: Buffer, rule: Value) -> None:
    """Do `continuation.fold`. A task is a window, and the tasks must be done in their order."""
    n, (_, height, width) = task.among(window.shape[0]), window.shape
    top, first = (starts.read([n % starts.shape[0], axis])[0] for axis in (0, 1))
    with loop(first, first + width, TABLE_SIZE) as left:
        place = top, top + height, left, smaller(left + TABLE_SIZE, first + width)
        _fold(window, Strip(n, n % images.shape[0], *place, *[None] * 3, rule, top, first), images)


def _fold(window: Buffer, strip: Strip, images: Buffer) -> None:
    """Add a strip of the continued image to the pixels that it shows."""
    (_, height, width), (term, image, top, bottom, left, right) = images.shape, strip[:6]
    table = on_stack(images.builder, TABLE_SIZE, "i4")
    columns = Columns(table, left, strip.rule).tabulate(right - left, width)
    start = smaller(larger(left, 0), right)
    stop = start + larger(smaller(right, width) - start, 0) // images.width * images.width
    with loop(top, bottom) as place:
        row = shown(place, height, strip.rule)
        address = window.address([term, place - strip.target_top, left - strip.target_left])
        line = window.viewed([right - left], [window.pixel_size], address)
        with when(start < stop):
            inside = line.after(start - left)
            deliver(images, (image, row, start), inside, stop - start, start == start)
        for ends in (left, start), (stop, right):
            _fold_pixels(line, columns, ends, images, (image, row))


def _fold_pixels(line: Buffer, columns: Columns, ends: Any, images: Buffer, row: Any) -> None:
    """Neighbours that show one pixel, as all do past an edge, are summed in double precision."""
    zero, last = ends[0].like(0).to(FLOAT64), ends[1] - 1
    sums = [Variable(zero) for _ in range(line.parts)]
    with loop(*ends) as place:
        for total, part in zip(sums, line.read([place - columns.first]), strict=True):
            total.value += part.to(FLOAT64)
        index = *row, columns.at(place)
        with when((place == last) | (columns.at(smaller(place + 1, last)) != index[2])):
            old = zip(images.read(index), sums, strict=True)
            images.write(index, [(a.to(FLOAT64) + b.value).to(a.element) for a, b in old])
            for total in sums:
                total.value = zero
