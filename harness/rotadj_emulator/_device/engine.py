"""Python's side of the native code: it runs each launch, on as many cores as that deserves."""

import random
import time
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from rotadj_emulator._device import teams
from rotadj_emulator._device.cores import Core
from rotadj_emulator._device.coverage import Coverage
from rotadj_emulator._device.launches import Execution, Launch, Listener
from rotadj_emulator._device.memory import Memory, reserve
from rotadj_emulator._device.operations import Touch
from rotadj_emulator._findings import Hazard
from rotadj_emulator._runtime.recording import MOST_ACCESSES, MOST_ENTRIES, Recording

LEAST_SECONDS = 5e-4
"""How long a launch runs alone, to show how long the rest of it will take."""


class Engine:
    """The runner of kernels. It runs one launch at a time, and passes hazards to `report`."""

    def __init__(self, memory: Memory, report: Callable[[Hazard], None]) -> None:
        self._memory, self._report, self.coverage = memory, report, Coverage()
        self._cores: list[Core] = []
        self.draws = lru_cache(1)(random.Random)
        """The source of each launch's own seed, by the user's."""
        self._seconds = 0.0
        """The time that the launch in hand has spent in native code."""

    def _core(self, number: int) -> Core:
        if number == len(self._cores) or self._cores[number].is_out_of_stamps:
            self._cores[number : number + 1] = [Core()]
        return self._cores[number]

    def run(self, launch: Launch) -> list[Touch]:
        """Run a launch to its end, and return what it has touched."""
        kernel, tallied, core = launch.kernel, launch.options.tallied, self._core(0)
        recorded, wrote = launch.options.recorded, launch.options.wrote
        kernel.prepare(bool(tallied), bool(recorded))  # A graph may run much later.
        seed = self.draws(launch.options.seed).getrandbits(62) | 1 << 62
        run = Execution(launch, self._memory, core, self.coverage.flags_of(kernel), seed)
        self._seconds, goes_on = 0.0, True
        try:
            if sample := launch.options.sample:
                run.start(iter(sample.begin(launch.configuration)))
            elif recorded:
                run.start(self._recorded_ranges(run, recorded))
                self._begin_a_recording(core)
            else:
                run.start(self._ranges(run) if run.may_share else iter([launch.clusters]))
            while goes_on:
                began, request = time.perf_counter(), core.resume()
                self._seconds += time.perf_counter() - began
                goes_on = run.answer(request)
            if tallied:
                tallied(launch, run.tallies)
            if recorded:
                recorded(launch, self._recording)
            if wrote:
                for each in run.written():
                    wrote(*each)
            return run.touches()
        finally:
            core.release()
            for hazard in run.distinct_hazards():
                self._report(hazard)

    def _begin_a_recording(self, core: Core) -> None:
        self._recording = reserve(Recording.dtype.itemsize, huge_pages=False)
        core.machine["recording"] = self._recording.ctypes.data

    def _recorded_ranges(self, run: Execution, recorded: Listener) -> Iterator[range]:
        """One cluster at a time. A long recording is handed over between two of them."""
        for number in run.launch.clusters:
            yield range(number, number + 1)
            entries, accesses = self._recording[:16].view(np.int64)
            if max(entries / MOST_ENTRIES, accesses / MOST_ACCESSES) > 1 / 8:
                recorded(run.launch, self._recording)
                self._begin_a_recording(run.core)

    def _ranges(self, run: Execution) -> Iterator[range]:
        """The clusters that the first core runs. It hands the rest to a team, once that pays."""
        rest, done = run.launch.clusters, 0
        while len(rest) > 1:
            seconds = self._seconds * len(rest) / max(done, 1)
            if done and (run.hazards or not run.is_alone or not teams.is_worth_it(run, seconds)):
                break
            if self._seconds > LEAST_SECONDS:
                cores = range(1, 1 + min(teams.cores_allowed(), len(rest)))
                if cores[1:] and teams.Team(run, list(map(self._core, cores)), rest).succeeds():
                    return
                run.launch.kernel.stays_on_one_core |= bool(cores[1:])
                break
            part, rest = rest[: 1 + 3 * done], rest[1 + 3 * done :]
            done += len(part)
            yield part
        yield rest
