"""The copy, whose speed is the limit for any rotation."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from rotadj.extend import SameKind, kind_of
from rotadj_harness._results.rows import STORAGES
from rotadj_harness._rotation.bench.runners import (
    Runner,
    filling,
    lanes,
    result_like,
    trial_seconds,
)
from rotadj_harness._rotation.bench.workloads import Workload


def copy_of(x: SameKind, workload: Workload) -> Runner:
    """A plain copy of the images, on as many threads as the others have: the limit on speed."""
    out, xp = result_like(x, workload), kind_of(x).xp
    if workload.storage == "fortran":
        out = xp.empty_like(x) if x.shape == out.shape else out
    if xp is not np:
        return filling(out, _device_copy(x, out))
    pair = lanes(out), xp.broadcast_to(lanes(x), lanes(out).shape)
    threads = max(1, min(workload.threads, out.nbytes // 2**21))
    axis = STORAGES[workload.storage][0] if len(out) >= threads else 1
    pieces = list(zip(*(np.array_split(array, threads, axis) for array in pair), strict=True))
    pool = ThreadPoolExecutor(threads)

    def runner(copy: Callable[[np.ndarray, np.ndarray], object]) -> Runner:
        def call() -> None:
            others = [pool.submit(copy, *piece) for piece in pieces[1:]]
            copy(*pieces[0])
            for other in others:
                other.result()

        return filling(out, call)

    # The C library's copy is several times slower than a loop at some alignments on some CPUs.
    ways = np.copyto, lambda target, values: np.multiply(values, 1, out=target)
    return min(map(runner, ways), key=lambda each: trial_seconds(each, x))


def _device_copy(x: SameKind, out: SameKind) -> Callable[[], object]:
    """A call that copies on a GPU, through the driver's own copy if both arrays lie alike.

    An elementwise kernel would be slower.
    """
    if kind_of(x).name == "torch":
        return partial(out.copy_, x)
    slowest_first = np.argsort(out.strides)[::-1].tolist()
    return partial(kind_of(x).xp.copyto, out.transpose(slowest_first), x.transpose(slowest_first))
