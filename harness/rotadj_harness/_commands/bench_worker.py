"""The worker's side of a benchmark: one contender, checked at every call that is timed."""

import importlib
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import rotadj
from rotadj import Backend
from rotadj.extend import KINDS, ArrayKind, is_built_in
from rotadj_harness._commands.targets import IMPORT_SECONDS, Target
from rotadj_harness._core.guards import HazardSeen, raise_findings
from rotadj_harness._core.terminal import install_hint
from rotadj_harness._core.workers import Link
from rotadj_harness._results.rows import COPY, EMULATED, TIMED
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
from rotadj_harness._timing.inputs import LARGEST_FACTOR, ChangingInput
from rotadj_harness._timing.sampler import Burst
from rotadj_harness._virtual_gpu.errors import NotEmulatedError

NUMPY, TORCH, CUPY = (KINDS[name] for name in ("numpy", "torch", "cupy"))
ROUGH = 0.15  # How far two Fourier rotations may differ on a grainy image, over its peak.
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

    def sample(self) -> Burst | Verdict:
        """A short burst of calls, or the failure that one of them showed."""
        assert self._measurement
        return self._measurement.sample()

    def finish(self) -> Verdict:
        assert self._measurement
        return self._measurement.verdict

    def leave(self) -> None:
        self._measurement = None


class _Measurement:
    """Before each timed call every pixel gets a new random factor, so no cache can help."""

    def __init__(
        self, link: Link, target: Target, backend: Backend | None, kind: ArrayKind, answer: Answer
    ) -> None:
        self._link, self._target, self._answer = link, target, answer
        self._backend, self._kind = backend, kind
        self._grace = COMPILE_SECONDS * (backend is None or is_built_in(target.name))
        self._clock = _clock_for(target, kind)
        self._input = ChangingInput(answer.load("x"), kind, kind.home(target.home))
        x, workload, device = self._input.array, answer.workload, kind.device(self._input.array)
        with link.watch(self._grace):
            prepare = (
                partial(through_rotadj, target.name) if backend else PEERS[target.name].prepare
            )
            self._runner = prepare(x, workload)
        self._outputs = tuple(kind.adopt(each.copy(), device) for each in answer.probes.outputs)
        self._inputs = kind.adopt(answer.probes.inputs, device)
        is_rough = workload.method == "fft" and not is_built_in(target.name)
        bound = (
            ROUGH * answer.terms if is_rough else answer.bound(backend.promises if backend else ())
        )
        self._room = bound * answer.peak * LARGEST_FACTOR
        self._peak: list[int] = []
        self._sampled = False
        self._before = self._checked()
        self._clock.settle()

    @property
    def verdict(self) -> Verdict:
        """Once there are samples, one more call is checked in full."""
        after = self._checked() if self._sampled else self._before
        if after.status not in TIMED and self._sampled:
            return after._replace(detail=f"after timing: {after.detail}")
        worse = max(self._before, after, key=lambda verdict: verdict.error or 0)
        peak = max(self._peak, default=None)
        return worse._replace(first_call=self._before.first_call, peak_extra_bytes=peak)

    def sample(self) -> Burst | Verdict:
        calls, began = list[Timing](), self._clock.now()
        while len(calls) < LONGEST_BURST and sum(call.wall for call in calls) < BURST_SECONDS:
            self._input.scramble()
            is_first = not (self._sampled or calls)
            with self._clock.peak_memory(self._peak.append) if is_first else nullcontext():
                timing, result = self._call()
            if not self._is_right(self._probed(result)):
                return Verdict(
                    "fail", "a timed call gave a stale or unfinished result for new values"
                )
            del result  # Or the next call could not reuse its memory.
            calls.append(timing._replace(kernel=self._kernel_seconds()))
        self._sampled = True
        self._clock.settle()
        return Burst(calls, self._clock.now() - began)

    def _call(self) -> tuple[Timing, Result]:
        with self._link.watch(self._grace):
            timing, returned = self._clock.time(self._runner.call)
        return timing, self._runner.read(returned)

    def _kernel_seconds(self) -> float | None:
        with self._link.watch(self._grace):
            found = self._clock.time_kernels(
                self._input.scramble,
                self._runner.call,
                lambda returned: self._probed(self._runner.read(returned)),
            )
        return found[0] if found and self._is_right(found[1]) else None

    def _probed(self, result: Result) -> object:
        """A peer is another operator at the level of single pixels, and is trusted."""
        return result.images[self._outputs] if self._backend else None

    def _is_right(self, seen: object) -> bool:
        if seen is None:
            return True
        read = self._kind.to_numpy(lanes(self._input.array.reshape(-1)[self._inputs]))
        return self._answer.probes.error(read, self._kind.to_numpy(seen)) <= self._room

    def _checked(self) -> Verdict:
        factor = self._input.rescale()
        timing, result = self._call()
        return self._judged(result, factor)._replace(first_call=timing.wall)

    def _judged(self, result: Result, factor: float) -> Verdict:
        try:
            raise_findings()
        except (HazardSeen, NotEmulatedError) as finding:
            return Verdict("fail" if isinstance(finding, HazardSeen) else "skip", str(finding))
        got, by_angle = self._kind.to_numpy(result.images), result.by_angle
        by_angle = by_angle if by_angle is None else self._kind.to_numpy(by_angle)
        if self._target.name == COPY and not self._backend:
            same = (got == lanes(self._kind.to_numpy(self._input.array))).all()
            return Verdict("pass", error=0.0) if same else Verdict("fail", "the copy differs")
        with np.errstate(all="ignore"):
            misfit = self._answer.misfit(got, by_angle, factor)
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
