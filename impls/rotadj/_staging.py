"""From a call on arrays as they come to the `(B, H, W)` batches that a backend takes.

Memory is handed over as it is wherever the backend can take it. The rest goes through copies of
a bounded size, so a broadcast is never expanded whole, and neither are the terms of a sum.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rotadj._arguments import INTEGERS, Call, on_the_host, shape_of, working_dtype
from rotadj._arrays import KINDS, NUMPY, Kind, kind_of
from rotadj._backend import Geometry
from rotadj._fill import forward_with_fill
from rotadj._handover import borrowing, following
from rotadj._layout import Shape, padded

HOST_CHUNK_BYTES, DEVICE_CHUNK_BYTES = 2**20, 2**26


def execute(call: Call, source: Any, target: Any, add: bool = False) -> None:
    """Write the result into `target`, or add it. Both arrays have their image axes last."""
    kind, device = kind_of(source), kind_of(source).device(source)
    if device == "cpu":
        _execute(call, source, target, add)
    else:
        with kind.using(device):
            _execute(call, source, target, add)


def _execute(call: Call, source: Any, target: Any, add: bool) -> None:
    kind = kind_of(source)
    if 0 in target.shape:
        return
    if 0 in call.layout.batch or (call.method == "nearest" and call.direction is not None):
        if not add:
            target[...] = 0
        return
    if kind.overlap(source, target):
        source = kind.copy(source, kind.dtype(source))
    stage = _Stage(call, kind, kind.device(source))
    if call.dtype in INTEGERS and stage.dtype != call.dtype:
        _bytewise(call, source, target)
    elif stage.device == "cpu":
        stage.run(source, target, add)
    else:
        # The stream that the work goes to is the caller's, if the caller has one there.
        leader = kind if stage.origin == stage.device else stage.kind
        with (
            borrowing((call.angle, call.center, call.direction), leader, stage.device),
            following(stage.kind, leader, stage.device),
        ):
            stage.run(source, target, add)


def _bytewise(call: Call, source: Any, target: Any) -> None:
    """Move integers exactly through a backend that has only floats: one byte plane at a time."""
    kind = kind_of(source)
    whole = kind.empty(target.shape, call.dtype, kind.device(target))
    sources, targets = (
        array.reshape(-1).view(kind.xp.uint8).reshape(*array.shape, -1)
        for array in (kind.dense(source, call.dtype), whole)
    )
    dtype = working_dtype(call.dtype, call.backend)
    for byte, fill in enumerate(np.array(call.fill, call.dtype).tobytes()):
        plane = kind.empty(target.shape, dtype, kind.device(target))
        execute(call._replace(dtype=dtype, fill=float(fill)), sources[..., byte], plane)
        targets[..., byte] = kind.xp.round(plane)
    target[...] = whole


class _Run(NamedTuple):
    """Neighbouring batch axes that both arrays can walk with a single stride."""

    size: int
    source_stride: int
    target_stride: int
    shared: bool
    """Whether the geometry stays the same along it."""


class _Stage:
    def __init__(self, call: Call, caller: Kind, origin: str) -> None:
        backend = call.backend
        self.call, self.caller, self.origin = call, caller, origin
        self.accepts = backend.accepts
        self.kind = KINDS[backend.arrays]
        self.device = self.kind.home(origin, backend.devices)
        self.dtype = working_dtype(call.dtype, backend)

    def run(self, source: Any, target: Any, add: bool) -> None:
        call, caller = self.call, self.caller
        batch, sides = call.layout.batch, call.layout.sides
        count = math.prod(batch)
        angle, center = call.angle, call.center
        if self.device == "cpu":  # A GPU's values come to the host anyway, so they can be checked.
            angle, center = on_the_host(angle, "angle"), on_the_host(center, "center")
        tables = [self._table(angle, batch), self._table(center, (*batch, 2))]
        if call.direction is not None:
            tables.append(self._table(call.direction, (*batch, 3)))

        if source.shape == target.shape == batch + sides and self._dense(source, target):
            if len(batch) != 1:
                source, target = source.reshape(count, *sides), target.reshape(count, *sides)
                tables = [table.reshape(count, *table.shape[len(batch) :]) for table in tables]
            self._run_batch(source, target, tables, count == 1 or not any(self._varies()), add)
            return
        if math.prod(target.shape[:-2]) < count and caller.dtype(target) != self.dtype:
            # A sum in half precision is rounded once, not after each term.
            total = caller.empty(target.shape, self.dtype, self.origin)
            self._run_strided(source, total, tables, False)
            caller.store(target, total, add)
        else:
            self._run_strided(source, target, tables, add)

    def _run_strided(self, source: Any, target: Any, tables: list[Any], add: bool) -> None:
        """Make the longest run of batch axes the backend's batch, and loop over the others."""
        xp, (batch, sides) = self.caller.xp, (self.call.layout.batch, self.call.layout.sides)
        source = xp.broadcast_to(source, batch + sides)
        target = target.reshape(padded(target.shape, len(batch) + 2))
        runs = self._runs(source, target)
        sizes = tuple(run.size for run in runs)
        kept = tuple(run.size if run.target_stride else 1 for run in runs)
        inner = max(range(len(runs)), key=lambda axis: (sizes[axis], axis))
        source = xp.moveaxis(source.reshape(sizes + sides), inner, -3)
        target = xp.moveaxis(target.reshape(kept + sides), inner, -3)
        tables = [table.reshape(sizes + tuple(table.shape[len(batch) :])) for table in tables]
        tables = [self.kind.xp.moveaxis(table, inner, len(runs) - 1) for table in tables]
        for index in np.ndindex(*source.shape[:-3]):
            place = tuple(at % size for at, size in zip(index, target.shape, strict=False))
            own = [self.kind.dense(table[index], "float64") for table in tables]
            self._run_batch(
                source[index], target[place], own, runs[inner].shared, add or place != index
            )

    def _runs(self, source: Any, target: Any) -> list[_Run]:
        runs: list[_Run] = []
        strides = self.caller.strides(source), self.caller.strides(target)
        for size, kept, read, write, varies in zip(
            self.call.layout.batch, target.shape, *strides, self._varies(), strict=False
        ):
            if size == 1:
                continue
            run = _Run(size, read, write if kept == size else 0, not varies)
            if runs and runs[-1][1:3] == (size * run.source_stride, size * run.target_stride):
                last = runs.pop()
                run = run._replace(size=last.size * size, shared=last.shared and run.shared)
            runs.append(run)
        return runs or [_Run(1, 0, 0, True)]

    def _run_batch(
        self, source: Any, target: Any, tables: list[Any], shared: bool, add: bool
    ) -> None:
        """`target` holds an image for each of the source's, or a single one for their sum."""
        count, caller = len(source), self.caller
        sums = len(target) < count
        reads = self._is_direct(source) and self._takes_strides(source)
        writes = self._is_direct(target) and caller.is_dense(target)
        writes = writes and ("sums" in self.accepts or not (add or sums))
        if reads and writes:
            self._launch(source, target, tables, shared, add)
            return
        budget = HOST_CHUNK_BYTES if self.device == "cpu" else DEVICE_CHUNK_BYTES
        step = max(1, budget // (math.prod(source.shape[1:]) * np.dtype(self.dtype).itemsize))
        for start in range(0, count, step):
            chunk = slice(start, start + step)
            images = source[chunk] if reads else caller.dense(source[chunk], self.dtype)
            place, adds = (target, add or start > 0) if sums else (target[chunk], add)
            own = [table[chunk] for table in tables]
            if writes:
                self._launch(images, place, own, shared, adds)
                continue
            result = self.kind.empty(images.shape, self.dtype, self.device)
            self._launch(images, result, own, shared, False)
            result = result.sum(0)[None] if sums else result
            caller.store(place, caller.adopt(result, self.origin), adds)

    def _launch(self, source: Any, target: Any, tables: list[Any], shared: bool, add: bool) -> None:
        call = self.call
        if self.kind is not self.caller or self.device != self.origin:
            source, target = (self.kind.adopt(array, self.device) for array in (source, target))
        arguments = source, target, Geometry(call.method, tables[0], tables[1], shared), *tables[2:]
        function = getattr(call.backend, call.op)
        if add:
            function(*arguments, add=True)
        elif call.fill == 0:
            function(*arguments)
        elif "fill" in self.accepts:
            function(*arguments, fill=call.fill)
        else:
            forward_with_fill(call.backend, source, target, arguments[2], call.fill)

    def _table(self, values: Any, shape: Shape) -> Any:
        """An angle, centre or direction for each image, in the backend's kind."""
        if isinstance(values, float | tuple | np.ndarray):
            table = np.empty(shape)
            table[...] = values
            return table if self.kind is NUMPY else self.kind.adopt(table, self.device)
        return self.kind.full(shape, self.kind.adopt(values, self.device), "float64", self.device)

    def _varies(self) -> list[bool]:
        """For each batch axis, whether the geometry changes along it."""
        call = self.call
        shapes = [shape_of(call.angle), shape_of(call.center)[:-1]]
        if call.direction is not None:
            shapes.append(shape_of(call.direction)[:-1])
        shapes = [padded(shape, len(call.layout.batch)) for shape in shapes]
        return [max(sizes) > 1 for sizes in zip(*shapes, strict=True)]

    def _dense(self, source: Any, target: Any) -> bool:
        return self.caller.is_dense(source) and self.caller.is_dense(target)

    def _is_direct(self, array: Any) -> bool:
        """Whether the backend can work on this array's own memory, strides aside."""
        caller = self.caller
        return (
            self.device == self.origin
            and caller.dtype(array) == self.dtype
            and caller.is_plain(array)
        )

    def _takes_strides(self, images: Any) -> bool:
        if self.caller.is_dense(images) or "strides" in self.accepts:
            return True
        repeats = self.caller.strides(images)[0] == 0
        return "broadcasts" in self.accepts and repeats and self.caller.is_dense(images[0])
