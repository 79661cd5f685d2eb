"""`@kernel`: what a user says of a function, so that it can be checked and timed."""

import copy
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from rotadj.extend import KINDS
from rotadj_harness._core.precision import Precision, dtype_name
from rotadj_harness._kernels import values
from rotadj_harness._kernels.arrays import FLOATS, Value
from rotadj_harness._kernels.kernel import Function, Kernel, KernelCase, Sizes

Decorated = TypeVar("Decorated", bound=Callable[..., object])

DECLARED: list["Declared"] = []
"""Each combination of parameters of each kernel in this process, in the order of declaration."""


@dataclass(frozen=True)
class Input:
    """One input of a kernel. Its values keep to `low <= value < high`."""

    axes: str
    """The names of its sizes, or numbers, with spaces between them."""
    _: KW_ONLY
    dtype: DTypeLike | None = None
    """By default it is the dtype that is being tried."""
    low: float | str | None = None
    high: float | str | None = None
    """Each is a number or the name of a size."""


def kernel(
    *,
    reference: Callable[..., object],
    inputs: Mapping[str, str | Input],
    sizes: Mapping[str, int | tuple[int, int]] | None = None,
    dtypes: Sequence[DTypeLike] = ("float32",),
    arrays: str = "torch",
    devices: Sequence[str] = (),
    gradients: Sequence[str] = (),
    parameters: Mapping[str, Sequence[object]] | None = None,
    accepts: Sequence[str] = (),
    precision: str | float | None = None,
) -> Callable[[Decorated], Decorated]:
    """Declare a function as a kernel for `rotadj check` and `rotadj bench`, and return it.

    Args:
        reference: It takes the same inputs by position, on the CPU, and gives the right result.
        inputs: The axes of each input, such as "M N", or an `Input`.
        sizes: For each size, one number or a range with both ends included.
        dtypes: Those to try.
        arrays: "torch", "numpy" or "cupy". For the last two, the reference gets NumPy arrays.
        devices: ("cuda",) if a torch kernel needs its tensors on a GPU.
        gradients: The inputs whose gradients are checked. This needs torch.
        parameters: The values of each keyword argument. Every combination is tried.
        accepts: ("strides",) if the inputs need not be dense.
        precision: "tf32", a dtype's name or an epsilon, if the kernel rounds more coarsely than
            its inputs by design.
    """
    if not callable(reference):
        raise TypeError(f"reference must be callable, not {type(reference).__name__}")
    (arrays,) = _among("arrays", [arrays], tuple(KINDS))
    model = Declared(reference, inputs, sizes or {})
    model.arrays, model.precision = arrays, precision
    model.file = Path(sys._getframe(1).f_code.co_filename).absolute()
    model.dtypes = _among("dtypes", map(dtype_name, _listed("dtypes", dtypes)), FLOATS)
    model.devices = _among("devices", _listed("devices", devices), ("cpu", "cuda"))
    model.accepts = _among("accepts", _listed("accepts", accepts), ("strides",))
    floats = [
        name for name, each in model.inputs.items() if dtype_name(each.dtype or "f4") in FLOATS
    ]
    model.gradients = _among("gradients", _listed("gradients", gradients), tuple(floats))
    Precision.of("float64", precision)
    _require_torch_where_needed(model)
    choices = {
        key: _listed(f"parameters[{key!r}]", each) for key, each in (parameters or {}).items()
    }
    if not (model.dtypes and all(choices.values())):
        raise ValueError("dtypes, and each of the parameters, must list at least one value")

    def declare(function: Decorated) -> Decorated:
        for combination in product(*choices.values()):
            DECLARED.append(model.bound(function, dict(zip(choices, combination, strict=True))))
        return function

    return declare


class Declared(Kernel):
    file: Path
    """Where it was declared."""
    original: Function
    _function: Function

    def __init__(
        self,
        reference: Function,
        inputs: Mapping[str, str | Input],
        sizes: Mapping[str, int | tuple[int, int]],
    ) -> None:
        if not (inputs and all(isinstance(each, str | Input) for each in dict(inputs).values())):
            raise TypeError('inputs must give the axes of each input, as in {"x": "M N"}')
        self._reference = reference
        self.inputs = {
            n: each if isinstance(each, Input) else Input(each) for n, each in inputs.items()
        }
        self.ranges = {name: _range(name, size) for name, size in sizes.items()}
        for name, each in self.inputs.items():
            words = [*each.axes.split(), *(b for b in (each.low, each.high) if isinstance(b, str))]
            if unknown := [w for w in words if not (w in self.ranges or w.isdecimal())]:
                known = ", ".join(self.ranges) or "none"
                raise ValueError(
                    f"input {name!r} has the unknown size {unknown[0]!r}; sizes has {known}"
                )
            low, high = _number(each.low, self.greatest), _number(each.high, self.greatest)
            if low is not None and high is not None and not low < high:
                raise ValueError(
                    f"input {name!r} has no values from {each.low} to below {each.high}"
                )

    def bound(self, function: Function, parameters: dict[str, object]) -> "Declared":
        variant, settings = copy.copy(self), ", ".join(f"{k}={v}" for k, v in parameters.items())
        variant.original, variant._function = function, partial(function, **parameters)
        variant.family = getattr(function, "__name__", type(function).__name__)
        variant.name = f"{variant.family}({settings})" if settings else variant.family
        return variant

    def with_sizes(self, sizes: Mapping[str, int]) -> "Declared":
        variant = copy.copy(self)
        variant.ranges = {
            n: (sizes[n], sizes[n]) if n in sizes else ends for n, ends in self.ranges.items()
        }
        return variant

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [
            tuple(int(sizes.get(axis, axis)) for axis in each.axes.split())
            for each in self.inputs.values()
        ]

    def draw(self, case: KernelCase, number: int = 0) -> list[Value]:
        random, shapes = case.random(number), self.shapes(case.sizes)
        return [
            values.drawn(
                name,
                case.values_of(n),
                shapes[n],
                dtype_name(each.dtype or case.dtype),
                random,
                (_number(each.low, case.sizes), _number(each.high, case.sizes)),
            )
            for n, (name, each) in enumerate(self.inputs.items())
        ]

    def runs_at(self, sizes: Sizes) -> bool:
        bounds = (
            (_number(each.low, sizes), _number(each.high, sizes)) for each in self.inputs.values()
        )
        return all(low is None or high is None or low < high for low, high in bounds)

    def function(self, case: KernelCase, device: str) -> Function:
        return self._function

    def reference(self, case: KernelCase, bits: int, device: str = "cpu") -> Function:
        return self._reference


def _number(bound: float | str | None, sizes: Sizes) -> float | None:
    return float(sizes.get(bound, bound)) if isinstance(bound, str) else bound


def _range(name: str, size: int | tuple[int, int]) -> tuple[int, int]:
    try:
        low, high = map(operator.index, np.broadcast_to(size, 2))
    except (TypeError, ValueError):
        low = high = -1
    if not 0 <= low <= high or not high:
        raise ValueError(
            f"size {name!r} must be a number or a range (least, greatest), not {size!r}"
        )
    return low, high


def _listed(name: str, items: Iterable[object]) -> tuple:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a tuple, such as ({items!r},)")
    return tuple(items)


def _among(name: str, items: Iterable[str], choices: tuple[str, ...]) -> tuple[str, ...]:
    chosen = tuple(items)
    if unknown := [item for item in chosen if item not in choices]:
        raise ValueError(f"{name} has {unknown[0]!r}; the choices are {', '.join(choices)}")
    return chosen


def _require_torch_where_needed(model: Declared) -> None:
    dtypes = [
        *model.dtypes,
        *(dtype_name(each.dtype) for each in model.inputs.values() if each.dtype),
    ]
    if model.arrays != "torch" and (model.gradients or "bfloat16" in dtypes):
        raise ValueError(
            f'{"gradients need" if model.gradients else "bfloat16 needs"} arrays="torch"'
        )
