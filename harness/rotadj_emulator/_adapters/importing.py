"""Adapting a module when it is imported, where importing it ahead would cost every program time."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def when_imported(name: str, adapt: Callable[[], object]) -> None:
    if name in sys.modules:
        adapt()
    else:
        sys.meta_path.insert(0, _Finder(name, adapt))


class _Finder:
    """An import hook that calls `adapt` once one module has been executed."""

    def __init__(self, name: str, adapt: Callable[[], object]) -> None:
        self._name, self._adapt = name, adapt

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                self._adapt()

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec
