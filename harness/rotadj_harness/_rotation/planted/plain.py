"""A right bilinear kernel in plain NumPy, in small steps that a variant can replace."""

from collections.abc import Iterator

import numpy as np

from rotadj import Backend, Geometry, rotate, rotate_adjoint

Index = tuple[np.ndarray, ...]
"""For each output, the image, the row and the column of one input."""
AxisTaps = list[tuple[np.ndarray, np.ndarray]]
"""The taps along one axis, each as the pixel that every output reads, and its weight."""
Tap = tuple[Index, np.ndarray]
"""One tap of every output: the index of the input that it reads, and its weight."""


class Plain(Backend):
    methods: tuple[str, ...] = ("bilinear",)
    dtypes: tuple[str, ...] = ("float32", "complex128")

    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        out[...] = sum(weight * x[index] for index, weight in self.taps(x, geometry))

    def adjoint(self, y: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        out[...] = 0
        for index, weight in self.taps(y, geometry):
            self.add_at(out, index, weight * y)

    def add_at(self, out: np.ndarray, index: Index, values: np.ndarray) -> None:
        flat = np.ravel_multi_index(index, out.shape).ravel()
        np.add.at(out.ravel(), flat, values.astype(out.dtype).ravel())

    def pose(self, images: np.ndarray, geometry: Geometry) -> list[np.ndarray]:
        """The angle, the centre's row and the centre's column, each of shape `(B, 1, 1)`."""
        return [values[:, None, None] for values in (geometry.angle, *geometry.center.T)]

    def positions(self, images: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
        angle, cy, cx = self.pose(images, geometry)
        i, j = np.indices(images.shape[1:], angle.dtype)
        cos, sin = np.cos(angle), np.sin(angle)
        return cy + cos * (i - cy) + sin * (j - cx), cx - sin * (i - cy) + cos * (j - cx)

    def along(self, at: np.ndarray) -> AxisTaps:
        """The pixels and weights along one axis."""
        whole = np.floor(at)
        return [(whole, 1 - (at - whole)), (whole + 1, at - whole)]

    def inside(self, pixel: np.ndarray, size: int) -> np.ndarray:
        return (pixel >= 0) & (pixel < size)

    def taps(self, images: np.ndarray, geometry: Geometry) -> Iterator[Tap]:
        rows, columns = map(self.along, self.positions(images, geometry))
        return self.products(images, rows, columns)

    def products(self, images: np.ndarray, rows: AxisTaps, columns: AxisTaps) -> Iterator[Tap]:
        """The taps in two dimensions, from those along each axis. An outside tap weighs 0."""
        count, height, width = images.shape
        image = np.arange(count)[:, None, None]
        for i, down in rows:
            for j, across in columns:
                index = image, i.clip(0, height - 1).astype(int), j.clip(0, width - 1).astype(int)
                yield index, down * across * (self.inside(i, height) & self.inside(j, width))


class Swift(Backend):
    """The library's own kernel, for faults that show only at sizes where `Plain` is slow."""

    dtypes = ("float32",)

    def forward(self, x: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        rotate(x, geometry.angle, center=geometry.center, axes=(-2, -1), out=out)

    def adjoint(self, y: np.ndarray, out: np.ndarray, geometry: Geometry) -> None:
        rotate_adjoint(y, geometry.angle, center=geometry.center, axes=(-2, -1), out=out)


class Differentiable(Plain):
    """The plain kernel with derivatives, which on a kink are taken from one side."""

    def tangent(
        self, x: np.ndarray, out: np.ndarray, geometry: Geometry, direction: np.ndarray
    ) -> None:
        out[...] = sum(weight * x[index] for index, weight in self.slopes(x, geometry, direction))

    def tangent_adjoint(
        self, y: np.ndarray, out: np.ndarray, geometry: Geometry, direction: np.ndarray
    ) -> None:
        out[...] = 0
        for index, weight in self.slopes(y, geometry, direction):
            self.add_at(out, index, weight * y)

    def slopes(self, x: np.ndarray, geometry: Geometry, direction: np.ndarray) -> Iterator[Tap]:
        (angle, cy, cx), (row, column) = self.pose(x, geometry), self.positions(x, geometry)
        spin, dcy, dcx = direction.T[..., None, None]
        cos, sin = np.cos(angle), np.sin(angle)
        down = spin * (column - cx) + (1 - cos) * dcy - sin * dcx
        across = -spin * (row - cy) + (1 - cos) * dcx + sin * dcy
        rows, columns = self.along(row), self.along(column)
        yield from self.products(x, [(rows[0][0], -down), (rows[1][0], down)], columns)
        yield from self.products(x, rows, [(columns[0][0], -across), (columns[1][0], across)])
