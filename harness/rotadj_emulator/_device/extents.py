"""Which memory the accesses of one launch may touch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rotadj_emulator._device.kernels import Kernel, Use
from rotadj_emulator._device.memory import Array, Memory, Span
from rotadj_emulator._device.transfers import Axes
from rotadj_emulator._ptx.origins import ANYWHERE, LOCAL, SHARED, VARIABLES, Origins
from rotadj_emulator._runtime.accesses import WRITES
from rotadj_emulator._runtime.state import SHARED_SLOT


class View(NamedTuple):
    """An argument that may be part of a larger array. The kernel is given `pointer`."""

    pointer: int
    span: Span

    @classmethod
    def of(cls, pointer: int, shape: Axes, strides: Axes | None, itemsize: int) -> "View":
        """The view of an array. Its strides may be None if it is contiguous."""
        if not strides or 0 in shape:
            return cls(pointer, Span(pointer, math.prod(shape) * itemsize))
        steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        start = pointer + sum(step for step in steps if step < 0)
        return cls(pointer, Span(start, sum(map(abs, steps)) + itemsize))


class Region(NamedTuple):
    """The part of an array that a pointer may be used on."""

    array: Array
    span: Span


@dataclass
class Bounds:
    """Which arrays each pointer of one launch may reach. A `use` is an index into `Kernel.uses`."""

    kernel: Kernel
    parameters: np.ndarray
    views: Sequence[View]
    memory: Memory
    device: int
    retired: Sequence[Array]
    shared: Sequence[Array] = ()
    """The shared arrays of the running cluster."""
    _regions: dict[int, list[list[Region] | None]] = field(default_factory=dict)

    def find(self, use: int, address: int, size: int) -> Region | None:
        """Where an access lies, if it is legal."""
        for region in self._candidates(use, address):
            if region.span.holds(address, size) and region.array.device in (None, self.device):
                return region
        return None

    def nearest(self, use: int, address: int) -> Region | None:
        """What an access was most likely meant for."""

        def distance(region: Region) -> int:
            return max(region.span.start - address, address - region.span.stop + 1, 0)

        return min(self._candidates(use, address, SHARED_SLOT // 2), key=distance, default=None)

    def uses_of(self, array: Array) -> tuple[Use, ...]:
        """Each use that might touch an array."""
        reach = zip(self.kernel.uses, self._reach(), strict=True)
        return tuple(use for use, own in reach if own is None or array in [e.array for e in own])

    def works_in_place(self) -> bool:
        """Whether the launch might write to global memory that it also loads."""
        loaded, written = list[set[Array] | None](), list[set[Array] | None]()
        for use, regions in zip(self.kernel.uses, self._reach(), strict=True):
            if not use.origins <= {SHARED, LOCAL}:
                arrays = None if regions is None else {region.array for region in regions}
                loaded += [arrays] * any(not access & WRITES for access in use.accesses)
                written += [arrays] * use.writes
        return any(a is None or b is None or a & b for a in loaded for b in written)

    def _candidates(self, use: int, address: int, margin: int = 0) -> list[Region]:
        if (regions := self._reach()[use]) is not None:
            return regions
        parameters = Array(self.parameters.ctypes.data, self.parameters.size, name="a parameter")
        nearby = self.memory.arrays.overlapping(address - margin, 2 * margin + 1)
        shared = [each for each in self.shared if abs(each.start - address) < SHARED_SLOT]
        own = [parameters] * parameters.holds(address, 1)
        return [Region(array, array) for array in (*nearby, *shared, *own)]

    def _reach(self) -> list[list[Region] | None]:
        """What each use's pointers may reach. None, for unknown origins, allows any array."""
        if (cluster := id(self.shared)) not in self._regions:
            self._regions[cluster] = [self._regions_of(use.origins) for use in self.kernel.uses]
        return self._regions[cluster]

    def _regions_of(self, origins: Origins) -> list[Region] | None:
        found = [region for origin in origins for region in self._from_origin(origin)]
        return found if found or any(origin < ANYWHERE for origin in origins) else None

    def _from_origin(self, origin: int) -> list[Region]:
        if origin in (SHARED, VARIABLES):
            variables = self.kernel.library.variables(self.device).values()
            return [Region(each, each) for each in (self.shared if origin == SHARED else variables)]
        if origin < 0:
            return []
        pointer = int.from_bytes(self.parameters[origin : origin + 8], "little")
        retired = [array for array in self.retired if array.holds(pointer, 1)]
        at = self.memory.arrays.at  # A pointer to an array's end stands for it too.
        if not (array := retired[0] if retired else at(pointer) or at(pointer - 1)):
            return []
        spans = [view.span for view in self.views if view.pointer == pointer]
        ends = [(max(span.start, array.start), min(span.stop, array.stop)) for span in spans]
        return [Region(array, Span(a, max(b - a, 0))) for a, b in ends] or [Region(array, array)]
