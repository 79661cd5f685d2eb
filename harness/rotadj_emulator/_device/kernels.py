"""A loaded kernel: its translation, what it needs of a card, and the launches that it refuses."""

import math
import re
from contextlib import nullcontext
from functools import cache, cached_property
from operator import le
from typing import NamedTuple, NoReturn

import numpy as np

from rotadj_emulator import _cards, _findings
from rotadj_emulator._cards import MOST_REGISTERS, REGISTERS, Card
from rotadj_emulator._compiler.program import Program, Site, Variant
from rotadj_emulator._compiler.registers import CLOCKS
from rotadj_emulator._device import assembler, footprints
from rotadj_emulator._device.libraries import Library, plain_name
from rotadj_emulator._device.memory import Array
from rotadj_emulator._errors import CudaError, InternalError, NotEmulatedError, Status
from rotadj_emulator._ptx.body import Line
from rotadj_emulator._ptx.declarations import packed
from rotadj_emulator._ptx.origins import LOCAL, SHARED, Origins
from rotadj_emulator._runtime import detectors
from rotadj_emulator._runtime.accesses import ATOMIC, OBSERVES, WRITES
from rotadj_emulator._runtime.state import MOST_THREADS

Triple = tuple[int, int, int]


class Configuration(NamedTuple):
    """The shape of a launch, as `<<<>>>` or a launch's attributes give it."""

    grid: Triple
    block: Triple
    dynamic_shared: int = 0
    cluster: Triple = (1, 1, 1)
    is_cooperative: bool = False
    overlaps: bool = False
    """Whether it is a programmatic dependent launch, which may start before the last has ended."""

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)

    @property
    def is_within_limits(self) -> bool:
        """Whether any kernel could have this grid and this block."""
        sides, limits = self.grid + self.block, _cards.LONGEST_GRID + _cards.LONGEST_BLOCK
        return min(sides) > 0 and all(map(le, sides, limits)) and self.threads <= MOST_THREADS


class Use(NamedTuple):
    """How a kernel uses the memory of one set of origins."""

    origins: Origins
    accesses: frozenset[int]
    """The distinct values of `access` among its sites."""
    smallest: int
    """The size of its smallest access, in bytes."""

    @property
    def writes(self) -> bool:
        return any(access & WRITES for access in self.accesses)


class Conventions(NamedTuple):
    """What the compiler of a kernel counts on, beyond PTX. A library's adapter knows."""

    keeps_in_step: bool = False
    """Whether idle threads repeat a block's loads, beside a later store to the same place."""
    races_in_shared: bool = False
    """Whether the kernel races in shared memory, and reads it blank, only where that is safe."""
    is_the_librarys: bool = False
    """Whether a library wrote the kernel, and so answers for its races and its untried lines."""
    unnamed: str = ""
    """What marks the symbol of a shared array whose name in the source the compiler has dropped."""


class Kernel:
    """A kernel of a loaded module."""

    def __init__(self, library: Library, symbol: str) -> None:
        function = library.module.functions.get(symbol)
        if not (function and function.is_kernel):
            raise CudaError(Status.NOT_FOUND)
        self.library, self.function, self.name = library, function, plain_name(function.name)
        self.offsets, self.parameter_bytes = packed(function.parameters)
        self.dynamic_shared_limit: int | None = None
        self.largest_cluster = _cards.PORTABLE_CLUSTER
        self.required_cluster = function.dimensions("reqnctapercluster")
        self.conventions = Conventions()
        self._required_block = function.dimensions("reqntid")
        self._choice = False, False
        self._programs, self._tables = cache(self._translated), cache(self._loaded)
        self.registers = cache(self._count_registers)
        self._passed: object = None

    def prepare(self, counts: bool, records: bool) -> None:
        """Choose whether the next launch has the profiler's counters, and whether it is traced."""
        self._choice = counts, records

    @property
    def program(self) -> Program:
        """The translation that `prepare` has chosen."""
        return self._programs(*self._choice)

    def _translated(self, counts: bool, records: bool) -> Program:
        from rotadj_emulator._compiler import native

        keeps_in_step, races_in_shared, is_the_librarys, _ = self.conventions
        follows_undefined = not (keeps_in_step or is_the_librarys)
        variant = Variant(counts, keeps_in_step, not races_in_shared, follows_undefined, records)
        with _findings.setting("on_compile", nullcontext)(self.name):
            try:
                return native.program_of(self.function, self.library.module, variant)
            except NotEmulatedError as error:
                raise NotEmulatedError(f"{error.args[0]}, in kernel `{self.name}`") from None
            except Exception as error:
                raise InternalError(f"in translating `{self.name}`: {error!r}") from error

    @property
    def table(self) -> int:
        """The address of the program's table, whose handlers are loaded on first use."""
        return self._tables(self._choice)[1]

    def _loaded(self, choice: tuple[bool, bool]) -> tuple[np.ndarray, int]:
        from rotadj_emulator._compiler import native

        return (table := native.table_of(self._programs(*choice))), table.ctypes.data

    @cached_property
    def polls(self) -> bool:
        """Whether a thread of the kernel may be seen to spin."""
        sites, fences = self.program.sites, ("fence", "membar")
        return any(each.access & OBSERVES or each.instruction.startswith(fences) for each in sites)

    @cached_property
    def shows_its_order(self) -> bool:
        """Whether the order of blocks and warps may change what it gives, with no race."""
        has_atomics = any(access & ATOMIC for use in self.uses for access in use.accesses)
        return has_atomics or "vprintf" in self.library.module.text

    @cached_property
    def first_registers(self) -> int:
        """The registers that each thread starts with, as far as its directives say, or else 0."""
        if given := self.function.dimensions("maxnreg"):
            return given[0]
        if not (self.function.dimensions("maxntid") or self._required_block):
            return 0
        threads = self.most_threads * (self.function.dimensions("minnctapersm") or (1,))[0]
        return min(REGISTERS // threads // 8 * 8, MOST_REGISTERS + 1)

    @cached_property
    def stays_on_one_core(self) -> bool:
        """Whether its blocks may depend on each other. A team that fails sets this too."""
        outside = (use for use in self.uses if not use.origins <= {SHARED, LOCAL})
        has_atomics = any(access & ATOMIC for use in outside for access in use.accesses)
        return has_atomics or any(name in self.library.module.text for name in CLOCKS)

    @cached_property
    def uses(self) -> list[Use]:
        """The kernel's accesses, grouped by their origins. A site's `origin` is an index here."""
        groups: dict[Origins, list[Site]] = {}
        for site in self.program.sites:
            if site.access:
                groups.setdefault(site.origins, []).append(site)
        return [
            Use(origins, frozenset(s.access for s in sites), min(s.size for s in sites))
            for origins, sites in groups.items()
        ]

    @cached_property
    def sites(self) -> np.ndarray:
        """The bytes of the `detectors.Site` records, as they are at the start of a launch."""
        sites = self.program.sites
        records = np.zeros(len(sites), detectors.Site.dtype)
        for name in ("access", "size", "is_windowed", "needed", "bit", "beyond", "is_aligned"):
            records[name] = [getattr(site, name) for site in sites]
        records["origin"] = self.origins
        records["mode"] = [mode_of(site.access) for site in sites]
        return records.view(np.uint8)

    @cached_property
    def origins(self) -> list[int]:
        """Each site's index in `uses`."""
        numbers = {use.origins: n for n, use in enumerate(self.uses)}
        return [numbers.get(site.origins, 0) for site in self.program.sites]

    @cached_property
    def static_shared(self) -> int:
        return self.program.static_shared

    def shared_arrays(self, window: int, dynamic: int, tracked: bool) -> list[Array]:
        """One block's shared arrays. Only `tracked` ones have flags for what has been written."""
        arrays = []
        for name, size, address in self.program.shared:
            is_unnamed = self.conventions.unnamed and self.conventions.unnamed in name
            label = "a shared array" if is_unnamed else f"the shared array `{plain_name(name)}`"
            label, size = (label, size) if size else ("dynamic shared memory", dynamic)
            written = np.zeros(size, np.uint8) if tracked else None
            arrays.append(Array(window + address, size, None, written, label, is_shared=True))
        return arrays

    def _count_registers(self, card: Card) -> int:
        """Each thread's registers, as the assembler counts them, or else an estimate that fits."""
        with _findings.setting("on_compile", nullcontext)(self.name):
            text, name = self.library.module.text, self.function.name
            if assembly := assembler.assemble(text, name, card.architecture):
                return assembly.registers
        return min(max(self.program.registers, 1), MOST_REGISTERS, REGISTERS // self.most_threads)

    def occupancy(self, threads: int, dynamic: int, card: Card) -> int:
        """How many of the kernel's blocks one multiprocessor holds."""
        if not 0 < threads <= self.most_threads or dynamic > self.most_dynamic_shared:
            return 0
        shared = self.static_shared + dynamic
        return min(card.blocks_by_limit(threads, self.registers(card), shared).values())

    def resident(self, configuration: Configuration, card: Card) -> int:
        """How many of a launch's clusters the card holds at once."""
        blocks = self.occupancy(configuration.threads, configuration.dynamic_shared, card)
        return blocks * card.multiprocessors // configuration.cluster_size

    def largest_block(self, card: Card) -> int:
        """The most threads in a block that the kernel's bounds and its registers allow."""
        sizes, registers = range(self.most_threads, 0, -32), self.registers(card)
        return next(n for n in sizes if card.blocks_by_limit(n, registers, 0)["registers"])

    @property
    def most_dynamic_shared(self) -> int:
        default = _cards.SHARED_BYTES - self.static_shared
        return default if self.dynamic_shared_limit is None else self.dynamic_shared_limit

    @cached_property
    def most_threads(self) -> int:
        bounds = self.function.dimensions("maxntid") or self._required_block
        return int(np.prod(bounds)) if bounds else MOST_THREADS

    def check(self, configuration: Configuration, card: Card) -> None:
        """Refuse a launch that a real card would."""
        asked = configuration, self.dynamic_shared_limit, self.largest_cluster
        if asked == self._passed:
            return
        grid, block, dynamic_shared, cluster, is_cooperative, _ = configuration
        threads = configuration.threads
        fits = threads <= self.most_threads and dynamic_shared <= self.most_dynamic_shared
        if not (fits and configuration.is_within_limits and self._required_block in ((), block)):
            shape = f"{grid} blocks of {block} threads, with {dynamic_shared} dynamic shared bytes"
            self._refuse(Status.INVALID_VALUE, f"is launched past a limit: {shape}")
        is_small = configuration.cluster_size <= (self.largest_cluster if card.has_clusters else 1)
        divides = all(side and size % side == 0 for size, side in zip(grid, cluster, strict=True))
        if not (is_small and divides and self.required_cluster in ((), cluster)):
            self._refuse(Status.INVALID_CLUSTER_SIZE, f"cannot run {grid} in clusters of {cluster}")
        # Any count of registers fits 256 threads, and the assembler keeps to a kernel's bounds.
        is_sure = threads <= 256 or self.most_threads < MOST_THREADS or self._required_block
        if not (is_sure or self.conventions.is_the_librarys) and threads > self.largest_block(card):
            need = f"needs {self.registers(card)} registers for each of {threads} threads"
            self._refuse(Status.LAUNCH_OUT_OF_RESOURCES, f"{need}, and a block has {REGISTERS}")
        if is_cooperative:
            most = self.resident(configuration, card) * configuration.cluster_size
            if math.prod(grid) > most:
                need = f"has {math.prod(grid)} cooperative blocks, and the card holds {most}"
                self._refuse(Status.COOPERATIVE_LAUNCH_TOO_LARGE, need)
        self._passed = asked

    @cached_property
    def first_line(self) -> Line | None:
        """Where the kernel's source begins, as far as its instructions show."""
        found = re.search(r"\.loc\s+(\d+)\s+([1-9]\d*)", self.function.body)
        return Line(self.function.files.get(int(found[1]), ""), int(found[2])) if found else None

    def _refuse(self, status: Status, reason: str) -> NoReturn:
        place = self.library.module.quoted(self.first_line)
        where = f", at {place}," if place else ""
        raise _findings.refused(status, f"kernel `{self.name}`{where} {reason}")


def mode_of(access: int) -> int:
    """What a site's access adds to a footprint."""
    if access & ATOMIC:
        return footprints.UPDATED if access & WRITES else footprints.POLLED
    return footprints.WRITTEN if access & WRITES else footprints.READ
