"""Each contender in its best honest form, as a closure whose set-up is outside the timing."""

import math
import operator
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import rotadj
from rotadj import Backend
from rotadj.extend import METHOD_NAMES, implements, kind_of
from rotadj_harness._results.rows import COPY, PROJECTION_OPS, ROTATION_OPS, STORAGES
from rotadj_harness._rotation.bench.workloads import Workload
from rotadj_harness._rotation.cases import SPLINES, TAPPED

Array: TypeAlias = Any
"""An array of whichever library a contender works in."""

ORDERS = {"nearest": 0, "bilinear": 1, "bicubic": 3} | {name: int(name[-1]) for name in SPLINES}
MOST_COLOURS = 4


class Result(NamedTuple):
    images: Array
    """`(B, H, W, lanes)`, a view of what the contender made."""
    by_angle: Array = None


class Runner(NamedTuple):
    call: Callable[[], Array]
    read: Callable[[Array], Result]
    """From what `call` returned, outside the timing."""


Prepare = Callable[[Array, Workload], Runner]


class Peer(NamedTuple):
    prepare: Prepare
    package: str
    arrays: str
    devices: tuple[str, ...]
    ops: tuple[str, ...]
    methods: tuple[str, ...]
    frames: str
    """The output shapes that it can make: "same", "expand" or "any"."""
    takes_photos: bool
    """Whether it takes uint8, and a few interleaved channels."""

    def takes(self, workload: Workload) -> bool:
        if workload.op not in self.ops or workload.method not in self.methods:
            return False
        is_complex, is_shared = workload.dtype.startswith("complex"), workload.layout == "shared"
        if workload.output_shape:
            expands = workload.output_shape == "expand" and is_shared
            if not (self.frames == "any" or (self.frames == "expand" and expands)):
                return False
        if workload.is_special and self.prepare is not _copy:
            has_colours = workload.storage == "interleaved" and workload.stack[0] <= MOST_COLOURS
            is_a_photo = workload.storage == "planes" or (has_colours and is_shared)
            return self.takes_photos and is_a_photo and not is_complex
        return not (workload.projects and is_complex)


PEERS: dict[str, Peer] = {}


def peer(
    name: str,
    package: str,
    arrays: str = "numpy",
    devices: tuple[str, ...] = ("cpu",),
    ops: tuple[str, ...] = ("forward",),
    methods: tuple[str, ...] = TAPPED,
    frames: str = "same",
    takes_photos: bool = False,
) -> Callable[[Prepare], Prepare]:
    def add(prepare: Prepare) -> Prepare:
        PEERS[name] = Peer(prepare, package, arrays, devices, ops, methods, frames, takes_photos)
        return prepare

    return add


def lanes(images: Array) -> Array:
    kind = kind_of(images)
    if not kind.dtype(images).startswith("complex"):
        return images[..., None]
    if kind.name == "torch":
        return kind.xp.view_as_real(images)
    return images[..., None].view(images.real.dtype)


def why_unfit(backend: Backend, workload: Workload) -> str | None:
    if workload.method not in backend.methods or workload.case.dtype not in backend.dtypes:
        return f"the backend has no {workload.method} in {workload.case.dtype}"
    if workload.operation.is_adjoint and not implements(backend, "adjoint"):
        return "the backend has no adjoint"
    if workload.output_shape and "shift" not in backend.accepts:
        return 'the backend does not accept "shift", which an output shape needs'
    if (
        workload.op == "gradient"
        and workload.method != "nearest"
        and not implements(backend, "tangent")
    ):
        return "the backend has no tangent"
    return None


def through_rotadj(name: str, x: Array, workload: Workload) -> Runner:
    """The public call, with `out=`."""
    options: dict[str, Any] = {"method": workload.method, "backend": name}
    kind, shared = kind_of(x), workload.layout == "shared"
    angle = workload.angle if shared else kind.adopt(workload.angles, kind.device(x))
    if workload.op == "gradient":
        return _gradient(x, workload, lambda image, turn: rotadj.rotate(image, turn, **options))
    out = _like(x, workload)
    out = out[:1] if workload.operation.is_adjoint and workload.layout == "fan" else out
    if workload.op == "project":
        return _filling(out, partial(rotadj.project, x[0], angle, out=out[:, 0], **options))
    if workload.op == "project_adjoint":
        options |= {"input_shape": workload.shape[-2:], "out": out[0]}
        return _filling(out, partial(rotadj.project_adjoint, x[:, 0], angle, **options))
    function = rotadj.rotate if workload.op == "forward" else rotadj.rotate_adjoint
    source, target = (_as_held(each, workload) for each in (x, out))
    if workload.storage in ("interleaved", "rows"):
        options["axes"] = tuple(map(STORAGES[workload.storage].index, (1, 2)))
    if workload.dtype == "uint8":
        options["dtype"] = "uint8"
    if workload.op == "adjoint" and out.shape != x.shape:
        options["input_shape"] = tuple(target.shape)
    elif workload.output_shape and workload.op == "forward":
        options["output_shape"] = workload.output_sides
    return _filling(out, lambda: function(source, angle, out=target, **options))


def _as_held(images: Array, workload: Workload) -> Array:
    """`(B, H, W)` with its axes as a user would have them."""
    if workload.storage in ("planes", "fortran"):
        return images
    return kind_of(images).xp.moveaxis(images, STORAGES[workload.storage], (0, 1, 2))


@peer(
    COPY,
    "numpy",
    devices=("cpu", "cuda"),
    ops=ROTATION_OPS,
    methods=METHOD_NAMES,
)
def _copy(x: Array, workload: Workload) -> Runner:
    """The physical limit: read each pixel and write it, on as many threads as the others have."""
    out, xp = _like(x, workload), kind_of(x).xp
    if workload.storage == "fortran":
        out = xp.empty_like(x) if x.shape == out.shape else out
    pair = lanes(out), xp.broadcast_to(lanes(x), lanes(out).shape)
    if xp is not np:
        return _filling(out, lambda: operator.setitem(pair[0], ..., pair[1]))
    threads = max(1, min(workload.threads, out.nbytes // 2**21))
    axis = STORAGES[workload.storage][0] if len(out) >= threads else 1
    pieces = list(zip(*(np.array_split(array, threads, axis) for array in pair), strict=True))
    pool = ThreadPoolExecutor(threads)

    def runner(copy: Callable[[Array, Array], Array]) -> Runner:
        def call() -> None:
            others = [pool.submit(copy, *piece) for piece in pieces[1:]]
            copy(*pieces[0])
            for other in others:
                other.result()

        return _filling(out, call)

    # The C library's copy is several times slower than a loop at some alignments on some CPUs.
    ways = np.copyto, lambda target, values: np.multiply(values, 1, out=target)
    return min(map(runner, ways), key=lambda each: _trial(each, x))


@peer("opencv", "cv2", frames="any", takes_photos=True)
def _opencv(x: np.ndarray, workload: Workload) -> Runner:
    import cv2

    cv2.setNumThreads(workload.threads)
    mode = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
    flags, out = mode[workload.method] | cv2.WARP_INVERSE_MAP, _like(x, workload)
    size = workload.output_sides[::-1]
    middle, own = ((np.array(sides) - 1) / 2 for sides in (workload.shape[:-3:-1], size))

    def matrix(degrees: float) -> np.ndarray:
        turn = cv2.getRotationMatrix2D(own, -degrees, 1)
        return turn + np.outer(middle - own, (0, 0, 1))

    jobs = [(lanes(a), matrix(degrees), lanes(b)) for a, degrees, b in _each(x, out, workload)]
    if workload.storage == "interleaved":
        jobs = [(_as_held(x, workload), jobs[0][1], _as_held(out, workload))]
    return _filling(
        out, lambda: [cv2.warpAffine(a, m, size, dst=b, flags=flags) for a, m, b in jobs]
    )


@peer("scipy", "scipy", methods=(*TAPPED, *SPLINES), frames="expand", takes_photos=True)
def _scipy(x: np.ndarray, workload: Workload) -> Runner:
    from scipy import ndimage

    return _like_ndimage(ndimage, x, workload)


@peer("cupyx", "cupy", "cupy", ("cuda",), methods=(*TAPPED, *SPLINES), takes_photos=True)
def _cupyx(x: Array, workload: Workload) -> Runner:
    from cupyx.scipy import ndimage

    return _like_ndimage(ndimage, x, workload)


def _like_ndimage(ndimage: ModuleType, x: Array, workload: Workload) -> Runner:
    out = _like(x, workload)
    # A spline gets SciPy's default mode, which is also its fastest.
    mode = "constant" if workload.method in SPLINES else "grid-constant"
    options = {
        "reshape": bool(workload.output_shape),
        "order": ORDERS[workload.method],
        "mode": mode,
    }
    whole = [(x, math.degrees(workload.angle), out)]
    jobs = whole if workload.layout == "shared" else _each(x, out, workload)
    return _filling(
        out, lambda: [ndimage.rotate(a, d, (-2, -1), output=b, **options) for a, d, b in jobs]
    )


@peer("scikit-image", "skimage")
def _scikit_image(x: np.ndarray, workload: Workload) -> Runner:
    from skimage.transform import rotate

    out, order = _like(x, workload), ORDERS[workload.method]
    planes = [
        (a, degrees, b)
        for image, degrees, target in _each(x, out, workload)
        for a, b in zip(*(np.moveaxis(lanes(v), -1, 0) for v in (image, target)), strict=True)
    ]

    def read(results: list[np.ndarray]) -> Result:
        for (*_, target), result in zip(planes, results, strict=True):
            target[...] = result
        return Result(lanes(out))

    return Runner(
        lambda: [rotate(a, degrees, order=order, clip=False) for a, degrees, _ in planes], read
    )


@peer("grid_sample", "torch", "torch", ("cpu", "cuda"), ROTATION_OPS)
def _grid_sample(x: Array, workload: Workload) -> Runner:
    """Images that share a grid may go as channels, so each such split is tried for speed."""
    import torch

    count, height, width = workload.stack
    mode = {"bilinear": 0, "nearest": 1, "bicubic": 2}[workload.method]
    sums = workload.op == "adjoint" and workload.layout == "fan"

    def grid_of(angle: Array, groups: int) -> Array:
        cos, sin, zero = angle.cos(), angle.sin(), 0 * angle
        rows = [cos, -sin * height / width, zero, sin * width / height, cos, zero]
        matrices = torch.stack(rows, -1).reshape(-1, 2, 3).to(lanes(x))
        grid = torch.affine_grid_generator(matrices, (len(matrices), 1, height, width), False)
        return grid.expand(groups, -1, -1, -1)

    def runner(groups: int) -> Runner:
        def planes(images: Array) -> Array:
            return (
                lanes(images)
                .expand(count, -1, -1, -1)
                .movedim(-1, 1)
                .reshape(groups, -1, height, width)
            )

        def back(result: Array) -> Array:
            return result.reshape(1 if sums else count, -1, height, width).movedim(1, -1)

        def sample(images: Array, angle: Array) -> Array:
            return back(torch.grid_sampler(planes(images), grid_of(angle, groups), mode, 0, False))

        if workload.op == "gradient":
            return _gradient(x, workload, sample, lanes)
        source, grid = planes(x), grid_of(torch.tensor(workload.angles), groups)

        def transpose() -> Array:
            only_image = [True, False]
            result = torch.ops.aten.grid_sampler_2d_backward(
                source, source, grid, mode, 0, False, only_image
            )[0]
            return result.sum(0) if sums else result

        forward = workload.op == "forward"
        call = (lambda: torch.grid_sampler(source, grid, mode, 0, False)) if forward else transpose
        return Runner(call, lambda result: Result(back(result)))

    fewest = 1 if x.is_cuda else min(workload.threads, count)
    shares = workload.layout == "shared" and not x.is_complex() and count % fewest == 0
    runners = [runner(groups) for groups in {count, fewest if shares else count}]
    return min(runners, key=lambda each: _trial(each, x)) if len(runners) > 1 else runners[0]


@peer("kornia", "kornia", "torch", ("cpu", "cuda"))
def _kornia(x: Array, workload: Workload) -> Runner:
    import torch
    from kornia.geometry.transform import rotate

    planes = lanes(x).expand(workload.stack[0], -1, -1, -1).movedim(-1, 1)
    degrees = torch.tensor(np.degrees(workload.angles)).to(planes)
    return Runner(
        lambda: rotate(planes, degrees, mode=workload.method), lambda r: Result(r.movedim(1, -1))
    )


@peer("astra", "astra", ops=PROJECTION_OPS, methods=("bilinear",))
def _astra(x: np.ndarray, workload: Workload) -> Runner:
    """Its CPU projector "linear", which works in float32."""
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

    return _filling(out, call)


@peer("radon", "skimage", ops=("project",), methods=("bilinear",))
def _radon(x: np.ndarray, workload: Workload) -> Runner:
    """It pads the image to its diagonal, so its middle detectors are ours."""
    from skimage.transform import radon

    def read(sinogram: np.ndarray) -> Result:
        start = len(sinogram) // 2 - x.shape[2] // 2
        return Result(sinogram[start : start + x.shape[2]].T[:, None, :, None])

    return Runner(partial(radon, x[0], -np.degrees(workload.angles), circle=False), read)


def _gradient(
    x: Array,
    workload: Workload,
    rotate: Callable[..., Array],
    cotangent: Callable[..., Array] = lambda x: x,
) -> Runner:
    """Forward, then backward by image and angle, with the image itself as the cotangent."""
    import torch

    leaves = (
        x.detach().requires_grad_(),
        torch.tensor(workload.angles, device=x.device, requires_grad=True),
    )
    seed = cotangent(x.expand(workload.stack))
    return Runner(
        lambda: torch.autograd.grad(rotate(*leaves), leaves, seed, materialize_grads=True),
        lambda gradients: Result(lanes(gradients[0]), gradients[1]),
    )


def _trial(runner: Runner, x: Array) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        runner.call()
        kind_of(x).wait(str(x.device))
        return time.perf_counter() - start

    return min(seconds(), seconds())


def _like(x: Array, workload: Workload) -> Array:
    """An array for the result, which the library would make in C order."""
    kind, shape = kind_of(x), workload.case.shape_for(workload.operation.transposed)
    order = STORAGES["planes" if workload.storage == "fortran" else workload.storage]
    if workload.op == "project_adjoint":
        shape = 1, *shape[1:]
    poison = 77 if workload.dtype == "uint8" else math.nan
    out = kind.full([shape[axis] for axis in order], poison, workload.dtype, kind.device(x))
    return kind.xp.moveaxis(out, (0, 1, 2), order)


def _each(x: Array, out: Array, workload: Workload) -> list[tuple[Array, float, Array]]:
    degrees = np.degrees(workload.angles).tolist()
    return [(x[n % len(x)], degrees[n % len(degrees)], target) for n, target in enumerate(out)]


def _filling(out: Array, call: Callable[[], Array]) -> Runner:
    result = Result(lanes(out))
    return Runner(call, lambda _: result)
