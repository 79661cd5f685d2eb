"""The work that is handed from stage to stage, and at last to a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from rotadj._model.methods import MODES
from rotadj._model.operation import Operation
from rotadj._model.types import Array, DType, SameKind

# The columns of a table of poses. Its shift is the caller's plus the offset between the frames.
ANGLE, CENTER, SHIFT = 0, slice(1, 3), slice(3, 5)
POSE_SIZE = 5
RATES = slice(POSE_SIZE, 2 * POSE_SIZE)
"""The columns that a derivative's table adds: the rate of change of each of the first five."""
COLUMNS = range(1), range(1, 3), range(3, 5), range(POSE_SIZE, 2 * POSE_SIZE)
"""The columns of each part of a pose: the angle, the centre, the shift and the rates."""


@dataclass(slots=True)
class BarePose:
    """One pose without its table, which a GPU would have to allocate and fill."""

    numbers: tuple[float, ...]
    """The pose as a row of a table, less what `parts` holds."""
    parts: dict[int, Array]
    """The caller's own dense arrays on the device, by their places in `COLUMNS`."""

    def __len__(self) -> int:
        return 1


SHARING_PIXELS = 2**12
"""The smallest image for which sharing weights on the CPU repays a loop in Python."""

GROUPED_IMAGES = 16
"""The fewest images for a grouped kernel, whose last two groups may overlap and so waste work."""

FEWEST_VIEWS = 16
"""The fewest angles of one image that repay the CPU's sinogram kernels."""


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    operation: Operation
    method: str
    dtype: DType
    mode: str = "constant"
    """How the image goes on beyond its border.

    A backend that has no modes sees only "constant", and `CROPPED` for its prefilter.
    """
    projects: bool = False
    """Whether the output's rows are one row, by a stride of 0. A forward then sums into it."""
    channels: int = 1
    """How many channels follow each other in a pixel. A job's arrays show only the first."""

    @property
    def continues(self) -> bool:
        """Whether the image goes on with its own pixels."""
        return self.mode in MODES[1:]

    @property
    def group(self) -> int:
        """How many images with one pose share their weights on the CPU.

        That gains nothing for wider pixels, or for more taps.
        """
        is_narrow = self.dtype == "float32" and self.channels == 1
        if not is_narrow or self.method not in ("bilinear", "bicubic"):
            return 1
        groups = {Operation.FORWARD: 4, Operation.ADJOINT: 1 if self.continues else 2}
        return groups.get(self.operation, 1)

    @property
    def makes_sinograms(self) -> bool:
        """Whether the CPU has sinogram kernels for this, given `FEWEST_VIEWS` views of an image."""
        is_plain = (self.method, self.dtype) == ("bilinear", "float32")
        return self.projects and is_plain and not self.operation.is_derivative


class Job(NamedTuple):
    """One piece of work: the arrays to read and to write, and the poses between them.

    The source is read and the target is written, whichever way the operation goes.
    """

    source: Array
    target: Array
    """The array to write. If it has one image and the source more, it gets their results' sum."""
    poses: SameKind
    """A float64 table with a row for each image, or one that all share, or a `BarePose`."""
    fill: SameKind = 0
    """A number, a tuple for a pixel's channels, or an array for images if `fills_channels`."""
    add: bool = False
    """Whether the result is added to what the target holds."""

    @property
    def is_shared(self) -> bool:
        """Whether all images have one pose."""
        return len(self.poses) == 1

    @property
    def sums(self) -> bool:
        """Whether the results of several images are summed into one."""
        return len(self.target) < len(self.source)

    def summed(self, results: Array) -> Array:
        """The results of all images, as the target takes them."""
        return results.sum(0)[None] if self.sums else results

    def parts(self, count: int) -> "list[Job]":
        """Split the job into jobs of at most `count` images, which must be done in order."""
        if count >= len(self.source):
            return [self]
        cuts = (slice(start, start + count) for start in range(0, len(self.source), count))
        return [self.part(images) for images in cuts]

    def part(self, images: slice) -> "Job":
        """The same work on a slice of the batch."""
        target = self.target if self.sums else self.target[images]
        poses = self.poses if self.is_shared else self.poses[images]
        add = self.add or (self.sums and images.start > 0)
        fill = self.fill[images] if isinstance(self.fill, np.ndarray) else self.fill
        return Job(self.source[images], target, poses, fill, add)


job_of = partial(tuple.__new__, Job)
"""Makes a job of a tuple of all its fields, in half the time that the constructor takes."""

Step = Callable[[Job], None]
"""A function that does jobs of one variant."""


class Direct(partial[None]):
    """A step that takes only the addresses of a job's arrays, since the plan gave it their layout.

    A stage that would just view them in another way is then left out.
    """
