"""`rotadj bench`, on the parent's side. The pytest-benchmark suite takes the same steps."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rotadj_harness._commands.bench.worker import BenchWorker
from rotadj_harness._core.terminal import UsageError, complain, exit_status, joined, plain, say
from rotadj_harness._core.workers import Worker, WorkerError
from rotadj_harness._results import machine, text
from rotadj_harness._results.page import write_page
from rotadj_harness._results.rows import COPY, FAILURES, TIMED, YARDSTICKS, BenchRow, QualityRow
from rotadj_harness._results.writing import Table, run_folder
from rotadj_harness._targets.finding import Finder
from rotadj_harness._targets.subjects import AnyWorkload, Choices
from rotadj_harness._targets.target import Target
from rotadj_harness._timing.clocks import Timing
from rotadj_harness._timing.measurement import Verdict
from rotadj_harness._timing.sampler import Burst, estimate, interleave

LEAST_PACE = 0.6  # The messages take time too, and more of it on a busy machine.


def bench(options: argparse.Namespace) -> int:
    with BenchRun(options) as run:
        for workload in run.workloads:
            say(run.progress(workload))
            run.measure(workload)
    print(run.conclude())
    ran = any(row.status in TIMED and not row.is_yardstick for row in run.table.rows)
    failed = any(row.status in FAILURES for row in run.table.rows)
    if not (ran or failed):
        complain("nothing ran")
    return exit_status(failed, run.found.wrong or not ran)


class BenchRun(ExitStack):
    """A benchmark run, which measures one workload at a time and saves the rows.

    Everything that can be refused is refused on construction, before any work.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options, self.folder = options, run_folder(options.out)
        with ExitStack() as unless_refused:
            self.table: Table[BenchRow] = unless_refused.enter_context(Table(self.folder, BenchRow))
            finder = Finder(self.folder, options.timeout, "never", Choices.of(options))
            self.found = finder.find(options.backends)
            self.workloads = self._with_takers(contenders := self._line_up())
            """Each workload, with the contenders that take part in it."""
            self.push(unless_refused.pop_all())
        self._workers: dict[Target, Worker] = {}
        for each in contenders:
            how = each.log(self.folder, "bench"), options.timeout, each.preparation
            self._workers[each] = self.enter_context(Worker(*how, BenchWorker))
        self._hung: set[Target] = set()
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rotadj-")))
        self._facts = machine.describe()

    def progress(self, workload: AnyWorkload) -> str:
        number = list(self.workloads).index(workload) + 1
        return f"[{number}/{len(self.workloads)}] {workload.setting}"

    def measure(self, workload: AnyWorkload) -> dict[Target, tuple[BenchRow, list[float]]]:
        """Check and time one case, and save each contender's row. Return it with its samples."""
        present = self.workloads[workload]
        case = present[0].subject.case(workload, self._scratch)
        verdicts = {each: self._enter(each, case, workload.threads) for each in present}
        bursts = {each: list[Burst]() for each in present}
        # A pace is a burst's time by the worker's clock, over its time by this process's.
        paces = dict.fromkeys(present, 0.0)

        def sample(contender: Target) -> Timing | None:
            start, reply = time.perf_counter(), self._ask(contender, BenchWorker.sample)
            if isinstance(reply, Verdict):
                verdicts[contender] = reply
                return None
            paces[contender] = max(paces[contender], reply.span / (time.perf_counter() - start))
            bursts[contender].append(reply)
            return reply.sample

        fit = {each: partial(sample, each) for each in present if verdicts[each].is_timed}
        interleave(fit, self.options.budget * workload.budget_share)
        for each in present:
            if verdicts[each].is_timed and paces[each] < LEAST_PACE:  # That would fake its times.
                slow = f"its process's clock runs at {paces[each]:.0%} of the true speed"
                verdicts[each] = Verdict("fail", slow)
            if verdicts[each].is_timed:
                verdicts[each] = self._ask(each, BenchWorker.finish)
            if self._workers[each].alive:
                self._ask(each, BenchWorker.leave)
        rows = [self._row(each, workload, verdicts[each], bursts[each]) for each in present]
        rows = [_with_ratios(row, rows) for row in rows]
        if not self.table.rows:
            machine.record_run(self.folder, self._facts, self.found.hashes)
        self.table.add(*rows)
        samples = ([burst.sample.seconds for burst in own] for own in bursts.values())
        return dict(zip(present, zip(rows, samples, strict=True), strict=True))

    def conclude(self) -> str:
        """Write the remaining files, and return the tables as text."""
        if not self.table.rows:
            return ""
        subjects = {each.subject.family: each.subject for each, *_ in self.workloads.values()}
        quality: list[QualityRow] = []
        if not (self.folder / QualityRow.FILE).exists():
            with Table(self.folder, QualityRow) as table:
                quality += (row for each in subjects.values() for row in each.quality(self.options))
                table.add(*quality)
        files = plain(f"The table is {self.table.path}, and the report {write_page(self.folder)}")
        return text.conclusion(self.table.rows, quality, files)

    def _line_up(self) -> list[Target]:
        """The contenders, peers included."""
        options = self.options
        targets = [t for t in self.found.targets if options.backends or t.name != "reference"]
        targets = [t for t in targets if not options.device or t.hardware in options.device]
        if taken := [target.name for target in targets if target.name.lower() in YARDSTICKS]:
            hint = "register the backend under another"
            raise UsageError(f"the name {taken[0]!r} belongs to a peer; {hint}")
        running = (target for target in targets if not target.status)
        peers = [Target(*peer) for t in running for peer in t.subject.peers(t.device, options)]
        return [*targets, *{(p.subject.family, p.name, p.hardware): p for p in peers}.values()]

    def _with_takers(self, contenders: list[Target]) -> dict[AnyWorkload, list[Target]]:
        takers = {}
        for family in dict.fromkeys(each.subject.family for each in contenders):
            own = [each for each in contenders if each.subject.family == family]
            running = sum(not each.status for each in own)
            for workload in own[0].subject.workloads(self.options, max(running, 2)):
                takers[workload] = [each for each in own if each.subject.takes(workload)]
        return {workload: own for workload, own in takers.items() if own}

    def _enter(self, contender: Target, case: object, threads: int) -> Verdict:
        """Set a contender up for a case in its worker, and return the verdict on its first call."""
        if contender.status:
            return Verdict(contender.status, contender.reason)
        if contender in self._hung:
            return Verdict("skip", "not tried after a timeout")
        return self._ask(contender, BenchWorker.enter, contender, case, threads)

    def _ask(self, contender: Target, method: Callable[..., Any], *arguments: object) -> Any:
        """Call a method of a contender's worker, and turn a crash or a timeout into a `Verdict`.

        A worker that has crashed starts again, but one that hung would only cost more time.
        """
        try:
            return self._workers[contender].call(method, *arguments)
        except WorkerError as error:
            self._workers[contender].close()
            if error.status == "timeout":
                self._hung.add(contender)
            return Verdict(error.status, error.detail)

    def _row(self, who: Target, workload: AnyWorkload, verdict: Verdict, bursts: list) -> BenchRow:
        cells: dict[str, Any] = dict.fromkeys(("median_s", "ci_low_s", "ci_high_s"))
        if verdict.is_timed and not who.is_emulated:
            cells = _times(bursts, verdict.first_call or 0, workload.setting.elements)
            cells |= {"samples": len(bursts), "peak_extra_bytes": verdict.peak_extra_bytes}
        cells |= {"status": verdict.status, "error": verdict.error, "detail": verdict.detail}
        cells |= workload.setting._asdict()
        row = BenchRow(self._facts["machine"], who.title, who.label, **cells)
        if not row.is_uneven:
            return row
        ratio = cells["mean_s"] / cells["median_s"]
        gap = f"uneven: some calls stall, so the mean is {ratio:.1f} times the median"
        return replace(row, detail=joined(gap, row.detail))


def _times(bursts: list[Burst], first_call: float, elements: int) -> dict[str, float | None]:
    samples = [burst.sample for burst in bursts]
    middle, (median, low, high) = Timing.median(samples), estimate([s.seconds for s in samples])
    every = [call.seconds for burst in bursts for call in burst.calls]
    times: dict[str, Any] = {"median_s": median, "ci_low_s": low, "ci_high_s": high}
    times |= {"mean_s": statistics.fmean(every), "worst_s": max(every), "first_call_s": first_call}
    times |= {"host_s": middle.host, "kernel_s": middle.kernel, "wall_s": middle.wall}
    times["pixels_per_s"] = elements / median
    return {name: each and _figures(each) for name, each in times.items()}


def _with_ratios(row: BenchRow, case: list[BenchRow]) -> BenchRow:
    """A row with its speed relative to the best peer and to the copy, among its case's rows."""
    if not row.median_s:
        return row
    others = {each.backend: each for each in case if each.device == row.device and each.median_s}
    copy = others.pop(COPY, None)
    peers = [each.median_s or 0 for each in others.values() if each.is_yardstick]
    if peers and row.backend != COPY:
        row = replace(row, speedup=_figures(min(peers) / row.median_s))
    if copy:
        # On a GPU the host's time is left out of the copy's, or it would raise every share.
        limit = copy.median_s if copy.host_s is None else copy.kernel_s
        share = limit and _figures(limit / (row.kernel_s or row.median_s or 1))
        row = replace(row, copy_share=share)
        if (row.ci_high_s or 0) < (copy.ci_low_s or 0):
            row = replace(row, detail=joined("suspect: faster than a copy", row.detail))
    return row


def _figures(value: float) -> float:
    return float(f"{value:.5g}")
