"""A KernelBench task and an answer to it, as a kernel. Neither file is changed."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from rotadj_emulator import NotEmulatedError
from rotadj_harness._answers.models import Costing, TooLong, Widening, redraw, unmatched, widened
from rotadj_harness._core.precision import HALVES, Precision, dtype_name
from rotadj_harness._core.terminal import UsageError, one_line
from rotadj_harness._kernels import values
from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.kernel import Function, Kernel, KernelCase, Sizes
from rotadj_harness._kernels.reserving import tensors_in

NEEDED = "Model", "get_inputs", "get_init_inputs"
DTYPES: dict[int | None, torch.dtype] = {32: torch.float32, 64: torch.float64}

Key = tuple[tuple[str, int], ...]
"""Sizes, in a form that a cache can take."""

OPERATIONS_PER_ELEMENT = 64
"""How much of a product's arithmetic is taken to cost as much to check as one element."""
LONGEST_WINDOW = 16
"""A smaller number that shapes only weights, such as a window's side, is no size to shrink."""


class _Outline(NamedTuple):
    """What a task's model is like at some sizes."""

    weights: int
    work: int
    """The elements of its largest tensor, or what its arithmetic is worth in such."""
    casts: set[str]
    """The float dtypes that it names."""
    results: list[tuple[int, ...]]
    """The shapes of its results, or none if it was cut short."""
    has_dropout: bool


class Task(Kernel):
    """A KernelBench task with an answer to it: `Model` is the reference, `ModelNew` the kernel.

    Its sizes are the task's whole-number globals that shape the inputs or the weights.
    """

    plain, how_to_allow = values.OWN, ""
    devices = "cpu", "cuda"  # Only on a GPU can its own sizes be tried.

    def __init__(self, path: Path, answer: Function, name: str, chosen: Sizes) -> None:
        self.name = self.family = name
        self._path, self._answer, self._chosen = path, answer, dict(chosen)
        self._globals_for = lru_cache(32)(self._execute)
        self._model = lru_cache(4)(self._build)
        self._outline_for = cache(self._outline)
        self._answers_globals = getattr(getattr(answer, "forward", None), "__globals__", {})
        self._answers_own = set(self._answers_globals)
        try:
            statements = ast.parse(path.read_bytes(), path).body
            self._code = [compile(ast.Module([each], []), path, "exec") for each in statements]
            self._numbers = _numbers_in(self._globals({}))
            self._require_a_task()
            inputs = _tensors(self._inputs({}))
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"{path}: {one_line(error)}") from None
        free = [name for name in self._numbers if not self._is_derived(name)]
        self.varied = [name for name in free if self._shapes_an_input(name)]
        sizes = [name for name in free if name in self.varied or self._shapes_a_weight(name)]
        self.allowed = {name: range(1, self._numbers[name] + 1) for name in sizes}
        self.names = [f"input {n}" for n in range(len(inputs))]
        floats = [each.dtype for each in inputs if each.is_floating_point()]
        self.dtypes = (dtype_name(floats[0]) if floats else "float32",)
        own = self._outlined({})
        self.has_dropout = bool(own and own.has_dropout)
        self._is_training = not self.has_dropout
        """KernelBench trains. But dropout is random then, so such models are compared in `eval`."""
        if halves := (own.casts if own else set()) & {*HALVES} - {*self.dtypes}:
            self.precision = max(halves, key=Precision.of)

    def _require_a_task(self) -> None:
        if lacking := [name for name in NEEDED if not callable(self._globals({}).get(name))]:
            raise UsageError(f"{self._path} is no KernelBench task: it lacks {', '.join(lacking)}")
        known = {*self._numbers, *(name.partition("[")[0] for name in self._numbers)}
        if unknown := [name for name in self._chosen if name not in known]:
            own = ", ".join(self._numbers)
            raise UsageError(f"--size names {unknown[0]!r}, but {self._path} has {own}")

    def _is_derived(self, name: str) -> bool:
        """Whether a number is computed from one before it, which it then follows."""
        for other in takewhile(name.__ne__, self._numbers):
            with suppress(Exception):
                changed = _numbers_in(self._globals({other: 2 * self._numbers[other]}))
                if changed[name] != self._numbers[name]:
                    return True
        return False

    def _shapes_an_input(self, name: str) -> bool:
        with suppress(Exception):
            return self.shapes({name: 2 * self._numbers[name]}) != self.shapes({})
        return False

    def _shapes_a_weight(self, name: str) -> bool:
        if self._numbers[name] <= LONGEST_WINDOW:
            return False
        own, other = self._outlined({}), self._outlined({name: 2 * self._numbers[name]})
        return bool(own and other and own.weights != other.weights)

    def _outlined(self, sizes: Sizes) -> _Outline | None:
        return self._outline_for(tuple((n, s) for n, s in sizes.items() if s != self._numbers[n]))

    def _outline(self, sizes: Key) -> _Outline | None:
        """Run the task's model on torch's meta device, or return None if it raises there."""
        results = []
        try:
            with torch.device("meta"), torch.no_grad():
                names, x = self._globals(dict(sizes)), self._inputs(dict(sizes))
                model = widened(names["Model"](*names["get_init_inputs"]()), torch.float32)
                wide = [e.float() if torch.is_tensor(e) and e.is_floating_point() else e for e in x]
                with Widening(torch.float32) as casts, Costing() as cost, suppress(TooLong):
                    results = tensors_in(model(*wide))
        except Exception:
            return None
        weights = sum(each.numel() for each in model.state_dict().values())
        work = max(cost.largest, cost.operations // OPERATIONS_PER_ELEMENT)
        if cost.is_cut_short:  # Its work is unknown, but must be taken to grow with its inputs.
            work += OPERATIONS_PER_ELEMENT * sum(each.numel() for each in _tensors(x))
        shapes = [tuple(each.shape) for each in results]
        return _Outline(weights, work, {*map(dtype_name, casts.named)}, shapes, cost.has_dropout)

    def _globals(self, sizes: Sizes) -> dict[str, Any]:
        """The task's globals with some sizes changed.

        A size that is left as it is follows the globals that it is computed from.
        """
        changed = {name: size for name, size in sizes.items() if size != self._numbers[name]}
        return self._globals_for(tuple((self._chosen | changed).items()))

    def _execute(self, sizes: Key) -> dict[str, object]:
        """Run the task's file, overriding these sizes after each statement."""
        names: dict[str, object] = {"__name__": "task", "__file__": str(self._path)}
        for statement in self._code:
            exec(statement, names)
            for name, size in sizes:
                _override(names, name, size)
        return names

    def _inputs(self, sizes: Sizes, device: str = "meta") -> list[Any]:
        """The task's own inputs at these sizes. On torch's meta device they take no memory."""
        with torch.device(device):
            return list(self._globals(sizes)["get_inputs"]())

    def _build(self, sizes: Key, bits: int | None, device: str, draws: bool = True) -> nn.Module:
        """Build the answer's model if `bits` is None, and otherwise the reference at that width.

        The two have the same weights only because each is built after the same seed.
        """
        names = self._globals(dict(sizes))

        def built(build: Function) -> nn.Module:
            torch.manual_seed(0)
            arguments = names["get_init_inputs"]()
            torch.manual_seed(0)
            return build(*arguments)

        model = built(self._answer if bits is None else names["Model"]).cpu()
        if draws:
            redraw(model, built(names["Model"]) if bits is None else model)
        model = model.to(device) if self._is_training else model.to(device).eval()
        return widened(model, DTYPES[bits]) if bits in DTYPES else model

    @contextmanager
    def training(self) -> Iterator[None]:
        """A context with new models in training mode, whose running statistics then are dropped."""
        self._model.cache_clear()
        self._is_training = True
        try:
            yield
        finally:
            self._model.cache_clear()
            self._is_training = not self.has_dropout

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [tuple(each.shape) for each in _tensors(self._inputs(sizes))]

    def elements(self, sizes: Sizes) -> int:
        """The elements of the inputs and the weights, or what the model's work is worth in such."""
        inputs, outline = super().elements(sizes), self._outlined(sizes)
        return max(inputs + outline.weights, outline.work) if outline else inputs

    def runs_at(self, sizes: Sizes) -> bool:
        """Whether the task's model accepts these sizes, as tried on torch's meta device.

        A model that cannot run there at all is given the benefit of the doubt.
        """
        return bool(self._outlined(sizes) or not self._outlined({}))

    def may_refuse(self, case: KernelCase) -> bool:
        """A task may refuse all but its own sizes and values."""
        return bool(case.kinds) or (case.values, case.sizes) != (values.OWN, self.greatest)

    def timed_sizes(self, device: str) -> Sizes:
        return self.greatest

    def result_shapes(self, sizes: Sizes) -> list[tuple[int, ...]] | None:
        outline = self._outlined(sizes)
        return outline.results or None if outline else None

    def known_cause(self, case: KernelCase) -> str | None:
        key = tuple(case.sizes.items())
        names = unmatched(self._model(key, 0, "cpu"), self._model(key, None, "cpu"))
        how = "so the answer must draw its own as the task does, in the same order"
        cause = f"the two models' weights differ, in {', '.join(names[:3])}, {how}"
        return cause if names else None

    def reserve(self, case: KernelCase, device: str) -> list[torch.Tensor]:
        return [each.to(device) for each in _tensors(self._inputs(case.sizes, "cpu"))]

    def draw(self, case: KernelCase, number: int = 0) -> list[Value]:
        torch.manual_seed(int(case.random(number).integers(2**31)))
        tensors = _tensors(self._inputs(case.sizes, "cpu"))
        own = [Value.fetched(f"input {n}", each) for n, each in enumerate(tensors)]
        for n, (name, numbers, dtype) in enumerate(own):
            if own[n].is_float and (kind := case.kind_of(name)) != values.OWN:
                other = values.drawn(name, kind, numbers.shape, dtype, case.random(number, n))
                # Zeros among the task's own values are structure, as a triangular matrix's are.
                other.numbers[(numbers == 0) & numbers.any()] = 0
                own[n] = other
        return own

    def function(self, case: KernelCase, device: str) -> Function:
        return self.reference(case, None, device)

    def reference(self, case: KernelCase, bits: int | None, device: str = "cpu") -> Function:
        """A model as a function of its tensor inputs. Other inputs are the task's own."""
        key, template = tuple(case.sizes.items()), self._inputs(case.sizes)
        built: list[nn.Module] = []

        def call(*tensors: torch.Tensor) -> object:
            if bits is None:  # KernelBench runs an answer among its task's globals.
                names = self._globals(case.sizes)
                self._answers_globals |= {n: names[n] for n in names.keys() - self._answers_own}
            if not built:  # A constructor may raise or hang, as the call itself may.
                build = partial(self._build, draws=False) if case.is_a_trial_launch else self._model
                built.append(build(key, bits, device))
            given = iter(tensors)
            inputs = [next(given) if isinstance(each, torch.Tensor) else each for each in template]
            with torch.no_grad(), Widening(DTYPES[bits]) if bits in DTYPES else nullcontext():
                return built[0](*inputs)

        return call


def refuse_extensions() -> None:
    """Make torch refuse to build C++ extensions, which with no GPU of either kind wastes minutes.

    Only a build raises, since an answer may never ask for one.
    """
    from torch.utils import cpp_extension

    def refuse(*_: object, **__: object) -> None:
        raise NotEmulatedError("a C++ extension, which needs a GPU or the virtual one")

    cpp_extension.load = cpp_extension.load_inline = refuse


def _tensors(inputs: list[object]) -> list[torch.Tensor]:
    return [each for each in inputs if isinstance(each, torch.Tensor)]


def _numbers_in(names: dict[str, object]) -> Sizes:
    """The whole numbers among a task's globals. An item of `shape = (64, 64)` is "shape[0]"."""
    numbers: Sizes = {}
    for name, value in names.items():
        items = enumerate(value) if isinstance(value, tuple | list) else [(None, value)]
        whole = ((n, item) for n, item in items if type(item) is int)
        numbers |= {name if n is None else f"{name}[{n}]": item for n, item in whole}
    return numbers


def _override(names: dict[str, object], name: str, size: int) -> None:
    """Set a size among a task's globals. The bare name of a tuple sets all its items."""
    name, _, index = name.removesuffix("]").partition("[")
    if isinstance(old := names.get(name), tuple | list):
        names[name] = tuple(size if index in ("", str(n)) else item for n, item in enumerate(old))
    elif name in names:
        names[name] = size
