"""A kernel's `printf` and `assert`."""

import ctypes
import re
import sys

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|j|t)?([diouxXcpsfFeEgG%])")


def printf(cells: int) -> None:
    """Print. `cells` holds the addresses of `vprintf`'s result, format and packed values."""
    result, format, values = (ctypes.c_uint64 * 3).from_address(cells)
    position, count = ctypes.c_uint64.from_address(values).value, 0

    def converted(found: re.Match[str]) -> str:
        nonlocal position, count
        flags, length, letter = found.groups("")
        if letter == "%":
            return "%"
        type = _type_of(letter, length)
        position += -position % ctypes.sizeof(type)
        value = type.from_address(position).value
        position, count = position + ctypes.sizeof(type), count + 1
        if letter == "s":
            value = (value or b"(null)").decode(errors="replace")
        return f"%{flags}{'#x' if letter == 'p' else letter}" % value

    sys.stdout.write(_CONVERSION.sub(converted, _text_in(format)))
    ctypes.c_int.from_address(result).value = count


def failed_assertion(cells: int) -> str:
    """The condition that `__assertfail` was given."""
    return _text_in(ctypes.c_uint64.from_address(cells).value)


def _text_in(cell: int) -> str:
    return (ctypes.c_char_p.from_address(cell).value or b"").decode(errors="replace")


def _type_of(letter: str, length: str) -> type[ctypes._SimpleCData]:
    if letter in "fFeEgGs":
        return ctypes.c_char_p if letter == "s" else ctypes.c_double
    if letter == "p" or length[:1] not in "h":
        return ctypes.c_int64 if letter in "di" else ctypes.c_uint64
    return ctypes.c_int32 if letter in "di" else ctypes.c_uint32
