"""NumPy's sorts in the place of Thrust's. Both put NaN last, and keep the order of equal keys."""

from collections.abc import Sequence

import cupy
import numpy as np
from numpy.typing import DTypeLike

from rotadj_emulator._adapters.stand_ins.host import Host, array_at


def stand_in(host: Host) -> None:
    def sort(dtype: DTypeLike, start: int, _: int, shape: Sequence[int]) -> None:
        rows = array_at(start, shape, dtype)
        host.queue("Thrust's sort", lambda: rows.sort(kind="stable"), [rows], [rows])

    def argsort(dtype: DTypeLike, order_at: int, start: int, _: int, shape: Sequence[int]) -> None:
        rows, order = array_at(start, shape, dtype), array_at(order_at, shape, np.intp)
        work = lambda: np.copyto(order, rows.argsort(kind="stable"))  # noqa: E731
        host.queue("Thrust's argsort", work, [rows], [order])

    def lexsort(dtype: DTypeLike, order_at: int, start: int, count: int, length: int) -> None:
        keys, order = array_at(start, (count, length), dtype), array_at(order_at, [length], np.intp)
        host.queue("Thrust's lexsort", lambda: np.copyto(order, np.lexsort(keys)), [keys], [order])

    vars(cupy.cuda.thrust).update(sort=sort, argsort=argsort, lexsort=lexsort)
