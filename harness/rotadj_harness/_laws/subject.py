"""A backend under test. Every call is watched for what it does to memory."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from rotadj import Backend, Geometry
from rotadj._arrays import KINDS
from rotadj._backend import implements
from rotadj._registry import BUILT_IN
from rotadj_harness._laws.cases import Case
from rotadj_harness._laws.verdicts import Violation, nowhere, require
from rotadj_harness._virtual_gpu import hosting
from rotadj_harness._virtual_gpu.errors import NotEmulatedError

Watch = Callable[[float], AbstractContextManager[Any]]
"""Surrounds a call into a backend. It is given the seconds to allow beyond the usual."""

INPUT_NAMES = "the input", "the angle", "the centre", "the direction"
COMPILE_SECONDS = 120.0  # What a built-in backend may need on top of the time limit.
SENTINEL = 1.2345e-30  # Round an output. It is tiny, so that adding anything to it shows.


class BackendError(Exception):
    """The backend raised. Its exception is the cause."""


class HazardSeen(Violation):
    """The virtual GPU's sanitizer has found a fault."""


def raise_findings() -> None:
    """Raise the first of what the virtual GPU has found since the last time. Hazards come first."""
    gpu = hosting.active()
    findings = gpu.take_findings() if gpu else []
    for finding in sorted(findings, key=lambda each: isinstance(each, NotEmulatedError)):
        raise finding if isinstance(finding, Exception) else HazardSeen(nowhere(str(finding), True))


class Guarded:
    """An array in the backend's memory, between two guard bands."""

    def __init__(self, subject: "Subject", like: np.ndarray, guard: Any) -> None:
        band = (min(like.size, 2**16) + 4 * like.shape[-1] + 319) // 64 * 64
        self._kind, self._device, self._inside = subject.kind, subject.device, slice(band, -band)
        self._before = np.full(like.size + 2 * band, guard, like.dtype)
        self._whole = self._kind.adopt(self._before.copy(), self._device)
        self.array = self._whole[self._inside].reshape(like.shape)

    def put(self, values: Any) -> Any:
        self._before[self._inside] = np.ravel(values)
        self._whole[...] = self._kind.adopt(self._before, self._device)
        return self.array

    def take(self, name: str, writable: bool) -> np.ndarray:
        after = self._kind.to_numpy(self._whole)
        inside = after[self._inside].reshape(self.array.shape)
        if writable:
            self._before[self._inside] = after[self._inside]
        if after.tobytes() != self._before.tobytes():
            changed = (after.view(np.uint8) != self._before.view(np.uint8)).reshape(len(after), -1)
            changed = changed.any(1)
            require(nowhere(f"{name} was changed", changed[self._inside].reshape(inside.shape)))
            require(nowhere(f"memory outside {name} was written", changed))
        return inside.copy()


class Subject:
    """`device` is where the backend's arrays live."""

    def __init__(self, backend: Backend, device: str = "cpu", watch: Watch = nullcontext) -> None:
        self.backend, self.device, self.watch = backend, device, watch
        self.kind, self.built_in = KINDS[backend.arrays], backend.name in BUILT_IN
        self.grace = 0.0
        """Extra seconds for each call, on a case that is known to be long."""
        self.buffers: dict[Any, Guarded] | None = None
        """While this is a dictionary, calls reuse their memory."""

    def has(self, function: str) -> bool:
        return implements(self.backend, function)

    def apply(self, op: str, source: np.ndarray, case: Case, poison: float = np.nan) -> np.ndarray:
        poses = case.per_image(case.poses)
        direction = [case.per_image(case.direction())] if op.startswith("tangent") else []
        arrays = source, poses[:, 0], poses[:, 1:], *direction
        return self.run(op, case.method, arrays, len(case.poses) == 1, poison)

    def run(
        self,
        op: str,
        method: str,
        arrays: Sequence[np.ndarray],
        shared: bool = False,
        poison: float = np.nan,
    ) -> np.ndarray:
        """`arrays` are the first few of `INPUT_NAMES`."""
        source, inputs = arrays[0], dict(zip(INPUT_NAMES, arrays, strict=False))
        blank = np.full_like(source, poison * (1 + 1j) if np.iscomplexobj(source) else poison)

        def call(out: Any, source: Any, angle: Any, center: Any, *direction: Any) -> None:
            geometry = Geometry(method, angle, center, shared)
            getattr(self.backend, op)(source, out, geometry, *direction)

        result = self._guarded(op, call, blank, inputs)
        if np.isfinite(source).all():
            left = (result.real == poison) | (result.imag == poison)
            if (left := left | np.isnan(result)).any():
                require(nowhere(f"{op} leaves part of out unwritten, or NaN", left))
        return result

    def scatter_add(self, out: np.ndarray, index: np.ndarray, values: np.ndarray) -> np.ndarray:
        inputs = {"the index": index, "the values": values}
        return self._guarded("scatter_add", self.backend.scatter_add, out, inputs)

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call into the backend, under the clock."""
        try:
            with self.watch(self.grace + COMPILE_SECONDS * self.built_in):
                result = function(*arguments, **keywords)
                self.kind.wait(self.device)  # A GPU reports faults, and hangs, only now.
        except NotEmulatedError:
            raise
        except (Exception, SystemExit) as error:
            raise_findings()  # They say more than the library's error does.
            raise BackendError from error
        raise_findings()
        return result

    def _guarded(
        self, op: str, function: Callable[..., None], out: np.ndarray, inputs: dict[str, np.ndarray]
    ) -> np.ndarray:
        # NaN round the inputs makes a read past their ends show in the result.
        guards = {name: np.nan if a.dtype.kind in "fc" else 0 for name, a in inputs.items()}
        held = {name: self._buffer(name, array, guards[name]) for name, array in inputs.items()}
        target = self._buffer("out", out, SENTINEL)
        self.call(function, target.put(out), *(held[name].put(inputs[name]) for name in inputs))
        for name, buffer in held.items():
            buffer.take(f"{name} of {op}", writable=False)
        return target.take(f"the output of {op}", writable=True)

    def _buffer(self, name: str, like: np.ndarray, guard: Any) -> Guarded:
        buffers = {} if self.buffers is None else self.buffers
        key = name, like.shape, like.dtype
        if key not in buffers:
            buffers[key] = Guarded(self, like, guard)
        return buffers[key]
