"""The copy, whose speed is the limit for any rotation."""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rotadj.extend import kind_of
from rotadj_harness._results.rows import STORAGES
from rotadj_harness._rotation.bench.runners import (
    Array,
    Runner,
    filling,
    lanes,
    result_like,
    trial_seconds,
)
from rotadj_harness._rotation.bench.workloads import Workload


def copy_of(x: Array, workload: Workload) -> Runner:
    """The physical limit: read each pixel and write it, on as many threads as the others have."""
    out, xp = result_like(x, workload), kind_of(x).xp
    if workload.storage == "fortran":
        out = xp.empty_like(x) if x.shape == out.shape else out
    pair = lanes(out), xp.broadcast_to(lanes(x), lanes(out).shape)
    if xp is not np:
        return filling(out, lambda: operator.setitem(pair[0], ..., pair[1]))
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

        return filling(out, call)

    # The C library's copy is several times slower than a loop at some alignments on some CPUs.
    ways = np.copyto, lambda target, values: np.multiply(values, 1, out=target)
    return min(map(runner, ways), key=lambda each: trial_seconds(each, x))
