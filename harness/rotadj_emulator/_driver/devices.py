"""Devices, contexts, versions and errors."""

import ctypes
import struct

from rotadj_emulator import _cards
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._driver.exports import Device, Int, Ints, Words, c_string, export, getter, put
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
    return c_string(texts[style])


@export("cuGetErrorName", style="driver")
@export("cuGetErrorString", style="words")
def describe_error(code: Int, text: Words, style: str) -> None:
    text[0] = text_of(code, style)


@export("cudaPeekAtLastError", clears=False)
@export("cudaGetLastError", clears=True)
def last_error(clears: bool) -> int:
    status = gpu.caller.last_error
    gpu.caller.last_error = 0 if clears else status
    return status


@export(
    *("cuInit", "cuDevicePrimaryCtxRelease", "cudaSetDeviceFlags", "cudaFuncSetCacheConfig"),
    *("cudaDeviceSetCacheConfig", "cudaDeviceSetSharedMemConfig", "cudaFuncSetSharedMemConfig"),
    *("cudaStreamAttachMemAsync", "cudaStreamSetAttribute", "cudaCtxResetPersistingL2Cache"),
    *("cuDevicePrimaryCtxReset", "cuFuncSetCacheConfig"),
    *("cuKernelSetCacheConfig", "cudaMemAdvise", "cudaMemPrefetchAsync", "cudaGraphUpload"),
    *("cuProfilerStart", "cuProfilerStop", "cudaProfilerStart", "cudaProfilerStop"),
)
def without_effect() -> None:
    """Accept a call that only tunes, or manages, what the virtual GPU does not have."""


getter(Ints, lambda: _cards.DRIVER_VERSION, "cuDriverGetVersion", "cudaDriverGetVersion")
getter(Ints, lambda: _cards.RUNTIME_VERSION, "cudaRuntimeGetVersion")
getter(Ints, lambda: len(gpu.names), "cuDeviceGetCount", "cudaGetDeviceCount")
getter(Words, _cards.memory_bytes, "cuDeviceTotalMem")
getter(Ints, lambda: gpu.current_device, "cudaGetDevice")
getter(Ints, lambda: 0, "cudaGetDeviceFlags", "cudaDeviceGetCacheConfig", "cudaChooseDevice")
# No device reaches the other's memory, so that work on the wrong one shows.
getter(Ints, lambda: 0, "cudaDeviceCanAccessPeer", "cuDeviceCanAccessPeer")
getter(Ints, lambda: 0, "cudaDeviceGetP2PAttribute")


@export("cuDeviceGet")
def device_at(device: Ints, ordinal: Device) -> None:
    device[0] = ordinal


# The driver denies memory pools, since only the runtime's are emulated.
@export("cuDeviceGetAttribute", denied="MEMORY_POOLS_SUPPORTED")
@export("cudaDeviceGetAttribute", denied=None)
def attribute(value: Ints, number: Int, device: Device, denied: str | None) -> None:
    every = gpu.card.attributes.items()
    value[0] = next((e.value for name, e in every if e.number == number and name != denied), 0)


def put_text(address: int, size: int, text: str) -> None:
    (ctypes.c_char * size).from_address(address).value = text.encode()[: size - 1]


@export("cuDeviceGetName")
def name(text: int, size: Int, device: Device) -> None:
    put_text(text, size, gpu.names[device])


@export("cuDeviceGetPCIBusId", "cudaDeviceGetPCIBusId")
def bus(text: int, size: Int, device: Device) -> None:
    put_text(text, size, f"0000:{device:02X}:00.0")


@export("cuDeviceGetUuid")
def uuid(identifier: int, device: Device) -> None:
    ctypes.memset(identifier, device + 1, 16)


@export("cudaGetDeviceProperties")
def properties(address: int, device: Device) -> None:
    record = (ctypes.c_char * _PROPERTIES_BYTES).from_address(address)
    record.raw = gpu.names[device].encode().ljust(_PROPERTIES_BYTES, b"\0")
    struct.pack_into("Q", record, _TOTAL_MEMORY_AT, _cards.memory_bytes())
    for _, value, offset, size in gpu.card.attributes.values():
        if offset:
            struct.pack_into("Q" if size == 8 else "i", record, offset, value)


@export("cudaDeviceSetLimit", "cuCtxSetLimit")
def set_limit(which: Int, value: int) -> None:
    """Remember a limit, which has no other effect."""
    _LIMITS[which] = value


@export("cudaDeviceGetLimit", "cuCtxGetLimit")
def limit(value: Words, which: Int) -> None:
    value[0] = _LIMITS.get(which, 0)


@export("cudaDeviceEnablePeerAccess", "cuCtxEnablePeerAccess")
def enable_peer_access() -> None:
    raise CudaError(Status.PEER_ACCESS_UNSUPPORTED)


@export("cudaSetDevice")
def set_device(device: Int) -> None:
    gpu.set_device(device)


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


@export("cuCtxPushCurrent")
def push_context(context: int) -> None:
    gpu.caller.contexts.append(_device_of(context))


@export("cuCtxPopCurrent")
def pop_context(context: Words) -> None:
    put((context, FIRST_CONTEXT + gpu.bound_device()))
    gpu.caller.contexts.pop()


@export("cuCtxGetDevice", context=0)
@export("cuCtxGetDevice@13000")
def device_of_context(device: Ints, context: int) -> None:
    device[0] = _device_of(context)


@export("cuCtxSynchronize", "cudaDeviceSynchronize", context=0)
@export("cuCtxSynchronize@13000")
def synchronize(context: int) -> None:
    gpu.synchronize(_device_of(context))
