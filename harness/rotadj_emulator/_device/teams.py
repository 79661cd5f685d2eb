"""Running the rest of a large launch on several cores.

Each core watches only its own blocks. A team may only conclude that all is clean: at any hazard,
or if two cores have met at a cell that one of them wrote, memory is restored, and the launch goes
on alone from where it was. So no value and no report depends on the number of cores.
"""

import os
import resource
import threading
import time

import numpy as np

from rotadj_emulator._device.cores import Core
from rotadj_emulator._device.footprints import WRITTEN
from rotadj_emulator._device.launches import Execution
from rotadj_emulator._device.memory import Array, Span, bytes_at
from rotadj_emulator._device.shadows import Shadow
from rotadj_emulator._runtime.requests import Request

ADDRESS_SPACE = 2**31
"""What each core is given of a limit on the address space."""
LARGE = 2**23
MOST_SAVED = 2**29
"""The most bytes that a team copies. A larger array may count on its pages never being touched."""
PATIENCE = 3
"""How many times as long as the first core to finish, the last may take."""


def cores_allowed() -> int:
    """How many cores this process may use for a launch. The workers of xdist share them."""
    cores, limit = len(os.sched_getaffinity(0)), resource.getrlimit(resource.RLIMIT_AS)[0]
    cores //= int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1)
    return max(cores if limit < 0 else min(cores, limit // ADDRESS_SPACE), 1)


class Team:
    """The cores that take over some clusters from the `leader`, which waits meanwhile."""

    def __init__(self, leader: Execution, cores: list[Core], clusters: range) -> None:
        self._leader, self._lock, self._began = leader, threading.Lock(), time.perf_counter()
        self._ranges = iter(_shares(clusters, len(cores)))
        self._runs = [leader.joined_by(core, self._before_writes) for core in cores]
        # If nothing that is written is read, a second run simply writes the same cells again.
        self._restores = leader.bounds.works_in_place()
        self._saved: dict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = {}
        self._has_failed, self._deadline = False, float("inf")

    def succeeds(self) -> bool:
        """Run the clusters, and return whether that counts."""
        first, *others = self._runs
        threads = [threading.Thread(target=self._work, args=(run,), daemon=True) for run in others]
        try:
            for thread in threads:
                thread.start()
            self._work(first)
            for thread in threads:
                thread.join()
            if not self._has_failed and self._merge():
                return True
            for pair in reversed(self._saved.values()):
                for place, old in pair:
                    place[:] = old
            return False
        finally:
            self._has_failed = True
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
            for run in self._runs:
                run.core.release()

    def _work(self, run: Execution) -> None:
        try:
            self._has_failed |= not self._is_clean(run)
        except Exception:  # The leader will meet the same fault, and can say where.
            self._has_failed = True
        # A kernel with a race may loop for ever on a value that another core has yet to write.
        now = time.perf_counter()
        self._deadline = min(self._deadline, now + PATIENCE * (now - self._began) + 1)

    def _is_clean(self, run: Execution) -> bool:
        run.start(self._ranges)
        while not self._has_failed and time.perf_counter() < self._deadline:
            if (request := run.core.resume()) == Request.DONE:
                return True
            if request in (Request.PRINT, Request.SLOT) or not run.answer(request) or run.hazards:
                break
        return False

    def _before_writes(self, array: Array, span: Span) -> None:
        """Save a part of an array, with its flags, before any core may write there."""
        with self._lock:
            if self._restores and (key := (span.start, span.size)) not in self._saved:
                if span.size + sum(size for _, size in self._saved) > MOST_SAVED:
                    raise MemoryError  # The team gives up, and one core goes on.
                places = [bytes_at(*key)]
                if array.written is not None:
                    places.append(array.written[span.start - array.start :][: span.size])
                self._saved[key] = [(place, place.copy()) for place in places]

    def _merge(self) -> bool:
        """Give the leader all that the cores have touched, unless two have met at a cell."""
        leader, totals = self._leader, dict[Array, Shadow]()
        for run in (*self._runs, leader):
            for array, shadow in run.shadows.items():
                total, own = totals.setdefault(array, shadow).touched, shadow.touched
                is_apart = total is not None and own is not None and total is not own
                if is_apart and leader.core.merge(total, own):  # type: ignore[arg-type]
                    return False
        leader.shadows.update(totals)
        for run in self._runs:
            leader.marks |= run.marks
        return True


def _shares(clusters: range, cores: int) -> list[range]:
    """Ranges that grow shorter, so that the cores end together and share few pages of stamps."""
    shares, least = [], max(len(clusters) // (16 * cores), 1)
    while clusters:
        shares.append(clusters[: max(2 * len(clusters) // (3 * cores), least)])
        clusters = clusters[len(shares[-1]) :]
    return shares


def is_worth_it(leader: Execution, seconds: float) -> bool:
    """Whether a team would gain on work that takes one core so long. It scans what is written."""
    written = {array: each for array, each in leader.shadows.items() if each.modes & WRITTEN}
    if any(array.size >= LARGE and each.has_several_readers for array, each in written.items()):
        return False  # There is no room for the copy that a team saves of such an array.
    return seconds > 2e-3 + sum(array.size for array in written) * 2e-10
