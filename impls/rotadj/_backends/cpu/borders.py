"""Plain loops for what lies beyond an image's border. NumPy's indexing takes many times as long."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numba
import numpy as np

from rotadj._backends.caching import compile_cached, why_numba_is_off


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    if why_numba_is_off():  # The reference backend must still run.
        return function
    return compile_cached(function, partial(numba.njit, nogil=True), (Path(__file__),))


@_compiled
def take(images: np.ndarray, rows: np.ndarray, columns: np.ndarray, window: np.ndarray) -> None:
    for n in range(len(window)):
        across = columns[n % len(columns)].astype(np.uint32)
        for i, row in enumerate(rows[n % len(rows)]):
            source, line = images[n, row], window[n, i]
            for j in range(len(line)):
                line[j] = source[across[j]]


@_compiled
def fold(window: np.ndarray, rows: np.ndarray, columns: np.ndarray, images: np.ndarray) -> None:
    for n in range(len(window)):
        across = columns[n % len(columns)].astype(np.uint32)
        for i, row in enumerate(rows[n % len(rows)]):
            target, line = images[n % len(images), row], window[n, i]
            run = 0.0 * line[0]  # All that lies past an edge is summed in double precision.
            for j in range(len(line)):
                run = run + line[j] if j and across[j] == across[j - 1] else 1.0 * line[j]
                if j + 1 == len(line) or across[j + 1] != across[j]:
                    target[across[j]] += run


@_compiled
def mark(images: np.ndarray, ends: np.ndarray, value: np.ndarray) -> None:
    """Set what lies in each row's outer span but not in its inner one. `ends` holds both spans."""
    for n in range(len(images)):
        for i, line in enumerate(images[n]):
            first, last, start, stop = ends[n % len(ends), i]
            line[first : min(start, last)] = value[0]
            line[max(stop, first) : last] = value[0]
