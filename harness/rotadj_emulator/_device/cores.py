"""One core of the host, with all the memory in which it runs blocks."""

import ctypes
from functools import cached_property

import numpy as np

from rotadj_emulator._device.memory import reserve
from rotadj_emulator._device.shadows import MOST_EXTENTS, ShadowPool
from rotadj_emulator._device.slots import Slots
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._runtime import clocks, counters, matrices, ordering, requests, sweeps
from rotadj_emulator._runtime.cells import merge_cells
from rotadj_emulator._runtime.detectors import Epoch, Extent
from rotadj_emulator._runtime.pointers import symbol_of
from rotadj_emulator._runtime.records import Words, offset_of
from rotadj_emulator._runtime.requests import Request
from rotadj_emulator._runtime.scheduler import run_grid
from rotadj_emulator._runtime.stamps import LAST_TIME
from rotadj_emulator._runtime.state import Machine

LATEST_START = LAST_TIME // 16
"""The latest time at which a launch starts on the same core."""
STACK_BYTES = 2**20
FIRST_NODES, FIRST_EPOCHS = 2 * clocks.FIRST_LIMIT, 2**16

_BUFFERS = {
    "scratch": matrices.Scratch.dtype.itemsize,
    "extents": MOST_EXTENTS * Extent.dtype.itemsize,
    "log.entries": sweeps.LOG_ENTRIES * sweeps.LoggedAccess.dtype.itemsize,
    "epochs.table": FIRST_EPOCHS * Epoch.dtype.itemsize,
    "clocks.nodes": FIRST_NODES * clocks.Node.dtype.itemsize,
    "clocks.spare": FIRST_NODES * clocks.Node.dtype.itemsize,
    "clocks.memo": clocks.MEMOS * clocks.Memo.dtype.itemsize,
    "clocks.flags": (ordering.FLAGS + 1) * ordering.Flag.dtype.itemsize,
}
"""The sizes of the runtime's buffers, by the field of `Machine` that points to each."""
_GROWING = {
    Request.MORE_EPOCHS: ("epochs.capacity", "epochs.table"),
    Request.MORE_NODES: ("clocks.capacity", "clocks.nodes", "clocks.spare"),
}
"""For each request for more room, the field with the capacity, and the buffers that it is of."""
_REQUESTS = {int(each): each for each in Request}


class Core:
    """A `Machine` with its own stack, which Python starts and then resumes after each request."""

    def __init__(self) -> None:
        from rotadj_emulator._compiler import native

        runtime = native.engine().get_function_address
        self._record, self._stack = reserve(Machine.dtype.itemsize), reserve(STACK_BYTES, False)
        address, switch = self._record.ctypes.data, runtime("switch_stack")
        self.machine, self.slots, self.shadows = Words(Machine, address), Slots(), ShadowPool()
        self.words = self._record.view(np.int64)
        """The machine as an array, for `Fields`."""
        self._switch = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(switch)
        self._host = address + offset_of(Machine.dtype, "host")
        self._buffers: dict[int, np.ndarray] = {}
        for name, size in _BUFFERS.items():
            self._give(name, size)
        self.machine.update(blocks=self.slots.address, switch=switch, filters=True)
        self.machine.update(**{"epochs.capacity": FIRST_EPOCHS, "clocks.capacity": FIRST_NODES})
        self._top = self._stack[-requests.FRAME_BYTES :].view(np.int64)
        self._first_frame, self._start = np.zeros_like(self._top), self._top.ctypes.data
        first = runtime(symbol_of(run_grid)), address, runtime("start_stack")
        self._first_frame[[0, 1, -1]] = first
        words = [ctypes.c_int64] * 4
        self._merge = ctypes.CFUNCTYPE(*words)(runtime(symbol_of(merge_cells)))

    def _give(self, name: str, size: int) -> np.ndarray:
        buffer = reserve(size, huge_pages=False)
        self.machine[name], self._buffers[buffer.ctypes.data] = buffer.ctypes.data, buffer
        return buffer

    @property
    def is_out_of_stamps(self) -> bool:
        """Whether its time is so late that a new core must take its place."""
        return self.machine["time"] > LATEST_START

    @cached_property
    def cached(self) -> int:
        """The address of the counters' table, which only the profiler needs."""
        size = counters.Cached.dtype.itemsize << counters.CACHED_BITS
        return self._give("cached", size).ctypes.data

    def start(self) -> None:
        """Make the next `resume` begin the launch that the machine describes."""
        self._top[:], self.machine["suspended"] = self._first_frame, self._start

    def resume(self) -> Request:
        """Run native code up to its next request. One for more room is answered here."""
        self._switch(self._host, self.machine["suspended"])
        if self.machine["time"] > LAST_TIME - LATEST_START:
            raise NotEmulatedError("a launch that synchronises over three billion times")
        if (request := _REQUESTS[self.machine["report.request"]]) in _GROWING:
            capacity, *names = _GROWING[request]
            self.machine[capacity] *= 2
            for name in names:
                old = self._buffers.pop(self.machine[name])
                self._give(name, 2 * old.size)[: old.size] = old
            return Request.PAUSE
        return request

    def merge(self, cells: np.ndarray, others: np.ndarray) -> bool:
        """Add one map of touched cells to another, and return whether they clash."""
        return bool(self._merge(cells.ctypes.data, others.ctypes.data, cells.size))

    def release(self) -> None:
        self.shadows.release()
        self.slots.release()
