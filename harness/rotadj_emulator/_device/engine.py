"""Python's side of a launch: it starts the native code, and answers its requests."""

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rotadj_emulator._cards import CARD_NAMES, CARDS, Card
from rotadj_emulator._compiler.frames import runtime_symbol
from rotadj_emulator._device import printing
from rotadj_emulator._device.coverage import Coverage
from rotadj_emulator._device.extents import Bounds, StampPool, Stamps, View
from rotadj_emulator._device.hazards import RACE, UNINITIALISED, Witness
from rotadj_emulator._device.kernels import Configuration, Kernel
from rotadj_emulator._device.memory import Array, Memory, bytes_at, reserve
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status
from rotadj_emulator._findings import Hazard
from rotadj_emulator._runtime import counters, fibers, state
from rotadj_emulator._runtime.state import LOCAL_BYTES, MOST_THREADS, Request

MOST_EXTENTS = 2**18

_ABOUT_ACCESSES = Request.MISALIGNED, Request.UNINITIALISED, Request.RACE
_FATAL = {
    Request.ASSERT: Status.ASSERT,
    Request.TRAP: Status.LAUNCH_FAILED,
    Request.OVERFLOW: Status.LAUNCH_FAILED,
}
_GEOMETRY = [f"{name}_{axis}" for name in ("grid", "block_dim") for axis in "xyz"]


class Options(NamedTuple):
    sanitizes: bool = True
    """Without this, races and uninitialised memory are not looked for."""
    last_blocks: int | None = None
    """If set, only so many of the grid's last blocks are run."""
    tallied: Callable[["Launch", np.ndarray], None] | None = None
    """It gets the `counters.TALLY` of each instruction after each launch."""


class Launch(NamedTuple):
    kernel: Kernel
    configuration: Configuration
    parameters: np.ndarray
    """Their bytes, laid out as the kernel declares them."""
    device: int = 0
    views: Sequence[View] = ()
    options: Options = Options()
    card: Card = CARDS[CARD_NAMES[0]]
    captured: Sequence[Array] = ()
    """The arrays that it was given, if it is in a graph. Temporaries are freed before that runs."""


class _Arenas:
    """The address space that launches work in. Little of it is ever touched."""

    def __init__(self) -> None:
        self._kept: list[np.ndarray] = []
        self.extents = reserve(MOST_EXTENTS * state.EXTENT.itemsize).view(state.EXTENT)
        self.threads = self._take(MOST_THREADS * state.THREAD.itemsize)
        self.stacks = self._take(MOST_THREADS * state.STACK_BYTES)
        self.scheduler_frame = (
            self._take(state.STACK_BYTES) + state.STACK_BYTES - fibers.FRAME_BYTES
        )
        self.shared_window = self._take(state.SHARED_SLOTS * state.SHARED_SLOT)
        self.local_window = self._take(MOST_THREADS * LOCAL_BYTES)
        self.table = self._take(sum(state.ENTRY.itemsize << bits for bits in state.TABLE_BITS))
        self.local_written = self._take(MOST_THREADS * LOCAL_BYTES)

    def _take(self, size: int) -> int:
        self._kept.append(reserve(size, huge_pages=False))
        return self._kept[-1].ctypes.data


class _Words:
    """The machine's whole numbers by name. NumPy's own records take ten times as long."""

    def __init__(self, record: np.ndarray) -> None:
        self._words = record.view(np.int64).data
        self._places = {
            name: state.offset_of(record.dtype, name) // 8 for name in record.dtype.names or ()
        }

    def __getitem__(self, name: str) -> int:
        return self._words[self._places[name]]

    def __setitem__(self, name: str, value: int) -> None:
        self._words[self._places[name]] = value


class Engine:
    """It runs one launch at a time, and passes each hazard to `report`."""

    def __init__(self, memory: Memory, report: Callable[[Hazard], None]) -> None:
        self._memory, self._report, self._stamps = memory, report, StampPool()
        from rotadj_emulator._compiler import native

        runtime, self.coverage = native.runtime(), Coverage()
        switch = runtime.address("switch_fiber")
        self._switch = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(switch)
        self._record, self._arenas = np.zeros(1, state.MACHINE), _Arenas()
        self._machine, arenas = _Words(self._record), self._arenas
        self._host = self._record.ctypes.data + state.offset_of(state.MACHINE, "host")
        self._set(
            threads=arenas.threads,
            extents=arenas.extents.ctypes.data,
            stacks=arenas.stacks,
            shared_window=arenas.shared_window,
            local_window=arenas.local_window,
            switch=switch,
            start_fiber=runtime.address("start_fiber"),
            finish=runtime.address(runtime_symbol("finish")),
        )
        # The scheduler starts from the frame that `fibers.new_fiber` would make.
        self._start_frame = bytes_at(arenas.scheduler_frame, fibers.FRAME_BYTES).view(np.int64)
        self._first_frame = np.zeros_like(self._start_frame)
        self._first_frame[[0, 2, -1]] = (
            runtime.address(runtime_symbol("run_grid")),
            self._record.ctypes.data,
            self._machine["start_fiber"],
        )

    def run(self, launch: Launch) -> None:
        kernel, tallied = launch.kernel, launch.options.tallied
        kernel.prepare(launch.configuration, counts=bool(tallied))  # A graph may run much later.
        run = _Run(launch, self._machine, self._arenas, self._memory, self._stamps)
        self._prepare(launch, run)
        tallies = np.zeros(len(kernel.program.counted), counters.TALLY)
        flags = self.coverage.flags_of(kernel)
        self._set(marks=flags.ctypes.data)
        self._set(tallies=tallies.ctypes.data if tallied else 0, table=self._arenas.table)
        began = time.thread_time()
        try:
            while True:
                self._switch(self._host, self._machine["suspended"])
                if (request := Request(self._machine["request"])) == Request.DONE:
                    return tallied(launch, tallies) if tallied else None
                run.answer(request)
        finally:
            kernel.seconds += time.thread_time() - began
            self._stamps.release()
            for hazard in run.distinct_hazards():
                self._report(hazard)

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._machine[name] = value

    def _prepare(self, launch: Launch, run: "_Run") -> None:
        grid, block, dynamic_shared = launch.configuration
        sanitizes, last_blocks, _ = launch.options
        self._set(
            **dict(zip(_GEOMETRY, grid + block, strict=True)),
            kernel=launch.kernel.address_of(launch.kernel.program),
            parameters=launch.parameters.ctypes.data,
            variables=launch.kernel.library.variable_table(launch.device),
            sites=run.sites.ctypes.data,
            thread_count=math.prod(block),
            first_block=max(math.prod(grid) - last_blocks, 0) if last_blocks else 0,
            in_step=launch.kernel.conventions.keeps_in_step and run.bounds.works_in_place(),
            multiprocessors=launch.card.multiprocessors,
            dynamic_shared=dynamic_shared,
            extent_count=0,
            local_written=self._arenas.local_written * sanitizes,
            suspended=self._arenas.scheduler_frame,
        )
        self._start_frame[:] = self._first_frame


class _Run:
    """The requests of one launch."""

    def __init__(
        self, launch: Launch, machine: Any, arenas: _Arenas, memory: Memory, stamps: StampPool
    ) -> None:
        self._launch, self._machine, self._arenas, self._pool = launch, machine, arenas, stamps
        self.sites = launch.kernel.sites.copy()
        arguments = launch.kernel, launch.parameters, launch.views
        self.bounds = Bounds(*arguments, memory, launch.device, memory.retired(launch.captured))
        self.bounds.add_shared(
            arenas.shared_window, launch.configuration.dynamic_shared, self._watches(True)
        )
        self._stamps: dict[Array, Stamps] = {}
        self._hazards: list[Hazard] = []
        self._races: set[frozenset[object]] = set()

    def answer(self, request: Request) -> None:
        if request == Request.PRINT:
            printing.printf(self._machine["address"])
        elif request == Request.STALLED:
            raise NotEmulatedError(
                f"kernel `{self._launch.kernel.name}` waiting for a later block, or for the host,"
                " since blocks run one after another"
            )
        elif request == Request.PAUSE or self._is_mirrored(request):
            pass
        elif not (request == Request.LOCATE and self._locate()):
            self._hazards.append(self._hazard(request))
            if request in _FATAL:
                raise CudaError(_FATAL[request])

    def distinct_hazards(self) -> list[Hazard]:
        """A read that races with the first write is one fault, not two."""
        races = " ".join(str(each) for each in self._hazards if each.kind == RACE)
        return [h for h in self._hazards if not (h.kind == UNINITIALISED and h.place in races)]

    def _watches(self, is_shared: bool) -> bool:
        is_excused = is_shared and self._launch.kernel.conventions.races_in_shared
        return self._launch.options.sanitizes and not is_excused

    def _is_mirrored(self, request: Request) -> bool:
        """A race shows from both of its sides, and one is enough."""
        if request != Request.RACE:
            return False
        sites = self._launch.kernel.program.sites
        pair = frozenset(sites[self._machine[name]].lines for name in ("site", "other_site"))
        is_known = pair in self._races
        self._races.add(pair)
        return is_known

    def _access(self) -> tuple[int, int, int]:
        """The origin, address and size of the access that is waiting."""
        site = self.sites[self._machine["site"]]
        return int(site["origin"]), self._machine["address"], int(site["size"])

    def _locate(self) -> bool:
        """Add the extent that the access lies in, if it is legal."""
        origin, address, size = self._access()
        reach = self.bounds.find(origin, address, size)
        if self.sites[self._machine["site"]]["access"] & state.OVERHANGS:
            ends = (self.bounds.find(origin, at, 1) for at in (address, address + size - 1))
            reach = reach or next(filter(None, ends), None)
        if not reach:
            return False
        if (count := self._machine["extent_count"]) == MOST_EXTENTS:
            raise NotEmulatedError(f"a launch that touches over {MOST_EXTENTS} arrays")
        array, span = reach
        if array not in self._stamps:
            races = self._launch.kernel.conventions.is_the_librarys and not array.is_shared
            uses = (
                self.bounds.uses_of(array) if self._watches(array.is_shared) and not races else []
            )
            self._stamps[array] = self._pool.take(array, uses)
        written = (
            0 if array.written is None else array.written.ctypes.data + span.start - array.start
        )
        stamps = self._stamps[array].of_part(array, span)
        extent = span.start, span.stop, origin, written, array.is_shared, *stamps
        self._arenas.extents[count], self._machine["extent_count"] = extent, count + 1
        return True

    def _hazard(self, request: Request) -> Hazard:
        thread = (self._machine["thread"] - self._arenas.threads) // state.THREAD.itemsize
        witness = Witness(self._launch.kernel, self._launch.configuration, self._machine, thread)
        origin, address, _ = self._access()
        if request in (Request.LOCATE, Request.OVERHANG):
            is_local = (
                -LOCAL_BYTES < address - self._arenas.local_window < MOST_THREADS * LOCAL_BYTES
            )
            return witness.out_of_bounds(self.bounds.nearest(origin, address), is_local)
        if request in _ABOUT_ACCESSES:
            return witness.of_access(request, self.bounds.find(origin, address, 1))
        return witness.of_trap(request) if request in _FATAL else witness.of_barrier(request)
