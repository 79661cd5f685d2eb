"""Time the virtual GPU itself on the `cupy` backend's bilinear forward, into `emulator.csv`."""

import statistics
import sys
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import rotadj
import rotadj_emulator
from rotadj_emulator.profiling import profiling

SIDE, ANGLE, CALLS = 1024, 0.6, 7


def rows() -> Iterator[dict[str, object]]:
    import cupy

    x = cupy.asarray(np.random.default_rng(0).standard_normal((SIDE, SIDE), "float32"))
    call = partial(rotadj.rotate, x, ANGLE, out=cupy.empty_like(x), backend="cupy")
    with profiling() as profile:
        call()
    threads = sum(run.blocks * run.threads for run in profile.runs)
    for sanitize in (True, False):
        with rotadj_emulator.watching(sanitize=sanitize, show=True):
            timeit.timeit(call, number=CALLS)  # A busy kernel is translated a second time.
            median = statistics.median(timeit.repeat(call, number=1, repeat=CALLS))
        yield {"sanitizer": sanitize, "threads": threads, "median_s": median}


if __name__ == "__main__":
    rotadj_emulator.install(without=("torch",))
    pd.DataFrame(rows()).to_csv(Path(sys.argv[1], "emulator.csv"), index=False)
