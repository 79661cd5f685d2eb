"""What a law is, and the list of them all."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from rotadj import Backend
from rotadj.extend import DTYPES, METHOD_NAMES, implements, is_built_in
from rotadj_harness._core.comparisons import Claims
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.inputs import Inputs
from rotadj_harness._rotation.subject import Subject

Statement = Callable[[Subject, Case], Claims]


@dataclass(frozen=True)
class Law:
    name: str
    statement: Statement
    inputs: Inputs
    needs: str | None = None
    """An optional function of the backend's."""
    promise: bool = False
    """Whether it binds only a backend that lists the law's name in `promises`."""
    against_reference: bool = False
    """If so, an outside `fft`, whose padding is its own affair, gets smooth images only."""
    methods: tuple[str, ...] = METHOD_NAMES
    """Empty if the law has nothing to do with a method."""
    once: bool = False
    """Whether one method and dtype must do, for the cost."""
    built_in_only: bool = False
    needs_opt_ins: bool = False

    def variants(self, backend: Backend) -> list[tuple[str, str]]:
        """The methods and dtypes to try."""
        methods = [method for method in self.methods if method in backend.methods]
        dtypes = [dtype for dtype in DTYPES if dtype in backend.dtypes]
        every = list(product(methods if self.methods else [""], dtypes))
        return every[:1] if self.once else every

    def why_skipped(self, backend: Backend) -> str | None:
        if self.needs and not implements(backend, self.needs):
            return f"the backend has no {self.needs}"
        if self.promise and self.name not in backend.promises:
            return "the backend does not promise it"
        if self.name == backend.name == "reference":
            return "the reference cannot be judged by itself"
        if self.built_in_only and not is_built_in(backend.name):
            return "it binds only the built-in backends"
        if self.needs_opt_ins and not set(backend.accepts) - {"shift"}:
            return "the backend takes only dense batches"
        return None


LAWS: dict[str, Law] = {}


def law(name: str, inputs: Inputs, **options: object) -> Callable[[Statement], Statement]:
    """Add a law. Its function yields claims about one case."""

    def add(statement: Statement) -> Statement:
        LAWS[name] = Law(name, statement, inputs, **options)  # type: ignore[arg-type]
        return statement

    return add
