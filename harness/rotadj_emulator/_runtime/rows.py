"""Vectors in the runtime.

A `Row` takes the operators of a number, and a plain number stands for a row of copies. A comparison
of rows gives a mask: an `int` with a bit for each lane. A `Kind` of one lane is a plain number, so
a function that takes a kind serves one lane and a whole warp alike.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from rotadj_emulator._llvm import Value
from rotadj_emulator._runtime.records import U4

Row = Annotated[int, "row"]
Floats = Annotated[float, "row"]

WARP = 32
ALL = 2**WARP - 1
"""The mask of a whole warp."""
Lanes32 = Annotated[list[U4], WARP]
Lanes64 = Annotated[list[int], WARP]
"""The fields of a record that hold a row."""


def built_in(emit: Callable[..., Value | None]) -> Callable[..., Any]:
    """Mark a function that is not compiled, but writes the LLVM code of each call to it."""
    emit.is_built_in = True  # type: ignore[attr-defined]
    return emit


class Kind(NamedTuple):
    """So many lanes of one of LLVM's types. It must be known when the runtime is compiled."""

    type: str
    lanes: int = 1

    @property
    def size(self) -> int:
        """The bytes of one lane."""
        return {"float": 4, "double": 8}.get(self.type) or int(self.type[1:]) // 8

    @classmethod
    def of(cls, value: Value) -> "Kind":
        return cls(value.type, value.lanes)

    @built_in
    def load(self, place: Value) -> Value:
        """The lanes at an address, or in a record's array."""
        return place.load(*self)

    @built_in
    def store(self, place: Value, value: Value) -> None:
        place.store(self.cast(value))

    @built_in
    def blend(self, place: Value, value: Value, mask: Value) -> None:
        """Store a mask's lanes. The others are written back, so no other core may use them."""
        if self.lanes > 1:
            return place.blend(self.cast(value), mask)
        with place.code.when(mask.resized(1)):
            return place.store(self.cast(value))

    @built_in
    def gather(self, base: Value, offsets: Value) -> Value:
        """The lanes at `base` plus each of an array's signed 32-bit offsets."""
        row = base.code.constant(self.type, 0).spread(self.lanes)
        for lane in range(self.lanes):
            offset = offsets.advanced(4 * lane).load("i32").with_sign(True)
            text = f"insertelement {row}, {base.advanced(offset).load(self.type)}, i32 {lane}"
            row = base.code.emit(self.type, text, lanes=self.lanes)
        return row

    @built_in
    def cast(self, value: Value) -> Value:
        """The same numbers in this type. Fractions are dropped, and integers are signed."""
        if self.type in ("float", "double"):
            return value.to_float(self.type).spread(self.lanes)
        whole = value.convert("fptosi", self.type) if value.is_float else value
        return whole.resized(8 * self.size).spread(self.lanes)

    @built_in
    def view(self, value: Value) -> Value:
        """The same bits as this kind."""
        return value.viewed(*self)


ROW8, ROW32, ROW64 = (Kind(f"i{bits}", WARP) for bits in (8, 32, 64))
LANES: Any = tuple(range(WARP))
"""The row of the lanes' own numbers. A tuple is a row of 32-bit constants."""
BITS8, BITS16, BITS32, BITS64 = (Kind(f"i{bits}") for bits in (8, 16, 32, 64))
