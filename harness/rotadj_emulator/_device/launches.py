"""One launch, and the answers to what its native code asks."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rotadj_emulator._cards import CARD_NAMES, CARDS, Card
from rotadj_emulator._device import footprints, printing
from rotadj_emulator._device.cores import Core
from rotadj_emulator._device.extents import Bounds, View
from rotadj_emulator._device.hazards import RACE, UNINITIALISED, Reporter
from rotadj_emulator._device.kernels import Configuration, Kernel
from rotadj_emulator._device.memory import Array, Memory, Span, bytes_at
from rotadj_emulator._device.operations import Touch
from rotadj_emulator._device.sampling import Sample
from rotadj_emulator._device.shadows import MOST_EXTENTS, Shadow
from rotadj_emulator._device.slots import LOCAL_MARGIN
from rotadj_emulator._errors import KernelFault, NotEmulatedError, Status
from rotadj_emulator._findings import Hazard
from rotadj_emulator._runtime import accesses, clocks, counters, detectors, state
from rotadj_emulator._runtime.records import Fields, put, start_of
from rotadj_emulator._runtime.requests import Request
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.state import BLANK

_GEOMETRY = [f"{name}_{axis}" for name in ("grid", "block_dim", "cluster") for axis in "xyz"]
_OF_ADDRESSES = Request.LOCATE, Request.MISALIGNED, Request.CONSTANT
_OF_BLANKS = {Request.UNINITIALISED, *(each for each in Request if "UNDEFINED" in each.name)}
_WRITES = footprints.WRITTEN | footprints.UPDATED
_FATAL = {
    Request.ASSERT: Status.ASSERT,
    Request.TRAP: Status.LAUNCH_FAILED,
    Request.OVERFLOW: Status.LAUNCH_FAILED,
    Request.ASKEW_BOX: Status.ILLEGAL_INSTRUCTION,
    Request.NEGATIVE_BOX: Status.ILLEGAL_INSTRUCTION,
}
"""The requests that trap, with the status that all later work fails with."""
_HOPELESS = Request.STALLED, Request.BAD_TENSOR_MAP
"""The requests that end a launch but, like an illegal access, spoil no later call."""
Listener = Callable[["Launch", np.ndarray], None]


class Options(NamedTuple):
    """How launches are run and watched."""

    sanitizes: bool = True
    """Whether races and uninitialised memory are looked for."""
    seed: int = 0
    """What chooses the orders in which blocks start, and an autotuner's configuration."""
    last_blocks: int | None = None
    """How many of the grid's last blocks are run, or None for all."""
    sample: Sample | None = None
    """The record of trial launches, if only a few blocks are to run."""
    filters: bool = True
    """Whether the filter may clear accesses. It changes no report."""
    tallied: Listener | None = None
    """A function that gets the `counters.Tally` of each instruction after each launch."""
    recorded: Listener | None = None
    """A function that gets the bytes of each `recording.Recording` of a launch."""
    wrote: Callable[[np.ndarray, np.ndarray], None] | None = None
    """A function that gets each array's bytes after a launch, and a mask of the written ones."""


class Launch(NamedTuple):
    """A kernel with all that is needed to run it, now or in a graph."""

    kernel: Kernel
    configuration: Configuration
    parameters: np.ndarray
    """The bytes of the arguments, laid out as the kernel declares them."""
    device: int = 0
    views: Sequence[View] = ()
    options: Options = Options()
    card: Card = CARDS[CARD_NAMES[0]]
    captured: Sequence[Array] = ()
    """The arrays that a launch in a graph was given, since temporaries are freed before it runs."""
    grid_id: int = 1

    @property
    def clusters(self) -> range:
        """The numbers of the clusters that are to run."""
        blocks, size = math.prod(self.configuration.grid), self.configuration.cluster_size
        return range(max(blocks - (self.options.last_blocks or blocks), 0) // size, blocks // size)


@lru_cache(1024)
def _of_the_kernel(kernel: Kernel, table: int, device: int) -> Fields:
    """The fields of a `Machine` that are the same in each launch of one translation."""
    program = kernel.program
    return Fields(
        state.Machine,
        code=table,
        entry=program.entry,
        warp_bytes=program.warp_bytes,
        blank_bytes=program.blank_bytes,
        shared_bytes=program.shared_span,
        local_bytes=program.local_stride,
        polls=kernel.polls,
        variables=kernel.library.variable_table(device).ctypes.data,
        registers=kernel.first_registers,
        static_shared=kernel.static_shared,
        **dict.fromkeys(("extent_count", "global_extents", "is_full", "spinner"), 0),
    )


@lru_cache(1024)
def _of_the_shape(configuration: Configuration, card: Card, sanitizes: bool) -> Fields:
    sides = configuration.grid + configuration.block + configuration.cluster
    key_bits = (math.prod(sides[:3]) * accesses.ACTORS * state.MOST_THREADS - 1).bit_length()
    return Fields(
        state.Machine,
        **dict(zip(_GEOMETRY, sides, strict=True)),
        thread_count=configuration.threads,
        warp_count=-(-configuration.threads // WARP),
        cluster_size=configuration.cluster_size,
        overlaps=configuration.overlaps,
        dynamic_shared=configuration.dynamic_shared,
        multiprocessors=card.multiprocessors,
        architecture=card.architecture,
        **{"clocks.is_on": sanitizes, "clocks.has_flags": 0, "clocks.has_async": 0},
        **{"clocks.depth": -(-key_bits // clocks.BITS)},
    )


class Execution:
    """A launch in progress on one core. It answers the native code, and gathers the hazards."""

    def __init__(
        self, launch: Launch, memory: Memory, core: Core, marks: np.ndarray, seed: int
    ) -> None:
        self.launch, self._memory, self.core, self._machine = launch, memory, core, core.machine
        self._sites, self.marks, self._seed = launch.kernel.sites.copy(), marks, seed
        arguments = launch.kernel, launch.parameters, launch.views
        self.bounds = Bounds(*arguments, memory, launch.device, memory.retired(launch.captured))
        self._shared: list[list[Array]] = []
        """The shared arrays of each slot."""
        self.shadows: dict[Array, Shadow] = {}
        self.hazards: list[Hazard] = []
        self._races: set[frozenset[object]] = set()
        self._only_read: dict[Array, np.ndarray | None] = {}
        """The maps of touched cells that all of a team's cores share."""
        self._before_writes: Callable[[Array, Span], None] | None = None
        shape, options = launch.configuration, launch.options
        is_observed = options.tallied or options.sample or options.recorded or options.wrote
        is_tied = shape.is_cooperative or shape.overlaps or launch.kernel.stays_on_one_core
        self.may_share = shape.grid != shape.cluster and not (is_observed or is_tied)
        """Whether other cores may run some of the blocks."""

    def joined_by(self, core: Core, before_writes: Callable[[Array, Span], None]) -> "Execution":
        """A run of the same launch on another core. It announces each span that it may write."""
        other = Execution(self.launch, self._memory, core, np.zeros_like(self.marks), self._seed)
        other._before_writes, other._only_read = before_writes, self._only_read
        return other

    @property
    def is_alone(self) -> bool:
        """Whether no block has had to wait for another."""
        return len(self._shared) == 1 and not self._machine["waits_for_others"]

    def start(self, ranges: Iterator[range]) -> None:
        """Describe the launch in the core's `Machine`. It will run the clusters of these ranges."""
        launch, self._ranges, self._end = self.launch, ranges, self.launch.clusters.stop
        kernel, configuration, options = launch.kernel, launch.configuration, launch.options
        self._open_a_slot()
        self.bounds.shared = self._shared[0]
        if options.tallied:
            self.tallies = np.zeros(len(kernel.program.counted), counters.Tally.dtype)
            self._machine.update(tallies=self.tallies.ctypes.data, cached=self.core.cached)
        in_step = kernel.conventions.keeps_in_step and self.bounds.works_in_place()
        # Where only a race could show the order, the sanitizer names that in any order.
        is_shuffled = in_step or kernel.shows_its_order or not options.sanitizes
        _of_the_kernel(kernel, kernel.table, launch.device).write(self.core.words)
        _of_the_shape(configuration, launch.card, options.sanitizes).write(self.core.words)
        self._machine.update(
            filters=options.filters and not options.recorded,  # The rules record each access.
            recording=0,
            parameters=start_of(launch.parameters),
            sites=start_of(self._sites),
            marks=start_of(self.marks),
            in_step=in_step,
            seed=self._seed * (is_shuffled and not (options.sample or options.last_blocks)),
            grid_id=launch.grid_id,
            workspace=configuration.is_cooperative and kernel.library.workspace(launch.device),
        )
        self._give_clusters()
        self.core.start()

    def _give_clusters(self) -> None:
        clusters = next(self._ranges, range(0))
        is_last = not clusters or (clusters.stop == self._end and not self.launch.options.sample)
        self._machine.update(next_cluster=clusters.start, last_cluster=clusters.stop)
        self._machine["may_get_more"] = not is_last

    def answer(self, request: Request) -> bool:
        """Deal with a request, and return whether the launch goes on."""
        launch = self.launch
        if (sample := launch.options.sample) and (why := self._why_a_trial_ends(request, sample)):
            sample.unfinished.append(f"kernel `{launch.kernel.name}` {why}")
            return False
        if request == Request.DONE:
            return False
        if request == Request.CLUSTERS:
            self._give_clusters()
        elif request == Request.PRINT:
            printing.printf(self._machine["report.address"])
        elif request == Request.SLOT:
            # Each multiprocessor holds a block at least, and counting registers takes time.
            slots, size = len(self._shared), launch.configuration.cluster_size
            is_sure = (slots + 1) * size <= launch.card.multiprocessors
            if is_sure or slots < launch.kernel.resident(launch.configuration, launch.card):
                self._open_a_slot()
            else:
                self._machine["is_full"] = True
        elif request != Request.PAUSE and not self._is_mirrored(request):
            if len(self._shared) > 1:  # The bounds need the shared arrays of the running cluster.
                slot = self._place_of_the_block() // launch.configuration.cluster_size
                self.bounds.shared = self._shared[slot]
            if not (request == Request.LOCATE and self._locate()) and self._counts(request):
                self.hazards += filter(None, [self._hazard(request)])
        if request in _FATAL:
            raise KernelFault(_FATAL[request])
        return request not in _HOPELESS

    def _why_a_trial_ends(self, request: Request, sample: Sample) -> str | None:
        if request == Request.PAUSE and sample.is_late():
            return f"takes over {sample.seconds:g} s for a few blocks"
        if request in _HOPELESS or (request == Request.SLOT and self._machine["waits_for_others"]):
            return "waits for blocks that are not run, or for data that it lacks"
        return "traps on the data that it lacks" if request in _FATAL else None

    def _counts(self, request: Request) -> bool:
        """Whether a fault is looked for. A trial launch has no data to judge most by."""
        options, kernel = self.launch.options, self.launch.kernel
        if not options.sample:
            return options.sanitizes or request not in _OF_BLANKS
        position = kernel.program.sites[self._machine["report.site"]].number
        return request in _OF_ADDRESSES and options.sample.trusts(kernel, position)

    def distinct_hazards(self) -> list[Hazard]:
        """The launch's hazards. A read that races with the first write is one fault, not two."""
        races = " ".join(str(each) for each in self.hazards if each.kind == RACE)
        return [h for h in self.hazards if not (h.kind == UNINITIALISED and h.place in races)]

    def touches(self) -> list[Touch]:
        """What the launch has done to each array, for the races between streams."""
        found, is_own = [], not self.launch.kernel.conventions.is_the_librarys
        for array, shadow in self.shadows.items():
            if shadow.touched is not None and (owner := self._memory.allocations.at(array.start)):
                footprint = shadow.footprint(array, array.start - owner.start, is_own)
                found.append(Touch(owner.history, footprint))
        return found

    def written(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The bytes of each array that the launch may write, with a mask of those that it has."""
        for array, shadow in self.shadows.items():
            if shadow.touched is not None and shadow.modes & _WRITES and not array.is_shared:
                modes = shadow.footprint(array, 0, False).of_part(0, array.size)
                yield bytes_at(array.start, array.size), modes & _WRITES != 0

    def _open_a_slot(self) -> None:
        launch, number, tracked = self.launch, len(self._shared), self._watches(is_shared=True)
        size, threads = launch.configuration.cluster_size, launch.configuration.threads
        about = size, threads, launch.kernel.program, launch.options.sanitizes
        dynamic, windows = launch.configuration.dynamic_shared, self.core.slots.open(number, *about)
        arrays = (launch.kernel.shared_arrays(window, dynamic, tracked) for window in windows)
        self._shared.append([array for each in arrays for array in each])
        for array in self._shared[-1] * tracked:
            ctypes.memset(array.start, BLANK, array.size)
        self._machine["slots"] = number + 1

    def _place_of_the_block(self) -> int:
        return (self._machine["block"] - self._machine["blocks"]) // state.Block.dtype.itemsize

    def _watches(self, is_shared: bool) -> bool:
        is_excused = is_shared and self.launch.kernel.conventions.races_in_shared
        return self.launch.options.sanitizes and not is_excused

    def _is_mirrored(self, request: Request) -> bool:
        """Whether a request is a race between two lines that has been seen, from either side."""
        if request != Request.RACE:
            return False
        sites, names = self.launch.kernel.program.sites, ("report.site", "report.other_site")
        pair = frozenset(sites[self._machine[name]].lines for name in names)
        is_known = pair in self._races
        self._races.add(pair)
        return is_known

    def _locate(self) -> bool:
        """Add the extent that the waiting access lies in, if it is legal."""
        kernel, site = self.launch.kernel, self._machine["report.site"]
        origin, address = kernel.origins[site], self._machine["report.address"]
        region = self.bounds.find(origin, address, size := self._machine["report.size"])
        if kernel.program.sites[site].access & accesses.OVERHANGS:
            ends = (self.bounds.find(origin, at, 1) for at in (address, address + size - 1))
            region = region or next(filter(None, ends), None)
        if not region:
            return False
        if (count := self._machine["extent_count"]) == MOST_EXTENTS:
            raise NotEmulatedError(f"a launch that touches over {MOST_EXTENTS} arrays")
        array, span = region
        flags = None if self.launch.options.sample else array.written
        written = 0 if flags is None else start_of(flags) + span.start - array.start
        if self._before_writes and kernel.uses[origin].writes and not array.is_shared:
            self._before_writes(array, span)
        # The values are in the order of the fields of `detectors.Extent`.
        kind = span.start, span.stop, origin, written, array.is_shared, array.is_constant
        place = self._machine["extents"] + count * detectors.Extent.dtype.itemsize
        put(place, *kind, self._shadow_of(array).address, span.start, 0)
        self._machine["extent_count"] = count + 1
        return True

    def _shadow_of(self, array: Array) -> Shadow:
        if array not in self.shadows:
            watches, self.shadows[array] = self._watches(array.is_shared), Shadow()
            uses = self.bounds.uses_of(array) if watches or self.may_share else ()
            # With no sanitizer, a team must still see where its cores meet.
            if watches or (not array.is_shared and any(use.writes for use in uses)):
                is_judged = array.is_shared or not self.launch.kernel.conventions.is_the_librarys
                about = uses, watches and is_judged, self._only_read.get(array)
                overlaps = self.launch.configuration.overlaps
                shadow = self.shadows[array] = self.core.shadows.take(array, *about, overlaps)
                if shadow.modes == footprints.READ:
                    self._only_read.setdefault(array, shadow.touched)
        return self.shadows[array]

    def _hazard(self, request: Request) -> Hazard | None:
        machine, launch = self._machine, self.launch
        reporter = Reporter(launch.kernel, launch.configuration, machine)
        origin, address = launch.kernel.origins[machine["report.site"]], reporter.address
        if request == Request.INTERLEAVED:
            raise NotEmulatedError(f"an interleaved tensor map, in kernel `{launch.kernel.name}`")
        if request in (Request.LOCATE, Request.OVERHANG):
            window = int(self.core.slots.blocks["local_window"][self._place_of_the_block()])
            span = launch.configuration.threads * launch.kernel.program.local_stride
            is_local = -LOCAL_MARGIN < address - window < span + LOCAL_MARGIN
            return reporter.out_of_bounds(self.bounds.nearest(origin, address), is_local)
        if request == Request.STALLED:
            if self._memory.kind_at(reporter.polled) in ("pinned", "managed"):
                raise NotEmulatedError(f"kernel `{launch.kernel.name}` waiting for the host")
            return reporter.of_a_stall(len(self._shared) * launch.configuration.cluster_size)
        return reporter.of(request, lambda: self.bounds.find(origin, address, 1))
