"""Lanes that part, wait for each other and call functions; and stores of one value."""

import numpy as np
import pytest
from whole_kernel import kernel_of, run

from rotadj_emulator._device.sampling import Sample
from rotadj_emulator._errors import KernelFault

GIVE = "mad.wide.u32 at, i, 4, y; st.global.u32 [at], %r0;"
LANES = np.arange(32)


def results(body, before="", block=32):
    kernel = kernel_of(f"{body}\n{GIVE}", before)
    _, y, hazards = run(kernel, np.zeros(4, "u4"), np.zeros(block, "u4"), block=block)
    assert hazards == []
    return y.tolist()


def test_lanes_meet_from_different_instructions():
    body = """setp.lt.u32 p, t, 16; @p bra LOW;
        add.u32 %r1, t, 100; shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; bra END;
        LOW: shfl.sync.bfly.b32 %r0, t, 16, 31, -1; shfl.sync.bfly.b32 %r0, %r0, 1, 31, 0xffff;
        END:"""
    assert results(body) == np.where(LANES < 16, (LANES ^ 17) + 100, LANES - 16).tolist()


def test_lanes_come_together_after_a_loop_with_two_ways_back():
    body = """mov.u32 %r1, 0; bra HEAD;
        OUT: activemask.b32 %r0; bra END;
        HEAD: add.u32 %r1, %r1, 1; and.b32 %r2, %r1, t; setp.eq.u32 p, %r2, 1; @p bra HEAD;
        setp.gt.u32 p, %r1, t; @p bra OUT; bra HEAD;
        END:"""
    assert results(body) == [2**32 - 1] * 32


def test_a_lane_that_is_not_seen_to_spin_still_lets_the_others_run():
    """The waiting lanes count in memory, so no two of their laps are alike."""
    body = """setp.eq.u32 p, t, 31; @p bra SET;
        WAIT: atom.global.add.u32 %r1, [x+4], 1; atom.global.add.u32 %r0, [x], 0;
        setp.eq.u32 q, %r0, 0; @q bra WAIT; bra END;
        SET: atom.global.exch.b32 %r0, [x], 9;
        END:"""
    assert results(body) == [9] * 31 + [0]


FIBONACCI = """.func (.param .b32 out) fibonacci(.param .b32 in) {
    .reg .b32 k, a, c; .reg .pred small;
    ld.param.u32 k, [in]; mov.u32 a, k; setp.lt.u32 small, k, STOP; @small bra DONE;
    { .param .b32 given; .param .b32 got; sub.u32 a, k, 1; st.param.u32 [given], a;
      call (got), fibonacci, (given); ld.param.u32 a, [got]; }
    { .param .b32 given; .param .b32 got; ld.param.u32 c, [in]; sub.u32 c, c, 2;
      st.param.u32 [given], c; call (got), fibonacci, (given); ld.param.u32 c, [got]; }
    add.u32 a, a, c;
    DONE: st.param.u32 [out], a; ret; }"""
CALL = """.param .b32 given; .param .b32 got; rem.u32 %r0, t, 11; st.param.u32 [given], %r0;
    call (got), fibonacci, (given); ld.param.u32 %r0, [got];"""


def test_each_lane_recurses_to_its_own_depth():
    numbers = [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55]
    assert results(CALL, FIBONACCI.replace("STOP", "2"), 40) == (numbers * 4)[:40]


def test_endless_recursion_traps():
    with pytest.raises(KernelFault):
        results(CALL, FIBONACCI.replace("STOP", "0"), 1)


def test_a_register_that_nothing_wrote_holds_nothing_of_an_earlier_block():
    body = f"setp.eq.u32 p, b, 0; @p mov.u32 %r0, 5;\n{GIVE}"
    _, y, _ = run(body, np.zeros(1, "u4"), np.ones(64, "u4"), grid=2)
    assert y.tolist() == [5] * 32 + [0] * 32


def test_a_generic_address_has_the_shared_offset_in_its_low_bits():
    body = """.shared .align 16 .b8 s[64]; mov.u64 at, s; cvta.shared.u64 %d0, at;
        xor.b64 %d0, %d0, at; cvt.u32.u64 %r0, %d0; and.b32 %r0, %r0, 0xffffff;"""
    assert results(body, block=1) == [0]


STORE = "st.global.u32 [y], {};"


@pytest.mark.parametrize("special", [0, 1])
@pytest.mark.parametrize(
    ("before", "races"),
    [
        (STORE.format(0), True),
        (STORE.format(0) + " bar.sync 0;", True),
        (STORE.format(0) + STORE.format(1), True),
        ("red.global.add.u32 [y], 2;", True),
        ("ld.global.u32 %r0, [y]; st.global.u32 [x], %r0;", True),
        ("ld.global.u32 %r0, [y]; st.global.u32 [x], %r0; bar.sync 0;", True),
        (STORE.format(1), False),
        (STORE.format(1) + " bar.sync 0; ld.global.u32 %r0, [y]; st.global.u32 [x], %r0;", False),
    ],
)
def test_stores_of_one_value_excuse_no_access_that_met_another(before, races, special):
    """Both blocks store 1. One of them, the first to run or the second, does something before."""
    body = f"setp.ne.u32 p, b, {special}; @p bra BOTH;\n{before}\nBOTH: {STORE.format(1)}"
    *_, hazards = run(body, np.zeros(1, "u4"), np.full(1, 9, "u4"), grid=2, block=1)
    assert {each.kind for each in hazards} == ({"race"} if races else set())
    assert any("k.cu line 2" in str(each) for each in hazards) == races


@pytest.mark.parametrize(("barrier", "kinds"), [("bar.sync 0;", []), ("", ["race"])])
@pytest.mark.parametrize("first", [STORE.format(0), "ld.global.u32 %r0, [y];"])
def test_many_threads_may_set_a_flag_that_was_cleared_or_read_before(first, barrier, kinds):
    body = f"setp.eq.u32 p, t, 0; @p {first} {barrier}\n{STORE.format(1)} ld.global.u32 %r1, [y];"
    *_, hazards = run(body, np.zeros(1, "u4"), np.full(1, 9, "u4"), block=96)
    assert list({each.kind for each in hazards}) == kinds


def test_all_threads_may_store_one_value_again_and_again_and_read_it_back():
    body = f"{STORE.format(1)} ld.global.u32 %r1, [y];\n" * 3
    assert run(body, np.zeros(1, "u4"), np.full(1, 9, "u4"), grid=2, block=96)[2] == []


def test_each_lane_that_has_polled_a_flag_may_then_read_it_plainly():
    body = """setp.eq.u32 p, i, 32; setp.eq.u32 q, b, 0; @q bra WAIT;
        @p fence.acq_rel.gpu; @p st.relaxed.gpu.u32 [y], 1; ret;
        WAIT: ld.relaxed.gpu.u32 %r0, [y]; setp.eq.u32 p, %r0, 0; @p bra WAIT;
        ld.global.u32 %r0, [y];"""
    assert run(body, np.zeros(1, "u4"), np.zeros(1, "u4"), grid=2)[2] == []


LOAD = "ld.global.u32 %r0, [x];"
BRANCH = f"{LOAD} setp.eq.u32 p, %r0, 0; @p bra END;"


@pytest.mark.parametrize(
    ("first", "second", "lines"),
    [
        ("shr.u32 %r0, b, 30; mad.wide.s32 at, %r0, 4, y;", "st.global.u32 [at], b;", []),
        ("shl.b32 %r0, b, 2; mad.wide.s32 at, %r0, 0, y;", "st.global.u32 [at+4], b;", [2]),
        ("setp.eq.u32 p, b, 0x3fffffff;", "@p st.global.u32 [y+4], b;", [2]),
        (f"{LOAD} mad.wide.u32 at, %r0, 4, y;", "st.global.u32 [at], b;", []),
        (BRANCH, "st.global.u32 [y+4], b; END:", []),
        (f"{BRANCH} mov.u32 %r0, 1;", "END: st.global.u32 [y+4], %r0;", [2]),
        (f"mov.u64 at, y; {BRANCH} add.u64 at, y, 8;", "END: st.global.u32 [at], b;", []),
    ],
)
def test_a_trial_launch_names_only_addresses_that_depend_on_no_data(first, second, lines):
    body = f"{first}\n{second}"
    sample = Sample(seconds=60)
    *_, hazards = run(body, np.full(1, 99, "u4"), np.zeros(1, "u4"), 2**30, sample=sample)
    assert [(each.kind, each.line) for each in hazards] == [("out of bounds", n) for n in lines]
    assert sample.unfinished == []


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("WAIT: ld.acquire.gpu.u32 %r0, [y]; setp.eq.u32 p, %r0, 0; @p bra WAIT;", "waits"),
        ("AGAIN: bra AGAIN;", "takes over"),
        ("trap;", "traps"),
    ],
)
def test_a_trial_launch_that_cannot_finish_says_why(body, why):
    sample = Sample(seconds=0.01 if why == "takes over" else 60)
    assert run(body, np.zeros(1, "u4"), np.zeros(1, "u4"), 2**20, sample=sample)[2] == []
    assert [why in each for each in sample.unfinished] == [True]
