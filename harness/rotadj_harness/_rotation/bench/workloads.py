"""What is timed, and on which images."""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from rotadj import Rotation, get_num_threads
from rotadj.extend import DTYPES, Operation
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._core.workers import free_memory
from rotadj_harness._results.rows import PROJECTION_OPS, STORAGES, Setting
from rotadj_harness._rotation.bench.pictures import default_image, load_image
from rotadj_harness._rotation.cases import Case

SMALL, MEDIUM, LARGE, STACK = (256, 256), (1024, 1024), (2048, 2048), (100, 512, 512)
ANGLE = math.radians(35)
SWEPT_SHAPES = [(2**n, 2**n) for n in range(4, 13)]
SWEPT_ANGLES = list(map(math.radians, (35, 100, 200, 290)))
FURTHER = [
    *product(("forward", "adjoint"), ("nearest", "bicubic"), ("float32",), (MEDIUM,)),
    *product(("forward", "adjoint"), ("fft",), ("float32",), (SMALL,)),
    *product(("forward", "adjoint"), ("spline3",), ("float32",), (MEDIUM,)),
    ("gradient", "bilinear", "float32", MEDIUM),
    *product(PROJECTION_OPS, ("bilinear",), ("float32",), ((60, *SMALL),)),
]
"""Op, method, dtype and shape of the cases that a run with no choices adds."""

INTERLEAVED = [("uint8", (3, 1080, 1920)), ("float32", (128, 128, 128))]
"""It also adds these: a colour photograph, and a volume that turns about its last axis."""

LEFT_OUT = "complex64", STACK
"""It leaves this out, because the slow peers would spend a quarter of the run on it."""

COPIES_PER_CONTENDER, COPIES_FOR_REFERENCE = 3, 16


@dataclass(frozen=True)
class Workload:
    op: str
    method: str
    dtype: str
    shape: tuple[int, ...]
    angle: float
    threads: int
    file: Path | None = None
    layout: str = "shared"
    """With "per-image" and "fan", the angles go once round the circle from `angle`."""
    output_shape: str = ""
    """It is "expand", or sides such as "300x400", or empty for the input's."""
    storage: str = "planes"

    @property
    def projects(self) -> bool:
        return self.op in PROJECTION_OPS

    @property
    def is_special(self) -> bool:
        """Whether its arrays are other than dense planes of floats."""
        return self.storage != "planes" or self.dtype == "uint8"

    @property
    def stack(self) -> tuple[int, int, int]:
        return math.prod(self.shape[:-2]), self.shape[-2], self.shape[-1]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def angles(self) -> np.ndarray:
        count = 1 if self.layout == "shared" else self.stack[0]
        return self.angle + 2 * np.pi * np.arange(count) / count

    @cached_property
    def output_sides(self) -> tuple[int, int]:
        if self.output_shape == "expand":
            sides = Rotation(self.stack[1:], self.angles, output_shape="expand").output_shape[1:]
        else:
            sides = (
                tuple(map(int, self.output_shape.split("x"))) if self.output_shape else self.shape
            )
        return sides[-2], sides[-1]

    @property
    def operation(self) -> Operation:
        """The one that makes the images of the result."""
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
        notes = ", ".join(
            each for each in (self.layout, self.storage) if each not in ("shared", "planes")
        )
        label = f"{name} ({notes})" if notes else name
        shape = "x".join(map(str, self.shape))
        sides = "x".join(map(str, self.output_sides)) if self.output_shape else ""
        return Setting(
            self.op, self.method, self.dtype, shape, self.angle, self.threads, label, sides
        )

    def images(self) -> np.ndarray:
        """The picture, mirrored or cut to size, and shifted a little more in each image."""
        pictures = load_image(self.file) if self.file else default_image()[1]
        count, height, width = self.case.shape_for(self.operation)
        count = 1 if self.layout == "fan" and not self.op.endswith("adjoint") else count
        images = np.empty((count, height, width), self.case.dtype)
        for n, image in enumerate(images):
            picture = pictures[n % len(pictures)]
            top, left = (
                max(0, have - want) // 2
                for have, want in zip(picture.shape, image.shape, strict=True)
            )
            picture = picture[top : top + height, left : left + width]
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

    def __str__(self) -> str:
        return self.setting.describe()


def plan(options: argparse.Namespace) -> list[Workload]:
    cores, sweeps = get_num_threads(), options.sweep
    counts = [2**n for n in range(cores.bit_length())] + [cores]
    shapes = options.shape + SWEPT_SHAPES * ("size" in sweeps)
    angles = options.angle + SWEPT_ANGLES * ("angle" in sweeps) or [ANGLE]
    threads = options.threads + counts * ("threads" in sweeps) or [cores]
    ops, methods = options.op or ["forward", "adjoint"], options.method or ["bilinear"]
    dtypes = [
        each for each in options.dtype or ("float32", "complex64") if each in (*DTYPES, "uint8")
    ]
    chosen = (
        shapes
        or options.op
        or options.method
        or options.dtype
        or options.output_shape
        or options.storage
    )
    storages = options.storage or ["planes"]
    if others := [op for op in ops if op not in ("forward", "adjoint")]:
        for option, values in (
            ("--output-shape", options.output_shape),
            ("--storage", options.storage),
        ):
            if values:
                raise UsageError(f"{option} times only forward and adjoint, not {others[0]}")
    if "fft" in methods and set(ops) & set(PROJECTION_OPS):
        raise UsageError("fft cannot project")
    if dtypes == ["uint8"] and "forward" not in ops:
        raise UsageError("uint8 is timed only with --op forward")

    def workloads() -> Iterator[Workload]:
        for file in options.input or [None]:
            own = (
                [load_image(file).shape[len(load_image(file)) == 1 :]]
                if file
                else [SMALL, LARGE, STACK]
            )
            kinds: list[tuple[str, str, str, tuple[int, ...]]] = [
                *product(ops, methods, dtypes, shapes or own),
                *([] if chosen or file else FURTHER),
            ]
            kinds = [kind for kind in kinds if chosen or file or kind[2:] != LEFT_OUT]
            frames, layouts = options.output_shape or [""], options.layout or ["shared"]
            for kind, angle, count, layout, sides, storage in product(
                kinds, angles, threads, layouts, frames, storages
            ):
                op, method, dtype, shape = kind
                workload = Workload(op, method, dtype, shape, angle, count, file)
                if op in PROJECTION_OPS and dtype != "uint8":
                    yield replace(workload, layout="fan")
                elif op == "forward" or dtype != "uint8":
                    yield replace(workload, layout=layout, output_shape=sides, storage=storage)
            for (dtype, shape), angle, count in product(
                [] if chosen or file else INTERLEAVED, angles, threads
            ):
                yield Workload(
                    "forward", "bilinear", dtype, shape, angle, count, storage="interleaved"
                )

    names = [file.name.lower() for file in {file.resolve() for file in options.input}]
    if len(set(names)) < len(names):
        raise UsageError(
            "two --input files have the same name, so their rows could not be told apart"
        )
    return list({workload.setting.rounded(): workload for workload in workloads()}.values())


def require_room(workloads: list[Workload], contenders: int) -> None:
    available = free_memory()
    for workload in workloads:
        copies = COPIES_PER_CONTENDER * contenders + COPIES_FOR_REFERENCE
        size = workload.case.size // (workload.stack[0] if workload.projects else 1)
        needed = size * np.dtype(workload.case.dtype).itemsize * copies
        if workload.method == "fft":
            needed += 400 * max(workload.shape[-2:]) ** 2  # The reference's dense transforms.
        if needed > available:
            raise UsageError(
                f"shape {workload.setting.shape} in {workload.dtype} needs about"
                f" {needed // 2**20:,} MiB of memory, and {available // 2**20:,} MiB are free"
            )
        try:
            Rotation(
                workload.stack, 0.0, method=workload.method, output_shape=workload.output_sides
            )
        except ValueError as error:
            raise UsageError(f"shape {workload.setting.shape} is too large: {error}") from None
