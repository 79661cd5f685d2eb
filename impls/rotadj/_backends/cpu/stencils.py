"""The rows of each operator's matrix, for one vector of neighbouring outputs, as staged code.

An output touches a square window of a tile's buffer, so none of this knows of a border.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from rotadj._backends.cpu import positions
from rotadj._backends.cpu.borders import CROPS, FILLS
from rotadj._backends.cpu.control import Variable, anywhere, either, loop, when
from rotadj._backends.cpu.footprints import ROUNDING, Footprint, Run, footprint_of
from rotadj._backends.cpu.frames import Frame, inverse_of
from rotadj._backends.cpu.memory import BELOW_A_HALF, Buffer, Pixel, vector_width
from rotadj._backends.cpu.positions import ONE, Block, Site, fraction_of, settle, split
from rotadj._backends.cpu.vectors import FLOAT32, FLOAT64, INT32, Value, larger, smaller, where
from rotadj._backends.cpu.windows import Rows, Separable, Window, read_corners
from rotadj._model.methods import METHODS, SNAP, Method

MARGIN = 2
"""Closer than so many units of fixed point to a tie or a kink, float64 decides."""


class Stencil(NamedTuple):
    """The weights of a vector of outputs, as functions on their windows."""

    corners: Value
    """Where in the flat buffer each lane's window starts."""
    gather: Callable[[Rows], Pixel]
    """Blends the windows into the outputs."""
    scatter: Callable[[Pixel], Window | Separable]
    """The transpose of `gather`."""
    fractions: tuple[Value, ...] = ()
    """The fractions of the row and of the column."""
    speeds: Sequence[Value] = ()
    """In a derivative, how fast the positions move down and across."""


Vector = tuple[Value, Iterator[Value], Stencil]
"""A vector of outputs: its step into the block, each lane's corner, and its stencil."""


class Operator(NamedTuple):
    """A rotation or its derivative, for one type of pixel."""

    method_name: str
    derivative: bool
    dtype: np.dtype
    group: int = 1
    """How many images with one geometry are made at once, to share their weights."""
    continues: bool = False
    """Whether the rule is one that continues the image by its own pixels."""
    colours: int = 0
    """How many bytes are packed into each pixel, which is then a word, or 0. They share weights."""
    slides: bool = False
    """Whether no image is turned, so that the windows of a row lie side by side."""
    is_finite: bool = False
    """Whether the source and the fill are known to be finite, so that no NaN can cross."""

    @property
    def method(self) -> Method:
        return METHODS[self.method_name]

    @property
    def pixel(self) -> np.dtype:
        """The type of a pixel in a patch."""
        return np.dtype(np.uint32) if self.colours else self.dtype

    @property
    def lanes(self) -> int:
        return vector_width(self.dtype)

    @property
    def real(self) -> ir.Type:
        return FLOAT32 if self.dtype.base.name in ("float32", "complex64") else FLOAT64

    @property
    def term_type(self) -> type:
        """The element type of the position tables."""
        return np.int32 if self.method.rounds or self.real == FLOAT32 else np.float64

    @property
    def spares(self) -> bool:
        """Whether a tap of no weight must be left out, since it may be a NaN."""
        return self.method.interpolates and not self.is_finite

    @property
    def side(self) -> int:
        """The length of a window's side."""
        return len(self.method.taps(self.derivative))

    @property
    def reach(self) -> float:
        """How far a window extends from its position."""
        return 0.5 if self.method.rounds else 1.0 - self.method.taps(self.derivative)[0]

    @property
    def rim(self) -> int:
        """A vector whose windows touch a region touches nothing this far outside it."""
        return self.lanes + self.side + 1

    def in_view(self, frame: Frame, inputs: Buffer, rule: Value) -> Footprint:
        """The outputs that are not just the fill. A B-spline's cropped image comes with a rim."""
        rim = 0 if self.method.interpolates else self.method.radius
        margin = where(rule == FILLS, frame.cos.like(self.reach), SNAP - ROUNDING - rim)
        margin, (_, height, width) = where(rule > CROPS, 2.0**40, margin), inputs.shape
        return footprint_of(inverse_of(frame), 0, 0, height, width, margin, 0.0)

    @contextmanager
    def each_vector(
        self, block: Block, run: Run, pitch: int, scale: int = 1, last: Value | None = None
    ) -> Iterator[Vector]:
        """The staged loop over the vectors of a run, whose corners are multiplied by `scale`.

        A vector whose step would be past the `last` steps back to it.
        """
        row, start, stop = run.row, run.start - block.left, run.stop - block.left
        site = partial(Site, block, pitch, row, block.terms_of(row))
        start = start if last is None else smaller(start, last)
        # Two passes, so that the loads of the second never wait for their addresses.
        width, end = block.corners.width, stop
        if self.method.rounds:  # Ties are rare, so only a run that may have one takes more care.
            closest = Variable(start.to(INT32).like(ONE).spread(width))
            with loop(start, stop, width) as step:
                places = (own := site(step, width)).fixed(ONE // 2 + MARGIN)
                closest.value = smaller(closest.value, _past_whole(*places))
                block.corners.store([step - start], own.offset(*places) * scale)
            end = where(anywhere(closest.value <= 2 * MARGIN), stop, start)
        with loop(start, end, width) as step:
            block.corners.store([step - start], self.stencil(site(step, width)).corners * scale)
        with loop(start, stop, self.lanes) as step:
            step = step if last is None else smaller(step, last)
            corners = read_corners(block.corners, step - start, self.lanes)
            yield step, corners, self.stencil(site(step, self.lanes))

    def stencil(self, site: Site) -> Stencil:
        make = _pick if self.method.rounds else _differentiate if self.derivative else _interpolate
        return make(self, site)


def weighted_sum(
    method: Method, weights: list[Value], values: Sequence[Value]
) -> tuple[Value, Value]:
    """Blend taps, and return tap 0's term and the sum of all. Every kernel adds in this order."""
    pairs = list(zip(weights, values, strict=True))
    own = Value.times(*pairs.pop(-method.taps()[0]))
    return own, sum((weight * value for weight, value in pairs), own)


def _pick(_: Operator, site: Site) -> Stencil:
    """The stencil that copies the nearest pixel, bit for bit."""
    row, column = site.fixed(ONE // 2 + MARGIN)
    corners = either(
        ~anywhere(_past_whole(row, column) <= 2 * MARGIN),
        lambda: site.offset(row, column),
        lambda: site.offset(*map(positions.nearest, site.exact())),
    )
    return Stencil(corners, lambda window: next(window)[0], lambda pixel: [[pixel]])


def _past_whole(row: Value, column: Value) -> Value:
    """The lesser fraction of a position. With `MARGIN` added, up to twice that may be a tie."""
    return smaller(row & (ONE - 1), column & (ONE - 1))


def _fixed(site: Site, first_tap: int) -> list[Value]:
    """The windows' corners, and the fractions of the row and of the column, from fixed point."""
    places = site.fixed(first_tap * ONE)
    return [site.offset(*places), *map(fraction_of, places)]


def _settled(operator: Operator, site: Site) -> list[Value]:
    """Do `_fixed` for a derivative, but let float64 decide in the lanes that may be on a kink."""
    method, first = operator.method, operator.method.taps(derivative=True)[0]

    def exactly() -> list[Value]:
        places = (settle(method, site.block.frame, at, operator.real, True) for at in site.exact())
        (row, down), (column, across) = places
        return [site.offset(row + first, column + first), down, across]

    if operator.real == FLOAT64:
        return exactly()
    found = list(map(Variable, _fixed(site, first)))
    is_close = _past_whole(*site.fixed(MARGIN)) <= 2 * MARGIN
    with when(anywhere(is_close)):
        for own, exact in zip(found, exactly(), strict=True):
            own.value = where(is_close, exact, own.value)
    return [own.value for own in found]


def blend(operator: Operator, down: Value, across: Value, window: Rows) -> Pixel:
    """Blend a window along one axis and then the other, at these fractions.

    On a pixel the other taps weigh nothing, and no NaN may cross.
    """
    method = operator.method

    def along(pixels: list[Pixel], fraction: Value) -> Pixel:
        weights = [method.tap_weight(tap, fraction, where) for tap in method.taps()]
        sums = [weighted_sum(method, weights, parts) for parts in zip(*pixels, strict=True)]
        spares = operator.spares
        return [where(fraction == 0, own, total) if spares else total for own, total in sums]

    if not operator.colours:
        return along([along(line, across) for line in window], down)
    # Each byte is blended as a float, and rounded as `Buffer` does.
    shifts = range(0, 8 * operator.colours, 8)
    lines = ([[((w >> k) & 255).to(FLOAT32) for k in shifts] for (w,) in line] for line in window)
    colours = [value + BELOW_A_HALF for value in along([along(n, across) for n in lines], down)]
    if operator.side > 2:  # Only a cubic can overshoot.
        colours = [smaller(larger(value, 0), 255) for value in colours]
    placed = [value.to(INT32) << k for value, k in zip(colours, shifts, strict=True)]
    return [sum(placed[1:], placed[0])]


def _interpolate(operator: Operator, site: Site) -> Stencil:
    """The stencil of `blend`."""
    method, taps = operator.method, operator.method.taps()
    if operator.real == FLOAT64:
        (row, down), (column, across) = (split(site.block.frame, at) for at in site.exact())
        corners = site.offset(row, column) + taps[0] * (site.pitch + 1)
    else:
        corners, down, across = _fixed(site, taps[0])

    def share(pixel: Pixel, fraction: Value) -> list[Pixel]:
        shares = [[method.tap_weight(t, fraction, where) * part for part in pixel] for t in taps]
        return [
            [where(fraction == 0, 0, part) for part in parts] if tap and operator.spares else parts
            for tap, parts in zip(taps, shares, strict=True)
        ]

    def scatter(pixel: Pixel) -> Window | Separable:
        if operator.side > 2:
            weights = [method.tap_weight(tap, across, where) for tap in taps]
            return Separable(share(pixel, down), weights, operator.spares)
        return [share(line, across) for line in share(pixel, down)]

    return Stencil(corners, partial(blend, operator, down, across), scatter, (down, across))


def _differentiate(operator: Operator, site: Site) -> Stencil:
    """The stencil of the derivative by the pose."""
    method, taps, real = operator.method, operator.method.taps(derivative=True), operator.real
    corners, down, across = _settled(operator, site)
    speeds = positions.velocity(site.block.frame, site.block.motion, *site.place, real)
    row_rates, column_rates = (
        [slope_of(method, tap, fraction) * speed for tap in taps]
        for fraction, speed in zip((down, across), speeds, strict=True)
    )

    def entry(a: int, b: int) -> Value:
        # Only a kink's slope reaches the tap that has no weight.
        pairs = (row_rates[a], taps[b], across), (column_rates[b], taps[a], down)
        terms = [
            rate * method.tap_weight(t, at, where) for rate, t, at in pairs if t in method.taps()
        ]
        return sum(terms[1:], terms[0]) if terms else down.like(0).spread(site.lanes)

    entries = [[entry(a, b) for b in range(len(taps))] for a in range(len(taps))]

    def gather(window: Rows) -> Pixel:
        products = [
            [weight * where(weight != 0, part, 0) for part in pixel]
            for line, pixels in zip(entries, window, strict=True)
            for weight, pixel in zip(line, pixels, strict=True)
        ]
        return [sum(parts, parts[0].like(0)) for parts in zip(*products, strict=True)]

    def scatter(pixel: Pixel) -> Window:
        return [[[where(w != 0, w * part, 0) for part in pixel] for w in line] for line in entries]

    return Stencil(corners, gather, scatter, (down, across), speeds)


def slope_of(method: Method, tap: int, fraction: Value, is_smooth: bool = False) -> Value:
    slope = fraction.like(method.tap_slope(tap, fraction, where) if tap in method.taps() else 0)
    if is_smooth or not method.kinked:
        return slope
    on_kink = method.slope(-tap, lambda holds, a, b: a if holds else b)
    return where(fraction == 0, on_kink, slope)
