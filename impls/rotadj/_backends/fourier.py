"""The `fft` method: quarter turns, then three Fourier shears, on any kind of array.

What is left of the angle after the quarter turns, `r`, is at most 45 degrees, and is done as

    along rows by -tan(r / 2),  along columns by sin(r),  along rows by -tan(r / 2).

A shear shifts each line by its own offset. Its transpose is the shift by the opposite offset, so
the adjoint is the same chain backwards. Offsets and phases are worked out in float64, and the
transforms run in the image's own precision. No value is read back from a device.
"""

import math
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

from rotadj._arrays.kinds import kind_of
from rotadj._backends.mapping import Mapping
from rotadj._backends.shears import MARGIN, Shear, shifted
from rotadj._model.job import POSE_SIZE
from rotadj._model.methods import SNAP
from rotadj._model.types import Array, Sides

Change = Callable[[Array], Array]

PANEL_BYTES, PANEL_IMAGES = 2**24, 4
"""The size of a panel between two shears: so many bytes, or so many images if that is more.

The work goes by panels, since between two shears a thin image is as large as a square.
"""


def transform(images: Array, mapping: Mapping, transposed: bool) -> Array:
    """Rotate `(B, H, W)`, or differentiate if the mapping has rates, or transpose either."""
    kind, (height, width) = kind_of(images), mapping.input_sides
    xp, is_complex = kind.xp, kind.dtype(images).startswith("complex")
    lanes = xp.stack([images.real, images.imag]) if is_complex else images[None]
    terms = mapping.cos, mapping.sin, mapping.shift_row, mapping.shift_column
    rest = _Rest(*kind.fused(_rest)(*terms, (height - 1) / 2, (width - 1) / 2))
    odd, flipped = rest[:2]
    # Where the quarter turns are not known, a square holds the image either way.
    is_known = kind.device(images) == "cpu" and bool((odd == odd[0]).all())
    own = (width, height) if is_known and odd[0] else (height, width)
    sides = own if is_known else (max(own), max(own))
    shears = _shears(mapping, rest, sides)

    def either(flag: Array, change: Change, otherwise: Change, planes: Array) -> Array:
        if is_known and (flag == flag[0]).all():
            return change(planes) if flag[0] else otherwise(planes)
        return xp.where(flag, change(planes), otherwise(planes))

    def half_turned(planes: Array) -> Array:
        return either(flipped, lambda each: xp.flip(each, (-2, -1)), lambda each: each, planes)

    def on_canvas(planes: Array) -> Array:
        if is_known:
            return planes
        canvas = kind.full((*planes.shape[:2], *sides), 0, kind.dtype(planes), kind.device(planes))
        canvas[..., : planes.shape[-2], : planes.shape[-1]] = planes
        return canvas

    def turned(planes: Array) -> Array:
        return on_canvas(xp.flip(planes.swapaxes(-2, -1), (-2,)))

    def turned_back(canvas: Array) -> Array:
        return xp.flip(canvas[..., :width, :height], (-2,)).swapaxes(-2, -1)

    if transposed:
        canvas = _chain(lanes, [shear.transposed() for shear in reversed(shears)])
        result = either(odd, turned_back, lambda planes: planes[..., :height, :width], canvas)
        result = half_turned(result)
    else:
        result = _chain(either(odd, turned, on_canvas, half_turned(lanes)), shears)
    return result[0] + 1j * result[1] if is_complex else result[0]


def sheared_width(height: int, width: int) -> int:
    """The number of columns that the last shear can read."""
    return width + 2 * (math.ceil(math.tan(math.pi / 8) * height / 2) + MARGIN)


def _shears(mapping: Mapping, rest: "_Rest", sides: Sides) -> list[Shear]:
    """The three shears that follow the quarter turns. The first reads images with these sides."""
    kind, (height, width) = kind_of(rest.cos), mapping.output_sides
    side, wide, linear = max(mapping.input_sides), sheared_width(height, width), kind.fused(_linear)
    lines = kind.arange(max(sides[0], wide, height), kind.device(rest.cos))[:, None]
    across, down = (wide - 1) / 2, (height - 1) / 2
    axes = (lines[: sides[0]], rest.row), (lines[:wide], across), (lines[:height], down)
    offsets = (
        linear(*axes[0], rest.alpha, rest.column, -across),
        linear(*axes[1], rest.beta, rest.row, -down),
        linear(*axes[2], rest.alpha, 0.0, (wide - width) / 2),
    )
    rates: Iterable[Array | None] = (None,) * 3
    if mapping.rates:
        dalpha, dbeta, *drifts = kind.fused(_rates)(*rest[:4], *mapping[2:-1], *mapping.rates)
        terms = zip(axes, (dalpha, dbeta, dalpha), (*drifts, 0.0), strict=True)
        rates = (linear(*axis, slope, drift, 0.0) for axis, slope, drift in terms)
    befores, afters = (side, side, wide), (wide, height, width)
    reads, writes = (map(range, each) for each in ((sides[1], sides[0], wide), afters))
    return list(map(Shear, offsets, rates, befores, afters, reads, writes))


class _Rest(NamedTuple):
    """Each image's quarter turns, and what is left of its map after them."""

    odd: Array
    flipped: Array
    cos: Array
    alpha: Array
    """The slope of the two shears along rows; `beta` is that of the one along columns."""
    beta: Array
    row: Array
    """Where the output's middle reads the turned image."""
    column: Array


def _rest(xp: ModuleType, *terms_and_middles: Array) -> tuple[Array, ...]:
    cos, sin, row, column, down, across = terms_and_middles
    odd = xp.abs(sin) > xp.abs(cos) + SNAP
    flipped = xp.where(odd, sin, cos) < 0
    cos, minus_sin = _unturned(xp, odd, flipped, cos, -sin)
    row, column = _unturned(xp, odd, flipped, row, column)
    places = xp.where(odd, row + across, row + down), xp.where(odd, column + down, column + across)
    return odd, flipped, cos, minus_sin / (1 + cos), -minus_sin, *places


def _rates(xp: ModuleType, *rest_and_terms: Array) -> tuple[Array, ...]:
    """The derivatives of the two slopes, and of the first two shears' offsets at their middles."""
    odd, flipped, cos, alpha, *terms = rest_and_terms
    mapping = Mapping._make(((0, 0), (0, 0), *terms[:-POSE_SIZE], terms[-POSE_SIZE:]))
    spin, (drow, dcolumn) = mapping.rates[0], _unturned(xp, odd, flipped, *mapping.velocity(0, 0))
    return -spin / (1 + cos), spin * cos, dcolumn - alpha * drow, drow


def _linear(_: ModuleType, *terms: Array) -> Array:
    lines, middle, slope, own, common = terms
    return slope * (lines - middle) + own + common


def _unturned(
    xp: ModuleType, odd: Array, flipped: Array, row: Array, column: Array
) -> tuple[Array, Array]:
    """A vector with the quarter turns taken off."""
    row, column = xp.where(odd, -column, row), xp.where(odd, row, column)
    return xp.where(flipped, -row, row), xp.where(flipped, -column, column)


def _chain(lanes: Array, shears: list[Shear]) -> Array:
    """Shear along rows, columns and rows. With rates, return the derivative of that."""
    first, second, third = shears
    rows = max(len(second.reads), len(second.writes))
    pixels = max(math.prod(lanes.shape[-2:]), len(second.writes) * len(third.writes))
    room = max(PANEL_BYTES // (len(lanes) * lanes.itemsize), PANEL_IMAGES * pixels)
    total, step = None, max(room // rows, 1)
    for start in range(0, len(first.writes), step):
        panel = first.writes[start : start + step]
        state = shifted(lanes[None], first._replace(writes=panel)).swapaxes(-2, -1)
        state = shifted(state, second.of_lines(slice(start, panel.stop))).swapaxes(-2, -1)
        state = shifted(state, third._replace(reads=panel))[-1]
        total = state if total is None else total + state
    return total
