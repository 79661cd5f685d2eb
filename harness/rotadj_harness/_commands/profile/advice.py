"""A profile's findings in words, the costliest first.

Each finding is priced in the clocks that it wastes, beside those that the kernel would need with
no waste at all. The prices only set the order, and hide what is slight. They are no times.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rotadj_emulator.profiling import Assembly, Executed, Occupancy, Rates, Run
from rotadj_harness._results.rows import grouped

WARP, SECTOR_BYTES = 32, 32
SLIGHT = 0.05
"""A finding that wastes less than this share of the call is left out."""
WASTEFUL = 1.5
"""An access is reported if it takes so many times the sectors or the passes that it needs."""
FEW_WARPS, ENOUGH_WARPS = 24, 32
"""The warps on a multiprocessor below which occupancy is reported, and that hide memory latency."""
LAUNCH_CLOCKS = 4000
"""About the clocks of the shortest launch. More blocks cannot make a kernel faster than this."""


class Waste(NamedTuple):
    """One inefficiency: its description, its source line, and the clocks that it wastes."""

    words: str
    place: str
    clocks: float

    def __str__(self) -> str:
        return f"{self.words}, at {self.place}"


class ProfiledKernel:
    """One kernel of the call, with what the assembler says of it."""

    def __init__(self, run: Run, assembly: Assembly | None, least_bytes: int) -> None:
        self.run, self.assembly, self.rates = run, assembly, Rates.of(run.card)
        self.occupancy: Occupancy = run.occupancy(assembly.registers if assembly else None)
        self.busy = min(run.blocks, run.card.multiprocessors)
        """How many multiprocessors get a block."""
        self.tensor_clocks = self.sum(lambda each: each.tensor_clocks(self.rates))
        self.least_bytes = min(least_bytes, self.sum(lambda each: each.used_bytes))
        issuing = self.sum(lambda each: each.lanes) / WARP / self.rates.instructions
        in_l1 = self.sum(lambda each: each.least_sectors / 4 + each.least_passes)
        moving = self.least_bytes / self.rates.memory_bytes
        self.least_clocks = max(moving, issuing, in_l1, self.tensor_clocks)
        """The clocks that the tightest resource needs with no waste, over all multiprocessors."""

    def sum(self, count: Callable[[Executed], float]) -> float:
        return sum(map(count, self.run.instructions))

    def most(self, count: Callable[[Executed], float]) -> str:
        """The source line whose instructions have the largest total `count`."""
        lines = grouped(self.run.instructions, lambda each: each.place)
        return max(lines, key=lambda place: (_is_known(place), sum(map(count, lines[place]))))

    @property
    def fullest(self) -> Executed:
        """The instruction at which most registers are in use."""
        return max(self.run.instructions, key=lambda e: (_is_known(e.place), e.live_words))


def findings_of(kernels: Sequence[ProfiledKernel]) -> list[Waste]:
    whole, found = sum(kernel.least_clocks / kernel.busy for kernel in kernels), []
    for kernel in kernels:
        for rule in RULES:
            own = (each._replace(clocks=each.clocks / kernel.busy) for each in rule(kernel))
            found += [each for each in own if each.clocks >= SLIGHT * whole]
        found += _too_few_blocks(kernel, whole)
    costliest = sorted(found, key=lambda finding: -finding.clocks)
    return [same[0] for same in grouped(costliest, str).values()]


def _strided_accesses(kernel: ProfiledKernel) -> Iterator[Waste]:
    for (place, is_load), own in _by_line(filter(_is_strided, kernel.run.instructions)):
        used = sum(each.used_bytes for each in own) / sum(each.sectors for each in own)
        in_l1 = sum(each.lines - each.least_sectors / 4 for each in own)
        in_l2 = sum(map(_spare_l2_bytes, own)) / kernel.rates.l2_bytes
        words = f"{used:.0f} of each {SECTOR_BYTES} bytes {'loaded' if is_load else 'stored'}"
        yield Waste(f"{words} are used: the access is strided", place, max(in_l1, in_l2))


def _repeated_traffic(kernel: ProfiledKernel) -> Iterator[Waste]:
    """Find needless L2 traffic: blocks that load the same bytes, or sectors stored in parts."""

    def own_bytes(each: Executed) -> int:
        return each.l2_bytes - _spare_l2_bytes(each) * _is_strided(each)

    moved = kernel.sum(own_bytes)
    if moved >= WASTEFUL * kernel.least_bytes > 0:
        times = kernel.sum(lambda each: each.l2_bytes) / kernel.least_bytes
        words = f"{times:.1f} times the bytes that it needs go through L2"
        clocks = moved / kernel.rates.l2_bytes - kernel.least_clocks
        yield Waste(words, kernel.most(own_bytes), clocks)


def _bank_conflicts(kernel: ProfiledKernel) -> Iterator[Waste]:
    conflicting = (e for e in kernel.run.instructions if e.passes >= WASTEFUL * e.least_passes > 0)
    for (place, _), own in _by_line(conflicting):
        passes, least = sum(each.passes for each in own), sum(each.least_passes for each in own)
        ways = round(passes / least)
        words = f"{'an' if ways in (8, 11, 18) else 'a'} {ways}-way bank conflict in shared memory"
        yield Waste(words, place, passes - least)


def _spills(kernel: ProfiledKernel) -> Iterator[Waste]:
    """Find registers and arrays that spill to local memory, which is written through to L2.

    The assembler's spills are not in the PTX, so they are taken to happen as often as the
    instruction that needs most registers.
    """
    if kernel.assembly and (spilled := kernel.assembly.spilled_bytes):
        fullest = kernel.fullest
        clocks = spilled * WARP * fullest.executions / kernel.rates.l2_bytes
        if kernel.occupancy.limit == "registers":  # The spills explain the low occupancy too.
            clocks += sum(each.clocks for each in _low_occupancy(kernel))
        words = f"{kernel.assembly.registers} registers are too few, and spills move"
        clocks = max(clocks, SLIGHT * 2 * kernel.least_clocks)
        yield Waste(f"{words} {spilled} bytes", fullest.place, clocks)
    if local := kernel.sum(lambda each: each.local_bytes):
        words = "an array spills to local memory, as one with a varying index does"
        yield Waste(words, kernel.most(lambda e: e.local_bytes), local / kernel.rates.l2_bytes)


def _low_occupancy(kernel: ProfiledKernel) -> Iterator[Waste]:
    """Find too few warps on a multiprocessor, unless the kernel keeps the tensor cores busy.

    Such a kernel has few warps by design.
    """
    (blocks, warps, limit), run = kernel.occupancy, kernel.run
    if not 0 < warps < FEW_WARPS or kernel.tensor_clocks >= kernel.least_clocks:
        return
    if limit == "registers" and kernel.assembly:
        cause, place = f"{kernel.assembly.registers} registers leave", kernel.fullest.place
    else:
        cause = f"{run.shared_bytes} bytes of shared memory leave"
        place = kernel.most(lambda each: each.passes)
    held = f"{'one block' if blocks == 1 else f'{blocks} blocks'} of {run.threads} threads"
    words = f"low occupancy: {cause} {held} on a multiprocessor"
    yield Waste(words, place, kernel.least_clocks * (ENOUGH_WARPS / warps - 1))


def _divergence(kernel: ProfiledKernel) -> Iterator[Waste]:
    """Find idle lanes, and put them down to the last branch that more lanes came to."""
    branches, after = list[Executed](), dict[str | None, list[Executed]]()
    for each in kernel.run.instructions:
        lanes = each.lanes / each.executions
        if lanes * WASTEFUL <= WARP:
            wider = (b.place for b in reversed(branches) if b.lanes / b.executions > lanes + 1)
            after.setdefault(next(wider, None), []).append(each)
        if each.name.startswith("brx") or (each.is_guarded and each.name[:3] in ("bra", "ret")):
            branches.append(each)
    for place, own in after.items():
        lanes, executions = sum(each.lanes for each in own), sum(each.executions for each in own)
        words = f"{lanes / executions:.0f} of a warp's {WARP} lanes work"
        words = f"divergence: {words} after a branch" if place else f"small blocks: {words}"
        clocks = (executions - lanes / WARP) / kernel.rates.instructions
        yield Waste(words, place or kernel.most(lambda each: each.executions), clocks)


def _too_few_blocks(kernel: ProfiledKernel, whole: float) -> Iterator[Waste]:
    blocks, count = kernel.run.blocks, kernel.run.card.multiprocessors
    now, at_best = kernel.least_clocks / kernel.busy, kernel.least_clocks / count
    if now - at_best >= whole / 4:
        words = f"too few blocks: a grid of {blocks} leaves {count - blocks} of {count}"
        clocks = max(now, LAUNCH_CLOCKS) - max(at_best, LAUNCH_CLOCKS)
        yield Waste(f"{words} multiprocessors idle", kernel.most(lambda e: e.executions), clocks)


RULES = _strided_accesses, _repeated_traffic, _bank_conflicts, _spills, _low_occupancy, _divergence
"""The rules that find waste. Each prices it in the clocks of all multiprocessors together."""


def _is_strided(each: Executed) -> bool:
    return each.sectors >= WASTEFUL * each.least_sectors > 0


def _spare_l2_bytes(each: Executed) -> int:
    return max(each.l2_sectors - each.least_sectors, 0) * SECTOR_BYTES


def _is_known(place: str) -> bool:
    return not place.startswith("no line")


def _by_line(accesses: Iterable[Executed]) -> Iterable[tuple[tuple[str, bool], list[Executed]]]:
    """Group accesses by source line, and by whether they are loads."""
    return grouped(accesses, lambda e: (e.place, e.name.startswith(("ld", "cp")))).items()
