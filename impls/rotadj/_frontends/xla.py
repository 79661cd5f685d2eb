"""Python functions as targets of XLA's foreign function interface, which work on its own buffers.

The structures are those of `xla/ffi/api/c_api.h`, whose fields keep their places in every version.
"""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from rotadj._model.types import Shape

if TYPE_CHECKING:
    from jax.interpreters import mlir

TARGET, API_VERSION, INVALID_ARGUMENT = "rotadj", (0, 3), 3

# These are places, in words. The first five are those of a call frame.
EXTENSION, API, ARGUMENTS, RESULTS, ATTRIBUTES = 1, 2, 9, 14, 20
BUFFER_DATA, SCALAR_VALUE, ERROR_CREATE = 3, 1, 6
EXTENSION_KIND, METADATA, METADATA_VERSION = 1, 3, 3
ASKS_FOR_METADATA = 1

_START = 8  # NumPy would take a buffer at address 0 for none.
_BYTES = memoryview((ctypes.c_char * 2**62).from_address(_START)).cast("B")
_WORDS = _BYTES.cast("Q")
"""All memory, by address. The fields of a ctypes structure take several times as long to read."""

Lists = list[tuple[int, list[tuple[Shape, np.dtype]]]]
"""The shape and dtype of each array that a call reads or writes, by the field that lists them."""

_targets: dict[int, tuple[Callable[..., object], Lists]] = {}
_thread = threading.local()


def lowered(
    function: Callable[..., object],
    identity: bytes,
    context: "mlir.LoweringRuleContext",
    operands: "Sequence[mlir.ir.Value]",
) -> "Sequence[mlir.ir.Value]":
    """Emit a call of `function(*operands, *results)`, on NumPy's views of XLA's buffers.

    The program names it by a digest of `identity`, which also holds in JAX's cache on disk.
    """
    fields = (ARGUMENTS, context.avals_in), (RESULTS, context.avals_out)
    lists = [(field, [(each.shape, each.dtype) for each in values]) for field, values in fields]
    number = int.from_bytes(hashlib.sha256(identity + repr(lists).encode()).digest()[:8]) >> 1
    _targets.setdefault(number, (function, lists))
    return jax.ffi.ffi_lowering(TARGET)(context, *operands, number=np.int64(number))


def _field(address: int, place: int) -> int:
    return _WORDS[(address - _START) // 8 + place]


def _views(frame: int, lists: Lists) -> list[np.ndarray]:
    views = []
    for field, kinds in lists:
        first = (_field(frame, field) - _START) // 8
        for k, (shape, dtype) in enumerate(kinds, first):
            address = _WORDS[(_WORDS[k] - _START) // 8 + BUFFER_DATA] or _START
            views.append(np.ndarray(shape, dtype, _BYTES, address - _START))
    return views


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def _handle(frame: int) -> int | None:
    """Answer one call from XLA, with an error or with none."""
    try:
        extension = _field(frame, EXTENSION)
        if extension and _field(extension, EXTENSION_KIND) % 2**32 == ASKS_FOR_METADATA:
            version = _field(extension, METADATA) + 8 * METADATA_VERSION
            (ctypes.c_int * 2).from_address(version)[:] = [*API_VERSION]
            return None
        # Or each call would be a new thread to Python, with new scratch.
        if not hasattr(_thread, "state"):
            _thread.state = ctypes.pythonapi.PyGILState_Ensure()
        number = _field(_field(_field(_field(frame, ATTRIBUTES), 0), SCALAR_VALUE), 0)
        function, lists = _targets[number]
        function(*_views(frame, lists))
    except BaseException as error:  # ctypes would print it, and leave the results unwritten.
        message = ctypes.create_string_buffer(f"{type(error).__name__}: {error}".encode())
        record = (ctypes.c_size_t * 4)(28, 0, ctypes.addressof(message), INVALID_ARGUMENT)
        return type(_handle)(_field(_field(frame, API), ERROR_CREATE))(record)
    return None


jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handle), platform="cpu")
