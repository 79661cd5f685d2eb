"""Floating-point arithmetic, in every precision.

An `.approx` instruction on float32 errs by up to as much as a card's does, but not with its very
bits. A multiply and an add are never fused, although a GPU's assembler may fuse them.
"""

import math
import operator
from collections.abc import Callable

from rotadj_emulator._compiler import rounding
from rotadj_emulator._compiler.rounding import FORMATS
from rotadj_emulator._compiler.step import FLOATS, Step, opcode
from rotadj_emulator._llvm import Value, joined, where
from rotadj_emulator._ptx.declarations import F32
from rotadj_emulator._runtime.copies import NAN_FILL

Function = Callable[..., Value]

_WORST_ULPS = {"ex2": 2.06, "rcp": 0.98, "rsqrt": 1.52, "sqrt": 0.94, "tanh": 134, "div": 2}
"""The worst errors that have been measured on a card, or for `div` the manual's bound."""
_TURNS_PER_RADIAN = 0.15915493667125702  # This is 1 / 2 pi in float32.


def _elementwise(step: Step, function: Function, count: int) -> None:
    """Apply a function to each lane, with the modifiers that floating instructions share."""
    element = step.type.lane
    flushes = step.has("ftz") and (element.name != "f64" or step.has("approx"))
    if len(step.operands) != count + 1:
        step.refuse()
    results, operands = [], [step.numbers(x, step.type, flushes) for x in step.operands[1:]]
    for lanes in zip(*operands, strict=True):
        result = function(*lanes)
        result = rounding.flushed(result, element) if flushes else result
        result = where(result <= 0.0, 0.0, result) if step.has("relu") else result
        result = rounding.saturated(result) if step.has("sat") else result
        encode = rounding.encoded if step.opcode == "copysign" else rounding.computed
        results.append(encode(result, element))
    step.result(joined(results))


def _correctly_rounded(step: Step, function: Function, count: int) -> None:
    element, mode = step.type.lane, step.choice("rn", "rz", "rm", "rp") or "rn"
    if element.is_narrow and mode != "rn":  # The assembler takes some, and makes wrong code.
        step.refuse()

    def compute(*operands: Value) -> Value:
        if not element.is_narrow:
            return rounding.directed(mode, function, *operands)
        # Only a fused bfloat16 sum can need more bits than a double has, and be hurt by it.
        needs_care = count == 3 and element.name == "bf16"
        exact = rounding.rounded_to_odd(function, *operands) if needs_care else function(*operands)
        return rounding.rounded(exact, element, mode)

    _elementwise(step, compute, count)


def _approximately(step: Step, function: Function) -> None:
    element = step.type.lane
    step.required("approx")

    def compute(x: Value) -> Value:
        if element.name == "f64" and step.has("ftz"):  # These see, and give, only the high word.
            result = function((x.as_bits() & -(2**32)).as_float())
            high = where(x.is_nan() | result.is_nan(), 0x7FFFFFFF << 32, result.as_bits())
            return (high & -(2**32)).as_float()
        result = function(x.to_float("double"))
        result = _with_an_error(step.opcode, result, x) if element == F32 else result
        if not element.is_narrow:
            return result.to_float(x.type)
        # A card cuts its result short, unless it is all but at the next number, or overflows.
        is_huge = result >= 2.0 ** (FORMATS[element.name].highest_exponent + 1)
        return where(is_huge, math.inf, rounding.rounded(result * (1 + 2.0**-20), element, "rz"))

    _elementwise(step, compute, 1)


def _with_an_error(name: str, exact: Value, operand: Value) -> Value:
    """Move a result, before it is rounded, by the share of a card's error that an operand picks.

    An exact result stays, and a relative error does not pass a power of two, such as 1.
    """
    hashed = operand.as_bits() * 0x9E3779B1
    share = ((hashed ^ hashed >> 15) * 0x85EBCA6B).with_sign(True).to_float("double") * 2.0**-31
    if name in ("sin", "cos"):
        moved = (exact + share * (5 * 2.0**-24)).at_most(1.0).at_least(-1.0)
    else:
        binade = (exact.as_bits() & 0x7FF << 52).as_float()
        error = binade * (_WORST_ULPS.get(name, 1) - 0.5) * 2.0**-23
        if name != "tanh":  # Most results of the others are the nearest float32, or next to it.
            error *= (square := share * share) * square * square
        if name == "lg2":
            moved = exact + share * (error + 2.62 * 2.0**-24)
        else:
            size = (abs(exact) + share * error).at_least(binade).at_most(2.0 * binade)
            moved = size.intrinsic("copysign", exact)
    return where((exact.as_bits() & 2**29 - 1).equals(0), exact, moved)


@opcode("add sub mul", FLOATS)
def arithmetic(step: Step) -> None:
    _correctly_rounded(step, getattr(operator, step.opcode), 2)


@opcode("fma mad", FLOATS)
def fma(step: Step) -> None:
    """Multiply and add. With `.oob`, a factor that is a tensor map's NaN fill gives 0."""

    def fused(a: Value, b: Value, c: Value) -> Value:
        total = a.intrinsic("fma", b, c)
        if not (step.type.is_narrow and step.has("oob")):
            return total
        fill = rounding.decoded(step.code.constant("i16", NAN_FILL), step.type.lane).as_bits()
        return where(a.as_bits().equals(fill) | b.as_bits().equals(fill), 0.0, total)

    _correctly_rounded(step, fused, 3)


@opcode("div", FLOATS)
def div(step: Step) -> None:
    def roughly(a: Value, b: Value) -> Value:
        exact, both = a.to_float("double") / b.to_float("double"), a.as_bits() + 3 * b.as_bits()
        result = _with_an_error("div", exact, both).to_float("float")
        # An approximate division multiplies by the reciprocal, which is 0 for the largest divisors.
        return where(abs(b) > 2.0**126, a * (1.0 / b * 0.0), result) if how == "approx" else result

    if how := step.choice("approx", "full"):
        _elementwise(step, roughly, 2)
    else:
        _correctly_rounded(step, operator.truediv, 2)


@opcode("sin cos lg2 tanh", FLOATS)
def transcendental(step: Step) -> None:
    def compute(x: Value) -> Value:
        if step.opcode in ("sin", "cos"):  # A card counts in turns, cut short to a float32.
            x = ((x * _TURNS_PER_RADIAN).as_bits() & -(2**29)).as_float() * math.tau
        return step.code.call("log2" if step.opcode == "lg2" else step.opcode, "double", x)

    with step.each_lane(enters=False):
        _approximately(step, compute)


def _power_of_two(x: Value) -> Value:
    """2**x to a hundredth of a float32's last place, by Taylor's series."""
    x = x.at_most(200.0).at_least(-200.0)
    # Adding this rounds to an integer, and leaves that in the low bits.
    shifted = x + (1.5 * 2.0**52 + 1023)
    fraction, total = x - (shifted - (1.5 * 2.0**52 + 1023)), x.like(0.0)
    for n in range(8, -1, -1):
        total = total.intrinsic("fmuladd", fraction, math.log(2) ** n / math.factorial(n))
    return total * (shifted.as_bits() << 52).as_float()


_FUNCTIONS: dict[str, Function] = {
    "rcp": lambda x: 1.0 / x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1.0 / x.intrinsic("sqrt"),
    "ex2": _power_of_two,
}


@opcode(" ".join(_FUNCTIONS), FLOATS)
def function_of_one(step: Step) -> None:
    if step.opcode in ("rcp", "sqrt") and not step.has("approx"):
        _correctly_rounded(step, _FUNCTIONS[step.opcode], 1)
    else:
        _approximately(step, _FUNCTIONS[step.opcode])


@opcode("abs neg copysign", FLOATS)
def sign(step: Step) -> None:
    if step.opcode == "copysign":
        _elementwise(step, lambda a, b: b.intrinsic("copysign", a), 2)
    else:
        _elementwise(step, getattr(operator, step.opcode), 1)


def extreme_of(a: Value, b: Value, which: str) -> Value:
    """The `min` or `max` of two floats. A NaN loses to a number, and -0 is less than +0."""
    same = a.as_bits() | b.as_bits() if which == "min" else a.as_bits() & b.as_bits()
    wins = (a < b if which == "min" else a > b) | b.is_nan()
    return where(a.equals(b), same.as_float(), where(wins, a, b))


@opcode("min max", FLOATS)
def extreme(step: Step) -> None:
    def compute(a: Value, b: Value) -> Value:
        if step.has("xorsign") and step.has("abs"):
            sign = (a.as_bits() ^ b.as_bits()).as_float()
            result = extreme_of(abs(a), abs(b), step.opcode).intrinsic("copysign", sign)
        else:
            result = extreme_of(a, b, step.opcode)
        is_nan = a.is_unordered(b) if step.has("NaN") else result.is_nan()
        return where(is_nan, 2 ** (a.bits - 1) - 1, result.as_bits()).as_float()

    _elementwise(step, compute, 2)


@opcode("testp", FLOATS)
def testp(step: Step) -> None:
    (x,), least = step.numbers(step.operands[1], step.type), FORMATS[step.type.name].least_normal
    tests: dict[str, Callable[[], Value]] = {
        "finite": lambda: abs(x) < math.inf,
        "infinite": lambda: abs(x).equals(math.inf),
        "number": lambda: ~x.is_nan(),
        "notanumber": x.is_nan,
        # The manual counts both zeros as normal.
        "normal": lambda: (abs(x) >= least) & (abs(x) < math.inf) | x.equals(0.0),
        "subnormal": lambda: (abs(x) < least) & x.differs(0.0),
    }
    step.result(tests[step.required(*tests)]())
