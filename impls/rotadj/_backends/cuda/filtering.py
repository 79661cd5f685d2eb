"""The splines' prefilter on CuPy's arrays, in one launch for each axis."""

from functools import cache

import numpy as np

from rotadj._arrays.kinds import CUPY
from rotadj._model.types import SameKind

NEIGHBOURS = 4
"""The pixels of a line that one thread makes, which share their loads."""


def along_rows(lines: SameKind, weights: tuple[float, ...]) -> SameKind:
    """Filter along the last axis, and keep the outputs whose taps all lie inside.

    The result lies in memory as the input does, so a warp's reads and writes are both dense.
    """
    is_upright = lines.strides[2] <= lines.strides[1]
    images = CUPY.xp.ascontiguousarray(lines if is_upright else lines.swapaxes(1, 2))
    count, height, width = images.shape
    trim = 2 * len(weights) - 2
    shape = (count, height, width - trim) if is_upright else (count, height - trim, width)
    result = CUPY.xp.empty(shape, images.dtype)
    kernel = _kernel(weights, np.finfo(images.dtype).bits == 32)
    length, step = (width, 1) if is_upright else (height, width)
    runs = -(-(length - trim) // NEIGHBOURS)
    kernel(images, length, step, runs, result, size=images.size // length * runs)
    return result if is_upright else result.swapaxes(1, 2)


@cache
def _kernel(weights: tuple[float, ...], is_single: bool) -> SameKind:
    """The kernel that filters the middle axis of a dense `(-1, length, step)` array."""
    reach, real = len(weights) - 1, "float" if is_single else "double"
    lines = [
        f"const long long run = i / step, first = run % runs * {NEIGHBOURS}, line = run / runs;",
        f"const long long count = length - {2 * reach}, last = length - 1 - first;",
        "const T* from = &x[(line * length + first) * step + i % step];",
        "T* to = &y[(line * count + first) * step + i % step];",
    ]
    loaded: set[int] = set()
    for k in range(reach, -1, -1):  # The smallest terms come first.
        for n in range(NEIGHBOURS):
            taps = sorted({reach + n - k, reach + n + k})
            for tap in sorted(set(taps) - loaded):
                place = tap if tap <= 2 * reach else f"min({tap}LL, last)"
                lines.append(f"const T x{tap} = from[{place} * step];")
            loaded.update(taps)
            term = f"{real}({weights[k]!r}) * ({' + '.join(f'x{tap}' for tap in taps)})"
            lines.append(f"T y{n} = {term};" if k == reach else f"y{n} += {term};")
    lines += [f"if (first + {n} < count) to[{n} * step] = y{n};" for n in range(NEIGHBOURS)]
    return CUPY.xp.ElementwiseKernel(
        "raw T x, int64 length, int64 step, int64 runs",
        "raw T y",
        "".join(lines),
        "rotadj_prefilter",
    )
