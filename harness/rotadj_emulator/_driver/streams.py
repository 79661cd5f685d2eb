"""Streams, events and graphs."""

import ctypes

from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.streams import Event, Graph, Stream, checked_mode
from rotadj_emulator._driver.devices import FIRST_CONTEXT
from rotadj_emulator._driver.exports import Floats, Int, Ints, Words, export, getter, put, serve
from rotadj_emulator._errors import Status

NON_BLOCKING, DISABLE_TIMING = 1, 2


@export("cuStreamCreateWithPriority cudaStreamCreateWithPriority")
@export("cuStreamCreate cudaStreamCreateWithFlags", priority=0)
@export("cudaStreamCreate", flags=0, priority=0)
def create(handle: Words, flags: Int, priority: Int) -> None:
    handle[0] = gpu.new_stream(gpu.bound_device(), not flags & NON_BLOCKING, priority).handle


@export("cuStreamDestroy cudaStreamDestroy")
def destroy(handle: int) -> None:
    gpu.streams.destroy(gpu.resource(handle, Stream, remove=True))


def _capture_status(stream: Stream) -> int:
    return 1 + stream.capture.is_invalid if stream.capture else 0


def _query(subject: Stream | Event) -> int:
    return Status.SUCCESS if gpu.streams.is_done(subject) else Status.NOT_READY


# The only flag of a stream is `NON_BLOCKING`, which is 1.
getter("cuStreamGetFlags cudaStreamGetFlags", [Stream, Ints], lambda s: not s.blocks)
getter("cuStreamGetPriority cudaStreamGetPriority", [Stream, Ints], lambda s: s.priority)
getter("cuStreamGetDevice cudaStreamGetDevice", [Stream, Ints], lambda s: s.device)
getter("cuStreamGetCtx", [Stream, Words], lambda s: FIRST_CONTEXT + s.device)
getter("cudaStreamGetId", [Stream, Words], id)
getter("cuStreamIsCapturing cudaStreamIsCapturing", [Stream, Ints], _capture_status)
serve("cuStreamQuery cudaStreamQuery", [Stream], _query)
serve("cuStreamSynchronize cudaStreamSynchronize", [Stream], gpu.streams.synchronize)
serve("cuStreamWaitEvent cudaStreamWaitEvent", [Stream, Event], gpu.streams.wait)
serve("cuEventRecord cudaEventRecord", [Event, Stream], gpu.streams.record)
serve("cuEventRecordWithFlags cudaEventRecordWithFlags", [Event, Stream], gpu.streams.record)
serve("cuEventQuery cudaEventQuery", [Event], _query)
serve("cuEventSynchronize cudaEventSynchronize", [Event], gpu.streams.synchronize)
serve("cuStreamBeginCapture cudaStreamBeginCapture", [Stream, Int], gpu.streams.begin_capture)
getter("cuStreamEndCapture cudaStreamEndCapture", [Stream, Words], gpu.streams.end_capture)
getter("cuGraphInstantiateWithFlags", [Words, Graph], gpu.handle_for)
getter("cudaGraphInstantiate cudaGraphInstantiateWithFlags", [Words, Graph], gpu.handle_for)
serve("cuGraphLaunch cudaGraphLaunch", [Graph, Stream], gpu.streams.replay)


@export("cuCtxGetStreamPriorityRange cudaDeviceGetStreamPriorityRange")
def priority_range(least: Ints, greatest: Ints) -> None:
    put((least, 0), (greatest, -5))


@export("cuLaunchHostFunc cudaLaunchHostFunc")
def host_function(stream: Stream, function: int, data: int) -> None:
    call = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(function)
    gpu.streams.call_back(stream, lambda: call(data))


@export("cuStreamAddCallback cudaStreamAddCallback")
def callback(handle: int, function: int, data: int) -> None:
    call = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_int, ctypes.c_uint64)(function)
    gpu.streams.call_back(gpu.stream(handle), lambda: call(handle, 0, data))


@export("cuEventCreate cudaEventCreateWithFlags")
@export("cudaEventCreate", flags=0)
def create_event(handle: Words, flags: Int) -> None:
    handle[0] = gpu.handle_for(Event(not flags & DISABLE_TIMING, gpu.current_device))


@export("cuEventElapsedTime cudaEventElapsedTime")
def elapsed(milliseconds: Floats, first: Event, second: Event) -> None:
    milliseconds[0] = first.milliseconds_until(second)


@export("cuThreadExchangeStreamCaptureMode cudaThreadExchangeStreamCaptureMode")
def exchange_capture_mode(mode: Ints) -> None:
    gpu.caller.capture_mode, mode[0] = checked_mode(mode[0]), gpu.caller.capture_mode


@export("cuEventDestroy cudaEventDestroy", kind=Event)
@export("cuGraphDestroy cudaGraphDestroy cuGraphExecDestroy cudaGraphExecDestroy", kind=Graph)
def forget(handle: int, kind: type) -> None:
    gpu.resource(handle, kind, remove=True)
