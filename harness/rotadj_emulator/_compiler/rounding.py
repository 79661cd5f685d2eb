"""Floating-point formats and rounding modes. The narrow formats are computed in doubles."""

import math
from collections.abc import Callable
from typing import NamedTuple

from rotadj_emulator._llvm import Value, where
from rotadj_emulator._ptx.declarations import F32, Type

TO_INTEGER = {"rn": "roundeven", "rna": "round", "rz": "trunc", "rm": "floor", "rp": "ceil"}
"""LLVM's intrinsic for each of PTX's rounding modes."""

_HOST_MODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}


class Format(NamedTuple):
    highest_exponent: int
    fraction_bits: int
    least_normal: float
    largest: float

    @property
    def scale(self) -> float:
        """What a float32 with the same exponent's bits is multiplied by, to give the number."""
        return self.least_normal * 2.0**126


def _ieee(fraction_bits: int, highest_exponent: int) -> Format:
    largest = (2 - 2.0**-fraction_bits) * 2.0**highest_exponent
    return Format(highest_exponent, fraction_bits, 2.0 ** (1 - highest_exponent), largest)


FORMATS = {
    # An e4m3 has no infinity, and uses that exponent for numbers.
    "e4m3": Format(highest_exponent=8, fraction_bits=3, least_normal=2.0**-6, largest=448.0),
    "e5m2": _ieee(2, 15),
    "f16": _ieee(10, 15),
    "bf16": _ieee(7, 127),
    "tf32": _ieee(10, 127),
    "f32": _ieee(23, 127),
    "f64": _ieee(52, 1023),
}


def flushed(x: Value, element: Type) -> Value:
    """Flush a subnormal to a zero of the same sign."""
    if element.is_narrow:
        return where(abs(x) < FORMATS[element.name].least_normal, x * 0.0, x)
    bits, sign = x.as_bits(), 1 << x.bits - 1
    exponent = bits & sign - (1 << FORMATS[element.name].fraction_bits)
    return (bits & where(exponent.equals(0), bits.like(sign), -1)).as_float()


def saturated(x: Value) -> Value:
    """Clamp to [0, 1]. A NaN becomes 0."""
    return where(x > 0.0, x.at_most(1.0), 0.0)


def directed(mode: str, function: Callable[..., Value], *operands: Value) -> Value:
    """Apply one of the host's operations under a rounding mode."""
    if mode == "rn":
        return function(*operands)
    code = operands[0].code

    def pinned(value: Value) -> Value:
        """Pass a value through volatile memory, so LLVM cannot move it across a mode change."""
        cell = code.variable(value.whole_type)
        cell.store(value, volatile=True)
        return cell.load(value.type, value.lanes, volatile=True).with_sign(value.signed)

    code.call("llvm.set.rounding", "void", code.constant("i32", _HOST_MODES[mode]))
    result = pinned(function(*map(pinned, operands)))
    code.call("llvm.set.rounding", "void", code.constant("i32", _HOST_MODES["rn"]))
    return result


def rounded_to_odd(function: Callable[..., Value], *operands: Value) -> Value:
    """Apply an operation, rounding to odd, so that rounding again to a narrow format is right."""
    down, up = (directed(mode, function, *operands) for mode in ("rm", "rp"))
    return where(down.differs(up) & down.as_bits().resized(1), down, up)


def rounded(x: Value, element: Type, mode: str) -> Value:
    """Round a double to a narrow format's precision and range. The result is still a double."""
    format = FORMATS[element.name]
    binade = (x.as_bits() & 0x7FF << 52).as_float().at_least(format.least_normal)
    spacing = binade.at_most(2.0**format.highest_exponent) * 2.0**-format.fraction_bits
    result = (x / spacing).intrinsic(TO_INTEGER[mode]) * spacing
    above = format.largest if mode in ("rz", "rm") else math.inf
    below = -format.largest if mode in ("rz", "rp") else -math.inf
    result = where(result > format.largest, above, where(result < -format.largest, below, result))
    return where(abs(x) < math.inf, result, x)


def decoded(bits: Value, element: Type) -> Value:
    """The number that these bits stand for: a double if its format is narrow."""
    if not element.is_narrow:
        return bits.as_float()
    format, wide = FORMATS[element.name], bits.with_sign(False).resized(32) << 32 - element.bits
    if format.scale != 1:  # The exponent has fewer bits than a float32's.
        rest = (wide & 2**31 - 1) >> 9 + format.fraction_bits - element.bits
        size = rest.as_float() * format.scale
        wide = wide & 2**31 | where(size > format.largest, rest | 0x7F800000, size.as_bits())
    return wide.as_float().to_float("double")


def encoded(x: Value, element: Type) -> Value:
    """The bits of a number that its format holds exactly. A narrow NaN is the canonical one."""
    if not element.is_narrow:
        return x.as_bits()
    format, bits = FORMATS[element.name], x.to_float("float").as_bits()
    if format.scale != 1:
        rest = (abs(bits.as_float()) * (1 / format.scale)).as_bits().at_most(0x7C00 << 13)
        bits = bits & 2**31 | rest << 9 + format.fraction_bits - element.bits
    nan = 0x7FFFE000 if element.name == "tf32" else 2 ** (element.bits - 1) - 1
    return where(x.is_nan(), nan, bits >> 32 - element.bits).resized(element.bits)


def computed(x: Value, element: Type) -> Value:
    """The bits of a result of arithmetic, in which only a double's NaN keeps its payload."""
    bits = encoded(x, element)
    return where(x.is_nan(), 0x7FFFFFFF, bits) if element == F32 else bits
