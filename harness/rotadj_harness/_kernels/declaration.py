"""`@kernel`: what a user says of a function, so that it can be checked and timed."""

import ast
import copy
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from types import CodeType
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from rotadj.extend import KINDS, SameKind
from rotadj_harness._core.precision import Precision, as_precise_as, dtype_name
from rotadj_harness._core.terminal import UsageError, one_line
from rotadj_harness._kernels import values
from rotadj_harness._kernels.arrays import FLOATS, MOST_WRITTEN, ONLY_IN_TORCH, Value, results_of
from rotadj_harness._kernels.kernel import Function, Kernel, KernelCase, Sizes, described

Decorated = TypeVar("Decorated", bound=Callable[..., object])

Keywords = dict[str, object]

DECLARED: list["Declared"] = []
"""Each kernel of this process, with each combination of options and parameters, in order."""
_errors: list[list[tuple[str, str]]] = []

Size = int | tuple[int, int] | range | Set[int]
_OPERATORS = ast.USub, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.Pow
_ARITHMETIC = ast.Expression, ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, ast.Constant, *_OPERATORS


@dataclass(frozen=True)
class Input:
    """One input of a kernel. Its values keep to `low <= value < high`."""

    axes: str
    """The input's shape: sizes, numbers or expressions such as `2*D+1`, with spaces between."""
    _: KW_ONLY
    dtype: DTypeLike | None = None
    """The input's dtype. By default it is the dtype that is being tried."""
    low: float | str | None = None
    high: float | str | None = None
    """The limits of the values. Each is a number or an expression in sizes."""
    make: Callable[..., np.ndarray] | None = None
    """A function `make(rng, **sizes)` that gives the values, such as offsets in sorted order."""


def kernel(
    *,
    reference: Callable[..., object],
    inputs: Mapping[str, str | Input],
    sizes: Mapping[str, Size] | None = None,
    dtypes: Sequence[DTypeLike] = ("float32",),
    arrays: str = "torch",
    devices: Sequence[str] = (),
    gradients: Sequence[str] = (),
    parameters: Mapping[str, Sequence[object]] | None = None,
    accepts: Sequence[str] = (),
    precision: str | float | None = None,
    options: Mapping[str, Sequence[object]] | None = None,
    mutates: Sequence[str] = (),
    returns: Sequence[DTypeLike] = (),
    deterministic: bool = False,
) -> Callable[[Decorated], Decorated]:
    """Declare a function as a kernel for `rotadj check` and `rotadj bench`, and return it.

    Args:
        reference: It takes the same inputs by position, on the CPU, and gives the right result.
        inputs: The axes of each input, such as "M N", or an `Input`.
        sizes: For each size, one number, a pair of ends that are both included, a `range` or a set.
        dtypes: Those to try.
        arrays: "torch", "numpy" or "cupy". For the last two, the reference gets NumPy arrays.
        devices: ("cuda",) if a torch kernel needs its tensors on a GPU.
        gradients: The inputs whose gradients are checked. This needs torch.
        parameters: The values of each keyword argument. Every combination is tried.
        accepts: "strides" if the inputs need not be dense, and "any_device" if they may lie on a
            GPU that is not the current one.
        precision: "tf32", a dtype's name or an epsilon, if the kernel rounds more coarsely than
            its inputs by design.
        options: Like `parameters`, but the reference gets them too.
        mutates: The inputs that both functions write. Both may then return None.
        returns: The dtypes that a result may have, beside that of the reference's.
        deterministic: Whether it must give the same bits in any order of its blocks.
    """
    file = Path(sys._getframe(1).f_code.co_filename).absolute()
    try:
        model = Declared(reference, inputs, sizes or {})
        (model.arrays,) = _among("arrays", [arrays], tuple(KINDS))
        model.file, model.precision, model.deterministic = file, precision, deterministic
        model.dtypes = _among("dtypes", map(dtype_name, _listed("dtypes", dtypes)), FLOATS)
        model.devices = _among("devices", _listed("devices", devices), ("cpu", "cuda"))
        model.accepts = _among("accepts", _listed("accepts", accepts), ("strides", "any_device"))
        model.mutates = _among("mutates", _listed("mutates", mutates), tuple(model.inputs))
        model.returns = tuple(map(dtype_name, _listed("returns", returns)))
        floats = [n for n, each in model.inputs.items() if dtype_name(each.dtype or "f4") in FLOATS]
        model.gradients = _among("gradients", _listed("gradients", gradients), tuple(floats))
        Precision.of("float64", precision)
        own = [*model.dtypes, *(dtype_name(e.dtype) for e in model.inputs.values() if e.dtype)]
        needs = [f"{dtype} needs" for dtype in own if dtype in ONLY_IN_TORCH]
        if arrays != "torch" and (model.gradients or needs):
            raise ValueError(f'{"gradients need" if model.gradients else needs[0]} arrays="torch"')
        if twice := (options or {}).keys() & (parameters or {}).keys():
            raise ValueError(f"{min(twice)!r} is in both options and parameters")
        choices = _combinations("options", options), _combinations("parameters", parameters)
        variants = list(product(*choices))
        if not (model.dtypes and variants):
            raise ValueError("dtypes, and each parameter and option, must list at least one value")
    except (TypeError, ValueError) as error:
        if not _errors:
            raise
        variants, problem = [], one_line(error)

    def declare(function: Decorated) -> Decorated:
        DECLARED.extend(model.bound(function, *variant) for variant in variants)
        if not variants:
            _errors[0].append((_name_of(function), problem))
        return function

    return declare


@contextmanager
def collecting_errors() -> Iterator[list[tuple[str, str]]]:
    """A context in which a wrong declaration does not raise, but lists its name and its error."""
    _errors.append([])
    try:
        yield _errors[0]
    finally:
        _errors.pop()


def _name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _with_settings(title: str, keywords: Keywords) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in keywords.items())
    return f"{title}({settings})" if settings else title


def _combinations(name: str, choices: Mapping[str, Sequence[object]] | None) -> list[Keywords]:
    listed = {key: _listed(f"{name}[{key!r}]", each) for key, each in (choices or {}).items()}
    return [dict(zip(listed, each, strict=True)) for each in product(*listed.values())]


class Declared(Kernel):
    """A function under `@kernel`, with one combination of its options and parameters."""

    file: Path
    """The file that declares the kernel."""
    title: str
    """The function's name alone."""
    original: Function
    _function: Function

    def __init__(self, reference: Function, inputs: Mapping, sizes: Mapping[str, Size]) -> None:
        if not callable(reference):
            raise TypeError(f"reference must be callable, not {type(reference).__name__}")
        if not (inputs and all(isinstance(each, str | Input) for each in dict(inputs).values())):
            raise TypeError('inputs must give the axes of each input, as in {"x": "M N"}')
        self._reference = reference
        self.inputs = {n: e if isinstance(e, Input) else Input(e) for n, e in inputs.items()}
        self.allowed = {name: _allowed(name, size) for name, size in sizes.items()}
        self.made = [name for name, each in self.inputs.items() if each.make is not None]
        self.unbounded = [n for n, e in self.inputs.items() if e.low is None and e.make is None]
        self.names, self.varied = list(self.inputs), list(self.allowed)
        for name, each in self.inputs.items():
            self._require_sound(name, each)

    def _require_sound(self, name: str, given: Input) -> None:
        texts = [*given.axes.split(), *(b for b in (given.low, given.high) if isinstance(b, str))]
        formulas = [text for text in texts if not (text in self.allowed or text.isdecimal())]
        words = [word for text in formulas for word in _compiled(text).co_names]
        which, sizes = f"input {name!r}", ", ".join(self.allowed) or "none"
        if unknown := [word for word in words if word not in self.allowed]:
            raise ValueError(f"{which} has the unknown size {unknown[0]!r}; sizes has {sizes}")
        is_bounded = given.low is not None or given.high is not None
        if given.make is not None and (is_bounded or not callable(given.make)):
            raise TypeError(f"make of {which} must be a function, with no low or high beside it")
        if _is_empty(given, self.greatest):
            raise ValueError(f"{which} has no values from {given.low} to below {given.high}")

    def bound(self, function: Function, options: Keywords, parameters: Keywords) -> "Declared":
        """A copy of this declaration for one function and one choice of options and parameters."""
        variant = copy.copy(self)
        variant.original, variant.title = function, _name_of(function)
        variant._function = self._with_mutated(partial(function, **options, **parameters))
        variant._reference = self._with_mutated(partial(self._reference, **options))
        variant.family = _with_settings(variant.title, options)
        variant.name = _with_settings(variant.title, options | parameters)
        return variant

    def _with_mutated(self, function: Function) -> Function:
        """Wrap a function so that it returns the inputs that it mutates after its results."""
        places = [list(self.inputs).index(name) for name in self.mutates]

        def call(*arrays: object) -> object:
            result = function(*arrays)
            results = () if result is None else results_of(result)
            return (*results, *(arrays[place] for place in places))

        return call if places else function

    def with_sizes(self, sizes: Mapping[str, int]) -> "Declared":
        """A copy in which these sizes are fixed, as --size asks."""
        variant = copy.copy(self)
        variant.allowed = {n: (sizes[n],) if n in sizes else own for n, own in self.allowed.items()}
        return variant

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        axes = (each.axes.split() for each in self.inputs.values())
        return [tuple(_evaluate(axis, sizes) for axis in each) for each in axes]

    def draw(self, case: KernelCase, number: int = 0) -> list[Value]:
        return [self._drawn(case, number, n) for n in range(len(self.names))]

    def reserve(self, case: KernelCase, device: str) -> list[SameKind]:
        kind, arrays = KINDS[self.arrays], []
        for n, shape in enumerate(self.shapes(case.sizes)):
            if math.prod(shape) <= MOST_WRITTEN:
                arrays.append(self._drawn(case, 0, n).placed(kind, device))
                continue
            given = self.inputs[self.names[n]]
            dtype = dtype_name(given.dtype or case.dtype)
            if given.make and not given.dtype:
                dtype = self._drawn(case.but(sizes=self.fitted(case.sizes, 1)), 0, n).dtype
            one = Value.of("", np.zeros(1), dtype).placed(kind, device)
            is_torch = kind.name == "torch"
            arrays.append(one.new_empty(shape) if is_torch else kind.xp.empty(shape, one.dtype))
        return arrays

    def _drawn(self, case: KernelCase, number: int, position: int) -> Value:
        """One input. Each has its own stream, so that a choice for one changes no other."""
        name, shape = self.names[position], self.shapes(case.sizes)[position]
        given, random = self.inputs[name], case.random(number, position)
        dtype = dtype_name(given.dtype) if given.dtype else None
        if not given.make:
            kind, bounds = case.kind_of(name), _bounds(given, case.sizes)
            return values.drawn(name, kind, shape, dtype or case.dtype, random, bounds)
        whose, where = f"make of {self.title}'s input {name!r}", f"on {described(case.sizes)}"
        try:
            numbers = np.asarray(given.make(random, **case.sizes))
        except Exception as error:
            raise UsageError(f"{whose} raised {one_line(error)}, {where}") from error
        if numbers.shape != shape or numbers.dtype.kind not in "biufc":
            gave = f"{numbers.dtype} of shape {numbers.shape}"
            raise UsageError(f"{whose} gave {gave}, not numbers of shape {shape}, {where}")
        # Only floats take the case's dtype.
        usual = {"f": case.dtype, "c": as_precise_as(case.dtype, is_complex=True)}
        dtype = dtype or usual.get(numbers.dtype.kind, numbers.dtype.name)
        return Value.of(name, numbers.copy(), dtype)

    def runs_at(self, sizes: Sizes) -> bool:
        with suppress(ZeroDivisionError):
            is_shaped = all(side >= 0 for shape in self.shapes(sizes) for side in shape)
            return is_shaped and not any(_is_empty(each, sizes) for each in self.inputs.values())
        return False

    def function(self, case: KernelCase, device: str) -> Function:
        return self._function

    def reference(self, case: KernelCase, bits: int, device: str = "cpu") -> Function:
        return self._reference


def _bounds(given: Input, sizes: Sizes) -> values.Bounds:
    low, high = (_evaluate(e, sizes) if isinstance(e, str) else e for e in (given.low, given.high))
    return low, high


def _is_empty(given: Input, sizes: Sizes) -> bool:
    low, high = _bounds(given, sizes)
    return low is not None and high is not None and not low < high


def _listed(name: str, items: Iterable[object]) -> tuple:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a tuple, such as ({items!r},)")
    return tuple(items)


def _among(name: str, items: Iterable[str], choices: tuple[str, ...]) -> tuple[str, ...]:
    chosen = tuple(items)
    if unknown := [item for item in chosen if item not in choices]:
        raise ValueError(f"{name} has {unknown[0]!r}; the choices are {', '.join(choices)}")
    return chosen


def _allowed(name: str, size: Size) -> Sequence[int]:
    """The values that a declared size may take, from the least to the greatest."""
    values: Sequence[int] = ()
    with suppress(TypeError, ValueError):
        if isinstance(size, range):
            values = size if size.step > 0 else size[::-1]
        elif isinstance(size, Set):
            values = tuple(sorted(map(operator.index, size)))
        else:
            low, high = map(operator.index, np.broadcast_to(size, 2))
            values = range(low, high + 1)
    if not values or values[0] < 0 or not values[-1]:
        ways = "a number or a range (least, greatest), or else a `range` or a set of whole numbers"
        raise ValueError(f"size {name!r} must be {ways} that is not empty, not {size!r}")
    return values


@cache
def _compiled(expression: str) -> CodeType:
    """Compile an arithmetic expression in sizes. The code's `co_names` are the sizes used."""
    nodes = []
    with suppress(SyntaxError):
        nodes = list(ast.walk(tree := ast.parse(expression, mode="eval")))
    numbers = [node.value for node in nodes if isinstance(node, ast.Constant)]
    is_arithmetic = nodes and all(isinstance(node, _ARITHMETIC) for node in nodes)
    if not (is_arithmetic and all(type(number) is int for number in numbers)):
        wanted = "in sizes and whole numbers, with + - * // % ** and no spaces"
        raise ValueError(f"{expression!r} is no expression {wanted}")
    return compile(tree, expression, "eval")


def _evaluate(expression: str, sizes: Mapping[str, int]) -> int:
    if expression in sizes:  # A name need not be one that Python allows.
        return sizes[expression]
    return int(expression) if expression.isdecimal() else eval(_compiled(expression), {}, sizes)
