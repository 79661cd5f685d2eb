"""Integer arithmetic."""

import operator
from collections.abc import Callable

from rotadj_emulator._compiler.step import INTEGERS, Step, opcode
from rotadj_emulator._llvm import Value, joined, where
from rotadj_emulator._ptx.declarations import B32, TYPES, Type


def clamped(x: Value, type: Type) -> Value:
    """Clamp a signed value of more bits to the range of `type`."""
    low = -(2 ** (type.bits - 1)) if type.signed else 0
    return x.at_least(low).at_most(low + 2**type.bits - 1).resized(type.bits).with_sign(type.signed)


def _sum(step: Step, a: Value, b: Value, subtracts: bool = False) -> None:
    """The last step of `add`, `sub` and `mad`, with their saturation and their carries."""
    takes_carry, gives_carry, saturates = step.opcode[-1] == "c", step.has("cc"), step.has("sat")
    bits = a.bits
    if takes_carry or gives_carry or saturates:
        a, b = (x.with_sign(saturates).resized(2 * bits) for x in (a, b))
    if takes_carry:
        b += step.load(step.in_warp("carry"), 1).resized(2 * bits)
    total = a - b if subtracts else a + b
    if gives_carry:
        step.store(step.in_warp("carry"), (total >> bits).resized(1))
    step.result(clamped(total, step.type) if saturates else total.resized(bits))


@opcode("add addc sub subc", INTEGERS)
def add(step: Step) -> None:
    a, b = step.sources(2)
    _sum(step, a, b, step.opcode.startswith("sub"))


def _product(step: Step) -> Value:
    a, b = step.source(1), step.source(2)
    part, bits = step.required("lo", "hi", "wide"), a.bits
    if step.opcode.endswith("24"):
        a, b = (x.resized(24).resized(64) for x in (a, b))
        return (a * b >> 16 * (part == "hi")).resized(32)
    if part == "lo":
        return a * b
    whole = a.resized(2 * bits) * b.resized(2 * bits)
    return whole if part == "wide" else (whole >> bits).resized(bits)


@opcode("mul mul24", INTEGERS)
def mul(step: Step) -> None:
    step.result(_product(step))


@opcode("mad madc mad24", INTEGERS)
def mad(step: Step) -> None:
    product = _product(step)
    _sum(step, product, step.source(3, TYPES[f"{step.type.kind}{product.bits}"]))


@opcode("div rem", INTEGERS)
def div(step: Step) -> None:
    """Divide, or take a remainder. A zero divisor, which the manual leaves open, gives all ones."""
    a, b = step.sources(2)
    negates = b.equals(-1) if b.signed else b.equals(1)
    divisor = where(b.equals(0) | negates, 1, b)
    if a.bits < 64:  # The host divides vectors only of floats, and a double is exact enough.
        whole = a.to_float("double") / divisor.to_float("double")
        quotient = whole.convert("fptosi" if a.signed else "fptoui", a.type)
    else:
        quotient = a / divisor
    result = where(negates, a * b, quotient) if step.opcode == "div" else a - quotient * divisor
    step.result(where(b.equals(0), -1, result))


@opcode("abs neg", INTEGERS)
def sign(step: Step) -> None:
    step.result(getattr(operator, step.opcode)(*step.sources(1)))


def _extreme(step: Step, a: Value, b: Value) -> Value:
    chosen = a.at_most(b) if step.opcode == "min" else a.at_least(b)
    return chosen.at_least(0) if step.has("relu") else chosen


@opcode("min max", INTEGERS)
def extreme(step: Step) -> None:
    step.result(_extreme(step, *step.sources(2)))


@opcode("add min max", "-")
def of_pairs(step: Step) -> None:
    """Add, or take the extreme of, two pairs of 16-bit integers. The pair's type is a modifier."""
    signed, results = step.required("s16x2", "u16x2") == "s16x2", []
    for halves in zip(*(step.source(n, B32).split(2) for n in (1, 2)), strict=True):
        a, b = (each.with_sign(signed) for each in halves)
        results.append(a + b if step.opcode == "add" else _extreme(step, a, b))
    step.result(joined(results))


@opcode("sad", INTEGERS)
def sad(step: Step) -> None:
    a, b, c = step.sources(3)
    step.result(c + where(a < b, b - a, a - b))


_VIDEO: dict[str, Callable[[Value, Value], Value]] = {
    "vadd": Value.__add__,
    "vsub": Value.__sub__,
    "vavrg": lambda a, b: where(a + b < 0, a + b, a + b + 1) >> 1,
    "vabsdiff": lambda a, b: abs(a - b),
    "vmin": Value.at_most,
    "vmax": Value.at_least,
}


@opcode(" ".join(name + count for name in _VIDEO for count in "24"), INTEGERS)
def video(step: Step) -> None:
    """Work on the halves or the bytes of two words, and pack the results or add them to a third."""
    if len(step.types) != 3:
        step.refuse()
    count, (target, *types) = int(step.opcode[-1]), step.types
    left, right = (
        [part.resized(32).with_sign(True) for part in step.source(n, type).split(count)]
        for n, type in enumerate(types, start=1)
    )
    results = list(map(_VIDEO[step.opcode[:-1]], left, right))
    element = TYPES[f"{target.kind}{32 // count}"]
    if step.has("add"):
        step.result(sum(results, step.source(3)))
    else:
        parts = [clamped(x, element) if step.has("sat") else x for x in results]
        step.result(joined([x.resized(element.bits) for x in parts]))


@opcode("dp4a dp2a", INTEGERS)
def dot_product(step: Step) -> None:
    count = int(step.opcode[2])
    first = 2 * (count == 2 and step.required("lo", "hi") == "hi")
    left = step.source(1, step.types[0]).split(count)
    right = step.source(2, step.types[1]).split(4)[first:]
    products = (a.resized(32) * b.resized(32) for a, b in zip(left, right, strict=False))
    step.result(sum(products, step.source(3, B32)))
