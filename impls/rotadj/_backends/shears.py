"""Shifting each line of an image by its own offset, with a phase ramp on its spectrum."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len

from rotadj._arrays.kinds import NUMPY, kind_of
from rotadj._model.types import Array
from rotadj._threads import get_num_threads

MARGIN = 8
"""Pixels of padding beyond all content. A line that is shifted this far out of view has faded."""

HOST_CHUNK, DEVICE_CHUNK = 2**17, 2**24
"""The elements that are transformed at once, on the CPU and on a GPU."""
PHASE_BLOCK = 32


class Shear(NamedTuple):
    """A shift of each line by its own offset: sample `k` becomes the value at `k + offset`."""

    offset: Array
    """Each line's shift in pixels, of shape `(B, lines, 1)`."""
    rate: Array | None
    """The offset's derivative."""
    before: int
    """The length of a line; `after` is its new length."""
    after: int
    reads: range
    """The samples that are given. The others are zero."""
    writes: range
    """The samples that are wanted."""

    def transposed(self) -> "Shear":
        rate = None if self.rate is None else -self.rate
        return Shear(-self.offset, rate, self.after, self.before, self.writes, self.reads)

    def of_lines(self, lines: slice) -> "Shear":
        rate = None if self.rate is None else self.rate[:, lines]
        return self._replace(offset=self.offset[:, lines], rate=rate)


def transform_length(before: int, after: int) -> int:
    """The length of a shear's FFT.

    It is long enough that nothing wraps round, and odd, so that there is no Nyquist term.
    """
    length = next_fast_len(before + after + 2 * MARGIN)
    while length % 2 == 0:
        length = next_fast_len(length + 1)
    return length


def shifted(state: Array, shear: Shear) -> Array:
    """Apply a shear. `state` stacks the lines and, once there is one, their derivative."""
    kind, count = kind_of(state), state.shape[3]
    length, device = transform_length(shear.before, shear.after), kind.device(state)
    shape = 1 if shear.rate is None else 2, *state.shape[1:4], len(shear.writes)
    result = kind.empty(shape, kind.dtype(state), device)
    budget = HOST_CHUNK if device == "cpu" else DEVICE_CHUNK
    # Chunks of one size, in pairs if there are several, keep two threads equally busy.
    size = math.prod(state.shape[:4]) * length
    chunks = 1 if 2 * size <= budget else 2 * math.ceil(size / (2 * budget))
    step = math.ceil(count / chunks)

    def shift(start: int) -> None:
        lines = slice(start, start + step)
        with np.errstate(all="ignore"):  # The other methods do not warn of infinities either.
            result[..., lines, :] = _shifted(state[..., lines, :], shear.of_lines(lines), length)

    starts = range(0, count, step)
    threads = min(get_num_threads(), len(starts)) if kind is NUMPY else 1
    with ThreadPoolExecutor(max(threads - 1, 1)) as pool:  # It starts no thread without work.
        others = pool.map(shift, [start for start in starts if start // step % threads])
        list(chain(map(shift, starts[::threads]), others))
    return result


def _shifted(state: Array, shear: Shear, length: int) -> Array:
    kind, (offset, rate, before, after, reads, writes) = kind_of(state), shear
    xp, count, turn = kind.xp, length // 2 + 1, 2 * math.pi / length
    # cuFFT transforms real lines in pairs, so one image's NaN would reach the next image.
    is_real = kind.device(state) == "cpu"
    spectra = kind.fft.rfft(state, length) if is_real else kind.fft.fft(state + 0j, length)
    spectra, dtype = spectra[..., :count], kind.dtype(spectra)
    numbers = map(float, (before - 1, after - 1, reads.start, length))
    gain, fading, slope = kind.fused(_fade)(offset, *numbers)

    # An outer product of two short tables is much cheaper than an exponential for each frequency.
    steps = kind.arange(max(count, PHASE_BLOCK), kind.device(state))
    coarse = _waves(slope, steps[:count:PHASE_BLOCK], gain if rate is None else 1.0)
    coarse, fine = kind.cast(coarse, dtype), kind.cast(_waves(slope, steps[:PHASE_BLOCK]), dtype)
    spectra *= (coarse[..., None] * fine[..., None, :]).reshape(*offset.shape[:-1], -1)[..., :count]
    if rate is not None:
        factors = kind.fused(_change)(rate, fading, gain, steps[:count], turn)
        change = spectra[0] * kind.cast(factors, dtype)
        spectra *= kind.cast(gain, dtype)
        spectra = xp.stack([spectra[0], change + spectra[1] if len(state) == 2 else change])
    if is_real:
        return kind.fft.irfft(spectra, length, norm="forward")[..., writes.start : writes.stop]
    mirrored = spectra[..., 1:]
    mirrored *= 2  # Each stands for its mirror image too.
    return kind.fft.ifft(spectra, length, norm="forward")[..., writes.start : writes.stop].real


def _fade(xp: ModuleType, offset: Array, *numbers: float) -> tuple[Array, Array, Array]:
    """The gain of a line as it is shifted out of view, its derivative, and the phase's slope.

    The gain includes the transform's scale.
    """
    last_before, last_after, start, length = numbers
    faded = xp.clip(xp.maximum(offset - last_before, -offset - last_after) / MARGIN, 0, 1)
    gain, fading = 1 - faded**2 * (3 - 2 * faded), -6 * faded * (1 - faded) * xp.sign(offset)
    return gain / length, fading / (MARGIN * length), 2 * math.pi / length * (offset - start)


def _change(_: ModuleType, *terms: Array) -> Array:
    """The derivative of a frequency's factor, over its phase."""
    rate, fading, gain, step, turn = terms
    return rate * fading + 1j * (rate * gain * (turn * step))


def _waves(slope: Array, steps: Array, gain: Array | float = 1.0) -> Array:
    """`gain * exp(i * slope * k)` for each `k` of the `steps`, which go evenly from 0."""
    if (kind := kind_of(slope)) is not NUMPY:
        return kind.fused(_wave)(slope, steps, gain)
    # In NumPy, products are ten times as fast.
    factors = np.exp(1j * steps[:2].sum() * slope).repeat(len(steps), -1)
    factors[..., :1] = gain
    return factors.cumprod(-1)


def _wave(xp: ModuleType, slope: Array, step: Array, gain: Array) -> Array:
    return gain * xp.exp(1j * (slope * step))
