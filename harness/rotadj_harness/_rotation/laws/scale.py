"""The reference law at the sizes where grids, indices and tiles run out."""

import timeit
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import rotadj_emulator
from rotadj.extend import Operation
from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Claims, LeftOut, nowhere
from rotadj_harness._core.guards import CallError, sanitized
from rotadj_harness._core.workers import free_memory
from rotadj_harness._rotation import inputs, windows
from rotadj_harness._rotation.cases import TAPPED, Case
from rotadj_harness._rotation.law import costly_law, unless_another
from rotadj_harness._rotation.problems import Decided, GuardedBackend

METHODS = tuple(sorted(TAPPED, key=lambda method: method == "nearest"))
"""The methods with taps, "nearest" last, since a law that tries only one takes the first."""

SAMPLE_SHARE, EDITS = 64, 4


@costly_law("sizes", inputs.LONG, methods=METHODS)
def sizes(subject: GuardedBackend, case: Case) -> Claims:
    """The reference law holds past 2^16 rows, columns and images, and past 2^20 pixels."""
    with _if_affordable(subject, case):
        for operation in subject.operations if case.size > 2**20 else subject.rotations:
            yield from laws.reference(Decided(subject, operation, case))
            if case.size > 2**20:
                yield from _follows_an_edit(subject, operation, case)


@costly_law("large", inputs.LARGE, unless_another, methods=METHODS)
def large(subject: GuardedBackend, case: Case) -> Claims:
    """The reference law holds past 2^24 pixels, on sampled windows and wherever it looks wrong."""
    with _if_affordable(subject, case), sanitized(sanitize=False):
        for operation in subject.operations if case.shape[0] == 1 else subject.rotations:
            got = subject.apply(operation, x := case.images(0, operation), case)
            chosen = windows.suspects(operation, x, got, case)
            for window in (*chosen, *windows.samples(got.shape, case.random(1))):
                yield windows.agreement(operation, x, got, case, window)
            del got  # Or the next call would need room for two.
        yield from _follows_an_edit(subject, subject.rotations[0], case)


def _follows_an_edit(subject: GuardedBackend, operation: Operation, case: Case) -> Claims:
    """A change of a few pixels changes the result, although a key of samples would miss them.

    A built-in backend keeps no results, so it is spared the calls.
    """
    if subject.built_in:
        return
    x = case.images(0, operation)
    edit, sides = np.zeros_like(x), np.array(x.shape)
    places = case.random(2).integers(sides * 2 // 5, sides * 3 // 5 + 1, (EDITS, x.ndim))
    edit[tuple(places.T)] = 5 * abs(x).max()
    with sanitized(sanitize=False), subject.caller.under(buffers={}):
        before = subject.apply(operation, x, case)
        if np.array_equal(before, subject.apply(operation, x + edit, case)):
            what = f"{EDITS} changed pixels leave the result as it was, as if it came from a cache"
            yield nowhere(what, subject.apply(operation, edit, case) != 0)  # They are in view.


@contextmanager
def _if_affordable(subject: GuardedBackend, case: Case) -> Iterator[None]:
    """A context for a large case, which raises `LeftOut` if there is too little memory or time."""
    name = "x".join(map(str, case.shape))
    # Memory is needed for the two arrays, the virtual GPU's copies of them, and some masks.
    copies = 4.5 if rotadj_emulator.installed_card() else 2.5
    needed = copies * case.size * np.dtype(case.dtype).itemsize
    if needed > free_memory():
        raise LeftOut(f"{name}, which needs {needed / 2**30:.1f} GiB of free memory")
    if (seconds := _expected_seconds(subject, case)) > subject.patience:
        raise LeftOut(f"{name}, on which a call would take over {subject.patience:g} s")
    try:
        with subject.caller.under(grace=subject.caller.conditions.grace + 4 * seconds):
            yield
    except (CallError, MemoryError) as error:
        if "MemoryError" not in type(error.__cause__ or error).__name__:
            raise
        raise LeftOut(f"{name}, for which the memory ran out") from None


def _expected_seconds(subject: GuardedBackend, case: Case) -> float:
    """Estimate a call's time from a small sample of the same proportions.

    The sample is timed twice, since its first call may compile.
    """
    shape = list(case.shape)
    while np.prod(shape) > min(case.size / SAMPLE_SHARE, 2**20) and max(shape) > 1:
        shape[shape.index(max(shape))] = -(-max(shape) // 2)
    sample, operation = case.resized((shape[0], shape[1], shape[2])), subject.rotations[-1]
    x = sample.images(0, operation)
    seconds = timeit.repeat(lambda: subject.apply(operation, x, sample), number=1, repeat=2)
    return min(seconds) * case.size / sample.size
