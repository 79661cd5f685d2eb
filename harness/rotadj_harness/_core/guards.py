"""Calling code that is under test. Each call is watched for what it does to memory."""

import operator
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

import rotadj_emulator
from rotadj.extend import ArrayKind
from rotadj_emulator import Hazard, InternalError, NotEmulatedError
from rotadj_harness._core.comparisons import NoAnswer, Violation, nowhere, require, same_bits
from rotadj_harness._core.stress import starting_line, taking_turns, write_late

Result = TypeVar("Result")
Tested = Callable[..., object]
Arrays = Mapping[str, np.ndarray]
"""The inputs of a call, by name."""

Watch = Callable[..., AbstractContextManager[object]]
"""A function that makes the context which puts a time limit on one call.

It takes the seconds to allow beyond the limit, and optionally the callee's name.
"""

Spy = Callable[[Callable[[], Sequence[Any]], Sequence[Any]], Sequence[Any]]
"""A function that makes a call and returns its results, given that call and the inputs' arrays."""

SENTINEL = 1.2345e-30
"""The value in an output's guard bands. It is so tiny that adding anything to it shows."""
OUTPUT = "output"


def unwatched(*_: object) -> AbstractContextManager[object]:
    """A `Watch` with no time limit."""
    return nullcontext()


class CallError(Exception):
    """The code under test raised. Its exception is the cause."""


class HazardSeen(Violation):
    """The virtual GPU's sanitizer has found a fault."""

    def __init__(self, hazard: Hazard) -> None:
        super().__init__(nowhere(str(hazard), True))
        self.hazard = hazard


class Unwritten(Violation):
    """Part of an output still holds what it held before the call."""


_watchers: list[rotadj_emulator.Seen] = []


@contextmanager
def sanitized(**options: Any) -> Iterator[rotadj_emulator.Seen]:
    """A `rotadj_emulator.watching` context, whose findings `raise_findings` takes."""
    if _watchers and not options:
        yield _watchers[-1]
        return
    with rotadj_emulator.watching(**options) as seen:
        _watchers.append(seen)
        try:
            yield seen
        finally:
            _watchers.pop()


def raise_findings() -> None:
    """Raise the first of the virtual GPU's new findings. A refusal to emulate ranks last."""
    findings = [finding for seen in _watchers for finding in seen.take()]
    for finding in sorted(findings, key=lambda each: isinstance(each, NotEmulatedError)):
        raise finding if isinstance(finding, Exception) else HazardSeen(finding)


class Conditions(NamedTuple):
    """The settings under which a `Caller` makes its calls."""

    grace: float = 0.0
    """The seconds that a call may take on top of the time limit."""
    poison: float = np.nan
    """The value that fills an output before the call. With 0, the call need not write it all."""
    input_offset: int = 0
    output_offset: int = 0
    """How many elements past an aligned address the arrays start."""
    is_late: bool = False
    """Whether the current stream has yet to write the inputs when the call begins."""
    buffers: dict[object, "_Guarded"] | None = None
    """The arrays of the calls so far, if each argument is to keep its address."""
    start: threading.Barrier | None = None
    """Where the threads meet, if several make a call at once."""
    spy: Spy = lambda call, inputs: call()


class _Guarded:
    """An array in the tested code's own memory, between two guard bands."""

    def __init__(self, caller: "Caller", like: np.ndarray, guard: float, offset: int) -> None:
        band = (min(like.size, 2**16) + 4 * sum(like.shape[-1:]) + 319) // 64 * 64
        self._kind, self._device = caller.kind, caller.device
        self._guard, self._length = like.dtype.type(guard), like.size + 2 * band
        self._inside = slice(band + offset, band + offset + like.size)
        self._whole = None

    def put(self, values: np.ndarray) -> object:
        """Write the values and the guard bands, and return the array that the tested code gets."""
        self._values, host = values, np.empty(self._length, values.dtype)
        host[: self._inside.start] = host[self._inside.stop :] = self._guard
        host[self._inside].reshape(values.shape)[...] = values
        if self._whole is None:
            self._whole = self._kind.adopt(host, self._device)
        else:
            self._whole[...] = self._kind.adopt(host, self._device)
        return self._whole[self._inside].reshape(values.shape)

    def take(self, function: str, role: str, may_change: bool = False) -> np.ndarray:
        """Read the array back. Fail if a guard band has changed, or the array has and may not."""
        whole = self._kind.to_numpy(self._whole)
        inside = whole[self._inside].reshape(self._values.shape)
        if not may_change and not np.array_equal(inside, self._values):
            require(same_bits(f"{function} changes its {role}", inside, self._values))
        ends = whole[: self._inside.start], whole[self._inside.stop :]
        if any(end.tobytes() != self._guard.tobytes() * len(end) for end in ends):
            guards = np.full_like(bands := np.concatenate(ends), self._guard)
            what = f"memory outside the {role} of {function} was written"
            require(nowhere(what, bands.view(np.uint8) != guards.view(np.uint8)))
        return inside


class Caller:
    """Makes guarded calls of the code under test: with guard bands, time limit and sanitizer.

    It takes and returns NumPy arrays, whatever kind and device the tested code works on.
    """

    def __init__(self, kind: ArrayKind, device: str = "cpu", watch: Watch = unwatched) -> None:
        self.kind, self.device, self.watch = kind, device, watch
        self.conditions = Conditions()

    @contextmanager
    def under(self, **changes: Any) -> Iterator[None]:
        """A context in which some fields of `conditions` have other values."""
        before = self.conditions
        self.conditions = before._replace(**changes)
        try:
            yield
        finally:
            self.conditions = before

    def at_once(self, tasks: Sequence[Callable[[], Result]]) -> list[Result]:
        """Do each task, which makes one call, on a thread of its own. The calls overlap."""
        together, grace = self.under(start=starting_line(len(tasks))), self.conditions.grace
        with together, sanitized(), self.watch(grace), ThreadPoolExecutor(len(tasks)) as pool:
            return list(pool.map(operator.call, tasks))

    def call(self, function: Callable[[], Result]) -> Result:
        """Call a function under the time limit and the sanitizer. Its errors become `CallError`."""
        others = self.conditions.start
        with sanitized():
            try:
                with taking_turns(others) if others else self.watch(self.conditions.grace):
                    result = function()
                    self.kind.wait(self.device)  # A GPU reports faults, and hangs, only now.
            except (InternalError, NoAnswer):
                raise
            except (Exception, SystemExit) as error:
                raise_findings()  # A finding says more than the library's error does.
                if isinstance(error, NotEmulatedError):
                    raise
                raise CallError from error
            raise_findings()
        # The virtual GPU does all work at once, so the values alone would not show this.
        if not others and (operation := rotadj_emulator.join_streams()):
            what = f"the call leaves {operation} on a stream that nothing waits for"
            require(nowhere(what, True))
        return result

    def is_spoilt(self) -> bool:
        """Whether the device is unusable, as a real GPU is after an illegal access."""
        with suppress(Exception):
            self.kind.to_numpy(self.kind.adopt(np.zeros(1, "float32"), self.device))
            return False
        return True

    def updating(self, name: str, function: Tested, out: np.ndarray, inputs: Arrays) -> np.ndarray:
        """Call a function that changes its first argument, and return what that then holds."""
        target = self._buffer(OUTPUT, out, self.conditions.output_offset)
        array = target.put(out)
        self.with_inputs(name, lambda *arguments: function(array, *arguments), inputs)
        result = target.take(name, OUTPUT, may_change=True)
        return result if self.conditions.buffers is None else result.copy()

    def writing(self, name: str, function: Tested, like: np.ndarray, inputs: Arrays) -> np.ndarray:
        """Call a function that must overwrite all of its first argument, and return the result.

        That argument has the shape and the dtype of `like`, and starts out poisoned.
        """
        poison = self.conditions.poison
        cell = like.dtype.type(complex(poison, poison) if np.iscomplexobj(like) else poison)
        result = self.updating(name, function, np.broadcast_to(cell, like.shape), inputs)
        if poison and all(np.isfinite(array).all() for array in inputs.values()):
            left = np.isnan(result)
            if np.isfinite(poison):
                left |= (result.real == poison) | (result.imag == poison)
            if left.any():
                raise Unwritten(nowhere(f"{name} leaves part of out unwritten, or NaN", left))
        return result

    def with_inputs(
        self, name: str, f: Tested, inputs: Arrays, changing: Container = (), offsets: Mapping = {}
    ) -> Any:
        """Call `f` on guarded copies of `inputs`, of which it may write those in `changing`.

        The guard bands of floats hold NaN, so a read past either end shows in the result. An
        input in `offsets` starts so many elements past an aligned address.
        """
        usual = self.conditions.input_offset
        held = {role: self._buffer(role, x, offsets.get(role, usual)) for role, x in inputs.items()}
        arguments = [held[role].put(array) for role, array in inputs.items()]
        if self.conditions.is_late:
            write_late(self.kind, self.device, arguments)
        result = self.call(lambda: f(*arguments))
        for role, buffer in held.items():
            buffer.take(name, role, role in changing)
        return result

    def _buffer(self, role: str, like: np.ndarray, offset: int) -> _Guarded:
        guard = SENTINEL if role == OUTPUT else np.nan if like.dtype.kind in "fc" else 0
        buffers = {} if self.conditions.buffers is None else self.conditions.buffers
        if (key := (role, like.shape, like.dtype)) not in buffers:
            buffers[key] = _Guarded(self, like, guard, offset)
        return buffers[key]
