"""What a trace must know of the work between launches: copies, fills and libraries' operators."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rotadj_emulator._device.callers import calling_line
from rotadj_emulator._ptx.body import Line

Axes = Sequence[int]
"""A shape, or strides in bytes."""
COPY = "a copy"
"""The name of a transfer that keeps each byte in its place."""


class Layout(NamedTuple):
    """Where an array's elements lie. With no axes, it is one run of bytes."""

    start: int
    itemsize: int
    shape: Axes = ()
    strides: Axes = ()

    def addresses(self) -> np.ndarray:
        indices = np.indices(self.shape, sparse=True)
        return np.asarray(sum(map(np.multiply, indices, self.strides), self.start))


class Transfer(NamedTuple):
    """An array that is written from others. With no name, it is new memory."""

    name: str
    line: Line | None
    target: Layout
    sources: list[Layout]
    is_aligned: bool
    """Whether an element comes only from those that broadcasting pairs it with."""


listeners: list[list[Transfer]] = []
"""The lists of the open traces."""


def note(name: str, to: Layout, sources: Iterable[Layout] = (), is_aligned: bool = False) -> None:
    for listener in listeners:
        listener.append(Transfer(name, calling_line(), to, list(sources), is_aligned))
