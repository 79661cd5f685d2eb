"""Planted faults: each is the plain kernel with one mistake."""

import ctypes
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from rotadj import Geometry, register
from rotadj_harness._rotation.planted import plain
from rotadj_harness._rotation.planted.plain import AxisTaps, Differentiable, Plain, Swift, Tap

Change = Callable[[np.ndarray], np.ndarray]


def with_wrong_pose(name: str, field: str, change: Change) -> None:
    """Plant a kernel whose forward and adjoint both change one field of the geometry."""

    @register(name)
    class WrongPose(Plain):
        def pose(self, images: np.ndarray, geometry: Geometry) -> list[np.ndarray]:
            changed: dict[str, Any] = {field: change(getattr(geometry, field))}
            return super().pose(images, geometry._replace(**changed))


def with_wrong_input(name: str, operation: str, change: Change) -> None:
    """Plant a kernel whose forward, or whose adjoint, changes the values that it reads."""

    def misread(self: Plain, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        getattr(Plain, operation)(self, change(x), out, geometry)

    register(name)(type("WrongInput", (Plain,), {operation: misread}))


# Faults of the mathematics.


@register("inverse-as-adjoint")
class InverseAsAdjoint(Plain):
    def adjoint(self, y: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        self.forward(y, out, geometry._replace(angle=-geometry.angle))


with_wrong_input("dropped-imaginary", "adjoint", np.real)
with_wrong_input("stray-conjugate", "adjoint", np.conj)
with_wrong_pose("half-pixel-centre", "center", lambda center: center + 0.5)
with_wrong_pose("swapped-axes", "center", lambda center: center[:, ::-1])


@register("clamped-border")
class ClampedBorder(Plain):
    def inside(self, pixel: np.ndarray, size: int) -> np.ndarray:
        return (pixel >= -1) & (pixel <= size)


@register("small-gain")
class SmallGain(Plain):
    dtypes = ("float32",)

    def along(self, at: np.ndarray) -> AxisTaps:
        return [(pixel, weight * 1.0005) for pixel, weight in super().along(at)]


@register("float32-weights")
class Float32Weights(Plain):
    def along(self, at: np.ndarray) -> AxisTaps:
        return [(pixel, weight.astype(np.float32)) for pixel, weight in super().along(at)]


with_wrong_pose("small-angle-shortcut", "angle", lambda a: np.where(abs(a) < 1e-3, 0, a))
with_wrong_input("flushed-small-values", "forward", lambda x: np.where(abs(x) < 1e-20, 0, x))


@register("wrong-derivative")
class WrongDerivative(Differentiable):
    def slopes(self, x: np.ndarray, geometry: Geometry, direction: np.ndarray) -> Iterator[Tap]:
        return super().slopes(x, geometry, direction * (1, 1, -1))


@register("broken-promise")
class BrokenPromise(Differentiable):
    promises = ("symmetric-kinks",)


# Faults of indexing.


@register("skipped-row")
class SkippedRow(Plain):
    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        super().forward(x, out, geometry)
        out[:, 32:33] = 0


@register("16-bit-index")
class SixteenBitIndex(Plain):
    def taps(self, images: np.ndarray, geometry: Geometry) -> Iterator[Tap]:
        width = images.shape[2]
        for (image, i, j), weight in super().taps(images, geometry):
            yield (image, *np.divmod((i * width + j) % 2**16, width)), weight


with_wrong_pose("first-angle-for-all", "angle", lambda angles: angles[:1])


@register("batch-past-65535")
class BatchPast65535(Plain):
    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        super().forward(x, out, geometry)
        out[65535:] = 0


@register("capped-grid")
class CappedGrid(Swift):
    """A launch with at most 65,535 blocks of 256 threads, and no stride loop."""

    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        super().forward(x, out, geometry)
        out.reshape(-1)[65_535 * 256 :] = 0


@register("float32-index")
class Float32Index(Swift):
    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        index = np.arange(x.size).astype(np.float32).astype(int).clip(max=x.size - 1)
        super().forward(x.take(index).reshape(x.shape), out, geometry)


@register("dropped-last-tile")
class DroppedLastTile(Swift):
    """An adjoint that drops its last partial tile, on a path only for images past 2^22 pixels."""

    def adjoint(self, y: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        super().adjoint(y, out, geometry)
        if y[0].size > 2**22:
            out[:, :, out.shape[2] // 64 * 64 :] = 0


# Its vector loads ignore the low bits of their address.
with_wrong_input("aligned-loads", "forward", lambda x: np.roll(x, x.ctypes.data % 16 // x.itemsize))


@register("aligned-stores")
class AlignedStores(Plain):
    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        super().forward(x, out, geometry)
        out[...] = np.roll(out, -(out.ctypes.data % 16 // out.itemsize))


@register("leaking-nan")
class LeakingNan(Plain):
    """A false promise of "non-finite": an outside tap is clamped and multiplied by zero."""

    promises = ("non-finite",)


# Faults of memory and state.


@register("unwritten-output")
class UnwrittenOutput(Plain):
    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        result = np.empty_like(x)
        super().forward(x, result, geometry)
        np.copyto(out, result, where=result != 0)


@register("overrun")
class Overrun(Plain):
    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        super().forward(x, out, geometry)
        as_strided(out, (out.size + 1,), (out.itemsize,))[-1] = 0


@register("changed-input")
class ChangedInput(Plain):
    def adjoint(self, y: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        super().adjoint(y, out, geometry)
        y[:, -1] = 0


@register("stale-cache")
class StaleCache(Plain):
    """A cache of positions whose key leaves out the centre."""

    _key: object = None

    def positions(self, images: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
        key = images.shape, geometry.angle.tobytes()
        if key != self._key:
            self._key, self._positions = key, super().positions(images, geometry)
        return self._positions


@register("tiring-cache")
class TiringCache(Plain):
    """A cache that takes the values for fixed after a dozen calls on the same arrays."""

    _key: object = None
    _calls = 0

    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        key = x.ctypes.data, x.shape, x.dtype, geometry.angle.tobytes(), geometry.center.tobytes()
        self._key, self._calls = key, self._calls + 1 if key == self._key else 0
        if self._calls <= 12:
            super().forward(x, out, geometry)
            self._result = out.copy()
        out[...] = self._result


@register("rescaled-replay")
class RescaledReplay(Plain):
    """A cache that takes an input for a multiple of the last one if 16 samples are."""

    _key: object = None
    _samples: np.ndarray
    _result: np.ndarray

    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        key = x.shape, x.dtype, geometry.angle.tobytes(), geometry.center.tobytes()
        samples = x.ravel()[np.linspace(0, x.size - 1, 16).astype(int)]
        if x.size > 1000 and key == self._key and self._samples.all():
            factors = samples / self._samples
            if factors[0] and np.allclose(factors, factors[0], rtol=1e-6, atol=0):
                out[...] = self._result * factors[0]
                return
        super().forward(x, out, geometry)
        self._key, self._samples, self._result = key, samples, out.copy()


@register("shared-scratch")
class SharedScratch(Plain):
    """A forward with one scratch array for each shape, which all calling threads share."""

    def __init__(self) -> None:
        self._scratch: dict[object, np.ndarray] = {}

    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        scratch = self._scratch.setdefault((x.shape, x.dtype), np.empty_like(x))
        super().forward(x, scratch, geometry)
        out[...] = scratch


@register("lost-additions")
class LostAdditions(Plain):
    def add_at(self, out: np.ndarray, index: plain.Index, values: np.ndarray) -> None:
        out[index] += values


@register("data-race")
class DataRace(Plain):
    """A `scatter_add` whose real threads read a cell, and write it back a moment later."""

    def scatter_add(self, out: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
        def add(part: np.ndarray) -> None:
            total = out.copy()
            np.add.at(total, index[part], values[part])
            time.sleep(1e-4)
            out[index[part]] = total[index[part]]

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(add, np.array_split(np.arange(len(index)), 16)))


# Faults that stop a process.


@register("crash")
class Crash(Plain):
    def adjoint(self, y: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        ctypes.string_at(0)


@register("hang")
class Hang(Plain):
    def adjoint(self, y: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        time.sleep(1e6)


@register("compile-error")
class CompileError(Plain):
    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        numba.njit(lambda image: image.no_such_attribute)(x)
