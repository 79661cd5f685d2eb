"""Laws of a kernel's conduct: what it touches, what it remembers, and how it adds."""

from collections.abc import Iterator

import numpy as np

import rotadj
from rotadj import _registry
from rotadj._backend import TAPPED
from rotadj_harness._laws import inputs, oracle
from rotadj_harness._laws.algebra import agrees, gain, operators
from rotadj_harness._laws.cases import Case, Pose
from rotadj_harness._laws.law import Claims, law
from rotadj_harness._laws.oracle import peak, rounding
from rotadj_harness._laws.subject import Subject
from rotadj_harness._laws.verdicts import Comparison, nowhere

REPEATS = 10


@law("memory", inputs.CONTENDED)
def memory(subject: Subject, case: Case) -> Claims:
    """All of `out` is written, whatever it held; nothing else is; the inputs are unchanged.

    The subject watches for these in every call of every law. This one varies what `out` holds.
    """
    x = case.images()
    for op in operators(subject):
        first, second = (subject.apply(op, x, case, poison) for poison in (np.nan, -(2.0**40)))
        bound = 4 * rounding(case) * peak(x) * gain(op, case)
        yield Comparison(
            f"{op} depends on what out held, or differs by chance", second, first, bound
        )


@law("batch", inputs.NARROW)
def batch(subject: Subject, case: Case) -> Claims:
    """An image's result does not change with the other images of its batch."""
    case = case.but(shape=(max(case.shape[0], 2), *case.sides))
    x, kept = case.images(), np.arange(case.shape[0]) % 2 == case.seed % 2
    loud = np.where(kept[:, None, None], x, 2.0**30 * case.images(1, "noise"))
    for op in operators(subject):
        quiet, disturbed = subject.apply(op, x, case), subject.apply(op, loud, case)
        bound = 4 * rounding(case) * peak(x) * gain(op, case)
        what = f"{op} lets one image of a batch affect another"
        yield Comparison(what, disturbed[kept], quiet[kept], bound[kept])


@law("history", inputs.Inputs(inputs.FEW.corners), against_reference=True)
def history(subject: Subject, case: Case) -> Claims:
    """No result depends on an earlier call: the buffers stay, and one thing changes at a time."""
    subject.buffers = {}
    try:
        for op in operators(subject):
            for change, step in _changes(subject, case):
                claim = agrees(subject, step, op)
                yield claim._replace(
                    what=f"{claim.what}{change and f' after a change of {change}'}"
                )
            if case.data != "blob":
                x = case.images() * oracle.decided(op, case)
                subject.apply(op, x, case)
                x[-1, case.shape[1] // 2, case.shape[2] // 2] *= -3
                claim = oracle.agreement(op, x, subject.apply(op, x, case), case)
                yield claim._replace(what=f"{claim.what} after a change of one pixel")
    finally:
        subject.buffers = None


def _changes(subject: Subject, case: Case) -> Iterator[tuple[str, Case]]:
    """Each step keeps the changes before it."""
    yield "", case
    yield "the values", (case := case.but(seed=case.seed + 1))
    slight = 100 * float(oracle.slack(case).max()) / sum(case.sides)
    moves: dict[str, Pose] = {"the angle": (0.3, 0, 0), "the angle's last digits": (slight, 0, 0)}
    moves |= {"the centre's row": (0, 0.4, 0), "the centre's column": (0, 0, -0.3)}
    for name, (da, dy, dx) in moves.items():
        *others, (angle, row, column) = case.poses
        yield name, (case := case.but(poses=(*others, (angle + da, row + dy, column + dx))))
    count, height, width = case.shape
    yield "the shape", (case := case.but(shape=(count, width, height)))
    for method in sorted(set(subject.backend.methods) - {case.method, "fft"})[:1]:
        yield "the method", case.but(method=method)


@law("races", inputs.CROWDED, methods=("bilinear", "bicubic"))
def races(subject: Subject, case: Case) -> Claims:
    """The adjoint gives the same sums time after time, where its threads are likely to collide."""
    y = case.images()
    first, bound = subject.apply("adjoint", y, case), 4 * rounding(case) * peak(y)
    for _ in range(REPEATS):
        again = subject.apply("adjoint", y, case)
        yield Comparison("adjoint differs between runs, as if by a data race", again, first, bound)


@law("atomics", inputs.ADDITIONS, needs="scatter_add", methods=())
def atomics(subject: Subject, case: Case) -> Claims:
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


@law("non-finite", inputs.CLEAR, methods=TAPPED, built_in_only=True)
def non_finite(subject: Subject, case: Case) -> Claims:
    """A NaN reaches only the outputs whose taps include it."""
    x, spot = case.images(), np.zeros(case.shape)
    spot[:, case.shape[1] // 2, case.shape[2] // 3] = 1
    for op in ("forward", "adjoint"):
        reached = np.isnan(subject.apply(op, np.where(spot, np.nan, x), case))
        weights = abs(oracle.exact(op, spot, case))
        yield nowhere(f"{op} loses a NaN", ~reached & (weights > rounding(case)))
        yield nowhere(f"{op} spreads a NaN past its taps", reached & (weights == 0))


@law("opt-ins", inputs.Inputs(inputs.FEW.corners), needs_opt_ins=True)
def opt_ins(subject: Subject, case: Case) -> Claims:
    """What `accepts` lists gives the same results as dense batches do."""
    x, poses = case.images(), case.per_image(case.poses)
    bound = 4 * len(x) * oracle.tolerance("forward", case).max() * peak(x).max()
    with _registry.standing_in(subject.backend) as name:

        def run(function: str, source: np.ndarray, **options: object) -> np.ndarray:
            options |= {"method": case.method, "center": poses[:, 1:], "backend": name}
            return subject.call(getattr(rotadj, function), source, poses[:, 0], **options)

        strided = np.ascontiguousarray(x[::-1].swapaxes(1, 2))[::-1].swapaxes(1, 2)
        yield Comparison(
            "strides change the result", run("rotate", strided), run("rotate", x), bound
        )
        repeated = run("rotate", np.repeat(x[:1], len(x), 0))
        yield Comparison("a broadcast changes the result", run("rotate", x[0]), repeated, bound)
        total = run("rotate_adjoint", x, input_shape=case.sides, out=x[0].copy(), accumulate=True)
        yield Comparison("a sum is wrong", total, x[0] + run("rotate_adjoint", x).sum(0), bound)
        if case.method != "fft":
            filled = run("rotate", x - 2) + 2  # The weights sum to 1.
            yield Comparison("fill is wrong", run("rotate", x, fill=2), filled, 4 * bound)
