"""A backend or a peer on one workload, as a call that can be timed and checked."""

import importlib
from functools import partial
from importlib.util import find_spec

import numpy as np

from rotadj import Backend
from rotadj.extend import KINDS, ArrayKind, SameKind, is_built_in
from rotadj_harness._core.terminal import install_hint
from rotadj_harness._results.rows import BARE_FFTS, COPY
from rotadj_harness._rotation.bench.answers import Answer
from rotadj_harness._rotation.bench.ours import through_rotadj, why_unfit
from rotadj_harness._rotation.bench.peers import PEERS
from rotadj_harness._rotation.bench.runners import lanes
from rotadj_harness._rotation.bench.workloads import Workload
from rotadj_harness._timing.inputs import LARGEST_FACTOR, ChangingInput
from rotadj_harness._timing.measurement import TimedCall, Verdict

NUMPY, TORCH, CUPY = (KINDS[name] for name in ("numpy", "torch", "cupy"))
ROUGH = 0.15  # How far two Fourier rotations may differ on a grainy image, over its peak.


class TimedRotation(TimedCall):
    """A backend or a peer on one workload. A backend's timed calls are checked at the probes."""

    def __init__(self, name: str, backend: Backend | None, device: str, answer: Answer) -> None:
        """Set up the call. With no backend, `name` is a peer's."""
        workload, self.kind = answer.workload, kind_for(name, backend, device, answer.workload)
        self._name, self._backend, self._answer = name, backend, answer.for_backend(backend)
        device = self.kind.home(device)
        self._input, self._factor = (
            ChangingInput(workload.stored(answer.load("x")), self.kind, device),
            1.0,
        )
        prepare = partial(through_rotadj, name) if backend else PEERS[name].prepare
        self._runner = prepare(self._input.array, workload)
        self._outputs = tuple(
            self.kind.adopt(each.copy(), device) for each in answer.probes.outputs
        )
        places = np.unravel_index(answer.probes.inputs, answer.load("x").shape)
        self._inputs = tuple(self.kind.adopt(each.copy(), device) for each in places)
        is_rough = workload.method == "fft" and not is_built_in(name)
        bound = ROUGH * answer.terms if is_rough else self._answer.bound
        made = answer.load("expected").size * answer.load("x").real.itemsize
        self.least_bytes = answer.load("x").nbytes + made
        self._room = bound * answer.peak * LARGEST_FACTOR

    def __call__(self) -> object:
        return self._runner.call()

    def scramble(self) -> None:
        self._input.scramble()

    def observe(self, result: object) -> SameKind:
        """Read a backend's result at the probes.

        A peer gives None and is trusted, since it is another operator at the level of single
        pixels.
        """
        return self._runner.read(result).images[self._outputs] if self._backend else None

    def is_right(self, seen: SameKind) -> bool:
        if seen is None:
            return True
        read = self.kind.to_numpy(lanes(self._input.array[self._inputs]))
        return self._answer.probes.error(read, self.kind.to_numpy(seen)) <= self._room

    def restore(self) -> None:
        self._factor = self._input.rescale()

    def judge(self, result: object) -> Verdict:
        if self._name == BARE_FFTS and not self._backend:  # Bare FFTs make no image to judge.
            return Verdict("pass")
        images, by_angle = self._runner.read(result)
        got = self.kind.to_numpy(images)
        by_angle = by_angle if by_angle is None else self.kind.to_numpy(by_angle)
        if self._name == COPY and not self._backend:
            same = np.all(got == lanes(self.kind.to_numpy(self._input.array)))
            return Verdict("pass", error=0.0) if same else Verdict("fail", "the copy differs")
        with np.errstate(all="ignore"):
            misfit = self._answer.misfit(got, by_angle, self._factor)
        return Verdict(*self._answer.verdict(misfit, not is_built_in(self._name)), misfit.error)


def why_skipped(name: str, backend: Backend | None, device: str, workload: Workload) -> str | None:
    if workload.op == "gradient" and name != COPY:
        if not find_spec("torch"):
            return f"the gradient needs torch; {install_hint('torch')}"
        if device != "cpu" and (reason := TORCH.why_unavailable(("cuda",))):
            return f"the gradient needs torch on the GPU, but {reason}"
    return why_unfit(backend, workload) if backend else _why_absent(name, device)


def _why_absent(name: str, device: str) -> str | None:
    peer = PEERS[name]
    try:
        importlib.import_module(peer.package)
    except ImportError:
        # ASTRA is under the GPL and needs CUDA 12's libraries, so no extra has it.
        if name == "astra":
            return "astra is not installed; its package is astra-toolbox"
        extra = "cuda13" if peer.package == "cupy" else "peers"
        return f"{peer.package} is not installed; {install_hint(extra)}"
    return (
        KINDS[peer.arrays].why_unavailable(("cuda",)) if device != "cpu" and name != COPY else None
    )


def kind_for(name: str, backend: Backend | None, device: str, workload: Workload) -> ArrayKind:
    """The array library in which a contender gets its input."""
    if not backend and name == COPY:
        return NUMPY if device == "cpu" else TORCH if CUPY.why_unavailable() else CUPY
    return TORCH if workload.op == "gradient" else KINDS[(backend or PEERS[name]).arrays]
