"""The user's line of host code that a call comes from, and hazards that are named by it."""

import ctypes
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path

from rotadj_emulator._findings import Hazard
from rotadj_emulator._ptx.module import Line

_OURS = str(Path(__file__).parents[2])
_NOT_THE_USERS = *map(sysconfig.get_path, ("purelib", "stdlib")), _OURS, "<frozen"
NATIVE_CALLERS: list[Callable[[], Line | None]] = []
"""Functions that give the line of C++ which is calling, if any. That is closer than Python's."""
MOST_FRAMES = 256

_libc = ctypes.CDLL(None)


@cache
def is_the_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


def calling_line() -> Line | None:
    """The innermost line on the stack that belongs to no library."""
    for find in NATIVE_CALLERS:
        if line := find():
            return line
    frame = sys._getframe(1)
    while not is_the_users(frame.f_code.co_filename):
        if not frame.f_back:
            return None
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def library_at(address: int) -> tuple[str, int]:
    """The path of the library that holds an address, if any does, and the offset into it."""
    info = (ctypes.c_void_p * 4)()
    if not (_libc.dladdr(ctypes.c_void_p(address), info) and info[0]):
        return "", address
    return os.fsdecode(ctypes.string_at(info[0])), address - (info[1] or 0)


def native_stack() -> list[tuple[str, int]]:
    """The library and offset of each call of machine code that this thread is in, inmost first."""
    addresses = (ctypes.c_void_p * MOST_FRAMES)()
    count: int = _libc.backtrace(addresses, MOST_FRAMES)
    frames = (library_at(address or 0) for address in addresses[:count])
    return [(library, offset) for library, offset in frames if library]


def place_of(line: Line | None) -> str:
    if not line:
        return "at an unknown line"
    text = linecache.getline(*line).strip()
    return f"at {Path(line.file).name} line {line.number}" + f" (`{text}`)" * bool(text)


def hazard_at(line: Line | None, kind: str, name: str, story: str, cause: str | None) -> Hazard:
    file, number = line or (None, None)
    return Hazard(kind, name, place_of(line), story, file, number, cause)
