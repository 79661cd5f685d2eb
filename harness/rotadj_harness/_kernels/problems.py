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
    Violation,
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
from rotadj_harness._kernels.arrays import Value, fetched_all
from rotadj_harness._kernels.bounds import Expected
from rotadj_harness._kernels.kernel import Function, Kernel, KernelCase
from rotadj_harness._kernels.layouts import LAYOUTS

Inputs = Sequence[Value]

FEWEST_SAMPLES = 64
"""A result's typical size is taken from about so many inputs, at the least."""


class Forward(Problem[Inputs]):
    """Its result is all the outputs, flat and end to end."""

    name, native_bits = "the kernel", 32

    def __init__(self, kernel: Kernel, caller: Caller, case: KernelCase) -> None:
        self.kernel, self.caller, self.case = kernel, caller, case
        self._expected: dict[int, tuple[Inputs, list[Expected]]] = {}
        self._units: list[float] | None = None

    def draw(self, number: int) -> Inputs:
        return self._drawn(self.case, number)

    def __call__(self, x: Inputs) -> np.ndarray:
        return self.flat(x, self._outputs(x))

    def flat(self, x: Inputs, outputs: list[Value]) -> np.ndarray:
        expected = self.expected(x)
        what = f"{self.name} gives {len(outputs)} outputs, but the reference {len(expected)}"
        require(nowhere(what, len(outputs) != len(expected)))
        for got, each in zip(outputs, expected, strict=True):
            if got.numbers.dtype.kind not in "biufc":
                raise Violation(nowhere(f"{each.name} is no array of numbers", True))
            if got.numbers.shape != each.values.shape:
                require(each.against(got))
        return np.concatenate([widened(each.numbers).ravel() for each in outputs])

    def against_reference(self, x: Inputs, got: np.ndarray) -> Comparison:
        expected = self.expected(x)
        parts = np.split(got, np.cumsum([each.values.size for each in expected])[:-1])
        claims = [
            each.against(Value(each.name, part.reshape(each.values.shape), ""))
            for each, part in zip(expected, parts, strict=True)
        ]
        return max(claims, key=lambda claim: claim.worst().excess)

    def size(self, x: Inputs) -> Bound:
        return np.concatenate([each.bound.ravel() for each in self.expected(x)])

    def alike(self, what: str, got: np.ndarray, expected: np.ndarray, size: Bound) -> Comparison:
        return Comparison(what, got, expected, 2 * size)

    def expected(self, x: Inputs) -> list[Expected]:
        if id(x) not in self._expected:
            dtypes = [each.dtype for each in x if each.is_float] or [self.case.dtype]
            precision = max(Precision.of(dtype, self.kernel.precision) for dtype in dtypes)
            is_nearly_constant = self.case.values in values.NEARLY_CONSTANT
            setting = bounds.Setting(
                precision, self.native_bits, self._typical(x), is_nearly_constant
            )
            self._expected[id(x)] = (
                x,
                bounds.expectations(self.reference, x, setting, self.case.random(99)),
            )
        return self._expected[id(x)][1]

    def reference(self, x: Inputs, bits: int) -> list[Value]:
        """One that raises on a shaken input has no answer there. Otherwise its file is at fault."""
        kind, inputs = (
            KINDS["torch" if self.kernel.arrays == "torch" else "numpy"],
            [each.widened(bits) for each in x],
        )
        function = self.kernel.reference(self.case, bits)
        try:
            with np.errstate(all="ignore"):
                outputs = self._evaluated(function, inputs, [each.placed(kind) for each in inputs])
        except Exception as error:
            raise NoAnswer(f"raised {one_line(error)}") from error
        if not outputs or any(each.numbers.dtype.kind not in "biufc" for each in outputs):
            raise NoAnswer("returned neither an array nor a tuple of arrays")
        return outputs

    def _typical(self, x: Inputs) -> list[float]:
        first = self._answer_to(x)
        count = min(max(FEWEST_SAMPLES // max(min(each.numbers.size for each in first), 1), 1), 8)
        count = count if sum(each.numbers.size for each in x) < FEWEST_SAMPLES**2 else 1
        for kind in ("signed", "positive") if self._units is None else ():
            plain = self.case.but(values=kind, only_the_first=False)
            with suppress(NoAnswer):
                draws = [self._drawn(plain, 50 + n) for n in range(count)]
                self._units = self._units or bounds.units_of(self.reference, draws)
            if self._units:
                break
        return self._units or [0.0] * len(first)

    def _answer_to(self, x: Inputs) -> list[Value]:
        """A task may refuse what it was not written for, and a kernel's reference may not."""
        try:
            first, again = (self.reference(x, 64) for _ in range(2))
        except NoAnswer as reason:
            if self.kernel.is_a_task and (self.case.values, self.case.sizes) != (
                values.OWN,
                self.kernel.greatest,
            ):
                raise
            raise UsageError(
                f"the reference of {self.kernel.family} {reason}, on {self.case} in float64"
            ) from None
        for one, other in zip(first, again, strict=True):
            if not np.allclose(widened(one.numbers), widened(other.numbers), equal_nan=True):
                raise UsageError(
                    f"the reference of {self.kernel.family} is random, so it can judge nothing"
                )
        return first

    def _drawn(self, case: KernelCase, number: int) -> Inputs:
        return self.kernel.draw(case, number)

    def _evaluated(self, function: Function, x: Inputs, arrays: list[SameKind]) -> list[Value]:
        return self.fetched(self.run(function, x, arrays))

    def run(self, function: Function, x: Inputs, arrays: list[SameKind]) -> object:
        """The part of a call that is timed."""
        return function(*arrays)

    def fetched(self, result: object) -> list[Value]:
        return fetched_all(result)

    def _layouts(self, x: Inputs) -> list[str]:
        return [self.case.layout] * len(x)

    def _outputs(self, x: Inputs) -> list[Value]:
        self.expected(x)  # The kernel is spared an input that does not count.
        layouts = [LAYOUTS[name] for name in self._layouts(x)]
        function = self.kernel.function(self.case, self.caller.device)

        def call(*stores: SameKind) -> list[Value]:
            arrays = [
                layout.view(value.typed(store), value.numbers.shape)
                for layout, value, store in zip(layouts, x, stores, strict=True)
            ]
            with poisoning_new_memory():
                return self._evaluated(function, x, arrays)

        stores = {
            _role(value): layout.store(value.stored)
            for layout, value in zip(layouts, x, strict=True)
        }
        return self.caller.with_inputs(self.name, call, stores)


UPSTREAM = "upstream gradient"


def _role(value: Value) -> str:
    return value.name if value.name.startswith(("input", UPSTREAM)) else f"input {value.name}"


class Backward(Forward):
    """Its inputs end with the upstream gradients, and its outputs are the inputs' gradients."""

    name, native_bits = "the backward pass", 16  # A backward pass may read a rounded result.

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
        """A kernel may reuse an upstream gradient's memory, so it gets a copy."""
        pairs = zip(x, arrays, strict=True)
        copies = [
            _copied(array) if each.name.startswith(UPSTREAM) else array for each, array in pairs
        ]
        return self.fetched(self.run(function, x, copies))

    def run(self, function: Function, x: Inputs, arrays: list[SameKind]) -> object:
        return backward(function, x, arrays, self.kernel.gradients)

    def fetched(self, result: Any) -> list[Value]:
        names = (f"the gradient by {name}" for name in self.kernel.gradients)
        return list(map(Value.fetched, names, result))


def _upstream_dtype(of_the_output: str, of_the_case: str) -> str:
    """It has the case's precision, and is complex if the output is."""
    is_double = of_the_case in ("float64", "complex128")
    if of_the_output.startswith("complex"):
        return "complex128" if is_double else "complex64"
    return "float64" if is_double else of_the_case.replace("complex64", "float32")


def backward(
    function: Function, x: Inputs, arrays: list[SameKind], wanted: Sequence[str]
) -> list[SameKind]:
    """Forward and backward. A missing gradient is zero, as it is to an optimiser."""
    import torch

    count = sum(not each.name.startswith(UPSTREAM) for each in x)
    inputs = {
        each.name: array.detach().requires_grad_(each.name in wanted)
        for each, array in zip(x[:count], arrays, strict=False)
    }
    result, leaves = function(*inputs.values()), [inputs[name] for name in wanted]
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
    """With the same strides."""
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = tensor.as_strided([span * bool(tensor.numel())], [1]).clone()
    return memory.as_strided(tensor.shape, tensor.stride())
