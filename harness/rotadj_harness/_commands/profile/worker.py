"""The worker's side of a profile: one call, counted, and told in numbers and in words."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from rotadj_emulator import NotEmulatedError
from rotadj_emulator.profiling import Profile, assemble, profiling
from rotadj_harness._commands.profile.advice import WARP, ProfiledKernel, findings_of
from rotadj_harness._core.guards import HazardSeen, raise_findings, sanitized
from rotadj_harness._core.workers import Link
from rotadj_harness._kernels.triton_control import noting_choices
from rotadj_harness._targets.target import Target
from rotadj_harness._timing.measurement import Verdict

COSTLIEST_LINES, MOST_FINDINGS = 5, 8

Columns = dict[str, Any]


def count(
    link: Link, target: Target, case: object, elements: int
) -> tuple[Verdict, Columns, list[str]]:
    """Profile one call. Only a right result gets columns for its row, and lines to print."""
    with link.watch(), sanitized(sanitize=False):
        if isinstance(call := target.settle().timed(case, target.home, nullcontext()), Verdict):
            return call, {}, []
        try:
            call.restore()
            if not target.subject.is_trusted:  # A first call may tune, or fill a cache.
                call()
                call.restore()
            with profiling() as profile, noting_choices() as tuning:
                result = call()
            raise_findings()
        except (HazardSeen, NotEmulatedError) as error:
            return Verdict.of(error), {}, []
    if not (verdict := call.judge(result)).is_timed:
        return verdict, {}, []
    if not profile.launches:
        return Verdict("skip", "it ran only torch's own operations, which are not counted"), {}, []
    summary = _Summary(profile, call.least_bytes, str(tuning))
    return verdict, summary.columns(), list(summary.story(elements / WARP, target.subject.unit))


class _Summary:
    """The launches of one call.

    The registers are those of the kernel that needs most, and the occupancy is the costliest's.
    """

    def __init__(self, profile: Profile, least_bytes: int, configuration: str) -> None:
        self._profile, self._least_bytes, self._configuration = profile, least_bytes, configuration
        assemblies = {code: assemble(*code) for code in set(profile.launches)}
        kernels = [
            ProfiledKernel(r, assemblies[r.ptx, r.symbol], least_bytes) for r in profile.runs
        ]
        self._assembly = max(filter(None, assemblies.values()), default=None)
        self._main = max(kernels, key=lambda kernel: kernel.least_clocks)
        executed = [each for run in profile.runs for each in run.instructions]
        self._l2_bytes = sum(each.l2_bytes for each in executed)
        self._tensor_flops = sum(each.tensor_flops for each in executed)
        self._tensor_clocks = sum(kernel.tensor_clocks for kernel in kernels)
        self._findings = list(map(str, findings_of(kernels)))[:MOST_FINDINGS]

    def columns(self) -> Columns:
        return {
            "launches": len(self._profile.launches),
            **self._profile.total._asdict(),
            **(self._assembly._asdict() if self._assembly else {}),
            "least_bytes": self._least_bytes,
            "l2_bytes": self._l2_bytes,
            "tensor_flops": self._tensor_flops,
            "occupancy": self._main.occupancy.share,
            "occupancy_limit": self._main.occupancy.limit,
            "configuration": self._configuration,
            "findings": " | ".join(self._findings),
        }

    def story(self, warps: float, unit: str) -> Iterator[str]:
        profile, main, (registers, spilled) = self._profile, self._main, self._assembly or (0, 0)
        launches = f"{len(profile.launches)} launch{'es' * (len(profile.launches) != 1)}"
        spills = f", {spilled} bytes spilled" * bool(spilled)
        yield f"{launches}, {registers or 'unknown'} registers{spills}"
        if self._configuration:
            yield f"the autotuner drew {self._configuration}"
        limit = "" if main.occupancy.share == 1 else f", limited by {main.occupancy.limit}"
        yield f"occupancy {main.occupancy.share:.0%}{limit}"
        instructions, lines, sectors, passes = (each / warps for each in profile.total)
        yield (
            f"for each {WARP} {unit}: {instructions:.1f} instructions,"
            f" {lines:.1f} global lines ({sectors:.1f} sectors), {passes:.1f} shared passes"
        )
        moved, times = self._l2_bytes, self._l2_bytes / (self._least_bytes or 1)
        yield f"{moved:,} bytes go through L2, {times:.2f} times the least that it must move"
        if self._tensor_flops:
            yield f"the tensor cores do {self._tensor_flops:,} floating-point operations"
        clocks = profile.total.clocks(self._least_bytes, main.rates)
        clocks |= {"L2": moved / main.rates.l2_bytes, "the tensor cores": self._tensor_clocks}
        tightest, memory = max(clocks, key=clocks.__getitem__), clocks["memory"] or 1
        ratios = ", ".join(f"{name} {need / memory:.2f}" for name, need in clocks.items() if need)
        card = main.run.card.name.upper()
        yield f"an {card} would be bound by {tightest} (demand, over that on memory: {ratios})"
        by_cost = sorted(profile.by_line.items(), key=lambda each: -max(each[1].clocks(0).values()))
        for place, own in by_cost[:COSTLIEST_LINES]:
            accesses = (own.global_lines + own.shared_passes) / warps
            yield f"{own.instructions / warps:7.1f} instructions {accesses:6.1f} accesses  {place}"
        yield "findings, the costliest first:" if self._findings else "no findings"
        yield from (f"  {n}. {finding}" for n, finding in enumerate(self._findings, start=1))
