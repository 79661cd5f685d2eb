"""One input to a law, small enough to print and complete enough to repeat."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rotadj.extend import METHOD_NAMES, Operation
from rotadj_harness._core.laws import signed_noise

Pose = tuple[float, float, float]
"""An angle, and a centre's row and column."""

SPLINES = tuple(method for method in METHOD_NAMES if method.startswith("spline"))
TAPPED = tuple(method for method in METHOD_NAMES if method not in ("fft", *SPLINES))
"""The methods in which an output reads a few inputs, which are its taps."""

PI = math.pi
QUARTER_TURNS = (0.0, PI / 2, PI, -PI / 2, 3 * PI / 2, 2 * PI, -PI, 5 * PI / 2, -7 * PI / 2)
ANGLES = [0.6, -0.6, 2.2, -2.6, 4.0, 5.5, -4.4]  # Every quadrant, from both sides.
ANGLES += [*QUARTER_TURNS[:6], 1e-12, -1e-7, 2e-5, -4e-4, 0.008]
ANGLES += [PI / 2 + 1e-7, PI / 2 - 6e-4, PI + 5e-3, math.nextafter(PI, 4), -PI / 2 - 3e-5]
ANGLES += [PI / 4, -3 * PI / 4, PI / 6, PI / 3, math.atan2(3, 4)]  # Rich in exact ties.
ANGLES += [7.1, -20.3, 400.6, 200 * PI]

PERIODIC_STEPS = 1009, 101, 1  # Prime steps make a wrong index find another value.
BLOB_WIDTH = 4.5  # Even the product of two blobs is sampled to double precision.


@dataclass(frozen=True)
class Case:
    """One test case for a rotation: its images, poses, method and dtype."""

    shape: tuple[int, int, int]
    """The shape of the rotation's input."""
    poses: tuple[Pose, ...]
    """The poses, which the images take in turn."""
    data: str = "noise"
    """The kind of image: "noise", "impulses", "smooth", "blob" or "periodic"."""
    seed: int = 0
    method: str = "bilinear"
    dtype: str = "float64"
    rates: tuple[float, ...] | None = None
    """The direction of the derivative, the same for every pose, or None for random ones."""
    shifts: tuple[tuple[float, float], ...] = ()
    """The shifts, which the poses take in turn.

    They are as a backend gets them, with the offset between the two frames included.
    """
    output_sides: tuple[int, int] | None = None
    precision: str | float | None = None
    """The backend's declared precision, if it rounds more coarsely than the dtype."""
    epsilon: float | None = None
    """The precision that positions are held to, if it is not the dtype's."""

    @property
    def sides(self) -> tuple[int, int]:
        return self.shape[1], self.shape[2]

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.shape[0], *(self.output_sides or self.sides)

    @property
    def size(self) -> int:
        return max(math.prod(self.shape), math.prod(self.output_shape))

    @property
    def is_complex(self) -> bool:
        return self.dtype.startswith("complex")

    @property
    def is_shifted(self) -> bool:
        return bool(self.shifts or self.output_sides)

    @property
    def all_shifts(self) -> np.ndarray:
        """The shift of each pose, of shape `(poses, 2)`."""
        return np.resize(np.array(self.shifts or (0, 0), float), (len(self.poses), 2))

    def shape_for(self, operation: Operation) -> tuple[int, int, int]:
        """The shape that an operation reads."""
        return self.output_shape if operation.is_adjoint else self.shape

    def per_image(self, rows: Sequence[Sequence[float]] | np.ndarray) -> np.ndarray:
        """Repeat a table with a row for each pose into one with a row for each image."""
        return np.asarray(rows, float)[np.arange(self.shape[0]) % len(self.poses)]

    def random(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream])

    def direction(self) -> np.ndarray:
        """The direction of the derivative: for each pose, the rates of angle, centre and any shift.

        Some random directions have only one rate that is not zero.
        """
        size, count = 5 if self.is_shifted else 3, len(self.poses)
        if self.rates:
            return np.tile((*self.rates, 0, 0)[:size], (count, 1))
        random = self.random(99)
        rates = random.uniform(0.5, 1.5, (count, size)) * random.choice([-1, 1], size)
        axes = np.vstack([np.ones((size, size)), np.eye(size)])
        return rates * axes[random.integers(2 * size, size=count)]

    def images(self, stream: int = 0, operation: Operation = Operation.FORWARD) -> np.ndarray:
        """Random images for an operation to read. The same `stream` gives the same ones."""
        random, shape = self.random(stream), self.shape_for(operation)
        if self.data == "periodic":  # All rows are views of one line, so they take little memory.
            steps, length = np.array(PERIODIC_STEPS), int(np.dot(PERIODIC_STEPS, shape))
            line = self.but(shape=(1, 1, length), data="noise").images(stream)
            return as_strided(line, shape, steps * line.itemsize, writeable=False)
        make = MAKERS[self.data]
        values = make(random, shape)
        return (values + 1j * make(random, shape) if self.is_complex else values).astype(self.dtype)

    def resized(self, shape: tuple[int, int, int]) -> "Case":
        """This case with another shape.

        The centres move by whole pixels, since ties and kinks depend on their fractions.
        """
        down, across = ((old - new) // 2 for old, new in zip(self.sides, shape[1:], strict=True))
        moved = tuple((angle, row - down, column - across) for angle, row, column in self.poses)
        return self.but(shape=shape, poses=moved[: shape[0]])

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    def keywords(self) -> dict[str, object]:
        own = {k: v for k, v in asdict(self).items() if k not in ("rates", "precision", "epsilon")}
        for name in ("poses", "shifts"):
            own[name] = tuple(tuple(map(float, row)) for row in own[name])
        return own

    def simpler(self) -> Iterator["Case"]:
        if self.data == "blob":  # A blob would not fit a smaller image.
            return
        count, height, width = self.shape
        if self.is_shifted:
            yield from (self.but(shifts=(), output_sides=None), self.but(output_sides=None))
        for n, pose in enumerate(self.poses[:9] if len(self.poses) > 1 else ()):
            shifts = tuple(map(tuple, self.all_shifts[n : n + bool(self.shifts)].tolist()))
            yield self.but(shape=(1, height, width), poses=(pose,), shifts=shifts)
        for fewer in filter(None, (count // 2, count - 1)):
            yield self.but(shape=(fewer, height, width), poses=self.poses[:fewer])
        for sides in _smaller(height, width):
            yield self.resized((count, *sides))
        for sides in _smaller(*self.output_sides) if self.output_sides else ():
            yield self.but(output_sides=sides)

    def __str__(self) -> str:
        (angle, *center), shape = self.poses[0], "x".join(map(str, self.shape))
        text = f"{shape} {self.data}, angle {angle!r} about {tuple(center)}"
        text += f", shifted by {self.shifts[0]}" if self.shifts else ""
        text += f" and {len(self.poses) - 1} more" if len(self.poses) > 1 else ""
        return text + (", into {}x{}".format(*self.output_sides) if self.output_sides else "")


def middle(height: int, width: int) -> tuple[float, float]:
    return (height - 1) / 2, (width - 1) / 2


def centers(height: int, width: int) -> list[tuple[float, float]]:
    """Centres to try for an image: on and between pixels, at its corners, and outside it.

    Their count shares no factor with that of `ANGLES`, so cycling through both mixes them.
    """
    h, w, own = float(height), float(width), middle(height, width)
    found = [own, (0.37 * h, 0.58 * w - 0.3), (h // 2, w // 2), (h // 2 - 0.5, w // 3), own]
    found += [(-1.7, 0.4 * w), (h // 3 + 0.5, w // 2 + 0.5), (0.0, 0.0), (0.8 * h, w + 1.25)]
    return [*found, (h - 1, w - 1), (0.45 * h + 0.1, 0.5 * w)]


def _smaller(height: int, width: int) -> Iterator[tuple[int, int]]:
    halves, less = ((height + 1) // 2, (width + 1) // 2), (max(height - 1, 1), max(width - 1, 1))
    for rows, columns in (halves, less):
        yield from ((rows, width), (height, columns))


def _impulses(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    lit = random.random(shape) < 0.05
    lit[:, 0, 0] = lit[:, -1, -1] = True
    return lit * signed_noise(random, shape)


def _smooth(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Positive images that vary slowly, so errors of position vanish and errors of gain add up."""
    count, height, width = shape
    phases = random.uniform(0, 6, (2, count, 1, 1))
    down, across = np.linspace(0, 2, height)[:, None], np.linspace(0, 3, width)
    return 1 + 0.25 * np.sin(down + phases[0]) + 0.25 * np.sin(across + phases[1])


def _blob(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """A well-sampled Gaussian near the middle, on which all Fourier rotations agree."""
    count, height, width = shape
    row, column, gain = random.uniform(-4, 4, (3, count, 1, 1))
    down = np.arange(height)[:, None] - height / 2 - row
    across = np.arange(width) - width / 2 - column
    return (1 + gain / 8) * np.exp(-(down**2 + across**2) / (2 * BLOB_WIDTH**2))


MAKERS = {"noise": signed_noise, "impulses": _impulses, "smooth": _smooth, "blob": _blob}
