"""Making memory that a kernel allocates for itself start as NaN, so that a gap in it shows."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rotadj.extend import ArrayKind

_M_PERTURB = -6
_ALL_ONES = 0x100  # glibc fills new memory with the complement of this number's low byte.
_MALLOPT = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: None
_BLOCKS = 4


@contextmanager
def poisoning_new_memory() -> Iterator[None]:
    """A context in which newly allocated host memory holds NaN. This works only under glibc."""
    _MALLOPT(_M_PERTURB, _ALL_ONES)
    try:
        yield
    finally:
        _MALLOPT(_M_PERTURB, 0)


def poison_the_pool(kind: ArrayKind, device: str, sizes: Sequence[int], dtype: str) -> None:
    """Fill blocks of these sizes with NaN and free them, so that a kernel's new arrays hold NaN.

    A library's memory pool hands out next the blocks that it was given back last.
    """
    blocks = [kind.full([size], np.nan, dtype, device) for size in sizes for _ in range(_BLOCKS)]
    blocks.clear()
