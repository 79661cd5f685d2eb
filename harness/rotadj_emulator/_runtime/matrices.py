"""The tensor cores. The last thread to arrive makes the whole product, in double precision.

A warp holds a matrix in fragments. A lane's number divided by 4 picks a row of A and C, or a
column of B, and the remainder picks a run along the other axis.
"""

from typing import Annotated

from rotadj_emulator._runtime.copies import CHUNK, act_as
from rotadj_emulator._runtime.fibers import report
from rotadj_emulator._runtime.numbers import WIDTH, decoded, encoded
from rotadj_emulator._runtime.pointers import (
    address_of,
    copy,
    rarely,
    read_bytes,
    thread_of,
    write_bytes,
)
from rotadj_emulator._runtime.records import U1, U2, Record
from rotadj_emulator._runtime.sanitizer import access
from rotadj_emulator._runtime.state import (
    MOST_THREADS,
    WARP,
    WARP_GROUP,
    Actor,
    Block,
    Machine,
    Request,
    Thread,
)
from rotadj_emulator._runtime.threads import gather

A, B, C, D = range(4)
"""The matrices of D = A B + C, as indices."""
MOST_ROWS, MOST_COLUMNS, MOST_DEPTH = 64, 256, 64
IN_REGISTERS, DEPTH_FIRST, TRANSPOSED = range(3)
"""Where a factor is: with the lanes, or in shared memory with one axis or the other innermost."""


class Shape(Record):
    """What an instruction's name says of its product."""

    rows: U2
    """The rows that one warp holds."""
    columns: U2
    depth: U2
    width: U2
    """The number of threads that take part."""
    formats: Annotated[list[U2], 4]
    """The number formats of A, B, C and D."""
    places: Annotated[list[U1], 2]
    """Where A and B are: `IN_REGISTERS`, `DEPTH_FIRST` or `TRANSPOSED`."""
    is_negated: U1
    saturates: U1
    padding: Annotated[list[U1], 4]


class Fragments(Record):
    """One thread's operands of a product. The result takes the place of C."""

    shape: Shape
    adds: int
    """Whether C is added to the product."""
    descriptors: Annotated[list[int], 2]
    a: Annotated[list[U1], 64]
    b: Annotated[list[U1], 64]
    c: Annotated[list[U1], 512]


class Scratch(Record):
    """The two whole factors of a product, as doubles.

    Each row of A and each column of B lies along the depth.
    """

    a: Annotated[list[float], MOST_ROWS * MOST_DEPTH]
    b: Annotated[list[float], MOST_COLUMNS * MOST_DEPTH]


def _count(shape: Shape, matrix: int) -> int:
    """How many of a matrix's elements each lane holds."""
    across = shape.columns if matrix == B else shape.rows
    return across * (shape.columns if matrix == C else shape.depth) // WARP


@rarely
def _position(shape: Shape, matrix: int, lane: int, element: int) -> int:
    """Where an element of a lane's fragment lies in its matrix.

    The row, or the column of B, is in the bits from 16 up, and the other axis is below.
    """
    group, place, tiles = lane // 4, lane % 4, shape.rows // 8
    if matrix == C:
        pair = element // 2
        return group + 8 * (pair % tiles) << 16 | 8 * (pair // tiles) + 2 * place + element % 2
    run = max(32 // (shape.formats[matrix] & WIDTH), 1)
    register, parts = element // run, shape.depth // (4 * run)
    tile = register % tiles if matrix == A else register // parts
    part = register // tiles if matrix == A else register % parts
    return group + 8 * tile << 16 | (4 * part + place) * run + element % run


def _element(address: int, number: int, format: int) -> float:
    """One element of a packed array, as a double."""
    bits = format & WIDTH
    if bits < 8:
        return decoded(read_bytes(address + number // 2, 1) >> number % 2 * 4 & 15, format)
    return decoded(read_bytes(address + number * bits // 8, bits // 8), format)


def multiply(machine: Machine, site: int, own: Fragments) -> int:
    """Compute D = A B + C, for `mma`, `wmma.mma` and `wgmma`. Each sum is rounded once."""
    shape, scratch, block = own.shape, Scratch.at(machine.scratch), Block.at(machine.block)
    if not gather(machine, site, shape.width, address_of(own)):
        return 0
    first = Thread.at(machine.thread).index // shape.width * shape.width
    machine.signature.actor = Actor.PRODUCT * MOST_THREADS + first // WARP_GROUP
    for matrix in range(2):
        lines = address_of(scratch.a) if matrix == A else address_of(scratch.b)
        if shape.places[matrix] == IN_REGISTERS:
            for n in range(shape.width):
                given = Fragments.at(thread_of(block, first + n).offer)
                _lay_out(given, matrix, n, lines)
        else:
            _load_factor(machine, site, own, matrix, lines)
    act_as(machine, Actor.THREAD)
    for n in range(shape.width):
        _sum_up(scratch, Fragments.at(thread_of(block, first + n).offer), n)
    return 0


class _Double(Record):
    value: float


def _lay_out(own: Fragments, matrix: int, thread: int, lines: int) -> None:
    """Copy one thread's fragment of a factor into the scratch matrix at `lines`."""
    shape, registers = own.shape, address_of(own.a) if matrix == A else address_of(own.b)
    for n in range(_count(shape, matrix)):
        at = _position(shape, matrix, thread % WARP, n)
        line = (at >> 16) + thread // WARP * shape.rows
        number = _element(registers, n, shape.formats[matrix])
        _Double.of(lines, line * MOST_DEPTH + (at & 0xFFFF)).value = number


def _load_factor(machine: Machine, site: int, own: Fragments, matrix: int, lines: int) -> None:
    """Read a factor of `wgmma` from shared memory, as its descriptor lays it out."""
    shape, descriptor = own.shape, own.descriptors[matrix]
    format, window = shape.formats[matrix], Block.at(machine.block).shared_window
    start, leading = (descriptor & 0x3FFF) << 4, (descriptor >> 16 & 0x3FFF) << 4
    stride, phase = (descriptor >> 32 & 0x3FFF) << 4, descriptor >> 49 & 7
    mode = -(descriptor >> 62) & 3
    span, run = CHUNK << mode, CHUNK * 8 // (format & WIDTH)
    is_transposed = shape.places[matrix] == TRANSPOSED
    count = MOST_ROWS if matrix == A else shape.columns
    for line in range(0, count, run if is_transposed else 1):
        for k in range(0, shape.depth, 1 if is_transposed else run):
            if not is_transposed:
                at = line % 8 * span + line // 8 * stride + k // run * (CHUNK if mode else leading)
            elif mode:
                inner = line // run * CHUNK
                at = inner % span + inner // span * leading + k % 8 * span + k // 8 * stride
            else:
                at = line // run * stride + k % 8 * CHUNK + k // 8 * leading
            at += start
            at ^= ((at >> 7) - phase & (1 << mode) - 1) << 4
            chunk = access(machine, site, window + at, CHUNK)
            for n in range(run):
                place = line * MOST_DEPTH + k + n * (MOST_DEPTH if is_transposed else 1)
                _Double.of(lines, place).value = _element(chunk, n, format)


def _sum_up(scratch: Scratch, own: Fragments, thread: int) -> None:
    """Compute one thread's fragment of the result."""
    shape, cells = own.shape, address_of(own.c)
    count, width = _count(shape, C), (shape.formats[D] & WIDTH) // 8
    for k in range(count):
        # A result that is wider than C must not overwrite what is still to be read.
        n = count - 1 - k if width * 8 > shape.formats[C] & WIDTH else k
        at = _position(shape, C, thread % WARP, n)
        row = ((at >> 16) + thread // WARP * shape.rows) * MOST_DEPTH
        column, even, odd = (at & 0xFFFF) * MOST_DEPTH, 0.0, 0.0
        for j in range(0, shape.depth, 2):
            even += scratch.a[row + j] * scratch.b[column + j]
            odd += scratch.a[row + j + 1] * scratch.b[column + j + 1]
        total = even + odd
        if shape.is_negated:
            total = -total
        if own.adds:
            total += _element(cells, n, shape.formats[C])
        if shape.saturates:
            total = float(max(min(int(total), 2**31 - 1), -(2**31)))
        write_bytes(cells + n * width, width, encoded(total, shape.formats[D]))


def move_fragment(
    machine: Machine, site: int, own: Fragments, matrix: int, count: int, address: int,
    stride: int, is_transposed: int, stores: int,
) -> int:  # fmt: skip
    """Load or store a fragment, for `wmma`. One with room for more holds its elements twice."""
    shape, lane = own.shape, Thread.at(machine.thread).index % WARP
    width, cells = (shape.formats[matrix] & WIDTH) // 8, address_of(own.c)
    if (address | stride * width) % CHUNK:
        report(machine, Request.BAD_START, site, CHUNK)
    for n in range(count):
        at = _position(shape, matrix, lane, n % _count(shape, matrix))
        line, along = at >> 16, at & 0xFFFF
        offset = along * stride + line if is_transposed else line * stride + along
        if stores:
            copy(address_of(machine.value), cells + n * width, width)
            copy(access(machine, site, address + offset * width, width), cells + n * width, width)
        else:
            copy(cells + n * width, access(machine, site, address + offset * width, width), width)
    return 0
