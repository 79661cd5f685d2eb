"""What is timed, and on which arrays."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rotadj import Rotation
from rotadj.extend import Operation, SameKind, kind_of
from rotadj_harness._results.rows import PROJECTION_OPS, STORAGES, Setting
from rotadj_harness._rotation.bench.pictures import default_image, load_image
from rotadj_harness._rotation.cases import SPLINES, Case

ORDERS = {"nearest": 0, "bilinear": 1, "bicubic": 3} | {name: int(name[-1]) for name in SPLINES}
"""Each method, as SciPy and scikit-image name it."""


@dataclass(frozen=True)
class Workload:
    """One case of a benchmark of rotation or projection."""

    op: str
    method: str
    dtype: str
    shape: tuple[int, ...]
    angle: float
    threads: int
    file: Path | None = None
    layout: str = "shared"
    """How images and angles pair up: "shared", "per-image", or "fan" for one image at many angles.

    With the last two, the angles go once round the circle from `angle`, or half way in a
    projection.
    """
    output_shape: str = ""
    """The result's sides: "expand", or such as "300x400", or empty for the input's."""
    storage: str = "planes"
    mode: str = "constant"
    left_out: tuple[str, ...] = ()
    """The contenders that do not take part, although they could."""
    budget_share: float = 1.0

    @property
    def projects(self) -> bool:
        return self.op in PROJECTION_OPS

    @property
    def sums_images(self) -> bool:
        """Whether all images are summed into one, as in the adjoint of a fan."""
        return self.layout == "fan" and self.operation.is_adjoint

    @property
    def terms(self) -> int:
        """How many values of rotated images are summed into one value of the result."""
        if self.op == "project":
            return math.ceil(math.hypot(*self.shape[-2:]))
        return self.stack[0] if self.sums_images else 1

    @property
    def stack(self) -> tuple[int, int, int]:
        return math.prod(self.shape[:-2]), self.shape[-2], self.shape[-1]

    @property
    def source(self) -> tuple[int, int, int]:
        """The shape of the input."""
        count, height, width = self.case.shape_for(self.operation)
        is_one = self.layout == "fan" and not self.op.endswith("adjoint")
        return 1 if is_one else count, height, width

    @property
    def angles(self) -> np.ndarray:
        count = 1 if self.layout == "shared" else self.stack[0]
        return self.angle + (1 if self.projects else 2) * np.pi * np.arange(count) / count

    @cached_property
    def output_sides(self) -> tuple[int, int]:
        sides = self.shape
        if self.output_shape == "expand":
            sides = Rotation(self.stack[1:], self.angles, output_shape="expand").output_shape
        elif self.output_shape:
            sides = tuple(map(int, self.output_shape.split("x")))
        return sides[-2], sides[-1]

    @property
    def operation(self) -> Operation:
        """The operation that makes the images of the result: the forward or the adjoint."""
        return Operation.FORWARD if self.op in ("forward", "project") else Operation.ADJOINT

    @property
    def case(self) -> Case:
        middle = [(side - 1) / 2 for side in self.shape[-2:]]
        poses = tuple((angle, middle[0], middle[1]) for angle in self.angles.tolist())
        dtype = "float32" if self.dtype == "uint8" else self.dtype
        case = Case(self.stack, poses, method=self.method, dtype=dtype, rates=(1.0, 0.0, 0.0))
        if self.projects:  # A sinogram is a stack of images of one row.
            return case.but(output_sides=(1, self.shape[-1]))
        offset = tuple((np.subtract(self.output_sides, case.sides) / 2).tolist())
        framed = case.but(shifts=(offset,), output_sides=self.output_sides)
        return framed if self.output_shape else case

    @property
    def setting(self) -> Setting:
        name = self.file.name if self.file else default_image()[0]
        notes = [each for each in (self.layout, self.storage) if each not in ("shared", "planes")]
        label = f"{name} ({', '.join(notes)})" if notes else name
        shape, sides = ("x".join(map(str, each)) for each in (self.shape, self.output_sides))
        setting = Setting(self.op, self.method, self.dtype, shape, self.angle, self.threads, label)
        return setting._replace(output_shape=sides if self.output_shape else "", mode=self.mode)

    def images(self) -> np.ndarray:
        """The input: the picture, mirrored or cut to size, and shifted further in each image."""
        pictures = load_image(self.file) if self.file else default_image()[1]
        images = np.empty(self.source, self.case.dtype)
        _, height, width = images.shape
        top, left = np.subtract(pictures.shape[1:], (height, width)).clip(0) // 2
        for n, image in enumerate(images):
            picture = pictures[n % len(pictures), top : top + height, left : left + width]
            missing = (0, height - picture.shape[0]), (0, width - picture.shape[1])
            picture = np.roll(np.pad(picture, missing, "symmetric"), 7 * (n // len(pictures)), 1)
            image.real = picture.real
            if np.iscomplexobj(image):
                image.imag = picture.imag if np.iscomplexobj(picture) else -picture[::-1]
        if self.dtype == "uint8":
            return (255 * abs(images) / (abs(images).max() or 1)).round().astype(np.uint8)
        return images

    def stored(self, images: np.ndarray) -> np.ndarray:
        """A copy of `(B, H, W)` that lies in memory as `storage` says."""
        order = STORAGES[self.storage]
        return np.array(images.transpose(order), order="C").transpose(np.argsort(order))

    @property
    def _held_order(self) -> tuple[int, ...]:
        """The axes of `(B, H, W)`, in the order that a user of this storage would have."""
        return STORAGES["planes" if self.storage == "fortran" else self.storage]

    @property
    def axes(self) -> tuple[int, int]:
        """The row axis and the column axis of what `as_held` gives."""
        return self._held_order.index(1), self._held_order.index(2)

    def as_held(self, images: SameKind) -> SameKind:
        """A view of `(B, H, W)` with its axes in the user's order."""
        return kind_of(images).xp.moveaxis(images, self._held_order, (0, 1, 2))

    def result_like(self, x: SameKind) -> SameKind:
        """A poisoned array for the result, in C order as the library would make it."""
        kind, shape = kind_of(x), self.case.shape_for(self.operation.transposed)
        shape = (1, *shape[1:]) if self.op == "project_adjoint" else shape
        poison, order = 77 if self.dtype == "uint8" else math.nan, self._held_order
        out = kind.full([shape[axis] for axis in order], poison, self.dtype, kind.device(x))
        return kind.xp.moveaxis(out, (0, 1, 2), order)
