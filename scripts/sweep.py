"""Time rotadj beside its fastest peer on many calls, at sizes and an angle that a seed picks.

Both sides have one thread. A time is the least CPU time of several bursts, taken in turns. `speed`
is the peer's time over ours. It ends with each front end's geometric mean and worst case.
"""

import argparse
import importlib.util
import math
import os
import re
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

os.environ |= {"JAX_PLATFORMS": "cpu", "NPROC": "1"}  # XLA sizes its pool of threads by that.

import dask.array as da
import jax
import numpy as np
import torch
from jax.scipy.ndimage import map_coordinates
from skimage.transform import iradon

import rotadj
from rotadj.extend import SameKind
from rotadj_harness._results.rows import NDIMAGE, STORAGES
from rotadj_harness._results.text import table
from rotadj_harness._rotation.bench.peers import PEERS
from rotadj_harness._rotation.bench.runners import through_rotadj
from rotadj_harness._rotation.bench.workloads import Workload

Calls = dict[str, Callable[[], object]]
"""Our call, under `OURS`, and those of the peers."""
Case = tuple[str, str, Callable[[], Calls]]
"""A front end, a title, and the function that sets the calls up."""

OURS, RIVALS = "rotadj", ("opencv", "scipy", "grid_sample", "astra")
ROUNDS, BURST_SECONDS = 5, 0.004


def images(shape: tuple[int, ...], dtype: str = "float32") -> np.ndarray:
    return (200 * np.random.default_rng(0).random(shape)).astype(dtype)


def of_the_harness(workload: Workload) -> Calls:
    """A workload of `rotadj bench`, with each of its rivals that can do it."""
    order, shape = STORAGES[workload.storage], workload.case.shape_for(workload.operation)
    shape = (1, *shape[1:]) if workload.op == "project" else shape
    x = images(tuple(shape[n] for n in order), workload.dtype).transpose(np.argsort(order))
    ours = torch.from_numpy(x) if workload.op == "gradient" else x
    calls = {OURS: through_rotadj("numba-cpu", ours, workload).call}
    for name in RIVALS:
        if (peer := PEERS[name]).takes(workload) and importlib.util.find_spec(peer.package):
            own = torch.from_numpy(x) if peer.arrays == "torch" else x
            calls[name] = peer.prepare(own, workload).call
    return calls


def on_tensors(workload: Workload) -> Calls:
    """A forward or a backward call on a tensor, beside `grid_sample` with its grid at hand."""
    x = torch.from_numpy(images(workload.stack)).requires_grad_(workload.op == "adjoint")
    turn = partial(rotadj.rotate, x, workload.angle)
    grid = torch.affine_grid_generator(
        torch.tensor(
            [[[c := math.cos(workload.angle), -(s := math.sin(workload.angle)), 0], [s, c, 0]]]
        ),
        (1, *workload.stack),
        False,
    )
    calls: Calls = {
        OURS: turn,
        "grid_sample": lambda: torch.grid_sampler(x[None], grid, 0, 0, False)[0],
    }
    if not x.requires_grad:
        return calls
    return {name: partial(lambda f: torch.autograd.grad(f(), x, x), f) for name, f in calls.items()}


def under_jit(shape: tuple[int, ...], by: int | None, angle: float) -> Calls:
    """The rotation, or a gradient by argument `by`, beside JAX's own interpolation."""
    down, across = (
        np.indices(shape[-2:]) - (middle := (np.array(shape[-2:]) - 1) / 2)[:, None, None]
    )

    def theirs(x: jax.Array, a: jax.Array) -> jax.Array:
        cos, sin = jax.numpy.cos(a), jax.numpy.sin(a)
        places = middle[0] + cos * down + sin * across, middle[1] - sin * down + cos * across
        return map_coordinates(x, places, 1)

    def compiled(turn: Callable[..., jax.Array]) -> Callable[[], object]:
        whole = jax.vmap(turn)
        run = jax.jit(whole if by is None else jax.grad(lambda *v: (whole(*v) ** 2).sum(), by))
        return lambda: run(*given).block_until_ready()

    given = jax.device_put((images(shape), np.full(shape[0], angle, "float32")))
    return {OURS: compiled(rotadj.rotate), "jax.scipy": compiled(theirs)}


def lazily(shape: tuple[int, ...], chunks: tuple[int, ...], angle: float) -> Calls:
    """A graph and its computation. OpenCV gets whole images, so it must hold them in memory."""
    x = da.from_array(images(shape), chunks, name=False)

    def turned(block: np.ndarray) -> SameKind:
        runner = PEERS["opencv"].prepare(
            block, Workload("forward", "bilinear", "float32", block.shape, angle, 1)
        )
        return runner.read(runner.call()).images[..., 0]

    graphs = {
        OURS: lambda: rotadj.rotate(x, angle),
        "opencv": lambda: x.rechunk({1: -1, 2: -1}).map_blocks(turned, meta=x._meta),
    }
    return {
        n: partial(lambda f: f().compute(scheduler="synchronous"), f) for n, f in graphs.items()
    }


def reconstructed(dtype: str) -> Calls:
    """`fbp` of 512 x 512 from 360 views, beside scikit-image."""
    y, angles = images((360, 512), dtype), np.arange(360) * np.pi / 360
    return {
        OURS: partial(rotadj.fbp, y, angles, input_shape=(512, 512)),
        "iradon": partial(iradon, y.T, np.degrees(angles)),
    }


def cases(seed: int) -> Iterator[Case]:
    random = np.random.default_rng(seed)
    angle = float(random.uniform(0.2, 1.4) + random.integers(4) * math.pi / 2)

    def near(*sides: int) -> tuple[int, ...]:
        return tuple(round(side * random.uniform(0.8, 1.2)) for side in sides)

    def case(
        group: str,
        shape: tuple[int, ...],
        make: Callable[[Workload], Calls] = of_the_harness,
        **given: Any,
    ) -> Case:
        options: dict[str, Any] = {
            "op": "forward",
            "method": "bilinear",
            "dtype": "float32",
            "angle": angle,
        } | given
        title = " ".join(["x".join(map(str, shape)), *map(str, given.values())])
        return group, title, partial(make, Workload(shape=shape, threads=1, **options))

    tiny, small, medium, large = near(20, 20), near(110, 110), near(400, 400), near(1300, 1300)
    stacks = [near(3000, 8, 8), near(1500, 20, 20), near(40, 90, 90)]
    planes = [tiny, near(55, 55), small, medium, large, near(2500, 2500), near(40, 2500)]
    for group, op in ("rotate", "forward"), ("adjoint", "adjoint"):
        yield from (case(group, shape, op=op) for shape in planes + stacks)
        yield from (case(group, shape, op=op, layout="per-image") for shape in stacks)
        for shape, dtype in product((small, medium), ("float64", "complex64")):
            yield case(group, shape, op=op, dtype=dtype)
        for shape, method in product((small, medium, large), ("nearest", "bicubic")):
            yield case(group, shape, op=op, method=method)
    for shape in tiny, small, medium, large:
        yield from (case("rotate", shape, mode=mode) for mode in ("edge", "reflect", "wrap"))
        yield from (case("rotate", shape, dtype="uint8", method=m) for m in ("nearest", "bilinear"))
        yield from (
            case("rotate", (3, *shape), dtype=d, storage="interleaved")
            for d in ("uint8", "float32")
        )
        yield case("rotate", shape, output_shape="expand")
        yield case("rotate", shape, angle=math.pi / 2)
    for shape in tiny, small, medium:
        yield from (case("rotate", shape, method=method) for method in ("spline3", "spline5"))
        for method, dtype in product(("nearest", "bilinear", "spline3"), ("uint8", "float64")):
            yield case(
                "ndimage", shape, method=method, dtype=dtype, mode=NDIMAGE, output_shape="expand"
            )
    for shape in (1, *tiny), (1, *small), (3, *medium), (1, *large), near(64, 28, 28):
        yield from (case("torch", shape, on_tensors, op=op) for op in ("forward", "adjoint"))
        yield case("torch", shape, op="gradient", layout="per-image")
        for by, name in (None, "forward"), (0, "by image"), (1, "by angle"):
            yield "JAX", f"{'x'.join(map(str, shape))} {name}", partial(under_jit, shape, by, angle)
    frames, slide = (60, *medium), near(1, 2500, 2500)
    for shape, chunks in (
        (frames, (5, -1, -1)),
        (frames, (1, -1, -1)),
        (slide, (1, 1000, 1000)),
        (slide, (1, 256, 256)),
    ):
        yield (
            "Dask",
            f"{'x'.join(map(str, shape))} in {chunks}",
            partial(lazily, shape, chunks, angle),
        )
    (side,) = near(250)
    for op in "project", "project_adjoint":
        for shape in (180, side, side), (8, side, side), near(100, 300, 200), near(45, 30, 30):
            yield case("projections", shape, op=op, layout="fan")
    for dtype in "float32", "float64":
        yield "fbp", f"360x512x512 {dtype}", partial(reconstructed, dtype)


def least_seconds(calls: Calls) -> dict[str, float]:
    timers = {name: timeit.Timer(call, timer=time.process_time) for name, call in calls.items()}
    best = {name: min(timer.repeat(2, 1)) for name, timer in timers.items()}  # The first compiles.
    rival = min(seconds for name, seconds in best.items() if name != OURS)
    for _, name in product(range(ROUNDS), timers):
        if name == OURS or best[name] < 3 * rival:
            count = math.ceil(BURST_SECONDS / best[name])
            best[name] = min(best[name], timers[name].timeit(count) / count)
    return best


def main(seed: int, pattern: str) -> None:
    rotadj.set_num_threads(1)
    torch.set_num_threads(1)
    speeds: dict[str, list[tuple[float, str]]] = {}
    for group, title, make in cases(seed):
        if not re.search(pattern, name := f"{group} {title}"):
            continue
        if len(calls := make()) == 1:
            print(f"{name:66} skipped: no peer for it is installed")
            continue
        best = least_seconds(calls)
        ours, peer = best.pop(OURS), min(best, key=best.__getitem__)
        speeds.setdefault(group, []).append((best[peer] / ours, f"{title}, beside {peer}"))
        print(
            f"{name:66} {ours * 1e6:9.0f} us, speed {best[peer] / ours:5.2f} over {peer}",
            flush=True,
        )
    rows = [
        [
            group,
            str(len(own)),
            f"{statistics.geometric_mean(s for s, _ in own):.1f}x",
            "{:.2f}x: {}".format(*min(own)),
        ]
        for group, own in speeds.items()
    ]
    print("\n" + table(["front end", "calls", "mean", "worst"], rows, markdown=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="time only the calls that match")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
