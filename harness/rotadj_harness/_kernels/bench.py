"""Timing any kernel beside its reference."""

import secrets
from contextlib import suppress
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from rotadj.extend import KINDS, SameKind
from rotadj_harness._core.comparisons import NoAnswer, Violation, widened
from rotadj_harness._core.guards import Caller
from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.backward import Backward
from rotadj_harness._kernels.kernel import Kernel, KernelCase, described
from rotadj_harness._kernels.problems import Forward, Inputs
from rotadj_harness._kernels.screening import CHUNK, judged
from rotadj_harness._results.rows import COMPILED, Setting
from rotadj_harness._timing.measurement import TimedCall, Verdict


class KernelWorkload(NamedTuple):
    """One case of a benchmark of a kernel that is no rotation."""

    family: str
    arrays: str
    sizes: tuple[tuple[str, int], ...]
    shape: tuple[int, ...]
    """The shape of the first input."""
    op: str
    dtype: str
    threads: int = 1
    budget_share: float = 1.0

    @property
    def setting(self) -> Setting:
        shape, sizes = "x".join(map(str, self.shape)), described(dict(self.sizes))
        return Setting(self.op, "", self.dtype, shape, 0.0, self.threads, self.family, sizes=sizes)


def outline(kernel: Kernel, device: str) -> tuple[KernelWorkload, ...]:
    """A workload for each op and dtype. A run plans from these, without loading the kernel."""
    sizes, ops = kernel.timed_sizes(device), ("forward", "gradient")[: 1 + bool(kernel.gradients)]
    shared = kernel.family, kernel.arrays, tuple(sizes.items()), kernel.shapes(sizes)[0] or (1,)
    return tuple(KernelWorkload(*shared, *each) for each in product(ops, kernel.dtypes))


class TimedKernel(TimedCall):
    """A kernel, or its reference as a peer, as a call that can be timed and checked.

    Each timed call gets newly drawn inputs, and is compared with the reference as a whole.
    """

    def __init__(self, kernel: Kernel, role: str, device: str, workload: KernelWorkload) -> None:
        """Set up the call. `role` is a peer's name, or empty for the kernel itself."""
        self.kind = KINDS["numpy" if role and kernel.arrays == "cupy" else kernel.arrays]
        self._device = self.kind.home(kernel.home(device))
        self._is_peer, self._count = bool(role), secrets.randbits(40)
        problem = Backward if workload.op == "gradient" else Forward
        for kind in (kernel.plain, "positive"):
            case = KernelCase(dict(workload.sizes), workload.dtype, kind)
            self._problem = problem(kernel, Caller(self.kind), case)
            with suppress(NoAnswer):
                small = self._problem.but(sizes=kernel.fitted(case.sizes, CHUNK))
                small.expected(small.draw(0))  # It shows the function's domain at little cost.
                self._known = self._problem.draw(0)
                count = sum(each.numbers.size for each in self._problem.exact(self._known))
                break
        else:
            raise NoAnswer("the reference has no finite answer at these sizes")
        made = count * Value.of("", np.zeros(1), case.dtype).stored.nbytes
        self.least_bytes = sum(each.stored.nbytes for each in self._known) + made
        self._x, self._arrays = self._known, self._placed(self._known)
        own = partial(kernel.reference, bits=0) if role else kernel.function
        self._function = own(case, device=self._device)
        if role == COMPILED:
            self()  # This builds a model, which the compiler must not see.
            self._function = self.kind.xp.compile(self._function)
        self._draw_ahead()

    def __call__(self) -> object:
        return self._problem.run(self._function, self._x, self._arrays)

    def scramble(self) -> None:
        self._load(*self._next)

    def observe(self, result: object) -> list[Value]:
        return self._problem.fetched(result)

    def is_right(self, seen: list[Value]) -> bool:
        """Compare a timed call's results with the reference's. A peer is trusted.

        The bound is measured only if it is needed. That is done on other values of the same kind,
        so only its mean is used.
        """
        self._draw_ahead()
        if self._is_peer:
            return True
        exact = self._problem.reference(self._x, 64)
        return len(seen) == len(exact) and all(
            _is_near(got, right, np.zeros(1))
            or _is_near(got, right, self._problem.expected(self._known)[n].bound)
            for n, (got, right) in enumerate(zip(seen, exact, strict=True))
        )

    def restore(self) -> None:
        self._load(self._known, self._placed(self._known))

    def judge(self, result: object) -> Verdict:
        try:
            claim, errors = judged(self._problem, self._known, self._problem.fetched(result))
        except Violation as violation:
            return Verdict("fail", str(violation))
        sizes = (abs(widened(each.numbers)) for each in self._problem.exact(self._known))
        peaks = [each.max(initial=0, where=np.isfinite(each)) or 1 for each in sizes]
        error = float(np.max(np.divide(errors, peaks)))
        if claim.worst().excess <= 1:
            return Verdict("pass", error=error)
        if self._is_peer:
            return Verdict("inexact", "less accurate than a kernel must be", error)
        return Verdict("fail", claim.located(), error)

    def _placed(self, x: Inputs) -> list[SameKind]:
        return [each.placed(self.kind, self._device) for each in x]

    def _draw_ahead(self) -> None:
        """Draw the next inputs and put them on the device now.

        Then `scramble` is a copy within the device, which does not drain its queue.
        """
        self._count += 1
        x = self._problem.draw(self._count)
        self._next = x, self._placed(x)

    def _load(self, x: Inputs, arrays: list[SameKind]) -> None:
        self._x = x
        for target, source in zip(self._arrays, arrays, strict=True):
            target[...] = source


def _is_near(got: Value, exact: Value, bound: np.ndarray) -> bool:
    """Whether a result is near the exact one on average, leaving out its worst hundredth.

    A few elements may sit on a jump of the function, or have no answer.
    """
    if got.numbers.shape != exact.numbers.shape:
        return False
    known, room = np.isfinite(exact.numbers), bound[np.isfinite(bound)]
    misses = np.sort(abs(widened(got.numbers) - exact.numbers)[known])
    kept = misses[: len(misses) * 99 // 100]
    if not (kept.size and room.size):
        return True
    return bool(kept.mean() <= 2 * room.mean() + 0.02 * abs(widened(exact.numbers)[known]).mean())
