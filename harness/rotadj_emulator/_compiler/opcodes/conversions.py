"""`cvt`, between any two of the integer and floating types."""

from functools import partial

from rotadj_emulator._compiler import rounding
from rotadj_emulator._compiler.opcodes.integers import clamped
from rotadj_emulator._compiler.rounding import FORMATS, TO_INTEGER
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._llvm import Value, joined, where
from rotadj_emulator._ptx.declarations import B32, F32, S32, Type


@opcode("cvt")
def cvt(step: Step) -> None:
    """Convert between types. With two sources, the first makes the high half of a packed pair."""
    if len(step.types) != 2:
        step.refuse()
    target, source = step.types
    sources = step.operands[:0:-1]
    if len(sources) * (source.bits // source.lane.bits) != target.bits // target.lane.bits:
        step.refuse()
    if source.kind == "f":
        # A card's conversion to a half keeps a subnormal source, in spite of `.ftz`.
        flushes = step.has("ftz") and source == F32 and target.name != "f16"
        mode = step.choice("rni", "rzi", "rmi", "rpi")
        numbers = [x for operand in sources for x in step.numbers(operand, source, flushes)]
        numbers = [x.intrinsic(TO_INTEGER[mode[:2]]) if mode else x for x in numbers]
    else:
        numbers = [step.read(operand, source) for operand in sources]
    convert = _to_float if target.kind == "f" else _to_integer
    results = [convert(step, x, source.lane, target.lane) for x in numbers]
    step.result(joined(results) if len(results) > 1 else results[0])


@opcode("cvt.pack")
def pack(step: Step) -> None:
    """Saturate two integers into the low bits, and fill the rest from a third operand."""
    step.required("sat")
    name = step.choice("u2", "s2") or step.types[0].name
    target = Type(name, name[0], int(name[1:]))
    pair = joined([clamped(step.source(n, S32), target) for n in (2, 1)]).resized(32)
    step.result(pair if target.bits == 16 else pair | step.source(3, B32) << 2 * target.bits)


def _to_integer(step: Step, x: Value, source: Type, target: Type) -> Value:
    saturates, bits = step.has("sat"), target.bits
    if not x.is_float:
        if saturates:
            return clamped(x.resized(2 * max(x.bits, bits)).with_sign(True), target)
        return x.resized(bits).with_sign(target.signed)
    result = x.to_integer(bits, target.signed)
    return where(x.is_nan(), 1 << bits - 1, result) if 64 in (source.bits, bits) else result


def _to_float(step: Step, x: Value, source: Type, target: Type) -> Value:
    mode = step.choice(*TO_INTEGER) or "rn"
    if not x.is_float:
        # The wider type holds every such integer, so that there is only one rounding.
        x = x.to_float("x86_fp80" if source.bits == 64 else "double")
    convert = partial(Value.to_float, type="float" if target == F32 else "double")
    if target.is_narrow:
        x = rounding.rounded_to_odd(convert, x) if x.bits > 64 else convert(x)
        x = rounding.rounded(x, target, mode)
    elif mode == "rna":
        step.refuse()
    else:
        x = rounding.directed(mode, convert, x)
    x = rounding.flushed(x, target) if step.has("ftz") and target == F32 else x
    x = where(x <= 0.0, 0.0, x) if step.has("relu") else x
    if step.has("satfinite"):
        x = x.at_most(FORMATS[target.name].largest).at_least(-FORMATS[target.name].largest)
    # A card widens a bfloat16, and narrows a double, with the payload of its NaN.
    is_computed = source.name in ("f16", "f32") or (source.name == "bf16" and step.has("ftz"))
    is_copy = source == target and not (step.has("ftz") or step.choice("rni", "rzi", "rmi", "rpi"))
    x = rounding.saturated(x) if step.has("sat") else x
    return (rounding.computed if is_computed and not is_copy else rounding.encoded)(x, target)
