"""Timing one contender on one case. No time is kept of a call whose answer is wrong."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, NamedTuple

from rotadj.extend import ArrayKind
from rotadj_emulator import NotEmulatedError
from rotadj_harness._core.guards import HazardSeen, Watch, raise_findings
from rotadj_harness._timing.clocks import Clock, Timing
from rotadj_harness._timing.sampler import Burst

BURST_SECONDS, LONGEST_BURST = 0.005, 50
LONGEST_SPAN_SECONDS = 0.1  # Renewing and checking may take far longer than the calls do.
STALE = "a timed call gave a stale or unfinished result for new values"


class Verdict(NamedTuple):
    """What is known of a contender in one case, apart from its times."""

    status: str
    detail: str = ""
    error: float | None = None
    first_call: float | None = None
    peak_extra_bytes: int | None = None

    @classmethod
    def of(cls, finding: HazardSeen | NotEmulatedError) -> "Verdict":
        return cls("fail" if isinstance(finding, HazardSeen) else "skip", str(finding))

    @property
    def is_timed(self) -> bool:
        return self.status in ("pass", "inexact")


class TimedCall(ABC):
    """A call on inputs that stay at their addresses, and the two ways to check its result."""

    kind: ArrayKind
    least_bytes: int
    """The bytes that the call moves if it reads each input and writes each output once."""

    @abstractmethod
    def __call__(self) -> object: ...

    @abstractmethod
    def scramble(self) -> None:
        """Give the inputs values that no cache can follow."""

    @abstractmethod
    def observe(self, result: object) -> object:
        """Read from a result what `is_right` needs, on the current stream."""

    @abstractmethod
    def is_right(self, seen: Any) -> bool:
        """Check quickly what `observe` has read of a result for scrambled inputs."""

    @abstractmethod
    def restore(self) -> None:
        """Give the inputs values whose whole result is known."""

    @abstractmethod
    def judge(self, result: object) -> Verdict:
        """Check in full a result for restored inputs."""


class Measurement:
    """The timing of one contender on one case, in which every call's result is checked."""

    def __init__(self, call: TimedCall, clock: Clock, watch: Watch, grace: float) -> None:
        """Make and check the first call, which compiles."""
        self._call, self._clock, self._watch, self._grace = call, clock, watch, grace
        self._peak: list[int] = []
        self._is_sampled = False
        self._before = self._checked()
        clock.settle()

    def verdict(self) -> Verdict:
        """The verdict so far. Once there are samples, one more call is checked in full for it."""
        after = self._checked() if self._is_sampled else self._before
        if self._is_sampled and not after.is_timed:
            return after._replace(detail=f"after timing: {after.detail}")
        worse = max(self._before, after, key=lambda verdict: verdict.error or 0)
        peak = max(self._peak, default=None)
        return worse._replace(first_call=self._before.first_call, peak_extra_bytes=peak)

    def sample(self) -> Burst | Verdict:
        """Time a short burst of calls, or return the failure that one of them showed."""
        call, clock, timings = self._call, self._clock, list[Timing]()
        began = clock.now()
        while len(timings) < LONGEST_BURST and sum(each.wall for each in timings) < BURST_SECONDS:
            if timings and clock.now() - began >= LONGEST_SPAN_SECONDS:
                break
            call.scramble()
            is_first = not (self._is_sampled or timings)
            with clock.peak_memory(self._peak.append) if is_first else nullcontext():
                timing, result = self._timed()
            if not call.is_right(call.observe(result)):
                return Verdict("fail", STALE)
            del result  # Or the next call could not reuse its memory.
            with self._watch(self._grace):
                found = clock.time_kernels(call.scramble, call, call.observe)
            alone = found[0] if found and call.is_right(found[1]) else None
            timings.append(timing._replace(kernel=alone))
        self._is_sampled = True
        clock.settle()
        return Burst(timings, clock.now() - began)

    def _timed(self) -> tuple[Timing, object]:
        with self._watch(self._grace):
            return self._clock.time(self._call)

    def _checked(self) -> Verdict:
        self._call.restore()
        timing, result = self._timed()
        try:
            raise_findings()
        except (HazardSeen, NotEmulatedError) as finding:
            return Verdict.of(finding)
        return self._call.judge(result)._replace(first_call=timing.wall)
