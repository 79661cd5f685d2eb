"""The gradient by the whole pose, in one pass over the outputs.

Every change of a pose moves the positions down, across and round the centre. So three sums, of the
cotangent times the slope along each of those, give all five rates.
"""

from collections.abc import Sequence

from rotadj._backends.cpu.calls import Task
from rotadj._backends.cpu.control import Variable, anywhere, loop, when
from rotadj._backends.cpu.frames import frame_of, motion_of
from rotadj._backends.cpu.gather import Row, each_row
from rotadj._backends.cpu.memory import Buffer, Pixel, separate
from rotadj._backends.cpu.stencils import Operator, Stencil, slope_of
from rotadj._backends.cpu.strips import STRIP_ROWS, Strip, Work
from rotadj._backends.cpu.traffic import fetch, is_uncached
from rotadj._backends.cpu.vectors import FLOAT64, INT32, Value, smaller, where
from rotadj._backends.cpu.windows import read_windows
from rotadj._model.job import POSE_SIZE


def sum_rates(
    operator: Operator,
    task: Task,
    source: Buffer,
    cotangent: Buffer,
    poses: Buffer,
    places: Buffer,
    rates: Buffer,
    rule: Value,
) -> None:
    """Write the five `rates` of one band of rows of one cotangent. A task is a band.

    `places` has the number of each cotangent's image, and that of its pose. The first of a group
    gets the rates of them all.
    """
    (count, height, width), group = cotangent.shape, operator.group
    n, top, left, rows, _ = task.tile((count // group, height, width), STRIP_ROWS, width)
    n, lanes, no = n * group, operator.lanes, n < 0
    image, pose = (places.read([k, n])[0] for k in (0, 1))
    border = rule if operator.continues else None
    frame = frame_of(poses, pose, source.shape[1:], cotangent.shape[1:], border)
    strip = Strip(image, n, top, top + rows, left, width, no, no, no, rule)
    zero = frame.cos.like(0)
    turning = motion_of(frame, poses, pose, [zero.like(1), *[zero] * 4])
    totals, fill = [Variable(zero.spread(lanes)) for _ in range(3)], [zero.to(operator.real)]
    fill *= source.parts
    is_kinked = operator.method.kinked
    work = Work(source, cotangent, strip, frame, turning, fill, task.scratch)
    with each_row(operator, work, 0, is_uncached(source)) as tile:
        row, start, stop = tile.seen
        sums = [Variable(fill[0].spread(lanes)) for _ in totals]
        with when(start < stop), tile.each_vector() as (step, lanes_corners, stencil):
            column, corners = tile.left + step, list(lanes_corners)
            is_seen = (column - start).to(INT32).counted(lanes).below((stop - start).to(INT32))
            vectors = (fetch(cotangent, [n + k, row, column], fill) for k in range(group))
            weights = [part for vector in vectors for part in separate(vector, source.parts)]
            # Off its kinks, bilinear has a smaller window, in which no weight is zero.
            is_smooth = ~anywhere(smaller(*stencil.fractions) == 0) & is_kinked
            for case in {False, is_kinked}:
                with when(is_smooth == case):
                    for (k, part), slope in _slopes(tile, corners, stencil, case).items():
                        counts = is_seen & (weights[part] != 0) & (slope != 0)
                        sums[k].value += where(counts, weights[part] * slope, 0)
        for total, own in zip(totals, sums, strict=True):
            total.value += own.value.to(FLOAT64)
    with loop(0, n.like(POSE_SIZE)) as column:
        unit = [where(column == k, zero.like(1), 0) for k in range(POSE_SIZE)]
        speeds = *motion_of(frame, poses, pose, [zero, *unit[1:]])[:2], unit[0]
        pairs = zip(speeds, totals, strict=True)
        terms = (where(speed == 0, zero, speed * total.value.total()) for speed, total in pairs)
        rates.write([n, top // STRIP_ROWS, column], [sum(terms, zero)])


def _slopes(
    tile: Row, corners: list[Value], stencil: Stencil, is_smooth: bool
) -> dict[tuple[int, int], Value]:
    """The outputs' slopes down, across and along the motion, for each part of a pixel."""
    method, (down, across) = tile.operator.method, stencil.fractions
    taps, start = method.taps(not is_smooth), is_smooth * (tile.pitch + 1) * tile.patch.parts
    window = read_windows(tile.patch, [at + start for at in corners], len(taps), tile.pitch)

    def blend(weights: Sequence[Value | None], pixels: list[Pixel], spares: bool) -> Pixel:
        terms = [
            [weight * (where(weight != 0, part, 0) if spares else part) for part in pixel]
            for weight, pixel in zip(weights, pixels, strict=True)
            if weight is not None
        ]
        return [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]

    def along(at: Value, pixels: list[Pixel], is_slope: bool) -> Pixel:
        weights = [method.tap_weight(t, at, where) if t in method.taps() else None for t in taps]
        slopes = [slope_of(method, tap, at, is_smooth) for tap in taps]
        return blend(slopes if is_slope else weights, pixels, not is_smooth)

    lines = [(along(across, line, False), along(across, line, True)) for line in window]
    slopes = [along(down, [line[k] for line in lines], not k) for k in (0, 1)]
    slopes.append(blend(stencil.speeds, slopes, spares=True))
    return {(k, n): part for k, pixel in enumerate(slopes) for n, part in enumerate(pixel)}
