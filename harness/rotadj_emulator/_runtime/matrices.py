"""The tensor cores, which work on tiles of 8 x 8 results.

A warp holds a matrix in fragments. A lane's number divided by 4 picks a row of A and C, or a
column of B, and the remainder picks a run along the other axis. Here each register is turned first,
so that the 8 rows or columns lie side by side. A row of sums is then half a tile: 8 rows of
results, in each of the 4 even or the 4 odd columns.

The sums have the very bits that a card gives. For each block of products, with C as one more term,
a card aligns all terms to the largest exponent and cuts each some bits below that. It adds them
exactly, and cuts the sum to a float32, or rounds it to a float16. A product's exponent is the sum
of its factors', even if it comes to 2 or more.
"""

from typing import Annotated

from rotadj_emulator._runtime.accesses import Actor
from rotadj_emulator._runtime.barriers import gather
from rotadj_emulator._runtime.filter import load_lanes
from rotadj_emulator._runtime.lanes import fused, select, shuffled, truncated
from rotadj_emulator._runtime.pointers import address_of, copy, noinline
from rotadj_emulator._runtime.records import U1, U2, U4, Record
from rotadj_emulator._runtime.rows import ALL, LANES, ROW32, ROW64, WARP, Floats, Kind, Row
from rotadj_emulator._runtime.state import Machine, Warp, warp_of

A, B, C, D = range(4)
"""The matrices of D = A B + C, as indices."""
MOST_ROWS, MOST_COLUMNS, MOST_SUMS = 64, 256, 128
IN_REGISTERS, DEPTH_FIRST, TRANSPOSED = range(3)
"""Where a factor is: with the lanes, or in shared memory with one axis or the other innermost."""

WIDTH, SIGNED, FINITE, TRUNCATED = 127, 2**11, 2**12, 2**13
"""A format is one word: its width in bits, from bit 7 that of its exponent, and three marks.

A `FINITE` format has no infinity and one NaN. A `TRUNCATED` one ignores its last 13 bits.
"""
FORMATS = {f"{kind}{n}": n | SIGNED * (kind == "s") for kind in "bus" for n in (4, 8, 16, 32, 64)}
FORMATS |= {"f16": 16 | 5 << 7, "bf16": 16 | 8 << 7, "f32": 32 | 8 << 7, "f64": 64 | 11 << 7}
FORMATS |= {"e4m3": 8 | 4 << 7 | FINITE, "e5m2": 8 | 5 << 7, "tf32": 32 | 8 << 7 | TRUNCATED}

_CHUNK, _ROW_BYTES = 16, 4 * WARP
_TURNED = tuple(4 * (n % 8) + n // 8 for n in range(WARP))
_TURNED_BACK = tuple(map(_TURNED.index, range(WARP)))
_HALVES, _MIRRORED = Kind("i16", 2 * WARP), tuple(8 * (n % 8) + n // 8 for n in range(2 * WARP))

MOST_DEPTH = 64
_SINGLES, _DOUBLES = Kind("float", WARP), Kind("double", WARP)
_ROWS, _COLUMNS = tuple(n % 8 for n in range(WARP)), tuple(n // 8 * 2 for n in range(WARP))
_SIGN, _INFINITY, _NAN = -(2**31), 0x7F800000, 0x7FFFFFFF

_LOWEST, _NONE = -133, -1000
"""The lowest exponent that terms are aligned to, and the exponent of a zero."""
_NARROW = 48
"""The exponents of factors whose products can be made in float32."""


class Tile(Record):
    """8 rows of A, or 8 columns of B, side by side for each step of the depth.

    The steps are in the order of the fragments, which is the same within each block for A and B.
    """

    values: Annotated[list[U4], 8 * MOST_DEPTH]
    exponents: Annotated[list[U4], 8 * MOST_DEPTH]
    padding: Annotated[list[U4], 16]


class Shape(Record):
    """What an instruction's name says of its product."""

    rows: U2
    """The rows that one warp holds."""
    columns: U2
    depth: U2
    warps: U2
    formats: Annotated[list[U2], 4]
    """The number formats of A, B, C and D."""
    starts: Annotated[list[U2], 4]
    """Where the registers of each matrix start, in the instruction's list of rows."""
    places: Annotated[list[U1], 2]
    """Where A and B are: `IN_REGISTERS`, `DEPTH_FIRST` or `TRANSPOSED`."""
    is_negated: U1
    saturates: U1
    padding: U4


class Fragments(Record):
    """The rows of an instruction's registers, as offsets from their warp."""

    offsets: Annotated[list[U4], 3 * MOST_SUMS]


class Scratch(Record):
    """The product in hand."""

    a: Annotated[list[Tile], MOST_ROWS // 8]
    b: Annotated[list[Tile], MOST_COLUMNS // 8]
    results: Annotated[list[U1], MOST_SUMS * _ROW_BYTES]
    """One warp's registers of D, until all of C has been read."""
    shape: Shape
    adds: int
    """Whether C is added to the product."""
    descriptors: Annotated[list[int], 2]


def multiply(machine: Machine, site: int, mask: int, rows: Fragments) -> None:
    """Compute D = A B + C, for `mma`, `wmma.mma` and `wgmma`."""
    scratch = Scratch.at(machine.scratch)
    shape = scratch.shape
    if not gather(machine, site, mask, shape.warps):
        return
    first, is_wide = machine.warp.first // WARP // shape.warps * shape.warps, 0
    for matrix in range(2):
        if shape.places[matrix] != IN_REGISTERS:
            is_wide |= _load_factor(machine, site, scratch, matrix)
        else:
            for n in range(shape.warps):
                is_wide |= _lay_out(scratch, matrix, warp_of(machine, first + n), n, rows)
    for n in range(shape.warps):
        _sum_up(machine, warp_of(machine, first + n), n, rows, is_wide)


def _exponent_bits(format: int) -> int:
    """The width of a format's exponent, which is 0 for an integer format."""
    return format >> 7 & 15


def _run(shape: Shape, matrix: int) -> int:
    """How many of a factor's elements one register holds."""
    return max(32 // (shape.formats[matrix] & WIDTH), 1)


def _lay_out(scratch: Scratch, matrix: int, warp: Warp, number: int, rows: Fragments) -> int:
    """Copy one warp's fragment of a factor into the scratch. Return whether it `is_wide`."""
    shape, is_wide = scratch.shape, 0
    tiles = (shape.rows if matrix == A else shape.columns) // 8
    parts = shape.depth // (4 * _run(shape, matrix))
    for tile in range(tiles):
        for part in range(parts):
            register = part * tiles + tile if matrix == A else tile * parts + part
            row = address_of(warp) + rows.offsets[shape.starts[matrix] + register]
            is_wide |= _place(scratch, matrix, number * tiles + tile, part, row)
    return is_wide


@noinline
def _place(scratch: Scratch, matrix: int, number: int, part: int, row: int) -> int:
    """Put the register at `row` into a part of one of a factor's tiles."""
    shape = scratch.shape
    tile = Tile.at(address_of(scratch.a) if matrix == A else address_of(scratch.b), number)
    format, run, is_wide = shape.formats[matrix], _run(shape, matrix), 0
    if format & WIDTH == 64:
        ROW64.store(address_of(tile) + 8 * WARP * part, shuffled(ROW64.load(row), _TURNED))
        return 0
    register, negates = shuffled(ROW32.load(row), _TURNED), shape.is_negated and matrix == A
    for element in range(run):
        place = part * run + element
        if _is_split(shape):
            place = element // 2 * (shape.depth // 8) + 2 * part + element % 2
        is_wide |= _decode(tile, place, register >> element * (format & WIDTH), format, negates)
    return is_wide


def _is_split(shape: Shape) -> bool:
    """Whether this is `mma` on float8: two products of halves, of each register's two pairs."""
    format = shape.formats[A]
    return shape.warps == 1 and format & WIDTH == 8 and _exponent_bits(format) != 0


def _load_factor(machine: Machine, site: int, scratch: Scratch, matrix: int) -> int:
    """Read a factor of `wgmma` from shared memory, as its descriptor lays it out.

    Each eight lanes load the chunks of one register, and a tile has two of those.
    """
    shape, descriptor, is_wide = scratch.shape, scratch.descriptors[matrix], 0
    start, leading = (descriptor & 0x3FFF) << 4, (descriptor >> 16 & 0x3FFF) << 4
    stride, phase = (descriptor >> 32 & 0x3FFF) << 4, descriptor >> 49 & 7
    mode, lanes = -(descriptor >> 62) & 3, LANES
    span, tiles = _CHUNK << mode, (MOST_ROWS if matrix == A else shape.columns) // 8
    machine.signature.kind = Actor.PRODUCT
    for first in range(0, tiles, 2):
        line, part, tile = lanes % 8, lanes // 8 % 2, lanes // 16 + first
        if shape.places[matrix] != TRANSPOSED:
            at = line * span + tile * stride + part * (_CHUNK if mode else leading)
        elif mode:
            at = (tile * _CHUNK & span - 1) + (tile >> mode) * leading + line * span + part * stride
        else:
            at = tile * stride + line * _CHUNK + part * leading
        at += start
        ROW32.store(machine.addresses, at ^ ((at >> 7) - phase & (1 << mode) - 1) << 4)
        chunks = load_lanes(machine, site, ALL if first + 1 < tiles else ALL >> 16)
        for n in range(min(4, 2 * (tiles - first))):
            row = chunks + n * _ROW_BYTES
            if shape.places[matrix] == TRANSPOSED:
                _HALVES.store(machine.others, shuffled(_HALVES.load(row), _MIRRORED))
                row = address_of(machine.others)
            is_wide |= _place(scratch, matrix, first + n // 2, n % 2, row)
    machine.signature.kind = Actor.THREAD
    return is_wide


def _sum_up(machine: Machine, warp: Warp, number: int, rows: Fragments, is_wide: int) -> None:
    """Compute one warp's fragment of the result. A lane has a pair of results in each tile."""
    scratch = Scratch.at(machine.scratch)
    shape, results = scratch.shape, address_of(scratch.results)
    tiles, width = shape.rows // 8, shape.formats[D] & WIDTH
    halves, is_packed = tiles * shape.columns // 4, shape.formats[C] & WIDTH == 16
    for n in range(halves):
        a, b = scratch.a[number * tiles + n // 2 % tiles], scratch.b[n // 2 // tiles]
        row = address_of(warp) + rows.offsets[shape.starts[C] + (n >> is_packed)]
        if width == 64:
            sums = _sum_doubles(a, b, n % 2, shape.depth, shuffled(ROW64.load(row), _TURNED))
            ROW64.store(results + 2 * n * _ROW_BYTES, shuffled(sums, _TURNED_BACK))
        else:
            c = shuffled(ROW32.load(row), _TURNED) & -scratch.adds
            if is_packed:
                c = _to_singles(c >> 16 * (n % 2))
            d = shuffled(_sum(machine, shape, a, b, n % 2, c, is_wide), _TURNED_BACK)
            place = results + (n >> (width == 16)) * _ROW_BYTES
            if width == 16:
                d = ROW32.load(place) | _to_halves(d) << 16 if n % 2 else _to_halves(d)
            ROW32.store(place, d)
    size = max(width, 32) * WARP // 8
    for n in range(halves >> (width == 16)):
        target = address_of(warp) + rows.offsets[shape.starts[D] + n]
        ROW32.store(target, ROW32.load(results + n * size))
        copy(target + _ROW_BYTES, results + n * size + _ROW_BYTES, size - _ROW_BYTES)


def _sum(machine: Machine, shape: Shape, a: Tile, b: Tile, odd: int, c: Row, is_wide: int) -> Row:
    """Half a tile of results, in blocks as deep, and with as many bits, as the card's."""
    width = shape.formats[A] & WIDTH
    if not _exponent_bits(shape.formats[A]):
        return _sum_integers(a, b, odd, shape.depth, c, shape.saturates)
    is_hopper, is_split = machine.architecture >= 90, _is_split(shape)
    block = min((256 if is_hopper else 128) // (16 if is_split else width), shape.depth >> is_split)
    bits = 13 if width == 8 and not is_split else 25 if is_hopper else 24
    is_half, total = shape.formats[D] & WIDTH == 16, c & is_split - 1
    for first in range(0, shape.depth, block):
        total = _sum_floats(a, b, odd, first, first + block, total, bits, is_half, is_wide)
    if is_split:
        return ROW32.view(_SINGLES.view(total) + _SINGLES.view(c))
    return total


def _decode(tile: Tile, place: int, bits: Row, format: int, negates: int) -> int:
    """Put four steps of a factor into a tile. Return whether any value is too wide for float32."""
    width, exponent, at = format & WIDTH, _exponent_bits(format), 4 * WARP * place
    bits <<= 32 - width
    if not exponent:
        whole = bits >> 32 - width & (-1 if format & SIGNED else (1 << width) - 1)
        _SINGLES.store(address_of(tile.values) + at, whole)
        return 0
    size = (bits & (_NAN & ~0x1FFF if format & TRUNCATED else _NAN)) >> 8 - exponent
    bias, field = (1 << exponent - 1) - 1, size >> 23
    is_special = size >= (0x7F << 20 if format & FINITE else (1 << exponent) - 1 << 23)
    finite = _SINGLES.view(size) * _SINGLES.view(ROW32.cast(254 - bias << 23))
    value = select(is_special, size | _INFINITY, ROW32.view(finite))
    ROW32.store(address_of(tile.values) + at, value | (bits ^ -negates) & _SIGN)
    exponents = select(size == 0, _NONE, max(field, 1) - bias)
    ROW32.store(address_of(tile.exponents) + at, exponents)
    return is_special | (size != 0) & (abs(exponents) > _NARROW)


def _to_singles(halves: Row) -> Row:
    size = (halves & 0x7FFF) << 13
    finite = ROW32.view(_SINGLES.view(size) * 2.0**112)
    return select(size >= 0x7C00 << 13, size | _INFINITY, finite) | halves << 16 & _SIGN


def _to_halves(singles: Row) -> Row:
    """The nearest float16 of each float32."""
    size = _SINGLES.view(singles & _NAN)
    rounded = _SINGLES.cast(_nearest_half(_DOUBLES.cast(size)))
    halves = min(ROW32.view(rounded * 2.0**-112) >> 13, 0x7C00) | singles >> 16 & 0x8000
    return select(singles & _NAN > _INFINITY, 0x7FFF, halves)


def _nearest_half(value: Floats) -> Floats:
    # Adding a large number and taking it off again rounds to that number's last place.
    binade = min(max(ROW64.view(value) & 0x7FF << 52, 1023 - 14 << 52), 1023 + 16 << 52)
    large = _DOUBLES.view(binade + (42 << 52)) * 1.5
    rounded = value + large - large
    return select(abs(rounded) > 65504.0, rounded * 2.0**1023, rounded)


def _of_a(kind: Kind, steps: object, step: int) -> Row:
    return shuffled(Kind(kind.type, 8).load(address_of(steps) + 8 * kind.size * step), _ROWS)


def _of_b(kind: Kind, steps: object, step: int, odd: int) -> Row:
    at = address_of(steps) + kind.size * (8 * step + odd)
    return shuffled(Kind(kind.type, 8).load(at), _COLUMNS)


def _product(kind: Kind, a: Tile, b: Tile, odd: int, step: int) -> Floats:
    left = kind.cast(_of_a(_SINGLES, a.values, step))
    return left * kind.cast(_of_b(_SINGLES, b.values, step, odd))


def _terms(kind: Kind, a: Tile, b: Tile, odd: int, first: int, last: int, scale: Floats) -> Row:
    """The sum of a block's products, each scaled and cut to an integer."""
    total = ROW32.cast(0)
    for step in range(first, last, 2):
        total += ROW32.cast(_product(kind, a, b, odd, step) * scale)
        total += ROW32.cast(_product(kind, a, b, odd, step + 1) * scale)
    return total


def _power(exponents: Row) -> Floats:
    return _DOUBLES.view(ROW64.cast(exponents + 1023) << 52)


def _sum_floats(
    a: Tile, b: Tile, odd: int, first: int, last: int, c: Row, bits: int, is_half: int, is_wide: int
) -> Row:
    """One block's sums, with `bits` kept below the largest term. C and the result are float32."""
    size = c & _NAN
    top = select(size == 0, _LOWEST, max((size >> 23) - 127, -14 if is_half else -126))
    for step in range(first, last, 2):
        top = max(top, _of_a(ROW32, a.exponents, step) + _of_b(ROW32, b.exponents, step, odd))
        next = step + 1
        top = max(top, _of_a(ROW32, a.exponents, next) + _of_b(ROW32, b.exponents, next, odd))
    if is_wide:
        return _sum_wide(a, b, odd, first, last, c, top, bits, is_half)
    # Below this exponent all products are zero, so their scale does not matter.
    scale = _SINGLES.view(127 + bits - max(top, -2 * _NARROW) << 23)
    total = _finished(_terms(_SINGLES, a, b, odd, first, last, scale), c, top, bits, is_half)
    special = select(size > _INFINITY, _NAN, c)
    return select(size >= _INFINITY, special, ROW32.view(_SINGLES.cast(total)))


def _finished(terms: Row, c: Row, top: Row, bits: int, is_half: int) -> Floats:
    """A block's sum with C, in the result's precision."""
    scaled = _DOUBLES.cast(_SINGLES.view(c)) * _power(bits - top)
    total = (_DOUBLES.cast(terms) + truncated(scaled)) * _power(top - bits)
    if is_half:
        return _nearest_half(total)
    return _DOUBLES.view(ROW64.view(total) & -1 << 52 - min(bits, 23))


@noinline
def _sum_wide(
    a: Tile, b: Tile, odd: int, first: int, last: int, c: Row, top: Row, bits: int, is_half: int
) -> Row:
    """The sums of factors that may be huge, tiny, infinite or NaN."""
    terms = _terms(_DOUBLES, a, b, odd, first, last, _power(bits - top))
    total = truncated(_finished(terms, c, top, bits, is_half) * 2.0**149) * 2.0**-149
    plain = _DOUBLES.cast(_SINGLES.view(c))
    for step in range(first, last):
        plain += _product(_DOUBLES, a, b, odd, step)
    total = select(plain - plain == 0.0, total, plain)
    return select(plain != plain, _NAN, ROW32.view(_SINGLES.cast(total)))


@noinline
def _sum_integers(a: Tile, b: Tile, odd: int, depth: int, c: Row, saturates: int) -> Row:
    products = _SINGLES.cast(0)  # Sums of so few bytes are exact.
    for step in range(depth):
        products += _product(_SINGLES, a, b, odd, step)
    total = ROW64.cast(ROW32.cast(products)) + ROW64.cast(c)
    return ROW32.cast(max(min(total, 2**31 - 1), -(2**31)) if saturates else total)


@noinline
def _sum_doubles(a: Tile, b: Tile, odd: int, depth: int, c: Row) -> Row:
    """A chain of fused multiply-adds. The tiles hold doubles, and no exponents."""
    total = _DOUBLES.view(c)
    for step in range(depth):
        total = fused(_of_a(_DOUBLES, a, step), _of_b(_DOUBLES, b, step, odd), total)
    return ROW64.view(total)
