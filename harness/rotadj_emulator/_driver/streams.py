"""Streams, events and graphs."""

import ctypes
from collections.abc import Callable
from typing import Any

from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.streams import GLOBAL, RELAXED, Event, Graph, Stream
from rotadj_emulator._driver.devices import FIRST_CONTEXT
from rotadj_emulator._driver.exports import LOOKUPS, Floats, Int, Ints, Words, export, put
from rotadj_emulator._errors import CudaError, Status

NON_BLOCKING, DISABLE_TIMING = 1, 2


@export("cuStreamCreateWithPriority", "cudaStreamCreateWithPriority")
@export("cuStreamCreate", "cudaStreamCreateWithFlags", priority=0)
@export("cudaStreamCreate", flags=0, priority=0)
def create(handle: Words, flags: Int, priority: Int) -> None:
    handle[0] = gpu.new_stream(gpu.bound_device(), not flags & NON_BLOCKING, priority).handle


@export("cuStreamDestroy", "cudaStreamDestroy")
def destroy(handle: int) -> None:
    gpu.streams.destroy(gpu.resource(handle, Stream, remove=True))


def _property(pointer_type: Any, value: Callable[[Stream], int], *names: str) -> None:
    @export(*names)
    def get(stream: Stream, result: pointer_type) -> None:
        result[0] = value(stream)


def _capture_status(stream: Stream) -> int:
    return 1 + stream.capture.is_invalid if stream.capture else 0


_property(Ints, lambda s: NON_BLOCKING * (not s.blocks), "cuStreamGetFlags", "cudaStreamGetFlags")
_property(Ints, lambda s: s.priority, "cuStreamGetPriority", "cudaStreamGetPriority")
_property(Ints, lambda s: s.device, "cuStreamGetDevice", "cudaStreamGetDevice")
_property(Words, lambda s: FIRST_CONTEXT + s.device, "cuStreamGetCtx")
_property(Words, id, "cudaStreamGetId")
_property(Ints, _capture_status, "cuStreamIsCapturing", "cudaStreamIsCapturing")


@export("cuCtxGetStreamPriorityRange", "cudaDeviceGetStreamPriorityRange")
def priority_range(least: Ints, greatest: Ints) -> None:
    put((least, 0), (greatest, -5))


@export("cuStreamSynchronize", "cudaStreamSynchronize")
def synchronize(stream: Stream) -> None:
    gpu.streams.synchronize(stream)


@export("cuStreamQuery", "cudaStreamQuery", find=gpu.stream)
@export("cuEventQuery", "cudaEventQuery", find=LOOKUPS[Event])
def query(handle: int, find: Callable[[int], Stream | Event]) -> int:
    return Status.SUCCESS if gpu.streams.is_done(find(handle)) else Status.NOT_READY


@export("cuLaunchHostFunc", "cudaLaunchHostFunc")
def host_function(stream: Stream, function: int, data: int) -> None:
    call = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(function)
    gpu.streams.call_back(stream, lambda: call(data))


@export("cuStreamAddCallback", "cudaStreamAddCallback")
def callback(handle: int, function: int, data: int) -> None:
    call = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_int, ctypes.c_uint64)(function)
    gpu.streams.call_back(gpu.stream(handle), lambda: call(handle, 0, data))


@export("cuEventCreate", "cudaEventCreateWithFlags")
@export("cudaEventCreate", flags=0)
def create_event(handle: Words, flags: Int) -> None:
    handle[0] = gpu.handle_for(Event(not flags & DISABLE_TIMING, gpu.current_device))


export("cuEventRecord", "cudaEventRecord")(gpu.streams.record)
export("cuEventRecordWithFlags", "cudaEventRecordWithFlags")(gpu.streams.record)
export("cuStreamWaitEvent", "cudaStreamWaitEvent")(gpu.streams.wait)
export("cuEventSynchronize", "cudaEventSynchronize")(gpu.streams.wait_for)
export("cuGraphLaunch", "cudaGraphLaunch")(gpu.streams.replay)


@export("cuEventElapsedTime", "cudaEventElapsedTime")
def elapsed(milliseconds: Floats, first: Event, second: Event) -> None:
    milliseconds[0] = first.milliseconds_until(second)


def _capture_mode(mode: int) -> int:
    if not GLOBAL <= mode <= RELAXED:
        raise CudaError(Status.INVALID_VALUE)
    return mode


@export("cuStreamBeginCapture", "cudaStreamBeginCapture")
def begin_capture(stream: Stream, mode: Int) -> None:
    gpu.streams.begin_capture(stream, _capture_mode(mode))


@export("cuThreadExchangeStreamCaptureMode", "cudaThreadExchangeStreamCaptureMode")
def exchange_capture_mode(mode: Ints) -> None:
    gpu.caller.capture_mode, mode[0] = _capture_mode(mode[0]), gpu.caller.capture_mode


@export("cuStreamEndCapture", "cudaStreamEndCapture")
def end_capture(stream: Stream, graph: Words) -> None:
    graph[0] = gpu.handle_for(gpu.streams.end_capture(stream))


@export("cudaGraphInstantiate", "cudaGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags")
def instantiate(executable: Words, graph: Graph) -> None:
    executable[0] = gpu.handle_for(graph)


@export("cuEventDestroy", "cudaEventDestroy", kind=Event)
@export("cuGraphDestroy", "cudaGraphDestroy", kind=Graph)
@export("cuGraphExecDestroy", "cudaGraphExecDestroy", kind=Graph)
def forget(handle: int, kind: type) -> None:
    gpu.resource(handle, kind, remove=True)
