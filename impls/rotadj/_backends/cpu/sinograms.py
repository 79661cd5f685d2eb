"""Bilinear projection of one float32 image at many angles, and its transpose.

Many angles repay a copy of the image in which a window is one vector, so no tile needs a patch.
A tap of weight zero takes part too, so the input must be finite. With several `copies`, each pixel
and each ray is followed in memory by the others, as `Quarters` lays them out.

A kernel walks along a *bundle* of neighbouring rays, one in each lane, through a box of pixels.
Positions are those of `positions`, in fixed point, so the weights have the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import numpy as np

from rotadj._backends.cpu import positions, vectors
from rotadj._backends.cpu.calls import Task
from rotadj._backends.cpu.control import barrier, loop
from rotadj._backends.cpu.footprints import footprint_of, off_zero
from rotadj._backends.cpu.frames import Frame, frame_of, inverse_of
from rotadj._backends.cpu.memory import Buffer, vector_width
from rotadj._backends.cpu.positions import FRACTION_BITS, fraction_of, row_terms, to_fixed
from rotadj._backends.cpu.scratch import at_address, on_stack
from rotadj._backends.cpu.stencils import weighted_sum
from rotadj._backends.cpu.traffic import blank, deliver, fetch, finish
from rotadj._backends.cpu.vectors import FLOAT32, INT32, INT64, Value, larger, smaller, where
from rotadj._backends.cpu.windows import Cells, read_corners, read_windows
from rotadj._model.job import ANGLE, CENTER, SHIFT
from rotadj._model.methods import METHODS

LANES = vector_width(np.dtype("float32"))
RIM = LANES + 4
"""The margin round a box. A bundle that touches a box touches nothing this far outside it."""
ROWS = 128
"""The rows of a bundle that are walked at once."""
COPIES = 8
BILINEAR = METHODS["bilinear"]
VIEWS = 16
"""The views in one task. Neighbours in angle read much the same pixels."""
TILE = 128
CELLS = Cells(2, TILE + 2 * RIM + 4)
PITCH = CELLS.pitch


class Box(NamedTuple):
    """A piece of the image. Its buffer has a rim on each side."""

    top: Value
    left: Value
    height: Value
    width: Value
    pitch: Value


class Bundle(NamedTuple):
    """Neighbouring rays from the column `left`, over at most `ROWS` rows."""

    frame: Frame
    top: Value
    bottom: Value
    left: Value


def paired(image: np.ndarray) -> np.ndarray:
    """A copy of the image with a rim, in which each pixel lies beside the one below it."""
    pairs = np.zeros((*(side + 2 * RIM for side in image.shape), 2), np.float32)
    pairs[RIM:-RIM, RIM:-RIM, 0] = pairs[RIM - 1 : -RIM - 1, RIM:-RIM, 1] = image
    return pairs


def project(copies: int, task: Task, pairs: Buffer, target: Buffer, poses: Buffer) -> None:
    """The projection kernel. A task is a bundle in a few views, summed in `gather`'s order."""
    (count, rows, columns), builder = target.shape, target.builder
    bundles, zero = columns.pieces(LANES), count.like(0)
    number = task.among(count.pieces(VIEWS) * bundles)
    box = Box(zero, zero, pairs.shape[0] - 2 * RIM, pairs.shape[1] - 2 * RIM, pairs.shape[1])
    sums = on_stack(builder, copies * LANES, "f4")
    start, left = number // bundles * VIEWS, number % bundles * LANES
    with loop(start, smaller(start + VIEWS, count)) as view:
        frame = frame_of(poses, view, (box.height, box.width), (rows, columns))
        first, last = rows_in_view(frame, left, box, rows)
        sums.store([0], zero.to(FLOAT32).spread(copies * LANES))
        with loop(first, last, ROWS) as top:
            bundle = Bundle(frame, top, smaller(top + ROWS, last), left)
            (_sum if copies == 1 else _sum_copies)(sums, pairs, bundle, box)
        with loop(0, smaller(columns - left, LANES)) as lane:
            _at(target, view, left + lane).store([0], sums.load([copies * lane], copies))


def back_project(
    copies: int, task: Task, source: Buffer, target: Buffer, poses: Buffer, add: Value
) -> None:
    """The back-projection kernel. A task is one tile, whose cells take all views in their order."""
    (count, rows, columns), (_, height, width), builder = source.shape, target.shape, source.builder
    width //= copies
    zero, row, column, *sides = task.tile([count.like(1), height, width], TILE, TILE)
    box = Box(row, column, sides[0], sides[1], row.like(PITCH))
    cells = at_address(task.scratch, (TILE + 2 * RIM) * PITCH * max(CELLS.slots, copies), "f4")
    line = on_stack(builder, TILE + LANES, "f4")  # `deliver` may load a vector at its last pixel.
    blank(cells, 0, cells.shape[0], zero.to(FLOAT32))
    with loop(0, count) as view:
        frame = frame_of(poses, view, (height, width), (rows, columns))
        rays = footprint_of(inverse_of(frame), row, column, box.height, box.width, 1.0, 0.0)
        with loop(larger(rays.left, 0), smaller(rays.right, columns), LANES) as left:
            first, last = rows_in_view(frame, left, box, rows)
            with loop(first, last, ROWS) as top:
                bundle = Bundle(frame, top, smaller(top + ROWS, last), left)
                (_spread if copies == 1 else _spread_copies)(cells, source, view, bundle, box)
    with loop(0, box.height) as down:
        corner = (down + RIM) * PITCH + RIM
        if copies == 1:
            with loop(0, box.width, LANES) as step:
                line.store([step], CELLS.take(cells, corner + step))
        made = line if copies == 1 else cells.after(copies * corner)
        deliver(target, (zero, row + down, copies * column), made, copies * box.width, add)
    finish(target)


def _sum(sums: Buffer, pairs: Buffer, bundle: Bundle, box: Box) -> None:
    flat = pairs.viewed([pairs.size // pairs.pixel_size], [pairs.pixel_size]).grouped(2)
    with each_row(bundle, box, flat.parts) as (corners, down, across):
        lines = zip(*next(read_windows(flat, corners, 2, 0)), strict=True)
        value = _blend([_blend(list(line), across) for line in lines], down)
        sums.store([0], sums.load([0]) + value)


def _spread(cells: Buffer, source: Buffer, view: Value, bundle: Bundle, box: Box) -> None:
    values = fetch(source, [view, view.like(0), bundle.left], view.like(0).to(FLOAT32))
    with each_row(bundle, box, CELLS.slots) as (corners, down, across):
        lines = [weight * values for weight in _weights(down)]
        CELLS.add(cells, corners, [[[w * line] for w in _weights(across)] for line in lines])


def _sum_copies(sums: Buffer, images: Buffer, bundle: Bundle, box: Box) -> None:
    flat = images.viewed([images.size // images.pixel_size], [images.pixel_size])
    with each_row(bundle, box, COPIES) as row:
        for lane, taps in enumerate(_taps(box, *row)):
            terms = [weight * flat.load([at], COPIES) for at, weight in taps]
            own = [COPIES * lane]
            sums.store(own, sums.load(own, COPIES) + sum(terms[1:], terms[0]))


def _spread_copies(cells: Buffer, source: Buffer, view: Value, bundle: Bundle, box: Box) -> None:
    rays = [bundle.left + lane for lane in range(LANES)]
    last = source.shape[2] - 1
    values = [_at(source, view, smaller(ray, last)).load([0], COPIES) for ray in rays]
    values = [where(ray <= last, value, 0) for ray, value in zip(rays, values, strict=True)]
    with each_row(bundle, box, COPIES) as row:
        for value, taps in zip(values, _taps(box, *row), strict=True):
            for at, weight in taps:
                cells.store([at], cells.load([at], COPIES) + weight * value)


def _taps(
    box: Box, corners: Iterator[Value], down: Value, across: Value
) -> Iterator[list[tuple[Value, Value]]]:
    """The places of each lane's four taps, and their weights for all copies."""
    # A weight is loaded into all lanes for nothing, where a shuffle would take a turn of its own.
    weights = on_stack(down.builder, 4 * LANES, "f4")
    for tap, (a, b) in enumerate(product(_weights(down), _weights(across))):
        weights.store([tap * LANES], a * b)
    barrier(down.builder, clobbers=weights.address([]))
    steps = list(enumerate([0, COPIES, COPIES * box.pitch, COPIES * box.pitch + COPIES]))
    for lane, corner in enumerate(corners):
        yield [(corner + step, weights[tap * LANES + lane]) for tap, step in steps]


def _at(sinogram: Buffer, view: Value, ray: Value) -> Buffer:
    return at_address(sinogram.address([view, 0, ray]), COPIES, "f4")


def _weights(fraction: Value) -> list[Value]:
    return [BILINEAR.tap_weight(tap, fraction, where) for tap in BILINEAR.taps()]


def _blend(values: list[Value], fraction: Value) -> Value:
    return weighted_sum(BILINEAR, _weights(fraction), values)[1]


@vectors.unfused()
def rows_in_view(frame: Frame, left: Value, box: Box, rows: Value) -> tuple[Value, Value]:
    """The range, within the first `rows`, in which the rays from `left` may touch the box."""
    half, sides = (LANES - 1) / 2, (box.top, box.left, box.height, box.width)
    top, box_left, height, width = (each.to(vectors.FLOAT64) for each in sides)
    across = left.to(vectors.FLOAT64) + half - frame.anchor_column
    first, last = across.like(-(2.0**40)), across.like(2.0**40)
    for start, slope, fan, side in (
        (frame.anchor_row + frame.shift_row - top, frame.cos, frame.sin, height),
        (frame.anchor_column + frame.shift_column - box_left, -frame.sin, frame.cos, width),
    ):
        middle, margin = start + fan * across, abs(fan) * half + 1.001
        ends = [(edge - middle) / off_zero(slope) for edge in (-margin, side - 1 + margin)]
        first, last = larger(first, smaller(*ends)), smaller(last, larger(*ends))
    begin = larger((first + frame.anchor_row).ceil().to(INT64), 0)
    end = smaller((last + frame.anchor_row).floor().to(INT64) + 1, rows)
    return where(first > last, 0, begin), where(first > last, 0, end)


@contextmanager
def each_row(
    bundle: Bundle, box: Box, scale: int
) -> Iterator[tuple[Iterator[Value], Value, Value]]:
    """The staged loop over a bundle's rows: each lane's corner times `scale`, and fractions."""
    (frame, top, bottom, left), pitch = bundle, box.pitch.to(INT32)
    terms, corners = (on_stack(top.builder, count * ROWS, "i4") for count in (3, LANES))
    across = (left.to(vectors.FLOAT64) - frame.anchor_column).counted(LANES)
    own = _split(positions.column_terms(frame, across), pitch)
    row, column = frame.anchor_row.to(INT64) - box.top, frame.anchor_column.to(INT64) - box.left
    own[0] += ((row + RIM) * box.pitch + column + RIM).to(INT32)
    with loop(0, bottom - top, LANES) as step:
        down = ((top + step).to(vectors.FLOAT64) - frame.anchor_row).counted(LANES)
        for k, term in enumerate(_split(row_terms(frame, down), pitch)):
            terms.store([step + k * ROWS], term)

    def summed(step: Value) -> list[Value]:
        return [term + terms.read([step + k * ROWS])[0] for k, term in enumerate(own)]

    # Two passes, so that the loads of the second never wait for their addresses.
    with loop(0, bottom - top, 1) as step:
        offset, row, column = summed(step)
        carries = (row >> FRACTION_BITS) * pitch + (column >> FRACTION_BITS)
        corners.store([step * LANES], (offset + carries) * scale)
    with loop(0, bottom - top, 1) as step:
        down, across = map(fraction_of, summed(step)[1:])
        yield read_corners(corners, step * LANES, LANES), down, across


def _split(terms: tuple[Value, Value], pitch: Value) -> list[Value]:
    """The offset that a row's or a column's terms add, and their two fractions in fixed point."""
    (row, down), (column, across) = map(to_fixed, terms)
    return [row * pitch + column, down, across]


STEPS = 2**40
"""The steps in a quarter turn. Rounding an angle to one moves no position of float32."""
SHORTEST_SIDE, LARGEST_ANGLE = 64, 1e3


class Quarters(NamedTuple):
    """Views of a square that its symmetries map onto each other, and which share their weights.

    A view at `angle + q` quarter turns is the view at `angle` of the image turned `q` times, and
    one at `-angle` is that of its mirror image, backwards. A view's right half is the left half of
    the opposite view. So half a view of the eight copies serves all such angles. The copies are
    interleaved, and a kernel reads or adds to all of them at once.
    """

    poses: np.ndarray
    """A pose for each set of views that share their weights."""
    sums: np.ndarray
    """The shared sums, at first zero: for each pose, each ray of the left half and each copy."""
    rays: np.ndarray
    """The first copy's sums, as a job holds a sinogram."""
    places: np.ndarray
    """Where in the flat `sums` each ray of each view is."""

    @classmethod
    def of(cls, poses: np.ndarray, image: np.ndarray, views: np.ndarray) -> "Quarters | None":
        """Find the views that can share their work.

        It is None unless the views turn about the middle of a square, and most have a partner.
        """
        if not image.shape[0] == image.shape[1] >= SHORTEST_SIDE:
            return None
        middle, (down, across) = (len(image) - 1) / 2, poses[:, SHIFT].T
        _, rows, detectors = views.shape
        is_centred = (poses[:, CENTER] == middle).all() and (down == down[0] // 0.5 / 2).all()
        is_centred &= (middle + across == (detectors - 1) / 2).all()
        if not (is_centred and abs(poses[:, ANGLE]).max() < LARGEST_ANGLE):
            return None
        turns, steps = np.divmod(np.rint(poses[:, ANGLE] * (2 * STEPS / np.pi)).astype("i8"), STEPS)
        mirrors = steps > STEPS // 2
        steps, sets = np.unique(np.where(mirrors, STEPS - steps, steps), return_inverse=True)
        if len(steps) > 0.4 * len(poses):
            return None
        shared, rays, half = poses[: len(steps)].copy(), np.arange(detectors), (detectors + 1) // 2
        shared[:, ANGLE] = steps * (np.pi / 2 / STEPS)
        copies = (np.arange(4)[:, None] + 2 * (rays >= half)) % 4
        copies = np.concatenate([copies, 4 + copies[:, ::-1]])
        places = COPIES * np.minimum(rays, rays[::-1]) + copies
        places = places[(turns + mirrors) % 4 + 4 * mirrors] + COPIES * half * sets[:, None]
        sums = np.zeros((len(shared), half, COPIES), np.float32)
        first = np.broadcast_to(sums[:, None, :, 0], (len(sums), rows, half))
        return cls(shared, sums, first, places)


def turned_copies(image: np.ndarray) -> np.ndarray:
    """The image's quarter turns and their mirror images, with a rim, interleaved pixel by pixel."""
    padded = np.pad(image, RIM)
    turned = [np.rot90(padded, turns) for turns in range(4)]
    return np.stack(turned + [each[:, ::-1] for each in turned], -1)


def sum_of_copies(copies: np.ndarray) -> np.ndarray:
    """The transpose of `turned_copies`, for copies with no rim."""
    first, *others = (np.rot90(copies[..., q] + copies[:, ::-1, 4 + q], -q) for q in range(4))
    return sum(others, first)
