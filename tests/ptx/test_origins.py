"""An access is held to the array that its pointer came from, however the pointer is passed."""

import numpy as np
import pytest
from whole_kernel import run

WAYS = {
    "a parameter": "ld.param.u64 %d1, [first];",
    "a field": "mov.b64 %d2, first; ld.param.u64 %d1, [%d2];",
    "a field behind a later one": "mov.b64 %d2, first; add.s64 %d3, %d2, 24;"
    " ld.param.u64 %d1, [%d3+-24];",
}


@pytest.mark.parametrize("way", WAYS)
def test_an_overrun_into_another_argument_is_out_of_bounds(way):
    # The distance passes through a product, which keeps no pointer's origin.
    body = WAYS[way] + "sub.s64 %d4, y, x; mul.wide.u32 %d5, b, 1; mul.lo.s64 %d6, %d4, %d5;"
    body += "add.s64 at, %d1, %d6; ld.global.u32 %r1, [at];"
    x, y = np.zeros((2, 4), "u4")
    assert not run(body, x, y, 1, 1)[2]
    assert [each.kind for each in run(body, x, y, 2, 1)[2]] == ["out of bounds"]
