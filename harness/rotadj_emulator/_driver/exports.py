"""Python functions as CUDA's C functions. Annotations give the C types."""

import atexit
import ctypes
import inspect
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Annotated, Any, TypeVar

from rotadj_emulator import _findings
from rotadj_emulator._device import threads
from rotadj_emulator._device.gpu import PER_THREAD, gpu
from rotadj_emulator._device.kernels import Kernel
from rotadj_emulator._device.libraries import Library
from rotadj_emulator._device.locking import LOCK, Interrupted, called_from_c
from rotadj_emulator._device.memory import reserve
from rotadj_emulator._device.streams import Event, Graph, Stream
from rotadj_emulator._driver import elf
from rotadj_emulator._errors import CudaError, InternalError, NotEmulatedError, Status, refusing

Handler = TypeVar("Handler", bound=Callable[..., int | None])

# A plain `int` is a 64-bit word: a size, an address or a handle.
Int = Annotated[int, ctypes.c_int]
Long = Annotated[int, ctypes.c_int64]
Unsigned = Annotated[int, ctypes.c_uint]
Text = Annotated[bytes, ctypes.c_char_p]
Ints = Annotated["ctypes._Pointer[ctypes.c_int]", ctypes.POINTER(ctypes.c_int)]
Words = Annotated["ctypes._Pointer[ctypes.c_uint64]", ctypes.POINTER(ctypes.c_uint64)]
Floats = Annotated["ctypes._Pointer[ctypes.c_float]", ctypes.POINTER(ctypes.c_float)]
Device = Annotated[int, ctypes.c_int, "device"]

LOOKUPS: dict[object, Callable[[int], object]] = {Device: gpu.checked, Stream: gpu.stream}
"""For each annotation that C gives a handle for, how that is checked and its object is found."""
LOOKUPS |= {kind: partial(gpu.resource, kind=kind) for kind in (Event, Graph, Kernel, Library)}

MOST_FUNCTIONS = 4096
PER_THREAD_SUFFIX = "_ptsz"
"""The ending of a function's variant in which stream 0 is the calling thread's own stream."""

_WITHOUT_CONTEXT = """cudaGetDevice cudaSetDevice cudaGetDeviceCount cudaDeviceGetAttribute
    cudaDriverGetVersion cudaRuntimeGetVersion cudaGetDeviceProperties cudaGetLastError
    cudaPeekAtLastError cudaGetErrorName cudaGetErrorString cudaPointerGetAttributes
    cudaStreamDestroy cudaEventDestroy cudaEventQuery cudaFree cudaFreeHost"""
"""Any other function of the runtime makes a context on the current device."""

HANDLERS: dict[str, tuple[Callable[..., int | None], Sequence[Any]]] = {}
"""For each C function, the Python function that takes its arguments, and their types."""

_lasting = cache(ctypes.create_string_buffer)
_jumps = reserve(MOST_FUNCTIONS * elf.JUMP_BYTES)
_callbacks: dict[int, "ctypes._CFunctionType"] = {}
# The libraries call the driver from their destructors, which outlive this module.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_jumps, _callbacks)))


def serve(names: str, types: Sequence[Any], function: Callable[..., int | None]) -> None:
    """Answer the C functions of these names with a function. Returning nothing means success."""
    lookups = [(n, LOOKUPS[each]) for n, each in enumerate(types) if each in LOOKUPS]

    def handler(*given: Any) -> int | None:
        arguments = list(given)
        for n, look_up in lookups:
            arguments[n] = look_up(given[n])
        return function(*arguments)

    HANDLERS.update(dict.fromkeys(names.split(), (handler if lookups else function, types)))


def getter(names: str, types: Sequence[Any], value: Callable[..., object]) -> None:
    """Serve functions that write the `value` of their other arguments through their one pointer."""
    (n,) = (n for n, each in enumerate(types) if each in (Ints, Words))

    def get(*given: Any) -> None:
        result = value(*given[:n], *given[n + 1 :])  # C gets a new handle for an object.
        given[n][0] = result if isinstance(result, int) else gpu.handle_for(result)

    serve(names, types, get)


def export(names: str, **fixed: object) -> Callable[[Handler], Handler]:
    """Serve a function, with the types of its annotations.

    The C functions lack the parameters that are `fixed`, as `cudaMemcpy` lacks a stream.
    """

    def add(handler: Handler) -> Handler:
        parameters = inspect.signature(handler).parameters
        types = {name: each.annotation for name, each in parameters.items() if name not in fixed}

        def completed(*given: object) -> int | None:
            return handler(**dict(zip(types, given, strict=False)), **fixed)

        serve(names, list(types.values()), completed if fixed else handler)
        return handler

    return add


def put(*results: tuple[Ints | Words, int]) -> None:
    """Write each value through its pointer, unless the caller has left that null."""
    for pointer, value in results:
        if pointer:
            pointer[0] = value


def c_string(text: str) -> int:
    """The address of a string that C may keep."""
    return ctypes.addressof(_lasting(text.encode()))


@cache
def address(name: str) -> int:
    """The address of a C function. If it has no handler, a call is refused by name."""
    # It holds a jump to the callback, so that it can be disarmed when Python ends.
    place, callback = _jumps.ctypes.data + len(_callbacks) * elf.JUMP_BYTES, _callback(name)
    _callbacks[place] = callback
    elf.overwrite(place, elf.jump_to(ctypes.cast(callback, ctypes.c_void_p).value or 0))
    return place


@atexit.register
def _disarm() -> None:
    for place in _callbacks:
        elf.overwrite(place, elf.RETURN_ZERO)


def _callback(variant: str) -> "ctypes._CFunctionType":
    """Wrap a handler as a C function that turns each exception into a status."""
    name = variant.removesuffix(PER_THREAD_SUFFIX)
    handler, types = HANDLERS.get(name) or (refusing(f"the CUDA function {name}"), ())
    default_stream = 0 if name == variant else PER_THREAD
    caller, is_runtime = gpu.caller, name.startswith(("cuda", "__cudaLaunch"))
    is_exempt = name in _WITHOUT_CONTEXT.split()
    needs_a_context = name.startswith("cublas") or (is_runtime and not is_exempt)

    @called_from_c
    def call(*arguments: object) -> int:
        outer, caller.default_stream = caller.default_stream, default_stream
        try:
            # Python would forget a thread of C++, and so its current device, after each callback.
            if not caller.is_kept:
                caller.is_kept = True
                ctypes.pythonapi.PyGILState_Ensure()
            threads.catch_up()
            with LOCK:
                if needs_a_context and not caller.contexts:
                    gpu.set_device(0)
                return handler(*arguments) or 0
        except CudaError as error:
            status = error.status
        except NotEmulatedError as error:
            _findings.report(error)
            status = Status.NOT_SUPPORTED
        except Interrupted:  # An error of the library's would bury the handler's own.
            return Status.SUCCESS
        except Exception as error:
            traceback.print_exc()
            fault = InternalError(f"in {name}: {error!r}")
            _findings.report(error if isinstance(error, InternalError) else fault)
            status = Status.UNKNOWN
        finally:
            caller.default_stream = outer
        if is_runtime:
            caller.last_error = status
        return status

    return ctypes.CFUNCTYPE(ctypes.c_uint64, *map(_c_type, types))(call)


def _c_type(annotation: Any) -> Any:
    if isinstance(annotation, type(ctypes.Structure)):
        return annotation
    return getattr(annotation, "__metadata__", [ctypes.c_uint64])[0]
