"""Records in raw memory, declared as classes. Python and native code share them."""

import ctypes
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

import numpy as np

U1 = Annotated[int, "u1"]
U2 = Annotated[int, "u2"]
U4 = Annotated[int, "u4"]
"""Unsigned fields of so many bytes. A plain `int` is a signed 64-bit word, or an address."""
Target = TypeVar("Target")
Pointer = Annotated[Target, "pointer"]
"""A word with the address of a record, or of a list of them. At address 0 it is false."""

DTYPES: dict[str, np.dtype] = {}
"""Each record's layout by its name, since a pointer's target may be declared after it."""


class Record:
    """The base of a struct in raw memory, whose annotations are its fields.

    The fields lie in order, with no padding. An array is `Annotated[list[type], length]`.
    """

    dtype: ClassVar[np.dtype]

    def __init_subclass__(cls) -> None:
        cls.dtype = np.dtype([(name, _dtype(each)) for name, each in cls.__annotations__.items()])
        DTYPES[cls.__name__] = cls.dtype

    @classmethod
    def at(cls, address: int, index: int = 0) -> Self:
        """The record that lies at an address, or one of the array that starts there."""
        raise TypeError("the runtime runs only when it is compiled")


class Words:
    """Python's view of a record's whole words, by names such as "report.site".

    NumPy's own records take ten times as long.
    """

    def __init__(self, record: type[Record], address: int) -> None:
        self._places = _words_of(record.dtype)
        self._words = (ctypes.c_int64 * (record.dtype.itemsize // 8)).from_address(address)

    def __getitem__(self, name: str) -> int:
        return self._words[self._places[name]]

    def __setitem__(self, name: str, value: int) -> None:
        self._words[self._places[name]] = value

    def update(self, **fields: int) -> None:
        words, places = self._words, self._places
        for name, value in fields.items():
            words[places[name]] = value


class Fields:
    """Values for some of a record's words, which can be written many times over, and quickly."""

    def __init__(self, record: type[Record], **fields: int) -> None:
        self._places = np.array([_words_of(record.dtype)[name] for name in fields])
        self._values = np.array(list(fields.values()), np.int64)

    def write(self, words: np.ndarray) -> None:
        words[self._places] = self._values


def put(address: int, *words: int) -> None:
    """Write a record of whole words, in the order of its fields."""
    (ctypes.c_int64 * len(words)).from_address(address)[:] = words  # type: ignore[call-overload]


def start_of(array: np.ndarray) -> int:
    """The address of a contiguous array, in a third of the time that NumPy takes to give it."""
    return ctypes.addressof(_NOTHING.from_buffer(array))  # type: ignore[arg-type]


_NOTHING = ctypes.c_char * 0


@cache
def _words_of(record: np.dtype) -> dict[str, int]:
    """The index of each field's word, by its dotted name."""
    places = {}
    for name, (inner, offset, *_) in (record.fields or {}).items():
        places[name] = offset // 8
        places |= {f"{name}.{part}": offset // 8 + n for part, n in _words_of(inner).items()}
    return places


def _dtype(annotation: Any) -> np.dtype:
    if not (arguments := get_args(annotation)):
        return np.dtype("i8") if annotation is int else annotation.dtype
    kind, detail = arguments
    if detail == "pointer":
        (target,) = get_args(kind) or [kind]
        name = getattr(target, "__forward_arg__", getattr(target, "__name__", target))
        return np.dtype("i8", metadata={"target": name})
    return np.dtype(detail if kind is int else (_dtype(*get_args(kind)), detail))


def offset_of(record: np.dtype, *path: str) -> int:
    """Where a field lies in a record, or a field within a field."""
    if not (path and record.fields):
        return 0
    inner, offset = record.fields[path[0]][:2]
    return offset + offset_of(inner, *path[1:])
