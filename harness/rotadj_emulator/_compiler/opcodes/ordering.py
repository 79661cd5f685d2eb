"""Fences and mbarriers, and what an access's modifiers say of its order."""

from rotadj_emulator._compiler.forms import Access
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._ptx.body import Offset, Operand
from rotadj_emulator._ptx.declarations import B64, U32
from rotadj_emulator._runtime import accesses, mbarriers, ordering, spinning
from rotadj_emulator._runtime.accesses import ACQUIRES, ATOMIC, READS, RELEASES, WRITES
from rotadj_emulator._runtime.ordering import PROXIED_GLOBAL, PROXIED_SHARED

_BOTH = ACQUIRES | RELEASES
_SEMANTICS = {"relaxed": 0, "acquire": ACQUIRES, "release": RELEASES, "acq_rel": _BOTH, "sc": _BOTH}
_SCOPES = {"cta": accesses.IN_BLOCK, "cluster": accesses.IN_CLUSTER, "gpu": 0, "sys": 0}
_ACTIONS = "init", "inval", "arrive", "arrive_drop", "expect_tx", "complete_tx"

MBARRIER = Access(READS | ATOMIC, 8, "shared", needed=0)
"""The access of any use of an mbarrier. It races only with `init`, or a plain store over it."""


def order_of(step: Step, default: int = 0) -> int:
    """The bits for an instruction's semantics and scope."""
    name, scope = step.choice(*_SEMANTICS), step.choice(*_SCOPES)
    return (_SEMANTICS[name] if name else default) | (_SCOPES[scope] if scope else 0)


@opcode("membar fence")
def fence(step: Step) -> None:
    step.ignore("gl", "mbarrier_init", "sync_restrict")
    order = order_of(step, _BOTH)
    if not step.has("proxy"):
        with step.each_lane():
            step.runtime(spinning.fence_in_a_loop, step.site, order)
    elif step.required("async", "async::generic", "tensormap::generic").startswith("async"):
        space = step.space()
        first = PROXIED_SHARED if space == "shared" else PROXIED_GLOBAL
        last = PROXIED_GLOBAL if space == "global" else PROXIED_SHARED
        with step.each_lane():
            step.runtime(ordering.cover, first, last)


@opcode("mbarrier")
def mbarrier(step: Step) -> None:
    if step.has("pending_count"):
        step.result(step.source(1, B64) >> 32)
    else:
        with step.each_lane():
            _use_an_mbarrier(step)


def _use_an_mbarrier(step: Step) -> None:
    step.ignore("noComplete")
    place = next(n for n, each in enumerate(step.operands) if isinstance(each, Offset))
    address = step.address(step.operands[place], step.space())
    given: Operand | None = next(iter(step.operands[place + 1 :]), None)
    number = step.read(given, U32).resized(64) if given else step.code.word(1)
    action = step.required("test_wait", "try_wait", *_ACTIONS)
    if action in ("init", "inval"):
        # `cuda::pipeline` invalidates in one lane, which nothing orders after the others' waits.
        site = step.declare(Access(WRITES, 8, "shared") if given else MBARRIER)
        step.runtime(mbarriers.initialise_mbarrier, site, address, number if given else -1)
    elif action.endswith("wait"):
        step.ignore("parity")  # The lowest bit of an arrival's state is its phase's parity too.
        call = step.declare(MBARRIER), address, order_of(step, ACQUIRES), number
        step.result(step.runtime(mbarriers.test_mbarrier, *call))
    else:
        arrives, expects = action.startswith("arrive"), step.has("expect_tx")
        count = (1 if expects else number) if arrives else 0
        size = number if expects else 0 if arrives else -number
        arrival = step.declare(MBARRIER), address, order_of(step, RELEASES), count
        state = step.runtime(mbarriers.arrive_at_mbarrier, *arrival, size, action == "arrive_drop")
        if place:
            step.result(state)


@opcode("griddepcontrol")
def griddepcontrol(step: Step) -> None:
    """A dependent launch counts as started at once, so `launch_dependents` has nothing to add."""
    if step.required("wait", "launch_dependents") == "wait":
        step.wait(spinning.rest, step.mask)  # What the others can do without it is then seen.
        step.resume()
        step.runtime(spinning.wait_for_the_launch_before)


@opcode("setmaxnreg")
def setmaxnreg(step: Step) -> None:
    step.ignore("inc", "dec", "sync", "aligned")
    step.retry_unless(step.runtime(spinning.set_registers, step.site, step.mask, step.source(0)))
