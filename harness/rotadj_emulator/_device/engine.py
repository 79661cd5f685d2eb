"""Python's side of the native code: it starts each launch, and resumes it after each request."""

import ctypes
import math
import time
from collections.abc import Callable

import numpy as np

from rotadj_emulator._compiler.frames import runtime_symbol
from rotadj_emulator._device.coverage import Coverage
from rotadj_emulator._device.launches import MOST_EXTENTS, Equipment, Launch, Run
from rotadj_emulator._device.memory import Memory, bytes_at, reserve
from rotadj_emulator._device.operations import Touch
from rotadj_emulator._device.rooms import Rooms
from rotadj_emulator._device.shadows import ShadowPool
from rotadj_emulator._findings import Hazard
from rotadj_emulator._runtime import clocks, counters, entries, fibers, matrices, ordering, state
from rotadj_emulator._runtime.records import Words, offset_of
from rotadj_emulator._runtime.state import Machine, Request

LATEST_START = 2**33
"""The latest time at which a launch starts without resetting it. A stamp holds four times this."""

_GEOMETRY = [f"{name}_{axis}" for name in ("grid", "block_dim", "cluster") for axis in "xyz"]
_ARENAS = {
    "table": sum(counters.Entry.dtype.itemsize << bits for bits in counters.TABLE_BITS),
    "scratch": matrices.Scratch.dtype.itemsize,
    "clocks.nodes": clocks.MOST_NODES * clocks.Node.dtype.itemsize,
    "clocks.spare": clocks.MOST_NODES * clocks.Node.dtype.itemsize,
    "clocks.memo": clocks.MEMOS * clocks.Memo.dtype.itemsize,
    "clocks.flags": (ordering.FLAGS + 1) * ordering.Flag.dtype.itemsize,
}
"""The sizes of the runtime's large buffers, by the field of `Machine` that points to each."""


class Engine:
    """The runner of native kernels.

    It runs one launch at a time, and passes hazards to `report`.
    """

    def __init__(self, memory: Memory, report: Callable[[Hazard], None]) -> None:
        self._memory, self._report, self.coverage = memory, report, Coverage()
        self._start_the_time()

    def _start_the_time(self) -> None:
        """Make a fresh `Machine`, at time 0, with all the memory that launches work in."""
        from rotadj_emulator._compiler import native

        runtime, self._record = native.runtime(entries.CORE), np.zeros(1, Machine.dtype)
        switch, address = runtime.address("switch_fiber"), self._record.ctypes.data
        self._switch = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(switch)
        self._machine, rooms = Words(Machine, address), Rooms()
        self._host = address + offset_of(Machine.dtype, "host")
        extents = reserve(MOST_EXTENTS * state.Extent.dtype.itemsize).view(state.Extent.dtype)
        self._equipment = Equipment(self._machine, self._memory, rooms, ShadowPool(), extents)
        self._arenas = {name: reserve(size, huge_pages=False) for name, size in _ARENAS.items()}
        self._set(
            **{name: arena.ctypes.data for name, arena in self._arenas.items()},
            blocks=rooms.blocks.ctypes.data,
            extents=extents.ctypes.data,
            switch=switch,
            start_fiber=runtime.address("start_fiber"),
            finish=runtime.address(runtime_symbol("finish")),
        )
        # The scheduler starts from the frame that `fibers.new_fiber` would make.
        self._stack = reserve(state.STACK_BYTES, huge_pages=False)
        self._frame = self._stack.ctypes.data + state.STACK_BYTES - fibers.FRAME_BYTES
        self._start_frame = bytes_at(self._frame, fibers.FRAME_BYTES).view(np.int64)
        self._first_frame = np.zeros_like(self._start_frame)
        run_grid = runtime.address(runtime_symbol("run_grid"))
        function, machine, return_address = 0, 2, -1
        self._first_frame[function], self._first_frame[machine] = run_grid, address
        self._first_frame[return_address] = self._machine["start_fiber"]

    def run(self, launch: Launch) -> list[Touch]:
        """Run a launch to its end, and return what it has touched."""
        if self._machine["time"] > LATEST_START:
            self._start_the_time()
        kernel, tallied = launch.kernel, launch.options.tallied
        kernel.prepare(launch.configuration, counts=bool(tallied))  # A graph may run much later.
        run = Run(launch, self._equipment)
        self._prepare(launch, run)
        tallies = np.zeros(len(kernel.program.counted), counters.Tally.dtype)
        flags = self.coverage.flags_of(kernel)
        self._set(marks=flags.ctypes.data, tallies=tallies.ctypes.data if tallied else 0)
        began, goes_on = time.thread_time(), True
        try:
            while goes_on:
                self._switch(self._host, self._machine["suspended"])
                goes_on = run.answer(Request(self._machine["report.request"]))
            if tallied:
                tallied(launch, tallies)
            return run.touches()
        finally:
            kernel.seconds += time.thread_time() - began
            self._equipment.shadows.release()
            self._equipment.rooms.release()
            for hazard in run.distinct_hazards():
                self._report(hazard)

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._machine[name] = value

    def _prepare(self, launch: Launch, run: Run) -> None:
        """Describe a launch in the `Machine`, and reset the scheduler's fiber."""
        kernel, configuration, options = launch.kernel, launch.configuration, launch.options
        sides = configuration.grid + configuration.block + configuration.cluster
        blocks, size = math.prod(configuration.grid), configuration.cluster_size
        key_bits = (blocks * state.ACTORS * state.MOST_THREADS - 1).bit_length()
        self._set(
            **dict(zip(_GEOMETRY, sides, strict=True)),
            kernel=kernel.address_of(kernel.program),
            parameters=launch.parameters.ctypes.data,
            variables=kernel.library.variable_table(launch.device),
            sites=run.sites.ctypes.data,
            thread_count=configuration.threads,
            cluster_size=size,
            next_cluster=max(blocks - (options.last_blocks or blocks), 0) // size,
            in_step=kernel.conventions.keeps_in_step and run.bounds.works_in_place(),
            multiprocessors=launch.card.multiprocessors,
            dynamic_shared=configuration.dynamic_shared,
            workspace=kernel.library.workspace(launch.device)
            if configuration.is_cooperative
            else 0,
            **dict.fromkeys(("extent_count", "global_extents", "is_full", "spinner"), 0),
            **{"clocks.is_on": options.sanitizes, "clocks.has_flags": False},
            **{"clocks.depth": -(-key_bits // clocks.BITS)},
            suspended=self._frame,
        )
        self._start_frame[:] = self._first_frame
