"""The part of `torch._C` that `torch.cuda` is written on, which only the CUDA build has."""

import importlib
import sys
import threading
import uuid
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch

from rotadj_emulator import _cards
from rotadj_emulator._adapters.for_torch import allocator, backend
from rotadj_emulator._adapters.for_torch.allocator import Pool, Statistic
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.locking import locked
from rotadj_emulator._device.streams import GLOBAL, RELAXED, THREAD_LOCAL, Event, Graph
from rotadj_emulator._errors import refusing

_CUDA = int(torch._C._autograd.DeviceType.CUDA)
_PROPERTIES = {
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "multi_processor_count": "MULTIPROCESSOR_COUNT",
    "max_threads_per_multi_processor": "MAX_THREADS_PER_MULTIPROCESSOR",
    "max_threads_per_block": "MAX_THREADS_PER_BLOCK",
    "regs_per_multiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "shared_memory_per_block": "MAX_SHARED_MEMORY_PER_BLOCK",
    "shared_memory_per_block_optin": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "shared_memory_per_multiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "warp_size": "WARP_SIZE",
    "L2_cache_size": "L2_CACHE_SIZE",
    "clock_rate": "CLOCK_RATE",
    "memory_clock_rate": "MEMORY_CLOCK_RATE",
    "memory_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
}
_WITH_NOTHING_TO_DO = """_cuda_init _host_emptyCache _accelerator_emptyHostCache
    _cuda_clearCublasWorkspaces _cuda_ipc_collect"""
"""No pinned memory or workspace is kept back, and nothing is shared with another process."""
_CAPTURE_MODES = {"global": GLOBAL, "thread_local": THREAD_LOCAL, "relaxed": RELAXED}
_pool_ids = ((0, number) for number in count(1))
_pools = WeakValueDictionary[tuple[int, int], Pool]()


class _Stream(torch.Stream):
    """The stand-in for `_CudaStreamBase`. The methods that it inherits go to the device guard."""

    def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **ids: int) -> "_Stream":
        if stream_ptr is not None:
            ids = _ids(stream_ptr, gpu.current_device)
        elif not ids:
            made = torch.Stream("cuda", priority=priority)
            ids = _ids(made.stream_id, made.device_index)
        return super().__new__(cls, **ids)

    @property
    def priority(self) -> int:
        return backend.stream_of(self.device_index, self.stream_id).priority

    cuda_stream = torch.Stream.stream_id
    priority_range = staticmethod(lambda: (0, backend.MOST_URGENT))


def _ids(handle: int, device: int) -> dict[str, int]:
    return {"stream_id": handle, "device_index": device, "device_type": _CUDA}


class _Event(torch.Event):
    """The stand-in for `_CudaEventBase`."""

    def __new__(cls, enable_timing: bool = False, **_: bool) -> "_Event":
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    @locked
    def elapsed_time(self, other: "_Event") -> float:
        """The time between two events. The inherited method takes no subclass."""
        if not (self.event_id and other.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        first, second = (gpu.resource(each.event_id, Event) for each in (self, other))
        return first.milliseconds_until(second)

    cuda_event = torch.Event.event_id
    ipc_handle = from_ipc_handle = refusing("sharing an event with another process")


class CUDAGraph:
    """The stand-in for `torch._C._CUDAGraph`."""

    _graph: Graph | None = None
    _is_complete = _has_graph_exec = False

    def __new__(cls, *_: object, **__: object) -> "CUDAGraph":
        return super().__new__(cls)

    def __init__(self, *_: object, **__: object) -> None:
        """Accept the options, which are all about the graph's own handle."""

    @locked
    def capture_begin(
        self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global"
    ) -> None:
        self._stream = backend.stream_on(gpu.current_device)
        if self._is_complete:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if not self._stream.handle:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if capture_error_mode not in _CAPTURE_MODES:
            raise RuntimeError(f"Unknown capture error mode `{capture_error_mode}`.")
        gpu.streams.begin_capture(self._stream, _CAPTURE_MODES[capture_error_mode])
        self._graph, name = self._stream.capture, pool or next(_pool_ids)
        assert self._graph
        allocator.pools[self._graph] = _pools.setdefault(name, Pool(name))

    @locked
    def capture_end(self) -> None:
        if not self._graph or backend.stream_on(self._stream.device) is not self._stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        gpu.streams.end_capture(self._stream)
        self._is_complete = True

    capture_end_pre = capture_end

    def capture_end_post(self) -> None:
        self._captured()

    def instantiate(self) -> None:
        self._has_graph_exec = bool(self._captured())

    @locked
    def replay(self) -> None:
        gpu.streams.replay(self._captured(), backend.stream_on(self._stream.device))

    def reset(self) -> None:
        self._graph, self._is_complete, self._has_graph_exec = None, False, False

    def pool(self) -> tuple[int, int]:
        return allocator.pools[self._captured()].id

    def pools(self) -> list[tuple[int, int]]:
        return [CUDAGraph.pool(self)]

    def register_generator_state(self, generator: object) -> None:
        """Accept a generator. Each replay draws from whichever its operators were given."""

    def _captured(self) -> Graph:
        if not (self._graph and self._is_complete):
            raise RuntimeError("Called on a CUDAGraph without a preceding successful capture.")
        return self._graph

    _get_rng_state_buffers = staticmethod(list[object])
    raw_cuda_graph = raw_cuda_graph_exec = refusing("the handle of one of torch's graphs")
    enable_debug_mode = debug_dump = refusing("dumping one of torch's graphs")
    begin_capture_to_if_node = refusing("a conditional node of a graph")


class _Properties(SimpleNamespace):
    """The stand-in for `_CudaDeviceProperties`."""


class _Ranges(threading.local):
    """The stand-in for NVTX. With no profiler attached, that only counts how deep its ranges go."""

    depth = 0

    def rangePushA(self, _: str) -> int:
        self.depth += 1
        return self.depth - 1

    def rangePop(self) -> int:
        self.depth -= 1
        return self.depth

    markA = rangeStartA = rangeEnd = staticmethod(lambda _: 0)
    deviceRangeStart = deviceRangeEnd = refusing("a range of NVTX on a stream")


def _lacking(prefix: str, name: str) -> Callable[..., object]:
    if not name.startswith(prefix):
        raise AttributeError(name)
    return refusing(f"{name}, of torch's own CUDA code")


class _Runtime:
    """The stand-in for `torch.cuda.cudart()`."""

    cudaError = SimpleNamespace(success=0)
    __getattr__ = staticmethod(partial(_lacking, "cuda"))
    cudaProfilerStart = cudaProfilerStop = staticmethod(lambda: 0)

    @staticmethod
    @locked
    def cudaMemGetInfo(device: int) -> tuple[int, int]:
        used = gpu.memory.used[gpu.checked(device)]
        return gpu.memory.capacity() - used, gpu.memory.capacity()


def _properties(device: int) -> _Properties:
    name, attributes = gpu.names[device], gpu.card.attributes
    return _Properties(
        name=name, gcnArchName=name, total_memory=gpu.memory.capacity(), uuid=uuid.UUID(int=device),
        is_integrated=0, is_multi_gpu_board=0, pci_domain_id=0, pci_bus_id=device, pci_device_id=0,
        **{key: attributes[own].value for key, own in _PROPERTIES.items()},
    )  # fmt: skip


def _statistics(device: int) -> dict[str, Any]:
    """`memory_stats`. Nothing is cached or split, so all that is reserved is allocated."""
    none = asdict(Statistic())
    size, count = asdict(allocator.sizes[device]), asdict(allocator.counts[device])
    kinds = dict.fromkeys(("allocation", "segment", "active"), count)
    kinds |= {f"{name}_bytes": size for name in ("allocated", "reserved", "active", "requested")}
    kinds |= {"inactive_split": none, "inactive_split_bytes": none}
    by_pool = {k: {"all": own, "large_pool": own, "small_pool": none} for k, own in kinds.items()}
    others = {"oversize_allocations": none, "oversize_segments": none, "max_split_size": -1}
    return dict(by_pool, **others, num_alloc_retries=0, num_ooms=0, num_sync_all_streams=0)


def _reset_peaks(device: int) -> None:
    for each in (allocator.sizes[device], allocator.counts[device]):
        each.peak = each.current


def _reset_totals(device: int) -> None:
    for each in (allocator.sizes[device], allocator.counts[device]):
        each.allocated = each.freed = 0


def _sleep(cycles: int) -> None:
    stream = backend.stream_on(gpu.current_device)
    gpu.streams.submit(stream, "torch.sleep")
    if not stream.capture:
        stream.stay_busy()


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    backend.set_stream(device_index, stream_id)
    backend.exchange_device(device_index)


def _functions() -> dict[str, Callable[..., object]]:
    def stream(handle: int, device: int) -> tuple[int, ...]:
        return tuple(_ids(handle, backend.or_current(device)).values())

    def raw_stream(device: int) -> int:
        return backend.stream_on(backend.or_current(device)).handle

    functions: dict[str, Callable[..., object]] = {
        "getDeviceCount": lambda: len(gpu.names),
        "getDevice": lambda: gpu.current_device,
        "setDevice": gpu.set_device,
        "exchangeDevice": lambda device: backend.exchange_device(device) if device >= 0 else -1,
        "maybeExchangeDevice": lambda n: backend.exchange_device(n, False) if n >= 0 else -1,
        "hasPrimaryContext": lambda device: device in gpu.contexts,
        "canDeviceAccessPeer": lambda *_: False,
        "isInBadFork": lambda: False,
        "getArchFlags": lambda: f"sm_{gpu.card.architecture}",
        "getCompiledVersion": lambda: _cards.RUNTIME_VERSION,
        "synchronize": lambda: gpu.synchronize(gpu.current_device),
        "sleep": _sleep,
        "getCurrentRawStream": raw_stream,
        "getCurrentStream": lambda device: stream(raw_stream(device), device),
        "getDefaultStream": lambda device: stream(0, device),
        "getStreamFromExternal": stream,
        "setStream": _set_stream,
        "isCurrentStreamCapturing": lambda: bool(backend.stream_on(gpu.current_device).capture),
        "get_sync_debug_mode": lambda: 0,
        "tunableop_is_enabled": lambda: False,
        "isHistoryEnabled": lambda: False,
        "getAllocatorBackend": lambda: "native",
        "emptyCache": allocator.empty_cache,
        "memoryStats": _statistics,
        "resetPeakMemoryStats": _reset_peaks,
        "resetAccumulatedMemoryStats": _reset_totals,
        "getMemoryFraction": allocator.fractions.__getitem__,
        "setMemoryFraction": lambda share, device: allocator.fractions.__setitem__(device, share),
        "cudaCachingAllocator_raw_alloc": lambda n, _: allocator.allocate(n, gpu.current_device),
        "cudaCachingAllocator_is_enabled": lambda: True,
        "cudaCachingAllocator_raw_delete": allocator.release,
    }
    return {
        **{f"_cuda_{name}": function for name, function in functions.items()},
        **dict.fromkeys(_WITH_NOTHING_TO_DO.split(), lambda: None),
        "_accelerator_emptyCache": allocator.empty_cache,
        "_graph_pool_handle": _pool_ids.__next__,
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_getDeviceStats": _statistics,
        "_accelerator_resetPeakStats": _reset_peaks,
        "_accelerator_resetAccumulatedStats": _reset_totals,
        "_accelerator_getMemoryInfo": _Runtime.cudaMemGetInfo,
    }


def provide() -> None:
    """Put the stand-ins into `torch._C`, and wherever `torch.cuda` has taken its own from there."""
    names = vars(torch._C)
    for name in [name for name in names if name.startswith("_cuda_")]:
        if not isinstance(names[name], type):
            del names[name]
    names.update({name: locked(each) for name, each in _functions().items()})
    names.update(_CudaStreamBase=_Stream, _CudaEventBase=_Event, _CUDAGraph=CUDAGraph)
    names.update(_CudaDeviceProperties=_Properties, _has_cuda=True, _has_cudnn=False)
    names.update(__getattr__=partial(_lacking, "_cuda_"))
    major, minor = divmod(_cards.RUNTIME_VERSION // 10, 100)
    torch.version.cuda = torch.version.cuda or f"{major}.{minor}"
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # It would warn of the build.
    torch.cuda.MemPool.__new__ = refusing("torch.cuda.MemPool")
    torch.cuda.nvtx._nvtx = _Ranges()
    vars(torch.cuda).update(
        _cudart=_Runtime(),
        _CudaDeviceProperties=_Properties,
        _get_device_properties=_properties,
        _exchange_device=torch._C._cuda_exchangeDevice,
        _maybe_exchange_device=torch._C._cuda_maybeExchangeDevice,
        _device_count_nvml=lambda: -1,
        _cached_device_count=None,
    )
    torch.cuda.default_generators = tuple(map(backend.new_default_generator, range(len(gpu.names))))
    # torch's own classes are made again, on the new bases.
    for module in (sys.modules["torch.cuda.streams"], sys.modules["torch.cuda.graphs"]):
        shared = {k: v for k, v in vars(module).items() if vars(torch.cuda).get(k) is v}
        own = [k for k, v in shared.items() if "torch.cuda" in getattr(v, "__module__", "")]
        importlib.reload(module)
        vars(torch.cuda).update({name: getattr(module, name) for name in own})
