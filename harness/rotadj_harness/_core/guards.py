"""Calling code that is under test. Each call is watched for what it does to memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import numpy as np

from rotadj.extend import ArrayKind, kind_of
from rotadj_harness._core.comparisons import Violation, nowhere, require
from rotadj_harness._virtual_gpu import hosting
from rotadj_harness._virtual_gpu.errors import NotEmulatedError

Result = TypeVar("Result")

Watch = Callable[[float], AbstractContextManager[object]]
"""It surrounds a call, and is given the seconds to allow beyond the usual time limit."""

SENTINEL = 1.2345e-30  # It lies round an output, and is so tiny that adding anything to it shows.


class CallError(Exception):
    """The code under test raised. Its exception is the cause."""


class HazardSeen(Violation):
    """The virtual GPU's sanitizer has found a fault."""


def raise_findings() -> None:
    """Raise the first of what the virtual GPU has found since the last time. Hazards come first."""
    gpu = hosting.active()
    findings = gpu.take_findings() if gpu else []
    for finding in sorted(findings, key=lambda each: isinstance(each, NotEmulatedError)):
        raise finding if isinstance(finding, Exception) else HazardSeen(nowhere(str(finding), True))


class _Guarded:
    """An array in the tested code's own memory, between two guard bands."""

    def __init__(self, kind: ArrayKind, device: str, like: np.ndarray, guard: float) -> None:
        band = (min(like.size, 2**16) + 4 * sum(like.shape[-1:]) + 319) // 64 * 64
        self._kind, self._device, self._inside = kind, device, slice(band, -band)
        self._before = np.full(like.size + 2 * band, guard, like.dtype)
        self._whole = kind.adopt(self._before.copy(), device)
        self.array = self._whole[self._inside].reshape(like.shape)

    def put(self, values: np.ndarray) -> object:
        self._before[self._inside] = np.ravel(values)
        self._whole[...] = self._kind.adopt(self._before, self._device)
        return self.array

    def take(self, function: str, name: str, writable: bool) -> np.ndarray:
        after = self._kind.to_numpy(self._whole)
        inside = after[self._inside].reshape(self.array.shape)
        if writable:
            self._before[self._inside] = after[self._inside]
        if after.tobytes() != self._before.tobytes():
            bytewise = after.view(np.uint8) != self._before.view(np.uint8)
            changed = bytewise.reshape(len(after), -1).any(1)
            within = changed[self._inside].reshape(inside.shape)
            require(nowhere(f"{function} changes its {name}", within))
            require(nowhere(f"memory outside the {name} of {function} was written", changed))
        return inside.copy()


class Caller:
    """It takes and gives NumPy arrays, whatever kind and device the tested code works on."""

    def __init__(self, kind: ArrayKind, device: str = "cpu", watch: Watch = nullcontext) -> None:
        self.kind, self.device, self._watch = kind, device, watch
        self.grace = 0.0
        """The seconds that each call may take on top of the time limit."""
        self.poison = np.nan
        """What an output holds before the call."""
        self._buffers: dict[object, _Guarded] | None = None

    @contextmanager
    def reusing_buffers(self) -> Iterator[None]:
        """In this context, an argument keeps its address from one call to the next."""
        self._buffers = {}
        try:
            yield
        finally:
            self._buffers = None

    def call(self, function: Callable[[], Result]) -> Result:
        """Call under the time limit and the sanitizer."""
        try:
            with self._watch(self.grace):
                result = function()
                self.kind.wait(self.device)  # A GPU reports faults, and hangs, only now.
        except NotEmulatedError:
            raise
        except (Exception, SystemExit) as error:
            raise_findings()  # They say more than the library's error does.
            raise CallError from error
        raise_findings()
        return result

    def returning(
        self, name: str, function: Callable[..., object], inputs: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Call a function that returns its result."""

        def as_numpy(*arguments: object) -> np.ndarray:
            result = function(*arguments)
            return np.array(kind_of(result).to_numpy(result))

        return self._with_inputs(name, as_numpy, inputs)

    def updating(
        self,
        name: str,
        function: Callable[..., object],
        out: np.ndarray,
        inputs: dict[str, np.ndarray],
    ) -> np.ndarray:
        """Call a function that changes its first argument, and return what that then holds."""
        target = self._buffer("output", out, SENTINEL)
        array = target.put(out)
        self._with_inputs(name, lambda *arguments: function(array, *arguments), inputs)
        return target.take(name, "output", writable=True)

    def writing(
        self,
        name: str,
        function: Callable[..., object],
        like: np.ndarray,
        inputs: dict[str, np.ndarray],
    ) -> np.ndarray:
        """Like `updating`, for a function that must overwrite all of an array such as `like`."""
        poison = self.poison * (1 + 1j) if np.iscomplexobj(like) else self.poison
        result = self.updating(name, function, np.full_like(like, poison, order="C"), inputs)
        if all(np.isfinite(array).all() for array in inputs.values()):
            left = (result.real == self.poison) | (result.imag == self.poison) | np.isnan(result)
            if left.any():
                require(nowhere(f"{name} leaves part of out unwritten, or NaN", left))
        return result

    def _with_inputs(
        self, name: str, function: Callable[..., Result], inputs: dict[str, np.ndarray]
    ) -> Result:
        # NaN round the inputs makes a read past their ends show in the result.
        held = {
            role: self._buffer(role, array, np.nan if array.dtype.kind in "fc" else 0)
            for role, array in inputs.items()
        }
        arguments = [held[role].put(array) for role, array in inputs.items()]
        result = self.call(lambda: function(*arguments))
        for role, buffer in held.items():
            buffer.take(name, role, writable=False)
        return result

    def _buffer(self, role: str, like: np.ndarray, guard: float) -> _Guarded:
        buffers = {} if self._buffers is None else self._buffers
        if (key := (role, like.shape, like.dtype)) not in buffers:
            buffers[key] = _Guarded(self.kind, self.device, like, guard)
        return buffers[key]
