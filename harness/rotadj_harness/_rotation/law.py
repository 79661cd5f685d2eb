"""What a law is, and the list of them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, product

from rotadj import Backend
from rotadj.extend import DTYPES, METHOD_NAMES, implements, is_built_in
from rotadj_harness._core.comparisons import Claims
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.inputs import Inputs
from rotadj_harness._rotation.subject import Subject

Statement = Callable[[Subject, Case], Claims]


@dataclass(frozen=True)
class Law:
    """A law of rotation: its claims about one case, its cases, and the backends that it binds."""

    name: str
    statement: Statement
    inputs: Inputs
    needs: tuple[str, ...] = ()
    """The optional functions that a backend must have for the law to apply."""
    promise: bool = False
    """Whether the law binds only a backend that lists its name in `promises`."""
    against_reference: bool = False
    """Whether the law compares even `fft` with the reference.

    An outside `fft`, whose padding is its own affair, then gets smooth images only.
    """
    methods: tuple[str, ...] = METHOD_NAMES
    """The methods that the law applies to. Empty if it has nothing to do with a method."""
    is_costly: bool = False
    """Whether the law is too slow to try every method with every dtype."""
    is_about_caches: bool = False
    """Whether the law tests caches.

    A built-in backend then gets one method and dtype, since all of them share its caches.
    """
    needs_opt_ins: bool = False
    """Whether the law applies only to a backend that `accepts` more than "shift"."""
    is_for_built_ins: bool = False
    """Whether the law tests what the library builds, which an outside backend does not answer for.
    """

    def variants(
        self, backend: Backend, methods: Sequence[str] = (), dtypes: Sequence[str] = ()
    ) -> list[tuple[str, str]]:
        """The methods and dtypes to try, among the given ones if there are any."""
        methods = [m for m in self.methods if m in backend.methods and m in (methods or [m])]
        dtypes = [d for d in DTYPES if d in backend.dtypes and d in (dtypes or [d])]
        if self.is_for_built_ins and not is_built_in(backend.name):
            return []
        if not (self.is_costly or (self.is_about_caches and is_built_in(backend.name))):
            return list(product(methods if self.methods else [""], dtypes))
        # A built-in backend has one template for all. Another gets each method and dtype once.
        count = 1 if is_built_in(backend.name) else max(len(methods), len(dtypes))
        return list(islice(zip(cycle(methods), cycle(dtypes)), count))

    def why_skipped(self, backend: Backend) -> str | None:
        if lacking := [function for function in self.needs if not implements(backend, function)]:
            return f"the backend has no {lacking[0]}"
        if self.promise and self.name not in backend.promises:
            return "the backend does not promise it"
        if backend.name == "reference" and self.name in ("reference", "large"):
            return "the reference cannot be judged by itself"
        if self.needs_opt_ins and not set(backend.accepts) - {"shift"}:
            return "the backend takes only dense batches"
        return None


LAWS: dict[str, Law] = {}


def law(name: str, inputs: Inputs, **options: object) -> Callable[[Statement], Statement]:
    """Add a law to `LAWS`. The decorated function yields claims about one case."""

    def add(statement: Statement) -> Statement:
        LAWS[name] = Law(name, statement, inputs, **options)  # type: ignore[arg-type]
        return statement

    return add
