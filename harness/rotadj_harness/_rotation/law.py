"""How a law of rotation is declared, and the list of them all."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle, islice, product
from typing import Any

from rotadj.extend import METHOD_NAMES, implements
from rotadj_harness._core.comparisons import Claims
from rotadj_harness._core.trial import Law, Scope, chosen
from rotadj_harness._rotation.cases import Case
from rotadj_harness._rotation.inputs import Inputs
from rotadj_harness._rotation.problems import GuardedBackend, Rotating

Statement = Callable[[GuardedBackend, Case], Claims]
Decorator = Callable[[Statement], Statement]
Pairs = Iterable[tuple[str, str]]
Pairing = Callable[[Sequence[str], Sequence[str]], Pairs]
"""A way to choose pairs of a method and a dtype."""

LAWS: dict[str, Law] = {}


def law(
    name: str,
    inputs: Inputs,
    why_skipped: Callable[[Any], str | None] = Law.why_skipped,
    methods: Sequence[str] = METHOD_NAMES,
    built_in: Pairing = product,
    outside: Pairing = product,
) -> Decorator:
    """Add a law to `LAWS`. The decorated function yields claims about one case.

    `methods` is empty if the law has nothing to do with a method. `built_in` and `outside` choose
    the rows of those two kinds of backend.
    """

    def variants(trial: Any, scope: Scope) -> Pairs:
        own = chosen((each for each in methods if each in trial.backend.methods), scope.methods)
        pairing = built_in if trial.built_in else outside
        return pairing(own if methods else [""], chosen(trial.dtypes, scope.dtypes))

    def add(statement: Statement) -> Statement:
        LAWS[name] = Law(statement, inputs.cases, why_skipped, variants)
        return statement

    return add


def first_pair(methods: Sequence[str], dtypes: Sequence[str]) -> Pairs:
    return islice(product(methods, dtypes), 1)


def each_once(methods: Sequence[str], dtypes: Sequence[str]) -> Pairs:
    return islice(zip(cycle(methods), cycle(dtypes)), max(len(methods), len(dtypes)))


costly_law = partial(law, built_in=first_pair, outside=each_once)
"""A law that is too slow for every pair. A built-in backend has one template for them all."""


def needs(*functions: str) -> Callable[[Any], str | None]:
    """The reason to skip a backend that lacks one of these optional functions."""
    lacks = {name: f"the backend has no {name}" for name in functions}
    return lambda trial: next((lacks[f] for f in lacks if not implements(trial.backend, f)), None)


def unless_another(trial: Any) -> str | None:
    is_the_judge = trial.backend.name == "reference"
    return "the reference cannot be judged by itself" if is_the_judge else None


def of_each_operation(general: Callable[[Rotating], Claims]) -> Statement:
    """The statement that a general law holds for each of a backend's operations."""
    return lambda subject, case: (c for f in subject.problems(case) for c in general(f))
