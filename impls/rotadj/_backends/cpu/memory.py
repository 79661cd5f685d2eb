"""Loads and stores for staged code. A pixel is a list of parts: one real, or two if complex.

A dtype with a shape, such as `("f4", 3)`, has a part for each of a picture's channels. A void dtype
of 2 to 4 bytes stands for channels of one byte, which staged code sees together as one word.
"""

import copy
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from llvmlite import ir

from rotadj._backends.cpu import vectors
from rotadj._backends.cpu.control import anywhere, when
from rotadj._backends.cpu.native import CHECKS_BOUNDS, FEATURES
from rotadj._backends.cpu.vectors import BYTE, INT32, INT64, Value, call, join, shuffle, where

VECTOR_BYTES = 64 if "+avx512f" in FEATURES.split(",") else 32
CACHE_LINE = 64
BELOW_A_HALF = float(np.nextafter(np.float32(0.5), 0))

Pixel = list[Value]
Fill = Value | Pixel
"""The value outside an image: one number, or the two parts of a complex one."""
Index = Sequence[Value | int]


@cache
def vector_width(dtype: np.dtype) -> int:
    """How many pixels are worked on at once. Their offsets, 4 bytes each, must fit a vector."""
    return VECTOR_BYTES // max(np.zeros(0, dtype).real.itemsize, 4)


def element_of(dtype: np.dtype) -> ir.Type:
    """The type of each part of a pixel."""
    kind, size = dtype.base.kind, dtype.itemsize // parts_of(dtype)
    if kind in "fc":
        return {2: vectors.FLOAT16, 4: vectors.FLOAT32, 8: vectors.FLOAT64}[size]
    return BYTE if kind == "V" else ir.IntType(8 * size)


def parts_of(dtype: np.dtype) -> int:
    return 2 if dtype.kind == "c" else math.prod(dtype.shape)


class Buffer:
    """An array, seen from staged code. With bounds checks on, a bad access fails its routine."""

    def __init__(
        self,
        data: Value,
        dtype: np.dtype,
        shape: Sequence[Value],
        strides: Sequence[Value],
        is_contiguous: bool,
    ) -> None:
        self.builder = builder = data.builder
        cast = builder.inttoptr if data.is_integer else builder.bitcast
        self._data = cast(data.raw, BYTE.as_pointer())
        self.shape, self.strides = list(shape), list(strides)
        self.parts, self.element = parts_of(dtype), element_of(dtype)
        self.part_size = vectors.size_of(self.element)
        self.dtype, self.seen, self._has_gaps = dtype, self.element, False
        self.width, self.is_contiguous = vector_width(dtype), is_contiguous
        self.pixel_size = dtype.itemsize
        self.per_line = CACHE_LINE // self.pixel_size
        if self.is_contiguous:
            self.strides[-1] = Value(builder, INT64(self.pixel_size))

    def __getitem__(self, index: Value | int) -> Value:
        """Load one number of a flat buffer."""
        (number,) = self.read([index])
        return number

    def __setitem__(self, index: Value | int, number: Value | int) -> None:
        self.write([index], [Value(self.builder, self.element(0)).like(number)])

    @property
    def size(self) -> Value:
        """The buffer's size in bytes."""
        return math.prod(self.shape, start=self.shape[0].like(self.pixel_size))

    @property
    def is_dense(self) -> Value:
        """Whether a row has no gaps."""
        return self.strides[-1] == self.pixel_size

    def grouped(self, count: int) -> "Buffer":
        """This flat buffer, with each `count` neighbours seen as one pixel of all their parts."""
        other = self.viewed([self.shape[0] // count], [self.strides[0] * count])
        other.parts, other.pixel_size = count * self.parts, count * self.pixel_size
        return other

    def parted(self) -> "Buffer":
        """This flat buffer, with each part seen as a pixel."""
        other = self.viewed([self.shape[0] * self.parts], [self.part_size])
        other.parts, other.pixel_size = 1, self.part_size
        return other

    def viewed(
        self, shape: list[Value], strides: Sequence[Value | int], at: Value | None = None
    ) -> "Buffer":
        """Another view of this memory, or of that at an address."""
        other = copy.copy(self)
        other.shape, other.strides = shape, [shape[0].like(stride) for stride in strides]
        if at is not None:
            other._data = self.builder.inttoptr(at.raw, BYTE.as_pointer())
        return other

    def after(self, count: Value | int) -> "Buffer":
        """The rest of this flat buffer, after `count` pixels."""
        other = self.viewed([self.shape[0] - count], self.strides)
        other._data = self._pointer([count], BYTE)
        return other

    def dense(self) -> "Buffer":
        """This buffer, where it is known that a row has no gaps."""
        return self.viewed(self.shape, [*self.strides[:-1], self.pixel_size])

    def apart(self) -> "Buffer":
        """This buffer, with vectors that move pixel by pixel, so that a row may have gaps."""
        other = copy.copy(self)
        other._has_gaps = self.dtype.kind != "V"  # Colours are packed only in dense rows.
        return other

    def seen_as(self, element: ir.Type) -> "Buffer":
        """This buffer, with its vectors converted to and from `element`.

        Short integers and halves widen as they are loaded, and are rounded as they are stored.
        """
        other = copy.copy(self)
        other.seen = element
        return other

    def load(self, index: Index, width: int | None = None) -> Value:
        """Load a vector of neighbouring pixels, parts interleaved."""
        kind, builder = self._vector(width or self.width), self.builder
        self._check_run(index, width or self.width, None)
        if not self._has_gaps:
            return self._widened(builder.load(self._pointer(index, kind), align=self.part_size))
        vector = ir.Constant(kind, None)
        for lane, pointer in enumerate(self._each(index, kind.count)):
            vector = builder.insert_element(vector, builder.load(pointer), INT32(lane))
        return self._widened(vector)

    def load_some(self, index: Index, mask: Value, rest: Value) -> Value:
        """Load a vector of neighbouring pixels where `mask` is true, and take `rest` elsewhere."""
        self._check_run(index, self.width, mask)
        kind = self._vector(self.width)
        how, place = self._masked("gather" if self._has_gaps else "load", index, kind)
        chosen, zeros = _stretched(mask, kind.count).raw, ir.Constant(kind, None)
        loaded = call(self.builder, how, kind, place, INT32(self.part_size), chosen, zeros)
        return where(_stretched(mask, rest.raw.type.count), self._widened(loaded), rest)

    def store(self, index: Index, vector: Value, mask: Value | None = None) -> None:
        raw, builder = self._narrowed(vector), self.builder
        self._check_run(index, raw.type.count // self._vector(1).count, mask)
        if mask is not None:
            how, place = self._masked("scatter" if self._has_gaps else "store", index, raw.type)
            chosen = _stretched(mask, raw.type.count).raw
            call(builder, how, ir.VoidType(), raw, place, INT32(self.part_size), chosen)
        elif self._has_gaps:
            for lane, pointer in enumerate(self._each(index, raw.type.count)):
                builder.store(builder.extract_element(raw, INT32(lane)), pointer)
        else:
            builder.store(raw, self._pointer(index, raw.type), align=self.part_size)

    def stream(self, index: Index, vector: Value) -> None:
        """Write one whole cache line without reading it first or keeping it. See `fence`."""
        self._check_run(index, self.per_line, None)
        builder = self.builder
        store = builder.store(vector.raw, self._pointer(index, vector.raw.type), align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    def fence(self) -> None:
        """Let other threads see what was streamed."""
        self.builder.fence("seq_cst")

    def address(self, index: Index) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self._pointer(index, BYTE), INT64))

    def read(self, index: Index) -> Pixel:
        return [Value(self.builder, self.builder.load(part)) for part in self._parts(index)]

    def write(self, index: Index, pixel: Pixel) -> None:
        for pointer, part in zip(self._parts(index), pixel, strict=True):
            self.builder.store(part.raw, pointer)

    def atomic_add(self, index: Index, pixel: Pixel) -> Pixel:
        """Add to each part atomically, and return what was there."""
        operation = "add" if pixel[0].is_integer else "fadd"
        return [
            part.wrap(self.builder.atomic_rmw(operation, pointer, part.raw, "monotonic"))
            for pointer, part in zip(self._parts(index), pixel, strict=True)
        ]

    def compare_and_swap(self, index: Index, old: Value, new: Value) -> Value:
        """Write the integer `new` atomically if `old` is there, and return what was there."""
        both = self.builder.cmpxchg(self._parts(index)[0], old.raw, new.raw, "seq_cst")
        return old.wrap(self.builder.extract_value(both, 0))

    def prefetch(self, index: Index) -> None:
        """Ask for a line in the second-level cache. A prefetch cannot fault, so any index does."""
        arguments = self._pointer(index, BYTE), INT32(0), INT32(2), INT32(1)
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)

    def _vector(self, pixels: int) -> ir.VectorType:
        return ir.VectorType(self.element, pixels * self.pixel_size // self.part_size)

    def _pointer(self, index: Index, kind: ir.Type) -> ir.Value:
        pointer = self._data
        for position, stride in zip(index, self.strides, strict=False):
            pointer = self.builder.gep(pointer, [(stride * position).raw])
        return self.builder.bitcast(pointer, kind.as_pointer())

    def _parts(self, index: Index) -> list[ir.Value]:
        self._check_run(index, 1, None)
        pointer = self._pointer(index, self.element)
        return [self.builder.gep(pointer, [INT32(part)]) for part in range(self.parts)]

    def _each(self, index: Index, count: int) -> list[ir.Value]:
        pixels = ([*index[:-1], index[-1] + k] for k in range(count // self.parts))
        return [part for pixel in pixels for part in self._parts(pixel)]

    def _masked(self, how: str, index: Index, kind: ir.Type) -> tuple[str, ir.Value]:
        """The name of a masked access, and the pointer or pointers that it takes."""
        name = f"llvm.masked.{how}.{vectors.mangled(kind)}"
        if not self._has_gaps:
            return f"{name}.p0", self._pointer(index, kind)
        steps = self.strides[-1].lanes(self.width) * self.strides[-1] + self.address(index)
        addresses = interleave([steps + part * self.part_size for part in range(self.parts)])
        pointers = ir.VectorType(self.element.as_pointer(), kind.count)
        return f"{name}.v{kind.count}p0", self.builder.inttoptr(addresses.raw, pointers)

    def _widened(self, raw: ir.Value) -> Value:
        """A loaded vector in the type that it is seen as. Packed colours become words."""
        if (kind := self.dtype.base.kind) == "V":
            size, count = self.pixel_size, raw.type.count // self.pixel_size
            order = [n * size + min(k, size - 1) for n in range(count) for k in range(4)]
            raw = shuffle([Value(self.builder, raw)], order).cast(INT32).raw
        elif self.seen != self.element:
            cast = getattr(self.builder, {"i": "sitofp", "u": "uitofp", "f": "fpext"}[kind])
            raw = cast(raw, ir.VectorType(self.seen, raw.type.count))
        return Value(self.builder, raw)

    def _narrowed(self, vector: Value) -> ir.Value:
        """A vector in the type that it is stored as. It rounds as `rounding.converted` does."""
        if self.seen == self.element:
            return vector.raw
        if self.dtype.base.kind == "V":
            kept = [k for k in range(4 * (vector.width or 1)) if k % 4 < self.pixel_size]
            return shuffle([vector.cast(BYTE)], kept).raw
        if self.element == vectors.FLOAT16:
            return vector.to(vectors.FLOAT16).raw
        limits, half = np.iinfo(self.dtype.base), vector.like(BELOW_A_HALF)
        if limits.min:
            vector, half = where(vector == vector, vector, 0), where(vector < 0, -half, half)
        within = vectors.smaller(vectors.larger(vector + half, limits.min), limits.max)
        return within.to(INT32).to(self.element).raw

    def _check_run(self, index: Index, length: int, mask: Value | None) -> None:
        if not CHECKS_BOUNDS:
            return
        places = [size.like(position) for position, size in zip(index, self.shape, strict=True)]
        places[-1] = places[-1].counted(length)
        for position, size in zip(places, self.shape, strict=True):
            outside = (position.spread(length) < 0) | (position >= size)
            with when(anywhere(outside if mask is None else outside & mask)):
                self.builder.ret(INT64(1))


def as_pixel(number: Value | Pixel) -> Pixel:
    return number if isinstance(number, list) else [number]


def interleave(pixel: Pixel) -> Value:
    """One vector from a vector for each part, with each pixel's parts side by side."""
    width = pixel[0].width or 1
    order = [k + part * width for k in range(width) for part in range(len(pixel))]
    return shuffle([join([*pixel, pixel[0]] if len(pixel) == 3 else pixel)], order)


def _stretched(mask: Value, width: int) -> Value:
    return shuffle([mask], [k * mask.raw.type.count // width for k in range(width)])


def separate(vector: Value, parts: int) -> Pixel:
    """Split a vector whose parts are interleaved into a vector for each part."""
    return [shuffle([vector], range(part, vector.width or 1, parts)) for part in range(parts)]


def repeated(number: Value | Pixel, width: int) -> Value:
    """A vector of one pixel, parts interleaved."""
    return interleave([part.spread(width) for part in as_pixel(number)])
