"""The general laws, which yield claims about a problem: a function, its inputs and its bounds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from rotadj.extend import thread_limit
from rotadj_harness._core.comparisons import Bound, Claims, Comparison, inner, same_bits, widened
from rotadj_harness._core.guards import Caller
from rotadj_harness._core.precision import Precision
from rotadj_harness._core.stress import side_stream

Input = TypeVar("Input")


class Problem(ABC, Generic[Input]):
    """One function under test, on inputs of one shape and dtype, with its reference and bounds."""

    name: str
    caller: Caller
    trials: int = 1
    """How many inputs a law draws."""

    @abstractmethod
    def __call__(self, x: Input) -> np.ndarray:
        """The function's result, from a guarded call."""

    @abstractmethod
    def draw(self, number: int) -> Input:
        """A random input. The same number gives the same input."""

    @abstractmethod
    def against_reference(self, x: Input, got: np.ndarray) -> Comparison:
        """The claim that `got` is the right result for `x`."""

    @abstractmethod
    def size(self, x: Input) -> Bound:
        """The magnitude of an input, as `alike` takes it."""

    @abstractmethod
    def alike(self, what: str, got: np.ndarray, expected: np.ndarray, size: Bound) -> Comparison:
        """The claim that two results of inputs of this size differ by rounding alone."""


class Linear(Problem[np.ndarray]):
    """A linear function of one array."""

    precision: Precision
    weights: tuple[complex, float]
    """Two factors for a linear combination. The first is complex if the function must allow it."""


class AdjointPair(ABC):
    """Two linear functions, of which each should be the other's adjoint."""

    forward: Linear
    adjoint: Linear
    is_real: bool = False
    """Whether the inner product is `Re <a, b>`, as a map between real and complex arrays needs."""

    @abstractmethod
    def product_bound(self, x: np.ndarray, y: np.ndarray) -> float:
        """How far rounding can part `<A x, y>` from `<x, A^H y>`."""

    @abstractmethod
    def matrices(self) -> tuple[np.ndarray, np.ndarray, Bound] | None:
        """Each side's results for impulses, as rows, and a bound on an entry. None if too large."""

    def locate(self, x: np.ndarray, y: np.ndarray) -> str:
        """Words that lead to the fault behind a failed dot test, if there is a way to find it."""
        return ""


def signed_noise(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Noise of random sign, with magnitudes from 0.5 to 1.5.

    No value is near zero, so that no matrix entry can hide behind a small one.
    """
    return random.uniform(0.5, 1.5, shape) * random.choice([-1.0, 1.0], shape)


def reference(f: Problem[Input]) -> Claims:
    """The result matches the reference's, within the problem's bound."""
    for x in map(f.draw, range(f.trials)):
        yield f.against_reference(x, f(x))


def linearity(f: Linear) -> Claims:
    """A (a x + b z) = a A x + b A z, and last of all A 0 = 0."""
    a, b = f.weights
    for n in range(f.trials):
        x, z = f.draw(2 * n), f.draw(2 * n + 1)
        size = abs(a) * f.size(x) + abs(b) * f.size(z)
        yield f.alike(f"{f.name} is not linear", f(a * x + b * z), a * f(x) + b * f(z), size)
    yield Comparison(f"{f.name} of zero is not zero", f(0 * x), 0.0, 0.0)


def scaling(f: Linear, share_of_range: float) -> Claims:
    """A (s x) = s A x, for a large and a small power of two."""
    x, large = f.draw(0), 2.0 ** int(share_of_range * f.precision.max_exponent)
    plain = f(x)
    for factor in (large, 1 / large):
        scaled = widened(f(x * factor)) / factor
        yield f.alike(f"{f.name} does not scale by {factor:.0e}", scaled, plain, f.size(x))


def adjoint(pair: AdjointPair) -> Claims:
    """<A x, y> = <x, A^H y>, and two small matrices are transposes entry by entry."""
    a, b = pair.forward, pair.adjoint
    for n in range(a.trials):
        x, y = a.draw(2 * n), b.draw(2 * n + 1)
        left, right, bound = inner(a(x), y), inner(x, b(y)), pair.product_bound(x, y)
        if pair.is_real or not np.iscomplexobj(x):
            left, right = left.real, right.real
        what = f"<A x, y> = {left:.9g}, but <x, A^H y> = {right:.9g}, for {a.name} and {b.name}"
        hint = pair.locate(x, y) if abs(left - right) > bound else ""
        yield Comparison(what + hint, left, right, bound)
    if matrices := pair.matrices():
        forward, backward, room = matrices
        what = f"the matrix of {b.name} is not the transpose of {a.name}'s"
        yield Comparison(what, backward, forward.T, room)


def history(changes: Sequence[tuple[str, Problem[Input], Input]]) -> Claims:
    """No result depends on an earlier call: the buffers stay, and one thing changes at a time.

    Each change is what differs from the call before, in words, with its problem and its input.
    """
    with changes[0][1].caller.under(buffers={}):
        for change, f, x in changes:
            claim = f.against_reference(x, f(x))
            yield claim._replace(what=claim.what + (change and f" after a change of {change}"))


def staleness(f: Problem[Input], calls: int) -> Claims:
    """No cached result is returned for new values, even after many calls with equal ones."""
    x, z = f.draw(0), f.draw(1)
    fresh, what = f(z), f"{f.name} goes stale after {calls} equal calls"
    with f.caller.under(buffers={}):
        first = f(x)
        for _ in range(calls):
            yield f.alike(what, f(x), first, f.size(x))
        yield f.alike(what, f(z), fresh, f.size(z))


def rescaling(f: Linear, edits: Iterable[np.ndarray]) -> Claims:
    """No old result is rescaled for an input that is a multiple of the last but for an edit."""
    x, what = f.draw(0), f"{f.name} rescales its last result for an input that is no multiple"
    with f.caller.under(buffers={}):
        for edit in edits:
            f(f.draw(1))
            change, before = f(edit), f(x)
            yield f.alike(what, f(2 * x + edit), 2 * before + change, 2 * f.size(x) + f.size(edit))


def alignment(f: Problem[Input]) -> Claims:
    """The result does not depend on where a contiguous array starts."""
    aligned = f(x := f.draw(0))
    for inputs, output in ((1, 0), (0, 1), (2, 3)):
        with f.caller.under(input_offset=inputs, output_offset=output):
            got = f(x)
        what = f"{f.name} changes with alignment, at offsets {inputs} of input and {output} of out"
        yield f.alike(what, got, aligned, f.size(x))


def threads(problems: Sequence[Problem[Input]], rounds: int) -> Claims:
    """Calls from several threads at once give what they give one after another."""
    inputs = [f.draw(n) for n, f in enumerate(problems)]
    calls = list(map(partial, problems, inputs))
    alone = [call() for call in calls]
    for _ in range(rounds):
        together = problems[0].caller.at_once(calls)
        for f, x, got, expected in zip(problems, inputs, together, alone, strict=True):
            what = f"{f.name} changes while another thread calls it"
            yield f.alike(what, got, expected, f.size(x))


def streams(f: Problem[Input]) -> Claims:
    """On a side stream, a call comes after the work before it, and before the work after it."""
    plain = f(x := f.draw(0))
    with side_stream(f.caller.kind, f.caller.device), f.caller.under(is_late=True):
        aside = f(x)
    yield f.alike(f"{f.name} does not work in the current stream", aside, plain, f.size(x))


def memory(f: Problem[Input]) -> Claims:
    """The result does not depend on what the output array held before the call.

    Other faults of memory are caught by every guarded call.
    """
    first = f(x := f.draw(0))
    with f.caller.under(poison=-(2.0**40)):
        second = f(x)
    what = f"{f.name} depends on what out held, or differs by chance"
    yield f.alike(what, second, first, f.size(x))


def repeatability(f: Problem[Input], repeats: int) -> Claims:
    """The result is the same time after time, but for the order of its sums."""
    x = f.draw(0)
    first, what = f(x), f"{f.name} differs between runs, as if by a data race"
    for _ in range(repeats):
        yield f.alike(what, f(x), first, f.size(x))


def determinism(f: Problem[Input], repeats: int = 2) -> Claims:
    """The result has the same bits on every run, at any thread count and in any order of blocks."""
    x = f.draw(0)
    first, what = f(x), f"{f.name} is declared deterministic, but differs between runs"
    for number in range(repeats):
        with thread_limit(3 if number % 2 else 1):
            yield same_bits(what, f(x), first)
