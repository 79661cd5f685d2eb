"""Moves, loads, stores and atomics.

A global or generic address is the host's own. Any other is an offset into a window.
"""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

from rotadj_emulator._compiler.opcodes.bits import LOGIC
from rotadj_emulator._compiler.opcodes.floats import extreme_of
from rotadj_emulator._compiler.rounding import decoded, encoded, flushed, rounded
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._compiler.values import Value, joined, where
from rotadj_emulator._ptx.body import Offset, Operand
from rotadj_emulator._ptx.declarations import Immediate, Variable, pattern_of
from rotadj_emulator._ptx.origins import SHARED
from rotadj_emulator._ptx.types import B32, B64, F32, PRED
from rotadj_emulator._runtime.state import (
    ATOMIC,
    IN_BLOCK,
    LOCAL_BYTES,
    MOST_THREADS,
    OVERHANGS,
    READS,
    SHARED_SLOT,
    SHARED_SLOTS,
    WRITES,
)

_SPACES = (
    "global",
    "const",
    "local",
    "shared",
    "shared::cta",
    "param",
    "param::entry",
    "param::func",
)
_WINDOWS = {"shared": SHARED_SLOT * SHARED_SLOTS, "local": LOCAL_BYTES * MOST_THREADS}
_SCOPES = "cta", "cluster", "gpu", "sys"
_CACHE_HINTS = "L1::", "L2::", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak"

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


class Access(NamedTuple):
    kind: int
    size: int
    space: str | None
    pointer: Operand = ""
    needed: int = -1


def _space(step: Step) -> str | None:
    space = step.choice(*_SPACES)
    return space and space.partition(":")[0]


def _window(step: Step, space: str | None) -> Value:
    if space == "param":
        return step.frame.machine_field("parameters")
    return step.frame.machine_field(f"{space}_window") if space in _WINDOWS else step.code.word(0)


def _is_in(step: Step, address: Value, space: str) -> Value:
    return address - _window(step, space) < _WINDOWS[space]


def _elements(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def _place(step: Step, operand: Operand, access: int, count: int, needed: int = -1) -> Value:
    """The host's address for an access of `count` elements, once the sanitizer has seen it."""
    frame, space = step.frame, _space(step)
    step.ignore(*_CACHE_HINTS, f"v{count}")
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
    address = step.read(operand, B32 if space == "shared" else B64)
    return checked(step, Access(access, count * step.type.size, space, base, needed), address)


def checked(step: Step, access: Access, address: Value, is_second: bool = False) -> Value:
    """Pass an address through the sanitizer. An instruction's second access has its own site."""
    unit = step.frame.unit
    number, site = unit.site(copy(step.instruction) if is_second else step.instruction)
    site.access, site.size, site.needed = access.kind, access.size, access.needed
    site.origins = unit.provenance.of(access.pointer, access.space)
    address = address.resized(64) + _window(step, access.space)
    if (counter := step.frame.counter) and access.space not in ("const", "param"):
        step.frame.runtime("count_access", address, *counter.of_access(access.kind, access.size))
    return step.frame.runtime("access", number, address)


def _ordering(step: Step, address: Operand) -> int:
    """Whether a load or a store takes part in synchronisation, as an atomic does.

    Volatile shared memory does not count, since warps no longer run in lock step.
    """
    is_strong = step.choice("relaxed", "acquire", "release")
    is_volatile = step.has("volatile")
    if is_volatile and step.frame.unit.provenance.of(address, _space(step)) == {SHARED}:
        return 0
    return ATOMIC if is_strong or is_volatile else 0


def _release(step: Step) -> None:
    scope = step.choice(*_SCOPES)
    if step.choice("release", "acq_rel"):
        step.frame.runtime("fence", scope != "cta")


@opcode("mov")
def mov(step: Step) -> None:
    step.result(*step.sources(1))


@opcode("cvta")
def cvta(step: Step) -> None:
    space = _space(step)
    if space == "param" and not step.frame.body.function.is_kernel:
        space = "local"
    address, window = step.source(1).resized(64), _window(step, space)
    step.result(address - window if step.has("to") else address + window)


@opcode("isspacep")
def isspacep(step: Step) -> None:
    address, space = step.source(1, B64), step.required("global", "local", "shared", "shared::cta")
    shared, local = (_is_in(step, address, each) for each in ("shared", "local"))
    step.result({"global": ~(shared | local), "local": local}.get(space, shared))


@opcode("ld ldu")
def ld(step: Step) -> None:
    targets, type = _elements(step.operands[0]), step.type
    step.ignore(*_SCOPES)
    address, purposes = step.operands[1], step.frame.purposes
    is_a_guess = targets[0] in purposes.guesses
    overhangs = is_a_guess and len(targets) * type.size == 4
    access = READS | _ordering(step, address) | ATOMIC * is_a_guess | OVERHANGS * overhangs
    used = [each in purposes.computed_with or len(targets) == 1 for each in targets]
    needed = sum(2**type.size - 1 << n * type.size for n in range(len(used)) if used[n])
    place = _place(step, address, access, len(targets), 0 if overhangs else needed)
    for n, target in enumerate(targets):
        value = place.advanced(n * type.size).load(f"i{type.bits}")
        step.write(target, value.with_sign(type.signed))


@opcode("st")
def st(step: Step) -> None:
    values = [step.read(each, step.type) for each in _elements(step.operands[1])]

    def put(place: Value) -> None:
        for n, value in enumerate(values):
            place.advanced(n * step.type.size).store(value)

    _release(step)
    if _space(step) != "param":
        put(step.frame.in_machine("value"))
    put(_place(step, step.operands[0], WRITES | _ordering(step, step.operands[0]), len(values)))


@opcode("atom red")
def atom(step: Step) -> None:
    """Only one thread runs at a time, so a plain load and store are atomic."""
    targets, (address, *others) = (
        (step.operands[0], step.operands[1:]) if step.opcode == "atom" else ("_", step.operands)
    )
    name, type = step.required(*_UPDATES), step.type
    operands = [_elements(each) for each in others[: 2 if name == "cas" else 1]]
    step.ignore("relaxed", "acquire", "noftz")
    _release(step)
    # An exchange whose result is dropped is a common way to give memory its first value.
    access = ATOMIC | WRITES | READS * (name != "exch") | IN_BLOCK * step.has("cta")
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
            cell.store(_float_update(step, name, old, values[0], place))
        else:
            cell.store(_UPDATES[name](old, *values))
        step.write(targets[n] if isinstance(targets, list) else targets, old)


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
            result = where(_is_in(step, place, "shared"), result, without)
        results.append(encoded(result, element))
    return joined(results)


@opcode("cp", "-")
def cp(step: Step) -> None:
    """The copy is made at once, so the waits for it have nothing to do."""
    step.required("async")
    if step.choice("commit_group", "wait_group", "wait_all"):
        return
    step.required("shared", "shared::cta")
    step.required("global")
    step.ignore(*_CACHE_HINTS)
    target, source, size, *others = step.operands
    if not (isinstance(size, Immediate) and isinstance(source, Offset)):
        step.refuse()
    bits, given = 8 * pattern_of(size, B32), step.read(size, B32)
    if others and isinstance(others[0], Variable) and others[0].type == PRED:
        given = where(step.read(others[0], PRED), 0, given)
    elif others and getattr(others[0], "size", 4) == 4:  # A wider operand is a cache policy.
        given = step.read(others[0], B32)
    value = step.frame.in_machine("value")
    value.store(step.code.constant(f"i{bits}", 0))
    with step.code.when(given.differs(0)):  # The bytes past those given become zeros.
        load = Access(READS, bits // 8, "global", source.base, needed=0)
        whole = checked(step, load, step.read(source, B64), is_second=True).load(f"i{bits}")
        value.store(whole & whole.like(-1) >> (bits - 8 * given).resized(bits))
    store = Access(WRITES, bits // 8, "shared")
    checked(step, store, step.read(target, B32)).store(value.load(f"i{bits}"))


@opcode("membar fence")
def fence(step: Step) -> None:
    step.ignore("sc", "acq_rel", "acquire", "release")
    step.frame.runtime("fence", step.required("gl", *_SCOPES) != "cta")


@opcode("prefetch prefetchu")
def prefetch(step: Step) -> None:
    step.ignore("global", "local", "L1", "L2")


@opcode("createpolicy")
def createpolicy(step: Step) -> None:
    step.ignore("fractional", "L2::")
    step.result(step.code.word(0))
