"""What the stand-ins share: device memory as NumPy's, a place on the stream, and modules."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import cupy
import numpy as np

from rotadj_emulator._device.extents import View
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.locking import LOCK
from rotadj_emulator._device.memory import Span, array_at
from rotadj_emulator._errors import NotEmulatedError, refusing

Result = TypeVar("Result")


def queue(name: str, function: Callable, *inputs: Any, out: np.ndarray | None = None) -> None:
    """Call a function on CuPy's current stream, and fill `out` with its result."""
    reads = [_span_of(each) for each in inputs if isinstance(each, np.ndarray)]
    writes = [] if out is None else [_span_of(out)]

    def work() -> None:
        with np.errstate(all="ignore"):
            result = function(*inputs)
            if out is not None:
                out[...] = result
                gpu.memory.mark_written(writes[0].start, writes[0].size)

    with LOCK:
        gpu.set_device(gpu.current_device)
        stream = gpu.stream(cupy.cuda.get_current_stream().ptr)
        gpu.streams.submit(stream, f"{name}, by NumPy", work, reads, writes)


def computed(name: str, function: Callable[..., Result], *arguments: object) -> Result:
    """Run a function on the stream, with CuPy's arrays as NumPy's, and return its result."""
    plain = [as_numpy(e) if isinstance(e, cupy.ndarray) else e for e in arguments]
    results = list[Result]()
    queue(name, lambda *inputs: results.append(function(*inputs)), *plain)
    if not results:
        raise NotEmulatedError(f"capturing {name} in a graph")
    return results[0]


def _span_of(array: np.ndarray) -> Span:
    return View.of(array.ctypes.data, array.shape, array.strides, array.itemsize).span


def view_of(array: cupy.ndarray) -> View:
    return View.of(array.data.ptr, array.shape, array.strides, array.itemsize)


def as_numpy(array: cupy.ndarray) -> np.ndarray:
    """A NumPy view of a CuPy array's memory."""
    return array_at(array.data.ptr, array.shape, array.dtype, array.strides)


def provide(name: str, library: str, contents: Mapping[str, object]) -> None:
    """Put a module in the place of one of CuPy's. A function that it lacks is refused by name."""

    def lacking(attribute: str) -> Callable[..., NoReturn]:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return refusing(f"{attribute} of {library}, whose kernels are machine code")

    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents, __getattr__=lacking)
    parent, _, child = name.rpartition(".")
    setattr(sys.modules[parent], child, module)
