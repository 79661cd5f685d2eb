"""Which memory the accesses of one launch may touch, and the shadow memory that watches it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rotadj_harness._virtual_gpu.kernels import Kernel, Use, plain_name
from rotadj_harness._virtual_gpu.memory import Array, Memory, Span, reserve
from rotadj_harness._virtual_gpu.ptx.origins import ANYWHERE, SHARED, VARIABLES
from rotadj_harness._virtual_gpu.runtime.state import SHARED_SLOT, STAMP, WRITES


class View(NamedTuple):
    """An argument that may be part of a larger array. The kernel is given `pointer`."""

    pointer: int
    span: Span


class Reach(NamedTuple):
    """The part of an array that a pointer may be used on."""

    array: Array
    span: Span


class Bounds:
    """A `use` is an index into the kernel's."""

    def __init__(
        self,
        kernel: Kernel,
        parameters: np.ndarray,
        views: Sequence[View],
        memory: Memory,
        device: int,
    ) -> None:
        self._kernel, self._parameters, self._views = kernel, parameters, views
        self._memory, self._device = memory, device
        self._shared: list[Array] = []
        self._reaches: dict[int, list[Reach] | None] = {}

    def add_shared(self, window: int, dynamic: int, tracked: bool) -> None:
        for slot, (name, size) in enumerate(self._kernel.program.shared, start=1):
            label = f"the shared array `{plain_name(name)}`" if size else "dynamic shared memory"
            written = np.zeros(size or dynamic, np.uint8) if tracked else None
            start = window + slot * SHARED_SLOT
            self._shared.append(Array(start, size or dynamic, None, written, label, True))

    def find(self, use: int, address: int, size: int) -> Reach | None:
        """Where an access lies, if it is legal."""
        for reach in self._candidates(use, address):
            if reach.span.holds(address, size) and reach.array.device in (None, self._device):
                return reach
        return None

    def nearest(self, use: int, address: int) -> Reach | None:
        """What an access was most likely meant for."""

        def distance(reach: Reach) -> int:
            return max(reach.span.start - address, address - reach.span.stop + 1, 0)

        return min(self._candidates(use, address, SHARED_SLOT // 2), key=distance, default=None)

    def uses_of(self, array: Array) -> list[Use]:
        """Each use that might touch an array."""
        return [
            use
            for number, use in enumerate(self._kernel.uses)
            if (reaches := self._reaches_of(number)) is None
            or any(reach.array is array for reach in reaches)
        ]

    def _candidates(self, use: int, address: int, margin: int = 0) -> list[Reach]:
        if (reaches := self._reaches_of(use)) is not None:
            return reaches
        parameters = Array(self._parameters.ctypes.data, self._parameters.size, name="a parameter")
        nearby = self._memory.arrays.overlapping(address - margin, 2 * margin + 1)
        shared = [each for each in self._shared if abs(each.start - address) < SHARED_SLOT]
        own = [parameters] * parameters.holds(address, 1)
        return [Reach(array, array) for array in (*nearby, *shared, *own)]

    def _reaches_of(self, use: int) -> list[Reach] | None:
        """None if the origins are unknown, so that any array is allowed."""
        if use not in self._reaches:
            origins = self._kernel.uses[use].origins
            found = [reach for origin in origins for reach in self._from_origin(origin)]
            is_known = found or any(origin < ANYWHERE for origin in origins)
            self._reaches[use] = found if is_known else None
        return self._reaches[use]

    def _from_origin(self, origin: int) -> Iterator[Reach]:
        if origin == SHARED:
            yield from (Reach(array, array) for array in self._shared)
        elif origin == VARIABLES:
            variables = self._kernel.library.variables(self._device).values()
            yield from (Reach(array, array) for array in variables)
        elif origin >= 0:
            pointer = int.from_bytes(self._parameters[origin : origin + 8], "little")
            # A pointer to an array's end is a fair way to pass that array.
            if array := self._memory.arrays.at(pointer) or self._memory.arrays.at(pointer - 1):
                spans = [view.span for view in self._views if view.pointer == pointer]
                yield from (Reach(array, _within(span, array)) for span in spans or [array])


def _within(span: Span, array: Array) -> Span:
    start = max(span.start, array.start)
    return Span(start, max(min(span.stop, array.stop) - start, 0))


class Stamps(NamedTuple):
    """The race detector's cells for one array. See `state.EXTENT`."""

    address: int = 0
    shift: int = 0
    pitch: int = 0


class StampPool:
    """Memory for stamps. It needs no clearing, since a stamp from an earlier launch is ignored."""

    REUSED_BYTES = 2**27

    def __init__(self) -> None:
        self._reused, self._taken = reserve(self.REUSED_BYTES), 0
        self._others: list[np.ndarray] = []

    def take(self, array: Array, uses: list[Use]) -> Stamps:
        accesses = frozenset().union(*(use.accesses for use in uses))
        if not any(access & WRITES for access in accesses):
            return Stamps()
        shift = min(use.smallest for use in uses).bit_length() - 1
        pitch = 2 if all(access & WRITES for access in accesses) else 4
        size = ((array.size >> shift) + 2) * pitch * STAMP.itemsize
        if self._taken + size > self.REUSED_BYTES:
            self._others.append(reserve(size))
            return Stamps(self._others[-1].ctypes.data, shift, pitch)
        self._taken += size
        return Stamps(self._reused.ctypes.data + self._taken - size, shift, pitch)

    def release(self) -> None:
        self._taken = 0
        self._others.clear()
