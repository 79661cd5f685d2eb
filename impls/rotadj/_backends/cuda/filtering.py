"""The splines' prefilter on CuPy's arrays, in one launch for each axis."""

from functools import cache

import numpy as np

from rotadj._arrays.kinds import CUPY
from rotadj._model.types import SameKind


def along_rows(lines: SameKind, weights: tuple[float, ...]) -> SameKind:
    """The result lies in memory as the input does, so a warp's reads and writes are both dense."""
    is_upright = lines.strides[2] <= lines.strides[1]
    images = CUPY.xp.ascontiguousarray(lines if is_upright else lines.swapaxes(1, 2))
    count, height, width = images.shape
    trim = 2 * len(weights) - 2
    shape = (count, height, width - trim) if is_upright else (count, height - trim, width)
    result = CUPY.xp.empty(shape, images.dtype)
    kernel = _kernel(weights, np.finfo(images.dtype).bits == 32)
    kernel(images, height, width, *shape[1:], 1 if is_upright else width, result)
    return result if is_upright else result.swapaxes(1, 2)


@cache
def _kernel(weights: tuple[float, ...], is_single: bool) -> SameKind:
    reach, real = len(weights) - 1, "float" if is_single else "double"
    terms = [  # The smallest come first.
        f"{real}({weights[k]!r}) * (x[at + {reach - k} * step] + x[at + {reach + k} * step])"
        for k in range(reach, 0, -1)
    ]
    terms.append(f"{real}({weights[0]!r}) * x[at + {reach} * step]")
    return CUPY.xp.ElementwiseKernel(
        "raw T x, int64 height, int64 width, int64 rows, int64 columns, int64 step",
        "T y",
        "const long long line = i / columns;"
        "const long long at = (line / rows * height + line % rows) * width + i % columns;"
        f"y = {' + '.join(terms)};",
        "rotadj_prefilter",
    )
