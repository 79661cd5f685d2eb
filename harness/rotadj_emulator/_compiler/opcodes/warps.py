"""What threads do together: barriers, shuffles and votes."""

from collections.abc import Callable, Iterator
from functools import reduce

from rotadj_emulator._compiler.opcodes.bits import LOGIC
from rotadj_emulator._compiler.opcodes.ordering import order_of
from rotadj_emulator._compiler.registers import lane
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._compiler.values import Value, joined, where
from rotadj_emulator._ptx.types import B32, PRED, U32
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.state import MOST_BARRIERS, RELEASES, SHUFFLES, WARP, State, Thread

_REDUCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    **LOGIC,
    "add": Value.__add__,
    "min": Value.at_most,
    "max": Value.at_least,
}


@opcode("bar barrier")
def barrier(step: Step) -> None:
    frame = step.frame
    step.ignore("cta")
    is_aligned = step.has("aligned") or step.opcode == "bar"
    action = step.required("warp", "cluster", "sync", "red", "arrive")
    if action == "cluster":
        order = order_of(step, RELEASES)
        if step.required("arrive", "wait") == "arrive":
            frame.runtime("arrive_in_cluster", order)
        else:
            frame.runtime("wait_for_cluster", step.site)
        return
    if action == "warp":
        step.required("sync")
        frame.runtime("wait", State.WARP_BARRIER, step.site, step.source(0, B32), 0, 0)
        return
    number, *count = step.operands[1:-1] if action == "red" else step.operands
    name = (step.read(number, U32) % MOST_BARRIERS).resized(64)
    expected = step.read(count[0], U32) if count else 0
    if action == "arrive":
        frame.runtime("arrive", step.site, name, expected)
        return
    site = frame.unit.site(step.instruction)[1]
    site.bit, site.is_aligned = not count, is_aligned
    offer = step.source(-1, PRED) if action == "red" else 0
    frame.runtime("wait", State.BLOCK_BARRIER, step.site, name, expected, offer)
    if action == "red":
        votes, present = frame.thread_field("offer"), frame.thread_field("expected")
        outcomes = {"popc": votes, "and": votes.equals(present), "or": votes.differs(0)}
        step.result(outcomes[step.required(*outcomes)])


class Exchange:
    """A meeting of lanes, at which each offers a value and can then read the others'.

    The lanes are those that the last operand names, or the whole warp.
    """

    def __init__(self, step: Step, offer: Value, with_all: bool = False) -> None:
        frame, self.own = step.frame, offer
        step.required("sync")
        mask = 2**WARP - 1 if with_all else step.source(-1, B32)
        frame.runtime("wait", State.EXCHANGE, step.site, mask, 0, offer)
        self.lanes = frame.thread_field("mask").resized(WARP)
        """The mask of the lanes that took part. A lane that has returned does not."""
        first = frame.thread_field("index") & -WARP
        threads = frame.block_field("threads") + offset_of(Thread.dtype, "given")
        self._offers = threads + first * Thread.dtype.itemsize

    def offer_of(self, number: Value, absent: Value | int) -> Value:
        place = self._offers + number.resized(64) * Thread.dtype.itemsize
        offer = place.load("i64").resized(self.own.bits)
        took_part = (self.lanes >> number.resized(WARP)).resized(1)
        return where(took_part, offer.with_sign(self.own.signed), absent)

    def offers(self, absent: Value | int) -> Iterator[Value]:
        return (self.offer_of(self.lanes.like(number), absent) for number in range(WARP))


def _write_pair(step: Step, value: Value, predicate: Value) -> None:
    """Write to a destination of the form `d` or `d|p`."""
    targets = step.operands[0] if isinstance(step.operands[0], list) else step.operands[:1]
    for target, result in zip(targets, (value, predicate), strict=False):
        step.write(target, result)


@opcode("shfl")
def shfl(step: Step) -> None:
    step.required("sync")
    mode = SHUFFLES.index(step.required(*SHUFFLES))
    both = step.frame.runtime("shuffle", step.site, mode, *step.sources(4))
    is_paired = isinstance(step.operands[0], list)
    _write_pair(step, both.resized(32), (both >> 32).resized(1) if is_paired else both)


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
