"""What threads do together: barriers, shuffles and votes."""

from collections.abc import Callable, Iterator
from functools import reduce

from rotadj_harness._virtual_gpu.compiler.opcodes.bits import LOGIC
from rotadj_harness._virtual_gpu.compiler.registers import lane
from rotadj_harness._virtual_gpu.compiler.step import Step, opcode
from rotadj_harness._virtual_gpu.compiler.values import Value, joined, where
from rotadj_harness._virtual_gpu.ptx.types import B32, PRED, U32
from rotadj_harness._virtual_gpu.runtime.state import MOST_BARRIERS, WARP, State

UNDEFINED = -1
"""What a shuffle gets from a lane that takes no part. As a float it is a NaN."""

_REDUCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    **LOGIC,
    "add": Value.__add__,
    "min": Value.at_most,
    "max": Value.at_least,
}


@opcode("bar barrier")
def barrier(step: Step) -> None:
    frame = step.frame
    step.ignore("cta", "aligned")
    action = step.required("warp", "sync", "red", "arrive")
    if action == "warp":
        step.required("sync")
        frame.runtime("wait", State.WARP_BARRIER, step.site, step.source(0, B32), 0, 0)
        return
    number, *count = step.operands[1:-1] if action == "red" else step.operands
    name = (step.read(number, U32) % MOST_BARRIERS).resized(64)
    if action == "arrive":
        counter = frame.in_machine("arrived").convert("ptrtoint", "i64") + name * 8
        counter.store(counter.load("i64") + 1)
        return
    frame.unit.site(step.instruction)[1].bit = not count
    expected = step.read(count[0], U32) if count else 0
    offer = step.source(-1, PRED) if action == "red" else 0
    frame.runtime("wait", State.BLOCK_BARRIER, step.site, name, expected, offer)
    if action == "red":
        votes, present = frame.thread_field("offer"), frame.thread_field("expected")
        outcomes = {"popc": votes, "and": votes.equals(present), "or": votes.differs(0)}
        step.result(outcomes[step.required(*outcomes)])


class Exchange:
    """Offer a value to the lanes that the last operand names, or to all, and wait for theirs."""

    def __init__(self, step: Step, offer: Value, with_all: bool = False) -> None:
        frame, self._offer = step.frame, offer
        step.required("sync")
        mask = 2**WARP - 1 if with_all else step.source(-1, B32)
        frame.runtime("wait", State.EXCHANGE, step.site, mask, 0, offer)
        self.lanes = frame.thread_field("mask").resized(WARP)
        """Those that took part. A lane that has returned does not."""
        first = frame.thread_field("index") & -WARP
        self._offers = frame.in_machine("offers").convert("ptrtoint", "i64") + first * 8

    def offer_of(self, number: Value, absent: Value | int) -> Value:
        offer = (self._offers + number.resized(64) * 8).load("i64").resized(self._offer.bits)
        took_part = (self.lanes >> number).resized(1)
        return where(took_part, offer.with_sign(self._offer.signed), absent)

    def offers(self, absent: Value | int) -> Iterator[Value]:
        return (self.offer_of(self.lanes.like(number), absent) for number in range(WARP))


def _write_pair(step: Step, value: Value, predicate: Value) -> None:
    """To `d` or `d|p`."""
    targets = step.operands[0] if isinstance(step.operands[0], list) else step.operands[:1]
    for target, result in zip(targets, (value, predicate), strict=False):
        step.write(target, result)


@opcode("shfl")
def shfl(step: Step) -> None:
    own = lane(step.frame).resized(32).with_sign(True)
    distance, control = step.source(2) & 31, step.source(3)
    segment = control >> 8 & 31
    lowest = own & segment
    limit = lowest | control & 31 & ~segment
    sources = {
        "up": own - distance,
        "down": own + distance,
        "bfly": own ^ distance,
        "idx": lowest | distance & ~segment,
    }
    mode = step.required(*sources)
    is_inside = sources[mode] >= limit if mode == "up" else sources[mode] <= limit
    source = where(is_inside, sources[mode], own)
    _write_pair(step, Exchange(step, step.source(1)).offer_of(source, UNDEFINED), is_inside)


@opcode("vote")
def vote(step: Step) -> None:
    exchange = Exchange(step, step.source(1, PRED))
    ballot = joined(list(exchange.offers(0)))
    every, none = ballot.equals(exchange.lanes), ballot.equals(0)
    outcomes = {"ballot": ballot, "all": every, "any": ~none, "uni": every | none}
    step.result(outcomes[step.required(*outcomes)])


@opcode("match")
def match(step: Step) -> None:
    own = step.source(1)
    exchange = Exchange(step, own)
    alike = joined([offer.equals(own) for offer in exchange.offers(~own)])
    every = alike.equals(exchange.lanes)
    _write_pair(
        step, alike if step.required("any", "all") == "any" else where(every, alike, 0), every
    )


@opcode("redux", "bus")
def redux(step: Step) -> None:
    own, name = step.source(1), step.required(*_REDUCTIONS)
    neutral = 0 if name in ("add", "xor") else own
    step.result(reduce(_REDUCTIONS[name], Exchange(step, own).offers(neutral)))


@opcode("elect")
def elect(step: Step) -> None:
    lanes = Exchange(step, step.code.word(0)).lanes
    leader = lanes.intrinsic("cttz", step.code.constant("i1", 0))
    _write_pair(step, leader, leader.equals(lane(step.frame).resized(32)))


@opcode("activemask")
def activemask(step: Step) -> None:
    step.frame.runtime("wait", State.CONVERGENCE, step.site, 0, 0, 0)
    step.result(step.frame.thread_field("mask"))
