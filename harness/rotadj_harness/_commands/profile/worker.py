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


def count(link: Link, target: Target, case: object, size: int) -> tuple[Verdict, Columns, list]:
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
    columns: Columns = {"least_bytes": call.least_bytes, "configuration": str(tuning)}
    return verdict, columns, list(_story(profile, columns, size / WARP, target.subject.unit))


def _story(profile: Profile, columns: Columns, warps: float, unit: str) -> Iterator[str]:
    """Tell of the launches of one call, and add their counts to `columns`.

    The registers are those of the kernel that needs most, and the occupancy is the costliest's.
    """
    least, assemblies = columns["least_bytes"], {c: assemble(*c) for c in set(profile.launches)}
    kernels = [ProfiledKernel(run, assemblies[run.ptx, run.symbol], least) for run in profile.runs]
    assembly = max(filter(None, assemblies.values()), default=None)
    main, count = max(kernels, key=lambda kernel: kernel.least_clocks), len(profile.launches)
    executed = [each for run in profile.runs for each in run.instructions]
    moved, flops = sum(e.l2_bytes for e in executed), sum(e.tensor_flops for e in executed)
    findings = list(map(str, findings_of(kernels)))[:MOST_FINDINGS]
    columns |= profile.total._asdict() | (assembly._asdict() if assembly else {})
    columns |= {"launches": count, "l2_bytes": moved, "tensor_flops": flops}
    columns |= {"occupancy": main.occupancy.share, "occupancy_limit": main.occupancy.limit}
    columns["findings"] = " | ".join(findings)

    registers, spilled = assembly or (0, 0)
    spills = f", {spilled} bytes spilled" * bool(spilled)
    yield f"{count} launch{'es' * (count != 1)}, {registers or 'unknown'} registers{spills}"
    if columns["configuration"]:
        yield f"the autotuner drew {columns['configuration']}"
    limit = "" if main.occupancy.share == 1 else f", limited by {main.occupancy.limit}"
    yield f"occupancy {main.occupancy.share:.0%}{limit}"
    instructions, lines, sectors, passes = (each / warps for each in profile.total)
    accesses = f"{lines:.1f} global lines ({sectors:.1f} sectors), {passes:.1f} shared passes"
    yield f"for each {WARP} {unit}: {instructions:.1f} instructions, {accesses}"
    times = moved / (least or 1)
    yield f"{moved:,} bytes go through L2, {times:.2f} times the least that it must move"
    if flops:
        yield f"the tensor cores do {flops:,} floating-point operations"
    clocks = profile.total.clocks(least, main.rates) | {"L2": moved / main.rates.l2_bytes}
    clocks["the tensor cores"] = sum(kernel.tensor_clocks for kernel in kernels)
    tightest, memory = max(clocks, key=clocks.__getitem__), clocks["memory"] or 1
    ratios = ", ".join(f"{name} {need / memory:.2f}" for name, need in clocks.items() if need)
    card = main.run.card.name.upper()
    yield f"an {card} would be bound by {tightest} (demand, over that on memory: {ratios})"
    by_cost = sorted(profile.by_line.items(), key=lambda each: -max(each[1].clocks(0).values()))
    for place, own in by_cost[:COSTLIEST_LINES]:
        share = (own.global_lines + own.shared_passes) / warps
        yield f"{own.instructions / warps:7.1f} instructions {share:6.1f} accesses  {place}"
    yield "findings, the costliest first:" if findings else "no findings"
    yield from (f"  {n}. {finding}" for n, finding in enumerate(findings, start=1))
