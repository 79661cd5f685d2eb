"""Building and loading `backend.cpp`, and the devices, streams and events that it asks about."""

import ctypes
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import torch

from rotadj_emulator._cache import digest, stamps, stored
from rotadj_emulator._cpp import building, toolchain
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.streams import Event, Stream
from rotadj_emulator._driver import exports
from rotadj_emulator._driver.exports import Device, Int, Ints, Words, export, getter, serve
from rotadj_emulator._errors import CudaError, Status

POOL = 32
"""How many streams of each priority torch has on a device. It hands them out in turn."""
MOST_URGENT = -3
"""The greatest priority that torch gives a stream."""
INCLUDE, LIBRARIES = (Path(torch.__file__).with_name(name) for name in ("include", "lib"))
LINKED = f"-L{LIBRARIES}", "-lc10", "-ltorch_cpu", "-ltorch_python"
VERSION = torch.__version__, torch.version.git_version

_SOURCE = Path(__file__).with_suffix(".cpp")
_ADDRESS, _INT, _TENSOR = ctypes.c_uint64, ctypes.c_int, ctypes.py_object
_SIGNATURES = {
    "take_over": (None, _INT),
    "add_default_generator": (None, _ADDRESS),
    "next_freed": (_ADDRESS,),
    "on_host": (_TENSOR, _ADDRESS, _ADDRESS),
    "on_device": (_TENSOR, _ADDRESS, _ADDRESS, _ADDRESS, _INT),
    "on_meta": (_TENSOR, _ADDRESS),
    "swap_memory": (None, _ADDRESS, _ADDRESS),
    "mark_as_number": (None, _ADDRESS),
}
"""The type of each C function's result, and then those of its arguments."""

native: ctypes.PyDLL
"""The loaded `backend.cpp`, once `load` has run."""


def load() -> None:
    """Give torch's C++ the virtual GPU as its CUDA backend."""
    global native
    compiler = toolchain.host_compiler()
    command = [compiler, "-std=c++20", "-shared", "-fPIC", "-w", f"-I{INCLUDE}", str(_SOURCE)]
    key = (stamps([Path(compiler).resolve()]), *VERSION), digest(_SOURCE)
    library = stored(key, ".so", partial(toolchain.make, [*command, *LINKED]))
    building.bind(library)
    native = ctypes.PyDLL(str(library))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(native, f"rotadj_{name}")
        function.restype, function.argtypes = result, arguments
    native.rotadj_take_over(len(gpu.names))


def new_default_generator(device: int) -> torch.Generator:
    """Make the next device's default generator, which C++ then shares."""
    generator = torch.Generator(f"cuda:{device}")
    generator.seed()
    native.rotadj_add_default_generator(generator._cdata)
    return generator


def or_current(device: int | None) -> int:
    """A device that torch names, where None or -1 stands for the current one."""
    return gpu.current_device if device is None or device < 0 else gpu.checked(device)


def stream_on(device: int) -> Stream:
    """This thread's current stream on a device."""
    return gpu.caller.current_streams.get(device) or gpu.streams.null[device]


def stream_of(device: int, handle: int) -> Stream:
    """The stream that torch knows by a device and an id."""
    return gpu.stream(handle) if handle > 1 else gpu.streams.null[gpu.checked(device)]


def exchange_device(device: int, makes_context: bool = True) -> int:
    """Make a device current, unless it is negative, and return the one that was."""
    before = gpu.current_device
    if device >= 0 and (makes_context or device in gpu.contexts or device):
        gpu.set_device(device)
    elif device == 0:  # With no context, the first device is the current one.
        gpu.caller.contexts[-1:] = []
    return before


@export("rotadjSetStream")
def set_stream(device: Int, handle: int) -> None:
    gpu.caller.current_streams[device] = stream_of(device, handle)


@cache
def _pool(device: int, priority: int) -> Iterator[Stream]:
    return cycle(gpu.new_stream(device, False, priority) for _ in range(POOL))


@export("rotadjPoolStream")
def _pool_stream(device: Device, priority: Int, handle: Words) -> None:
    handle[0] = next(_pool(device, min(max(priority, MOST_URGENT), 0))).handle


@export("rotadjCaptureOf")
def _capture_of(device: Int, handle: int, capture: Words) -> None:
    capture[0] = id(graph) if (graph := stream_of(device, handle).capture) else 0


@export("rotadjRecordEvent")
def _record_event(event: Words, device: Int, handle: int, is_timed: Int) -> None:
    event[0] = event[0] or gpu.handle_for(Event(bool(is_timed)))
    gpu.streams.record(gpu.resource(event[0], Event), stream_of(device, handle))


getter("rotadjExchangeDevice", [Int, Int, Ints], exchange_device)
getter("rotadjHasContext", [Int, Ints], lambda device: device in gpu.contexts)
getter("rotadjGetStream", [Device, Words], lambda device: stream_on(device).handle)
getter("rotadjStreamBusy", [Int, int, Ints], lambda *ids: not gpu.streams.is_done(stream_of(*ids)))
getter("rotadjEventBusy", [Event, Ints], lambda event: not gpu.streams.is_done(event))
serve("rotadjAwaitStream", [Int, int], lambda *ids: gpu.streams.synchronize(stream_of(*ids)))
serve("rotadjWaitForEvent", [Event, Int, int], lambda e, *ids: gpu.streams.wait(stream_of(*ids), e))
serve("rotadjAwaitDevice", [Int], gpu.synchronize)
getter("rotadjDescribe", [Int, Words], lambda code: exports.c_string(str(CudaError(Status(code)))))
