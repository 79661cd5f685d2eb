"""The worker's side of a benchmark: one contender, on one case after another."""

import sys
from typing import Any

import rotadj
from rotadj_harness._core.terminal import one_line
from rotadj_harness._core.workers import Link
from rotadj_harness._rotation.problems import COMPILE_SECONDS
from rotadj_harness._targets.loading import IMPORT_SECONDS
from rotadj_harness._targets.target import Target
from rotadj_harness._timing.clocks import FLUSH_BYTES, Clock, CudaClock
from rotadj_harness._timing.measurement import Measurement, TimedCall, Verdict
from rotadj_harness._timing.sampler import Burst


class BenchWorker(Link):
    """The worker's side of a benchmark, whose methods `BenchRun` calls."""

    _measurement: Any = None

    def enter(self, target: Target, case: object, threads: int) -> Verdict:
        """Set up, then make the first call, which compiles, and check all of its result."""
        with self.watch(IMPORT_SECONDS):
            target.settle().load()
        grace = COMPILE_SECONDS * target.subject.is_trusted
        try:
            _limit_threads(threads)  # A peer tries its layouts as it is set up.
            call = target.subject.timed(case, target.home, self.watch(IMPORT_SECONDS + grace))
            if isinstance(call, Verdict):
                return call
            _limit_threads(threads)
            self._measurement = Measurement(call, _clock_for(target, call), self.watch, grace)
        except target.subject.excuses as error:
            return Verdict("skip", f"it cannot run here: {one_line(error)}")
        return self._measurement.verdict()

    def sample(self) -> Burst | Verdict:
        return self._measurement.sample()

    def finish(self) -> Verdict:
        return self._measurement.verdict()

    def leave(self) -> None:
        self._measurement = None


def _limit_threads(count: int) -> None:
    rotadj.set_num_threads(count)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)


def _clock_for(target: Target, call: TimedCall) -> Clock:
    """The clock that times a target.

    A call on NumPy's arrays gets the CPU's: it is over when it returns, wherever it did its work.
    """
    if call.kind.name == "numpy" or target.hardware != "cuda":
        return Clock()
    # Emulated times are dropped, so no cache needs flushing.
    return CudaClock(call.kind, target.home, 256 if target.is_emulated else FLUSH_BYTES)
