"""Names for the kinds of value that are passed around."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

if TYPE_CHECKING:
    import cupy
    import torch

Shape: TypeAlias = tuple[int, ...]

Sides: TypeAlias = tuple[int, int]
"""An image's height and width."""

Pair: TypeAlias = tuple[float, float]
"""A row and a column."""

DType: TypeAlias = str
"""A dtype's name. NumPy has no object for "bfloat16"."""

Device: TypeAlias = str
"""A device's name as torch spells it, such as "cpu" or "cuda:0"."""

Array: TypeAlias = Union[np.ndarray, "torch.Tensor", "cupy.ndarray"]

ArrayLike: TypeAlias = Array | np.generic | complex | Sequence["ArrayLike"]

SameKind: TypeAlias = Any
"""An array whose class is chosen at run time, by the input's or by a backend's `arrays`."""

DTYPES = ("float32", "float64", "complex64", "complex128")
"""The dtypes that kernels compute in."""

HALVES = ("float16", "bfloat16")
INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


def size_of(dtype: DType) -> int:
    """The bytes in one element."""
    return 2 if dtype in HALVES else np.dtype(dtype).itemsize
