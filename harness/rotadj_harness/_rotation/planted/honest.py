"""Right kernels that are written in other ways than the built-in ones. None may be failed."""

import threading
from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np

from rotadj import Backend, Geometry, register
from rotadj.extend import SameKind
from rotadj_harness._rotation.planted.plain import AxisTaps, Differentiable, Plain, Swift, Tap


class Narrow(Plain):
    """The plain kernel, with positions that are no more precise than the images."""

    def pose(self, images: np.ndarray, geometry: Geometry) -> list[np.ndarray]:
        return [values.astype(images.real.dtype) for values in super().pose(images, geometry)]


@register("float32-positions")
class Float32Positions(Narrow, Differentiable):
    pass


@register("ties-to-even")
class TiesToEven(Narrow):
    methods = ("nearest",)

    def along(self, at: np.ndarray) -> AxisTaps:
        return [(np.rint(at), np.array(1))]


@register("float32-bicubic")
class Float32Bicubic(Narrow):
    methods, dtypes = ("bicubic",), ("float32",)

    def along(self, at: np.ndarray) -> AxisTaps:
        def keys(d: np.ndarray) -> np.ndarray:
            near, far = 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2
            return np.where(d <= 1, near, far)

        return [(np.floor(at) + k, keys(abs(at - np.floor(at) - k))) for k in (-1, 0, 1, 2)]


@register("atomics-in-any-order")
class AnyOrder(Plain):
    def add_at(self, out: np.ndarray, index: tuple, values: np.ndarray) -> None:
        flat = np.ravel_multi_index(index, out.shape).ravel()
        self.scatter_add(out.ravel(), flat, values.ravel())

    def scatter_add(self, out: np.ndarray, index: np.ndarray, values: np.ndarray) -> None:
        order = np.random.default_rng().permutation(len(index))
        np.add.at(out, index[order], values[order].astype(out.dtype))


@register("masked-taps")
class MaskedTaps(Float32Positions):
    """A kernel that reads no tap outside the image, but multiplies by a zero weight inside it."""

    dtypes, promises = ("float32",), ("non-finite",)

    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        taps = self._masked(x, geometry)
        out[...] = sum(np.where(inside, weight * x[index], 0) for (index, weight), inside in taps)

    def adjoint(self, y: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        out[...] = 0
        for (index, weight), inside in self._masked(y, geometry):
            self.add_at(out, index, np.where(inside, weight * y, 0))

    def _masked(self, x: np.ndarray, geometry: Geometry) -> Iterator[tuple[Tap, np.ndarray]]:
        axes = map(self.along, self.positions(x, geometry))
        ones = ([(pixel, np.array(1)) for pixel, _ in taps] for taps in axes)
        insides = (inside for _, inside in self.products(x, *ones))
        return zip(self.taps(x, geometry), insides, strict=True)


@register("locked-scratch")
class LockedScratch(Swift):
    def __init__(self) -> None:
        self._lock, self._scratch = threading.Lock(), dict[object, np.ndarray]()

    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        with self._lock:
            scratch = self._scratch.setdefault(x.shape, np.empty_like(x))
            super().forward(x, scratch, geometry)
            out[...] = scratch


@register("wrapped-grid-sample")
class WrappedGridSample(Backend):
    arrays, methods, dtypes = "torch", ("nearest", "bilinear"), ("float32", "float64")

    def why_unavailable(self) -> str | None:
        return None if find_spec("torch") else "it needs torch"

    def forward(self, x: SameKind, out: SameKind, geometry: Geometry) -> None:
        out.copy_(self._sample(x, geometry))

    def adjoint(self, y: SameKind, out: SameKind, geometry: Geometry) -> None:
        import torch

        out.copy_(torch.autograd.functional.vjp(lambda x: self._sample(x, geometry), y, y)[1])

    def _sample(self, x: SameKind, geometry: Geometry) -> SameKind:
        import torch

        _, height, width = x.shape
        angle, cy, cx = (each.to(x)[:, None, None] for each in (geometry.angle, *geometry.center.T))
        i, j = torch.arange(height).to(x)[:, None] - cy, torch.arange(width).to(x) - cx
        row, column = cy + angle.cos() * i + angle.sin() * j, cx - angle.sin() * i + angle.cos() * j
        grid = torch.stack([(2 * column + 1) / width - 1, (2 * row + 1) / height - 1], -1)
        sample = torch.nn.functional.grid_sample
        return sample(x[:, None], grid, geometry.method, align_corners=False)[:, 0]
