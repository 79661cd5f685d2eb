"""An oracle for frames, modes, fills and projections, written from docs/conventions.md alone.

`reference` is a backend, so the plan's stages run before it, and a fault of theirs reaches it too.
This file imports nothing of rotadj. It reads only the pixels near the samples, so a small window
of a huge image is cheap. Values must be finite, and `fft` is not defined here.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy  # SciPy loads its parts on first use. Importing them here would delay every command.

TIE = 1e-9
PREFILTER_REACH = 48  # The weights of the slowest prefilter are below rounding from here on.
ORDERS = {"bilinear": 1} | {f"spline{order}": order for order in range(2, 6)}


class _Axis(NamedTuple):
    """How the samples read a stretch of the continued image's rows, or of its columns."""

    pixels: np.ndarray
    """The image's row that each row of the stretch shows, or -1 where it shows the fill."""
    weights: np.ndarray
    """For each sample, the weight of each row of the stretch."""


class Definition(NamedTuple):
    """The rotation of one image. The fields mean what the arguments of `rotate` mean."""

    input_sides: tuple[int, int]
    output_sides: tuple[int, int]
    angle: float
    center: str | tuple[float, float] = "middle"
    shift: tuple[float, float] = (0, 0)
    method: str = "bilinear"
    mode: str = "constant"
    fill: complex = 0

    def rotate(self, x: np.ndarray) -> np.ndarray:
        return self._sample(x, *self._axes())

    def rotate_adjoint(self, y: np.ndarray) -> np.ndarray:
        rows, columns = self._axes()
        patch = (rows.weights.T * y.ravel()) @ columns.weights
        # The fill's shares go to one more row and column, which are then dropped.
        x = np.zeros(np.add(self.input_sides, 1), patch.dtype)
        np.add.at(x, np.ix_(rows.pixels, columns.pixels), patch)
        return x[:-1, :-1]

    def project(self, x: np.ndarray) -> np.ndarray:
        """The projection of `x`, with a detector for each output column. Rows do not count."""
        return self._rays().rotate(x).sum(0)

    def window(self, corner: tuple[int, int], sides: tuple[int, int]) -> "Definition":
        """The rotation whose whole output is this window of the present one's."""
        small = self._replace(output_sides=sides)
        row, column = self._origin() - small._origin() + self.shift - corner
        return small._replace(shift=(row, column))

    def positions(self) -> np.ndarray:
        """The row and the column that each output reads at, of shape `(2, outputs)`."""
        center, cos, sin = self._center(), math.cos(self.angle), math.sin(self.angle)
        u, v = np.indices(self.output_sides).reshape(2, -1) - (self._origin() + center)[:, None]
        return np.array([center[0] + cos * u + sin * v, center[1] - sin * u + cos * v])

    def _center(self) -> np.ndarray:
        sides = np.array(self.input_sides)
        named = {"middle": (sides - 1) / 2, "fft": sides // 2}
        return named[self.center] if isinstance(self.center, str) else np.array(self.center)

    def _origin(self) -> np.ndarray:
        """Where the input's first pixel lands at angle 0."""
        inner, outer = np.array(self.input_sides), np.array(self.output_sides)
        margin = outer // 2 - inner // 2 if self.center == "fft" else (outer - inner) / 2
        return margin + self.shift

    def _rays(self) -> "Definition":
        """The rotation whose columns are the rays: a frame with all the rows that see the image.

        The rows lie on the grid of a frame as high as the input.
        """
        (height, width), detectors = self.input_sides, self.output_sides[1]
        frame, reach = self._replace(output_sides=(height, detectors)), 3 + _rim(self.method)
        corners = np.array([[-reach, -reach], [height + reach, width + reach]]) - self._center()
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        rows = np.subtract.outer(cos * corners[:, 0], sin * corners[:, 1])
        top = math.floor(rows.min() + self._center()[0] + self.shift[0])
        return frame.window((top, 0), (math.ceil(np.ptp(rows)) + 2, detectors))

    def _axes(self, derivative: int = 0) -> list[_Axis]:
        axes, rim = [], _rim(self.method)
        for places, side in zip(self.positions(), self.input_sides, strict=True):
            knots = np.arange(math.floor(places.min()) - 3, math.ceil(places.max()) + 4)
            weights = _weights(self.method, places[:, None] - knots, derivative)
            if rim:
                weights = weights @ _prefilter(self.method, len(knots))
            stretch = np.arange(knots[0] - rim, knots[-1] + rim + 1)
            axes.append(_Axis(_shown(stretch, side, self.mode), weights))
        return axes

    def _sample(self, x: np.ndarray, rows: _Axis, columns: _Axis) -> np.ndarray:
        pixels = x[np.ix_(rows.pixels, columns.pixels)]
        patch = np.where((rows.pixels < 0)[:, None] | (columns.pixels < 0), self.fill, pixels)
        return ((rows.weights @ patch) * columns.weights).sum(1).reshape(self.output_sides)


def _shown(places: np.ndarray, side: int, mode: str) -> np.ndarray:
    """The pixel that each place on an endless line shows."""
    if mode == "constant":
        return np.where((places >= 0) & (places < side), places, -1)
    if mode == "edge":
        return places.clip(0, side - 1)
    line = list(range(side))
    back = {"wrap": [], "symmetric": line[::-1], "reflect": line[-2:0:-1]}[mode]
    return np.array(line + back)[places % (side + len(back))]


def _rim(method: str) -> int:
    """How many more pixels on each side a method's prefilter reads."""
    return PREFILTER_REACH if method.startswith("spline") else 0


def _weights(method: str, offsets: np.ndarray, derivative: int) -> np.ndarray:
    """The kernel, or its slope, at `offsets` = position - pixel."""
    if method == "nearest":
        return (np.floor(offsets + 0.5 + TIE) == 0) * (1.0 - derivative)
    weights, is_near, kernel = np.zeros(offsets.shape), abs(offsets) < 3, _kernel(method)
    # Only the bilinear kernel has kinks, where the slope is the mean of the two sides.
    for side in (-TIE, TIE) if derivative and method == "bilinear" else (0, 0):
        weights[is_near] += np.nan_to_num(kernel(offsets[is_near] + side, derivative)) / 2
    return weights


@cache
def _kernel(method: str) -> Callable[[np.ndarray, int], np.ndarray]:
    """A method's interpolation kernel, as a function of the offset and the derivative's order.

    It is NaN beyond its support.
    """
    if method == "bicubic":  # Keys' cubic takes its slopes from central differences.
        values, slopes = [0, 0, 1, 0, 0], [0, 0.5, 0, -0.5, 0]
        return scipy.interpolate.CubicHermiteSpline(range(-2, 3), values, slopes, extrapolate=False)
    knots = np.arange(ORDERS[method] + 2) - (ORDERS[method] + 1) / 2
    return scipy.interpolate.BSpline.basis_element(knots, extrapolate=False)


def _prefilter(method: str, count: int) -> np.ndarray:
    """The matrix from a stretch of pixels, with its rim, to `count` coefficients of the spline."""
    samples = _weights(method, np.fft.fftfreq(256, 1 / 256), 0)
    response = np.roll(np.fft.ifft(1 / np.fft.fft(samples)).real, PREFILTER_REACH)
    first_row = np.pad(response[: 2 * PREFILTER_REACH + 1], (0, count - 1))
    return scipy.linalg.toeplitz(np.pad(first_row[:1], (0, count - 1)), first_row)
