"""Changing a module of someone else's: once it is imported, and one function at a time."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Original = Callable[..., Any]
"""The function that a replacement has taken the place of."""


def wrap(owner: object, name: str, replacement: Callable[..., object]) -> None:
    """Replace a module's function or a class's method. The replacement gets the original first."""

    @wraps(original := getattr(owner, name))
    def call(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, call)


def when_imported(name: str, adapt: Callable[[Any], object]) -> None:
    """Give a module to `adapt`, now or later. Importing it ahead would cost every program time."""
    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, adapt))


class _Finder:
    """An import hook that calls `adapt` once one module has been executed."""

    def __init__(self, name: str, adapt: Callable[[Any], object]) -> None:
        self._name, self._adapt, self._is_searching = name, adapt, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:  # Another finder may ask this one again.
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
        self._is_searching = True
        try:
            spec = next(filter(None, specs), None)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Original, module: ModuleType) -> None:
        execute(module)
        self._adapt(module)
