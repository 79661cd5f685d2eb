"""A kernel on one case, forward or backward, as a problem for the general laws."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rotadj.extend import KINDS, SameKind
from rotadj_harness._core.comparisons import (
    Bound,
    Comparison,
    NoAnswer,
    nowhere,
    require,
    widened,
)
from rotadj_harness._core.guards import Caller
from rotadj_harness._core.poison import poisoning_new_memory
from rotadj_harness._core.precision import Precision
from rotadj_harness._core.problem import Problem
from rotadj_harness._core.terminal import UsageError, one_line
from rotadj_harness._kernels import bounds, values
from rotadj_harness._kernels.arrays import FLOATS, Number, Value, fetched_all
from rotadj_harness._kernels.bounds import Expected
from rotadj_harness._kernels.kernel import Function, Kernel, KernelCase
from rotadj_harness._kernels.layouts import FAR, LAYOUTS, far_apart

Inputs = Sequence[Value]

FEWEST_SAMPLES = 64
"""About how many elements of results are wanted, at the least, to estimate their usual size."""


class Forward(Problem[Inputs]):
    """A kernel's forward pass on one case. Its result is all the outputs, flat and end to end."""

    name, is_a_gradient = "the kernel", False

    def __init__(self, kernel: Kernel, caller: Caller, case: KernelCase) -> None:
        self.kernel, self.caller, self.case = kernel, caller, case
        self._expected: dict[int, tuple[Inputs, list[Expected]]] = {}
        self._plain: list[bounds.Plain] | None = None
        self._own_dtypes: list[Value] | None = None
        self._is_steady = False
        self._draws: dict[int, Inputs] = {}

    def draw(self, number: int) -> Inputs:
        """Random inputs. The first two are kept with their bounds, for every configuration."""
        if number > 1:
            return self._drawn(self.case, number)
        if number not in self._draws:
            self._draws[number] = self._drawn(self.case, number)
        return self._draws[number]

    def __call__(self, x: Inputs) -> np.ndarray:
        return self.flat(x, self.outputs(x))

    def flat(self, x: Inputs, outputs: list[Value]) -> np.ndarray:
        """Check the outputs' number, shapes and dtypes, and join them into one array to compare."""
        expected = self.expected(x)
        what = f"{self.name} gives {len(outputs)} outputs, but the reference {len(expected)}"
        require(nowhere(what, len(outputs) != len(expected)))
        for got, each in zip(outputs, expected, strict=True):
            name, shape = each.exact.name, each.values.shape
            require(
                nowhere(f"{name} is no array of numbers", got.numbers.dtype.kind not in "biufc")
            )
            what = f"{name} has shape {got.numbers.shape}, but the reference's has {shape}"
            require(nowhere(what, got.numbers.shape != shape))
        self._require_dtypes(x, outputs)
        with np.errstate(all="ignore"):
            judged = [each.judged(got).ravel() for got, each in zip(outputs, expected, strict=True)]
        return np.concatenate(judged)

    def _require_dtypes(self, x: Inputs, outputs: list[Value]) -> None:
        """Fail if an output's dtype is neither the reference's nor declared in `returns`.

        A reference that cannot run in the case's own dtype sets no requirement.
        """
        if self._own_dtypes is None:
            self._own_dtypes = []
            with suppress(NoAnswer):
                self._own_dtypes = [] if self.is_a_gradient else self.reference(x, 0)
        for got, own in zip(outputs, self._own_dtypes, strict=False):
            is_typed = not (isinstance(got, Number) or isinstance(own, Number))
            if is_typed and got.dtype not in (own.dtype, *self.kernel.returns):
                what = f"{own.name} is {got.dtype}, but the reference's is {own.dtype}"
                remedy = f'; if that is by design, declare returns=("{got.dtype}",)'
                require(nowhere(what + remedy * (not self.kernel.is_a_task), True))

    def against_reference(self, x: Inputs, got: np.ndarray) -> Comparison:
        expected = self.expected(x)
        parts = np.split(got, np.cumsum([each.values.size for each in expected])[:-1])
        claims = [
            each.against(part.reshape(each.values.shape))
            for each, part in zip(expected, parts, strict=True)
        ]
        return max(claims, key=lambda claim: claim.worst().excess)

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

    def expected(self, x: Inputs) -> list[Expected]:
        """The reference's results for these inputs, with their bounds, cached until `forget`."""
        if id(x) not in self._expected:
            drawn = [e.numbers for e in x if e.is_float and e.name not in self.kernel.made]
            peak = max((float(abs(each).max(initial=1)) for each in drawn), default=1)
            kind = self.case.values
            is_nearly_constant = kind in values.NEARLY_CONSTANT or kind.startswith(values.NEAR)
            # A backward pass may read a rounded result.
            native_bits = 16 if self.is_a_gradient else 32
            with np.errstate(all="ignore"):
                exact = self._answer_to(x)
                setting = bounds.Setting(
                    precision=self.precision(x),
                    native_bits=native_bits,
                    plain=self._plain_results(x, exact),
                    peak=peak,
                    is_nearly_constant=is_nearly_constant,
                    is_a_gradient=self.is_a_gradient,
                )
                found = bounds.expectations(self.reference, x, exact, setting, self.case.random(99))
            self._expected[id(x)] = x, found
        return self._expected[id(x)][1]

    def forget(self, x: Inputs) -> None:
        self._expected.pop(id(x), None)

    def reference(self, x: Inputs, bits: int) -> list[Value]:
        """Run the reference on inputs that are widened to so many bits.

        If it raises or returns no numbers, this raises `NoAnswer`. A shaken input then gives no
        bound, and for any other the reference's file may be at fault.
        """
        kind, inputs = (
            KINDS["torch" if self.kernel.arrays == "torch" else "numpy"],
            [each.widened(bits) for each in x],
        )
        function, grace = self.kernel.reference(self.case, bits), 4 * self.caller.conditions.grace
        try:
            with np.errstate(all="ignore"), self.caller.watch(grace, "the reference"):
                outputs = self._evaluated(function, inputs, [each.placed(kind) for each in inputs])
        except Exception as error:
            raise NoAnswer(f"raised {one_line(error)}") from error
        if not outputs or any(each.numbers.dtype.kind not in "biufc" for each in outputs):
            raise NoAnswer("returned neither an array nor a tuple of arrays")
        return outputs

    def _plain_results(self, x: Inputs, exact: list[Value]) -> list[bounds.Plain] | None:
        """Describe the reference's results on inputs like `x`, but with values of about 1.

        Indices and masks stay as they are, since they decide which elements are a fill.
        """
        stays = [not each.is_float or each.name in self.kernel.made for each in x]
        if self._plain and not any(stays):
            return self._plain
        count = min(max(FEWEST_SAMPLES // max(min(each.numbers.size for each in exact), 1), 3), 8)
        count = count if sum(each.numbers.size for each in x) < FEWEST_SAMPLES**2 else 3
        self._plain = None
        for kind in ("signed", "positive"):
            case = self.case.but(values=kind, only_the_first=False)
            with suppress(NoAnswer):
                draws = [
                    [
                        old if keep else new
                        for keep, old, new in zip(stays, x, self._drawn(case, 50 + n), strict=False)
                    ]
                    for n in range(count)
                ]
                found = bounds.plain_results(self.reference, draws)
                # Signed inputs may lie outside the function's domain.
                is_whole = found and all(each.is_finite for each in found)
                self._plain = found or self._plain
                if is_whole:
                    break
        return self._plain

    def _answer_to(self, x: Inputs) -> list[Value]:
        """The reference's results in float64.

        A reference that fails, or is random, is a `UsageError`. Only a task may refuse inputs, and
        only those that it was not written for.
        """
        try:
            first = self.reference(x, 64)
            again = first if self._is_steady else self.reference(x, 64)
        except NoAnswer as reason:
            if self.kernel.is_a_task and (self.case.values, self.case.sizes) != (
                values.OWN,
                self.kernel.greatest,
            ):
                raise
            raise UsageError(
                f"the reference of {self.kernel.family} {reason}, on {self.case} in float64"
            ) from None
        for one, other in zip(first, again, strict=True) if again is not first else ():
            if not np.allclose(widened(one.numbers), widened(other.numbers), equal_nan=True):
                raise UsageError(
                    f"the reference of {self.kernel.family} is random, so it can judge nothing"
                )
        self._is_steady = True
        return first

    def _drawn(self, case: KernelCase, number: int) -> Inputs:
        return self.kernel.draw(case, number)

    def _evaluated(self, function: Function, x: Inputs, arrays: list[SameKind]) -> list[Value]:
        return self.fetched(self.run(function, x, arrays))

    def run(self, function: Function, x: Inputs, arrays: list[SameKind]) -> object:
        """Call the function on the device's arrays. This is the part of a call that is timed."""
        return function(*arrays)

    def fetched(self, result: object) -> list[Value]:
        return fetched_all(result, self.kernel.mutates)

    def _layouts(self, x: Inputs) -> list[str]:
        return ["dense" if self.case.layout.startswith(FAR) else self.case.layout] * len(x)

    def outputs(self, x: Inputs) -> list[Value]:
        """The kernel's outputs. Raises `NoAnswer` first if the reference has no answer."""
        self.expected(x)  # The kernel is spared an input that does not count.
        return self.unjudged(x)

    def unjudged(self, x: Inputs) -> list[Value]:
        """The kernel's outputs from a guarded call in the case's layout, without the reference."""
        layouts = [LAYOUTS[name] for name in self._layouts(x)]
        function = self.kernel.function(self.case, self.caller.device)

        def call(*stores: SameKind) -> list[Value]:
            arrays = [
                layout.view(value.typed(store), value.numbers.shape)
                for layout, value, store in zip(layouts, x, stores, strict=True)
            ]
            if self.case.layout.startswith(FAR):
                far = int(self.case.layout.rpartition(" ")[2])
                try:
                    arrays[far] = far_apart(arrays[far])
                except (MemoryError, RuntimeError) as error:
                    raise NoAnswer from error
            with poisoning_new_memory():
                return self._evaluated(function, x, arrays)

        stores = {
            _role(value): layout.store(value.stored)
            for layout, value in zip(layouts, x, strict=True)
        }
        changing = [_role(value) for value in x if value.name in self.kernel.mutates]
        return self.caller.with_inputs(self.name, call, stores, changing)


UPSTREAM = "upstream gradient"


def _role(value: Value) -> str:
    return value.name if value.name.startswith(("input", UPSTREAM)) else f"input {value.name}"


class Backward(Forward):
    """A kernel's backward pass on one case.

    Its inputs end with the upstream gradients, and its outputs are the inputs' gradients.
    """

    name, is_a_gradient = "the backward pass", True

    def _drawn(self, case: KernelCase, number: int) -> Inputs:
        inputs, forward = self.kernel.draw(case, number), Forward(self.kernel, self.caller, case)
        outputs = (
            forward._answer_to(inputs)
            if case is self.case and not number
            else forward.reference(inputs, 64)
        )
        random, layout = case.random(70 + number), LAYOUTS[case.layout]
        upstream = [
            values.drawn(f"{UPSTREAM} of {each.name}", "signed", each.numbers.shape, dtype, random)
            for each in outputs
            if each.is_float
            for dtype in [_upstream_dtype(each.dtype, case.dtype)]
        ]
        return [*inputs, *(each._replace(numbers=layout.fit(each.numbers)) for each in upstream)]

    def _layouts(self, x: Inputs) -> list[str]:
        return [self.case.layout if each.name.startswith(UPSTREAM) else "dense" for each in x]

    def _evaluated(self, function: Function, x: Inputs, arrays: list[SameKind]) -> list[Value]:
        """Run both passes on copies of the upstream gradients, whose memory a kernel may reuse."""
        pairs = zip(x, arrays, strict=True)
        copies = [
            _copied(array) if each.name.startswith(UPSTREAM) else array for each, array in pairs
        ]
        return self.fetched(self.run(function, x, copies))

    def run(self, function: Function, x: Inputs, arrays: list[SameKind]) -> object:
        return backward(function, x, arrays, self.kernel.gradients, self.kernel.mutates)

    def fetched(self, result: Any) -> list[Value]:
        names = (f"the gradient by {name}" for name in self.kernel.gradients)
        return list(map(Value.fetched, names, result))


def _upstream_dtype(of_the_output: str, of_the_case: str) -> str:
    """The dtype of an upstream gradient: of the case's precision, and complex if the output is."""
    is_double = of_the_case in ("float64", "complex128")
    if of_the_output.startswith("complex"):
        return "complex128" if is_double else "complex64"
    return "float64" if is_double else of_the_case.replace("complex64", "float32")


def backward(
    function: Function,
    x: Inputs,
    arrays: list[SameKind],
    wanted: Sequence[str],
    mutated: Sequence[str],
) -> list[SameKind]:
    """Run a function forward and backward, and return the gradients by the `wanted` inputs.

    A missing gradient is zero, as it is to an optimiser.
    """
    import torch

    count = sum(not each.name.startswith(UPSTREAM) for each in x)
    inputs = {
        each.name: array.detach().requires_grad_(each.name in wanted)
        for each, array in zip(x[:count], arrays, strict=False)
    }
    given = (each.clone() if name in mutated else each for name, each in inputs.items())
    result, leaves = function(*given), [inputs[name] for name in wanted]
    results: Sequence[SameKind] = result if isinstance(result, tuple | list) else [result]
    floats = (each for each in results if each.is_floating_point() or each.is_complex())
    pairs = [
        (y, dy.to(y.dtype)) for y, dy in zip(floats, arrays[count:], strict=True) if y.requires_grad
    ]
    if not pairs:
        return list(map(torch.zeros_like, leaves))
    outputs, upstream = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True))


def _copied(tensor: SameKind) -> SameKind:
    """A copy of a tensor with the same strides."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = tensor.as_strided([span * bool(tensor.numel())], [1]).clone()
    return memory.as_strided(tensor.shape, tensor.stride())
