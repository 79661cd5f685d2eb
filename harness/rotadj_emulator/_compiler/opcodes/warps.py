"""What threads do together: barriers, shuffles and votes."""

from typing import Any

from rotadj_emulator._compiler.opcodes.ordering import order_of
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._llvm import Value, joined, where
from rotadj_emulator._ptx.declarations import B32, PRED, U32
from rotadj_emulator._runtime import barriers, spinning
from rotadj_emulator._runtime.accesses import RELEASES
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.rows import ALL, ROW32, WARP
from rotadj_emulator._runtime.state import MOST_BARRIERS, Offers

SHUFFLES = "up", "down", "bfly", "idx"
ABSENT = 2**32 - 1
"""What a shuffle gets from a lane that takes no part. As a float it is a NaN."""


@opcode("bar.warp barrier.warp")
def barrier_of_the_warp(step: Step) -> None:
    step.required("sync")
    meet(step, step.source(0, B32), orders=True)


@opcode("bar.cluster barrier.cluster")
def barrier_of_the_cluster(step: Step) -> None:
    step.ignore("aligned")
    order = order_of(step, RELEASES)
    if step.required("arrive", "wait") == "arrive":
        with step.each_lane():
            step.runtime(barriers.arrive_in_cluster, order)
        return
    step.retry_unless(step.runtime(barriers.wait_for_cluster, step.site, step.mask))


@opcode("bar barrier")
def barrier_of_the_block(step: Step) -> None:
    step.ignore("cta")
    is_aligned = step.has("aligned") or step.opcode == "bar"
    action = step.required("sync", "red", "arrive")
    number, *count = step.operands[1:-1] if action == "red" else step.operands
    if action == "arrive":
        step.wait(spinning.rest, step.mask)  # A wait that can end without this arrival then does.
        step.resume()
        meet(step, ALL)
    expected = step.read(count[0], U32) if count else step.code.constant("i32", 0)
    step.pass_rows(step.read(number, U32) & MOST_BARRIERS - 1, expected)
    if action == "arrive":
        step.runtime(barriers.arrive, step.mask)
        return
    votes = step.source(-1, PRED).spread(WARP).as_mask() if action == "red" else 0
    step.wait(barriers.wait_at_barrier, step.site, step.mask, votes)
    step.form.sites[0].bit, step.form.sites[0].is_aligned = not count, is_aligned
    if action == "red":
        step.resume()
        present, ayes = step.load(step.in_warp("expected"), 32).split(2)
        outcomes = {"popc": ayes, "and": ayes.equals(present), "or": ayes.differs(0)}
        step.result(outcomes[step.required(*outcomes)])


def meet(step: Step, lanes: Value | int, offer: Value | None = None, orders: bool = False) -> None:
    """Wait for some lanes of the warp. What follows is in a handler of its own."""
    step.in_warp("direct", "lanes").store(step.code.word(lanes).resized(32).spread(WARP))
    if offer:
        words = offer.split(2) if offer.bits == 64 else [offer.with_sign(False).resized(32)]
        for name, word in zip(("low", "high"), words, strict=False):
            step.in_warp("direct", name).store(word.spread(WARP))
    step.wait(barriers.meet, step.site, step.mask, orders)
    step.resume()


def exchange(step: Step, offer: Value | None, with_all: bool = False) -> tuple[Value, Value]:
    """Meet the lanes that the last operand names, or the whole warp, and offer them a value.

    The results are each lane's mask of those that took part with it, which a lane that has returned
    does not; and the offers of all lanes, whether they took part or not.
    """
    step.required("sync")
    meet(step, ALL if with_all else step.source(-1, B32), offer)
    lanes, low, high = (_met(step, name).load("i32", WARP) for name in ("lanes", "low", "high"))
    return lanes, joined([low, high]) if offer and offer.bits == 64 else low


def _met(step: Step, name: str) -> Value:
    return step.warp_field("meeting").advanced(offset_of(Offers.dtype, name))


def shuffle_source(mode: str, own: Any, distance: Any, control: Any) -> tuple[Any, Any]:
    """The lane that a shuffle names, and whether it is in range. This serves plain numbers too."""
    distance, segment = distance & 31, control >> 8 & 31
    ways = {"up": own - distance, "down": own + distance, "bfly": own ^ distance}
    source = ways.get(mode, own & segment | distance & ~segment)
    limit = own & segment | control & 31 & ~segment
    return source, source >= limit if mode == "up" else source <= limit


@opcode("shfl")
def shfl(step: Step) -> None:
    mode, (lanes, _) = step.required(*SHUFFLES), exchange(step, step.source(1, B32))
    own = step.lane_numbers.with_sign(True)
    source, is_inside = shuffle_source(mode, own, step.source(2, U32), step.source(3, U32))
    source = where(is_inside, source, own)
    if step.traits.follows_undefined:
        undefined = ~lanes | step.in_warp("undefined").load("i32")
        mask = (undefined >> source).resized(1).as_mask().resized(64)
        step.in_machine("undefined").store(where(step.warp_field("has_strays").equals(0), mask, 0))
    step.pass_rows(4 * source)
    offers = ROW32.gather(_met(step, "low"), step.in_machine("others"))
    step.results(where((lanes >> source).resized(1), offers, ABSENT), is_inside)


@opcode("vote")
def vote(step: Step) -> None:
    lanes, offers = exchange(step, step.source(1, PRED))
    ballot = lanes & offers.differs(0).as_mask()
    every, none = ballot.equals(lanes), ballot.equals(0)
    outcomes = {"ballot": ballot, "all": every, "any": ~none, "uni": every | none}
    step.result(outcomes[step.required(*outcomes)])


@opcode("match")
def match(step: Step) -> None:
    (lanes, offers), how = exchange(step, step.source(1)), step.required("any", "all")
    with step.each_lane(enters=False) as lane:
        alike = lanes.lane(lane) & offers.equals(step.source(1)).as_mask()
        every = alike.equals(lanes.lane(lane))
        step.results(alike if how == "any" else where(every, alike, 0), every)


@opcode("redux", "bus")
def redux(step: Step) -> None:
    lanes, offers = exchange(step, step.source(1))
    name = step.required("add", "min", "max", "and", "or", "xor")
    with step.each_lane(enters=False) as lane:
        neutral = 0 if name in ("add", "xor") else step.source(1)
        terms = where(lanes.lane(lane).as_truths(WARP), offers, neutral)
        step.result(terms.reduced(step.type.kind * name.startswith("m") + name))


@opcode("elect")
def elect(step: Step) -> None:
    lanes, _ = exchange(step, None)
    leader = ((lanes & -lanes) - 1).intrinsic("ctpop")
    step.results(leader, leader.equals(step.lane_numbers))


@opcode("activemask")
def activemask(step: Step) -> None:
    step.result(step.mask)
