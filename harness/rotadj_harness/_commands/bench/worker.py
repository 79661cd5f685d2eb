"""The worker's side of a benchmark: one contender, on one case after another."""

import sys

import rotadj
from rotadj_harness._core.terminal import one_line
from rotadj_harness._core.workers import Link
from rotadj_harness._rotation.problems import COMPILE_SECONDS
from rotadj_harness._targets.target import IMPORT_SECONDS, Target
from rotadj_harness._timing.clocks import Clock, CudaClock
from rotadj_harness._timing.measurement import Measurement, TimedCall, Verdict
from rotadj_harness._timing.sampler import Burst


class BenchWorker:
    """The object in a benchmark's worker, whose methods `BenchRun` calls."""

    def __init__(self, link: Link) -> None:
        self._watch = link.watch
        self._measurement: Measurement | None = None

    def enter(self, target: Target, case: object, threads: int) -> Verdict:
        """Set up, then make the first call, which compiles, and check all of its result."""
        with self._watch(IMPORT_SECONDS):
            target.settle().load()
        grace = COMPILE_SECONDS * target.subject.is_trusted
        try:
            _limit_threads(threads)  # A peer tries its layouts as it is set up.
            call = target.subject.timed(case, target.home, self._watch(IMPORT_SECONDS + grace))
            if isinstance(call, Verdict):
                return call
            _limit_threads(threads)
            self._measurement = Measurement(call, _clock_for(target, call), self._watch, grace)
        except target.subject.excuses as error:
            return Verdict("skip", f"it cannot run here: {one_line(error)}")
        return self._measurement.verdict()

    def sample(self) -> Burst | Verdict:
        assert self._measurement
        return self._measurement.sample()

    def finish(self) -> Verdict:
        assert self._measurement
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
    if call.kind.name == "numpy" or not target.is_on_a_gpu:
        return Clock()
    if target.is_emulated:  # Emulated times are dropped, so no cache needs flushing.
        return CudaClock(call.kind, target.home, flush_bytes=256)
    return CudaClock(call.kind, target.home)
