"""NumPy's sorts in the place of Thrust's. Both put NaN last, and keep the order of equal keys."""

from functools import partial

import cupy
import numpy as np
from numpy.typing import DTypeLike

from rotadj_emulator._adapters.stand_ins.host import queue
from rotadj_emulator._device.memory import array_at


def _order(descends: bool, rows: np.ndarray) -> np.ndarray:
    if not descends:
        return np.argsort(rows, stable=True)
    # Sorting the reversed rows, and reversing that, keeps equal keys in their order.
    order = np.lexsort((rows[..., ::-1], rows[..., ::-1] == rows[..., ::-1]))
    return rows.shape[-1] - 1 - order[..., ::-1]


def _sort(dtype: DTypeLike, start: int, _: int, shape: list[int], descends: bool = False) -> None:
    def in_order(rows: np.ndarray) -> np.ndarray:
        return np.take_along_axis(rows, _order(descends, rows), -1)

    queue("Thrust's sort", in_order, rows := array_at(start, shape, dtype), out=rows)


def _argsort(
    dtype: DTypeLike, order_at: int, start: int, _: int, shape: list[int], descends: bool = False
) -> None:
    rows, order = array_at(start, shape, dtype), array_at(order_at, shape, np.intp)
    queue("Thrust's argsort", partial(_order, descends), rows, out=order)


def _lexsort(dtype: DTypeLike, order_at: int, start: int, count: int, length: int) -> None:
    keys, order = array_at(start, (count, length), dtype), array_at(order_at, [length], np.intp)
    queue("Thrust's lexsort", np.lexsort, keys, out=order)


def stand_in() -> None:
    vars(cupy.cuda.thrust).update(sort=_sort, argsort=_argsort, lexsort=_lexsort)
