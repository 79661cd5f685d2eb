"""Stages for the dtypes, strides, libraries and devices that a backend does not take.

A conversion acts on each element alone, so each of these is its own transpose.
"""

import math

import numpy as np

from rotadj._arrays.rounding import converted, store
from rotadj._arrays.specs import Spec
from rotadj._backends.built_in import BuiltIn
from rotadj._model.job import Job
from rotadj._model.types import INTEGERS, Array, size_of
from rotadj._plan.call import Call
from rotadj._plan.stages.stage import Planner, Stage

HOST_CHUNK_BYTES, DEVICE_CHUNK_BYTES = 2**20, 2**26


class Relabelling(Stage):
    """Converts integers first, and exactly, if they are only moved into another integer dtype."""

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        self._kind, self._dtype = source.kind, call.dtype
        self.inner = plan(call, source.dense(source.shape, call.dtype), target)

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        return call.exact_dtype in INTEGERS and source.dtype != call.exact_dtype

    def forward(self, job: Job) -> None:
        source = self._kind.dense(converted(job.source, self._dtype), self._dtype)
        self.inner(job._replace(source=source))


class Bytewise(Stage):
    """Moves integers exactly through a backend that has only floats, one byte plane at a time."""

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        self._call, self._kind, self._floats = call, source.kind, call.working_dtype
        strides = source.dense(source.shape, call.dtype).strides
        plane = Spec(source.kind, "uint8", source.shape, strides)
        floats = target.dense(target.shape, self._floats)
        self.inner = plan(
            call._replace(dtype=self._floats, exact_dtype=self._floats), plane, floats
        )

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        return call.exact_dtype in INTEGERS and call.working_dtype != call.dtype

    def forward(self, job: Job) -> None:
        kind, dtype, device = self._kind, self._call.dtype, self._call.origin
        whole = kind.empty(job.target.shape, dtype, device)
        sources, targets = map(self._bytes, (kind.dense(job.source, dtype), whole))
        for byte, fill in enumerate(np.array(job.fill, dtype).tobytes()):
            plane = kind.empty(job.target.shape, self._floats, device)
            self.inner(Job(sources[..., byte], plane, job.poses, float(fill)))
            targets[..., byte] = kind.xp.round(plane)
        job.target[...] = whole

    def _bytes(self, array: Array) -> Array:
        return array.reshape(-1).view(self._kind.xp.uint8).reshape(*array.shape, -1)


class WideSum(Stage):
    """Sums in the working dtype, so that half precision is rounded once and not after each term."""

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        self._kind, dtype = target.kind, call.working_dtype
        self._allocate = target.kind.allocator(target.shape, dtype, call.origin)
        self.inner = plan(call._replace(adds=False), source, target.dense(target.shape, dtype))

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        sums = math.prod(target.shape[:-2]) < math.prod(call.layout.batch)
        return sums and target.dtype != call.working_dtype

    def forward(self, job: Job) -> None:
        total = self._allocate()
        self.inner(job._replace(target=total, add=False))
        self._kind.store(job.target, total, job.add)


class Copying(Stage):
    """Copies the arrays that the backend cannot use in place, a few images at a time.

    So a broadcast is never expanded whole, and neither are the terms of a sum.
    """

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        self._caller, self._worker, self._dtype = source.kind, call.kind, call.working_dtype
        self._origin, self._device = call.origin, call.device
        self._reads, self._writes = _reads(call, source), _writes(call, source, target)
        budget = HOST_CHUNK_BYTES if call.device == "cpu" else DEVICE_CHUNK_BYTES
        pixels = max(math.prod(each.shape[1:]) for each in (source, target))
        self._count = max(1, budget // (pixels * size_of(self._dtype)))
        self.inner = plan(call, source, target)

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        return not (_reads(call, source) and _writes(call, source, target))

    def forward(self, job: Job) -> None:
        for part in job.parts(self._count):
            source = part.source if self._reads else self._caller.dense(part.source, self._dtype)
            if self._writes:
                self.inner(part._replace(source=source))
                continue
            shape = len(source), *part.target.shape[1:]
            result = self._worker.empty(shape, self._dtype, self._device)
            self.inner(Job(source, result, part.poses, part.fill))
            result = result.sum(0)[None] if part.sums else result
            store(part.target, self._caller.adopt(result, self._origin), part.add)


def _is_direct(call: Call, array: Spec, has_its_strides: bool) -> bool:
    """Whether the backend can work on this array's own memory."""
    if call.device != call.origin or not array.is_plain:
        return False
    if array.dtype == call.working_dtype and has_its_strides:
        return True
    return isinstance(call.backend, BuiltIn) and call.backend.takes(call.variant, array)


def _reads(call: Call, source: Spec) -> bool:
    """Whether the backend can read the source in place."""
    accepts, image = call.backend.accepts, source.viewed(source.shape[1:], source.strides[1:])
    repeats = "broadcasts" in accepts and source.strides[0] == 0 and image.is_dense
    return _is_direct(call, source, source.is_dense or "strides" in accepts or repeats)


def _writes(call: Call, source: Spec, target: Spec) -> bool:
    """Whether the backend can write the target in place."""
    adds = call.adds or target.shape[0] < source.shape[0]
    takes_it = "sums" in call.backend.accepts or call.projects or not adds
    return _is_direct(call, target, target.is_dense) and takes_it


class Adopting(Stage):
    """Hands the arrays over as the backend's kind: views on its device, and copies from another."""

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        super().__init__(call, source, target, plan)
        self._worker, self._device = call.kind, call.device

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        return source.kind is not call.kind or call.origin != call.device

    def forward(self, job: Job) -> None:
        source, target = (
            self._worker.adopt(array, self._device) for array in (job.source, job.target)
        )
        self.inner(job._replace(source=source, target=target))
