"""The copy and the outside libraries that rotadj is timed beside, each in its best honest form."""

import itertools
import math
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rotadj.extend import METHOD_NAMES, SameKind, kind_of
from rotadj_harness._results.rows import BARE_FFTS, COPY, NDIMAGE, ROTATION_OPS, STORAGES
from rotadj_harness._rotation.bench.runners import Result, Runner, lanes
from rotadj_harness._rotation.bench.workloads import ORDERS, Workload
from rotadj_harness._rotation.cases import SPLINES, TAPPED

SCIPY_MODES = {"edge": "nearest", "reflect": "mirror", "symmetric": "reflect", "wrap": "grid-wrap"}
OPENCV_BORDERS = {"constant": "CONSTANT", "edge": "REPLICATE", "reflect": "REFLECT_101"}
OPENCV_BORDERS |= {"symmetric": "REFLECT", "wrap": "WRAP"}
MOST_COLOURS = 4

Prepare = Callable[[SameKind, Workload], Runner]


class Peer(NamedTuple):
    """An outside library's rotation, with the workloads that it can do."""

    prepare: Prepare
    package: str
    arrays: str = "numpy"
    devices: tuple[str, ...] = ("cpu",)
    ops: tuple[str, ...] = ("forward",)
    methods: tuple[str, ...] = TAPPED
    frames: str = "same"
    """The output shapes that the peer can make: "same", "expand" or "any"."""
    takes_photos: bool = False
    """Whether the peer takes uint8, and a few interleaved channels."""
    modes: tuple[str, ...] = ("constant",)

    def takes(self, workload: Workload) -> bool:
        is_complex, is_shared = workload.dtype.startswith("complex"), workload.layout == "shared"
        expands = self.frames == "expand" and workload.output_shape == "expand" and is_shared
        has_frame = not workload.output_shape or self.frames == "any" or expands
        has_method = workload.method in self.methods and workload.mode in self.modes
        if not (workload.op in self.ops and has_method and has_frame):
            return False
        is_special = workload.storage != "planes" or workload.dtype == "uint8"
        if is_special and self.prepare is not copy_of:
            has_colours = workload.storage == "interleaved" and workload.stack[0] <= MOST_COLOURS
            is_a_photo = workload.storage == "planes" or (has_colours and is_shared)
            return self.takes_photos and is_a_photo and not is_complex
        return not (workload.projects and is_complex)


PEERS: dict[str, Peer] = {}


def peer(name: str, package: str, **abilities: Any) -> Callable[[Prepare], Prepare]:
    """Add a peer to `PEERS`. The decorated function sets up its call for one workload."""

    def add(prepare: Prepare) -> Prepare:
        PEERS[name] = Peer(prepare, package, **abilities)
        return prepare

    return add


@peer(COPY, "numpy", devices=("cpu", "cuda"), ops=ROTATION_OPS, methods=METHOD_NAMES)
def copy_of(x: SameKind, workload: Workload) -> Runner:
    """A plain copy of the images, on as many threads as the others have: the limit on speed."""
    out, xp = workload.result_like(x), kind_of(x).xp
    out = xp.empty_like(x) if workload.storage == "fortran" and x.shape == out.shape else out
    if kind_of(x).name == "torch":
        return Runner.filling(out, partial(out.copy_, x))
    if xp is not np:
        # In this order the driver's own copy does the work. An elementwise kernel would be slower.
        order = np.argsort(out.strides)[::-1].tolist()
        return Runner.filling(out, partial(xp.copyto, out.transpose(order), x.transpose(order)))
    pair = lanes(out), np.broadcast_to(lanes(x), lanes(out).shape)
    threads = max(1, min(workload.threads, out.nbytes // 2**21))
    axis = STORAGES[workload.storage][0] if len(out) >= threads else 1
    pieces = list(zip(*(np.array_split(array, threads, axis) for array in pair), strict=True))
    pool = ThreadPoolExecutor(threads)

    def call(copy: Callable[[np.ndarray, np.ndarray], object]) -> None:
        others = [pool.submit(copy, *piece) for piece in pieces[1:]]
        copy(*pieces[0])
        for other in others:
            other.result()

    # The C library's copy is several times slower than a loop at some alignments on some CPUs.
    ways = np.copyto, lambda target, values: np.multiply(values, 1, out=target)
    return _fastest([Runner.filling(out, partial(call, way)) for way in ways], x)


@peer("opencv", "cv2", frames="any", takes_photos=True, modes=tuple(OPENCV_BORDERS))
def _opencv(x: np.ndarray, workload: Workload) -> Runner:
    import cv2

    cv2.setNumThreads(workload.threads)
    mode = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
    flags, out = mode[workload.method] | cv2.WARP_INVERSE_MAP, workload.result_like(x)
    size = workload.output_sides[::-1]
    border = getattr(cv2, f"BORDER_{OPENCV_BORDERS[workload.mode]}")
    middle, own = ((np.array(sides) - 1) / 2 for sides in (workload.shape[:-3:-1], size))

    def matrix(degrees: float) -> np.ndarray:
        turn = cv2.getRotationMatrix2D(own, -degrees, 1)
        return turn + np.outer(middle - own, (0, 0, 1))

    jobs = [(lanes(a), matrix(degrees), lanes(b)) for a, degrees, b in _each(x, out, workload)]
    if workload.storage == "interleaved":
        jobs = [(workload.as_held(x), jobs[0][1], workload.as_held(out))]
    warp = cv2.warpAffine
    return Runner.filling(out, lambda: [warp(a, m, size, b, flags, border) for a, m, b in jobs])


_ndimage_peer = partial(peer, methods=(*TAPPED, *SPLINES), takes_photos=True)


@_ndimage_peer("scipy", "scipy", frames="expand", modes=("constant", *SCIPY_MODES, NDIMAGE))
def _scipy(x: np.ndarray, workload: Workload) -> Runner:
    from scipy import ndimage

    if workload.mode == NDIMAGE:
        return Runner.like_ndimage(ndimage.rotate, x, workload)
    return _through_ndimage(ndimage, x, workload)


@_ndimage_peer("cupyx", "cupy", arrays="cupy", devices=("cuda",), modes=("constant", *SCIPY_MODES))
def _cupyx(x: SameKind, workload: Workload) -> Runner:
    from cupyx.scipy import ndimage

    return _through_ndimage(ndimage, x, workload)


def _through_ndimage(ndimage: ModuleType, x: SameKind, workload: Workload) -> Runner:
    out = workload.result_like(x)
    # A spline gets SciPy's default mode, which is also its fastest.
    usual = "constant" if workload.method in SPLINES else "grid-constant"
    mode, reshape = SCIPY_MODES.get(workload.mode, usual), bool(workload.output_shape)
    rotate = partial(ndimage.rotate, reshape=reshape, order=ORDERS[workload.method], mode=mode)
    whole = [(x, math.degrees(workload.angle), out)]
    jobs = whole if workload.layout == "shared" else _each(x, out, workload)
    return Runner.filling(out, lambda: [rotate(a, d, (-2, -1), output=b) for a, d, b in jobs])


@peer("scikit-image", "skimage")
def _scikit_image(x: np.ndarray, workload: Workload) -> Runner:
    from skimage.transform import rotate

    out, order, planes = workload.result_like(x), ORDERS[workload.method], list[tuple]()
    for image, degrees, target in _each(x, out, workload):
        sources, targets = (np.moveaxis(lanes(each), -1, 0) for each in (image, target))
        planes += zip(sources, itertools.repeat(degrees), targets)

    def read(results: list[np.ndarray]) -> Result:
        for (*_, target), result in zip(planes, results, strict=True):
            target[...] = result
        return Result(lanes(out))

    return Runner(lambda: [rotate(a, d, order=order, clip=False) for a, d, _ in planes], read)


_torch_peer = partial(peer, arrays="torch", devices=("cpu", "cuda"))


@_torch_peer("grid_sample", "torch", ops=ROTATION_OPS, modes=("constant", "edge"))
def _grid_sample(x: SameKind, workload: Workload) -> Runner:
    """torch's `grid_sample`. Images that share a grid may go as channels, if that proves faster."""
    import torch

    count, height, width = workload.stack
    mode = {"bilinear": 0, "nearest": 1, "bicubic": 2}[workload.method]
    how = mode, int(workload.mode == "edge"), False
    sums = workload.op == "adjoint" and workload.layout == "fan"

    def grid_of(angle: SameKind, groups: int) -> SameKind:
        cos, sin, zero = angle.cos(), angle.sin(), 0 * angle
        rows = [cos, -sin * height / width, zero, sin * width / height, cos, zero]
        matrices = torch.stack(rows, -1).reshape(-1, 2, 3).to(lanes(x))
        grid = torch.affine_grid_generator(matrices, (len(matrices), 1, height, width), False)
        return grid.expand(groups, -1, -1, -1)

    def runner(groups: int) -> Runner:
        def planes(images: SameKind) -> SameKind:
            return _channels_first(images, count).reshape(groups, -1, height, width)

        def back(result: SameKind) -> SameKind:
            return result.reshape(1 if sums else count, -1, height, width).movedim(1, -1)

        def sample(images: SameKind, angle: SameKind) -> SameKind:
            return back(torch.grid_sampler(planes(images), grid_of(angle, groups), *how))

        if workload.op == "gradient":
            return Runner.differentiating(sample, x, workload, lanes)
        source, grid = planes(x), grid_of(torch.tensor(workload.angles), groups)

        def transpose() -> SameKind:
            backward, only_image = torch.ops.aten.grid_sampler_2d_backward, [True, False]
            result = backward(source, source, grid, *how, only_image)[0]
            return result.sum(0) if sums else result

        forward = workload.op == "forward"
        call = (lambda: torch.grid_sampler(source, grid, *how)) if forward else transpose
        return Runner(call, lambda result: Result(back(result)))

    fewest = 1 if x.is_cuda else min(workload.threads, count)
    shares = workload.layout == "shared" and not x.is_complex() and count % fewest == 0
    return _fastest([runner(groups) for groups in {count, fewest if shares else count}], x)


@_torch_peer("kornia", "kornia")
def _kornia(x: SameKind, workload: Workload) -> Runner:
    import torch
    from kornia.geometry.transform import rotate

    planes = _channels_first(x, workload.stack[0])
    degrees = torch.tensor(np.degrees(workload.angles)).to(planes)
    call = partial(rotate, planes, degrees, mode=workload.method)
    return Runner(call, lambda result: Result(result.movedim(1, -1)))


@peer(BARE_FFTS, "scipy", ops=("forward", "adjoint"), methods=("fft",))
def _bare_ffts(x: np.ndarray, workload: Workload) -> Runner:
    """Only the six FFTs of a rotation by three shears, at their lengths and on dense lines."""
    from scipy import fft

    count, height, width = workload.stack
    side, wide = max(height, width), width + 2 * (math.ceil(math.tan(math.pi / 8) * height / 2) + 8)
    rows = width if abs(math.tan(workload.angle)) > 1 else height
    stacks, random = [], np.random.default_rng(0)
    for lines, needed in (rows, side + wide), (wide, side + height), (height, wide + width):
        length = next(n for n in itertools.count((needed + 16) | 1, 2) if fft.next_fast_len(n) == n)
        stacks.append(random.random((lanes(x).shape[-1] * lines, length), x.real.dtype))

    def call() -> None:
        with fft.set_workers(workload.threads):
            for lines in stacks * count:
                fft.irfft(fft.rfft(lines), lines.shape[1])

    return Runner.filling(x, call)


@peer("astra", "astra", ops=("project", "project_adjoint"), methods=("bilinear",))
def _astra(x: np.ndarray, workload: Workload) -> Runner:
    """ASTRA's CPU projector "linear", which works in float32."""
    import astra

    (count, height, width), is_forward = workload.stack, workload.op == "project"
    volume = astra.create_vol_geom(height, width)
    views = astra.create_proj_geom("parallel", 1.0, width, -workload.angles)
    image, sinogram = np.zeros((height, width), "float32"), np.zeros((count, width), "float32")
    settings = astra.astra_dict("FP" if is_forward else "BP")
    settings["ProjectorId"] = astra.create_projector("linear", views, volume)
    settings["ProjectionDataId"] = astra.data2d.link("-sino", views, sinogram)
    role = "VolumeDataId" if is_forward else "ReconstructionDataId"
    settings[role] = astra.data2d.link("-vol", volume, image)
    algorithm, arrays = astra.algorithm.create(settings), (image[None], sinogram[:, None])
    source, out = arrays if is_forward else arrays[::-1]

    def call() -> None:
        source[...] = x
        astra.algorithm.run(algorithm)

    return Runner.filling(out, call)


@peer("radon", "skimage", ops=("project",), methods=("bilinear",))
def _radon(x: np.ndarray, workload: Workload) -> Runner:
    """scikit-image's `radon`. It pads the image to its diagonal, so ours are its middle rays."""
    from skimage.transform import radon

    def read(sinogram: np.ndarray) -> Result:
        # It turns about the pixel `side // 2`, half a pixel off the middle of an even side.
        (down, across), width = (1 - np.mod(x.shape[1:], 2)) / 2, x.shape[2]
        drifts = np.sin(workload.angles) * down + np.cos(workload.angles) * across
        own = np.arange(len(sinogram)) - len(sinogram) // 2
        rays = np.arange(width) - (width - 1) / 2
        views = [np.interp(rays - d, own, view) for d, view in zip(drifts, sinogram.T, strict=True)]
        return Result(np.array(views, sinogram.dtype)[:, None, :, None])

    return Runner(partial(radon, x[0], -np.degrees(workload.angles), circle=False), read)


def _each(x: SameKind, out: SameKind, workload: Workload) -> list[tuple[SameKind, float, SameKind]]:
    """For each image of the result, its source, its angle in degrees, and its part of `out`."""
    degrees = np.degrees(workload.angles).tolist()
    return [(x[n % len(x)], degrees[n % len(degrees)], target) for n, target in enumerate(out)]


def _channels_first(images: SameKind, count: int) -> SameKind:
    return lanes(images).expand(count, -1, -1, -1).movedim(-1, 1)


def _fastest(ways: Sequence[Runner], x: SameKind) -> Runner:
    """The fastest of the ways to run a peer, by the better of two calls of each."""

    def seconds(runner: Runner) -> float:
        wait = partial(kind_of(x).wait, str(x.device))
        return min(timeit.repeat(lambda: (runner.call(), wait()), number=1, repeat=2))

    return min(ways, key=seconds) if ways[1:] else ways[0]
