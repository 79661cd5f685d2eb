"""The `fft` method: quarter turns, then three Fourier shears, on any kind of array.

What is left of the angle after the quarter turns, `r`, is at most 45 degrees, and is done as

    along rows by -tan(r / 2),  along columns by sin(r),  along rows by -tan(r / 2).

A shear shifts each line by its own offset. Its transpose is the shift by the opposite offset, so
the adjoint is the same chain backwards. All of it is in float64, and no value is read back from
a device.
"""

import math
from typing import NamedTuple

from scipy.fft import next_fast_len

from rotadj._arrays.kinds import kind_of
from rotadj._backends.mapping import Mapping
from rotadj._model.methods import SNAP
from rotadj._model.types import Array

MARGIN = 8
"""Pixels of padding beyond all content. A line that is shifted this far out of view has faded."""

HOST_CHUNK, DEVICE_CHUNK = 2**17, 2**24  # Elements that are transformed at once.
PHASE_BLOCK = 32


class Shear(NamedTuple):
    """Sample `k` of each new line is the old line's value at `k + offset`."""

    offset: Array
    """Its shape is `(B, lines, 1)`."""
    rate: Array | None
    """The offset's derivative."""
    before: int
    """The length of a line; `after` is its new length."""
    after: int

    def transposed(self) -> "Shear":
        rate = None if self.rate is None else -self.rate
        return Shear(-self.offset, rate, self.after, self.before)


def transform(images: Array, mapping: Mapping, transposed: bool) -> Array:
    """Rotate `(B, H, W)`, or differentiate if the mapping has rates, or transpose either."""
    kind = kind_of(images)
    xp, dtype = kind.xp, kind.dtype(images)
    count, (height, width) = len(images), mapping.input_sides
    is_complex = dtype.startswith("complex")
    lanes = xp.stack([images.real, images.imag]) if is_complex else images[None]
    lanes = kind.cast(lanes, "float64")

    odd = abs(mapping.sin) > abs(mapping.cos) + SNAP
    flipped = xp.where(odd, mapping.sin, mapping.cos) < 0
    shears = _shears(mapping, odd, flipped)
    if transposed:
        canvas = _chain(lanes, [shear.transposed() for shear in reversed(shears)])
        upright = canvas[..., :height, :width]
        lanes = xp.where(
            odd, xp.flip(canvas[..., :width, :height], (-2,)).swapaxes(-2, -1), upright
        )
        lanes = xp.where(flipped, xp.flip(lanes, (-2, -1)), lanes)
    else:
        lanes = xp.where(flipped, xp.flip(lanes, (-2, -1)), lanes)
        shape = len(lanes), count, *[max(height, width)] * 2
        upright, turned = (kind.full(shape, 0, "float64", kind.device(images)) for _ in range(2))
        upright[..., :height, :width] = lanes
        turned[..., :width, :height] = xp.flip(lanes.swapaxes(-2, -1), (-2,))
        lanes = _chain(xp.where(odd, turned, upright), shears)
    return kind.cast(lanes[0] + 1j * lanes[1] if is_complex else lanes[0], dtype)


def transform_length(before: int, after: int) -> int:
    """Long enough that nothing wraps round, and odd, so that there is no Nyquist term."""
    length = next_fast_len(before + after + 2 * MARGIN)
    while length % 2 == 0:
        length = next_fast_len(length + 1)
    return length


def sheared_width(height: int, width: int) -> int:
    """The columns that the last shear can read."""
    return width + 2 * (math.ceil(math.tan(math.pi / 8) * height / 2) + MARGIN)


def _shears(mapping: Mapping, odd: Array, flipped: Array) -> list[Shear]:
    kind, (height, width) = kind_of(odd), mapping.input_sides
    output_height, output_width = mapping.output_sides
    xp, device = kind.xp, kind.device(odd)

    def unturned(row: Array, column: Array) -> tuple[Array, Array]:
        """A vector with the quarter turns taken off."""
        row, column = xp.where(odd, -column, row), xp.where(odd, row, column)
        return xp.where(flipped, -row, row), xp.where(flipped, -column, column)

    def centred(length: int) -> Array:
        return kind.arange(length, device)[:, None] - (length - 1) / 2

    cos, minus_sin = unturned(mapping.cos, -mapping.sin)
    alpha, beta = minus_sin / (1 + cos), -minus_sin
    shift_row, shift_column = unturned(mapping.shift_row, mapping.shift_column)
    side, wide = max(height, width), sheared_width(output_height, output_width)
    swap = kind.cast(odd, "float64") * (width - height) / 2
    middle_row, middle_column = (height - 1) / 2 + swap, (width - 1) / 2 - swap
    rows = kind.arange(side, device)[:, None] - middle_row - shift_row
    offsets = (
        alpha * rows + shift_column + middle_column - (wide - 1) / 2,
        beta * centred(wide) + shift_row + middle_row - (output_height - 1) / 2,
        alpha * centred(output_height) + (wide - output_width) / 2,
    )
    rates: tuple[Array | None, ...] = (None,) * 3
    if mapping.rates:
        spin = mapping.rates[0]
        dalpha, dbeta = -spin / (1 + cos), spin * cos
        drow, dcolumn = unturned(*mapping.velocity(0, 0))
        rates = (
            dalpha * rows - alpha * drow + dcolumn,
            dbeta * centred(wide) + drow,
            dalpha * centred(output_height),
        )
    return list(map(Shear, offsets, rates, (side, side, wide), (wide, output_height, output_width)))


def _chain(lanes: Array, shears: list[Shear]) -> Array:
    """Shear along rows, columns and rows. With rates, return the derivative of that."""
    state = lanes[None]
    for shear in shears:
        state = _shift_in_chunks(state, shear).swapaxes(-2, -1)
    return state[-1].swapaxes(-2, -1)


def _shift_in_chunks(state: Array, shear: Shear) -> Array:
    kind = kind_of(state)
    budget = HOST_CHUNK if kind.device(state) == "cpu" else DEVICE_CHUNK
    length = transform_length(shear.before, shear.after)
    step = max(1, budget // (math.prod(state.shape[:3]) * length))
    pieces = []
    for start in range(0, state.shape[-2], step):
        lines = ..., slice(start, start + step), slice(None)
        rate = None if shear.rate is None else shear.rate[lines]
        piece = shear._replace(offset=shear.offset[lines], rate=rate)
        pieces.append(_shift(state[lines], piece, length))
    return kind.xp.concatenate(pieces, -2)


def _shift(state: Array, shear: Shear, length: int) -> Array:
    """`state` stacks the lines and, once there is one, their derivative."""
    kind = kind_of(state)
    xp, device = kind.xp, kind.device(state)
    offset, rate, before, after = shear
    gap = xp.maximum(offset - (before - 1), -offset - (after - 1))
    faded = xp.clip(gap / MARGIN, 0, 1)
    gain = 1 - faded**2 * (3 - 2 * faded)

    # An outer product of two short tables is much cheaper than an exponential for each frequency.
    count, turn = length // 2 + 1, 2j * math.pi / length
    coarse = xp.exp(turn * PHASE_BLOCK * offset * kind.arange(-(-count // PHASE_BLOCK), device))
    fine = xp.exp(turn * offset * kind.arange(PHASE_BLOCK, device))
    phase = (coarse[..., None] * fine[..., None, :]).reshape(*offset.shape[:-1], -1)[..., :count]

    spectra = kind.fft.rfft(state, length) * phase
    shifted = spectra * gain
    if rate is not None:
        fading = -6 * faded * (1 - faded) * xp.sign(offset) / MARGIN
        change = spectra[0] * (rate * (fading + gain * turn * kind.arange(count, device)))
        shifted = xp.stack([shifted[0], change + shifted[1] if len(state) == 2 else change])
    return kind.fft.irfft(shifted, length)[..., :after]
