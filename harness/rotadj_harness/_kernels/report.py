"""How `check_operator` and `check_gradient` call a user's function, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from rotadj.extend import SameKind
from rotadj_harness._core.comparisons import Claims, Violation, require_all
from rotadj_harness._core.guards import Caller, CallError
from rotadj_harness._core.terminal import number, one_line, table
from rotadj_harness._kernels.arrays import Value

Function = Callable[[SameKind], object]
"""A user's function of one array, of whichever library the user has chosen."""


@dataclass(frozen=True)
class Finding:
    """The outcome of one law: whether it holds, and its worst error beside the bound."""

    law: str
    ok: bool
    error: float | None = None
    bound: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Report:
    """The findings of `check_operator` or `check_gradient`. It is true if all laws hold."""

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self.findings)

    def raise_if_failed(self) -> None:
        if not self.ok:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        """Whether all laws hold, so that `assert check_operator(...)` can fail."""
        return self.ok

    def __str__(self) -> str:
        shown = partial(number, style=".1e")
        rows = [
            (f.law, "pass" if f.ok else "FAIL", shown(f.error), shown(f.bound), f.detail)
            for f in self.findings
        ]
        return table(("law", "status", "error", "bound", "detail"), rows)


class Broken(Exception):
    """The code under test raised, or returned something that cannot be judged."""


def tried(**laws: Callable[[], Claims]) -> Report:
    """Try the laws in order. The first, `calls`, prepares the others, and must hold for them."""
    first = _finding("calls", laws.pop("calls"))
    return Report((first, *(_finding(*law) for law in laws.items() if first.ok)))


def _finding(law: str, claims: Callable[[], Claims]) -> Finding:
    try:
        _, error, bound = require_all(claims())
    except Violation as violation:
        worst = violation.comparison.worst()
        return Finding(law, False, worst.error, worst.bound, str(violation))
    except Broken as problem:
        return Finding(law, False, detail=str(problem))
    return Finding(law, True, error, bound)


class UserFunction:
    """A user's function behind a guarded call that takes NumPy arrays, whatever kind it needs."""

    def __init__(self, name: str, function: Function, caller: Caller, is_jax: bool) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {type(function).__name__}")
        self.name, self.caller, self._function, self.is_jax = name, caller, function, is_jax

    def __call__(self, numbers: np.ndarray, dtype: str) -> Value:
        value = Value.of("input", numbers, dtype)

        def call(array: SameKind) -> Value:
            # JAX gets a copy of the guarded input, as a JAX array never changes.
            given = in_jax(value.numbers, dtype) if self.is_jax else value.typed(array)
            return Value.fetched(self.name, self._function(given))

        try:
            result = self.caller.with_inputs(self.name, call, {value.name: value.stored})
        except CallError as error:
            raise Broken(f"{self.name} raised {one_line(error.__cause__ or error)}") from error
        if result.numbers.dtype.kind not in "fciu":
            raise Broken(f"{self.name} returned {result.dtype}, not numbers")
        return result


def in_jax(numbers: np.ndarray, dtype: str) -> SameKind:
    """The numbers as a JAX array. If JAX narrowed their dtype, a right function would fail."""
    import jax

    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"JAX has no {dtype} unless jax_enable_x64 is set")
    return jax.numpy.array(numbers, dtype)
