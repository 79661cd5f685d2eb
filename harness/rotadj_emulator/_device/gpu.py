"""The virtual GPU as one object: its devices, its memory, its streams, and what it has found."""

import errno
import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

import numpy as np

from rotadj_emulator import _cards, _findings
from rotadj_emulator._device.engine import Engine
from rotadj_emulator._device.extents import View
from rotadj_emulator._device.kernels import Configuration, Conventions, Kernel
from rotadj_emulator._device.launches import Launch, Options
from rotadj_emulator._device.locking import interruptible
from rotadj_emulator._device.memory import Memory
from rotadj_emulator._device.operations import Touch
from rotadj_emulator._device.streams import GLOBAL, Stream, Streams
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status

Item = TypeVar("Item")

NULL_STREAMS, PER_THREAD = (0, 1), 2
"""The handles of the null stream, and of each host thread's own."""


class _Caller(threading.local):
    """What CUDA keeps for each thread of the host."""

    def __init__(self) -> None:
        self.contexts: list[int] = []
        """A stack of devices, each standing for its primary context."""
        self.views: list[View] = []
        self.own_streams, self.current_streams = dict[int, Stream](), dict[int, Stream]()
        """By device, the thread's own stream, and the one that an adapter has made current."""
        self.default_stream = 0
        """The handle that stream 0 stands for in the running call."""
        self.capture_mode, self.last_error = GLOBAL, 0
        self.configurations: list[tuple[bytes, bytes, int, int]] = []
        """What `<<<>>>` has pushed: the grid, the block, the shared bytes and the stream."""
        self.is_kept = False
        """Whether Python keeps the thread's state between callbacks."""


class VirtualGpu:
    """All the devices of one process, as the driver and the adapters see them."""

    def __init__(self) -> None:
        self.memory, self.caller = Memory(lambda: self.options.sample), _Caller()
        self.streams = Streams(self.memory, lambda: self.sanitizes)
        self.engine = Engine(self.memory, _findings.report)
        self.names = [f"Virtual GPU {number}" for number in _visible_devices()]
        self.options = Options()
        self.tunes_one = False
        """Whether an autotuner tries only the configuration that the seed picks."""
        self.card = _cards.CARDS[_cards.CARD_NAMES[0]]
        self.contexts: set[int] = set()
        """The devices on which a context has been made."""
        self.conventions: list[Callable[[Kernel], Conventions | None]] = []
        """Each adapter's conventions for a kernel that the driver loads, if it is its library's."""
        self._handles, self._grid_ids = count(0x10000, 16), count(1)
        self._resources: dict[int, object] = {}

    def handle_for(self, resource: object) -> int:
        """A new handle by which C code can name an object."""
        handle = next(self._handles)
        self._resources[handle] = resource
        return handle

    def resource(self, handle: int, kind: type[Item], remove: bool = False) -> Item:
        """The object behind a handle, which must be of the given kind."""
        if not isinstance(resource := self._resources.get(handle), kind):
            raise CudaError(Status.INVALID_HANDLE)
        if remove:
            del self._resources[handle]
        return resource

    @property
    def sanitizes(self) -> bool:
        return _findings.setting("sanitize", self.options.sanitizes)

    def by_lot(self, configurations: Iterable[Item]) -> list[Item]:
        """An autotuner's configurations in the seed's order, which is the same in each run."""
        seed = self.options.seed
        return sorted(configurations, key=lambda each: random.Random(f"{seed} {each}").random())

    def checked(self, device: int) -> int:
        """Return a device's number, or raise CUDA's error if there is no such device."""
        if not 0 <= device < len(self.names):
            raise CudaError(Status.INVALID_DEVICE)
        return device

    @property
    def current_device(self) -> int:
        return self.caller.contexts[-1] if self.caller.contexts else 0

    def set_device(self, device: int) -> None:
        """Make a device's context current, and create it if need be, as the runtime does."""
        self.contexts.add(self.checked(device))
        self.caller.contexts[-1:] = [device]

    def bound_device(self) -> int:
        """The current context's device. The driver, unlike the runtime, assumes none."""
        if not self.caller.contexts:
            raise CudaError(Status.INVALID_CONTEXT)
        return self.caller.contexts[-1]

    def stream(self, handle: int) -> Stream:
        handle = handle or self.caller.default_stream
        if handle in NULL_STREAMS:
            return self.streams.null[self.bound_device()]
        if handle == PER_THREAD:
            own, device = self.caller.own_streams, self.bound_device()
            return own.get(device) or own.setdefault(device, self.new_stream(device, blocks=True))
        return self.resource(handle, Stream)

    def synchronize(self, device: int) -> None:
        """Make the host wait for all of a device's streams."""
        self.streams.synchronize(*self.streams.of_device(self.checked(device)))

    def new_stream(self, device: int, blocks: bool, priority: int = 0) -> Stream:
        stream = Stream(device, blocks=blocks, priority=priority)
        stream.handle = self.handle_for(stream)
        self.streams.created.append(stream)
        return stream

    @contextmanager
    def passing(self, views: Iterable[View]) -> Iterator[None]:
        """Hold this thread's launches to the extents of these arrays, which may be views."""
        before, self.caller.views = self.caller.views, list(views)
        try:
            yield
        finally:
            self.caller.views = before

    def launch(
        self, kernel: Kernel, configuration: Configuration, parameters: np.ndarray, stream: Stream
    ) -> None:
        """Check a launch as a card would, and submit it to a stream."""
        if kernel.library.device not in (None, stream.device):
            raise CudaError(Status.INVALID_HANDLE)
        if kernel.required_cluster and configuration.cluster_size == 1:
            configuration = configuration._replace(cluster=kernel.required_cluster)
        if (options := self.options).sample:
            options = options._replace(sanitizes=False, recorded=None)
        elif self.sanitizes != options.sanitizes:
            options = options._replace(sanitizes=self.sanitizes)
        with interruptible():
            kernel.prepare(bool(options.tallied), bool(options.recorded))
            kernel.check(configuration, self.card)
        views = self.caller.views
        launch = Launch(kernel, configuration, parameters, stream.device, views, options, self.card)
        if stream.capture:
            words = parameters[: parameters.size // 8 * 8].view(np.uint64).tolist()
            launch = launch._replace(captured=list(filter(None, map(self.memory.arrays.at, words))))
            stream.capture.hold(map(self.memory.allocations.at, words))
        self.streams.submit(stream, kernel.name, lambda: self._run(launch))

    def _run(self, launch: Launch) -> list[Touch]:
        for seen in _findings.watchers:
            seen.launches += 1
        try:
            with interruptible():
                return self.engine.run(launch._replace(grid_id=next(self._grid_ids)))
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
        raise NotEmulatedError(f"`{launch.kernel.name}` within this process's address space")


def _visible_devices() -> list[str]:
    """The devices that CUDA_VISIBLE_DEVICES names, or all if it may be meant for real ones."""
    every = list(map(str, range(_cards.DEVICES)))
    chosen = list(dict.fromkeys(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    return chosen if set(chosen) <= set(every) else every


gpu = VirtualGpu()
"""The one virtual GPU of this process. Nothing uses it before `install`."""
