"""One call of one of torch's own operators: computed on the host at once, or in a graph."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tag, Tensor
from torch._ops import OpOverload

from rotadj_emulator._adapters.for_torch import allocator, backend, blanks, storages
from rotadj_emulator._adapters.for_torch.blanks import layout_of, tensors_in
from rotadj_emulator._device import footprints, transfers
from rotadj_emulator._device.callers import calling_line, hazard_at
from rotadj_emulator._device.footprints import READ, WRITTEN, Footprint
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.memory import Allocation
from rotadj_emulator._device.operations import Touch
from rotadj_emulator._device.streams import Graph
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status
from rotadj_emulator._findings import report

Function = Callable[..., object]

_FROM_THE_HOST = "indices", "input_lengths", "target_lengths"
"""The arguments that may be CPU tensors, beside any with no dimension."""
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_HOST = -1
_MOVERS = re.compile(
    r"_?(copy|cat|stack|index(_(select|put|put_impl|copy|fill|add|reduce))?|gather|take|put|where"
    r"|scatter(_add|_reduce)?|masked_(select|fill|scatter)|flip|roll|tri[lu]|narrow_copy"
    r"|pixel_(un)?shuffle|(reflection|replication)_pad\dd)_?"
)
_PLACES = "index", "indices", "mask", "condition"
_BY_INDEX = ("index", "_index", "gather", "scatter", "take", "put", "masked_")
"""The prefixes of operators that touch only part of their first argument, which is not counted."""
_SEEN_BY_THE_HOST = {Tag.data_dependent_output, Tag.dynamic_output_shape}


class Schema:
    """What an operator's schema and name say of how it touches memory. Arguments go by name."""

    def __init__(self, operator: OpOverload) -> None:
        arguments, name, tags = operator._schema.arguments, operator._opname, set(operator.tags)
        self.operator, self.is_copy = operator, name == "copy_"
        self.name = "torch.copy" if self.is_copy else f"torch.{name}"
        self.names = [each.name for each in arguments]
        self.tensors = [each.name for each in arguments if "Tensor" in str(each.type)]
        aliased = [each for each in arguments if each.alias_info]
        aliases = {min(each.alias_info.before_set, default=each.name): each for each in aliased}
        self.written = [each.name for each in aliases.values() if each.alias_info.is_write]
        returns = [each.alias_info for each in operator._schema.returns]
        self.returned = [aliases[min(each.before_set)].name for each in returns if each]
        """The arguments that are also the results, as `out` is."""
        overwritten = [each.name for each in arguments if each.is_out] + ["self"] * self.is_copy
        self.read = [each for each in self.tensors if each not in overwritten]
        self.uncounted = self.names[0] if name.startswith(_BY_INDEX) else None
        self.moved = [e for e in self.tensors if e not in _PLACES and _MOVERS.fullmatch(name)]
        """The data of an operator that only moves elements, or adds them to others."""
        self.is_elementwise = Tag.pointwise in tags
        self.is_a_reduction = name in ("sum", "mean", "amax", "amin", "max", "min", "logsumexp")
        self.is_a_fill = name in ("fill_", "zero_")
        self.is_random = "generator" in self.names or name == "native_dropout"
        self.synchronises = name != "index" and not _SEEN_BY_THE_HOST.isdisjoint(tags)


class Call:
    """An operator with its arguments, in which a CPU tensor on the same memory stands for each.

    Those keep no memory alive, so a graph knows its tensors by address alone, as on a card.
    """

    def __init__(self, schema: Schema, function: Function, given: dict[str, Any]) -> None:
        self.schema, self._function, self._given = schema, function, given
        self.devices: set[int] = set()
        self.result: object = None
        self._storages: dict[int, int] = {}
        self._operands: list[tuple[str, Tensor]] = []
        """The stand-ins for the tensors on a device, with their arguments' names."""
        self._targets: list[Tensor] | None = None
        """Where a replay puts its results, or None outside a graph."""
        self._host = host = given.copy()
        for name in schema.tensors:
            if (value := given.get(name)) is not None:
                host[name] = self._on_host(name, value)
        if "device" in given:
            self.devices.add(backend.or_current(given["device"] and given["device"].index))
            host["device"] = "cpu"

    def _on_host(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            if isinstance(value, list | tuple):
                return [None if each is None else self._on_host(name, each) for each in value]
            return _number(value, repr(value))
        if (device := value.get_device()) == _HOST:
            if name in self.schema.written or (value.dim() and name not in _FROM_THE_HOST):
                self.devices.add(_HOST)
            return value
        self.devices.add(device)
        value.data_ptr()  # A lazy clone gets its own memory now.
        storage = torch._C._storage_id(value)  # The CPU's kernel looks for overlaps by storage.
        alias = backend.native.rotadj_on_host(value._cdata, self._storages.get(storage, 0))
        self._storages[storage] = alias._cdata
        self._operands.append((name, alias))
        return alias

    def device(self) -> int:
        """The one device of the arguments. A mixture raises, as it does on a card."""
        if len(self.devices) == 1 and _HOST not in self.devices:
            return min(self.devices)
        if len(self.devices) < 2:
            raise RuntimeError(f"{self.schema.name} of a CPU tensor got a CUDA generator or index")
        names = (f"cuda:{each}" if each != _HOST else "cpu" for each in sorted(self.devices))
        found = f"{self.schema.name} got {' and '.join(names)}"
        raise RuntimeError(f"Expected all tensors to be on the same device, but {found}")

    def run(self) -> list[Touch]:
        """Compute the results, mark what they have written, and return what was touched."""
        schema, host, memory = self.schema, self._host, gpu.memory
        touches, may_be_blank = [], False
        for name, alias in self._operands:
            if not alias.numel():
                continue
            if not (owner := memory.allocations.at(address := alias.data_ptr())):
                story = f"it uses the address {address:#x}, which is in no allocation"
                cause = "a graph is replayed after a tensor that it captured has been freed"
                report(hazard_at(calling_line(), "out of bounds", schema.name, story, cause))
                if self._targets is None:
                    raise CudaError(Status.ILLEGAL_ADDRESS)
                return []
            if name in schema.read:
                array = memory.arrays.at(address)
                may_be_blank |= array is not None and array.written is not None
                if name != schema.uncounted and name not in schema.written:
                    touches.append(_touch(owner, alias, READ))
        if schema.is_copy and (owner := memory.allocations.at(host["src"].data_ptr())):
            touches += [_touch(owner, host["src"], READ)] * (owner.kind == "pinned" and not touches)
        shadows = self._shadows() if may_be_blank else None
        computed = self._function(**host | self._generator() if schema.is_random else host)
        for n, tensor in enumerate(self._store(computed)):
            if shadows or schema.written or self._targets:
                blanks.mark(tensor, shadows[n % len(shadows)] if shadows else None)
            if transfers.listeners and tensor.layout == torch.strided:
                self._note(tensor)
            is_counted = schema.uncounted not in schema.written and tensor.numel()
            if is_counted and (owner := memory.allocations.at(tensor.data_ptr())):
                touches.append(_touch(owner, tensor, WRITTEN))
        return touches

    def _note(self, result: Tensor) -> None:
        """Tell the open traces which elements a result comes from, or else a set that has those."""
        schema, target = self.schema, layout_of(result)
        read = [] if schema.is_a_fill else tensors_in([self._host.get(e) for e in schema.read])
        is_aligned = schema.is_elementwise or schema.is_copy
        if schema.is_a_reduction and len(read) == 1 and result.dim():
            axes, is_aligned = self._host.get("dim", []), True
            axes = [] if result.dim() == read[0].dim() else axes
            for axis in sorted(e % read[0].dim() for e in np.ravel(axes)):
                shape, strides = (np.insert(each, axis, 1).tolist() for each in target[2:])
                target = target._replace(shape=shape, strides=strides)
        transfers.note(schema.name, target, map(layout_of, read), is_aligned)

    def _store(self, computed: object) -> list[Tensor]:
        """Bring the results to the device, and return all the tensors that have been written."""
        schema, written = self.schema, list[Tensor]()
        if self._targets is not None:
            for target, value in zip(self._targets, tensors_in(computed), strict=False):
                target.copy_(value)
            return [*self._targets, *tensors_in([self._host.get(name) for name in schema.written])]
        for name in schema.written:
            written += (own := tensors_in(self._given.get(name)))
            if name != "self":  # Only an output may be resized.
                for tensor, alias in zip(own, tensors_in(self._host.get(name)), strict=True):
                    storages.lay_out(tensor, alias)
        return written + self._place(computed)

    def _place(self, computed: object) -> list[Tensor]:
        """Set what the operator returns on a card, and return the new tensors in that."""
        if returned := [self._given[name] for name in self.schema.returned]:
            self.result = tuple(returned) if len(returned) > 1 else returned[0]
            return []
        self.result = _on_device(computed, max(self.devices))
        return [e for e in tensors_in(self.result) if e.layout == torch.strided and not e.is_nested]

    def capture(self, graph: Graph) -> None:
        """Make the call a graph's. Its results get memory now, and values in a replay."""
        schema, given, host = self.schema, self._given, self._host
        models = {n: _as_meta(given[n], host[n]) for n in schema.tensors if n in given}
        plain = {n: value for n, value in (("generator", None), ("device", "meta")) if n in given}
        try:
            is_in_place = schema.written[:1] == ["self"]
            shapes = None if is_in_place else schema.operator(**given | models | plain)
        except NotImplementedError:
            raise NotEmulatedError(f"capturing {schema.name} in a graph") from None
        self._operands = [each for each in self._operands if each[0] not in schema.written]
        self._storages.clear()
        for name in filter(given.__contains__, schema.written):
            for tensor, model in zip(*map(tensors_in, (given[name], models[name])), strict=True):
                if tensor.shape != model.shape:
                    storages.lay_out(tensor, model)
            host[name] = None if given[name] is None else self._on_host(name, given[name])
        for name in schema.read * (not schema.is_copy):  # A launch takes a CPU scalar by value.
            if isinstance(value := given.get(name), Tensor) and value.is_cpu:
                host[name] = value.clone()
        self._targets, self._given = self._on_host("", self._place(shapes)), {}
        addresses = (alias.data_ptr() for _, alias in self._operands)
        graph.hold(map(gpu.memory.allocations.at, addresses))

    def _shadows(self) -> blanks.Shadows:
        schema, host = self.schema, self._host
        if not gpu.sanitizes or gpu.options.sample:
            return None
        if data := [name for name in schema.moved if name in host]:
            sources = [name for name in data if name in schema.read]
            return blanks.of_moved(self._function, host, data, sources)
        if schema.is_elementwise:
            return blanks.of_elementwise(tensors_in([host.get(name) for name in schema.read]))
        return None

    def _generator(self) -> dict[str, torch.Generator]:
        """A CPU generator that is seeded by the state of the device's, which is moved on."""
        own = self._host.get("generator") or torch.cuda.default_generators[max(self.devices)]
        if (kind := own.device.type) != "cuda":
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{kind}'")
        own.set_offset((offset := own.get_offset()) + 4)
        return {"generator": _numbers.manual_seed(hash((own.initial_seed(), offset)) % 2**64)}


_numbers = torch.Generator()


@lru_cache(256)
def _number(value: Any, spelling: str) -> Tensor:
    """A number as a tensor that counts less in promotion. Its spelling keeps 0.0 from -0.0."""
    dtype = torch.uint64 if type(value) is int and value >= 2**63 else _NUMBERS[type(value)]
    tensor = torch.scalar_tensor(value, dtype=dtype)
    backend.native.rotadj_mark_as_number(tensor._cdata)
    return tensor


def _touch(owner: Allocation, tensor: Tensor, modes: int) -> Touch:
    start = tensor.data_ptr() - owner.start
    if tensor.is_contiguous():
        return Touch(owner.history, Footprint(start, start + tensor.nbytes, modes))
    return Touch(owner.history, footprints.of_view(start, *blanks.in_bytes(tensor), modes))


def _as_meta(given: Any, host: Any) -> Any:
    if isinstance(host, list):
        return list(map(_as_meta, given, host))
    is_a_scalar = not isinstance(given, Tensor) or (given.is_cpu and not given.dim())
    return host if is_a_scalar else backend.native.rotadj_on_meta(host._cdata)


def _on_device(result: Any, device: int) -> Any:
    if isinstance(result, Tensor):
        if result.is_quantized:
            raise NotEmulatedError("a quantized tensor on a device")
        if result.layout != torch.strided or result.is_nested:
            return result.to(torch.device("cuda", device))
        return allocator.on_device(result, device)
    if isinstance(result, list | tuple):
        return type(result)(_on_device(each, device) for each in result)
    return result
