"""Putting what the runtime has found into words."""

import re
import sysconfig
import zlib
from collections.abc import Callable

from rotadj_emulator._compiler.program import Site
from rotadj_emulator._device.extents import Region
from rotadj_emulator._device.kernels import Configuration, Kernel, Triple
from rotadj_emulator._device.printing import failed_assertion
from rotadj_emulator._findings import Hazard
from rotadj_emulator._ptx.module import Line
from rotadj_emulator._runtime.accesses import ATOMIC, VOLATILE, WRITES, Actor
from rotadj_emulator._runtime.records import Words
from rotadj_emulator._runtime.requests import Request
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.state import MOST_THREADS, WARP_GROUP, Block, Thread

OUT_OF_BOUNDS, MISALIGNED, RACE = "out of bounds", "misaligned", "race"
UNINITIALISED, BARRIER, TRAP = "uninitialised", "barrier", "trap"

_CAUSES = {
    # By the kind, and by whether the memory is shared.
    (OUT_OF_BOUNDS, False): "a bounds test or a mask is missing, or off by one",
    (MISALIGNED, False): "a vector access counts on an alignment that a view need not have",
    (RACE, False): "threads meet at one cell, so an atomic is needed, or a barrier is missing",
    (RACE, True): "a barrier is missing, or an atomic",
    (UNINITIALISED, False): "the memory is not cleared first",
    (UNINITIALISED, True): "a barrier is missing, or part of the tile is never filled",
    (BARRIER, False): "a barrier stands under a condition that only some threads meet",
}

_UNDEFINED = "a variable is not initialised, or a shuffle reads a lane that takes no part"
_STORIES = {
    # The kind, the story and the likely cause. `Reporter.of` gives the fields.
    Request.MISALIGNED: (MISALIGNED, "{access}; the address is no multiple of {size}"),
    Request.UNINITIALISED: (UNINITIALISED, "{access}, where nothing has been written"),
    Request.UNDEFINED_VALUE: (UNINITIALISED, "{who} writes an undefined value", _UNDEFINED),
    Request.UNDEFINED_ADDRESS: (UNINITIALISED, "{who} uses an undefined address", _UNDEFINED),
    Request.UNDEFINED_BRANCH: (UNINITIALISED, "{who} branches on an undefined value", _UNDEFINED),
    Request.RACE: (RACE, "{access}, and {other} {verb} there, {there}; nothing orders them"),
    Request.CONSTANT: (OUT_OF_BOUNDS, "{access}, which is constant", "a kernel cannot write there"),
    Request.STALE: (
        RACE, "{access} through the read-only cache, after {other} has written there, {there}",
        "`__ldg` or `const __restrict__` is used on memory that the kernel writes",
    ),
    Request.UNFENCED: (
        RACE, "{access}, and {other} has written there, {there}; no proxy fence lies between them",
        "`fence.proxy.async` is missing after the store",
    ),
    Request.LEFT_IN_FLIGHT: (
        RACE, "{who} ends while its bulk copy may still read shared memory",
        "`cp.async.bulk.commit_group` or `wait_group` is missing",
    ),
    Request.ABSENT_BLOCK: (
        RACE, "{access}, in {other_block}, which may not have started or has ended",
        "a barrier of the cluster is missing",
    ),
    Request.EARLY_END: (
        RACE, "{other} {verb} the shared memory of {block}, which may have ended",
        "a barrier of the cluster is missing",
    ),
    Request.REGISTER_IN_FLIGHT: (
        RACE, "{who} uses a register that is in flight in a `wgmma`",
        "`wgmma.commit_group` or `wait_group` is missing",
    ),
    Request.REGISTER_UNFENCED: (
        RACE, "{who} starts a `wgmma` with no fence since its registers were written",
        "`wgmma.fence` is missing",
    ),
    Request.BAD_START: (
        MISALIGNED, "{who} gives an address or a stride that is no multiple of {number} bytes",
        "a tile needs `__align__`, or its padding is uneven",
    ),
    Request.BAD_SIZE: (MISALIGNED, "{who} copies {number} bytes, which is no multiple of 16"),
    Request.BAD_TENSOR_MAP: (
        MISALIGNED, "{who} uses a tensor map that the driver would refuse",
        "its address, a stride or a row of its box is no multiple of 16 bytes, or it is no map",
    ),
    Request.ASKEW_BOX: (
        MISALIGNED, "{who} copies a box from column {number}, which is no multiple of 16 bytes",
        "a tile starts at an offset that the tensor memory unit cannot address",
    ),
    Request.NEGATIVE_BOX: (
        OUT_OF_BOUNDS, "{who} stores a box whose corner has the index {number}",
        "only a load may start before its tensor",
    ),
    Request.RAGGED_STORE: (
        OUT_OF_BOUNDS, "{who} stores a box, which overwrites {number} bytes past the end of a row",
        "a tensor map stores whole chunks of 16 bytes, and the row's length is no multiple of that",
    ),
    Request.TRAP: (TRAP, "{who} executes a trap"),
    Request.OVERFLOW: (TRAP, "{who} overflows its stack"),
    Request.ASSERT: (TRAP, "{who} fails to assert `{assertion}`"),
    Request.OUTSIDE_MASK: (BARRIER, "{who} is lane {lane}, which mask {number:#010x} leaves out"),
    Request.PASSED_BARRIER: (
        BARRIER, "{who} waits, but {other} goes past without stopping, and {verb} memory, {there}",
    ),
    Request.SKIPPED_BARRIER: (
        BARRIER, "{who} waits, but {other} parts from its warp, and never comes",
    ),
    Request.OTHER_BARRIER: (BARRIER, "{who} waits, but {other} waits at another, {there}"),
    Request.DEADLOCK: (BARRIER, "{who} waits, but {other} is stuck too, {there}"),
    Request.BARRIER_COUNT: (
        BARRIER, "{who} waits for a count of threads that is no multiple of 32",
        "a barrier counts whole warps",
    ),
    Request.NO_MBARRIER: (
        BARRIER, "{who} uses an mbarrier that has no valid count",
        "`mbarrier.init` is missing or not waited for, or its memory was overwritten",
    ),
    Request.EXTRA_ARRIVAL: (
        BARRIER, "{who} arrives at an mbarrier that expects no more arrivals in this phase",
        "its count is too small",
    ),
}  # fmt: skip

_ACTORS = {
    Actor.THREAD: "{}",
    Actor.COPY: "an asynchronous copy of {}",
    Actor.BULK_READ: "a bulk copy of {}",
    Actor.BULK_WRITE: "a bulk copy of {}",
    Actor.MBARRIER: "a bulk copy to an mbarrier of {block}",
    Actor.PRODUCT: "a `wgmma` of the threads from {first} of {block}",
}
_AWAITS = "an asynchronous operation is not waited for, or not before the barrier"
_LEAVES = re.compile(r"\b(?:return|exit)\b|^\s*[A-Z][A-Z_\d]{2,}\b", re.M)
"""A statement that ends a thread, or a macro that might."""

_HEADERS = (".h", ".hpp")
_PACKAGES = sysconfig.get_path("purelib")


class Reporter:
    """A reader of the machine at the moment of a request, which words the hazard."""

    def __init__(self, kernel: Kernel, configuration: Configuration, machine: Words) -> None:
        self._kernel, self._configuration, self._machine = kernel, configuration, machine
        self.site = kernel.program.sites[machine["report.site"]]
        self.address, thread = machine["report.address"], Words(Thread, machine["thread"])
        self.polled, self._index = thread["polling.anchor"], thread["index"]
        self._block = Words(Block, thread["block"])["number"]
        self.who = self._actor = self._name(self._index, self._block)
        if machine["signature.actor"] >= MOST_THREADS:
            self._actor = self._name(machine["signature.actor"], machine["signature.block"])

    def hazard(self, kind: str, story: str, cause: str | None = None) -> Hazard:
        """A hazard at the request's site. With no `cause`, it gets the usual one for its kind."""
        is_shared = "shared array" in story or "shared memory" in story
        cause = cause or _CAUSES.get((kind, is_shared)) or _CAUSES.get((kind, False))
        file, number = _authors_line(self.site.lines) or (None, None)
        text = self._kernel.library.module.sources.get(file or "", "")
        place, checksum = self._place(self.site), zlib.crc32(text.encode(errors="replace"))
        return Hazard(kind, self._kernel.name, place, story, file, number, cause, checksum)

    def of(self, request: Request, locate: Callable[[], Region | None]) -> Hazard | None:
        """The hazard that a request stands for. None if the source shows that there is none."""
        if request == Request.SKIPPED_BARRIER and self._may_have_returned():
            return None
        if request == Request.UNINITIALISED and self._is_cub_s_own(locate()):
            return None
        (kind, story, *cause), machine = _STORIES[request], self._machine
        fields = {"who": self.who, "lane": self._index % WARP, "size": self.site.size}
        fields |= {"number": self.address, "block": self._block_name(self._block)}
        other, other_block = machine["report.other_actor"], machine["report.other_block"]
        if "{access}" in story:
            fields["access"] = f"{self._actor} {_access(self.site)} {self._location(locate())}"
        if "{other}" in story:
            fields["other"] = self._name(other, other_block)
        if "{verb}" in story or "{there}" in story:
            site = self._kernel.program.sites[machine["report.other_site"]]
            fields |= {"verb": _verb(site), "there": self._place(site)}
        fields["other_block"] = self._block_name(other_block)
        fields["assertion"] = request == Request.ASSERT and failed_assertion(self.address)
        if request == Request.RACE and max(machine["signature.actor"], other) >= MOST_THREADS:
            cause.append(_AWAITS)
        return self.hazard(kind, story.format(**fields), *cause)

    def of_a_stall(self, resident: int) -> Hazard:
        """The hazard of a wait that nothing can end."""
        if self.site.instruction.startswith("setmaxnreg"):
            story = "for registers that no other warp gives up"
            cause = "the counts of `setmaxnreg` add up to more than the block was launched with"
        elif self.site.instruction.startswith(("mbarrier", "bar")):
            story = "for a phase that never ends"
            cause = "an arrival is missing, or a count, a number of bytes or a parity is wrong"
        elif self.address:  # In this request, that says whether any block has yet to start.
            story = f"and so do all {resident} blocks that the card holds at once"
            cause = "a block waits for one that can never be resident, so the grid is too large"
        else:
            story, cause = "for a value that no thread will write", "a flag is never set or cleared"
        return self.hazard(BARRIER, f"deadlock: {self.who} waits, {story}", cause)

    def _is_cub_s_own(self, region: Region | None) -> bool:
        """Whether CUB's own code loads shared memory. Its sort reads, and drops, a key too many."""
        lines = self.site.lines
        is_in_cub = lines and "/cub/" in lines[-1].file and not any(map(is_the_authors, lines))
        return bool(is_in_cub and region and region.array.is_shared)

    def _may_have_returned(self) -> bool:
        """Whether the source allows that a thread which skipped this barrier had returned."""
        # PTX is the same for a branch round a last barrier and for an early return.
        module, first, lines = self._kernel.library.module, self._kernel.first_line, self.site.lines
        is_the_librarys = self._kernel.conventions.is_the_librarys
        if is_the_librarys or not (first and lines and first.file == lines[-1].file):
            return True
        text = module.source(first.file)[first.number - 1 : lines[-1].number]
        is_inlined = any(map(is_the_authors, lines[:-1]))
        return is_inlined or not text or bool(_LEAVES.search("\n".join(text)))

    def out_of_bounds(self, nearest: Region | None, is_local: bool) -> Hazard:
        if is_local:
            where = "outside its local arrays"
        elif not nearest:
            where = f"at address {self.address % 2**64:#x}, where no array lives"
        elif nearest.span.holds(self.address, self.site.size):
            where = f"of an array that is on device {nearest.array.device}"
        else:
            where = self._location(nearest)
        return self.hazard(OUT_OF_BOUNDS, f"{self._actor} {_access(self.site)} {where}")

    def _block_name(self, block: int) -> str:
        return f"block {coordinates(block, self._configuration.grid)}"

    def _name(self, actor: int, block: int) -> str:
        (kind, number), whose = divmod(actor, MOST_THREADS), self._block_name(block)
        thread = f"thread {coordinates(number, self._configuration.block)} of {whose}"
        return _ACTORS[Actor(kind)].format(thread, block=whose, first=number * WARP_GROUP)

    def _location(self, region: Region | None) -> str:
        if not region:
            return "of its local memory"
        offset = self.address - region.span.start
        return f"at byte {offset} of {region.array.name} of {region.span.size} bytes"

    def _place(self, site: Site) -> str:
        place = source_line(self._kernel, site.lines)
        return "at " + (place or f"`{site.instruction}`, which has no line in the source")


def source_line(kernel: Kernel, lines: tuple[Line, ...]) -> str | None:
    """The file and the line that an instruction comes from, with the line's text."""
    return kernel.library.module.quoted(_authors_line(lines))


def _authors_line(lines: tuple[Line, ...]) -> Line | None:
    """The innermost of an instruction's lines that the user wrote, or else the outermost."""
    known = [line for line in lines if line.number]
    return next(filter(is_the_authors, known), known[-1]) if known else None


def is_the_authors(line: Line) -> bool:
    """Whether a line is the user's own, and not in a header or an installed library."""
    return not (line.file.endswith(_HEADERS) or line.file.startswith(_PACKAGES))


def _verb(site: Site) -> str:
    if site.access & ATOMIC and not (site.access & VOLATILE and site.access & WRITES):
        return "atomically updates" if site.access & WRITES else "polls"
    return "writes" if site.access & WRITES else "reads"


def _access(site: Site) -> str:
    return f"{_verb(site)} {site.size} byte{'s' * (site.size > 1)}"


def coordinates(index: int, sides: Triple) -> tuple[int, ...]:
    index = int(index)
    return index % sides[0], index // sides[0] % sides[1], index // (sides[0] * sides[1])
