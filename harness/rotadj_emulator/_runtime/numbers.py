"""The number formats that a tensor core or a bulk reduction knows.

A format is one word: its width in bits, the width of its exponent, and three marks.
"""

from rotadj_emulator._runtime.pointers import noinline
from rotadj_emulator._runtime.rows import BITS64, Kind

WIDTH, EXPONENT_SHIFT = 127, 7
"""The mask of a format's width, and the position of its exponent's width."""
SIGNED, FINITE, TRUNCATED = 2**11, 2**12, 2**13
"""A format's marks.

A `FINITE` format has no infinity and one NaN. A `TRUNCATED` one ignores its last 13 bits.
"""

FORMATS = {
    **{f"{kind}{n}": n | SIGNED * (kind == "s") for kind in "bus" for n in (4, 8, 16, 32, 64)},
    "f16": 16 | 5 << 7, "bf16": 16 | 8 << 7, "f32": 32 | 8 << 7, "f64": 64 | 11 << 7,
    "e4m3": 8 | 4 << 7 | FINITE, "e5m2": 8 | 5 << 7, "tf32": 32 | 8 << 7 | TRUNCATED,
}  # fmt: skip

_DOUBLE = Kind("double")


def exponent_bits(format: int) -> int:
    """The width of a format's exponent, which is 0 for an integer format."""
    return format >> EXPONENT_SHIFT & 15


def whole(bits: int, format: int) -> int:
    """The integer that some bits stand for in an integer format."""
    spare = 64 - (format & WIDTH)
    return bits << spare >> spare if format & SIGNED else bits


@noinline
def decoded(bits: int, format: int) -> float:
    """The number that some bits stand for in one of IEEE's formats, or as a bfloat16."""
    width, exponent = format & WIDTH, exponent_bits(format)
    if width == 64:
        return _DOUBLE.view(bits)
    fraction, sign = width - 1 - exponent, bits >> width - 1 << 63
    size = bits & (1 << width - 1) - 1
    if size >> fraction == (1 << exponent) - 1:
        return _DOUBLE.view(sign | 0x7FF << 52 | size << 52 - fraction)
    bias = (1 << exponent - 1) - 1
    return _DOUBLE.view(sign | size << 52 - fraction) * _DOUBLE.view(2046 - bias << 52)


@noinline
def encoded(number: float, format: int) -> int:
    """The bits of such a format's nearest value to a number, with ties to even."""
    width, exponent, bits = format & WIDTH, exponent_bits(format), BITS64.view(number)
    if width == 64:
        return bits
    fraction, size = width - 1 - exponent, bits & 2**63 - 1
    if size > 0x7FF << 52:
        return (1 << width - 1) - 1
    biased = (size >> 52) - 1024 + (1 << exponent - 1)
    shift, digits = min(52 - fraction + max(1 - biased, 0), 60), size & 2**52 - 1 | 2**52
    digits = digits + (1 << shift - 1) - 1 + (digits >> shift & 1) >> shift
    size = min((max(biased, 1) - 1 << fraction) + digits, (1 << exponent) - 1 << fraction)
    return (bits < 0) << width - 1 | size
