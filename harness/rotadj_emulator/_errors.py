"""The ways in which the virtual GPU refuses, or fails."""

from collections.abc import Callable
from enum import IntEnum
from typing import NoReturn

CANNOT_EMULATE = "cannot emulate"


class NotEmulatedError(RuntimeError):
    """The virtual GPU cannot do something that a real one could. The argument names the thing."""

    def __str__(self) -> str:
        return f"{CANNOT_EMULATE} {self.args[0]}"


class InternalError(RuntimeError):
    """A bug in the virtual GPU itself, which says nothing of the program."""

    def __str__(self) -> str:
        return f"a fault in rotadj's virtual GPU, {self.args[0]}"


class CompileError(RuntimeError):
    """A compiler has rejected the user's source. The message holds all that it said."""


def refusal_behind(error: BaseException | None) -> NotEmulatedError | None:
    """The refusal that led to an error, if one did. A library may have wrapped it in its own."""
    if error is None or isinstance(error, NotEmulatedError):
        return error
    context = None if error.__suppress_context__ else error.__context__
    return None if isinstance(error, InternalError) else refusal_behind(error.__cause__ or context)


def refusing(what: str) -> Callable[..., NoReturn]:
    """A function to put in the place of one that cannot be emulated."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotEmulatedError(what)

    return refuse


class Status(IntEnum):
    """CUDA's error codes. The driver and the runtime number these alike.

    A code has NVIDIA's wording and the runtime's name, where those do not follow from its own.
    """

    words: str
    runtime_name: str

    def __new__(cls, code: int, words: str = "", runtime_name: str = "") -> "Status":
        status = int.__new__(cls, code)
        status._value_, status.words, status.runtime_name = code, words, runtime_name
        return status

    SUCCESS = 0, "no error", "cudaSuccess"
    INVALID_VALUE = 1, "invalid argument"
    OUT_OF_MEMORY = 2, "out of memory", "cudaErrorMemoryAllocation"
    INVALID_CONFIGURATION = 9, "invalid configuration argument"
    INVALID_PITCH_VALUE = 12, "invalid pitch argument"
    INVALID_SYMBOL = 13, "invalid device symbol"
    INVALID_MEMCPY_DIRECTION = 21, "invalid copy direction for memcpy"
    INVALID_DEVICE_FUNCTION = 98
    INVALID_DEVICE = 101, "invalid device ordinal"
    INVALID_CONTEXT = 201, "invalid context", "cudaErrorDeviceUninitialized"
    PEER_ACCESS_UNSUPPORTED = 217
    INVALID_PTX = 218
    FILE_NOT_FOUND = 301
    INVALID_HANDLE = 400, "invalid resource handle", "cudaErrorInvalidResourceHandle"
    ILLEGAL_STATE = 401
    NOT_FOUND = 500, "not found", "cudaErrorSymbolNotFound"
    NOT_READY = 600, "device not ready"
    ILLEGAL_ADDRESS = 700, "an illegal memory access was encountered"
    LAUNCH_OUT_OF_RESOURCES = 701
    ASSERT = 710, "device-side assert triggered"
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    ILLEGAL_INSTRUCTION = 715
    LAUNCH_FAILED = 719, "unspecified launch failure", "cudaErrorLaunchFailure"
    COOPERATIVE_LAUNCH_TOO_LARGE = 720, "too many blocks in cooperative launch"
    NOT_SUPPORTED = 801, "operation not supported"
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_UNMATCHED = 903
    STREAM_CAPTURE_UNJOINED = 904
    STREAM_CAPTURE_ISOLATION = 905
    STREAM_CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    INVALID_CLUSTER_SIZE = 912
    UNKNOWN = 999, "unknown error"


class CudaError(RuntimeError):
    """A call that a real GPU would refuse too. A library gets the status, and raises its own."""

    def __init__(self, status: IntEnum) -> None:
        super().__init__(f"CUDA error: {status.name.lower().replace('_', ' ')}")
        self.status = status


class KernelFault(CudaError):
    """A kernel has trapped. On a real card every later call of the process fails too."""
