"""Which workloads a run times."""

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from rotadj import Rotation, get_num_threads
from rotadj.extend import DTYPES
from rotadj_harness._core.terminal import UsageError
from rotadj_harness._core.workers import free_memory
from rotadj_harness._results.rows import NDIMAGE, PROJECTION_OPS
from rotadj_harness._rotation.bench.pictures import load_image
from rotadj_harness._rotation.bench.workloads import Workload

Shape = tuple[int, ...]

SMALL, MEDIUM, LARGE, STACK = (256, 256), (1024, 1024), (2048, 2048), (100, 512, 512)
ANGLE = math.radians(35)
SWEPT_SHAPES = [(2**n, 2**n) for n in range(4, 13)]
SWEPT_ANGLES = list(map(math.radians, (35, 100, 200, 290)))
SHAPES, PHOTO = [SMALL, LARGE, STACK], (3, 1080, 1920)

SLOW_RIVALS = "numba-cpu-atomic", "torch", "scipy", "scikit-image", "kornia", "radon"
"""The contenders that a default run times only where they have a chance, or the case is small."""

USUAL_SHARE, SWEPT_SHARE = 1 / 4, 1 / 16
"""The share of `--budget` that a default run gives to a case, and to each angle of a swept case."""

COPIES_PER_CONTENDER, COPIES_FOR_REFERENCE = 3, 16


def plan(options: argparse.Namespace) -> list[Workload]:
    """The workloads that the command line's options ask for."""
    cores, sweeps = get_num_threads(), options.sweep
    counts = [2**n for n in range(cores.bit_length())] + [cores]
    shapes = options.shape + SWEPT_SHAPES * ("size" in sweeps)
    angles = options.angle + SWEPT_ANGLES * ("angle" in sweeps)
    threads = options.threads + counts * ("threads" in sweeps)
    names = [file.name.lower() for file in {file.resolve() for file in options.input}]
    if len(set(names)) < len(names):
        raise UsageError("two --input files have the same name, so their rows would look alike")
    choices = "op", "method", "dtype", "output_shape", "storage", "input", "mode"
    is_chosen = shapes or any(getattr(options, name) for name in choices)
    kinds = _chosen(options, shapes, cores) if is_chosen else _usual(cores, options.backends)
    workloads = {}
    for kind in kinds:
        # A projection is a fan, and SciPy's call has one angle.
        asked = options.layout if kind.mode != NDIMAGE else []
        layouts = ["fan"] if kind.projects else asked or ["shared"]
        for angle, n, layout in product(angles or [kind.angle], threads or [kind.threads], layouts):
            workload = replace(kind, angle=angle, threads=n, layout=layout)
            workloads[workload.setting.rounded()] = workload
    return list(workloads.values())


def _chosen(options: argparse.Namespace, shapes: list[Shape], cores: int) -> Iterator[Workload]:
    ops, methods = options.op or ["forward", "adjoint"], options.method or ["bilinear"]
    dtypes = [d for d in options.dtype or ("float32", "complex64") if d in (*DTYPES, "uint8")]
    modes, frames = options.mode or ["constant"], options.output_shape or [""]
    others = [op for op in ops if op not in ("forward", "adjoint")]
    if others and (options.output_shape or options.storage):
        option = "--output-shape" if options.output_shape else "--storage"
        raise UsageError(f"{option} times only forward and adjoint, not {others[0]}")
    if "fft" in methods and set(ops) & set(PROJECTION_OPS):
        raise UsageError("fft cannot project")
    if dtypes == ["uint8"] and "forward" not in ops:
        raise UsageError("uint8 is timed only with --op forward")
    if set(modes) != {"constant"} and ("forward" not in ops or "fft" in methods):
        raise UsageError("--mode is timed only with --op forward, and not with fft")
    if NDIMAGE in modes and ("bicubic" in methods or set(frames) - {"", "expand"}):
        raise UsageError("--mode ndimage has no bicubic, and no output shape but expand")
    for file in options.input or [None]:
        own = [load_image(file).shape[len(load_image(file)) == 1 :]] if file else SHAPES
        lists = ops, methods, dtypes, shapes or own, frames, options.storage or ["planes"], modes
        for op, method, dtype, shape, sides, storage, mode in product(*lists):
            if op == "forward" or (dtype != "uint8" and mode == "constant"):
                workload = Workload(op, method, dtype, shape, ANGLE, cores, file)
                yield replace(workload, output_shape=sides, storage=storage, mode=mode)


def _usual(cores: int, named: list[str]) -> Iterator[Workload]:
    """The cases of a run with no choices. A backend that is `named` takes part in all of them."""

    def case(op: str, method: str, dtype: str, shape: Shape, **others: Any) -> Workload:
        is_scipys = method == "spline3" or others.get("mode") == NDIMAGE
        needed = [*named, *["scipy"] * is_scipys, *["radon"] * (shape[1:] == SMALL)]
        if shape == SMALL and not is_scipys and method != "fft":
            # The atomic backend differs only in its adjoint.
            needed += SLOW_RIVALS[op == "forward" :]
        left_out = tuple(name for name in SLOW_RIVALS if name not in needed)
        usual: dict[str, Any] = {"threads": cores, "budget_share": USUAL_SHARE}
        return Workload(op, method, dtype, shape, ANGLE, left_out=left_out, **usual | others)

    def swept(method: str, dtype: str, shape: Shape, **others: Any) -> Iterator[Workload]:
        workload = case("forward", method, dtype, shape, budget_share=SWEPT_SHARE, **others)
        workload = replace(workload, left_out=(*workload.left_out, "grid_sample"))
        return (replace(workload, angle=angle) for angle in SWEPT_ANGLES)

    ops = "forward", "adjoint"
    for op, dtype, shape in product(ops, ("float32", "complex64"), SHAPES):
        if (dtype, shape) != ("complex64", STACK):
            yield case(op, "bilinear", dtype, shape)
    for op, method in product(ops, ("nearest", "bicubic")):
        yield case(op, method, "float32", MEDIUM)
    yield from (case(op, "fft", "float32", SMALL) for op in ops)
    yield from (case(op, "spline3", "float32", MEDIUM) for op in ops)
    yield case("gradient", "bilinear", "float32", MEDIUM)
    yield case("forward", "bilinear", "float32", (128, 128, 128), storage="interleaved")
    for shape, method in product([(28, 28), SMALL], ("bilinear", "spline3")):
        yield from swept(method, "float32", shape, threads=1, mode=NDIMAGE)
    expanded = {"output_shape": "expand", "mode": NDIMAGE, "storage": "interleaved"}
    yield from swept("spline3", "uint8", (3, 300, 512), **expanded)
    for mode in ("edge", "reflect"):
        yield from swept("bilinear", "float32", MEDIUM, threads=1, mode=mode)
    yield from swept("bilinear", "uint8", PHOTO, storage="interleaved")
    yield from swept("fft", "float32", (512, 512), threads=1)
    for op in PROJECTION_OPS:
        yield case(op, "bilinear", "float32", (60, *SMALL))
        yield case(op, "bilinear", "float32", (360, 512, 512), threads=1)


def require_room(workloads: list[Workload], contenders: int) -> None:
    """Raise `UsageError` if a workload is too large for the free memory, or for the library."""
    available = free_memory()
    for workload in workloads:
        copies = COPIES_PER_CONTENDER * contenders + COPIES_FOR_REFERENCE
        size = workload.case.size // (workload.stack[0] if workload.projects else 1)
        needed = size * np.dtype(workload.case.dtype).itemsize * copies
        if workload.method == "fft":
            needed += 400 * max(workload.shape[-2:]) ** 2  # The reference's dense transforms.
        if needed > available:
            sizes = f"about {needed >> 20:,} MiB of memory, and {available >> 20:,} MiB are free"
            raise UsageError(f"shape {workload.setting.shape} in {workload.dtype} needs {sizes}")
        try:
            frame: dict[str, Any] = {"axes": (-2, -1), "output_shape": workload.output_sides}
            Rotation(workload.stack, 0.0, method=workload.method, **frame)
        except ValueError as error:
            raise UsageError(f"shape {workload.setting.shape} is too large: {error}") from None
