"""NumPy's sorts in the place of Thrust's. Both put NaN last, and keep the order of equal keys."""

from collections.abc import Sequence
from functools import partial

import cupy
import numpy as np
from numpy.typing import DTypeLike

from rotadj_emulator._adapters.stand_ins.host import queue
from rotadj_emulator._device.memory import array_at


def _sort(dtype: DTypeLike, start: int, _: int, shape: Sequence[int]) -> None:
    rows = array_at(start, shape, dtype)
    queue("Thrust's sort", partial(np.sort, stable=True), rows, out=rows)


def _argsort(dtype: DTypeLike, order_at: int, start: int, _: int, shape: Sequence[int]) -> None:
    rows, order = array_at(start, shape, dtype), array_at(order_at, shape, np.intp)
    queue("Thrust's argsort", partial(np.argsort, stable=True), rows, out=order)


def _lexsort(dtype: DTypeLike, order_at: int, start: int, count: int, length: int) -> None:
    keys, order = array_at(start, (count, length), dtype), array_at(order_at, [length], np.intp)
    queue("Thrust's lexsort", np.lexsort, keys, out=order)


def stand_in() -> None:
    vars(cupy.cuda.thrust).update(sort=_sort, argsort=_argsort, lexsort=_lexsort)
