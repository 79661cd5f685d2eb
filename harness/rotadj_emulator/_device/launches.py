"""One launch, and the answers to what its native code asks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rotadj_emulator._cards import CARD_NAMES, CARDS, Card
from rotadj_emulator._device import footprints, printing
from rotadj_emulator._device.extents import Bounds, View
from rotadj_emulator._device.hazards import RACE, UNINITIALISED, Witness
from rotadj_emulator._device.kernels import Configuration, Kernel
from rotadj_emulator._device.memory import Array, Memory
from rotadj_emulator._device.operations import Touch
from rotadj_emulator._device.rooms import Rooms
from rotadj_emulator._device.shadows import Shadow, ShadowPool
from rotadj_emulator._errors import KernelFault, NotEmulatedError, Status
from rotadj_emulator._findings import Hazard
from rotadj_emulator._runtime import state
from rotadj_emulator._runtime.records import Words
from rotadj_emulator._runtime.state import LOCAL_BYTES, MOST_THREADS, Request

MOST_EXTENTS = 2**18

_FATAL = {
    Request.ASSERT: Status.ASSERT,
    Request.TRAP: Status.LAUNCH_FAILED,
    Request.OVERFLOW: Status.LAUNCH_FAILED,
}
"""The requests that trap, with the status that all later work fails with."""
_HOPELESS = Request.STALLED, Request.BAD_TENSOR_MAP
"""The requests after which a launch cannot go on.

Like an illegal access, they spoil no later call.
"""


class Options(NamedTuple):
    """How launches are run and watched."""

    sanitizes: bool = True
    """Whether races and uninitialised memory are looked for."""
    last_blocks: int | None = None
    """How many of the grid's last blocks are run, or None for all."""
    tallied: Callable[["Launch", np.ndarray], None] | None = None
    """A function that gets the `counters.Tally` of each instruction after each launch."""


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
    """The arrays that a launch in a graph was given.

    Temporaries are freed before the graph runs.
    """


class Equipment(NamedTuple):
    """The memory and the records that the engine keeps from one launch to the next."""

    machine: Words
    """The words of the `state.Machine`, by name."""
    memory: Memory
    rooms: Rooms
    shadows: ShadowPool
    extents: np.ndarray


class Run:
    """A launch in progress. It answers the native code's requests, and gathers the hazards."""

    def __init__(self, launch: Launch, equipment: Equipment) -> None:
        self._launch, self._equipment, self._machine = launch, equipment, equipment.machine
        self.sites, memory = launch.kernel.sites.copy(), equipment.memory
        arguments = launch.kernel, launch.parameters, launch.views
        self.bounds = Bounds(*arguments, memory, launch.device, memory.retired(launch.captured))
        self._shared: list[list[Array]] = []
        """The shared arrays of each room."""
        self._shadows: dict[Array, Shadow] = {}
        self._hazards: list[Hazard] = []
        self._races: set[frozenset[object]] = set()
        self._open_a_room()
        self.bounds.shared = self._shared[0]

    def answer(self, request: Request) -> bool:
        """Deal with a request, and return whether the launch goes on."""
        launch = self._launch
        if request == Request.PRINT:
            printing.printf(self._machine["report.address"])
        elif request == Request.ROOM:
            # Each multiprocessor holds a block at least, and counting registers takes time.
            rooms, size = len(self._shared), launch.configuration.cluster_size
            is_sure = (rooms + 1) * size <= launch.card.multiprocessors
            if is_sure or rooms < launch.kernel.resident(launch.configuration, launch.card):
                self._open_a_room()
            else:
                self._machine["is_full"] = True
        elif request not in (Request.DONE, Request.PAUSE) and not self._is_mirrored(request):
            self._enter_the_room()
            if not (request == Request.LOCATE and self._locate()):
                self._hazards += filter(None, [self._hazard(request)])
        if request in _FATAL:
            raise KernelFault(_FATAL[request])
        return request != Request.DONE and request not in _HOPELESS

    def distinct_hazards(self) -> list[Hazard]:
        """The launch's hazards. A read that races with the first write is one fault, not two."""
        races = " ".join(str(each) for each in self._hazards if each.kind == RACE)
        return [h for h in self._hazards if not (h.kind == UNINITIALISED and h.place in races)]

    def touches(self) -> list[Touch]:
        """What the launch has done to each array, for the races between streams."""
        found = []
        for array, shadow in self._shadows.items():
            if shadow.touched is not None and (
                owner := self._equipment.memory.allocations.at(array.start)
            ):
                offset = array.start - owner.start
                footprint = footprints.of_cells(
                    array.start, offset, array.size, shadow.deeds, shadow.touched, shadow.shift
                )
                found.append(Touch(owner.history, footprint))
        return found

    def _open_a_room(self) -> None:
        launch, rooms, number = self._launch, self._equipment.rooms, len(self._shared)
        size, threads = launch.configuration.cluster_size, launch.configuration.threads
        rooms.open(
            number, size, threads, launch.kernel.program.stack_bytes, launch.options.sanitizes
        )
        windows = rooms.blocks["shared_window"][number * size :][:size].tolist()
        dynamic, tracked = launch.configuration.dynamic_shared, self._watches(is_shared=True)
        arrays = (launch.kernel.shared_arrays(window, dynamic, tracked) for window in windows)
        self._shared.append([array for each in arrays for array in each])
        self._machine["rooms"] = number + 1

    def _place_of_the_block(self) -> int:
        blocks = self._equipment.rooms.blocks
        return (self._machine["block"] - self._machine["blocks"]) // blocks.itemsize

    def _enter_the_room(self) -> None:
        """Point the bounds at the shared arrays of the running block's cluster."""
        room = self._place_of_the_block() // self._launch.configuration.cluster_size
        self.bounds.shared = self._shared[room]

    def _watches(self, is_shared: bool) -> bool:
        is_excused = is_shared and self._launch.kernel.conventions.races_in_shared
        return self._launch.options.sanitizes and not is_excused

    def _is_mirrored(self, request: Request) -> bool:
        """Whether a request is a race between two lines that has been seen, from either side."""
        if request != Request.RACE:
            return False
        sites, names = self._launch.kernel.program.sites, ("report.site", "report.other_site")
        pair = frozenset(sites[self._machine[name]].lines for name in names)
        is_known = pair in self._races
        self._races.add(pair)
        return is_known

    def _locate(self) -> bool:
        """Add the extent that the waiting access lies in, if it is legal."""
        site = self.sites[self._machine["report.site"]]
        origin, address = int(site["origin"]), self._machine["report.address"]
        reach = self.bounds.find(origin, address, size := self._machine["report.size"])
        if site["access"] & state.OVERHANGS:
            ends = (self.bounds.find(origin, at, 1) for at in (address, address + size - 1))
            reach = reach or next(filter(None, ends), None)
        if not reach:
            return False
        if (count := self._machine["extent_count"]) == MOST_EXTENTS:
            raise NotEmulatedError(f"a launch that touches over {MOST_EXTENTS} arrays")
        array, span = reach
        flags = array.written
        written = 0 if flags is None else flags.ctypes.data + span.start - array.start
        # The values are in the order of the fields of `state.Extent`.
        kind = span.start, span.stop, origin, written, array.is_shared, array.is_constant
        self._equipment.extents[count] = *kind, *self._shadow_of(array).fields(array, span), 0
        self._machine["extent_count"] = count + 1
        return True

    def _shadow_of(self, array: Array) -> Shadow:
        if array not in self._shadows:
            self._shadows[array] = Shadow()
            if self._watches(array.is_shared):
                has_stamps = array.is_shared or not self._launch.kernel.conventions.is_the_librarys
                uses = self.bounds.uses_of(array)
                self._shadows[array] = self._equipment.shadows.take(array, uses, has_stamps)
        return self._shadows[array]

    def _hazard(self, request: Request) -> Hazard | None:
        machine, launch = self._machine, self._launch
        witness = Witness(launch.kernel, launch.configuration, machine)
        origin, address = int(self.sites[machine["report.site"]]["origin"]), witness.address
        if request == Request.INTERLEAVED:
            raise NotEmulatedError(f"an interleaved tensor map, in kernel `{launch.kernel.name}`")
        if request in (Request.LOCATE, Request.OVERHANG):
            window = int(self._equipment.rooms.blocks["local_window"][self._place_of_the_block()])
            is_local = -LOCAL_BYTES < address - window < MOST_THREADS * LOCAL_BYTES
            return witness.out_of_bounds(self.bounds.nearest(origin, address), is_local)
        if request == Request.STALLED:
            if self._equipment.memory.kind_at(witness.polled) in ("pinned", "managed"):
                raise NotEmulatedError(f"kernel `{launch.kernel.name}` waiting for the host")
            return witness.of_a_stall(len(self._shared) * launch.configuration.cluster_size)
        return witness.of(request, lambda: self.bounds.find(origin, address, 1))
