"""Laws of a kernel's conduct: what it touches, what it remembers, and how it adds."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import rotadj
from rotadj.extend import Operation, standing_in
from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Claims, Comparison
from rotadj_harness._core.trial import unless_on_a_gpu
from rotadj_harness._rotation import inputs, oracle
from rotadj_harness._rotation.cases import Case, Pose
from rotadj_harness._rotation.law import costly_law, first_pair, law, needs, of_each_operation
from rotadj_harness._rotation.oracle import peak
from rotadj_harness._rotation.problems import Decided, GuardedBackend, Rotating

REPEATS, EQUAL_CALLS, EDITS = 10, 40, 3
THREADS, ROUNDS = 3, 3


law("memory", inputs.CONTENDED)(of_each_operation(laws.memory))


@law("batch", inputs.NARROW)
def batch(subject: GuardedBackend, case: Case) -> Claims:
    """An image's result does not change with the other images of its batch."""
    case = case.but(shape=(max(case.shape[0], 2), *case.sides))
    kept = (np.arange(case.shape[0]) % 2 == case.seed % 2)[:, None, None]
    for f in subject.problems(case):
        gain = 2.0 ** min(30, f.precision.max_exponent // 2)
        x, loud = f.draw(0), gain * case.but(data="noise").images(1, f.operation)
        quiet, disturbed = f(x), f(np.where(kept, x, loud))
        what = f"{f.name} lets one image of a batch affect another"
        yield f.alike(what, np.where(kept, disturbed, quiet), quiet, f.size(x))


law("alignment", inputs.PACKED)(of_each_operation(laws.alignment))


@law("history", inputs.FEW._replace(others="", blobs=inputs.TWO_BLOBS))
def history(subject: GuardedBackend, case: Case) -> Claims:
    for operation in subject.operations:
        problems = [(what, Decided(subject, operation, c)) for what, c in _steps(subject, case)]
        changes = [(what, f, f.draw(0)) for what, f in problems]
        if case.data != "blob":
            _, f, x = changes[0]
            edited = x.copy()
            edited[-1, x.shape[1] // 2, x.shape[2] // 2] *= -3
            changes += [("everything", f, x), ("one pixel", f, edited)]
        yield from laws.history(changes)


def _steps(subject: GuardedBackend, case: Case) -> Iterator[tuple[str, Case]]:
    """Cases for the law `history`, each with the name of what differs from the one before."""
    yield "", case
    yield "the values", (case := case.but(seed=case.seed + 1))
    slight = 100 * float(oracle.slack(case).max()) / sum(case.sides)
    moves: dict[str, Pose] = {"the angle": (0.3, 0, 0), "the angle's last digits": (slight, 0, 0)}
    moves |= {"the centre's row": (0, 0.4, 0), "the centre's column": (0, 0, -0.3)}
    for name, (da, dy, dx) in moves.items():
        *others, (angle, row, column) = case.poses
        yield name, (case := case.but(poses=(*others, (angle + da, row + dy, column + dx))))
    if case.shifts:
        yield "the shift", (case := case.but(shifts=tuple((y + 0.7, x) for y, x in case.shifts)))
    count, height, width = case.shape
    yield "the shape", (case := case.but(shape=(count, width, height)))
    for method in sorted(set(subject.backend.methods) - {case.method, "fft"})[:1]:
        yield "the method", case.but(method=method)


@law("replay", inputs.REPEATED, built_in=first_pair)
def replay(subject: GuardedBackend, case: Case) -> Claims:
    """No cached result is returned for new values, or rescaled for nearly proportional ones."""
    # A built-in backend's operations, methods and dtypes all take one path to their kernels.
    for f in subject.problems(case)[: 1 if subject.built_in else None]:
        yield from laws.staleness(f, EQUAL_CALLS) if case.size < 2**12 else ()
        yield from laws.rescaling(f, _impulses(f.draw(0), case.random(2)))


def _impulses(like: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Stacks that each light one pixel near the middle, where it stays in view."""
    _, height, width = like.shape
    for _ in range(EDITS):
        row, column = (random.integers(side // 3, 2 * side // 3 + 1) for side in (height, width))
        impulse = np.zeros_like(like)
        impulse[random.integers(len(like)), row, column] = 5
        yield impulse


@law("threads", inputs.SHARED)
def threads(subject: GuardedBackend, case: Case) -> Claims:
    """Calls from several threads do not disturb each other.

    Each thread has the same shape, but values and angles of its own.
    """
    cases = [case.but(poses=tuple((a + n, *c) for a, *c in case.poses)) for n in range(THREADS)]
    for operation in subject.operations:
        yield from laws.threads([Rotating(subject, operation, each) for each in cases], ROUNDS)


_ON_STREAMS = inputs.FEW._replace(others="", resized=1)
costly_law("streams", _ON_STREAMS, unless_on_a_gpu)(of_each_operation(laws.streams))


@law("races", inputs.CROWDED, needs("adjoint"), methods=("bilinear", "bicubic"))
def races(subject: GuardedBackend, case: Case) -> Claims:
    """The adjoint gives the same result each time, on cases where its threads tend to collide."""
    return laws.repeatability(Rotating(subject, Operation.ADJOINT, case), REPEATS)


@law("atomics", inputs.ADDITIONS, needs("scatter_add"), methods=())
def atomics(subject: GuardedBackend, case: Case) -> Claims:
    """No addition is lost under contention. Small whole numbers sum exactly in any order."""
    rounds, cells, additions = case.shape
    random = case.random(0)

    def whole_numbers(count: int) -> np.ndarray:
        real, imaginary = random.choice([-2, -1, 1, 2, 3], (2, count))
        return (real + 1j * imaginary if case.is_complex else real).astype(case.dtype)

    for _ in range(rounds):
        out, values = whole_numbers(cells), whole_numbers(additions)
        index = random.integers(cells, size=additions)
        got = subject.scatter_add(out, index, values)
        np.add.at(out, index, values)
        yield Comparison(f"{additions} additions to {cells} cells give a wrong sum", got, out, 0.0)


def _unless_opted_in(trial: Any) -> str | None:
    return None if {*trial.backend.accepts} - {"shift"} else "the backend takes only dense batches"


@law("opt-ins", inputs.Inputs(inputs.FEW.corners), _unless_opted_in)
def opt_ins(subject: GuardedBackend, case: Case) -> Claims:
    """What `accepts` lists gives the same results as dense batches do."""
    x, poses = case.images(), case.per_image(case.poses)
    bound = 4 * len(x) * oracle.tolerance(Operation.FORWARD, case).max() * peak(x).max()
    with standing_in(subject.backend) as name:

        def run(function: str, source: np.ndarray, **options: object) -> np.ndarray:
            options |= {"method": case.method, "center": poses[:, 1:], "backend": name}
            call = partial(getattr(rotadj, function), source, poses[:, 0], axes=(-2, -1), **options)
            return subject.caller.call(call)

        rotate, adjoint = partial(run, "rotate"), partial(run, "rotate_adjoint")
        strided = np.ascontiguousarray(x[::-1].swapaxes(1, 2))[::-1].swapaxes(1, 2)
        yield Comparison("strides change the result", rotate(strided), rotate(x), bound)
        repeated = rotate(np.repeat(x[:1], len(x), 0))
        yield Comparison("a broadcast changes the result", rotate(x[0]), repeated, bound)
        if Operation.ADJOINT in subject.operations:
            expected = x[0] + adjoint(x).sum(0)
            total = adjoint(x, input_shape=case.sides, out=x[0].copy(), accumulate=True)
            yield Comparison("a sum is wrong", total, expected, bound)
        if case.method != "fft":
            filled = rotate(x - 2) + 2  # The weights sum to 1.
            yield Comparison("fill is wrong", rotate(x, fill=2), filled, 4 * bound)
