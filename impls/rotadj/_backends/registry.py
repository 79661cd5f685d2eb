"""Backends by name. Each is imported and built when it is first needed."""

import inspect
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from rotadj._arrays.kinds import KINDS, device_type
from rotadj._model.backend import OPT_INS, PRECISIONS, PROMISES, Backend, implements
from rotadj._model.methods import METHOD_NAMES
from rotadj._model.operation import Operation
from rotadj._model.types import DTYPES, Device

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BackendType = TypeVar("BackendType", bound=type[Backend])

ENTRY_POINT_GROUP = "rotadj.backends"


class Entry(NamedTuple):
    """A built-in backend, which can be known without importing it."""

    path: str
    """The backend's module in this package, and its class."""
    gpu_libraries: tuple[tuple[str, ...], ...] = ()
    """Each set of libraries that is enough to run the backend's GPU kernels, the best first."""


_NUMBA_CUDA = ("numba-cuda", "cupy"), ("numba-cuda", "torch")
BUILT_IN = {
    "reference": Entry("reference:Reference"),
    "numba-cpu": Entry("cpu.backend:NumbaCpu"),
    "numba-cpu-atomic": Entry("cpu.backend:NumbaCpuAtomic"),
    "torch": Entry("torch_ops:Torch"),
    "numba-cuda": Entry("cuda.with_numba:NumbaCuda", _NUMBA_CUDA),
    "numba-cuda-atomic": Entry("cuda.with_numba:NumbaCudaAtomic", _NUMBA_CUDA),
    "cupy": Entry("cuda.with_cupy:Cupy", (("cupy",),)),
    "cupy-atomic": Entry("cuda.with_cupy:CupyAtomic", (("cupy",),)),
    "triton": Entry("cuda.with_triton:Triton", (("triton", "torch"),)),
}
DEFAULTS = {"cpu": ("numba-cpu",), "cuda": ("cupy", "triton", "numba-cuda", "torch")}
"""The backends that a call without `backend` tries on each type of device, in order."""


class BackendUnavailableError(RuntimeError):
    """A backend was named that cannot run here."""


@dataclass(frozen=True)
class BackendInfo:
    """A backend's name and whether it can run here, as `backends()` lists it."""

    name: str
    reason: str | None
    """Why the backend cannot run here and what to install, or None if it can."""

    @property
    def available(self) -> bool:
        return self.reason is None


_loaders: dict[str, Callable[[], type[Backend]]] = {
    name: partial(resolve_name, f"rotadj._backends.{own.path}") for name, own in BUILT_IN.items()
}
_ready: dict[str, Backend] = {}


def register(name: str) -> Callable[[BackendType], BackendType]:
    """A class decorator that makes a `Backend` usable as `backend=name`."""
    if not isinstance(name, str):
        raise TypeError('name must be a string: write @rotadj.register("my-kernel")')
    if not name.strip():
        raise ValueError("name must not be empty")

    def add(backend: BackendType) -> BackendType:
        if name in _loaders:
            raise ValueError(f"name {name!r} is taken by another backend")
        _validate(backend)
        _loaders[name] = lambda: backend
        return backend

    return add


def backends() -> dict[str, BackendInfo]:
    """Every backend by name, with the reason if it cannot run here."""
    return {name: BackendInfo(name, why_unavailable(name)) for name in names()}


def names(*, entry_points: bool = True) -> list[str]:
    """The backends' names, with none imported. Entry points not yet loaded can be left out."""
    return list({**_loaders, **_entry_points()} if entry_points else _loaders)


def build(name: str) -> Backend:
    """A new instance of the named backend, whether or not it can run here."""
    if name not in _loaders and name in _entry_points():
        loaded = _entry_points()[name].load()
        if name not in _loaders:  # Its module may have registered it.
            register(name)(loaded)
    backend = _loaders[name]()()
    backend.name = name
    return backend


def why_unavailable(name: str) -> str | None:
    try:
        get(name)
    except BackendUnavailableError as error:
        return str(error)
    return None


def get(name: str) -> Backend:
    """The named backend, ready to run."""
    if not isinstance(name, str):
        raise TypeError(f"backend must be a name or None, not {type(name).__name__}")
    if name in _ready:
        return _ready[name]
    if name not in _loaders and name not in _entry_points():
        raise ValueError(f"backend must be one of {', '.join(names())}, not {name!r}")
    try:
        backend = build(name)
        reason = backend.why_unavailable() or KINDS[backend.arrays].why_unavailable(backend.devices)
    except Exception as error:
        message = f"backend {name!r} cannot run here: {type(error).__name__}: {error}"
        raise BackendUnavailableError(message) from error
    require(name, reason)
    return _ready.setdefault(name, backend)


def require(name: str, obstacle: str | None) -> None:
    """Raise `BackendUnavailableError` if there is an obstacle."""
    if obstacle:
        raise BackendUnavailableError(f"backend {name!r} cannot run here: {obstacle}")


@contextmanager
def standing_in(backend: Backend) -> Iterator[str]:
    """A name under which the public functions reach an unregistered instance, for a while."""
    name = f"{backend.name}@{uuid.uuid4().hex}"
    _ready[name] = backend
    try:
        yield name
    finally:
        del _ready[name]


@cache
def default_for(device: Device) -> Backend:
    """The first built-in backend that can run on `device`."""
    *preferred, last = DEFAULTS.get(device_type(device), ("torch",))
    return get(next((name for name in preferred if why_unavailable(name) is None), last))


@cache
def _entry_points() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def _validate(backend: object) -> None:
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise TypeError(f"a backend must be a subclass of rotadj.Backend, not {backend!r}")
    label = backend.__name__
    if backend.arrays not in KINDS:
        raise ValueError(f"{label}.arrays must be one of {tuple(KINDS)}, not {backend.arrays!r}")
    choices = {"methods": METHOD_NAMES, "dtypes": DTYPES, "promises": PROMISES, "accepts": OPT_INS}
    for field, allowed in choices.items():
        values = getattr(backend, field)
        if not isinstance(values, tuple | list | set | frozenset):
            raise TypeError(f"{label}.{field} must be a tuple of names, not {values!r}")
        if unknown := [value for value in values if value not in allowed]:
            raise ValueError(f"{label}.{field} has {unknown[0]!r}; the choices are {allowed}")
    coarse, wanted = backend.precision, f"an epsilon or one of {PRECISIONS}"
    if not (coarse in (None, *PRECISIONS) or (isinstance(coarse, float) and 0 < coarse < 1)):
        raise ValueError(f"{label}.precision must be {wanted}, not {coarse!r}")
    if not (backend.methods and backend.dtypes):
        raise ValueError(f"{label} must list at least one method and one dtype")
    blank = object.__new__(backend)  # Its methods bind without running the user's __init__.
    for function in (*Operation, "scatter_add"):
        _, *parameters = inspect.signature(getattr(Backend, function)).parameters
        wanted = f"{function}(self, {', '.join(parameters)})"
        if implements(blank, function):
            try:
                inspect.signature(getattr(blank, function)).bind(*parameters)
            except TypeError as error:
                raise TypeError(f"{label} has a wrong signature: it must be {wanted}") from error
        elif function == "forward":
            raise TypeError(f"{label} must define {wanted}")
