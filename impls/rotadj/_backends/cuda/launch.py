"""The launch code that the GPU kernels share.

A job is one launch, with no upload and no scratch memory. Each block works out the map from the
pose itself, so the host never reads an angle, and a captured graph reads the current one.
"""

import copy
import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from rotadj._arrays.kinds import KINDS, TORCH, Kind, device_type, kind_of
from rotadj._arrays.specs import Spec
from rotadj._backends.built_in import UNORDERED, BuiltIn
from rotadj._backends.cuda.filtering import along_rows
from rotadj._backends.splines import Filter, filter_by_lines
from rotadj._model.job import COLUMNS, POSE_SIZE, BarePose, Job, Step, Variant
from rotadj._model.methods import METHODS, MODES, QUARTER_TURN_ROUNDING, SINGLE_ROUNDING, TAPPED
from rotadj._model.operation import Operation
from rotadj._model.prefilters import prefilter_of
from rotadj._model.types import DTYPES, Array, Device, DType, Shape

Triple = tuple[int, int, int]

TILE, PATCH = 32, 48
"""The side of a tile of the target, and of a patch that holds all that it reads at any angle."""

BLOCK = 8, 8, 4
"""The block of a kernel with a thread for each pixel: four 8 x 8 squares side by side.

A warp's 8 x 4 pixels read few cache lines at any angle.
"""

RAY_PARTS, VIEWS_AT_ONCE = 8, 64
"""The warps of a block that projects, and the maps that one which back-projects holds."""

FEWEST_BLOCKS = 2048
"""The blocks that keep a card busy."""

MOST_SHAPES = 16
"""The most shapes whose launches a plan keeps."""
LINEAR_BLOCK = 64
LONGEST_GRID_Y = 65535


class Tuning(NamedTuple):
    """The choices that only a timing can settle. No result depends on them."""

    single_warps: int = 4
    """The warps in a tile's block, for one image. With fewer, a thread makes more pixels."""
    forward_warps: int = 4
    """The warps in a tile's block, for the forward of a group of images."""
    adjoint_warps: int = 16
    """The warps in a tile's block, for the adjoint of a group of images."""
    group: int = 16
    """The images for which a thread reuses its weights, if they share a pose."""
    patches: int = 2
    """The patches in a block of `cupy`. With two, it loads one image while it sums another."""
    forward_group: int = 8
    """The `group` of a tiled forward, whose weights cost little."""

    @classmethod
    def chosen(cls) -> "Tuning":
        text = os.environ.get("ROTADJ_GPU_TUNING")
        if text and not re.fullmatch(r"((4|8|16),){3}[1-9]\d{0,3}(,[12](,[1-9]\d?)?)?", text):
            raise ValueError(f"ROTADJ_GPU_TUNING must be like 4,4,16,16,2,8, not {text!r}")
        return cls(*map(int, text.split(","))) if text else cls()


class Images(NamedTuple):
    """How a stack of images lies in memory. Steps are in bytes, so any view is used in place."""

    step: int
    row_step: int
    column_step: int
    height: int
    width: int
    mode: int = 0
    """How a source goes on beyond its border, as a place in `MODES`."""


class Poses(NamedTuple):
    """Where a kernel finds its poses.

    Each number of a pose is a constant, plus what its part holds in memory, if it has a part.
    """

    constants: tuple[float, ...]
    rounding: float
    """The relative error within which an angle counts as a quarter turn."""
    addresses: tuple[int, ...]
    """The addresses of the angle, the centre, the shift and the rates, or 0."""
    step: int
    """The bytes from one image's pose to the next one's."""
    singles: int
    """A bit for each part that is float32."""
    in_memory: int
    """Whether any part is in memory, as 1 or 0."""


class Call(NamedTuple):
    """All that a kernel is told, apart from the addresses of its two arrays."""

    source: Images
    target: Images
    images: int
    group: int
    """The images that one block works on, or the views that are summed into one image."""
    tiles_across: int
    fill_real: float
    fill_imaginary: float
    poses: Poses


class Kernel(NamedTuple):
    """One compiled form of a GPU kernel."""

    name: str
    """Which kernel it is: "tiled", "gather", "scatter", "rays" or "add_at"."""
    dtype: DType
    method: str = ""
    operation: Operation = Operation.FORWARD
    warps: int = 0
    reuses: bool = False
    """Whether a tiled kernel keeps its weights for a group of images."""
    patches: int = 1
    continues: bool = False
    """Whether the kernel applies its source's mode."""

    @property
    def real(self) -> str:
        return np.finfo(self.dtype).dtype.name

    @property
    def lanes(self) -> int:
        """The real numbers in a pixel."""
        return 2 if self.dtype.startswith("complex") else 1


Launcher = Callable[..., None]
"""A function that queues a kernel on the current stream, given grid, block and arguments."""


class Cuda(BuiltIn):
    """A GPU backend, but for its kernels: a subclass writes `launcher`."""

    devices = ("cuda",)
    accepts = ("broadcasts", "strides", "fill", "shift")
    takes_bare_poses = projects = True
    most_tiles = 1
    """How many tiles a block of "gather" or "scatter" can make from one map, a grid apart."""
    continues_forwards = False
    """Whether the kernels that are no adjoints can apply a mode."""

    def __init__(self) -> None:
        self._tuning = Tuning.chosen()

    def launcher(self, kernel: Kernel) -> Launcher:
        raise NotImplementedError

    def suited_to(self, kind: Kind, device: Device, variant: Variant) -> "Cuda":
        """A twin that applies the mode if it can, and then works on a caller's own tensors.

        Handing a tensor over to CuPy takes several times as long as a launch.
        """
        twin, is_forward = copy.copy(self), not (variant.operation.is_adjoint or variant.projects)
        twin.has_modes = self.continues_forwards and variant.continues and is_forward
        is_direct = variant.method in TAPPED and (variant.mode == "constant" or twin.has_modes)
        if is_direct and kind is TORCH and device_type(device) == "cuda":
            twin.arrays = kind.name
        return twin

    def takes(self, variant: Variant, array: Spec) -> bool:
        return array.dtype == variant.dtype

    def prefilter(self, variant: Variant) -> Filter:
        if self.arrays != "cupy":
            return super().prefilter(variant)
        return partial(filter_by_lines, along_rows, prefilter_of(variant.method, variant.dtype))

    def kernel_for(self, variant: Variant, is_grouped: bool) -> Kernel:
        """The kernel that does a variant.

        An atomic adjoint has the weights of `gather`, so its forward is not tiled either.
        """
        operation, method, dtype = variant.operation, variant.method, variant.dtype
        if variant.projects:
            return Kernel("rays", dtype, method, operation)
        is_usual = method == "bilinear" and dtype in ("float32", "complex64")
        if is_usual and not (operation.is_derivative or self.scatters):
            tuning = self._tuning
            warps = tuning.adjoint_warps if operation.is_adjoint else tuning.forward_warps
            form = (warps, True, tuning.patches) if is_grouped else (tuning.single_warps, False, 1)
            return Kernel("tiled", dtype, method, operation, *form, variant.continues)
        name = "scatter" if self.scatters and operation.is_adjoint else "gather"
        return Kernel(name, dtype, method, operation, continues=variant.continues)

    def kernels(self) -> Iterator[Kernel]:
        """Every kernel that this backend can launch."""
        settings = product(Operation, METHODS, DTYPES, ["constant"], (False, True))
        for variant in starmap(Variant, settings):
            if not (variant.operation.is_derivative and METHODS[variant.method].rounds):
                yield from {self.kernel_for(variant, each): None for each in (False, True)}
        yield from (Kernel("add_at", dtype) for dtype in DTYPES if self.scatters)

    def interpolator(self, variant: Variant) -> Step:
        if variant.projects:
            kernel = self.kernel_for(variant, False)
            return partial(_launch_rays, kernel, self.launcher(kernel))
        kind = KINDS[self.arrays]
        shaped = lru_cache(MOST_SHAPES)(partial(self._shaped, variant))

        def step(job: Job) -> None:
            source, target, poses, fill, _ = job
            is_bare, strides = type(poses) is BarePose, kind.strides
            layouts = source.shape, strides(source), target.shape, strides(target)
            launch, sizes, clears = shaped(layouts, is_bare or job.is_shared)
            if clears:
                target[...] = 0
            table = poses if is_bare else kind_of(poses).dense(poses, "float64")
            call = *sizes, 1.0 * fill.real, 1.0 * fill.imag, described(table)
            launch(source, target, tuple.__new__(Call, call))

        return step

    def _shaped(
        self, variant: Variant, layouts: tuple[Shape, ...], is_shared: bool
    ) -> tuple[Launcher, tuple[object, ...], bool]:
        """The launch with its grid and block, a `Call`'s first fields, and whether it scatters."""
        source, source_strides, target, target_strides = layouts
        count, tuning = target[0], self._tuning
        is_light = self.kernel_for(variant, True).warps and not variant.operation.is_adjoint
        # The groups are made even, so that no block is left with a few images.
        group = tuning.forward_group if is_light else tuning.group
        groups = _ceil(count, group) if is_shared else count
        kernel = self.kernel_for(variant, groups < count)
        _, height, width = source if kernel.name == "scatter" else target
        if kernel.warps:
            block, rows, columns = (TILE * kernel.warps, 1, 1), TILE, TILE
        else:
            squares = min(BLOCK[2], _ceil(width, BLOCK[0]))
            block = min(BLOCK[0], width), min(BLOCK[1], height), squares
            rows, columns = block[1], block[0] * block[2]
        grid, across = grid_of(height, width, rows, columns, groups), _ceil(width, columns)
        if groups == count and not kernel.warps:
            tiles = min(max(grid[0] * groups // FEWEST_BLOCKS, 1), self.most_tiles)
            grid = _ceil(grid[0], tiles), *grid[1:]
        read = Images(*source_strides, *source[1:])._replace(mode=MODES.index(variant.mode))
        sizes = read, Images(*target_strides, *target[1:]), count, _ceil(count, groups), across
        return partial(self.launcher(kernel), grid, block), sizes, kernel.name == "scatter"


class Atomic(Cuda):
    """A GPU backend whose adjoint scatters with atomic adds."""

    promises = UNORDERED
    scatters = True

    def scatter_add(self, out: Array, index: Array, values: Array) -> None:
        """Do `out[index[k]] += values[k]` with atomic adds.

        Indices are not read back to check them: the kernel passes over those out of range.
        """
        kind = kind_of(out)
        if index.shape != values.shape or not kind.is_dense(out):
            raise ValueError("index must hold one position for each value, and out must be dense")
        kernel = Kernel("add_at", kind.dtype(out))
        index, values = kind.dense(index, "int64"), kind.dense(values, kernel.dtype)
        if count := len(index):
            grid, block = (_ceil(count, LINEAR_BLOCK), 1, 1), (min(count, LINEAR_BLOCK), 1, 1)
            self.launcher(kernel)(grid, block, out, index, values, len(out), count)


def _launch_rays(kernel: Kernel, launch: Launcher, job: Job) -> None:
    """Launch a projection or its transpose. A group is the views that are summed into one image."""
    kind, (count, height, width) = kind_of(job.target), job.target.shape
    target = kind.xp.empty_like(job.target) if job.add else job.target
    grid = grid_of(height if kernel.operation.is_adjoint else 1, width, RAY_PARTS, TILE, count)
    table = kind.dense(job.poses, "float64")
    poses = described(table)._replace(step=0) if job.is_shared else described(table)
    read, written = (Images(*kind.strides(each), *each.shape[1:]) for each in (job.source, target))
    call = Call(read, written, count, len(job.source) // count, _ceil(width, TILE), 0.0, 0.0, poses)
    launch(grid, (TILE, RAY_PARTS, 1), job.source, target, call)
    if job.add:
        kind.store(job.target, target, add=True)


def grid_of(height: int, width: int, rows: int, columns: int, groups: int) -> Triple:
    """The grid with a block for each tile of `rows` x `columns` in each group of images."""
    layers = _ceil(groups, LONGEST_GRID_Y)
    return _ceil(height, rows) * _ceil(width, columns), _ceil(groups, layers), layers


def described(poses: BarePose | Array) -> Poses:
    """Describe a bare pose, a dense table, or NumPy's table of one pose to a kernel."""
    if type(poses) is np.ndarray:
        poses = BarePose((*poses[0].tolist(), *[0.0] * POSE_SIZE)[: 2 * POSE_SIZE], {})
    if not isinstance(poses, BarePose):
        start, width = kind_of(poses).address(poses), poses.shape[1]
        addresses = tuple((start + 8 * each[0]) * (each[0] < width) for each in COLUMNS)
        zeros = (0.0,) * 2 * POSE_SIZE
        return Poses(zeros, QUARTER_TURN_ROUNDING, addresses, 8 * width, singles=0, in_memory=1)
    if not poses.parts:  # A record's own constructor would take a twentieth of the host's time.
        return tuple.__new__(Poses, (poses.numbers, QUARTER_TURN_ROUNDING, (0, 0, 0, 0), 0, 0, 0))
    parts = [poses.parts.get(n) for n in range(len(COLUMNS))]
    addresses = tuple(0 if part is None else kind_of(part).address(part) for part in parts)
    singles = sum((part.itemsize == 4) << n for n, part in poses.parts.items())
    rounding = SINGLE_ROUNDING if singles & 1 else QUARTER_TURN_ROUNDING
    return Poses(poses.numbers, rounding, addresses, step=0, singles=singles, in_memory=1)


def _ceil(size: int, step: int) -> int:
    return -(-size // step)
