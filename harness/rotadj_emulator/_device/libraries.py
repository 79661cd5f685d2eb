"""Modules that are loaded on a device, with their variables."""

import re
from functools import cache, lru_cache, partial

import numpy as np

from rotadj_emulator import _cards, _findings
from rotadj_emulator._compiler.statements import function_address
from rotadj_emulator._device import assembler
from rotadj_emulator._device.memory import Array, Memory, bytes_at
from rotadj_emulator._errors import NotEmulatedError, Status
from rotadj_emulator._ptx.declarations import NAME, Variable, immediate, pattern_of
from rotadj_emulator._ptx.module import Module

VARIABLE_GAP = 4096  # Between a module's variables, so that an overrun lands in no other.


class Library:
    """A loaded PTX module, with a copy of its variables on each device that has used it."""

    def __init__(self, ptx: str, memory: Memory, device: int | None = None) -> None:
        self.module, self._memory = Module(ptx), memory
        self.device = device
        """The only device that the module runs on, if it was loaded into a context."""
        self.variables = cache(self._place_variables)
        """A function that gives the variables on a device, by name."""
        self.check, self.variable_table = cache(self._check), cache(self._list_variables)
        self._allocations: list[int] = []
        self._workspace = cache(partial(self._allocate, 8))

    def _check(self) -> None:
        """Refuse a module that NVIDIA's assembler would."""
        if (size := sum(each.size for each in self.module.constants)) > _cards.CONSTANT_BYTES:
            name = plain_name(max(self.module.constants, key=lambda each: each.size).name)
            place = self.module.quoted(self.module.declaration_of(name))
            reason = f"{size} bytes of constant memory, where {_cards.CONSTANT_BYTES} fit"
            reason += f"; the largest variable is `{name}`{f', at {place}' * bool(place)}"
            raise _findings.refused(Status.INVALID_PTX, f"a module has {reason}")
        if found := assembler.complaint(self.module.text):
            place = self.module.quoted(found[1])
            reason = f"NVIDIA's assembler refuses {place or 'a module'}: {found[0]}"
            raise _findings.refused(Status.INVALID_PTX, reason)

    def workspace(self, device: int) -> int:
        """The address of a size and a counter, at which a cooperative grid meets."""
        bytes_at(start := self._workspace(device), 8).view(np.uint32)[:] = 8, 0
        self._memory.mark_written(start, 8)
        return start

    def _list_variables(self, device: int) -> np.ndarray:
        """The variables' addresses on a device, in the module's order."""
        arrays = self.variables(device)
        starts = [arrays[name].start if name in arrays else 0 for name in self.module.variables]
        return np.array(starts, np.int64)

    def unload(self) -> None:
        while self._allocations:
            self._memory.free(self._allocations.pop())

    def _allocate(self, size: int, device: int) -> int:
        self._allocations.append(start := self._memory.allocate(size, "device", device))
        return start

    def _place_variables(self, device: int) -> dict[str, Array]:
        variables = [each for each in self.module.variables.values() if each.space != "shared"]
        if not variables:
            return {}
        lengths = [each.size + -each.size % 256 + VARIABLE_GAP for each in variables]
        self._memory.arrays.remove(start := self._allocate(sum(lengths), device))
        arrays = {}
        for each, length in zip(variables, lengths, strict=True):
            name, is_constant = f"the variable `{plain_name(each.name)}`", each.space == "const"
            array = Array(start, each.size, device, name=name, is_constant=is_constant)
            arrays[each.name] = self._memory.arrays.add(array)
            start += length
        for variable in variables:
            data = b"".join(self._element(word, variable, arrays) for word in variable.initial)
            # Whatever the initialiser leaves out is zero, unlike other new memory.
            data = data.ljust(variable.size, b"\0")
            bytes_at(arrays[variable.name].start, variable.size)[:] = np.frombuffer(data, np.uint8)
        return arrays

    def _element(self, word: str, variable: Variable, arrays: dict[str, Array]) -> bytes:
        """One element of an initialiser: a number, an address, or one byte of an address."""
        size = variable.type.size
        found = re.fullmatch(rf"(?:(0x\w+)\()?(?:generic\()?({NAME})\)?(?:\+(\d+))?\)?", word)
        if not found and (number := immediate(word)):
            return pattern_of(number, variable.type).to_bytes(size, "little")
        if found and found[2] in self.module.functions:
            address = function_address(self.module.functions[found[2]], self.module)
        elif found and found[2] in arrays:
            address = arrays[found[2]].start + int(found[3] or 0)
        else:
            raise NotEmulatedError(f"`{word}` in the initialiser of {variable.name}")
        mask = int(found[1] or "-1", 0)
        return ((address & mask) // (mask & -mask)).to_bytes(size, "little")


@lru_cache
def plain_name(symbol: str) -> str:
    """The name in the source, from one that C++ or Numba has mangled."""
    found, name = re.match(r"_ZZ?N?L?", symbol), symbol
    rest = symbol[found.end() :] if found else ""
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        name, rest = rest[length.end() : end], rest[end:]
        if not found or "N" not in found[0]:
            break
    if symbol.startswith("_ZZ"):  # A variable in a function has its own name last.
        inner = re.findall(r"E(\d+)(?=(\w+))", symbol)
        name = next((text[: int(n)] for n, text in reversed(inner) if int(n) <= len(text)), name)
    return name
