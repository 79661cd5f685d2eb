"""The back-projection of `fbp`: each pixel sums what it reads, linearly, in each view's row."""

from rotadj._backends.cpu.calls import Task
from rotadj._backends.cpu.control import barrier, loop
from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.scratch import at_address, on_stack
from rotadj._backends.cpu.traffic import blank, deliver, finish
from rotadj._backends.cpu.vectors import FLOAT64, INT32, INT64, Value, join, larger, smaller
from rotadj._model.job import POSE_SIZE

ROWS, VECTORS, AT_ONCE = 32, 16, 4
"""A tile has so many rows of so many vectors, and its sums stay in the nearest cache."""


def smear(task: Task, views: Buffer, target: Buffer, poses: Buffer, add: Value) -> None:
    """Sum all views into one tile. A row starts and ends with two vectors of zeros.

    Wherever a vector of neighbours starts, its lanes lie the same whole steps along the view. So
    those entries and their rises are tabulated once, for each start that the tile has.
    """
    (count, _, length), lanes, real = views.shape, views.width, views.element
    pitch, zero, builder = VECTORS * lanes, count.like(0), views.builder
    _, top, left, rows, columns = task.tile(target.shape, ROWS, pitch)
    sums = at_address(task.scratch, (ROWS + 1) * pitch, views.dtype)
    table = at_address(task.scratch + sums.size, 2 * lanes * (ROWS + pitch + 4), views.dtype)
    wholes, fractions = (on_stack(builder, VECTORS, each) for each in ("i4", views.dtype))
    blank(sums, 0, sums.shape[0], zero.to(real))
    with loop(0, count) as view:
        pose = smaller(view, poses.shape[0] - 1)
        angle, cy, cx, sy, sx = (poses.read([pose, k])[0] for k in range(POSE_SIZE))
        cos, sin = angle.cos(), angle.sin()
        lowest, last = smaller(cos * (lanes - 1), 0), (length - lanes - 2).to(FLOAT64)
        first = cx + cos * (left.to(FLOAT64) - sx - cx) - sin * (top.to(FLOAT64) - sy - cy)
        first, steps = first + (lowest + 2 * lanes), larger(cos * cos.lanes(lanes) - lowest, 0)
        wholes.store([0], steps.to(INT32))
        rest = (steps - steps.floor()).to(real)
        reaches = cos * (pitch - lanes), -sin * (ROWS - 1)
        low = smaller(larger(sum((smaller(r, 0) for r in reaches), first), 0), last).floor()
        high = smaller(low + (abs(reaches[0]) + abs(reaches[1]) + 1), last)
        with loop(0, (high - low).to(INT64) + 2) as n:
            barrier(builder, wholes.address([]))  # Or LLVM would pick lane by lane.
            picks = wholes.load([0], lanes)
            own, after = (views.load([view, 0, low.to(INT64) + n + k]) for k in (0, 1))
            table.store([2 * lanes * n], join([own.picked(picks), (after - own).picked(picks)]))
        with loop(0, rows) as row:
            # Two passes, so that the first finds a whole vector of vectors' starts at once.
            at = first - sin * row.to(FLOAT64) + cos * lanes * cos.lanes(VECTORS)
            at = smaller(larger(at, low), high) - low
            wholes.store([0], at.to(INT32) * (2 * lanes))
            fractions.store([0], (at - at.floor()).to(real))
            with loop(0, columns.pieces(lanes), AT_ONCE) as start:
                for n in (start + k for k in range(AT_ONCE)):
                    whole, past = wholes[n].to(INT64), rest + fractions[n]
                    value, rise, later = (table.load([whole + k * lanes]) for k in (0, 1, 3))
                    near, place = smaller(past, 1), [row * pitch + n * lanes]
                    value = value + near * rise + (past - near) * later
                    sums.store(place, sums.load(place) + value)
    with loop(0, rows) as row:
        deliver(target, (zero, top + row, left), sums.after(row * pitch), columns, add)
    finish(target)
