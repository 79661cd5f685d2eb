"""The little of ELF that it takes to stand in for a shared library, with no compiler."""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from rotadj_emulator._errors import NotEmulatedError

JUMP_BYTES = 16
RETURN_ZERO = b"\x31\xc0\xc3"  # xor eax, eax; ret

_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 4, 5, 6, 10, 11, 14
_GLOBAL_FUNCTION, _ABSOLUTE, _SYMBOL_TABLE = 0x12, 0xFFF1, 2


def jump_to(target: int) -> bytes:
    return b"\x48\xb8" + target.to_bytes(8, "little") + b"\xff\xe0"  # mov rax, target; jmp rax


def overwrite(address: int, code: bytes) -> None:
    """Replace machine code in this process."""
    start, libc = address - address % mmap.PAGESIZE, ctypes.CDLL(None, use_errno=True)
    pages = ctypes.c_void_p(start), ctypes.c_size_t(address + len(code) - start)
    if libc.mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC):
        reason = os.strerror(ctypes.get_errno())
        raise NotEmulatedError(f"a system that forbids new code ({reason})")
    ctypes.memmove(address, code, len(code))


def load_library(soname: str, functions: dict[str, int], mode: int = os.RTLD_LOCAL) -> ctypes.CDLL:
    """Load a library that holds no code: its symbols are absolute addresses.

    Whoever opens `soname` afterwards gets this one, and the system's is never looked for.
    """
    strings, symbols = b"\0" + soname.encode() + b"\0", bytes(_SYMBOL.size)
    for name, address in functions.items():
        symbols += _SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
        strings += name.encode() + b"\0"
    count = len(functions) + 1
    # The hash table has one bucket, whose chain runs from the last symbol to the first.
    table = np.array([1, count, count - 1, 0, *range(count - 1)], "<u4").tobytes()
    dynamic_at, dynamic_size = _HEADER.size + 3 * _SEGMENT.size, 7 * 16
    symbols_at = dynamic_at + dynamic_size
    table_at = symbols_at + len(symbols)
    strings_at = table_at + len(table)
    size = strings_at + len(strings)
    entries = {_HASH: table_at, _STRINGS: strings_at, _SYMBOLS: symbols_at, _SONAME: 1}
    entries |= {_STRINGS_SIZE: len(strings), _SYMBOL_SIZE: _SYMBOL.size, 0: 0}
    image = [
        _HEADER.pack(b"\x7fELF\2\1\1", 3, 62, 1, 0, _HEADER.size, 0, 0, 64, 56, 3, 64, 0, 0),
        _SEGMENT.pack(_LOAD, 6, 0, 0, 0, size, size, mmap.PAGESIZE),
        _SEGMENT.pack(_DYNAMIC, 6, *[dynamic_at] * 3, dynamic_size, dynamic_size, 8),
        _SEGMENT.pack(_STACK, 6, 0, 0, 0, 0, 0, 16),  # Or the loader makes the stack executable.
        *(struct.pack("<QQ", *entry) for entry in entries.items()),
        symbols + table + strings,
    ]
    descriptor = os.memfd_create(soname)
    os.write(descriptor, b"".join(image))
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}", mode)


def _symbols_in(path: Path) -> Iterator[tuple[str, int, int, int]]:
    """The name, the binding and type, the section and the offset of each symbol."""
    data = path.read_bytes()
    *_, table, _, _, _, _, entry_size, count, _ = _HEADER.unpack_from(data)
    sections = [_SECTION.unpack_from(data, table + n * entry_size) for n in range(count)]
    for _, kind, _, _, start, size, link, *_ in sections:
        symbols = _SYMBOL.iter_unpack(data[start : start + size]) if kind == _SYMBOL_TABLE else ()
        for name, info, _, section, offset, _ in symbols:
            first = sections[link][4] + name
            yield data[first : data.index(0, first)].decode(), info, section, offset


def functions_in(path: Path) -> dict[str, int]:
    """The offset of each function in a library, private ones too unless it is stripped."""
    defined = (symbol for symbol in _symbols_in(path) if symbol[2])
    return {name: offset for name, info, _, offset in defined if info & 15 == _GLOBAL_FUNCTION & 15}


def needed_by(paths: Iterable[Path]) -> set[str]:
    """The symbols that these objects or libraries use, and that none of them defines."""
    symbols = [symbol for path in paths for symbol in _symbols_in(path)]
    defined = {name for name, info, section, _ in symbols if section and info >> 4}
    return {name for name, _, section, _ in symbols if name and not section} - defined
