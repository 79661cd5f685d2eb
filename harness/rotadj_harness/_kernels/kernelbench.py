"""A KernelBench task and an answer to it, as a kernel. Neither file is changed."""

import ast
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rotadj_emulator import NotEmulatedError
from rotadj_harness._core.terminal import UsageError, one_line
from rotadj_harness._kernels import values
from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.kernel import Function, Kernel, KernelCase
from rotadj_harness._kernels.sizes import Sizes
from rotadj_harness._kernels.weights import redraw

NEEDED = "Model", "get_inputs", "get_init_inputs"
DTYPES = {0: None, 16: None, 32: torch.float32, 64: torch.float64}


class Task(Kernel):
    """A KernelBench task with an answer to it: `Model` is the reference, `ModelNew` the kernel.

    Its sizes are the task's whole-number globals that shape the inputs.
    """

    is_a_task = True

    def __init__(
        self, path: Path, answer: Callable[..., nn.Module], name: str, chosen: Mapping[str, int]
    ) -> None:
        self.name = self.family = name
        self._path, self._answer, self._chosen = path, answer, dict(chosen)
        self._globals_for = lru_cache(32)(self._execute)
        self._model = lru_cache(4)(self._build)
        self._answers_globals = getattr(getattr(answer, "forward", None), "__globals__", {})
        self._answers_own = set(self._answers_globals)
        try:
            statements = ast.parse(path.read_bytes(), path).body
            self._code = [compile(ast.Module([each], []), path, "exec") for each in statements]
            self._numbers = _numbers_in(self._globals({}))
            self._require_a_task()
            inputs = self._inputs({})
        except (Exception, SystemExit) as error:
            raise (
                error if isinstance(error, UsageError) else UsageError(f"{path}: {one_line(error)}")
            ) from None
        self.allowed = {
            name: range(1, size + 1)
            for name, size in self._numbers.items()
            if self._is_a_size(name)
        }
        floats = [str(each.dtype) for each in _tensors(inputs) if each.is_floating_point()]
        self.dtypes = (floats[0].removeprefix("torch.") if floats else "float32",)

    def _require_a_task(self) -> None:
        names = self._globals({})
        if lacking := [name for name in NEEDED if not callable(names.get(name))]:
            raise UsageError(f"{self._path} is no KernelBench task: it lacks {', '.join(lacking)}")
        known = {*self._numbers, *(name.partition("[")[0] for name in self._numbers)}
        if unknown := [name for name in self._chosen if name not in known]:
            raise UsageError(
                f"--size names {unknown[0]!r}, but {self._path} has {', '.join(self._numbers)}"
            )

    def _is_a_size(self, name: str) -> bool:
        try:
            return self.shapes({name: 2 * self._numbers[name]}) != self.shapes({})
        except Exception:
            return False

    def _globals(self, sizes: Sizes) -> dict[str, Any]:
        """The task's globals with some sizes changed.

        A size that is left as it is follows the globals that it is computed from.
        """
        changed = {name: size for name, size in sizes.items() if size != self._numbers[name]}
        return self._globals_for(tuple((self._chosen | changed).items()))

    def _execute(self, sizes: tuple[tuple[str, int], ...]) -> dict[str, object]:
        """Run the task's file, overriding these sizes after each statement."""
        names: dict[str, object] = {"__name__": "task", "__file__": str(self._path)}
        for statement in self._code:
            exec(statement, names)
            for name, size in sizes:
                _override(names, name, size)
        return names

    def _inputs(self, sizes: Sizes, device: str = "meta") -> list[object]:
        """The task's own inputs at these sizes. On torch's meta device they take no memory."""
        with torch.device(device):
            return list(self._globals(sizes)["get_inputs"]())

    def _build(
        self, sizes: tuple[tuple[str, int], ...], bits: int | None, device: str
    ) -> nn.Module:
        """Build the answer's model if `bits` is None, and otherwise the reference at that width.

        The two have the same weights only because each is built after the same seed.
        """
        names = self._globals(dict(sizes))

        def built(build: Callable[..., nn.Module]) -> nn.Module:
            torch.manual_seed(0)
            arguments = names["get_init_inputs"]()
            torch.manual_seed(0)
            return build(*arguments)

        model = built(self._answer if bits is None else names["Model"]).cpu()
        redraw(model, built(names["Model"]) if bits is None else model)
        model = model.to(device)
        return model.to(DTYPES[bits]) if bits and DTYPES[bits] else model

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [tuple(each.shape) for each in _tensors(self._inputs(sizes))]

    def runs_at(self, sizes: Sizes) -> bool:
        """Whether the task's model accepts these sizes, as tried on torch's meta device.

        A model that cannot run there at all is given the benefit of the doubt.
        """

        def runs(sizes: Sizes) -> bool:
            try:
                with torch.device("meta"):
                    names = self._globals(sizes)
                    names["Model"](*names["get_init_inputs"]())(*self._inputs(sizes))
            except Exception:
                return False
            return True

        return runs(sizes) or not runs({})

    def draw(self, case: KernelCase, number: int = 0) -> list[Value]:
        random = case.random(number)
        torch.manual_seed(int(random.integers(2**31)))
        own = [
            Value.fetched(f"input {n}", each)
            for n, each in enumerate(_tensors(self._inputs(case.sizes, "cpu")))
        ]
        return [
            values.drawn(each.name, case.values_of(n), each.numbers.shape, each.dtype, random)
            if each.is_float and case.values != values.OWN and not (case.only_the_first and n)
            else each
            for n, each in enumerate(own)
        ]

    def function(self, case: KernelCase, device: str) -> Function:
        return self._calling(case, None, device)

    def reference(self, case: KernelCase, bits: int, device: str = "cpu") -> Function:
        return self._calling(case, bits, device)

    def _calling(self, case: KernelCase, bits: int | None, device: str) -> Function:
        """A model as a function of its tensor inputs. Other inputs are the task's own."""
        key, template = tuple(case.sizes.items()), self._inputs(case.sizes)

        built: list[nn.Module] = []

        def call(*tensors: torch.Tensor) -> object:
            if bits is None:  # KernelBench runs an answer among its task's globals.
                names = self._globals(case.sizes)
                self._answers_globals |= {n: names[n] for n in names.keys() - self._answers_own}
            if not built:  # A constructor may raise or hang, as the call itself may.
                built.append(self._model(key, bits, device))
            given, model = iter(tensors), built[0]
            with torch.no_grad():
                return model(
                    *(next(given) if isinstance(each, torch.Tensor) else each for each in template)
                )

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
        numbers |= {
            name if n is None else f"{name}[{n}]": item for n, item in items if type(item) is int
        }
    return numbers


def _override(names: dict[str, object], name: str, size: int) -> None:
    """Set a size among a task's globals. The bare name of a tuple sets all its items."""
    name, _, index = name.removesuffix("]").partition("[")
    if isinstance(old := names.get(name), tuple | list):
        names[name] = tuple(size if index in ("", str(n)) else item for n, item in enumerate(old))
    elif name in names:
        names[name] = size
