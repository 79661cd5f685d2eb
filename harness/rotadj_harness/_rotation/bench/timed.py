"""A backend or a peer on one workload, as a call that can be timed and checked."""

import importlib
import math
from functools import partial
from importlib.util import find_spec

import numpy as np

from rotadj import Backend
from rotadj.extend import KINDS, ArrayKind, SameKind, implements, is_built_in
from rotadj_harness._core.terminal import install_hint
from rotadj_harness._results.rows import BARE_FFTS, COPY, NDIMAGE
from rotadj_harness._rotation.bench.answers import Answer
from rotadj_harness._rotation.bench.peers import PEERS
from rotadj_harness._rotation.bench.runners import lanes, through_rotadj
from rotadj_harness._rotation.bench.workloads import Workload
from rotadj_harness._timing.measurement import TimedCall, Verdict

NUMPY, TORCH, CUPY = (KINDS[name] for name in ("numpy", "torch", "cupy"))
ROUGH = 0.15  # How far two Fourier rotations may differ on a grainy image, over its peak.

GRAIN = 0.25
"""How far each element's own factor may be from 1."""

LARGEST_FACTOR = 2 * (1 + GRAIN)
OFFSETS = 2**18


class ChangingInput:
    """A timed call's input, whose values change between calls while its address stays.

    The values are only multiplied, so zeros stay zeros and the picture stays recognisable.
    """

    def __init__(self, values: np.ndarray, kind: ArrayKind, device: str) -> None:
        self.array = kind.adopt(np.array(values), device)
        self._random = np.random.default_rng()
        self._plane = values.shape[-2:]
        grain = self._random.uniform(1 - GRAIN, 1 + GRAIN, math.prod(self._plane) + OFFSETS)
        self._is_whole = values.dtype.kind == "u"
        parts = values, grain.astype("float32" if self._is_whole else values.real.dtype)
        if device == "cpu":  # NumPy does the work, so that torch's threads stay asleep.
            self._xp, self._target, (self._base, self._grain) = np, kind.to_numpy(self.array), parts
        else:
            self._xp, self._target = kind.xp, self.array
            self._base, self._grain = (kind.adopt(np.array(each), device) for each in parts)

    def restore(self) -> None:
        """Make the input `factor` times the original values."""
        self.factor = 1 if self._is_whole else self._factor()
        self._xp.multiply(self._base, self.factor, out=self._target)

    def scramble(self) -> None:
        """Give the input values that are no multiple, and no mixture, of any that it has held."""
        start = int(self._random.integers(OFFSETS))
        grain = self._grain[start : start + math.prod(self._plane)].reshape(self._plane)
        if self._is_whole:
            self._target[...] = self._base * (grain / (1 + GRAIN))
            return
        self._xp.multiply(self._base, grain, out=self._target)
        self._xp.multiply(self._target, self._factor(), out=self._target)

    def _factor(self) -> float:
        return float(self._random.choice((-1, 1)) * self._random.uniform(0.5, 2))


class TimedRotation(ChangingInput, TimedCall):
    """A backend or a peer on one workload. A backend's timed calls are checked at the probes."""

    def __init__(self, name: str, backend: Backend | None, device: str, answer: Answer) -> None:
        """Set up the call. With no backend, `name` is a peer's."""
        workload, x, probes = answer.workload, answer.load("x"), answer.probes
        self._backend, self._peer, self._answer = backend, None if backend else name, answer
        self.kind = TORCH if workload.op == "gradient" else KINDS[(backend or PEERS[name]).arrays]
        if self._peer == COPY:
            self.kind = NUMPY if device == "cpu" else TORCH if CUPY.why_unavailable() else CUPY
        device = self.kind.home(device)
        super().__init__(workload.stored(x), self.kind, device)
        prepare = partial(through_rotadj, name) if backend else PEERS[name].prepare
        self._runner = prepare(self.array, workload)
        places = probes.outputs, np.unravel_index(probes.inputs, x.shape)
        adopt = partial(self.kind.adopt, device=device)
        self._outputs, self._inputs = (tuple(adopt(e.copy()) for e in each) for each in places)
        self.least_bytes = x.nbytes + answer.load("expected").size * x.real.itemsize
        if backend:
            is_rough = workload.method == "fft" and not is_built_in(name)
            bound = ROUGH * workload.terms if is_rough else answer.bound(backend)
            self._room = bound * answer.peak * LARGEST_FACTOR

    def __call__(self) -> object:
        return self._runner.call()

    def observe(self, result: object) -> SameKind:
        """Read a backend's result at the probes.

        A peer gives None and is trusted, since it is another operator at the level of single
        pixels.
        """
        return self._runner.read(result).images[self._outputs] if self._backend else None

    def is_right(self, seen: SameKind) -> bool:
        if seen is None:
            return True
        read = self.kind.to_numpy(lanes(self.array[self._inputs]))
        return self._answer.probes.error(read, self.kind.to_numpy(seen)) <= self._room

    def judge(self, result: object) -> Verdict:
        if self._peer == BARE_FFTS:  # Bare FFTs make no image to judge.
            return Verdict("pass")
        images, by_angle = self._runner.read(result)
        got = self.kind.to_numpy(images)
        by_angle = by_angle if by_angle is None else self.kind.to_numpy(by_angle)
        if self._peer == COPY:
            same = np.all(got == lanes(self.kind.to_numpy(self.array)))
            return Verdict("pass", error=0.0) if same else Verdict("fail", "the copy differs")
        with np.errstate(all="ignore"):
            return self._answer.verdict(self._backend, got, by_angle, self.factor)


def why_skipped(name: str, backend: Backend | None, device: str, workload: Workload) -> str | None:
    if workload.op == "gradient" and name != COPY:
        if not find_spec("torch"):
            return f"the gradient needs torch; {install_hint('torch')}"
        if device != "cpu" and (reason := TORCH.why_unavailable(("cuda",))):
            return f"the gradient needs torch on the GPU, but {reason}"
    return _why_unfit(backend, workload) if backend else _why_absent(name, device)


def _why_unfit(backend: Backend, workload: Workload) -> str | None:
    if workload.mode == NDIMAGE and backend.name != "numba-cpu":
        return "rotadj.ndimage is timed only on the CPU's default backend"
    if workload.method not in backend.methods or workload.case.dtype not in backend.dtypes:
        return f"the backend has no {workload.method} in {workload.case.dtype}"
    if workload.operation.is_adjoint and not implements(backend, "adjoint"):
        return "the backend has no adjoint"
    if workload.output_shape and "shift" not in backend.accepts:
        return 'the backend does not accept "shift", which an output shape needs'
    needs_tangent = workload.op == "gradient" and workload.method != "nearest"
    lacks_it = needs_tangent and not implements(backend, "tangent")
    return "the backend has no tangent" if lacks_it else None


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
    needs_cuda = device != "cpu" and name != COPY
    return KINDS[peer.arrays].why_unavailable(("cuda",)) if needs_cuda else None
