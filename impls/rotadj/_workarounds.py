"""Other projects' bugs and private APIs, each with the versions that it is known for."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING

import numpy as np

from rotadj._model.types import SameKind

if TYPE_CHECKING:
    from numba.core.dispatcher import Dispatcher

_configuring = threading.Lock()


def torch_raw_stream(index: int) -> int:
    """The handle of a device's current stream. In torch 2.11 to 2.16 the public way is slow."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(index)


def is_zero_tensor(tensor: SameKind) -> bool:
    """Whether a tensor is zeros with no memory, as autograd in torch 2.11 to 2.13 may pass."""
    return tensor._is_zerotensor()


@contextmanager
def without_occupancy_warning() -> Iterator[None]:
    """Silence numba-cuda 0.30's warning of a small grid, since a small image is no fault.

    `warnings.catch_warnings` would make the caller's warnings show again that are due only once.
    """
    from numba.cuda.core import config

    with _configuring:
        before, config.CUDA_LOW_OCCUPANCY_WARNINGS = config.CUDA_LOW_OCCUPANCY_WARNINGS, False
        try:
            yield
        finally:
            config.CUDA_LOW_OCCUPANCY_WARNINGS = before


def import_numba_cuda() -> ModuleType:
    """Import `numba.cuda` so that it can compile.

    In numba-cuda 0.30 every compile looks up `np.row_stack`, gone in NumPy 2.5.
    """
    if not hasattr(np, "row_stack"):
        np.__dict__["row_stack"] = np.vstack
    from numba import cuda

    return cuda


def cache_numba_in(folder: Path, function: FunctionType) -> None:
    """Have Numba cache `function` in a folder that is already keyed by what its code depends on.

    Numba 0.63 to 0.68 and numba-cuda 0.30 each ask a private list of locators. Theirs go by the
    path of the source file, and most by its time.
    """
    vars(function)["rotadj_cache"] = folder
    for name in ("numba.core.caching", "numba.cuda.core.caching"):
        locators = sys.modules[name].CacheImpl._locator_classes if name in sys.modules else None
        if locators and _Locator not in locators:
            locators.insert(0, _Locator)


class _Locator:
    """Tells Numba's cache the folder that `cache_numba_in` chose for a function."""

    def __init__(self, function: FunctionType, file: str) -> None:
        self._function, self._py_file = function, file

    @classmethod
    def from_function(cls, function: FunctionType, file: str) -> "_Locator | None":
        return cls(function, file) if hasattr(function, "rotadj_cache") else None

    def get_cache_path(self) -> str:
        return str(vars(self._function)["rotadj_cache"])

    def ensure_cache_path(self) -> None:
        Path(self.get_cache_path()).mkdir(parents=True, exist_ok=True)

    def get_source_stamp(self) -> str:
        return Path(self.get_cache_path()).name

    def get_disambiguator(self) -> str:
        return str(self._function.__code__.co_firstlineno)


def around_numba_compiles(
    compiled: Callable[..., object], guard: Callable[[], AbstractContextManager[None]]
) -> None:
    """Run each later compilation under `guard`, or with no cache once that gives an `OSError`.

    Numba 0.63 to 0.68 and numba-cuda 0.30 have no hook round their cache, but they read and write
    it only in a dispatcher's `compile`.
    """
    dispatcher: Dispatcher = getattr(compiled, "_dispatcher", compiled)  # A ufunc has one inside.
    if not (unguarded := getattr(dispatcher, "compile", None)):
        return

    def guarded(*arguments: object, **keywords: object) -> object:
        try:
            with guard():
                return unguarded(*arguments, **keywords)
        except OSError:
            (getattr(dispatcher, "_cache", None) or dispatcher.cache).disable()
            return unguarded(*arguments, **keywords)

    dispatcher.compile = guarded


def numba_compiler_lock() -> AbstractContextManager[None]:
    """The lock that Numba 0.63 to 0.68 holds while it compiles."""
    from numba.core.compiler_lock import global_compiler_lock

    return global_compiler_lock
