"""NumPy's `linalg` in the place of the functions of CuPy's that call cuSOLVER.

The others, such as `lstsq`, `pinv`, `det` and `norm`, are CuPy's own and run on top of these.
"""

import sys
from collections.abc import Callable
from functools import partial

import cupy
import cupyx
import numpy as np
from cupy.linalg import _util

from rotadj_emulator._adapters.stand_ins.host import computed, provide
from rotadj_emulator._patching import Original, when_imported, wrap

NAMES = "cholesky qr svd eigh eigvalsh eig eigvals solve inv slogdet"
_AVAILABLE = {"potrfBatched", "geev", "gesvdj", "gesvdjBatched", "syevj"}


def _or_nan(function: Callable[..., np.ndarray], a: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Apply a function to a stack of matrices, with NaN for each at which it breaks down."""
    try:
        return function(a, *others)
    except np.linalg.LinAlgError:
        if cupyx.geterr()["linalg"] != "ignore":  # By default CuPy gives numbers that mean nothing.
            raise
    if a.ndim == 2:
        return np.full_like((a, *others)[-1], np.nan, np.result_type(a, *others, "f4"))
    parts = [[each] * len(a) if each.ndim == 1 else each for each in others]
    return np.stack([_or_nan(function, *each) for each in zip(a, *parts, strict=True)])


def _by_numpy(original: Original, /, a: cupy.ndarray, *others: object, **options: object) -> object:
    by_numpy = getattr(np.linalg, name := original.__name__)
    others += (options.pop("b"),) if name == "solve" and "b" in options else ()
    arrays = [a, *others] if name == "solve" else [a]
    _util._assert_cupy_array(*arrays)
    _util._assert_stacked_2d(a)
    if name not in ("qr", "svd"):
        _util._assert_stacked_square(a)
    _util.linalg_common_type(*arrays)  # This call rejects float16.
    may_break_down = name in ("cholesky", "solve", "inv") and not options
    compute = partial(_or_nan, by_numpy) if may_break_down else partial(by_numpy, **options)
    got = computed(f"cuSOLVER's {name}", compute, a, *others)
    return tuple(map(cupy.asarray, got)) if isinstance(got, tuple) else cupy.asarray(got)


def stand_in() -> None:
    for name in NAMES.split():
        wrap(home := sys.modules[getattr(cupy.linalg, name).__module__], name, _by_numpy)
        setattr(cupy.linalg, name, getattr(home, name))
    # Programs ask this what they may use, before they call the functions above.
    provide("cupyx.cusolver", "cuSOLVER", {"check_availability": _AVAILABLE.__contains__})
    when_imported("cupy.cublas", lambda module: setattr(module, "batched_gesv", _gesv))


def _gesv(a: cupy.ndarray, b: cupy.ndarray) -> cupy.ndarray:
    is_of_vectors = b.ndim == a.ndim - 1
    x = cupy.linalg.solve(a, b[..., None] if is_of_vectors else b)
    return x[..., 0] if is_of_vectors else x
