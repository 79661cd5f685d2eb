"""Moves, loads, stores and atomics."""

from collections.abc import Callable

from rotadj_emulator._compiler.opcodes.accesses import (
    CACHE_HINTS,
    Access,
    address_of,
    checked,
    is_in,
    space_of,
    window,
)
from rotadj_emulator._compiler.opcodes.bits import LOGIC
from rotadj_emulator._compiler.opcodes.copies import store_async
from rotadj_emulator._compiler.opcodes.floats import extreme_of
from rotadj_emulator._compiler.opcodes.ordering import order_of
from rotadj_emulator._compiler.rounding import decoded, encoded, flushed, rounded
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._compiler.values import Value, joined, where
from rotadj_emulator._ptx.body import Offset, Operand
from rotadj_emulator._ptx.declarations import Immediate, Variable
from rotadj_emulator._ptx.types import B64, F32, U32
from rotadj_emulator._runtime.state import (
    ATOMIC,
    COUNTS,
    OBSERVES,
    OVERHANGS,
    READ_ONLY,
    READS,
    SHARED_WINDOW,
    UPDATES,
    VOLATILE,
    WRITES,
)

_UPDATES: dict[str, Callable[..., Value]] = {
    **LOGIC,
    "add": Value.__add__,
    "min": Value.at_most,
    "max": Value.at_least,
    "exch": lambda old, b: b,
    "cas": lambda old, b, c: where(old.equals(b), c, old),
    "inc": lambda old, b: where(old >= b, 0, old + 1),
    "dec": lambda old, b: where(old.equals(0) | (old > b), b, old - 1),
}


def _elements(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def _place(step: Step, operand: Operand, access: int, count: int, needed: int = -1) -> Value:
    """The host's address for an access of `count` elements, once the sanitizer has seen it."""
    frame, space = step.frame, space_of(step)
    step.ignore(*CACHE_HINTS, f"v{count}")
    if not isinstance(operand, Offset):
        step.refuse()
    base, offset = operand
    if isinstance(base, Variable) and base.space == "param":
        if not 0 <= offset <= base.size - count * step.type.size:
            step.refuse()
        return frame.cell(base).advanced(offset)
    if isinstance(base, Variable) and base.space != "reg":
        space = base.space
    elif space == "param" and not frame.body.function.is_kernel:
        space = "local"  # A function's parameter is copied there when its address is taken.
    described = Access(access, count * step.type.size, space, base, needed)
    return checked(step, described, address_of(step, operand, space))


def _ordering(step: Step) -> int:
    """The bits of a load or a store that takes part in synchronisation, as an atomic does."""
    step.ignore("mmio")
    is_strong, order = step.choice("relaxed", "acquire", "release"), order_of(step)
    if step.has("volatile"):
        return (ATOMIC | VOLATILE) * (step.instruction in step.frame.unit.flags.volatile)
    return ATOMIC | order if is_strong else 0


def _hesitate(step: Step, access: int) -> None:
    """Before a write that others may wait for, let them go as far as they can without it."""
    flags = step.frame.unit.flags
    if access & ATOMIC and not access & OBSERVES and flags.may_end_a_wait(step.instruction):
        step.frame.runtime("hesitate", not flags.is_shared(step.instruction))


def _note_change(step: Step, old: Value, new: Value) -> None:
    """Count a changed flag as progress, since it may end another thread's wait."""
    progress = step.frame.in_machine("progress")
    progress.store(progress.load("i64") | old.differs(new).with_sign(False).resized(64))


@opcode("mov")
def mov(step: Step) -> None:
    step.result(*step.sources(1))


@opcode("cvta")
def cvta(step: Step) -> None:
    space = space_of(step)
    if space == "param" and not step.frame.body.function.is_kernel:
        space = "local"
    if step.has("to"):
        step.result(step.source(1).resized(64) - window(step, space))
    elif space == "shared":
        step.result(address_of(step, step.operands[1], space))
    else:
        step.result(step.source(1).resized(64) + window(step, space))


@opcode("isspacep")
def isspacep(step: Step) -> None:
    address = step.source(1, B64)
    space = step.required("global", "local", "shared", "shared::cta", "shared::cluster")
    if space == "global":
        step.result(~(is_in(step, address, "shared::cluster") | is_in(step, address, "local")))
    else:
        step.result(is_in(step, address, space))


@opcode("mapa getctarank")
def in_cluster(step: Step) -> None:
    """Map an address to the same place in another block's shared memory, or to its block's rank."""
    space, own = space_of(step), step.frame.block_field("rank")
    offset = address_of(step, step.operands[1], space) - window(step, "shared")
    rank = (offset + own * SHARED_WINDOW).with_sign(False) / SHARED_WINDOW
    if step.opcode == "getctarank":
        step.result(rank)
    else:
        offset += (step.source(2, U32).resized(64) - rank) * SHARED_WINDOW
        step.result(offset if space else offset + window(step, "shared"))


@opcode("ld ldu")
def ld(step: Step) -> None:
    targets, type = _elements(step.operands[0]), step.type
    address, purposes = step.operands[1], step.frame.purposes
    is_a_guess = targets[0] in purposes.guesses
    overhangs = is_a_guess and len(targets) * type.size == 4
    access = READS | (order := _ordering(step)) | OBSERVES * bool(order) | ATOMIC * is_a_guess
    access |= OVERHANGS * overhangs | READ_ONLY * step.has("nc")
    used = [each in purposes.computed_with or len(targets) == 1 for each in targets]
    needed = sum(2**type.size - 1 << n * type.size for n in range(len(used)) if used[n])
    place = _place(step, address, access, len(targets), 0 if overhangs else needed)
    for n, target in enumerate(targets):
        value = place.advanced(n * type.size).load(f"i{type.bits}")
        step.write(target, value.with_sign(type.signed))


@opcode("st")
def st(step: Step) -> None:
    if step.has("async"):
        return store_async(step)
    values = [step.read(each, step.type) for each in _elements(step.operands[1])]
    _hesitate(step, order := _ordering(step))
    for n, value in enumerate(values if space_of(step) != "param" else ()):
        step.frame.in_machine("value").advanced(n * step.type.size).store(value)
    place = _place(step, step.operands[0], WRITES | order, len(values))
    for n, value in enumerate(values):
        cell = place.advanced(n * step.type.size)
        if order:
            _note_change(step, cell.load(value.type), value)
        cell.store(value)
    return None


@opcode("atom red")
def atom(step: Step) -> None:
    """Update memory atomically. Only one thread runs at a time, so a load and a store will do."""
    if step.has("async"):
        return store_async(step)
    targets, (address, *others) = (
        (step.operands[0], step.operands[1:]) if step.opcode == "atom" else ("_", step.operands)
    )
    name, type = step.required(*_UPDATES), step.type
    operands = [_elements(each) for each in others[: 2 if name == "cas" else 1]]
    step.ignore("noftz")
    # An exchange whose result is dropped is a common way to give memory its first value.
    access = ATOMIC | WRITES | UPDATES | READS * (name != "exch") | order_of(step)
    access |= OBSERVES * any(each in step.frame.purposes.used for each in _elements(targets))
    access |= COUNTS * (name in ("add", "inc", "dec") and others[0] != Immediate(0))
    _hesitate(step, access)
    if overhangs := name == "cas" and type.size == 4:
        expected, desired = (step.read(each[0], type) for each in operands)
        step.frame.in_machine("value").store(expected ^ desired)
    needed = 0 if overhangs else -1
    place = _place(step, address, access | OVERHANGS * overhangs, len(operands[0]), needed)
    for n, lane in enumerate(zip(*operands, strict=True)):
        cell = place.advanced(n * type.size)
        old = cell.load(f"i{type.bits}").with_sign(type.signed)
        values = [step.read(each, type) for each in lane]
        if type.kind == "f":
            new = _float_update(step, name, old, values[0], place)
        else:
            new = _UPDATES[name](old, *values)
        _note_change(step, old, new)
        cell.store(new)
        step.write(targets[n] if isinstance(targets, list) else targets, old)
    return None


def _float_update(step: Step, name: str, old: Value, operand: Value, place: Value) -> Value:
    element = step.type.lane
    if name not in ("add", "min", "max"):
        step.refuse()
    results, count = [], step.type.bits // element.bits
    for pair in zip(old.split(count), operand.split(count), strict=True):
        a, b = (decoded(bits, element) for bits in pair)
        result = a + b if name == "add" else extreme_of(a, b, name)
        if element.is_narrow:
            result = rounded(result, element, "rn")
        elif element == F32:  # Global memory's adder flushes subnormals, and shared memory's not.
            without = flushed(flushed(a, F32) + flushed(b, F32), F32)
            result = where(is_in(step, place, "shared"), result, without)
        results.append(encoded(result, element))
    return joined(results)


@opcode("prefetch prefetchu")
def prefetch(step: Step) -> None:
    step.ignore("global", "local", "const", "param", "tensormap", "L1", "L2")


@opcode("createpolicy")
def createpolicy(step: Step) -> None:
    step.ignore("fractional", "L2::")
    step.result(step.code.word(0))
