"""A kernel's forward pass on one case, as a problem for the general laws."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np

from rotadj.extend import KINDS, SameKind
from rotadj_harness._core.comparisons import Bound, Comparison, NoAnswer, nowhere, require, widened
from rotadj_harness._core.guards import Caller
from rotadj_harness._core.laws import Problem
from rotadj_harness._core.precision import Precision
from rotadj_harness._core.stress import poisoning_new_memory
from rotadj_harness._core.terminal import UsageError, one_line
from rotadj_harness._kernels import bounds, values
from rotadj_harness._kernels.arrays import FLOATS, LAYOUTS, Number, Value, results_of
from rotadj_harness._kernels.bounds import Expected
from rotadj_harness._kernels.kernel import UPSTREAM, Function, Kernel, KernelCase
from rotadj_harness._kernels.shaking import LARGE, Shaker

Inputs = Sequence[Value]

HAS_SHAPE = "has shape"

FEWEST_SAMPLES = 64
"""About how many elements of results are wanted, at the least, to estimate their usual size."""


class Forward(Problem[Inputs]):
    """A kernel's forward pass on one case. Its result is all the outputs, flat and end to end."""

    name, is_a_gradient = "the kernel", False

    def __init__(self, kernel: Kernel, caller: Caller, case: KernelCase) -> None:
        self.kernel, self.caller, self.case = kernel, caller, case
        self._expected: dict[int, list[Expected]] = {}
        self._plain: list[bounds.Plain] | None = None
        self._own_dtypes: list[Value] | None = None
        self._is_steady = False
        self._draws: dict[int, Inputs] = {}
        self._exact: dict[int, tuple[Inputs, list[Value]]] = {}
        self._places: list[tuple[tuple[int, ...], np.ndarray]] = []
        self.seconds, self.results = math.inf, 0
        """The time of the kernel's quickest call, and the number of elements in its results."""
        self.obstacle: str | None = None
        """What kept a trial launch from finishing."""

    def but(self, **changes: Any) -> Self:
        """The same problem on another case."""
        return type(self)(self.kernel, self.caller, self.case.but(**changes))

    def only(self, x: Inputs, places: list[np.ndarray]) -> Self:
        """The same problem for these inputs, with only some flat places of each result."""
        part = self.but()
        part._places = [(e.numbers.shape, at) for e, at in zip(self.exact(x), places, strict=True)]
        return part

    def selected(self, results: list[Value]) -> list[Value]:
        """The part of some results that this problem is about."""
        if len(self._places) != len(results):
            return results
        return [
            each._replace(numbers=each.numbers.ravel()[at]) if each.numbers.shape == shape else each
            for each, (shape, at) in zip(results, self._places, strict=True)
        ]

    def draw(self, number: int) -> Inputs:
        """Random inputs. The first two are kept with their bounds, for every configuration."""
        x = self._draws.get(number) or self._drawn(self.case, number)
        return self._draws.setdefault(number, x) if number < 2 else x

    def __call__(self, x: Inputs) -> np.ndarray:
        return self.flat(x, self.outputs(x))

    def flat(self, x: Inputs, outputs: list[Value]) -> np.ndarray:
        """Check the outputs' form and their ties, and join them into one array to compare."""
        expected = self.expected(x)
        self.require_form(x, outputs)
        with np.errstate(all="ignore"):
            judged = [each.judged(got) for got, each in zip(outputs, expected, strict=True)]
            tied = [n for n, (_, is_tied) in enumerate(judged) if is_tied]
            if claim := bounds.broken_tie(expected, outputs, tied):
                require(claim)
        return np.concatenate([each.ravel() for each, _ in judged])

    def require_form(self, x: Inputs, outputs: list[Value]) -> None:
        """Fail if the outputs' number, shapes or dtypes are not the reference's.

        A dtype may also be one in `returns`, or any if the reference cannot run in the case's own.
        """
        exact = self.exact(x)
        what = f"{self.name} gives {len(outputs)} outputs, but the reference {len(exact)}"
        require(nowhere(what, len(outputs) != len(exact)))
        for (_, ours, _), (name, theirs, _) in zip(outputs, exact, strict=True):
            require(nowhere(f"{name} is no array of numbers", ours.dtype.kind not in "biufc"))
            what = f"{name} {HAS_SHAPE} {ours.shape}, but the reference's has {theirs.shape}"
            require(nowhere(what, ours.shape != theirs.shape))
        for got, own in zip(outputs, [] if self.is_a_gradient else self.own(x), strict=False):
            is_typed = not (isinstance(got, Number) or isinstance(own, Number))
            if is_typed and got.dtype not in (own.dtype, *self.kernel.returns):
                what = f"{own.name} is {got.dtype}, but the reference's is {own.dtype}"
                require(nowhere(what + self.kernel.how_to_allow.format(got.dtype), True))

    def own(self, x: Inputs) -> list[Value]:
        """Results of the reference with its dtypes for the case's, or none if it cannot run so."""
        if self._own_dtypes is None:
            self._own_dtypes = self.unwidened(x)
        return self._own_dtypes

    def unwidened(self, x: Inputs) -> list[Value]:
        with suppress(NoAnswer):
            return self.reference(x, 0)
        return []

    def claims(self, x: Inputs, got: np.ndarray) -> list[Comparison]:
        """For each output in a flat result, the claim that it is the reference's."""
        expected = self.expected(x)
        parts = np.split(got, np.cumsum([each.values.size for each in expected])[:-1])
        return list(map(Expected.against, expected, parts))

    def against_reference(self, x: Inputs, got: np.ndarray) -> Comparison:
        return max(self.claims(x, got), key=lambda claim: claim.worst().excess)

    def size(self, x: Inputs) -> Bound:
        return np.concatenate([each.bound.ravel() for each in self.expected(x)])

    def alike(self, what: str, got: np.ndarray, expected: np.ndarray, size: Bound) -> Comparison:
        # A NaN that comes every time is no race. The reference's laws name it.
        is_steady = np.isnan(got) & np.isnan(expected)
        got, expected = (np.where(is_steady, 0, each) for each in (got, expected))
        return Comparison(what, got, expected, 2 * size)

    def precision(self, x: Inputs) -> Precision:
        """The coarsest precision among the inputs and the kernel's declared one.

        An input in 8 bits does not count: it is exact as it is, and nothing is computed in so few.
        """
        dtypes = [each.dtype for each in x if each.dtype in FLOATS] or [self.case.dtype]
        return max(Precision.of(dtype, self.kernel.precision) for dtype in dtypes)

    def precisions(self, x: Inputs) -> list[Precision]:
        """The precision of each result: the inputs', unless the result's own dtype is finer.

        An input is exact, so its dtype says only how coarsely a kernel may compute a result of that
        dtype.
        """
        found, declared = [self.precision(x)] * len(self.exact(x)), self.kernel.precision
        # A backward pass may read a rounded result, whose dtype is its upstream gradient's.
        others = [*self.kernel.returns, *(e.dtype for e in x if e.name.startswith(UPSTREAM))]
        for n, dtype in enumerate(self._result_dtypes(x)[: len(found)]):
            if dtype in FLOATS:
                own = max(Precision.of(e, declared) for e in (dtype, *others) if e in FLOATS)
                found[n] = min(found[n], own)
        return found

    def _result_dtypes(self, x: Inputs) -> list[str]:
        return ["" if isinstance(each, Number) else each.dtype for each in self.own(x)]

    def exact(self, x: Inputs) -> list[Value]:
        """The reference's results in float64, cached until `forget`.

        Beside -inf in an input, an infinite result says no more than a NaN, since equal formulas
        differ there. It counts only for a whole masked row.
        """
        if id(x) not in self._exact:
            results, kinds = self._answer_to(x), {*self.case.kinds.values()} & {*values.MASKED}
            for n, (_, numbers, _) in enumerate(results) if kinds else ():
                if numbers.size and np.isfinite(numbers).mean() < values.MOSTLY:
                    raise NoAnswer
                if results[n].is_float and kinds != {values.MASKED_ROWS}:
                    unknown = np.where(np.isinf(numbers), np.nan, numbers)
                    results[n] = results[n]._replace(numbers=unknown)
            self._exact[id(x)] = x, results
        return self._exact[id(x)][1]

    @np.errstate(all="ignore")
    def expected(self, x: Inputs) -> list[Expected]:
        """The reference's results for these inputs, with their bounds, cached until `forget`."""
        if id(x) in self._expected:  # `_exact` keeps the inputs, so no others can have that id.
            return self._expected[id(x)]
        exact, precisions = self.exact(x), self.precisions(x)
        sizes = [math.prod(shape) for shape, _ in self._places] or [e.numbers.size for e in exact]
        # NumPy holds bfloat16 in 32 bits, so only the unwidened reference rounds to it.
        has_bfloat16 = self.is_a_gradient and any(each.dtype == "bfloat16" for each in x)
        rounds_unseen = min(precisions) < self.precision(x) or has_bfloat16
        unwidened = self.unwidened(x) if rounds_unseen else []
        plains = self._plain_results(x, exact)
        is_constant = any(values.is_nearly_constant(self.case.kind_of(each.name)) for each in x)
        kinked = self.kernel.gradients if self.is_a_gradient else ()
        shaker = Shaker(self.reference, x, exact, self.case.random(99), self.kernel.made, kinked)
        found = bounds.expectations(shaker, precisions, sizes, unwidened, plains, is_constant)
        return self._expected.setdefault(id(x), found)

    def forget(self, x: Inputs) -> None:
        self._expected.pop(id(x), None)
        self._exact.pop(id(x), None)

    def reference(self, x: Inputs, bits: int) -> list[Value]:
        """Run the reference on inputs that are widened to so many bits.

        If it raises or returns no numbers, this raises `NoAnswer`. A shaken input then gives no
        bound, and for any other the reference's file may be at fault.
        """
        kind = KINDS["torch" if self.kernel.arrays == "torch" else "numpy"]
        inputs = [each.widened(bits) for each in x]
        function, grace = self.kernel.reference(self.case, bits), 4 * self.caller.conditions.grace
        try:
            with np.errstate(all="ignore"), self.caller.watch(grace, "the reference"):
                arrays = [each.placed(kind) for each in inputs]
                outputs = self.fetched(self.run(function, inputs, arrays))
        except Exception as error:
            raise NoAnswer(f"raised {one_line(error)}") from error
        if not outputs or any(each.numbers.dtype.kind not in "biufc" for each in outputs):
            raise NoAnswer("returned neither an array nor a tuple of arrays")
        return self.selected(outputs)

    def _plain_results(self, x: Inputs, exact: list[Value]) -> list[bounds.Plain] | None:
        """Describe the reference's results on inputs like `x`, but with values of about 1.

        Indices and masks stay as they are, since they decide which elements are a fill.
        """
        stays = {n: e for n, e in enumerate(x) if not e.is_float or e.name in self.kernel.made}
        if self._plain and not stays:
            return self._plain
        count = min(max(FEWEST_SAMPLES // max(min(each.numbers.size for each in exact), 1), 3), 8)
        count = count if sum(each.numbers.size for each in x) < FEWEST_SAMPLES**2 else 3
        self._plain = None
        for kind in ("signed", "positive"):
            # An expanded upstream gradient is constant, and may make the whole result cancel.
            case = self.case.but(values=kind, kinds={}, layouts={})
            with suppress(NoAnswer):
                fresh = (self._drawn(case, 50 + n) for n in range(count))
                draws = [[stays.get(n, new) for n, new in enumerate(e[: len(x)])] for e in fresh]
                found = bounds.plain_results(self.reference, draws)
                self._plain = found or self._plain
                # Signed inputs may lie outside the function's domain.
                if found and all(each.is_finite for each in found):
                    break
        return self._plain

    def _answer_to(self, x: Inputs) -> list[Value]:
        """The reference's results in float64.

        A reference that is random, or that fails on a case which it must take, is a `UsageError`.
        """
        whose = f"the reference of {self.kernel.family}"
        try:
            first = self.reference(x, 64)
            # A second call is dear on a large case, and the small ones have shown enough.
            is_dear = self.case.size > LARGE and self.case.sizes != self.kernel.least
            again = first if self._is_steady or is_dear else self.reference(x, 64)
        except NoAnswer as reason:
            if self.kernel.may_refuse(self.case):
                raise
            raise UsageError(f"{whose} {reason}, on {self.case} in float64") from None
        for one, other in zip(first, again, strict=True) if again is not first else ():
            if not np.allclose(widened(one.numbers), widened(other.numbers), equal_nan=True):
                raise UsageError(f"{whose} is random, so it can judge nothing")
        self._is_steady = True
        return first

    def _drawn(self, case: KernelCase, number: int) -> Inputs:
        return self.kernel.draw(case, number)

    def _tested(self, x: Inputs) -> Callable[[list[SameKind]], object]:
        """The call of the kernel that is judged, as a function of the device's arrays."""
        return partial(self.run, self.kernel.function(self.case, self.caller.device), x)

    def run(self, function: Function, x: Inputs, arrays: list[SameKind]) -> object:
        """Call the function on the device's arrays. This is the part of a call that is timed."""
        return function(*arrays)

    def fetched(self, result: object) -> list[Value]:
        """Copy a call's results to the host, and name them. The inputs that it writes come last."""
        results, written = results_of(result), [f"input {name}" for name in self.kernel.mutates]
        count = len(results) - len(written)
        names = ["the output"] if count == 1 else [f"output {n}" for n in range(count)]
        return list(map(Value.fetched, names + written, results))

    def outputs(self, x: Inputs) -> list[Value]:
        """The kernel's outputs. Raises `NoAnswer` first if the reference has no answer."""
        self.expected(x)  # The kernel is spared an input that does not count.
        return self.unjudged(x)

    def unjudged(self, x: Inputs) -> list[Value]:
        """The kernel's outputs from a guarded call in the case's layout, without the reference."""
        layouts = [LAYOUTS[self.case.layouts.get(each.name, "dense")] for each in x]
        laid_out, tested = list(zip(layouts, x, strict=True)), self._tested(x)

        def call(*stores: SameKind) -> list[Value]:
            typed = zip(laid_out, stores, strict=True)
            arrays = [layout.view(e.typed(store), e.numbers.shape) for (layout, e), store in typed]
            with poisoning_new_memory():
                start, spy = time.perf_counter(), self.caller.conditions.spy
                results = self.fetched(spy(lambda: results_of(tested(arrays)), arrays))
            self.seconds = min(self.seconds, time.perf_counter() - start)
            self.results = sum(each.numbers.size for each in results)
            return results

        stores = {_role(value): layout.store(value.stored) for layout, value in laid_out}
        changing = [_role(value) for value in x if value.name in self.kernel.mutates]
        offsets = {_role(value): self.case.offsets.get(value.name, 0) for value in x}
        return self.caller.with_inputs(self.name, call, stores, changing, offsets)


def _role(value: Value) -> str:
    return value.name if value.name.startswith(("input", UPSTREAM)) else f"input {value.name}"
