"""Branches, calls and the end of a thread. `basic_blocks.py` makes the opcodes with a `$`."""

from rotadj_emulator._compiler.forms import Leaf
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._llvm import Value
from rotadj_emulator._ptx.body import Operand
from rotadj_emulator._ptx.declarations import B32, B64
from rotadj_emulator._ptx.origins import call_parts
from rotadj_emulator._runtime import counters, recording, requests, spinning, stamps, threads
from rotadj_emulator._runtime.requests import Request

_SERVICES = {"vprintf": Request.PRINT, "__assertfail": Request.ASSERT}
"""The functions that the driver supplies."""


@opcode("$mark $enter")
def mark(step: Step) -> None:
    """Set a mark of the coverage. Where a basic block begins, let lanes that are behind run."""
    step.machine_field("marks").advanced(step.source(0, B32)).store(step.code.constant("i8", 1))
    if step.opcode == "$enter":
        with step.code.when(step.entry >= step.warp_field("next_entry")):
            step.park(step.entry, step.running)
            step.leave()


@opcode("$count $record")
def note(step: Step) -> None:
    """Count a basic block, or add an entry to a trace, with any register that was just written."""
    for each in step.operands[1:]:
        step.in_machine("values").store(step.read(each, B64))
    function = counters.count_block if step.opcode == "$count" else recording.record_entry
    step.runtime(function, step.source(0, B32), step.mask)


@opcode("$step")
def keep_step(step: Step) -> None:
    step.runtime(stamps.keep_step, step.source(0, B32))


@opcode("$branch")
def branch(step: Step) -> None:
    """Branch. If the lanes part, those that go to the earlier entry run first.

    A way back spends fuel, since the loop may be waiting for a thread that must get its turn.
    """
    target = step.source(0, B64)
    ways = (step.following, step.running & ~step.mask), (target, step.mask)
    if step.has("back"):
        step.in_warp("fuel").store(fuel := step.warp_field("fuel").with_sign(True) - 1)
        with step.code.when((fuel <= 0) | (step.warp_field("spinning") & step.mask).differs(0)):
            step.runtime(spinning.end_lap, step.mask)
            for way in ways:
                step.park(*way)
            step.leave()
    with step.code.when(step.mask.equals(step.running)):
        step.jump(*ways[1])
    first, second = ways[:: -1 if step.has("back") else 1]
    step.park(*second)
    step.in_warp("next_entry").store(step.warp_field("next_entry").at_most(second[0]))
    step.jump(*first)


@opcode("$address")
def address(step: Step) -> None:
    step.result(step.source(1, B64) - step.machine_field("code"))


@opcode("$return")
def return_(step: Step) -> None:
    step.store(step.in_warp("pcs"), step.source(0, B32))
    step.leave()


def parameter(step: Step, operand: Operand, writes: bool = False) -> tuple[Value, int]:
    """The address of a call's parameter, or of the part of the lane in hand, and a lane's bytes."""
    if not (isinstance(operand, Leaf) and operand.space == "param"):
        raise NotEmulatedError("a PTX call that passes its arguments in registers")
    row, lane = step.code.word(step.row(operand.index, writes)), step.lane
    return row + lane * operand.size if lane else row, operand.size


@opcode("$pass")
def pass_on(step: Step) -> None:
    target, source = parameter(step, step.operands[0], True), parameter(step, step.operands[1])
    step.runtime(threads.pass_on, step.mask, *target, *source)


@opcode("$spill $unspill")
def spill(step: Step) -> None:
    """Save a register, or a parameter, round a recursive call, or restore it."""
    (leaf,), restores = step.operands, step.opcode == "$unspill"
    assert isinstance(leaf, Leaf)
    bits, size = 8 * leaf.size or 1, leaf.size or 1
    with step.each_lane():
        row = step.row(leaf.index, restores)
        slot = step.runtime(threads.spill, step.site, -size if restores else size)
        if restores:
            step.store(row, slot.load(f"i{8 * size}").resized(bits))
        else:
            slot.store(step.load(row, bits).resized(8 * size))


@opcode("$push_frame")
def push_frame(step: Step) -> None:
    with step.each_lane():
        step.result(step.runtime(threads.push_frame, step.site, step.source(1, B64)))


@opcode("$copy_to_local")
def copy_to_local(step: Step) -> None:
    """Copy a function's parameter, whose address is taken, to local memory."""
    with step.each_lane(enters=False):
        offset, (source, size) = step.source(0, B64), parameter(step, step.operands[1])
        (step.block_field("local_window") + offset).store(source.load(f"[{size} x i8]"))
        with step.code.when((flags := step.block_field("local_written")).differs(0)):
            ones = int.from_bytes(b"\1" * size, "little")
            (flags + offset).store(step.code.constant(f"i{8 * size}", ones))


@opcode("call")
def call(step: Step) -> None:
    """Call a function that has no PTX."""
    step.ignore("uni")
    results, callee, arguments = call_parts(step.operands)
    if not (isinstance(callee, str) and callee in _SERVICES):
        raise NotEmulatedError(f"a call to the device function `{callee}`, which has no PTX")
    with step.each_lane():
        # Python finds the addresses of the results and the arguments in one array.
        array = step.in_machine("addresses")
        for n, each in enumerate(results + arguments):
            array.advanced(8 * n).store(parameter(step, each, n < len(results))[0])
        step.runtime(requests.ask, _SERVICES[callee], step.site, array)


@opcode("ret exit")
def exit_(step: Step) -> None:
    step.ignore("uni")
    step.wait(threads.finish, step.mask)


@opcode("trap")
def trap(step: Step) -> None:
    with step.each_lane():
        step.runtime(requests.ask, Request.TRAP, step.site, 0)


@opcode("nanosleep")
def nanosleep(step: Step) -> None:
    step.wait(spinning.rest, step.mask)
