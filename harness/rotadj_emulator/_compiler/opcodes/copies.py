"""Asynchronous copies, and the tensor maps that describe some of them."""

from rotadj_emulator._compiler.forms import Access, Argument, Is, Leaf
from rotadj_emulator._compiler.opcodes.memory import updated
from rotadj_emulator._compiler.opcodes.ordering import MBARRIER, order_of
from rotadj_emulator._compiler.opcodes.warps import meet
from rotadj_emulator._compiler.step import CACHE_HINTS, SPACES, Step, opcode
from rotadj_emulator._llvm import Code, Value, where
from rotadj_emulator._ptx.body import leaves
from rotadj_emulator._ptx.declarations import B16, B32, F32, PRED, S32, TYPES, Type
from rotadj_emulator._runtime import copies, counters, mbarriers, ordering, sanitizer
from rotadj_emulator._runtime.accesses import ASYNC_PROXY, ATOMIC, READS, UPDATES, WRITES, Actor
from rotadj_emulator._runtime.copies import CHUNK, MOST_AXES, TensorMap
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.rows import ALL


@opcode("cp")
def cp(step: Step) -> None:
    step.required("async")
    step.ignore(*CACHE_HINTS)
    is_bulk = step.has("bulk")
    if action := step.choice("commit_group", "wait_group", "wait_all"):
        side = Actor.BULK_READ if is_bulk and step.has("read") else Actor.BULK_WRITE
        kind = side if is_bulk else Actor.COPY
        if action != "wait_group":
            step.runtime(ordering.commit, step.mask, kind)
        if action != "commit_group":
            pending = step.number(0) if step.operands else 0
            step.runtime(ordering.wait_for_groups, step.mask, kind, pending)
    elif step.has("mbarrier"):
        step.required("arrive")
        with step.each_lane():
            address = step.address(step.operands[0], step.space())
            site = step.declare(MBARRIER)
            step.runtime(mbarriers.arrive_after_copies, site, address, step.has("noinc"))
    elif step.has("prefetch"):
        step.ignore("")
    elif is_bulk:
        with step.each_lane():
            _copy_in_bulk(step)
    else:
        _copy_for_one_thread(step)


def _spaces(step: Step) -> list[str]:
    """The target's state space and the source's."""
    named = [each for each in step.instruction.modifiers if each in SPACES and step.has(each)]
    return [each.partition(":")[0] for each in named] if len(named) == 2 else step.refuse()


def _copy_for_one_thread(step: Step) -> None:
    if _spaces(step) != ["shared", "global"]:
        step.refuse()
    target, source, _, *others = step.operands
    size, given = step.number(2), step.source(2, B32)
    if others and isinstance(others[0], Leaf) and others[0].type == PRED:
        given = where(step.read(others[0], PRED), 0, given)
    elif len(others) > ("L2::cache_hint" in step.instruction.modifiers):
        given = step.read(others[0], B32)
    load, store = Access(READS, size, "global", source, needed=0), Access(WRITES, size, "shared")
    to, at = step.offset(target, "shared"), step.offset(source, "global")
    step.count(load, at, step.in_lanes(given.differs(0)))
    step.count(store, to)
    step.aim(load, at)
    step.pass_rows(to, given)
    step.runtime(copies.copy_async, step.declare(load, store), step.mask)


def _reduction(step: Step, types: list[Type]) -> tuple[Value | int, int]:
    """A copy's `combine` for elements of these types, and the access bits of its store."""
    step.ignore("reduce", "noftz")
    if not (name := step.choice("add", "min", "max", "and", "or", "xor", "inc", "dec")):
        return 0, WRITES
    code = Code(step.module)
    target, source, element = (code.parameter() for _ in range(3))
    for number, type in enumerate(types or step.refuse()):
        with code.when(element.equals(number)):
            old, new = (at.load(f"i{type.bits}").with_sign(type.signed) for at in (target, source))
            target.store(updated(name, F32 if type.name == "tf32" else type, old, [new]))
            code.leave(f"ret i64 {type.size}")
    code.define(symbol := f"{step.name}_combine", linkage="internal")
    return Value(step.code, "ptr", f"@{symbol}"), WRITES | ATOMIC | UPDATES


def _copy_in_bulk(step: Step) -> None:
    (target, source, *others), (to, at) = step.operands, _spaces(step)
    is_tensor = step.has("tensor")
    how, writes = _reduction(step, [TYPES[e] for e in copies.ELEMENTS] if is_tensor else step.types)
    size = 0 if is_tensor else step.read(others.pop(0), B32)
    barrier: Value | int = 0
    if step.required("mbarrier::complete_tx::bytes", "bulk_group") != "bulk_group":
        barrier = step.address(others.pop(0), "shared")
    receivers = step.read(others[0], B16) if step.has("multicast::cluster") else -1
    # A tensor's address lies in its map, so its origin is not known.
    load = Access(READS | ASYNC_PROXY, CHUNK, at, "" if is_tensor else source, needed=0)
    store = Access(writes | ASYNC_PROXY, CHUNK, to, "" if is_tensor else target)
    if is_tensor:
        step.ignore("tile")
        axes = int(step.required(*(f"{n + 1}d" for n in range(MOST_AXES)))[0])
        shared, described = (target, source) if to == "shared" else (source, target)
        map, coordinates = described if isinstance(described, list) else step.refuse()
        corner = step.in_machine("addresses")
        for axis, coordinate in enumerate(leaves(coordinates)):
            corner.advanced(8 * axis).store(step.read(coordinate, S32).resized(64))
        site = step.declare(load, store, MBARRIER, Access(READS, 8, None, map))
        places = step.address(shared, "shared"), step.address(map, None)
        size = step.runtime(copies.copy_tensor, site, *places, axes, barrier, receivers, how)
    else:
        site = step.declare(load, store, MBARRIER)
        ends = step.address(target, to), step.address(source, at)
        step.runtime(copies.copy_bulk, site, *ends, size, barrier, receivers, how)
    if step.traits.counts and "global" in (to, at):
        step.runtime(counters.count_bulk, step.argument(Argument(Is.POSITION)), size)


@opcode("st.async red.async")
def store_async(step: Step) -> None:
    """Write to a block's shared memory, and report to its mbarrier."""
    step.required("mbarrier::complete_tx::bytes")
    step.ignore("v2", "v4")
    order_of(step)
    (target, values, barrier), space = step.operands, step.space()
    how, writes = _reduction(step, step.types)
    store = Access(writes, len(leaves(values)) * step.type.size, "shared")
    with step.each_lane():
        for n, value in enumerate(leaves(values)):
            place = step.in_machine("value").advanced(n * step.type.size)
            place.store(step.read(value, step.type))
        site, ends = step.declare(Access(), store, MBARRIER), (target, barrier)
        addresses = (step.address(each, space) for each in ends)
        step.runtime(copies.store_async, site, *addresses, how)


@opcode("tensormap.replace")
def replace(step: Step) -> None:
    step.ignore("tile", "b1024")
    name, space = step.required(*TensorMap.dtype.names or ()), step.space(step.operands[0])
    field, map = TensorMap.dtype[name], step.operands[0]
    index = step.number(1) if field.shape else 0
    if field.shape and index >= field.shape[0]:
        return  # The innermost axis has no stride, so there is one fewer of those.
    access = Access(WRITES, size := field.base.itemsize, space, map)
    further = offset_of(TensorMap.dtype, name) + index * size
    step.count(access, offsets := step.offset(map, space) + further)
    step.store_lanes(access, offsets, [step.source(-1).resized(8 * size)])


@opcode("tensormap.cp_fenceproxy")
def publish_a_map(step: Step) -> None:
    """Copy a tensor map. Each lane of the warp takes one word of it."""
    step.ignore("tensormap::generic", "sync", "aligned")
    order_of(step)
    (target, source, _), (to, at) = step.operands, _spaces(step)
    load, store = Access(READS, 4, at, source, needed=0), Access(WRITES, 4, to, target)
    meet(step, ALL, orders=True)
    with step.each_lane() as lane:
        site, start = step.declare(load, store), step.address(source, at)
        word = step.runtime(sanitizer.access, site, start + 4 * lane, 4).load("i32")
        step.in_machine("value").store(word)
        step.runtime(sanitizer.access, site + 1, step.address(target, to) + 4 * lane, 4).store(word)
    meet(step, ALL, orders=True)
