"""Moves, loads, stores and atomics."""

from collections.abc import Callable
from contextlib import nullcontext

from rotadj_emulator._compiler.forms import Access, Is, Leaf
from rotadj_emulator._compiler.opcodes.bits import LOGIC
from rotadj_emulator._compiler.opcodes.control import parameter
from rotadj_emulator._compiler.opcodes.floats import extreme_of
from rotadj_emulator._compiler.opcodes.ordering import order_of
from rotadj_emulator._compiler.rounding import computed, decoded, flushed, rounded
from rotadj_emulator._compiler.step import CACHE_HINTS, SHARED_SPACES, Step, opcode
from rotadj_emulator._llvm import Value, joined, where
from rotadj_emulator._ptx.body import Offset, Operand, elements_of
from rotadj_emulator._ptx.declarations import B64, F32, U32, Type
from rotadj_emulator._runtime import accesses, filter, spinning, stamps
from rotadj_emulator._runtime.accesses import ATOMIC, OBSERVES, OVERHANGS, READS, UPDATES, WRITES
from rotadj_emulator._runtime.state import SHARED_WINDOW

_OF_FLOATS = "add", "min", "max"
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


def _is_in(step: Step, address: Value, space: str) -> Value:
    """Whether a generic address lies in local memory, or in the block's or the cluster's shared."""
    if space == "local":
        span = step.machine_field("local_bytes") * step.machine_field("thread_count")
        return address - step.window(space) < span
    offset, span = address - step.window("shared"), step.machine_field("shared_bytes")
    if space == "shared::cluster":
        offset += step.block_field("rank") * SHARED_WINDOW
        span += (step.machine_field("cluster_size") - 1) * SHARED_WINDOW
    return offset < span


def _space_of(step: Step, address: Operand = "") -> str | None:
    """A state space. A function's parameter is copied to local memory if its address is taken."""
    space = step.space(address)
    return "local" if space == "param" and not step.traits.in_kernel else space


def _described(step: Step, operand: Operand, kind: int, length: int, needed: int = -1) -> Access:
    """An access of `length` elements, at an operand of the form `[base+offset]`."""
    step.ignore(*CACHE_HINTS, f"v{length}")
    space = _space_of(step, operand) if isinstance(operand, Offset) else step.refuse()
    return Access(kind, length * step.type.size, space, operand, needed)


def _counted(step: Step, access: Access) -> Value:
    """The lanes' addresses in the access's space, once the profiler has seen them."""
    step.count(access, offsets := step.offset(access.pointer, access.space))
    return offsets


def _moves_a_parameter(step: Step, access: Access, registers: list[Operand]) -> bool:
    """Load or store a parameter, if the access names one. That needs no sanitizer."""
    assert isinstance(access.pointer, Offset)
    (base, offset), type = access.pointer, step.type
    if not (isinstance(base, Leaf) and base.space == "param"):
        return False
    stores, is_a_row = access.access & WRITES != 0, base.what == Is.ROW
    if not 0 <= offset <= base.size - access.size or (stores and not is_a_row):
        step.refuse()
    is_whole = is_a_row and base.size == type.size < 16
    with step.each_lane(enters=False) if is_a_row and not is_whole else nullcontext():
        place = parameter(step, base, stores)[0] + offset if is_a_row else None
        place = place or step.address(access.pointer, "param")
        for n, register in enumerate(registers):
            cell = place.advanced(n * type.size)
            if stores:
                value = step.read(register, type)
                step.store(cell, value) if is_whole else cell.store(value)
            else:
                value = step.load(cell, type.bits) if is_whole else cell.load(f"i{type.bits}")
                step.write(register, value.with_sign(type.signed))
    return True


def _ordering(step: Step) -> int:
    """The bits of a load or a store that takes part in synchronisation, as an atomic does."""
    step.ignore("mmio")
    is_strong, order = step.choice("relaxed", "acquire", "release"), order_of(step)
    if step.has("volatile"):
        return (ATOMIC | accesses.VOLATILE) * step.traits.is_flag
    return ATOMIC | order if is_strong else 0


def _yield_before_store(step: Step, access: int) -> None:
    """Before a write that others may wait for, let them go as far as they can without it."""
    if access & ATOMIC and not access & OBSERVES and step.traits.awaited_in:
        step.wait(spinning.yield_before_store, step.mask, step.traits.awaited_in == "global")
        step.resume()


@opcode("mov")
def mov(step: Step) -> None:
    step.result(*step.sources(1))


@opcode("cvta")
def cvta(step: Step) -> None:
    space = _space_of(step)
    if step.has("to"):
        step.result(step.source(1).resized(64) - step.window(space))
    else:
        step.result(step.address(step.operands[1], space))


@opcode("isspacep")
def isspacep(step: Step) -> None:
    address, space = step.source(1, B64), step.required("global", "local", *SHARED_SPACES)
    if space == "global":
        step.result(~(_is_in(step, address, "shared::cluster") | _is_in(step, address, "local")))
    else:
        step.result(_is_in(step, address, space))


@opcode("mapa getctarank")
def in_cluster(step: Step) -> None:
    """Map an address to the same place in another block's shared memory, or to its block's rank."""
    space, own = step.space(), step.block_field("rank")
    offset = step.address(step.operands[1], space) - step.window("shared")
    rank = (offset + own * SHARED_WINDOW).with_sign(False) / SHARED_WINDOW
    if step.opcode == "getctarank":
        step.result(rank)
    else:
        offset += (step.source(2, U32).resized(64) - rank) * SHARED_WINDOW
        step.result(offset if space else offset + step.window("shared"))


@opcode("ld ldu")
def ld(step: Step) -> None:
    targets, type, is_a_guess = elements_of(step.operands[0]), step.type, step.traits.is_guess
    overhangs = is_a_guess and len(targets) * type.size == 4
    kind = READS | (order := _ordering(step)) | OBSERVES * bool(order) | ATOMIC * is_a_guess
    kind |= OVERHANGS * overhangs | accesses.READ_ONLY * step.has("nc")
    used = (n for n, is_used in enumerate(step.traits.used) if is_used)
    needed = sum(2**type.size - 1 << n * type.size for n in used)
    access = _described(step, step.operands[1], kind, len(targets), 0 if overhangs else needed)
    if _moves_a_parameter(step, access, targets):
        return
    offsets = _counted(step, access)
    if type.bits == 128:
        with step.each_lane():
            step.result(step.checked(access).load("i128"))
        return
    for target, value in zip(targets, step.load_lanes(access, offsets, len(targets)), strict=True):
        step.write(target, value.with_sign(type.signed))


@opcode("st")
def st(step: Step) -> None:
    sources, type, order = elements_of(step.operands[1]), step.type, _ordering(step)
    access = _described(step, step.operands[0], WRITES | order, len(sources))
    if _moves_a_parameter(step, access, sources):
        return
    _yield_before_store(step, order)
    offsets = _counted(step, access)
    if type.bits < 128:
        step.store_lanes(access, offsets, [step.read(each, type) for each in sources])
        return
    with step.each_lane():
        step.in_machine("value").store(value := step.source(1))
        step.checked(access).store(value)


@opcode("atom red")
def atom(step: Step) -> None:
    """Update memory atomically. The lanes go one by one, so a load and a store will do."""
    targets, address, *others = step.operands if step.opcode == "atom" else ["_", *step.operands]
    name, type = step.required(*_UPDATES), step.type
    operands = [elements_of(each) for each in others[: 2 if name == "cas" else 1]]
    step.ignore("noftz")
    if type.kind == "f" and name not in _OF_FLOATS:
        step.refuse()
    overhangs = name == "cas" and type.size == 4
    # An exchange whose result is dropped is a common way to give memory its first value.
    kind = ATOMIC | WRITES | UPDATES | READS * (name != "exch") | order_of(step)
    kind |= OBSERVES * any(step.traits.used) | OVERHANGS * overhangs
    kind |= accesses.COUNTS * (name in ("add", "inc", "dec") and not step.traits.adds_zero)
    access = _described(step, address, kind, len(operands[0]), 0 if overhangs else -1)
    _yield_before_store(step, kind)
    step.aim(access, _counted(step, access))
    clear = step.runtime(filter.clear_lanes, step.declare(access), step.mask)
    with step.each_lane(enters=False) as lane:
        (chosen := step.code.variable("i64")).store(step.address(address, access.space))
        with step.code.when(~(clear >> lane).resized(1)):
            step.runtime(stamps.enter_lane, lane)
            if overhangs:
                expected, desired = (step.read(each[0], type) for each in operands)
                step.in_machine("value").store(expected ^ desired)
            chosen.store(step.checked(access))
        place = chosen.load("i64")
        for n, element in enumerate(zip(*operands, strict=True)):
            cell = place.advanced(n * type.size)
            old = cell.load(f"i{type.bits}").with_sign(type.signed)
            values = [step.read(each, type) for each in element]
            new = updated(name, type, old, values)
            if type == F32:  # Global memory's adder flushes subnormals, and shared memory's not.
                a, b = (flushed(each.as_float(), F32) for each in (old, values[0]))
                new = where(_is_in(step, place, "shared"), new, computed(flushed(a + b, F32), F32))
            # A changed flag is progress, since it may end another thread's wait.
            has_changed = old.differs(new).with_sign(False).resized(64)
            step.in_machine("progress").store(step.machine_field("progress") | has_changed)
            cell.store(new)
            step.write(targets[n] if isinstance(targets, list) else targets, old)


def updated(name: str, type: Type, old: Value, operands: list[Value]) -> Value:
    """The bits that an atomic, or the reduction of a copy, puts in the place of the `old` ones."""
    if type.kind != "f" or name not in _OF_FLOATS:
        return _UPDATES[name](old, *operands)
    results, element, count = [], type.lane, type.bits // type.lane.bits
    for pair in zip(old.split(count), operands[0].split(count), strict=True):
        a, b = (decoded(bits, element) for bits in pair)
        x = a + b if name == "add" else extreme_of(a, b, name)
        results.append(computed(rounded(x, element, "rn") if element.is_narrow else x, element))
    return joined(results)


@opcode("prefetch prefetchu")
def prefetch(step: Step) -> None:
    step.ignore("global", "local", "const", "param", "tensormap", "L1", "L2")


@opcode("discard")
def discard(step: Step) -> None:
    """Drop a line of the cache. That is a write of unknown bytes, so they become NaN here."""
    step.required("L2")
    access = Access(WRITES, 16, step.space(), step.operands[0])
    with step.each_lane():
        for offset in range(0, 128, access.size):
            step.checked(access, offset).store(step.code.constant("i128", -1))


@opcode("createpolicy")
def createpolicy(step: Step) -> None:
    step.ignore("fractional", "range", "global", "cvt", "L2")
    step.result(step.code.word(0))
