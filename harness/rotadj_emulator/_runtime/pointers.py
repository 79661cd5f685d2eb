"""Raw memory and function pointers. `_compiler/lowering.py` gives these their meaning."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from rotadj_emulator._runtime.state import ENTRY, EXTENT, MACHINE, SITE, STAMP, THREAD

Function = TypeVar("Function", bound=Callable[..., Any])

# Each is a record of `state.py`, in place.
Machine = Annotated[Any, MACHINE]
Thread = Annotated[Any, THREAD]
Site = Annotated[Any, SITE]
Extent = Annotated[Any, EXTENT]
Stamp = Annotated[Any, STAMP]


def rarely(function: Function) -> Function:
    """Keep a function apart. Any other is compiled into its callers."""
    function.is_rare = True  # type: ignore[attr-defined]
    return function


class Viewer(NamedTuple):
    """Called with an address, it gives the record that lies there."""

    dtype: np.dtype

    def __call__(self, address: int) -> Any:
        raise TypeError("the runtime runs only when it is compiled")


def address_of(record: Any) -> int:
    raise TypeError("the runtime runs only when it is compiled")


def call(function: int, first: int, second: int) -> int:
    """Call the native function at an address, with two words."""
    raise TypeError("the runtime runs only when it is compiled")


thread_at, site_at, extent_at, stamp_at, entry_at = map(
    Viewer, (THREAD, SITE, EXTENT, STAMP, ENTRY)
)
byte_at, word_at = (Viewer(np.dtype([("value", code)])) for code in ("u1", "i8"))

THREAD_BYTES, SITE_BYTES, EXTENT_BYTES, STAMP_BYTES = (
    dtype.itemsize for dtype in (THREAD, SITE, EXTENT, STAMP)
)


def thread_of(machine: Machine, index: int) -> Thread:
    return thread_at(machine.threads + index * THREAD_BYTES)


def site_of(machine: Machine, index: int) -> Site:
    return site_at(machine.sites + index * SITE_BYTES)


def extent_of(machine: Machine, index: int) -> Extent:
    return extent_at(machine.extents + index * EXTENT_BYTES)


def fill(address: int, count: int, value: int) -> None:
    for offset in range(count):
        byte_at(address + offset).value = value
