"""A kernel's backward pass on one case, as a problem for the general laws."""

from collections.abc import Callable, Sequence
from typing import Any

from rotadj.extend import SameKind
from rotadj_harness._core.precision import as_precise_as
from rotadj_harness._kernels import values
from rotadj_harness._kernels.arrays import FLOATS, LAYOUTS, Value, results_of
from rotadj_harness._kernels.kernel import UPSTREAM, Function, Kernel, KernelCase
from rotadj_harness._kernels.problems import Forward, Inputs


class Backward(Forward):
    """A kernel's backward pass on one case.

    Its inputs end with the upstream gradients, and its outputs are the inputs' gradients.
    """

    name, is_a_gradient = "the backward pass", True
    _forward_dtypes: dict[str, str] | None = None

    def _drawn(self, case: KernelCase, number: int) -> Inputs:
        inputs, forward = self.kernel.draw(case, number), Forward(self.kernel, self.caller, case)
        is_first = case is self.case and not number
        outputs = forward._answer_to(inputs) if is_first else forward.reference(inputs, 64)
        if self._forward_dtypes is None:
            self._forward_dtypes = {each.name: each.dtype for each in forward.own(inputs)}
        upstream = []
        for n, each in enumerate(each for each in outputs if each.is_float):
            own, name = self._forward_dtypes.get(each.name), f"{UPSTREAM} of {each.name}"
            dtype = own if own in FLOATS else as_precise_as(case.dtype, "complex" in each.dtype)
            random, layout = case.random(70 + number, n), LAYOUTS[case.layouts.get(name, "dense")]
            drawn = values.drawn(name, case.kind_of(name), each.numbers.shape, dtype, random)
            upstream.append(drawn._replace(numbers=layout.fit(drawn.numbers)))
        return [*inputs, *upstream]

    def _result_dtypes(self, x: Inputs) -> list[str]:
        return [next(e.dtype for e in x if e.name == name) for name in self.kernel.gradients]

    def _tested(self, x: Inputs) -> Callable[[list[SameKind]], object]:
        """In a larger graph, a second call comes between the passes, and its backward pass last."""
        if self.case.other_sizes is None:
            return super()._tested(x)
        z = self.but(sizes=self.case.sizes | self.case.other_sizes, layouts={}).draw(1)
        function = self.kernel.function(self.case, self.caller.device)

        def in_a_graph(arrays: list[SameKind]) -> object:
            others = [each.placed(self.caller.kind, self.caller.device) for each in z]
            passes = [recorded(self.kernel, function, each) for each in (arrays, others)]
            return [backward() for backward in passes][0]  # noqa: RUF015 - Both must run.

        return in_a_graph

    def run(self, function: Function, x: Inputs, arrays: list[SameKind]) -> object:
        return recorded(self.kernel, function, arrays)()

    def fetched(self, result: Any) -> list[Value]:
        names = (f"the gradient by {name}" for name in self.kernel.gradients)
        return list(map(Value.fetched, names, result))


def recorded(kernel: Kernel, function: Function, arrays: Sequence[SameKind]) -> Callable[[], list]:
    """Run a function forward, and return its backward pass, which gives the kernel's gradients.

    The upstream gradients follow the inputs in `arrays`, or are only reserved if none do. A missing
    gradient is zero, as it is to an optimiser.
    """
    import torch

    named = zip(kernel.names, arrays, strict=False)
    inputs = {name: each.detach().requires_grad_(name in kernel.gradients) for name, each in named}
    result = function(*(e.clone() if name in kernel.mutates else e for name, e in inputs.items()))
    floats = [each for each in results_of(result) if each.is_floating_point() or each.is_complex()]
    leaves = [inputs[name] for name in kernel.gradients]

    def backward() -> list[SameKind]:
        every = zip(floats, arrays[len(inputs) :] or map(torch.empty_like, floats), strict=True)
        if not (pairs := [(y, dy.to(y.dtype)) for y, dy in every if y.requires_grad]):
            return list(map(torch.zeros_like, leaves))
        outputs, upstream = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True))

    return backward
