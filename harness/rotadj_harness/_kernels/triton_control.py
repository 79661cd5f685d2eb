"""Making the choices that Triton would make for itself: the configuration, and fused arithmetic."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from triton.runtime.autotuner import Autotuner, Config
    from triton.runtime.jit import JITFunction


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


@contextmanager
def choosing(number: int | None) -> Iterator[Tuning]:
    """A context in which each autotuned kernel takes its configuration of that number.

    With None, it tunes anew.
    """
    tuning, autotuner = Tuning(), sys.modules.get("triton.runtime.autotuner")
    if not autotuner:
        yield tuning
        return
    run = autotuner.Autotuner.run

    def run_one(tuner: "Autotuner", *args: object, **kwargs: object) -> object:
        own = copy.copy(tuner)
        own.cache, own.nargs = {}, dict(zip(tuner.arg_names, args, strict=False))
        if number is not None and len(tuner.configs) > 1:
            configs = own.prune_configs(kwargs)
            own.configs = [config := configs[number % len(configs)]]
            tuning.count = max(tuning.count, len(configs))
            tuning.note(tuner, config)
        try:
            return run(own, *args, **kwargs)
        except Exception as error:
            tuning.is_refused |= type(error).__name__ in _PASSED_OVER and bool(tuning.chosen)
            raise
        finally:
            tuner.best_config = getattr(own, "best_config", None)

    with _replaced(autotuner.Autotuner, run_one):
        yield tuning


@contextmanager
def noting_choices() -> Iterator[Tuning]:
    """A context that notes the configuration which each autotuned kernel chooses for itself."""
    tuning, autotuner = Tuning(), sys.modules.get("triton.runtime.autotuner")
    if not autotuner:
        yield tuning
        return
    run = autotuner.Autotuner.run

    def run_and_note(tuner: "Autotuner", *args: object, **kwargs: object) -> object:
        result = run(tuner, *args, **kwargs)
        tuning.note(tuner, tuner.best_config)
        return result

    with _replaced(autotuner.Autotuner, run_and_note):
        yield tuning


@contextmanager
def without_fusion() -> Iterator[list[object]]:
    """A context in which Triton rounds every product. It lists the kernels that are launched."""
    launched, jit = list[object](), sys.modules.get("triton.runtime.jit")
    if not jit:
        yield launched
        return
    run = jit.JITFunction.run

    def run_unfused(kernel: "JITFunction", *args: object, **kwargs: object) -> object:
        launched.append(kernel)
        return run(kernel, *args, **kwargs | {"enable_fp_fusion": False})

    with _replaced(jit.JITFunction, run_unfused):
        yield launched


_PASSED_OVER = "OutOfResources", "CompileTimeAssertionFailure", "PTXASError"


@contextmanager
def _replaced(owner: "type[Autotuner | JITFunction]", run: object) -> Iterator[None]:
    """A context in which a class has another method `run`."""
    before, owner.run = owner.run, run
    try:
        yield
    finally:
        owner.run = before
