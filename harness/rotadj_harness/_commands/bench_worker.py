"""The worker's side of a benchmark: one contender, checked at every call that is timed."""

import importlib
import random
import statistics
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import rotadj
from rotadj import Backend
from rotadj.extend import KINDS, ArrayKind, is_built_in
from rotadj_harness._commands.targets import IMPORT_SECONDS, Target
from rotadj_harness._core.guards import HazardSeen, raise_findings
from rotadj_harness._core.terminal import install_hint
from rotadj_harness._core.workers import Link
from rotadj_harness._results.rows import COPY, EMULATED, TIMED
from rotadj_harness._rotation import oracle
from rotadj_harness._rotation.bench.answers import Answer
from rotadj_harness._rotation.bench.contenders import (
    PEERS,
    Result,
    lanes,
    through_rotadj,
    why_unfit,
)
from rotadj_harness._rotation.bench.workloads import Workload
from rotadj_harness._rotation.subject import COMPILE_SECONDS
from rotadj_harness._timing.clocks import Clock, CudaClock, Timing
from rotadj_harness._virtual_gpu.errors import NotEmulatedError

NUMPY, TORCH, CUPY = (KINDS[name] for name in ("numpy", "torch", "cupy"))
PROBES = 64
BURST_SECONDS, LONGEST_BURST = 0.005, 50


class Verdict(NamedTuple):
    """What is known of a contender in one case, apart from its times."""

    status: str
    detail: str = ""
    error: float | None = None
    first_call: float | None = None
    peak_extra_bytes: int | None = None


class BenchWorker:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._measurement: _Measurement | None = None

    def enter(self, target: Target, is_peer: bool, answer: Answer) -> Verdict:
        """Set up, then make the first call, which compiles, and check all of its result."""
        workload = answer.workload
        with self._link.watch(IMPORT_SECONDS):
            backend = None if is_peer else target.load()
            reason = why_unfit(backend, workload) if backend else _why_absent(target)
            if workload.op == "gradient" and target.name != COPY:
                reason = _why_no_gradient(target) or reason
            if reason:
                return Verdict("skip", reason)
            kind = _kind_for(target, backend, workload)
            rotadj.set_num_threads(workload.threads)
            if kind is TORCH or (backend and backend.arrays == "torch"):
                TORCH.xp.set_num_threads(workload.threads)
        self._measurement = _Measurement(self._link, target, backend, kind, answer)
        return self._measurement.verdict

    def sample(self) -> Timing | Verdict:
        """The median of a short burst of calls, or the failure that one of them showed."""
        assert self._measurement
        return self._measurement.sample()

    def finish(self) -> Verdict:
        assert self._measurement
        return self._measurement.verdict

    def leave(self) -> None:
        self._measurement = None


class _Measurement:
    """Before each call the input is scaled in place by a new factor, so a replay is wrong."""

    def __init__(
        self, link: Link, target: Target, backend: Backend | None, kind: ArrayKind, answer: Answer
    ) -> None:
        self._link, self._target, self._backend, self._kind, self._answer = (
            link,
            target,
            backend,
            kind,
            answer,
        )
        self._grace = COMPILE_SECONDS * (backend is None or is_built_in(target.name))
        self._clock = _clock_for(target, kind)
        values = answer.load("x")
        self._base = values if target.device == "cpu" else kind.adopt(np.array(values), target.home)
        self._x = kind.adopt(np.array(values), target.home)
        with link.watch(self._grace):
            if backend:
                self._runner = through_rotadj(target.name, self._x, answer.workload)
            else:
                self._runner = PEERS[target.name].prepare(self._x, answer.workload)
        self._factor, self._result = 1.0, Result(None)
        self._probes: Any = None
        self._peak: list[int] = []

        timing, _ = self._call()
        self._first_call = max(timing)  # On a GPU, the wall time is that of a second call.
        images = self._result.images
        self._probes = tuple(
            kind.adopt(np.random.default_rng().integers(n, size=PROBES), target.home)
            for n in images.shape[:3]
        )
        self._unit = kind.to_numpy(images[self._probes]) / self._factor
        self._before = self._checked()
        self._sampled = False
        self._clock.settle()

    @property
    def verdict(self) -> Verdict:
        """Once there are samples, the last timed call's result is checked in full too."""
        after = self._checked() if self._sampled else self._before
        if after.status not in TIMED and self._sampled:
            return after._replace(detail=f"after timing: {after.detail}")
        worse = max(self._before, after, key=lambda verdict: verdict.error or 0)
        return worse._replace(
            first_call=self._first_call, peak_extra_bytes=max(self._peak, default=None)
        )

    def sample(self) -> Timing | Verdict:
        timings: list[Timing] = []
        room = (
            4
            * oracle.rounding(self._answer.workload.case)
            * max(self._answer.peak, abs(self._unit).max())
        )
        while (
            len(timings) < LONGEST_BURST and sum(timing.wall for timing in timings) < BURST_SECONDS
        ):
            first = not (self._sampled or timings)
            with self._clock.peak_memory(self._peak.append) if first else nullcontext():
                timing, seen = self._call()
            if not abs(self._kind.to_numpy(seen) / self._factor - self._unit).max() <= room:
                return Verdict(
                    "fail", "a timed call gave a stale or unfinished result for new values"
                )
            timings.append(timing)
        self._sampled = True
        self._clock.settle()
        warm = timings[1:] or timings  # The first follows another contender's turn.
        return Timing(*(statistics.median(column) for column in zip(*warm, strict=True)))

    def _call(self) -> tuple[Timing, Any]:
        self._factor = random.choice((-1, 1)) * random.uniform(0.5, 2)
        if self._target.device == "cpu":  # With NumPy, so that torch's threads stay asleep.
            np.multiply(self._base, self._factor, out=self._kind.to_numpy(self._x))
        else:
            self._kind.xp.multiply(self._base, self._factor, out=self._x)
        self._result = Result(None)

        def look(returned: Any) -> Any:
            self._result = self._runner.read(returned)
            return self._probes and self._result.images[self._probes]

        with self._link.watch(self._grace):
            return self._clock.time(self._runner.call, look)

    def _checked(self) -> Verdict:
        try:
            raise_findings()
        except (HazardSeen, NotEmulatedError) as finding:
            return Verdict("fail" if isinstance(finding, HazardSeen) else "skip", str(finding))
        got, by_angle = self._kind.to_numpy(self._result.images), self._result.by_angle
        by_angle = by_angle if by_angle is None else self._kind.to_numpy(by_angle)
        if self._target.name == COPY and not self._backend:
            same = (got == lanes(self._kind.to_numpy(self._x))).all()
            return Verdict("pass", error=0.0) if same else Verdict("fail", "the copy differs")
        with np.errstate(all="ignore"):
            misfit = self._answer.misfit(got, by_angle, self._factor)
        promises = tuple(self._backend.promises) if self._backend else None
        return Verdict(
            *self._answer.verdict(misfit, promises, not is_built_in(self._target.name)),
            misfit.error,
        )


def _clock_for(target: Target, kind: ArrayKind) -> Clock:
    if target.device == EMULATED:  # Its times are dropped, so there is no cache worth flushing.
        return CudaClock(kind, target.home, flush_bytes=256)
    return CudaClock(kind, target.home) if target.is_on_a_gpu else Clock()


def _why_no_gradient(target: Target) -> str | None:
    if not find_spec("torch"):
        return f"the gradient needs torch; {install_hint('torch')}"
    reason = TORCH.why_unavailable(("cuda",)) if target.is_on_a_gpu else None
    return reason and f"the gradient needs torch on the GPU, but {reason}"


def _why_absent(target: Target) -> str | None:
    peer = PEERS[target.name]
    try:
        importlib.import_module(peer.package)
    except ImportError:
        extra = "cuda13" if peer.package == "cupy" else "peers"
        return f"{peer.package} is not installed; {install_hint(extra)}"
    if target.is_on_a_gpu and target.name != COPY:
        return KINDS[peer.arrays].why_unavailable(("cuda",))
    return None


def _kind_for(target: Target, backend: Backend | None, workload: Workload) -> ArrayKind:
    if not backend and target.name == COPY:
        return NUMPY if target.device == "cpu" else TORCH if CUPY.why_unavailable() else CUPY
    return TORCH if workload.op == "gradient" else KINDS[(backend or PEERS[target.name]).arrays]
