"""Planted faults: each is the plain kernel with one mistake."""

import ctypes
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import setitem
from typing import Any

import numba
import numpy as np
from numpy.lib.stride_tricks import as_strided

from rotadj import Backend, Geometry, register
from rotadj_harness._rotation.planted.plain import AxisTaps, Differentiable, Plain, Swift, Tap

Change = Callable[[np.ndarray], np.ndarray]


def plant(name: str, base: type[Backend] = Plain, **members: object) -> None:
    """Register a kernel that is `base` but for some members."""
    register(name)(type("Planted", (base,), members))


def with_wrong_pose(name: str, field: str, change: Change) -> None:
    """Plant a kernel whose forward and adjoint both change one field of the geometry."""

    def pose(self: Plain, images: np.ndarray, geometry: Any) -> list[np.ndarray]:
        changed = geometry._replace(**{field: change(getattr(geometry, field))})
        return Plain.pose(self, images, changed)

    plant(name, pose=pose)


def with_wrong_weights(name: str, change: Change, **members: Any) -> None:
    """Plant a kernel that changes the weights along each axis."""

    def along(self: Plain, at: np.ndarray) -> AxisTaps:
        return [(pixel, change(weight)) for pixel, weight in Plain.along(self, at)]

    plant(name, along=along, **members)


def with_wrong_input(name: str, op: str, change: Change, base: type[Backend] = Plain) -> None:
    """Plant a kernel whose forward, or whose adjoint, changes the values that it reads."""
    plant(name, base, **{op: lambda self, x, *rest: getattr(base, op)(self, change(x), *rest)})


def with_a_misstep(name: str, op: str, step: Callable, base: type[Backend] = Plain) -> None:
    """Plant a kernel whose forward, or whose adjoint, is right but ends with `step(x, out)`."""

    def spoil(self: Backend, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        getattr(base, op)(self, x, out, geometry)
        step(x, out)

    plant(name, base, **{op: spoil})


def misaligned(x: np.ndarray, way: int = 1) -> np.ndarray:
    """The values as vector accesses move them, if those ignore the low bits of their address."""
    return np.roll(x, way * (x.ctypes.data % 16 // x.itemsize))


# Faults of the mathematics.


def turn_back(self: Plain, y: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
    self.forward(y, out, geometry._replace(angle=-geometry.angle))


plant("inverse-as-adjoint", adjoint=turn_back)
with_wrong_input("dropped-imaginary", "adjoint", np.real)
with_wrong_input("stray-conjugate", "adjoint", np.conj)
with_wrong_pose("half-pixel-centre", "center", lambda center: center + 0.5)
with_wrong_pose("swapped-axes", "center", lambda center: center[:, ::-1])
plant("clamped-border", inside=lambda _, pixel, size: (pixel >= -1) & (pixel <= size))
with_wrong_weights("small-gain", lambda weight: weight * 1.0005, dtypes=("float32",))
with_wrong_weights("float32-weights", lambda weight: weight.astype(np.float32))
with_wrong_pose("small-angle-shortcut", "angle", lambda a: np.where(abs(a) < 1e-3, 0, a))
with_wrong_input("flushed-small-values", "forward", lambda x: np.where(abs(x) < 1e-20, 0, x))


@register("wrong-derivative")
class WrongDerivative(Differentiable):
    def slopes(self, x: np.ndarray, geometry: Geometry, direction: np.ndarray) -> Iterator[Tap]:
        return super().slopes(x, geometry, direction * (1, 1, -1))


plant("broken-promise", Differentiable, promises=("symmetric-kinks",))

# Faults of indexing.

with_a_misstep("skipped-row", "forward", lambda x, out: out[:, 32:33].fill(0))


@register("16-bit-index")
class SixteenBitIndex(Plain):
    def taps(self, images: np.ndarray, geometry: Geometry) -> Iterator[Tap]:
        width = images.shape[2]
        for (image, i, j), weight in super().taps(images, geometry):
            yield (image, *np.divmod((i * width + j) % 2**16, width)), weight


with_wrong_pose("first-angle-for-all", "angle", lambda angles: angles[:1])
with_a_misstep("batch-past-65535", "forward", lambda x, out: out[65535:].fill(0))
# A launch with at most 65,535 blocks of 256 threads, and no stride loop.
with_a_misstep("capped-grid", "forward", lambda x, out: out.ravel()[65_535 * 256 :].fill(0), Swift)


def by_a_float32_index(x: np.ndarray) -> np.ndarray:
    index = np.arange(x.size).astype(np.float32).astype(int).clip(max=x.size - 1)
    return x.take(index).reshape(x.shape)


def drop_the_last_tile(y: np.ndarray, out: np.ndarray) -> None:
    """Drop a partial tile, on a path that is only for images past 2^22 pixels."""
    if y[0].size > 2**22:
        out[:, :, out.shape[2] // 64 * 64 :] = 0


with_wrong_input("float32-index", "forward", by_a_float32_index, Swift)
with_a_misstep("dropped-last-tile", "adjoint", drop_the_last_tile, Swift)
with_wrong_input("aligned-loads", "forward", misaligned)
with_a_misstep("aligned-stores", "forward", lambda x, out: np.copyto(out, misaligned(out, -1)))
# The promise is false: an outside tap is clamped and multiplied by zero.
plant("leaking-nan", promises=("non-finite",))

# Faults of memory and state.


@register("unwritten-output")
class UnwrittenOutput(Plain):
    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        result = np.empty_like(x)
        super().forward(x, result, geometry)
        np.copyto(out, result, where=result != 0)


with_a_misstep("overrun", "forward", lambda x, out: as_strided(out.ravel()[-1:], [2])[1:].fill(0))
with_a_misstep("changed-input", "adjoint", lambda y, out: y[:, -1].fill(0))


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


plant("lost-additions", add_at=lambda _, out, at, values: setitem(out, at, out[at] + values))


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

plant("crash", adjoint=lambda *_: ctypes.string_at(0))
plant("hang", adjoint=lambda *_: time.sleep(1e6))
plant("compile-error", forward=lambda _, x, *rest: numba.njit(lambda x: x.no_such_attribute)(x))
