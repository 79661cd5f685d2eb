"""Devices, contexts, versions and errors."""

import ctypes
import struct
from collections.abc import Callable

from rotadj_emulator import _cards
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._driver import exports
from rotadj_emulator._driver.exports import Device, Int, Ints, Words, export, getter, put, serve
from rotadj_emulator._errors import CudaError, Status

FIRST_CONTEXT = 0x100
"""The handle of device 0's primary context. There are no other kinds of context."""

_PROPERTIES_BYTES, _TOTAL_MEMORY_AT = 1008, 288
_LIMITS = {0: 1024, 1: 2**20, 2: 2**23}  # The stack, the buffer of printf, and the heap.


@export("cudaGetErrorName", style="runtime")
@export("cudaGetErrorString", style="words")
def text_of(code: Int, style: str) -> int:
    status = next((each for each in Status if each == code), Status.UNKNOWN)
    texts = {
        "driver": f"CUDA_ERROR_{status.name}" if status else "CUDA_SUCCESS",
        "runtime": status.runtime_name or f"cudaError{status.name.title().replace('_', '')}",
        "words": status.words or status.name.lower().replace("_", " "),
    }
    return exports.c_string(texts[style])


@export("cudaPeekAtLastError", clears=False)
@export("cudaGetLastError", clears=True)
def last_error(clears: bool) -> int:
    status = gpu.caller.last_error
    gpu.caller.last_error = 0 if clears else status
    return status


# These calls only tune, or manage, what the virtual GPU does not have.
_WITHOUT_EFFECT = """cuInit cuDevicePrimaryCtxRelease cuDevicePrimaryCtxReset cudaSetDeviceFlags
    cuFuncSetCacheConfig cuKernelSetCacheConfig cudaFuncSetCacheConfig cudaDeviceSetCacheConfig
    cudaDeviceSetSharedMemConfig cudaFuncSetSharedMemConfig cudaCtxResetPersistingL2Cache
    cudaStreamAttachMemAsync cudaStreamSetAttribute cudaMemAdvise cudaMemPrefetchAsync
    cudaGraphUpload cuProfilerStart cuProfilerStop cudaProfilerStart cudaProfilerStop"""
serve(_WITHOUT_EFFECT, [], lambda: None)
getter("cuGetErrorName", [Int, Words], lambda code: text_of(code, "driver"))
getter("cuGetErrorString", [Int, Words], lambda code: text_of(code, "words"))
getter("cuDriverGetVersion cudaDriverGetVersion", [Ints], lambda: _cards.DRIVER_VERSION)
getter("cudaRuntimeGetVersion", [Ints], lambda: _cards.RUNTIME_VERSION)
getter("cuDeviceGetCount cudaGetDeviceCount", [Ints], lambda: len(gpu.names))
getter("cuDeviceGet", [Ints, Device], lambda ordinal: ordinal)
getter("cudaGetDevice", [Ints], lambda: gpu.current_device)
serve("cudaSetDevice", [Int], gpu.set_device)
getter("cuDeviceTotalMem", [Words], gpu.memory.capacity)
getter("cudaGetDeviceFlags cudaDeviceGetCacheConfig cudaChooseDevice", [Ints], lambda: 0)
# No device reaches the other's memory, so that work on the wrong one shows.
getter("cuDeviceCanAccessPeer cudaDeviceCanAccessPeer cudaDeviceGetP2PAttribute", [Ints], lambda: 0)
# A limit is remembered, and has no other effect.
serve("cuCtxSetLimit cudaDeviceSetLimit", [Int, int], _LIMITS.__setitem__)
getter("cuCtxGetLimit cudaDeviceGetLimit", [Words, Int], lambda which: _LIMITS.get(which, 0))


# The driver denies memory pools, since only the runtime's are emulated.
@export("cuDeviceGetAttribute", denied="MEMORY_POOLS_SUPPORTED")
@export("cudaDeviceGetAttribute", denied=None)
def attribute(value: Ints, number: Int, device: Device, denied: str | None) -> None:
    every = gpu.card.attributes.items()
    value[0] = next((e.value for name, e in every if e.number == number and name != denied), 0)


@export("cuDeviceGetName", text=gpu.names.__getitem__)
@export("cuDeviceGetPCIBusId cudaDeviceGetPCIBusId", text="0000:{:02X}:00.0".format)
def describe(address: int, size: Int, device: Device, text: Callable[[int], str]) -> None:
    (ctypes.c_char * size).from_address(address).value = text(device).encode()[: size - 1]


@export("cuDeviceGetUuid")
def uuid(identifier: int, device: Device) -> None:
    ctypes.memset(identifier, device + 1, 16)


@export("cudaGetDeviceProperties")
def properties(address: int, device: Device) -> None:
    record = (ctypes.c_char * _PROPERTIES_BYTES).from_address(address)
    record.raw = gpu.names[device].encode().ljust(_PROPERTIES_BYTES, b"\0")
    struct.pack_into("Q", record, _TOTAL_MEMORY_AT, gpu.memory.capacity())
    for _, value, offset, size in gpu.card.attributes.values():
        if offset:
            struct.pack_into("Q" if size == 8 else "i", record, offset, value)


@export("cudaDeviceEnablePeerAccess cuCtxEnablePeerAccess")
def enable_peer_access() -> None:
    raise CudaError(Status.PEER_ACCESS_UNSUPPORTED)


@export("cuDevicePrimaryCtxRetain")
@export("cudaInitDevice", context=None)
def make_context(context: Words, device: Device) -> None:
    gpu.contexts.add(device)
    put((context, FIRST_CONTEXT + device))


@export("cuDevicePrimaryCtxGetState")
def context_state(device: Int, flags: Ints, is_active: Ints) -> None:
    flags[0], is_active[0] = 0, device in gpu.contexts


@export("cuCtxGetCurrent")
def current_context(context: Words) -> None:
    context[0] = FIRST_CONTEXT + gpu.current_device if gpu.caller.contexts else 0


def _device_of(context: int) -> int:
    if context and context - FIRST_CONTEXT not in gpu.contexts:
        raise CudaError(Status.INVALID_CONTEXT)
    return context - FIRST_CONTEXT if context else gpu.bound_device()


@export("cuCtxSetCurrent")
def set_context(context: int) -> None:
    gpu.caller.contexts[-1:] = [_device_of(context)] if context else []


@export("cuCtxPopCurrent")
def pop_context(context: Words) -> None:
    put((context, FIRST_CONTEXT + gpu.bound_device()))
    gpu.caller.contexts.pop()


serve("cuCtxPushCurrent", [int], lambda context: gpu.caller.contexts.append(_device_of(context)))
getter("cuCtxGetDevice", [Ints], gpu.bound_device)
getter("cuCtxGetDevice@13000", [Ints, int], _device_of)
serve("cuCtxSynchronize cudaDeviceSynchronize", [], lambda: gpu.synchronize(gpu.bound_device()))
serve("cuCtxSynchronize@13000", [int], lambda context: gpu.synchronize(_device_of(context)))
