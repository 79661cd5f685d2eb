"""Small squares of pixels, one for each lane, in flat buffers whose rows are `pitch` apart.

Each lane's memory moves 128 bits at a time, and is transposed to or from the lanes in registers.
That beats gather and scatter instructions, which are slow on most CPUs.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from rotadj._backends.cpu.control import barrier, opaque
from rotadj._backends.cpu.memory import Buffer, Pixel, interleave, separate
from rotadj._backends.cpu.native import PROCESSOR
from rotadj._backends.cpu.scratch import on_stack
from rotadj._backends.cpu.vectors import INT32, INT64, Value, join, shuffle, size_of, where

CHUNK_BYTES = 16
"""The bytes that a lane moves at once. Shuffles within 128 bits are the cheap ones on every CPU."""
CORNERS_AT_ONCE = 8
LOADS_PAIRS = PROCESSOR in ("znver1", "znver2", "znver3")
"""Whether to load two numbers at a time. These processors pay more for wide, unaligned loads."""

Window = list[list[Pixel]]
Rows = Iterator[list[Pixel]]
"""A window that is loaded as each row is used, since all of a large one overflows the registers."""


class Separable(NamedTuple):
    """A large window, as the factors of its rows and of its columns."""

    lines: list[Pixel]
    weights: list[Value]
    spares: bool
    """Whether a column of no weight must get nothing, not even a NaN."""


def read_corners(table: Buffer, start: Value, count: int) -> Iterator[Value]:
    """Load each lane's corner from a table, two in one word, since loads are what is scarce.

    They come a few at a time: early, so that no load waits, but no more than registers hold.
    """
    for first in range(0, count, CORNERS_AT_ONCE):
        lanes = range(first, min(first + CORNERS_AT_ONCE, count), 2)
        for word in [table.load([start + lane], 2).as_word() for lane in lanes]:
            yield from (opaque(word.to(INT32).to(INT64)), opaque(word >> 32))


def read_windows(patch: Buffer, corners: Iterable[Value], side: int, pitch: int) -> Rows:
    """Load the `side` x `side` pixels from each corner, which is counted in parts.

    It loads, and drops, up to three more parts in a row.
    """
    count, flat = side * patch.parts, patch.parted()
    pair = 2 if LOADS_PAIRS else CHUNK_BYTES // patch.part_size
    size = 1 if count == 1 else 4 if count > 2 and patch.part_size < 8 else pair
    corners = list(corners)
    for row in range(side):
        run: list[Value] = []
        for column in range(0, count, size):
            offset = row * pitch * patch.parts + column
            run += _by_place([flat.load([corner + offset], size) for corner in corners], size)
        yield [run[k : k + patch.parts] for k in range(0, count, patch.parts)]
        if side > 2:
            barrier(patch.builder)


class Cells(NamedTuple):
    """Sums of windows, filed under each window's corner.

    Windows that overlap in part would stall the CPU, which cannot forward such a store to the next
    load. So each corner has a cell of its own, with a slot for each tap of a block of the window.
    """

    side: int
    pitch: int

    @property
    def slots(self) -> int:
        return 1 if self.side == 1 else 4

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns of the block that one cell holds. A larger window has several."""
        return (self.side, self.side) if self.side <= 2 else (1, 4)

    def add(self, cells: Buffer, corners: Iterable[Value], window: Window | Separable) -> None:
        """Add each lane's window to the cells at its corner."""
        if isinstance(window, Separable):
            self._add_products(cells, corners, window)
            return
        rows, columns = self.block
        nothing = [part.like(0).spread(part.width) for part in window[0][0]]
        blocks = {}
        for top, left in product(range(0, self.side, rows), range(0, self.side, columns)):
            lines = [[*line[left:], *[nothing] * 3][:columns] for line in window[top : top + rows]]
            parts = [part for line in lines for pixel in line for part in pixel]
            blocks[top * self.pitch + left] = by_lane(parts, fenced=True)
        # One lane after the other, or the order of a sum would depend on where a vector starts.
        for lane, corner in enumerate(corners):
            for offset, terms in blocks.items():
                index = [corner + offset * self.slots]
                cells.store(index, cells.load(index, self.slots) + terms[lane])

    def _add_products(self, cells: Buffer, corners: Iterable[Value], window: Separable) -> None:
        """Do `add`, but transpose only the factors, and multiply those lane by lane."""
        (lines, weights, spares), parts = window, cells.parts
        lanes, nothing = weights[0].width or 1, weights[0].like(0).spread(weights[0].width)
        # A number is loaded into all lanes for nothing, where a shuffle would take a turn.
        table = on_stack(cells.builder, len(lines) * lanes * parts, cells.dtype).parted()
        for row, pixel in enumerate(lines):
            table.store([row * lanes * parts], interleave(pixel))
        barrier(cells.builder, clobbers=table.address([]))
        padded = [*weights, nothing, nothing]
        blocks = [by_lane(padded[k : k + 4], fenced=True) for k in range(0, self.side, 4)]
        for lane, corner in enumerate(corners):
            for row, (k, block) in product(range(self.side), enumerate(blocks)):
                weight = shuffle([block[lane]], [n // parts for n in range(4 * parts)])
                own = table.load([(row * lanes + lane) * parts], parts)
                own = shuffle([own], [*range(parts)] * 4)
                index = [corner + (row * self.pitch + 4 * k) * self.slots]
                term = weight * (where(weight == 0, 0, own) if spares else own)
                cells.store(index, cells.load(index, self.slots) + term)

    def take(self, cells: Buffer, corner: Value) -> Value:
        """Sum the slots that stand for each pixel of a vector. The result's parts are interleaved.

        It clears the cells that no pixel to the right or below needs, which is free at this point.
        """
        total, (rows, columns) = self._total(cells, corner), self.block
        spent = corner - ((rows - 1) * self.pitch + columns - 1)
        cells.store([spent * self.slots], total.like(0).spread(self.slots * (total.width or 1)))
        return total

    def _total(self, cells: Buffer, corner: Value) -> Value:
        if self.slots == 1:
            return cells.load([corner])
        # A pixel's slot 0 lies three past its slot 1, which is in the cell before. So do 2 and 3.
        down, across = divmod(2, self.block[1])
        one, three = (corner - 1) * 4 + 1, (corner - (down * self.pitch + across + 1)) * 4 + 3
        sums = cells.load([one], 4 * cells.width) + cells.load([three], 4 * cells.width)
        # Adding them in this order keeps the shuffles within 128 bits, but for one at the end.
        groups = cells.width // 4 if cells.pixel_size == 4 else 1
        order = sorted(range(cells.width), key=lambda pixel: pixel % groups)
        first, last = (_pixels(sums, [4 * k + at for k in order], cells.parts) for at in (0, 3))
        return _pixels((first + last).fenced(), map(order.index, range(cells.width)), cells.parts)


def by_lane(vectors: list[Value], fenced: bool = False) -> list[Value]:
    """Transpose vectors into one for each lane, of what they all hold in that lane.

    With no fence, LLVM cuts the vectors up first, and then shuffles each piece on its own.
    """
    size = min(len(vectors), CHUNK_BYTES // size_of(vectors[0].element))
    squares = [_transpose(vectors[k : k + size]) for k in range(0, len(vectors), size)]
    if fenced:
        squares = [[row.fenced() for row in square] for square in squares]
    return [
        join([shuffle([square[k]], range(first, first + size)) for square in squares])
        for first in range(0, vectors[0].width or 1, size)
        for k in range(size)
    ]


def side_by_side(vectors: list[Value], parts: int) -> Value:
    """Vectors of pixels from several images as one, with all that belongs to a place together."""
    if len(vectors) == 1:
        return vectors[0]
    return join(by_lane([part for vector in vectors for part in separate(vector, parts)]))


def _by_place(chunks: list[Value], size: int) -> list[Value]:
    """Transpose each lane's chunk of `size` numbers into a vector for each place in a chunk."""
    if size != 2 or size_of(chunks[0].element) == 8:
        return _transpose([join(chunks[k::size]) for k in range(size)])
    halves = [join([c for k, c in enumerate(chunks) if k & 2 == half]) for half in (0, 2)]
    order = [k // 4 * 4 + k % 2 * 2 + k % 4 // 2 * len(chunks) for k in range(len(chunks))]
    return [shuffle(halves, [k + place for k in order]) for place in (0, 1)]


def _pixels(vector: Value, order: Iterable[int], parts: int) -> Value:
    return shuffle([vector], [pixel * parts + part for pixel in order for part in range(parts)])


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose each square of `len(rows)` elements by as many rounds of zipping as it has bits."""
    size, width = len(rows), rows[0].width or 1
    half = size // 2

    def zipped(pair: Sequence[Value], first: int) -> Value:
        picks = [k for k in range(width) if first <= k % size < first + half]
        return shuffle(pair, [k + side for k in picks for side in (0, width)])

    for _ in range(size.bit_length() - 1):
        rows = [zipped(rows[k::half], first) for k in range(half) for first in (0, half)]
    return rows
