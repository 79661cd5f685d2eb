"""Handing GPU work from one array library to another: its device, its stream and its memory."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from rotadj._arrays.kinds import CUPY, TORCH, Kind, device_type, kind_of
from rotadj._model.types import Device, SameKind

LARGEST_KEPT_PLAN = 2**20
"""The most scratch bytes that a cached FFT plan may keep, if that memory is the caller's."""


class Queue(NamedTuple):
    """A CUDA stream, as its device and its raw handle."""

    device: Device
    stream: int

    @classmethod
    def current(cls, kind: Kind, device: Device) -> "Queue":
        return cls(device, kind.stream(device).__cuda_stream__()[1])


def following(worker: Kind, caller: Kind, device: Device) -> AbstractContextManager[object]:
    """A context in which the worker's operations go to `device`, in the caller's stream."""
    with ExitStack() as stack:
        stack.enter_context(worker.using(device))
        if (worker, caller) == (CUPY, TORCH):
            stream = CUPY.xp.cuda.Stream.from_external(caller.stream(device))
            stack.enter_context(cupy_stream(stream))
            stack.enter_context(_memory_from_torch(device))
        elif (worker, caller) == (TORCH, CUPY) and device_type(device) == "cuda":
            cuda, pointer = TORCH.xp.cuda, caller.stream(device).ptr
            stream = cuda.ExternalStream(pointer) if pointer else cuda.default_stream()
            stack.enter_context(cuda.stream(stream))
        return stack.pop_all()


@contextmanager
def cupy_stream(stream: SameKind) -> Iterator[None]:
    """Make a CuPy stream the current one for a while.

    Unlike `with stream`, this also goes back to a stream that was chosen with `use()`.
    """
    before = CUPY.xp.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        before.use()


@contextmanager
def borrowing(arrays: Iterable[object], kind: Kind, device: Device) -> Iterator[None]:
    """Let a library's current stream read arrays that are queued on other streams.

    It waits for those first. They wait for it afterwards, since they may reuse the memory.
    """
    places = {(kind_of(array), kind_of(array).device(array)) for array in arrays}
    places = {place for place in places if device_type(place[1]) == "cuda"} - {(kind, device)}
    if device_type(device) != "cuda" or not places or CUPY.why_unavailable():
        yield  # Without CuPy all are tensors, and torch orders its own copies between devices.
        return
    reader = Queue.current(kind, device)
    owners = {Queue.current(*place) for place in places} - {reader}
    for owner in owners:
        _wait(reader, owner)
    try:
        yield
    finally:
        for owner in owners:
            _wait(owner, reader)


def _wait(later: Queue, earlier: Queue) -> None:
    """Make one stream wait for the work that is now queued on another."""
    cuda = CUPY.xp.cuda
    with CUPY.using(earlier.device):
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, earlier.stream)
    with CUPY.using(later.device):
        cuda.runtime.streamWaitEvent(later.stream, event.ptr)


@contextmanager
def _memory_from_torch(device: Device) -> Iterator[None]:
    """Have CuPy allocate from torch's pool for a while.

    Scratch memory that CuPy took from its own pool would stay there, out of torch's reach.
    """
    cuda, plans = CUPY.xp.cuda, CUPY.fft.config.get_plan_cache()
    known, index = {key for key, _ in plans}, cuda.runtime.getDevice()

    def allocate(size: int) -> SameKind:
        block = TORCH.empty((size,), "uint8", device)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.data_ptr(), size, block, index), 0)

    try:
        with cuda.using_allocator(allocate):
            yield
    finally:
        for key, entry in list(plans):
            if key not in known and entry.memsize > LARGEST_KEPT_PLAN:
                del plans[key]
