"""The parent's side of checking one target: its workers, and what to do when one fails."""

import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue

from rotadj.extend import is_built_in
from rotadj_harness._commands.check.worker import UNUSABLE, Check, CheckWorker
from rotadj_harness._core.search import Shrinkable
from rotadj_harness._core.trial import Outcome, Step
from rotadj_harness._core.workers import Worker, WorkerError
from rotadj_harness._results.rows import FAILURES, CheckRow

HUGE_PATIENCE, EMULATED_PATIENCE = 40, 2
"""How many times the time limit a large case may be expected to take."""

MOST_WORKERS = 4  # Each has its own copy of the libraries and the kernels.
MOST_RESTARTS = 24
"""The most new workers for shrinking one failure that spoils its worker each time."""

Suspects = dict[Step, Shrinkable | None]
"""The steps that have failed, each with its case."""


class CheckClient(ExitStack):
    """Runs the steps of one check in a worker, and survives the worker's death.

    The `suspects` are tried first, and are then brought up to date.
    """

    def __init__(self, check: Check, suspects: Suspects | None = None) -> None:
        super().__init__()
        target, scope = check.target, check.scope
        allowance = HUGE_PATIENCE if scope.huge else EMULATED_PATIENCE if target.is_emulated else 1
        self._check = check._replace(scope=scope._replace(patience=check.timeout * allowance))
        self._suspects = {} if suspects is None else suspects
        worker = Worker(check.folder / check.log, check.timeout, target.preparation, CheckWorker)
        self._worker = self.enter_context(worker)
        self._broken: dict[tuple[str, str] | None, str] = {}
        """Why a method and dtype is tried no further. The key None stands for them all."""
        self.unrun_lines: list[str] = []
        """The kernel's lines that no case ran on the virtual GPU, set after the last row."""

    def rows(self) -> Generator[CheckRow, None, None]:
        """Run each step, and yield its row."""
        check, target = self._check, self._check.target
        if target.status:
            yield check.row(Step("load"), Outcome(target.status, target.reason))
            return
        with self:
            try:
                steps = sorted(self._start(), key=lambda step: step not in self._suspects)
                # Only such a backend has enough small launches to be worth several workers.
                if target.is_emulated and is_built_in(target.name):
                    yield from self._shared(steps)
                    return
                yield from map(self._row, steps)
                if target.is_emulated and self._worker.alive:
                    self.unrun_lines = self._worker.call(CheckWorker.unrun_lines)
            except WorkerError as error:
                yield check.row(Step("load"), Outcome(error.status, error.detail))

    def _shared(self, steps: list[Step]) -> Iterator[CheckRow]:
        """Give each step to whichever core's worker is free, and yield the rows in order."""
        self._worker.close()
        count = min(len(os.sched_getaffinity(0)), MOST_WORKERS, len(steps) or 1)
        checks = (self._check._replace(share=slice(n, None, count)) for n in range(count))
        clients = [self.enter_context(CheckClient(check, self._suspects)) for check in checks]
        threads, idle = self.enter_context(ThreadPoolExecutor(count)), SimpleQueue[CheckClient]()
        for client in clients:
            client._broken = self._broken
            idle.put(client)
            self.callback(client._worker.cancel)
        self.callback(threads.shutdown, wait=False, cancel_futures=True)

        def row(step: Step) -> CheckRow:
            client = idle.get()
            try:
                return client._row(step)
            finally:
                idle.put(client)

        return threads.map(row, steps)

    def _start(self) -> list[Step]:
        """Start a worker, in place of any earlier one."""
        self._worker.close()
        return self._worker.call(CheckWorker.start, self._check)

    def _row(self, step: Step) -> CheckRow:
        """Run one step. After a worker dies the rest is skipped, as each might cost a time-out."""
        if reason := self._broken.get(None) or self._broken.get(step.variant):
            return self._check.row(step, Outcome("skip", reason))
        if not self._worker.alive:
            self._start()
        row, case = self._attempt(step)
        if row.status in FAILURES:
            self._suspects[step] = case
        if row.status in ("crash", "timeout"):
            variant = step.variant if self._worker.alive else None
            self._broken[variant] = f"not tried after a {row.status} in {row.law}"
        elif row.detail.startswith(UNUSABLE):
            self._broken[step.variant] = f"not tried, since {row.law} could not be judged"
        return row

    def _attempt(self, step: Step) -> tuple[CheckRow, Shrinkable | None]:
        """Return a step's row and its last case. A spoilt worker is replaced."""
        check, worker, suspect = self._check, self._worker, self._suspects.pop(step, None)
        worker.last_note, restarts = None, 0
        try:
            row, case = worker.call(CheckWorker.attempt, step, suspect), worker.last_note
            while row.status in FAILURES and worker.call(CheckWorker.is_spoilt):
                self._start()
                restarts += 1
                smaller = restarts < MOST_RESTARTS and worker.call(CheckWorker.shrink, step, case)
                if not smaller:
                    break
                row, case = replace(smaller, examples=row.examples), worker.last_note
        except WorkerError as error:
            detail, case = error.detail, worker.last_note
            if excuse := getattr(case, "excuse", ""):
                worker.close()
                return check.row(step, Outcome("skip", excuse + detail)), None
            if case:
                detail = f"{error}, on {case}; see {error.log} and {check.write_script(step, case)}"
            row = check.row(step, Outcome(error.status, detail))
        return row, case
