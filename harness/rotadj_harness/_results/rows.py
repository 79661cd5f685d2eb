"""The rows of the result tables. A field without a default is a column that a file must have."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from rotadj_harness._core.terminal import counted, listed

Row = TypeVar("Row")
Key = TypeVar("Key", bound=Hashable)

FORMAT_VERSION = 2
ROTATION_OPS = ("forward", "adjoint", "gradient")
PROJECTION_OPS = ("project", "project_adjoint")
BENCH_OPS = ROTATION_OPS + PROJECTION_OPS
STORAGES = {"planes": (0, 1, 2), "interleaved": (1, 2, 0), "rows": (1, 0, 2), "fortran": (2, 1, 0)}
"""For each storage order, the axes of `(B, H, W)` from the slowest in memory to the fastest."""
NDIMAGE = "ndimage"
"""The mode of a call of `rotadj.ndimage.rotate` in SciPy's default one, which has a hard border."""
BENCH_MODES = ("constant", "edge", "reflect", "symmetric", "wrap", NDIMAGE)

TIMED = ("pass", "inexact")
FAILURES = ("fail", "crash", "timeout")
STATUSES = (*TIMED, *FAILURES, "skip")

EMULATED = "emulated"
"""The `device` of rows from the virtual GPU. They hold no times."""

UNEVEN = 2.0
"""A row is uneven if its mean is over so many medians, which a busy machine does not explain."""

COPY, BARE_FFTS = "copy", "bare-ffts"
EAGER, COMPILED = "reference (eager)", "reference (torch.compile)"
"""The peers of a kernel that is no rotation."""

LIBRARIES = "opencv", "scipy", "grid_sample", "kornia", "scikit-image", "cupyx", "astra", "radon"
YARDSTICKS = (COPY, BARE_FFTS, EAGER, COMPILED, *LIBRARIES)
"""The contenders that are not our code, so a change in their time is a change in the machine."""


@dataclass(frozen=True)
class CheckRow:
    """The outcome of one law for one backend, method and dtype."""

    FILE: ClassVar[str] = "check.csv"

    backend: str
    device: str
    law: str
    method: str
    dtype: str
    status: str
    error: float | None
    bound: float | None
    examples: int | None
    seed: int | None
    detail: str
    discarded: int | None = None

    @property
    def key(self) -> tuple[str, str, tuple[str, ...]]:
        return self.backend.lower(), self.device, (self.law, self.method, self.dtype)


class Setting(NamedTuple):
    """What the contenders in a group of rows were all asked to do."""

    op: str
    method: str
    dtype: str
    shape: str
    angle: float
    threads: int
    input: str
    output_shape: str = ""
    mode: str = "constant"
    sizes: str = ""

    @property
    def headline(self) -> str:
        """The op, the method, the dtype and the shape, as the short name of a rotation's case."""
        return f"{self.op} {self.method} {self.dtype} {self.shape}"

    @property
    def title(self) -> str:
        """The headline, or for a kernel that is no rotation its name, op, dtype and sizes."""
        own = f"{self.input} {self.op} {self.dtype}", self.sizes  # Its `input` is its name.
        return self.headline if self.method else listed(*own)

    @property
    def elements(self) -> int:
        return math.prod(map(int, self.shape.split("x")))

    def __str__(self) -> str:
        threads = counted(self.threads, "thread")
        if not self.method:
            return listed(self.title, threads)
        frame = f" into {self.output_shape}" if self.output_shape else ""
        mode = "" if self.mode == "constant" else self.mode
        angle = f"{math.degrees(self.angle):.5g} deg"
        return listed(self.title + frame, angle, threads, self.input, mode)

    def rounded(self) -> "Setting":
        """A form for matching that survives a spreadsheet's rounding and changes of case."""
        angle = float(f"{self.angle:.6g}")
        return self._replace(angle=angle, input=self.input.lower(), sizes=self.sizes.lower())


@dataclass(frozen=True)
class BenchRow:
    """The verdict and the times of one contender in one case."""

    FILE: ClassVar[str] = "bench.csv"

    machine: str
    backend: str
    device: str
    op: str
    method: str
    dtype: str
    shape: str
    angle: float
    threads: int
    input: str
    status: str
    error: float | None
    median_s: float | None
    ci_low_s: float | None
    ci_high_s: float | None
    detail: str
    samples: int | None = None
    wall_s: float | None = None
    first_call_s: float | None = None
    pixels_per_s: float | None = None
    copy_share: float | None = None
    speedup: float | None = None
    peak_extra_bytes: int | None = None
    # Version 1 has none of these, and their defaults are what its rows mean.
    output_shape: str = ""
    mode: str = "constant"
    sizes: str = ""
    mean_s: float | None = None
    worst_s: float | None = None
    host_s: float | None = None
    kernel_s: float | None = None

    @property
    def is_timed(self) -> bool:
        return self.status in TIMED and self.device != EMULATED

    @property
    def is_uneven(self) -> bool:
        """Whether the median hides calls that stall."""
        return bool(self.median_s and self.mean_s and self.mean_s > UNEVEN * self.median_s)

    @property
    def setting(self) -> Setting:
        return Setting(*(getattr(self, name) for name in Setting._fields))

    @property
    def key(self) -> tuple[str, str, Setting]:
        return self.backend.lower(), self.device, self.setting.rounded()

    @property
    def is_yardstick(self) -> bool:
        return self.backend.lower() in YARDSTICKS


@dataclass(frozen=True)
class ProfileRow:
    """What one call executes on the virtual GPU."""

    FILE: ClassVar[str] = "profile.csv"

    backend: str
    device: str
    op: str
    method: str
    dtype: str
    shape: str
    angle: float
    input: str
    sizes: str
    status: str
    detail: str
    launches: int | None = None
    instructions: int | None = None
    global_lines: int | None = None
    global_sectors: int | None = None
    shared_passes: int | None = None
    registers: int | None = None
    spilled_bytes: int | None = None
    least_bytes: int | None = None
    l2_bytes: int | None = None
    tensor_flops: int | None = None
    occupancy: float | None = None
    occupancy_limit: str = ""
    configuration: str = ""
    findings: str = ""


@dataclass(frozen=True)
class QualityRow:
    """How much of a picture survives a full turn with one backend and method."""

    FILE: ClassVar[str] = "quality.csv"

    backend: str
    method: str
    input: str
    psnr_db: float


TableRow = TypeVar("TableRow", bound=CheckRow | BenchRow | ProfileRow | QualityRow)
"""The type of the rows of one CSV table."""


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def label(row: CheckRow | BenchRow) -> str:
    return row.backend if row.device == "cpu" else f"{row.backend} ({row.device})"
