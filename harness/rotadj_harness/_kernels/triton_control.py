"""Making the choices that Triton would make for itself: the configuration, and fused arithmetic."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING

from rotadj_harness._core.comparisons import Claims, Comparison, Violation, nowhere, require
from rotadj_harness._core.guards import CallError

if TYPE_CHECKING:
    from triton.runtime.autotuner import Autotuner, Config
    from triton.runtime.jit import JITFunction

Run = Callable[..., object]

_TUNER = "autotuner", "Autotuner"
_PASSED_OVER = "OutOfResources", "CompileTimeAssertionFailure", "PTXASError"


class Tuning:
    """What the autotuned kernels have done in one `choosing` block."""

    def __init__(self) -> None:
        self.count = 1
        """The most configurations that any of the kernels has."""
        self.chosen: dict[str, None] = {}
        self.is_refused = False
        """Whether a configuration needs more than the card has, so the tuner would pass it over."""

    def note(self, tuner: "Autotuner", config: "Config") -> None:
        settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
        words = " ".join(f"{key}={value}" for key, value in settings.items())
        self.chosen[f"`{tuner.base_fn.__name__}` in the configuration {words}"] = None

    def __str__(self) -> str:
        return " and ".join(self.chosen)


class _Cache:
    """A tuner's cache for one call. It answers a new key by choosing, so that nothing is timed."""

    def __init__(self, choice: Callable[[object], "Config"]) -> None:
        self._choice = choice

    def __contains__(self, key: object) -> bool:
        return True

    def __getitem__(self, key: object) -> "Config":
        return self._choice(key)


@contextmanager
def choosing(number: int | None) -> Iterator[Tuning]:
    """A context in which each autotuned kernel takes its configuration of that number.

    As in real use, it keeps that for later calls with the same key. With None, it tunes anew.
    """
    tuning, kept = Tuning(), dict[object, "Config"]()

    def run_one(tuner: "Autotuner", run: Run, /, *args: object, **kwargs: object) -> object:
        def choice(key: object) -> "Config":
            if (tuner, key) not in kept:
                configs = own.prune_configs(kwargs)
                kept[tuner, key] = configs[(number or 0) % len(configs)]
                tuning.count = max(tuning.count, len(configs))
            tuning.note(tuner, kept[tuner, key])
            return kept[tuner, key]

        own = copy.copy(tuner)
        own.cache = {} if number is None else _Cache(choice)
        try:
            return run(own, *args, **kwargs)
        except Exception as error:
            tuning.is_refused |= type(error).__name__ in _PASSED_OVER and bool(tuning.chosen)
            raise
        finally:
            tuner.best_config = getattr(own, "best_config", None)

    with _wrapping_run(*_TUNER, run_one):
        yield tuning


@contextmanager
def noting_choices() -> Iterator[Tuning]:
    """A context that notes the configuration which each autotuned kernel chooses for itself."""

    def run_and_note(tuner: "Autotuner", run: Run, /, *args: object, **kwargs: object) -> object:
        result = run(tuner, *args, **kwargs)
        tuning.note(tuner, tuner.best_config)
        return result

    with _wrapping_run(*_TUNER, run_and_note):
        yield (tuning := Tuning())


@contextmanager
def without_fusion() -> Iterator[list[object]]:
    """A context in which Triton rounds every product. It lists the kernels that are launched."""

    def run_unfused(kernel: "JITFunction", run: Run, /, *args: object, **kwargs: object) -> object:
        launched.append(kernel)
        return run(kernel, *args, **kwargs | {"enable_fp_fusion": False})

    with _wrapping_run("jit", "JITFunction", run_unfused):
        yield (launched := list[object]())


@contextmanager
def _wrapping_run(module: str, name: str, wrapper: Run) -> Iterator[None]:
    """A context in which the method `run` of a class of Triton's is wrapped, if that is in use."""
    owner = getattr(sys.modules.get(f"triton.runtime.{module}"), name, SimpleNamespace(run=None))
    run = owner.run
    owner.run = lambda self, /, *args, **kwargs: wrapper(self, run, *args, **kwargs)
    try:
        yield
    finally:
        owner.run = run


def configured(law: Callable[[], Claims], number: int | None) -> tuple[list[Comparison], int]:
    """Try a law with one configuration of each autotuned kernel.

    Returns its closest claim, unless the card refuses that one, and how many there are.
    """

    def named(claim: Comparison) -> Comparison:
        how = f", with {tuning}" if tuning.chosen else ", in the call that tunes" * (number is None)
        return claim._replace(what=claim.what + how)

    with choosing(number) as tuning:
        try:
            with closing(law()) as claims:
                found = [named(max(claims, key=require, default=nowhere("", False)))]
        except Violation as violation:
            violation.comparison, violation.configuration = named(violation.comparison), number
            raise
        except CallError as error:
            if not tuning.is_refused:
                error.add_note(str(tuning))
                raise
            found = []
    return found, tuning.count
